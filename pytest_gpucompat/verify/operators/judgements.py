"""What can be said of one call. This module does not import torch."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import Enum
from typing import Sequence, Union

RANDOM = "random"
RANDOM_MASK = "random mask; the rest was compared"
COLLECTIVE = "collective"
NO_CPU_KERNEL = "no float64 kernel on the CPU"
SAME_KERNEL = "its own reference"
UNUSUAL_TENSOR = "unusual kind of tensor"
NO_REFERENCE = "no reference for these options"
TOO_LARGE = "too large for a reference in one piece"
NO_VALUES = "no values to compare"
ILL_CONDITIONED = "rounding alone could give any result"
NOT_FINITE = "an infinity or a NaN that may or may not be right"
WRITTEN_TWICE = "it writes to one tensor twice"
READS_WHAT_IT_WRITES = "it writes to the memory of another of its arguments"
REFERENCE_FAILED = "the reference failed"


class FaultKind(Enum):
    """How a result was found to be wrong."""

    VALUE = "it differs from its reference"
    DISPUTED = "the GPU's and the CPU's kernel disagree, and nothing says which is right"
    DERIVATIVE = "its derivative differs from finite differences"
    BAD_DRAW = "it cannot have been drawn from its distribution"
    LEAVES_UNWRITTEN = "it is wrong in memory that holds NaN"
    READS_UNWRITTEN = "it depends on memory that an earlier call left unwritten"
    UNWRITTEN_MOMENTUM = "it leaves an optimizer's momentum unwritten"


@dataclass(frozen=True)
class Matched:
    # True if the CPU saw only some blocks: the one that a search of all elements found worst, and others.
    sampled: bool = False
    # The largest error, as a share of its bound
    closeness: float = 0.0
    # True if the reference took the call's own dropout mask
    drew_a_mask: bool = False
    # The largest error, divided by the largest expected value
    relative_error: float = 0.0


@dataclass(frozen=True)
class Mismatched:
    """The element that is furthest beyond its bound."""

    output: str
    index: tuple[int, ...]
    actual: complex
    expected: complex
    error: float
    bound: float
    # How many elements are beyond their bounds, of those that the CPU compared
    wrong: int
    compared: int
    sampled: bool = False
    # The actual and the expected shape, if they differ. `actual` and `expected` then count elements.
    shapes: tuple[tuple[int, ...], tuple[int, ...]] | None = None
    # The largest error, divided by the largest expected value
    relative_error: float = math.inf
    kind: FaultKind = FaultKind.VALUE

    @property
    def closeness(self) -> float:
        """The error as a share of its bound."""
        return self.error / self.bound if self.bound and math.isfinite(self.error) else math.inf

    def describe(self) -> str:
        if self.shapes:
            return f"{self.output} has shape {list(self.shapes[0])}, expected {list(self.shapes[1])}"
        text = f"{self.output}{list(self.index) or ''} is {_number(self.actual)}, expected {_number(self.expected)}"
        if math.isfinite(self.error):
            text += f": off by {self.error:.2g}, where rounding explains {self.bound:.2g}"
        return f"{text} ({self.wrong} of {self.compared} compared values are wrong)"


def _number(value: complex) -> str:
    return str(int(value)) if isinstance(value, int) else f"{value:.7g}"


@dataclass(frozen=True)
class Unverified:
    reason: str
    detail: str = ""


Judgement = Union[Matched, Mismatched, Unverified]


class CannotVerify(Exception):
    """Ends the judging of a call as `Unverified`."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason)
        self.judgement = Unverified(reason, detail)


class WrongShape(Exception):
    """Ends the judging of a call as `Mismatched`."""

    def __init__(self, output: str, actual: Sequence[int], expected: Sequence[int]) -> None:
        super().__init__(output)
        counts = math.prod(actual), math.prod(expected)
        self.judgement = Mismatched(output, (), *counts, math.inf, 0.0, 1, 1, shapes=(tuple(actual), tuple(expected)))


def expect_shape(output: str, actual: Sequence[int], expected: Sequence[int]) -> None:
    """Raise WrongShape unless the shapes are equal. A rule that takes its sizes from the result calls this first."""
    if tuple(actual) != tuple(expected):
        raise WrongShape(output, actual, expected)
