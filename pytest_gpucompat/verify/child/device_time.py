"""Estimate how much device time each piece of work takes, so that the verified share of it can be told.

Every run of a piece of work is counted, and a few runs are timed: with CUDA events on a GPU, where nothing is waited
for until the end, and with the clock on the CPU. No profiler is used, so the program's own keeps working.
"""

from __future__ import annotations

import contextlib
import resource
import statistics
import sys
import threading
import time
from typing import Any, Callable, Iterator, TypeVar

import torch

from ..events import WorkTime

T = TypeVar("T")

# A first run also loads kernels and makes plans. This much of its time on the host is put down to that.
_START_UP_SECONDS = {"cpu": 0.005, "cuda": 1.0}
# But this much of it may have been real work.
_MOST_CREDIT_SECONDS = {"cpu": 0.005, "cuda": 0.0002}
# No run counts for less than a kernel's launch.
_LEAST_SECONDS = 2e-6
# This many runs are timed in a row. After that, each timed run comes four times as late as the one before.
_FIRST_TIMED = 4


# When the compiler was imported, and how many modules there were then. An extension's first call may import it.
_compiler_import = (0.0, 0)


def note_compiler_import() -> None:
    global _compiler_import
    _compiler_import = time.perf_counter(), len(sys.modules)


class _TimingState(threading.local):
    # The work that this thread is in
    current: WorkTimer | None = None
    is_in_own_work: bool = False


class DeviceTimes:
    """The timers of one verification in one process. Instruments ask for a `timer`, and `estimates` sums them up."""

    def __init__(self) -> None:
        # While this is set, nothing is counted. The share is then that of the steps that were watched.
        self.is_paused = False
        self.thread = _TimingState()
        # All the time that our own references and comparisons have taken
        self.own_seconds = 0.0
        self._timers: list[WorkTimer] = []
        # One item for each piece of work that is under way in any thread, ours included
        self.under_way: list[object] = []

    def timer(
        self,
        name: str,
        device: object,
        number: int | None = None,
        reason: str | None = None,
        start_up_seconds: float | None = None,
    ) -> WorkTimer:
        """Make the timer of one distinct piece of work on a device such as "cuda:0". Keep it for all of its runs.

        The work is verified if the call with that `number` was compared, or if it runs inside work that is.
        Work of which no call is reported has a `reason` instead. `start_up_seconds` is how long its first run may
        spend on the host before the work begins.
        """
        timer = WorkTimer(self, name, torch.device(str(device)), number, reason)
        timer.start_up_seconds = start_up_seconds or _START_UP_SECONDS.get(timer.device.type, 0.0)
        self._timers.append(timer)
        return timer

    @contextlib.contextmanager
    def own_work(self) -> Iterator[None]:
        """Leave out what is run inside, since it is ours and not the program's."""
        if self.thread.is_in_own_work:
            yield
            return
        self.thread.is_in_own_work = True
        self.under_way.append(None)
        started = time.perf_counter()
        try:
            yield
        finally:
            self.under_way.pop()
            self.own_seconds += time.perf_counter() - started
            self.thread.is_in_own_work = False

    def estimates(self, deadline: float) -> list[WorkTime]:
        """Return an entry for each timer that has run. GPU work is waited for until the monotonic `deadline`."""
        timers = [timer for timer in self._timers if timer.runs]
        places = {timer: place for place, timer in enumerate(timers)}
        entries = []
        for timer in timers:
            inside = {places[outer]: runs for outer, runs in list(timer.runs_inside.items()) if outer in places}
            seconds, credit = timer.typical_seconds(deadline)
            entries.append(
                WorkTime(timer.name, str(timer.device), timer.number, timer.reason, timer.runs, seconds, credit, inside)
            )
        return entries


