"""The calls that have been judged already: nearly all take a short way, and a few are compared with float64 again."""

from __future__ import annotations

import contextlib
import functools
import time
from operator import attrgetter
from typing import Any, Callable, Hashable, Mapping, Sequence

import torch
from torch import Tensor
from torch._C import _len_torch_dispatch_stack as _count_modes
from torch.nn import Parameter

from ...heartbeat import CallPhase, Heartbeat
from ...judging import capture_call, examine
from ...operators.calls import tensors_in
from ...operators.judgements import Matched, Mismatched
from ...operators.judging import Captured
from ...records.live import record_operator
from ..cuda_state import is_on_default_stream
from ..distinct import DistinctCall
from ..operator_info import OperatorInfo
from ..patches.dispatch_mode import Observer
from ..recorder import Recorder
from .blame import is_overflow, report_mismatch
from .instrument import LaterChecks

_PLAIN_TYPES = frozenset(
    [type(None), bool, int, float, str, torch.dtype, torch.device, torch.layout, torch.memory_format]
)
_PLAIN_TENSORS = frozenset([Tensor, Parameter])
_SHAPE_AND_KIND = attrgetter("shape", "dtype", "is_cuda")
_CURRENT_GPU = torch.device("cuda")
# Scalars and sizes may keep changing.
_MOST_KEYS = 50_000
# A write of the heartbeat costs as much as a kernel's launch, so most calls do without.
_CALLS_BETWEEN_HEARTBEATS = 256
# A larger call on the CPU may take long, which the heartbeat must show.
_MOST_BYTES_ON_THE_CPU = 1 << 20

# What rechecks may take: this share of the program's time, or under `--overhead` this share of what that allows.
_SHARE_OF_TIME = 0.03
_SHARE_OF_OVERHEAD = 0.2
# A run on the CPU is short and is made for its checks, so those get this much time from the start.
_SECONDS_IN_ADVANCE_ON_THE_CPU = 10.0
_FEWEST_CALLS_TO_POSTPONE = 32
_LONGEST_INTERVAL = 1 << 14


class KnownCalls:
    """The short way for the calls of a GPU run that have been judged already, which is nearly all of them.

    It is an observer that passes each call on to `observe_fully`, until that has given it to `add`.

    In a step that is bound by its launches, each microsecond that a call spends here adds 4% to the step's time. This
    way avoids `id`, which runs Python code once a library such as filelock has installed an audit hook.
    """

    def __init__(
        self,
        recorder: Recorder,
        later: LaterChecks,
        rechecks: Rechecks,
        observe_fully: Observer,
        report_error: Callable[[OperatorInfo, Any, Any, Exception], None],
    ) -> None:
        self._recorder = recorder
        self._later = later
        self._rechecks = rechecks
        self._observe_fully = observe_fully
        self._report_error = report_error
        self._calls: dict[Hashable, DistinctCall] = {}
        self._count = 0
        # The recorder's, kept at hand from the first known call on
        self._heartbeat: Heartbeat

    def forget_all(self) -> None:
        self._calls.clear()

    def add(self, operator: OperatorInfo, distinct: DistinctCall, args: Any, kwargs: Any) -> None:
        """Let calls that are just like this one take the short way, if they return at once and need no judging."""
        if not (operator.is_aten and distinct.is_plain) or (distinct.is_compared and not distinct.is_settled):
            return
        if distinct.is_on_gpu:
            if operator.may_wait and not _stays_on_its_gpu(operator, distinct, args, kwargs):
                return
        elif distinct.is_compared or distinct.input_bytes > _MOST_BYTES_ON_THE_CPU:
            return
        key = _exact_key(operator, args, kwargs, [])
        if key is not None and kwargs.get("device") != _CURRENT_GPU and all(map(_fits_the_key, tensors_in(args))):
            if len(self._calls) >= _MOST_KEYS:
                self.forget_all()
            self._calls[key] = distinct
            self._heartbeat = self._recorder.heartbeat

    def observe(self, operator: OperatorInfo, args: Any, kwargs: Any, run: Callable[[], object]) -> object:
        __tracebackhide__ = True
        aliases: list[Any] = []
        distinct = self._calls.get(_exact_key(operator, args, kwargs, aliases)) if self._calls else None
        if (
            distinct is None
            or (distinct.count + 1 >= distinct.next_recheck and self._rechecks.is_due(distinct, distinct.count + 1))
            or (distinct.is_on_gpu and not is_on_default_stream(distinct.gpu))  # A graph may be under capture.
        ):
            return self._observe_fully(operator, args, kwargs, run)

        distinct.count += 1
        self._heartbeat.count(distinct.gpu, operator.padded_name)
        self._count += 1
        if not self._count % _CALLS_BETWEEN_HEARTBEATS:
            self._heartbeat.enter(CallPhase.IDLE)
        try:
            timer = distinct.timer
            assert timer is not None
            if not timer.count_only():
                run = functools.partial(timer.run, run)
            if distinct.is_simple and not _count_modes():
                return self._later.run_simple(operator, distinct, aliases, kwargs, run)
            self._recorder.sites.note_new_nodes()
            if not distinct.is_compared:
                return run()
            return self._later.run(operator, distinct, args, kwargs, run)
        except Exception as error:
            self._report_error(operator, args, kwargs, error)
            raise


