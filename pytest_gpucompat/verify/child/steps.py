"""Count each optimizer's steps, and halt the program after the last that was asked for."""

from __future__ import annotations

import contextlib
import gc
import signal
import sys
import time
import weakref
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from ...model.words import Confidence, Severity
from ..events import Fault, StepMade, StepsFinished
from ..process_tree import ancestors
from . import pace
from .flushing import flush_logs, wait_for_saving_threads
from .pace import StepBudget, has_other_ranks
from .patches import dispatch_mode
from .recorder import Instrument, Recorder

# An optimizer is waited for until another has made this many steps without it.
_PATIENCE_STEPS = 100
_SECONDS_FOR_OTHER_HOSTS = 60
# The count of steps is sent this often, or less often once the run is a thousand times as old.
_SECONDS_BETWEEN_COUNTS = 5.0
_HALTED_RANKS = "gpucompat/halted_ranks"


@dataclass
class _Count:
    optimizer: weakref.ref[Any]
    kind: type
    steps: int = 0
    # The steps of the busiest optimizer when this one last stepped.
    last_seen: int = 0


class StepInstrument(Instrument):
    """Keeps `recorder.step` current, through a hook that runs after each step of any optimizer.

    With `--steps`, the hook never returns once each optimizer has made its steps. The command then ends the process
    from outside, because an exception would run the program's `finally` and `except` blocks.
    """

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._wanted = recorder.options.steps or 0
        self._counter = StepCounter(self._wanted)
        overhead = recorder.options.overhead
        self._budget = StepBudget(overhead) if overhead else None
        self._started_at = self._counted_at = time.perf_counter()

    def start(self, undo: contextlib.ExitStack) -> None:
        undo.callback(register_optimizer_step_post_hook(self._after_step).remove)
        if self._budget:
            undo.callback(pace.set_watching, True)

    def flush(self) -> None:
        if self._budget and self._counter.busiest:
            self.recorder.report_detail("steps", self._counter.busiest)
            self.recorder.report_detail("watched_steps", self._budget.watched)

    def _after_step(self, optimizer: object = None, *hook_arguments: object) -> None:
        if not self._wanted and torch.compiler.is_compiling():
            return  # Counting would break the graph of a compiled optimizer.
        outer_steps = _outer_calls(sys._getframe(1))
        if any(frame.f_locals.get("self") is optimizer for frame in outer_steps):
            return  # A subclass has called super().step().
        counter, recorder = self._counter, self.recorder
        number = counter.count_step(self if optimizer is None else optimizer)
        is_next_watched = self._budget is None or number + 1 == self._budget.next_watched
        finished = pace.FinishedStep(recorder, optimizer, number, pace.is_watching(), is_next_watched)
        for listener in pace.step_listeners:
            with contextlib.suppress(Exception):  # No trouble of ours may reach the program.
                listener(finished)
        if outer_steps:
            return  # One optimizer has called another, and is not done yet.
        if self._budget and number >= recorder.step:
            self._plan_next_step(self._budget, number)
        recorder.step = counter.busiest + 1
        if self._wanted:
            recorder.directory.send(StepMade(recorder.pid, min(counter.busiest, self._wanted)))
            if counter.all_have_stepped():
                self._halt()

    def _plan_next_step(self, budget: StepBudget, number: int) -> None:
        now = time.perf_counter()
        if pace.take_request() and not has_other_ranks():
            budget.next_watched = min(budget.next_watched, number + 1)
        is_watched = budget.step_ended(number, now)
        pace.set_watching(is_watched)
        self.recorder.times.is_paused = not is_watched
        dispatch_mode.follow_the_pace()
        if now - self._counted_at > max(_SECONDS_BETWEEN_COUNTS, (now - self._started_at) / 1000):
            self._counted_at = now
            self.flush()

    def _halt(self) -> None:
        recorder = self.recorder
        if not recorder.directory.path.exists():  # The process has outlived the verification.
            return
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        # The program's handlers would run in this thread, and may save or raise.
        handled = [number for number in signal.valid_signals() if callable(signal.getsignal(number))]
        signal.pthread_sigmask(signal.SIG_BLOCK, handled)
        recorder.flush()
        self._warn_of_idle_optimizers()
        wait_for_saving_threads()
        _wait_for_other_hosts()
        recorder.directory.send(StepsFinished(recorder.pid, frozenset(ancestors(recorder.pid)), flush_logs()))
        while True:
            time.sleep(3600)

    def _warn_of_idle_optimizers(self) -> None:
        evidence = []
        for count in self._counter.behind():
            made = f"{count.kind.__name__} made {count.steps} of {self._wanted} steps"
            evidence.append(f"the optimizer {made}, and was not waited for any longer")
        if evidence:
            warning = Fault(
                "an optimizer did not make its steps",
                "not-environment",
                evidence=tuple(sorted(set(evidence))[:5]),
                fix="What it trains was not verified. Raise --steps, or leave it out.",
                severity=Severity.WARNING,
                confidence=Confidence.POSSIBLE,
            )
            self.recorder.report_fault(warning)


