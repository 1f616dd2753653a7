"""The instrument for torch's operators: it counts every call, has each distinct one judged, and reports errors."""

from __future__ import annotations

import contextlib
import functools
import time
from dataclasses import replace
from typing import Any, Callable

import torch
from torch.utils._pytree import tree_map

from ..events import CallEntered, CallRaised, CallsCounted, TrainingBegan, WorkResumed
from ..heartbeat import CallPhase
from ..judging import capture_call
from ..operators.judgements import REFERENCE_FAILED, Matched, Mismatched, Unverified
from ..records.calls import CallRecord
from ..records.live import record_operator
from . import pace
from .cuda_state import is_capturing, pending_error
from .distinct import CallKey, DistinctCall, DistinctCalls
from .errors import error_text, raised_event
from .later.instrument import LaterChecks
from .later.known_calls import KnownCalls, Rechecks
from .operator_info import OperatorInfo
from .patches import dispatch_mode
from .patches.unseen_work import CAPTURED
from .recorder import Instrument, Recorder

_TOO_MANY = "past 50,000 distinct calls, new shapes get only the cheap checks"
# A handler that only logs a loss or saves a checkpoint calls no other operators.
_ONLY_MOVE_DATA = ("aten._to_copy", "aten.copy_", "aten.clone", "aten._local_scalar_dense", "c10d.barrier")


