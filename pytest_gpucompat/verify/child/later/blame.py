"""Find out what is at fault when a later call is wrong or makes a NaN, and put that into words."""

from __future__ import annotations

import cmath
import contextlib
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ....model.words import Confidence
from ...events import WRONG_RESULT, Fault
from ...judging import fix_for, measured_error, with_workaround
from ...operators.calls import Arguments, invoke, map_tensors, outputs_of, tensors_in, written_names
from ...operators.judgements import Matched, Mismatched
from ...operators.judging import Captured
from ...operators.trials import MASKS
from ...records.calls import CallRecord
from ...records.live import record_call, record_operator
from ..distinct import DistinctCall
from ..recorder import Recorder
from .held import FLOATS, HeldCall, is_measurable
from .peaks import are_finite, peak_of

# Kernels square their operands and add up the squares in float32, which overflows from about here on.
_HUGE = 1e15
# Scaled by this, a gradient that only overflowed float16 on the way no longer does.
_SHRINK = 2.0**-10
_MOST_ELEMENTS_FOR_THE_CPU = 1 << 22
_WIDER_TYPES = (torch.bfloat16, torch.float32, torch.float64)

_WRONG_AGAIN = "it is wrong again when repeated"
_RIGHT_AGAIN = "it was right when repeated: the fault does not repeat, which points at the hardware"
_HARDWARE_FIX = (
    "Do not trust what was trained from this step on. Run the job on another {kind}: if the fault is gone, "
    "replace this one; if not, look for a replaced library in LD_PRELOAD."
)
_UNDERFLOW = (
    "if an input is a zero that should not be, float16 may have lost it: it ends at 6e-08, and bfloat16 does not"
)
_UNSEEN_WRITE = "a kernel that bypasses the dispatcher could also have written to its result"


@dataclass(frozen=True)
class RegionNode:
    """The first node of a compiled graph that is not finite when the graph is run eagerly."""

    description: str
    dtype: torch.dtype
    # The largest magnitude of its result in float64
    float64_peak: float


@dataclass(frozen=True)
class NanBlame:
    """What is known of a call that made a NaN or an infinity."""

    evidence: tuple[str, ...]
    fix: str | None = None
    confidence: Confidence = Confidence.CERTAIN
    # In place of a `non-finite` failure, if the value reaches the parameters
    kernels_fault: Fault | None = None


def record_of(recorder: Recorder, held: HeldCall) -> CallRecord:
    """Return the record of a held call, with the line and the step in which it was made."""
    if held.operator is None:
        call, _ = record_call("compiled", held.name, list(filter(torch.is_tensor, held.args)), {})
    else:
        call, _ = record_operator(held.operator.overload, held.args, held.kwargs)
    settings = held.distinct.settings or call.settings
    return replace(recorder.located(call), site=recorder.sites.site_of(held.mark), step=held.step, settings=settings)


def step_and_device(call: CallRecord) -> str:
    words = f"in step {call.step}, on {call.device}"
    if call.device != "cpu":
        with contextlib.suppress(Exception):  # An older torch has no UUID.
            gpu = torch.cuda.get_device_properties(call.device)
            words += f" ({gpu.name}, GPU-{gpu.uuid})"
    return words


def wrong_result(
    call: CallRecord, difference: str, repeats: bool | None, confidence: Confidence = Confidence.CERTAIN
) -> Fault:
    """Make the failure of a later call. `repeats` says whether it was wrong again."""
    evidence = [difference, step_and_device(call)]
    fix = fix_for(call, repeats)
    if repeats is not None:
        evidence.append(_WRONG_AGAIN if repeats else _RIGHT_AGAIN)
    if repeats is False:
        fix = _HARDWARE_FIX.format(kind="machine" if call.device == "cpu" else "GPU")
    reason = f"{call.name} gave a wrong result in step {call.step}"
    return Fault(
        reason, WRONG_RESULT, call.name, tuple(evidence), fix, confidence=confidence, call=call, repeats=repeats
    )


