"""Choose the steps that are watched, and tell the instruments when a step ends and whether the next is watched."""

from __future__ import annotations

import contextlib
import math
import threading
from dataclasses import dataclass
from typing import Any, Callable, Iterator

import torch

from .recorder import Recorder

# Under `--overhead`, this many steps at the start are watched whatever that costs.
_FIRST_WATCHED_STEPS = 3
# The rest of the overhead pays for counting the steps, and for looking at the parameters between the watched ones.
_SHARE_FOR_WATCHED_STEPS = 0.6
# Until both kinds of step have been timed, watching is taken to add this many steps' time.
_ASSUMED_COST = 2.0
_STORE_KEY = "gpucompat/next_watched_step"


@dataclass(frozen=True)
class FinishedStep:
    """One optimizer has made a step. With several optimizers, each gives one of these under the same number."""

    # A listener ignores the steps of other recorders than its own.
    recorder: Recorder
    optimizer: Any
    # Counted from 1
    number: int
    was_watched: bool
    precedes_a_watched_step: bool = True


# Each is called after every step, watched or not, so it must return at once from one that was not.
step_listeners: list[Callable[[FinishedStep], None]] = []

_is_watching = True
_is_asked_for = False
_paused_threads: set[int] = set()


def is_watching() -> bool:
    """Tell whether the current step is watched. It always is without `--overhead`, and all ranks agree.

    In any other step no observer of the dispatch mode is called, and other patches should only pass their call on.
    """
    return _is_watching and not (_paused_threads and threading.get_ident() in _paused_threads)


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Have the instruments pass this thread's calls on, as in a step that is not watched."""
    _paused_threads.add(threading.get_ident())
    try:
        yield
    finally:
        _paused_threads.discard(threading.get_ident())


def set_watching(is_watched: bool) -> None:
    global _is_watching
    _is_watching = is_watched


def ask_for_a_watched_step() -> None:
    """Have the next step watched out of turn, if no other rank has to agree."""
    global _is_asked_for
    _is_asked_for = True


def take_request() -> bool:
    """Tell whether a watched step has been asked for since the last call."""
    global _is_asked_for
    was_asked_for, _is_asked_for = _is_asked_for, False
    return was_asked_for


class StepBudget:
    """Chooses the steps that are watched under `--overhead`.

    It plans the next watched step so that the unwatched steps before it have paid for the last one. Call `step_ended`
    once for each step, in order. `agree` turns this rank's plan into that of all ranks.
    """

    def __init__(self, percent: float, agree: Callable[[int, int], int] | None = None) -> None:
        self._share = _SHARE_FOR_WATCHED_STEPS * percent / 100
        self._agree = agree or _agree_with_other_ranks
        self.next_watched = 1
        self.watched = 0
        # When the last watched step ended, and when the current one began
        self._paused_at: tuple[int, float] | None = None
        self._resumed_at = 0.0
        self._plain_seconds: float | None = None

    def step_ended(self, step: int, now: float) -> bool:
        """Return whether the next step is to be watched."""
        if step >= self.next_watched:
            self.watched += 1
            if step < _FIRST_WATCHED_STEPS:
                self.next_watched = step + 1
            else:
                self.next_watched = self._agree(step, step + 1 + self._steps_to_pay(now))
                self._paused_at = step, now
        elif step + 1 == self.next_watched and self._paused_at:
            paused_step, paused_time = self._paused_at
            self._plain_seconds = (now - paused_time) / (step - paused_step)
        self._resumed_at = now
        return step + 1 >= self.next_watched

    def _steps_to_pay(self, now: float) -> int:
        cost = _ASSUMED_COST
        if self._plain_seconds:
            cost = max((now - self._resumed_at) / self._plain_seconds - 1, 0.05)
        return math.ceil(cost / self._share)


def has_other_ranks() -> bool:
    distributed = torch.distributed
    return bool(distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1)


def _agree_with_other_ranks(step: int, planned: int) -> int:
    """Return the plan of the first rank that ended this step. One watched rank would slow all the others.

    They use the job's store, in which nobody waits, since a collective could be taken for one of the program's.
    """
    if has_other_ranks():
        with contextlib.suppress(RuntimeError, ValueError):  # The store's own host has gone.
            store = torch.distributed.distributed_c10d._get_default_store()
            return int(store.compare_set(f"{_STORE_KEY}/{step}", "", str(planned)))
    return planned
