"""Comparing a part with its reference, block by block.

A verdict always comes from the CPU. For a large part, the GPU first compares every element in float64, only to find
the block that the CPU should see. Without a GPU, checksums do that for matrix products.
"""

from __future__ import annotations

import math
import random
from dataclasses import dataclass, replace
from typing import Iterable, Sequence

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
from .non_finite import BlockInputs, settle
from .parts import Block, Expected, Part, Reference
from .rounding import inexact, underflow, unit, wide

_CPU = torch.device("cpu")
# In working bytes: a part that the CPU compares whole, a sample of a larger one, and a block of a pass on the CPU
_SMALL, _SAMPLE, _CPU_BLOCK = 8 << 20, 2 << 20, 128 << 20
# Beyond this, the reference might get the user's program killed for want of memory.
_LARGEST_BLOCK = 16 << 30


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


def widened(tensor: Tensor, device: torch.device = _CPU) -> Tensor:
    # Moved first, so that the narrow type travels and the CPU itself converts it.
    moved = tensor.detach().to(device)
    if tensor.layout != torch.strided:
        return moved.to(wide(tensor.dtype))
    # Contiguous, so that a fault for one layout is not in the reference too.
    return moved.to(wide(tensor.dtype), memory_format=torch.contiguous_format).resolve_conj().resolve_neg()


def _assess(part: Part, block: Block, device: torch.device) -> _BlockOutcome:
    inputs = [None if each.tensor is None else widened(each.cut(block), device) for each in part.inputs]

    def look(reference: Reference) -> _BlockOutcome:
        given = BlockInputs(part, inputs, reference)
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


def _assess_output(inputs: BlockInputs, position: int, expected: Expected, block: Block) -> _BlockOutcome:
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
        unjudged, excused = settle(shares, actual, value, bound, position, inputs)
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
