"""The child pytests that run a test together: one for an isolated test, or one for each rank."""

from __future__ import annotations

import re
import time
from dataclasses import dataclass
from typing import Mapping, Sequence

import pytest

from ....processes.child_process import describe_exit
from ....processes.deadline import Deadline, polling
from ....processes.stacks import dump_stacks
from ...messages import RankSetup, Request
from .rank_process import RankOutcome, RankProcess, list_ranks

# How long the other ranks may go on once one has this outcome. After a failure, just long enough for those that fail
# too to tear down. Otherwise one of them may yet fail, or turn out to be the cause.
_SECONDS_FOR_THE_OTHERS = {
    RankOutcome.DIED: 0.0,
    RankOutcome.FAILED: 0.25,
    RankOutcome.XFAILED: 2.0,
    RankOutcome.SKIPPED: 3.0,
    RankOutcome.LOST_A_PEER: 3.0,
}
_EXIT_SECONDS = 2.0

# For the report of a hung test.
_ANSWER_SECONDS = 2.0
_HANG_ADVICE = "If the test is only slow, raise the marker's timeout=, and pytest-timeout's limit if there is one."
_THREAD_START = re.compile(r"^(?=(?:Current t|T)hread 0x)", re.M)
_PYTESTS_FRAME = re.compile(r'  File ".*/(_pytest|pluggy|pytest_gpucompat/session)/.*", line \d+ in ')
_LISTENER_FRAME = re.compile(r"child/server\.py.* in _listen")
_COLLECTIVE_FRAME = re.compile(r'torch/distributed/distributed_c10d\.py", line \d+ in ([a-z]\w+)')


@dataclass(frozen=True)
class GroupResult:
    """How all the ranks did with one request."""

    # From the rank that decides the result.
    reports: list[pytest.TestReport]
    # A crash or a hang, of which no rank could report.
    problem: str | None = None


class RankGroup:
    """Ranks that go through each test in step.

    `start` makes the processes and waits until they have collected `files`. Each `request` then goes to all of them,
    and returns once all have answered, or one has failed and the others' time is up. Ranks that are still busy then
    are killed. The group serves tests for as long as it is `reusable`, and `end` ends it.
    """

    def __init__(self, files: Sequence[str]) -> None:
        self.files = files
        self.ranks: list[RankProcess] = []
        # Whether every rank has answered every request.
        self.complete = True
        # Whether the ranks may be given another test.
        self.reusable = True
        # The collectors of the last test, and how many of the innermost have been torn down since.
        self.collectors: Sequence[object] = ()
        self.ended_collectors = 0

    def start(
        self, config: pytest.Config, switches: Sequence[str], setups: Sequence[RankSetup | None], seconds: float
    ) -> GroupResult:
        for setup in setups:
            self.ranks.append(RankProcess(config, self.files, switches, setup))
        return self._wait(self.ranks, Deadline(seconds))

    @property
    def alive(self) -> bool:
        return all(rank.process.is_running() for rank in self.ranks)

    def request(self, request: Request, deadline: Deadline) -> GroupResult:
        ranks = [rank for rank in self.ranks if not rank.was_killed]
        if not ranks:
            return GroupResult([])
        for rank in ranks:
            rank.request(request)
        return self._wait(ranks, deadline)

    def lift_time_limits(self) -> None:
        """Drop pytest-timeout's limit, for work that comes after its test."""
        for rank in self.ranks:
            rank.time_limit = Deadline()

    def end(self) -> None:
        """End all the ranks. In a complete group they first get a moment to exit by themselves."""
        try:
            if self.complete:
                self._let_the_ranks_exit()
        finally:
            _kill(self.ranks)

    def _let_the_ranks_exit(self) -> None:
        for rank in self.ranks:
            rank.process.close_requests()
        deadline = Deadline(_EXIT_SECONDS)
        for rank in self.ranks:
            if rank.paused:
                rank.process.wait(deadline.remaining)

    def _wait(self, ranks: Sequence[RankProcess], deadline: Deadline) -> GroupResult:
        hang = None
        for _ in polling():
            for rank in ranks:
                rank.poll()
            if not any(rank.busy for rank in ranks) or others_time_is_up(ranks):
                break
            earliest = min(deadline, *(rank.time_limit for rank in ranks), key=lambda limit: limit.ends_at)
            if earliest.expired:
                if not _stopped_short(ranks):  # Otherwise the rank that did so explains why the others wait.
                    hang = _describe_hang(ranks, earliest.seconds)
                break
        return self._conclude(ranks, hang)

    def _conclude(self, ranks: Sequence[RankProcess], hang: str | None) -> GroupResult:
        deciding = deciding_rank(ranks, hung=hang is not None)
        cut_short = [rank for rank in ranks if rank.busy and rank is not deciding]
        lost = [rank for rank in ranks if rank.busy or rank.outcome == RankOutcome.DIED]
        _kill(lost)
        if lost:
            self.complete = False
        if not (self.complete and can_run_another_test(ranks)):
            self.reusable = False

        if deciding.outcome == RankOutcome.DIED:
            return GroupResult(deciding.reports, _describe_death(deciding))
        if deciding.rank is not None and not hang:
            _name_the_rank_in_its_reports(deciding, self.ranks, cut_short)
        return GroupResult(deciding.reports, hang)


