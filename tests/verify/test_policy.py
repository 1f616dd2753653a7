"""What endings, steps and signals mean, tested on made-up events with no process."""

import importlib
from signal import SIGINT, SIGKILL, SIGTERM, SIGUSR1

import pytest

from pytest_gpucompat.verify.event_log import EventLog, OpenCall
from pytest_gpucompat.verify.events import (
    AskedToEnd,
    CallRaised,
    PythonLeaving,
    PythonStarted,
    StepMade,
    StepsFinished,
    TrainingBegan,
    UncaughtError,
    WorkerFailed,
    WorkResumed,
)
from pytest_gpucompat.verify.heartbeat import Activity, CallPhase
from pytest_gpucompat.verify.records.calls import CallRecord
from pytest_gpucompat.verify.results.problems import ending_problems, lost_work, step_lines, why_unfinished
from pytest_gpucompat.verify.supervising import policy
from pytest_gpucompat.verify.supervising.policy import ProgramEnding, StalledCall, StillnessClock, complete_ending
from pytest_gpucompat.verify.supervising.stopping import StoppedProcesses

MAIN, WORKER = 1, 2
MM = CallRecord("operator", "aten.mm")
SEGFAULT = "Fatal Python error: Segmentation fault\n"
BUG = UncaughtError(WORKER, "KeyError: 'lr'", "KeyError: 'lr'", "train.py:3")
NO_KERNEL = CallRaised(WORKER, MM, "RuntimeError", "CUDA error: no kernel image")
BAD_SHAPES = CallRaised(WORKER, MM, "RuntimeError", "shapes differ", bad_arguments=True)
LEFT = PythonLeaving(WORKER)


def activity(phase=CallPhase.IDLE, calls=1):
    return Activity({"cpu": calls}, phase, "aten.mm")


def ended(*events, phase=CallPhase.IDLE, stopped=(), **ending):
    """Return the log and the ending of a program whose main process has left, and whose worker is gone."""
    log = EventLog([PythonStarted(MAIN), PythonStarted(WORKER), PythonLeaving(MAIN), *events])
    log.activity = {MAIN: activity(), WORKER: activity(phase)}
    ending = ProgramEnding(pid=MAIN, stopped=StoppedProcesses(set(stopped)), **ending)
    complete_ending(ending, log, gone=[MAIN, WORKER])
    return log, ending


def reasons(*events, **ending):
    return [problem.reason for problem in ending_problems(*ended(*events, **ending))]


@pytest.mark.parametrize(
    ("events", "reason"),
    [
        pytest.param([LEFT], None, id="all is well"),
        pytest.param([BUG, LEFT], "the program raised KeyError: 'lr'", id="a shell hides an error"),
        pytest.param([PythonStarted(WORKER, is_one_liner=True), BUG, LEFT], None, id="a probe fails"),
        pytest.param([WorkerFailed(WORKER, "Process-2"), LEFT], "Process-2 ended with a failure", id="worker failed"),
        pytest.param([], "process 2 of the program was killed", id="killed from outside"),
        pytest.param([PythonStarted(WORKER, has_plain_parent=False)], None, id="killed by its scheduler"),
        pytest.param([AskedToEnd(WORKER, SIGKILL)], None, id="a helper is killed by the program"),
        pytest.param([TrainingBegan(WORKER), AskedToEnd(WORKER, SIGTERM)], None, id="a pool ends its worker"),
        pytest.param([TrainingBegan(WORKER), AskedToEnd(WORKER, SIGKILL)], "was killed", id="a trainer is killed"),
        pytest.param([NO_KERNEL, LEFT], "aten.mm raised RuntimeError: CUDA error", id="caught, and gave up"),
        pytest.param([NO_KERNEL, WorkResumed(WORKER), LEFT], None, id="caught, and went on"),
        pytest.param([BAD_SHAPES, BUG, LEFT], "the program raised KeyError", id="an expected error, then a bug"),
    ],
)
def test_a_program_that_exits_with_0(events, reason):
    found = reasons(*events)
    assert found == [] if reason is None else len(found) == 1 and reason in found[0]


