"""Give a reference the results of a region's custom operators and of the program's own Triton kernels.

A custom operator may have side effects, so a reference never runs one: it is given the program's own results. A Triton
kernel, launched directly or wrapped by `torch.library.triton_op`, is launched again.
"""

from __future__ import annotations

import contextlib
import math
import sys
from dataclasses import dataclass
from typing import Any, Iterator, Mapping, Sequence

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode
from torch.utils._pytree import tree_map_only

from ..operators.calls import as_bytes, count_overwritten, map_tensors, tensors_in
from ..operators.judgements import CannotVerify
from . import twins
from .operator_kinds import kind_of
from .snapshots import is_plain

NEVER_TWICE = "it is never run a second time"
# torch's own namespaces of collectives, whose results are not there yet when they return
_COLLECTIVES = ("c10d", "_dtensor", "symm_mem", "fsdp")

# The higher-order operator that stands for a launch in Dynamo's graphs
LAUNCH = "triton_kernel_wrapper_mutation"


@dataclass
class CustomCall:
    """Copies of what went into one call of a custom operator, and of what came out."""

    overload: Any
    inputs: list[Tensor]
    result: Any
    written: list[Tensor]
    # How many of the inputs are the very memory that it wrote to
    overwritten: int


def is_collective(namespace: str) -> bool:
    return any(word in namespace for word in _COLLECTIVES)


@contextlib.contextmanager
def recording(calls: list[CustomCall]) -> Iterator[None]:
    """Add the calls of custom operators that are made inside to `calls`."""
    torch._C._push_on_torch_dispatch_stack(_Recording(calls))
    try:
        yield
    finally:
        _pop_mode()


class Replay:
    """Answers one reference run's calls of custom operators. Each recorded call is used once."""

    def __init__(self, calls: Sequence[CustomCall]) -> None:
        self._unused = list(calls)
        # For each tensor that went into a call: the operator, the compiled code's tensor, and the reference's
        self.arguments: list[tuple[str, Tensor, Tensor]] = []
        # An operator to which compiled code gave one tensor to read and to write, where the reference gives two
        self.wrongly_aliased: str | None = None

    def call(self, overload: Any, arguments: Mapping[str, Any], written: Sequence[Tensor]) -> Any:
        inputs = tensors_in(arguments)
        shapes = [tensor.shape for tensor in inputs]
        candidates = []
        for call in self._unused:
            if call.overload is overload and [tensor.shape for tensor in call.inputs] == shapes:
                candidates.append(call)
        if not candidates:
            raise CannotVerify(f"it calls {overload.overloadpacket}, and {NEVER_TWICE}")
        if min(call.overwritten for call in candidates) > count_overwritten(inputs, written):
            self.wrongly_aliased = str(overload.overloadpacket)
        # Inductor may have changed the order of the calls.
        call = min(candidates, key=lambda candidate: _distance(candidate.inputs, inputs))
        self._unused = [other for other in self._unused if other is not call]
        written_ids = set(map(id, written))
        for actual, own in zip(call.inputs, inputs):
            if id(own) not in written_ids:
                self.arguments.append((str(overload.overloadpacket), actual, own))
        for target, values in zip(written, call.written):
            target.copy_(values)
        return map_tensors(Tensor.clone, call.result)


def kernels_of(overload: Any, kwargs: Mapping[str, Any]) -> Sequence[Any] | None:
    """List the Triton kernels that a call launches, as far as torch knows them. Return None for other calls."""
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
    """Launch a kernel on its own tensors, and on rounded copies of their twins. No generator moves on.

    The compiler builds the program's Triton kernel again, and has to work out what it writes to. A reference launches
    it as eager code would, on memory of its own. There is no float64 form of it, so its twins are only rounded and
    passed through it.
    """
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


class _Recording(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self, calls: list[CustomCall]) -> None:
        super().__init__()
        self._calls = calls

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, overload: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(overload, torch._ops.OpOverload):
            return overload(*args, **kwargs)
        kind = kind_of(overload)
        if kind.is_torchs or is_collective(overload.namespace):
            return overload(*args, **kwargs)
        arguments = kind.by_name(args, kwargs)
        inputs = _copies(tensors_in(arguments))
        result = overload(*args, **kwargs)
        written = tensors_in([arguments.get(name) for name in kind.written_names(arguments)])
        outputs = _copies([result, written])
        if inputs is not None and outputs is not None:
            overwritten = count_overwritten(tensors_in(arguments), written)
            self._calls.append(CustomCall(overload, inputs, outputs[0], outputs[1], overwritten))
        return result


def _copies(value: object) -> Any:
    """Copy the tensors in a value, unseen by other modes. Return None if that cannot be done."""
    if not all(map(is_plain, tensors_in(value))):
        return None
    with contextlib.suppress(RuntimeError), torch._C._DisableTorchDispatch():
        return map_tensors(lambda tensor: tensor.detach().clone(), value)
    return None


def _distance(recorded: Sequence[Tensor], tensors: Sequence[Tensor]) -> float:
    total = 0.0
    for first, second in zip(recorded, tensors):
        wide = torch.complex64 if first.is_complex() else torch.float32
        total += float((first.to(wide) - second.to(wide)).abs().nan_to_num(0.0).sum())
    return total if math.isfinite(total) else math.inf


def _random_states(gpus: Sequence[torch.device]) -> list[Tensor]:
    return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus)]
