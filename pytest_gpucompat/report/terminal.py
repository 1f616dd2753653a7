"""Plain text for the terminal: the header, a failure, the closing summary and the verdict."""

from __future__ import annotations

import re
import shutil
import sys
import textwrap
from dataclasses import replace
from typing import Hashable, Iterable, Iterator, Sequence

from ..matrix.known_libraries import shown_in_header
from ..model.findings import Finding
from ..model.reports import HostRecord, Report, Row
from ..model.words import DeviceKind, Outcome
from .fleet import QuantitySummary, hosts_to_drain, summaries
from .grouping import FindingGroup, group_findings
from .hosts import LABEL, describe_gpus, describe_torch, fact_table
from .text_safety import printable
from .verified_work import workload_lines
from .wording import describe_cause, describe_verdict, finding_fields, list_some, notes, shortened

WIDEST = 120
_NARROWEST = 40
_MARGIN = 13
# The start of a line that continues in a column of its own.
_LABEL = re.compile(r"  [a-z ]{1,10}: +|measurements: |gpucompat: | *")
# Pasted, or read by scripts.
_KEPT_WHOLE = re.compile(r" *reproduce\b|gpucompat verdict: |report written to ")
_IN_BACKTICKS = re.compile(r"`[^`]*`")
_MAX_WARNINGS_PER_CAUSE = 2
_MAX_MEASUREMENTS = 12
_MAX_HOSTS_TO_DRAIN = 20
_MAX_DIFFERENCES = 15
_MAX_VALUES_PER_FACT = 4


def matrix_lines(host: HostRecord) -> list[str]:
    """Describe this host's hardware, libraries and warnings. The record must have every key, unlike a stored one."""
    lines = [_hardware_line(host), _libraries_line(host)]
    for warning in host["warnings"]:
        lines.append(f"warning: {warning}")
    return [printable(line) for line in lines]


def _hardware_line(host: HostRecord) -> str:
    text = describe_gpus(host)
    if host["driver"]:
        text += f", driver {host['driver']}"
        if host["driver_cuda"]:
            text += f" (CUDA {host['driver_cuda']})"
    if host["notes"]:
        text += f" ({'; '.join(host['notes'])})"
    return text


def _libraries_line(host: HostRecord) -> str:
    text = f"torch {describe_torch(host)}" if host["torch"] else "no torch"
    for name, version in host["libraries"].items():
        if shown_in_header(name):
            text += f", {name} {version}"
    return text


def finding_lines(finding: Finding) -> list[str]:
    """Lay out a finding's cause, evidence, fix and commands."""
    lines = []
    for label, texts in finding_fields(finding).items():
        lines += _labelled(label, texts)
    if finding.commands:
        # The commands go under their label and not beside it, so that whole lines can be pasted.
        lines.append("  commands:")
        lines += _labelled("", finding.commands)
    return lines


def failure_text(rows: Sequence[Row]) -> str:
    """Explain one check's failed rows: what failed, the cause, the evidence, the fix, and last the raw error."""
    rows_by_reason: dict[str | None, list[Row]] = {}
    for row in rows:
        if row.outcome in (Outcome.FAILED, Outcome.XFAILED):
            rows_by_reason.setdefault(row.reason, []).append(row)
    paragraphs = ["\n".join(_failure_lines(group)) for group in rows_by_reason.values()]
    return printable("\n\n".join(paragraphs))


def _failure_lines(rows: Sequence[Row]) -> Iterator[str]:
    """Explain rows that failed for the same reason, from the first of them."""
    first = rows[0]
    devices = ", ".join(row.device for row in rows)
    if devices == DeviceKind.CPU:
        yield str(first.reason)
    else:
        yield f"{first.reason} [{devices}]"
    if first.intermittent:
        yield from _labelled("repeats", ["no: intermittent, it passed when run again"])
    explained_in = first.details.get("same_as")
    if first.findings and explained_in:
        if first.findings[0].is_error:
            yield from _labelled("cause", [describe_cause(first.findings[0])])
        yield from _labelled("same as", [f"{explained_in}, which has the evidence, the fix and the raw error"])
        return
    for finding in first.findings:
        yield from finding_lines(finding)
    if first.reproduce:
        yield from _labelled("reproduce", [first.reproduce])
    if first.error:
        yield f"\n{first.error}"


def summary_lines(report: Report) -> Iterator[str]:
    """Yield the closing summary: each cause once, how the hosts differ, the measurements, and the hosts to drain."""
    causes = _cause_lines(report)
    if sys.stdout.isatty():
        yield from wrapped(causes, min(shutil.get_terminal_size().columns, WIDEST))
    else:
        yield from causes
    yield from _host_difference_lines(report)
    yield from measurement_lines(report)
    yield from map(printable, workload_lines(report))
    yield from map(printable, notes(report))
    drain = hosts_to_drain(report)
    if drain:
        yield printable(f"hosts to drain: {list_some(drain, _MAX_HOSTS_TO_DRAIN)}")


