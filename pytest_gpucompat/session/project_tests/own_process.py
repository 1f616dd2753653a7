"""`gpucompat_isolated` and `gpucompat_distributed`: run a test in other pytests, and replay their reports here."""

from __future__ import annotations

import math
import re
import time
from typing import TYPE_CHECKING, Literal, Sequence

import pytest

from ...model.errors import DetectionError
from ...report.text_safety import printable
from ..isolated_messages import Release, RunTest, TearDown, Warned, address_of
from ..state import UNSUPPORTED, state_of
from .markers import apply_marks
from .ranks.marker import MarkerError, Wish, wish_of

if TYPE_CHECKING:
    from .ranks.crew import Crew, Step

# For the ranks that are left after a failure. Their fixtures may well wait for those that are gone.
_LAST_TEARDOWN_SECONDS = 3.0
_Phase = Literal["setup", "call", "teardown"]


def run_elsewhere(item: pytest.Item, nextitem: pytest.Item | None, switches: Sequence[str]) -> None:
    hooks = item.ihook
    hooks.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    if hasattr(item.config.hook, "pytest_timeout_cancel_timer"):
        # Its limit comes back from the children, so that their start does not count and a hang shows their stacks.
        item.config.hook.pytest_timeout_cancel_timer(item=item)
    test = _Test(item, nextitem, switches)
    test.run()
    for report in test.reports:
        _keep_as_text(report)
        hooks.pytest_runtest_logreport(report=report)
    for warning in test.warnings:
        found = {"warning_message": warning.restored(), "when": "runtest", "nodeid": item.nodeid, "location": None}
        hooks.pytest_warning_recorded.call_historic(kwargs=found)
    hooks.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)