def _kill(ranks: Sequence[RankProcess]) -> None:
    for rank in ranks:
        rank.kill()
    for rank in ranks:
        rank.process.wait()


def _stopped_short(ranks: Sequence[RankProcess]) -> list[RankProcess]:
    """Return the ranks that are done and did not pass. One whose subtest has failed is still in its test."""
    return [rank for rank in ranks if rank.outcome in _SECONDS_FOR_THE_OTHERS and not rank.busy]


def others_time_is_up(ranks: Sequence[RankProcess]) -> bool:
    """Tell whether some rank stopped short so long ago that the others are no longer waited for."""
    now = time.monotonic()
    return any(now > rank.outcome_at + _SECONDS_FOR_THE_OTHERS[rank.outcome] for rank in _stopped_short(ranks))


def deciding_rank(ranks: Sequence[RankProcess], hung: bool) -> RankProcess:
    """Return the rank with the worst outcome: among equals one that hangs, and then the first to meet it."""
    return max(ranks, key=lambda rank: (rank.outcome, hung and rank.busy, -rank.outcome_at))


def can_run_another_test(ranks: Sequence[RankProcess]) -> bool:
    for rank in ranks:
        if rank.outcome not in (RankOutcome.PASSED, RankOutcome.SKIPPED):
            return False
        if not (rank.paused and rank.paused.has_its_group):
            return False
    # Ranks that took different paths may have left a collective half done.
    paths = {(rank.outcome, rank.collectives, _place_of_skip(rank)) for rank in ranks}
    return len(paths) == 1


def _place_of_skip(rank: RankProcess) -> object:
    for report in rank.reports:
        if isinstance(report.longrepr, tuple):
            return report.longrepr[:2]
    return None


def _describe_death(dead: RankProcess) -> str:
    assert dead.process.exit_code is not None
    who = "the isolated test's process" if dead.rank is None else f"rank {dead.rank}"
    last_words = _without_pytests_frames(dead.read_new_output("stderr"))
    return f"{who} {describe_exit(dead.process.exit_code)}\n\n{last_words}".rstrip()


