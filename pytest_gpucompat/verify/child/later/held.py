"""Keep the latest GPU calls for a short while, and measure their results many at a time.

Waiting for each kernel would leave the GPU idle, and a kernel of ours for each result would double the launches.

The functions here tell which of a call's tensors are kept and measured.
"""

from __future__ import annotations

import copy
import math
from typing import Any, Callable, Iterable, Iterator, Mapping, Sequence, Tuple

import torch
from torch import Tensor

from ...operators.calls import Arguments, by_name, tensors_in
from ...operators.judging import is_unusual
from ..distinct import DistinctCall
from ..operator_info import OperatorInfo
from ..sites import CallMark
from .peaks import PendingPeaks, are_finite, has_memory, peak_of

FLOATS = frozenset([torch.float16, torch.bfloat16, torch.float32, torch.float64])
_MOST_CALLS = 1024


class HeldCall:
    """A call that has been made, with aliases of its tensors. Those keep memory alive, but no autograd graph.

    What most calls lack is left to the class.
    """

    # The storages that it wrote to, and whether `args` has copies from before that
    written: Sequence[int] = ()
    has_copies = False
    # For a product: the result of running it again, and how each output differs from that
    repeat: Any = None
    differences: Sequence[Tensor] = ()
    is_outlier = False
    # Its result is one number that autograd tracks, as a loss is.
    may_be_the_loss = False
    updates_parameters = False
    # For a compiled region
    name = ""
    find_node: Callable[[Sequence[Any]], Any] | None = None
    # Filled in later: the largest magnitude in each output and then in each difference
    peaks: Sequence[float] = ()
    # Its place among the held calls, and by storage the place of the last call that wrote to it
    position = 0
    last_writes: Mapping[int, float] = {}

    def __init__(
        self,
        operator: OperatorInfo | None,
        distinct: DistinctCall,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        result: Any,
        outputs: list[Tensor],
        mark: CallMark,
        step: int,
    ) -> None:
        # None for a compiled region
        self.operator = operator
        self.distinct = distinct
        self.args = args
        self.kwargs = kwargs
        self.result = result
        # The results that are measured
        self.outputs = outputs
        self.mark = mark
        self.step = step

    def changed(self, **attributes: object) -> HeldCall:
        other = copy.copy(self)
        vars(other).update(attributes)
        return other

    @property
    def arguments(self) -> Arguments:
        assert self.operator is not None
        return by_name(self.operator.overload, self.args, self.kwargs)

    def is_unchanged(self, tensor: Tensor) -> bool:
        """Tell whether a tensor still holds what it did just after this call, as far as the dispatcher shows."""
        return has_memory(tensor) and self.last_writes.get(storage_of(tensor), 0) <= self.position

    def has_its_inputs(self) -> bool:
        """Tell whether the call could be made again."""
        for tensor in tensors_in([self.args, {**self.kwargs, "out": None}]):
            if not self.is_unchanged(tensor) or storage_of(tensor) in self.written:
                return False
        return True


# Most calls have one result, which is finite, and are never looked at. Until then they stay in this cheaper form:
# the operator, the distinct call, the arguments, the keyword arguments, the result, the mark and the step.
# A product also has its repeat and the difference between the two.
PackedCall = Tuple[OperatorInfo, DistinctCall, Sequence[Any], Any, Tensor, CallMark, int, Any, Any]


def _unpacked(call: PackedCall) -> HeldCall:
    operator, distinct, args, kwargs, result, mark, step, repeat, difference = call
    held = HeldCall(operator, distinct, args, kwargs, result, [result], mark, step)
    if difference is not None:
        held.repeat, held.differences = repeat, [difference]
    return held


