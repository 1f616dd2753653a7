"""Plain text for the terminal: the header, a failure, the closing summary and the verdict."""

from __future__ import annotations

from typing import Iterable, Iterator, Sequence

from ..matrix.known_libraries import shown_in_header
from ..model.findings import Finding
from ..model.hosts import HostRecord
from ..model.reports import Report, Row
from ..model.words import DeviceKind, Outcome
from .fleet import Summary, hosts_to_drain, summaries
from .grouping import stories
from .hosts import LABEL, describe_gpus, describe_torch, spread
from .text_safety import printable
from .wording import cause_words, finding_fields, notes, some, verdict_words

_MOST_WARNINGS_OF_A_CAUSE = 2
_MOST_FIGURES = 12
_MOST_HOSTS_TO_DRAIN = 20
_WIDTH = 120
_MOST_DIFFERENCES = 15
_MOST_VALUES_OF_A_FACT = 4


def matrix_lines(host: HostRecord) -> list[str]:
    """For this host, whose record is whole."""
    others = [f"{name} {version}" for name, version in host["libraries"].items() if shown_in_header(name)]
    lines = [_hardware(host), ", ".join([_torch(host), *others]), *(f"warning: {text}" for text in host["warnings"])]
    return list(map(printable, lines))


def _hardware(host: HostRecord) -> str:
    text = describe_gpus(host)
    if host["driver"]:
        text += f", driver {host['driver']}"
        if host["driver_cuda"]:
            text += f" (CUDA {host['driver_cuda']})"
    if host["notes"]:
        text += f" ({'; '.join(host['notes'])})"
    return text


def _torch(host: HostRecord) -> str:
    return f"torch {describe_torch(host)}" if host["torch"] else "no torch"


def finding_lines(finding: Finding) -> list[str]:
    lines = [line for label, texts in finding_fields(finding).items() for line in _labelled(label, texts)]
    if finding.commands:  # Under their label and not beside it, so that whole lines can be pasted.
        lines += ["  commands:", *_labelled("", finding.commands)]
    return lines


def failure_text(rows: Sequence[Row]) -> str:
    """What failed, the cause, the evidence, the fix, and only then the raw error."""
    alike: dict[str | None, list[Row]] = {}
    for row in rows:
        if row.outcome in (Outcome.FAILED, Outcome.XFAILED):
            alike.setdefault(row.reason, []).append(row)
    return printable("\n\n".join("\n".join(_failure_lines(each)) for each in alike.values()))


def _failure_lines(alike: Sequence[Row]) -> Iterator[str]:
    row = alike[0]
    devices = ", ".join(each.device for each in alike)
    yield str(row.reason) if devices == DeviceKind.CPU else f"{row.reason} [{devices}]"
    if row.intermittent:
        yield from _labelled("repeats", ["no: intermittent, it passed when run again"])
    if row.findings and (told_by := row.details.get("same_as")):
        if row.findings[0].is_error:
            yield from _labelled("cause", [cause_words(row.findings[0])])
        yield from _labelled("same as", [f"{told_by}, which has the evidence, the fix and the raw error"])
        return
    for finding in row.findings:
        yield from finding_lines(finding)
    if row.reproduce:
        yield from _labelled("reproduce", [row.reproduce])
    if row.error:
        yield f"\n{row.error}"


def summary_lines(report: Report) -> Iterator[str]:
    """Each cause once, with the checks that share it, then how the hosts differ, and the figures."""
    yield from _cause_lines(report)
    yield from _odd_host_lines(report)
    yield from _figure_lines(report)
    yield from map(printable, notes(report))
    if drain := hosts_to_drain(report):
        yield printable(f"hosts to drain: {some(drain, _MOST_HOSTS_TO_DRAIN)}")


def _figure_lines(report: Report) -> Iterator[str]:
    figures = summaries(report)
    words = list(map(_figure_words, figures[:_MOST_FIGURES]))
    if len(figures) > _MOST_FIGURES:
        words.append(f"and {len(figures) - _MOST_FIGURES} more in a report")
    lines = [f"figures: {words[0]}"] if words else []
    for each in words[1:]:
        if len(f"{lines[-1]}, {each}") < _WIDTH:
            lines[-1] += f", {each}"
        else:
            lines.append(f"         {each}")
    return map(printable, lines)


def _figure_words(summary: Summary) -> str:
    remarks = ", ".join([*([summary.extremes] if len(summary.figures) > 1 else []), *summary.remarks()])
    return f"{summary.label} {summary.amount}" + (f" ({remarks})" if remarks else "")


def _cause_lines(report: Report) -> Iterator[str]:
    warned: dict[str, list[str]] = {}
    for story in stories(report.checks):
        failed = story.finding.is_error
        if not failed:
            warned.setdefault(story.finding.cause, []).append(some(story.checks))
        if failed or len(warned[story.finding.cause]) <= _MOST_WARNINGS_OF_A_CAUSE:
            where = f" on {some(story.hosts)}" if len(report.hosts) > 1 else ""
            yield printable(f"{'FAILED' if failed else 'WARNING'} {some(story.checks)}{where}")
            yield from finding_lines(story.finding)
    for cause, names in warned.items():
        if untold := names[_MOST_WARNINGS_OF_A_CAUSE:]:
            yield printable(f"WARNING {cause} also in {some(untold, 8)}; a report has the details")


def _odd_host_lines(report: Report) -> Iterator[str]:
    differing = [(fact, values) for fact, values in spread(report).items() if len(values) > 1]
    differing = [(fact, values) for fact, values in differing if not fact.startswith(LABEL)]
    for fact, values in differing[:_MOST_DIFFERENCES]:
        shown = [f"{value} on {some(hosts)}" for value, hosts in list(values.items())[:_MOST_VALUES_OF_A_FACT]]
        yield printable(f"hosts differ in {fact}: {'; '.join(shown)}")
    if len(differing) > _MOST_DIFFERENCES:
        yield f"hosts differ in {len(differing) - _MOST_DIFFERENCES} more ways; the HTML report has them all"


def verdict_line(report: Report) -> str:
    return printable(f"gpucompat verdict: {report.verdict} - {verdict_words(report)}")


def _labelled(label: str, texts: Iterable[str]) -> list[str]:
    lines = [line for text in texts for line in printable(text).splitlines()]
    return [f"  {f'{label}:' if label and not index else '':<11}{line}" for index, line in enumerate(lines)]
