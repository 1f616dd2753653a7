"""What the HTML page shows, as plain values in the order of showing. The markup is all in the template."""

from __future__ import annotations

from typing import Hashable, Iterator, NamedTuple, Sequence

from ..model.reports import Report, Row
from ..model.words import DeviceKind, Outcome, Verdict, Word
from .diff import Difference
from .hosts import Spread, is_gpu_stack, spread
from .wording import INTERMITTENT, UNKNOWN_CAUSE, finding_fields, marked_test_lines, short, some, verdict_words

_FEW_COLUMNS = 8
_MOST_EXPLANATIONS_OF_A_CHECK = 8
_OPEN_AT_FIRST = 3


class Mark(Word):
    """How a cell of the grid looks, worst first. Each is a class in style.css."""

    FAILED = "f"
    ACCEPTED = "x"
    WARNED = "w"
    PASSED = "p"
    SKIPPED = "s"
    NO_RESULT = ""


_MARKS = {
    Outcome.FAILED: Mark.FAILED,
    Outcome.PASSED: Mark.PASSED,
    Outcome.XPASSED: Mark.PASSED,
    Outcome.XFAILED: Mark.ACCEPTED,
    Outcome.SKIPPED: Mark.SKIPPED,
}


class Cell(NamedTuple):
    mark: Mark
    # How many columns it covers, if it speaks for a whole host.
    span: int | None = None


_DEVICE_CELLS = {mark: Cell(mark) for mark in Mark}


class Explanation(NamedTuple):
    cause: str
    where: str
    # Labels and their texts.
    fields: list[tuple[str, str]]
    raw_error: str | None
    is_open: bool


class CheckLine(NamedTuple):
    name: str
    cells: list[Cell]
    skip_reason: str
    explanations: list[Explanation]


class Grid(NamedTuple):
    # By host, the headings of its columns.
    columns: dict[str, list[str]]
    width: int
    is_crowded: bool
    checks: list[CheckLine]


class FactLine(NamedTuple):
    fact: str
    value: str
    where: str
    # Fewer hosts have this value than the first one.
    is_odd: bool


class Page(NamedTuple):
    verdict: Verdict
    meaning: str
    hosts: str
    created: str
    since_baseline: list[str]
    grid: Grid
    marked_tests: list[str]
    main_facts: list[FactLine]
    other_facts: list[FactLine]


def page_of(report: Report, difference: Difference | None) -> Page:
    table = spread(report)
    main = {fact: values for fact, values in table.items() if len(values) > 1 or is_gpu_stack(fact)}
    rest = {fact: values for fact, values in table.items() if fact not in main}
    return Page(
        verdict=report.verdict,
        meaning=verdict_words(report),
        hosts=some(report.hosts),
        created=report.created or "",
        since_baseline=difference.lines() if difference else [],
        grid=_grid(report),
        marked_tests=marked_test_lines(report.marked_tests) if report.marked_tests else [],
        main_facts=list(_fact_lines(main, len(report.hosts))),
        other_facts=list(_fact_lines(rest, len(report.hosts))),
    )


def _grid(report: Report) -> Grid:
    checks: dict[str, list[Row]] = {}
    for row in report.checks:
        checks.setdefault(row.id, []).append(row)
    columns = _devices_by_host(report)
    lines = [
        CheckLine(
            name=short(name),
            cells=list(_cells(rows, columns)),
            skip_reason=next((row.reason or "" for row in rows if row.outcome == Outcome.SKIPPED), ""),
            explanations=_explanations(rows, may_open=position < _OPEN_AT_FIRST),
        )
        for position, (name, rows) in enumerate(sorted(checks.items(), key=lambda entry: _rank(entry[1])))
    ]
    width = sum(map(len, columns.values()))
    is_crowded = width > _FEW_COLUMNS
    if is_crowded:
        columns = {host: [device.replace("cuda:", "") for device in devices] for host, devices in columns.items()}
    return Grid(columns, width, is_crowded, lines)


def _devices_by_host(report: Report) -> dict[str, list[str]]:
    """Failing hosts first. The CPU has a column only on a host without a GPU."""
    devices: dict[str, set[str]] = {host: set() for host in report.hosts}
    for row in report.checks:
        devices[row.host].add(row.device)
    failing = {row.host for row in report.checks if row.outcome == Outcome.FAILED}
    return {
        host: sorted(devices[host] - {DeviceKind.CPU}, key=lambda device: (len(device), device)) or [DeviceKind.CPU]
        for host in sorted(devices, key=lambda host: host not in failing)
    }


def _mark(row: Row) -> Mark:
    return Mark.WARNED if row.findings and row.outcome == Outcome.PASSED else _MARKS[row.outcome]


def _rank(rows: Sequence[Row]) -> int:
    return min(map(list(Mark).index, set(map(_mark, rows))))


def _cells(rows: Sequence[Row], columns: dict[str, list[str]]) -> Iterator[Cell]:
    marks = {(row.host, row.device): _mark(row) for row in rows}
    for host, devices in columns.items():
        if whole_host := marks.get((host, DeviceKind.CPU)):
            yield Cell(whole_host, len(devices))
        else:
            for device in devices:
                yield _DEVICE_CELLS[marks.get((host, device), Mark.NO_RESULT)]


def _explanations(rows: Sequence[Row], may_open: bool) -> list[Explanation]:
    alike: dict[Hashable, list[Row]] = {}
    for row in sorted((row for row in rows if row.findings or row.outcome == Outcome.FAILED), key=_mark):
        alike.setdefault((row.outcome, *((each.cause, each.culprit) for each in row.findings)), []).append(row)
    return [_explanation(each, may_open) for each in list(alike.values())[:_MOST_EXPLANATIONS_OF_A_CHECK]]


def _explanation(alike: Sequence[Row], may_open: bool) -> Explanation:
    row = alike[0]
    fields = []
    if row.reason:
        fields.append(("error", row.reason))
    if row.intermittent:
        fields.append(("repeats", INTERMITTENT))
    for finding in row.findings:
        fields += [(label, "\n".join(texts)) for label, texts in finding_fields(finding).items() if texts]
        if finding.commands:
            fields.append(("commands", "\n".join(finding.commands)))
    if row.reproduce:
        fields.append(("reproduce", row.reproduce))
    return Explanation(
        cause=row.findings[0].cause if row.findings else UNKNOWN_CAUSE,
        where=some(f"{each.host} {each.device}" for each in alike),
        fields=fields,
        raw_error=row.error,
        is_open=may_open and row.outcome == Outcome.FAILED,
    )


def _fact_lines(table: Spread, host_count: int) -> Iterator[FactLine]:
    """The facts in which hosts differ come first."""
    for fact, values in sorted(table.items(), key=lambda entry: len(entry[1]) == 1):
        for position, (value, hosts) in enumerate(values.items()):
            is_odd = position > 0
            if host_count == 1:
                where = ""
            elif len(hosts) == host_count:
                where = "all hosts"
            else:
                where = some(hosts, 12 if is_odd else 3)
            yield FactLine(fact, value, where, is_odd)
