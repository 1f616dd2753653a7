"""Deadlines, and the one loop that waits for other processes."""

from __future__ import annotations

import contextlib
import math
import os
import time
from pathlib import Path
from typing import Callable, Iterable, Iterator

from .jobs import IMPORT_ALLOWANCE

# Between two turns of `polling`, in seconds.
_SHORTEST_PAUSE = 0.0005
_LONGEST_PAUSE = 0.01
# How often a `FairDeadline` looks at its processes.
_SAMPLE_SECONDS = 0.5


class Deadline:
    """A time limit that starts when it is made. Without `seconds` it never expires."""

    def __init__(self, seconds: float = math.inf) -> None:
        self.seconds = seconds
        self.started_at = time.monotonic()
        self.ends_at = self.started_at + seconds

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.started_at

    @property
    def remaining(self) -> float:
        """The seconds that are left, which are negative once it has expired."""
        return self.ends_at - time.monotonic()

    @property
    def expired(self) -> bool:
        return self.remaining < 0

    def extend_to(self, seconds: float) -> None:
        """Leave at least that long from now. `seconds`, which messages quote, stays as it was."""
        self.ends_at = max(self.ends_at, time.monotonic() + seconds)


class FairDeadline(Deadline):
    """A deadline that does not count the time which a child spent waiting for a core.

    On a crowded host, slowness says nothing about the child. Call `has_run_out` regularly: each call may sample the
    processes, and so raise `credit`. A spinning hang waits for cores too, but unlike real work it touches no new
    memory. Without page faults the credit is at most one deadline.
    """

    def __init__(self, seconds: float) -> None:
        super().__init__(seconds)
        self._next_sample = Deadline(_SAMPLE_SECONDS)
        # From the last sample: each thread's seconds in the run queue, and the page faults of all.
        self._waits: dict[str, float] | None = None
        self._faults = 0
        self._waited_while_working = 0.0
        self._waited_since_working = 0.0

    @property
    def credit(self) -> float:
        """The seconds by which the deadline is extended."""
        waited = self._waited_while_working + min(self._waited_since_working, self.seconds)
        return min(waited, self.seconds * IMPORT_ALLOWANCE)

    def has_run_out(self, pids: Iterable[int]) -> bool:
        """Tell whether these processes and their descendants have used up both the time and their credit."""
        if self._next_sample.expired:
            self._add_sample(*sample_scheduler(pids))
        return self.remaining + self.credit < 0

    def _add_sample(self, waits: dict[str, float], faults: int) -> None:
        if self._waits is not None:
            longest = 0.0
            for thread, wait in waits.items():
                longest = max(longest, wait - self._waits.get(thread, 0))
            self._waited_since_working += min(longest, self._next_sample.elapsed)
            if faults != self._faults:
                self._waited_while_working += self._waited_since_working
                self._waited_since_working = 0.0
        self._waits = waits
        self._faults = faults
        self._next_sample = Deadline(_SAMPLE_SECONDS)


def polling(seconds: float = math.inf, longest_pause: float | Callable[[], float] = _LONGEST_PAUSE) -> Iterator[None]:
    """Yield at once, and then after each short pause, until the time is up: `for _ in polling(5): ...`.

    The pauses grow, so that a quick answer is seen quickly and a long wait costs little. A function as
    `longest_pause` is asked before each pause.
    """
    deadline = Deadline(seconds)
    yield
    while not deadline.expired:
        longest = longest_pause() if callable(longest_pause) else longest_pause
        time.sleep(min(_SHORTEST_PAUSE + deadline.elapsed / 20, longest))
        yield


def wait_until(condition: Callable[[], object], seconds: float = math.inf) -> bool:
    """Wait until `condition()` is true, for at most `seconds`. Return whether it came true."""
    return any(condition() for _ in polling(seconds))


def sample_scheduler(pids: Iterable[int]) -> tuple[dict[str, float], int]:
    """Return each thread's seconds in the run queue, and the page faults of them all. Some kernels do not say."""
    waits = {}
    faults = 0
    pending = [str(pid) for pid in pids]
    while pending:
        process = Path("/proc", pending.pop())
        with contextlib.suppress(OSError, IndexError):
            fields = (process / "stat").read_bytes().rpartition(b")")[2].split()
            faults += sum(map(int, fields[7:11]))  # Minor and major, its own and its reaped children's.
            for thread in os.listdir(process / "task"):
                task = process / "task" / thread
                with contextlib.suppress(OSError):
                    waits[thread] = int((task / "schedstat").read_text().split()[1]) / 1e9
                    pending += (task / "children").read_text().split()
    return waits, faults
