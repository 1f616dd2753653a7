"""The geometry of the pages' plots. Positions are percentages, so a plot fits any width and its text stays legible."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, NamedTuple, Sequence

from .fleet import QuantitySummary
from .measurements import format_amount, trusted_only
from .wording import parse_timestamp

if TYPE_CHECKING:
    from .episodes import Night, Point, Series

_BINS = 80
# A bar is 1.1% wide, so the last one starts here.
_LAST_BAR_X = 98.9
_MIN_BAR_HEIGHT = 25
# An axis starts no higher than this share of its top, so that noise looks like noise.
_HIGHEST_START = 0.7


class Axis(NamedTuple):
    """The range of values that a plot shows."""

    low: float
    high: float

    @classmethod
    def around(cls, values: Sequence[float]) -> Axis:
        """Choose a range that holds these values and does not go below zero."""
        high = max(*values, 0) or 1
        low = min(*values, high * _HIGHEST_START)
        return cls(max(low, 0), high)

    def percent(self, value: float) -> float:
        """Return how far along the axis a value lies."""
        length = self.high - self.low or 1
        return round(max(value - self.low, 0) / length * 100, 2)

    def percent_from_top(self, value: float) -> float:
        """Return a value's y coordinate, which in SVG grows downwards."""
        return round(100 - self.percent(value), 2)


class Bar(NamedTuple):
    """One bar of a histogram."""

    x: float
    height: float
    css_class: str


class Histogram(NamedTuple):
    """The bars of a histogram, and the labels at the ends of its axis."""

    bars: list[Bar]
    low: str
    high: str


def histogram(summary: QuantitySummary) -> Histogram:
    """Lay out a histogram of one quantity over all devices. It is no larger for a thousand hosts than for eight."""
    axis = Axis.around([measurement.value for measurement in summary.measurements])
    outlier_ids = {id(outlier) for outlier in summary.outliers}
    counts: Counter[tuple[int, str]] = Counter()
    for measurement in trusted_only(summary.measurements):
        bin_number = round(axis.percent(measurement.value) * _BINS / 100)
        css_class = "slow" if id(measurement) in outlier_ids else "fine"
        counts[bin_number, css_class] += 1

    highest_count = max(counts.values(), default=1)
    bars = []
    for (bin_number, css_class), count in counts.items():
        x = round(bin_number * _LAST_BAR_X / _BINS, 2)
        height = (count / highest_count) ** 0.5 * 100  # A square root, so that a single outlier shows.
        bars.append(Bar(x, round(max(height, _MIN_BAR_HEIGHT)), css_class))
    return Histogram(bars, format_amount(axis.low), format_amount(axis.high))


class Dot(NamedTuple):
    """One night in a line plot."""

    x: float
    y: float
    # The night's slowest and fastest device.
    y_lowest: float
    y_highest: float
    css_class: str
    title: str


class LinePlot(NamedTuple):
    """One quantity over the nights, and the labels at the ends of both axes."""

    dots: list[Dot]
    # The SVG points of the line through the dots that can be trusted.
    line: str
    low: str
    high: str
    first_night: str
    last_night: str


def time_axis(nights: Sequence[Night]) -> list[float]:
    """Return each night's x. It follows the dates, so that a gap shows. Without them the nights are evenly spaced."""
    moments = [parse_timestamp(night.created) for night in nights]
    times = [moment.timestamp() for moment in moments if moment]
    if len(times) < len(nights) or times[0] == times[-1]:
        times = list(range(len(nights)))
    if len(times) == 1:
        return [50]
    axis = Axis(times[0], times[-1])
    return [axis.percent(time) for time in times]


def line_plot(series: Series, nights: Sequence[Night], positions: Sequence[float]) -> LinePlot:
    """Lay out the plot of one quantity over the nights, whose x are `positions`."""
    values = []
    for point in series.points:
        values += [point.lowest, point.highest]
    axis = Axis.around(values)

    dots = []
    corners = []
    for point in series.points:
        dot = Dot(
            x=positions[point.night],
            y=axis.percent_from_top(point.value),
            y_lowest=axis.percent_from_top(point.lowest),
            y_highest=axis.percent_from_top(point.highest),
            css_class=_css_class(point),
            title=f"{format_amount(point.value, series.quantity.unit)} on {nights[point.night]}",
        )
        dots.append(dot)
        if not point.doubtful:
            corners.append(f"{dot.x},{dot.y}")
    line = " ".join(corners)
    return LinePlot(dots, line, format_amount(axis.low), format_amount(axis.high), _day(nights[0]), _day(nights[-1]))


def _css_class(point: Point) -> str:
    if point.doubtful:
        return "doubtful"
    return "slow" if point.slow else "fine"


def _day(night: Night) -> str:
    moment = parse_timestamp(night.created)
    return f"{moment:%Y-%m-%d}" if moment else night.report
