"""Run a prepared call, and compare it with float64 as `verify` does in a live program."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field
from typing import Any, Container, Sequence

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ...events import Fault, Repro
from ...judging import examine, wrong_result_fault
from ...operators.calls import by_name, invoke, tensors_in
from ...operators.judgements import NO_VALUES, RANDOM, SAME_KERNEL, Matched, Mismatched, Unverified
from ...operators.judging import Captured, computes_nothing
from ...operators.rounding import unit
from ...operators.trials import PROVED_NOTHING
from ...records.calls import CallRecord
from ...records.live import current_settings, record_operator, with_inputs
from ...records.scripts import repro_script
from .preparing import PreparedCall

# The error of a result with fewer values is a matter of luck, so it is not followed from run to run.
_FEWEST_VALUES_FOR_AN_ERROR = 64


@dataclass
class Comparison:
    """What the comparisons of one replayed call found. It starts empty, and `run_operator` adds to it."""

    # The operators whose fault has been looked into already, which takes time
    explained: Container[str] = ()
    matches: int = 0
    sampled: bool = False
    # The largest error over the largest expected value, but at least one rounding of the result
    error: float | None = None
    # In a layer's replay, this may be another operator than the recorded one.
    wrong: CallRecord | None = None
    fault: Fault | None = None
    unverified: list[str] = field(default_factory=list)

    @property
    def is_covered(self) -> bool:
        """Whether all was compared that can be: random numbers and a CPU's copies have no reference."""
        return all(reason in (RANDOM, SAME_KERNEL) for reason in self.unverified)

    def run_operator(self, operator: Any, arguments: dict[str, Any]) -> object:
        captured = Captured(operator, arguments, current_settings())
        result = invoke(operator, arguments)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # A kernel's error shows only now.
        conclusion = examine(captured, result)
        judgement = conclusion.judgement
        if isinstance(judgement, Unverified):
            if judgement.reason != NO_VALUES:
                self.unverified.append(judgement.reason)
        elif isinstance(judgement, Matched):
            self.matches += 1
            self.sampled |= judgement.sampled
            self._add_error(judgement, tensors_in(captured.call(result).outputs))
        elif self.wrong is None:
            captured = conclusion.wrong_trial or captured
            self.wrong, _ = record_operator(operator, *captured.inputs())
            if self.wrong.name not in self.explained:
                self.fault = _fault_of(self.wrong, captured, judgement)
        return result

    def _add_error(self, match: Matched, outputs: Sequence[torch.Tensor]) -> None:
        if sum(output.numel() for output in outputs) >= _FEWEST_VALUES_FOR_AN_ERROR:
            rounding = max(unit(output.dtype) for output in outputs)
            if rounding:
                self.error = max(match.relative_error, rounding, self.error or 0.0)


def compare_call(call: PreparedCall, explained: Container[str] = ()) -> Comparison:
    comparison = Comparison(explained)
    if call.layer is None:
        comparison.run_operator(call.call.op, call.call.arguments)
        return comparison
    with _ComparingMode(comparison):
        call()
    if comparison.matches:
        # A layer also fills buffers and masks, which proves nothing and does not count against it.
        comparison.unverified = [
            reason for reason in comparison.unverified if reason not in (PROVED_NOTHING, SAME_KERNEL)
        ]
    return comparison


def _fault_of(call: CallRecord, captured: Captured, mismatch: Mismatched) -> Fault:
    repro = None
    with contextlib.suppress(Exception):  # Some kinds of tensor cannot be written down.
        repro = Repro(repro_script(with_inputs(call, *captured.inputs()), str(torch.__version__)))
    return wrong_result_fault(call, captured, mismatch, False, repro)


class _ComparingMode(TorchDispatchMode):  # type: ignore[misc]
    """Compares each operator that a layer calls."""

    def __init__(self, comparison: Comparison) -> None:
        super().__init__()
        self.comparison = comparison


def _dispatch(mode: _ComparingMode, operator: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
    if computes_nothing(operator):
        return operator(*args, **(kwargs or {}))
    return mode.comparison.run_operator(operator, by_name(operator, args, kwargs or {}))


# Set here and not in the class, where torch would wrap it in a function that imports the whole compiler.
_ComparingMode.__torch_dispatch__ = _dispatch
