"""Comparing a part with its reference, block by block.

A verdict always comes from the CPU. For a large part, the GPU first compares every element in float64, only to find the
block that the CPU should see. Without a GPU, checksums do that for matrix products.
"""

from __future__ import annotations

import math
import random
from dataclasses import dataclass, replace
from typing import Iterable, NamedTuple, Sequence

import torch
from torch import Tensor

from .judgements import (
    ILL_CONDITIONED,
    NO_VALUES,
    NOT_FINITE,
    TOO_LARGE,
    CannotVerify,
    Judgement,
    Matched,
    Mismatched,
    Unverified,
    WrongShape,
)
from .parts import Block, Expected, Operand, Part, Reference
from .rounding import inexact, underflow, unit, wide

_CPU = torch.device("cpu")
# In working bytes: a part that the CPU compares whole, a sample of a larger one, and a block of a pass on the CPU
_SMALL, _SAMPLE, _CPU_BLOCK = 8 << 20, 2 << 20, 128 << 20
# Beyond this, the reference might get the user's program killed for want of memory.
_LARGEST_BLOCK = 16 << 30

# Two unremarkable numbers that take the place of a NaN, to see what depends on it
_STAND_INS = (0.75, -1.5)


@dataclass
class _BlockOutcome:
    """Of one block."""

    closeness: float = 0.0
    # Where the error came closest to its bound, on each axis
    place: dict[str, int] | None = None
    compared: int = 0
    mismatch: Mismatched | None = None
    # The largest error, divided by the largest expected value
    relative_error: float = 0.0
    # How many elements are finite on one side only, without being wrong for certain
    excused: int = 0


def compare(parts: Iterable[Part], device: torch.device, gpu_bytes: int) -> Judgement:
    closeness, relative_error, compared = 0.0, 0.0, 0
    sampled = has_values = has_excuses = False
    for part in parts:
        if not any(each.tensor is not None and each.tensor.numel() for each in part.outputs.values()):
            continue
        has_values = True
        outcomes = _sample(part, device, gpu_bytes) if device.type == "cuda" else None
        outcomes = outcomes or _located(part)
        is_sample = outcomes is not None
        if outcomes is None:
            lengths = part.lengths_within(_CPU_BLOCK)
            if part.working_bytes(lengths) > _LARGEST_BLOCK:
                raise CannotVerify(TOO_LARGE)
            outcomes = [_assess(part, block, _CPU) for block in part.blocks(lengths)]
        worst = max(outcomes, key=lambda each: each.closeness)
        seen = sum(outcome.compared for outcome in outcomes)
        relative_error = max(relative_error, *(outcome.relative_error for outcome in outcomes))
        if worst.mismatch:
            wrong = sum(outcome.mismatch.wrong for outcome in outcomes if outcome.mismatch)
            return replace(worst.mismatch, wrong=wrong, compared=seen, sampled=is_sample, relative_error=relative_error)
        closeness, compared, sampled = max(closeness, worst.closeness), compared + seen, sampled or is_sample
        has_excuses = has_excuses or any(outcome.excused for outcome in outcomes)
    if has_excuses:
        return Unverified(NOT_FINITE)
    if not compared:
        return Unverified(ILL_CONDITIONED if has_values else NO_VALUES)
    return Matched(sampled, closeness, relative_error=relative_error)


def widened(tensor: Tensor, device: torch.device = _CPU) -> Tensor:
    # Moved first, so that the narrow type travels and the CPU itself converts it.
    moved = tensor.detach().to(device)
    if tensor.layout != torch.strided:
        return moved.to(wide(tensor.dtype))
    # Contiguous, so that a fault for one layout is not in the reference too.
    return moved.to(wide(tensor.dtype), memory_format=torch.contiguous_format).resolve_conj().resolve_neg()


