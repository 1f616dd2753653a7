"""Batch, layer, group and RMS norm, which differ only in the dimensions that they average over.

SyncBatchNorm has an operator for each of its steps, since the ranks exchange statistics between them. torch has those
for GPUs only.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Iterator, Sequence

import torch
from torch import Tensor

from .calls import OperatorCall
from .judgements import expect_shape
from .parts import Expected, Operand, Part, Rule, axes_except, for_all
from .rounding import growth, narrow_unit, sum_slack, underflow, unit, working_unit

_FORWARD = """
    native_batch_norm cudnn_batch_norm miopen_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training
    _batch_norm_with_update _batch_norm_no_update native_layer_norm native_group_norm _fused_rms_norm
"""
_BACKWARD = """
    native_batch_norm_backward cudnn_batch_norm_backward miopen_batch_norm_backward batch_norm_backward
    native_layer_norm_backward native_group_norm_backward _fused_rms_norm_backward
"""


@dataclass
class _Layout:
    """Views that give data, statistics and parameters one rank, so that they broadcast."""

    shape: Sequence[int]
    averaged: Sequence[int]
    # The dimensions that share a weight
    shared: Sequence[int]

    def __post_init__(self) -> None:
        self.axes = axes_except(len(self.shape), self.averaged)
        self.count = math.prod(self.shape[dim] for dim in self.averaged)

    def _view(self, tensor: Tensor | None, collapsed: Sequence[int], axes: str | None) -> Operand:
        if tensor is None or not tensor.numel():
            return Operand(None)
        shape = [1 if dim in collapsed else size for dim, size in enumerate(self.shape)]
        return Operand(tensor.reshape(shape), axes or self.axes, tensor.shape)

    def data(self, tensor: Tensor | None, axes: str | None = None) -> Operand:
        return self._view(tensor, (), axes)

    def statistic(self, tensor: Tensor | None, axes: str | None = None) -> Operand:
        return self._view(tensor, self.averaged, axes)

    def parameter(self, tensor: Tensor | None, axes: str | None = None) -> Operand:
        return self._view(tensor, self.shared, axes)


def _layout(call: OperatorCall) -> _Layout:
    shape = call["input"].shape
    rank = len(shape)
    if "batch_norm" in call.name:
        others = [0, *range(2, rank)]
        return _Layout(shape, others, others)
    if "group_norm" in call.name:
        grouped = [shape[0], call["group"], shape[1] // call["group"], *shape[2:]]
        return _Layout(grouped, range(2, rank + 1), [0, *range(3, rank + 1)])
    leading = rank - len(call["normalized_shape"])
    return _Layout(shape, range(leading, rank), range(leading))


def _first(call: OperatorCall, *names: str) -> Any:
    return next((call[name] for name in names if call[name] is not None), None)


def _epsilon(call: OperatorCall) -> float:
    given = call["epsilon"] if call["eps"] is None else call["eps"]
    return 2 * working_unit(call["input"].dtype) if given is None else given


def _uses_running_statistics(call: OperatorCall) -> bool:
    if call.name in ("_native_batch_norm_legit_no_training", "_batch_norm_no_update"):
        return True
    return _first(call, "training", "train", "update") is False


def _forward(call: OperatorCall) -> Iterator[Part]:
    if not call["input"].numel():
        return
    layout, epsilon, dtype = _layout(call), _epsilon(call), call["input"].dtype
    centred, frozen = "rms" not in call.name, _uses_running_statistics(call)
    result, saved_mean, saved_scale = call.result[:3] if centred else (call.result[0], None, call.result[1])
    expect_shape("result", result.shape, call["input"].shape)
    dims, count = list(layout.averaged), layout.count
    momentum = call["exponential_average_factor"] if call["momentum"] is None else call["momentum"]
    summing, step = 0.0 if frozen else growth(count, dtype), 8 * working_unit(dtype)
    # A kernel may round the statistics to the type that it stores them in, and then use them.
    stored = (call["running_var"] if frozen else saved_scale).dtype
    largest = torch.finfo(torch.promote_types(dtype, torch.float32)).max
    storing = step + 2 * narrow_unit(stored)

    def reference(x: Tensor, weight: Tensor, bias: Tensor, old_mean: Tensor, old_variance: Tensor) -> list[Expected]:
        if frozen:
            mean, variance, deviation = old_mean, old_variance, x - old_mean
        else:
            mean = x.mean(dims, keepdim=True) if centred else x.new_zeros(())
            deviation = x - mean
            variance = deviation.square().mean(dims, keepdim=True)
        # The variance may have been found as the mean square less the squared mean.
        mean_square = variance + mean.square()
        mean_error = summing * mean_square.sqrt() + storing * mean.abs() + underflow(stored)
        variance_error = summing * mean_square + mean_error.square() + underflow(stored)
        variance_error.masked_fill_(mean_square * count > largest, math.inf)
        scale = (variance + epsilon).rsqrt()
        scale_share = variance_error * scale.square() / 2 + storing

        gain = scale if weight is None else scale * weight
        slack = deviation.abs().mul_(scale_share + narrow_unit(dtype)).add_(mean_error).mul_(gain.abs())
        value = deviation.mul_(gain)
        if bias is not None:
            value += bias
            slack += step * bias.abs()
        expected = [Expected(value, slack), Expected(mean, mean_error), Expected(scale, scale * scale_share)]
        if old_mean is not None and not frozen:
            unbiased = count / (count - 1) if count > 1 else math.nan
            news = (old_mean, mean, mean_error), (old_variance, variance * unbiased, variance_error * unbiased)
            rounding = step + 4 * unit(call["running_mean"].dtype)
            for old, new, error in news:
                slack = abs(momentum) * error + rounding * (old.abs() + abs(momentum) * new.abs())
                expected.append(Expected(torch.lerp(old, new, momentum), slack))
        return expected

    running = ("running_mean", "running_var")
    inputs = [layout.data(call["input"]), layout.parameter(call["weight"]), layout.parameter(call["bias"])]
    inputs += [layout.statistic(call[name]) for name in running]
    outputs = {"result": layout.data(result)}
    if not frozen:
        outputs.update(mean=layout.statistic(saved_mean), rstd=layout.statistic(saved_scale))
        outputs.update({name: layout.statistic(call.written.get(name)) for name in running})
    yield Part(inputs, outputs, reference, contagious=[call["input"]])


def _backward(call: OperatorCall) -> Iterator[Part]:
    if not call["input"].numel():
        return
    layout, dtype, frozen = _layout(call), call["input"].dtype, _uses_running_statistics(call)
    centred = "rms" not in call.name
    wanted = call["output_mask"] or [True] * 3
    of_input, of_weight, of_bias = [*(each if want else None for each, want in zip(call.result, wanted)), None][:3]
    saved_mean = call["running_mean"] if frozen else _first(call, "save_mean", "mean")
    saved_scale = call["running_var"] if frozen else _first(call, "save_invstd", "save_var", "rstd")
    step = 8 * working_unit(dtype) + 2 * narrow_unit(dtype)
    narrow = 0.0 if call.name.startswith("cudnn") else narrow_unit(dtype)

    given = [_first(call, "grad_out", "grad_output"), call["input"]]

    def operands(axes: str) -> list[Operand]:
        data = [layout.data(tensor, axes) for tensor in given]
        return [*data, layout.statistic(saved_mean, axes), layout.statistic(saved_scale, axes)]

    def standardised(x: Tensor, mean: Tensor | None, scale: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Also the size of what was subtracted, since a kernel may subtract it only after summing."""
        scale = (scale + _epsilon(call)).rsqrt() if frozen else scale
        offset = torch.zeros_like(scale) if mean is None else mean * scale
        return (x * scale).sub_(offset), offset.abs(), scale

    def total(terms: Tensor, dims: Sequence[int], rounding: float, scale: Tensor) -> Expected:
        if not dims:
            return Expected(terms, step * terms.abs())
        value = terms.sum(list(dims), keepdim=True)
        spread = torch.linalg.vector_norm(terms, 2, list(dims), keepdim=True)
        count = math.prod(layout.shape[dim] for dim in dims)
        slack = sum_slack(value, spread, count, dtype)
        if rounding:
            # torch's own kernels round terms and partial sums to the input's type, before they are scaled.
            reach = value.abs() + min(8, math.sqrt(count)) * spread
            slack += 4 * rounding * reach + count * underflow(dtype) * scale.clamp(min=1)
            slack.masked_fill_(reach > torch.finfo(dtype).max * scale.clamp(max=1), math.inf)
        return Expected(value, slack)

    def moments(
        g: Tensor, x: Tensor, offset: Tensor, scale: Tensor, dims: Sequence[int], rounding: float
    ) -> list[Expected]:
        scale = scale.amax(list(dims), keepdim=True) if dims else scale
        weighted, plain, hidden = (total(g * factor, dims, rounding, scale) for factor in (x, 1, offset))
        return [Expected(weighted.value, weighted.slack + 2 * hidden.slack), plain]

    def input_gradient(g: Tensor, x: Tensor, mean: Tensor, scale: Tensor, weight: Tensor | None) -> list[Expected]:
        x, offset, scale = standardised(x, mean, scale)
        g = g if weight is None else g * weight
        if frozen:
            return [Expected(g * scale, 2 * step * (g * scale).abs())]
        (slope, slope_error), (level, level_error) = (
            (value / layout.count, (slack + step * value.abs()) / layout.count)
            for value, slack in moments(g, x, offset, scale, layout.averaged, narrow)
        )
        slack = x.abs().mul_(slope_error).add_(2 * step * offset * slope.abs() + level_error).add_(g.abs(), alpha=step)
        value = x.mul_(-slope).add_(g).sub_(level if centred else 0)
        return [Expected(value.mul_(scale), slack.mul_(scale))]

    def parameter_gradients(g: Tensor, x: Tensor, mean: Tensor, scale: Tensor) -> list[Expected]:
        x, offset, scale = standardised(x, mean, scale)
        rounding = narrow
        if call.on_cpu and "layer_norm" in call.name:
            # That kernel adds row after row in the input's own type.
            rounding *= math.prod(layout.shape[dim] for dim in layout.shared) ** 0.5
        return moments(g, x, offset, scale, layout.shared, rounding)

    if of_input is not None:
        inputs = [*operands(layout.axes), layout.parameter(call["weight"])]
        yield Part(inputs, {"grad_input": layout.data(of_input)}, input_gradient, contagious=given)
    axes = axes_except(len(layout.shape), layout.shared)
    gradients = {"grad_weight": of_weight, "grad_bias": of_bias}
    outputs = {name: layout.parameter(each, axes) for name, each in gradients.items()}
    yield Part(operands(axes), outputs, parameter_gradients, contagious=given)


