"""What is known of each of torch's operators, from its name and its schema."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, Callable

import torch

from ..heartbeat import padded_name
from ..operators.calls import plain_name, written_names
from ..operators.judging import computes_nothing
from ..records.calls import is_library_call

_PRODUCTS = frozenset(
    """
    mm bmm addmm baddbmm addbmm mv addmv dot _addmm_activation _scaled_mm _scaled_mm_v2 _grouped_mm
    convolution _convolution
    """.split()
)
# On a GPU, all other operators of torch's own only launch a kernel and return.
_MAY_WAIT = frozenset("_local_scalar_dense _to_copy copy nonzero equal index masked_select _unique2".split())
# What these give is finite, or as finite as it was. An optimizer calls them on the whole model.
_NOT_MEASURED = frozenset("zero zeros zeros_like new_zeros ones ones_like new_ones _foreach_zero".split())
# Like views and elementwise kernels, these neither get nor make a tensor that is conjugated or negated lazily.
_STAND_ALONE = frozenset("_local_scalar_dense _unsafe_view _to_copy sum mean cat".split())
# torch's Python bindings reach the same kernels in half the time. These take an overload's arguments as they come.
_METHODS = frozenset("view t detach transpose.int permute unsqueeze expand select.int".split())
_FUNCTIONS = frozenset("mm bmm addmm mul.Tensor add.Tensor sub.Tensor neg cat sum.dim_IntList mean.dim".split())
_SCALING = frozenset("_foreach_mul _foreach_add _foreach_div".split())


@dataclass(frozen=True, eq=False)
class OperatorInfo:
    """What is known of an overload, whatever its arguments."""

    overload: Any
    # The quickest way to call it
    kernel: Callable[..., Any]
    name: str
    padded_name: bytes
    computes: bool
    is_aten: bool
    is_composite: bool
    # False for views, elementwise kernels and a few more, in which no lazy conjugate or negation has to be resolved
    calls_others: bool
    is_collective: bool
    is_foreach: bool
    reads_settings: bool
    # The host may stand still in it, even if it runs on a GPU.
    may_wait: bool
    # Whether its results are searched for NaNs
    is_measured: bool
    # For a product, a convolution or attention: how many of its first results are compared with a second run
    repeated_outputs: int
    dropout_position: int | None
    # The positions and names of the arguments that it writes to
    written: tuple[tuple[int, str], ...]
    # The positions and names of the arguments in which a Python integer is a value, and not a size or a dimension.
    values: frozenset[int | str]


@functools.lru_cache(maxsize=None)
def operator_of(overload: Any) -> OperatorInfo:
    name, schema, plain = str(overload.overloadpacket), overload._schema, plain_name(overload)
    is_registered = torch._C._dispatch_has_kernel(overload.name())
    is_aten, is_collective = overload.namespace == "aten", "c10d" in overload.namespace
    names = [argument.name for argument in schema.arguments]
    written = written_names(overload)
    values: set[int | str] = set()
    for position, argument in enumerate(schema.arguments):
        if "number" in str(argument.type) or "Tensor" in str(argument.type):
            values.update([position, argument.name])
        if overload.namespace == "c10d" and "Tensor" in str(argument.type):  # Their schemas admit to no writes.
            written.append(argument.name)
    is_composite = is_registered and has_kernel(overload, "CompositeImplicitAutograd")
    is_elementwise = is_registered and torch.Tag.pointwise in overload.tags and has_kernel(overload, "CPU")
    stands_alone = is_aten and (overload.is_view or is_elementwise or plain in _STAND_ALONE)
    only_scales = plain in _SCALING and bool(written) and overload._overloadname.startswith("Scalar")
    return OperatorInfo(
        overload,
        _binding(overload),
        name,
        padded_name(name),
        computes=is_registered and not computes_nothing(overload),
        is_aten=is_aten,
        is_composite=is_composite,
        calls_others=is_composite or not stands_alone,
        is_collective=is_collective,
        is_foreach=is_aten and ("_foreach_" in plain or plain.startswith(("_fused_ada", "_fused_sgd"))),
        reads_settings=is_library_call(name),
        may_wait=not is_aten or plain in _MAY_WAIT,
        is_measured=not (is_collective or only_scales or plain in _NOT_MEASURED),
        repeated_outputs=_repeated_outputs(plain),
        dropout_position=names.index("dropout_p") if "dropout_p" in names and "backward" not in plain else None,
        written=tuple((position, name) for position, name in enumerate(names) if name in written),
        values=frozenset(values),
    )


def _binding(overload: Any) -> Callable[..., Any]:
    name = overload.name().replace("aten::", "")
    if name in _METHODS:
        return getattr(torch._C.TensorBase, plain_name(overload))
    if name in _FUNCTIONS:
        return getattr(torch._C._VariableFunctions, plain_name(overload))
    return overload._op


def _repeated_outputs(name: str) -> int:
    is_attention = name.startswith("_scaled_dot_product_") and "math" not in name
    is_attention = is_attention or name.startswith(("_flash_attention_", "_efficient_attention_", "_cudnn_attention_"))
    if name == "convolution_backward" or (is_attention and name.endswith("backward")):
        return 3
    return 1 if is_attention or name in _PRODUCTS else 0


@functools.lru_cache(maxsize=None)
def has_kernel(overload: Any, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(overload.name(), key)
