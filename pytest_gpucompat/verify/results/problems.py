"""What went wrong in a watched program, before any diagnosis: its faults, its errors and the way that it ended."""

from __future__ import annotations

import signal
from dataclasses import dataclass, field, replace
from typing import Collection, Sequence

from ...model.causes import finding
from ...model.findings import Finding
from ...model.words import Confidence, Severity
from ...processes.child_process import describe_exit
from ...processes.jobs import ProcessFacts
from ..event_log import EventLog, OpenCall
from ..events import (
    WRONG_RESULT,
    AskedToEnd,
    CallRaised,
    Fault,
    FaultFound,
    PythonLeaving,
    PythonStarted,
    Repro,
    TrainingBegan,
    UncaughtError,
    WorkerFailed,
)
from ..heartbeat import CallPhase
from ..records.calls import CallRecord
from ..supervising.policy import ProgramEnding, StalledCall
from ..supervising.unwatched import ADVICE

_ANOTHER_ERROR = "During handling of the above exception"
_MOST_OTHER_FAULTS = 3
_MOST_WARNING_LINES = 5

CUT_SHORT = "the program was cut short there: later stages, or the other runs of a sweep, were not verified"
_WORDS_OF_THE_STACK = ("CUDA", "NCCL", "cuDNN", "torch.distributed.", "ImportError", "OSError: lib")
_KILLED_FIX = "Most often the kernel has run out of memory. Look for the process in dmesg, or in the scheduler's log."
_HANG_FIX = "Look at the call that is named, and at the stacks in the raw error. If it is only slow, raise --timeout."


@dataclass
class ProgramProblem:
    """One reason for which a verified program fails."""

    reason: str
    # What the diagnosis reads. `message` is the error in one line.
    message: str
    traceback: str = ""
    facts: ProcessFacts = field(default_factory=ProcessFacts)
    # The cause, where it is known without a diagnosis
    known_cause: Finding | None = None
    # Unless the diagnosis finds a cause, it is a bug in the program.
    is_likely_the_programs: bool = False
    # The name of the call that is to blame, and its record if there is one
    culprit: str | None = None
    call: CallRecord | None = None
    # These lines go ahead of the diagnosis's own.
    evidence: list[str] = field(default_factory=list)
    repeats: bool | None = None
    repro: Repro | None = None


def found_failures(log: EventLog) -> list[ProgramProblem]:
    """Return the failures that instruments reported: one for each cause, culprit and device."""
    problems = []
    for first, *others in _grouped_faults(log, Severity.ERROR):
        fault = first.fault
        problem = ProgramProblem(
            fault.reason,
            message=fault.evidence[0] if fault.evidence else fault.reason,
            facts=first.facts,
            known_cause=_finding_of(fault, []),
            culprit=fault.culprit,
            call=fault.call,
            evidence=_evidence_of(fault, others),
            repeats=fault.repeats,
            repro=fault.repro,
        )
        problems.append(problem)
    return problems


def found_warnings(log: EventLog) -> list[tuple[Fault, Finding]]:
    """Return the warnings that instruments reported, each with its finding: one for each cause, culprit and device."""
    warnings = []
    for first, *others in _grouped_faults(log, Severity.WARNING):
        warnings.append((first.fault, _finding_of(first.fault, _evidence_of(first.fault, others))))
    return warnings


