"""Dropout and other random operators: what can be judged of a result without knowing the numbers that were drawn."""

from __future__ import annotations

import itertools
import math
from typing import Iterator

import torch
from torch import Tensor

from .calls import Arguments, OperatorCall, invoke
from .judgements import ILL_CONDITIONED, RANDOM, CannotVerify, FaultKind, Mismatched
from .parts import Expected, Operand, Part, Rule, axes_except
from .rounding import unit, working_unit

# The chance that a sound generator is blamed
_FALSE_ALARM_CHANCE = 1e-12
# The host holds a byte for each.
_MOST_ATTENTION_WEIGHTS = 1 << 30

# No sound generator gives this many equal numbers in a row, but memory that was never written does.
_TAIL_LENGTH = 256
_CONTINUOUS = ("rand", "rand_like", "randn", "randn_like")


def draws_a_mask(call: OperatorCall) -> bool:
    if call.name.startswith("_scaled_dot_product"):
        return bool(call["dropout_p"]) and not call.name.endswith("backward")
    return call.name in RULES


def share_kept(mask: Tensor, draws: int, probability: float) -> Part:
    """By Hoeffding's inequality. A kernel may also draw only eight bits for each element."""
    slack = math.sqrt(math.log(2 / _FALSE_ALARM_CHANCE) / (2 * draws)) + 2 / 256
    share, expected = torch.tensor([int(mask.cpu().count_nonzero()) / draws, probability], device="cpu").double()
    return Part([], {"the share that is kept": Operand(share)}, lambda: [Expected(expected, slack)])


def attention_mask(call: OperatorCall) -> Tensor:
    """The weights that fused attention kept, as [batch, head, query, key] on the host.

    The kernel stores only its seed, from which its backward pass draws the mask again. When all weights are 1 and the
    incoming gradient is an identity matrix, the gradient of the values is the mask, for as many queries as a value has
    features. That takes nothing from the generator.
    """
    query, key, value = call["query"], call["key"], call["value"]
    shape = *query.shape[:3], key.shape[2]
    if math.prod(shape) > _MOST_ATTENTION_WEIGHTS or call["compute_log_sumexp"] is False or call["dropout_p"] == 1:
        raise CannotVerify(RANDOM)
    backward = call.op if call.name.endswith("backward") else getattr(torch.ops.aten, f"{call.name}_backward").default
    known = _saved_for_backward(call)
    known.update({name: _zeros_in_layout(known[name]) for name in ("logsumexp", "attn_bias")})
    # torch keeps cuDNN's plans by the strides of the query, but not of the gradient. Ours must not be the program's.
    known["query"] = _zeros_by_position(query, gap=8)
    identity = known["out"] = known["grad_out"] = known["grad_out_"] = _zeros_by_position(known["out"])
    known["grad_input_mask"] = [True, True, True, False]
    arguments = {argument.name: known[argument.name] for argument in backward._schema.arguments}

    mask = torch.empty(shape, dtype=torch.bool, device="cpu")
    group, features = query.shape[1] // key.shape[1], value.shape[-1]
    for member, start in itertools.product(range(group), range(0, shape[2], features)):
        queries = slice(start, min(start + features, shape[2]))
        identity.zero_()[:, member::group, queries].diagonal(0, -2, -1).fill_(1)
        weights = invoke(backward, arguments)[2][..., : queries.stop - start].mT
        if not weights.isfinite().all():
            raise CannotVerify(ILL_CONDITIONED)
        mask[:, member::group, queries] = weights.ne(0).contiguous().cpu()
    return mask


