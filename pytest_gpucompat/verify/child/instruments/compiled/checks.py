"""What regions and their generated code share: the check that is under way, and the reporting of its verdicts."""

from __future__ import annotations

import contextlib
import gc
import os
import threading
import time
import weakref
from dataclasses import dataclass, field, replace
from typing import Any, Callable, Iterator, Sequence, TypeVar

import torch

from ....compiled.comparing import RegionVerdict
from ....compiled.custom_calls import CustomCall
from ....compiled.schedule import RegionSchedule
from ....compiled.snapshots import TOO_LARGE_TO_COPY, is_plain, run_apart
from ....heartbeat import padded_name
from ....operators.calls import tensors_in
from ....operators.judgements import REFERENCE_FAILED, CannotVerify, Unverified
from ....records.calls import CallRecord
from ....records.live import device_of, record_call
from ... import pace
from ...cuda_state import is_capturing
from ...recorder import Recorder, active_recorders
from ..workload_calls import compiled_graph

T = TypeVar("T")

_COMPILED = "compiled"
# A record lists only this many of a region's inputs, of which there may be thousands.
_MOST_RECORDED_INPUTS = 6
# A region with no more inputs than this is small.
_FEW_TENSORS, _FEW_ELEMENTS = 16, 1 << 24
# If a reference has made torch's cache of GPU memory grow by more, that is given back for NCCL and cuDNN to use.
_MOST_KEPT_BYTES = 1 << 30


class Work:
    """One direction of a region, or one graph of generated code, as one verification knows it."""

    def __init__(self, recorder: Recorder, name: str, args: Sequence[Any], uses_cuda_graphs: bool) -> None:
        self.pid = os.getpid()
        self.number = recorder.new_number()
        with recorder.unobserved():
            tensors = tensors_in(list(args))
            is_small = len(tensors) <= _FEW_TENSORS and sum(tensor.numel() for tensor in tensors) <= _FEW_ELEMENTS
            shown = [value for value in args if not isinstance(value, torch.nn.Parameter)]
            record = record_call(_COMPILED, name, shown[:_MOST_RECORDED_INPUTS], {})[0]
            self.record = recorder.located(replace(record, device=str(device_of(tensors, {}) or "cpu")))
        self.schedule = RegionSchedule(time.monotonic(), uses_cuda_graphs, is_small)
        self.device = torch.device(self.record.device)
        self.padded_name = padded_name(name)
        self.timer = recorder.times.timer(name, self.record.device, self.number)


class WorkByRecorder:
    """Compiled code outlives a verified test, and a fork. This gives it a new `Work` in each."""

    def __init__(self) -> None:
        self._works: weakref.WeakKeyDictionary[Recorder, Work] = weakref.WeakKeyDictionary()

    def get(self, name: str, args: Sequence[Any], uses_cuda_graphs: bool = False) -> dict[Recorder, Work]:
        works = {}
        for recorder in active_recorders:
            work = self._works.get(recorder)
            if work is None or work.pid != recorder.pid:
                work = self._works[recorder] = Work(recorder, name, args, uses_cuda_graphs)
            works[recorder] = work
        return works


@dataclass
class RegionCheck:
    """The comparison of one call's forward or backward pass. The generated code that runs in it adds what it finds."""

    is_backward: bool
    graph_verdicts: list[RegionVerdict] = field(default_factory=list)
    graph_works: list[dict[Recorder, Work]] = field(default_factory=list)
    # For `--record`: each graph's list of operators, which the region may fill with better ones
    graph_operators: list[list[CallRecord]] = field(default_factory=list)
    custom_calls: list[CustomCall] = field(default_factory=list)
    masks: list[torch.Tensor] | None = None
    draws_numbers: bool = False


class _RegionState(threading.local):
    # The region whose code is running, and the check of that call if there is one
    region: Any = None
    check: RegionCheck | None = None
    # In a trial of a cure, all code is compared, and the verdicts go here and not into the report.
    trial_verdicts: list[RegionVerdict] | None = None


this_thread = _RegionState()
_has_left_garbage = threading.Event()


@contextlib.contextmanager
def collecting() -> Iterator[list[RegionVerdict]]:
    verdicts = this_thread.trial_verdicts = []
    try:
        yield verdicts
    finally:
        this_thread.trial_verdicts = None


def is_watched() -> bool:
    """Tell whether this call is one of the program's that computes, in a step that is verified."""
    if not active_recorders or not pace.is_watching() or torch.compiler.is_compiling():
        return False
    if is_capturing():
        return False
    # DDP runs each part once on fake tensors while it compiles the next.
    return torch._guards.TracingContext.try_get() is None and torch._C._functorch.peek_interpreter_stack() is None


