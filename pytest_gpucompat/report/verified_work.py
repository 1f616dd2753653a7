"""What a report shows of verified programs and tests: the share of device time, what was compared, and what was not."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, Sequence

from ..model.phrases import percent
from ..model.reports import ID_PREFIX, Report, Row

_MOST_PROGRAMS = 6
_MOST_NAMES = 150
_PREFIX = ID_PREFIX + "verify-"


class WorkLine(NamedTuple):
    """All the calls of one name. An earlier release's report has no share."""

    name: str
    share: str
    # How many distinct calls were compared, or why none or not all were
    note: str


class VerifiedWork(NamedTuple):
    """One verified program, or all the verified tests, summed over hosts and devices."""

    title: str
    # From 0 to 1. None in an earlier release's report.
    coverage: float | None
    # Such as "97% of the GPU's time was verified"
    headline: str
    counts: str
    compared: list[WorkLine]
    unverified: list[WorkLine]


def verified_work(report: Report) -> list[VerifiedWork]:
    """Sum up each verified program. Many programs, such as a suite's tests, are summed up as one."""
    groups: dict[str, list[Row]] = {}
    for row in report.checks:
        if row.id.startswith(_PREFIX) and "calls" in _mapping(row.details.get("operators")):
            groups.setdefault(row.id[len(_PREFIX) :], []).append(row)
    if len(groups) > _MOST_PROGRAMS:
        groups = {f"{len(groups):,} tests and programs": [row for rows in groups.values() for row in rows]}
    return [_summed(title, rows) for title, rows in groups.items()]


def _summed(title: str, rows: Sequence[Row]) -> VerifiedWork:
    counts = dict.fromkeys(("compared", "distinct", "sampled", "calls"), 0.0)
    reasons: dict[str, str] = {}
    totals: dict[str, dict[str, float]] = {}
    for row in rows:
        tally = row.details["operators"]
        _add_numbers(counts, tally)
        for name, reason in _mapping(tally.get("unverified")).items():
            reasons[name] = str(reason)
        for name, work in _mapping(tally.get("by_name")).items():
            if name not in totals:
                totals[name] = dict.fromkeys(("compared", "seconds", "verified_seconds"), 0.0)
            _add_numbers(totals[name], _mapping(work))

    seconds = sum(work["seconds"] for work in totals.values())
    verified = {name: work["verified_seconds"] for name, work in totals.items() if work["compared"]}
    missing = dict.fromkeys(reasons, 0.0)
    for name in reasons.keys() & totals.keys():
        missing[name] = totals[name]["seconds"] - totals[name]["verified_seconds"]

    coverage, headline = None, ""
    if seconds:
        coverage = min(1.0, sum(work["verified_seconds"] for work in totals.values()) / seconds)
        device = "CPU" if all(row.device == "cpu" for row in rows) else "GPU"
        headline = f"{percent(coverage)} of the {device}'s time was verified"
    words = f"{counts['compared']:,.0f} of {counts['distinct']:,.0f} distinct calls compared"
    if counts["sampled"]:
        words += f" ({counts['sampled']:,.0f} sampled)"
    words += f", of {counts['calls']:,.0f} made"
    compared = _lines(verified, seconds, lambda name: f"{totals[name]['compared']:,.0f} compared")
    return VerifiedWork(title, coverage, headline, words, compared, _lines(missing, seconds, reasons.__getitem__))


def _lines(seconds_by_name: dict[str, float], total: float, note: Callable[[str], str]) -> list[WorkLine]:
    """List the names, the longest time first."""
    names = sorted(seconds_by_name, key=lambda name: (-seconds_by_name[name], name))
    lines = []
    for name in names[:_MOST_NAMES]:
        has_time = total and seconds_by_name[name] > 0
        lines.append(WorkLine(name, percent(min(1.0, seconds_by_name[name] / total)) if has_time else "", note(name)))
    if len(names) > _MOST_NAMES:
        lines.append(WorkLine(f"{len(names) - _MOST_NAMES:,} more", "", "see the JSON report"))
    return lines


def _mapping(value: object) -> dict[str, Any]:
    """A row's details are free in form, so a stored report may hold anything there."""
    return value if isinstance(value, dict) else {}


def _add_numbers(totals: dict[str, float], given: dict[str, Any]) -> None:
    for name in totals:
        if isinstance(given.get(name), (int, float)) and 0 <= given[name] < 1e18:
            totals[name] += given[name]


def verified_work_markdown(report: Report, escape: Callable[[str], str]) -> list[str]:
    """Return a block of Markdown for each verified program. `escape` turns a text into Markdown."""
    blocks = []
    for work in verified_work(report):
        summary = f"**{escape(work.headline)}**: {work.counts}" if work.headline else work.counts
        lines = [f"### Verified: {escape(work.title)}", "", summary]
        if work.unverified:
            lines += ["", "| Not verified | Time | Why |", "| --- | ---: | --- |"]
            lines += [f"| {' | '.join(map(escape, line))} |" for line in work.unverified]
        if work.compared:
            names = [f"{line.name} ({line.share})" if line.share[:1].isdigit() else line.name for line in work.compared]
            lines += ["", f"Compared: {', '.join(map(escape, names))}"]
        blocks.append("\n".join(lines))
    return blocks
