"""The hooks that make a child pytest collect once, and then run the tests that it is told to."""

from __future__ import annotations

import atexit
import os
import queue
import re
import sys
import threading
import time
import traceback
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Generator, Protocol

import pytest

from ...processes.channel import ParentChannel
from .. import messages as messages
from ..early_arguments import ISOLATED_CHILD
from ..messages import WORKER_INPUT, Address, ChildSetup, PhaseReport, Request, WorkerInput, address_of
from ..project_tests.failure_causes import FailureCauses, messages_of
from ..project_tests.ranks.marker import RANK, Rank

if TYPE_CHECKING:
    from pluggy import Result

    from .joined_rank import JoinedRank

# What belongs to the session as a whole, and not to one test of it.
_SWITCHED_OFF: dict[str, object] = {
    **dict.fromkeys(("numprocesses", "xmlpath", "htmlpath", "report_log", "pastebin"), None),
    **dict.fromkeys(("lf", "failedfirst", "stepwise", "cacheclear", "usepdb", "trace", "distload", "pyargs"), False),
    "dist": "no",
    "tx": [],
    "maxfail": 0,
}
# The parent has found that these let the test run, and has run the checks that they name.
_DECIDED = ("gpucompat_requires", "gpucompat_skipif")
# How gloo and NCCL say that another rank has gone.
_LOST_PEER = re.compile(r"Connection (closed|reset) by (remote )?peer|gloo.*(Broken pipe|Socket)|remote process exited")


class _TimeoutSettings(Protocol):
    timeout: float


