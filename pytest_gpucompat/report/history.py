"""Reports of successive nights: when each check broke or slowed, what changed then, and each figure's course."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Iterable, Sequence

from ..model.reports import BASELINE_ID, BLOCKED_BY, Report, Row
from ..model.words import Kind, Outcome, Verdict, Word
from .diff import Change, changes, outcomes
from .figures import Figure, Quantity, References, amount, figures_of, percent_under
from .fleet import labels_of, summaries
from .slowdowns import Slowdown, slowdowns, worst_of
from .wording import UNKNOWN_CAUSE, cause_words, date_words, moment_of, some

_MOST_CHANGES = 8


class Trouble(Word):
    BROKE = "broke"
    SLOWED = "slowed"
    LOST = "stopped running"


@dataclass(frozen=True)
class Night:
    report: str
    created: str | None
    verdict: Verdict
    hosts: int

    def __str__(self) -> str:
        return f"{date_words(self.created)} ({self.report})" if self.created else self.report


@dataclass
class Episode:
    """One check's trouble, from its first bad night until it is well again."""

    id: str
    trouble: Trouble
    # The name of the figure that slowed.
    measurement: str | None
    detail: str
    # How many it reached on its first night.
    devices: int
    first_bad: Night
    # None if no earlier night had it well.
    last_good: Night | None
    changes: list[Change]
    recovered: Night | None = None

    def course(self) -> str:
        return f"well again on {self.recovered}" if self.recovered else "not well since"

    def change_lines(self) -> list[str]:
        lines = list(map(str, self.changes[:_MOST_CHANGES]))
        if len(self.changes) > _MOST_CHANGES:
            lines.append(f"and {len(self.changes) - _MOST_CHANGES} more changes; --json lists all")
        return lines or [
            "nothing that the reports record changed" if self.last_good else "no earlier night had it well"
        ]


@dataclass(frozen=True)
class Point:
    """One night's figures of one quantity. `night` is a position in `History.nights`."""

    night: int
    value: float
    lowest: float
    highest: float
    slow: bool
    # It was measured on a busy GPU, or by a check that failed.
    doubtful: bool


@dataclass
class Series:
    quantity: Quantity
    label: str = ""
    points: list[Point] = field(default_factory=list)

    def __str__(self) -> str:
        sound = [each.value for each in self.points if not each.doubtful] or [each.value for each in self.points]
        words = f"{amount(sound[0])} at first, {amount(sound[-1], self.quantity.unit)} at last"
        if 0 < max(sound) >= sound[-1] * 1.01:
            words += f", {percent_under(sound[-1], max(sound))} its best of {amount(max(sound))}"
        return words


@dataclass
class History:
    nights: list[Night] = field(default_factory=list)
    episodes: list[Episode] = field(default_factory=list)
    series: list[Series] = field(default_factory=list)

    def headline(self) -> str:
        first, last = self.nights[0], self.nights[-1]
        span = f"{len(self.nights)} nights, from {first} to {last}" if len(self.nights) > 1 else f"1 night, {first}"
        return f"{span}; the last verdict is {last.verdict}"

    def stories(self) -> list[list[Episode]]:
        """Episodes that began and ended together. Those that last come first, and then the latest."""
        groups: dict[object, list[Episode]] = {}
        for each in self.episodes:
            groups.setdefault((each.trouble, each.first_bad, each.last_good, each.recovered), []).append(each)
        return sorted(groups.values(), key=lambda group: group[0].recovered is None)[::-1]


def history_of(reports: Iterable[tuple[str, Report]]) -> History:
    """`reports`: each with its file's name. They go by their dates, or as given if one of them has none."""
    named = list(reports)
    moments = {name: moment for name, report in named if (moment := moment_of(report.created))}
    if len(moments) == len(named):
        named.sort(key=lambda entry: moments[entry[0]])
    tracker = _Tracker()
    for position, (name, report) in enumerate(named):
        if not (position and report.created and report == named[position - 1][1]):  # A copy is no night.
            tracker.add(name, report)
    return tracker.history()


