"""The checks on the HTML page: folded into families, and for a fleet by host, with each host's own evidence."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Hashable, Iterable, NamedTuple, Sequence

from ..model.reports import Report, Row
from ..model.words import Outcome, Word
from .fleet import QuantitySummary, machine_of
from .hosts import describe_device, describe_gpus
from .measurements import format_amount
from .wording import INTERMITTENT, UNKNOWN_CAUSE, describe_cause, family_of, list_some, operator_coverage, short_id

_MAX_EXPLANATIONS_PER_CHECK = 8
# In a larger fleet, hosts that look the same share a line once there are more than a few. Those with something
# wrong keep their own lines for as long as a small fleet's hosts do.
_SMALL_FLEET = 24
_FEW_ALIKE = 4

# These limits on the hosts' evidence keep the page to a few megabytes when a thousand hosts fail in many ways.
# All hosts share them.
_MAX_PROBLEMS = 4000
_MAX_RAW_ERROR_CHARACTERS = 1_000_000
_MAX_RAW_ERROR_LENGTH = 4000
_MAX_EVIDENCE_LINES = 8
_MAX_DEVICES = 8


class CellMark(Word):
    """How a result looks, worst first. Each is a class in style.css."""

    FAILED = "f"
    WARNED = "w"
    ACCEPTED = "x"
    PASSED = "p"
    SKIPPED = "s"
    NO_RESULT = "n"


_MARKS = {
    Outcome.FAILED: CellMark.FAILED,
    Outcome.PASSED: CellMark.PASSED,
    Outcome.XPASSED: CellMark.PASSED,
    Outcome.XFAILED: CellMark.ACCEPTED,
    Outcome.SKIPPED: CellMark.SKIPPED,
}
_RANKS = {mark: rank for rank, mark in enumerate(CellMark)}
MARK_WORDS = {
    CellMark.FAILED: "failed",
    CellMark.WARNED: "warned",
    CellMark.ACCEPTED: "accepted",
    CellMark.PASSED: "passed",
    CellMark.SKIPPED: "skipped",
    CellMark.NO_RESULT: "not run",
}


class Explanation(NamedTuple):
    """The details of some rows of one check that went wrong in the same way. Their fix is shown with the cause."""

    title: str
    # Labels and their texts.
    fields: list[tuple[str, str]]
    raw_error: str | None


class CheckLine(NamedTuple):
    """One check, summed up over all its rows."""

    name: str
    mark: CellMark
    note: str
    explanations: list[Explanation]
    # Operators, and why each was not verified.
    unverified: dict[str, str]


class Family(NamedTuple):
    """The checks whose ids start with the same word."""

    name: str
    mark: CellMark
    tally: str
    checks: list[CheckLine]


class GridLine(NamedTuple):
    """One or more hosts, and their worst mark in each family."""

    hosts: list[str]
    marks: tuple[CellMark, ...]


class Grid(NamedTuple):
    """A fleet's table of hosts by families."""

    # The worst first, so that they are the last to leave a narrow screen.
    families: list[str]
    lines: list[GridLine]
    # The families that no host ran, which have no column.
    skipped_families: list[str]

    def hosts_with_evidence(self) -> list[str]:
        """List the hosts that have a line of their own, or something wrong."""
        hosts = []
        for line in self.lines:
            if len(line.hosts) == 1 or _is_troubled(line.marks):
                hosts += line.hosts
        return hosts


def families_of(report: Report) -> list[Family]:
    """Group the report's checks into families, the worst first and otherwise by name."""
    checks: dict[str, list[Row]] = {}
    for row in report.checks:
        checks.setdefault(row.id, []).append(row)
    members: dict[str, list[CheckLine]] = {}
    for name, rows in checks.items():
        members.setdefault(family_of(name), []).append(_check_line(name, rows))
    families = []
    for name, lines in members.items():
        lines.sort(key=lambda line: _RANKS[line.mark])
        families.append(Family(name, lines[0].mark, _tally(line.mark for line in lines), lines))
    return sorted(families, key=lambda family: (_RANKS[family.mark], family.name))


def _check_line(check: str, rows: Sequence[Row]) -> CheckLine:
    marks = [_mark(row) for row in rows]
    notes = []
    if len(rows) > 1:
        notes.append(_tally(marks))
    for row in rows:
        if row.reason and row.outcome != Outcome.FAILED:
            notes.append(row.reason)
            break
    unverified = {}
    coverage = operator_coverage(rows[0])
    if coverage:
        notes.append(coverage.summary)
        unverified = coverage.unverified
    return CheckLine(short_id(check), _worst(marks), "; ".join(notes), _explanations(rows), unverified)


