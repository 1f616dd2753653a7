"""Scheduling, deadlines and the policy on hangs, with scripted workers and no processes."""

import signal
from dataclasses import replace

import pytest

from pytest_gpucompat.model.words import Outcome
from pytest_gpucompat.processes import deadline
from pytest_gpucompat.processes.batch import Hangs
from pytest_gpucompat.processes.capacity import Capacity
from pytest_gpucompat.processes.child.ranks import combine_results
from pytest_gpucompat.processes.engine import Schedule
from pytest_gpucompat.processes.jobs import (
    Backend,
    Failure,
    Job,
    JobResult,
    Join,
    ProcessFacts,
    Root,
    Startup,
    StuckCall,
)
from pytest_gpucompat.processes.messages import (
    JobEnded,
    JobProgressed,
    PhaseStarted,
    RankExited,
    WorkerExited,
    WorkerPhase,
)

TIMEOUT = 80
BOOT = Startup((), (), ".", timeout=TIMEOUT)
IN_SGEMM = StuckCall(library="/lib/libfault.so", symbol="sgemm", preloaded="libfault.so")


def job(name, group="group", devices=("cuda:0",), **fields):
    """A job named "FUNCTION-VARIANT"."""
    function = name.partition("-")[0]
    return Job(BOOT, module="", file="", function=function, params=name, devices=devices, group=group, **fields)


def ranks_job(name, **fields):
    return job(name, "ranks", ("cuda:0", "cuda:1"), backend=Backend.NCCL, **fields)


def failed(message):
    return JobResult(Outcome.FAILED, message, Failure.ERROR)


class ScriptedWorker:
    pid = None

    def __init__(self, jobs):
        self.names = [job.params for job in jobs]
        self.messages = []
        self.signals = []
        self.ignores_signals = False

    def receive(self):
        messages, self.messages = self.messages, []
        return messages

    def send_signal(self, number):
        self.signals.append(number)
        if not self.ignores_signals:
            self.messages.append(WorkerExited(-number))

    def read_output(self, start):
        return "output\n"


class ScriptedHost:
    """Stands in for the fork servers, and drives a schedule."""

    def __init__(self, jobs, cores=8, is_ready=True):
        self.is_ready = is_ready
        self.failure = None
        self.has_torch = self.head_start_is_valid = True
        self.facts = ProcessFacts()
        self.stuck_in = IN_SGEMM
        self.workers = []
        self.results = {}
        self.hangs = Hangs()
        self.schedule = Schedule(jobs, Capacity(cores, ram=64), self, self.hangs)

    def get(self, startup):
        return self

    def poll(self):
        return self.is_ready

    def lack_of_room(self):
        return None

    def start_worker(self, jobs):
        self.workers.append(ScriptedWorker(jobs))
        return self.workers[-1]

    def locate(self, pids, with_python=True):
        return [self.stuck_in], "stacks\n"

    def settle(self):
        for _ in range(4):
            for job, result in self.schedule.step():
                assert job.params not in self.results
                self.results[job.params] = result
        return self

    def hear(self, *messages, worker=-1):
        self.workers[worker].messages += messages
        self.settle()

    def begin_check(self, index=0, worker=-1):
        self.hear(PhaseStarted(WorkerPhase.CHECK, 0, job=index), worker=worker)

    def end_check(self, result, index=0, worker=-1):
        self.begin_check(index, worker)
        self.hear(JobEnded(index, 0, result), worker=worker)

    @property
    def started(self):
        return [worker.names for worker in self.workers]


def test_ranks_start_first_and_only_three_contexts_are_made_at_once():
    host = ScriptedHost([*(job(name, name) for name in "abcd"), ranks_job("train")]).settle()
    assert host.started == [["train"], ["a"], ["b"], ["c"]]
    host.begin_check(worker=1)
    assert host.started[4:] == [["d"]]


def test_the_pause_between_steps_grows_only_while_nothing_happens(clock):
    host = ScriptedHost([job("first"), job("second")], is_ready=False).settle()
    assert host.schedule.pause() == 0.005
    clock.sleep(2)
    assert host.settle().schedule.pause() == 0.02
    host.is_ready = True
    assert host.settle().schedule.pause() == 0.005
    clock.sleep(20)
    assert host.settle().schedule.pause() == 0.05
    host.end_check(JobResult(Outcome.PASSED))
    assert host.schedule.pause() == 0.005


