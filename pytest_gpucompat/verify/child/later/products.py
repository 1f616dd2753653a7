"""The cheap checks of every product, convolution and attention. They only raise a suspicion: float64 then decides.

Each call is run again, and the two results are subtracted. One that gives the same bits twice may be wrong both times,
so a jump in its magnitude or a failed checksum is suspected too.
"""

from __future__ import annotations

import math
from typing import Any, Sequence

import torch
from torch import Tensor

from ....model.words import Confidence
from ...operators.calls import by_name, tensors_in
from ...operators.judgements import Matched, Mismatched
from ...operators.judging import Captured
from ..distinct import DistinctCall
from ..operator_info import OperatorInfo
from ..recorder import Recorder
from .blame import is_overflow, record_of, report_mismatch, wrong_result
from .held import HeldCall, main_outputs, storage_of
from .peaks import are_finite, peak_of

# Once float64 has accepted a difference, one must be this many times larger to be a suspicion again.
_TOLERANCE_GROWTH = 4
# Without float64, a kernel is blamed only if it has given the same bits this often, and never anything else.
_FEWEST_IDENTICAL = 8
_OUR_REPEAT = "the wrong result came when the call was repeated as a check; the program's own was right"
_NO_INPUTS = "its inputs were gone by then, so float64 could not tell which run was wrong"

# A result is an outlier if it is this many times larger than any that its call has given before.
_JUMP = 16
# A row's sum may be off by this many roundings of the largest element, for each square root of its length.
# Half precision adds up in float32, and is rounded only once.
_ROUNDINGS, _ROUNDINGS_IN_HALF = 4, 0.5
_WITH_CHECKSUM = ("aten.mm", "aten.bmm", "aten.addmm")
# On a GPU one product in so many gets a checksum, in some of its rows. A prime, so that each product gets its turn.
_PRODUCTS_BETWEEN_SPOT_CHECKS = 101
_MOST_SPOT_ROWS = 256


def dropout_offset(operator: OperatorInfo, args: Sequence[Any], device: Any) -> int | None:
    """Return the place in the GPU's random numbers from which attention is about to draw its dropout mask."""
    position = operator.dropout_position
    if position is None or position >= len(args) or not args[position] or device.type != "cuda":
        return None
    return int(torch.cuda.default_generators[device.index].get_offset())


def run_again(operator: OperatorInfo, args: Any, kwargs: Any, device: Any, offset: int | None) -> Any:
    """Make a call again, on memory of our own. Return None if that cannot be done.

    A checksum would cost less for large products, but in half precision its noise hides a flipped bit in one element.
    """
    if "out" in kwargs:
        out = kwargs["out"]
        if any(storage_of(out) == storage_of(tensor) for tensor in tensors_in(args)):
            return None
        kwargs = {**kwargs, "out": out.new_empty_strided(out.shape, out.stride())}
    elif operator.written:
        args = [args[0].clone(), *args[1:]]
    if offset is None:
        return operator.overload(*args, **kwargs)
    generator = torch.cuda.default_generators[device.index]
    programs_offset = generator.get_offset()
    generator.set_offset(offset)
    try:
        return operator.overload(*args, **kwargs)
    finally:
        generator.set_offset(programs_offset)


def check_differences(recorder: Recorder, held: HeldCall) -> None:
    """Look at how a call differed from its repeat, and report it if one of the two was wrong.

    A difference is only a suspicion, since kernels that add atomically are free to differ.
    """
    distinct, count = held.distinct, len(held.outputs)
    peaks, differences = held.peaks[:count], held.peaks[count:]
    assert held.operator is not None
    repeated = main_outputs(held.operator, held.repeat)
    if not are_finite(peaks) and not are_finite(map(peak_of, repeated)):
        return  # Both have overflowed, which is traced elsewhere.
    share = max(map(_share_of_peak, differences, peaks))
    if share <= distinct.tolerance or distinct.is_wrong:
        return
    if any(tensor.is_cpu and tensor.is_shared() for tensor in tensors_in(held.args)):
        return  # Another process may have changed an input, as in Hogwild training.
    if not (held.has_its_inputs() and _float64_decides(recorder, held, repeated, share)):
        _judge_by_size(recorder, held, share)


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
    if operator.name not in _WITH_CHECKSUM or not 0 < peak < math.inf:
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
        if rest or held.operator.name not in _WITH_CHECKSUM or not held.has_its_inputs():
            return False
        first = turn * _MOST_SPOT_ROWS % held.repeat.shape[-2]
        rows = slice(first, first + _MOST_SPOT_ROWS)
        return fails_checksum(held.operator, held.distinct, held.args, held.repeat, held.peaks[0], rows)


def check_outlier(recorder: Recorder, held: HeldCall) -> None:
    """Have float64 judge a call whose result has jumped or failed its checksum, and report it if it is wrong."""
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


def _share_of_peak(difference: float, peak: float) -> float:
    if not difference:
        return 0.0
    return difference / peak if peak and are_finite([difference, peak]) else math.inf


def _float64_decides(recorder: Recorder, held: HeldCall, repeated: list[Tensor], share: float) -> bool:
    """Judge both runs. Return False if neither matches, since then the inputs may have been overwritten unseen."""
    assert held.operator is not None
    call, overload = record_of(recorder, held), held.operator.overload
    captured = Captured(overload, by_name(overload, held.args, held.kwargs), call.settings)
    ours = captured.judge(held.repeat)
    programs = captured.judge(_result_as_it_was(held, repeated))
    if isinstance(ours, Matched) and isinstance(programs, Matched):
        _tolerate(held, share)
        return True
    for right, wrong, note in ((ours, programs, None), (programs, ours, _OUR_REPEAT)):
        if isinstance(right, Matched) and isinstance(wrong, Mismatched):
            if not is_overflow(captured, wrong, is_backward=bool(call.site.backward)):
                report_mismatch(recorder, held.distinct, call, captured, wrong, False, note)
            return True
    return False


def _result_as_it_was(held: HeldCall, repeated: list[Tensor]) -> Any:
    """Return the program's result. An output that has been overwritten since is worked out from its difference."""
    restored = {}
    for output, again, difference in zip(held.outputs, repeated, held.differences):
        is_intact = held.is_unchanged(output) and bool((again - output).isclose(difference, 0, 0, True).all())
        restored[id(again)] = output if is_intact else again - difference
    if isinstance(held.repeat, Tensor):
        return restored[id(held.repeat)]
    return tuple(restored.get(id(member), member) for member in held.repeat)


def _tolerate(held: HeldCall, share: float) -> None:
    held.distinct.tolerance = _TOLERANCE_GROWTH * share


def _judge_by_size(recorder: Recorder, held: HeldCall, share: float) -> None:
    """Blame a kernel that has always repeated its bits, for a difference far beyond rounding."""
    assert held.operator is not None
    distinct = held.distinct
    rounding = max(4 * torch.finfo(held.outputs[0].dtype).eps, 2.0**-8)
    is_steady = distinct.identical_repeats >= _FEWEST_IDENTICAL and not distinct.tolerance
    leaves_padding = "grouped" in held.operator.name
    if share <= rounding or not is_steady or leaves_padding:
        _tolerate(held, share)
        return
    distinct.is_wrong = True
    largest = max(held.peaks[len(held.outputs) :], key=lambda peak: math.inf if math.isnan(peak) else peak)
    difference = (
        f"two runs on the same inputs differ by {largest:.3g}, after {distinct.identical_repeats} calls that gave "
        f"the same bits twice; {_NO_INPUTS}"
    )
    recorder.report_fault(wrong_result(record_of(recorder, held), difference, False, Confidence.LIKELY))
