"""In the process that runs items: their order, and the rows that ride on their reports."""

from __future__ import annotations

import json
from dataclasses import asdict
from typing import Any, Generator

import pytest

from ..report.model import Row
from .items import CheckItem
from .results import Results


class Execution:
    def __init__(self, results: Results, in_worker: bool) -> None:
        self._results = results
        self._in_worker = in_worker
        self._host_sent = False
        self._checks_done = False

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, None, None]:
        if not isinstance(item, CheckItem) and not self._checks_done:
            # Under xdist too, the project's tests start when the checks have given the GPUs back.
            self._results.wait_for_all()
            self._checks_done = True
        yield
        session = item.session
        if isinstance(item, CheckItem) and not (session.shouldfail or session.shouldstop) and item in session.items:
            self._put_next_arrival_at(session.items, session.items.index(item) + 1)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, None, None]:
        if not session.testsfailed:  # A collection error ends the session before any check.
            self._put_next_arrival_at(session.items, 0)
        yield

    def _put_next_arrival_at(self, items: list[pytest.Item], place: int) -> None:
        """Results show as they arrive, so one slow check does not hide the rest."""
        waiting = {each.case: each for each in items[place:] if isinstance(each, CheckItem)}
        upcoming = next(iter(waiting), None)
        if not self._in_worker and upcoming in self._results.cases and upcoming and not upcoming.required:
            arrived = waiting[self._results.wait_for_any(waiting)]
            items.remove(arrived)
            items.insert(place, arrived)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if self._in_worker and item.config.getoption("maxfail") and not isinstance(item, CheckItem):
            # xdist has already handed this test out, and would run it in spite of -x.
            failures = sum(any(row.outcome == "failed" for row in rows) for rows in self._results.finished.values())
            if failures >= item.config.getoption("maxfail"):
                pytest.skip("not run: the gpucompat checks failed")

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, None]:
        report = (yield).get_result()
        if not isinstance(item, CheckItem) or (report.when != "call" and report.passed):
            return
        runtime = self._results.runtime
        rows = item.rows if report.when == "call" else []
        if not rows:  # A project's mark or hook ended the item.
            reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
            rows = [
                Row(
                    item.case.id,
                    runtime.host,
                    item.case.device,
                    report.outcome,
                    kind=item.case.kind,
                    reason=reason,
                )
            ]
        payload: dict[str, Any] = {"rows": [asdict(row) for row in rows]}
        if not self._host_sent:
            self._host_sent = True
            payload.update(host=runtime.describe_host(), deselected=self._results.deselected)
        # As one string, since xdist carries only exact built-in types.
        report.gpucompat = json.dumps(payload)

    def pytest_sessionfinish(self) -> None:
        self._results.stop()
