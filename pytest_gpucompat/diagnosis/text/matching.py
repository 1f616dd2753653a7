"""Find the catalogue's signatures in a text of any size, in linear time and constant memory."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterable, Iterator

from .logs import BLOCK, clean
from .phrases import WORDS_ONLY, Phrase
from .signatures import Signature, catalogue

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


def hits_in_text(text: str) -> list[Hit]:
    data = text.encode(errors="ignore")
    return hits_in(data[at : at + BLOCK] for at in range(0, len(data), BLOCK))


def hits_in(blocks: Iterable[bytes]) -> list[Hit]:
    """For each signature its first match in an error, or else in a warning."""
    signatures = [signature for cause in catalogue().values() for signature in cause.signatures]
    wanted = list(dict.fromkeys(signature.phrase for signature in signatures))
    vocabulary = frozenset(word for phrase in wanted for word in phrase.words)
    found: dict[Phrase, tuple[str, tuple[int, int], bool]] = {}
    for number, parts in enumerate(_windows(blocks)):
        words = b"".join(parts).translate(WORDS_ONLY).split()
        present = vocabulary.intersection(words)
        candidates = [phrase for phrase in wanted if phrase.words <= present]
        if len(candidates) > _WORTH_A_FINER_SIEVE:
            neighbours = set(zip(words, words[1:]))
            candidates = [phrase for phrase in candidates if phrase.pairs <= neighbours]
        if not candidates:
            continue
        text = b" ".join(b"".join(parts).split())
        lower = text.lower()
        # Generous by a few bytes either way: a match seen twice does no harm.
        first = max(len(b" ".join(parts[0].split())) - 8, 0)
        last = len(text) - len(b" ".join(parts[2].split())) + 8
        for phrase in candidates:
            for start, end in phrase.find(lower, first, last):
                warning = _in_a_warning(lower, start)
                if not warning or phrase not in found:
                    found[phrase] = (text[start:end].decode(), (number, start), warning)
                if not warning:
                    wanted.remove(phrase)
                    break
    return [Hit(signature, *found[signature.phrase]) for signature in signatures if signature.phrase in found]


def _windows(blocks: Iterable[bytes]) -> Iterator[tuple[bytes, bytes, bytes]]:
    """Cleaned text in turn, each piece with a margin of what comes before and after it."""
    before = pending = b""
    for block in _cleaned(blocks):
        pending += block
        if len(pending) > 2 * _MARGIN:
            body, pending = pending[:-_MARGIN], pending[-_MARGIN:]
            yield before, body, pending
            before = body[-_MARGIN:]
    yield before, pending, b""


def _cleaned(blocks: Iterable[bytes]) -> Iterator[bytes]:
    held = b""
    for block in blocks:
        data = held + block
        # An escape sequence may be cut at the end, and none contains a space.
        cut = data.rfind(b" ", -_MARGIN) + 1 or len(data)
        data, held = data[:cut], data[cut:]
        yield clean(data)
    yield clean(held)


def _in_a_warning(lower: bytes, start: int) -> bool:
    floor = max(start - _SAME_MESSAGE, 0)
    warned = lower.rfind(b"warning: ", floor, start)
    return warned >= 0 and not any(lower.find(word, warned, start) >= 0 for word in (b"error: ", b"traceback"))
