"""Judge compiled results by how far they are from float64, against how far correct code may be.

The first look takes eager code's own error as the measure, and clears nearly everything. What it does not clear gets
a second look: runs with exaggerated rounding errors, which also find ties, cancellation and thresholds. A result is
wrong only if it is further off than all of those.
"""

from __future__ import annotations

import functools
import math
import time
from dataclasses import dataclass, field
from typing import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from ..operators.judgements import ILL_CONDITIONED, NO_VALUES, Judgement, Matched, Mismatched, Unverified
from ..operators.rounding import inexact, underflow, unit
from ..operators.trials import PROVED_NOTHING
from ..records.calls import Site
from . import twins
from .shadow import Shadow
from .snapshots import read_at_once
from .twins import RoundingNoise

UNKNOWN_VALUES = "its results depend on random numbers, or on calls that are never run twice"

_TIMES_EAGER = 3.0
_TIMES_NOISE = 1.5
# The worst element of a tensor varies more than its root mean square does.
_WORST_ELEMENT = 2.0
# No smaller relative error counts. Generated float64 code may hold float32 constants.
_LEAST_ERROR = 5e-5
_LEAST_FLOAT64_ERROR = 1e-6
# If eager code is this far from float64, a match shows nothing.
_MEANINGLESS_ERROR = 0.25
# Masks hold such values, which would hide all others.
_HUGE = 1e8
# A result beyond this may stand for an infinity, where a mask was clamped to the range of its type.
_LARGE = 1e4
_MOST_NOISY_RUNS = 12
_LEAST_NOISY_RUNS = 4
_SECONDS_FOR_NOISY_RUNS = 10.0
_CHUNK = 1 << 25


@dataclass
class Pair:
    """One result of compiled code, and the reference's tensor in its place."""

    # Such as "output 2". It is the same in each run, and no other pair has it.
    name: str
    actual: Tensor
    own: Tensor
    # The node that made it, such as "rsqrt_1 (aten.rsqrt)"
    node: str = ""
    site: Site = field(default_factory=Site)
    # A gradient may rightly be finite where eager code multiplies an infinity by zero.
    is_gradient: bool = False


@dataclass
class RegionVerdict:
    """What one reference says of one call."""

    judgement: Judgement
    # If it is wrong: how and where
    difference: str = ""
    node: str = ""
    site: Site = field(default_factory=Site)
    # The operators that may be to blame, the likeliest first
    operators: list[object] = field(default_factory=list)
    warning: str = ""

    @property
    def is_wrong(self) -> bool:
        return isinstance(self.judgement, Mismatched)

    @property
    def is_right(self) -> bool:
        return isinstance(self.judgement, Matched)


class WrongForm(Exception):
    """Compiled code differs in something else than its numbers, such as a shape or an alias."""

    def __init__(self, difference: str, node: str = "", site: Site | None = None) -> None:
        super().__init__(difference)
        mismatch = Mismatched(difference, (), math.nan, math.nan, math.inf, 0.0, 1, 1)
        self.verdict = RegionVerdict(mismatch, difference, node, site or Site())


@dataclass(frozen=True)
class _Distance:
    """Of two tensors. For whole numbers, `typical` counts the elements that differ."""

    typical: float = 0.0
    worst: float = 0.0

    def times(self, factor: float) -> _Distance:
        return _Distance(self.typical * factor, self.worst * factor * _WORST_ELEMENT)


