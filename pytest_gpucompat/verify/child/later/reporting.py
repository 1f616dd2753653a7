"""Describe a later call, and report one that was wrong."""

from __future__ import annotations

import contextlib
from dataclasses import replace

import torch

from ....model.words import Confidence
from ...events import WRONG_RESULT, Fault
from ...judging import measured_error
from ...operators.judgements import Mismatched
from ...operators.judging import Captured
from ...records.calls import CallRecord
from ...records.live import record_call, record_operator
from ...wrong_results import fix_for, with_workaround
from ..distinct import DistinctCall
from ..recorder import Recorder
from .held import HeldCall

WRONG_AGAIN = "it is wrong again when repeated"
RIGHT_AGAIN = "it was right when repeated: the fault does not repeat, which points at the hardware"
_HARDWARE_FIX = (
    "Do not trust what was trained from this step on. Run the job on another {kind}: if the fault is gone, "
    "replace this one; if not, look for a replaced library in LD_PRELOAD."
)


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
        evidence.append(WRONG_AGAIN if repeats else RIGHT_AGAIN)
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
