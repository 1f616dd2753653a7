"""Report a NaN or an infinity once it has reached the parameters, with the call that made it."""

from __future__ import annotations

import math
import time
import weakref
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ....model.words import Confidence, Severity
from ...events import Fault
from ...operators.judging import is_unusual, unobserved
from .. import pace
from ..recorder import Recorder
from .blame import step_and_device
from .held import HeldCall, is_measurable
from .origins import NanOrigin, OriginKind, OriginTracer, has_bad_output
from .peaks import has_memory, peak_of, peaks_of

NON_FINITE = "non-finite"
# Its presence tells the other ranks of this host that one of them knows the origin.
_ORIGIN_FILE = "nan-origin"
_SECONDS_FOR_OTHER_RANKS = 2.0
# In an unwatched step, only one parameter of at most this many elements is looked at.
_PROBE_ELEMENTS = 1 << 20
_MOST_PROBES = 1000
# With --overhead, looking at all parameters may take this share of it.
_SHARE_FOR_PARAMETERS = 0.1
_LEAST_SECONDS_BETWEEN_LOOKS = 1.0
_WATCH_IT_FIX = "Resume from a checkpoint before that step without --overhead, to have the operator named."


@dataclass
class _Damage:
    """Parameters that are no longer finite."""

    # Such as "in step 900"
    when: str
    # Such as "3 parameters, first Net.fc.weight"
    where: str
    origin: NanOrigin | None
    was_watched: bool = True


