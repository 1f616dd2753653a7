"""From rows to the result of a run: its report, its exit code, its files, and what becomes of the baseline."""

from __future__ import annotations

import contextlib
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Callable, Iterable, Sequence

from ..model.findings import ReportError
from ..model.masking import mask_report
from ..model.reports import HostRecord, Report, Row, unknown_host
from ..model.words import Outcome, Verdict
from ..options import spelled
from ..report import terminal
from ..report.diff import Difference, compare, covered_everywhere
from ..report.files import discard_report, locked
from ..report.measurements import References, measurements_of_report, measurements_of_row
from ..report.merging import free_name
from ..report.reading import read_report
from ..report.slowdowns import judge_fleet
from ..report.text_safety import printable
from ..report.wording import format_labels, marked_test_lines
from .baseline import baseline_path
from .report_files import ReportFiles, latest_path, timestamp
from .settings import Settings


def header_lines(host: HostRecord, settings: Settings) -> list[str]:
    """Describe the host and the run, for the top of the output."""
    preloaded = ", ".join(settings.preload) or f"nothing (name your imports with {spelled('preload')})"
    lines = terminal.matrix_lines(host)
    lines.append(f"device {host['device']}, level {settings.level}, preloaded {preloaded}")
    if settings.labels:
        lines.append(f"labels {format_labels(dict(settings.labels))}")
    return [printable(f"gpucompat: {line}") for line in lines]


class ReportBuilder:
    """Joins the rows of one run into its report. Under xdist they come from several sources, each with its own key.

    Life cycle: `expect` names the ids that a source will report, and `add` takes the rows of each. `report` may be
    called at any time, and marks the report as interrupted while an id is still owed.
    """

    def __init__(self, settings: Settings) -> None:
        self.interrupted = False
        self._labels = dict(settings.labels)
        self._created = timestamp()
        self._hosts: dict[str, HostRecord] = {}
        self._rows: dict[tuple[str, str, str], Row] = {}
        self._left_out: dict[str, None] = {}
        # By id, the place in the report.
        self._order: dict[str, int] = {}
        # By source: its name among the hosts, and the ids that it has yet to report.
        self._names: dict[str, str] = {}
        self.owed: dict[str, set[str]] = {}

    def expect(self, ids: Sequence[str], source: str = "") -> None:
        self.owed.setdefault(source, set(ids))
        for check_id in ids:
            self._order.setdefault(check_id, len(self._order))

    def describe(self, host: str, record: HostRecord, source: str = "") -> None:
        """Record what is known of a source's host."""
        self._hosts[self._name_of(source, host)].update(record)

    def leave_out(self, ids: Iterable[str]) -> None:
        """Record that this run omits these ids on purpose."""
        self._left_out.update(dict.fromkeys(ids))

    def add(self, host: str, check_id: str, rows: Sequence[Row], source: str = "") -> None:
        """Take the rows of one id. If it runs again, the new rows replace the old, unless those failed."""
        self.owed.get(source, set()).discard(check_id)
        for row in rows:
            row.host = self._name_of(source, host)
            self._move_loaded_libraries_to_host(row)
            key = (row.id, row.host, row.device)
            if key not in self._rows or self._rows[key].outcome != Outcome.FAILED:
                self._rows[key] = row

    def report(self, host: str, describe_host: Callable[[], HostRecord] = unknown_host) -> Report:
        """Make the report. The arguments give the host to name if no source has said anything."""
        report = Report(dict(self._hosts), deselected=list(self._left_out), created=self._created)
        report.checks = sorted(self._rows.values(), key=lambda row: (self._order.get(row.id, -1), row.host))
        report.interrupted = self.interrupted or any(self.owed.values())
        for source in self.owed:
            if len(self.owed) > 1 and source not in self._names:  # A silent host still belongs to the fleet.
                report.hosts[free_name(source, report.hosts)] = unknown_host()
        if not report.hosts:
            report.hosts[host] = describe_host()
        for record in report.hosts.values():
            record["labels"] = dict(self._labels)
        mask_report(report)  # As the baseline is, with which it will be compared.
        return report

    def _name_of(self, source: str, host: str) -> str:
        if source not in self._names:
            self._names[source] = free_name(host, self._hosts)
            self._hosts[self._names[source]] = unknown_host()
        return self._names[source]

    def _move_loaded_libraries_to_host(self, row: Row) -> None:
        """A row with an error keeps its own list too, as evidence."""
        paths = row.details.get("loaded", ()) if row.error else row.details.pop("loaded", ())
        for path in paths:
            library = re.split(r"[.-]", os.path.basename(path))[0]
            self._hosts[row.host].setdefault("loaded", {})[library] = path


