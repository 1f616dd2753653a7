"""Tell which of a call's tensors the cheap checks look at."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ...operators.calls import tensors_in
from ...operators.judging import is_unusual
from ..distinct import DistinctCall
from ..operator_info import OperatorInfo
from .held import is_measurable
from .peaks import peak_of


def main_outputs(operator: OperatorInfo, result: Any) -> list[Tensor]:
    """List the results that hold numbers. Attention's later results are seeds and padded statistics."""
    if isinstance(result, Tensor):
        return [result] if is_measurable(result) else []
    if not isinstance(result, (list, tuple)):
        return []
    return [output for output in result[: operator.repeated_outputs or None] if is_measurable(output)]


def outputs_to_measure(operator: OperatorInfo, distinct: DistinctCall, args: Any, result: Any) -> list[Tensor]:
    """List the results to measure. A foreach call returns nothing, and writes to its first list."""
    if not (operator.is_measured and distinct.is_plain):
        return []
    if result is None and operator.is_foreach:
        result = args[0]
    outputs = main_outputs(operator, result)
    if distinct.is_on_gpu and operator.may_wait:  # A copy to the host may not have arrived yet.
        return [output for output in outputs if output.is_cuda and not is_unusual(output)]
    return outputs


def written_tensors(operator: OperatorInfo, args: Any, kwargs: Any) -> list[Tensor]:
    tensors: list[Tensor] = []
    for position, name in operator.written:
        value = args[position] if position < len(args) else kwargs.get(name)
        tensors += value if operator.is_foreach and type(value) is list else tensors_in(value)
    return [tensor for tensor in tensors if tensor.layout is torch.strided]


def is_tracked(args: Any) -> bool:
    """Tell whether autograd records a call."""
    return bool(torch.is_grad_enabled()) and any(tensor.requires_grad for tensor in tensors_in(args))


def is_sound(outputs: list[Tensor], differences: list[Tensor]) -> bool:
    """Tell whether results on the CPU are finite, and equal to their repeats."""
    if differences:
        return not any(map(peak_of, differences))
    return all(math.isfinite(output.sum()) or math.isfinite(peak_of(output)) for output in outputs)