def impossible_draw(call: OperatorCall) -> Mismatched | None:
    """Return what shows that random numbers cannot have been drawn. Those that can are still not verified."""
    draws = call.result
    if not isinstance(draws, Tensor) or draws.layout != torch.strided or not draws.numel() or draws.is_complex():
        return None
    if call.name == "multinomial":
        chances = call["self"].gather(-1, draws.clamp(0, call["self"].shape[-1] - 1))
        return _outside("the least probability of a drawn class", float(chances.amin()), 5e-324, math.inf)
    if call.name == "randperm" and draws.dtype == torch.int64:
        seen = torch.zeros(len(draws), dtype=torch.bool, device=draws.device)
        seen[draws.clamp(0, len(draws) - 1)] = True
        return _outside("the number of different values", int(seen.count_nonzero()), len(draws), len(draws))

    limits = _limits(call, draws.dtype)
    if limits is None:
        return None
    least, most = draws.amin().item(), draws.amax().item()
    fault = _outside("the least value", least, *limits) or _outside("the largest value", most, *limits)
    if not fault and call.name in _CONTINUOUS and draws.numel() >= _TAIL_LENGTH and draws.is_contiguous():
        different = len(set(draws.view(-1)[-_TAIL_LENGTH:].tolist()))
        fault = _outside(f"the number of different values among the last {_TAIL_LENGTH}", different, 2, _TAIL_LENGTH)
    return fault


def _dropout(call: OperatorCall) -> Iterator[Part]:
    """Which elements it drops is random, but how many, and what becomes of the others, is not."""
    (output, mask), axes = call.result, axes_except(call["input"].dim())
    keeps = 1.0 if call["train"] is False else 1 - call["p"]

    def reference(values: Tensor, kept: Tensor) -> list[Expected]:
        value = values * kept / (keeps or 1)
        return [Expected(value, value.abs().mul_(4 * working_unit(output.dtype)))]

    inputs = [Operand(call["input"], axes), Operand(mask, axes)]
    yield Part(inputs, {"result": Operand(output, axes)}, reference, contagious=[call["input"]])
    if mask.numel():
        yield share_kept(mask, mask.numel(), keeps)


def _bernoulli(call: OperatorCall) -> Iterator[Part]:
    """What cannot be a draw is wrong. What can be one is still not verified."""
    mask, axes = call.result, axes_except(call.result.dim())
    yield Part([Operand(mask, axes)], {"result": Operand(mask, axes)}, lambda x: [Expected(x.ne(0).to(x.dtype))])
    if mask.numel() and isinstance(call["p"], float):
        yield share_kept(mask, mask.numel(), call["p"])
    raise CannotVerify(RANDOM)


def _saved_for_backward(call: OperatorCall) -> Arguments:
    known = {"attn_bias": None, **{argument.name: call[argument.name] for argument in call.op._schema.arguments}}
    if not call.name.endswith("backward"):
        sequences = [] if "efficient" in call.name else ["cum_seq_q", "cum_seq_k", "max_q", "max_k"]
        known.update(zip(["out", "logsumexp", *sequences, "philox_seed", "philox_offset"], call.result))
    return known


def _zeros_by_position(tensor: Tensor, gap: int = 0) -> Tensor:
    """In the layout that all kernels take, with `gap` elements between the members of the batch."""
    batch, heads, positions, features = tensor.shape
    size = positions * heads * features
    return tensor.new_zeros(batch, size + gap).as_strided(tensor.shape, (size + gap, features, heads * features, 1))


def _zeros_in_layout(tensor: Tensor | None) -> Tensor | None:
    """With the strides, and the padding at the end of rows, that kernels insist on."""
    if tensor is None:
        return None
    return tensor.new_zeros(max(map(math.prod, zip(tensor.shape, tensor.stride()))) or 1).as_strided(
        tensor.shape, tensor.stride()
    )


def _limits(call: OperatorCall, dtype: torch.dtype) -> tuple[float, float] | None:
    """Return the least and the largest value that can be drawn, with room for rounding."""
    if call.name in ("randint", "randint_like") and not dtype.is_floating_point and isinstance(call["high"], int):
        return call["low"] or 0, call["high"] - 1
    if not dtype.is_floating_point:
        return None
    if call.name in ("rand", "rand_like"):
        return 0, 1
    if call.name in ("randn", "randn_like"):
        return -40, 40
    if call.name == "uniform":
        margin = 4 * unit(dtype) * max(abs(call["from"]), abs(call["to"])) + torch.finfo(dtype).tiny
        return call["from"] - margin, call["to"] + margin
    return None


def _outside(name: str, value: float, least: float, most: float) -> Mismatched | None:
    if least <= value <= most:
        return None
    return Mismatched(name, (), value, most if value > most else least, math.nan, 0.0, 1, 1, kind=FaultKind.BAD_DRAW)


RULES: dict[str, Rule] = {"native_dropout": _dropout, "bernoulli": _bernoulli}
