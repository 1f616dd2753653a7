"""The measurements in a report, and the earlier values that they can be compared with."""

from __future__ import annotations

import math
import re
from statistics import median_high
from typing import Dict, Iterable, Iterator, Mapping, NamedTuple, Sequence, Tuple

from ..matrix.hardware import is_fully_linked
from ..model.reports import Best, HostRecord, Report, Row
from ..model.words import DeviceKind

SLOW_DEVICE = "slow-device"
# A measurement is slow at this share of its reference, or less.
_SLOW_SHARE = 0.85
# The same for work that the CPU limits, which varies more from run to run than a GPU does.
_SLOW_SHARE_IF_HOST_BOUND = 0.65

# A host's name and a device on it.
Location = Tuple[str, str]
_ValueByLocation = Dict[Location, float]


class Quantity(NamedTuple):
    """What was measured, and on which model of GPU. Only measurements of the same quantity can be compared."""

    check: str
    name: str
    unit: str
    card: str
    # The size that was timed. Empty if the report does not say.
    problem: str


class MeasuredValue(NamedTuple):
    """One measured value, with the row and the host that it came from."""

    quantity: Quantity
    value: float
    row: Row
    host: HostRecord

    @property
    def location(self) -> Location:
        """The host and the device that were measured."""
        return self.row.host, self.row.device

    @property
    def is_busy(self) -> bool:
        """Whether another process was using the device."""
        if self.row.details.get("busy") is True:
            return True
        return any(finding.cause == "device-busy" for finding in self.row.findings)

    @property
    def is_trusted(self) -> bool:
        """Whether the value can be trusted: the device was free, and the check failed for nothing but speed."""
        if self.is_busy:
            return False
        return not any(finding.is_error and finding.cause != SLOW_DEVICE for finding in self.row.findings)

    def is_slow_against(self, reference: float) -> bool:
        """Whether the value is further below `reference` than noise explains."""
        share = _SLOW_SHARE
        if self.row.details.get("host_bound") is True:
            share = _SLOW_SHARE_IF_HOST_BOUND
        return reference > 0 and round(self.value / reference, 9) <= share

    def __str__(self) -> str:
        return f"{self.quantity.name} {format_amount(self.value, self.quantity.unit)}"


def is_number(value: object) -> bool:
    """Whether the value is a finite int or float. A bool is not."""
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        return False
    try:
        return math.isfinite(value)
    except OverflowError:  # An integer that no float can hold.
        return False


def format_amount(value: float, unit: str = "") -> str:
    """Format a value with at least three significant digits, as in "1,234 GB/s" or "12.3"."""
    number = f"{value:,.0f}" if 100 <= abs(value) < 1e12 else f"{value:.3g}"
    return f"{number} {unit}".rstrip()


def percent_under(value: float, reference: float) -> str:
    """Say how far a value is below its reference, as in "20% under"."""
    return f"{1 - max(value, 0) / reference:.0%} under"


def measurements_of_report(report: Report) -> Iterator[MeasuredValue]:
    """Yield every measurement in a report."""
    for row in report.checks:
        if row.measurements:
            yield from measurements_of_row(row, report.hosts.get(row.host, {}))


def measurements_of_row(row: Row, host: HostRecord) -> list[MeasuredValue]:
    """Return the measurements of one row, without those that are not finite numbers."""
    card = _card_model(row.device, host)
    problem = _problem_size(row.details)
    if is_fully_linked(card):  # A copy is then as fast from any GPU, so all of a host's can be compared.
        problem = re.sub(r" from cuda:\d+$", " from the next GPU", problem)
    measurements = []
    for name, stored in row.measurements.items():
        if is_number(stored["value"]):
            quantity = Quantity(row.id, name, stored["unit"], card, problem)
            measurements.append(MeasuredValue(quantity, stored["value"], row, host))
    return measurements


def trusted_only(measurements: Iterable[MeasuredValue]) -> list[MeasuredValue]:
    """Return the measurements that can be trusted."""
    return [measurement for measurement in measurements if measurement.is_trusted]


def group_by_quantity(measurements: Iterable[MeasuredValue]) -> dict[Quantity, list[MeasuredValue]]:
    """Group the measurements that can be compared with each other."""
    groups: dict[Quantity, list[MeasuredValue]] = {}
    for measurement in measurements:
        groups.setdefault(measurement.quantity, []).append(measurement)
    return groups


