"""Decide which calls of a compiled region are compared. This module does not import torch."""

from __future__ import annotations

from typing import Hashable

# A region is compared at each of its first calls, until that has taken this long. For a small one, most of that time
# goes into loading float64 kernels, once.
_QUICK_SECONDS = 1.0
_QUICK_SECONDS_IF_SMALL = 8.0
_QUICK_CALLS = 16
# This many changes of a number or a shape are compared whatever that costs.
_FREE_CHANGES = 3
# A call that proved nothing, such as one whose gradients overflowed, is followed by this many other tries.
_RETRIES = 4
# Beyond those, comparing may take this long, and this share of the time since the first call.
_FREE_SECONDS = 3.0
_SHARE_OF_TIME = 0.05
_MOST_REMEMBERED = 1000
# The first call warms a CUDA graph up, and the second records it.
_FIRST_REPLAY = 3


class RegionSchedule:
    """Ask `is_due` at every call of one region, and tell it what each comparison has cost."""

    def __init__(self, now: float, uses_cuda_graphs: bool = False, is_small: bool = False) -> None:
        self.seconds_spent = 0.0
        self._started = now
        self._uses_cuda_graphs = uses_cuda_graphs
        self._quick_seconds = _QUICK_SECONDS_IF_SMALL if is_small else _QUICK_SECONDS
        self._calls = 0
        self._next_call = 4 * _QUICK_CALLS
        self._compared: set[Hashable] = set()
        self._retries = 0
        self._wants_retry = False
        self._is_over = False

    def is_due(self, numbers: Hashable, now: float) -> bool:
        """Count a call, which has these Python numbers and dynamic sizes, and tell whether to compare it."""
        self._calls += 1
        if self._is_over:
            return False
        is_new = numbers not in self._compared and len(self._compared) < _MOST_REMEMBERED
        is_due = (
            (is_new and len(self._compared) <= _FREE_CHANGES)
            or self._wants_retry
            or (self._uses_cuda_graphs and self._calls == _FIRST_REPLAY)
            or (self._calls <= _QUICK_CALLS and self.seconds_spent < self._quick_seconds)
            or ((is_new or self._calls >= self._next_call) and self.has_time(now))
        )
        if is_due:
            self._compared.add(numbers)
            self._wants_retry = False
            self._next_call = max(self._next_call, 4 * self._calls)
        return is_due

    def has_time(self, now: float) -> bool:
        return self.seconds_spent < _FREE_SECONDS + _SHARE_OF_TIME * (now - self._started)

    def try_again(self) -> None:
        """Have the next call compared too, since this one proved nothing."""
        if not self._wants_retry and self._retries < _RETRIES:
            self._retries += 1
            self._wants_retry = True

    def stop(self) -> None:
        """Compare no more calls, since the region is known to be wrong."""
        self._is_over = True
