"""The error texts of every cause, made ready for matching."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Iterator

from ...model.causes import ErrorTexts, causes
from ...model.words import Confidence
from .phrases import Phrase


@dataclass(frozen=True)
class Signature:
    """One text pointing to one cause. An ambiguous text has a signature for each candidate."""

    cause: str
    phrase: Phrase
    confidence: Confidence
    # Its place among the candidates, most common first.
    rank: int
    culprit: str | None
    fix: str | None


@functools.lru_cache(maxsize=None)
def signatures() -> tuple[Signature, ...]:
    return tuple(
        signature for cause in causes().values() for errors in cause.errors for signature in _of(cause.id, errors)
    )


def _of(cause_id: str, errors: ErrorTexts) -> Iterator[Signature]:
    for text in errors.texts:
        phrase = Phrase(text, errors.unless, errors.unless_after)
        for rank, candidate in enumerate([cause_id, *errors.other_candidates]):
            yield Signature(candidate, phrase, errors.confidence, rank, errors.culprit, errors.fix)
