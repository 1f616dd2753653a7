"""One child pytest: its process, and what it has said and printed since its last request."""

from __future__ import annotations

import json
import math
import os
import sys
import time
from enum import IntEnum
from pathlib import Path
from typing import Sequence

import pytest

from ....processes.channel import read_from
from ....processes.deadline import Deadline
from ... import messages as messages
from ...messages import ChildSetup, RankSetup
from ...state import state_of

_SCRIPT = Path(__file__).parents[2] / "child" / "serve_tests.py"


class RankOutcome(IntEnum):
    """How a rank's part of a test went. Of all the ranks, the one with the highest gives the test's result."""

    PASSED = 0
    # Under a strict xfail. That fails the test only if no rank failed as expected.
    PASSED_UNEXPECTEDLY = 1
    LOST_A_PEER = 2
    SKIPPED = 3
    XFAILED = 4
    FAILED = 5
    DIED = 6


def outcome_of(report: pytest.TestReport, lost_a_peer: bool) -> RankOutcome:
    is_subtest = type(report) is not pytest.TestReport
    if report.passed or (is_subtest and report.skipped):
        return RankOutcome.PASSED
    if report.skipped:
        return RankOutcome.XFAILED if hasattr(report, "wasxfail") else RankOutcome.SKIPPED
    if report.longreprtext.startswith(("[XPASS(strict)]", "Unexpected success")):
        return RankOutcome.PASSED_UNEXPECTEDLY
    return RankOutcome.LOST_A_PEER if lost_a_peer else RankOutcome.FAILED