def _sync_statistics(call: OperatorCall) -> Iterator[Part]:
    share = growth(call["input"].numel() / call["input"].shape[1], call["input"].dtype)

    def reference(x: Tensor) -> list[Expected]:
        variance, mean = torch.var_mean(x, _non_channel_dims(x), unbiased=False, keepdim=True)
        mean_square, scale = variance + mean.square(), (variance + call["eps"]).rsqrt()
        return [Expected(mean, share * mean_square.sqrt()), Expected(scale, share * (scale + mean_square * scale**3))]

    outputs = {name: _by_channel(call, each) for name, each in zip(("mean", "invstd"), call.result)}
    yield Part(_operands_by_channel(call, "input"), outputs, reference)


def _sync_gathered_statistics(call: OperatorCall) -> Iterator[Part]:
    epsilon, momentum = call["eps"], call["momentum"]
    share = growth(len(call["mean"]), call["mean"].dtype)

    def reference(means: Tensor, scales: Tensor, counts: Tensor, *running: Tensor | None) -> list[Expected]:
        weights = (counts / counts.sum())[:, None]
        mean = (weights * means).sum(0)
        variance = (weights * (scales**-2 - epsilon + (means - mean).square())).sum(0)
        size = (weights * (scales**-2 + means.square())).sum(0)
        scale = (variance + epsilon).rsqrt()
        expected = [Expected(mean, share * size.sqrt()), Expected(scale, share * size * scale**3)]
        news = (mean, size.sqrt()), (variance * counts.sum() / (counts.sum() - 1), 2 * size)
        for old, (new, reach) in zip(running, news):
            if old is not None:
                rounding = share + unit(call["running_mean"].dtype)
                expected.append(Expected(torch.lerp(old, new, momentum), rounding * (old.abs() + reach)))
        return expected

    inputs = [Operand(call[name]) for name in ("mean", "invstd", "counts", "running_mean", "running_var")]
    outputs = {"mean": call.result[0], "invstd": call.result[1], **call.written}
    yield Part(inputs, {name: Operand(each) for name, each in outputs.items()}, reference)


