"""What a report shows of the user's own work: verified programs and tests, and replayed workloads."""

from __future__ import annotations

import textwrap
from dataclasses import replace
from typing import Any, Callable, NamedTuple, Sequence

from ..model.reports import ID_PREFIX, Report, Row
from ..model.words import percent
from .diff import Difference
from .measurements import format_amount, is_number
from .wording import list_some, short_id
from .workload_calls import CallChange, ReplayedStep, replayed_step, workload_details

# For verified programs and tests.
_MOST_PROGRAMS = 6
_MOST_NAMES = 150
_VERIFY_PREFIX = ID_PREFIX + "verify-"

# For replayed workloads.
_MOST_BARS = 12
_MOST_CALLS_IN_TEXT = 3
_LONGEST_CALL_IN_TEXT = 90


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
    """Sum up each verified program: the share of device time, what was compared, and what was not.

    Many programs, such as a suite's tests, are summed up as one.
    """
    groups: dict[str, list[Row]] = {}
    for row in report.checks:
        if row.id.startswith(_VERIFY_PREFIX) and "calls" in _mapping(row.details.get("operators")):
            groups.setdefault(row.id[len(_VERIFY_PREFIX) :], []).append(row)
    if len(groups) > _MOST_PROGRAMS:
        groups = {f"{len(groups):,} tests and programs": [row for rows in groups.values() for row in rows]}
    return [_summed(title, rows) for title, rows in groups.items()]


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
    compared = _work_lines(verified, seconds, lambda name: f"{totals[name]['compared']:,.0f} compared")
    return VerifiedWork(title, coverage, headline, words, compared, _work_lines(missing, seconds, reasons.__getitem__))


def _work_lines(seconds_by_name: dict[str, float], total: float, note: Callable[[str], str]) -> list[WorkLine]:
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


class CallBar(NamedTuple):
    """One call's share of the step. The widths are percentages of the longest bar."""

    label: str
    module: str
    amount: str
    width: float
    # Its width in the baseline, if it has slowed
    earlier_width: float | None = None
    changes: tuple[str, ...] = ()


class WorkloadPlot(NamedTuple):
    """The plot of one workload, on the device where it was slowest."""

    title: str
    bars: list[CallBar]
    remarks: list[str]


def workload_lines(report: Report) -> list[str]:
    """Say of each workload how long a step takes, which calls cost most, and what was left out."""
    lines = []
    for row, step in _slowest_devices(report):
        lines.append(_workload_title(row, step, report))
        if step:
            for call in step.costliest_first[:_MOST_CALLS_IN_TEXT]:
                signature = textwrap.shorten(call.call, _LONGEST_CALL_IN_TEXT, placeholder=" ...)")
                lines.append(f"  {call.step_ms / step.step_ms:4.0%} {replace(call, call=signature)}")
        lines += [f"  {remark}" for remark in _workload_remarks(row)]
    return lines


def workload_plots(report: Report, difference: Difference | None) -> list[WorkloadPlot]:
    """Make the HTML page's plot of each replayed workload, with the calls that changed since the baseline."""
    all_changes = difference.changed_calls if difference else []
    plots = []
    for row, step in _slowest_devices(report):
        changes = [change for change in all_changes if (change.id, change.host, change.device) == _place(row)]
        plots.append(
            WorkloadPlot(
                _workload_title(row, step, report), _bars(step, changes) if step else [], _workload_remarks(row)
            )
        )
    return plots


def _place(row: Row) -> tuple[str, str, str]:
    return row.id, row.host, row.device


def _slowest_devices(report: Report) -> list[tuple[Row, ReplayedStep | None]]:
    """Choose one row for each workload, so that a fleet's report is no longer than one host's."""
    rows: dict[str, list[Row]] = {}
    for row in report.checks:
        if workload_details(row):
            rows.setdefault(row.id, []).append(row)
    chosen = []
    for own_rows in rows.values():
        row = max(own_rows, key=_step_ms)
        step = replayed_step(row, report.hosts.get(row.host, {}))
        chosen.append((row, step if step and step.step_ms else None))
    return chosen


def _step_ms(row: Row) -> float:
    milliseconds: float = workload_details(row).get("step_ms", 0.0)
    return milliseconds if is_number(milliseconds) else 0.0


def _workload_title(row: Row, step: ReplayedStep | None, report: Report) -> str:
    place = f"{row.host} {row.device}" if len(report.hosts) > 1 else row.device
    facts = []
    replayed = workload_details(row).get("replayed", None)
    if is_number(replayed):
        facts.append(f"{replayed:.1%} replayed")
    if step:
        facts.append(f"{format_amount(step.step_ms, 'ms')} a step")
    return f"{short_id(row.id)} on {place}: {', '.join(facts) or 'the replay did not finish'}"


def _workload_remarks(row: Row) -> list[str]:
    details = workload_details(row)
    remarks = []
    if details.get("leaves_out"):
        remarks.append(f"the time leaves out {details['leaves_out']}")
    tally = row.details.get("operators")
    unverified = tally.get("unverified") if isinstance(tally, dict) else None
    if isinstance(unverified, dict) and unverified:
        remarks.append("not verified: " + list_some([f"{name} ({why})" for name, why in unverified.items()], 5))
    notes = details.get("notes")
    return remarks + (list(map(str, notes)) if isinstance(notes, list) else [])


def _bars(step: ReplayedStep, changes: list[CallChange]) -> list[CallBar]:
    """Give a bar to the costliest calls and to the first that changed, and one bar to all the others."""
    costliest_first = step.costliest_first
    shown = {call.key for call in costliest_first[:_MOST_BARS]}
    shown.update(change.after.key for change in changes[:_MOST_BARS])
    others = [call for call in costliest_first if call.key not in shown]
    others_ms = sum(call.step_ms for call in others)
    longest = max(costliest_first[0].step_ms, others_ms)

    def amount(milliseconds: float) -> str:
        return f"{format_amount(milliseconds, 'ms')}, {milliseconds / step.step_ms:.0%}"

    bars = []
    for call in costliest_first:
        if call.key not in shown:
            continue
        bar = CallBar(call.call, call.module or "", amount(call.step_ms), round(100 * call.step_ms / longest, 2))
        for change in changes:
            if change.after.key == call.key:
                bar = bar._replace(changes=(*bar.changes, str(change).replace(f"{call}: ", "", 1)))
                if change.is_slowdown:
                    bar = bar._replace(earlier_width=round(bar.width / change.factor, 2))
        bars.append(bar)
    if others:
        bars.append(CallBar(f"{len(others)} other calls", "", amount(others_ms), round(100 * others_ms / longest, 2)))
    return bars
