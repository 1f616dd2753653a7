"""Run jobs in child processes, as many at once as the host has room for."""

from __future__ import annotations

import contextlib
import math
import re
from dataclasses import replace
from typing import Callable, Generator, Hashable, Iterable, Iterator, Sequence

from ..matrix.hardware import Gpu
from ..model.words import Outcome
from .batch import Batch, FinishedJob, Hangs, given_up
from .capacity import Capacity, available_ram, usable_cores
from .deadline import Deadline, polling
from .fork_server import ForkServer, ForkServers
from .jobs import IMPORT_ALLOWANCE, Failure, Job, JobResult, ProcessFacts, Root, Startup
from .workspace import NO_ROOM, Workspace

# In seconds: between the steps of a schedule, and between looks at processes that are exiting.
_SHORTEST_STEP_PAUSE = 0.005
_LONGEST_STEP_PAUSE = 0.05
_EXIT_POLL_SECONDS = 0.005
# The pause between lines of progress doubles, so that an hour's log stays short.
_FIRST_PROGRESS_PAUSE = 1.0
_LONGEST_PROGRESS_PAUSE = 60.0

# Early ranks may turn out not to be needed, so they must take nothing that the checks would miss.
_LEAST_CORES_FOR_EARLY_RANKS = 6
_LEAST_GIB_FOR_EARLY_RANKS = 16
# How many waiting batches are tried for a free place in each step.
_LOOK_AHEAD = 64
# The driver makes contexts one by one. Started together, all are late; started in turn, the first get to work early.
_CONTEXTS_AT_ONCE = 3
# Signs that a job failed for want of memory, which its neighbours may have taken.
_NEARLY_FULL_MIB = 512
_SHORT_OF_MEMORY = re.compile(r"out of memory|ALLOC_FAILED|MemoryError|SIGKILL|busy or unavailable", re.I)


class Engine:
    """Runs checks for one run. It has no thread of its own, and works only while `run` is iterated.

    Making one starts nothing. Fork servers start on first use, or early through `warm_up`, and serve each later `run`
    until `retire` ends them. `close` ends every process and removes the workspace.
    """

    def __init__(self) -> None:
        self.hangs = Hangs()
        # Shows a line of a job's progress.
        self.announce: Callable[[str], None] = lambda text: None
        self._servers = ForkServers()
        # Batches of the last `run` whose processes may still be there.
        self._exiting: list[Batch] = []

    @property
    def workspace(self) -> Workspace:
        return self._servers.workspace

    def warm_up(self, startup: Startup) -> None:
        """Start a startup's imports now, beside whatever the caller does next. Its jobs will report what goes wrong."""
        with contextlib.suppress(OSError):
            server = self._servers.get(startup)
            # A preload may be what breaks spawned ranks, so with one they are spawned after its import.
            if not startup.preload and _has_room_for_early_ranks():
                server.start_early_ranks()

    def run(
        self, jobs: Sequence[Job], gpus: Sequence[Gpu], seconds: float = math.inf
    ) -> Generator[FinishedJob, None, None]:
        """Yield each job's result as it arrives. Jobs that are not done in `seconds` get none."""
        self._wait_for_exits()
        if not any(job.backend for job in jobs):
            self._servers.dismiss_early_ranks()
        if not jobs or seconds <= 0:
            return
        capacity = Capacity(usable_cores(), available_ram(), tuple(gpus))
        schedule = Schedule(jobs, capacity, self._servers, self.hangs)
        progress_pause = Deadline(0)
        try:
            for _ in polling(seconds, schedule.pause):
                yield from schedule.step()
                if not schedule.has_work():
                    break
                if progress_pause.expired and self._show_progress(schedule.running):
                    doubled = 2 * progress_pause.seconds or _FIRST_PROGRESS_PAUSE
                    progress_pause = Deadline(min(doubled, _LONGEST_PROGRESS_PAUSE))
        finally:
            self._exiting = [batch for batch in schedule.running if batch.started]
            for batch in self._exiting:
                batch.abandon()

    def retire(self, keep: Iterable[Startup] = ()) -> None:
        """End the fork servers, each of which holds a copy of torch in memory."""
        self._wait_for_exits()
        self._servers.stop_all(keep)

    def close(self) -> None:
        self._exiting = []  # The workspace ends them.
        self._servers.close()

    def _show_progress(self, batches: Sequence[Batch]) -> bool:
        """Announce what the running jobs last said of themselves, and return whether any had said something."""
        with_news = [batch for batch in batches if batch.progress]
        for batch in with_news:
            self.announce(f"{batch.first_job.devices[0]}: {batch.progress}")
            batch.progress = ""
        return bool(with_news)

    def _wait_for_exits(self) -> None:
        """Wait for the last run's processes, which hold their GPU memory or an exclusive GPU until they are gone."""
        for _ in polling(longest_pause=_EXIT_POLL_SECONDS):
            for batch in self._exiting:
                batch.poll()
            self._exiting = [batch for batch in self._exiting if not batch.gone]
            if not self._exiting:
                return


