"""The Markdown report, short enough for a CI job's summary or a bug report."""

from __future__ import annotations

import html
import re
from collections import Counter
from typing import Iterable, Iterator

from ..model.reports import Report
from ..model.words import DeviceKind, Outcome
from .diff import Difference
from .fleet import QuantitySummary, hosts_to_drain, summaries
from .grouping import FindingGroup, group_findings
from .hosts import LOADED, describe_place, fact_table, is_gpu_stack, labels_in, machine_facts
from .text_safety import printable
from .verified_work import verified_work_markdown, workload_lines
from .wording import (
    INTERMITTENT,
    describe_verdict,
    finding_fields,
    format_date,
    format_labels,
    list_some,
    marked_test_lines,
    notes,
    operator_coverage,
    short_id,
    shortened,
)

# GitHub takes 65,536 characters in an issue. The sections come in order of importance, and the tail is cut.
_MAX_LENGTH = 60_000
_MAX_TEXT_LENGTH = 1500
_MAX_REASON_LENGTH = 200
_MAX_CAUSES = 12
_MAX_LINES = 50
_MAX_PLACES = 8
_MAX_TEXTS_PER_FIELD = 14
_MAX_VALUES_PER_FACT = 5
_MAX_MATRIX_LINES = 120

_MARKUP = re.compile(
    r"""
    [\\`*\[\]|~$]                 # special anywhere
    | (?<![^\W_])_ | _(?![^\W_])  # an underscore at the edge of a word
    | ^[-+\#]                     # a bullet or a heading
    | (?<=^\d)[.)](?=[ ])         # a numbered list
    | :(?=//) | (?<=www)\.        # an automatic link
    """,
    re.VERBOSE,
)


def render_markdown(report: Report, difference: Difference | None = None) -> str:
    """Render a report as Markdown, with what changed since the baseline if `difference` is given."""
    text = ""
    for block in _blocks(report, difference):
        if len(text) + len(block) > _MAX_LENGTH:
            return text + "The rest is in the JSON or HTML report.\n"
        text += block + "\n\n"
    return text


def escape(text: str) -> str:
    """Turn text into one line of Markdown in which nothing is markup, a link or a mention."""
    line = " ".join(printable(text).split())[:_MAX_TEXT_LENGTH]
    line = _MARKUP.sub(r"\\\g<0>", line)
    return html.escape(line, quote=False).replace("@", "@&#8203;")


def bullets(lines: Iterable[str]) -> str:
    """Make a bulleted list of plain texts."""
    return "\n".join(f"- {escape(line)}" for line in lines)


def table_row(*cells: str) -> str:
    """Make one row of a table from plain texts."""
    return f"| {' | '.join(map(escape, cells))} |"


def _blocks(report: Report, difference: Difference | None) -> Iterator[str]:
    yield f"## gpucompat: {report.verdict}"
    if report.merged:
        yield "<!-- merged -->"  # files.py recognises a merged report by this line.
    yield escape(describe_verdict(report))
    yield _machine_section(report)

    drain = [f"{host}: {reason}" for host, reason in hosts_to_drain(report).items()]
    if drain:
        yield f"### Hosts to drain: {len(drain)}"
        yield bullets(shortened(drain, _MAX_LINES))

    groups = group_findings(report.checks)
    for group in groups[:_MAX_CAUSES]:
        yield _cause_section(group, report)
    if len(groups) > _MAX_CAUSES:
        yield f"{len(groups) - _MAX_CAUSES} more causes and warnings are in the JSON or HTML report."

    yield from verified_work_markdown(report, escape)
    if difference:
        date = f" of {escape(format_date(difference.since))}" if difference.since else ""
        yield f"### Since the baseline{date}\n\n" + bullets(difference.lines())
    measured = summaries(report)
    if measured:
        yield _measurements_section(measured)
    replays = workload_lines(report)
    if replays:
        yield bullets(replays)
    remarks = notes(report) + shortened(_operator_lines(report), _MAX_LINES)
    if remarks:
        yield bullets(remarks)
    if report.marked_tests:
        yield bullets(marked_test_lines(report.marked_tests))
    yield _matrix_section(report)
    yield _checks_section(report)


def _machine_section(report: Report) -> str:
    facts = {"date": format_date(report.created), **machine_facts(report), "labels": format_labels(labels_in(report))}
    return "\n".join(f"- **{name}:** {escape(value)}" for name, value in facts.items() if value)