def _cause_lines(report: Report) -> Iterator[str]:
    warned_checks: dict[str, list[str]] = {}
    first_to_show: dict[tuple[str, ...], str] = {}
    for group in _one_for_each_command(group_findings(report.checks)):
        finding = group.finding
        where = list_some(group.checks)
        if not finding.is_error:
            warned_checks.setdefault(finding.cause, []).append(where)
            if len(warned_checks[finding.cause]) > _MAX_WARNINGS_PER_CAUSE:
                continue
        if len(report.hosts) > 1:
            where += f" on {list_some(group.hosts)}"
        label = "FAILED" if finding.is_error else "WARNING"
        yield printable(f"{label} {where}")
        commands = tuple(finding.commands)
        if commands in first_to_show:
            yield from finding_lines(replace(finding, commands=[]))
            yield from _labelled("same as", [f"{first_to_show[commands]}, whose commands fix this too"])
            continue
        if commands:
            first_to_show[commands] = next(iter(group.checks))
        yield from finding_lines(finding)
    for cause, checks in warned_checks.items():
        not_shown = checks[_MAX_WARNINGS_PER_CAUSE:]
        if not_shown:
            yield printable(f"WARNING {cause} also in {list_some(not_shown, 8)}; a report has the details")


def _one_for_each_command(groups: Iterable[FindingGroup]) -> list[FindingGroup]:
    """Join the groups that have one cause and the same commands, as torch and its companions often do."""
    kept: dict[Hashable, FindingGroup] = {}
    for group in groups:
        finding = group.finding
        key = (finding.severity, finding.cause, *finding.commands) if finding.commands else id(group)
        first = kept.setdefault(key, group)
        if first is not group:
            # The heading names every check, so one more example is enough.
            if not any(line.startswith("also: ") for line in first.finding.evidence):
                more = [f"also: {line}" for line in finding.evidence[:1] if line not in first.finding.evidence]
                first.finding = replace(first.finding, evidence=[*first.finding.evidence, *more])
            first.checks.update(group.checks)
            first.hosts.update(group.hosts)
    return list(kept.values())


def _host_difference_lines(report: Report) -> Iterator[str]:
    if len(report.hosts) < 2:
        return
    table = fact_table(report)
    differing = [fact for fact in table if len(table[fact]) > 1 and not fact.startswith(LABEL)]
    for fact in differing[:_MAX_DIFFERENCES]:
        most_common = list(table[fact].items())[:_MAX_VALUES_PER_FACT]
        values = "; ".join(f"{value} on {list_some(hosts)}" for value, hosts in most_common)
        yield printable(f"hosts differ in {fact}: {values}")
    if len(differing) > _MAX_DIFFERENCES:
        yield f"hosts differ in {len(differing) - _MAX_DIFFERENCES} more ways; the HTML report has them all"


def describe_measurements(report: Report) -> list[str]:
    """Describe each of the report's measurements, or the first few of many."""
    entries = [_describe_measurement(summary) for summary in summaries(report)]
    return shortened(entries, _MAX_MEASUREMENTS, "more in a report")


def measurement_lines(report: Report) -> list[str]:
    """List the measurements, as many in a line as fit."""
    lines: list[str] = []
    for entry in describe_measurements(report):
        if not lines:
            lines.append(f"measurements: {entry}")
        elif len(f"{lines[-1]}, {entry}") < WIDEST:
            lines[-1] += f", {entry}"
        else:
            lines.append(f"              {entry}")
    return [printable(line) for line in lines]


def _describe_measurement(summary: QuantitySummary) -> str:
    remarks = list(summary.remarks())
    if len(summary.measurements) > 1:
        remarks.insert(0, summary.extremes)
    text = f"{summary.label} {summary.amount}"
    if remarks:
        text += f" ({', '.join(remarks)})"
    return text


def verdict_line(report: Report) -> str:
    """Return the last line of a run: the verdict and what it means."""
    return printable(f"gpucompat verdict: {report.verdict} - {describe_verdict(report)}")


def wrapped(lines: Iterable[str], width: int) -> list[str]:
    """Wrap prose between words, under its label. Commands stay whole, also those in backticks, and so do paths."""
    result = []
    in_commands = False
    for line in [part for text in lines for part in text.split("\n")]:
        in_commands = line == "  commands:" or (in_commands and line.startswith(" " * _MARGIN))
        if in_commands or len(line) <= width or _KEPT_WHOLE.match(line):
            result.append(line)
        else:
            result += _wrap_line(line, max(width, _NARROWEST))
    return result


def _wrap_line(line: str, width: int) -> list[str]:
    label = _LABEL.findall(line)[0]
    # Printable text has no NUL, so that can stand for the spaces at which no line may end.
    prose = _IN_BACKTICKS.sub(lambda match: match[0].replace(" ", "\0"), line[len(label) :])
    pieces = textwrap.wrap(
        prose,
        width,
        initial_indent=label,
        subsequent_indent=" " * len(label),
        break_long_words=False,
        break_on_hyphens=False,
    )
    # A new line may start with what a CI runner would obey.
    return [printable(piece.replace("\0", " ")) for piece in pieces]


def _labelled(label: str, texts: Iterable[str]) -> list[str]:
    """Indent the lines of these texts, with the label in the margin of the first."""
    margin = f"{label}:" if label else ""
    lines = []
    for text in texts:
        for line in printable(text).splitlines():
            lines.append(f"  {margin:<11}{line}")
            margin = ""
    return lines
