"""Operators that a plain rerun on the CPU cannot judge: the kernel is missing or differs, or a tensor is sparse."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, Iterator, Sequence

import torch
from torch import Tensor

from .calls import OperatorCall
from .comparing import widened
from .indexing import sampling_backward
from .judgements import SAME_KERNEL, CannotVerify
from .parts import Expected, Operand, Part, Rule, axes_except, broadcast
from .rerun import Rerun, magnitude, rerun_part, with_more_slack, with_sensitivity
from .rounding import growth, inexact, narrow_unit, operand_unit, underflow, unit, working_unit

_aten = torch.ops.aten
# cuDNN samples only bilinearly, with zeros outside and with the corners aligned.
_SAMPLING = {"interpolation_mode": 0, "padding_mode": 0, "align_corners": True}


def sparse_part(rerun: Rerun) -> Part:
    """Judge an operator with a sparse input or output, which may store the same values in many ways.

    Sparse outputs are compared at every place where either side has an entry.
    """
    inputs = [widened(each) for each in rerun.inputs]
    actuals = [widened(each) for each in rerun.outputs.values()]
    references = rerun(inputs)
    places = [
        None
        if actual.layout == torch.strided
        else torch.cat([_sparse_entries(actual)[0], _sparse_entries(other)[0]]).unique()
        for actual, other in zip(actuals, references)
    ]

    def dense(outputs: Sequence[Tensor]) -> list[Tensor]:
        return [each if at is None else _sparse_values_at(at, each) for at, each in zip(places, outputs)]

    terms = sum(tensor.numel() if tensor.layout == torch.strided else tensor._nnz() for tensor in inputs)
    share = growth(terms + 64, rerun.dtype) + 8 * narrow_unit(rerun.dtype)

    def reference() -> list[Expected]:
        return [Expected(each, share * magnitude(each)) for each in dense(references)]

    def second_look() -> list[Expected]:
        return with_sensitivity(lambda moved: dense(rerun(moved)), inputs, reference(), 4 * unit(rerun.dtype))

    outputs = {
        name if at is None else f"{name}.values()": Operand(values.to(given.dtype))
        for (name, given), at, values in zip(rerun.outputs.items(), places, dense(actuals))
    }
    return Part([], outputs, reference, second_look if inexact(rerun.dtype) else None)


def _sparse_entries(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """One number for the place of each entry, and the values."""
    entries = (tensor if tensor.is_sparse else tensor.to_sparse_coo()).coalesce()
    places = entries.indices().new_zeros(entries._nnz())
    for size, index in zip(entries.shape, entries.indices()):
        places = places * size + index
    return places, entries.values()


def _sparse_values_at(places: Tensor, tensor: Tensor) -> Tensor:
    """`places` are sorted, and include the tensor's own."""
    own, values = _sparse_entries(tensor)
    return values.new_zeros(len(places), *values.shape[1:]).index_copy_(0, torch.searchsorted(places, own), values)


def _as(call: OperatorCall, op: Any, **arguments: Any) -> OperatorCall:
    return replace(call, op=op, arguments=arguments)


def _sample(call: OperatorCall) -> Iterator[Part]:
    twin = _as(call, _aten.grid_sampler_2d.default, input=call["self"], grid=call["grid"], **_SAMPLING)
    yield rerun_part(Rerun(twin))


def _sample_backward(call: OperatorCall) -> Iterator[Part]:
    tensors = {"grad_output": call["grad_output"], "input": call["self"], "grid": call["grid"]}
    twin = _as(call, _aten.grid_sampler_2d_backward.default, **tensors, **_SAMPLING, output_mask=[True, True])
    return sampling_backward(twin)


def _log_sigmoid_backward(call: OperatorCall) -> Iterator[Part]:
    """Only the CPU's kernel reads the buffer."""
    axes = axes_except(call.result.dim())
    share = 32 * working_unit(call.result.dtype) + 2 * narrow_unit(call.result.dtype)

    def reference(gradient: Tensor, x: Tensor) -> list[Expected]:
        return [Expected(gradient * torch.sigmoid(-x), share * gradient.abs())]

    inputs = [broadcast(call[name], axes) for name in ("grad_output", "self")]
    yield Part(inputs, {"result": Operand(call.result, axes)}, reference)


def _distances(call: OperatorCall) -> Iterator[Part]:
    """As the root of |a|² + |b|² - 2ab, whose cancellation shows in the square."""
    left, right, dtype = call["x1"], call["x2"], call.result.dtype
    share = growth(left.shape[-1], dtype) + 4 * (narrow_unit(dtype) + operand_unit(call, dtype, "matmul"))

    def reference(a: Tensor, b: Tensor) -> list[Expected]:
        sizes = a.square().sum(-1, keepdim=True) + b.square().sum(-1).unsqueeze(-2)
        square = (sizes - 2 * a @ b.mT).clamp_(min=0)
        value, error = square.sqrt(), sizes.mul_(2 * share).add_(underflow(dtype) + 1e-30)
        return [Expected(value, error / torch.maximum(value, error.sqrt()))]

    batch = axes_except(call.result.dim() - 2)
    inputs = [broadcast(left, f"{batch}I."), broadcast(right, f"{batch}J.")]
    yield Part(inputs, {"result": Operand(call.result, f"{batch}IJ")}, reference)