def _cause_section(group: FindingGroup, report: Report) -> str:
    finding = group.finding
    row = group.first
    heading = "Failed" if finding.is_error else "Warning"
    lines = [f"### {heading}: {escape(list_some(group.checks))}", "", f"- **on:** {escape(list_some(group.hosts))}"]

    fields = finding_fields(finding)
    if finding.is_error:
        fields = {"error": [row.reason or ""], **fields}
        if row.reproduce:
            fields["reproduce"] = [row.reproduce]
        if row.intermittent:
            fields["repeats"] = [INTERMITTENT]
    fields = {"where": _places(group, report), **fields}
    if group.differs_by_host:
        fields.pop("error", None)
        fields = {(f"evidence on {row.host}" if label == "evidence" else label): fields[label] for label in fields}
    for label, texts in fields.items():
        if len(texts) == 1:
            lines.append(f"- **{escape(label)}:** {escape(texts[0])}")
        elif texts:
            lines.append(f"- **{escape(label)}:**")
            for text in texts[:_MAX_TEXTS_PER_FIELD]:
                lines.append(f"  - {escape(text)}")

    if finding.commands:
        lines += ["", _shell_block(finding.commands)]
    if finding.is_error and row.error:
        lines += ["", _raw_error_block(row.error)]
    return "\n".join(lines)


def _places(group: FindingGroup, report: Report) -> list[str]:
    """Name each GPU that has the cause, with its own error if the hosts' differ."""
    with_errors = group.differs_by_host and group.finding.is_error
    places = []
    for row in group.rows_by_place():
        place = describe_place(row, report)
        if with_errors:
            places.append(f"{place}: {(row.reason or '')[:_MAX_REASON_LENGTH]}")
        elif row.device != DeviceKind.CPU:
            places.append(place)
    return shortened(places, _MAX_PLACES)


def _shell_block(commands: list[str]) -> str:
    script = printable("\n".join(commands))
    fence = "```"
    while fence in script:
        fence += "`"
    return f"{fence}sh\n{script}\n{fence}"


def _raw_error_block(error: str) -> str:
    tail = html.escape(printable(error[-_MAX_TEXT_LENGTH:]), quote=False)
    tail = tail.replace("\n\n", "\n&nbsp;\n")  # In some renderers an empty line ends a block of HTML.
    return f"<details><summary>Raw error</summary>\n\n<pre>{tail}</pre>\n\n</details>"


def _measurements_section(measured: list[QuantitySummary]) -> str:
    lines = ["### Measurements", "", "| Measurement | Value | Notes |", "| --- | ---: | --- |"]
    for summary in measured[:_MAX_LINES]:
        remarks = list(summary.remarks())
        if len(summary.measurements) > 1:
            remarks.insert(0, f"median of {len(summary.measurements):,}, from {summary.extremes}")
        if summary.outliers:
            remarks.append(f"slow: {summary.describe_outliers(5)}")
        lines.append(table_row(summary.label, summary.amount, "; ".join(remarks)))
    if len(measured) > _MAX_LINES:
        lines.append(f"| and {len(measured) - _MAX_LINES} more | | |")
    return "\n".join(lines)


def _operator_lines(report: Report) -> list[str]:
    """Say how much of each replayed workload was compared."""
    replays = {row.id: row for row in report.checks if "workload" in row.details}
    lines = []
    for row in replays.values():
        coverage = operator_coverage(row)
        if coverage is None:
            continue
        line = f"{short_id(row.id)}: {coverage.summary}"
        if coverage.unverified:
            operators = [f"{operator} ({why})" for operator, why in coverage.unverified.items()]
            line += f"; not verified: {list_some(operators, 20)}"
        lines.append(line)
    return lines


def _matrix_section(report: Report) -> str:
    lines = ["### Matrix", "", "| | Value | Hosts |", "| --- | --- | --- |"]
    for fact, hosts_by_value in fact_table(report).items():
        always_shown = is_gpu_stack(fact) and not fact.startswith(LOADED)
        if len(hosts_by_value) == 1 and not always_shown:
            continue
        for value, hosts in list(hosts_by_value.items())[:_MAX_VALUES_PER_FACT]:
            whole_fleet = len(hosts) > 1 and len(hosts) == len(report.hosts)
            lines.append(table_row(fact, value, "all" if whole_fleet else list_some(hosts)))
    return "\n".join(lines[:_MAX_MATRIX_LINES])


def _checks_section(report: Report) -> str:
    tallies: dict[str, Counter[Outcome]] = {}
    reasons = {}
    for row in report.checks:
        tallies.setdefault(row.id, Counter())[row.outcome] += 1
        if row.reason:
            reasons[row.id] = row.reason[:_MAX_REASON_LENGTH]
    lines = ["<details><summary>All checks</summary>", "", "| Check | Outcome | Reason |", "| --- | --- | --- |"]
    failed_first = sorted(tallies, key=lambda check: Outcome.FAILED not in tallies[check])
    for check in failed_first:
        lines.append(table_row(short_id(check), _describe_tally(tallies[check]), reasons.get(check, "")))
    lines += ["", "</details>"]
    return "\n".join(lines)


def _describe_tally(tally: Counter[Outcome]) -> str:
    if sum(tally.values()) == 1:
        return str(next(iter(tally)))
    return ", ".join(f"{count} {outcome}" for outcome, count in tally.items())