class _PairComparison:
    """One pair, from its first look until it is cleared.

    Making it starts the work on the device. Read `totals`, give their values to `finish`, and then `allow` more with
    each further run.
    """

    def __init__(self, pair: Pair) -> None:
        self.pair = pair
        self.exact = twins.precise(pair.own).detach()
        self.own = pair.own.detach()
        self.actual = pair.actual.detach().to(self.own.device)
        dtype = self.own.dtype
        self.is_whole = not inexact(dtype)
        twin = twins.twin_of(pair.own)
        least = _LEAST_ERROR if unit(dtype) > unit(torch.float64) else _LEAST_FLOAT64_ERROR
        floor = 0.0 if self.is_whole else max(least, unit(dtype), twin.unit if twin else 0.0)
        self._floor = _Distance(floor, 4 * floor)
        self._allowed = _Distance()
        if self.is_whole:
            survey = (torch.arange(4, device=self.own.device) < 2).double()  # Neither blank nor non-finite
        else:
            survey = self._survey()
            self._scale = (survey[0] / survey[1].clamp_min(1)).sqrt().clamp_min(underflow(dtype) / floor)
        self.totals = torch.cat([survey, self._measure(self.actual, ignore_non_finite=True), self._measure(self.own)])

    def finish(self, totals: Sequence[float]) -> None:
        squares, _, made, lost, *errors = totals
        self.is_blank = squares == 0
        # Elements that are finite in the reference and not in the result, and the other way round
        self.made_non_finite = int(made)
        self.lost_non_finite = 0 if self.pair.is_gradient else int(lost)
        self.error, self.eager_error = self._distance(*errors[:2]), self._distance(*errors[2:])
        self.allow(self.eager_error, _TIMES_EAGER)

    def _survey(self) -> Tensor:
        """Return the sum of the ordinary elements' squares, their count, and the two counts of `finish`."""
        totals = []
        for exact, own, actual in _chunks(self.exact, self.own, self.actual):
            size, actual_size = exact.abs(), actual.abs()
            is_finite = size + own.abs() < math.inf
            is_ordinary = is_finite & (size < _HUGE)
            actual_is_finite = actual_size < math.inf
            lost_nan = exact.isnan() & own.isnan() & actual_is_finite
            lost = lost_nan | ((size == math.inf) & (exact == own) & (actual_size < _LARGE))
            squares = torch.where(is_ordinary, size, 0).square().sum()
            totals.append(torch.stack([squares, is_ordinary.sum(), (is_finite > actual_is_finite).sum(), lost.sum()]))
        return functools.reduce(torch.add, totals)

    def _errors(self, values: Tensor, exact: Tensor, own: Tensor, ignore_non_finite: bool) -> Tensor:
        """Return each element's error, as a share of its size or of the tensor's typical size."""
        if self.is_whole:
            return (values != exact).double()
        size = exact.abs()
        errors = (values - exact).abs() / size.maximum(self._scale)
        errors = errors.nan_to_num_(0.0, 0.0) if ignore_non_finite else errors.nan_to_num_(math.inf, math.inf)
        return torch.where(size + own.abs() < math.inf, errors, 0)

    def _measure(self, values: Tensor, ignore_non_finite: bool = False) -> Tensor:
        """Return the sum of the squared errors, and the largest error."""
        squares, worst = [], []
        for chunk, exact, own in _chunks(values, self.exact, self.own):
            errors = self._errors(chunk, exact, own, ignore_non_finite)
            squares.append(errors.square().sum())
            worst.append(errors.max())
        return torch.stack([functools.reduce(torch.add, squares), functools.reduce(torch.maximum, worst)])

    def _distance(self, squares: float, worst: float) -> _Distance:
        return _Distance(squares) if self.is_whole else _Distance(math.sqrt(squares / self.own.numel()), worst)

    def allow(self, distance: _Distance, factor: float) -> None:
        more = distance.times(factor)
        typical = more.typical + 2 if self.is_whole and more.typical else more.typical
        self._allowed = _Distance(max(self._allowed.typical, typical), max(self._allowed.worst, more.worst))

    def look_again(self, pair: Pair, shadow: Shadow) -> None:
        """Allow what a run with exaggerated rounding errors has given."""
        if twins.is_unknown(pair.own) or pair.own.shape != self.own.shape:
            self.allow(_Distance(math.inf, math.inf), 1.0)
            self.made_non_finite = self.lost_non_finite = 0
            return
        values = twins.precise(pair.own).detach()
        distance = self._distance(*self._measure(values).tolist())
        self.allow(distance, _TIMES_NOISE)
        if self.made_non_finite and (distance.worst == math.inf or shadow.came_near_overflow()):
            self.made_non_finite = 0
        if self.lost_non_finite:
            is_certain = not (values.to(self.exact.dtype).isfinite() & ~self.exact.isfinite()).any()
            if shadow.has_unwritten_memory or not is_certain:
                self.lost_non_finite = 0

    @property
    def bound(self) -> _Distance:
        return _Distance(self._allowed.typical + self._floor.typical, self._allowed.worst + self._floor.worst)

    @property
    def is_clear(self) -> bool:
        if self.made_non_finite or self.lost_non_finite:
            return False
        return self.error.typical <= self.bound.typical and self.error.worst <= self.bound.worst

    @property
    def is_meaningful(self) -> bool:
        return self.is_whole or self.eager_error.typical < _MEANINGLESS_ERROR

    def verdict(self) -> RegionVerdict:
        """Describe the worst element."""
        worst, place, wrong, offset = -1.0, 0, 0, 0
        for actual, exact, own in _chunks(self.actual, self.exact, self.own):
            errors = self._errors(actual, exact, own, ignore_non_finite=not self.made_non_finite)
            if self.lost_non_finite:
                errors = torch.where(~exact.isfinite() & actual.isfinite(), math.inf, errors)
            wrong += int((errors > (0 if self.is_whole else min(self.bound.worst, self.error.worst / 2))).sum())
            if errors.max() > worst:
                worst, place = float(errors.max()), offset + int(errors.argmax())
            offset += errors.numel()
        index = tuple(int(part) for part in torch.unravel_index(torch.tensor(place), self.own.shape or (1,)))
        index = index[: self.own.dim()]
        got, expected, count = self.actual[index].item(), self.own[index].item(), self.own.numel()
        text = f"{self.pair.name}{list(index) or ''} is {got:.7g}, where eager code gives {expected:.7g}"
        error, bound = self.error.typical, self.bound.typical
        if self.is_whole or worst == math.inf:
            text += f" ({wrong} of {count} values are wrong)"
        elif error > bound:
            text += f": the whole tensor is off by {error:.2%}, where rounding explains {bound:.2%}"
        else:
            error, bound = self.error.worst, self.bound.worst
            text += f": off by {error:.2%}, where rounding explains {bound:.2%} ({wrong} of {count} values are wrong)"
        mismatch = Mismatched(self.pair.name, index, got, expected, error, bound, wrong, count, relative_error=worst)
        return RegionVerdict(mismatch, text, self.pair.node, self.pair.site)


