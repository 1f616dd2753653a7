"""Follow NaNs and infinities from call to call, so that one in the parameters leads back to the call that made it.

Most of them are harmless: a mask holds minus infinity, and `where` drops the branch that is NaN. So nothing is
reported here. Each storage that holds one is labelled with its origin.
"""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, cast

from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from ....model.words import Confidence
from ...operators.calls import tensors_in
from ...records.calls import CallRecord
from ..distinct import DistinctCall
from ..recorder import Recorder
from ..sites import is_in_optimizer
from .blame import NanBlame, blame_operator, precision_or_model, record_of
from .held import HeldCall, is_measurable, storage_of
from .peaks import are_finite, peak_of

# These overwrite their first argument without reading it, or take only its shape.
_IGNORE_SELF = ("aten.copy_", "aten.fill_", "aten.full_like", "aten.new_full", "aten._foreach_copy_")
_MOST_LABELS = 4096
_MOST_RECENT = 64
_FROM_OUTSIDE = (
    "no watched operator made that: it came from the data, a checkpoint, unwritten memory, another rank, "
    "or a kernel that bypasses the dispatcher"
)


class OriginKind(IntEnum):
    """Where several meet in one call, the lowest is followed."""

    MADE = 0
    OUTSIDE = 1
    MASK = 2


@dataclass
class NanOrigin:
    """The call that made a NaN or an infinity, or that was the first to read one from outside."""

    kind: OriginKind
    # With one member of each list, for a foreach call
    call: CallRecord
    distinct: DistinctCall
    is_nan: bool
    verdict: NanBlame
    # Counts the origins of a process
    order: int
    is_in_optimizer: bool


@dataclass
class _BadInput:
    origin: NanOrigin | None
    is_nan: bool
    is_mask: bool


