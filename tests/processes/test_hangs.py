"""Real hangs are found and explained. What they may cost is tested in test_schedule.py."""

import os
import subprocess
import sys
import time

import pytest
from support.project import wait_until
from support.stack import compile_library

from pytest_gpucompat.processes.deadline import FairDeadline
from pytest_gpucompat.processes.native_stack import native_call

FAULT = """
    #include <unistd.h>
    int ncclAllReduce() { for (;;) pause(); }
    int sgemm_wait() { for (;;) pause(); }
    int sgemm_spin() { for (;;); }
"""
CHECKS = """
    import ctypes, threading, time
    from pytest_gpucompat import check

    def work(run, function=None):
        function = function and getattr(ctypes.CDLL(None), function, None)
        if function:  # As a backward pass does, in another thread.
            thread = threading.Thread(target=function)
            thread.start()
            thread.join()
        values = run.randn(3)
        run.verify(run.put(values), values)

    @check("blas", params={"size": [0, 1, 2]}, group="one")
    def blas(run, size):
        work(run, "sgemm_wait")

    @check("slow", group="one")
    def slow(run):
        time.sleep(2.2)  # Long enough to be compared with the known hang.
        work(run)

    @check("train", params={"size": [1, 2]}, distributed=True, group="team")
    def train(run, size):
        work(run, "ncclAllReduce")
"""
counts_waits = pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="no count of waits for a core")


@pytest.fixture
def fault(project):
    project.write("conftest.py", CHECKS)
    return str(compile_library(project.folder / "libfault.so", FAULT))


def test_one_check_waits_out_the_deadline_and_the_removal_is_verified(project, fault):
    result = project.diagnosed("gpucompat::blas", "gpucompat::slow", "--gpucompat-timeout=14", LD_PRELOAD=fault)
    assert (result.code, result.named("failed"), result.named("passed")) == (1, ["blas-cpu-0"], ["slow-cpu"])
    assert {result.rows[name]["reason"] for name in result.named("skipped")} == {"not run: see gpucompat::blas-cpu-0"}
    finding = result.finding("blas-cpu-0")
    assert (finding["cause"], finding["culprit"], finding["fix_verified"]) == ("hang", fault, True)
    assert "in sgemm_wait of libfault.so, under work (conftest.py:" in result.rows["blas-cpu-0"]["reason"]
    assert project.leftovers() == []


def test_a_collective_that_hangs_is_explained_with_no_time_for_experiments(project, fault):
    result = project.diagnosed("gpucompat::train", "--gpucompat-timeout=2", LD_PRELOAD=fault)
    assert (result.named("failed"), result.named("passed")) == (["train-cpu-1"], [])
    assert {result.rows[name]["reason"] for name in result.named("skipped")} == {"not run: see gpucompat::train-cpu-1"}
    finding = result.finding("train-cpu-1")
    assert (finding["cause"], finding["culprit"]) == ("library-shadowed", fault)
    assert finding["evidence"][0].startswith("rank 0, 1: stuck in ncclAllReduce of libfault.so")


def test_a_hang_in_a_preloads_python(project):
    project.write("patcher.py", "import time, torch\ndef stall(matrix): time.sleep(600)\ntorch.inverse = stall")
    project.write("app.py", "import patcher")
    result = project.checks(
        "-k", "inverse and float32", "--gpucompat-only", "--gpucompat-preload=app", "--gpucompat-timeout=3"
    )
    (name,) = result.named("failed")
    assert (result.finding(name)["cause"], result.finding(name)["culprit"]) == ("hang", "patcher")
    assert "stall (patcher.py:2)" in result.rows[name]["reason"] and result.named("skipped")


@pytest.mark.parametrize("function", ["ncclAllReduce", "sgemm_spin"])
@pytest.mark.parametrize("loader", ["CDLL", "PyDLL"], ids=["without the GIL", "with it"])
def test_the_native_function_is_read_from_outside(tmp_path, function, loader):
    fault = str(compile_library(tmp_path / "libfault.so", FAULT))
    with subprocess.Popen(
        [sys.executable, "-S", "-c", f"import ctypes; ctypes.{loader}({fault!r}).{function}()"]
    ) as child:
        try:
            wait_until(lambda: native_call(child.pid, []).symbol == function, 20)
            assert native_call(child.pid, ["libfault.so"]).preloaded == "libfault.so"
            assert child.poll() is None
        finally:
            child.kill()


@pytest.mark.slow
@counts_waits
def test_waiting_for_a_core_extends_the_deadline_of_work_but_hardly_that_of_a_hang():
    loops = {"work": "mmap.mmap(-1, 4096).write(b'x')", "spin": "pass", "rival": "pass", "sleep": "time.sleep(600)"}
    pin = f"import mmap, os, time\nos.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}])\nprint(flush=True)"
    children = {
        name: subprocess.Popen([sys.executable, "-S", "-c", f"{pin}\nwhile True: {loop}"], stdout=subprocess.PIPE)
        for name, loop in loops.items()
    }
    try:
        for child in children.values():
            child.stdout.readline()
        time.sleep(0.3)
        deadlines = {name: FairDeadline(0.3) for name in children}

        def work_has_earned_three_deadlines():
            for name, deadline in deadlines.items():
                deadline.has_run_out([children[name].pid])
            return deadlines["work"].credit > 0.9

        wait_until(work_has_earned_three_deadlines, 20)
        assert deadlines["spin"].credit <= 0.3 and deadlines["sleep"].credit < 0.1
    finally:
        for child in children.values():
            child.kill()
            child.communicate()