def _sync_normalise(call: OperatorCall) -> Iterator[Part]:
    step = 8 * working_unit(call["input"].dtype)

    def reference(x: Tensor, mean: Tensor, scale: Tensor, weight: Tensor | None, bias: Tensor | None) -> list[Expected]:
        gain = scale if weight is None else scale * weight
        shift = torch.zeros_like(gain) if bias is None else bias
        return [Expected((x - mean) * gain + shift, step * ((x.abs() + mean.abs()) * gain.abs() + shift.abs()))]

    yield Part(
        _operands_by_channel(call, "input mean invstd weight bias"),
        {"result": _by_channel(call, call.result)},
        reference,
    )


def _sync_gradient_sums(call: OperatorCall) -> Iterator[Part]:
    dtype, count = call["input"].dtype, call["input"].numel() / call["input"].shape[1]

    def total(terms: Tensor) -> Expected:
        value = terms.sum(_non_channel_dims(terms), keepdim=True)
        spread = torch.linalg.vector_norm(terms, 2, _non_channel_dims(terms), keepdim=True)
        return Expected(value, sum_slack(value, spread, count, dtype) + 4 * narrow_unit(dtype) * spread)

    def reference(gradient: Tensor, x: Tensor, mean: Tensor, scale: Tensor) -> list[Expected]:
        plain, weighted = total(gradient), total(gradient * (x - mean))
        return [plain, weighted, Expected(weighted.value * scale, weighted.slack * scale), plain]

    names = "sum_dy", "sum_dy_xmu", "grad_weight", "grad_bias"
    wanted = call["input_g"], call["input_g"], call["weight_g"], call["bias_g"]
    outputs = {name: _by_channel(call, each if want else None) for name, each, want in zip(names, call.result, wanted)}
    yield Part(_operands_by_channel(call, "grad_out input mean invstd"), outputs, reference)


