"""A workload as a value: the distinct calls of one step, and what can be told from their records alone."""

from __future__ import annotations

import hashlib
import math
import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Callable, Collection, Iterable, Iterator, Mapping, NamedTuple

from ..records.calls import COLLECTIVE_NAMESPACES, OPERATOR, CallRecord, TensorRecord

FORMAT = "gpucompat-workload"
VERSION = 1
MOST_BYTES = 16 << 20
MOST_CALLS = 20_000
# A text argument is an option such as "tanh" or "mean". Anything else could be a path or a piece of code.
OPTION_WORD = re.compile(r"[A-Za-z0-9_]{0,32}")

ATTENTION_BACKENDS = ("flash", "mem_efficient", "cudnn", "math")
# The settings that a file may hold, each with torch's default first and then its other values.
# A file holds only what the program changed. For the rest, the replay follows the image that it runs on.
SETTINGS: dict[str, tuple[bool | str, ...]] = {
    "cuda.matmul.allow_tf32": (False, True),
    "cuda.matmul.allow_fp16_accumulation": (False, True),
    "cuda.matmul.allow_fp16_reduced_precision_reduction": (True, False),
    "cuda.matmul.allow_bf16_reduced_precision_reduction": (True, False),
    "cudnn.allow_tf32": (True, False),
    "cudnn.enabled": (True, False),
    "cudnn.benchmark": (False, True),
    "cudnn.deterministic": (False, True),
    "mkldnn.enabled": (True, False),
    "mkldnn.matmul.fp32_precision": ("ieee", "tf32", "bf16"),
    "mkldnn.conv.fp32_precision": ("ieee", "tf32", "bf16"),
    "deterministic": (False, True),
    "blas": ("cublas", "cublaslt"),
    **{f"attention.{backend}": (True, False) for backend in ATTENTION_BACKENDS},
}

# These do the same for each member of their lists, which hold the whole model.
_FOR_EACH_MEMBER = ("aten._foreach_", "aten._fused_ada", "aten._fused_sgd")
_MOST_BYTES_IN_LISTS = 2 << 30

# By a part of an operator's name. The first that matches counts.
_COLLECTIVE_KINDS = {
    "reducescatter": "reduce_scatter",
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "alltoall": "all_to_all",
    "broadcast": "broadcast",
    "reduce": "reduce",
    "gather": "all_gather",
    "scatter": "broadcast",
    "send": "send",
    "recv": "send",
}
_SUMMED_DTYPES = ("float64", "float32", "float16", "bfloat16", "int64", "int32", "int8", "uint8")


class _Speed(NamedTuple):
    """A typical device. Only the ratios matter."""

    launch_seconds: float
    bytes_per_second: float
    multiplications_per_second: float


_SPEEDS = {"cuda": _Speed(2e-6, 2e12, 1e14), "cpu": _Speed(3e-6, 2e10, 3e10)}


class WorkloadError(ValueError):
    """A workload file cannot be read or written. The message names the file and says why."""


@dataclass(frozen=True)
class Workload:
    """The distinct calls of one step. A record's `count` is for one step, and its devices have no index."""

    calls: tuple[CallRecord, ...]
    # The version that it was recorded with
    torch: str
    # Some calls are the operators of a compiled graph, which the program ran as generated code.
    compiled: bool = False
    # By name, the percent of the device time of work whose cost no size tells, such as an extension's or a ctypes
    # library's. Work that bypassed torch's operators has no calls.
    measured_percent: Mapping[str, int] = field(default_factory=dict)

    @cached_property
    def computations(self) -> list[CallRecord]:
        """The calls to replay on each device."""
        return merged(piece for call in self.calls if not _is_collective(call) for piece in _in_pieces(call))


class RecordedCollective(NamedTuple):
    """A distinct collective, reduced to what holds for any number of ranks."""

    kind: str
    dtype: str
    # What one rank gives to an all_gather or gets from a reduce_scatter, and else the size of the whole tensor
    elements: int

    def __str__(self) -> str:
        return f"{self.kind} of {self.dtype}[{self.elements}]"


