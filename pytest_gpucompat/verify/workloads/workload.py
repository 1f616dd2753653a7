"""A workload as a value: the distinct calls of one step, and what can be told from their records alone."""

from __future__ import annotations

import hashlib
import math
import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Callable, Iterable, Iterator, Mapping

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
        return merged(piece for call in self.calls if not is_collective(call) for piece in _in_pieces(call))


def merged(calls: Iterable[CallRecord]) -> list[CallRecord]:
    """Return each distinct call once, with the sum of its counts."""
    by_key: dict[str, CallRecord] = {}
    for call in calls:
        key = call_key(call)
        by_key[key] = replace(by_key[key], count=by_key[key].count + call.count) if key in by_key else call
    return list(by_key.values())


def _in_pieces(call: CallRecord) -> Iterator[CallRecord]:
    """Cut an optimizer's call on a large model into calls on a few tensors each, so that a smaller card has room."""
    lists = [value for value in call.args if isinstance(value, list) and value]
    has_a_vector = any(isinstance(value, TensorRecord) and value.shape for value in call.args)
    if not call.name.startswith(_FOR_EACH_MEMBER) or len(set(map(len, lists))) != 1 or has_a_vector:
        yield call
        return
    starts, held = [0], 0
    for place, members in enumerate(zip(*lists)):
        size = sum(map(tensor_bytes, _tensors_in(members)))
        if held and held + size > _MOST_BYTES_IN_LISTS:
            starts.append(place)
            held = 0
        held += size
    for start, end in zip(starts, [*starts[1:], None]):
        yield replace(call, args=tuple(value[start:end] if isinstance(value, list) else value for value in call.args))


def is_torchs_own(call: CallRecord) -> bool:
    return call.kind == OPERATOR and (call.name.startswith(("aten.", "prims.")) or is_collective(call))


def is_collective(call: CallRecord) -> bool:
    return call.kind == OPERATOR and call.name.partition(".")[0] in COLLECTIVE_NAMESPACES


def call_key(call: CallRecord) -> str:
    """Return a short name that matches a call across reports. Its count and module play no part."""
    identity = call.full_name, call.device, call.args, sorted(call.kwargs.items()), sorted(call.settings.items())
    return hashlib.sha256(repr(_plain(identity)).encode()).hexdigest()[:12]


def _plain(value: object) -> object:
    """Spell out the parts of a record, so that a key does not change when a record's class gains a field."""
    if isinstance(value, TensorRecord):
        return [value.dtype, value.device, value.shape, value.strides, value.offset, value.layout, value.is_conjugate]
    if isinstance(value, (list, tuple)):
        return [_plain(member) for member in value]
    return str(value)


def tensors_of(call: CallRecord) -> list[TensorRecord]:
    return list(_tensors_in([call.args, list(call.kwargs.values())]))


def _tensors_in(value: object) -> Iterator[TensorRecord]:
    if isinstance(value, TensorRecord):
        yield value
    elif isinstance(value, (list, tuple)):
        for member in value:
            yield from _tensors_in(member)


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


def tensor_bytes(tensor: TensorRecord) -> int:
    return math.prod(tensor.shape) * element_bytes(tensor.dtype)


def input_bytes(call: CallRecord) -> int:
    return sum(map(tensor_bytes, tensors_of(call)))
