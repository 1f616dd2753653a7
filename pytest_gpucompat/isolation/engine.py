"""Run jobs in child processes, as many at once as there is room for. It has no thread of its own."""

from __future__ import annotations

import contextlib
import math
import re
import time
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Generator, Iterable, Iterator, Sequence

from ..matrix.hardware import Gpu
from .batch import Batch
from .bytecode import prepare_bytecode
from .capacity import Capacity, available_ram, usable_cores
from .hangs import AFTER_A_HANG, Hangs, given_up
from .jobs import IMPORT_ALLOWANCE, Boot, Job, JobResult
from .launcher import Launcher
from .workspace import NO_ROOM, Workspace

_POLL_SECONDS = 0.005
# How many waiting batches are tried for a free place in each step.
_LOOK_AHEAD = 64
_NEARLY_FULL_MIB = 512
_SHORT_OF_ROOM = re.compile(r"out of memory|ALLOC_FAILED|MemoryError|SIGKILL|busy or unavailable", re.I)


class Engine:
    def __init__(self) -> None:
        self.hangs = Hangs()
        self._launchers: dict[Boot, Launcher] = {}
        self._leaving: list[Batch] = []

    @cached_property
    def workspace(self) -> Workspace:
        return Workspace()

    @cached_property
    def _bytecode(self) -> Path | None:
        return prepare_bytecode(self.workspace)

    def launcher(self, boot: Boot) -> None:
        """Calling this early overlaps the imports with whatever comes next. The jobs report what goes wrong."""
        with contextlib.suppress(OSError):
            self.launcher_of(boot)

    def launcher_of(self, boot: Boot) -> Launcher:
        if boot not in self._launchers:
            self._launchers[boot] = Launcher(boot, self.workspace, self._bytecode)
        return self._launchers[boot]

    def retire(self, keep: Iterable[Boot] = ()) -> None:
        """End the fork servers, each of which holds a copy of torch in memory."""
        self._see_off()
        for boot in set(self._launchers) - set(keep):
            self.drop(boot)

    def drop(self, boot: Boot) -> None:
        if boot in self._launchers:
            self._launchers.pop(boot).close()

    def run(
        self, jobs: Sequence[Job], gpus: Sequence[Gpu], seconds: float = math.inf
    ) -> Generator[tuple[Job, JobResult], None, None]:
        """Give each job's outcome as it arrives. Jobs that are not done in `seconds` get none."""
        self._see_off()
        schedule = _Schedule(self, jobs, Capacity(usable_cores(), available_ram(), tuple(gpus)))
        deadline = time.monotonic() + seconds
        try:
            while schedule.has_work() and time.monotonic() < deadline:
                yield from schedule.step()
                time.sleep(_POLL_SECONDS)
        finally:
            self._leaving = [batch for batch in schedule.running if batch.started]
            for batch in self._leaving:
                batch.abandon()

    def close(self) -> None:
        self._leaving = []  # The workspace ends them.
        self.retire()
        if "workspace" in vars(self):
            self.workspace.close()

    def _see_off(self) -> None:
        """A process holds its GPU memory, or an exclusive GPU, until it is gone."""
        while self._leaving:
            self._leaving[0].poll()
            if self._leaving[0].gone:
                del self._leaving[0]
            else:
                time.sleep(_POLL_SECONDS)


