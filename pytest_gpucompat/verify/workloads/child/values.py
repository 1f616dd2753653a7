"""Fill a recorded call's tensors with made-up numbers, which are the same in every run and on every device."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass, field
from typing import Any, Callable

import torch
from torch import Tensor

from ...operators.calls import OperatorCall, invoke
from ...operators.made_up_values import Domain, TensorLayout, ValueMaker
from ...records.calls import STRIDED, TensorRecord
from .allowed import NotReplayed

# Drawing takes far longer than copying, so all tensors are cut from a few pools. The length is prime, so that no two
# rows of a tensor are alike.
_POOL_LENGTH = 262_139
_POOLS = 4
_START_STEP = 7919
# By type: a lower limit, a number that will do as a factor or a probability, and an upper limit
_NUMBERS = {"float": (-0.7, 0.7, 1.3), "int": (0, 3, 5), "complex": (0.7 + 0.3j,) * 3}
_LOWER_LIMITS = ("min", "min_val", "from", "start", "lower")
_UPPER_LIMITS = ("max", "max_val", "to", "end", "upper")

# These take only their forward kernel's result, so the made-up one is put through that kernel.
_OF_THEIR_OUTPUT = {"_softmax_backward_data": "softmax", "_log_softmax_backward_data": "log_softmax"}
# For the forward call of a norm whose backward call does not hold it
_EPSILON = 1e-5


def torch_constant(kind: str, name: str) -> Any:
    """Return the dtype, layout or memory format of this name."""
    constant = vars(torch).get(name)
    if not isinstance(constant, vars(torch)[kind]):
        raise NotReplayed(f"torch {torch.__version__} has no {kind} {name}")
    return constant


def made_up_number(argument: str, type_name: str) -> complex:
    """Return a number in the place of one that the program computed. Raise NotReplayed for a value of another type."""
    if type_name not in _NUMBERS:
        raise NotReplayed(f"a workload does not hold its argument {argument}")
    lower, usual, upper = _NUMBERS[type_name]
    if argument in _LOWER_LIMITS:
        return lower
    return upper if argument in _UPPER_LIMITS else usual


class TensorMaker:
    """Makes the tensors of one call. Make one for each call, so that its values do not depend on the others."""

    def __init__(self, recorded_device: str, device: torch.device) -> None:
        self.device = device
        self._recorded_device = recorded_device
        self._draws = itertools.count()

    def device_for(self, recorded: str) -> torch.device:
        """Return the device under test, unless the program kept this tensor on the CPU beside a GPU."""
        return self.device if recorded == self._recorded_device else torch.device("cpu")

    def layout_of(self, tensor: TensorRecord) -> TensorLayout:
        if tensor.layout != STRIDED:
            raise NotReplayed("a workload does not hold the structure of a sparse or nested tensor")
        dtype, device = torch_constant("dtype", tensor.dtype), self.device_for(tensor.device)
        return TensorLayout(tensor.shape, tensor.strides, tensor.offset, dtype, device, tensor.is_conjugate)

    def tensor(self, record: TensorRecord, domain: Domain = Domain.SIGNED) -> Tensor:
        """Return numbers of the domain, a mask that is half true, or whole numbers from 1 to 7."""
        layout = self.layout_of(record)
        storage = layout.empty_storage()
        period = self._draw(min(len(storage), _POOL_LENGTH), layout, domain)
        if len(period):
            whole = len(storage) - len(storage) % len(period)
            storage[:whole].view(-1, len(period)).copy_(period)
            storage[whole:].copy_(period[: len(storage) - whole])
        return layout.view_of(storage)

    def _draw(self, count: int, layout: TensorLayout, domain: Domain) -> Tensor:
        draw = next(self._draws)
        start = draw * _START_STEP % _POOL_LENGTH
        values = _pool(draw % _POOLS, domain, layout.device)[start : start + count]
        if layout.dtype.is_complex:
            return torch.complex(values, values.flip(0)).to(layout.dtype)
        if layout.dtype == torch.bool:
            return values > 0
        if not layout.dtype.is_floating_point:
            values = values.abs().mul_(3).add_(1)
        return values.to(layout.dtype)


def add_saved_inputs(call: OperatorCall) -> list[str]:
    """Give a backward call what its forward kernel would have saved, and return the names of those arguments.

    Made-up statistics or indices would not agree with the other inputs. Other calls are left as they are.
    """
    if call.name in _OF_THEIR_OUTPUT:
        overwrite(call["output"], getattr(torch, _OF_THEIR_OUTPUT[call.name])(call["output"], call["dim"]))
        return ["output"]
    forward = _FORWARDS.get(call.name)
    if forward is None or call["train"] is False:
        return []
    operator = getattr(getattr(torch.ops.aten, forward.operator), call.op._overloadname, None)
    operator = operator or getattr(torch.ops.aten, forward.operator).default
    known = {**call.arguments, **forward.others(call)}
    arguments = {
        argument.name: known[argument.name] for argument in operator._schema.arguments if argument.name in known
    }
    saved = dict(zip(forward.results.split(), invoke(operator, arguments)))
    saved.pop("-", None)
    call.arguments.update(saved)
    return list(saved)


def overwrite(tensor: Tensor, values: Tensor) -> None:
    """Copy values into a tensor, even into one that is expanded."""
    values = values.expand(tensor.shape)
    for dim, stride in enumerate(tensor.stride()):
        if stride == 0 and tensor.shape[dim] > 1:
            tensor, values = tensor.narrow(dim, 0, 1), values.narrow(dim, 0, 1)
    tensor.copy_(values)


@functools.lru_cache(maxsize=None)
def _pool(seed: int, domain: Domain, device: torch.device) -> Tensor:
    """Return the pool twice in a row, so that a slice may start anywhere."""
    layout = TensorLayout((_POOL_LENGTH,), (1,), 0, torch.float32, torch.device("cpu"))
    return ValueMaker(seed).numbers(layout, domain).repeat(2).to(device)


@dataclass(frozen=True)
class _Forward:
    """The forward operator of a backward one. Its arguments are the backward's of the same names."""

    operator: str
    # For each of its results, the backward's argument that takes it. "-" marks one that none takes.
    results: str
    # Its arguments that the backward lacks, or has under other names
    others: Callable[[OperatorCall], dict[str, Any]] = field(default=lambda call: {})


