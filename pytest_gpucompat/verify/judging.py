"""Judge a call from its record and its tensors, and describe a wrong result with the advice that fits it.

Use `capture_call` before the call runs, `examine` on its result, and `wrong_result_fault` if that is wrong.

An operator of torch is judged by the rules in `operators/`, and anything else by a reference that the caller gives.
Tolerances follow the settings in the record, whatever torch's settings are by then.
"""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import Any, Callable, Sequence, Union

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only

from ..model.words import Confidence
from .events import WRONG_RESULT, Fault, Repro
from .operators import trials
from .operators.calls import OperatorCall, by_name, invoke, tensors_in
from .operators.comparing import compare
from .operators.judgements import (
    ILL_CONDITIONED,
    NOT_FINITE,
    REFERENCE_FAILED,
    UNUSUAL_TENSOR,
    CannotVerify,
    FaultKind,
    Judgement,
    Matched,
    Mismatched,
    Unverified,
)
from .operators.judging import Captured, is_unusual, unobserved
from .operators.parts import Expected, Operand, Part
from .operators.rerun import magnitude, with_sensitivity
from .operators.rounding import dropped_by_settings, growth, inexact, narrow_unit, underflow, unit, wide, working_unit
from .operators.trials import PROVED_NOTHING, Conclusion, holds_numbers, is_blank
from .operators.workarounds import tried_workaround
from .records.calls import OPERATOR, CallRecord, MeasuredError
from .records.live import arguments_of, overload_of

__all__ = [
    "CapturedCall",
    "Conclusion",
    "capture_call",
    "examine",
    "fix_for",
    "measured_error",
    "unobserved",
    "with_workaround",
    "wrong_result_fault",
]

_RACED = "another process may have changed its inputs"
_MADE_UP = "the inputs were made up, in the layout of the program's, whose zeros or overflows would hide the fault"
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


