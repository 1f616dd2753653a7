"""Sums, norms, softmax, sorting and the other operators that work along some dimensions."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Callable, Iterator, Sequence

import torch
from torch import Tensor

from .calls import OperatorCall
from .comparing import widened
from .parts import Expected, Operand, Part, Rule, axes_except, for_all
from .rerun import Rerun, rerun_part
from .rounding import growth, inexact, narrow_unit, partial_sums, squared, tree_chain, underflow, unit, working_unit

_STREAMED_BYTES = 32 << 20
_EXACT = "amax amin aminmax any all count_nonzero"


def summed(
    name: str,
    output: Tensor,
    tensor: Tensor,
    dims: Sequence[int],
    mean: bool = False,
    chain: float = math.inf,
    narrow_chain: float = 0,
) -> Part:
    """`chain` is as in `growth`, and `narrow_chain` is how many partial sums may be added in the output's own type."""
    terms = math.prod(tensor.shape[dim] for dim in dims)
    share = growth(terms, output.dtype, chain) + narrow_chain * narrow_unit(output.dtype)
    # With `dtype=`, the terms are rounded first. The CPU also rounds some partial sums.
    rounding = unit(output.dtype) if unit(output.dtype) > unit(tensor.dtype) or not tensor.is_cuda else 0.0
    vanished = terms * underflow(torch.promote_types(output.dtype, torch.float32))
    in_memory_order = sorted(dims, key=tensor.stride, reverse=True)

    def expect(total: Tensor, squares: Tensor, partial: Tensor | None = None) -> list[Expected]:
        spread = squares.sqrt()
        slack = share * (total.abs() + spread) + 8 * rounding * spread + vanished
        if partial is not None:
            partial = partial.reshape(total.shape)
            slack += share * (partial - total.abs()).clamp_(min=0) + 2 * rounding * partial
        return [Expected(total / terms, slack / terms) if mean else Expected(total, slack)]

    if len(dims) == tensor.dim():
        ordered = tensor.permute(in_memory_order)

        def streamed(*partial: Tensor) -> list[Expected]:
            both = _streamed_sum(
                ordered, lambda x: torch.stack([x.sum(), torch.vdot(x.flatten(), x.flatten())])
            ).reshape(2, *output.shape)
            return expect(both[0], both[1].real, *partial)

        def measured() -> list[Expected]:
            return streamed(_streamed_sum(ordered, lambda x: partial_sums(x.flatten())))

        return Part([], {name: Operand(output)}, streamed, measured)

    keep = output.dim() == tensor.dim()

    def reference(x: Tensor, *partial: Tensor) -> list[Expected]:
        return expect(x.sum(dims, keep), squared(x).sum(dims, keep), *partial)

    def second_look(x: Tensor) -> list[Expected]:
        return reference(x, partial_sums(x.movedim(in_memory_order, list(range(-len(dims), 0))).flatten(-len(dims))))

    axes, output_axes = _reduced_axes(tensor, dims, output)
    return Part([Operand(tensor, axes)], {name: Operand(output, output_axes)}, reference, second_look)


def _reduced_dims(call: OperatorCall) -> list[int]:
    dims, rank = call["dim"], call["self"].dim()
    dims = [dims] if isinstance(dims, int) else dims or range(rank)
    return sorted(dim % rank for dim in dims) if rank else []


def _reduced_axes(tensor: Tensor, dims: Sequence[int], output: Tensor) -> tuple[str, str]:
    """The axes of a reduction's input and output."""
    axes = axes_except(tensor.dim(), dims)
    return axes, axes if output.dim() == tensor.dim() else axes.replace(".", "")


def _streamed_sum(tensor: Tensor, of: Callable[[Tensor], Tensor]) -> Tensor:
    """A sum over a tensor of any size on the CPU, a piece at a time."""
    whole = Operand(tensor, axes_except(tensor.dim()))
    pieces = Part([whole], {}, lambda: [])
    return sum(of(widened(whole.cut(block))) for block in pieces.blocks(pieces.lengths_within(_STREAMED_BYTES)))


def _chain(tensor: Tensor, dims: Sequence[int]) -> float:
    """The CPU makes a tree only of terms that are evenly spaced in memory, and adds such runs one after the other."""
    if tensor.is_cuda:
        return tree_chain(tensor.numel())
    run, next_stride = 1, None
    for dim in sorted((dim for dim in dims if tensor.shape[dim] > 1), key=tensor.stride):
        if next_stride not in (None, tensor.stride(dim)):
            break
        run, next_stride = run * tensor.shape[dim], tensor.stride(dim) * tensor.shape[dim]
    terms = math.prod(tensor.shape[dim] for dim in dims)
    # Its tree has four levels, and each thread makes its own.
    return tree_chain(terms) + terms / run + min(torch.get_num_threads(), terms / 2**15)


def _sum(call: OperatorCall) -> Iterator[Part]:
    tensor, output = call["self"], call.result
    if (
        inexact(tensor.dtype)
        and inexact(output.dtype)
        and tensor.is_complex() == output.is_complex()
        and tensor.numel()
    ):
        dims = _reduced_dims(call)
        yield summed("result", output, tensor, dims, call.name == "mean", _chain(tensor, dims))
    else:
        yield from _along_dims(call)