def merged(calls: Iterable[CallRecord]) -> list[CallRecord]:
    """Return each distinct call once, with the sum of its counts."""
    by_key: dict[str, CallRecord] = {}
    for call in calls:
        key = call_key(call)
        by_key[key] = replace(by_key[key], count=by_key[key].count + call.count) if key in by_key else call
    return list(by_key.values())


def is_torchs_own(call: CallRecord) -> bool:
    return call.kind == OPERATOR and (call.name.startswith(("aten.", "prims.")) or _is_collective(call))


def call_key(call: CallRecord) -> str:
    """Return a short name that matches a call across reports. Its count and module play no part."""
    identity = call.full_name, call.device, call.args, sorted(call.kwargs.items()), sorted(call.settings.items())
    return hashlib.sha256(repr(_plain(identity)).encode()).hexdigest()[:12]


def tensors_of(call: CallRecord) -> list[TensorRecord]:
    return list(_tensors_in([call.args, list(call.kwargs.values())]))


def with_arguments(call: CallRecord, change: Callable[[object], object]) -> CallRecord:
    """Return the record with `change` applied to each argument, and to each member of a list."""

    def changed(value: object) -> object:
        if isinstance(value, (list, tuple)):
            return [changed(member) for member in value]
        return change(value)

    kwargs = {name: changed(value) for name, value in call.kwargs.items()}
    return replace(call, args=tuple(map(changed, call.args)), kwargs=kwargs)


