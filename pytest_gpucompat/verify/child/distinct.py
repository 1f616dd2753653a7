"""Tell which calls of an operator, launches of a kernel or calls of a function are new enough to be compared."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Callable, Hashable, Mapping, Sequence

import torch
from torch import Tensor

from ..events import CallsCounted
from ..heartbeat import padded_name
from ..records.calls import Settings
from ..records.live import current_settings, device_of
from .device_time import WorkTimer
from .operator_info import OperatorInfo
from .recorder import Recorder

# Kernels have paths of their own for these factors and exponents.
_SPECIAL = frozenset([0, 1, -1, 2, -2, 3, 0.5, -0.5, math.inf, -math.inf])
_OPTION_TYPES = frozenset([type(None), bool, str, torch.dtype, torch.device, torch.layout, torch.memory_format])

# A learning rate or an offset may differ in every step, so each kind of call gets only so many values of them.
_MOST_SCALARS, _MOST_INTEGERS = 3, 32
# Sizes and offsets may differ in every step, so only so many forms of each kind of `RepeatedWork` are compared.
_MOST_FORMS = 8
# Shapes that follow the data never run out, and each one takes memory here and room in the run's folder.
_MOST_DISTINCT_CALLS = 50_000

# A call that gave only zeros or overflows is judged again at its 2nd, 4th, ... occurrence, up to this one.
_LAST_RETRY = 1024
# A call that has matched is compared again at this occurrence, and then at twice the distance each time.
_FIRST_RECHECK = 8
# After this many errors in our own checks of a call, it is no longer repeated.
_MOST_TROUBLES = 3


class CallKey:
    """What makes a call of an operator new: its shapes, dtypes, strides, options and settings.

    The numbers that may drift from step to step are set apart. One is made for every call, so it is a cheap key and no
    record.
    """

    __slots__ = ("integers", "kind", "scalars", "tensors")

    def __init__(self, operator: OperatorInfo, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        self.tensors: list[Tensor] = []
        self.scalars: list[complex] = []
        self.integers: list[int] = []
        parts: list[Hashable] = [operator]
        for position, value in enumerate(args):
            if isinstance(value, Tensor):  # The usual case, without a call
                self.tensors.append(value)
                parts.append(_layout(value))
            else:
                parts.append(self._part(value, position in operator.values))
        for name, value in kwargs.items():
            parts.append((name, self._part(value, name in operator.values)))
        if operator.reads_settings:
            parts += current_settings().values()
        self.kind: Hashable = tuple(parts)

    def _part(self, value: Any, is_value: bool) -> Hashable:
        if type(value) in _OPTION_TYPES:
            return value
        if isinstance(value, int) and not is_value:
            self.integers.append(value)
        elif isinstance(value, (int, float, complex)):
            if value in _SPECIAL:
                return repr(value)
            self.scalars.append(value if value == value else math.inf)  # No NaN equals another.
        elif isinstance(value, (list, tuple)):
            if is_value and value and isinstance(value[0], (int, float)):  # One for each tensor of a foreach call.
                return len(value)
            return tuple([self._part(member, is_value) for member in value])
        elif isinstance(value, Tensor):
            self.tensors.append(value)
            return _layout(value)
        return id(type(value))


def _layout(tensor: Tensor) -> Hashable:
    if tensor.is_nested:
        return "nested", tensor.dim(), tensor.numel(), tensor.dtype, tensor.device
    if tensor.layout is not torch.strided:
        return tensor.layout, tensor.shape, tensor.dtype, tensor.device
    offset = tensor.storage_offset()
    is_aligned = not offset or offset * tensor.element_size() % 16 == 0
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, is_aligned, tensor.is_conj()


class DistinctCall:
    """What is known so far of the calls that share a key."""

    def __init__(self, number: int, device: Any) -> None:
        self.number = number
        # None for a device other than the CPU or a CUDA GPU
        self.device = device
        self.is_on_gpu = device is not None and device.type == "cuda"
        self.gpu: int | None = device.index if self.is_on_gpu else None
        # Whether the calls on that kind of device were asked for
        self.is_compared = False
        self.timer: WorkTimer | None = None
        self.settings: Settings | None = None
        # Whether all its inputs are dense tensors with values, and how large they are
        self.is_plain = True
        self.input_bytes = 0
        self.count = 0
        # On a GPU, it has one new result and writes to nothing else, so that it can be held with little work.
        self.is_simple = False

        # How often it has been made without a final judgement
        self.attempts = 0
        self.is_settled = False
        # It has matched on made-up inputs, which need not be tried again.
        self.passed_a_trial = False
        self.is_wrong = False

        # The occurrence from which it is to be compared again, once it has matched
        self.next_recheck: float = math.inf
        self.seconds_to_compare = 0.0
        self.held_bytes = 0
        self.troubles = 0
        self.identical_repeats = 0
        # The difference between two runs, as a share of the largest value, up to which there is no suspicion
        self.tolerance = 0.0
        self.checksum_tolerance = 0.0
        self.highest_peak = 0.0
        self.non_finite_results = 0
        # It has made a NaN or an infinity in a step that left the parameters finite.
        self.makes_harmless_values = False
        self.mask_origin: object = None

    @property
    def may_be_repeated(self) -> bool:
        return not self.is_wrong and self.troubles < _MOST_TROUBLES

    def note_match(self) -> None:
        self.next_recheck = max(_FIRST_RECHECK, 2 * self.count)


class DistinctCalls:
    """The distinct operator calls of one process. `count` every call; it says which of them are to be judged."""

    def __init__(self, new_number: Callable[[], int]) -> None:
        self._new_number = new_number
        # By kind, then by integers, then by scalars
        self._kinds: dict[Hashable, dict[Hashable, dict[Hashable, DistinctCall]]] = {}
        self._calls: list[DistinctCall] = []
        # Past the limit, by operator and device: one entry for all further shapes
        self._others: dict[Hashable, DistinctCall] = {}

    @property
    def is_full(self) -> bool:
        return len(self._calls) >= _MOST_DISTINCT_CALLS

    def count(self, operator: OperatorInfo, key: CallKey, kwargs: Mapping[str, object]) -> tuple[DistinctCall, bool]:
        """Count a call. Return its entry, and whether it is to be judged now."""
        call, is_own_entry = self._entry(operator, key, kwargs)
        call.count += 1
        if call.is_settled or not is_own_entry:
            return call, False
        call.attempts += 1
        is_power_of_two = call.attempts & (call.attempts - 1) == 0
        return call, is_power_of_two and call.attempts <= _LAST_RETRY

    def counts(self) -> dict[int, int]:
        """Return how often each call was made, by its number."""
        return {call.number: call.count for call in self._calls if call.is_compared}

    def _entry(self, operator: OperatorInfo, key: CallKey, kwargs: Mapping[str, Any]) -> tuple[DistinctCall, bool]:
        """Find or make a call's entry. Past the limits, return one that it shares with other calls, and False."""
        kind = key.kind
        if "device" in kwargs:  # "cuda" stands for whichever GPU is the current one.
            kind = kind, device_of(key.tensors, kwargs)
        integers, scalars = tuple(key.integers), tuple(key.scalars)
        by_integers = self._kinds.get(kind)
        if by_integers is None:
            if self.is_full:
                return self._shared_entry(operator, key, kwargs), False
            by_integers = self._kinds[kind] = {}
        by_scalars = by_integers.get(integers)
        if by_scalars is None:
            if len(by_integers) >= _MOST_INTEGERS:
                by_scalars = next(iter(by_integers.values()))
                return next(iter(by_scalars.values())), False
            by_scalars = by_integers[integers] = {}
        if scalars not in by_scalars:
            if len(by_scalars) >= _MOST_SCALARS:
                return next(iter(by_scalars.values())), False
            by_scalars[scalars] = self._new_entry(operator, key, kwargs)
            self._calls.append(by_scalars[scalars])
        return by_scalars[scalars], True

    def _shared_entry(self, operator: OperatorInfo, key: CallKey, kwargs: Mapping[str, Any]) -> DistinctCall:
        entry = self._new_entry(operator, key, kwargs)
        shared = self._others.setdefault((operator, entry.device, entry.is_plain), entry)
        shared.input_bytes, shared.settings, shared.held_bytes = entry.input_bytes, entry.settings, 0
        return shared

    def _new_entry(self, operator: OperatorInfo, key: CallKey, kwargs: Mapping[str, Any]) -> DistinctCall:
        call = DistinctCall(self._new_number(), device_of(key.tensors, kwargs))
        for tensor in key.tensors:
            if tensor.is_nested or tensor.layout != torch.strided or tensor.is_quantized or tensor._is_zerotensor():
                call.is_plain = False
            else:
                call.input_bytes += min(tensor.nbytes, tensor.untyped_storage().nbytes())
        if operator.reads_settings:
            call.settings = current_settings()
        return call