@dataclass
class RunResult:
    """A finished run, and what was done with its report."""

    report: Report
    # What changed since the baseline.
    changes: Difference | None = None
    notices: list[str] = field(default_factory=list)
    all_written: bool = True

    def lines(self, remarks: Sequence[str] = ()) -> list[str]:
        """Return what to show above the verdict. `remarks` follow the causes."""
        lines = [*terminal.summary_lines(self.report), *remarks]
        if self.changes:
            lines.append("since the baseline:")
            lines += [f"  {line}" for line in self.changes.lines()]
        if self.report.marked_tests:
            lines += marked_test_lines(self.report.marked_tests)
        return [printable(line) for line in (*lines, *self.notices)]


def conclude(report: Report, settings: Settings, files: ReportFiles, baseline: Report | None) -> RunResult:
    """Compare the report with the baseline as it was read at the start, and write it.

    If the baseline is among the files, or the run is accepted, only a result that is as good replaces it.
    """
    result = RunResult(report)
    path = baseline_path(settings, files.host)
    if path and baseline is None:
        result.notices.append(f"no baseline yet at {path}")
    if len(report.hosts) > 1:
        judge_fleet(report)
    destinations = list(files.paths)
    if path and settings.accept and not any(map(files.is_baseline, destinations)):
        destinations.append(path)
    may_replace = any(map(files.is_baseline, destinations))

    with locked(path) if path and may_replace else contextlib.nullcontext():
        objection = None
        if path and may_replace and not settings.accept and os.path.lexists(path):
            try:
                baseline = _catch_up(result, baseline, read_report(path))
            except ReportError:
                objection = "could no longer read it"
        if baseline:
            result.changes = compare(baseline, report)
        objection = objection or _objection_to_replacing(baseline, result, settings.accept)
        if objection and may_replace:
            destinations = [latest_path(file) if files.is_baseline(file) else file for file in destinations]
            if baseline:
                result.notices.append(f"the baseline is kept, since this run {objection}")

        written = files.write(report, destinations, result.changes)
        result.notices += written.notices
        result.notices += [f"ERROR: {problem}" for problem in written.problems]
        result.all_written = not written.problems
        if path and not objection and result.all_written:
            if settings.accept:
                result.notices.append("this run is accepted as the baseline")
            # A link gives the baseline a second name.
            _discard_rejected_results([path, *filter(files.is_baseline, destinations)], destinations)
    return result


def _catch_up(result: RunResult, at_start: Report | None, current: Report) -> Report:
    """Hold this run to the baseline as it is now, since an overlapping run may have raised it. Return that one."""
    if current != at_start:
        result.notices.append("another run has replaced the baseline since this one began")
        references = References.of(current)
        report = result.report
        for row in report.checks:
            row.best = references.to_keep(row, measurements_of_row(row, report.hosts[row.host]))
    return current


def _objection_to_replacing(baseline: Report | None, result: RunResult, accept: bool) -> str | None:
    """Say why this run should not become the baseline, in words that follow "this run"."""
    report, changes = result.report, result.changes
    if report.interrupted or report.verdict == Verdict.INCOMPLETE:
        return "was partial"
    if accept or not (baseline and changes):
        return None
    if set(report.deselected).intersection(covered_everywhere(baseline)):
        return "was partial"
    if changes.regression:
        return "regressed"
    if changes.slower:
        return f"was slower; {spelled('accept')} replaces it"
    if changes.changed_calls:
        return f"had slower or less accurate calls; {spelled('accept')} replaces it"
    references = References.of(baseline)
    for measurement in measurements_of_report(report):
        row = measurement.row
        if measurement.is_busy and references.lookup(measurement.quantity, (row.host, row.device)):
            return "shared its GPU"
    return None


def _discard_rejected_results(baselines: Sequence[Path], just_written: Sequence[Path]) -> None:
    """Remove what an earlier, worse run left beside the baseline."""
    keep = {os.path.realpath(path) for path in just_written}
    for baseline in baselines:
        if os.path.realpath(latest_path(baseline)) not in keep:
            discard_report(latest_path(baseline))
