"""How far a check's failure or absence reaches in a fleet, and whether that grew. Host names may all have changed."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from ..model.reports import Report
from ..model.words import Outcome
from .copies import given_name


@dataclass
class Extent:
    """One check in one report."""

    hosts: int
    failed: set[str] = field(default_factory=set)
    ran: set[str] = field(default_factory=set)
    listed: set[str] = field(default_factory=set)
    rows: int = 0
    failed_rows: int = 0


def extents(report: Report) -> dict[str, Extent]:
    found = {name: Extent(len(report.hosts)) for name in dict.fromkeys(row.id for row in report.checks)}
    for row in report.checks:
        extent = found[row.id]
        extent.rows += 1
        extent.listed.add(row.host)
        if row.outcome != Outcome.SKIPPED:
            extent.ran.add(row.host)
        if row.outcome == Outcome.FAILED:
            extent.failed.add(row.host)
            extent.failed_rows += 1
    return found


def same_hosts(old: Report, new: Report) -> set[str]:
    """Names that mean one host in both. Namesakes are numbered in the order of merging, so theirs do not."""
    before, after = (Counter(map(given_name, report.hosts)) for report in (old, new))
    return {name for name in old.hosts if name in new.hosts and before[name] == after[name] == 1}


def _grew(count_before: int, total_before: int, count: int, total: int) -> bool:
    """In number and as a share, so that a fleet that only changed its size is no news."""
    return count > count_before and count * total_before > count_before * total


def fails_more_widely(before: Extent, after: Extent, same: set[str]) -> str | None:
    hosts = f"on {len(after.failed)} of {after.hosts} hosts, was {len(before.failed)} of {before.hosts}"
    if _grew(len(before.failed), before.hosts, len(after.failed), after.hosts):
        return hosts
    if newcomers := (after.failed - before.failed) & same:
        return f"{hosts}; new on {min(newcomers)}"
    if _grew(before.failed_rows, before.rows, after.failed_rows, after.rows):
        return f"on {after.failed_rows} of {after.rows} devices, was {before.failed_rows} of {before.rows}"
    return None


def runs_less_widely(before: Extent, after: Extent, same: set[str]) -> str | None:
    if _grew(len(after.ran), after.hosts, len(before.ran), before.hosts) or (before.ran - after.ran) & same:
        return f"ran on {len(after.ran)} of {after.hosts} hosts, was {len(before.ran)} of {before.hosts}"
    return None


def vanished_hosts(old: Report, new: Report) -> tuple[int, list[str]]:
    """How many hosts fewer there are, and their names if the names that remain leave no doubt."""
    fewer = max(len(old.hosts) - len(new.hosts), 0)
    missing = [name for name in old.hosts if name not in new.hosts]
    return fewer, missing if len(missing) == fewer else []
