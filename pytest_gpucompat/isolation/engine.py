"""Run jobs in child processes, as many at once as there is room for. It has no thread of its own."""

from __future__ import annotations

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
from .jobs import Boot, Job, Outcome
from .launcher import Launcher
from .workspace import Workspace

_POLL_SECONDS = 0.005
_NEARLY_FULL_MIB = 512
_SHORT_OF_ROOM = re.compile(r"out of memory|ALLOC_FAILED|MemoryError|SIGKILL|busy or unavailable", re.I)


class Engine:
    def __init__(self) -> None:
        self.workspace = Workspace()
        self._launchers: dict[Boot, Launcher] = {}
        self._leaving: list[Batch] = []

    @cached_property
    def _bytecode(self) -> Path | None:
        return prepare_bytecode(self.workspace)

    def launcher(self, boot: Boot) -> Launcher:
        """Calling this early overlaps the imports with whatever comes next."""
        if boot not in self._launchers:
            self._launchers[boot] = Launcher(boot, self.workspace, self._bytecode)
        return self._launchers[boot]

    def retire(self, keep: Iterable[Boot] = ()) -> None:
        """End the fork servers, each of which holds a copy of torch in memory."""
        self._see_off()
        for boot in set(self._launchers) - set(keep):
            self.drop(boot)

    def drop(self, boot: Boot) -> None:
        self._launchers.pop(boot).close()

    def run(
        self, jobs: Sequence[Job], gpus: Sequence[Gpu], seconds: float = math.inf
    ) -> Generator[tuple[Job, Outcome], None, None]:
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
        self._roots: dict[tuple[Boot, str], Outcome] = {}
        self.running: list[Batch] = []

    def has_work(self) -> bool:
        return bool(self._waiting) or not all(batch.ended for batch in self.running)

    def step(self) -> Iterator[tuple[Job, Outcome]]:
        for batch in list(self._waiting):
            if self._has_room_for(batch):
                self._waiting.remove(batch)
                self.running.append(batch)
        for batch in list(self.running):
            batch.crowded |= len(self.running) > 1
            yield from self._follow(batch) if batch.started else self._start(batch)

    def _has_room_for(self, batch: Batch) -> bool:
        if not self.running:
            return True
        together = [batch, *self.running]
        largest = [max(each.jobs, key=lambda job: job.gpu_memory) for each in together]
        return not any(each.alone for each in together) and self._capacity.fits(largest)

    def _start(self, batch: Batch) -> Iterator[tuple[Job, Outcome]]:
        job = batch.jobs[0]
        launcher = self._engine.launcher(job.boot)
        if not launcher.poll():
            return
        roots = [self._roots.get((job.boot, device)) for device in job.devices]
        if launcher.failure and not (job.audit and launcher.has_torch):
            roots.append(launcher.failure)
        root = next(filter(None, roots), None)
        if root:
            self.running.remove(batch)
            yield from ((job, root) for job in batch.jobs)
        else:
            batch.start(launcher, self._engine.workspace.journal())

    def _follow(self, batch: Batch) -> Iterator[tuple[Job, Outcome]]:
        was_open = not batch.ended
        again: list[Job] = []
        rest: list[Job] = []
        answers = batch.poll()
        if was_open and batch.ended:
            rest = batch.unanswered
        for job, outcome in answers:
            if outcome.status == "failed" and job.join:
                # The other hosts are now out of step, so one failure ends the joint run.
                shared = replace(outcome, root="ranks")
                yield from ((each, shared) for each in (job, *rest))
                rest = []
            elif outcome.status == "failed" and batch.crowded and _short_of_room(outcome):
                again.append(job)  # Our own children may have taken the room.
            else:
                if outcome.root and not job.backend:  # What stops spawned ranks may spare the rest.
                    self._roots.setdefault((job.boot, outcome.root), outcome)
                yield job, outcome
        if again or rest:
            self._waiting.insert(0, Batch(again + rest, alone=bool(again)))
        if batch.gone:
            self.running.remove(batch)
            boot = batch.jobs[0].boot
            if boot.trial and all(other.jobs[0].boot != boot for other in (*self.running, *self._waiting)):
                self._engine.drop(boot)


def _short_of_room(outcome: Outcome) -> bool:
    nearly_full = outcome.facts.get("gpu_free_mib", math.inf) < _NEARLY_FULL_MIB
    return nearly_full or bool(_SHORT_OF_ROOM.search(f"{outcome.message}\n{outcome.raw_error}"))