def test_an_error_after_which_the_program_went_on_is_a_warning_unless_it_was_expected():
    (warning,) = lost_work(EventLog([NO_KERNEL, NO_KERNEL, BAD_SHAPES]))
    assert warning.severity == "warning" and len(warning.evidence) == 1 and "no kernel image" in warning.evidence[0]


def test_the_first_call_with_a_sticky_error_is_blamed_once_for_all_ranks():
    echo = CallRaised(WORKER, CallRecord("operator", "aten.add"), "RuntimeError", NO_KERNEL.text)
    other_rank = CallRaised(MAIN, MM, "RuntimeError", NO_KERNEL.text)
    uncaught = UncaughtError(WORKER, "", f"RuntimeError: {NO_KERNEL.text}")
    (problem,) = ending_problems(*ended(NO_KERNEL, echo, other_rank, uncaught, LEFT, code=1))
    assert problem.culprit == "aten.mm"


def test_a_failure_with_no_other_sign_names_the_exit():
    assert reasons(LEFT, code=3) == ["the program exited with status 3"]
    assert "killed by SIGKILL" in reasons(LEFT, code=-9)[0]


@pytest.mark.parametrize(
    ("phase", "words", "culprit"),
    [
        (CallPhase.FIRST_CALL, "in aten.mm", "aten.mm"),
        (CallPhase.COMPARING, "while the reference of aten.mm", None),
        (CallPhase.IDLE, "outside any operator", None),
    ],
)
def test_a_crash_blames_an_operator_only_inside_it(phase, words, culprit):
    (problem,) = ending_problems(*ended(phase=phase, code=1, stacks={WORKER: SEGFAULT}))
    assert words in problem.reason and problem.culprit == culprit


@pytest.mark.parametrize(("raised", "culprit"), [(NO_KERNEL, "aten.mm"), (BAD_SHAPES, None)])
def test_a_crash_after_a_kernels_error_is_explained_by_it(raised, culprit):
    assert ending_problems(*ended(raised, code=1, stacks={WORKER: SEGFAULT}))[0].culprit == culprit


def test_a_signal_explains_errors_and_deaths_but_no_crash_in_a_kernel():
    assert reasons(BUG, code=1, interrupted_by=SIGTERM) == []
    assert reasons(phase=CallPhase.FIRST_CALL, code=1, interrupted_by=SIGTERM, stacks={WORKER: SEGFAULT})
    assert why_unfinished(*ended(interrupted_by=SIGTERM), None) == "interrupted by SIGTERM"


@pytest.mark.parametrize(("events", "code", "interrupted_by"), [([], 0, None), ([], 99, SIGUSR1), ([BUG], 1, None)])
def test_sigusr1_interrupts_only_a_program_that_then_asks_for_a_restart(events, code, interrupted_by):
    assert ended(*events, LEFT, code=code, last_signal=SIGUSR1)[1].interrupted_by == interrupted_by


@pytest.mark.parametrize(("calls_then", "is_a_hang"), [(1, True), (0, False)])
def test_a_call_that_was_interrupted_hung_only_if_none_followed(calls_then, is_a_hang):
    stuck = StalledCall(OpenCall(WORKER, "aten.mm", CallPhase.FIRST_CALL), 9.0, activity(calls=calls_then))
    found = reasons(interrupted_by=SIGINT, stuck_at_signal=stuck)
    assert found == ["aten.mm hung: it had not returned after 9 s"] * is_a_hang


def test_only_a_second_ctrl_c_that_cannot_be_answered_ends_the_wait():
    assert policy.gives_up_waiting(SIGINT, was_interrupted=True, is_stuck=True, has_exited=False)
    assert policy.gives_up_waiting(SIGINT, was_interrupted=True, is_stuck=False, has_exited=True)
    assert not policy.gives_up_waiting(SIGINT, was_interrupted=True, is_stuck=False, has_exited=False)
    assert not policy.gives_up_waiting(SIGINT, was_interrupted=False, is_stuck=True, has_exited=False)
    assert not policy.gives_up_waiting(SIGTERM, was_interrupted=True, is_stuck=True, has_exited=True)


