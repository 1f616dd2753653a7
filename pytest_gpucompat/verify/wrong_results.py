"""Describe a wrong result, and give the advice that its evidence supports."""

from __future__ import annotations

import contextlib
from dataclasses import replace

from ..model.words import Confidence
from .events import WRONG_RESULT, Fault, Repro
from .judging import CapturedCall
from .operators.judgements import FaultKind, Matched, Mismatched
from .operators.judging import Captured
from .operators.workarounds import tried_workaround
from .records.calls import CallRecord

MADE_UP = "the inputs were made up, in the layout of the program's, whose zeros or overflows would hide the fault"
_REPEATS = {
    True: "it is wrong again when repeated",
    False: "it was right when repeated: the fault comes and goes",
    None: "it could not be repeated",
}
_REPORT_IT = "Try another release of torch, and report the fault if the latest has it too."
# By kind of fault: what it is, and what to do. None of these is the hardware's.
_EXPLAINED = {
    FaultKind.DERIVATIVE: (
        "the expected value is from finite differences in float64, so torch's formula for this derivative is wrong",
        f"Write this operator in terms of others, or give it an autograd.Function of your own. {_REPORT_IT}",
    ),
    FaultKind.BAD_DRAW: (
        "no right generator could have drawn this; the expected value is the nearest that one could",
        f"Draw these numbers in smaller pieces, or in float32. {_REPORT_IT}",
    ),
    FaultKind.LEAVES_UNWRITTEN: (
        "it was right at first, and wrong in memory that was full of NaN: it uses memory that it has not written",
        f"Avoid this call, whose result depends on what was in memory before. {_REPORT_IT}",
    ),
    FaultKind.READS_UNWRITTEN: (
        "it adds up the rows after a grouped product's last offset, which that product leaves unwritten; "
        "the expected value is with zeros there",
        "Make the last offset cover all rows, or cut the others off before the grouped product, so that its "
        "gradient has none.",
    ),
    FaultKind.UNWRITTEN_MOMENTUM: (
        "a GradScaler skipped the optimizer's first step, so its momentum holds whatever was in that memory",
        f"Leave out the optimizer's `fused=True`. {_REPORT_IT}",
    ),
}
_DISPUTED = "the GPU gives the same in float64, and no third way to compute it is known: the CPU may be the wrong one"
_REPEATABLE_FIX = (
    "The same wrong result each time points to a bug in torch or a library under it, and not to the hardware. "
    f"If LD_PRELOAD replaces a library, run without it. {_REPORT_IT}"
)
_OWN_CODE_FIX = "Correct that function or its reference, or try another release of the package that it comes from."
_FUSED_FIX = "Leave out the optimizer's `fused=True`. "
_ERRATIC_GPU_FIX = (
    "Do not train here. A fault that comes and goes is the hardware's, or a race in the kernel. Run the same on "
    "another GPU: if that one is always right, replace this one."
)
_ERRATIC_CPU_FIX = (
    "Do not train here. A fault that comes and goes is a race between threads, or this host's memory or processor. "
    "Run the same with OMP_NUM_THREADS=1, and on another host."
)


def wrong_result_fault(
    call: CallRecord, captured: CapturedCall, mismatch: Mismatched, is_trial: bool, repro: Repro | None
) -> Fault:
    """Look further into a wrong call, by repeating it and by trying other ways, and return what is to be reported."""
    reason = f"{call.name} gave a wrong result"
    evidence = [f"{mismatch.describe()}; {MADE_UP}" if is_trial else mismatch.describe()]
    if mismatch.kind in _EXPLAINED:  # A script that only makes the call would not show these.
        explanation, fix = _EXPLAINED[mismatch.kind]
        return Fault(reason, WRONG_RESULT, call.name, (*evidence, explanation), fix, call=call, repeats=True)

    repeats = None
    with contextlib.suppress(Exception):  # No trouble of ours may reach the program.
        again = captured.repeat()
        if isinstance(again, (Matched, Mismatched)):
            repeats = isinstance(again, Mismatched)
    evidence.append(_REPEATS[repeats])
    confidence = Confidence.CERTAIN
    if mismatch.kind == FaultKind.DISPUTED:
        evidence.append(_DISPUTED)
        confidence = Confidence.POSSIBLE
    fault = Fault(reason, WRONG_RESULT, call.name, tuple(evidence), fix_for(call, repeats), confidence=confidence)
    fault = replace(fault, call=call, repro=repro, repeats=repeats)
    return with_workaround(fault, captured) if repeats and isinstance(captured, Captured) else fault


def with_workaround(fault: Fault, captured: Captured) -> Fault:
    """Try other ways to make a call that is wrong each time. One that is right becomes the fix."""
    with contextlib.suppress(Exception):  # No trouble of ours may reach the program.
        workaround = tried_workaround(captured)
        if workaround:
            fix = f"{workaround} That was tried on these inputs, and was right. {_REPORT_IT}"
            return replace(fault, fix=fix, fix_verified=True)
    return fault


def fix_for(call: CallRecord, repeats: bool | None) -> str:
    """Return the advice for a wrong call for which no workaround is known."""
    if repeats is False:
        return _ERRATIC_CPU_FIX if call.device == "cpu" else _ERRATIC_GPU_FIX
    if not call.name.startswith("aten."):
        return _OWN_CODE_FIX
    if repeats is None:
        return f"Run it again. If it is wrong again, the bug is in torch or a library under it. {_REPORT_IT}"
    if call.name.startswith(("aten._fused_adam", "aten._fused_sgd", "aten._fused_adagrad")):
        return _FUSED_FIX + _REPEATABLE_FIX
    return _REPEATABLE_FIX
