"""Judging figures against the baseline, against like devices and against the user's floors."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, replace
from typing import Iterable, Iterator, Sequence

from ..model.findings import Finding
from ..model.reports import Report, Row
from ..model.slowness import debugging_variables, slow_finding
from ..model.words import DeviceKind, Outcome, Severity
from .figures import (
    SLOW_DEVICE,
    Figure,
    References,
    amount,
    by_quantity,
    figures_of,
    percent_under,
    typical,
)
from .wording import some

# In a row's details: the lines of evidence that came from its peers, which a later merge replaces.
UNDER_PEERS = "under_peers"
_FLOOR = re.compile(r"(?P<name>[^\s<>=]+)\s*>=\s*(?P<least>[^\s%]+)\s*(?P<share>%?)")


@dataclass(frozen=True)
class Floor:
    name: str
    least: float
    # `least` is a percentage of the baseline's figure.
    is_share: bool

    @classmethod
    def parse(cls, text: str) -> Floor:
        parts = _FLOOR.fullmatch(text)
        try:
            if parts and 0 <= float(parts["least"]) < math.inf:
                return cls(parts["name"], float(parts["least"]), bool(parts["share"]))
        except ValueError:
            pass
        raise ValueError(
            f"{text!r} is not a floor. Write 'NAME>=600', with no unit, or 'NAME>=85%' for a share of the baseline's. "
            "A shell needs the quotes."
        )

    def __str__(self) -> str:
        return f"{self.name}>={self.least:.15g}{'%' if self.is_share else ''}"

    def limit(self, reference: float | None) -> float | None:
        if not self.is_share:
            return self.least
        return None if reference is None else float(f"{reference * self.least / 100:.12g}")


@dataclass(frozen=True)
class Slowdown:
    id: str
    name: str
    host: str
    device: str
    before: float
    after: float
    unit: str

    def __str__(self) -> str:
        change = f"{amount(self.before)} -> {amount(self.after, self.unit)}"
        return f"{self.name} {change} ({percent_under(self.after, self.before)})"


def worst_of(group: Sequence[Slowdown]) -> str:
    """For slowdowns of one measurement."""
    ranked = sorted(group, key=lambda each: each.after / each.before)
    return f"{ranked[0]} on {some(f'{each.host} {each.device}' for each in ranked)}"


def slowdowns(figures: Iterable[Figure], references: References) -> Iterator[Slowdown]:
    for figure in figures:
        reference = references.lookup(figure.quantity, figure.seat)
        if reference and figure.is_sound and figure.is_slow_against(reference):
            quantity = figure.quantity
            yield Slowdown(quantity.check, quantity.name, *figure.seat, reference, figure.value, quantity.unit)


def judge_against_baseline(figures: Sequence[Figure], references: References) -> None:
    for figure in figures:
        for slow in slowdowns([figure], references):
            line = f"{figure} is {percent_under(slow.after, slow.before)} the baseline's {amount(slow.before)}"
            conditions = references.conditions.get(slow.id, {}).get(figure.quantity.card)
            _report_slowness(figure, [line], may_fail=True, faster=conditions)


def judge_against_floor(figure: Figure, floor: Floor, reference: float | None) -> bool:
    """Fails the row of a figure that is under the floor. Returns whether it was."""
    limit = floor.limit(reference)
    if floor.name != figure.quantity.name or limit is None or figure.value >= limit:
        return False
    line = f"{floor.name} is {figure.value:.6g} {figure.quantity.unit}, under the floor of {limit:.6g}"
    if floor.is_share and reference:
        line += f" ({floor.least:g}% of the baseline's {amount(reference)})"
    _fail(figure.row, _report_slowness(figure, [line], may_fail=False), line)
    return True


def judge_fleet(report: Report) -> None:
    """Judges every row afresh, so that neither the order of merging nor a second merge changes the result."""
    for row in report.checks:
        if UNDER_PEERS in row.details and row.outcome != Outcome.FAILED:
            _forget_peers(row)
    judge_against_peers(list(figures_of(report)), may_fail=False)


def judge_against_peers(figures: Sequence[Figure], may_fail: bool) -> None:
    found: dict[int, tuple[Figure, list[str], Row]] = {}
    for alike in by_quantity(each for each in figures if each.is_sound).values():
        hosts: dict[str, list[Figure]] = {}
        for figure in alike:
            hosts.setdefault(figure.row.host, []).append(figure)
        fleet = typical(alike)
        for neighbours in hosts.values():
            circles = [(fleet, alike), (typical(neighbours), neighbours)]
            for figure in neighbours:
                for peer, circle in circles:
                    if figure.is_slow_against(peer.value) and UNDER_PEERS not in figure.row.details:
                        line = _under_peers(figure, peer.value, len(circle))
                        found.setdefault(id(figure.row), (figure, [], peer.row))[1].append(line)
                        break
    for figure, lines, peer_row in found.values():
        figure.row.details = {**figure.row.details, UNDER_PEERS: lines}
        _report_slowness(figure, lines, may_fail, faster=peer_row.details.get("conditions"))


def _under_peers(figure: Figure, median: float, count: int) -> str:
    peers = "hosts" if figure.row.device == DeviceKind.CPU else "GPUs"
    return f"{figure} is {percent_under(figure.value, median)} like {peers} (median of {count:,}: {amount(median)})"


def _forget_peers(row: Row) -> None:
    told = row.details.pop(UNDER_PEERS)
    lines = told if isinstance(told, list) else []
    for finding in list(row.findings):
        if finding.cause == SLOW_DEVICE and finding.evidence and finding.evidence[0] in lines and not finding.is_error:
            row.findings.remove(finding)
        elif finding.cause == SLOW_DEVICE:
            finding.evidence = [line for line in finding.evidence if line not in lines]


def _report_slowness(figure: Figure, lines: list[str], may_fail: bool, faster: object = None) -> Finding:
    """A row has one such finding, however many ways it is slow in. `faster`: the conditions that it fell short of."""
    row = figure.row
    # A row that does not say how it was measured still has its host's variables.
    details = {"conditions": {"variables": debugging_variables(figure.host.get("environment", {}))}, **row.details}
    finding = slow_finding(lines, details, {"conditions": faster})
    is_fault = finding.is_error and may_fail
    finding.severity = Severity.WARNING
    earlier = next((each for each in row.findings if each.cause == SLOW_DEVICE), None)
    if earlier:
        finding = replace(earlier, evidence=[*earlier.evidence, *lines])
    # A new list, since the rows of a distributed check share theirs.
    row.findings = [finding if each is earlier else each for each in row.findings] + ([] if earlier else [finding])
    if is_fault:
        _fail(row, finding, lines[0])
    return finding


def _fail(row: Row, finding: Finding, reason: str) -> None:
    finding.severity = Severity.ERROR
    if row.outcome == Outcome.XPASSED:
        row.outcome, row.reason = Outcome.XFAILED, f"{row.reason} ({reason})"
    elif row.outcome not in (Outcome.FAILED, Outcome.XFAILED):
        row.outcome, row.reason = Outcome.FAILED, reason
    row.findings.sort(key=lambda each: not each.is_error)