def test_audits_count_apart_from_the_checks_that_use_a_device():
    audits = [job(name, name, audit=True) for name in "xyz"]
    host = ScriptedHost([*(job(name, name) for name in "abc"), *audits], cores=1).settle()
    assert host.started == [["a"], ["b"], ["x"], ["y"]]


def test_burns_start_last_and_on_every_gpu_at_once_however_few_the_cores():
    burns = [job(f"burn-{index}", devices=(f"cuda:{index}",), burn=True) for index in range(8)]
    host = ScriptedHost([*burns, job("own", "own", burn=True), job("cublas", devices=("cuda:7",))], cores=1).settle()
    assert host.started == [["cublas"]]
    host.end_check(JobResult(Outcome.PASSED))
    assert len(host.started) == 1  # It holds its GPU until it has exited.
    host.hear(WorkerExited(0))
    assert host.started[1:] == [[burn.params] for burn in burns]


@pytest.mark.parametrize("is_valid, starts", [(True, 1), (False, 2)])
def test_ranks_with_a_head_start_are_replaced_if_the_imports_changed_what_they_inherit(is_valid, starts):
    host = ScriptedHost([ranks_job("train")], is_ready=False).settle()
    assert host.started == [["train"]]
    host.is_ready, host.head_start_is_valid = True, is_valid
    assert host.settle().started == [["train"]] * starts and not host.results


def test_ranks_get_no_head_start_over_a_preload():
    preloaded = replace(ranks_job("train"), startup=replace(BOOT, preload=("cv2",)))
    assert ScriptedHost([preloaded], is_ready=False).settle().started == []


def test_a_failed_preload_stops_every_job_but_an_audit():
    host = ScriptedHost([job("a"), job("binary", audit=True)])
    host.failure = replace(failed("import cv2 failed"), root=Root.IMPORT)
    assert host.settle().started == [["binary"]] and host.results == {"a": host.failure}


def test_the_jobs_behind_a_failure_get_a_new_worker():
    host = ScriptedHost([job("a"), job("b"), job("c")]).settle()
    host.end_check(JobResult(Outcome.PASSED))
    host.end_check(failed("wrong"), index=1)
    assert host.started[1:] == [["c"]] and host.results["b"].output == "output\n"
    assert not host.results["a"].failed


def test_a_device_that_will_not_open_is_tried_once():
    host = ScriptedHost([job("a-1"), job("a-2"), job("b", "other")], cores=0).settle()
    host.hear(PhaseStarted(WorkerPhase.CONTEXT, 0), JobEnded(None, 0, failed("no driver")))
    assert len(host.workers) == 1 and len(host.results) == 3
    assert {result.message for result in host.results.values()} == {"opening cuda:0: no driver"}


def test_running_out_of_memory_beside_others_earns_one_try_alone():
    host = ScriptedHost([job("a", "a"), job("b", "b")]).settle()
    host.end_check(failed("CUDA out of memory"), worker=0)
    assert len(host.workers) == 2 and not host.results
    host.hear(PhaseStarted(WorkerPhase.CHECK, 0, job=0), JobEnded(0, 0, JobResult(Outcome.PASSED)), WorkerExited(0))
    assert host.started[2:] == [["a"]]
    host.end_check(failed("CUDA out of memory"))
    assert host.results["a"].failed


@pytest.mark.parametrize("code, words", [(0, "rank 1 exited with status 0"), (-11, "rank 1 was killed by SIGSEGV")])
def test_a_rank_that_dies_fails_its_job_and_the_variants_go_on_side_by_side(code, words):
    host = ScriptedHost([ranks_job(name) for name in ("a-1", "a-2", "a-3", "b-1", "b-2")]).settle()
    host.hear(PhaseStarted(WorkerPhase.CHECK, 1, job=0), RankExited(1, code))
    assert words in host.results["a-1"].message and host.workers[0].signals[0] == signal.SIGTERM
    assert host.started[1:] == [["a-2"], ["a-3"], ["b-1", "b-2"]]


def test_one_failure_ends_a_run_that_several_hosts_share():
    join = Join("127.0.0.1", 0, 0, 2, 0, 1, True, "key")
    host = ScriptedHost([ranks_job("a", join=join), ranks_job("b", join=join)]).settle()
    host.end_check(failed("wrong"))
    assert [result.root for result in host.results.values()] == [Root.JOINT_RUN] * 2 and len(host.workers) == 1