def _sync_input_gradient(call: OperatorCall) -> Iterator[Part]:
    step, count = 16 * working_unit(call["input"].dtype), float(call["count"].sum())

    def reference(
        gradient: Tensor, x: Tensor, mean: Tensor, scale: Tensor, weight: Tensor | None, plain: Tensor, weighted: Tensor
    ) -> list[Expected]:
        gain, slope = scale if weight is None else scale * weight, scale.square() * weighted / count
        size = gradient.abs() + plain.abs() / count + (x.abs() + mean.abs()) * slope.abs()
        return [Expected((gradient - plain / count - (x - mean) * slope) * gain, step * size * gain.abs())]

    inputs = _operands_by_channel(call, "grad_out input mean invstd weight sum_dy sum_dy_xmu")
    yield Part(inputs, {"result": _by_channel(call, call.result)}, reference)


def _by_channel(call: OperatorCall, tensor: Tensor | None) -> Operand:
    """Data as it is, and one number for each channel so that it broadcasts against the data."""
    if tensor is None or tensor.dim() > 1:
        return Operand(tensor, ".c")
    return Operand(tensor.reshape(1, -1, *[1] * (call["input"].dim() - 2)), ".c", tensor.shape)


def _operands_by_channel(call: OperatorCall, names: str) -> list[Operand]:
    return [_by_channel(call, call[name]) for name in names.split()]


def _non_channel_dims(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


# All but the steps of SyncBatchNorm, which get no trial with made-up statistics or weights
GENERAL_RULES: dict[str, Rule] = {**for_all(_FORWARD, _forward), **for_all(_BACKWARD, _backward)}
RULES: dict[str, Rule] = {
    **GENERAL_RULES,
    "batch_norm_stats": _sync_statistics,
    "batch_norm_gather_stats_with_counts": _sync_gathered_statistics,
    "batch_norm_elemt": _sync_normalise,
    "batch_norm_backward_reduce": _sync_gradient_sums,
    "batch_norm_backward_elemt": _sync_input_gradient,
}
