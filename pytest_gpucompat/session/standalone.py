"""The plugin behind `gpucompat check`: it gives a run with no project its state, and prints it for a person."""

from __future__ import annotations

import shlex
import sys
from typing import Callable, Generator, Sequence

import pytest

from ..report.grouping import stories
from ..report.text_safety import printable
from .state import MAKE_STATE, SessionState, state_of

_CLEAR_LINE = "\x1b[K"


def in_own_terms(text: str) -> str:
    return text.replace("--gpucompat-", "--").replace("pytest --gpucompat ", "gpucompat check ")


class Standalone:
    def __init__(self, make_state: Callable[[pytest.Config], SessionState], program: Sequence[str]) -> None:
        """`program`: the words that start this command again, on the same Python."""
        self._make_state, self._program = make_state, program
        self._done = self._total = 0
        self._live = sys.stdout.isatty()

    @pytest.hookimpl(tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> None:
        config.stash[MAKE_STATE] = self._state

    def _state(self, config: pytest.Config) -> SessionState:
        state = self._make_state(config)
        state.spell = self._spell
        return state

    def _spell(self, command: str) -> str:
        _, *words = shlex.split(command)
        return shlex.join([*self._program, *map(in_own_terms, words)])

    @pytest.hookimpl(trylast=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        reporting = session.config.pluginmanager.get_plugin("gpucompat-reporting")
        assert reporting
        state_of(session.config).describe_host()
        print(*reporting.pytest_report_header(), sep="\n", flush=True)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            print(printable(f"gpucompat: {report.longreprtext}"), file=sys.stderr)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._total = len(session.items)
        print(f"running {self._total} checks", flush=True)

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        """A terminal gets a counter in place of pytest's letters."""
        return ("", "", "") if self._live else None

    def pytest_runtest_logfinish(self) -> None:
        self._done += 1
        if self._live:
            print(f"{_CLEAR_LINE}{self._done} of {self._total} checks done", end="\r", flush=True)

    def pytest_exception_interact(self, call: pytest.CallInfo[object]) -> None:
        """Tracebacks are off, since a failed check has its cause. An error of our own has none."""
        if call.excinfo and call.when != "collect" and not call.excinfo.errisinstance(pytest.fail.Exception):
            print(f"\ngpucompat: internal error\n{call.excinfo.getrepr(style='native')}", file=sys.stderr)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_terminal_summary(self, config: pytest.Config) -> Generator[None, None, None]:
        yield
        gathering = config.pluginmanager.get_plugin("gpucompat-gathering")
        assert gathering
        failures = [story for story in stories(gathering.report().checks) if story.finding.is_error]
        for story in failures:
            if story.first.reproduce:
                print(printable(f"reproduce {story.finding.cause}: {story.first.reproduce}"))
        if failures and not state_of(config).settings.reports:
            print("For the raw errors, add --report=report.html")