def ending_problems(log: EventLog, ending: ProgramEnding) -> list[ProgramProblem]:
    """Return what kept the program, or one of its processes, from finishing its work."""
    if ending.mismatch:  # It explains the ranks' timeouts, aborts and interrupts.
        mismatch = ending.mismatch
        cause = finding("collective-mismatch", mismatch.culprit, [])
        reason, evidence = mismatch.reason, list(mismatch.evidence)
        return [ProgramProblem(reason, reason, mismatch.stacks, known_cause=cause, evidence=evidence)]
    if ending.hang:
        return [_hang(ending.hang, stacks_text(ending.stacks))]
    crash = _first_crash(log, ending)

    if ending.interrupted_by:
        # A signal explains errors and deaths, but not a thread's error or a crash in a kernel.
        problems = unhandled_errors(log, [error for error in log.of_type(UncaughtError) if error.in_thread])
        if crash and crash.culprit:
            problems.append(crash)
        return problems

    # A shell or a parent may exit with 0 whatever became of its workers, so they are looked at in any case.
    has_failed = bool(ending.code) and not ending.made_its_steps
    uncaught = [error for error in log.of_type(UncaughtError) if has_failed or not _is_a_probe(log, error.pid)]
    # After an error in a kernel, torch aborts as soon as it frees pinned memory.
    poisoned = {pid for pid, raised in log.last_errors.items() if pid in ending.crashes and "CUDA error" in raised.text}
    problems = unhandled_errors(log, uncaught, _left_without_a_bug(log, uncaught) | poisoned)
    if crash and (has_failed or crash.culprit):
        problems.append(crash)
    if problems:
        return problems

    other = _failure_outside_calls(log, ending, uncaught, has_failed)
    return [other] if other else []


def why_unfinished(log: EventLog, ending: ProgramEnding, steps_wanted: int | None) -> str | None:
    """Say why a run with no problem still proves too little, if it does."""
    if ending.interrupted_by:
        return f"interrupted by {ending.interrupted_by.name}{whereabouts(ending.interrupted_in)}"
    if ending.unwatched:
        return f"{ending.unwatched[0]} used torch without being verified: {ADVICE}"
    if steps_wanted is None:
        return None
    if not log.steps:
        return (
            f"the program made none of the {steps_wanted} optimizer steps, so no training was verified; "
            "if it has no torch.optim optimizer, leave out --steps"
        )
    stalled = (ending.stopped.pids & set(log.steps)) - log.finished - log.launchers
    if log.finished and stalled:
        return f"process {min(stalled)} stood still before it had made its steps, while the others had made theirs"
    return None  # A program that ended after fewer steps was seen whole.


def step_lines(log: EventLog, steps_wanted: int | None) -> list[str]:
    """Say how far the program came, if its steps were counted."""
    if steps_wanted is None:
        return []
    if log.finished:
        return [f"stopped after optimizer step {steps_wanted}", CUT_SHORT]
    made = max(log.steps.values(), default=0)
    if made == steps_wanted:
        return [f"it ended before each of its optimizers had made {made} steps"]
    return [f"it made {made} of {steps_wanted} optimizer steps"]


def unhandled_errors(
    log: EventLog, uncaught: Sequence[UncaughtError], given_up: Collection[int] = ()
) -> list[ProgramProblem]:
    """Return the errors of calls that got out, or that were the last work of a process in `given_up`."""
    # By process id, with the traceback that shows it
    fatal: dict[int, tuple[CallRaised, str]] = {}
    for raised in log.of_type(CallRaised):
        traceback = _traceback_of(raised, uncaught)
        # The program caught it only to print it and exit, unless it expected it and then met a bug of its own.
        gave_up = raised.pid in given_up and log.last_errors.get(raised.pid) is raised
        if raised.bad_arguments and uncaught:
            gave_up = False
        if not (traceback or gave_up):
            continue
        # After an error in a kernel, each later call raises the same.
        if raised.pid in fatal and "CUDA error" in raised.text and fatal[raised.pid][0].first_line == raised.first_line:
            continue
        fatal[raised.pid] = raised, traceback

    # All ranks tend to meet the same error.
    problems: dict[tuple[str, str], ProgramProblem] = {}
    for raised, traceback in fatal.values():
        problems.setdefault((raised.call.name, raised.first_line), _error_of_a_call(raised, traceback))
    return list(problems.values())