class _Tracker:
    def __init__(self) -> None:
        self._history = History()
        self._reports: list[Report] = []
        self._references = References()
        self._series: dict[Quantity, Series] = {}
        # Both by a check's id, and the name of a measurement or None for the check itself.
        self._open: dict[tuple[str, str | None], list[Episode]] = {}
        self._last_good: dict[tuple[str, str | None], int] = {}
        self._requirements: set[str] = set()
        self._beginning: list[tuple[Episode, int]] = []

    def add(self, name: str, report: Report) -> None:
        self._history.nights.append(Night(name, report.created, report.verdict, len(report.hosts)))
        self._reports.append(report)
        self._follow_outcomes(report)
        self._follow_figures(report)
        by_last_good: dict[int, list[Episode]] = {}
        for episode, last_good in self._beginning:
            by_last_good.setdefault(last_good, []).append(episode)
        for last_good, episodes in by_last_good.items():
            changed = changes(self._reports[last_good], report, {each.id for each in episodes})
            for episode in episodes:
                episode.changes = changed
        self._beginning = []

    def history(self) -> History:
        for quantity, label in labels_of(self._series).items():
            self._series[quantity].label = label
            self._history.series.append(self._series[quantity])
        return self._history

    def _follow_outcomes(self, report: Report) -> None:
        rows: dict[str, list[Row]] = {}
        for row in report.checks:
            rows.setdefault(row.id, []).append(row)
        self._requirements.update(name for name, own in rows.items() if own[0].kind == Kind.REQUIREMENT)
        for name, outcome in outcomes(report).items():
            if name == BASELINE_ID:
                continue  # It fails for lost coverage, which is listed under its own name.
            if outcome == Outcome.FAILED:
                failed = [row for row in rows[name] if row.outcome == Outcome.FAILED]
                self._bad(name, None, Trouble.BROKE, _failure(failed, len(report.hosts)), len(failed))
            elif any(row.outcome in (Outcome.PASSED, Outcome.XPASSED) for row in rows[name]):
                self._good(name, None)
            elif outcome == Outcome.SKIPPED and BLOCKED_BY not in rows[name][0].details:
                self._lost(name, f"skipped: {rows[name][0].reason or 'no reason given'}")
        if report.interrupted or not any(row.verified for row in report.checks):
            return  # What such a night lacks says nothing of the checks.
        present = {*rows, *report.deselected}
        for name, measurement in {**self._last_good, **self._open}:
            if measurement is None and name not in present:
                if name in self._requirements:  # Some, such as that of a lost host, have a row only while they fail.
                    self._good(name, None)
                    del self._last_good[name, None]
                else:
                    self._lost(name, "it is gone from the report")

    def _follow_figures(self, report: Report) -> None:
        sound = [each for each in figures_of(report) if each.is_sound]
        slow: dict[tuple[str, str], list[Slowdown]] = {(each.row.id, each.quantity.name): [] for each in sound}
        for each in slowdowns(sound, self._references):
            slow[each.id, each.name].append(each)
        for (name, measurement), group in slow.items():
            if group:
                self._bad(name, measurement, Trouble.SLOWED, worst_of(group), len(group))
            else:
                self._good(name, measurement)
        for summary in summaries(report):
            figures = [each for each in summary.figures if each.is_sound] or summary.figures
            is_slow = any(slowdowns(figures, self._references))
            values = summary.median.value, figures[0].value, figures[-1].value
            point = Point(len(self._reports) - 1, *values, is_slow, doubtful=not summary.median.is_sound)
            self._series.setdefault(summary.quantity, Series(summary.quantity)).points.append(point)
        self._references.update([(each.quantity, each.seat, self._best(each)) for each in sound])

    def _best(self, figure: Figure) -> float:
        """So that a host with a new name inherits the standard, and a slow drift cannot lower it."""
        return max(figure.value, self._references.lookup(figure.quantity, figure.seat) or 0)

    def _good(self, name: str, measurement: str | None) -> None:
        self._last_good[name, measurement] = len(self._reports) - 1
        for episode in self._open.pop((name, measurement), ()):
            episode.recovered = self._history.nights[-1]

    def _lost(self, name: str, detail: str) -> None:
        if (name, None) in self._last_good and (name, None) not in self._open:
            self._bad(name, None, Trouble.LOST, detail, devices=0)

    def _bad(self, name: str, measurement: str | None, trouble: Trouble, detail: str, devices: int) -> None:
        """Trouble that reaches more devices than before begins anew, or one bad host would hide the next."""
        earlier = self._open.setdefault((name, measurement), [])
        if earlier and devices <= earlier[-1].devices:
            return
        nights = self._history.nights
        episode = Episode(name, trouble, measurement, detail, devices, nights[-1], None, [])
        last_good = len(nights) - 2 if earlier else self._last_good.get((name, measurement))
        if last_good is not None:
            episode.last_good = nights[last_good]
            self._beginning.append((episode, last_good))
        earlier.append(episode)
        self._history.episodes.append(episode)


def _failure(failed: Sequence[Row], host_count: int) -> str:
    cause = next((cause_words(each) for each in failed[0].findings if each.is_error), UNKNOWN_CAUSE)
    return f"{cause} on {some(dict.fromkeys(row.host for row in failed))}" if host_count > 1 else cause