def _along_dims(call: OperatorCall) -> Iterator[Part]:
    rerun = Rerun(call, promotes=True)
    axes, output_axes = _reduced_axes(call["self"], _reduced_dims(call), next(iter(rerun.outputs.values())))
    # Squares vanish in float32 long before their root would.
    is_root = call.name in ("norm", "linalg_vector_norm", "std", "std_mean")
    floor = math.sqrt(call["self"].numel() * underflow(torch.float32)) if is_root else 0.0
    yield rerun_part(rerun, {"self": axes}, output_axes, exact=call.name in _EXACT.split(), floor=floor)


def _lost_one_by_one(powers: Tensor, total: Tensor, dims: Sequence[int]) -> Tensor:
    """The CPU adds a norm's powers one by one, however many they are, so each is rounded to the total's last bit.

    Gives the share of the total that this loses, for each of the sizes that a lane's total passes through.
    """
    last_bit = total.log2().floor_().sub_(23).exp2_()
    bits = [last_bit / 2**smaller for smaller in range(6)]
    return torch.stack([(powers / bit).round_().mul_(bit).sub_(powers).sum(dims, True) for bit in bits]) / total


def _with_losses(expected: Expected, losses: Tensor) -> list[Expected]:
    share = losses.abs().sum(0).nan_to_num_(0.0).reshape(expected.value.shape)
    return [Expected(expected.value, (share * expected.value + expected.slack).masked_fill_(share > 0.5, math.inf))]


def _whole_norm(name: str, output: Tensor, tensor: Tensor, order: float) -> Part:
    def reference() -> list[Expected]:
        total = _streamed_sum(tensor, lambda x: torch.linalg.vector_norm(x, order) ** order).reshape(output.shape)
        value = total ** (1 / order)
        # The powers are added in float32, where they may overflow or vanish.
        working = torch.float64 if output.dtype == torch.float64 else torch.float32
        vanished = (tensor.numel() * underflow(working)) ** (1 / order)
        chain = 2 * tree_chain(tensor.numel()) if tensor.is_cuda else math.inf
        slack = value * (growth(tensor.numel(), output.dtype, chain) + unit(output.dtype)) + vanished
        return [Expected(value, slack.masked_fill(total > torch.finfo(working).max, math.inf))]

    def second_look() -> list[Expected]:
        (expected,) = reference()
        total = expected.value.flatten() ** order
        losses = _streamed_sum(tensor, lambda x: _lost_one_by_one(x.abs().flatten() ** order, total, [0]))
        return _with_losses(expected, losses)

    return Part([], {name: Operand(output)}, reference, second_look if _adds_one_by_one(output) else None)


def _adds_one_by_one(norm: Tensor) -> bool:
    return not norm.is_cuda and norm.dtype != torch.float64


def _norm(call: OperatorCall) -> Iterator[Part]:
    tensor, order, dims = call["self"], call["ord"], _reduced_dims(call)
    if order in (1, 2) and tensor.numel() and len(dims) == tensor.dim():
        yield _whole_norm("result", call.result, tensor, order)
        return
    (part,) = _along_dims(call)

    def second_look(x: Tensor) -> list[Expected]:
        powers = x.abs() ** order
        (expected,) = (part.second_look or part.reference)(x)
        return _with_losses(expected, _lost_one_by_one(powers, powers.sum(dims, True), dims))

    yield replace(part, second_look=second_look) if _adds_one_by_one(call.result) and 0 < order < math.inf else part


def _foreach_norm(call: OperatorCall) -> Iterator[Part]:
    if call["ord"] not in (1, 2):
        yield rerun_part(Rerun(call))
        return
    for at, (tensor, output) in enumerate(zip(call["self"], call.result)):
        if tensor.numel():
            yield _whole_norm(f"result[{at}]", output, tensor, call["ord"])
        else:
            zero = Expected(torch.zeros((), dtype=torch.float64, device="cpu"))
            yield Part([], {f"result[{at}]": Operand(output)}, lambda zero=zero: [zero])


def _softmax(call: OperatorCall) -> Iterator[Part]:
    tensor, output, dim = call["self"], call.result, call["dim"]
    share = growth(tensor.shape[dim] if tensor.dim() else 1, output.dtype)
    step = 8 * working_unit(output.dtype)
    narrow = 2 * narrow_unit(output.dtype)

    def reference(scores: Tensor) -> list[Expected]:
        if call["dtype"] is not None:
            scores = scores.to(call["dtype"]).double()
        shifted = scores - scores.amax(dim, keepdim=True)
        weights = shifted.exp()
        total = weights.sum(dim, keepdim=True)
        slack = shifted.abs().nan_to_num_(0.0, 0.0).mul_(step).add_(share + narrow)
        if call.name == "_log_softmax":
            # Some kernels add the maximum to the logarithm, and then subtract both.
            slack += step * scores.amax(dim, keepdim=True).abs() + narrow * total.log()
            return [Expected(shifted.sub_(total.log()), slack)]
        weights /= total
        if call.name == "_safe_softmax":
            weights.masked_fill_(scores.isneginf().all(dim, keepdim=True), 0)
        return [Expected(weights, slack.mul_(weights))]

    axes = axes_except(tensor.dim(), [dim])
    yield Part([Operand(tensor, axes)], {"result": Operand(output, axes)}, reference)


