"""Find the catalogue's signatures in a text of any size, in linear time and constant memory."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Callable, NamedTuple

from .cleaning import as_written, ascii_only, clean
from .phrases import WORDS_ONLY, Phrase
from .signatures import Meaning, Signature, signatures

BLOCK = 256 << 10
# More than the longest match with its context, so that none is cut in two.
_MARGIN = 4096
_SAME_MESSAGE = 240
_BEFORE, _AFTER = 2500, 400
_WORTH_A_FINER_SIEVE = 40


@dataclass(frozen=True)
class Hit:
    signature: Meaning
    text: str
    # What is in the last exception, or inferred from it, comes after every other text.
    position: tuple[float, int] = (math.inf, 0)
    # Part of a warning, which a program survives.
    warning: bool = False
    # The text around it, which has the frames and the files.
    before: str = ""
    after: str = ""
    # Further evidence.
    notes: tuple[str, ...] = ()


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

    def __init__(self, observer: Callable[[bytes, bytes], None] | None = None) -> None:
        """`observer` is given each part of the text in turn, cleaned and in ASCII, with the start of the next."""
        self._observer = observer
        self._wanted = list(signatures())
        self._vocabulary = frozenset(word for each in self._wanted for word in each.phrase.words)
        self._found: dict[Phrase, list[Hit]] = {}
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
        return [hit for each in signatures() for hit in self._found.get(each.phrase, [])]

    def _search(self, window: _Window) -> None:
        self._windows_seen += 1
        if self._observer:
            self._observer(ascii_only(window.body), ascii_only(window.after))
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
        for signature in candidates:
            phrase = signature.phrase
            for start, end in phrase.find(lower, first, last):
                warning = _in_a_warning(lower, start)
                if not warning or phrase not in self._found:
                    quote = as_written(text[start:end].decode(), written)
                    around = text[max(start - _BEFORE, 0) : start].decode(), text[end : end + _AFTER].decode()
                    self._found[phrase] = [
                        Hit(meaning, quote, (self._windows_seen, start), warning or signature.survivable, *around)
                        for meaning in signature.meanings
                    ]
                if not warning or signature.survivable:
                    self._wanted.remove(signature)
                    break


def _worth_searching(wanted: list[Signature], vocabulary: frozenset[bytes], text: bytes) -> list[Signature]:
    """Those whose words are all in the text. For most of a log there are none."""
    words = text.translate(WORDS_ONLY).split()
    present = vocabulary.intersection(words)
    candidates = [each for each in wanted if each.phrase.words <= present]
    if len(candidates) <= _WORTH_A_FINER_SIEVE:
        return candidates
    pairs = {pair for each in candidates for pair in each.phrase.pairs}
    neighbours = pairs.intersection(zip(words, words[1:]))
    return [each for each in candidates if each.phrase.pairs <= neighbours]


def _single_spaced(text: bytes) -> bytes:
    return b" ".join(text.split())


def _in_a_warning(lower: bytes, start: int) -> bool:
    floor = max(start - _SAME_MESSAGE, 0)
    warned = max(lower.rfind(word, floor, start) for word in (b"warning: ", b"warning ", b"warning]", b"warning["))
    return warned >= 0 and not any(lower.find(word, warned, start) >= 0 for word in (b"error: ", b"traceback"))
