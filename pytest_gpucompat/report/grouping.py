"""Rows that tell the same story, gathered so that a report tells it once."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Hashable, Iterable

from ..model.findings import Finding
from ..model.reports import Row
from ..model.words import Confidence, Outcome, Severity
from .wording import UNKNOWN_CAUSE, short

# Two findings with one of these causes have nothing in common unless their evidence is the same.
_CATCH_ALL_CAUSES = (UNKNOWN_CAUSE, "requirement-unmet")


@dataclass
class Story:
    finding: Finding
    first: Row
    # Sets that keep their order.
    checks: dict[str, None] = field(default_factory=dict)
    hosts: dict[str, None] = field(default_factory=dict)


def stories(rows: Iterable[Row]) -> list[Story]:
    """Each failure's first cause and each warning, failures first."""
    found: dict[Hashable, Story] = {}
    for row in rows:
        if not row.findings and row.outcome != Outcome.FAILED:
            continue
        for finding in _worth_telling(row):
            apart = tuple(finding.evidence[:1]) if finding.cause in _CATCH_ALL_CAUSES else ()
            key = (finding.severity, finding.cause, finding.culprit, finding.fix, apart)
            story = found.setdefault(key, Story(finding, row))
            story.checks[short(row.id)] = story.hosts[row.host] = None
    return sorted(found.values(), key=lambda story: not story.finding.is_error)


def _worth_telling(row: Row) -> list[Finding]:
    warnings = [each for each in row.findings if each.severity == Severity.WARNING]
    if row.outcome != Outcome.FAILED:
        return warnings
    unexplained = Finding(UNKNOWN_CAUSE, confidence=Confidence.POSSIBLE, evidence=[row.reason or "no reason given"])
    return [next((each for each in row.findings if each.is_error), unexplained), *warnings]
