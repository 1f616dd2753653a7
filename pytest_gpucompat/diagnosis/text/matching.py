"""Find the catalogue's signatures in a text of any size, in linear time and constant memory."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterable, Iterator, NamedTuple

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
    return hits_in(text[at : at + BLOCK] for at in range(0, len(text), BLOCK))


def hits_in(pieces: Iterable[str]) -> list[Hit]:
    """For each signature its first match in an error, or else in a warning."""
    wanted = list(dict.fromkeys(signature.phrase for signature in signatures()))
    vocabulary = frozenset(word for phrase in wanted for word in phrase.words)
    found: dict[Phrase, tuple[str, tuple[int, int], bool]] = {}
    for number, window in enumerate(_windows(pieces)):
        written = b"".join(window)
        plain = ascii_only(written)
        candidates = _worth_searching(wanted, vocabulary, plain)
        if not candidates:
            continue
        text = _single_spaced(plain)
        lower = text.lower()
        # Generous by a few bytes either way: a match seen twice does no harm.
        first = max(len(_single_spaced(ascii_only(window.before))) - 8, 0)
        last = len(text) - len(_single_spaced(ascii_only(window.after))) + 8
        for phrase in candidates:
            for start, end in phrase.find(lower, first, last):
                warning = _in_a_warning(lower, start)
                if not warning or phrase not in found:
                    found[phrase] = (as_written(text[start:end].decode(), written), (number, start), warning)
                if not warning:
                    wanted.remove(phrase)
                    break
    return [Hit(signature, *found[signature.phrase]) for signature in signatures() if signature.phrase in found]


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


def _windows(pieces: Iterable[str]) -> Iterator[_Window]:
    before = pending = b""
    for block in _cleaned_blocks(pieces):
        pending += block
        if len(pending) > 2 * _MARGIN:
            body, pending = pending[:-_MARGIN], pending[-_MARGIN:]
            yield _Window(before, body, pending)
            before = body[-_MARGIN:]
    yield _Window(before, pending, b"")


def _cleaned_blocks(pieces: Iterable[str]) -> Iterator[bytes]:
    """Pipes and decompressors give small pieces, which are gathered because each block has a fixed cost."""
    held = bytearray()
    for piece in pieces:
        held += piece.encode(errors="ignore")
        if len(held) >= BLOCK:
            # An escape sequence may be cut at the end, and none contains a space.
            cut = held.rfind(b" ", -_MARGIN) + 1 or len(held)
            yield clean(bytes(held[:cut]))
            del held[:cut]
    yield clean(bytes(held))


def _in_a_warning(lower: bytes, start: int) -> bool:
    floor = max(start - _SAME_MESSAGE, 0)
    warned = lower.rfind(b"warning: ", floor, start)
    return warned >= 0 and not any(lower.find(word, warned, start) >= 0 for word in (b"error: ", b"traceback"))
