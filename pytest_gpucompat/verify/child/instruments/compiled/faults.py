"""Explain a wrong compiled result: put it into words, search for a cure, and write the script for the bug report."""

from __future__ import annotations

import os
import weakref
from dataclasses import replace
from typing import Callable, Sequence, TypeVar

import torch

from .....model.words import Confidence, Severity
from ....compiled.comparing import RegionVerdict
from ....compiled.cures import NO_COMPILER, Cure, CureSearch
from ....compiled.region_calls import RegionCall
from ....compiled.scripts import CompileSettings, RegionFunction, region_script
from ....compiled.snapshots import run_apart
from ....events import WRONG_RESULT, Fault, Repro
from ....records.calls import CallRecord
from ...recorder import Recorder, active_recorders
from . import checks

T = TypeVar("T")

DRAWS_AGAIN = "its backward pass draws new random numbers, where eager code uses those of the forward pass"
_REPORT_IT = "The fault is the compiler's: report it to its makers"

# Of one graph, whose floats are remembered.
_MOST_EARLIER_CALLS = 2
# In one verification. Further wrong regions are reported without a cure.
_MOST_SEARCHES = 2

# The Python floats of the first few calls of each graph, by its text. A graph that is compiled again may find the
# earlier code in a cache, so a trial needs those calls too.
_earlier_floats: dict[str, list[dict[int, float]]] = {}
_searches: weakref.WeakKeyDictionary[Recorder, int] = weakref.WeakKeyDictionary()


def explain(
    call: RegionCall | RegionVerdict,
    verdict: RegionVerdict,
    settings: CompileSettings,
    floats: Sequence[int],
    is_in_generated_code: bool,
    is_backward: bool,
) -> tuple[Cure, Repro | None]:
    """Return the cure and the script for a wrong call. `floats` are the places of its Python floats."""

    def without_trials(reason: str) -> Cure:
        cure = _not_tried(reason)
        return replace(in_generated_code(), evidence=cure.evidence) if is_in_generated_code else cure

    if isinstance(call, RegionVerdict):
        return without_trials(checks.reason_of(call)), None
    function = checks.attempt(lambda: RegionFunction(call.graph, floats))
    if isinstance(function, RegionVerdict):
        return without_trials(checks.reason_of(function)), None
    recorder = active_recorders[-1]
    earlier = _earlier_floats.get(call.graph.text, [])
    script = None
    if not call.graph.has_launches:  # A script would lack the kernels.
        script = checks.attempt(lambda: region_script(function, call, settings, earlier))
    repro = _with_tensors(script, recorder, function, call) if isinstance(script, str) else None

    _searches[recorder] = _searches.get(recorder, 0) + 1
    if call.graph.has_custom_calls:
        return without_trials("the region's custom operators would run again"), repro
    if call.snapshot.borrowed:
        return without_trials("the region is too large to copy"), repro
    if _searches[recorder] > _MOST_SEARCHES:
        return without_trials("other regions were wrong before this one"), repro
    search = CureSearch(function, call, settings, earlier, checks.collecting, is_backward)
    cure = _run_trials(lambda: search.find(verdict, is_in_generated_code))
    if isinstance(cure, RegionVerdict):
        return without_trials(checks.reason_of(cure)), repro
    return cure, repro if cure.can_be_reproduced else None


def is_right_afresh(call: RegionCall, settings: CompileSettings, is_backward: bool = False) -> bool:
    """Tell whether a graph that was just captured is right once it is compiled."""
    if call.graph.has_custom_calls or call.snapshot.borrowed:
        return False

    def try_it() -> bool:
        static = replace(settings, is_dynamic=False)
        search = CureSearch(RegionFunction(call.graph, []), call, static, [], checks.collecting, is_backward)
        return search.is_right_afresh()

    return _run_trials(try_it) is True


def remember_floats(graph_text: str, floats: dict[int, float]) -> None:
    earlier = _earlier_floats.setdefault(graph_text, [])
    if floats not in earlier and len(earlier) < _MOST_EARLIER_CALLS:
        earlier.append(floats)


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


def shared_outputs(record: CallRecord, warning: str) -> Fault:
    """Warn of outputs that alias each other, which does harm only if one of them is written to."""
    fix = "If the program writes to one of them in place, clone it first, outside the compiled function."
    reason = f"{record.name} returns one tensor twice"
    return Fault(
        reason, WRONG_RESULT, record.name, (warning,), fix, False, Severity.WARNING, Confidence.POSSIBLE, call=record
    )


def in_generated_code() -> Cure:
    """Say what is known without trials, when generated code differs from its own graph."""
    return Cure("Inductor", "Call torch.compile with backend='aot_eager', which leaves Inductor out.")


def stale_guard(change: str, is_verified: bool) -> Cure:
    fix = "Call torch.compiler.reset() whenever that value has changed, so that the function is traced again."
    return Cure("Dynamo, whose guards missed a change", fix, is_verified, [f"what changed is {change}"])


def recomputed_draw() -> Cure:
    fix = "Leave torch._functorch.config.activation_memory_budget at 1, or take dropout out of this function."
    return Cure("the partition into forward and backward", fix)


def dynamic_sizes(is_verified: bool) -> Cure:
    return Cure("Dynamo, with dynamic sizes", "Call torch.compile with dynamic=False.", is_verified)


def _not_tried(reason: str) -> Cure:
    return Cure(None, NO_COMPILER, evidence=[f"no fix was tried: {reason}"])


def _run_trials(work: Callable[[], T]) -> T | RegionVerdict:
    def in_the_thread() -> T:
        with checks.untimed():
            return work()

    return checks.attempt(lambda: run_apart(in_the_thread))


def _with_tensors(script: str, recorder: Recorder, function: RegionFunction, call: RegionCall) -> Repro:
    """Save the program's own inputs beside the script, if that was asked for."""
    if not recorder.options.save_tensors:
        return Repro(script)
    path = recorder.directory.path / f"tensors-{recorder.pid}-{recorder.new_number()}.pt"
    try:
        torch.save(function.arguments(call.snapshot.restore()), path)
    except (OSError, RuntimeError):  # The disk is full. The report then names no such file.
        path.unlink(missing_ok=True)
        return Repro(script)
    return Repro(script, str(path))


def _in_torch(source: str) -> bool:
    return source.startswith(os.path.dirname(torch.__file__) + os.sep)
