"""The geometry of the pages' plots. Positions are percentages, so a plot fits any width and its text stays legible."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, NamedTuple, Sequence

from .figures import amount
from .fleet import Summary
from .wording import moment_of

if TYPE_CHECKING:
    from .history import Night, Series

_BINS = 80
# An axis starts no higher than this share of its top, so that noise looks like noise.
_HIGHEST_START = 0.7


class Scale(NamedTuple):
    low: float
    high: float

    @classmethod
    def around(cls, values: Sequence[float]) -> Scale:
        high = max(*values, 0) or 1
        return cls(max(min(*values, high * _HIGHEST_START), 0), high)

    def percent(self, value: float) -> float:
        return round(max(value - self.low, 0) / (self.high - self.low or 1) * 100, 2)


class Bar(NamedTuple):
    x: float
    height: float
    # A class in style.css.
    look: str


class Histogram(NamedTuple):
    bars: list[Bar]
    low: str
    high: str


def histogram(summary: Summary) -> Histogram:
    """As large for a thousand hosts as for eight. The height is a square root, so that one outlier shows."""
    scale = Scale.around([each.value for each in summary.figures])
    outliers = set(map(id, summary.outliers))
    counts = Counter(
        (round(scale.percent(each.value) * _BINS / 100), "slow" if id(each) in outliers else "fine")
        for each in summary.figures
        if each.is_sound
    )
    most = max(counts.values(), default=1)
    bars = [
        Bar(round(place * 98.9 / _BINS, 2), round(max((count / most) ** 0.5 * 100, 25)), look)
        for (place, look), count in counts.items()
    ]
    return Histogram(bars, amount(scale.low), amount(scale.high))


class Dot(NamedTuple):
    x: float
    y: float
    # The night's slowest and fastest device.
    y_lowest: float
    y_highest: float
    look: str
    title: str


class Course(NamedTuple):
    dots: list[Dot]
    # The corners of the line through the dots that can be trusted.
    line: str
    low: str
    high: str
    first_night: str
    last_night: str


def course_plot(series: Series, nights: Sequence[Night]) -> Course:
    scale = Scale.around([value for each in series.points for value in (each.lowest, each.highest)])
    dots = []
    for point in series.points:
        x = round(point.night * 100 / (len(nights) - 1), 2) if len(nights) > 1 else 50
        y, lowest, highest = (round(100 - scale.percent(it), 2) for it in (point.value, point.lowest, point.highest))
        look = "doubtful" if point.doubtful else "slow" if point.slow else "fine"
        title = f"{amount(point.value, series.quantity.unit)} on {nights[point.night]}"
        dots.append(Dot(x, y, lowest, highest, look, title))
    line = " ".join(f"{dot.x},{dot.y}" for dot, point in zip(dots, series.points) if not point.doubtful)
    return Course(dots, line, amount(scale.low), amount(scale.high), _day(nights[0]), _day(nights[-1]))


def _day(night: Night) -> str:
    moment = moment_of(night.created)
    return f"{moment:%Y-%m-%d}" if moment else night.report
