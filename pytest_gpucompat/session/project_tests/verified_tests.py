"""Verified tests: compare the operators of each test's body, and tell what the tests add up to."""

from __future__ import annotations

import base64
import itertools
import pickle
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Generator, Iterable

import pytest

from ...model.findings import CheckFailed, Finding
from ...model.reports import ID_PREFIX, Row
from ...model.words import Blame, DeviceKind, Outcome
from ...options import spelled
from ...report.diff import covered_everywhere
from ...report.terminal import failure_text
from ...report.text_safety import printable
from ...verify.results.tallies import VERIFY_PREFIX, shortfall_of, tally_lines, total_of
from ..messages import Introduction, RowsMessage, in_xdist_worker
from ..state import UNSUPPORTED, as_usage_error, baseline_of, state_of

if TYPE_CHECKING:
    from pluggy import Result

    from ...verify.block import VerifiedBlock
    from ...verify.event_log import EventLog

_MARKER = "gpucompat_verify"
_PLUGIN_NAME = "gpucompat-verification"
_BLOCK: pytest.StashKey[VerifiedBlock] = pytest.StashKey()

# The options with which a user leaves tests out on purpose.
_SELECTORS = ("keyword", "markexpr", "deselect", "lf", "gpucompat_only")
_MOST_LOST_LISTED = 12
# On a test's report: the calls that it has recorded.
_RECORDING_ATTRIBUTE = "gpucompat_recorded"


def start_verifying(config: pytest.Config) -> None:
    if config.getoption(_MARKER):
        _refuse_without_a_recent_torch(config)
        register_verification(config)
    if not in_xdist_worker(config):
        _refuse_a_foreign_record_path(config)
        config.pluginmanager.register(_VerifiedTests(config), "gpucompat-verified-tests")


def register_verification(config: pytest.Config) -> None:
    if not config.pluginmanager.hasplugin(_PLUGIN_NAME):
        config.pluginmanager.register(_Verification(config), _PLUGIN_NAME)


def print_verified_tests(terminalreporter: pytest.TerminalReporter, reports: Iterable[object]) -> None:
    rows = [row for report in reports if isinstance(report, pytest.TestReport) for row in _rows_on(report)]
    if rows:
        terminalreporter.section(f"gpucompat: verified tests ({len({row.id for row in rows})})")
        terminalreporter.line(printable("\n".join(tally_lines(rows))))


def _refuse_without_a_recent_torch(config: pytest.Config) -> None:
    if UNSUPPORTED:
        raise pytest.UsageError(UNSUPPORTED)
    from ...verify.directory import refusal_of_torch

    torch = state_of(config).matrix.torch_build
    refusal = refusal_of_torch(torch.version or "") if torch else "torch is not installed"
    if refusal:
        raise pytest.UsageError(f"--gpucompat-verify: {refusal}")


def _refuse_a_foreign_record_path(config: pytest.Config) -> None:
    settings = state_of(config).settings
    if settings.record:
        from ...run.verifying import check_record_path

        with as_usage_error():
            check_record_path(settings.record, settings.reports)


