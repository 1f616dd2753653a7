"""Rows that tell the same story, gathered so that a report tells it once."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Iterable

from ..model.findings import Finding
from ..model.reports import ID_PREFIX, Row


@dataclass
class Story:
    finding: Finding
    first: Row
    checks: dict[str, None] = field(default_factory=dict)
    hosts: dict[str, None] = field(default_factory=dict)


def short(identifier: str) -> str:
    return identifier.replace(ID_PREFIX, "", 1)


def stories(rows: Iterable[Row]) -> list[Story]:
    """Each failure's first cause and each warning, failures first."""
    found: dict[Any, Story] = {}
    for row in rows:
        if not row.findings and row.outcome != "failed":
            continue
        errors = [each for each in row.findings if each.severity == "error"]
        errors = errors or [Finding("unknown", confidence="possible", evidence=[row.reason or "no reason given"])]
        warnings = [each for each in row.findings if each.severity == "warning"]
        for finding in errors[: row.outcome == "failed"] + warnings:
            apart = tuple(finding.evidence[:1]) if finding.cause in ("unknown", "requirement-unmet") else ()
            key = (finding.severity, finding.cause, finding.culprit, finding.fix, apart)
            story = found.setdefault(key, Story(finding, row))
            story.checks[short(row.id)] = story.hosts[row.host] = None
    return sorted(found.values(), key=lambda story: story.finding.severity != "error")
