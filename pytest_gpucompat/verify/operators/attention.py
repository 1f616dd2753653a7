"""Fused attention: the flash, efficient and cuDNN kernels, and the CPU's flash kernel."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, Iterator, Mapping

import torch
from torch import Tensor

from .calls import OperatorCall
from .judgements import NO_REFERENCE, RANDOM, CannotVerify
from .parts import Expected, Operand, Part, Reference, Rule
from .randomness import attention_mask, share_kept
from .rounding import growth, narrow_unit, operand_unit, underflow, working_unit

_KERNELS = [
    f"_scaled_dot_product_{kernel}"
    for kernel in ("flash_attention", "efficient_attention", "cudnn_attention", "flash_attention_for_cpu")
]

# Before, a row that is masked throughout was meant to give NaN.
_MASKED_ROWS_ARE_ZERO = torch.__version__ >= "2.5"

# Options for which the dense rule has no counterpart
_PACKED_ONLY_OPTIONS = ("seqused_k", "alibi_slopes", "block_table")


class _Attention:
    """All is viewed as [batch, key head, query head of that key head, position, feature]."""

    def __init__(self, call: OperatorCall) -> None:
        query, key, value = call["query"], call["key"], call["value"]
        if query.dim() != 4 or key.shape[:2] != value.shape[:2] or len(query) != len(key):
            raise CannotVerify(NO_REFERENCE, "packed or broadcast inputs")
        self._call = call
        self.dtype = query.dtype
        self._key_heads, self._queries, self._keys = key.shape[1], query.shape[2], key.shape[2]
        self.scale = query.shape[-1] ** -0.5 if call["scale"] is None else call["scale"]
        # The weights are rounded to the input's type for the second product. float32 is made of three TF32 products.
        self.rounding = 2 * narrow_unit(self.dtype) + 64 * working_unit(self.dtype)
        self.rounding += operand_unit(call, self.dtype, "matmul") if call.on_cpu else 0.0
        self.summing = growth(max(self._queries, self._keys), self.dtype)
        self.feature_summing = growth(query.shape[-1], self.dtype)
        # Only CUDA's flash kernel aligns the causal mask with the last key.
        shift = self._keys - self._queries if "flash" in call.name and not call.on_cpu else 0
        self._positions = torch.arange(self._queries, device="cpu") + shift
        self._kept = attention_mask(call) if call["dropout_p"] else None
        self.gain = 1 / (1 - call["dropout_p"])

    def after_dropout(self, weights: Tensor, kept: Tensor | None) -> Tensor:
        return weights if kept is None else weights.mul_(kept).mul_(self.gain)

    def dropout_rate(self) -> Iterator[Part]:
        if self._kept is not None and self._kept.numel():
            visible = int((self._positions + 1).clamp(0, self._keys).sum())
            draws = visible * math.prod(self._kept.shape[:2]) if self._call["is_causal"] else self._kept.numel()
            yield share_kept(self._kept, draws, 1 / self.gain)

    def view(self, tensor: Tensor | None, axes: str) -> Operand:
        if tensor is None:
            return Operand(None)
        heads = (self._key_heads, -1) if tensor.shape[1] > 1 else (1, 1)
        return Operand(tensor.unflatten(1, heads), axes, tensor.shape)

    def rows(self, statistic: Tensor | None, axes: str) -> Operand:
        """One number for each query. The efficient kernel pads them."""
        if statistic is None or not statistic.numel():
            return Operand(None)
        return self.view(statistic.flatten(2)[:, :, : self._queries, None], axes)

    def operands(self, of_queries: str, of_keys: str) -> list[Operand]:
        call = self._call
        bias = call["attn_mask"] if call["attn_bias"] is None else call["attn_bias"]
        if bias is not None:
            bias = bias[(None,) * (4 - bias.dim())]
        return [
            self.view(call["query"], of_queries),
            self.view(call["key"], of_keys),
            self.view(bias, of_queries + of_keys[-1]),
            Operand(self._positions, of_queries[-1]),
            Operand(torch.arange(self._keys, device="cpu"), of_keys[-1]),
            self.view(call["value"], of_keys),
            self.view(self._kept, of_queries + of_keys[-1]),
        ]

    def scores(self, q: Tensor, k: Tensor, bias: Tensor | None, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
        """With their absolute errors, which become the relative errors of the weights."""
        scores = (q @ k.mT).mul_(self.scale)
        errors = (q.abs() @ k.abs().mT).mul_(abs(self.scale) * self.feature_summing)
        if bias is not None:
            scores += bias
            errors += bias.abs().nan_to_num_(0.0, 0.0).mul_(8 * working_unit(self.dtype))
        if self._call["is_causal"]:
            scores.masked_fill_(columns > rows[:, None], -math.inf)
        return scores, errors

    def part(self, inputs: list[Operand], outputs: Mapping[str, Operand], reference: Reference) -> Part:
        call = self._call
        group = call["query"].shape[1] // self._key_heads

        def scratch(lengths: Mapping[str, int]) -> int:
            rows = lengths.get("g", group) * lengths.get("q", self._queries)
            return lengths["b"] * lengths["h"] * rows * lengths.get("k", self._keys)

        given = [call[name] for name in ("query", "key", "value", "out", "grad_out", "grad_out_")]
        contagious = [tensor for tensor in given if tensor is not None]
        # In float16 the scores' gradient may overflow on the way.
        may_overflow = self.dtype == torch.float16 and call.name.endswith("backward")
        stays_finite = _MASKED_ROWS_ARE_ZERO and not may_overflow
        return Part(inputs, outputs, reference, scratch=scratch, contagious=contagious, stays_finite=stays_finite)


def _dense_forward(call: OperatorCall) -> Iterator[Part]:
    attention = _Attention(call)

    def reference(*tensors: Tensor) -> list[Expected]:
        q, k, bias, rows, columns, v, kept = tensors
        scores, errors = attention.scores(q, k, bias, rows, columns)
        normaliser = scores.logsumexp(-1, keepdim=True)
        weights = scores.sub_(normaliser.nan_to_num(math.nan, math.inf, 0.0)).exp_()
        row_error = errors.mul_(weights).sum(-1, keepdim=True) + attention.summing
        # In a row that is masked throughout, the mask swallows the scores, and kernels differ in what they make of it.
        row_error.masked_fill_(normaliser.isneginf() | (row_error > 1), math.inf)
        errors.add_(weights, alpha=attention.rounding + attention.summing)
        value, slack = attention.after_dropout(weights, kept) @ v, attention.after_dropout(errors, kept) @ v.abs()
        slack += row_error * value.abs() + underflow(attention.dtype) * attention.gain * v.abs().sum(-2, keepdim=True)
        normaliser_slack = row_error + attention.rounding + 16 * working_unit(attention.dtype) * normaliser.abs()
        return [Expected(value, slack), Expected(normaliser.nan_to_num(math.nan, 0.0, 0.0), normaliser_slack)]

    normaliser = None if call["compute_log_sumexp"] is False else call.result[1]
    if normaliser is not None:  # Kernels mark a masked row with either infinity, or with zero.
        normaliser = normaliser.nan_to_num(math.nan, 0.0, 0.0)
    outputs = {"output": attention.view(call.result[0], "bhgq"), "logsumexp": attention.rows(normaliser, "bhgq")}
    yield attention.part(attention.operands("bhgq", "bh.."), outputs, reference)
    yield from attention.dropout_rate()


def _dense_backward(call: OperatorCall) -> Iterator[Part]:
    attention = _Attention(call)
    incoming = call["grad_out_"] if call["grad_out"] is None else call["grad_out"]
    wanted = call["grad_input_mask"] or [True, True, True, False]
    of_query, of_key, of_value, of_bias = (each if want else None for each, want in zip([*call.result, None], wanted))
    share, floor = attention.rounding + attention.summing, underflow(attention.dtype)

    def gradients(*tensors: Tensor) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
        """The weights after dropout and the gradient of the scores, each with its slack."""
        q, k, bias, rows, columns, v, kept, gradient, output, normaliser = tensors
        scores, errors = attention.scores(q, k, bias, rows, columns)
        masked = normaliser.isinf()
        weights = scores.sub_(normaliser.masked_fill(masked, math.inf)).clamp_(max=1).exp_()
        row_error = normaliser.abs().masked_fill_(masked, 0).mul_(16 * working_unit(attention.dtype))
        errors.add_(row_error + share).mul_(weights)
        errors.masked_fill_((errors > 1) | (row_error > 1), math.inf)
        products = gradient * output
        differences = attention.after_dropout(gradient @ v.mT, kept).sub_(products.sum(-1, keepdim=True))
        # Where the two nearly cancel, their own errors remain.
        slack = (gradient.abs() @ v.abs().mT).mul_(attention.feature_summing * attention.gain)
        slack += products.abs().sum(-1, keepdim=True) * (attention.feature_summing + attention.rounding)
        slack += underflow(attention.dtype) * (gradient.abs().sum(-1, keepdim=True) + gradient.shape[-1])
        errors += floor
        slack.mul_(weights).addcmul_(errors, differences.abs()).add_(floor / min(1, abs(attention.scale) or 1))
        differences *= weights
        if attention.dtype == torch.float16:
            slack.masked_fill_(differences.abs() > torch.finfo(torch.float16).max, math.inf)
        return (attention.after_dropout(weights, kept), attention.after_dropout(errors, kept)), (differences, slack)

    def by_query(*tensors: Tensor) -> list[Expected]:
        of_scores, slack = gradients(*tensors)[1]
        k = tensors[1] * attention.scale
        return [Expected(of_scores @ k, slack @ k.abs()), Expected(of_scores, slack)]

    def by_key(*tensors: Tensor) -> list[Expected]:
        weights, of_scores = gradients(*tensors)
        return [
            Expected((value.mT @ other).sum(2, keepdim=True), (slack.mT @ other.abs()).sum(2, keepdim=True))
            for (value, slack), other in ((of_scores, tensors[0] * attention.scale), (weights, tensors[7]))
        ]

    def operands(of_queries: str, of_keys: str) -> list[Operand]:
        given = attention.view(incoming, of_queries), attention.view(call["out"], of_queries)
        return [*attention.operands(of_queries, of_keys), *given, attention.rows(call["logsumexp"], of_queries)]

    outputs = {"grad_query": attention.view(of_query, "bhgq"), "grad_bias": attention.view(of_bias, "bhgq")}
    yield attention.part(operands("bhgq", "bh.."), outputs, by_query)
    outputs = {"grad_key": attention.view(of_key, "bh.k"), "grad_value": attention.view(of_value, "bh.k")}
    yield attention.part(operands("bh..", "bh.k"), outputs, by_key)


def _refuse_packed(call: OperatorCall) -> Iterator[Part]:
    raise CannotVerify(RANDOM if call["dropout_p"] else NO_REFERENCE)


def _packed_flash_forward(call: OperatorCall) -> Iterator[Part]:
    """Flash attention on packed sequences, as nested tensors and `torch.nn.attention.varlen` call it."""
    op = torch.ops.aten._scaled_dot_product_flash_attention.default
    for queries, keys in _sequences(call):
        result = _as_dense(call.result[0], queries), _packed_normaliser(call, call.result[1], queries)
        yield from _dense_parts(call, op, queries, keys, result)


def _packed_flash_backward(call: OperatorCall) -> Iterator[Part]:
    op = torch.ops.aten._scaled_dot_product_flash_attention_backward.default
    for queries, keys in _sequences(call):
        result = [_as_dense(gradient, positions) for gradient, positions in zip(call.result, (queries, keys, keys))]
        saved = {name: _as_dense(call[name], queries) for name in ("grad_out", "out")}
        saved["logsumexp"] = _packed_normaliser(call, call["logsumexp"], queries)
        yield from _dense_parts(call, op, queries, keys, result, **saved)


def _sequences(call: OperatorCall) -> Iterator[tuple[slice, slice]]:
    """Yield the positions of each sequence's queries and keys."""
    if call["dropout_p"]:
        raise CannotVerify(RANDOM)
    has_window = call["window_size_left"] not in (None, -1) or call["window_size_right"] not in (None, -1, 0)
    if has_window or call["query"].dim() != 3 or any(call[name] is not None for name in _PACKED_ONLY_OPTIONS):
        raise CannotVerify(NO_REFERENCE)
    queries, keys = call["cum_seq_q"].tolist(), call["cum_seq_k"].tolist()
    for at in range(len(queries) - 1):
        if queries[at] < queries[at + 1] and keys[at] < keys[at + 1]:
            yield slice(queries[at], queries[at + 1]), slice(keys[at], keys[at + 1])


