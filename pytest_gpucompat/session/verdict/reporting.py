"""In the process that talks to the user: print the header and the verdict, and write the reports."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

import pytest

from ...model.reports import Report
from ...report import terminal
from ...report.diff import Difference, compare, covered_everywhere
from ...report.files import write_report
from ...report.hosts import facts_of, importance
from ..project_tests.marked_count import count_marked_tests
from ..state import Runtime
from .claim import Claim, latest
from .gathering import Gathering

_COLOURS = {"passed": "green", "failed": "red", "cpu-only": "yellow", "incomplete": "yellow"}
_MOST_HOSTS_IN_JUNIT = 64


class Reporting:
    def __init__(self, runtime: Runtime, gathering: Gathering, claim: Claim) -> None:
        self._claim = claim
        self._runtime = runtime
        self._gathering = gathering
        self._report = Report()
        self._difference: Difference | None = None
        self._notices: list[str] = []
        if runtime.settings.baseline and runtime.baseline is None:
            self._notices.append(f"no baseline yet at {runtime.for_this_host(runtime.settings.baseline)}")

    def pytest_report_header(self) -> list[str]:
        runtime = self._runtime
        preloaded = ", ".join(runtime.settings.preload) or "nothing (name your imports with --gpucompat-preload)"
        lines = terminal.matrix_lines(runtime.matrix.to_dict())
        lines.append(f"device {runtime.device}, level {runtime.settings.level}, preloaded {preloaded}")
        return [terminal.printable(f"gpucompat: {line}") for line in lines]

    @pytest.hookimpl(trylast=True)
    def pytest_sessionstart(self) -> None:
        # If this process is killed, what stays behind should say where it ran.
        report = self._claim.unfinished()
        report.hosts[self._runtime.host] = self._runtime.describe_host()
        problems = self._claim.write(report)
        if problems:
            raise pytest.UsageError(*problems)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        plugins = session.config.pluginmanager
        self._report = report = self._gathering.report()
        report.marked_tests = count_marked_tests(plugins.get_plugin("terminalreporter"))
        if self._runtime.baseline:
            self._difference = compare(self._runtime.baseline, report)
        self._claim.release()
        for asked in self._claim.paths:
            path = self._sparing_the_baseline(asked)
            try:
                write_report(report, path, self._difference)
            except OSError as error:
                self._notices.append(f"ERROR: cannot write {path}: {error.strerror}")
                session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR
                continue
            self._notices.append(f"report written to {path}")
            if self._claim.is_baseline(path):
                with contextlib.suppress(OSError):
                    latest(path).unlink()
        for junit in (plugin for plugin in plugins.get_plugins() if type(plugin).__name__ == "LogXML"):
            _describe_for_junit(report, junit)

    def _sparing_the_baseline(self, path: Path) -> Path:
        if not self._claim.is_baseline(path):
            return path
        baseline, report = self._runtime.baseline, self._report
        unfinished = report.interrupted or report.verdict == "incomplete"
        if not (baseline and self._difference):
            return latest(path) if unfinished else path
        partial = unfinished or set(report.deselected).intersection(covered_everywhere(baseline))
        if not (self._difference.regression or partial):
            return path
        self._notices.append(f"the baseline is kept, since this run {'was partial' if partial else 'regressed'}")
        return latest(path)

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        report = self._report
        lines = [*terminal.summary_lines(report), *self._gathering.poisoning_lines()]
        if self._difference:
            lines += ["since the baseline:", *(f"  {line}" for line in self._difference.lines())]
        if report.marked_tests:
            lines += terminal.marked_test_lines(report.marked_tests)
        terminalreporter.section("gpucompat")
        for line in (*lines, *self._notices):
            terminalreporter.line(terminal.printable(line))
        terminalreporter.line(terminal.verdict_line(report), bold=True, **{_COLOURS[report.verdict]: True})


def _describe_for_junit(report: Report, junit: Any) -> None:
    junit.add_global_property("gpucompat.verdict", report.verdict)
    for name, host in list(report.hosts.items())[:_MOST_HOSTS_IN_JUNIT]:
        prefix = f"gpucompat.{name}" if len(report.hosts) > 1 else "gpucompat"
        for fact, value in {"host": name, **facts_of(host)}.items():
            if fact == "host" or importance(fact) < 2:
                junit.add_global_property(terminal.printable(f"{prefix}.{fact}"), value)