class Schedule:
    """Decides, for one call of the engine, which batch starts when and how the jobs behind a failure go on.

    Call `step` for as long as it `has_work`. A batch waits until the host has room for it, and is then among the
    `running`. There it starts once its fork server is ready, and stays until its processes are gone. If it ends early,
    its other jobs wait again in new batches.
    """

    def __init__(self, jobs: Sequence[Job], capacity: Capacity, servers: ForkServers, hangs: Hangs) -> None:
        self.running: list[Batch] = []
        self._waiting = _make_batches(jobs)
        self._capacity = capacity
        self._servers = servers
        self._hangs = hangs
        # By startup and device, why that device would not open.
        self._unusable: dict[tuple[Startup, str], JobResult] = {}
        # Since a batch last started or a job last ended.
        self._quiet = Deadline()

    def has_work(self) -> bool:
        return bool(self._waiting) or not all(batch.ended for batch in self.running)

    def pause(self) -> float:
        """Return the seconds to wait before the next step: a hundredth of the time for which nothing has happened.

        Steps at the shortest pause take 4% of a core, which a long import or a burn can use better.
        """
        return min(max(self._quiet.elapsed / 100, _SHORTEST_STEP_PAUSE), _LONGEST_STEP_PAUSE)

    def step(self) -> Iterator[FinishedJob]:
        """Start what there is room for, and yield the results that have come. It does not wait."""
        for batch in self._waiting[:_LOOK_AHEAD]:
            if self._has_room_for(batch):
                self._waiting.remove(batch)
                self.running.append(batch)
        # Those at work come first, so that a place which one of them gives up goes to the next in line.
        for batch in sorted(self.running, key=lambda batch: not batch.started):
            if len(self.running) > 1:
                batch.had_neighbours = True
            had_started = batch.started
            finished = self._advance(batch)
            if finished or batch.started != had_started:
                self._quiet = Deadline()
            for job, result in finished:
                if result.failed and not result.facts.disk_full:
                    result.facts = replace(result.facts, disk_full=self._servers.lack_of_room())
                yield job, result

    def _has_room_for(self, candidate: Batch) -> bool:
        if not self.running:
            return True
        together = [candidate, *self.running]
        if any(batch.alone for batch in together):
            return False
        jobs = [batch.largest_job for batch in together]
        if any(job.burn for job in jobs):
            # Burns run only beside burns: one for each device, however few the cores, which they hardly use.
            devices = {job.devices for job in jobs}
            return all(job.burn for job in jobs) and len(devices) == len(jobs)
        return self._capacity.fits(jobs)

    def _advance(self, batch: Batch) -> list[FinishedJob]:
        if not batch.started:
            return self._start(batch)
        if batch.has_head_start:
            server = self._servers.get(batch.first_job.startup)
            if not server.poll():
                return []
            self._confirm_head_start(batch, server)
        return self._collect(batch)

    def _start(self, batch: Batch) -> list[FinishedJob]:
        """Start the batch if its turn has come. If it cannot run at all, return that failure for each of its jobs."""
        try:
            obstacle = self._try_to_start(batch)
        except OSError as error:
            facts = ProcessFacts(disk_full=str(error) if error.errno in NO_ROOM else None)
            message = f"cannot start a worker: {error.strerror}"
            obstacle = JobResult(Outcome.FAILED, message, Failure.ERROR, root=Root.START, facts=facts)
        if obstacle is None:
            return []
        self.running.remove(batch)
        return [(job, obstacle) for job in batch.jobs]

    def _try_to_start(self, batch: Batch) -> JobResult | None:
        job = batch.first_job
        server = self._servers.get(job.startup)
        if not server.poll():
            if _may_have_head_start(job):
                batch.start(server, self._hangs)
            return None
        obstacle = self._earlier_failure(job, server)
        if obstacle is None:
            if not self._must_queue_for_a_context(job):
                batch.start(server, self._hangs)
        elif obstacle.failure == Failure.HANG and obstacle.root == Root.IMPORT:
            self._hangs.add(obstacle, [], job.startup.timeout * IMPORT_ALLOWANCE)
        return obstacle

    def _earlier_failure(self, job: Job, server: ForkServer) -> JobResult | None:
        """Return the failure of the job's device or of its imports, if there has been one."""
        if job.audit and server.has_torch:  # It opens no device, and may tell why one would not open.
            return None
        for device in job.devices:
            if (job.startup, device) in self._unusable:
                return self._unusable[job.startup, device]
        return server.failure

    def _must_queue_for_a_context(self, job: Job) -> bool:
        if not job.waits_for_a_context:
            return False
        ahead = [batch for batch in self.running if batch.is_creating_context]
        return sum(batch.first_job.devices == job.devices for batch in ahead) >= _CONTEXTS_AT_ONCE

    def _confirm_head_start(self, batch: Batch, server: ForkServer) -> None:
        """If importing torch failed, or changed what ranks inherit, end the early ranks and spawn them again."""
        batch.has_head_start = False
        if not server.head_start_is_valid:
            batch.abandon()
            self._waiting.insert(0, Batch(batch.jobs))

    def _collect(self, batch: Batch) -> list[FinishedJob]:
        had_ended = batch.ended
        finished = batch.poll()
        if batch.ended and not had_ended:
            finished, next_batches = self._conclude(batch, finished)
            self._waiting[:0] = next_batches
        if batch.gone:
            self._forget(batch)
        return finished

    def _conclude(self, batch: Batch, finished: list[FinishedJob]) -> tuple[list[FinishedJob], list[Batch]]:
        """For a batch that has just ended, return the results that stand and the batches that take over its jobs."""
        rest = batch.remaining
        results = [(job, result) for job, result in finished if not result.failed]
        # Several jobs fail only together, with one result.
        failed = [job for job, result in finished if result.failed]
        if not failed:
            return results, _batches_of(rest)
        job, failure = failed[-1], finished[-1][1]

        if job.join:
            # The other hosts are now out of step, so one failure ends the joint run.
            shared = replace(failure, root=Root.JOINT_RUN)
            return results + [(stopped, shared) for stopped in failed + rest], []
        is_hang = failure.failure == Failure.HANG and failure.root in (None, Root.EARLIER_HANG)
        if not is_hang and batch.had_neighbours and _ran_short_of_memory(failure):
            # Our own children may have taken the memory.
            return results, [Batch(failed + rest, alone=True)]

        results += [(stopped, failure) for stopped in failed]
        if is_hang:
            dropped, next_batches = self._after_a_hang(batch, job, failure)
            return results + [(stopped, given_up(failure)) for stopped in dropped], next_batches
        if job.backend:
            # Its other variants are likely to fail too, and each failure costs a new start of the ranks.
            variants, others = _split_by_function(job, rest)
            apart = _batches_of(*([variant] for variant in variants), others)
            if self._fit_together(apart):
                return results, apart
        elif failure.root == Root.CONTEXT:  # Not for spawned ranks: what stops those may spare the rest.
            self._unusable.setdefault((job.startup, job.devices[0]), failure)
        return results, _batches_of(rest)

    def _after_a_hang(self, batch: Batch, job: Job, hang: JobResult) -> tuple[list[Job], list[Batch]]:
        """Return which of a batch's other jobs are given up, and the batches in which the others go on."""
        variants, others = _split_by_function(job, batch.remaining)
        if self._hangs.out_of_patience:
            if job.backend and batch.after_hang:
                return batch.remaining, []
            if hang.root == Root.EARLIER_HANG:
                return variants, _batches_of(others)
        if job.backend:
            # Side by side, those that hang too cost one start of the ranks and not one each.
            apart = _batches_of(variants, *([other] for other in others), after_hang=hang)
            if self._fit_together(apart):
                return [], apart
        return [], _batches_of(others + variants, after_hang=hang)

    def _fit_together(self, batches: Sequence[Batch]) -> bool:
        return self._capacity.fits([batch.largest_job for batch in batches])

    def _forget(self, batch: Batch) -> None:
        self.running.remove(batch)
        startup = batch.first_job.startup
        # An experiment's fork server serves no later job, and holds a copy of torch in memory.
        if startup.trial and all(other.first_job.startup != startup for other in self.running + self._waiting):
            self._servers.stop(startup)