class _Verification:
    """In the process that runs tests: verifies the operators of a test's body, and puts the rows on its report.

    It keeps a block open while the body runs, and takes the block's rows when the report is made.
    """

    def __init__(self, config: pytest.Config) -> None:
        self._state = state_of(config)
        self._all_tests = config.getoption(_MARKER)
        self._introduced = False

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, Result[None], None]:
        mark = item.get_closest_marker(_MARKER)
        if item.nodeid.startswith(ID_PREFIX) or not (mark or self._all_tests):
            yield
            return
        if UNSUPPORTED:
            pytest.fail(UNSUPPORTED, pytrace=False)
        from ...run.verifying import verified_block, verify_options  # Late, since it does not import on Windows.

        state = self._state
        device = "cpu" if state.settings.device == DeviceKind.CPU else "auto"
        save_tensors = bool(mark and mark.kwargs.get("save_tensors"))
        options = verify_options(state.settings)
        block = verified_block(_test_of(item.nodeid), state.host, state.matrix, device, save_tensors, options=options)
        try:
            block.start()
        except (CheckFailed, ImportError) as refusal:
            raise pytest.fail.Exception(f"{_MARKER}: {refusal}", pytrace=False) from None
        outcome = yield
        block.stop(outcome.excinfo[1] if outcome.excinfo else None)
        item.stash[_BLOCK] = block

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Result[pytest.TestReport], None]:
        outcome = yield
        if outcome.excinfo or _BLOCK not in item.stash:
            return
        report, block = outcome.get_result(), item.stash[_BLOCK]
        del item.stash[_BLOCK]
        if self._state.settings.record:
            _attach_recording(report, block.log)
        rows, incomplete = block.rows, []
        if report.passed and item.get_closest_marker(_MARKER):
            block.insist_on_a_comparison()
            incomplete = block.hold_to_coverage(spelled("min-coverage"))
        elif block.has_failed and not block.has_found_faults and (report.skipped or block.met_its_own_bug):
            # The error was expected, or is the test's own affair.
            rows = [replace(row, outcome=Outcome.SKIPPED, findings=[]) for row in rows]
        if any(row.outcome == Outcome.FAILED for row in rows):
            _fail_report(report, item, rows)
        elif incomplete:
            vars(report).pop("wasxfail", None)
            report.outcome, report.longrepr = "failed", printable(f"incomplete: {incomplete[0].reason}")
        elif not any(row.details["operators"]["distinct"] or row.details["operators"]["unverified"] for row in rows):
            return  # Most suites have tests that compute nothing.
        message, plugins = RowsMessage(rows), item.config.pluginmanager
        if not self._introduced and plugins.hasplugin("gpucompat-failure-causes"):  # The checks may all be left out.
            self._introduced = True
            message.introduction = Introduction(self._state.describe_host(), [], checks_on=True)
        message.attach_to(report)


def _fail_report(report: pytest.TestReport, item: pytest.Item, rows: list[Row]) -> None:
    """Turn the report into a failure, whatever the test caught, skipped or expected."""
    vars(report).pop("wasxfail", None)
    text = failure_text([replace(row, error=None) for row in rows])
    report.longrepr = f"{text}\n\n{report.longreprtext}" if report.failed else text
    report.outcome = "failed"
    for found in itertools.chain.from_iterable(row.findings for row in rows):
        for name, value in (("cause", found.cause), ("culprit", found.culprit), ("fix", found.fix)):
            if value and (f"gpucompat.{name}", value) not in item.user_properties:
                item.user_properties.append((f"gpucompat.{name}", value))


