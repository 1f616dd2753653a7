"""What the way that a program ended means: its problems, and why it may prove too little. All plain functions."""

from __future__ import annotations

import signal
from typing import Sequence

from ...model.causes import finding
from ...model.words import Confidence
from ...processes.child_process import describe_exit
from ..event_log import EventLog, OpenCall
from ..events import AskedToEnd, PythonLeaving, PythonStarted, TrainingBegan, UncaughtError, WorkerFailed
from ..heartbeat import CallPhase
from ..supervising.policy import ProgramEnding, StalledCall
from ..supervising.unwatched import ADVICE
from .problems import ProgramProblem, unhandled_errors

CUT_SHORT = "the program was cut short there: later stages, or the other runs of a sweep, were not verified"
_WORDS_OF_THE_STACK = ("CUDA", "NCCL", "cuDNN", "torch.distributed.", "ImportError", "OSError: lib")
_KILLED_FIX = "Most often the kernel has run out of memory. Look for the process in dmesg, or in the scheduler's log."
_HANG_FIX = "Look at the call that is named, and at the stacks in the raw error. If it is only slow, raise --timeout."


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


def whereabouts(calls: Sequence[OpenCall]) -> str:
    """Return words to add to a sentence, such as ", in aten.mm"."""
    return f", in {calls[0].name}" if calls else ""


def stacks_text(stacks: dict[int, str]) -> str:
    return "\n".join(f"process {pid}:\n{text}" for pid, text in stacks.items())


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
