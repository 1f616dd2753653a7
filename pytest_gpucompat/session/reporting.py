"""In the process that talks to the user: gather the rows, print the header and verdict, write the reports."""

from __future__ import annotations

import json
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, Sequence

import pytest

from ..report import terminal
from ..report.files import check_writable, write_report
from ..report.model import ID_PREFIX, Finding, Report, Row
from .runtime import Runtime

_COLOURS = {"passed": "green", "failed": "red", "cpu-only": "yellow", "incomplete": "yellow"}


class Reporting:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.report = Report(created=datetime.now(timezone.utc).isoformat(timespec="seconds"))
        self._rows: dict[tuple[str, str, str], Row] = {}
        self._expected: dict[str, None] = {}
        self._notices: list[str] = []
        self._paths = [Path(str(path).replace("{host}", runtime.host)) for path in runtime.settings.reports]
        for path in self._paths:
            try:
                check_writable(path)
            except ValueError as error:
                raise pytest.UsageError(f"--gpucompat-report: {error}") from None

    def pytest_report_header(self) -> list[str]:
        runtime = self._runtime
        preloaded = (
            ", ".join(runtime.settings.preload) or "nothing (name your imports with --gpucompat-preload)"
        )
        lines = terminal.matrix_lines(runtime.matrix.to_dict())
        lines.append(f"device {runtime.device}, level {runtime.settings.level}, preloaded {preloaded}")
        return [f"gpucompat: {line}" for line in lines]

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._expect([item.nodeid for item in session.items])

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        self._expect(ids)

    def _expect(self, ids: Sequence[str]) -> None:
        self._expected.update(dict.fromkeys(each for each in ids if each.startswith(ID_PREFIX)))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, "gpucompat"):
            payload = json.loads(report.gpucompat)
            rows = [Row.from_dict(row) for row in payload["rows"]]
            if "host" in payload:
                self.report.hosts.setdefault(rows[0].host, payload["host"])
                self.report.deselected = payload["deselected"]
        elif report.failed and report.nodeid.startswith(ID_PREFIX):  # xdist's word for a dead worker.
            finding = Finding("unknown", confidence="possible", evidence=[report.longreprtext])
            rows = [
                Row(
                    report.nodeid,
                    self._runtime.host,
                    "cpu",
                    "failed",
                    reason=report.longreprtext,
                    findings=[finding],
                )
            ]
        else:
            return
        for row in rows:
            earlier = self._rows.setdefault((row.id, row.host, row.device), row)
            if earlier.outcome != "failed":
                self._rows[row.id, row.host, row.device] = row

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        # Subclasses are pytest's and xdist's own ways to stop, after -x for one.
        self.report.interrupted |= excinfo.type in (KeyboardInterrupt, pytest.exit.Exception)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        report, order = self.report, {name: position for position, name in enumerate(self._expected)}
        report.checks = sorted(self._rows.values(), key=lambda row: (order.get(row.id, len(order)), row.host))
        report.interrupted |= bool(set(order) - {row.id for row in report.checks})
        if not report.hosts:
            report.hosts[self._runtime.host] = self._runtime.describe_host()
        for path in self._paths:
            try:
                write_report(report, path)
                self._notices.append(f"report written to {path}")
            except OSError as error:
                self._notices.append(f"ERROR: cannot write {path}: {error.strerror}")
                session.exitstatus = session.exitstatus or pytest.ExitCode.INTERNAL_ERROR

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.section("gpucompat")
        for line in (*terminal.summary_lines(self.report), *self._notices):
            terminalreporter.line(line)
        colour = {_COLOURS[self.report.verdict]: True}
        terminalreporter.line(terminal.verdict_line(self.report), bold=True, **colour)