def test_only_a_successful_program_may_leave_processes_behind():
    assert not policy.must_stop_the_rest([0, 0], 2, was_interrupted=False, counts_steps=False)
    assert policy.must_stop_the_rest([0], 2, was_interrupted=False, counts_steps=False)
    assert policy.must_stop_the_rest([1], 1, was_interrupted=False, counts_steps=False)
    assert policy.must_stop_the_rest([0], 1, was_interrupted=True, counts_steps=False)
    assert policy.must_stop_the_rest([0], 1, was_interrupted=False, counts_steps=True)


def test_fewer_steps_than_wanted_pass_but_none_do_not():
    log, ending = ended(LEFT)
    assert "none of the 2 optimizer steps" in why_unfinished(log, ending, 2)
    log, ending = ended(StepMade(WORKER, 1), LEFT)
    assert why_unfinished(log, ending, 2) is None and step_lines(log, 2) == ["it made 1 of 2 optimizer steps"]


def test_being_stopped_is_no_failure_but_a_rank_that_stood_still_is_no_pass():
    steps = [StepMade(MAIN, 2), StepsFinished(MAIN), StepMade(WORKER, 1)]
    log, ending = ended(*steps, stopped=[MAIN, WORKER])
    assert not ending_problems(log, ending) and "process 2 stood still" in why_unfinished(log, ending, 2)
    log, ending = ended(*steps, StepsFinished(WORKER), stopped=[MAIN, WORKER], code=1)
    assert not ending_problems(log, ending) and why_unfinished(log, ending, 2) is None


@pytest.mark.parametrize(
    ("seen", "has_stepped", "still_for", "waited", "goes_on"),
    [
        pytest.param(None, False, 0, 9, True, id="still starting"),
        pytest.param(None, False, 0, 11, False, id="never computes"),
        pytest.param(activity(), False, 31, 31, False, id="computed once"),
        pytest.param(activity(), False, 0, 121, False, id="computes, but never steps"),
        pytest.param(activity(), True, 0, 999, True, id="a slow rank"),
        pytest.param(activity(CallPhase.COMPARING), True, 999, 999, True, id="a long reference"),
        pytest.param(activity(CallPhase.REPEATED_CALL), True, 121, 121, False, id="waits in a collective"),
    ],
)
def test_how_long_other_processes_are_waited_for(seen, has_stepped, still_for, waited, goes_on):
    assert policy.may_yet_make_its_steps(seen, has_stepped, still_for, waited) == goes_on


def test_time_in_which_the_job_was_suspended_is_no_hang():
    log, clock = EventLog(), StillnessClock(0)
    log.activity = {WORKER: activity(CallPhase.FIRST_CALL)}
    for now in (1, 3, 5):
        clock.look(log, now)
    assert [stuck.seconds for stuck in clock.stuck_calls(log, 3, [CallPhase.FIRST_CALL])] == [4]
    assert not clock.stuck_calls(log, 3, [CallPhase.COMPARING])
    clock.look(log, 500)
    assert not clock.stuck_calls(log, 3, [CallPhase.FIRST_CALL])


def steps_until_all_have_stepped(wanted, next_optimizer):
    from pytest_gpucompat.verify.child.steps import StepCounter

    counter = StepCounter(wanted)
    for steps in range(1, 1000):
        counter.count_step(next_optimizer(steps))
        if counter.all_have_stepped():
            return steps, [count.kind.__name__ for count in counter.behind()]


def test_each_optimizer_is_waited_for_but_no_wrapper_and_no_garbage(torch, monkeypatch):
    class Descent:
        def __init__(self, inner=None):
            self.inner = inner

    importlib.import_module("pytest_gpucompat.verify.child.steps")  # It needs the real class.
    # Other tests' optimizers may still be alive in this process.
    monkeypatch.setattr(torch.optim, "Optimizer", Descent)
    dropped = Descent()
    dropped.inner = dropped
    critic, generator = Descent(), Descent()
    wrapper = Descent(Descent(critic))
    del dropped
    assert steps_until_all_have_stepped(2, lambda step: critic if step % 6 else generator) == (12, [])
    assert wrapper.inner.inner is critic
