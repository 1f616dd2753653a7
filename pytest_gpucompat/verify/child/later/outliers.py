"""Suspect a product that gives the same bits twice, and may be wrong both times. Float64 then decides."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ...operators.judgements import Matched, Mismatched
from ...operators.judging import Captured
from ..distinct import DistinctCall
from ..operator_info import OperatorInfo
from ..recorder import Recorder
from .blame import is_overflow
from .held import HeldCall
from .peaks import peak_of
from .reporting import record_of, report_mismatch

# A result is an outlier if it is this many times larger than any that its call has given before.
_JUMP = 16
# A row's sum may be off by this many roundings of the largest element, for each square root of its length.
# Half precision adds up in float32, and is rounded only once.
_ROUNDINGS, _ROUNDINGS_IN_HALF = 4, 0.5
_SUMMED = ("aten.mm", "aten.bmm", "aten.addmm")
# On a GPU one product in so many gets a checksum, in some of its rows. A prime, so that each product gets its turn.
_PRODUCTS_BETWEEN_SPOT_CHECKS = 101
_MOST_SPOT_ROWS = 256
_TOLERANCE_GROWTH = 4


def has_jumped(distinct: DistinctCall, peak: float) -> bool:
    """Note the largest magnitude in a result, and tell whether it is an outlier."""
    highest = distinct.highest_peak
    if not highest < peak < math.inf:
        return False
    distinct.highest_peak = peak
    return bool(highest) and peak > _JUMP * highest


def fails_checksum(
    operator: OperatorInfo, distinct: DistinctCall, args: Any, product: Tensor, peak: float, rows: slice = slice(None)
) -> bool:
    """Compare the sums of a product's rows with those that its operands give."""
    if operator.name not in _SUMMED or not 0 < peak < math.inf:
        return False
    *addend, left, right = args[: 3 if operator.name == "aten.addmm" else 2]
    dtype = torch.promote_types(product.dtype, torch.float32)
    expected = (left[..., rows, :] * right.sum(-1, dtype=dtype).unsqueeze(-2)).sum(-1)
    if addend:
        expected += addend[0].expand_as(product)[rows].sum(-1, dtype=dtype)
    share = peak_of(expected.sub_(product[..., rows, :].sum(-1, dtype=dtype))) / peak
    columns, terms = product.shape[-1], left.shape[-1]
    roundings = _ROUNDINGS * math.sqrt(columns + terms) if dtype == product.dtype else _ROUNDINGS_IN_HALF * columns**0.5
    if not share > max(roundings * torch.finfo(product.dtype).eps, distinct.checksum_tolerance):
        return False
    distinct.checksum_tolerance = _TOLERANCE_GROWTH * share  # If the call turns out to be right, this much is usual.
    return True


class SpotChecks:
    """Gives the products on a GPU a checksum in turn, since it cannot spare the launches for all of them."""

    def __init__(self) -> None:
        self._products = 0

    def finds_fault(self, held: HeldCall) -> bool:
        self._products += 1
        turn, rest = divmod(self._products, _PRODUCTS_BETWEEN_SPOT_CHECKS)
        assert held.operator is not None
        if rest or held.operator.name not in _SUMMED or not held.has_its_inputs():
            return False
        first = turn * _MOST_SPOT_ROWS % held.repeat.shape[-2]
        rows = slice(first, first + _MOST_SPOT_ROWS)
        return fails_checksum(held.operator, held.distinct, held.args, held.repeat, held.peaks[0], rows)


def check_outlier(recorder: Recorder, held: HeldCall) -> None:
    assert held.operator is not None
    if held.distinct.is_wrong or not held.has_its_inputs():
        return
    call = record_of(recorder, held)
    captured = Captured(held.operator.overload, held.arguments, call.settings)
    again = captured.repeat()
    # A held call's inputs may have been overwritten unseen, so there only a new run proves anything.
    judgement = again if held.distinct.is_on_gpu or isinstance(again, Mismatched) else captured.judge(held.repeat)
    if isinstance(judgement, Mismatched) and not is_overflow(captured, judgement, bool(call.site.backward)):
        repeats = None if again is None else not isinstance(again, Matched)
        report_mismatch(recorder, held.distinct, call, captured, judgement, repeats)