def _cdist(call: OperatorCall) -> Iterator[Part]:
    many = max(call["x1"].shape[-2], call["x2"].shape[-2]) > 25
    if call["p"] == 2 and (call["compute_mode"] == 1 or (not call["compute_mode"] and many)):
        return _distances(call)
    return iter([rerun_part(Rerun(call))])


def _distance_backward(call: OperatorCall) -> Iterator[Part]:
    """For the largest difference, the kernel looks for the one that equals the saved distance, as it was rounded."""
    if call["p"] != math.inf:
        yield rerun_part(Rerun(call))
        return
    if call.on_cpu:
        raise CannotVerify(SAME_KERNEL)
    rerun = Rerun(call)
    share = growth(call["grad"].numel() + 64, rerun.dtype)

    def reference(*tensors: Tensor) -> list[Expected]:
        values = rerun(tensors) if rerun.dtype == torch.float64 else rerun.in_float32(tensors)
        return [Expected(value, share * magnitude(value)) for value in values]

    yield Part([Operand(each) for each in rerun.inputs], {"result": Operand(call.result)}, reference)


def _histogram(call: OperatorCall) -> Iterator[Part]:
    """Mixtures of experts count integers, which only a GPU can."""
    if call["self"].is_floating_point() or call["min"] == call["max"]:
        yield rerun_part(Rerun(call))
        return
    bins, low, high = call["bins"], int(call["min"]), int(call["max"])

    def reference(values: Tensor) -> list[Expected]:
        inside = values[(values >= low) & (values <= high)].long()
        places = ((inside - low) * bins // (high - low)).clamp_(max=bins - 1)
        return [Expected(places.bincount(minlength=bins).to(values.dtype))]

    yield Part([Operand(call["self"])], {"result": Operand(call.result)}, reference)


def _ctc_loss(call: OperatorCall) -> Iterator[Part]:
    """cuDNN normalises the scores itself, and gives their gradient with the loss."""
    scores = call["log_probs"]
    lengths = [torch.as_tensor(call[name], device="cpu").tolist() for name in ("input_lengths", "target_lengths")]
    share = growth(len(scores), scores.dtype)

    def reference(values: Tensor, targets: Tensor) -> list[Expected]:
        given = values.log_softmax(2), targets.long(), *lengths
        loss, paths = _aten._ctc_loss(*given, call["blank"])
        gradient = _aten._ctc_loss_backward(torch.ones_like(loss), *given, loss, paths, call["blank"], True)
        # Probabilities are multiplied as sums of logarithms, which grow to the size of the loss.
        errors = (share * (loss + 1)).nan_to_num(math.inf, math.inf)
        loss_errors = errors.masked_fill(loss.isinf(), 0) if call["zero_infinity"] else errors
        return [
            Expected(loss.nan_to_num(posinf=0), loss_errors),
            Expected(gradient, errors[:, None] * magnitude(gradient)),
        ]

    outputs = {"loss": Operand(call.result[0]), "gradient": Operand(call.result[1])}
    yield Part([Operand(scores), Operand(call["targets"])], outputs, reference)


def _ctc_loss_backward(call: OperatorCall) -> Iterator[Part]:
    """Each frame rounds logarithms as large as the loss, and their errors become the probabilities' relative ones."""
    rerun = Rerun(call)
    share = 4 * math.sqrt(len(call["log_probs"])) * working_unit(rerun.dtype)

    def from_logarithms(value: Tensor, *tensors: Tensor) -> Tensor:
        given = rerun.arguments_with(tensors)
        sizes = value.abs() + given["log_probs"].exp() * given["grad"].abs()[:, None]
        return sizes * given["neg_log_likelihood"].abs()[:, None] * share

    # The table of paths always holds minus infinity, which excuses nothing.
    contagious = [call[name] for name in ("grad", "log_probs", "neg_log_likelihood")]
    yield replace(with_more_slack(rerun_part(rerun), from_logarithms), contagious=contagious)


def _cross_entropy_of_logits(call: OperatorCall) -> Iterator[Part]:
    """For a sure "no", torch takes the logit from nearly itself."""
    rerun = Rerun(call)

    def from_logits(value: Tensor, logits: Tensor, target: Tensor, *weights: Tensor) -> Tensor:
        sizes = rerun([logits.abs(), torch.zeros_like(target), *(tensor.abs() for tensor in weights)])[0]
        return sizes * (2 * unit(rerun.dtype))

    yield with_more_slack(rerun_part(rerun), from_logits)


RULES: dict[str, Rule] = {
    "cudnn_grid_sampler": _sample,
    "cudnn_grid_sampler_backward": _sample_backward,
    "_cudnn_ctc_loss": _ctc_loss,
    "_ctc_loss_backward": _ctc_loss_backward,
    "binary_cross_entropy_with_logits": _cross_entropy_of_logits,
    "histc": _histogram,
    "log_sigmoid_backward": _log_sigmoid_backward,
    "_euclidean_dist": _distances,
    "_cdist_forward": _cdist,
    "_cdist_backward": _distance_backward,
    "_pdist_backward": _distance_backward,
}