class _Test:
    def __init__(self, item: pytest.Item, nextitem: pytest.Item | None, switches: Sequence[str]) -> None:
        self._item, self._nextitem, self._switches = item, nextitem, switches
        self._config = item.config
        self.reports: list[pytest.TestReport] = []
        self.warnings: dict[Warned, None] = {}

    def run(self) -> None:
        decision = pytest.CallInfo.from_call(self._decide, "setup", (KeyboardInterrupt,))
        if decision.excinfo:
            self.reports.append(self._item.ihook.pytest_runtest_makereport(item=self._item, call=decision))
        else:
            began = time.monotonic()
            try:
                self._run_in_children(wish_of(self._item))
            except pytest.skip.Exception as skip:
                line = (self._item.location[1] or 0) + 1
                self._add("setup", "skipped", (str(self._item.path), line, f"Skipped: {skip}"))
            except (MarkerError, DetectionError, OSError, pytest.fail.Exception) as error:
                self._add_failure(str(error), time.monotonic() - began)
        for cleanup in (self._move_the_ranks_on, self._tear_down_fixtures):
            call = pytest.CallInfo.from_call(cleanup, "teardown", (KeyboardInterrupt,))
            if call.excinfo:
                self.reports.append(pytest.TestReport.from_item_and_call(self._item, call))
        if self.reports[-1].when != "teardown":
            self._add("teardown", "passed", None)

    def _decide(self) -> None:
        """All that can skip the test without starting a process."""
        item = self._item
        try:
            wish_of(item)
        except MarkerError:
            return  # It is reported next, where no skip or xfail can hide it.
        apply_marks(item, [mark for mark in item.iter_markers() if mark.name.startswith("gpucompat_")])
        skipping = self._config.pluginmanager.get_plugin("skipping")
        if skipping:
            skipping.pytest_runtest_setup(item)

    def _run_in_children(self, wish: Wish) -> None:
        if UNSUPPORTED:
            pytest.fail(UNSUPPORTED)
        from .ranks.pool import pool_of  # Late, since it does not import on Windows.
        from .ranks.seating import seat

        pool = pool_of(self._config)
        seating = seat(self._item, wish.world_size, wish, state_of(self._config)) if wish.world_size else None
        try:
            crew = pool.crew_for(self._item, wish, seating, self._switches)
            crew.reusable &= not wish.fresh
            self._go_through(crew, wish.timeout or state_of(self._config).settings.timeout)
        except BaseException:
            pool.abandon(seating)
            raise

    def _go_through(self, crew: Crew, seconds: float) -> None:
        from .ranks.pool import ending_before

        item = self._item
        crew.collectors = item.listchain()[:-1]
        crew.ended = ending_before(self._nextitem if crew.reusable else None, crew.collectors)
        for member in crew.members:
            member.output, member.warnings, member.limit = [], [], (math.inf, math.inf)
        deadline = time.monotonic() + seconds
        order = RunTest(address_of(item), item.nodeid, self._shared_folder(), crew.ended)
        self._record(crew, crew.step(order, deadline, seconds), deadline - seconds)
        if crew.whole:
            began = time.monotonic()
            if any(not report.passed for report in self.reports):
                deadline = max(deadline, began + _LAST_TEARDOWN_SECONDS)
            self._record(crew, crew.step(TearDown(), deadline, seconds), began)
        else:
            self._tear_down_the_rest(crew)
        self.warnings = dict.fromkeys(warning for member in crew.members for warning in member.warnings)

    def _tear_down_the_rest(self, crew: Crew) -> None:
        """What goes wrong now follows from the failure, and is not reported."""
        for member in crew.members:
            member.limit = (math.inf, math.inf)
        deadline = time.monotonic() + _LAST_TEARDOWN_SECONDS
        for order in (TearDown(), Release(len(crew.collectors))):
            crew.step(order, deadline, _LAST_TEARDOWN_SECONDS)

    def _record(self, crew: Crew, step: Step, began: float) -> None:
        first = len(self.reports)
        # One rank's pass says nothing of those that were cut short.
        self.reports += [each for each in step.reports if not (step.problem and each.passed and each.when == "call")]
        if step.problem:
            self._add_failure(step.problem, time.monotonic() - began)
        for member in crew.members:
            member.gather_output(self.reports[-1].when or "call")
        output = [section for member in crew.members for section in member.output]
        for report in self.reports[first:]:
            own = [section for section in report.sections if not re.match("Captured (std|log)", section[0])]
            phases = {"setup": "setup", "call": "setup|call"}.get(report.when or "", "")
            so_far = [section for section in output if report.failed or re.search(phases, section[0])]
            report.sections = so_far + own

    def _shared_folder(self) -> str:
        """Beside pytest's own, so that it is kept and removed as those are."""
        name = re.sub(r"\W", "_", self._item.name)[:30]
        factory: pytest.TempPathFactory | None = getattr(self._config, "_tmp_path_factory", None)
        return str(factory.mktemp(name) if factory else state_of(self._config).engine.workspace.journal().folder)

    def _move_the_ranks_on(self) -> None:
        pool = self._config.pluginmanager.get_plugin("gpucompat-ranks")
        if pool:
            pool.move_on(self._item, self._nextitem)

    def _tear_down_fixtures(self) -> None:
        """The previous test left fixtures standing for this one, and the next may not want them."""
        # Only pytest's runner is called: the other plugins saw no setup here, and had their teardown in the child.
        runner = self._config.pluginmanager.get_plugin("runner")
        assert runner
        runner.pytest_runtest_teardown(item=self._item, nextitem=self._nextitem)

    def _add_failure(self, text: str, seconds: float) -> None:
        phases = {report.when: report for report in self.reports if type(report) is pytest.TestReport}
        ended = "call" in phases or ("setup" in phases and not phases["setup"].passed)
        self._add("teardown" if ended else "call", "failed", text, seconds)

    def _add(
        self,
        when: _Phase,
        outcome: Literal["passed", "failed", "skipped"],
        text: str | tuple[str, int, str] | None,
        seconds: float = 0.0,
    ) -> None:
        item = self._item
        keywords: dict[str, Literal[1]] = dict.fromkeys(item.keywords, 1)
        self.reports.append(
            pytest.TestReport(item.nodeid, item.location, keywords, outcome, text, when, duration=seconds)
        )


def _keep_as_text(report: pytest.TestReport) -> None:
    report.sections = [(title, printable(text)) for title, text in report.sections]
    if isinstance(report.longrepr, tuple):
        path, line, reason = report.longrepr
        report.longrepr = (path, line, printable(reason))
    elif printable(report.longreprtext) != report.longreprtext:
        report.longrepr = printable(report.longreprtext)