class WorkTimer:
    """Counts and times the runs of one distinct piece of work. Pass each of the program's own runs through `run`."""

    def __init__(
        self, times: DeviceTimes, name: str, device: torch.device, number: int | None, reason: str | None
    ) -> None:
        self.name = name
        self.device = device
        self.number = number
        self.reason = reason
        self.start_up_seconds = 0.0
        self.runs = 0
        # How many of the runs were part of other work, by the timer of that
        self.runs_inside: dict[WorkTimer, int] = {}
        self._times = times
        self._next_timed = 1
        self._timings: list[_Timing] = []
        self._holds_other_work = False

    def count_only(self) -> bool:
        """Count a run in a watched step, if `run` would do no more than that. Return whether it was counted."""
        if self.runs + 1 >= self._next_timed or self._holds_other_work or self._times.under_way:
            return False
        self.runs += 1
        return True

    def run(self, work: Callable[[], T]) -> T:
        """Call `work`, and return its result."""
        __tracebackhide__ = True
        thread = self._times.thread
        if thread.is_in_own_work or self._times.is_paused:
            return work()
        self.runs += 1
        outer = thread.current
        if outer is not None:
            self.runs_inside[outer] = self.runs_inside.get(outer, 0) + 1
            outer._holds_other_work = True
        thread.current = self
        self._times.under_way.append(self)
        try:
            if self.runs < self._next_timed:
                return work()
            return self._run_timed(work)
        finally:
            self._times.under_way.pop()
            thread.current = outer

    def _run_timed(self, work: Callable[[], T]) -> T:
        __tracebackhide__ = True
        self._next_timed = self.runs + 1 if self.runs < _FIRST_TIMED else 4 * self.runs
        timing = _Timing(self._times, self.device, is_first=self.runs == 1)
        result = work()
        timing.stop()
        self._timings.append(timing)
        return result

    def typical_seconds(self, deadline: float) -> tuple[float, float]:
        """Return the device time of one run, and how much more it may have been.

        A run that was disturbed, as the first is, counts only if no other was timed.
        """
        clean: list[float] = []
        disturbed: list[float] = []
        credit = 0.0
        for timing in self._timings:
            seconds = timing.seconds(deadline)
            if seconds is None:
                continue
            if timing.is_disturbed:
                start_up = timing.start_up(self.start_up_seconds)
                disturbed.append(seconds - start_up)
                credit = min(start_up, _MOST_CREDIT_SECONDS.get(self.device.type, 0.0))
            else:
                clean.append(seconds)
        typical = statistics.median_low(clean or disturbed or [0.0])
        return max(typical, _LEAST_SECONDS), 0.0 if clean else credit


class _Timing:
    """One timed run. It starts when it is made; call `stop` after the run, and the rest at any later time."""

    def __init__(self, times: DeviceTimes, device: torch.device, is_first: bool) -> None:
        self._times = times
        self._device = device
        self.is_disturbed = is_first
        self._modules = len(sys.modules)
        self._own_seconds = times.own_seconds
        self._usage = resource.getrusage(resource.RUSAGE_THREAD)
        self._busy_at = time.thread_time()
        self._start = _record_event(device)
        self._started_at = time.perf_counter()

    def stop(self) -> None:
        self._host_seconds = time.perf_counter() - self._started_at
        self._end = _record_event(self._device)
        usage = resource.getrusage(resource.RUSAGE_THREAD)
        imported_at, modules_then = _compiler_import
        # The time that is known not to be the work's own: our references, imports, and code that was read from the disk
        self._lost_seconds = self._times.own_seconds - self._own_seconds
        if imported_at > self._started_at and modules_then == len(sys.modules):
            self._lost_seconds += imported_at - self._started_at
        elif len(sys.modules) != self._modules or usage.ru_majflt != self._usage.ru_majflt:
            self._lost_seconds = self._host_seconds
        elif self._device.type == "cpu" and usage.ru_nvcsw == self._usage.ru_nvcsw and not self._lost_seconds:
            # It never slept, so the clock has also counted the time in which other processes had the core.
            self._host_seconds = min(self._host_seconds, time.thread_time() - self._busy_at)
        if self._lost_seconds:
            self.is_disturbed = True

    def start_up(self, allowance: float) -> float:
        """Return how much of a disturbed run's time is not put down to its work."""
        return min(self._host_seconds, self._lost_seconds + allowance)

    def seconds(self, deadline: float) -> float | None:
        """Return the run's time on its device, if that can be known by the deadline."""
        if self._device.type != "cuda":
            return self._host_seconds
        if self._start is None or self._end is None:
            return None
        try:
            while not self._end.query() and time.monotonic() < deadline:
                time.sleep(0.001)
            return float(self._start.elapsed_time(self._end)) / 1000
        except RuntimeError:  # It has not ended, or the GPU no longer answers.
            return None


def _record_event(device: torch.device) -> Any:
    """Mark the present place in a GPU's stream. Return None where that would start CUDA or enter a CUDA graph."""
    if device.type != "cuda" or not torch.cuda.is_initialized():
        return None
    try:
        if torch.cuda.is_current_stream_capturing():
            return None
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(device))
    except RuntimeError:  # The context is poisoned, which the program will find by itself.
        return None
    return event
