"""`gpucompat_isolated` and `gpucompat_distributed`: run a test in other pytests, and replay their reports here."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Literal, Sequence

import pytest

from ...model.findings import DetectionError
from ...processes.deadline import Deadline
from ...report.text_safety import printable
from ..messages import RunTest, TearDownCollectors, TearDownTest, TestWarning, address_of
from ..state import UNSUPPORTED, state_of
from .markers import apply_marks
from .ranks.marker import MarkerError, MarkerOptions, marker_options

if TYPE_CHECKING:
    from .ranks.rank_group import GroupResult, RankGroup

# For the ranks that are left after a failure. Their fixtures may well wait for those that are gone.
_LAST_TEARDOWN_SECONDS = 3.0
_When = Literal["setup", "call", "teardown"]
# A report that did not fail shows only the output of its own phase and the earlier ones.
_PHASES_SO_FAR = {"setup": "setup", "call": "setup|call"}


def run_elsewhere(item: pytest.Item, nextitem: pytest.Item | None, switches: Sequence[str]) -> None:
    """Take the place of pytest's protocol for one test. `switches` are the options that turn the checks on."""
    hooks = item.ihook
    hooks.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    if hasattr(item.config.hook, "pytest_timeout_cancel_timer"):
        # Its limit comes back from the children, so that their start does not count and a hang shows their stacks.
        item.config.hook.pytest_timeout_cancel_timer(item=item)
    test = _RemoteTest(item, nextitem, switches)
    test.run()
    for report in test.reports:
        _make_printable(report)
        hooks.pytest_runtest_logreport(report=report)
    for warning in dict.fromkeys(test.warnings):  # Each once, however many ranks gave it.
        arguments = {"warning_message": warning.restored(), "when": "runtest", "nodeid": item.nodeid, "location": None}
        hooks.pytest_warning_recorded.call_historic(kwargs=arguments)
    hooks.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)