@pytest.mark.parametrize(
    "phase, deadlines, root",
    [
        (WorkerPhase.START, 5, Root.START),
        (WorkerPhase.CONTEXT, 1, Root.CONTEXT),
        (WorkerPhase.IMPORT, 5, None),
        (WorkerPhase.CHECK, 1, None),
        (WorkerPhase.WAITING, 31, None),
    ],
)
def test_each_phase_has_its_own_deadline(clock, phase, deadlines, root):
    host = ScriptedHost([job("a")]).settle()
    host.hear(PhaseStarted(phase, 0))
    clock.sleep(deadlines * TIMEOUT - 1)
    assert not host.settle().results
    clock.sleep(2)
    hang = host.settle().results["a"]
    assert (hang.failure, hang.root, hang.output) == (Failure.HANG, root, "output\nstacks\n")
    assert f"no result within {deadlines * TIMEOUT} s, in sgemm of libfault.so" in hang.message


def test_progress_starts_the_deadline_again(clock):
    host = ScriptedHost([job("a")]).settle()
    host.begin_check()
    for _ in range(3):
        clock.sleep(TIMEOUT - 1)
        host.hear(JobProgressed(0, "at work"))
    assert not host.results


def test_a_check_that_waits_for_a_core_may_outlast_its_deadline(clock, monkeypatch):
    monkeypatch.setattr(deadline, "sample_scheduler", lambda pids: ({"thread": clock.now * 0.75}, int(clock.now)))
    host = ScriptedHost([job("a")]).settle()
    host.begin_check()
    while not host.settle().results:
        clock.sleep(1)
    assert clock.now == pytest.approx(4 * TIMEOUT, abs=5)


def test_a_worker_that_will_not_end_is_killed_and_at_last_left_behind(clock):
    host = ScriptedHost([job("a"), job("b")], cores=0).settle()
    host.workers[0].ignores_signals = True
    host.end_check(failed("wrong"))
    clock.sleep(2)
    assert signal.SIGKILL in host.settle().workers[0].signals and len(host.workers) == 1
    clock.sleep(10)
    assert host.settle().started[1:] == [["b"]]


def hang_once(host, clock):
    host.settle().begin_check()
    clock.sleep(TIMEOUT + 0.1)
    host.settle()


def test_thirty_jobs_with_one_hang_cost_less_than_two_deadlines(clock):
    host = ScriptedHost([job(f"blas-{size}") for size in range(30)])
    hang_once(host, clock)
    while host.schedule.has_work():
        host.begin_check()
        clock.sleep(TIMEOUT / 8 + 0.1)
        host.settle()
    assert [result.root for result in host.results.values()] == [None] + [Root.EARLIER_HANG] * 29
    assert clock.now < 2 * TIMEOUT < clock.now + host.hangs.seconds_left < 3 * TIMEOUT


def test_after_a_hang_other_checks_go_first_and_one_that_is_busy_elsewhere_keeps_its_deadline(clock):
    host = ScriptedHost([job("blas-1"), job("blas-2"), job("slow")])
    hang_once(host, clock)
    assert host.started[1:] == [["slow", "blas-2"]]
    host.stuck_in = StuckCall("conftest.py", 3, "slow")
    host.begin_check()
    clock.sleep(TIMEOUT - 1)
    assert list(host.settle().results) == ["blas-1"]


def test_ranks_that_take_longer_to_restart_than_a_hang_may_cost_are_given_up(clock):
    host = ScriptedHost([ranks_job("train-1"), ranks_job("train-2"), ranks_job("train-3")])
    hang_once(host, clock)
    clock.sleep(2 * TIMEOUT)
    assert [result.root for result in host.settle().results.values()] == [None, Root.EARLIER_HANG, Root.EARLIER_HANG]


def test_the_ranks_result_is_the_first_failure_or_else_the_least_accurate_pass():
    close, far = (JobResult(Outcome.PASSED, details={"relative_error": error}) for error in (1e-7, 1e-4))
    skip = JobResult(Outcome.SKIPPED)
    assert combine_results([close, far], "gloo").details == {"relative_error": 1e-4, "ranks": 2, "backend": "gloo"}
    assert combine_results([close, skip], "gloo") == skip
    assert combine_results([skip, failed("wrong")], "gloo").message == "rank 1: wrong"