def _as_dense(packed: Tensor, positions: slice) -> Tensor:
    """View [position, head, feature] as [1, head, position, feature]."""
    return packed[positions].transpose(0, 1)[None]


def _packed_normaliser(call: OperatorCall, logsumexp: Tensor, queries: slice) -> Tensor:
    if logsumexp.shape != (call["query"].shape[1], len(call["query"])):  # Older releases pad each sequence.
        raise CannotVerify(NO_REFERENCE)
    return logsumexp[None, :, queries]


def _dense_parts(call: OperatorCall, op: Any, queries: slice, keys: slice, result: Any, **more: Any) -> Iterator[Part]:
    """Judge one of the packed sequences as a batch of one, by the rule for dense attention."""
    arguments = {
        "query": _as_dense(call["query"], queries),
        "key": _as_dense(call["key"], keys),
        "value": _as_dense(call["value"], keys),
        "dropout_p": 0.0,
        "is_causal": call["is_causal"] or call["window_size_right"] == 0,
        "scale": call["scale"],
        **more,
    }
    dense = replace(call, op=op, arguments=arguments, result=result)
    for part in RULES[dense.name](dense):
        outputs = {f"{name} (sequence at {queries.start})": output for name, output in part.outputs.items()}
        yield replace(part, outputs=outputs)


# All but flash attention on packed sequences, which gets no trial on made-up inputs
GENERAL_RULES: dict[str, Rule] = {
    **dict.fromkeys(_KERNELS, _dense_forward),
    **{f"{kernel}_backward": _dense_backward for kernel in _KERNELS},
    **{
        f"_{kernel}_attention_{direction}": _refuse_packed
        for kernel in ("efficient", "cudnn")
        for direction in ("forward", "backward")
    },
}
RULES: dict[str, Rule] = {
    **GENERAL_RULES,
    "_flash_attention_forward": _packed_flash_forward,
    "_flash_attention_backward": _packed_flash_backward,
}
