"""In a child: run a batch of jobs in turn, and stop at the first failure, which may have poisoned CUDA."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import threading
import time
from dataclasses import replace
from typing import Callable, ContextManager, Iterator, Sequence

from ...matrix.loaded_libraries import loaded_cuda_libraries
from ..channel import Channel
from ..deadline import Deadline
from ..failures import failure_from
from ..jobs import WAITING_ALLOWANCE, Job, JobResult, ProcessFacts
from ..messages import DeviceOpened, JobEnded, JobProgressed, PhaseStarted, WorkerPhase
from . import preloading
from .device_lock import DeviceLock
from .global_settings import default_settings, reset_gpu_settings

_SECONDS_BETWEEN_PROGRESS = 0.1
# The kernels come first, since the speed checks wait for the last of them.
_NICENESS_OF_AUDITS = 5


def run_jobs(channel: Channel, jobs: Sequence[Job]) -> None:
    """Run the jobs of a worker without ranks."""
    worker = Worker(channel, jobs[0])
    if jobs[0].audit:
        os.nice(_NICENESS_OF_AUDITS)
        worker.share_device()
    elif not worker.open_device():
        return
    for index, job in enumerate(jobs):
        result = worker.run(index, job)
        worker.report(index, result)
        if result.failed:
            return


class Worker:
    """One process on one device, whether it works alone or is a rank. It tells the engine of each phase.

    First `open_device`, or only `share_device` for audits. Then `run` and `report` each job. It holds a share of the
    device's lock from then until `leave_device`, or until the process ends.
    """

    def __init__(self, channel: Channel, first_job: Job, local_rank: int = 0) -> None:
        self.channel = channel
        self.device = first_job.devices[local_rank]
        self.local_rank = local_rank
        # These two count across hosts, and are set once the ranks have met.
        self.rank = local_rank
        self.world_size = 1
        self._lock = DeviceLock(
            channel.folder,
            "cpu" if first_job.audit else self.device,
            local_rank if first_job.backend else None,
            first_job.startup.timeout * WAITING_ALLOWANCE,
        )
        self._keeps_settings = first_job.keeps_settings
        self._imports = first_job.imports
        self._has_context = False
        self._progress_pause = Deadline(0)
        self._job_index: int | None = None
        self._phase = WorkerPhase.CHECK
        # The running job's time in imports and in waiting for the device.
        self._uncounted_seconds = 0.0

    def enter(self, phase: WorkerPhase) -> None:
        self._phase = phase
        message = PhaseStarted(phase, self.local_rank, os.getpid(), self._job_index, self.channel.output_size())
        self.channel.send(message)

    def share_device(self) -> None:
        """Wait until no other child has the device to itself, and keep any from having it so."""
        self.enter(WorkerPhase.WAITING)
        self._lock.share()

    def leave_device(self) -> None:
        """Say that no kernel follows, so that a check which waits for the device need not wait for this exit."""
        self._lock.release()

    def open_device(self) -> bool:
        """Make the CUDA context. If that fails, or the imports did, report the failure and return False."""
        if preloading.record.failure:
            self.report(None, preloading.record.failure)
            return False
        self.share_device()
        if self._imports:
            self._import_ahead()
        self.enter(WorkerPhase.CONTEXT)
        try:
            with self._settings():
                if self.device != "cpu":
                    _run_a_first_kernel(self.device)
                    self._has_context = True
        except BaseException as error:
            self.report(None, failure_from(error))
            return False
        self.channel.send(DeviceOpened(self._facts()))
        return True

    def run(self, index: int, job: Job) -> JobResult:
        """Run one job's check, and return its result."""
        # Late, so that neither the API nor what it imports comes before the preloads.
        from ...api.run import Run
        from .run_check import run_check

        self._job_index = index
        self._uncounted_seconds = 0.0
        self.enter(WorkerPhase.CHECK)
        started_at = time.perf_counter()
        scratch = self.channel.folder / f"job-{index}-{self.local_rank}"
        run = Run(self.device, self.rank, self.world_size, scratch, self._importing, self._alone, self._show_progress)
        result = run_check(job, run)
        result.seconds = time.perf_counter() - started_at - self._uncounted_seconds
        return result

    def report(self, index: int | None, result: JobResult) -> None:
        facts = self._facts().updated(result.facts)
        if result.failed and self._has_context:
            with contextlib.suppress(Exception):
                free_bytes, _ = sys.modules["torch"].cuda.mem_get_info()
                facts = replace(facts, gpu_free_mib=int(free_bytes) >> 20)
        self.channel.send(JobEnded(index, self.local_rank, replace(result.plain(), facts=facts)))

    def _settings(self) -> ContextManager[None]:
        return contextlib.nullcontext() if self._keeps_settings else default_settings()

    def _import_ahead(self) -> None:
        from ...api.run import import_ahead

        self.enter(WorkerPhase.IMPORT)
        create_context_meanwhile(lambda: self.device)
        # The check itself would import them under the default settings too.
        with preloading.without_collector(), self._settings():
            for module in self._imports:
                import_ahead(module)

    @contextlib.contextmanager
    def _outside_the_check(self, phase: WorkerPhase) -> Iterator[None]:
        """A block that has that phase's deadline, and whose time does not count as the check's. Blocks may nest."""
        started_at, outer_phase, uncounted = time.perf_counter(), self._phase, self._uncounted_seconds
        self.enter(phase)
        try:
            yield
        finally:
            self.enter(outer_phase)
            self._uncounted_seconds = uncounted + time.perf_counter() - started_at

    @contextlib.contextmanager
    def _importing(self) -> Iterator[None]:
        with self._outside_the_check(WorkerPhase.IMPORT), preloading.without_collector():
            yield

    @contextlib.contextmanager
    def _alone(self, whole_host: bool) -> Iterator[None]:
        """A block in which no other child uses the device, or the whole host. Raises DeviceUnavailable."""
        with contextlib.ExitStack() as stack:
            with self._outside_the_check(WorkerPhase.WAITING):
                stack.enter_context(self._lock.exclusive(whole_host))
            yield

    def _show_progress(self, text: str) -> None:
        """Show a line, which also starts the deadline again."""
        if self._progress_pause.expired:
            self._progress_pause = Deadline(_SECONDS_BETWEEN_PROGRESS)
            self.channel.send(JobProgressed(self.local_rank, text))

    def _facts(self) -> ProcessFacts:
        return ProcessFacts(loaded=tuple(loaded_cuda_libraries()), torch_kernel_ran=self._has_context)


def create_context_meanwhile(find_device: Callable[[], str]) -> None:
    """Let the driver make a context in a thread, while Python imports. torch then finds it, or meets the same error."""

    def create() -> None:
        device = find_device()
        if device == "cpu":
            return
        os.environ.setdefault("CUDA_MODULE_LOADING", "LAZY")  # As torch does before it starts the driver.
        with contextlib.suppress(OSError, AttributeError):
            driver = ctypes.CDLL("libcuda.so.1")
            if driver.cuInit(0) == 0:
                driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), int(device.partition(":")[2]))

    threading.Thread(target=create, daemon=True).start()


def _run_a_first_kernel(device: str) -> None:
    import torch

    started_by_a_preload = torch.cuda.is_initialized()
    torch.cuda.init()
    torch.cuda.set_device(device)
    if started_by_a_preload:
        reset_gpu_settings()
    torch.ones(1, device=device).cpu()
