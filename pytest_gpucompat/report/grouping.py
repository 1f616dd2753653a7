"""Rows that tell the same story, gathered so that a report tells it once."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Hashable, Iterable

from ..model.findings import Finding
from ..model.reports import Row
from ..model.words import Confidence, Outcome, Severity
from .figures import SLOW_DEVICE
from .wording import UNKNOWN_CAUSE, short, some

# Two findings with one of these causes have nothing in common unless their evidence is the same.
_CATCH_ALL_CAUSES = (UNKNOWN_CAUSE, "requirement-unmet")
_MOST_FIGURES = 10


@dataclass
class Story:
    finding: Finding
    first: Row
    # Each row that tells it, with its own finding.
    sources: list[tuple[Row, Finding]] = field(default_factory=list)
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
            key = (finding.severity, finding.cause, finding.culprit, finding.fix, tuple(finding.commands), apart)
            story = found.setdefault(key, Story(finding, row))
            story.checks[short(row.id)] = story.hosts[row.host] = None
            story.sources.append((row, finding))
    for story in found.values():
        if story.finding.cause == SLOW_DEVICE:
            story.finding = replace(story.finding, evidence=_figures_of_all(story))
    return _without_warnings_that_repeat_a_failure(sorted(found.values(), key=lambda story: not story.finding.is_error))


def _without_warnings_that_repeat_a_failure(told: list[Story]) -> list[Story]:
    """One slowness may be under a floor in one check and only a warning in the next. `told` has its failures first."""
    failures: dict[Hashable, Story] = {}
    kept = []
    for story in told:
        finding = story.finding
        key = (finding.culprit, finding.fix, tuple(finding.commands))
        if finding.cause == SLOW_DEVICE and finding.is_error:
            failures[key] = story
        elif finding.cause == SLOW_DEVICE and key in failures:
            where = "" if story.hosts == failures[key].hosts else f" on {some(story.hosts)}"
            evidence = failures[key].finding.evidence
            evidence.append(f"also a warning in {some(story.checks)}{where}")
            evidence += [line for line in finding.evidence if line not in evidence]
            continue
        kept.append(story)
    return kept


def _figures_of_all(story: Story) -> list[str]:
    """Each slow row has figures of its own. What all of them say is said once."""
    places: dict[str, dict[str, None]] = {}
    for row, finding in story.sources:
        for line in finding.evidence:
            places.setdefault(line, {})[f"{row.host} {row.device}" if len(story.hosts) > 1 else row.device] = None
    everywhere = len({place for own in places.values() for place in own})
    common = [line for line, own in places.items() if len(own) == everywhere]
    particular = [f"{some(own)}: {line}" for line, own in places.items() if len(own) < everywhere]
    if len(particular) > _MOST_FIGURES:
        particular[_MOST_FIGURES:] = [f"and {len(particular) - _MOST_FIGURES} more"]
    return particular + common


def _worth_telling(row: Row) -> list[Finding]:
    warnings = [each for each in row.findings if each.severity == Severity.WARNING]
    if row.outcome != Outcome.FAILED:
        return warnings
    unexplained = Finding(UNKNOWN_CAUSE, confidence=Confidence.POSSIBLE, evidence=[row.reason or "no reason given"])
    return [next((each for each in row.findings if each.is_error), unexplained), *warnings]