class Rechecks:
    """Compares a call with float64 again, at growing intervals, as far as a share of the program's time pays for it.

    Ask whether a call `is_due`, and if so make the call through `run`.
    """

    def __init__(self, recorder: Recorder, later: LaterChecks) -> None:
        self._recorder = recorder
        self._later = later
        overhead = recorder.options.overhead
        self._share = _SHARE_OF_OVERHEAD * overhead / 100 if overhead else _SHARE_OF_TIME
        self._advance = 0.0 if overhead else _SECONDS_IN_ADVANCE_ON_THE_CPU
        self.after_fork()

    def after_fork(self) -> None:
        self._started_at: float | None = None
        self._spent = 0.0

    def is_due(self, distinct: DistinctCall, count: int) -> bool:
        """Tell whether a call's occurrence is to be compared. If there is no time for that now, it is put off."""
        if count < distinct.next_recheck:
            return False
        if self._can_afford(distinct):
            return True
        distinct.next_recheck = count + max(count // 8, _FEWEST_CALLS_TO_POSTPONE)
        return False

    def _can_afford(self, distinct: DistinctCall) -> bool:
        now = time.perf_counter()
        self._started_at = self._started_at or now
        advance = 0.0 if distinct.is_on_gpu else self._advance
        return self._spent + distinct.seconds_to_compare <= self._share * (now - self._started_at) + advance

    def run(
        self, operator: OperatorInfo, distinct: DistinctCall, args: Any, kwargs: Any, run: Callable[[], object]
    ) -> object:
        __tracebackhide__ = True
        recorder, started = self._recorder, time.perf_counter()
        distinct.next_recheck = distinct.count + min(distinct.count, _LONGEST_INTERVAL)
        writes_ended = self._later.writes_ended
        captured = None
        with recorder.unobserved(), contextlib.suppress(Exception):  # No trouble of ours may reach the program.
            call, tensors = record_operator(operator.overload, args, kwargs)
            captured = capture_call(call, tensors)
        result = run()
        if isinstance(captured, Captured) and not distinct.is_wrong:
            with recorder.unobserved(), contextlib.suppress(Exception):
                judgement = examine(captured, result, may_try=False).judgement
                is_undisturbed = self._later.has_no_writes_since(writes_ended, own=bool(operator.written))
                if isinstance(judgement, Mismatched) and is_undisturbed:
                    self._report(distinct, recorder.located(call), captured, judgement)
        distinct.seconds_to_compare = time.perf_counter() - started
        self._spent += distinct.seconds_to_compare
        return result

    def _report(self, distinct: DistinctCall, call: Any, captured: Captured, mismatch: Mismatched) -> None:
        if is_overflow(captured, mismatch, is_backward=bool(call.site.backward)):
            return
        again = captured.repeat()
        repeats = isinstance(again, Mismatched) if isinstance(again, (Matched, Mismatched)) else None
        report_mismatch(self._recorder, distinct, call, captured, mismatch, repeats)


def _stays_on_its_gpu(operator: OperatorInfo, distinct: DistinctCall, args: Any, kwargs: Any) -> bool:
    """Tell whether a copy is only a conversion, for which the host does not wait."""
    if operator.name not in ("aten._to_copy", "aten.copy_") or kwargs.get("device") not in (None, distinct.device):
        return False
    return all(value.device == distinct.device for value in args if isinstance(value, Tensor))


def _fits_the_key(tensor: Tensor) -> bool:
    """The key does not tell a complex tensor from its conjugate, nor a wholly expanded one from a sparse one."""
    return not tensor.is_complex() and (not tensor.ndim or any(tensor.stride()))


def _exact_key(operator: OperatorInfo, args: Sequence[Any], kwargs: Mapping[str, Any], aliases: list[Any]) -> Hashable:
    """Return a key like `CallKey`, in a third of the time. None if there is none.

    In the same pass, `aliases` is filled with what `without_graph(args)` would give, except in a foreach call.
    """
    if not operator.is_aten:
        return None
    parts: list[Any] = [operator]
    try:
        _add_to_key(_shortened(args, parts) if operator.is_foreach else args, parts, aliases)
    except (TypeError, RuntimeError):  # It has another type, or is nested or sparse.
        return None
    if kwargs:
        if not _PLAIN_TYPES.issuperset(map(type, kwargs.values())):
            return None
        parts += kwargs.items()
    if operator.reads_settings:
        for read in _setting_readers():
            parts.append(read())
    return tuple(parts)


def _add_to_key(values: Sequence[Any], parts: list[Any], aliases: list[Any]) -> None:
    for value in values:
        kind = type(value)
        if kind is Tensor or kind is Parameter:
            parts += (value.shape, value.stride(), value.dtype, value.get_device(), value.storage_offset() & 15)
            if value.requires_grad:
                value = value.data
        elif kind in _PLAIN_TYPES:
            parts += (kind, value)
        elif kind is not list:
            raise TypeError(kind)
        elif value and type(value[0]) is int:
            parts.append(tuple(value))
        else:
            parts += (list, len(value))
            members, value = value, []
            _add_to_key(members, parts, value)
        aliases.append(value)


def _shortened(args: Sequence[Any], parts: list[Any]) -> list[Any]:
    """Describe the members of a foreach call's first list, and return the arguments with one member for each list.

    Its later lists have the shapes of the first. Its lists of scalars drift, and are not told apart.
    """
    members = args[0] if type(args[0]) is list else []
    if not _PLAIN_TENSORS.issuperset(map(type, members)):
        raise TypeError(members)
    for read in (_SHAPE_AND_KIND, Tensor.stride, Tensor.storage_offset):
        parts += map(read, members)
    shortened = []
    for value in args:
        if type(value) is list:
            value = value[:1] if value and isinstance(value[0], Tensor) else len(value)
        shortened.append(value)
    return shortened


@functools.lru_cache(maxsize=None)
def _setting_readers() -> list[Callable[[], Hashable]]:
    """Return the functions behind `current_settings`, which are much faster than torch.backends' attributes."""
    names = ["cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic", "cublas_allow_fp16_accumulation"]
    names += [f"cublas_allow_{dtype}_reduced_precision_reduction" for dtype in ("fp16", "bf16")]
    readers = [getattr(torch._C, f"_get_{name}") for name in names if hasattr(torch._C, f"_get_{name}")]
    if not hasattr(torch.backends.cudnn, "conv"):  # Before torch 2.9
        return [*readers, torch._C._get_cublas_allow_tf32, torch._C._get_cudnn_allow_tf32]
    for kind in ("matmul", "conv"):
        readers.append(functools.partial(torch._C._get_fp32_precision_getter, "cuda", kind))
    return readers
