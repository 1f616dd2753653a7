"""Follow reports night by night: when each check broke or slowed, what changed then, and how speeds moved.

The history is rendered as text, JSON, Markdown or HTML.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict
from statistics import median_high
from typing import Callable, Iterable, NamedTuple, Sequence

from ..model.reports import BASELINE_ID, BLOCKED_BY, STARTUP_ID, Report, Row
from ..model.words import Kind, Outcome
from .diff import host_changes, worst_outcomes
from .episodes import (
    Episode,
    History,
    Night,
    Observation,
    Point,
    Series,
    StackChange,
    Trouble,
    TroubleTracker,
    start_of_slide,
)
from .fleet import quantity_labels, summaries
from .hosts import LABEL, is_described, is_gpu_stack
from .html import render_template
from .markdown import bullets, escape, table_row
from .measurements import (
    Location,
    MeasuredValue,
    Quantity,
    References,
    measurements_of_report,
    trusted_only,
)
from .plots import line_plot, time_axis
from .slowdowns import Slowdown, describe_worst, slowdowns
from .text_safety import printable, printable_json
from .wording import UNKNOWN_CAUSE, describe_cause, first_error, list_some, parse_timestamp, shortened
from .workload_calls import CallHistory

# A device is slow at 85% of its best, and has recovered only above 95%: when it would not be slow against this many
# times its best. Otherwise a steady loss of 14% would count as a recovery.
_RECOVERY_MARGIN = 0.95 / 0.85
# In a history of at least this many nights, what changes on most of them, such as a commit's label, is not marked.
_NIGHTS_TO_TELL_ROUTINE = 5

# Of the episodes that began and ended together, text and Markdown list this many.
_MAX_CHECKS_PER_GROUP = 10


def history_of(reports: Iterable[tuple[str, Report]]) -> History:
    """Build the history of (file name, report) pairs. They are sorted by date, unless one of them has none."""
    named_reports = list(reports)
    dates = {}
    for name, report in named_reports:
        date = parse_timestamp(report.created)
        if date:
            dates[name] = date
    if len(dates) == len(named_reports):
        named_reports.sort(key=lambda entry: dates[entry[0]])

    builder = _HistoryBuilder()
    previous = None
    for name, report in named_reports:
        is_copy = report.created and report == previous
        if not is_copy:
            builder.add(name, report)
        previous = report
    return builder.finish()


def history_text(history: History) -> str:
    """Render a history for the terminal."""
    lines = [history.headline(), *_remarks(history)]
    for episodes in history.episode_groups():
        lines.append(_group_title(episodes))
        for line in _group_lines(episodes):
            lines.append(f"  {line}")
    for series in history.series:
        lines.append(f"{series.label}: {series}")
    return printable("\n".join(lines))


def history_json(history: History) -> str:
    """Render a history as JSON, with nothing left out."""
    measurements = []
    for series in history.series:
        check, name, unit, card, problem = series.quantity
        points = [asdict(point) for point in series.points]
        measurements.append(
            {"id": check, "name": name, "unit": unit, "card": card, "problem": problem, "points": points}
        )
    nights = [asdict(night) for night in history.nights]
    episodes = [asdict(episode) for episode in history.episodes]
    changes = [asdict(change) for change in history.stack_changes]
    return printable_json({"nights": nights, "episodes": episodes, "measurements": measurements, "changes": changes})


def history_markdown(history: History) -> str:
    """Render a history as Markdown."""
    blocks = ["## gpucompat history", escape(history.headline()), *map(escape, _remarks(history))]
    for episodes in history.episode_groups():
        blocks.append(f"### {escape(_group_title(episodes))}")
        blocks.append(bullets(_group_lines(episodes)))
    if history.stack_changes:
        blocks.append("### Changes")
        blocks.append(bullets(f"{history.nights[change.night]}: {change}" for change in history.stack_changes))
    if history.series:
        table = ["| Measurement | Over the nights |", "| --- | --- |"]
        for series in history.series:
            table.append(table_row(series.label, str(series)))
        blocks.append("\n".join(table))
    return "\n\n".join(blocks) + "\n"


def history_html(history: History) -> str:
    """Render a history as a page, with a plot of each quantity."""
    positions = time_axis(history.nights)
    plots = [(series, line_plot(series, history.nights, positions)) for series in history.series]
    return render_template("history.html.jinja", history=history, plots=plots, positions=positions)


HISTORY_RENDERERS = {".json": history_json, ".md": history_markdown, ".html": history_html}


def _remarks(history: History) -> list[str]:
    return [remark for remark in (history.describe_unfinished_nights(), history.describe_no_episodes()) if remark]


def _group_title(episodes: list[Episode]) -> str:
    first = episodes[0]
    return f"{first.trouble} on {first.first_bad}; {first.describe_recovery()}"


def _group_lines(episodes: list[Episode]) -> list[str]:
    checks = [f"{episode.id}: {episode.detail}" for episode in episodes]
    return shortened(checks, _MAX_CHECKS_PER_GROUP, "more checks; --json lists all") + episodes[0].change_lines()


class _Subject(NamedTuple):
    """What can be good or bad on a night: a check's outcome, or one of its measurements."""

    check: str
    measurement: str | None = None