def median_of(measurements: Sequence[MeasuredValue]) -> MeasuredValue:
    """Return the upper median, so that the faster of two devices sets the standard."""
    slowest_first = sorted(measurements, key=lambda measurement: measurement.value)
    return slowest_first[len(slowest_first) // 2]


def _card_model(device: str, host: HostRecord) -> str:
    if device == DeviceKind.CPU:
        return "CPU"
    index = device.partition(":")[2] or "0"
    for position, gpu in enumerate(host.get("gpus", ())):
        if str(gpu.get("index", position)) != index:
            continue
        # The name is not enough: MIG slices of one card, and some cards of different sizes, share it.
        model = gpu.get("name") or "GPU"
        if gpu.get("mig"):
            model += " MIG"
        if gpu.get("memory"):
            model += f" ({gpu['memory']} GiB)"
        return model
    return "GPU"


def _problem_size(details: Mapping[str, object]) -> str:
    size = details.get("problem") or details.get("shape") or ""
    if isinstance(size, list):
        size = "x".join(map(str, size))
    ranks = details.get("ranks")
    if ranks in (None, 1):
        return str(size)
    return f"{size} on {ranks} ranks".lstrip()


class References:
    """The best value so far of each quantity on each device, which later runs are compared with.

    `of` fills it from a baseline report, and `update` adds values, which can only raise it. A run asks `lookup` for
    each of its measurements, and stores what `to_keep` returns in its own report.
    """

    def __init__(self, entries: Iterable[tuple[Quantity, Location, float]] = ()) -> None:
        # Keyed by a quantity without its problem size, and then by the problem size.
        self._values: dict[tuple[str, ...], dict[str, _ValueByLocation]] = {}
        self._cached_medians: dict[Quantity, float] = {}
        self._hosts: set[str] = set()
        # The inner dicts are sets that keep their order.
        self._quantities_by_check: dict[str, dict[Quantity, None]] = {}
        # The clocks and limits under which the baseline was measured, by check id and then by GPU model.
        self.conditions: dict[str, dict[str, object]] = {}
        self.update(entries)

    @classmethod
    def of(cls, baseline: Report) -> References:
        """Collect a baseline's own measurements, and the better ones that it kept from earlier runs."""
        sound = trusted_only(measurements_of_report(baseline))
        references = cls((measurement.quantity, measurement.location, measurement.value) for measurement in sound)
        for quantity, measurements in group_by_quantity(sound).items():
            conditions = median_of(measurements).row.details.get("conditions")
            references.conditions.setdefault(quantity.check, {})[quantity.card] = conditions
        for row in baseline.checks:
            for best in row.best:
                quantity = Quantity(row.id, best["name"], best["unit"], best["card"], best["problem"])
                references.update([(quantity, (row.host, row.device), best["value"])])
        return references

    def update(self, entries: Iterable[tuple[Quantity, Location, float]]) -> None:
        """Record each value that is the best so far for its quantity and device."""
        for quantity, location, value in entries:
            if value > 0:
                by_problem = self._values.setdefault(quantity[:-1], {})
                values = by_problem.setdefault(quantity.problem, {})
                values[location] = max(value, values.get(location, 0))
                self._hosts.add(location[0])
                self._quantities_by_check.setdefault(quantity.check, {})[quantity] = None
        self._cached_medians.clear()

    def entries(self) -> Iterator[tuple[Quantity, Location, float]]:
        """Yield every value, in the form that `update` takes."""
        for quantities in self._quantities_by_check.values():
            for quantity in quantities:
                for location, value in self._values_of(quantity).items():
                    yield quantity, location, value

    def lookup(self, quantity: Quantity, location: Location) -> float | None:
        """Return the reference for a device: its own earlier value, or the median of all devices if it has none."""
        values = self._values_of(quantity)
        if not values:
            return None
        if len(self._hosts) == 1:  # A single host is taken to be the same one, whatever it is called now.
            (only_host,) = self._hosts
            location = (only_host, location[1])
        if location in values:
            return values[location]
        if quantity not in self._cached_medians:
            self._cached_medians[quantity] = median_high(values.values())
        return self._cached_medians[quantity]

    def to_keep(self, row: Row, measurements: Iterable[MeasuredValue]) -> list[Best]:
        """Return the references that this row did not reach.

        The row stores them, so that the baseline does not drop when its report becomes the next one.
        """
        measured = {measurement.quantity: measurement.value for measurement in trusted_only(measurements)}
        kept = []
        for quantity in self._quantities_by_check.get(row.id, ()):
            value = self.lookup(quantity, (row.host, row.device))
            if value is not None and measured.get(quantity, 0) < value:
                _, name, unit, card, problem = quantity
                kept.append(Best(name=name, value=value, unit=unit, card=card, problem=problem))
        return kept

    def _values_of(self, quantity: Quantity) -> _ValueByLocation:
        by_problem = self._values.get(quantity[:-1], {})
        if quantity.problem in by_problem:
            return by_problem[quantity.problem]
        # If either side does not state its problem size, the sizes are taken to be the same.
        if quantity.problem:
            return by_problem.get("", {})
        return next(iter(by_problem.values()), {})
