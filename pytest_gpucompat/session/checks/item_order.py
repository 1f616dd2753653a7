"""In the process that runs items: their order, and the rows that ride on their reports."""

from __future__ import annotations

import json
from dataclasses import asdict
from typing import Any, Generator

import pytest

from ...model.reports import Row, overall_outcome
from ...report.terminal import failure_text
from .items import CheckItem
from .row_source import Results


class Execution:
    def __init__(self, results: Results, in_worker: bool) -> None:
        self._results = results
        self._in_worker = in_worker
        self._host_sent = False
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
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, None]:
        if not isinstance(item, CheckItem) and not self._checks_done:
            # Under xdist too, the project's tests start when the checks have given the GPUs back.
            self._results.wait_for_all()
            self._checks_done = True
            self._failed_checks = sum(overall_outcome(rows) == "failed" for rows in self._results.finished.values())
        outcome = yield
        session = item.session
        place = self._places.pop(item.case.id, None) if isinstance(item, CheckItem) else None
        if place is not None and not (session.shouldfail or session.shouldstop or outcome.excinfo):
            self._put_next_arrival_at(session.items, place + 1)

    def _put_next_arrival_at(self, items: list[pytest.Item], place: int) -> None:
        """Results show as they arrive, so one slow check does not hide the rest."""
        upcoming = items[place] if place < len(items) else None
        if not isinstance(upcoming, CheckItem) or upcoming.case.required:
            return
        for arrived in iter(self._results.next_arrival, None):
            other = self._places.get(arrived, -1)
            if place <= other < len(items) and not self._results.cases[arrived].required:
                items[place], items[other] = items[other], upcoming
                self._places.update({upcoming.case.id: other, arrived: place})
                return

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        # xdist has already handed this test out, and would run it in spite of -x.
        maxfail = self._in_worker and item.config.getoption("maxfail")
        if maxfail and self._failed_checks >= maxfail and not isinstance(item, CheckItem):
            pytest.skip("not run: the gpucompat checks failed")

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, None]:
        outcome = yield
        if not isinstance(item, CheckItem) or outcome.excinfo:
            return
        report = outcome.get_result()
        if report.when == "teardown" or (report.when == "setup" and report.passed):
            return
        runtime, case = self._results.runtime, item.case
        rows = self._results.rows(case)
        if overall_outcome(rows) == "failed":
            _restore_failure(report, rows)
        elif not item.rows and not case.required:
            # A project's mark or hook ended the item. That can withhold a pass, but not hide a failure.
            reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
            rows = [Row(case.id, runtime.host, row.device, "skipped", kind=case.kind, reason=reason) for row in rows]
        payload: dict[str, Any] = {"rows": [asdict(row) for row in rows]}
        if not self._host_sent:
            self._host_sent = True
            results = self._results
            payload.update(host=runtime.describe_host(), deselected=results.deselected, checks_on=results.checks_on)
        # As one string, since xdist carries only exact built-in types.
        report.gpucompat = json.dumps(payload)

    def pytest_sessionfinish(self) -> None:
        self._results.stop()


def _restore_failure(report: pytest.TestReport, rows: list[Row]) -> None:
    """Undo what a project's skip, xfail or hook made of a failed check."""
    vars(report).pop("wasxfail", None)
    if not report.failed:
        report.outcome, report.longrepr = "failed", failure_text(rows)
