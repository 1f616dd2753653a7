"""What an instrument is, and the recorder through which every instrument judges calls and reports."""

from __future__ import annotations

import contextlib
import itertools
import os
import time
from collections import Counter
from dataclasses import replace
from typing import Any, Iterator

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from ...model.words import Severity
from ..directory import RunDirectory
from ..events import WRONG_RESULT, CallJudged, DetailNoted, Fault, FaultFound, Repro, TimeSpent, WorkNotSeen
from ..heartbeat import CallPhase, Heartbeat, padded_name
from ..judging import CapturedCall, Conclusion, examine, measured_error, wrong_result_fault
from ..operators.judgements import RANDOM_MASK, REFERENCE_FAILED, Judgement, Matched, Mismatched, Unverified
from ..records.calls import OPERATOR, CallRecord
from ..records.live import with_inputs
from ..records.scripts import repro_script
from .cuda_state import is_capturing
from .device_time import DeviceTimes
from .errors import process_facts
from .sites import SiteFinder

# Of the wrong calls of one name. The others are only counted.
_MOST_DESCRIBED = 3

# One for each verification that is under way in this process. A patch that stays in place reports to these.
active_recorders: list[Recorder] = []


class Instrument:
    """Watches one kind of work in a process. A subclass in `instruments/` is found by itself.

    One is made and started when the process has imported torch, or when a verified test begins. It must not change
    what the program computes, and no error of its own may reach the program.
    """

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder

    def start(self, undo: contextlib.ExitStack) -> None:
        """Begin to watch. What is put on `undo` is run when the verification ends."""

    def flush(self) -> None:
        """Report what has been held back, since the process may end now. This can be called more than once."""

    def after_fork(self) -> None:
        """Forget what the parent process has seen."""


