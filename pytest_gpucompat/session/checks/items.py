"""Checks as pytest items. An item only fetches its rows: the check itself runs in a child process.

The rows come from this process's run, or from the xdist worker that runs it for all.
"""

from __future__ import annotations

import contextlib
import fcntl
import sys
import time
from collections import deque
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Callable, Generator, Iterable

import pytest

from ...model.reports import Row, overall_outcome
from ...model.words import Outcome
from ...processes.channel import Channel
from ...report.terminal import failure_text
from ...report.text_safety import printable
from ...run.plan import Case
from ...run.runner import Finished
from ...run.running import CheckFinished, run_selection
from ...run.selection import Selection
from ..state import SessionState, expectations_of, skip_at_the_test

NODE = "gpucompat"
# How often an xdist worker looks for rows while another runs the checks.
_POLL_SECONDS = 0.02


class Checks(pytest.Collector):
    """The parent of all checks. It is no Module, so a project's autouse fixtures do not reach them."""

    make_items: Callable[[Checks], Iterable[CheckItem]]

    def collect(self) -> Iterable[CheckItem]:
        return self.make_items(self)


def _check() -> None:
    """Stands where plugins expect a test function."""


class CheckItem(pytest.Function):
    """A Function and not a bare Item, because conftests read `item.cls` and `item.module`."""

    case: Case
    fetch: Callable[[Case], list[Row]]
    rows: list[Row]

    @classmethod
    def create(cls, parent: Checks, case: Case, fetch: Callable[[Case], list[Row]]) -> CheckItem:
        item: CheckItem = cls.from_parent(parent, name=case.name, callobj=_check)
        item.case, item.fetch, item.rows = case, fetch, []
        item.fixturenames = []
        item.add_marker("gpucompat")
        if parent.config.pluginmanager.hasplugin("timeout"):
            item.add_marker(pytest.mark.timeout(0))  # Each check has a deadline of its own.
        return item

    @property
    def module(self) -> ModuleType:
        return sys.modules[__name__]

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.config.rootpath / NODE, 0, self.name

    def setup(self) -> None:
        pass

    def runtest(self) -> None:
        self.rows = self.fetch(self.case)
        for finding in (finding for row in self.rows for finding in row.findings):
            kind = "cause" if finding.is_error else "warning"
            for name, value in ((kind, finding.cause), ("culprit", finding.culprit), ("fix", finding.fix)):
                if value and (f"gpucompat.{name}", value) not in self.user_properties:
                    self.user_properties.append((f"gpucompat.{name}", value))
        outcome = overall_outcome(self.rows)
        reason = printable(next(row.reason or "" for row in self.rows if row.outcome == outcome))
        if outcome in (Outcome.XFAILED, Outcome.XPASSED):
            self.add_marker(pytest.mark.xfail(reason=reason, strict=False))
        if outcome in (Outcome.FAILED, Outcome.XFAILED):
            pytest.fail(failure_text(self.rows), pytrace=False)
        if outcome == Outcome.SKIPPED:
            raise skip_at_the_test(reason)


class RowSource:
    """Lets pytest pull rows, one item at a time, from a run in which all checks go at once.

    Life cycle: `expect` names the cases. The first call for a row starts the run, and each call advances it as far as
    it must. `wait_for_all` or `stop` ends it.
    """

    def __init__(self, state: SessionState) -> None:
        self.state = state
        self.cases: dict[str, Case] = {}
        self.selection = Selection([])
        self.checks_on = True
        self.finished: dict[str, list[Row]] = {}
        self._unseen: deque[str] = deque()
        self._arrivals: Generator[Finished, None, None] | None = None

    def expect(self, selection: Selection, checks_on: bool) -> None:
        self.selection = selection
        self.cases = {case.id: case for case in selection.chosen}
        self.checks_on = checks_on

    def rows(self, case: Case) -> list[Row]:
        self.cases.setdefault(case.id, case)
        while case.id not in self.finished:
            self._advance()
        return self.finished[case.id]

    def next_arrival(self) -> str | None:
        """Return each id once, in the order of finishing, and then None."""
        while not self._unseen and len(self.finished) < len(self.cases):
            self._advance()
        return self._unseen.popleft() if self._unseen else None

    def wait_for_all(self) -> None:
        for case in self.cases.values():
            self.rows(case)
        if self._arrivals:
            self.stop()
            self.state.engine.retire()

    def stop(self) -> None:
        if self._arrivals:
            self._arrivals.close()
            self._arrivals = None

    def _advance(self) -> None:
        self._arrivals = self._arrivals or self._run_the_rest()
        try:
            case, rows = next(self._arrivals)
        except StopIteration:
            self._arrivals = None
        else:
            self.finished[case.id] = rows
            self._unseen.append(case.id)

    def _run_the_rest(self) -> Generator[Finished, None, None]:
        selection = replace(self.selection, chosen=list(self.cases.values()))
        return run_selection(self.state, selection, expectations_of(self.state.config), self._announce, self.finished)

    def _announce(self, text: str) -> None:
        plugins = self.state.config.pluginmanager
        terminal, capture = plugins.get_plugin("terminalreporter"), plugins.get_plugin("capturemanager")
        if terminal:
            with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():
                terminal.write_line(printable(f"gpucompat: {text}"))
                terminal.flush()


class SharedRowSource(RowSource):
    """The first worker to need a row runs every check of the host, within one budget. The others read."""

    def __init__(self, state: SessionState, folder: Path) -> None:
        super().__init__(state)
        self._channel = Channel(folder)

    def _advance(self) -> None:
        if self._read():
            return
        with open(self._channel.folder / "lock", "w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # Freed if its holder dies.
            except BlockingIOError:
                time.sleep(_POLL_SECONDS)
                return
            if not self._read():
                for case, rows in self._run_the_rest():
                    self._channel.send(CheckFinished(case.id, rows))
                self.state.engine.retire()

    def _read(self) -> bool:
        messages = [message for message in self._channel.receive() if isinstance(message, CheckFinished)]
        self.finished.update((message.id, message.rows) for message in messages)
        return bool(messages)