class HeldCalls:
    """One batch of calls. `add` each, and `measure` before a write and at the end. Then `take` the batch.

    If other calls come before that, `send` it first.
    """

    def __init__(self) -> None:
        self.calls: list[HeldCall | PackedCall] = []
        self.held_bytes = 0
        # By storage: how many calls were held when it was last written to
        self.last_writes: dict[int, float] = {}
        self._unmeasured: list[Tensor] = []
        self._peaks = PendingPeaks()

    @property
    def device(self) -> Any:
        """The device of the first call"""
        first = self.calls[0]
        return (_unpacked(first) if isinstance(first, tuple) else first).distinct.device

    def note_write(self, storages: Sequence[int]) -> None:
        """Note that all calls so far may have lost their tensors in these storages."""
        self.last_writes.update(dict.fromkeys(storages, len(self.calls)))

    def add(self, call: HeldCall, most_bytes: float) -> bool:
        """Add a call, and tell whether the batch is full."""
        if call.written:
            self.note_write(call.written)
        self.calls.append(call)
        self.held_bytes += call.distinct.held_bytes
        self._unmeasured += (*call.outputs, *call.differences)
        return self.held_bytes > most_bytes or len(self.calls) > _MOST_CALLS

    def add_packed(self, call: PackedCall, most_bytes: float) -> bool:
        """Like `add`, for the cheaper form."""
        _, distinct, _, _, result, _, _, _, difference = call
        self.calls.append(call)
        self.held_bytes += distinct.held_bytes
        self._unmeasured.append(result)
        if difference is not None:
            self._unmeasured.append(difference)
        return self.held_bytes > most_bytes or len(self.calls) > _MOST_CALLS

    def measure(self) -> None:
        """Launch the kernels that find the peaks of the latest results. Nothing is waited for."""
        tensors, self._unmeasured = self._unmeasured, []
        self._peaks.launch(tensors)

    def send(self) -> None:
        """Start to copy all peaks to the host. Nothing is waited for."""
        self.measure()
        self._peaks.send()

    def take(self, written_since: Iterable[int]) -> Iterator[HeldCall]:
        """Wait for the peaks, and yield the products, the losses and the calls that are not finite."""
        peaks = self._peaks.wait()
        are_all_finite = math.isfinite(sum(peaks))
        self.last_writes.update(dict.fromkeys(written_since, math.inf))
        end = 0  # Of the peaks of the calls so far
        for position, call in enumerate(self.calls):
            if isinstance(call, tuple):
                is_product = call[-1] is not None
                if are_all_finite and not is_product:
                    end += 1
                    continue
                call = _unpacked(call)
            start, end = end, end + len(call.outputs) + len(call.differences)
            call.peaks = peaks[start:end]
            if call.differences or call.may_be_the_loss or not (are_all_finite or are_finite(call.peaks)):
                call.position, call.last_writes = position, self.last_writes
                yield call


def storage_of(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def is_measurable(value: object) -> bool:
    if not isinstance(value, Tensor) or value.dtype not in FLOATS:
        return False
    return value.layout is torch.strided and not value.is_nested and value.numel() > 0


def alias(value: Any) -> Any:
    """Return a value with new tensor objects on the same memory."""
    if isinstance(value, Tensor):
        return value.data
    if type(value) in (list, tuple):
        return [member.data if isinstance(member, Tensor) else member for member in value]
    return value


def without_graph(values: Iterable[Any]) -> list[Any]:
    """Copy a list of arguments, with aliases of the tensors that would keep an autograd graph alive."""
    kept = []
    for value in values:
        if type(value) is list:
            kept.append(without_graph(value))
        elif getattr(value, "requires_grad", False):
            kept.append(value.data)
        else:
            kept.append(value)
    return kept


def main_outputs(operator: OperatorInfo, result: Any) -> list[Tensor]:
    """List the results that hold numbers. Attention's later results are seeds and padded statistics."""
    if isinstance(result, Tensor):
        return [result] if is_measurable(result) else []
    if not isinstance(result, (list, tuple)):
        return []
    return [output for output in result[: operator.repeated_outputs or None] if is_measurable(output)]


def outputs_to_measure(operator: OperatorInfo, distinct: DistinctCall, args: Any, result: Any) -> list[Tensor]:
    """List the results to measure. A foreach call returns nothing, and writes to its first list."""
    if not (operator.is_measured and distinct.is_plain):
        return []
    if result is None and operator.is_foreach:
        result = args[0]
    outputs = main_outputs(operator, result)
    if distinct.is_on_gpu and operator.may_wait:  # A copy to the host may not have arrived yet.
        return [output for output in outputs if output.is_cuda and not is_unusual(output)]
    return outputs


def written_tensors(operator: OperatorInfo, args: Any, kwargs: Any) -> list[Tensor]:
    tensors: list[Tensor] = []
    for position, name in operator.written:
        value = args[position] if position < len(args) else kwargs.get(name)
        tensors += value if operator.is_foreach and type(value) is list else tensors_in(value)
    return [tensor for tensor in tensors if tensor.layout is torch.strided]


def is_tracked(args: Any) -> bool:
    """Tell whether autograd records a call."""
    return bool(torch.is_grad_enabled()) and any(tensor.requires_grad for tensor in tensors_in(args))


def is_sound(outputs: list[Tensor], differences: list[Tensor]) -> bool:
    """Tell whether results on the CPU are finite, and equal to their repeats."""
    if differences:
        return not any(map(peak_of, differences))
    return all(math.isfinite(output.sum()) or math.isfinite(peak_of(output)) for output in outputs)