def lost_work(log: EventLog) -> list[Finding]:
    """Return a warning for a program that went on after an error, or without some of its threads or helpers."""
    lines = []
    for raised in log.of_type(CallRaised):
        if not raised.bad_arguments:
            lines.append(f"{raised.call.name} raised {raised.error_type}: {raised.first_line}; the program went on")
    for error in log.of_type(UncaughtError):
        lines.append(f"a {'thread' if error.in_thread else 'process'} ended with {error.headline}")
    for worker in log.of_type(WorkerFailed):
        lines.append(f"the process {worker.name} ended with a failure")
    return program_warning(lines, "Read the program's own output. What that part would have computed was not verified.")


def program_warning(lines: Sequence[str], fix: str) -> list[Finding]:
    """Return a warning about the user's program with the first few of these lines, or none if there are no lines."""
    if not lines:
        return []
    evidence = list(dict.fromkeys(lines))[:_MOST_WARNING_LINES]
    return [finding("not-environment", None, evidence, fix, Severity.WARNING, Confidence.POSSIBLE)]


def whereabouts(calls: Sequence[OpenCall]) -> str:
    """Return words to add to a sentence, such as ", in aten.mm"."""
    return f", in {calls[0].name}" if calls else ""


def stacks_text(stacks: dict[int, str]) -> str:
    return "\n".join(f"process {pid}:\n{text}" for pid, text in stacks.items())


def _grouped_faults(log: EventLog, severity: Severity) -> list[list[FaultFound]]:
    groups: dict[object, list[FaultFound]] = {}
    for event in log.of_type(FaultFound):
        fault = event.fault
        if fault.severity == severity:
            device = fault.call.device if fault.call else None
            groups.setdefault((fault.cause, fault.culprit, device), []).append(event)
    return list(groups.values())


def _finding_of(fault: Fault, evidence: list[str]) -> Finding:
    found = finding(fault.cause, fault.culprit, evidence, fault.fix, fault.severity, fault.confidence)
    return replace(found, fix_verified=fault.fix_verified)


def _evidence_of(fault: Fault, others: Sequence[FaultFound]) -> list[str]:
    """Describe a fault in full, and say what is new in the first few others of its group."""
    lines = fault.call.describe() if fault.call else []
    lines += fault.evidence or [fault.reason]
    also = "also wrong" if fault.cause == WRONG_RESULT else "also"
    for other in others[:_MOST_OTHER_FAULTS]:
        if other.fault.call:
            lines.append(f"{also}: {other.fault.call.describe()[0]}")
        else:
            lines += [line for line in other.fault.evidence if line not in lines]
    return lines


def _traceback_of(raised: CallRaised, uncaught: Sequence[UncaughtError]) -> str:
    """Return the traceback in which a call's error got out, or nothing if it never did."""
    for error in uncaught:
        text = error.traceback
        if raised.bad_arguments:  # A bug in the handler of an expected error is not that error.
            text = text.split(_ANOTHER_ERROR)[-1]
        if raised.first_line in text:
            return error.traceback
    return ""


def _error_of_a_call(raised: CallRaised, traceback: str) -> ProgramProblem:
    message = f"{raised.error_type}: {raised.first_line}"
    return ProgramProblem(
        f"{raised.call.name} raised {message}",
        message,
        traceback or f"{raised.error_type}: {raised.text}",
        raised.facts,
        is_likely_the_programs=raised.bad_arguments,
        culprit=raised.call.name,
        call=raised.call,
        evidence=raised.call.describe(),
        repro=raised.repro,
    )


def _left_without_a_bug(log: EventLog, uncaught: Sequence[UncaughtError]) -> set[int]:
    """Return the working processes that exited by themselves, and not through an error in the user's own code."""
    left = {pid for pid in log.latest(PythonLeaving) if not _is_a_probe(log, pid)}
    return left - {error.pid for error in uncaught if error.source and not error.in_thread}


