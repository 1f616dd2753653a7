"""Find the catalogue's signatures in a text of any size, in linear time and constant memory."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Callable, NamedTuple

from ...model.words import Confidence
from .cleaning import as_written, ascii_only, clean
from .signatures import WORDS_ONLY, Candidate, Phrase, Signature, signatures

BLOCK = 256 << 10
# More than the longest match with its context, so that none is cut in two.
_MARGIN = 4096
# How far before a match the word "warning" may stand.
_SAME_MESSAGE = 240
# How much text is kept on each side of a match.
_BEFORE, _AFTER = 2500, 400
# Up to this many signatures, searching for each is faster than ruling more out.
_FEW_SIGNATURES = 40


@dataclass(frozen=True)
class Hit:
    """A piece of a log that points to a cause."""

    candidate: Candidate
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

    @property
    def cause(self) -> str:
        return self.candidate.cause

    @property
    def is_decisive(self) -> bool:
        """Whether it decides the cause, and does not only make it a candidate."""
        return self.candidate.confidence != Confidence.POSSIBLE


class _TextWindow(NamedTuple):
    """A piece of cleaned text, with a margin of what comes before and after it."""

    before: bytes
    body: bytes
    after: bytes


def hits_in_text(text: str) -> list[Hit]:
    """Return the hits in a text that is already in memory."""
    search = SignatureSearch()
    for at in range(0, len(text), BLOCK):
        search.feed(text[at : at + BLOCK])
    return search.finish()


class SignatureSearch:
    """Finds the first match of each signature in an error, or else in a warning.

    Call `feed` with each piece of the text, then `finish` once for the hits.
    """

    def __init__(self, observer: Callable[[bytes, bytes], None] | None = None) -> None:
        """`observer` is given each part of the text in turn, cleaned and in ASCII, with the start of the next."""
        self._observer = observer
        self._wanted = list(signatures())
        self._vocabulary = frozenset(word for signature in self._wanted for word in signature.phrase.words)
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
            self._search(_TextWindow(self._before, body, self._unsearched))
            self._before = body[-_MARGIN:]

    def finish(self) -> list[Hit]:
        self._search(_TextWindow(self._before, self._unsearched + clean(bytes(self._uncleaned)), b""))
        hits = []
        for signature in signatures():
            hits += self._found.get(signature.phrase, [])
        return hits

    def _search(self, window: _TextWindow) -> None:
        self._windows_seen += 1
        if self._observer:
            self._observer(ascii_only(window.body), ascii_only(window.after))
        written = b"".join(window)
        plain = ascii_only(written)
        possible = _worth_searching(self._wanted, self._vocabulary, plain)
        if not possible:
            return
        text = _single_spaced(plain)
        lower = text.lower()
        # Generous by a few bytes either way: a match seen twice does no harm.
        first = max(len(_single_spaced(ascii_only(window.before))) - 8, 0)
        last = len(text) - len(_single_spaced(ascii_only(window.after))) + 8
        for signature in possible:
            phrase = signature.phrase
            for start, end in phrase.find(lower, first, last):
                warning = _in_a_warning(lower, start)
                if not warning or phrase not in self._found:
                    quote = as_written(text[start:end].decode(), written)
                    position = (self._windows_seen, start)
                    before = text[max(start - _BEFORE, 0) : start].decode()
                    after = text[end : end + _AFTER].decode()
                    self._found[phrase] = [
                        Hit(candidate, quote, position, warning or signature.survivable, before, after)
                        for candidate in signature.candidates
                    ]
                if not warning or signature.survivable:
                    self._wanted.remove(signature)
                    break


def _worth_searching(wanted: list[Signature], vocabulary: frozenset[bytes], text: bytes) -> list[Signature]:
    """Return the signatures whose words are all in the text. For most of a log there are none."""
    words = text.translate(WORDS_ONLY).split()
    present = vocabulary.intersection(words)
    possible = [signature for signature in wanted if signature.phrase.words <= present]
    if len(possible) <= _FEW_SIGNATURES:
        return possible
    wanted_pairs = {pair for signature in possible for pair in signature.phrase.pairs}
    present_pairs = wanted_pairs.intersection(zip(words, words[1:]))
    return [signature for signature in possible if signature.phrase.pairs <= present_pairs]


def _single_spaced(text: bytes) -> bytes:
    return b" ".join(text.split())


def _in_a_warning(lower: bytes, start: int) -> bool:
    """Tell whether "warning" stands shortly before a match, with no error or traceback between them."""
    floor = max(start - _SAME_MESSAGE, 0)
    warned = max(lower.rfind(word, floor, start) for word in (b"warning: ", b"warning ", b"warning]", b"warning["))
    return warned >= 0 and not any(lower.find(word, warned, start) >= 0 for word in (b"error: ", b"traceback"))
