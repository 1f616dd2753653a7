"""Follow one worker, with its ranks if it has any, through its jobs, and turn what happens to it into results."""

from __future__ import annotations

import math
import signal
from dataclasses import replace
from typing import Sequence, Tuple

from ..matrix.loaded_libraries import loaded_cuda_libraries
from ..model.words import Outcome
from .child_process import DYING_SECONDS
from .deadline import Deadline, FairDeadline
from .failures import failure_from_exit
from .fork_server import ForkServer
from .jobs import IMPORT_ALLOWANCE, WAITING_ALLOWANCE, Failure, Job, JobResult, ProcessFacts, Root, StuckCall
from .messages import (
    DeviceOpened,
    JobEnded,
    JobProgressed,
    PhaseStarted,
    RankExited,
    RankStarted,
    WorkerExited,
    WorkerPhase,
)

FinishedJob = Tuple[Job, JobResult]

# From a worker's last result to its SIGKILL.
_GRACE_SECONDS = 1.0
# A failure sends the remaining jobs to a new worker, so a worker without ranks is not given more than this.
_MOST_JOBS_FOR_A_WORKER = 256
# A failure in one of these phases is no job's own, and stops the whole batch.
_PHASES_BEFORE_THE_JOBS = {
    WorkerPhase.START: (Root.START, "starting a worker"),
    WorkerPhase.SPAWN: (Root.SPAWN, "starting the ranks"),
    WorkerPhase.CONTEXT: (Root.CONTEXT, "opening {device}"),
    WorkerPhase.RENDEZVOUS: (Root.RENDEZVOUS, "waiting for all ranks to join"),
}

# A running job is compared with the known hangs no more often than this.
_SHORTEST_RECHECK_SECONDS = 1.0
# Kept back from the time that hangs may cost, for the last processes to exit.
_EXIT_SECONDS = 1.0