@dataclass
class RepeatedWork:
    """One distinct piece of work that is no operator call, such as a kernel's launch or a call of a function.

    Ask `is_due` once for each run, and set `is_settled` when it has been judged.
    """

    number: int
    timer: WorkTimer
    runs: int = 0
    is_settled: bool = False

    def is_due(self) -> bool:
        self.runs += 1
        return not self.is_settled and self.runs & (self.runs - 1) == 0 and self.runs <= _LAST_RETRY


class WorkTable:
    """The distinct pieces of work of one instrument in one process."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._kinds: dict[Hashable, dict[Hashable, RepeatedWork]] = {}

    def entry(self, name: str, device: object, kind: Hashable, form: Hashable = None) -> RepeatedWork:
        """Find or make an entry. Every `kind` gets its own. Past the limit, a new `form` counts as the first one."""
        forms = self._kinds.setdefault((name, device, kind), {})
        if form not in forms:
            if len(forms) >= _MOST_FORMS:
                return next(iter(forms.values()))
            number = self._recorder.new_number()
            forms[form] = RepeatedWork(number, self._recorder.times.timer(name, device, number))
        return forms[form]

    def report_counts(self) -> None:
        counts = {work.number: work.runs for forms in self._kinds.values() for work in forms.values()}
        if counts:
            self._recorder.directory.send(CallsCounted(self._recorder.pid, counts))


def count_call(recorder: Recorder, name: str, device: Any) -> None:
    recorder.heartbeat.count(device.index if device.type == "cuda" else None, padded_name(name))


def kind_of_tensor(tensor: Any) -> Hashable:
    """Return what often decides a kernel's path: the type, the alignment, and the size as a power of two."""
    is_aligned = tensor.storage_offset() * tensor.element_size() % 16 == 0
    return tensor.dtype, tensor.dim(), tensor.numel().bit_length(), is_aligned, tensor.is_contiguous()


def holds_plain_values(tensor: Any) -> bool:
    """Tell whether a tensor is a dense one in memory, and no fake tensor, DTensor, or one inside `vmap`."""
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return False
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor) or torch._is_functional_tensor(tensor):
        return False
    return tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)
