"""The cheap check of every product, convolution and attention: run it again, and subtract.

A checksum would cost less for large products, but in half precision its noise hides a flipped bit in one element.
A difference is only a suspicion, since kernels that add atomically are free to differ. Float64 then decides.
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
from ..operator_info import OperatorInfo
from ..recorder import Recorder
from .blame import is_overflow
from .held import HeldCall, storage_of
from .peaks import are_finite, peak_of
from .reporting import record_of, report_mismatch, wrong_result
from .results import main_outputs

# Once float64 has accepted a difference, one must be this many times larger to be a suspicion again.
_TOLERANCE_GROWTH = 4
# Without float64, a kernel is blamed only if it has given the same bits this often, and never anything else.
_FEWEST_IDENTICAL = 8
_OUR_REPEAT = "the wrong result came when the call was repeated as a check; the program's own was right"
_NO_INPUTS = "its inputs were gone by then, so float64 could not tell which run was wrong"


def dropout_offset(operator: OperatorInfo, args: Sequence[Any], device: Any) -> int | None:
    """Return the place in the GPU's random numbers from which attention is about to draw its dropout mask."""
    position = operator.dropout_position
    if position is None or position >= len(args) or not args[position] or device.type != "cuda":
        return None
    return int(torch.cuda.default_generators[device.index].get_offset())


def run_again(operator: OperatorInfo, args: Any, kwargs: Any, device: Any, offset: int | None) -> Any:
    """Make a call again, on memory of our own. Return None if that cannot be done."""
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
    """Look at how a call differed from its repeat, and report it if one of the two was wrong."""
    distinct, count = held.distinct, len(held.outputs)
    peaks, differences = held.peaks[:count], held.peaks[count:]
    assert held.operator is not None
    repeated = main_outputs(held.operator, held.repeat)
    if not are_finite(peaks) and not are_finite(map(peak_of, repeated)):
        return  # Both have overflowed, which is traced elsewhere.
    share = max(map(_share, differences, peaks))
    if share <= distinct.tolerance or distinct.is_wrong:
        return
    if any(tensor.is_cpu and tensor.is_shared() for tensor in tensors_in(held.args)):
        return  # Another process may have changed an input, as in Hogwild training.
    if not (held.has_its_inputs() and _float64_decides(recorder, held, repeated, share)):
        _judge_by_size(recorder, held, share)


def _share(difference: float, peak: float) -> float:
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
