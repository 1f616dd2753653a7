"""Find the catalogue's signatures in a text of any size, in linear time and constant memory."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from .cleaning import as_written, ascii_only, clean
from .phrases import WORDS_ONLY, Phrase
from .signatures import Signature, signatures

BLOCK = 256 << 10
# More than the longest match with its context, so that none is cut in two.
_MARGIN = 4096
_SAME_MESSAGE = 240
_WORTH_A_FINER_SIEVE = 40


@dataclass(frozen=True)
class Hit:
    signature: Signature
    text: str
    position: tuple[int, int]
    # Part of a warning, which a program survives.
    warning: bool


class _Window(NamedTuple):
    """A piece of cleaned text, with a margin of what comes before and after it."""

    before: bytes
    body: bytes
    after: bytes


def hits_in_text(text: str) -> list[Hit]:
    search = Search()
    for at in range(0, len(text), BLOCK):
        search.feed(text[at : at + BLOCK])
    return search.finish()


class Search:
    """Is fed a text in pieces, and finds for each signature its first match in an error, or else in a warning."""

    def __init__(self) -> None:
        self._wanted = list(dict.fromkeys(signature.phrase for signature in signatures()))
        self._vocabulary = frozenset(word for phrase in self._wanted for word in phrase.words)
        self._found: dict[Phrase, tuple[str, tuple[int, int], bool]] = {}
        self._uncleaned = bytearray()
        self._before = self._unsearched = b""
        self._windows_seen = 0

    def feed(self, piece: str) -> None:
        # Pipes and decompressors give small pieces, which are gathered because each window has a fixed cost.
        self._uncleaned += piece.encode(errors="ignore")
        if len(self._uncleaned) < BLOCK:
            return
        # An escape sequence may be cut at the end, and none contains a space.
        cut = self._uncleaned.rfind(b" ", -_MARGIN) + 1 or len(self._uncleaned)
        self._unsearched += clean(bytes(self._uncleaned[:cut]))
        del self._uncleaned[:cut]
        if len(self._unsearched) > 2 * _MARGIN:
            body, self._unsearched = self._unsearched[:-_MARGIN], self._unsearched[-_MARGIN:]
            self._search(_Window(self._before, body, self._unsearched))
            self._before = body[-_MARGIN:]

    def finish(self) -> list[Hit]:
        self._search(_Window(self._before, self._unsearched + clean(bytes(self._uncleaned)), b""))
        return [Hit(each, *self._found[each.phrase]) for each in signatures() if each.phrase in self._found]

    def _search(self, window: _Window) -> None:
        self._windows_seen += 1
        written = b"".join(window)
        plain = ascii_only(written)
        candidates = _worth_searching(self._wanted, self._vocabulary, plain)
        if not candidates:
            return
        text = _single_spaced(plain)
        lower = text.lower()
        # Generous by a few bytes either way: a match seen twice does no harm.
        first = max(len(_single_spaced(ascii_only(window.before))) - 8, 0)
        last = len(text) - len(_single_spaced(ascii_only(window.after))) + 8
        for phrase in candidates:
            for start, end in phrase.find(lower, first, last):
                warning = _in_a_warning(lower, start)
                if not warning or phrase not in self._found:
                    quote = as_written(text[start:end].decode(), written)
                    self._found[phrase] = (quote, (self._windows_seen, start), warning)
                if not warning:
                    self._wanted.remove(phrase)
                    break


def _worth_searching(phrases: list[Phrase], vocabulary: frozenset[bytes], text: bytes) -> list[Phrase]:
    """The phrases whose words are all in the text. For most of a log there are none."""
    words = text.translate(WORDS_ONLY).split()
    present = vocabulary.intersection(words)
    candidates = [phrase for phrase in phrases if phrase.words <= present]
    if len(candidates) <= _WORTH_A_FINER_SIEVE:
        return candidates
    neighbours = set(zip(words, words[1:]))
    return [phrase for phrase in candidates if phrase.pairs <= neighbours]


def _single_spaced(text: bytes) -> bytes:
    return b" ".join(text.split())


def _in_a_warning(lower: bytes, start: int) -> bool:
    floor = max(start - _SAME_MESSAGE, 0)
    warned = lower.rfind(b"warning: ", floor, start)
    return warned >= 0 and not any(lower.find(word, warned, start) >= 0 for word in (b"error: ", b"traceback"))