class OriginTracer:
    """Call `follow` with each call that has a non-finite output, in the order in which they ran."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        # By storage. The weak reference keeps its address from being used again.
        self._labels: dict[int, tuple[StorageWeakRef, NanOrigin]] = {}
        # Those that were made since `forget_recent`
        self.recent: list[NanOrigin] = []
        self._verdicts: dict[int, NanBlame] = {}
        self._count = 0

    def origin_of(self, tensor: Tensor) -> NanOrigin | None:
        label = self._labels.get(storage_of(tensor))
        return label[1] if label else None

    def forget_recent(self, were_harmless: bool) -> None:
        for origin in self.recent:
            if were_harmless and not origin.call.site.backward:
                origin.distinct.makes_harmless_values = True
        self.recent = []

    def follow(self, held: HeldCall) -> NanOrigin:
        """Label a call's non-finite outputs, and return the origin of the first."""
        is_foreach = held.operator is not None and held.operator.is_foreach
        first = None
        for place, (output, peak) in enumerate(zip(held.outputs, held.peaks)):
            if math.isfinite(peak):
                continue
            if first is None:
                origin = first = self._find_origin(_member(held, place) if is_foreach else held)
            elif is_foreach:
                origin = self._inherited(_member(held, place)) or first
            self._label(output, origin)
        assert first is not None
        return first

    def _label(self, tensor: Tensor, origin: NanOrigin) -> None:
        if len(self._labels) >= _MOST_LABELS:
            alive = [(storage, label) for storage, label in self._labels.items() if not label[0].expired()]
            self._labels = dict(alive[-_MOST_LABELS // 2 :])
        self._labels[storage_of(tensor)] = StorageWeakRef(tensor.untyped_storage()), origin

    def _inherited(self, held: HeldCall) -> NanOrigin | None:
        return next(filter(None, map(self.origin_of, _inputs(held))), None)

    def _find_origin(self, held: HeldCall) -> NanOrigin:
        is_nan = any(map(math.isnan, held.peaks[: len(held.outputs)]))
        bad_inputs = self._bad_inputs(held)
        # An infinity that belongs there does not explain a NaN.
        sources = [bad for bad in bad_inputs if bad.is_nan or not is_nan or not bad.is_mask]
        sources = [bad for bad in sources if bad.is_nan] or sources
        known = [bad.origin for bad in sources if bad.origin]
        if known and (len(known) == len(sources) or any(origin.kind == OriginKind.MADE for origin in known)):
            return min(known, key=lambda origin: (origin.kind, origin.order))
        if sources:
            kind = OriginKind.MASK if all(bad.is_mask for bad in sources) else OriginKind.OUTSIDE
            verdict = NanBlame(("one of its inputs was not finite already", _FROM_OUTSIDE), None, Confidence.LIKELY)
            return self._new_origin(kind, held, is_nan, verdict)
        if bad_inputs:
            evidence = "its inputs held no NaN, but infinities, as in a row that is masked throughout"
            return self._new_origin(OriginKind.MADE, held, is_nan, NanBlame((evidence,)))
        for number in (*held.args, *held.kwargs.values()):
            if isinstance(number, float) and not math.isfinite(number):
                kind = OriginKind.MASK if number < 0 and not is_nan else OriginKind.MADE
                return self._new_origin(kind, held, is_nan, NanBlame((f"the program gave it the number {number}",)))
        return self._new_origin(OriginKind.MADE, held, is_nan, None)

    def _bad_inputs(self, held: HeldCall) -> list[_BadInput]:
        found = []
        for tensor in _inputs(held):
            origin = self.origin_of(tensor)
            if held.is_unchanged(tensor) and storage_of(tensor) not in held.written:
                peak = peak_of(tensor)
                if math.isfinite(peak):
                    continue
                is_nan = math.isnan(peak)
            elif origin:
                is_nan = origin.is_nan or origin.kind != OriginKind.MASK
            else:
                continue
            if origin:
                is_mask = origin.kind == OriginKind.MASK or origin.distinct.makes_harmless_values
            else:
                is_mask = float(tensor.amax()) < math.inf
            found.append(_BadInput(origin, is_nan, is_mask and not is_nan))
        # A copy of a tensor that is about to be overwritten has no label of its own.
        if held.has_copies and held.outputs:
            for bad in found:
                bad.origin = bad.origin or self.origin_of(held.outputs[0])
        return found

    def _new_origin(self, kind: OriginKind, held: HeldCall, is_nan: bool, verdict: NanBlame | None) -> NanOrigin:
        distinct = held.distinct
        # A mask is made in every step, and its line is of no interest.
        if kind == OriginKind.MASK and distinct.mask_origin is not None:
            return cast(NanOrigin, distinct.mask_origin)
        call = record_of(self._recorder, held)
        self._count += 1
        origin = NanOrigin(
            kind, call, distinct, is_nan, verdict or self._verdict(held, call), self._count, is_in_optimizer(held.mark)
        )
        if kind == OriginKind.MASK:
            distinct.mask_origin = origin
        elif kind == OriginKind.MADE and len(self.recent) < _MOST_RECENT:
            self.recent.append(origin)
        return origin

    def _verdict(self, held: HeldCall, call: CallRecord) -> NanBlame:
        """Find out whose fault it is. For a call that does this in every step, that is done at growing intervals."""
        distinct = held.distinct
        distinct.non_finite_results += 1
        is_power_of_two = distinct.non_finite_results & (distinct.non_finite_results - 1) == 0
        if distinct.is_wrong:
            return NanBlame(())
        if is_power_of_two or distinct.number not in self._verdicts:
            self._verdicts[distinct.number] = NanBlame(("float64 could not be tried",), None, Confidence.LIKELY)
            with contextlib.suppress(Exception), self._recorder.unobserved():  # The origin is still worth knowing.
                blamed = blame_operator(self._recorder, held, call) if held.operator else _blame_region(held)
                self._verdicts[distinct.number] = blamed
        return self._verdicts[distinct.number]


def has_bad_output(held: HeldCall) -> bool:
    return not are_finite(held.peaks[: len(held.outputs)])


def _blame_region(held: HeldCall) -> NanBlame:
    node = held.find_node(held.args) if held.find_node and held.has_its_inputs() else None
    if node is None:
        return NanBlame(("running its graph eagerly did not show the node",), None, Confidence.LIKELY)
    verdict = precision_or_model(node.dtype, node.float64_peak)
    return replace(verdict, evidence=(node.description, *verdict.evidence))


def _inputs(held: HeldCall) -> list[Tensor]:
    args = held.args[1:] if held.operator and held.operator.name in _IGNORE_SELF else held.args
    return list(filter(is_measurable, tensors_in([args, {**held.kwargs, "out": None}])))


def _member(held: HeldCall, place: int) -> HeldCall:
    """Return the part of a foreach call that gave one of its outputs."""
    count = len(held.outputs)
    if not isinstance(held.args[0], list) or len(held.args[0]) != count:
        return held

    def narrow(value: Any) -> Any:
        return value[place : place + 1] if isinstance(value, (list, tuple)) and len(value) == count else value

    return held.changed(
        args=[narrow(value) for value in held.args],
        result=narrow(held.result),
        outputs=narrow(held.outputs),
        peaks=narrow(held.peaks),
    )
