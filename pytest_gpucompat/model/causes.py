"""The catalogue of causes, and findings that take their blame and fix from it."""

from __future__ import annotations

import functools
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Iterable, Sequence

from .findings import Finding
from .words import Blame, Confidence, Severity

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


@dataclass(frozen=True)
class Cause:
    id: str
    meaning: str
    fix: str
    source: str
    blame: Blame | None = None
    # How to tell it from the other candidates for an ambiguous text.
    test: str | None = None
    confirmed_by: Sequence[str] = ()
    ruled_out_by: Sequence[str] = ()


@functools.lru_cache(maxsize=None)
def causes() -> dict[str, Cause]:
    entries = tomllib.loads(Path(__file__).with_name("causes.toml").read_text("utf-8"))
    return {name: Cause(name, **fields) for name, fields in entries.items()}


def finding(
    cause: str,
    culprit: str | None,
    evidence: Iterable[str],
    fix: str | None = None,
    severity: Severity = Severity.ERROR,
    confidence: Confidence = Confidence.CERTAIN,
) -> Finding:
    """A finding with the catalogue's blame, and its fix unless a more specific one is given."""
    entry = causes()[cause]
    return Finding(cause, severity, confidence, entry.blame, culprit, list(evidence), fix or entry.fix)