class Recorder:
    """One verification's link to one process, shared by its instruments.

    It lives from the start of the watch to its end. A forked process keeps it, and calls `after_fork`. To verify a
    call, an instrument makes its record, has it `located`, captures it, runs it, and hands the result to `check_call`.
    """

    def __init__(self, directory: RunDirectory) -> None:
        self.directory = directory
        self.options = directory.options()
        self.sites = SiteFinder()
        self.instruments: list[Instrument] = []
        # The training step that is under way, counted from 1
        self.step = 1
        self._numbers = itertools.count()
        self.after_fork()

    def after_fork(self) -> None:
        self.pid = os.getpid()
        self._heartbeat: Heartbeat | None = None
        self.times = DeviceTimes()
        # A NaN that follows a wrong result is not the model's fault.
        self.has_found_a_wrong_result = False
        self._unseen: set[str] = set()
        self._described: Counter[str] = Counter()
        for instrument in self.instruments:
            instrument.after_fork()

    def flush(self) -> None:
        for instrument in self.instruments:
            instrument.flush()
        self.report_times(wait_seconds=10)

    def report_times(self, wait_seconds: float) -> None:
        """Report where the device time has gone. Timed GPU work that still runs is waited for, up to the limit."""
        if is_capturing():  # Asking for the time of an event would spoil the program's CUDA graph.
            return
        work = self.times.estimates(time.monotonic() + wait_seconds)
        if work:
            self.directory.send(TimeSpent(self.pid, work))

    @property
    def heartbeat(self) -> Heartbeat:
        """The first use marks this as a process that computes."""
        if self._heartbeat is None:
            self._heartbeat = Heartbeat(self.directory)
        return self._heartbeat

    @property
    def has_seen_calls(self) -> bool:
        return self._heartbeat is not None

    def new_number(self) -> int:
        """Return a number for a distinct call. All reports under one number count as one call."""
        return next(self._numbers)

    def located(self, call: CallRecord) -> CallRecord:
        """Return the record with the program's current line, module, rank and step."""
        rank = None
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            rank = torch.distributed.get_rank()
        return replace(call, site=self.sites.current(), rank=rank, step=self.step)

    @contextlib.contextmanager
    def unobserved(self) -> Iterator[None]:
        """Run code of our own, such as a reference. No mode sees its operators, and its time counts as no hang."""
        self.heartbeat.enter(CallPhase.COMPARING)
        try:
            with torch._C.DisableTorchFunction(), _disable_current_modes(), self.times.own_work():
                yield
        finally:
            self.heartbeat.enter(CallPhase.IDLE)

    def check_call(
        self, number: int, call: CallRecord, captured: CapturedCall, result: object, may_try: bool = True
    ) -> Conclusion:
        """Judge the result of a call of any kind, report the call, and report a failure if the result is wrong."""
        if call.kind != OPERATOR:  # An operator is counted each time it is made.
            gpu = torch.device(call.device).index if call.device.startswith("cuda") else None
            self.heartbeat.count(gpu, padded_name(call.name))
        with self.unobserved():
            try:
                conclusion = examine(captured, result, may_try)
            except Exception:  # No trouble of ours may reach the program.
                conclusion = Conclusion(Unverified(REFERENCE_FAILED))
            judgement = conclusion.judgement
            self.report_call(number, call, judgement)
            if isinstance(judgement, Mismatched):
                is_trial = conclusion.wrong_trial is not None
                self._report_wrong_result(call, conclusion.wrong_trial or captured, judgement, is_trial)
        return conclusion

    def report_call(self, number: int, call: CallRecord, judgement: Judgement) -> None:
        """Count a distinct call as compared or as unverified. A wrong one fails the run only with `report_fault`."""
        call = replace(call, error=measured_error(judgement))
        if isinstance(judgement, Unverified):
            reason = judgement.reason
            if reason == REFERENCE_FAILED and judgement.detail:
                reason += f": {judgement.detail}"
            self.directory.send(CallJudged(self.pid, number, call, unverified=reason))
            return
        is_wrong = isinstance(judgement, Mismatched)
        self.directory.send(CallJudged(self.pid, number, call, sampled=judgement.sampled, mismatched=is_wrong))
        if isinstance(judgement, Matched) and judgement.drew_a_mask:
            self.report_unseen(call.name, RANDOM_MASK)

    def report_fault(self, fault: Fault) -> None:
        """Report a failure or a warning."""
        if fault.cause == WRONG_RESULT and fault.severity == Severity.ERROR:
            self.has_found_a_wrong_result = True
        device = fault.call.device if fault.call else "cpu"
        self.directory.send(FaultFound(self.pid, fault, process_facts(device)))

    def report_detail(self, name: str, value: object, device: str | None = None) -> None:
        """Set `details[name]` in one device's row, or in all, to a value that JSON can hold.

        A process's latest value counts. Of several processes, dicts and lists are joined, and the largest number stays.
        """
        self.directory.send(DetailNoted(self.pid, name, value, device))

    def report_unseen(self, name: str, reason: str) -> None:
        """Name work that is not verified, and of which there is no record."""
        if name not in self._unseen:
            self._unseen.add(name)
            self.directory.send(WorkNotSeen(self.pid, name, reason))

    def _report_wrong_result(
        self, call: CallRecord, captured: CapturedCall, mismatch: Mismatched, is_trial: bool
    ) -> None:
        self._described[call.name] += 1
        if self._described[call.name] > _MOST_DESCRIBED:
            return
        call = replace(call, error=measured_error(mismatch))
        repro = None
        with contextlib.suppress(Exception):
            if is_trial:
                call = with_inputs(call, *captured.inputs())
            repro = self.make_repro(call, *captured.inputs())
        self.report_fault(wrong_result_fault(call, captured, mismatch, is_trial, repro))

    def make_repro(self, call: CallRecord, args: Any, kwargs: Any) -> Repro | None:
        """Write the script for an operator's call, and save its inputs if that was asked for."""
        if call.kind != OPERATOR:
            return None
        try:
            script = repro_script(with_inputs(call, args, kwargs), str(torch.__version__))
        except Exception:  # Some kinds of tensor cannot be written down.
            return None
        if not self.options.save_tensors:
            return Repro(script)
        path = self.directory.path / f"tensors-{self.pid}-{self.new_number()}.pt"
        try:
            torch.save(tree_map_only(torch.Tensor, torch.Tensor.detach, (tuple(args), dict(kwargs))), path)
        except Exception:  # The GPU no longer answers, or the disk is full. The report then names no such file.
            with contextlib.suppress(OSError):
                path.unlink()
            return Repro(script)
        return Repro(script, str(path))