class Batch:
    """Jobs that run one after another in one worker.

    A batch waits until `start` gives it a worker. `poll` then returns results as they come. It has `ended` after its
    last job or its first failure, which may have poisoned CUDA; the schedule puts the `remaining` jobs in new batches.
    It is `gone` once its processes have exited, and only then is their GPU memory free.
    """

    def __init__(self, jobs: Sequence[Job], alone: bool = False, after_hang: JobResult | None = None) -> None:
        self.jobs = list(jobs)
        # All the jobs have this one's startup, devices and back end.
        self.first_job = jobs[0]
        self._assigned = self.jobs if self.first_job.backend else self.jobs[:_MOST_JOBS_FOR_A_WORKER]
        self.largest_job = max(self._assigned, key=lambda job: job.gpu_memory)
        # Nothing else may run meanwhile.
        self.alone = alone
        # Something else did run meanwhile.
        self.had_neighbours = False
        # The hang that ended the worker which these jobs were first meant for.
        self.after_hang = after_hang
        # Its ranks were spawned while the fork server was still importing, and that has yet to prove harmless.
        self.has_head_start = False
        # What the running job last said of itself.
        self.progress = ""
        self.started = False
        self.gone = False

        self._finished_count = 0
        self._new_results: list[FinishedJob] = []
        self._facts = ProcessFacts()
        # These three are by local rank.
        self._pids: dict[int, int] = {}
        self._phases: dict[int, WorkerPhase] = {}
        self._deadlines: dict[int, FairDeadline] = {}
        # By job: a clock that started with it, and the size of the output then.
        self._job_starts: dict[int, tuple[Deadline, int]] = {}
        self._since_recheck = Deadline()
        self._exit_deadline: Deadline | None = None

    @property
    def remaining(self) -> list[Job]:
        return self.jobs[self._finished_count :]

    @property
    def ended(self) -> bool:
        return self._exit_deadline is not None

    @property
    def is_creating_context(self) -> bool:
        """Whether it is a worker that is only waiting for its GPU to open."""
        job = self.first_job
        if job.devices[0] == "cpu" or not job.waits_for_a_context:
            return False
        return self.started and not self.ended and not self._job_starts

    def start(self, server: ForkServer, hangs: Hangs) -> None:
        """Start the worker. Raises OSError."""
        self._server = server
        self._hangs = hangs
        self._worker = server.start_worker(self._assigned)
        self._enter_phase(0, WorkerPhase.START)
        self.has_head_start = not server.is_ready
        self.started = True

    def poll(self) -> list[FinishedJob]:
        """Return the results since the last call."""
        for message in self._worker.receive():
            self._handle(message)
        if self._exit_deadline is None:
            self._check_for_a_hang()
        elif not self.gone and self._exit_deadline.elapsed > _GRACE_SECONDS:
            self._worker.send_signal(signal.SIGKILL)
            self.gone = self._exit_deadline.expired
        results, self._new_results = self._new_results, []
        return results

    def abandon(self) -> None:
        """End the batch now. Its remaining jobs get no result."""
        if not self.ended:
            self._exit_deadline = Deadline(DYING_SECONDS)
            self._worker.send_signal(signal.SIGTERM)

    def _handle(self, message: object) -> None:
        if isinstance(message, RankStarted):
            self._pids[message.local_rank] = message.pid
        elif isinstance(message, PhaseStarted):
            self._enter_phase(message.local_rank, message.phase)
            if message.pid:
                self._pids[message.local_rank] = message.pid
            if message.job is not None:
                self._job_starts.setdefault(message.job, (Deadline(), message.output_size))
        elif isinstance(message, JobProgressed):
            self.progress = message.text
            self._enter_phase(message.local_rank, self._phases[message.local_rank])
        elif isinstance(message, DeviceOpened):
            self._facts = self._facts.updated(message.facts)
        elif isinstance(message, JobEnded):
            if message.job in (None, self._finished_count):  # Every rank sends it, and the first counts.
                self._finish_job(message.result, message.local_rank)
        elif isinstance(message, RankExited):
            self._finish_job(failure_from_exit(f"rank {message.local_rank}", message.code), message.local_rank)
        elif isinstance(message, WorkerExited):
            self._finish_job(failure_from_exit("the process", message.code), 0)
            self._worker.send_signal(signal.SIGTERM)  # For whatever a job left running.
            self.gone = True

    def _enter_phase(self, local_rank: int, phase: WorkerPhase) -> None:
        self._phases[local_rank] = phase
        self._deadlines[local_rank] = FairDeadline(seconds_for(phase, self.first_job))
        self._since_recheck = Deadline()

    def _working_pids(self) -> list[int]:
        """Return the ranks in order, or else the worker itself."""
        if self._pids:
            return [self._pids[local_rank] for local_rank in sorted(self._pids)]
        return [self._worker.pid] if self._worker.pid else []

    def _check_for_a_hang(self) -> None:
        # Ranks wait for each other, so only the latest of their deadlines counts.
        local_rank = max(self._deadlines, key=lambda rank: self._deadlines[rank].ends_at)
        deadline = self._deadlines[local_rank]
        is_restarting_ranks = self.first_job.backend and not self._job_starts
        if deadline.has_run_out(self._working_pids()):
            self._time_out(local_rank, deadline)
        elif self.after_hang and is_restarting_ranks and self._hangs.seconds_left + deadline.credit < 0:
            # With a short deadline, starting ranks anew can take longer than the hang may cost.
            self._record(given_up(self.after_hang), self.remaining)
        elif self._phases[local_rank] == WorkerPhase.CHECK:
            self._compare_with_known_hangs()

    def _compare_with_known_hangs(self) -> None:
        if self._since_recheck.elapsed <= self._hangs.recheck_seconds(self.first_job):
            return
        calls, _ = self._server.locate(self._working_pids(), with_python=self._hangs.needs_python_stacks)
        self._since_recheck = Deadline()
        known = self._hangs.find(calls)
        if known:
            self._record(given_up(known), self.remaining[:1])

    def _time_out(self, local_rank: int, deadline: Deadline) -> None:
        overdue = -deadline.remaining
        pids = self._working_pids()
        loaded = tuple(loaded_cuda_libraries(pids[0])) if pids else ()
        calls, stacks = self._server.locate(pids)
        located = [call for call in calls if call.file or call.library]
        message = f"hung: no result within {deadline.seconds:g} s"
        if located:
            message += f", in {max(located, key=lambda call: bool(call.preloaded))}"
        facts = ProcessFacts(loaded, stuck=tuple(calls))
        result = JobResult(Outcome.FAILED, message, Failure.HANG, output=stacks, facts=facts)
        self._finish_job(result, local_rank)
        is_recognisable = bool(located) and not result.root
        self._hangs.add(result, calls if is_recognisable else [], deadline.seconds, overdue)

    def _finish_job(self, result: JobResult, local_rank: int) -> None:
        """Complete the result of the job that is running, and record it."""
        if self.ended:
            return
        self._facts = self._facts.updated(result.facts)
        result.facts = self._server.facts.updated(self._facts)
        if result.failed:
            self._add_circumstances(result, local_rank)
        if result.root:
            self._record(result, self.remaining)
        else:
            self._record(result, [self.jobs[self._finished_count]])

    def _add_circumstances(self, failure: JobResult, local_rank: int) -> None:
        clock, output_size = self._job_starts.get(self._finished_count, (Deadline(), 0))
        failure.seconds = failure.seconds or clock.elapsed
        failure.output = self._worker.read_output(output_size) + failure.output
        phase = self._phases[local_rank]
        if phase in _PHASES_BEFORE_THE_JOBS:
            failure.root, activity = _PHASES_BEFORE_THE_JOBS[phase]
            activity = activity.format(device=self.first_job.devices[local_rank])
            failure.message = f"{activity}: {failure.message}"

    def _record(self, result: JobResult, jobs: Sequence[Job]) -> None:
        for job in jobs:
            self._new_results.append((job, result))
        self._finished_count += len(jobs)
        self.progress = ""
        if result.failed:
            self.abandon()
        elif self._finished_count >= len(self._assigned):
            self._exit_deadline = Deadline(DYING_SECONDS)