class StepCounter:
    """Counts the steps of each optimizer of a process. After each `count_step`, ask whether `all_have_stepped`."""

    def __init__(self, wanted: int) -> None:
        self._wanted = wanted
        self._counts: list[_Count] = []
        self._last_awaited: list[_Count] = []
        # The most steps that any optimizer has made
        self.busiest = 0

    def count_step(self, optimizer: object) -> int:
        """Count a step, and return the number of the training step that it belongs to."""
        count = self._count_of(optimizer)
        if not count.steps:
            # Some programs make a new optimizer for every step. It carries on for the one that it replaces.
            replaced = [old for old in self._counts if old.kind is count.kind and old.optimizer() is None]
            count.steps = max((old.steps for old in replaced), default=0)
            self._counts = [kept for kept in self._counts if kept not in replaced]
        count.steps += 1
        self.busiest = count.last_seen = max(self.busiest, count.steps)
        return self.busiest

    def _count_of(self, optimizer: object) -> _Count:
        for count in self._counts:
            if count.optimizer() is optimizer:
                return count
        self._counts.append(_Count(weakref.ref(optimizer), type(optimizer)))
        return self._counts[-1]

    def all_have_stepped(self) -> bool:
        """Tell whether each optimizer has made the wanted steps, or has been waited for long enough."""
        if self.busiest < self._wanted:
            return False
        if not self._awaited():
            self._find_optimizers()
        awaited = self._awaited()
        if awaited and not self._last_awaited:
            gc.collect()  # One that the program has dropped may live on in a reference cycle.
            awaited = self._awaited()
        self._last_awaited = awaited
        return not awaited

    def _find_optimizers(self) -> None:
        """Add those that have not stepped yet. torch has no hook for the making of an optimizer."""
        for candidate in gc.get_objects():
            if issubclass(type(candidate), torch.optim.Optimizer):
                self._count_of(candidate)

    def _awaited(self) -> list[_Count]:
        return [count for count in self.behind() if self.busiest - count.last_seen <= _PATIENCE_STEPS]

    def behind(self) -> list[_Count]:
        """List the live optimizers that lack steps. A wrapper and what it wraps count as one."""
        done = [count.optimizer() for count in self._counts if count.steps >= self._wanted]
        behind = []
        for count in self._counts:
            optimizer = count.optimizer()
            if optimizer is None or count.steps >= self._wanted:
                continue
            if count.steps or not any(_wraps(optimizer, other) or _wraps(other, optimizer) for other in done):
                behind.append(count)
        return behind


def _outer_calls(frame: FrameType) -> list[FrameType]:
    """List the frames above this one that run the same function."""
    calls = []
    outer = frame.f_back
    while outer:
        if outer.f_code is frame.f_code:
            calls.append(outer)
        outer = outer.f_back
    return calls


def _wait_for_other_hosts() -> None:
    """Wait until all ranks have halted. One that lost its connections sooner would raise, and run its way out.

    They meet in the job's store, since a barrier could be taken for one of the program's own collectives.
    """
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return
    deadline = time.monotonic() + _SECONDS_FOR_OTHER_HOSTS
    with contextlib.suppress(RuntimeError):  # The store's own host has been stopped already.
        store = torch.distributed.distributed_c10d._get_default_store()
        halted = store.add(_HALTED_RANKS, 1)
        while halted < torch.distributed.get_world_size() and time.monotonic() < deadline:
            time.sleep(0.02)
            halted = store.add(_HALTED_RANKS, 0)


def _wraps(outer: object, inner: object, depth: int = 3) -> bool:
    """Tell whether `outer` keeps `inner` in an attribute or a list, itself or through other wrappers."""
    if inner is None or not depth:
        return False
    for value in list(getattr(outer, "__dict__", {}).values()):
        for held in value if type(value) in (list, tuple) else [value]:
            if held is inner or (issubclass(type(held), torch.optim.Optimizer) and _wraps(held, inner, depth - 1)):
                return True
    return False
