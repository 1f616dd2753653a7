"""Keep the latest GPU calls for a short while, and measure their results many at a time.

Waiting for each kernel would leave the GPU idle, and a kernel of ours for each result would double the launches.
"""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from typing import Any, Callable, Iterable, Iterator, Mapping, Sequence, Tuple

import torch
from torch import Tensor

from ...operators.calls import Arguments, by_name, tensors_in
from ..cuda_state import default_stream
from ..distinct import DistinctCall, OperatorInfo
from ..sites import CallMark

FLOATS = frozenset([torch.float16, torch.bfloat16, torch.float32, torch.float64])
# A tensor whose memory was freed has an address near zero.
_LOWEST_USUAL_ADDRESS = 1 << 40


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
        self.place, self.backward, self.is_in_optimizer = mark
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
PackedCall = Tuple[OperatorInfo, DistinctCall, Sequence[Any], Any, Tensor, CallMark, int]


def unpacked(call: PackedCall) -> HeldCall:
    operator, distinct, args, kwargs, result, mark, step = call
    return HeldCall(operator, distinct, args, kwargs, result, [result], mark, step)


class HeldCalls:
    """One batch of calls. `add` each and `measure` before a write. Then `send` the batch, and later `take` it."""

    def __init__(self) -> None:
        self.calls: list[HeldCall | PackedCall] = []
        self.held_bytes = 0
        # By storage: how many calls were held when it was last written to
        self.last_writes: dict[int, float] = {}
        self._unmeasured: list[Tensor] = []
        # By device and dtype, since one kernel can measure all of those: tensors and their peaks
        self._measured: dict[tuple[Any, Any], tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
        self._sent: list[tuple[list[Tensor], Tensor, Any]] = []

    @property
    def device(self) -> Any:
        """The device of the first call"""
        first = self.calls[0]
        return (unpacked(first) if isinstance(first, tuple) else first).distinct.device

    def note_write(self, storages: Sequence[int]) -> None:
        """Note that all calls so far may have lost their tensors in these storages."""
        self.last_writes.update(dict.fromkeys(storages, len(self.calls)))

    def add(self, call: HeldCall) -> None:
        if call.written:
            self.note_write(call.written)
        self.calls.append(call)
        self.held_bytes += call.distinct.held_bytes
        self._unmeasured += (*call.outputs, *call.differences)

    def add_packed(self, call: PackedCall, result: Tensor, held_bytes: int) -> None:
        self.calls.append(call)
        self.held_bytes += held_bytes
        self._unmeasured.append(result)

    def measure(self) -> None:
        """Launch the kernels that find the peaks of the latest results. Nothing is waited for."""
        groups: dict[tuple[Any, Any], list[Tensor]] = defaultdict(list)
        for tensor in self._unmeasured:
            groups[tensor.device, tensor.dtype].append(tensor)
        self._unmeasured = []
        for group, tensors in groups.items():
            readable = tensors
            if min(map(Tensor.data_ptr, tensors)) < _LOWEST_USUAL_ADDRESS:
                readable = [
                    tensor if tensor.numel() and has_memory(tensor) else tensor.new_zeros(1) for tensor in tensors
                ]
            measured, peaks = self._measured[group]
            with default_stream(group[0]):
                peaks += torch._foreach_norm(readable, math.inf)
            measured += tensors

    def send(self) -> None:
        """Start to copy all peaks to the host. Nothing is waited for."""
        self.measure()
        while self._measured:
            (device, _), (tensors, peaks) = self._measured.popitem()
            with default_stream(device):
                on_host = torch.stack(peaks).to("cpu", non_blocking=True)
                arrival = torch.cuda.default_stream(device).record_event() if device.type == "cuda" else None
            self._sent.append((tensors, on_host, arrival))

    def take(self, written_since: Iterable[int]) -> Iterator[HeldCall]:
        """Wait for the peaks, and yield the products, the losses and the calls that are not finite."""
        peaks: dict[int, float] = {}
        for tensors, on_host, arrival in self._sent:
            if arrival is not None:
                arrival.synchronize()
            peaks.update(zip(map(id, tensors), on_host.tolist()))
        are_all_finite = math.isfinite(sum(peaks.values()))
        self.last_writes.update(dict.fromkeys(written_since, math.inf))
        for position, call in enumerate(self.calls):
            if isinstance(call, tuple):
                if are_all_finite:
                    continue
                call = unpacked(call)
            is_wanted = call.differences or call.may_be_the_loss
            if is_wanted or not are_all_finite:
                call.peaks = [peaks[id(tensor)] for tensor in (*call.outputs, *call.differences)]
                if is_wanted or not are_finite(call.peaks):
                    call.position, call.last_writes = position, self.last_writes
                    yield call


def has_memory(tensor: Tensor) -> bool:
    """FSDP frees the memory under its tensors, and reading one of those would crash."""
    return bool(tensor.untyped_storage().nbytes()) or not tensor.numel()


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


def peak_of(tensor: Tensor) -> float:
    """Return the largest magnitude in a tensor, or NaN if it holds one. This waits for the GPU."""
    return max(-float(tensor.amin()), float(tensor.amax()))


def peaks_of(tensors: Sequence[Tensor]) -> list[float]:
    """Like `peak_of`, for many tensors with few launches."""
    peaks = [0.0] * len(tensors)
    groups: dict[object, list[int]] = defaultdict(list)
    for place, tensor in enumerate(tensors):
        if tensor.is_cuda:
            groups[tensor.device, tensor.dtype].append(place)
        else:
            peaks[place] = peak_of(tensor)
    for places in groups.values():
        norms = torch._foreach_norm([tensors[place] for place in places], math.inf)
        for place, peak in zip(places, torch.stack(norms).tolist()):
            peaks[place] = peak
    return peaks


def are_finite(peaks: Iterable[float]) -> bool:
    return all(map(math.isfinite, peaks))
