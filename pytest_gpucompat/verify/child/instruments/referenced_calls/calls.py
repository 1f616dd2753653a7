"""Compare the distinct calls of functions that have a reference, and their gradients."""

from __future__ import annotations

import functools
import threading
import traceback
from dataclasses import replace
from typing import Any, Callable, Hashable

import torch

from ....compiled.snapshots import is_apart
from ....events import WRONG_RESULT, Fault
from ....operators.judgements import REFERENCE_FAILED, CannotVerify, Judgement, Mismatched, Unverified
from ....records.calls import CallRecord
from ....records.live import device_of, record_call
from ....references import Reference, registered
from ....references.comparing import (
    BadReference,
    Parameters,
    ReferencedCall,
    changed_inputs,
    results_by_path,
    tensors_by_path,
)
from ....references.gradients import CallGraph, GradientTap
from ....references.noise import PROVED_NOTHING
from ... import pace
from ...cuda_state import is_capturing
from ...distinct import RepeatedWork, WorkTable, count_call, holds_plain_values, kind_of_tensor
from ...patches.hooking import is_under_compile, run_backward_through
from ...recorder import Recorder

FUNCTION = "function"
BAD_REFERENCE = "bad-reference"
_MOST_KEPT_BYTES = 1 << 30


class _ReferencedCallState(threading.local):
    def __init__(self) -> None:
        # The names that this thread is in a call of. An operator's call passes its hooks several times.
        self.inside: set[str] = set()
        # The name whose reference is running
        self.judging: str | None = None


