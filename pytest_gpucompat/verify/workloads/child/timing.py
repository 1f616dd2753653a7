"""Time replayed calls. Whatever else happens can only slow a call down, so its shortest time counts.

On a GPU that is the sum of its kernels in the profiler's trace, which holds no launch gaps and names the kernels.
"""

from __future__ import annotations

import contextlib
import math
import re
import resource
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any, Callable, Sequence

import torch

from ...records.calls import CallRecord
from .allowed import NotReplayed
from .preparing import PreparedCall, prepared

# Each round makes the inputs anew, and comes long enough after the last for a passing disturbance to end.
_ROUNDS = 3
_REPEATS = 3
# A shared core can run at half speed for a second or more, so a small workload gets more rounds there.
_MOST_ROUNDS_ON_A_CPU, _SECONDS_ON_A_CPU = 12, 2.0
# On a CPU, a call is not repeated within a round once it has taken this long.
_LONG_SECONDS = 0.1
# The GPU waits this long before a timed call, so that all its kernels are queued by then.
_HEAD_START_CYCLES = 1_000_000
_CACHE_FILLS = 2
_LONGEST_KERNEL_NAME = 90


@dataclass(frozen=True)
class CallTime:
    """How long one run of a call takes."""

    seconds: float
    # The longest first
    kernels: tuple[str, ...] = ()


class CallTimer:
    """Times calls on one device. `method` says how, since times of different methods cannot be compared."""

    def __init__(self, device: torch.device, keep_alive: Callable[[], None]) -> None:
        self._device = device
        self._keep_alive = keep_alive
        self.method = "kernels" if device.type == "cuda" else "clock"
        if device.type == "cuda":
            cache_bytes = torch.cuda.get_device_properties(device).L2_cache_size
            self._cache_filler = torch.zeros(_CACHE_FILLS * cache_bytes // 4, device=device)

    def times(self, records: Sequence[CallRecord]) -> list[CallTime | None]:
        """Return the time of each call, or None for one that no longer fits in memory."""
        samples = self._from_the_profiler(records) if self.method == "kernels" else None
        if samples is None:
            samples = self._from_a_clock(records)
        return [min(times, key=lambda time: time.seconds, default=None) for times in samples]

    def _from_a_clock(self, records: Sequence[CallRecord]) -> list[list[CallTime]]:
        measure: Callable[[PreparedCall], list[float]] = _seconds_on_the_cpu
        if self._device.type == "cuda":  # Another tool holds CUPTI, or the image lacks it.
            self.method, measure = "events", self._seconds_between_events
        samples: list[list[CallTime]] = [[] for _ in records]
        self._run_rounds(records, lambda place, call: samples[place].extend(map(CallTime, measure(call))))
        return samples

    def _run_rounds(self, records: Sequence[CallRecord], measure: Callable[[int, PreparedCall], None]) -> None:
        started = time.process_time()
        for number in range(_MOST_ROUNDS_ON_A_CPU if self._device.type == "cpu" else _ROUNDS):
            if number >= _ROUNDS and time.process_time() - started > _SECONDS_ON_A_CPU:
                break
            for place, record in enumerate(records):
                self._keep_alive()
                with contextlib.suppress(NotReplayed), prepared(record, self._device) as call:
                    measure(place, call)
                    del call  # Its tensors must be gone before the next call's are made.

    def _from_the_profiler(self, records: Sequence[CallRecord]) -> list[list[CallTime]] | None:
        """A marker kernel before and after each run cuts the trace into runs. Return None if the trace lacks any."""
        marker = torch.zeros(1, dtype=torch.int16, device=self._device)
        # For each marker, the place of the call that follows it
        places: list[int | None] = []

        def measure(place: int, call: PreparedCall) -> None:
            for _ in range(_REPEATS):
                self._set_the_cache(call)
                marker.bitwise_not_()
                places.append(None)
                call()
                places[-1] = place
                marker.bitwise_not_()
                places.append(None)

        profile = torch.autograd.profiler.profile(use_device="cuda", use_kineto=True, use_cpu=False)
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(profile)
            except (AssertionError, RuntimeError):
                return None
            self._run_rounds(records, measure)
        runs = _cut_at_markers(profile.kineto_results.events())
        if len(runs) != len(places):
            return None
        samples: list[list[CallTime]] = [[] for _ in records]
        for place, kernels in zip(places, runs):
            if place is not None:
                names = dict.fromkeys(_short_name(name) for name, _ in kernels.most_common())
                samples[place].append(CallTime(sum(kernels.values()) / 1e9, tuple(names)))
        return samples

    def _set_the_cache(self, call: PreparedCall) -> None:
        """Leave only the call's first input in the GPU's cache, as in a real step, where the last layer just wrote it.

        With all inputs cached, a step comes out up to 15% too fast, and with none up to 15% too slow.
        """
        self._cache_filler.sum()
        first = next(iter(call.call.arguments.values()), None)
        if isinstance(first, torch.Tensor) and first.is_floating_point() and first.element_size() > 1:
            first.detach().sum()

    def _seconds_between_events(self, call: PreparedCall) -> list[float]:
        pairs = []
        for _ in range(_REPEATS):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            self._set_the_cache(call)
            torch.cuda._sleep(_HEAD_START_CYCLES)
            start.record()
            call()
            end.record()
            pairs.append((start, end))
        torch.cuda.synchronize()
        return [start.elapsed_time(end) / 1e3 for start, end in pairs]


def _cut_at_markers(events: Sequence[Any]) -> list[Counter[str]]:
    """Return the nanoseconds of each kernel between one marker and the next."""
    on_the_gpu = [event for event in events if event.device_type() == torch.autograd.DeviceType.CUDA]
    runs: list[Counter[str]] = []
    for event in sorted(on_the_gpu, key=lambda event: event.start_ns()):
        name = event.name()
        if "bitwise_not" in name and "short" in name:
            runs.append(Counter())
        elif runs:
            runs[-1][name] += event.duration_ns()
    return runs


def _short_name(kernel: str) -> str:
    """Drop a C++ name's namespaces and parameters. Its template arguments tell kernels apart, so they stay."""
    name = re.sub(r"^void |\(anonymous namespace\)::|\w+::", "", kernel)
    return name.partition("(")[0].strip()[:_LONGEST_KERNEL_NAME]


def _seconds_on_the_cpu(call: PreparedCall) -> list[float]:
    samples: list[float] = []
    while len(samples) < _REPEATS and math.fsum(samples) < _LONG_SECONDS:
        waits = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
        started, busy_since = time.perf_counter(), time.thread_time()
        call()
        seconds, busy = time.perf_counter() - started, time.thread_time() - busy_since
        if busy and resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw == waits:
            seconds = min(seconds, busy)  # The clock also counts the time in which other processes had the core.
        samples.append(seconds)
    return samples
