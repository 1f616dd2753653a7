"""In the process that runs items: the hooks that take the checks in order and put their results on the reports."""

from __future__ import annotations

from typing import TYPE_CHECKING, Generator

import pytest

from ...model.causes import finding
from ...model.reports import Row, overall_outcome
from ...model.words import Outcome
from ...report.terminal import failure_text
from ...report.text_safety import printable
from ...run.endings import full_disk_message
from ..messages import Introduction, RowsMessage
from .items import CheckItem, RowSource

if TYPE_CHECKING:
    from pluggy import Result


class ItemOrder:
    """Reorders the items while the session runs, so that pytest always takes a check that has finished.

    The project's tests come after all the checks.
    """

    def __init__(self, source: RowSource, in_worker: bool) -> None:
        self._source = source
        self._in_worker = in_worker
        self._checks_done = False
        self._failed_checks = 0
        # By id, where the checks that may yet be moved stand in the session's items.
        self._places: dict[str, int] = {}

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, None, None]:
        if not self._in_worker:
            checks = ((place, item) for place, item in enumerate(session.items) if isinstance(item, CheckItem))
            self._places = {item.case.id: place for place, item in checks}
            self._put_next_arrival_at(session.items, 0)
        yield

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Result[object], None]:
        if not isinstance(item, CheckItem) and not self._checks_done:
            # Under xdist too, the project's tests start when the checks have given the GPUs back.
            self._source.wait_for_all()
            self._checks_done = True
            outcomes = [overall_outcome(rows) for rows in self._source.finished.values()]
            self._failed_checks = outcomes.count(Outcome.FAILED)
        outcome = yield
        session = item.session
        place = self._places.pop(item.case.id, None) if isinstance(item, CheckItem) else None
        if place is not None and not (session.shouldfail or session.shouldstop or outcome.excinfo):
            self._put_next_arrival_at(session.items, place + 1)

    def _put_next_arrival_at(self, items: list[pytest.Item], place: int) -> None:
        """Swap the next check to finish into this place, so that one slow check does not hide the rest."""
        upcoming = items[place] if place < len(items) else None
        if not isinstance(upcoming, CheckItem) or upcoming.case.required:
            return
        for arrived in iter(self._source.next_arrival, None):
            other = self._places.get(arrived, -1)
            if place <= other < len(items) and not self._source.cases[arrived].required:
                items[place], items[other] = items[other], upcoming
                self._places.update({upcoming.case.id: other, arrived: place})
                return

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        # xdist has already handed this test out, and would run it in spite of -x.
        maxfail = self._in_worker and item.config.getoption("maxfail")
        if maxfail and self._failed_checks >= maxfail and not isinstance(item, CheckItem):
            pytest.skip("not run: the gpucompat checks failed")

    def pytest_sessionfinish(self) -> None:
        self._source.stop()


class RowSender:
    """Puts each check's rows on its test report, whatever hooks made of that.

    The first report also carries the description of the host.
    """

    def __init__(self, source: RowSource) -> None:
        self._source = source
        self._introduced = False

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Result[pytest.TestReport], None]:
        outcome = yield
        if not isinstance(item, CheckItem) or outcome.excinfo:
            return
        report = outcome.get_result()
        if report.when == "teardown" or (report.when == "setup" and report.passed):
            return
        source, case = self._source, item.case
        rows = source.rows(case)
        if overall_outcome(rows) == Outcome.FAILED:
            _restore_failure(report, rows)
        elif not item.rows and not case.required:
            # A project's mark or hook ended the item. That can withhold a pass, but not hide a failure.
            reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
            host = source.state.host
            rows = [Row.skip(case.id, host, reason, device=row.device, kind=case.kind) for row in rows]
        item.user_properties.extend(_junit_properties(rows))
        message = RowsMessage(rows)
        if not self._introduced:
            self._introduced = True
            record = source.state.describe_host()
            if source.selection.unchecked:
                record["unchecked"] = source.selection.unchecked
            message.introduction = Introduction(record, source.selection.left_out, source.checks_on)
        message.attach_to(report)


class FullDisk:
    """Ends the run with one line when the temporary folder is full, and blames no stack."""

    def __init__(self, source: RowSource, in_worker: bool) -> None:
        self._source = source
        self._in_worker = in_worker
        self._problem: str | None = None

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Result[pytest.TestReport], None]:
        report = (yield).get_result()
        problem = full_disk_message(call.excinfo.value) if call.excinfo else None
        if problem and isinstance(item, CheckItem):
            report.longrepr = item.session.shouldstop = problem
            case = item.case
            findings = [finding("disk-full", None, [problem])]
            row = Row.failure(case.id, self._source.state.host, problem, findings, device=case.device, kind=case.kind)
            self._source.finished[case.id] = [row]

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, Result[object], None]:
        outcome = yield
        self._problem = full_disk_message(outcome.excinfo[1]) if outcome.excinfo else None
        if self._problem:
            session.shouldstop = self._problem  # pytest prints this, and xdist stops the other workers.
            outcome.force_result(True)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._problem and not self._in_worker:
            session.exitstatus = pytest.ExitCode.INTERRUPTED


def _junit_properties(rows: list[Row]) -> list[tuple[str, str]]:
    properties = []
    for row in rows:
        for found in row.findings:
            entry = ("gpucompat.commands", "\n".join(found.commands))
            if found.commands and entry not in properties:
                properties.append(entry)
    for row in rows:
        prefix = f"gpucompat.{row.device}" if len(rows) > 1 else "gpucompat"
        for name, measurement in row.measurements.items():
            properties.append((f"{prefix}.{name}", f"{measurement['value']} {measurement['unit']}"))
    return [(printable(name), printable(value)) for name, value in properties]


def _restore_failure(report: pytest.TestReport, rows: list[Row]) -> None:
    """Undo what a project's skip, xfail or hook made of a failed check."""
    vars(report).pop("wasxfail", None)
    if not report.failed:
        report.outcome, report.longrepr = "failed", failure_text(rows)
