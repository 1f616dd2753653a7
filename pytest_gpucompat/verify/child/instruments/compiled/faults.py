"""Put a wrong compiled result into words."""

from __future__ import annotations

import os
from dataclasses import replace

import torch

from .....model.words import Confidence, Severity
from ....compiled.comparing import RegionVerdict
from ....compiled.cures import NO_COMPILER, Cure
from ....events import WRONG_RESULT, Fault, Repro
from ....records.calls import CallRecord

DRAWS_AGAIN = "its backward pass draws new random numbers, where eager code uses those of the forward pass"
_REPORT_IT = "The fault is the compiler's: report it to its makers"


def in_generated_code() -> Cure:
    """Say what is known without trials, when generated code differs from its own graph."""
    return Cure("Inductor", "Call torch.compile with backend='aot_eager', which leaves Inductor out.")


def not_tried(reason: str) -> Cure:
    return Cure(None, NO_COMPILER, evidence=[f"no fix was tried: {reason}"])


def stale_guard(change: str, is_verified: bool) -> Cure:
    fix = "Call torch.compiler.reset() whenever that value has changed, so that the function is traced again."
    return Cure("Dynamo, whose guards missed a change", fix, is_verified, [f"what changed is {change}"])


def recomputed_draw() -> Cure:
    fix = "Leave torch._functorch.config.activation_memory_budget at 1, or take dropout out of this function."
    return Cure("the partition into forward and backward", fix)


def dynamic_sizes(is_verified: bool) -> Cure:
    return Cure("Dynamo, with dynamic sizes", "Call torch.compile with dynamic=False.", is_verified)


def wrong_result(record: CallRecord, verdict: RegionVerdict, cure: Cure, repro: Repro | None = None) -> Fault:
    evidence = [verdict.difference]
    if verdict.node:
        evidence.append(f"the first wrong node is {verdict.node}")
    if cure.stage:
        evidence.append(f"the stage at fault is {cure.stage}")
    evidence += cure.evidence
    # The line of the call says more than one in a library does, as for a compiled flex_attention.
    if verdict.site.source and record.site.source and _in_torch(verdict.site.source):
        evidence.append(f"that is at {verdict.site.source}")
    elif verdict.site.source:
        if record.site.source not in (None, verdict.site.source):
            evidence.append(f"the region was called at {record.site.source}")
        record = replace(record, site=replace(verdict.site, backward=record.site.backward))
    fix = f"{cure.fix} {_REPORT_IT}{', with the script' if repro else ''}."
    if not cure.is_verified:
        fix = f"{cure.fix} If that helps, report the fault to the compiler's makers."
    reason = f"{record.name} gave a wrong result"
    return Fault(reason, WRONG_RESULT, record.name, tuple(evidence), fix, cure.is_verified, call=record, repro=repro)


def _in_torch(source: str) -> bool:
    return source.startswith(os.path.dirname(torch.__file__) + os.sep)


def shared_outputs(record: CallRecord, warning: str) -> Fault:
    """Warn of outputs that alias each other, which does harm only if one of them is written to."""
    fix = "If the program writes to one of them in place, clone it first, outside the compiled function."
    reason = f"{record.name} returns one tensor twice"
    return Fault(
        reason, WRONG_RESULT, record.name, (warning,), fix, False, Severity.WARNING, Confidence.POSSIBLE, call=record
    )