def element_bytes(dtype: str) -> int:
    bits = re.search(r"\d+", dtype)
    return max(int(bits[0]) // 8, 1) if bits else 1


def input_bytes(call: CallRecord) -> int:
    return sum(map(_tensor_bytes, tensors_of(call)))


def collectives_of(workload: Workload) -> list[RecordedCollective]:
    """Return the distinct collectives that move data, in an order that is the same on every rank."""
    found = {_collective_of(call) for call in workload.calls if _is_collective(call)}
    return sorted(collective for collective in found if collective)


def step_shares(workload: Workload, left_out: Collection[int]) -> list[float]:
    """Return each computation's share of the step. `left_out` has the places of those that were not replayed.

    Calls are weighed by their sizes, since one that cannot run here cannot be timed either. The shares add up to less
    than 1 if some measured work has no calls in the workload.
    """
    # The calls of torch's own operators share what the measured work leaves. Their group is "".
    percents = dict(workload.measured_percent)
    estimates = []
    totals: defaultdict[str, float] = defaultdict(float)
    for place, call in enumerate(workload.computations):
        group = call.name if call.name in percents else ""
        seconds = _estimated_seconds(call, may_be_a_product=place in left_out)
        estimates.append((group, seconds))
        totals[group] += seconds
    if "" in totals:
        percents[""] = max(100 - sum(percents.values()), 0)
    whole = sum(percents.values())
    return [percents[group] / whole * seconds / totals[group] for group, seconds in estimates]


def multiplications(call: CallRecord) -> int:
    """Count those of a product, a convolution or attention, roughly. Other calls are limited by memory."""
    name = call.name
    shapes = _matrix_shapes(call)
    if len(shapes) < 2:
        return 0
    if name.endswith("mm"):
        return _multiplications_of_a_product(call)
    if "convolution" in name:
        positions = math.prod(shapes[0][2:])
        if name == "aten.convolution" and len(call.args) > 6 and not call.args[6]:  # A stride skips positions.
            positions //= _product_of(call.args[3])
        return (len(shapes) - 1) * math.prod(shapes[-1]) * shapes[0][0] * positions
    if "attention" in name or "attn" in name:
        return len(shapes) * math.prod(shapes[0]) * max(shapes[1][:-1])
    return 0


def _in_pieces(call: CallRecord) -> Iterator[CallRecord]:
    """Cut an optimizer's call on a large model into calls on a few tensors each, so that a smaller card has room."""
    lists = [value for value in call.args if isinstance(value, list) and value]
    has_a_vector = any(isinstance(value, TensorRecord) and value.shape for value in call.args)
    if not call.name.startswith(_FOR_EACH_MEMBER) or len(set(map(len, lists))) != 1 or has_a_vector:
        yield call
        return
    starts, held = [0], 0
    for place, members in enumerate(zip(*lists)):
        size = sum(map(_tensor_bytes, _tensors_in(members)))
        if held and held + size > _MOST_BYTES_IN_LISTS:
            starts.append(place)
            held = 0
        held += size
    for start, end in zip(starts, [*starts[1:], None]):
        yield replace(call, args=tuple(value[start:end] if isinstance(value, list) else value for value in call.args))


def _is_collective(call: CallRecord) -> bool:
    return call.kind == OPERATOR and call.name.partition(".")[0] in COLLECTIVE_NAMESPACES


def _plain(value: object) -> object:
    """Spell out the parts of a record, so that a key does not change when a record's class gains a field."""
    if isinstance(value, TensorRecord):
        return [value.dtype, value.device, value.shape, value.strides, value.offset, value.layout, value.is_conjugate]
    if isinstance(value, (list, tuple)):
        return [_plain(member) for member in value]
    return str(value)


def _tensors_in(value: object) -> Iterator[TensorRecord]:
    if isinstance(value, TensorRecord):
        yield value
    elif isinstance(value, (list, tuple)):
        for member in value:
            yield from _tensors_in(member)


def _tensor_bytes(tensor: TensorRecord) -> int:
    return math.prod(tensor.shape) * element_bytes(tensor.dtype)


def _collective_of(call: CallRecord) -> RecordedCollective | None:
    """Return None for a barrier or a wait, which move no data."""
    name = call.name.partition(".")[2].replace("_", "")
    kind = next((kind for part, kind in _COLLECTIVE_KINDS.items() if part in name), None)
    tensors = [tensor for tensor in tensors_of(call) if math.prod(tensor.shape)]
    if kind is None or not tensors:
        return None
    sizes = [math.prod(tensor.shape) for tensor in tensors]
    elements = min(sizes) if kind in ("all_gather", "reduce_scatter") else max(sizes)
    if "coalesced" in name and kind == "all_reduce":
        elements = sum(sizes)
    if kind == "reduce_scatter" and len(sizes) == 1:  # The functional form takes only the whole, and a group size.
        group_size = next((value for value in call.args if isinstance(value, int) and value > 0), 1)
        elements = max(elements // group_size, 1)
    dtype = tensors[0].dtype
    if dtype not in _SUMMED_DTYPES:
        dtype, elements = "uint8", elements * element_bytes(dtype)
    return RecordedCollective(kind, dtype, elements)


def _estimated_seconds(call: CallRecord, may_be_a_product: bool) -> float:
    speed = _SPEEDS[call.device]
    products = multiplications(call) or (_multiplications_of_a_product(call) if may_be_a_product else 0)
    moving = 2 * input_bytes(call) / speed.bytes_per_second
    return call.count * (speed.launch_seconds + moving + products / speed.multiplications_per_second)


def _multiplications_of_a_product(call: CallRecord) -> int:
    """Count the multiplications of the first two neighbouring tensors that could be multiplied as matrices."""
    shapes = _matrix_shapes(call)
    if "add" in call.name and len(shapes) > 2:  # The first is the term that is added.
        del shapes[0]
    for left, right in zip(shapes, shapes[1:]):
        if left[-1] == right[-2]:
            return math.prod(left) * right[-1]
    return 0


def _matrix_shapes(call: CallRecord) -> list[tuple[int, ...]]:
    return [tensor.shape for tensor in tensors_of(call) if len(tensor.shape) > 1]


def _product_of(sizes: object) -> int:
    if not isinstance(sizes, list):
        return 1
    return math.prod(size for size in sizes if isinstance(size, int) and size > 0)