class RankProcess:
    """A child pytest that is one rank of a distributed test, or with `rank` None the process of an isolated test.

    It starts when it is made, and is `busy` until it has collected its files. Each `request` makes it busy again.
    `poll` gathers its reports and its outcome until it has paused or died. `kill` ends it for good.
    """

    def __init__(
        self, config: pytest.Config, files: Sequence[str], switches: Sequence[str], rank_setup: RankSetup | None
    ) -> None:
        self.rank = rank_setup.rank if rank_setup else None
        self.was_killed = False
        # Why this torch cannot make the rank.
        self.unavailable: str | None = None
        # How many collectives it has entered. None while it has been asked and has not answered.
        self.collectives: int | None = None
        # These three are the current test's: pytest-timeout's limit, its warnings, and its output as report sections.
        self.time_limit = Deadline()
        self.warnings: list[messages.TestWarning] = []
        self.output: list[tuple[str, str]] = []
        self._forget_the_last_request()
        self._config = config

        workspace = state_of(config).engine.workspace
        channel = workspace.new_channel()
        self._files = {"stdout": channel.folder / messages.STDOUT_FILE, "stderr": channel.output}
        self._bytes_read = {"stdout": 0, "stderr": 0}
        # The child needs the path before it can import this package, and with it the channel.
        path_file = channel.folder / "path.json"
        path_file.write_text(json.dumps([str(entry) for entry in sys.path]))
        folder = str(config.invocation_params.dir)
        self.process = workspace.start_python([str(_SCRIPT), str(path_file)], channel, _environ(rank_setup), folder)
        self.process.send(_child_setup(config, files, switches, rank_setup))

    @property
    def busy(self) -> bool:
        return self.paused is None and self.process.exit_code is None

    def begin_test(self) -> None:
        self.time_limit = Deadline()
        self.warnings = []
        self.output = []

    def request(self, request: messages.Request) -> None:
        self._forget_the_last_request()
        self.process.send(request)

    def ask_for_collectives(self) -> None:
        """Ask how many collectives it has entered. It answers even in the middle of a test."""
        self.collectives = None
        self.process.send(messages.CountCollectives())

    def poll(self) -> None:
        for message in self.process.receive():
            self._handle(message)
        has_died = self.process.exit_code is not None and not self.was_killed
        if has_died:
            self._raise_outcome_to(RankOutcome.DIED, time.monotonic())

    def gather_output(self, when: str, sizes: Sequence[int | None] = (None, None)) -> None:
        """Add what it has printed to `output`, up to those sizes of stdout and stderr.

        The text comes from the files, which also have what C code wrote, and what a rank wrote before it was killed.
        """
        for stream, size in zip(self._files, sizes):
            text = self.read_new_output(stream, size)
            if text and self._config.getoption("capture") == "no":
                getattr(sys, stream).write(text)
            elif text:
                self.output.append((self._titled(f"Captured {stream} {when}"), text))

    def read_new_output(self, stream: str, end: int | None = None) -> str:
        data = read_from(self._files[stream], self._bytes_read[stream], end)
        self._bytes_read[stream] += len(data)
        return data.decode(errors="replace")

    def kill(self) -> None:
        """Kill it, with whatever its tests have started."""
        if not self.was_killed:
            self.was_killed = True
            self.process.kill()

    def _forget_the_last_request(self) -> None:
        self.reports: list[pytest.TestReport] = []
        self.paused: messages.Paused | None = None
        self.outcome = RankOutcome.PASSED
        # When it met that outcome, on the host's monotonic clock.
        self.outcome_at = math.inf

    def _handle(self, message: object) -> None:
        if isinstance(message, messages.PhaseReport):
            self._add_report(message)
        elif isinstance(message, messages.Paused):
            self.paused = message
            self.collectives = message.collectives
        elif isinstance(message, messages.CollectivesCounted):
            self.collectives = message.collectives
        elif isinstance(message, messages.TimeLimitSet):
            self.time_limit = Deadline(message.seconds)
        elif isinstance(message, messages.RanksUnavailable):
            self.unavailable = message.reason
        elif isinstance(message, messages.TestWarning):
            self.warnings.append(message)

    def _add_report(self, message: messages.PhaseReport) -> None:
        report = message.restored(self._config)
        self.reports.append(report)
        self._raise_outcome_to(outcome_of(report, message.lost_a_peer), message.ended_at)
        self.gather_output(report.when or "call", message.output_sizes)
        for title, text in report.sections:
            is_this_phases_log = title.startswith("Captured log") and title.endswith(f" {report.when}")
            section = (self._titled(title), text)
            if is_this_phases_log and section not in self.output:
                self.output.append(section)

    def _raise_outcome_to(self, outcome: RankOutcome, moment: float) -> None:
        if outcome > self.outcome:
            self.outcome = outcome
            self.outcome_at = moment

    def _titled(self, title: str) -> str:
        return title if self.rank is None else f"{title} (rank {self.rank})"


def list_ranks(ranks: Sequence[RankProcess]) -> str:
    return ", ".join(f"rank {process.rank}" for process in ranks)


def _environ(rank_setup: RankSetup | None) -> dict[str, str]:
    # An old pytest-cov would measure the child twice over, and a rank is no part of a torchrun job around pytest.
    unwanted = ("COV_CORE_", "TORCHELASTIC_") if rank_setup else ("COV_CORE_",)
    environ = {name: value for name, value in os.environ.items() if not name.startswith(unwanted)}
    if rank_setup:
        environ.update(rank_setup.variables)
    return environ


def _child_setup(
    config: pytest.Config, files: Sequence[str], switches: Sequence[str], rank_setup: RankSetup | None
) -> ChildSetup:
    arguments = []
    if config.pluginmanager.hasplugin("_cov"):
        arguments.append("--cov-append")
    if config.inipath:
        arguments += ["-c", str(config.inipath)]
    arguments.append(f"--rootdir={config.rootpath}")
    arguments += map(str, config.invocation_params.args)

    if rank_setup and rank_setup.device != "cpu":
        worker_index = int(rank_setup.device.partition(":")[2])
    else:
        worker_index = state_of(config).worker_index
    explains_failures = config.pluginmanager.hasplugin("gpucompat-failure-causes")
    return ChildSetup(list(files), arguments, list(switches), explains_failures, worker_index, rank_setup)