class OperatorInstrument(Instrument):
    """From `start` on, the dispatch mode calls it in the place of each operator that computes something."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._later = LaterChecks(recorder)
        self._rechecks = Rechecks(recorder, self._later)
        self._known_calls = KnownCalls(recorder, self._later, self._rechecks, self._observe_fully, self._report_error)
        self.after_fork()

    def start(self, undo: contextlib.ExitStack) -> None:
        dispatch_mode.prepare_torch()
        dispatch_mode.watch_new_threads()
        for name in dispatch_mode.unwatched_threads():
            self.recorder.report_unseen(f"thread {name}", "it was running before the verification began")
        observe = self._known_calls.observe
        dispatch_mode.observers.append(observe)
        undo.callback(dispatch_mode.observers.remove, observe)
        dispatch_mode.memory_holders.append(self._later.release_memory)
        undo.callback(dispatch_mode.memory_holders.remove, self._later.release_memory)
        self._later.start(undo)
        undo.enter_context(dispatch_mode.in_this_thread())

    def after_fork(self) -> None:
        self._distinct_calls = DistinctCalls(self.recorder.new_number)
        self._later.after_fork()
        self._rechecks.after_fork()
        self._known_calls.forget_all()
        # By signature and text
        self._errors: dict[tuple[str, str], CallRaised] = {}
        self._has_just_raised = False
        self._has_trained = False

    def flush(self) -> None:
        self._later.flush()
        if self.recorder.has_seen_calls:  # The latest launches have not been written yet.
            self.recorder.heartbeat.enter(CallPhase.IDLE)
        if self._distinct_calls.is_full:
            self.recorder.report_unseen("further shapes", _TOO_MANY)
        counts = self._distinct_calls.counts()
        if counts:
            self.recorder.directory.send(CallsCounted(self.recorder.pid, counts))

    def _observe_fully(self, operator: OperatorInfo, args: Any, kwargs: Any, run: Callable[[], object]) -> object:
        """Make the call with `run`, and return its result."""
        __tracebackhide__ = True
        recorder = self.recorder
        recorder.sites.note_new_nodes()
        if torch.utils.data.get_worker_info() is not None:
            recorder.report_unseen("DataLoader workers", "they only prepare data")
            if recorder.options.overhead:
                pace.set_watching(False)
            return run()
        with torch._C.DisableTorchFunction():
            distinct, is_due = self._distinct_calls.count(operator, CallKey(operator, args, kwargs), kwargs)
        device = distinct.device
        if device is None:
            return run()

        heartbeat = recorder.heartbeat
        heartbeat.count(distinct.gpu, operator.padded_name)
        if self._has_just_raised or not self._has_trained:
            self._report_progress(operator)
        if distinct.timer is None:
            distinct.is_compared = device.type in recorder.options.devices
            distinct.timer = recorder.times.timer(operator.name, device, distinct.number)
        self._known_calls.add(operator, distinct, args, kwargs)
        due = distinct if is_due and distinct.is_compared else None
        try:
            heartbeat.enter(CallPhase.REPEATED_CALL)
            return self._run(distinct, due, operator, args, kwargs, run)
        except Exception as error:
            self._report_error(operator, args, kwargs, error, due)
            if due:
                due.attempts = 0  # The program may try it again, with more memory or other values.
            raise
        finally:
            heartbeat.enter(CallPhase.IDLE)

    def _run(
        self,
        distinct: DistinctCall,
        due: DistinctCall | None,
        operator: OperatorInfo,
        args: Any,
        kwargs: Any,
        run: Callable[[], object],
    ) -> object:
        """Make a call with the checks that it is to get."""
        __tracebackhide__ = True
        assert distinct.timer is not None
        if distinct.is_on_gpu and is_capturing():
            if due:
                call, _ = self._record(operator, args, kwargs)
                self.recorder.report_call(due.number, call, Unverified(CAPTURED))
            return run()
        if not distinct.is_compared:
            return distinct.timer.run(run)
        run = functools.partial(distinct.timer.run, run)
        if due:
            run = functools.partial(self._run_and_judge, due, operator, args, kwargs, distinct.device, run)
        elif self._rechecks.is_due(distinct, distinct.count):
            run = functools.partial(self._rechecks.run, operator, distinct, args, kwargs, run)
        return self._later.run(operator, distinct, args, kwargs, run)

    def _report_progress(self, operator: OperatorInfo) -> None:
        """Report what decides whether an early end of this process loses work."""
        recorder = self.recorder
        if self._has_just_raised and operator.name not in _ONLY_MOVE_DATA:
            self._has_just_raised = False
            recorder.directory.send(WorkResumed(recorder.pid))
        if not self._has_trained and torch._C._current_autograd_node() is not None:
            self._has_trained = True
            recorder.directory.send(TrainingBegan(recorder.pid))

    def _record(self, operator: OperatorInfo, args: Any, kwargs: Any) -> tuple[CallRecord, list[Any]]:
        with self.recorder.unobserved():
            call, tensors = record_operator(operator.overload, args, kwargs)
            return self.recorder.located(call), tensors

    def _run_and_judge(
        self, due: DistinctCall, operator: OperatorInfo, args: Any, kwargs: Any, device: Any, run: Callable[[], object]
    ) -> object:
        __tracebackhide__ = True
        recorder = self.recorder
        if pending_error(device):  # That is an earlier kernel's, and the program will meet it by itself.
            return run()
        call, tensors = self._record(operator, args, kwargs)
        started = time.perf_counter()
        recorder.directory.send(CallEntered(recorder.pid, call))
        captured = None
        with recorder.unobserved(), contextlib.suppress(Exception):  # No trouble of ours may reach the program.
            captured = capture_call(call, tensors)

        # A collective may wait for long, and waiting for its end would change the order in which the ranks meet.
        is_collective = operator.is_collective
        recorder.heartbeat.enter(CallPhase.REPEATED_CALL if is_collective else CallPhase.FIRST_CALL)
        result = run()
        error = None if is_collective else pending_error(device)
        if error:
            self._report_error(operator, args, kwargs, error, due)
        elif captured is None:
            due.is_settled = True
            recorder.report_call(due.number, call, Unverified(REFERENCE_FAILED))
        else:
            conclusion = recorder.check_call(due.number, call, captured, result, may_try=not due.passed_a_trial)
            due.is_settled = not conclusion.is_open
            if conclusion.is_open and isinstance(conclusion.judgement, Matched):
                due.passed_a_trial = True
            if isinstance(conclusion.judgement, Matched):
                due.note_match()
                due.seconds_to_compare = time.perf_counter() - started
            elif isinstance(conclusion.judgement, Mismatched):
                due.is_wrong = True
        return result

    def _report_error(
        self, operator: OperatorInfo, args: Any, kwargs: Any, error: Exception, due: DistinctCall | None = None
    ) -> None:
        recorder = self.recorder
        call, _ = self._record(operator, args, kwargs)
        # A program may meet and handle one error in every step, so it is looked into only once.
        key = call.signature, error_text(error)
        if key not in self._errors:
            with recorder.unobserved():
                event = raised_event(call, error)
                bad_arguments = _has_bad_arguments(operator, args, kwargs, error)
                repro = recorder.make_repro(call, args, kwargs)
            self._errors[key] = replace(event, bad_arguments=bad_arguments, repro=repro)
        self._has_just_raised = True
        self._known_calls.forget_all()  # Only the long way reports that the work goes on.
        recorder.directory.send(replace(self._errors[key], call=call))
        if due:
            recorder.report_call(due.number, call, Unverified(f"it raised {type(error).__name__}"))


def _has_bad_arguments(operator: OperatorInfo, args: Any, kwargs: Any, error: Exception) -> bool:
    """Tell whether torch refuses the call even on the meta device, where no kernel runs."""
    if not operator.is_aten:
        return False
    if isinstance(error, (IndexError, ValueError, TypeError, NotImplementedError, torch.linalg.LinAlgError)):
        return True
    if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.intersection(operator.overload.tags):
        return False
    try:
        args, kwargs = tree_map(_on_meta, (args, kwargs))
    except RuntimeError:  # It is sparse or nested.
        return False
    try:
        operator.overload(*args, **kwargs)
    except Exception as refusal:
        return not isinstance(refusal, NotImplementedError)
    return False


def _on_meta(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    if isinstance(value, torch.Generator):
        return None
    if isinstance(value, torch.device):
        return torch.device("meta")
    return value
