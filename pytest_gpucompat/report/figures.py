"""A report's measurements, and what each may be compared with: only like with like."""

from __future__ import annotations

import math
from statistics import median_high
from typing import Dict, Iterable, Iterator, Mapping, NamedTuple, Sequence, Tuple

from ..model.hosts import HostRecord
from ..model.reports import Best, Report, Row
from ..model.words import DeviceKind

SLOW_DEVICE = "slow-device"
# A figure is slow at this share of its reference, or less.
_SLOW_SHARE = 0.85
# For what a host's CPU decides, which varies more from run to run than a GPU does.
_SLOW_SHARE_IF_HOST_BOUND = 0.65

# A host and a device.
Seat = Tuple[str, str]


class Quantity(NamedTuple):
    """Figures of one quantity can be compared."""

    check: str
    name: str
    unit: str
    card: str
    # The size that was timed. Empty if the report does not say.
    problem: str


class Figure(NamedTuple):
    quantity: Quantity
    value: float
    row: Row
    host: HostRecord

    @property
    def seat(self) -> Seat:
        return self.row.host, self.row.device

    @property
    def is_busy(self) -> bool:
        return self.row.details.get("busy") is True or any(each.cause == "device-busy" for each in self.row.findings)

    @property
    def is_sound(self) -> bool:
        """It had the device to itself, and its check did not fail for anything but speed."""
        return not self.is_busy and not any(each.is_error and each.cause != SLOW_DEVICE for each in self.row.findings)

    def is_slow_against(self, reference: float) -> bool:
        share = _SLOW_SHARE_IF_HOST_BOUND if self.row.details.get("host_bound") is True else _SLOW_SHARE
        return reference > 0 and round(self.value / reference, 9) <= share

    def __str__(self) -> str:
        return f"{self.quantity.name} {amount(self.value, self.quantity.unit)}"


def is_number(value: object) -> bool:
    try:
        return isinstance(value, (int, float)) and not isinstance(value, bool) and math.isfinite(value)
    except OverflowError:  # An integer that no float can hold.
        return False


def amount(value: float, unit: str = "") -> str:
    number = f"{value:,.0f}" if 100 <= abs(value) < 1e12 else f"{value:.3g}"
    return f"{number} {unit}".rstrip()


def percent_under(value: float, reference: float) -> str:
    return f"{1 - max(value, 0) / reference:.0%} under"


def figures_of(report: Report) -> Iterator[Figure]:
    for row in report.checks:
        if row.measurements:
            yield from figures_in(row, report.hosts.get(row.host, {}))


def figures_in(row: Row, host: HostRecord) -> list[Figure]:
    card, problem = _card(row.device, host), _problem(row.details)
    return [
        Figure(Quantity(row.id, name, each["unit"], card, problem), each["value"], row, host)
        for name, each in row.measurements.items()
        if is_number(each["value"])
    ]


def by_quantity(figures: Iterable[Figure]) -> dict[Quantity, list[Figure]]:
    groups: dict[Quantity, list[Figure]] = {}
    for figure in figures:
        groups.setdefault(figure.quantity, []).append(figure)
    return groups


def typical(figures: Sequence[Figure]) -> Figure:
    """The upper median, so that of two the faster one sets the standard."""
    return sorted(figures, key=lambda each: each.value)[len(figures) // 2]


def _card(device: str, host: HostRecord) -> str:
    if device == DeviceKind.CPU:
        return "CPU"
    index = device.partition(":")[2] or "0"
    for position, gpu in enumerate(host.get("gpus", ())):
        if str(gpu.get("index", position)) == index:
            # Slices of one card, and some cards of different sizes, share a name.
            traits = [gpu.get("name") or "GPU", "MIG" if gpu.get("mig") else ""]
            traits.append(f"({gpu['memory']} GiB)" if gpu.get("memory") else "")
            return " ".join(filter(None, traits))
    return "GPU"


def _problem(details: Mapping[str, object]) -> str:
    size = details.get("problem") or details.get("shape") or ""
    text = "x".join(map(str, size)) if isinstance(size, list) else str(size)
    return f"{text} on {details['ranks']} ranks".lstrip() if details.get("ranks") not in (None, 1) else text


_Table = Dict[Seat, float]


class References:
    """The figures that a later run is held to: for each quantity and device, the best so far."""

    def __init__(self, entries: Iterable[tuple[Quantity, Seat, float]] = ()) -> None:
        # By all of a quantity but its problem, and then by that.
        self._tables: dict[tuple[str, ...], dict[str, _Table]] = {}
        self._medians: dict[Quantity, float] = {}
        self._hosts: dict[str, None] = {}
        self._of_check: dict[str, dict[Quantity, None]] = {}
        # By a check's id and a card, the clocks and limits under which the baseline was measured.
        self.conditions: dict[str, dict[str, object]] = {}
        self.update(entries)

    @classmethod
    def of(cls, baseline: Report) -> References:
        sound = [each for each in figures_of(baseline) if each.is_sound]
        references = cls((each.quantity, each.seat, each.value) for each in sound)
        for quantity, alike in by_quantity(sound).items():
            conditions = typical(alike).row.details.get("conditions")
            references.conditions.setdefault(quantity.check, {})[quantity.card] = conditions
        references.update(
            (Quantity(row.id, it["name"], it["unit"], it["card"], it["problem"]), (row.host, row.device), it["value"])
            for row in baseline.checks
            for it in row.best
        )
        return references

    def update(self, entries: Iterable[tuple[Quantity, Seat, float]]) -> None:
        for quantity, seat, value in entries:
            if value > 0:
                table = self._tables.setdefault(quantity[:-1], {}).setdefault(quantity.problem, {})
                table[seat] = max(value, table.get(seat, 0))
                self._hosts[seat[0]] = self._of_check.setdefault(quantity.check, {})[quantity] = None
        self._medians.clear()

    def entries(self) -> Iterator[tuple[Quantity, Seat, float]]:
        for quantities in self._of_check.values():
            for quantity in quantities:
                yield from ((quantity, seat, value) for seat, value in self._table(quantity).items())

    def lookup(self, quantity: Quantity, seat: Seat) -> float | None:
        """The same device's figure. Where names have changed, that of a typical one."""
        table = self._table(quantity)
        if len(self._hosts) == 1:
            seat = next(iter(self._hosts)), seat[1]
        if seat in table or not table:
            return table.get(seat)
        if quantity not in self._medians:
            self._medians[quantity] = median_high(table.values())
        return self._medians[quantity]

    def _table(self, quantity: Quantity) -> _Table:
        problems = self._tables.get(quantity[:-1], {})
        if quantity.problem in problems:
            return problems[quantity.problem]
        # A size that a report does not state is taken to be the same.
        return problems.get("", {}) if quantity.problem else next(iter(problems.values()), {})

    def to_keep(self, row: Row, figures: Iterable[Figure]) -> list[Best]:
        """What this row has to pass on, so that its report is no lower a baseline than the last one."""
        measured = {each.quantity: each.value for each in figures if each.is_sound}
        kept = []
        for quantity in self._of_check.get(row.id, ()):
            value = self.lookup(quantity, (row.host, row.device))
            if value is not None and measured.get(quantity, 0) < value:
                _, name, unit, card, problem = quantity
                kept.append(Best(name=name, value=value, unit=unit, card=card, problem=problem))
        return kept
