"""Follow the journals of a program's ranks: say who waits for whom, and tell a deadlock from a slow rank."""

from __future__ import annotations

import math
import os
import re
import signal
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Callable, Iterator, Mapping, Sequence

from ...processes.stacks import dump_stacks
from .. import process_tree
from ..directory import RunDirectory
from ..event_log import EventLog
from ..events import WRONG_RESULT, AskedToEnd, FaultFound, PythonLeaving, UncaughtError, WorkerFailed
from ..ranks.divergence import read_divergences
from ..ranks.journal import (
    Entry,
    Group,
    RankState,
    Standoff,
    find_deadlock,
    find_standoff,
    job_folders,
    read_entries,
    read_groups,
    read_states,
    stuck_ranks,
)
from ..user_files import is_users
from .policy import ProgramEnding, RankMismatch

_SECONDS_BETWEEN_LOOKS = 0.25
# Ranks that have entered no collective for this long are looked at more closely.
_SECONDS_STILL = 1.0
# A deadlocked program gets this long to fail by itself, since its own error may say more.
_SECONDS_DEADLOCKED = 4.0
_SECONDS_BEFORE_SAYING = 20.0
_SECONDS_TO_DUMP = 0.5
_MOST_RANKS_DESCRIBED = 4
_OUR_PACKAGE = str(Path(__file__).parents[2]) + os.sep
_TIMED_OUT = re.compile(r"timed? ?out|failed to pass monitoredBarrier", re.IGNORECASE)
_COLLECTIVE_ERROR = re.compile(r"gloo|nccl|c10d|DistBackendError|collective", re.IGNORECASE)
_FRAME = re.compile(r'File "(.+)", line (\d+) in (\S+)')


@dataclass
class _GroupView:
    """A group as it was last seen."""

    # Each rank's latest entry
    latest: dict[int, list[Entry]]
    changed_at: float
    is_examined: bool = False
    standoff: Standoff | None = None


@dataclass
class _JobView:
    folder: Path
    states: dict[int, RankState] = field(default_factory=dict)
    groups: dict[Group, _GroupView] = field(default_factory=dict)
    deadlocked_since: float | None = None
    # The standoffs that were there when the program was interrupted, or that outlasted their group's timeout
    interrupted: list[Standoff] = field(default_factory=list)
    timed_out: list[Standoff] = field(default_factory=list)

    @property
    def standoffs(self) -> list[Standoff]:
        """The standoffs in which some rank is stuck, oldest first."""
        found = [view.standoff for view in self.groups.values() if view.standoff]
        return sorted((one for one in found if stuck_ranks(one, self.states)), key=lambda one: one.since)

    def examine(self, group: Group, until: float = math.inf) -> Standoff | None:
        """Find the group's standoff, as it was at the time `until`."""
        journals = {}
        for rank in set(group.ranks) & set(self.states):
            journals[rank] = [entry for entry in read_entries(self.folder, group, rank) if entry.at <= until]
        return find_standoff(group, journals)