def _name_the_rank_in_its_reports(
    deciding: RankProcess, ranks: Sequence[RankProcess], cut_short: Sequence[RankProcess]
) -> None:
    who = f"rank {deciding.rank}"
    note = f"{who} of {len(ranks)} failed first"
    also_failed = [rank for rank in ranks if rank is not deciding and rank.outcome == RankOutcome.FAILED]
    if also_failed:
        note += f"; {list_ranks(also_failed)} failed too"
    if cut_short:
        note += f"; ended early: {list_ranks(cut_short)}"
    all_skipped = all(rank.outcome == RankOutcome.SKIPPED for rank in ranks)

    for report in deciding.reports:
        failure = report.longrepr
        if isinstance(failure, tuple) and not all_skipped:
            path, line, reason = failure
            report.longrepr = (path, line, f"{reason} (on {who})")
        elif not report.failed or deciding.outcome == RankOutcome.PASSED_UNEXPECTEDLY:
            continue
        elif hasattr(failure, "addsection") and getattr(failure, "reprcrash", None):
            failure.addsection("gpucompat_distributed", note)  # type: ignore[union-attr]
            failure.reprcrash.message = f"{who}: {failure.reprcrash.message}"  # type: ignore[union-attr]
        else:
            report.longrepr = f"{who}: {report.longreprtext}"


def _describe_hang(ranks: Sequence[RankProcess], seconds: float) -> str:
    """Ask the busy ranks where they are, and return the text of the failure."""
    busy = [rank for rank in ranks if rank.busy]
    for rank in busy:
        rank.ask_for_collectives()
    stacks = {}
    for rank in busy:
        pid = rank.process.pid
        stacks[rank] = _tidy_stack_dump(dump_stacks(rank.process.channel.folder, [pid])[pid])
    for _ in polling(_ANSWER_SECONDS):
        for rank in busy:
            rank.poll()
        if all(rank.collectives is not None for rank in busy):
            break
    return format_hang(ranks, stacks, seconds)


def format_hang(ranks: Sequence[RankProcess], stacks: Mapping[RankProcess, str], seconds: float) -> str:
    """Write the report of a hung test: each rank's stack, and which rank the others wait for.

    `stacks` has the ranks that were still busy.
    """
    if ranks[0].rank is None:
        return f"the isolated test's process hung: no result within {seconds:g} s\n\n{stacks.get(ranks[0], '')}"
    waiting = _collectives_waited_in(ranks, stacks)
    absent = [rank for rank in ranks if rank not in waiting]
    headline = f"the test hung: no result within {seconds:g} s"
    if waiting and absent:
        headline += f"; {list_ranks(absent)} never reached the collective"
    lines = [headline]
    for rank in ranks:
        if rank in waiting:
            state = f"waits in {waiting[rank]}"
        elif rank in stacks:
            state = "is still running"
        else:
            state = "had finished"
        lines += ["", f"rank {rank.rank} {state}", *stacks.get(rank, "").splitlines()]
    return "\n".join([*lines, "", _HANG_ADVICE])


def _collectives_waited_in(ranks: Sequence[RankProcess], stacks: Mapping[RankProcess, str]) -> dict[RankProcess, str]:
    """Return the call that each waiting rank is in. NCCL and DDP wait elsewhere than they call, so the count helps."""
    counts = [rank.collectives for rank in ranks if rank.collectives is not None]
    fewest = min(counts, default=0)
    waiting = {}
    for rank, stack in stacks.items():
        main_thread = stack.partition("\n\n")[0]
        calls = _COLLECTIVE_FRAME.findall(main_thread)
        if calls:
            waiting[rank] = calls[-1]
        elif (rank.collectives or 0) > fewest:
            waiting[rank] = "a collective that it has queued"
    return waiting


def _tidy_stack_dump(dump: str) -> str:
    """Put the main thread first, and drop pytest's own frames and the thread that listens for requests."""
    threads = []
    for thread in reversed(_THREAD_START.split(dump)):
        if not _LISTENER_FRAME.search(thread):
            threads.append(_without_pytests_frames(thread))
    return "\n\n".join(threads).strip()


def _without_pytests_frames(text: str) -> str:
    """Drop the forty or so lines of every stack that are pytest's own."""
    return "\n".join(line for line in text.strip().splitlines() if not _PYTESTS_FRAME.match(line))