class _RemoteTest:
    """One test that runs in child pytests. Call `run` once; `reports` and `warnings` then hold what to replay."""

    def __init__(self, item: pytest.Item, nextitem: pytest.Item | None, switches: Sequence[str]) -> None:
        self.reports: list[pytest.TestReport] = []
        self.warnings: list[TestWarning] = []
        self._item = item
        self._nextitem = nextitem
        self._switches = switches
        self._config = item.config

    def run(self) -> None:
        marks = pytest.CallInfo.from_call(self._apply_skip_marks, "setup", (KeyboardInterrupt,))
        if marks.excinfo:
            self.reports.append(self._item.ihook.pytest_runtest_makereport(item=self._item, call=marks))
        else:
            self._run_or_say_why_not()
        for cleanup in (self._tear_down_idle_ranks_fixtures, self._tear_down_own_fixtures):
            call = pytest.CallInfo.from_call(cleanup, "teardown", (KeyboardInterrupt,))
            if call.excinfo:
                self.reports.append(pytest.TestReport.from_item_and_call(self._item, call))
        if self.reports[-1].when != "teardown":
            self._add_report("teardown", "passed", None)

    def _apply_skip_marks(self) -> None:
        """Raise for all that can skip the test without starting a process."""
        item = self._item
        try:
            marker_options(item)
        except MarkerError:
            return  # It is reported next, where no skip or xfail can hide it.
        apply_marks(item, [mark for mark in item.iter_markers() if mark.name.startswith("gpucompat_")])
        skipping = self._config.pluginmanager.get_plugin("skipping")
        if skipping:
            skipping.pytest_runtest_setup(item)

    def _run_or_say_why_not(self) -> None:
        clock = Deadline()
        try:
            self._run_in_children(marker_options(self._item))
        except pytest.skip.Exception as skip:
            line = (self._item.location[1] or 0) + 1
            self._add_report("setup", "skipped", (str(self._item.path), line, f"Skipped: {skip}"))
        except (MarkerError, DetectionError, OSError, pytest.fail.Exception) as error:
            self._add_failure(str(error), clock.elapsed)

    def _run_in_children(self, options: MarkerOptions) -> None:
        if UNSUPPORTED:
            pytest.fail(UNSUPPORTED)
        # Late, since these do not import on Windows.
        from .ranks.pool import choose_layout, count_ending, pool_of

        pool = pool_of(self._config)
        layout = None
        if options.world_size:
            layout = choose_layout(self._item, options.world_size, options.backend)
        try:
            group = pool.group_for(self._item, options, layout, self._switches)
            if options.fresh:
                group.reusable = False
            group.collectors = self._item.listchain()[:-1]
            group.ended_collectors = count_ending(group.collectors, self._nextitem if group.reusable else None)
            self._run_in(group, options.timeout or state_of(self._config).settings.timeout)
        except BaseException:
            pool.abandon(layout)
            raise

    def _run_in(self, group: RankGroup, seconds: float) -> None:
        for rank in group.ranks:
            rank.begin_test()
        request = RunTest(address_of(self._item), self._item.nodeid, self._shared_folder(), group.ended_collectors)
        deadline = Deadline(seconds)
        result = group.request(request, deadline)
        self._record(group, result, deadline.elapsed)
        if group.complete:
            if not all(report.passed for report in self.reports):
                deadline.extend_to(_LAST_TEARDOWN_SECONDS)
            clock = Deadline()
            result = group.request(TearDownTest(), deadline)
            self._record(group, result, clock.elapsed)
        else:
            self._tear_down_the_survivors(group)
        for rank in group.ranks:
            self.warnings += rank.warnings

    def _tear_down_the_survivors(self, group: RankGroup) -> None:
        """Let the ranks that are left tear down. What goes wrong now follows from the failure, and is not reported."""
        group.lift_time_limits()
        deadline = Deadline(_LAST_TEARDOWN_SECONDS)
        group.request(TearDownTest(), deadline)
        group.request(TearDownCollectors(len(group.collectors)), deadline)

    def _record(self, group: RankGroup, result: GroupResult, seconds: float) -> None:
        """Add a request's reports, with the output of all the ranks."""
        first_new = len(self.reports)
        for report in result.reports:
            # One rank's pass says nothing of those that were cut short.
            if not (result.problem and report.passed and report.when == "call"):
                self.reports.append(report)
        if result.problem:
            self._add_failure(result.problem, seconds)
        output = []
        for rank in group.ranks:
            rank.gather_output(self.reports[-1].when or "call")
            output += rank.output
        for report in self.reports[first_new:]:
            _replace_captured_output(report, output)

    def _shared_folder(self) -> str:
        """Make the test's `tmp_path`. It lies beside pytest's own, so that it is kept and removed as those are."""
        factory: pytest.TempPathFactory | None = getattr(self._config, "_tmp_path_factory", None)
        if factory is None:
            return str(state_of(self._config).engine.workspace.new_folder())
        return str(factory.mktemp(re.sub(r"\W", "_", self._item.name)[:30]))

    def _tear_down_idle_ranks_fixtures(self) -> None:
        pool = self._config.pluginmanager.get_plugin("gpucompat-ranks")
        if pool:
            pool.finish_test(self._item, self._nextitem)

    def _tear_down_own_fixtures(self) -> None:
        """End the fixtures that the previous test left standing in this process, unless the next test wants them."""
        # Only pytest's runner is called: the other plugins saw no setup here, and had their teardown in the child.
        runner = self._config.pluginmanager.get_plugin("runner")
        assert runner
        runner.pytest_runtest_teardown(item=self._item, nextitem=self._nextitem)

    def _add_failure(self, text: str, seconds: float) -> None:
        """Fail the call, or the teardown if the call is over or will not be made."""
        phases = {report.when: report for report in self.reports if type(report) is pytest.TestReport}
        call_is_over = "call" in phases or ("setup" in phases and not phases["setup"].passed)
        self._add_report("teardown" if call_is_over else "call", "failed", text, seconds)

    def _add_report(
        self,
        when: _When,
        outcome: Literal["passed", "failed", "skipped"],
        text: str | tuple[str, int, str] | None,
        seconds: float = 0.0,
    ) -> None:
        item = self._item
        keywords: dict[str, Literal[1]] = dict.fromkeys(item.keywords, 1)
        report = pytest.TestReport(item.nodeid, item.location, keywords, outcome, text, when, duration=seconds)
        self.reports.append(report)


def _replace_captured_output(report: pytest.TestReport, output: Sequence[tuple[str, str]]) -> None:
    """Put the output of all the ranks in the place of the one rank's that the report came with."""
    phases = _PHASES_SO_FAR.get(report.when or "", "")
    sections = []
    for title, text in output:
        if report.failed or re.search(phases, title):
            sections.append((title, text))
    for title, text in report.sections:
        if not title.startswith(("Captured std", "Captured log")):
            sections.append((title, text))
    report.sections = sections


def _make_printable(report: pytest.TestReport) -> None:
    report.sections = [(title, printable(text)) for title, text in report.sections]
    if isinstance(report.longrepr, tuple):
        path, line, reason = report.longrepr
        report.longrepr = (path, line, printable(reason))
    elif printable(report.longreprtext) != report.longreprtext:
        report.longrepr = printable(report.longreprtext)