def _sample(part: Part, device: torch.device, gpu_bytes: int) -> list[_BlockOutcome] | None:
    """None if the CPU has to compare it all."""
    extents = part.extents()
    size = part.working_bytes(extents)
    if size <= _SMALL:
        return None
    # Never in one block: a kernel that is wrong in float64 too would be wrong in the same place.
    lengths = part.lengths_within(min(gpu_bytes, size - 1))
    if lengths == extents or part.working_bytes(lengths) > gpu_bytes:
        return None
    try:
        searched = [_assess(part, block, device) for block in part.blocks(lengths)]
        suspect = max(searched, key=lambda each: each.closeness)
    except torch.cuda.OutOfMemoryError:
        suspect = None
    except RuntimeError:  # No float64 kernel
        return None
    if suspect is None:
        return _sample(part, device, part.working_bytes(lengths) // 8) if gpu_bytes > _SMALL else None

    lengths = part.lengths_within(_SAMPLE)
    chance = random.Random(size)
    blocks = [part.block_around(suspect.place or {}, lengths)]
    if part.working_bytes(lengths) <= _SMALL:
        other = part.block_around({axis: chance.randrange(extent) for axis, extent in extents.items()}, lengths)
        blocks += [other] if other not in blocks else []
    outcomes = [_assess(part, block, _CPU) for block in blocks]
    if suspect.mismatch and not any(outcome.mismatch for outcome in outcomes):
        return None  # The GPU's float64 is not to be trusted.
    outcomes[0].excused += sum(outcome.excused for outcome in searched)
    return outcomes


def _located(part: Part) -> list[_BlockOutcome] | None:
    suspect = part.locate() if part.locate else None
    if suspect is None:
        return None
    # A block elsewhere shows an error that is small in each element, but is in all of them.
    first = part.block_around({}, part.lengths_within(_SMALL))
    return [_assess(part, block, _CPU) for block in (suspect, first)]


def _assess(part: Part, block: Block, device: torch.device) -> _BlockOutcome:
    inputs = [None if each.tensor is None else widened(each.cut(block), device) for each in part.inputs]

    def look(reference: Reference) -> _BlockOutcome:
        given = _BlockInputs(part, inputs, reference)
        outcomes = []
        for position, (output, expected) in enumerate(zip(part.outputs.values(), reference(*inputs))):
            if output.tensor is not None:
                outcomes.append(_assess_output(given, position, expected, block))
        worst = max(outcomes, key=lambda each: each.closeness)
        relative_error = max(outcome.relative_error for outcome in outcomes)
        compared = sum(outcome.compared for outcome in outcomes)
        excused = sum(outcome.excused for outcome in outcomes)
        return replace(worst, compared=compared, relative_error=relative_error, excused=excused)

    outcome = look(part.reference)
    return look(part.second_look) if outcome.mismatch and part.second_look else outcome


def _assess_output(inputs: _BlockInputs, position: int, expected: Expected, block: Block) -> _BlockOutcome:
    name, output = list(inputs.part.outputs.items())[position]
    value, slack = expected
    narrow = output.cut(block)
    if narrow.shape != value.shape:
        return _BlockOutcome(math.inf, None, 1, WrongShape(name, narrow.shape, value.shape).judgement, math.inf)
    if not value.numel():
        return _BlockOutcome()
    actual = widened(narrow, value.device)
    if inexact(narrow.dtype):
        value = value.to(actual.dtype)
        bound = value.abs().mul_(2 * unit(narrow.dtype)).add_(slack).add_(underflow(narrow.dtype))
        shares = (actual - value).abs().div_(bound)
    else:
        bound = torch.zeros_like(value, dtype=torch.float64).add_(slack).add_(0.5)
        shares = (actual.double() - value.double()).abs_().clamp_(min=1).mul_(actual != value).div_(bound)

    compared, excused = value.numel(), 0
    closeness, at = _largest(shares)
    if not closeness <= 1:
        unjudged, excused = _judge_non_finite(shares, actual, value, bound, position, inputs)
        compared -= unjudged
        closeness, at = _largest(shares)
    elif not closeness:  # The result is exact, or any would do.
        compared = int(bound.isfinite().sum())

    # A GPU only searches for the worst block, so its errors are never reported.
    relative_error = _relative_error(actual, value, bound) if value.is_cpu else 0.0
    index = _unravel(at, value.shape)
    starts = [block[axis].start if axis in block else 0 for axis in output.axes.ljust(len(index), ".")]
    whole_index = tuple(start + offset for start, offset in zip(starts, index))
    place = {axis: span.start for axis, span in block.items()}
    place.update(zip(output.axes, whole_index))
    if closeness <= 1:
        return _BlockOutcome(closeness, place, compared, None, relative_error, excused)
    if output.tensor is not None and output.known_shape is not None:
        sizes = output.tensor.shape
        flat = sum(offset * math.prod(sizes[dim + 1 :]) for dim, offset in enumerate(whole_index))
        whole_index = _unravel(flat, output.known_shape)
    got, want, allowed = actual[index].item(), value[index].item(), bound[index].item()
    mismatch = Mismatched(name, whole_index, got, want, abs(got - want), allowed, int((shares > 1).sum()), compared)
    return _BlockOutcome(closeness, place, compared, mismatch, relative_error)


def _relative_error(actual: Tensor, value: Tensor, bound: Tensor) -> float:
    """Divide the largest error by the largest expected value, among the finite elements that can be judged."""
    if not inexact(value.dtype):
        actual, value = actual.double(), value.double()
    errors = (actual - value).abs().nan_to_num_(0.0, 0.0).masked_fill_(~bound.isfinite(), 0)
    largest = float(value.abs().nan_to_num_(0.0, 0.0).max())
    return float(errors.max()) / (largest or 1.0)


def _largest(shares: Tensor) -> tuple[float, int]:
    largest, at = shares.reshape(-1).max(0)
    return float(largest), int(at)


def _unravel(at: int, shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(at // math.prod(shape[dim + 1 :]) % size for dim, size in enumerate(shape))


class _NonFiniteCounts(NamedTuple):
    """How many elements could not be judged, and how many of those are finite on one side only."""

    unjudged: int
    excused: int


@dataclass
class _BlockInputs:
    """The inputs of one block of a part, in float64, and the reference that was run on them."""

    part: Part
    tensors: Sequence[Tensor | None]
    reference: Reference

    def reached(self, output: Operand, like: Tensor) -> Tensor:
        """Return a mask of the output's elements that share a row with an infinity or a NaN of a contagious input."""
        reached = torch.zeros((), dtype=torch.bool, device=like.device)
        for contagious in self.part.contagious:
            places = [at for at, operand in enumerate(self.part.inputs) if _is_view_of(operand.tensor, contagious)]
            if not places and not _is_finite(contagious):
                return ~torch.zeros_like(reached)
            for at in places:
                tensor = self.tensors[at]
                assert tensor is not None
                reached = reached | _along_shared_axes(~tensor.isfinite(), self.part.inputs[at].axes, output.axes, like)
        return reached

    def depends_on_a_nan(self, position: int) -> Tensor | bool:
        """Return a mask of the elements of an output that change when the inputs' NaNs are given other values."""
        if not any(tensor is not None and tensor.isnan().any() for tensor in self.tensors):
            return False
        results = []
        for number in _STAND_INS:
            replaced = [_with_nans_replaced(tensor, number) for tensor in self.tensors]
            results.append(self.reference(*replaced)[position])
        (one, one_slack), (other, other_slack) = results
        return one.isfinite() & other.isfinite() & ((one - other).abs() > one_slack + other_slack)


def _judge_non_finite(
    shares: Tensor, actual: Tensor, value: Tensor, bound: Tensor, position: int, inputs: _BlockInputs
) -> _NonFiniteCounts:
    """Judge the elements in which an infinity or a NaN is involved, for the output at `position` of a part.

    An infinity or a NaN that float64 does not have is wrong, and so is a NaN of the inputs that vanishes. Where a
    correct kernel could give either, the element is excused, and its call then counts as not verified. Each error's
    share of its bound is corrected in place.
    """
    part = inputs.part
    output = list(part.outputs.values())[position]
    assert output.tensor is not None
    dtype = output.tensor.dtype
    if not inexact(dtype):
        return _NonFiniteCounts(int((~bound.isfinite()).sum()), 0)

    actual_finite, value_finite, is_bounded = actual.isfinite(), value.isfinite(), bound.isfinite()
    largest = torch.finfo(dtype).max
    agree = ~actual_finite & ~value_finite
    if part.keeps_infinities:
        agree &= actual.isnan() == value.isnan()
    reach = value.abs() + bound.nan_to_num(0.0, 0.0)
    overflows = value_finite & (reach >= largest) & (~actual_finite | (actual.abs() == largest))
    if not dtype.is_complex:
        same_side = ~(actual * value < 0)
        agree, overflows = agree & same_side, overflows & same_side

    open_ended = value_finite & ~is_bounded
    if part.stays_finite:
        open_ended &= actual_finite
    disputed = (~actual_finite | ~value_finite) & ~agree & ~overflows
    if disputed.any():
        spread = disputed & inputs.reached(output, value)
        vanished = spread & actual_finite & value.isnan()
        if vanished.any():
            spread &= ~(vanished & inputs.depends_on_a_nan(position))
        open_ended |= spread
    shares.nan_to_num_(nan=math.inf, posinf=math.inf).masked_fill_(agree | overflows | open_ended, 0)
    return _NonFiniteCounts(int((open_ended & ~agree).sum()), int((open_ended & disputed).sum()))


def _is_finite(tensor: Tensor) -> bool:
    """Tell whether all values are finite, without a copy of the tensor."""
    if not tensor.numel() or not inexact(tensor.dtype) or tensor.element_size() == 1:
        return True
    real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return math.isfinite(real.amin()) and math.isfinite(real.amax())


def _is_view_of(view: Tensor | None, tensor: Tensor) -> bool:
    return view is not None and view.data_ptr() == tensor.data_ptr() and view.numel() == tensor.numel()


def _with_nans_replaced(tensor: Tensor | None, number: float) -> Tensor | None:
    if tensor is None or not inexact(tensor.dtype):
        return tensor
    return tensor.masked_fill(tensor.isnan(), number)


def _along_shared_axes(mask: Tensor, axes: str, output_axes: str, like: Tensor) -> Tensor:
    """Reduce an input's mask to the axes that the output has too, in a shape that broadcasts to the output's."""
    axes, output_axes = axes[: mask.dim()], output_axes[: like.dim()]
    shape = [1] * like.dim()
    kept = []
    for dim, axis in enumerate(output_axes):
        if axis != "." and axis in axes and mask.shape[axes.index(axis)] == like.shape[dim]:
            kept.append(axes.index(axis))
            shape[dim] = like.shape[dim]
    return mask.movedim(kept, list(range(len(kept)))).reshape(*shape, -1).any(-1)