class _VerifiedTests:
    """In the process that talks to the user: tells what the verified tests add up to, and whether that is enough.

    It gathers the tests' rows, and after the last test fails the run if too little was verified.
    """

    def __init__(self, config: pytest.Config) -> None:
        self._config, self._state = config, state_of(config)
        self._rows: list[Row] = []
        self._tests: set[str] = set()
        # Kept only while a workload is recorded
        self._reports: list[pytest.TestReport] = []
        self._recorded_line = ""

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._tests.add(_test_of(report.nodeid))
        self._rows += _rows_on(report)
        if self._state.settings.record:
            self._reports.append(report)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._recorded_line:
            terminalreporter.line(printable(f"gpucompat: {self._recorded_line}"))

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, Result[object], None]:
        outcome = yield
        if outcome.excinfo is None and self._tests and not session.config.option.setuponly:
            too_little = self._nothing_compared(session) or self._too_little(session)
            for row in filter(None, [too_little, self._lost_coverage(), self._record(session)]):
                text = failure_text([row]) if row.findings else printable(f"incomplete: {row.reason}")
                failure = pytest.TestReport(row.id, ("gpucompat", 0, "verify"), {}, "failed", text, "call")
                RowsMessage([row]).attach_to(failure)
                session.testscollected += 1
                self._config.hook.pytest_runtest_logreport(report=failure)

    def _nothing_compared(self, session: pytest.Session) -> Row | None:
        needs_gpu = self._state.settings.device == DeviceKind.CUDA
        if not self._config.getoption(_MARKER) or session.testsfailed:
            return None
        if any(row.verified_on_gpu if needs_gpu else row.verified for row in self._rows):
            return None
        reason = f"--gpucompat-verify: nothing was compared in any test{' on a GPU' if needs_gpu else ''}"
        fix = "Select tests that run operators of torch, or leave the option out."
        return self._failed(
            "tests", reason, Finding("requirement-unmet", blame=Blame.PROJECT, evidence=[reason], fix=fix)
        )

    def _too_little(self, session: pytest.Session) -> Row | None:
        """With the option, the tests are held to the least coverage together. Where a GPU was used, its time counts."""
        if not self._config.getoption(_MARKER) or session.testsfailed:
            return None
        rows = [row for row in self._rows if row.device != "cpu"] or self._rows
        total = total_of(row.details["operators"] for row in rows)
        least = self._state.settings.min_coverage
        shortfall = shortfall_of(total, rows[0].device, least, spelled("min-coverage"))
        if shortfall is None:
            return None
        row = Row.skip(VERIFY_PREFIX + "tests", self._state.host, shortfall, device=rows[0].device)
        row.details["operators"] = {"coverage": total["coverage"], "min_coverage": least / 100}
        return row

    def _record(self, session: pytest.Session) -> Row | None:
        """Write the workload if one was asked for, and return a failed row if that could not be done."""
        path = self._state.settings.record
        if path is None or not (self._rows or self._config.getoption("gpucompat_record")):
            return None  # The ini key asks for nothing of a run that verifies nothing.
        if session.testsfailed:
            self._recorded_line = f"{path} was not written, because a test failed"
            return None
        try:
            self._recorded_line = _write_recordings(path, self._reports)
        except ValueError as error:
            unmet = Finding("requirement-unmet", blame=Blame.PROJECT, evidence=[str(error)])
            return self._failed("record", f"{spelled('record')}: {error}", unmet)
        return None

    def _lost_coverage(self) -> Row | None:
        baseline = baseline_of(self._config)
        collector = self._config.pluginmanager.get_plugin("gpucompat-row-collector")
        if not (baseline and collector) or self._state.settings.accept:
            return None
        judged = {row.id for row in self._rows if row.outcome != Outcome.SKIPPED}
        missing = [
            name for name in covered_everywhere(baseline) if name.startswith(VERIFY_PREFIX) and name not in judged
        ]
        lost = [name for name in missing if not self._was_left_out(name[len(VERIFY_PREFIX) :])]
        collector.leave_out(name for name in missing if name not in lost)
        if not lost:
            return None
        from ...model.causes import finding  # A green run does not load the causes.

        reason = f"lost coverage: {len(lost)} of the baseline's tests are no longer verified"
        return self._failed("baseline", reason, finding("coverage-lost", None, lost[:_MOST_LOST_LISTED]))

    def _was_left_out(self, test: str) -> bool:
        """Tell whether the user chose not to run a test of the baseline, as opposed to losing it."""
        config, file = self._config, test.partition("::")[0]
        if test in self._tests:
            return False
        is_a_program = file == test
        has_selector = any(vars(config.option).get(option) for option in _SELECTORS)
        names_tests = any("::" in argument for argument in config.args)
        if is_a_program or has_selector or names_tests:
            return True
        file_has_run = any(other.startswith(f"{file}::") for other in self._tests)
        return (config.rootpath / file).exists() and not file_has_run

    def _failed(self, name: str, reason: str, cause: Finding) -> Row:
        return Row.failure(VERIFY_PREFIX + name, self._state.host, reason, [cause])


def _test_of(nodeid: str) -> str:
    """Return a test's id without the group that xdist's loadgroup appends."""
    has_group = nodeid.rfind("@") > max(nodeid.rfind("]"), nodeid.rfind("::"))
    return nodeid.rpartition("@")[0] if has_group else nodeid


def _rows_on(report: pytest.TestReport) -> list[Row]:
    message = None if report.nodeid.startswith(ID_PREFIX) else RowsMessage.on(report)
    return message.rows if message else []


def _attach_recording(report: pytest.TestReport, log: EventLog) -> None:
    """Put a test's recorded calls on its report, as a string, since xdist carries only exact built-in types."""
    from ...verify.workloads.recording import StepRecorded

    events = list(log.latest(StepRecorded).values())
    vars(report)[_RECORDING_ATTRIBUTE] = base64.b64encode(pickle.dumps(events)).decode()


def _write_recordings(path: Path, reports: list[pytest.TestReport]) -> str:
    """Write the calls on these reports as a workload, in whichever process the tests ran.

    Return a line for the user. Raises ValueError if that cannot be done.
    """
    from ...verify.event_log import EventLog
    from ...verify.workloads.recording import write_workload

    logs = []
    for report in reports:
        if _RECORDING_ATTRIBUTE in vars(report):
            logs.append(EventLog(pickle.loads(base64.b64decode(vars(report)[_RECORDING_ATTRIBUTE]))))
    if not logs:
        raise ValueError(f"{path} was not written, because no test was verified; add --gpucompat-verify")
    return write_workload(path, logs)