class RankWatch:
    """The supervisor's view of the ranks. Call `look` often while the program runs, and `conclude` once it is over.

    A rank gets no signal from here unless the job is failing anyway.
    """

    def __init__(self, directory: RunDirectory, log: EventLog, say: Callable[[str], None]) -> None:
        self._directory = directory
        self._log = log
        self._say = say
        self._jobs: dict[Path, _JobView] = {}
        self._looked_at = 0.0
        self._interrupted_at = math.inf
        self._said: set[str] = set()
        self._deadlock: tuple[_JobView, list[Standoff]] | None = None
        # The processes that stand still because they wait for another rank
        self.waiting_processes: set[int] = set()

    @property
    def is_deadlocked(self) -> bool:
        """Whether it is proven that some ranks can never go on."""
        return self._deadlock is not None

    def look(self) -> None:
        now = time.monotonic()
        if now - self._looked_at < _SECONDS_BETWEEN_LOOKS:
            return
        self._looked_at = now
        self.waiting_processes = set()
        for folder in job_folders(self._directory):
            job = self._jobs.setdefault(folder, _JobView(folder))
            self._refresh(job, now)
            for standoff in job.standoffs:
                self._follow(job, standoff, now)
            self._look_for_deadlock(job, now)

    def _refresh(self, job: _JobView, now: float) -> None:
        job.states.update(read_states(job.folder))
        if job.groups and all(state.has_left and not state.is_shutting_down for state in job.states.values()):
            job.groups = {group: _GroupView({}, now) for group in job.groups}
            return
        for group in read_groups(job.folder):
            ranks = set(group.ranks) & set(job.states)
            latest = {rank: read_entries(job.folder, group, rank, latest_only=True) for rank in ranks}
            view = job.groups.get(group)
            if view is None or view.latest != latest:
                newest = max((entry.at for entries in latest.values() for entry in entries), default=now)
                view = job.groups[group] = _GroupView(latest, newest)
            if not view.is_examined and now - view.changed_at > _SECONDS_STILL:
                view.is_examined = True
                view.standoff = job.examine(group)

    def _follow(self, job: _JobView, standoff: Standoff, now: float) -> None:
        pids = {job.states[rank].pid for rank in stuck_ranks(standoff, job.states)}
        self.waiting_processes |= {pid for pid in pids if _is_running(pid)}
        waited = now - standoff.since
        if waited > _SECONDS_BEFORE_SAYING and standoff.headline() not in self._said:
            self._said.add(standoff.headline())
            self._say(f"{standoff.headline()}; that is no fault if a rank is only slow")
        # NCCL's watchdog aborts the process, which then cannot say where the others were.
        if standoff.group.backend == "nccl" and waited > standoff.group.timeout and standoff not in job.timed_out:
            job.timed_out.append(standoff)
            self._dump_stacks(job)

    def _look_for_deadlock(self, job: _JobView, now: float) -> None:
        # What a signal has brought about is no mismatch, and the program gets its usual time for it.
        standoffs = [standoff for standoff in job.standoffs if standoff.since < self._interrupted_at]
        deadlock = find_deadlock(standoffs, job.states, self._finished_ranks(job)) if standoffs else []
        pids = [job.states[rank].pid for standoff in deadlock for rank in stuck_ranks(standoff, job.states)]
        # Even so, a rank that still works may be saving or evaluating. It comes to rest by itself.
        if not any(map(_is_running, pids)) or any(map(self._is_at_work, job.states.values())):
            job.deadlocked_since = None
        elif job.deadlocked_since is None:
            job.deadlocked_since = now
        elif now - job.deadlocked_since > _SECONDS_DEADLOCKED and not self._deadlock:
            self._deadlock = job, deadlock
            self._dump_stacks(job)

    def _is_at_work(self, state: RankState) -> bool:
        if state.pid in self.waiting_processes or state.is_shutting_down or state.blocked_in:
            return False
        return _is_running(state.pid) and state.pid not in self._log.latest(PythonLeaving)

    def _finished_ranks(self, job: _JobView) -> set[int]:
        """Return the ranks that will enter no more collectives, and that did not fail before any interruption."""
        log = self._log
        failed = {*log.latest(WorkerFailed), *(error.pid for error in log.of_type(UncaughtError))}
        leaving = log.latest(PythonLeaving)
        finished = set()
        for rank, state in job.states.items():
            has_ended = state.has_left or state.pid in leaving
            if has_ended and (state.pid not in failed or self._interrupted_at < math.inf):
                finished.add(rank)
        return finished

    def may_wait_for_another_host(self, pid: int) -> bool:
        """Tell whether a process's GPU may be waiting for a rank that cannot be seen from here."""
        for job in self._jobs.values():
            if any(state.pid == pid for state in job.states.values()):
                for group in job.groups:
                    if group.backend == "nccl" and not set(group.ranks) <= set(job.states):
                        return True
        return False

    def note_interruption(self, number: signal.Signals) -> None:
        """Remember who was waiting when the program was asked to end."""
        # The signal may have reached the ranks a moment before it was seen here.
        self._interrupted_at = time.monotonic() - _SECONDS_STILL
        for job in self._jobs.values():
            job.interrupted = job.standoffs
            if job.interrupted and number == signal.SIGINT:
                self._say(f"{job.interrupted[0].headline()}; if the program does not end, press Ctrl-C again")

    def _dump_stacks(self, job: _JobView) -> None:
        pids = [state.pid for state in job.states.values() if _is_running(state.pid)]
        dump_stacks(self._directory.path, pids, _SECONDS_TO_DUMP)

    def conclude(self, ending: ProgramEnding) -> None:
        """Add the mismatch, if there was one, to the ending, and the replicas that diverged to the log."""
        was_cut_short = bool(ending.code or ending.interrupted_by or ending.stopped.pids)
        # Replicas diverge after a wrong result, and that is not the program's fault.
        is_explained = any(fault.cause == WRONG_RESULT for fault in self._log.failures)
        for folder in job_folders(self._directory):
            job = self._jobs.setdefault(folder, _JobView(folder))
            job.states.update(read_states(folder))
            ending.mismatch = ending.mismatch or self._mismatch(job, ending)
            for history in read_divergences(folder):
                fault = history.fault(was_cut_short)
                if fault and not is_explained:
                    self._log.add(FaultFound(os.getpid(), fault))

    def _mismatch(self, job: _JobView, ending: ProgramEnding) -> RankMismatch | None:
        if self._deadlock and self._deadlock[0] is job:
            return _describe(job, self._deadlock[1], "that can never end, so the program was stopped", ending)
        groups = {group.key: group for group in read_groups(job.folder)}
        final = [standoff for standoff in map(job.examine, groups.values()) if standoff]
        for standoff, outcome in self._fatal_standoffs(job, groups, final, ending):
            # A rank that has met an error stays away, or enters a barrier on its way out. That error is the cause.
            if not self._failed_by_itself(job, standoff, ending):
                return _describe(job, [standoff], outcome, ending)
        # A rank that came after all was only slow.
        unresolved = {(standoff.group, standoff.number) for standoff in final}
        waits = [standoff for standoff in job.interrupted if (standoff.group, standoff.number) in unresolved]
        if waits and ending.interrupted_by:
            return _describe(job, waits, f"the program was then interrupted by {ending.interrupted_by.name}", ending)
        return None

    def _fatal_standoffs(
        self, job: _JobView, groups: Mapping[str, Group], final: Sequence[Standoff], ending: ProgramEnding
    ) -> Iterator[tuple[Standoff, str]]:
        """Yield the standoffs that may have spoilt or ended the job, surest first, each with what came of it."""
        for standoff in final:
            # After a signal, each rank may begin to save at another point.
            if standoff.differs and (not ending.interrupted_by or standoff.since < self._interrupted_at):
                yield standoff, ""
        finished = self._finished_ranks(job)
        failures = [state for state in job.states.values() if state.failed_in]
        if any(state.failed_at < self._interrupted_at for state in failures):
            first = min(failures, key=lambda state: state.failed_at)
            before = job.examine(groups[str(first.failed_in)], until=first.failed_at)
            if before and (_TIMED_OUT.search(first.error) or finished.intersection(before.absent)):
                yield before, f"the wait ended with: {first.error}"
        if not ending.code or ending.interrupted_by:
            return
        for standoff in job.timed_out:
            yield standoff, f"the process group's timeout of {standoff.group.timeout:.0f} s ran out"
        for standoff in final:
            if standoff.group.backend != "nccl":
                continue
            # NCCL reports a peer that has gone as an error of the network, and its watchdog aborts the process.
            if finished.intersection(standoff.absent):
                yield standoff, ""
            elif any(ending.crashes.get(job.states[rank].pid) == "Aborted" for rank in standoff.entered):
                yield standoff, "NCCL's watchdog then aborted the rank that waited"

    def _failed_by_itself(self, job: _JobView, standoff: Standoff, ending: ProgramEnding) -> bool:
        """Tell whether one of the ranks has an error of its own, and not one of a collective."""
        log = self._log
        errors = {error.pid: error for error in log.of_type(UncaughtError) if not error.in_thread}
        died = {*ending.crashes, *log.latest(WorkerFailed), *(set(ending.killed) - set(log.latest(AskedToEnd)))}
        for rank in (*standoff.entered, *standoff.absent):
            state = job.states[rank]
            if state.failed_in:
                continue
            if state.pid in errors and not _COLLECTIVE_ERROR.search(errors[state.pid].headline):
                return True
            if rank in standoff.absent and state.pid in died and not standoff.differs:
                return True
        return False


