"""Run each of the program's calls with its cheap checks.

On the CPU a result is looked at right away. On a GPU the calls are held in batches. A full batch is looked at once the
next is full too, so that the GPU has work meanwhile. All are looked at before the parameters change, and after a step.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from typing import Any, Callable, Iterable, Sequence

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ...heartbeat import CallPhase
from ...operators.calls import map_tensors
from ...operators.judging import is_unusual, unobserved
from .. import pace
from ..cuda_state import default_stream, is_capturing, is_on_default_stream
from ..distinct import DistinctCall
from ..operator_info import OperatorInfo
from ..recorder import Recorder
from ..sites import is_backward
from . import products
from .first_nan import FirstNan
from .held import (
    HeldCall,
    HeldCalls,
    alias,
    is_measurable,
    is_sound,
    is_tracked,
    main_outputs,
    outputs_to_measure,
    storage_of,
    without_graph,
    written_tensors,
)
from .peaks import peak_kernel, peak_of, peaks_of

# A batch of held calls keeps at most about this share of a GPU's memory alive.
_SHARE_OF_MEMORY = 1 / 64
# Each batch costs the host as much as fifty calls. So if a forward and backward pass fit in this share, they are one.
_SHARE_FOR_A_WHOLE_STEP = 1 / 16
# On the CPU, what a call overwrites is copied first if it is no larger, so that it can be tried in float64.
_MOST_COPIED_BYTES = 16 << 20
_LONGEST_REASON = 120
# Between a simple call's mark and the program: `run_simple`, the observer, and the dispatch mode
_OWN_FRAMES = 3
_SCALER_UPDATE = "aten._amp_update_scale_"

_checks_by_recorder: dict[Recorder, LaterChecks] = {}


def hold_region(
    recorder: Recorder,
    name: str,
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    find_node: Callable[[Sequence[Any]], Any],
) -> None:
    """Look for NaNs in the outputs of a compiled graph. If it made one, `find_node(inputs)` gives a `RegionNode`."""
    checks = _checks_by_recorder.get(recorder)
    if checks:
        with contextlib.suppress(Exception), unobserved():
            checks.hold_region(name, inputs, outputs, find_node)


class LaterChecks:
    """The cheap checks of one process. `start` it, pass each call through `run`, and `flush` it at the end."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.after_fork()

    def start(self, undo: contextlib.ExitStack) -> None:
        _checks_by_recorder[self._recorder] = self
        undo.callback(_checks_by_recorder.pop, self._recorder)
        undo.callback(peak_kernel.cache_clear)  # It keeps a little GPU memory.
        undo.callback(register_optimizer_step_pre_hook(self._before_step).remove)
        pace.step_listeners.append(self._after_step)
        undo.callback(pace.step_listeners.remove, self._after_step)

    def after_fork(self) -> None:
        self.first_nan = FirstNan(self._recorder)
        # The batch that is being filled, and the one before it
        self._held, self._sent = HeldCalls(), HeldCalls()
        # The size of a full batch, and of all batches that were sent since nothing was held
        self._most_bytes = self._sent_bytes = 0.0
        self._holds_gradients = False
        self._spot_checks = products.SpotChecks()
        self._regions: dict[str, DistinctCall] = {}
        # The backward pass runs in threads of its own.
        self._lock = threading.RLock()
        # Another thread may write to an input between a call and its check. These show whether any has written.
        self._writes_begun = self.writes_ended = 0

    def flush(self) -> None:
        with contextlib.suppress(Exception), unobserved():
            if not is_capturing():
                self._look_at_held_calls()
                self.first_nan.finish()

    def has_no_writes_since(self, writes_ended: int, own: int = 0) -> bool:
        return self._writes_begun == writes_ended + own

    def release_memory(self) -> bool:
        """Let go of the held calls, since the program is short of memory. Return whether there were any."""
        if not (self._held.calls or self._sent.calls) or is_capturing():
            return False
        with contextlib.suppress(Exception), unobserved():
            self._look_at_held_calls()
        return True

    def run(
        self, operator: OperatorInfo, distinct: DistinctCall, args: Any, kwargs: Any, run: Callable[[], object]
    ) -> object:
        """Make a call with `run`, and return its result. A graph must not be under capture."""
        __tracebackhide__ = True
        writes_ended = self.writes_ended
        offset = products.dropout_offset(operator, args, distinct.device) if operator.repeated_outputs else None
        before = args
        if operator.written:
            before = self._begin_write(operator, distinct, args)
            try:
                result = run()
            finally:
                with self._lock:
                    self.writes_ended += 1
        else:
            result = run()
        try:
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                self._check(operator, distinct, args, before, kwargs, result, writes_ended, offset)
        except Exception as error:
            self._note_trouble(distinct, error)
        return result

    def _begin_write(self, operator: OperatorInfo, distinct: DistinctCall, args: Any) -> Any:
        """Measure what a call may be about to overwrite. Return its arguments, with copies where those are cheap."""
        with self._lock:
            self._writes_begun += 1
        with contextlib.suppress(Exception), torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            if distinct.is_on_gpu and is_on_default_stream(distinct.gpu):
                is_update = not operator.is_collective and torch._C._current_autograd_node() is None
                if self._holds_gradients and is_update:
                    self._size_batches(distinct.device)
                    self._look_at_held_calls()  # The weights are about to change, and they are the products' inputs.
                else:
                    self._measure()
            is_small = not distinct.is_on_gpu and distinct.input_bytes <= _MOST_COPIED_BYTES
            if operator.is_aten and distinct.is_plain and (is_small or operator.repeated_outputs):
                copies = list(args)
                for position, _ in operator.written:
                    if position < len(args):
                        copies[position] = map_tensors(torch.clone, args[position])
                return copies
        return args

    def _check(
        self,
        operator: OperatorInfo,
        distinct: DistinctCall,
        args: Any,
        before: Any,
        kwargs: Any,
        result: Any,
        writes_ended: int,
        offset: int | None,
    ) -> None:
        outputs = outputs_to_measure(operator, distinct, args, result)
        if not (outputs or operator.written):
            return
        if operator.name == _SCALER_UPDATE:
            self._look_at_held_calls()
            self.first_nan.after_scaler_update()
            return
        repeat, differences = None, []
        if operator.repeated_outputs and outputs and distinct.may_be_repeated:
            repeat = products.run_again(operator, before, kwargs, distinct.device, offset)
            if repeat is not None and self.has_no_writes_since(writes_ended, own=bool(operator.written)):
                differences = list(map(torch.sub, main_outputs(operator, repeat), outputs))
        may_be_the_loss = bool(outputs) and not outputs[0].ndim and is_tracked(args)

        is_outlier = False
        if not distinct.is_on_gpu and is_sound(outputs, differences):
            if differences:
                peak = max(map(peak_of, outputs))
                is_outlier = products.has_jumped(distinct, peak)
                is_outlier = is_outlier or products.fails_checksum(operator, distinct, before, outputs[0], peak)
            if may_be_the_loss:
                self.first_nan.note_finite_loss()
            if not is_outlier:
                return

        if outputs and outputs[0] is result:
            result = result.data
            outputs = [result]
        elif operator.is_foreach and result is None:
            outputs = without_graph(outputs)
        else:
            result, outputs = alias(result), alias(outputs)
        kept = dict(zip(kwargs, without_graph(kwargs.values()))) if kwargs else kwargs
        mark = self._recorder.sites.mark()
        held = HeldCall(operator, distinct, without_graph(before), kept, result, outputs, mark, self._recorder.step)
        if may_be_the_loss:
            held.may_be_the_loss = True
        if differences:
            held.repeat, held.differences, held.is_outlier = repeat, differences, is_outlier
        if operator.written:
            written = written_tensors(operator, args, kwargs)
            held.written, held.has_copies = list(map(storage_of, written)), before is not args
            held.updates_parameters = bool(written) and written[0].requires_grad and not torch.is_grad_enabled()
        self._hold(held)
        # A result of one number may be the loss.
        is_one_new_tensor = type(result) is torch.Tensor and bool(outputs) and result.ndim > 0
        if is_one_new_tensor and distinct.held_bytes and not operator.written and offset is None:
            distinct.is_simple = True

    def run_simple(
        self, operator: OperatorInfo, distinct: DistinctCall, args: Any, kwargs: Any, run: Callable[[], Any]
    ) -> object:
        """Do what `run` would, with less work, for a call that `is_simple`, as most are.

        `args` must keep no autograd graph alive, and no dispatch mode may be set.
        """
        __tracebackhide__ = True
        writes_ended = self.writes_ended
        result = run()
        try:
            output, recorder = result.data, self._recorder
            mark = recorder.sites.mark(_OWN_FRAMES)
            repeat = difference = None
            if operator.repeated_outputs and distinct.may_be_repeated:
                repeat = operator.kernel(*args, **kwargs)
                if self.has_no_writes_since(writes_ended):
                    difference = torch.sub(repeat, output)
                    self._holds_gradients = self._holds_gradients or is_backward(mark)
            call = operator, distinct, args, kwargs, output, mark, recorder.step, repeat, difference
            with self._lock:
                if self._held.add_packed(call, self._most_bytes):
                    self._send_batch()
        except Exception as error:
            self._note_trouble(distinct, error)
        return result

    def _hold(self, held: HeldCall) -> None:
        distinct = held.distinct
        # Another stream's memory is not held: it may belong to a CUDA graph's pool, which counts its tensors.
        if not (held.outputs and distinct.is_on_gpu and is_on_default_stream(distinct.gpu)):
            with self._lock:
                if held.differences or not distinct.is_on_gpu:
                    held.peaks = peaks_of([*held.outputs, *held.differences])
                    self._look_at(held)
                if self._held.calls or self._sent.calls:
                    self._held.note_write(held.written)
            return
        if not distinct.held_bytes:
            copies = 3 if held.differences else 1
            output_bytes = copies * sum(output.nbytes for output in held.outputs)
            # Most inputs are the results of the calls before, and have been counted with those.
            distinct.held_bytes = 1 + max(distinct.input_bytes, output_bytes)
        self._most_bytes = self._most_bytes or _SHARE_OF_MEMORY * _memory_of(distinct.device)
        if held.differences and is_backward(held.mark):
            self._holds_gradients = True
        with self._lock:
            if self._held.add(held, self._most_bytes):
                self._send_batch()

    def hold_region(
        self, name: str, inputs: Sequence[Any], outputs: Sequence[Any], find_node: Callable[[Sequence[Any]], Any]
    ) -> None:
        outputs = [output for output in outputs if is_measurable(output) and not is_unusual(output)]
        outputs = [output for output in outputs if output.device.type in self._recorder.options.devices]
        if not outputs or is_capturing():
            return
        if name not in self._regions:
            self._regions[name] = DistinctCall(self._recorder.new_number(), outputs[0].device)
            self._regions[name].input_bytes = sum(tensor.nbytes for tensor in filter(is_measurable, inputs))
        mark, step = self._recorder.sites.mark(), self._recorder.step
        held = HeldCall(None, self._regions[name], alias(list(inputs)), {}, None, alias(outputs), mark, step)
        held.name, held.find_node = name, find_node
        held.may_be_the_loss = not outputs[0].ndim and outputs[0].requires_grad
        self._hold(held)
        self._measure()  # Compiled code overwrites its buffers unseen.

    def _measure(self) -> None:
        with self._lock:
            try:
                self._held.measure()
            except Exception:  # Some of the calls will never have their peaks.
                self._held, self._sent = HeldCalls(), HeldCalls()
                raise

    def _send_batch(self) -> None:
        """Start a new batch, and look at the one before the last."""
        earlier, latest = self._sent, self._held
        self._sent, self._held = HeldCalls(), HeldCalls()
        latest.send()
        self._sent = latest
        self._most_bytes = _SHARE_OF_MEMORY * _memory_of(latest.device)
        self._sent_bytes += latest.held_bytes
        self._look_at_batch(earlier, latest.last_writes)

    def _size_batches(self, device: Any) -> None:
        """Let the next step's passes be one batch, if those that have just ended were small enough."""
        limit = _SHARE_FOR_A_WHOLE_STEP * _memory_of(device)
        if self._sent_bytes + self._held.held_bytes <= limit:
            self._most_bytes = limit

    def _look_at_held_calls(self) -> None:
        with self._lock:
            self._holds_gradients = False
            self._sent_bytes = 0
            earlier, latest = self._sent, self._held
            if earlier.calls or latest.calls:
                self._sent, self._held = HeldCalls(), HeldCalls()
                latest.measure()
                self._look_at_batch(earlier, latest.last_writes)
                self._look_at_batch(latest, ())

    def _look_at_batch(self, batch: HeldCalls, written_since: Iterable[int]) -> None:
        if not batch.calls:
            return
        # This is where a kernel that hangs will hold the process.
        self._recorder.heartbeat.enter(CallPhase.REPEATED_CALL)
        try:
            with default_stream(batch.device):
                for call in batch.take(written_since):
                    self._look_at(call)
        finally:
            self._recorder.heartbeat.enter(CallPhase.IDLE)

    def _look_at(self, held: HeldCall) -> None:
        distinct = held.distinct
        try:
            if held.differences and any(held.peaks[len(held.outputs) :]):
                products.check_differences(self._recorder, held)
            elif held.differences:
                distinct.identical_repeats += 1
                has_jumped = held.is_outlier or products.has_jumped(distinct, max(held.peaks))
                if has_jumped or (distinct.is_on_gpu and self._spot_checks.finds_fault(held)):
                    products.check_outlier(self._recorder, held)
                if not held.may_be_the_loss:
                    return
                # The difference was taken at once, so any NaN in the result was written there later.
                held.peaks = [0.0] * len(held.peaks)
            self.first_nan.look_at(held)
        except Exception as error:
            self._note_trouble(distinct, error)

    def _note_trouble(self, distinct: DistinctCall, error: Exception) -> None:
        """No error of ours may reach the program, but the report must say that a check was not made."""
        distinct.troubles += 1
        reason = f"{type(error).__name__}: {error}".partition("\n")[0][:_LONGEST_REASON]
        self._recorder.report_unseen("some later calls", f"their check failed: {reason}")

    def _before_step(self, optimizer: Any, *hook_arguments: object) -> None:
        if torch.compiler.is_compiling():
            return
        is_first_step = not self.first_nan.knows(optimizer)
        if not (is_first_step or self._holds_gradients) or is_capturing():
            return
        with contextlib.suppress(Exception), unobserved():
            if is_first_step:
                self.first_nan.before_first_step(optimizer)
            self._measure()  # The GPU can do this while the optimizer prepares its first write, which waits for it.

    def _after_step(self, step: pace.FinishedStep) -> None:
        if step.recorder is not self._recorder or step.optimizer is None or is_capturing():
            return
        if not step.was_watched:
            self.first_nan.after_unwatched_step(step)
            return
        with unobserved(), self._lock:
            self._look_at_held_calls()
            self.first_nan.after_watched_step(step.optimizer, step.number)


@functools.lru_cache(maxsize=None)
def _memory_of(device: Any) -> float:
    return float(torch.cuda.get_device_properties(device).total_memory)