class _Schedule:
    def __init__(self, engine: Engine, jobs: Sequence[Job], capacity: Capacity) -> None:
        self._engine = engine
        self._capacity = capacity
        groups: dict[Any, list[Job]] = {}
        for job in jobs:
            groups.setdefault((job.boot, job.group, job.devices, job.backend, job.audit), []).append(job)
        # Spawned ranks take longest, so they start first.
        self._waiting = sorted(map(Batch, groups.values()), key=lambda batch: not batch.jobs[0].backend)
        self._roots: dict[tuple[Boot, str], JobResult] = {}
        self.running: list[Batch] = []

    def has_work(self) -> bool:
        return bool(self._waiting) or not all(batch.ended for batch in self.running)

    def step(self) -> Iterator[tuple[Job, JobResult]]:
        for batch in self._waiting[:_LOOK_AHEAD]:
            if self._has_room_for(batch):
                self._waiting.remove(batch)
                self.running.append(batch)
        for batch in list(self.running):
            batch.crowded |= len(self.running) > 1
            for job, outcome in self._follow(batch) if batch.started else self._start(batch):
                if outcome.status == "failed" and "disk_full" not in outcome.facts:
                    outcome.facts["disk_full"] = self._engine.workspace.lack_of_room()
                yield job, outcome

    def _has_room_for(self, batch: Batch) -> bool:
        if not self.running:
            return True
        together = [batch, *self.running]
        return not any(each.alone for each in together) and self._capacity.fits([each.largest for each in together])

    def _start(self, batch: Batch) -> Iterator[tuple[Job, JobResult]]:
        try:
            root = self._start_unless_stopped(batch)
        except OSError as error:
            facts = {"disk_full": str(error) if error.errno in NO_ROOM else None}
            root = JobResult("failed", f"cannot start a worker: {error.strerror}", "error", root="start", facts=facts)
        if root:
            self.running.remove(batch)
            yield from ((job, root) for job in batch.jobs)

    def _start_unless_stopped(self, batch: Batch) -> JobResult | None:
        job = batch.jobs[0]
        launcher = self._engine.launcher_of(job.boot)
        if not launcher.poll():
            return None
        roots = [self._roots.get((job.boot, device)) for device in job.devices]
        if launcher.failure and not (job.audit and launcher.has_torch):
            roots.append(launcher.failure)
        root = next(filter(None, roots), None)
        if not root:
            batch.start(launcher, self._engine.workspace.journal(), self._engine.hangs)
        elif root.failure == "hang" and root.root == "import":
            self._engine.hangs.add(root, [], job.boot.timeout * IMPORT_ALLOWANCE)
        return root

    def _follow(self, batch: Batch) -> Iterator[tuple[Job, JobResult]]:
        was_open = not batch.ended
        answers = batch.poll()
        rest = batch.unanswered if was_open and batch.ended else []
        following = [Batch(rest)] if rest else []
        for job, outcome in answers:
            if outcome.status != "failed":
                yield job, outcome
            elif job.join:
                # The other hosts are now out of step, so one failure ends the joint run.
                shared = replace(outcome, root="ranks")
                yield from ((each, shared) for each in (job, *rest))
                following = []
            elif outcome.failure == "hang" and outcome.root in (None, AFTER_A_HANG):
                yield job, outcome
                dropped, following = self._after_a_hang(batch, job, outcome, rest)
                yield from ((each, given_up(outcome)) for each in dropped)
            elif batch.crowded and _short_of_room(outcome):
                # Our own children may have taken the room.
                rest = [job, *rest] if not outcome.root else [*rest, job]
                following = [Batch(rest, alone=True)]
            else:
                if outcome.root and not job.backend:  # What stops spawned ranks may spare the rest.
                    self._roots.setdefault((job.boot, outcome.root), outcome)
                yield job, outcome
                if job.backend and rest:
                    # Its other variants are likely to fail too, and each failure costs a new start of the ranks.
                    siblings, others = _by_function(job, rest)
                    following = self._side_by_side([*([each] for each in siblings), others]) or following
        self._waiting[:0] = following
        if batch.gone:
            self.running.remove(batch)
            boot = batch.jobs[0].boot
            if boot.trial and all(other.jobs[0].boot != boot for other in (*self.running, *self._waiting)):
                self._engine.drop(boot)

    def _after_a_hang(self, batch: Batch, job: Job, hang: JobResult, rest: list[Job]) -> tuple[list[Job], list[Batch]]:
        """Which of a batch's other jobs are given up, and how the others go on."""
        siblings, others = _by_function(job, rest)
        repeated = hang.root == AFTER_A_HANG
        if self._engine.hangs.out_of_patience:
            if job.backend and batch.behind:
                return rest, []
            if repeated:
                return siblings, [Batch(others)] if others else []
        apart = self._side_by_side([siblings, *([each] for each in others)]) if job.backend else []
        following = apart or ([Batch(others + siblings)] if rest else [])
        for each in following:
            each.behind = hang
        return [], following

    def _side_by_side(self, groups: Sequence[list[Job]]) -> list[Batch]:
        """A batch for each group, if they can all run at once."""
        batches = [Batch(group) for group in groups if group]
        return batches if self._capacity.fits([batch.largest for batch in batches]) else []


def _by_function(job: Job, jobs: Sequence[Job]) -> tuple[list[Job], list[Job]]:
    """The other variants of a job's check, and the rest."""
    siblings: list[Job] = []
    others: list[Job] = []
    for each in jobs:
        (siblings if (each.file, each.function) == (job.file, job.function) else others).append(each)
    return siblings, others


def _short_of_room(outcome: JobResult) -> bool:
    nearly_full = outcome.facts.get("gpu_free_mib", math.inf) < _NEARLY_FULL_MIB
    return nearly_full or bool(_SHORT_OF_ROOM.search(f"{outcome.message}\n{outcome.raw_error}"))