class _HistoryBuilder:
    """Builds a history. Call `add` for each night in order, and then `finish` once.

    A device's first bad night opens an episode, as does a new cause. It ends when all of its devices are good again.
    """

    def __init__(self) -> None:
        self._history = History()
        self._reports: list[Report] = []
        self._references = References()
        self._calls = CallHistory()
        self._series: dict[Quantity, Series] = {}
        # By quantity, each night that measured it with the value on each device.
        self._values: dict[Quantity, dict[int, dict[Location, float]]] = {}
        self._trackers: dict[_Subject, TroubleTracker] = {}
        # The last night on which a subject was good on any device.
        self._last_good_night: dict[_Subject, int] = {}
        self._requirements: set[str] = set()
        self._last_described: Report | None = None
        self._tonights_hosts: set[str] = set()
        # The episodes that the night being added has opened, by their last good night.
        self._opened_tonight: dict[int, list[Episode]] = {}

    @property
    def _tonight(self) -> int:
        return len(self._reports) - 1

    def add(self, name: str, report: Report) -> None:
        was_interrupted = report.interrupted and not any(row.id == STARTUP_ID for row in report.checks)
        self._history.nights.append(Night(name, report.created, report.verdict, len(report.hosts), was_interrupted))
        self._reports.append(report)
        self._tonights_hosts = {self._location(host, "")[0] for host in report.hosts}
        self._follow_outcomes(report)
        self._follow_absent_checks(report)
        self._follow_measurements(report)
        self._follow_calls(report)
        self._follow_stack(report)
        for last_good, episodes in self._opened_tonight.items():
            changes = []
            if _says_where_it_ran(report):
                changes = host_changes(self._reports[last_good], report, {episode.id for episode in episodes})
            for episode in episodes:
                episode.changes = changes
        self._opened_tonight.clear()

    def finish(self) -> History:
        for quantity, label in quantity_labels(self._series).items():
            series = self._series[quantity]
            series.label = label
            self._history.series.append(series)
        if len(self._reports) >= _NIGHTS_TO_TELL_ROUTINE:
            self._history.stack_changes = _without_routine(self._history.stack_changes, len(self._reports))
        return self._history

    def _location(self, host: str, device: str) -> Location:
        """Identify a device across the nights. A single host is taken to be the same one, whatever it is called."""
        return (host if len(self._reports[-1].hosts) > 1 else ""), device

    def _follow_outcomes(self, report: Report) -> None:
        rows_by_check: dict[str, list[Row]] = {}
        for row in report.checks:
            rows_by_check.setdefault(row.id, []).append(row)
        for check, outcome in worst_outcomes(report).items():
            if check == BASELINE_ID:
                continue  # It fails when another check is lost, and that check is listed itself.
            rows = rows_by_check[check]
            self._follow_rows(check, rows)
            has_passed = any(row.outcome in (Outcome.PASSED, Outcome.XPASSED) for row in rows)
            if outcome == Outcome.SKIPPED and not has_passed and BLOCKED_BY not in rows[0].details:
                self._mark_lost(_Subject(check), f"skipped: {rows[0].reason or 'no reason given'}")

    def _follow_rows(self, check: str, rows: Sequence[Row]) -> None:
        failed: dict[Location, Row] = {}
        causes: dict[Location, str] = {}
        good = set()
        for row in rows:
            location = self._location(row.host, row.device)
            if row.outcome == Outcome.FAILED:
                error = first_error(row)
                failed[location] = row
                causes[location] = error.cause if error else UNKNOWN_CAUSE
            elif row.outcome in (Outcome.PASSED, Outcome.XPASSED):
                good.add(location)
        if rows[0].kind == Kind.REQUIREMENT:
            self._requirements.add(check)
            listed = {self._location(row.host, "")[0] for row in rows}
            good.update((host, rows[0].device) for host in self._tonights_hosts - listed)

        def describe(locations: Sequence[Location]) -> str:
            return _describe_failure([failed[location] for location in locations], len(self._tonights_hosts))

        self._observe(_Subject(check), Trouble.BROKE, causes, good, describe)

    def _follow_absent_checks(self, report: Report) -> None:
        if report.interrupted or not any(row.verified for row in report.checks):
            return  # Any check may be missing from such a night.
        present = {row.id for row in report.checks}.union(report.deselected)
        for subject in list(self._trackers):
            if subject.measurement is not None or subject.check in present:
                continue
            if subject.check in self._requirements:
                # Some requirements, such as that no host is lost, have a row only while they fail.
                self._trackers[subject].end_all(self._history.nights[-1])
                self._last_good_night[subject] = self._tonight
            else:
                self._mark_lost(subject, "it is gone from the report")

    def _follow_measurements(self, report: Report) -> None:
        sound = trusted_only(measurements_of_report(report))
        by_subject: dict[_Subject, list[MeasuredValue]] = {}
        for measurement in sound:
            by_subject.setdefault(_Subject(measurement.row.id, measurement.quantity.name), []).append(measurement)
            values = self._values.setdefault(measurement.quantity, {}).setdefault(self._tonight, {})
            values[self._location(*measurement.location)] = measurement.value
        for subject, measurements in by_subject.items():
            self._follow_speed(subject, measurements)

        self._add_points(report)

        # Each device also takes over the reference that it was compared with. A renamed host then inherits the
        # standard, and a slow drift cannot lower it.
        best_values = []
        for measurement in sound:
            reference = self._references.lookup(measurement.quantity, measurement.location) or 0
            best_values.append((measurement.quantity, measurement.location, max(measurement.value, reference)))
        self._references.update(best_values)

    def _follow_speed(self, subject: _Subject, measurements: Sequence[MeasuredValue]) -> None:
        slow: dict[Location, Slowdown] = {}
        quantities: dict[Location, Quantity] = {}
        good = set()
        for measurement in measurements:
            location = self._location(*measurement.location)
            quantities[location] = measurement.quantity
            for slowdown in slowdowns([measurement], self._references):
                slow[location] = slowdown
            reference = self._references.lookup(measurement.quantity, measurement.location) or 0
            if not measurement.is_slow_against(reference * _RECOVERY_MARGIN):
                good.add(location)

        def describe(locations: Sequence[Location]) -> str:
            return describe_worst([slow[location] for location in locations])

        def last_good_night(locations: Sequence[Location]) -> int | None:
            return self._night_before_slide(quantities[locations[0]], locations)

        self._observe(subject, Trouble.SLOWED, dict.fromkeys(slow, "slow"), good, describe, last_good_night)

    def _night_before_slide(self, quantity: Quantity, locations: Sequence[Location]) -> int | None:
        """Return the last night before these devices began to slow. What changed since then may be the cause."""
        nights = list(self._values[quantity])
        if len(nights) < 2:
            return None
        medians = []
        for values in self._values[quantity].values():
            own_values = [values[location] for location in locations if location in values]
            medians.append(median_high(own_values or values.values()))
        position = start_of_slide(medians)
        is_gradual = 0 < position < len(nights) - 2
        if is_gradual and self._software_changed_on(nights[position]):  # A change may take a night to show.
            position -= 1
        return nights[position]

    def _software_changed_on(self, night: int) -> bool:
        for stack_change in self._history.stack_changes:
            if stack_change.night == night:
                return not all(change.what.startswith(LABEL) for change in stack_change.changes)
        return False

    def _add_points(self, report: Report) -> None:
        for summary in summaries(report):
            measurements = trusted_only(summary.measurements) or summary.measurements
            point = Point(
                night=self._tonight,
                value=summary.median.value,
                lowest=measurements[0].value,
                highest=measurements[-1].value,
                slow=any(slowdowns(measurements, self._references)),
                doubtful=not summary.median.is_trusted,
            )
            series = self._series.setdefault(summary.quantity, Series(summary.quantity))
            series.points.append(point)

    def _follow_calls(self, report: Report) -> None:
        """Follow the speed and the accuracy of each call of a replayed workload, over all devices together."""
        for call in self._calls.add(report):
            subject = _Subject(call.check, call.name)
            if not call.changes:
                self._trackers.setdefault(subject, TroubleTracker()).end_all(self._history.nights[-1])
                self._last_good_night[subject] = self._tonight
                continue
            trouble = Trouble.SLOWED if call.changes[0].is_slowdown else Trouble.LOST_ACCURACY
            details = {self._location(change.host, change.device): str(change) for change in call.changes}
            self._observe(subject, trouble, dict.fromkeys(details, str(trouble)), set(), _first_of(details))

    def _follow_stack(self, report: Report) -> None:
        if not _says_where_it_ran(report):
            return
        if self._last_described:
            changes = [change for change in host_changes(self._last_described, report, ()) if is_gpu_stack(change.what)]
            if changes:
                self._history.stack_changes.append(StackChange(self._tonight, changes))
        self._last_described = report

    def _observe(
        self,
        subject: _Subject,
        trouble: Trouble,
        bad: dict[Location, str],
        good: set[Location],
        describe: Callable[[Sequence[Location]], str],
        last_good_night: Callable[[Sequence[Location]], int | None] | None = None,
    ) -> None:
        """Take tonight's results of a subject, with each bad device's cause, and open an episode for new trouble."""
        tracker = self._trackers.setdefault(subject, TroubleTracker())
        # Trouble that has spread, or has a new cause, is compared with the night before.
        usual_last_good = self._tonight - 1 if tracker.has_open_episodes else self._last_good_night.get(subject)
        new_troubles = tracker.update(self._history.nights[-1], Observation(bad, good, self._tonights_hosts))
        for cause, locations in new_troubles.items():
            last_good = last_good_night(locations) if last_good_night else None
            if last_good is None:
                last_good = usual_last_good
            elif tracker.add_to_same_slide(self._history.nights[last_good], locations):
                continue
            episode = self._new_episode(subject, trouble, describe(locations), len(locations), last_good)
            tracker.begin(episode, cause, locations)
        if good:
            self._last_good_night[subject] = self._tonight

    def _mark_lost(self, subject: _Subject, detail: str) -> None:
        tracker = self._trackers[subject]
        if subject in self._last_good_night and not tracker.has_open_episodes:
            tracker.begin(self._new_episode(subject, Trouble.LOST, detail, 0, self._last_good_night[subject]), "", ())

    def _new_episode(
        self, subject: _Subject, trouble: Trouble, detail: str, devices: int, last_good: int | None
    ) -> Episode:
        nights = self._history.nights
        episode = Episode(subject.check, trouble, subject.measurement, detail, devices, nights[-1], None, [])
        if last_good is not None:
            episode.last_good = nights[last_good]
            self._opened_tonight.setdefault(last_good, []).append(episode)
        self._history.episodes.append(episode)
        return episode


def _says_where_it_ran(report: Report) -> bool:
    """Whether the report describes a host. That of a run which was killed at once does not."""
    return any(map(is_described, report.hosts.values()))


def _first_of(details: dict[Location, str]) -> Callable[[Sequence[Location]], str]:
    return lambda locations: details[locations[0]]


def _without_routine(stack_changes: Sequence[StackChange], night_count: int) -> list[StackChange]:
    counts: Counter[str] = Counter()
    for stack_change in stack_changes:
        counts.update(change.what for change in stack_change.changes)
    kept = []
    for stack_change in stack_changes:
        changes = [change for change in stack_change.changes if counts[change.what] <= night_count / 2]
        if changes:
            kept.append(StackChange(stack_change.night, changes))
    return kept


def _describe_failure(failed: Sequence[Row], host_count: int) -> str:
    error = first_error(failed[0])
    text = describe_cause(error) if error else UNKNOWN_CAUSE
    if host_count > 1:
        hosts = dict.fromkeys(row.host for row in failed)
        text += f" on {list_some(hosts)}"
    return text