def report_mismatch(
    recorder: Recorder,
    distinct: DistinctCall,
    call: CallRecord,
    captured: Captured,
    mismatch: Mismatched,
    repeats: bool | None,
    note: str | None = None,
) -> None:
    """Report a result that float64 has shown to be wrong. Calls of its kind are not checked any further."""
    distinct.is_wrong = distinct.is_settled = True
    recorder.report_call(distinct.number, call, mismatch)
    fault = wrong_result(replace(call, error=measured_error(mismatch)), mismatch.describe(), repeats)
    evidence = (*fault.evidence, note) if note else fault.evidence
    fault = replace(fault, evidence=evidence, repro=recorder.make_repro(call, *captured.inputs()))
    recorder.report_fault(with_workaround(fault, captured) if repeats else fault)


def blame_operator(recorder: Recorder, held: HeldCall, call: CallRecord) -> NanBlame:
    """Decide whose fault a NaN from finite inputs is: the kernel's, the precision's or the model's.

    A kernel that is proved wrong is reported at once, wherever its result goes.
    """
    assert held.operator is not None
    dtype = next(output.dtype for output, peak in zip(held.outputs, held.peaks) if not math.isfinite(peak))
    if not held.has_its_inputs():
        return _blame_without_all_inputs(held, dtype)
    overload = held.operator.overload
    captured = Captured(overload, held.arguments, call.settings)
    is_backward = bool(call.site.backward)
    # An extension may have side effects, so it is not called again.
    again = captured.repeat() if held.operator.is_aten else None
    if isinstance(again, Mismatched) and not is_overflow(captured, again, is_backward):
        report_mismatch(recorder, held.distinct, call, captured, again, True)
        return NanBlame(())

    if not held.written and all(map(held.is_unchanged, held.outputs)) and not isinstance(again, Mismatched):
        first = captured.judge(held.result)
        if isinstance(first, Mismatched) and not is_overflow(captured, first, is_backward):
            repeats = False if isinstance(again, Matched) else None
            if call.device == "cpu":  # There it was looked at before anything else could run.
                report_mismatch(recorder, held.distinct, call, captured, first, repeats)
                return NanBlame(())
            if held.repeat is None or repeats is None:
                fault = wrong_result(call, f"{first.describe()}; {_UNSEEN_WRITE}", repeats, Confidence.LIKELY)
                return NanBlame((), kernels_fault=fault)

    return precision_or_model(dtype, _peak_in_float64(held))


def precision_or_model(dtype: torch.dtype, float64_peak: float | None) -> NanBlame:
    """Blame the precision if float64 is finite, and name the types that would hold the result."""
    if float64_peak is None:
        fix = "float16 ends at 65,504: try bfloat16, or a GradScaler." if dtype == torch.float16 else None
        return NanBlame(("it cannot be run in float64",), fix, Confidence.LIKELY)
    if not math.isfinite(float64_peak):
        evidence = ["the result is not finite in float64 either, so the fault is in the model or its data"]
        if dtype == torch.float16:
            evidence.append(_UNDERFLOW)
        return NanBlame(tuple(evidence))
    name, largest = _dtype_name(dtype), torch.finfo(dtype).max
    wider = [other for other in _WIDER_TYPES if torch.finfo(other).max > 2 * largest]
    holding = [other for other in wider if torch.finfo(other).max > float64_peak] or [torch.float64]
    names = " or ".join(map(_dtype_name, holding[:2]))
    if float64_peak > largest:
        why = f"in float64 the result is finite, up to {float64_peak:.3g}, but {name} ends at {largest:.3g}"
    else:
        why = f"in float64 the result is finite, but a value on the way to it does not fit {name}"
    evidence = [why, f"so the fault is the precision's: {names} would hold it"]
    return NanBlame(tuple(evidence), f"Compute this in {names}, or keep its inputs smaller.")