def _has_room_for_early_ranks() -> bool:
    return usable_cores() >= _LEAST_CORES_FOR_EARLY_RANKS and available_ram() >= _LEAST_GIB_FOR_EARLY_RANKS


def _make_batches(jobs: Sequence[Job]) -> list[Batch]:
    """Group the jobs that can share a worker. Spawned ranks take longest, so they come first. Burns come last."""
    groups: dict[Hashable, list[Job]] = {}
    for job in jobs:
        key = (job.startup, job.group, job.devices, job.backend, job.audit, job.burn)
        groups.setdefault(key, []).append(job)
    batches = _batches_of(*groups.values())
    return sorted(batches, key=lambda batch: (batch.first_job.burn, not batch.first_job.backend))


def _batches_of(*groups: Sequence[Job], after_hang: JobResult | None = None) -> list[Batch]:
    return [Batch(jobs, after_hang=after_hang) for jobs in groups if jobs]


def _may_have_head_start(job: Job) -> bool:
    """Tell whether ranks may import torch while the fork server does. A preload may be what breaks spawned ranks."""
    return bool(job.backend) and not (job.startup.preload or job.startup.statements or job.join)


def _split_by_function(job: Job, jobs: Sequence[Job]) -> tuple[list[Job], list[Job]]:
    """Return the jobs that call the same function as `job`, and the rest."""
    variants = []
    others = []
    for other in jobs:
        if (other.file, other.function) == (job.file, job.function):
            variants.append(other)
        else:
            others.append(other)
    return variants, others


def _ran_short_of_memory(failure: JobResult) -> bool:
    free_mib = failure.facts.gpu_free_mib
    if free_mib is not None and free_mib < _NEARLY_FULL_MIB:
        return True
    return bool(_SHORT_OF_MEMORY.search(f"{failure.message}\n{failure.raw_error}"))