class FirstNan:
    """Finds the first NaN of a process that matters, and reports it once.

    Give it the measured calls with `look_at`, and call one of the `after_` methods when an optimizer has stepped.
    The report may wait for one more step, in which the origin can still turn up. `finish` reports what is left.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._tracer = OriginTracer(recorder)
        self.is_done = False
        self._damage: _Damage | None = None
        self._has_waited = False
        self._loss_origin: NanOrigin | None = None
        self._has_warned = False
        self._updated_from: NanOrigin | None = None
        # The ids of the parameters that were finite when last looked at
        self._finite: set[int] = set()
        # By optimizer: the parameter that stands for all, and the parameters themselves, which may outlive it
        self._probed: weakref.WeakKeyDictionary[Any, Tensor] = weakref.WeakKeyDictionary()
        self._probes: list[tuple[int, Tensor]] = []
        self._last_finite_step = 0
        self._last_probed_step = 0
        self._next_look = 0.0
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()

    def knows(self, optimizer: Any) -> bool:
        return optimizer in self._optimizers

    def look_at(self, held: HeldCall) -> None:
        origin = self._tracer.follow(held) if has_bad_output(held) and not self.is_done else None
        if held.may_be_the_loss:
            self._loss_origin = origin
        # Initialisers may overflow on the way, but they do not take a NaN over from another call.
        if origin and held.updates_parameters and origin.kind == OriginKind.MADE and origin.call.site.source:
            is_inherited = origin.distinct is not held.distinct and len(held.args) > 1
            if is_inherited and any(map(math.isnan, held.peaks)):
                self._updated_from = self._updated_from or origin

    def note_finite_loss(self) -> None:
        self._loss_origin = None

    def after_scaler_update(self) -> None:
        """Forget the overflows of a step that a GradScaler has skipped."""
        self._tracer.forget_recent(were_harmless=False)
        self._loss_origin = None

    def before_first_step(self, optimizer: Any) -> None:
        """Note which parameters are finite to begin with."""
        self._optimizers.add(optimizer)
        parameters, values = _parameters_of(optimizer)
        for parameter, peak in zip(parameters, peaks_of(values)):
            if math.isfinite(peak):
                self._finite.add(id(parameter))
            else:
                self._finite.discard(id(parameter))

    def after_watched_step(self, optimizer: Any, step: int) -> None:
        if self.is_done:
            return
        self._updated_from = None
        self._damage = self._damage or self._find_damage(optimizer, f"in step {step}", was_watched=True)
        if self._damage:
            self._report(may_wait=True)
            return
        self._last_finite_step = step
        if not hasattr(optimizer, "found_inf"):  # A fused optimizer skips its step by itself.
            self._warn_of_the_loss("the parameters stayed finite")
        self._tracer.forget_recent(were_harmless=True)

    def after_unwatched_step(self, step: pace.FinishedStep) -> None:
        """Launch one small kernel. A NaN stays in the parameters, so all of them are looked at only now and then."""
        if self.is_done:
            return
        with unobserved():
            if self._damage:
                self._report(may_wait=True)
            else:
                self._probe(step)
        if self._damage and not self._damage.was_watched and not self.is_done:
            pace.ask_for_a_watched_step()

    def _probe(self, step: pace.FinishedStep) -> None:
        started = time.perf_counter()
        is_time_to_look = started >= self._next_look or step.precedes_a_watched_step
        self._last_probed_step = step.number
        probed = self._probed.get(step.optimizer)
        values = None if probed is None else _local_values(probed)
        if values is not None:
            highest = values.amax()
            self._probes.append((step.number, highest))
            is_time_to_look = is_time_to_look or (values.is_cpu and not float(highest) < math.inf)
        if is_time_to_look or len(self._probes) >= _MOST_PROBES:
            self._look_after_unwatched_steps([step.optimizer])
            share = _SHARE_FOR_PARAMETERS * (self._recorder.options.overhead or 100) / 100
            self._next_look = started + max((time.perf_counter() - started) / share, _LEAST_SECONDS_BETWEEN_LOOKS)

    def _look_after_unwatched_steps(self, optimizers: list[Any]) -> None:
        probes, self._probes = self._probes, []
        first, last = self._last_finite_step + 1, self._last_probed_step
        when = f"in step {last}" if first >= last else f"between steps {first} and {last}"
        peaks = peaks_of([highest for _, highest in probes[-1:]])
        if peaks and not peaks[0] < math.inf:
            when = f"in step {next(step for step, highest in probes if not float(highest) < math.inf)}"
            # The optimizer and its parameters may be gone by the end of the program.
            self._damage = _Damage(when, "the parameters", None, was_watched=False)
        for optimizer in [*optimizers, *self._probed]:
            damage = self._find_damage(optimizer, when, was_watched=False)
            if damage:
                self._damage = damage
                return
        self._last_finite_step = last

    def finish(self) -> None:
        """Report what has been held back, since the process may end now."""
        if not self.is_done and not self._damage and self._last_probed_step > self._last_finite_step:
            self._look_after_unwatched_steps([])
        if not self._damage and self._updated_from:  # The program updates its parameters by hand.
            self._damage = _Damage(f"in step {self._updated_from.call.step}", "the parameters", self._updated_from)
        if self.is_done:
            return
        if self._damage:
            self._report(may_wait=False)
        else:
            self._warn_of_the_loss("no optimizer made a step after that")

    def _find_damage(self, optimizer: Any, when: str, was_watched: bool) -> _Damage | None:
        parameters, values = _parameters_of(optimizer)
        damaged = []
        for parameter, local, peak in zip(parameters, values, peaks_of(values)):
            if math.isfinite(peak):
                self._finite.add(id(parameter))
            elif self._is_damaged(parameter, local, math.isnan(peak) or not was_watched):
                damaged.append((parameter, local))
            else:
                self._finite.discard(id(parameter))
        if not damaged:
            if was_watched and self._recorder.options.overhead:
                self._choose_probe(optimizer, parameters, values)
            return None
        origins = [self._tracer.origin_of(local) for _, local in damaged] if was_watched else []
        origin = min(filter(None, origins), key=lambda origin: (origin.kind, origin.order), default=None)
        name = self._recorder.sites.parameter_name(damaged[0][0])
        return _Damage(when, f"{len(damaged)} of {len(parameters)} parameters, first {name}", origin, was_watched)

    def _is_damaged(self, parameter: Tensor, local: Tensor, is_never_meant: bool) -> bool:
        """A parameter may hold minus infinity by design, or unwritten memory if it is never used."""
        origin = self._tracer.origin_of(local)
        if id(parameter) in self._finite and (is_never_meant or (origin and origin.kind == OriginKind.MADE)):
            return True
        gradient = None if parameter.grad is None else _local_values(parameter.grad)
        return gradient is not None and not math.isfinite(peak_of(gradient))

    def _choose_probe(self, optimizer: Any, parameters: list[Tensor], values: list[Tensor]) -> None:
        """Take an early parameter, since a NaN in the backward pass flows towards the first layer."""
        for parameter, local in zip(parameters, values):
            if parameter.requires_grad and local.numel() <= _PROBE_ELEMENTS and id(parameter) in self._finite:
                self._probed[optimizer] = parameter
                return
        finite = [parameter for parameter in parameters if id(parameter) in self._finite]
        if finite:
            self._probed[optimizer] = min(finite, key=Tensor.numel)

    def _report(self, may_wait: bool) -> None:
        recorder, damage = self._recorder, self._damage
        assert damage is not None
        origin = damage.origin
        if origin is None or origin.kind != OriginKind.MADE:
            # The trail is lost in a collective, or in a kernel that bypasses the dispatcher.
            made = [made for made in self._tracer.recent if not made.distinct.makes_harmless_values]
            origin = made[0] if made else origin
        is_made_here = origin is not None and origin.kind == OriginKind.MADE
        has_other_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
        if is_made_here or self._recorder.has_found_a_wrong_result:
            recorder.directory.write(_ORIGIN_FILE, "")
        elif has_other_ranks and may_wait and not self._has_waited:
            self._has_waited = True  # After one more step, the rank that knows has reported.
            return
        elif self._another_rank_knows(_SECONDS_FOR_OTHER_RANKS if has_other_ranks and not may_wait else 0.0):
            self.is_done = True
            return
        self.is_done = True
        if not recorder.has_found_a_wrong_result:  # That explains any NaN that follows it.
            recorder.report_fault(_failure(damage, origin if damage.was_watched or is_made_here else None))

    def _another_rank_knows(self, seconds: float) -> bool:
        path, deadline = self._recorder.directory.path / _ORIGIN_FILE, time.monotonic() + seconds
        while not path.exists() and time.monotonic() < deadline:
            time.sleep(0.02)
        return path.exists()

    def _warn_of_the_loss(self, outcome: str) -> None:
        origin, self._loss_origin = self._loss_origin, None
        if (
            origin is None
            or origin.kind == OriginKind.MASK
            or self._has_warned
            or self._recorder.has_found_a_wrong_result
        ):
            return
        self._has_warned = True
        fault = _fault_of(origin, f"it reached the loss; {outcome}")
        self._recorder.report_fault(replace(fault, severity=Severity.WARNING))


def _failure(damage: _Damage, origin: NanOrigin | None) -> Fault:
    reached = f"it reached {damage.where}, {damage.when}"
    if origin and damage.was_watched:
        return _fault_of(origin, reached)
    if origin:
        reached = f"a NaN or an infinity had reached {damage.where}, {damage.when}, which was not watched"
        return replace(_fault_of(origin, reached), confidence=Confidence.LIKELY)
    reason = f"a NaN or an infinity reached the parameters {damage.when}"
    if damage.was_watched:
        evidence = reached, "no watched operator made it: look at compiled code, other kernels and other hosts"
        return Fault(reason, NON_FINITE, None, (reason, *evidence), confidence=Confidence.LIKELY)
    evidence = reached, "--overhead left that step unwatched, so the operator and whose fault it is are not known"
    return Fault(reason, NON_FINITE, None, (reason, *evidence), _WATCH_IT_FIX, confidence=Confidence.POSSIBLE)


def _fault_of(origin: NanOrigin, outcome: str) -> Fault:
    call, verdict = origin.call, origin.verdict
    if verdict.kernels_fault:
        return replace(verdict.kernels_fault, evidence=(*verdict.kernels_fault.evidence, outcome))
    value = "a NaN" if origin.is_nan else "an infinity"
    verb = "made" if origin.kind == OriginKind.MADE else "passed on"
    stage = "the optimizer" if origin.is_in_optimizer else f"the {'backward' if call.site.backward else 'forward'} pass"
    reason = f"{call.name} {verb} {value} in step {call.step}"
    evidence = f"{call.name} {verb} {value} in {stage}, {step_and_device(call)}", *verdict.evidence, outcome
    return Fault(reason, NON_FINITE, call.name, evidence, verdict.fix, confidence=verdict.confidence, call=call)


def _parameters_of(optimizer: Any) -> tuple[list[Tensor], list[Tensor]]:
    """List the parameters that can be looked at, and this rank's part of each."""
    parameters, values = [], []
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            local = _local_values(parameter)
            if local is not None:
                parameters.append(parameter)
                values.append(local)
    return parameters, values


def _local_values(tensor: Tensor) -> Tensor | None:
    """Return this rank's part of a parameter or a gradient, if it holds plain floating-point numbers."""
    tensor = getattr(tensor, "_local_tensor", tensor)
    if tensor.is_sparse:
        tensor = tensor._values()
    if is_measurable(tensor) and not is_unusual(tensor) and (tensor.is_cuda or tensor.is_cpu) and has_memory(tensor):
        return tensor
    return None
