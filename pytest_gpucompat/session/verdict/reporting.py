"""In the process that talks to the user: collect the rows, give the verdict, and hold pytest's exit code to it."""

from __future__ import annotations

import inspect
import re
from typing import TYPE_CHECKING, Generator, Iterable, Sequence

import pytest

from ...model.reports import ID_PREFIX, Report
from ...model.words import Kind, Verdict
from ...report.junit import add_suite_properties
from ...report.merging import lost_host
from ...report.terminal import failure_text, verdict_line
from ...report.text_safety import printable
from ...report.wording import list_some
from ...run.endings import exit_code
from ...run.reporting import ReportBuilder, RunResult, conclude, header_lines
from ..checks.collection import asks_to_leave_checks_out
from ..checks.items import NODE
from ..messages import RowsMessage, poisoner_of
from ..project_tests.markers import count_marked_tests
from ..state import SessionState, baseline_of
from .unfinished_run import RULE, unfinished_run_of

if TYPE_CHECKING:
    from execnet import XSpec
    from pluggy import Result
    from xdist.workermanage import WorkerController

_COLOURS = {Verdict.PASSED: "green", Verdict.FAILED: "red", Verdict.CPU_ONLY: "yellow", Verdict.INCOMPLETE: "yellow"}

# These plugins would remember the verdict as a test to run again, or take it for a check.
_NOT_TOLD_THE_VERDICT = ("lfplugin", "stepwiseplugin", "gpucompat-row-collector")
_ADVICE_BY_VERDICT = {
    Verdict.FAILED: "A hook or plugin hid the failure. Only the ini key gpucompat_xfail can accept one.",
    Verdict.INCOMPLETE: "To run the project's tests without the checks, pass -m 'not gpucompat'.",
}


class RowCollector:
    """Collects the rows that ride on test reports, from this process or from xdist's workers.

    It feeds a `ReportBuilder` from pytest's hooks, for the whole session. `report` gives what it has so far.
    """

    def __init__(self, state: SessionState) -> None:
        self._state = state
        self._builder = ReportBuilder(state.settings)
        # By a test that poisoned the CUDA context, the tests that failed because of it.
        self._poisoned: dict[str, list[str]] = {}
        self.checks_on = True

    def report(self) -> Report:
        return self._builder.report(self._state.host, self._state.describe_host)

    def leave_out(self, ids: Iterable[str]) -> None:
        """Record that this run omits these ids on purpose."""
        self._builder.leave_out(ids)

    def poisoning_lines(self) -> list[str]:
        lines = []
        for test, victims in self._poisoned.items():
            harm = f"; these failures are its consequence: {list_some(dict.fromkeys(victims), 10)}" if victims else ""
            lines.append(printable(f"{test} poisoned the CUDA context{harm}. Mend it, or mark it gpucompat_isolated."))
        return lines

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._builder.expect(_check_ids(item.nodeid for item in session.items))

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, node: WorkerController, ids: Sequence[str]) -> None:
        self._builder.expect(_check_ids(ids), host_key(node.gateway.spec))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        poisoner = poisoner_of(report)
        if poisoner:
            victims = self._poisoned.setdefault(poisoner, [])
            if report.nodeid != poisoner:
                victims.append(report.nodeid)
        node = getattr(report, "node", None)
        source = host_key(node.gateway.spec) if node else ""
        message = RowsMessage.on(report)
        if message:
            rows, introduction = message.rows, message.introduction
            if introduction:
                self._builder.describe(rows[0].host, introduction.host, source)
                self._builder.leave_out(introduction.deselected)
                self.checks_on = introduction.checks_on
        elif report.failed and report.nodeid.startswith(ID_PREFIX):  # The worker died.
            rows = [lost_host("", report.longreprtext)]
            rows[0].id = report.nodeid
        else:
            return
        host = self._state.host if source in ("", "popen") else source
        self._builder.add(host, report.nodeid, rows, source)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: WorkerController, error: object) -> None:
        owed = self._builder.owed.get(host_key(node.gateway.spec), {"any check"})
        if error and owed and node.config.getoption("dist") == "each" and "keyboard-interrupt" not in str(error):
            row = lost_host("", f"the host went down before it had reported {list_some(sorted(owed))}: {error}")
            # A report of its own, so that JUnit and the exit code fail too.
            failure = pytest.TestReport(
                row.id, ("gpucompat", 0, "host"), {}, "failed", failure_text([row]), "call", node=node
            )
            RowsMessage([row]).attach_to(failure)
            node.config.hook.pytest_runtest_logreport(report=failure)

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        # Subclasses are pytest's and xdist's own ways to stop, after -x for one.
        if excinfo.type in (KeyboardInterrupt, pytest.exit.Exception):
            self._builder.interrupted = True