class CapturedFunction:
    """A call of any function, with a reference that takes the same arguments and computes the same in plain torch.

    Make it before the call runs, since it copies the inputs. Afterwards, `judge` the result. Only what the function
    returns is compared.
    """

    def __init__(self, record: CallRecord, tensors: Sequence[Any], reference: Callable[..., object]) -> None:
        self._record = record
        self._reference = reference
        with unobserved():
            self._before = tree_map_only(Tensor, torch.clone, arguments_of(record, tensors))

    def inputs(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the positional and keyword arguments, as they were before the call."""
        return self._before

    def repeat(self) -> Judgement | None:
        """Return None, since an unknown function may have side effects and is never called again."""
        return None

    def judge(self, result: object) -> Judgement:
        inputs, outputs = _tensors_of(self._before), _tensors_of(result)
        if any(is_unusual(tensor) or tensor.layout != torch.strided for tensor in [*inputs, *outputs]):
            return Unverified(UNUSUAL_TENSOR)
        try:
            with unobserved():
                return compare([self._part(inputs, outputs)], torch.device("cpu"), gpu_bytes=0)
        except CannotVerify as refusal:
            return refusal.judgement
        except Exception as error:  # The user's program must go on.
            return Unverified(REFERENCE_FAILED, f"{type(error).__name__}: {error}".partition("\n")[0][:200])

    def _part(self, inputs: list[Tensor], outputs: list[Tensor]) -> Part:
        """Allow what is allowed to an operator without a formula: a long sum, and products that round operands."""
        tensors = [*inputs, *outputs]
        dtype = max((tensor.dtype for tensor in tensors), key=unit, default=torch.int64)
        share = growth(sum(tensor.numel() for tensor in tensors) + 64, dtype) + 4 * narrow_unit(dtype)
        floor = 16 * underflow(dtype) if inexact(dtype) else 0.0
        on_cpu = self._record.device == "cpu"
        dropped = max(dropped_by_settings(self._record.settings, on_cpu, dtype, kind) for kind in ("matmul", "conv"))
        step = max(4 * working_unit(dtype), narrow_unit(dtype), dropped / 2)

        def run(widened: Sequence[Tensor]) -> list[Tensor]:
            values = self._run_reference(widened)
            if len(values) != len(outputs):
                raise CannotVerify(REFERENCE_FAILED, f"it gave {len(values)} tensors, and the call {len(outputs)}")
            return values

        def first_look(*widened: Tensor) -> list[Expected]:
            return [Expected(value, share * magnitude(value) + floor) for value in run(widened)]

        def second_look(*widened: Tensor) -> list[Expected]:
            return with_sensitivity(run, widened, first_look(*widened), step)

        named = {f"result{position}": Operand(output) for position, output in enumerate(outputs)}
        return Part([Operand(tensor) for tensor in inputs], named, first_look, second_look, contagious=inputs)

    def _run_reference(self, widened: Sequence[Tensor]) -> list[Tensor]:
        supply = iter(widened)
        # Copies, since the reference may work in place.
        args, kwargs = tree_map_only(Tensor, lambda _: next(supply).clone(), self._before)
        with torch.random.fork_rng(devices=[]):
            values = _tensors_of(self._reference(*args, **kwargs))
        return [value.to("cpu", wide(value.dtype)) for value in values]


CapturedCall = Union[Captured, CapturedFunction]


def capture_call(
    record: CallRecord, tensors: Sequence[Any], reference: Callable[..., object] | None = None
) -> CapturedCall:
    """Prepare to judge a call that is about to run on `tensors`. Only an operator does without a `reference`."""
    if reference:
        return CapturedFunction(record, tensors, reference)
    if record.kind != OPERATOR:
        raise ValueError(f"{record.name} is no operator of torch, so it needs a reference")
    overload = overload_of(record)
    return Captured(overload, by_name(overload, *arguments_of(record, tensors)), record.settings)


def examine(captured: CapturedCall, result: object, may_try: bool = True) -> Conclusion:
    """Compare a result with its reference, and count a match only if the inputs could have shown a fault.

    With `may_try`, an operator that saw only zeros or overflows is tried again on made-up inputs, and one that
    matched in memory that is full of NaN.
    """
    judgement = captured.judge(result)
    if isinstance(captured, CapturedFunction):
        if isinstance(judgement, Matched) and _is_all_blank(result):
            return Conclusion(Unverified(PROVED_NOTHING), is_open=True)
        return Conclusion(judgement)
    if isinstance(judgement, Mismatched):
        return Conclusion(Unverified(_RACED) if _was_raced(captured, result) else judgement)
    hidden = captured.hidden_fault(result, may_repeat=may_try and isinstance(judgement, Matched))
    if hidden:
        return Conclusion(Unverified(_RACED) if _is_shared(captured.call(result)) else hidden)
    if isinstance(judgement, Unverified) and judgement.reason == NOT_FINITE:
        # In the backward pass a GradScaler overflows on purpose, and other values can show what these cannot.
        if torch._C._current_autograd_node() is None:
            return Conclusion(judgement, is_open=True)
    elif isinstance(judgement, Unverified) and judgement.reason != ILL_CONDITIONED:
        return Conclusion(judgement)
    return trials.conclude(captured, result, judgement, may_try)


def measured_error(judgement: Judgement) -> MeasuredError | None:
    if isinstance(judgement, Unverified):
        return None
    return MeasuredError(judgement.relative_error, judgement.closeness)


def wrong_result_fault(
    call: CallRecord, captured: CapturedCall, mismatch: Mismatched, is_trial: bool, repro: Repro | None
) -> Fault:
    """Look further into a wrong call, by repeating it and by trying other ways, and return what is to be reported."""
    reason = f"{call.name} gave a wrong result"
    evidence = [f"{mismatch.describe()}; {_MADE_UP}" if is_trial else mismatch.describe()]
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


def _tensors_of(value: object) -> list[Tensor]:
    return [leaf for leaf in tree_flatten(value)[0] if isinstance(leaf, Tensor)]


def _is_all_blank(result: object) -> bool:
    numbers = list(filter(holds_numbers, _tensors_of(result)))
    with unobserved():
        return bool(numbers) and all(map(is_blank, numbers))


def _was_raced(captured: Captured, result: object) -> bool:
    """Tell whether a wrong call has inputs in shared memory, as in Hogwild training, and is right on private copies."""
    call = captured.call(result)
    if not _is_shared(call):
        return False
    call = replace(call, arguments=tree_map_only(Tensor, _private_copy, call.arguments))
    again = Captured(call.op, call.arguments, call.settings)
    return isinstance(again.judge(invoke(call.op, call.arguments)), Matched)


def _is_shared(call: OperatorCall) -> bool:
    dense = [tensor for tensor in tensors_in(call.arguments) if tensor.layout == torch.strided]
    return any(tensor.is_cpu and tensor.is_shared() for tensor in dense)


def _private_copy(tensor: Tensor) -> Tensor:
    """Copy a tensor with its strides, since a fault may depend on them."""
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return tensor.new_empty(0).set_(tensor.untyped_storage().clone(), *layout)