def _no_bias(call: OperatorCall) -> dict[str, Any]:
    return {"bias": None, "eps": _EPSILON}


def _batch_statistics(call: OperatorCall) -> dict[str, Any]:
    return {"bias": None, "running_mean": None, "running_var": None, "training": True, "momentum": 0.1}


def _pooled_size(dimensions: int) -> Callable[[OperatorCall], dict[str, Any]]:
    return lambda call: {"output_size": list(call["grad_output"].shape[-dimensions:])}


def _bag_table(call: OperatorCall) -> dict[str, Any]:
    gradient = call["grad"]
    table = torch.arange(call["num_weights"], device=gradient.device).to(gradient.dtype)
    weight = table[:, None].expand(-1, gradient.shape[1]).contiguous()
    return {"weight": weight, "include_last_offset": len(call["offsets"]) > len(gradient)}


_FORWARDS = {
    "native_batch_norm_backward": _Forward("native_batch_norm", "- save_mean save_invstd", _batch_statistics),
    "native_layer_norm_backward": _Forward("native_layer_norm", "- mean rstd", lambda call: {"eps": _EPSILON}),
    "native_group_norm_backward": _Forward("native_group_norm", "- mean rstd", _no_bias),
    "_weight_norm_interface_backward": _Forward(
        "_weight_norm_interface", "- saved_norms", lambda call: {"v": call["saved_v"], "g": call["saved_g"]}
    ),
    "max_pool2d_with_indices_backward": _Forward("max_pool2d_with_indices", "- indices"),
    "max_pool3d_with_indices_backward": _Forward("max_pool3d_with_indices", "- indices"),
    "adaptive_max_pool2d_backward": _Forward("adaptive_max_pool2d", "- indices", _pooled_size(2)),
    "adaptive_max_pool3d_backward": _Forward("adaptive_max_pool3d", "- indices", _pooled_size(3)),
    "nll_loss_backward": _Forward("nll_loss_forward", "- total_weight"),
    "nll_loss2d_backward": _Forward("nll_loss2d_forward", "- total_weight"),
    "log_sigmoid_backward": _Forward("log_sigmoid_forward", "- buffer"),
    "_ctc_loss_backward": _Forward("_ctc_loss", "neg_log_likelihood log_alpha"),
    "_embedding_bag_backward": _Forward("_embedding_bag", "- offset2bag bag_size maximum_indices", _bag_table),
}