def _explanations(rows: Sequence[Row]) -> list[Explanation]:
    troubled = [row for row in rows if row.findings or row.outcome == Outcome.FAILED]
    troubled.sort(key=lambda row: _RANKS[_mark(row)])
    groups: dict[Hashable, list[Row]] = {}
    for row in troubled:
        causes = tuple((finding.cause, finding.culprit) for finding in row.findings)
        evidence = tuple(row.findings[0].evidence) if row.findings else ()
        groups.setdefault((row.outcome, row.reason, causes, evidence), []).append(row)
    explanations = [_explanation(group) for group in list(groups.values())[:_MAX_EXPLANATIONS_PER_CHECK]]
    if len(groups) > _MAX_EXPLANATIONS_PER_CHECK:
        rest = [("where", 'Under "Evidence by host", or in the JSON report.')]
        explanations.append(Explanation(f"and {len(groups) - _MAX_EXPLANATIONS_PER_CHECK} more", rest, None))
    return explanations


def _explanation(rows: Sequence[Row]) -> Explanation:
    first = rows[0]
    fields = [("error", first.reason)]
    if first.intermittent:
        fields.append(("repeats", INTERMITTENT))
    for finding in first.findings:
        label = "cause" if finding.is_error else "warning"
        fields.append((label, describe_cause(finding)))
        fields.append(("evidence", "\n".join(finding.evidence)))
        if first.outcome == Outcome.XFAILED:  # An accepted failure has no card at the top to show its fix.
            fields.append(("fix", finding.fix))
            fields.append(("commands", "\n".join(finding.commands)))
    fields.append(("reproduce", first.reproduce))
    filled_fields = [(label, text) for label, text in fields if text]

    cause = first.findings[0].cause if first.findings else UNKNOWN_CAUSE
    devices = list_some(f"{row.host} {row.device}" for row in rows)
    return Explanation(f"{cause} on {devices}", filled_fields, first.error)


def grid_of(report: Report) -> Grid:
    """Build a fleet's grid, with the worst hosts first."""
    checks = {row.id for row in report.checks}
    family_by_check = {check: family_of(check) for check in checks}

    marks: dict[str, dict[str, set[CellMark]]] = {host: {} for host in report.hosts}
    for row in report.checks:
        marks[row.host].setdefault(family_by_check[row.id], set()).add(_mark(row))

    worst_by_family: dict[str, CellMark] = {}
    for marks_by_family in marks.values():
        for family, own_marks in marks_by_family.items():
            worst_by_family[family] = _worst([*own_marks, worst_by_family.get(family, CellMark.NO_RESULT)])
    skipped = sorted(family for family, mark in worst_by_family.items() if mark == CellMark.SKIPPED)
    families = sorted(set(worst_by_family) - set(skipped), key=lambda family: (_RANKS[worst_by_family[family]], family))

    hosts_by_pattern: dict[tuple[CellMark, ...], list[str]] = {}
    for host, marks_by_family in marks.items():
        pattern = tuple(_worst(marks_by_family.get(family, ())) for family in families)
        hosts_by_pattern.setdefault(pattern, []).append(host)

    def worst_and_rarest(pattern: tuple[CellMark, ...]) -> tuple[int, int]:
        return _RANKS[_worst(pattern)], len(hosts_by_pattern[pattern])

    lines = []
    for pattern in sorted(hosts_by_pattern, key=worst_and_rarest):
        hosts = hosts_by_pattern[pattern]
        most_lines = _SMALL_FLEET if _is_troubled(pattern) else _FEW_ALIKE
        if len(report.hosts) > _SMALL_FLEET and len(hosts) > most_lines:
            lines.append(GridLine(hosts, pattern))
        else:
            lines += [GridLine([host], pattern) for host in hosts]
    return Grid(families, lines, skipped)


@dataclass
class Problem:
    """Rows of one host that went wrong in the same way."""

    anchor: str
    first: Row
    # These three are sets that keep their order.
    checks: dict[str, None] = field(default_factory=dict)
    devices: dict[str, None] = field(default_factory=dict)
    measured: dict[str, None] = field(default_factory=dict)
    raw_error: str | None = None
    # Where the same raw error is shown already.
    same_error_at: str | None = None

    @property
    def has_failed(self) -> bool:
        return self.first.outcome == Outcome.FAILED

    @property
    def title(self) -> str:
        return describe_cause(self.first.findings[0]) if self.first.findings else UNKNOWN_CAUSE

    def fields(self) -> list[tuple[str, str]]:
        """Return labels and their texts, without the empty ones."""
        row = self.first
        error = row.reason if row.outcome in (Outcome.FAILED, Outcome.XFAILED) else None
        evidence: list[str] = []
        for finding in row.findings:
            evidence += [line for line in finding.evidence if line != error and line not in evidence]
        fields = [
            ("checks", list_some(self.checks, 6)),
            ("device", "\n".join(list(self.devices)[:_MAX_DEVICES])),
            ("measured", "\n".join(list(self.measured)[:_MAX_DEVICES])),
            ("error", error or ""),
            ("evidence", "\n".join(evidence[:_MAX_EVIDENCE_LINES])),
        ]
        return [(label, text) for label, text in fields if text]


class HostSection(NamedTuple):
    """One host's part of the page."""

    anchor: str
    name: str
    machine: str
    hardware: str
    problems: list[Problem]
    omitted_problems: int
    # Each quantity's label, and its value on each of the host's devices.
    measurements: list[tuple[str, str]]


