"""One operator call, with its arguments by name."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Callable, Dict, Mapping, Sequence

import torch
from torch import Tensor

from ..records.calls import Settings

Arguments = Dict[str, Any]

# Batch norm updates these, though its schemas do not say so.
_RUNNING_STATISTICS = ("running_mean", "running_var")


@dataclass
class OperatorCall:
    """What a rule is given: a call that has been made, with its tensors."""

    op: Any
    # As they were before the call, and without those that were left at their defaults
    arguments: Arguments
    # The arguments that the call wrote to, as they are after it
    written: Arguments
    result: Any
    device: torch.device
    # Those that were in force when the call was made
    settings: Settings
    # What a rule runs in the place of the operator's CPU kernel, when a third opinion is asked for
    stand_in: Callable[..., Any] | None = None
    name: str = field(init=False)

    def __post_init__(self) -> None:
        self.name = plain_name(self.op)

    def __getitem__(self, name: str) -> Any:
        """An argument or its default. None if this operator has no such argument."""
        if name in self.arguments:
            return self.arguments[name]
        return next((argument.default_value for argument in self.op._schema.arguments if argument.name == name), None)

    @property
    def outputs(self) -> dict[str, Tensor]:
        return outputs_of(self.op, self.written, self.result)

    @property
    def on_cpu(self) -> bool:
        return self.device.type == "cpu"


def plain_name(op: Any) -> str:
    """`add` for every overload of aten's `add` and `add_`. An extension's operator keeps its namespace."""
    name = op._schema.name
    if op.namespace != "aten":
        return name
    name = name[len("aten::") :]
    return name[:-1] if name.endswith("_") and not name.endswith("__") else name


def written_names(op: Any) -> list[str]:
    return [
        argument.name
        for argument in op._schema.arguments
        if (argument.alias_info and argument.alias_info.is_write)
        or (
            argument.name in _RUNNING_STATISTICS
            and "batch_norm" in op._schema.name
            and "backward" not in op._schema.name
        )
    ]


def endangered_names(op: Any) -> list[str]:
    """The arguments that the call may write to. An extension's schema is often inferred, and then admits to none."""
    if op.namespace == "aten" or not torch._C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), "CPU"):
        return written_names(op)  # Without a reference, copies would be of no use.
    return [argument.name for argument in op._schema.arguments]


def out_names(op: Any) -> list[str]:
    """The `out=` arguments, whose earlier values and shapes do not count."""
    if op.namespace != "aten":
        return []
    return [argument.name for argument in op._schema.arguments if argument.kwarg_only and argument.alias_info]


def invoke(op: Any, arguments: Arguments) -> Any:
    args, kwargs = positional(op, arguments)
    return op(*args, **kwargs)


def by_name(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
    return {**dict(zip((argument.name for argument in op._schema.arguments), args)), **kwargs}


def positional(op: Any, arguments: Arguments) -> tuple[tuple[Any, ...], Arguments]:
    args, kwargs = [], dict(arguments)
    for each in op._schema.arguments:
        if each.kwarg_only or each.name not in kwargs:
            break
        args.append(kwargs.pop(each.name))
    return tuple(args), kwargs


def outputs_of(op: Any, arguments: Arguments, result: Any) -> dict[str, Tensor]:
    """All that a call returned or wrote to, once each."""
    returns = op._schema.returns
    values = {}
    for position, (declared, value) in enumerate(zip(returns, result if len(returns) > 1 else [result])):
        if not declared.alias_info:
            values[declared.name or (f"result{position}" if len(returns) > 1 else "result")] = value
    values.update({name: arguments.get(name) for name in written_names(op)})

    outputs = {}
    for name, value in values.items():
        if isinstance(value, (list, tuple)):
            outputs.update({f"{name}[{at}]": member for at, member in enumerate(value) if isinstance(member, Tensor)})
        elif isinstance(value, Tensor):
            outputs[name] = value
        elif isinstance(value, (int, float, complex)):
            dtype = {float: torch.float64, complex: torch.complex128}.get(type(value))
            outputs[name] = torch.tensor(value, dtype=dtype, device="cpu")
    return outputs


def as_bytes(storage: Any) -> Tensor:
    """Return all of a storage as a tensor of bytes. It is no copy."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def count_overwritten(arguments: Sequence[Tensor], written: Sequence[Tensor]) -> int:
    """Count the arguments that begin where a written tensor does, the written ones included."""

    def addresses_of(tensors: Sequence[Tensor]) -> list[int]:
        return [tensor.data_ptr() for tensor in tensors if tensor.layout == torch.strided and tensor.numel()]

    overwritten = set(addresses_of(written))
    return sum(address in overwritten for address in addresses_of(arguments))


def tensors_in(value: Any) -> list[Tensor]:
    """List the tensors in a value, which may be made of lists, tuples and dicts."""
    if isinstance(value, Tensor):
        return [value]
    found = []
    if isinstance(value, (list, tuple, dict)):
        for member in value.values() if isinstance(value, dict) else value:
            found += tensors_in(member)
    return found


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    """Change each tensor in a value, in the order of `tensors_in`. Tuples become lists."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, (list, tuple)):
        return [map_tensors(change, member) for member in value]
    if isinstance(value, dict):
        return {name: map_tensors(change, each) for name, each in value.items()}
    return value
