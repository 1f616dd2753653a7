"""Matrix products, and the bound that they share with convolutions."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Callable, Iterator, Mapping

import torch
from torch import Tensor
from torch.nn.functional import pad

from .calls import OperatorCall
from .comparing import widened
from .judgements import NO_REFERENCE, CannotVerify, expect_shape
from .parts import Block, Expected, Operand, Part, Rule, broadcast, for_all
from .reductions import summed
from .rerun import Rerun, rerun_part
from .rounding import TF32_UNIT, growth, inexact, narrow_unit, operand_unit, squared, tree_chain, underflow, unit

# Independent roundings add up to less than this many times their root sum of squares.
_DEVIATIONS = 8
_SPLITS = 8
# cuBLASLt may split a long sum into this many, and add them one by one in a narrow type. It does so for few results.
_MOST_NARROW_SPLITS, _TERMS_OF_A_SPLIT, _MOST_SPLIT_RESULTS = 64, 64, 1 << 20
# That the CPU multiplies again in full
_MOST_PRODUCTS = 1 << 31

# Summing more columns would hide one wrong element behind the rounding of the others.
_CHECKSUM_COLUMNS = 32
_ROWS_AT_ONCE = 512


@dataclass
class Bilinear:
    """Sums of `terms` products, each of an element of one operand and an element of the other."""

    apply: Callable[[Tensor, Tensor], Tensor]
    terms: int
    dtype: torch.dtype
    # The relative errors of an operand as the kernel reads it, and of a partial sum as it stores it
    operand_error: float
    partial_error: float
    # The dimension of the first operand along which a kernel would split the sum
    summed_dim: int
    alpha: complex = 1
    beta: complex = 1
    # How many partial sums may be added one by one in the result's own type
    narrow_splits: int = 0
    has_half_operands: bool = False

    def part(self, name: str, output: Operand, left: Operand, right: Operand, addend: Operand) -> Part:
        contagious = [left.tensor, right.tensor]
        self.has_half_operands = left.tensor is not None and left.tensor.dtype == torch.float16
        return Part([left, right, addend], {name: output}, self.first_look, self.second_look, contagious=contagious)

    def spread(self, left: Tensor, right: Tensor) -> Tensor:
        """The root sum of squares of each result's terms."""
        return self.apply(squared(left), squared(right)).sqrt_()

    @property
    def share_of_spread(self) -> float:
        return growth(self.terms, self.dtype) + _DEVIATIONS * (self.operand_error + self.partial_error)

    def first_look(self, left: Tensor, right: Tensor, addend: Tensor | None) -> list[Expected]:
        value, spread = self.apply(left, right), self.spread(left, right)
        size = value.abs()
        summing = growth(self.terms, self.dtype)
        rounding = self.operand_error + self.partial_error
        slack = torch.add(size * (summing + 2 * rounding), spread, alpha=self.share_of_spread)
        if self.dtype == torch.float16:
            # A partial sum may underflow, or overflow where the total does not.
            slack.add_(_DEVIATIONS * underflow(self.dtype))
            slack.masked_fill_(size.add_(spread, alpha=4) > torch.finfo(self.dtype).max, math.inf)
        else:
            slack.add_(self.terms * underflow(self.dtype))
        if self.alpha != 1:
            value, slack = value * self.alpha, slack * abs(self.alpha)
        if addend is not None and self.beta != 0:
            value = torch.add(value, addend, alpha=self.beta)
            share = summing + 2 * max(unit(self.dtype), self.partial_error)
            slack.add_(addend.abs(), alpha=abs(self.beta) * share)
        return [Expected(value, slack)]

    def second_look(self, left: Tensor, right: Tensor, addend: Tensor | None) -> list[Expected]:
        """Errors are not independent when values repeat, or when large partial sums cancel. So measure them."""
        value, slack = self.first_look(left, right, addend)[0]
        scale = abs(self.alpha)
        if self.operand_error == TF32_UNIT and not left.is_complex():
            exact = self.apply(left, right)
            for carry in (0, 1 << 12):
                slack += (self.apply(_as_tf32(left, carry), _as_tf32(right, carry)) - exact).abs_().mul_(scale)
        if self.has_half_operands:
            # Tensor cores line up a subnormal operand as if it were the smallest normal one, and cut the sum off there.
            lifted = [side.abs().clamp_(min=torch.finfo(torch.float16).tiny).mul_(side != 0) for side in (left, right)]
            slack += self.spread(*lifted).mul_(scale * growth(self.terms, self.dtype))
        if self.narrow_splits > _SPLITS:
            walk = 2.5 * (math.sqrt(self.narrow_splits) - math.sqrt(_SPLITS)) * self.partial_error
            slack += (value.abs() + scale * self.spread(left, right)).mul_(walk)
        length = left.shape[self.summed_dim]
        width = max(1, -(-length // _SPLITS))
        share = scale * (growth(self.terms / _SPLITS, self.dtype) + 2 * self.partial_error)
        for start in range(0, length, width):
            span = (self.summed_dim, start, min(width, length - start))
            piece = torch.zeros_like(left)
            piece.narrow(*span).copy_(left.narrow(*span))
            slack += self.apply(piece, right).abs().mul_(share)
        return [Expected(value, slack)]


def _as_tf32(values: Tensor, carry: int) -> Tensor:
    """With 13 bits of float32 cut off, or rounded off if `carry` is half of the last bit that stays."""
    return values.float().view(torch.int32).add(carry).bitwise_and_(-(1 << 13)).view(torch.float32).double()


def _multiply(left: Tensor, right: Tensor) -> Tensor:
    # Through bmm, so that a fault in `mm` is not in its reference too.
    return torch.bmm(left, right) if left.dim() == 3 else torch.bmm(left[None], right[None])[0]


def _matrix_product(call: OperatorCall, left: Tensor, right: Tensor) -> Bilinear:
    dtype = call.result.dtype
    partial_error = narrow_unit(dtype)
    if left.dtype == torch.float16 and call.settings.get("cuda.matmul.allow_fp16_accumulation"):
        partial_error = unit(left.dtype) * max(1, math.sqrt(left.shape[-1]) / _DEVIATIONS)
    product = Bilinear(_multiply, left.shape[-1], dtype, operand_unit(call, left.dtype, "matmul"), partial_error, -1)
    kind = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype)
    may_split = call.settings.get(f"cuda.matmul.allow_{kind}_reduced_precision_reduction")
    if may_split and call.result.numel() <= _MOST_SPLIT_RESULTS:
        product.narrow_splits = min(_MOST_NARROW_SPLITS, product.terms // _TERMS_OF_A_SPLIT)
    return product


def _matmul(call: OperatorCall) -> Iterator[Part]:
    if not inexact(call.result.dtype):
        yield rerun_part(Rerun(call), exact=True)
        return
    *others, left, right = [each for name, each in call.arguments.items() if isinstance(each, Tensor) and name != "out"]
    output, addend = call.result, others[0] if others else None
    if left.dim() == 1 and left.numel() and left.dtype == torch.float32 and not call.on_cpu:
        # With only one result, no other shows a fault when its terms cancel.
        yield summed("result", output, widened(left) * widened(right), [0], chain=2 * tree_chain(len(left)))
        return
    if call.name == "addbmm":
        left, right = left.transpose(0, 1).flatten(1), right.flatten(0, 1)
    columns = right.shape[-1:] if right.dim() > 1 else ()
    expect_shape("result", output.shape, [*left.shape[:-1], *columns])
    product = _matrix_product(call, left, right)
    if addend is not None:
        product.alpha, product.beta = call["alpha"], call["beta"]

    if right.dim() == 1:
        conjugated = call.name == "vdot"
        product.apply = lambda a, b: ((a.conj_physical() if conjugated else a) * b).sum(-1)
        axes = left_axes = "i" if left.dim() == 2 else ""
        right_axes = ""
    else:
        axes, left_axes, right_axes = ("bij", "bi.", "b.j") if left.dim() == 3 else ("ij", "i.", ".j")
    operands = Operand(left, left_axes), Operand(right, right_axes), broadcast(addend, axes)
    part = product.part("result", Operand(output, axes), *operands)
    is_plain = axes == "ij" and not output.is_complex() and (product.alpha, product.beta) == (1, 1)
    if is_plain and output.numel() * product.terms > _MOST_PRODUCTS:
        part.locate = lambda: _worst_place(left, right, output, addend)
    yield part


def _integer_matmul(call: OperatorCall) -> Iterator[Part]:
    """Sums of int8 products are exact in float64."""
    inputs = [Operand(call["self"], "i."), Operand(call["mat2"], ".j")]
    outputs = {"result": Operand(call.result, "ij")}
    yield Part(inputs, outputs, lambda a, b: [Expected(_multiply(a.double(), b.double()).to(torch.int32))])


def _scaled_matmul(call: OperatorCall) -> Iterator[Part]:
    left, right, output = call["self"], call["mat2"], call.result
    scales = call["scale_a"], call["scale_b"]
    if call.name == "_scaled_mm_v2":  # It takes a list of scales for each side, with one for each level.
        if len(scales[0]) != 1 or len(scales[1]) != 1 or list(call["contraction_dim"] or [1, 0]) != [1, 0]:
            raise CannotVerify(NO_REFERENCE, "scales on several levels")
        scales = scales[0][0], scales[1][0]
    shapes = (left.shape[0], 1), (1, right.shape[1])
    if call["scale_result"] is not None or any(s.numel() > 1 and s.shape != fit for s, fit in zip(scales, shapes)):
        raise CannotVerify(NO_REFERENCE, "scales by block, or of the result")
    # The float8 tensor cores keep about 13 bits of a sum, for 128 terms or, if asked to be fast, for all.
    chain = left.shape[1] if call["use_fast_accum"] else 128
    product = Bilinear(_multiply, left.shape[1], torch.float32, 0.0, 2.0**-13 * max(4, chain / 32), -1)

    def reference(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None) -> list[Expected]:
        return product.first_look(a * scale_a, b * scale_b, bias)

    inputs = [Operand(left, "i."), Operand(right, ".j"), *(broadcast(each, "ij") for each in (*scales, call["bias"]))]
    yield Part(inputs, {"result": Operand(output, "ij")}, reference)


def _grouped_matmul(call: OperatorCall) -> Iterator[Part]:
    """`offs` cuts whichever dimension is ragged, and what lies beyond the last offset is not written."""
    left, right, output = call["self"], call["mat2"], call.result
    ends = list(range(1, len(left) + 1)) if call["offs"] is None else call["offs"].tolist()
    for group, span in enumerate(map(slice, [0, *ends], ends)):
        pieces: Mapping[tuple[int, int], Callable[[int, slice], tuple[Tensor, ...]]] = {
            (2, 2): lambda g, s: (left[:, s], right[s], output[g]),
            (2, 3): lambda g, s: (left[s], right[g], output[s]),
            (3, 2): lambda g, s: (left[g], right[:, s], output[:, s]),
            (3, 3): lambda g, s: (left[g], right[g], output[g]),
        }
        a, b, c = pieces[left.dim(), right.dim()](group, span)
        if a.numel():
            operands = Operand(c, "ij"), Operand(a, "i."), Operand(b, ".j"), Operand(None)
            yield _matrix_product(call, a, b).part(f"result (group {group})", *operands)


def _worst_place(left: Tensor, right: Tensor, product: Tensor, addend: Tensor | None) -> Block | None:
    """Find the row `i` and the columns `j` that hold the largest error. Return None if a value is not finite.

    Checksums do this for a small share of the work of multiplying again: a weighted sum of some columns of `left @
    right` equals `left` times the same sum of the columns of `right`.
    """
    generator = torch.Generator().manual_seed(0)
    noise = torch.rand(right.shape[1], generator=generator, dtype=torch.float64, device="cpu") - 0.5
    weights = noise + noise.sign()
    pieces = [
        (_column_sums(rows * weights), _column_sums(rows * rows)) for rows in map(widened, right.split(_ROWS_AT_ONCE))
    ]
    sums, squares = (torch.cat(each) for each in zip(*pieces))

    errors = []
    for start in range(0, len(left), _ROWS_AT_ONCE):
        span = slice(start, start + _ROWS_AT_ONCE)
        rows, actual = widened(left[span]), widened(product[span])
        sizes = (rows * rows) @ squares + _column_sums(actual * actual)
        if addend is not None:
            actual = actual - widened(addend.expand(product.shape)[span])
        errors.append((_column_sums(actual * weights) - rows @ sums).abs() / (sizes.sqrt() + 1e-300))
    largest, at = torch.cat(errors).flatten().max(0)
    if not largest.isfinite():
        return None
    row, group = divmod(int(at), sums.shape[1])
    return {
        "i": range(row, row + 1),
        "j": range(group * _CHECKSUM_COLUMNS, min((group + 1) * _CHECKSUM_COLUMNS, right.shape[1])),
    }


def _column_sums(rows: Tensor) -> Tensor:
    return pad(rows, (0, -rows.shape[-1] % _CHECKSUM_COLUMNS)).unflatten(-1, (-1, _CHECKSUM_COLUMNS)).sum(-1)


RULES: dict[str, Rule] = {
    **for_all("mm bmm addmm baddbmm addbmm mv addmv dot vdot", _matmul),
    "_int_mm": _integer_matmul,
    **for_all("_scaled_mm _scaled_mm_v2", _scaled_matmul),
    "_grouped_mm": _grouped_matmul,
}