def _is_running(pid: int) -> bool:
    return process_tree.state(pid) not in ("", "Z")


def _describe(job: _JobView, standoffs: Sequence[Standoff], outcome: str, ending: ProgramEnding) -> RankMismatch:
    first = standoffs[0]
    evidence = []
    for standoff in standoffs[:_MOST_RANKS_DESCRIBED]:
        evidence += [standoff.headline(), *standoff.describe()]
        for rank in standoff.absent[:_MOST_RANKS_DESCRIBED]:
            evidence.append(f"rank {rank} never came: {_whereabouts(job.states[rank], ending.stacks)}")
    if outcome:
        evidence.append(outcome)
    stacks = []
    for rank, state in sorted(job.states.items()):
        if state.pid in ending.stacks:
            stacks.append(f"rank {rank} (process {state.pid}):\n{_without_our_frames(ending.stacks[state.pid])}")
    return RankMismatch(first.headline(), f"rank {first.culprits[0]}", evidence, "\n".join(stacks))


def _without_our_frames(stack: str) -> str:
    return "".join(line for line in stack.splitlines(keepends=True) if _OUR_PACKAGE not in line)


def _whereabouts(state: RankState, stacks: Mapping[int, str]) -> str:
    if state.left_with:
        return f"it had destroyed its process group after {state.left_with}"
    # The main thread comes last, with its innermost frame first.
    main_thread = stacks.get(state.pid, "").rpartition("(most recent call first)")[2]
    for file, line, function in _FRAME.findall(main_thread):
        if is_users(file):
            return f"it was at {file}:{line}, in {function}"
    return "it had destroyed its process group" if state.has_left else "it had ended, or did not answer"
