"""The page's checks, folded into families, and a fleet's grid of hosts by families."""

from __future__ import annotations

from collections import Counter
from typing import Hashable, Iterable, NamedTuple, Sequence

from ..model.reports import Report, Row
from ..model.words import Outcome, Word
from .wording import INTERMITTENT, UNKNOWN_CAUSE, cause_words, family_of, operator_coverage, short, some

_MOST_EXPLANATIONS_OF_A_CHECK = 8
# In a larger fleet, hosts that look the same share a line once there are more than a few.
_SMALL_FLEET = 24
_FEW_ALIKE = 4


class Mark(Word):
    """How a result looks, worst first. Each is a class in style.css."""

    FAILED = "f"
    WARNED = "w"
    ACCEPTED = "x"
    PASSED = "p"
    SKIPPED = "s"
    NO_RESULT = "n"


_MARKS = {
    Outcome.FAILED: Mark.FAILED,
    Outcome.PASSED: Mark.PASSED,
    Outcome.XPASSED: Mark.PASSED,
    Outcome.XFAILED: Mark.ACCEPTED,
    Outcome.SKIPPED: Mark.SKIPPED,
}
_RANKS = {mark: rank for rank, mark in enumerate(Mark)}
MARK_WORDS = {
    Mark.FAILED: "failed",
    Mark.WARNED: "warned",
    Mark.ACCEPTED: "accepted",
    Mark.PASSED: "passed",
    Mark.SKIPPED: "skipped",
    Mark.NO_RESULT: "not run",
}


class Explanation(NamedTuple):
    """What is particular to some rows of one check. The fix stands once, with the cause."""

    title: str
    # Labels and their texts.
    fields: list[tuple[str, str]]
    raw_error: str | None


class CheckLine(NamedTuple):
    name: str
    mark: Mark
    note: str
    explanations: list[Explanation]
    # Operators, and why each was not verified.
    unverified: dict[str, str]


class Family(NamedTuple):
    name: str
    mark: Mark
    tally: str
    checks: list[CheckLine]


class GridLine(NamedTuple):
    hosts: list[str]
    marks: tuple[Mark, ...]


class Grid(NamedTuple):
    families: list[str]
    lines: list[GridLine]


def _mark(row: Row) -> Mark:
    mark = _MARKS[row.outcome]
    return Mark.WARNED if row.findings and mark in (Mark.PASSED, Mark.SKIPPED) else mark


def _worst(marks: Iterable[Mark]) -> Mark:
    return min(marks, key=_RANKS.__getitem__, default=Mark.NO_RESULT)


def _tally(marks: Iterable[Mark]) -> str:
    counts = Counter(marks)
    return ", ".join(f"{counts[mark]:,} {MARK_WORDS[mark]}" for mark in Mark if mark in counts)


def families_of(report: Report) -> list[Family]:
    """Worst first, and otherwise by name."""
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


def _check_line(name: str, rows: Sequence[Row]) -> CheckLine:
    marks = list(map(_mark, rows))
    coverage, unverified = operator_coverage(rows[0]) or ("", {})
    reason = next((row.reason for row in rows if row.reason and row.outcome != Outcome.FAILED), "")
    notes = [_tally(marks) if len(rows) > 1 else "", reason, coverage]
    return CheckLine(short(name), _worst(marks), "; ".join(filter(None, notes)), _explanations(rows), unverified)


def _explanations(rows: Sequence[Row]) -> list[Explanation]:
    alike: dict[Hashable, list[Row]] = {}
    troubled = (row for row in rows if row.findings or row.outcome == Outcome.FAILED)
    for row in sorted(troubled, key=lambda row: _RANKS[_mark(row)]):
        alike.setdefault((row.outcome, *((each.cause, each.culprit) for each in row.findings)), []).append(row)
    return list(map(_explanation, list(alike.values())[:_MOST_EXPLANATIONS_OF_A_CHECK]))


def _explanation(alike: Sequence[Row]) -> Explanation:
    row = alike[0]
    fields = [("error", row.reason), ("repeats", INTERMITTENT if row.intermittent else None)]
    for finding in row.findings:
        fields += [("cause" if finding.is_error else "warning", cause_words(finding))]
        fields += [("evidence", "\n".join(finding.evidence))]
        if row.outcome == Outcome.XFAILED:  # Its cause is not among those at the top.
            fields += [("fix", finding.fix), ("commands", "\n".join(finding.commands))]
    fields.append(("reproduce", row.reproduce))
    what = row.findings[0].cause if row.findings else UNKNOWN_CAUSE
    title = f"{what} on {some(f'{each.host} {each.device}' for each in alike)}"
    return Explanation(title, [(label, text) for label, text in fields if text], row.error)


def grid_of(report: Report) -> Grid:
    """Worst hosts first."""
    family = {name: family_of(name) for name in {row.id for row in report.checks}}
    families = sorted(set(family.values()))
    marks: dict[str, dict[str, set[Mark]]] = {host: {} for host in report.hosts}
    for row in report.checks:
        marks[row.host].setdefault(family[row.id], set()).add(_mark(row))
    alike: dict[tuple[Mark, ...], list[str]] = {}
    for host, own in marks.items():
        alike.setdefault(tuple(_worst(own.get(name, ())) for name in families), []).append(host)
    lines = []
    for pattern, hosts in sorted(alike.items(), key=lambda entry: (_RANKS[_worst(entry[0])], len(entry[1]))):
        if len(report.hosts) > _SMALL_FLEET and len(hosts) > _FEW_ALIKE:
            lines.append(GridLine(hosts, pattern))
        else:
            lines += [GridLine([host], pattern) for host in hosts]
    return Grid(families, lines)