class Reporting:
    """Prints the header and the verdict, and has the reports written.

    Life cycle: it reads the baseline when it is made, concludes the run as the session ends, and then prints it.
    """

    def __init__(self, state: SessionState, collector: RowCollector) -> None:
        self._state = state
        self._collector = collector
        self._run = unfinished_run_of(state.config)
        self._baseline = baseline_of(state.config)
        self._result = RunResult(Report())

    def pytest_report_header(self) -> list[str]:
        return header_lines(self._state.describe_host(), self._state.settings)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionstart(self) -> None:
        # If this process is killed, what stays behind should say where it ran.
        files = self._run.files
        files.host_record = {**self._state.describe_host(), "labels": dict(self._state.settings.labels)}
        problems = files.mark_incomplete()
        if problems:
            raise pytest.UsageError(*problems)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        report = self._collector.report()
        report.marked_tests = count_marked_tests(session.config.pluginmanager.get_plugin("terminalreporter"))
        self._run.has_result = True
        self._result = conclude(report, self._state.settings, self._run.files, self._baseline)
        if not self._result.all_written:
            session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR

    @pytest.hookimpl(hookwrapper=True, trylast=True, specname="pytest_sessionfinish")
    def pytest_sessionfinish_after_junit(self, session: pytest.Session) -> Generator[None, None, None]:
        yield
        junit = self._run.files.junit
        if junit is None:
            return
        try:
            add_suite_properties(self._result.report, junit)
        except OSError as error:
            self._result.notices.append(f"ERROR: cannot write {junit}: {error.strerror}")
            session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        report = self._result.report
        terminalreporter.section("gpucompat")
        for line in self._result.lines(self._collector.poisoning_lines()):
            terminalreporter.line(line)
        terminalreporter.line(verdict_line(report), bold=True, **{_COLOURS[report.verdict]: True})


class ExitCodeGuard:
    """Keeps the exit code, JUnit and pytest's last line from looking better than the verdict.

    It watches the session's reports, and at its end adds a failure and an exit code if the verdict needs them.
    """

    def __init__(self, collector: RowCollector) -> None:
        self._collector = collector
        self._project_tests_ran = False
        self._failure_shown = False

    @pytest.hookimpl(trylast=True)
    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._failure_shown |= report.failed

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._failure_shown |= report.failed and not hasattr(report, "wasxfail")
        ran = report.when == "call" and (not report.skipped or hasattr(report, "wasxfail"))
        if ran and not report.nodeid.startswith(ID_PREFIX):
            self._project_tests_ran = True

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, Result[object], None]:
        outcome = yield
        if outcome.excinfo is None and session.testscollected:  # In time for pytest's own choice of status.
            self._log_failure(session)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        self._log_failure(session)
        report = self._refused_report(session.config)
        code = pytest.ExitCode(exit_code(report)) if report else pytest.ExitCode.OK
        unfinished_run_of(session.config).verdicts_code = code
        session.exitstatus = session.exitstatus or code
        yield

    def _refused_report(self, config: pytest.Config) -> Report | None:
        """Return the report if it forbids an exit code of 0."""
        report = self._collector.report()
        if report.verdict.is_green:
            return None
        if report.verdict == Verdict.FAILED or report.interrupted:
            return report
        only_requirements = all(row.kind == Kind.REQUIREMENT for row in report.checks)
        left_out = only_requirements and self._project_tests_ran and asks_to_leave_checks_out(config)
        return None if left_out or not self._collector.checks_on else report

    def _log_failure(self, session: pytest.Session) -> None:
        """Log a failed test of our own, if the verdict is red and pytest has shown no failure."""
        report = None if self._failure_shown else self._refused_report(session.config)
        if report is None:
            return
        lines = [verdict_line(report), RULE]
        if report.verdict == Verdict.FAILED or not report.interrupted:
            lines.append(_ADVICE_BY_VERDICT[report.verdict])
        failure = pytest.TestReport(f"{ID_PREFIX}verdict", (NODE, 0, "verdict"), {}, "failed", "\n".join(lines), "call")
        plugins = session.config.pluginmanager
        # Conftests are left out, since they may be what rewrote the checks' reports.
        not_told = [
            plugin
            for name, plugin in plugins.list_name_plugin()
            if name in _NOT_TOLD_THE_VERDICT or (inspect.ismodule(plugin) and name.endswith("conftest.py"))
        ]
        session.testscollected += 1
        plugins.subset_hook_caller("pytest_runtest_logreport", not_told)(report=failure)


def host_key(spec: XSpec) -> str:
    """Return a key that is equal for xdist workers that share a host and an environment."""
    return re.sub(r"//(id|execmodel)=\w+|execmodel=\w+//", "", str(spec))


def _check_ids(nodeids: Iterable[str]) -> list[str]:
    return [nodeid for nodeid in nodeids if nodeid.startswith(ID_PREFIX)]