class ReferencedCalls:
    """The calls of one process. `observe` is called in the place of each."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._thread = _ReferencedCallState()
        self.after_fork()

    def after_fork(self) -> None:
        self.table = WorkTable(self._recorder)
        self._reported: set[str] = set()
        # The functions whose latest call ran inside torch.compile, after a graph break
        self._under_compile: dict[str, bool] = {}

    def observe(self, name: str, parameters: Parameters, args: Any, kwargs: Any, usual: Callable[..., Any]) -> Any:
        __tracebackhide__ = True
        recorder, thread = self._recorder, self._thread
        run = functools.partial(usual, *args, **kwargs)
        if name == thread.judging and not name.startswith("torch.ops.aten."):
            raise BadReference(f"it calls {name} itself, so it could not show a fault")
        if name in thread.inside or recorder.times.thread.is_in_own_work or is_apart() or not pace.is_watching():
            return run()
        named = parameters.named(args, kwargs)
        with torch._C.DisableTorchFunction():
            inputs = tensors_by_path(named)
            device = device_of(list(inputs.values()), {})
            is_watched = device is not None and device.type in recorder.options.devices and not is_capturing()
            is_watched = is_watched and all(map(holds_plain_values, inputs.values()))
        if not is_watched or torch.jit.is_tracing() or torch.utils.data.get_worker_info() is not None:
            return run()
        self._under_compile[name] = is_under_compile(usual)
        thread.inside.add(name)
        try:
            return self._run_and_judge(registered[name], parameters, args, kwargs, inputs, device, run)
        finally:
            thread.inside.discard(name)

    def _run_and_judge(
        self, reference: Reference, parameters: Parameters, args: Any, kwargs: Any, inputs: Any, device: Any, run: Any
    ) -> Any:
        __tracebackhide__ = True
        recorder, name = self._recorder, reference.name
        count_call(recorder, name, device)
        with torch._C.DisableTorchFunction():
            kind, form = _kind_and_form(parameters.named(args, kwargs), inputs)
            forward = self.table.entry(name, device, kind, form)
            backward = graph = None
            if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs.values()):
                backward = self.table.entry(f"{name} backward", device, kind, form)
                graph = CallGraph(inputs)
                versions = {path: tensor._version for path, tensor in inputs.items() if tensor.requires_grad}
        is_due, are_gradients_due = forward.is_due(), bool(backward and backward.is_due())
        compared = None
        if is_due or are_gradients_due:
            with recorder.unobserved():
                call = recorder.located(replace(record_call(FUNCTION, name, args, kwargs)[0], device=str(device)))
                try:
                    compared = ReferencedCall(reference, parameters, args, kwargs)
                except Exception as error:  # No trouble of ours may reach the program.
                    self._report(forward, call, reference, _refusal(error))

        result = forward.timer.run(run)
        if compared and is_due:
            self._judge(forward, call, reference, functools.partial(compared.judge_result, result, inputs))
        if not (backward and graph):
            return result
        with torch._C.DisableTorchFunction():
            results = {**results_by_path(result), **changed_inputs(inputs, versions)}
            graph.find_nodes(results)
        for node in graph.nodes:
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                run_backward_through(node, backward.timer.run)
        if compared and are_gradients_due:
            call = replace(call, name=f"{name} backward")
            judge = functools.partial(self._judge_gradients, backward, call, reference, compared)
            GradientTap(graph, results, recorder.unobserved, judge)
        return result

    def _judge_gradients(
        self, work: RepeatedWork, call: CallRecord, reference: Reference, compared: ReferencedCall, *gradients: Any
    ) -> None:
        if not work.is_settled:
            count_call(self._recorder, call.name, torch.device(call.device))
            self._judge(work, call, reference, functools.partial(compared.judge_gradients, *gradients))

    def _judge(
        self, work: RepeatedWork, call: CallRecord, reference: Reference, judge: Callable[[], Judgement]
    ) -> None:
        self._thread.judging = reference.name
        reserved = _reserved_bytes(call.device)
        try:
            with self._recorder.unobserved():
                judgement = judge()
        except Exception as error:
            judgement = _refusal(error)
            if isinstance(error, BadReference) and not reference.is_built_in:
                self.report_bad_reference(reference.name, f"the reference for {reference.name} failed: {error}", error)
        finally:
            self._thread.judging = None
        if _reserved_bytes(call.device) > reserved + _MOST_KEPT_BYTES:
            torch.cuda.empty_cache()  # NCCL and other processes cannot take memory that torch has cached.
        self._report(work, call, reference, judgement)

    def _report(self, work: RepeatedWork, call: CallRecord, reference: Reference, judgement: Judgement) -> None:
        work.is_settled = not (isinstance(judgement, Unverified) and judgement.reason == PROVED_NOTHING)
        self._recorder.report_call(work.number, call, judgement)
        if not isinstance(judgement, Mismatched) or call.name in self._reported:
            return
        self._reported.add(call.name)
        part = "gradient" if call.name != reference.name else "result"
        fix = f"Correct the {'backward pass' if part == 'gradient' else 'code'} of {reference.name}, or its reference."
        if reference.is_built_in:
            package = reference.name.partition(".")[0]
            fix = f"Do not train with this build of {package}. Reinstall it for this torch, or try another version."
        elif judgement.output.endswith("after the call"):
            fix += " If it may use an input as scratch space, name that in reference_for(..., overwrites=[...])."
        evidence = judgement.describe(), f"the expected value comes from {_where(reference.function)}"
        if self._under_compile.get(reference.name):
            fix = f"It ran inside torch.compile: first call it under torch.compiler.disable. If it stays wrong: {fix}"
        reason = f"{reference.name} gave a wrong {part}"
        self._recorder.report_fault(Fault(reason, WRONG_RESULT, reference.name, evidence, fix, call=call))

    def report_bad_reference(self, culprit: str, reason: str, error: BaseException | None = None) -> None:
        """Fail the run for a reference that cannot be used, since what it was to check goes unchecked."""
        reason = reason.partition("\n")[0][:400]
        if reason in self._reported:
            return
        self._reported.add(reason)
        evidence = [reason]
        stack = (error.__cause__ or error).__traceback__ if error else None
        for frame in traceback.extract_tb(stack):
            if "/torch/" not in frame.filename and "/pytest_gpucompat/" not in frame.filename and frame.line:
                evidence[1:] = [f"at {frame.filename}:{frame.lineno}: {frame.line}"]
        self._recorder.report_fault(Fault(reason, BAD_REFERENCE, culprit, tuple(evidence)))


def _reserved_bytes(device: str) -> int:
    return 0 if device == "cpu" else torch.cuda.memory_reserved(device)


def _refusal(error: Exception) -> Unverified:
    if isinstance(error, CannotVerify):
        return Unverified(": ".join(filter(None, [error.judgement.reason, error.judgement.detail])))
    return Unverified(REFERENCE_FAILED, f"{type(error).__name__}: {error}".partition("\n")[0][:200])


def _where(function: Any) -> str:
    code = getattr(function, "__code__", None)
    return f"{function.__name__} at {code.co_filename}:{code.co_firstlineno}" if code else repr(function)


def _kind_and_form(named: dict[str, object], inputs: dict[str, Any]) -> tuple[Hashable, Hashable]:
    """Return what chooses a call's path, and its sizes and numbers, which may differ in every step."""
    kind: list[Hashable] = [torch.is_grad_enabled(), torch.is_autocast_enabled(), torch.is_autocast_enabled("cpu")]
    form: list[Hashable] = []
    for path, tensor in inputs.items():
        kind.append((path, kind_of_tensor(tensor), tensor.requires_grad))
        form.append((tensor.shape, tensor.stride()))
    for value in named.values():
        for member in value if isinstance(value, (list, tuple)) else [value]:
            if member is None or isinstance(member, (bool, torch.dtype)):
                kind.append(member)
            elif isinstance(member, (int, float, str)):
                form.append(repr(member))
            elif isinstance(member, torch.nn.Module):
                kind.append(member.training)
    return tuple(kind), tuple(form)
