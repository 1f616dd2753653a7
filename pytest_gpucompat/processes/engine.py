"""Run jobs in child processes, as many at once as the host has room for."""

from __future__ import annotations

import contextlib
import math
from typing import Callable, Generator, Iterable, Sequence

from ..matrix.hardware import Gpu
from .batch import Batch, FinishedJob
from .capacity import Capacity, available_ram, usable_cores
from .deadline import Deadline, polling
from .fork_server import ForkServers
from .hangs import Hangs
from .jobs import Job, Startup
from .schedule import Schedule
from .workspace import Workspace

_POLL_SECONDS = 0.005
# The pause between lines of progress doubles, so that an hour's log stays short.
_FIRST_PROGRESS_PAUSE = 1.0
_LONGEST_PROGRESS_PAUSE = 60.0
# Early ranks may turn out not to be needed, so they must take nothing that the checks would miss.
_LEAST_CORES_FOR_EARLY_RANKS = 6
_LEAST_GIB_FOR_EARLY_RANKS = 16


def _has_room_for_early_ranks() -> bool:
    return usable_cores() >= _LEAST_CORES_FOR_EARLY_RANKS and available_ram() >= _LEAST_GIB_FOR_EARLY_RANKS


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
        for _ in polling(longest_pause=_POLL_SECONDS):
            for batch in self._exiting:
                batch.poll()
            self._exiting = [batch for batch in self._exiting if not batch.gone]
            if not self._exiting:
                return
