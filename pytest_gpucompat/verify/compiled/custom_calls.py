"""Custom operators may have side effects, so a reference never runs one. It is given the program's own results."""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass
from typing import Any, Iterator, Mapping, Sequence

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode

from ..operators.calls import count_overwritten, map_tensors, tensors_in
from ..operators.judgements import CannotVerify
from .operator_kinds import kind_of
from .snapshots import is_plain

NEVER_TWICE = "it is never run a second time"
# torch's own namespaces of collectives, whose results are not there yet when they return
_COLLECTIVES = ("c10d", "_dtensor", "symm_mem", "fsdp")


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


def _distance(recorded: Sequence[Tensor], tensors: Sequence[Tensor]) -> float:
    total = 0.0
    for first, second in zip(recorded, tensors):
        wide = torch.complex64 if first.is_complex() else torch.float32
        total += float((first.to(wide) - second.to(wide)).abs().nan_to_num(0.0).sum())
    return total if math.isfinite(total) else math.inf