class ChildPytestPlugin:
    """Turns a pytest session into a server of tests.

    It narrows the session to the parent's files, and lets pytest collect them. Then, in the place of pytest's loop, it
    joins the other ranks and serves requests, with a pause after each. A test takes two: `RunTest`, and `TearDownTest`
    once all ranks are out of its body. The process exits when the parent closes the channel.
    """

    def __init__(self, parent: ParentChannel, setup: ChildSetup) -> None:
        self.__name__ = ISOLATED_CHILD  # What pytest registers it as.
        self._parent = parent
        self._setup = setup
        self._requests: queue.SimpleQueue[Request | None] = queue.SimpleQueue()
        self._items: dict[Address, pytest.Item] = {}
        self._collection_errors: list[str] = []
        self._rank: JoinedRank | None = None
        # Of the phase that is about to be reported.
        self._ended_at = 0.0
        self._lost_a_peer = False

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, None, None]:
        self._config = config
        switched_off = {**_SWITCHED_OFF, **dict.fromkeys(self._setup.switches)}
        for name, value in switched_off.items():
            if name in config.option:
                setattr(config.option, name, value)
        config.option.log_file = os.devnull
        config.option.basetemp = str(self._parent.folder / "tmp")
        config.option.no_header = True
        config.stash[WORKER_INPUT] = WorkerInput(gpucompat_worker_index=self._setup.worker_index)
        config.args[:] = self._setup.files
        if self._setup.explains_failures:
            config.pluginmanager.register(FailureCauses())
        yield

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        # Only the tests' own output is wanted. The reporter has to stay, since assertions are explained through it.
        if self._config.pluginmanager.hasplugin("terminalreporter"):
            self._config.get_terminal_writer()._file = open(os.devnull, "w")  # noqa: SIM115

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._items[address_of(item)] = item

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._items.update({address_of(item): item for item in session.items})  # A hook may have renamed them.

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._collection_errors.append(report.longreprtext)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self) -> None:
        """Serve requests, and never return: ending the session would overwrite the parent's caches and report files."""
        try:
            threading.Thread(target=self._listen, name="gpucompat-requests", daemon=True).start()
            self._join_the_group()
            self._serve()
        except BaseException:
            traceback.print_exc(file=sys.__stderr__)
        finally:
            os._exit(1)

    def _listen(self) -> None:
        """Read requests in a thread, so that a rank can tell its count of collectives while its test hangs."""
        for request in self._parent.requests():
            if isinstance(request, messages.CountCollectives):
                self._parent.send(messages.CollectivesCounted(self._collectives()))
            else:
                self._requests.put(request)
        self._requests.put(None)

    def _collectives(self) -> int:
        return self._rank.collectives if self._rank else 0

    def _join_the_group(self) -> None:
        rank_setup = self._setup.rank
        if rank_setup:
            from .joined_rank import JoinedRank, why_unavailable  # torch comes after the project's imports.

            reason = why_unavailable(rank_setup)
            if reason:
                self._parent.send(messages.RanksUnavailable(reason))
            else:
                self._rank = JoinedRank(rank_setup)

    def _pause(self) -> Request:
        """Tell the parent that the last request is done, and wait for the next. Exit if none will come."""
        self._parent.send(messages.Paused(self._collectives(), self._rank is not None and self._rank.has_its_group))
        request = self._requests.get()
        if request is None:
            atexit._run_exitfuncs()  # Libraries remove their temporary files there.
            os._exit(0)
        return request

    def _serve(self) -> None:
        while True:
            request = self._pause()
            if isinstance(request, messages.RunTest):
                self._run(request)
            elif isinstance(request, messages.TearDownCollectors):
                self._tear_down_collectors(request.count)
            if self._rank:
                self._rank.release_memory()
            _save_coverage()

    def _run(self, request: messages.RunTest) -> None:
        if request.address not in self._items:
            problem = f"{request.nodeid} was not collected in a fresh process; is its id the same every time?"
            print(*self._collection_errors, problem, sep="\n", file=sys.__stderr__)
            os._exit(4)
        self._test = request
        self._item = self._items[request.address]
        for node in self._item.listchain():
            node.own_markers[:] = [mark for mark in node.own_markers if mark.name not in _DECIDED]
        if self._rank:
            self._rank.prepare_for_test()
            setup = self._rank.setup
            folder = Path(request.folder)
            rank = Rank(setup.rank, setup.world_size, setup.device, self._rank.backend.value, folder)
            # One object for all tests, so that fixtures of any scope can ask for it.
            self._config.stash.setdefault(RANK, rank).folder = folder
        nextitem = self._stand_in_for_next_test(request.ending_collectors)
        self._config.hook.pytest_runtest_protocol(item=self._item, nextitem=nextitem)

    def _stand_in_for_next_test(self, ending: int) -> object:
        """Return the innermost collector that stays. pytest asks the next test only what collectors it is in."""
        collectors = self._item.listchain()[:-1]
        return collectors[-1 - ending] if ending < len(collectors) else None

    def _tear_down_collectors(self, ending: int) -> None:
        runner = self._config.pluginmanager.get_plugin("runner")
        assert runner
        item = self._item
        nextitem = self._stand_in_for_next_test(ending)
        call = pytest.CallInfo.from_call(lambda: runner.pytest_runtest_teardown(item, nextitem), "teardown")
        self._note_the_end(call, time.monotonic())
        self.pytest_runtest_logreport(pytest.TestReport.from_item_and_call(item, call))

    @pytest.fixture
    def tmp_path(self) -> Path:
        """A temporary folder for this test, which its ranks share."""
        return Path(self._test.folder)

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_call(self) -> None:
        if self._rank:
            self._rank.finish_queued_work()

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_teardown(self) -> Generator[None, None, None]:
        _save_coverage()  # After a failure, the teardown may never end.
        self._pause()
        yield

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Result[object], None]:
        ended_at = time.monotonic()
        yield
        # Only now, since a unittest method's exception is put into the call by another hook.
        self._note_the_end(call, ended_at)

    def _note_the_end(self, call: pytest.CallInfo[None], ended_at: float) -> None:
        self._ended_at = ended_at
        self._lost_a_peer = bool(self._rank and call.excinfo and _LOST_PEER.search(messages_of(call.excinfo.value)))

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        text = PhaseReport.text_of(self._config, report, self._test.nodeid)
        stdout_size = (self._parent.folder / messages.STDOUT_FILE).stat().st_size
        output_sizes = (stdout_size, self._parent.output_size())
        self._parent.send(PhaseReport(text, self._ended_at, self._lost_a_peer, output_sizes))

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest":  # The parent has seen those of the collection itself.
            text = str(warning_message.message)
            category = warning_message.category.__name__
            self._parent.send(messages.TestWarning(text, category, warning_message.filename, warning_message.lineno))

    @pytest.hookimpl(tryfirst=True, optionalhook=True)
    def pytest_timeout_set_timer(self, settings: _TimeoutSettings) -> bool:
        """Have the parent keep pytest-timeout's time, since a signal cannot interrupt a collective."""
        self._parent.send(messages.TimeLimitSet(settings.timeout))
        return True


def _save_coverage() -> None:
    """Save coverage to a file of this process's own, which pytest-cov combines with the parent's."""
    coverage = sys.modules["coverage"].Coverage.current() if "coverage.control" in sys.modules else None
    if coverage:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # That a source has not been imported here is no news.
            coverage.save()
