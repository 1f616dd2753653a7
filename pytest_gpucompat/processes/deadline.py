"""Deadlines, and the one loop that waits for other processes."""

from __future__ import annotations

import math
import time
from typing import Callable, Iterator

_SHORTEST_PAUSE = 0.0005
_LONGEST_PAUSE = 0.01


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