def is_overflow(captured: Captured, mismatch: Mismatched, is_backward: bool) -> bool:
    """Tell whether a result is off only because a value on the way to it overflowed, as in a diverging model."""
    call = captured.call(None)
    operands = {name: value for name, value in call.arguments.items() if name not in (*MASKS, "out")}
    numbers = list(filter(is_measurable, tensors_in(operands)))
    if any(_largest_finite(tensor) > _HUGE for tensor in numbers):
        return True
    is_half = any(tensor.dtype == torch.float16 for tensor in numbers)
    if cmath.isfinite(mismatch.actual) or not (is_half and is_backward and call.op.namespace == "aten"):
        return False
    # A GradScaler raises the gradients until they overflow. Backward kernels are linear in the first operand.
    shrunk = _copies_of_written(call.op, call.arguments)
    name = next(name for name, value in operands.items() if any(map(is_measurable, tensors_in(value))))
    shrunk[name] = map_tensors(lambda tensor: tensor * _SHRINK, shrunk[name])
    output = outputs_of(call.op, shrunk, invoke(call.op, shrunk))
    main = [tensor for label, tensor in output.items() if is_measurable(tensor) and "logsumexp" not in label]
    return are_finite(map(peak_of, main))


def _blame_without_all_inputs(held: HeldCall, dtype: torch.dtype) -> NanBlame:
    """A call that works in place has lost its first input. If it overflows on ones too, the others are to blame."""
    ones = map_tensors(torch.ones_like, held.args[0])
    stand_in = held.changed(args=[ones, *held.args[1:]])
    if held.written and len(tensors_in(held.args[1:])) and stand_in.has_its_inputs():
        peak = _peak_in_float64(stand_in)
        if peak is not None and not peak <= torch.finfo(dtype).max:
            return replace(precision_or_model(dtype, peak), confidence=Confidence.LIKELY)
    return NanBlame(("its inputs had been overwritten, so float64 could not be tried",), None, Confidence.LIKELY)


def _largest_finite(tensor: Tensor) -> float:
    """Return the largest magnitude, leaving out infinities and the lowest number of the type, which masks hold."""
    highest, lowest = float(tensor.amax()), float(tensor.amin())
    is_masked = lowest <= torch.finfo(tensor.dtype).min * 0.99
    return max(highest, 0.0 if is_masked else -lowest)


def _copies_of_written(overload: Any, arguments: Arguments) -> Arguments:
    copies = {name: map_tensors(torch.clone, arguments[name]) for name in written_names(overload) if name in arguments}
    return {**arguments, **copies}


def _peak_in_float64(held: HeldCall) -> float | None:
    """Run the call in float64, and return the largest magnitude of its results. None if that cannot be done."""
    operator, arguments = held.operator, held.arguments
    assert operator is not None
    is_random = torch.Tag.nondeterministic_seeded in operator.overload.tags
    if not operator.is_aten or (is_random and (operator.dropout_position is None or arguments.get("dropout_p"))):
        return None
    is_small = sum(tensor.numel() for tensor in tensors_in(arguments)) <= _MOST_ELEMENTS_FOR_THE_CPU

    def widen(tensor: Tensor) -> Tensor:
        dtype = torch.float64 if tensor.is_floating_point() else tensor.dtype
        return tensor.to("cpu" if is_small else tensor.device, dtype, copy=True)

    with contextlib.suppress(Exception):  # There is no such kernel, or no room.
        widened = {name: _wide_option(name, map_tensors(widen, value)) for name, value in arguments.items()}
        result = invoke(operator.overload, widened)
        if result is None:
            result = widened[operator.written[0][1]]
        outputs = list(filter(is_measurable, tensors_in(result)))
        peaks = [peak_of(output) for output in outputs[: operator.repeated_outputs or None]]
        return max(peaks) if are_finite(peaks) else math.inf
    return None


def _wide_option(name: str, value: object) -> object:
    if isinstance(value, torch.dtype) and value in FLOATS:
        return torch.float64
    return False if name == "half_to_float" else value


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).replace("torch.", "")