def wanted(works: dict[Recorder, Work]) -> dict[Recorder, Work]:
    """Leave out the verifications that do not compare work on this kind of device."""
    return {recorder: work for recorder, work in works.items() if work.device.type in recorder.options.devices}


def is_due(works: dict[Recorder, Work], numbers: tuple[Any, ...]) -> bool:
    answers = [work.schedule.is_due(numbers, time.monotonic()) for work in wanted(works).values()]
    return any(answers)


def numbers_at(args: Sequence[Any], places: Sequence[int]) -> tuple[Any, ...]:
    """Return the Python numbers and dynamic sizes among a call's arguments. Dynamo passes a float as a tensor."""
    if not places:
        return ()
    with torch._C._DisableTorchDispatch():
        return tuple(args[place].item() if isinstance(args[place], torch.Tensor) else args[place] for place in places)


def places_of_numbers(args: Sequence[Any]) -> list[int]:
    places = []
    for place, value in enumerate(args):
        is_float = isinstance(value, torch.Tensor) and is_plain(value) and value.is_cpu and value.dim() == 0
        if isinstance(value, (int, float)) or (is_float and value.dtype == torch.float64):
            places.append(place)
    return places


@contextlib.contextmanager
def own_work(works: dict[Recorder, Work]) -> Iterator[None]:
    """Run code of ours that no instrument sees, and charge its time to some work."""
    started = time.monotonic()
    try:
        with contextlib.ExitStack() as stack:
            for recorder in active_recorders:
                stack.enter_context(recorder.unobserved())
            yield
    finally:
        for work in works.values():
            work.schedule.seconds_spent += time.monotonic() - started


@contextlib.contextmanager
def untimed() -> Iterator[None]:
    """Keep the compiled code that runs inside out of the program's device time."""
    with contextlib.ExitStack() as stack:
        for recorder in active_recorders:
            stack.enter_context(recorder.times.own_work())
        yield


def attempt(work: Callable[[], T]) -> T | RegionVerdict:
    """Return the result of some work of ours, or else the reason why nothing can be verified."""
    try:
        return work()
    except CannotVerify as refusal:
        return RegionVerdict(refusal.judgement)
    except torch.cuda.OutOfMemoryError:
        return RegionVerdict(Unverified(TOO_LARGE_TO_COPY))
    except Exception as error:  # No trouble of ours may reach the program.
        return RegionVerdict(Unverified(REFERENCE_FAILED, f"{type(error).__name__}: {error}".partition("\n")[0][:200]))


def judge_apart(judge: Callable[[], RegionVerdict]) -> RegionVerdict:
    """Run a reference in a thread of its own."""
    _has_left_garbage.set()
    reserved = torch.cuda.memory_reserved() if torch.cuda.is_initialized() else None
    verdict = attempt(lambda: run_apart(lambda: attempt(judge)))
    with contextlib.suppress(RuntimeError):  # The GPU no longer answers, which the program will find by itself.
        if reserved is not None and torch.cuda.memory_reserved() - reserved > _MOST_KEPT_BYTES:
            torch.cuda.empty_cache()
    return verdict


def collect_garbage() -> None:
    """Free the program's tensors that a reference has left in cycles, if one has run since the last time."""
    if _has_left_garbage.is_set():
        _has_left_garbage.clear()
        gc.collect()


def reason_of(verdict: RegionVerdict) -> str:
    """Say why nothing was compared. It is empty if something was."""
    judgement = verdict.judgement
    if not isinstance(judgement, Unverified):
        return ""
    return f"{judgement.reason}: {judgement.detail}" if judgement.detail else judgement.reason


def is_recording() -> bool:
    return this_thread.trial_verdicts is None and any(recorder.options.record for recorder in active_recorders)


@contextlib.contextmanager
def recorded_as(operators: Sequence[CallRecord]) -> Iterator[None]:
    """For `--record`, count these operators in the place of those that generated code calls inside."""
    with contextlib.ExitStack() as stack:
        for recorder in active_recorders:
            stack.enter_context(compiled_graph(recorder, operators))
        yield


def add_to_workload(operators: Sequence[CallRecord]) -> None:
    with recorded_as(operators):
        pass


def report(works: dict[Recorder, Work], verdict: RegionVerdict) -> None:
    """Count a call as compared, wrong or unverified. A later `Unverified` does not undo an earlier comparison."""
    for recorder, work in wanted(works).items():
        recorder.report_call(work.number, work.record, verdict.judgement)