def _softmax_backward(call: OperatorCall) -> Iterator[Part]:
    incoming, dim, dtype = call["grad_output"], call["dim"], call.result.dtype
    terms = incoming.shape[dim] if incoming.dim() else 1
    share = growth(terms, dtype) + 2 * narrow_unit(incoming.dtype)

    def reference(gradient: Tensor, output: Tensor) -> list[Expected]:
        if call.name == "_log_softmax_backward_data":
            weights, own = output.exp(), gradient
        else:
            weights, own = output, gradient * output
        slack = (weights * own.abs().sum(dim, keepdim=True)).add_(own.abs()).mul_(share)
        slack.add_(weights, alpha=terms * underflow(incoming.dtype)).add_(underflow(incoming.dtype))
        return [Expected(own - weights * own.sum(dim, keepdim=True), slack)]

    axes = axes_except(incoming.dim(), [dim])
    inputs = [Operand(incoming, axes), Operand(call["output"], axes)]
    yield Part(inputs, {"result": Operand(call.result, axes)}, reference, contagious=[incoming])


def _selection(call: OperatorCall) -> Iterator[Part]:
    """Operators that pick elements and say where they were. Among equal elements, any index is right."""
    rerun, source = Rerun(call), call["self"]
    if call.name in ("max", "min", "median", "nanmedian") and len(rerun.outputs) == 1:
        yield rerun_part(rerun, exact=True)
        return
    indices, dim = list(rerun.outputs.values())[-1], call["dim"]
    if dim is None:
        axes = output_axes = ""
    else:
        axes, output_axes = _reduced_axes(source, [dim], indices)

    def reference(values: Tensor, given: Tensor) -> list[Expected]:
        *picked, ours = rerun([values], **({"sorted": True} if call["sorted"] is False else {}))
        if call["stable"]:
            return [Expected(picked[0]), Expected(ours)]
        if call["sorted"] is False and values.dim():
            # Any order is right, so take the kernel's.
            theirs = values.gather(dim, given.clamp(0, values.shape[dim] - 1))
            order = theirs.argsort(dim=dim, descending=call["largest"])
            picked, ours = [picked[0].scatter(dim, order, picked[0])], ours.scatter(dim, order, ours)
        expected = (
            _either_index(values.flatten(), 0, given, ours) if dim is None else _either_index(values, dim, given, ours)
        )
        if call.name in ("sort", "topk") and values.dim():
            repeats = given.sort(dim).values.diff(dim=dim).eq(0).any(dim, keepdim=True)
            expected = torch.where(repeats, ours, expected)
        return [*map(Expected, picked), Expected(expected)]

    outputs = {name: Operand(each, output_axes) for name, each in rerun.outputs.items()}
    yield Part([Operand(source, axes), Operand(indices, output_axes)], outputs, reference)


def _max_pooling(call: OperatorCall) -> Iterator[Part]:
    rerun, source = Rerun(call), call["self"]
    leading = source.dim() - (3 if "3d" in call.name else 2)
    axes = axes_except(leading)

    def reference(images: Tensor, given: Tensor) -> list[Expected]:
        values, ours = rerun([images])
        return [Expected(values), Expected(_either_index(images.flatten(leading), leading, given, ours))]

    outputs = {name: Operand(each, axes) for name, each in rerun.outputs.items()}
    yield Part([Operand(source, axes), Operand(call.result[1], axes)], outputs, reference)


def _either_index(source: Tensor, dim: int, given: Tensor, ours: Tensor) -> Tensor:
    """The kernel's index where it points at the same value as ours, and ours elsewhere."""
    if not source.dim() or not given.numel():
        return ours
    shape = list(source.shape)
    shape[dim] = -1
    inside = given.clamp(0, source.shape[dim] - 1)
    values = [source.gather(dim, each.reshape(shape)).reshape(ours.shape) for each in (inside, ours)]
    return torch.where(_same_values(*values), inside, ours)


def _same_values(one: Tensor, other: Tensor) -> Tensor:
    return (one == other) | (one.isnan() & other.isnan())


# All but the operators that pick elements and say where they were
ARITHMETIC_RULES: dict[str, Rule] = {
    **for_all("sum mean", _sum),
    **for_all(f"{_EXACT} var std var_mean std_mean logsumexp nansum prod norm", _along_dims),
    **for_all("_softmax _log_softmax _safe_softmax", _softmax),
    **for_all("_softmax_backward_data _log_softmax_backward_data", _softmax_backward),
    "linalg_vector_norm": _norm,
    "_foreach_norm": _foreach_norm,
}
RULES: dict[str, Rule] = {
    **ARITHMETIC_RULES,
    **for_all("max min argmax argmin median nanmedian kthvalue mode sort topk cummax cummin", _selection),
    **for_all("max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d", _max_pooling),
}
