"""The catalogue of causes, read and checked from causes.toml and signatures.toml."""

from __future__ import annotations

import functools
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterable, Sequence

from ...model.words import Confidence
from .phrases import Phrase

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


@dataclass(frozen=True)
class Signature:
    cause: str
    phrase: Phrase
    confidence: str = "likely"
    # Its place among the causes of an ambiguous text, most common first.
    rank: int = 0
    culprit: str | None = None
    fix: str | None = None


@dataclass(frozen=True)
class Cause:
    id: str
    meaning: str
    fix: str
    source: str
    blame: str | None = None
    # How to tell it from the other candidates for an ambiguous text.
    test: str | None = None
    confirmed_by: tuple[str, ...] = ()
    ruled_out_by: tuple[str, ...] = ()
    signatures: tuple[Signature, ...] = ()


@functools.lru_cache(maxsize=None)
def catalogue() -> dict[str, Cause]:
    causes = _read("../../model/causes.toml")
    signatures: dict[str, list[Signature]] = {name: [] for name in causes}
    for group in _read("signatures.toml")["signature"]:
        for signature in _signatures(**group):
            signatures[signature.cause].append(signature)
    return {
        name: Cause(name, signatures=tuple(signatures[name]), **{key: _frozen(value) for key, value in fields.items()})
        for name, fields in causes.items()
    }


def _signatures(
    causes: list[str],
    texts: list[str],
    unless: Sequence[str] = (),
    unless_after: Sequence[str] = (),
    **options: Any,
) -> Iterable[Signature]:
    options.setdefault("confidence", "likely" if len(causes) == 1 else "possible")
    if options["confidence"] not in list(Confidence):
        raise ValueError(f"signatures.toml: bad confidence {options['confidence']!r}")
    phrases = [Phrase(text, unless, unless_after) for text in texts]
    return [Signature(cause, phrase, rank=rank, **options) for phrase in phrases for rank, cause in enumerate(causes)]


def _read(name: str) -> dict[str, Any]:
    return tomllib.loads((Path(__file__).parent / name).read_text("utf-8"))


def _frozen(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value