class HostEvidence:
    """The `sections` of the hosts that are given when it is made. Its methods give the links to them."""

    def __init__(self, report: Report, hosts: Iterable[str], summaries: Sequence[QuantitySummary]) -> None:
        self._report = report
        # Numbers, since a host's name may hold anything.
        self._host_anchors = {name: f"host-{number}" for number, name in enumerate(report.hosts)}
        self._row_anchors: dict[int, str] = {}
        self._family_anchors: dict[tuple[str, str], str] = {}
        self._raw_error_anchors: dict[str, str] = {}
        self._raw_error_room = _MAX_RAW_ERROR_CHARACTERS

        troubled: dict[str, list[Row]] = {name: [] for name in hosts}
        for row in report.checks:
            if row.host in troubled and (row.findings or row.outcome == Outcome.FAILED):
                troubled[row.host].append(row)
        most_problems = max(_MAX_PROBLEMS // max(len(troubled), 1), 1)
        measurements = _measurements_by_host(summaries)

        self.sections: dict[str, HostSection] = {}
        for name, rows in troubled.items():
            problems, omitted = self._problems_of(name, rows, most_problems)
            host = report.hosts[name]
            hardware = describe_gpus(host) + (f", driver {host['driver']}" if host.get("driver") else "")
            anchor = self._host_anchors[name]
            own_measurements = measurements.get(name, [])
            machine = machine_of(report, name)
            self.sections[name] = HostSection(anchor, name, machine, hardware, problems, omitted, own_measurements)

    def link_to_host(self, host: str) -> str | None:
        return self._host_anchors[host] if host in self.sections else None

    def link_to_row(self, row: Row) -> str | None:
        return self._row_anchors.get(id(row)) or self.link_to_host(row.host)

    def link_to_family(self, host: str, family: str) -> str | None:
        """Return the anchor of the host's worst problem in a family of checks, or else of the host."""
        return self._family_anchors.get((host, family)) or self.link_to_host(host)

    def _problems_of(self, host: str, rows: list[Row], most: int) -> tuple[list[Problem], int]:
        """Return a host's problems, the failures first, and how many more there are."""
        problems: dict[Hashable, Problem] = {}
        omitted = set()
        for row in sorted(rows, key=lambda row: row.outcome != Outcome.FAILED):
            key = (row.outcome, row.reason, *(tuple(finding.evidence) for finding in row.findings))
            if key not in problems:
                if len(problems) == most:
                    omitted.add(key)
                    continue
                problems[key] = Problem(f"{self._host_anchors[host]}-{len(problems)}", row)
                self._add_raw_error(problems[key])
            problem = problems[key]
            problem.checks[short_id(row.id)] = None
            problem.devices[describe_device(row.device, self._report.hosts[host])] = None
            for name, measurement in row.measurements.items():
                problem.measured[f"{name} {format_amount(measurement['value'], measurement['unit'])}"] = None
            self._row_anchors[id(row)] = problem.anchor
            self._family_anchors.setdefault((host, family_of(row.id)), problem.anchor)
        return list(problems.values()), len(omitted)

    def _add_raw_error(self, problem: Problem) -> None:
        error = (problem.first.error or "")[-_MAX_RAW_ERROR_LENGTH:]
        if error in self._raw_error_anchors:
            problem.same_error_at = self._raw_error_anchors[error]
        elif error and len(error) <= self._raw_error_room:
            self._raw_error_room -= len(error)
            self._raw_error_anchors[error] = problem.anchor
            problem.raw_error = error


def _measurements_by_host(summaries: Sequence[QuantitySummary]) -> dict[str, list[tuple[str, str]]]:
    lines: dict[str, list[tuple[str, str]]] = {}
    for summary in summaries:
        values_by_host: dict[str, list[str]] = {}
        for measurement in sorted(summary.measurements, key=lambda measurement: measurement.row.device):
            value = f"{measurement.row.device} {format_amount(measurement.value)}"
            values_by_host.setdefault(measurement.row.host, []).append(value)
        for host, values in values_by_host.items():
            lines.setdefault(host, []).append((summary.label, f"{', '.join(values)}; the median is {summary.amount}"))
    return lines


def _mark(row: Row) -> CellMark:
    mark = _MARKS[row.outcome]
    if row.findings and mark in (CellMark.PASSED, CellMark.SKIPPED):
        return CellMark.WARNED
    return mark


def _worst(marks: Iterable[CellMark]) -> CellMark:
    return min(marks, key=_RANKS.__getitem__, default=CellMark.NO_RESULT)


def _is_troubled(marks: Iterable[CellMark]) -> bool:
    return _RANKS[_worst(marks)] < _RANKS[CellMark.PASSED]


def _tally(marks: Iterable[CellMark]) -> str:
    counts = Counter(marks)
    return ", ".join(f"{counts[mark]:,} {MARK_WORDS[mark]}" for mark in CellMark if mark in counts)
