"""The program's own Triton kernels inside a region: launched directly, or wrapped by `torch.library.triton_op`.

The compiler builds such a kernel again, and has to work out what it writes to. A reference launches it as eager code
would, on memory of its own. There is no float64 form of it, so its twins are only rounded and passed through it.
"""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any, Mapping, Sequence

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..operators.calls import as_bytes, tensors_in
from ..operators.judgements import CannotVerify
from . import twins
from .custom_calls import NEVER_TWICE

# The higher-order operator that stands for a launch in Dynamo's graphs
LAUNCH = "triton_kernel_wrapper_mutation"


def kernels_of(overload: Any, kwargs: Mapping[str, Any]) -> Sequence[Any] | None:
    """List the kernels that a call launches, as far as torch knows them. Return None for any other kind of call."""
    if isinstance(overload, torch._ops.HigherOrderOperator):
        from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table

        return [kernel_side_table.get_kernel(kwargs["kernel_idx"])] if overload.name() == LAUNCH else None
    # torch keeps this table from 2.9 on.
    kernels_by_name = getattr(sys.modules.get("torch._library.triton"), "triton_ops_to_kernels", {})
    kernels: Sequence[Any] | None = kernels_by_name.get(overload._schema.name)
    return kernels


def refuse_stored_pointers(kernels: Sequence[Any]) -> None:
    """A kernel that reads addresses from a tensor would reach the program's memory, or another rank's."""
    for kernel in kernels:
        while not hasattr(kernel, "src"):  # An autotuner or a heuristic lies around it.
            kernel = kernel.fn
        if "pointer_type" in kernel.src:
            raise CannotVerify(f"it calls {kernel.__name__}, which makes its own pointers, and {NEVER_TWICE}")


@dataclass
class TwinLaunch:
    result: Any
    # Each tensor that the call returned or changed, and the same from the run on the twins
    pairs: list[tuple[Tensor, Tensor]]
    drew_random_numbers: bool


def launch_with_twins(overload: Any, args: Any, kwargs: Any) -> TwinLaunch:
    """Make a call on its own tensors, and on rounded copies of their twins. No generator moves on."""
    inputs = tensors_in([args, kwargs])
    gpus = list({tensor.device for tensor in inputs if tensor.is_cuda})

    def call_on(tensors: Sequence[Tensor]) -> tuple[Any, bool]:
        remaining = iter(tensors)
        new_args, new_kwargs = tree_map_only(Tensor, lambda _: next(remaining), (args, kwargs))
        with torch.random.fork_rng(gpus):
            states = _random_states(gpus)
            result = overload(*new_args, **new_kwargs)
            return result, not all(map(torch.equal, states, _random_states(gpus)))

    # An autotuner's first call launches the kernel many times, which spoils what it updates in place.
    call_on(twins.rounded_together(inputs))
    copies = twins.rounded_together(inputs)
    memories = [[as_bytes(tensor.untyped_storage()) for tensor in pair] for pair in zip(inputs, copies)]
    before = [[memory.clone() for memory in pair] for pair in memories]
    twin_result, _ = call_on(copies)
    result, drew_random_numbers = call_on(inputs)

    pairs = list(zip(tensors_in(result), tensors_in(twin_result)))
    for tensor, copy, now, earlier in zip(inputs, copies, memories, before):
        if not all(map(torch.equal, now, earlier)):
            pairs.append((tensor, copy))
    return TwinLaunch(result, pairs, drew_random_numbers)


def _random_states(gpus: Sequence[torch.device]) -> list[Tensor]:
    return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus)]