def seconds_for(phase: WorkerPhase, job: Job) -> float:
    """Return how long a worker may stay in that phase."""
    if phase == WorkerPhase.WAITING:  # One more than the child's own limit, so that the child gives up first.
        return job.startup.timeout * (WAITING_ALLOWANCE + 1)
    if phase in (WorkerPhase.START, WorkerPhase.SPAWN, WorkerPhase.IMPORT):
        return job.startup.timeout * IMPORT_ALLOWANCE
    if phase == WorkerPhase.CHECK and job.timeout:
        return job.timeout
    return job.startup.timeout


class Hangs:
    """The hangs of one run, and the time that the run may still spend because of them.

    It keeps one fault from costing a full deadline in every check that meets it. It starts empty, with no limit on
    time. The first hang that is added has cost one deadline, and the checks behind it and the diagnosis' experiments
    then share two more. A later job that is stuck in a known place is given up early.
    """

    def __init__(self) -> None:
        # Whether some known hang can be recognised only by its Python frame.
        self.needs_python_stacks = False
        self._by_place: dict[frozenset[object], JobResult] = {}
        self._patience = Deadline()
        self._budget = Deadline()

    def add(self, result: JobResult, calls: Sequence[StuckCall], seconds: float, overdue: float = 0.0) -> None:
        """Record a hang that was stuck in `calls`, and whose deadline of `seconds` expired `overdue` seconds ago."""
        if self._budget.seconds == math.inf:
            self._patience = Deadline(seconds / 2 - overdue)
            self._budget = Deadline(2 * seconds - _EXIT_SECONDS - overdue)
        if calls:
            self._by_place.setdefault(_place_of(calls), result)
            if not any(call.preloaded for call in calls):
                self.needs_python_stacks = True

    def find(self, calls: Sequence[StuckCall]) -> JobResult | None:
        """Return the earlier hang that was stuck in the same place, if there is one."""
        return self._by_place.get(_place_of(calls))

    def recheck_seconds(self, job: Job) -> float:
        """Return how often a running job is compared with the known hangs."""
        if not self._by_place or job.startup.trial:  # An experiment has a short deadline instead.
            return math.inf
        return max(job.startup.timeout / 8, _SHORTEST_RECHECK_SECONDS)

    @property
    def out_of_patience(self) -> bool:
        """Whether the other variants of a hung check are now given up without a try."""
        return self._patience.expired

    @property
    def seconds_left(self) -> float:
        return self._budget.remaining


def given_up(hang: JobResult) -> JobResult:
    """Return the result for a job that is not waited for, because of that earlier hang."""
    return replace(hang, root=hang.root or Root.EARLIER_HANG, seconds=0.0)


def _place_of(calls: Sequence[StuckCall]) -> frozenset[object]:
    # Where one rank is in a function that LD_PRELOAD replaced, the others only wait for it.
    replaced = [call for call in calls if call.preloaded]
    return frozenset(call.identity for call in replaced or calls)