def _chunks(*tensors: Tensor) -> Iterable[tuple[Tensor, ...]]:
    """Go through tensors of one shape in pieces, in a wide type, so that a large one needs little memory."""
    first = tensors[0]
    dtype = first.dtype
    if inexact(dtype):
        dtype = torch.complex128 if first.is_complex() else torch.float64
    for pieces in zip(*(tensor.reshape(-1).split(_CHUNK) for tensor in tensors)):
        yield tuple(piece.to(dtype) for piece in pieces)


# Runs the reference under a shadow with this noise, and gives its pairs in the order in which they were computed
Reference = Callable[["RoundingNoise | None"], Iterable["tuple[Pair, Shadow]"]]


def judge(reference: Reference) -> RegionVerdict:
    """Run a reference as often as is needed to tell whether the compiled results are right."""
    suspects: dict[str, _PairComparison] = {}
    reasons: set[str] = set()
    matched = []
    for comparison in _first_look(reference, reasons):
        if not comparison.is_clear:
            suspects[comparison.pair.name] = comparison
        if comparison.is_blank:
            reasons.add(PROVED_NOTHING)
        elif comparison.is_meaningful:
            matched.append(comparison.error.worst)
        else:
            reasons.add(ILL_CONDITIONED)

    _look_again(reference, suspects)
    for suspect in suspects.values():
        return suspect.verdict()
    if matched:
        return RegionVerdict(Matched(relative_error=max(matched)))
    return RegionVerdict(Unverified(PROVED_NOTHING if PROVED_NOTHING in reasons else min(reasons, default=NO_VALUES)))


def _first_look(reference: Reference, reasons: set[str]) -> Iterator[_PairComparison]:
    """Compare all pairs, many at a time. Add to `reasons` why some cannot be compared."""
    started: list[_PairComparison] = []
    elements = 0

    def finished() -> list[_PairComparison]:
        for comparison, totals in zip(started, read_at_once([comparison.totals for comparison in started])):
            comparison.finish(totals)
        return started

    for pair, _ in reference(None):
        if twins.is_unknown(pair.own):
            reasons.add(UNKNOWN_VALUES)
        elif pair.own.numel():
            started.append(_PairComparison(pair))
            elements += pair.own.numel()
        if elements > _CHUNK:
            yield from finished()
            started, elements = [], 0
    yield from finished()


def _look_again(reference: Reference, suspects: dict[str, _PairComparison]) -> None:
    """Remove the suspects that rounding can explain."""
    started = time.monotonic()
    for run in range(_MOST_NOISY_RUNS):
        is_late = run >= _LEAST_NOISY_RUNS and time.monotonic() - started > _SECONDS_FOR_NOISY_RUNS
        if not suspects or is_late:
            return
        waiting = set(suspects)
        for pair, shadow in reference(RoundingNoise(run)):
            if pair.name in waiting:
                waiting.remove(pair.name)
                suspects[pair.name].look_again(pair, shadow)
                if suspects[pair.name].is_clear:
                    del suspects[pair.name]
            if not waiting:
                break
        # With other ties, the reference could not get that far.
        for name in waiting:
            del suspects[name]