def _failure_outside_calls(
    log: EventLog, ending: ProgramEnding, uncaught: Sequence[UncaughtError], has_failed: bool
) -> ProgramProblem | None:
    """Return the best explanation of a failure in which no call had a part. They are tried from cause to effect."""
    if has_failed and ending.code < 0:
        return _crash(log, ending.pid, describe_exit(ending.code), "")
    for pid in ending.killed:
        if _was_still_wanted(log, pid):
            return _killed(pid, ending.stacks.get(pid, ""))
    # The first, since a rank's error comes before its launcher's.
    for error in uncaught:
        if not error.in_thread and (has_failed or error.source):
            return _programs_error(error)
    for worker in log.of_type(WorkerFailed):
        if worker.pid in log.activity:
            return _programs_exit(f"the process {worker.name} ended with a failure")
    if has_failed:
        return _programs_exit(f"the program exited with status {ending.code}")
    return None


def _is_a_probe(log: EventLog, pid: int) -> bool:
    """Tell whether the process only tried something out, for a program that computes elsewhere."""
    start = log.latest(PythonStarted).get(pid)
    if start is None or not start.is_one_liner or pid in log.latest(TrainingBegan):
        return False
    return any(other != pid for other in log.activity)


def _was_still_wanted(log: EventLog, pid: int) -> bool:
    """Tell whether a process that was killed had work to do, or was ended by the program on purpose."""
    start = log.latest(PythonStarted).get(pid)
    if start is None or not start.has_plain_parent or _is_a_probe(log, pid):
        return False
    sent = [event.signal for event in log.of_type(AskedToEnd) if event.pid == pid]
    if not sent:
        return True
    # Pools and servers are ended by signals, but nothing that trains is done when it is sent SIGKILL.
    return sent[0] == signal.SIGKILL and pid in log.latest(TrainingBegan)


def _hang(stuck: StalledCall, stacks: str) -> ProgramProblem:
    name, record = stuck.call.name, stuck.call.call
    reason = f"{name} hung: it had not returned after {stuck.seconds:.0f} s"
    cause = finding("hang", name, [], _HANG_FIX)
    evidence = record.describe() if record else [reason]
    return ProgramProblem(reason, reason, stacks, known_cause=cause, culprit=name, call=record, evidence=evidence)


def _first_crash(log: EventLog, ending: ProgramEnding) -> ProgramProblem | None:
    for pid, how in ending.crashes.items():
        return _crash(log, pid, f"crashed ({how})", ending.stacks[pid])
    return None


def _crash(log: EventLog, pid: int, how: str, stacks: str) -> ProgramProblem:
    inside = next((call for call in log.open_calls() if call.pid == pid), None)
    if inside is None:
        reason = f"the program {how}, outside any operator"
        return ProgramProblem(reason, reason, stacks)
    evidence = inside.call.describe() if inside.call else []
    if inside.phase == CallPhase.COMPARING:
        reason = f"the program {how} while the reference of {inside.name} was computed"
        return ProgramProblem(reason, reason, stacks, evidence=evidence)
    reason = f"the program {how} in {inside.name}"
    return ProgramProblem(reason, reason, stacks, culprit=inside.name, call=inside.call, evidence=evidence)


def _killed(pid: int, stacks: str) -> ProgramProblem:
    reason = f"process {pid} of the program was killed before it had finished"
    cause = finding("unknown", None, [reason], _KILLED_FIX, confidence=Confidence.POSSIBLE)
    return ProgramProblem(reason, reason, stacks, known_cause=cause)


def _programs_exit(reason: str) -> ProgramProblem:
    cause = finding("not-environment", None, [reason], "Read the program's own output.", confidence=Confidence.LIKELY)
    return ProgramProblem(reason, reason, known_cause=cause)


def _programs_error(error: UncaughtError) -> ProgramProblem:
    return ProgramProblem(
        f"the program raised {error.headline}",
        error.headline,
        error.traceback,
        error.facts,
        is_likely_the_programs=not any(word in error.headline for word in _WORDS_OF_THE_STACK),
        evidence=[f"at {error.source}"] if error.source else [],
    )
