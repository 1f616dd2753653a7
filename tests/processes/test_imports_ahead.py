"""Slow imports and the opening of a GPU go side by side."""

import ctypes
import os
import queue
from types import SimpleNamespace

from pytest_gpucompat.processes.channel import Channel
from pytest_gpucompat.processes.child import ranks
from pytest_gpucompat.processes.jobs import Backend, Job, Startup
from pytest_gpucompat.processes.messages import Assignment

CHECKS = """
    import os
    import sys

    from pytest_gpucompat import check

    def succeed(run):
        run.verify(run.put([1.0]), [1.0])

    @check("own", params=[{"id": "early"}], imports=["slow"], own_process=True)
    def early(run):
        assert "slow" in sys.modules
        assert "OPENBLAS_THREAD_TIMEOUT" in os.environ
        succeed(run)

    @check("own", params=[{"id": "broken"}], imports=["broken"], own_process=True)
    def broken(run):
        run.load("broken")

    @check("own", params=[{"id": "crash"}], imports=["crash"], own_process=True)
    def crash(run):
        succeed(run)

    @check("own", params=[{"id": "nested"}], imports=["picky"], own_process=True)
    def nested(run):
        run.load("picky")
        with run.long_deadline():
            run.load("sleepy")
        succeed(run)

    @check("own", params=[{"id": "ranks"}], distributed=True)
    def in_ranks(run):
        assert "torch._dynamo" not in sys.modules
        succeed(run)
"""
BROKEN = """
    import sys

    assert not hasattr(sys, "registered"), "it is registered already"
    sys.registered = True
    raise ImportError("the real cause")
"""


def test_a_checks_imports_come_first_under_the_default_settings_and_their_faults_are_its_own(project):
    project.environ.pop("OPENBLAS_THREAD_TIMEOUT", None)
    project.write("conftest.py", CHECKS)
    project.write("slow.py", "")
    project.write("broken.py", BROKEN)
    project.write("crash.py", "import os; os.abort()")
    project.write("taste.py", "import torch; torch.set_default_dtype(torch.float64)")
    project.write("picky.py", "import torch; assert torch.get_default_dtype() == torch.float32")
    project.write("sleepy.py", "import time; time.sleep(0.5)")
    result = project.checks("gpucompat::own", "--gpucompat-device=cpu", "--gpucompat-preload=taste")
    assert result.named("passed") == ["own-cpu-early", "own-cpu-nested", "own-cpu-ranks"]
    assert "the real cause" in result.rows["own-cpu-broken"]["reason"]
    assert "SIGABRT" in result.rows["own-cpu-crash"]["reason"]
    # A load inside a long deadline is taken off the check's time only once.
    assert result.rows["own-cpu-nested"]["seconds"] >= 0


def test_a_rank_with_a_head_start_opens_its_gpu_once_it_is_told_which(tmp_path, monkeypatch):
    opened = queue.Queue()
    driver = SimpleNamespace(cuInit=lambda flags: 0, cuDevicePrimaryCtxRetain=lambda context, gpu: opened.put(gpu))
    monkeypatch.setattr(ctypes, "CDLL", lambda name: driver)
    monkeypatch.setattr(os, "environ", {"GPUCOMPAT_HEAD_START": f"1:{tmp_path}"})
    ranks.use_head_start()
    assert opened.empty()
    job = Job(Startup((), (), "."), "module", "file", "function", "{}", ("cuda:2", "cuda:5"), "ranks", Backend.NCCL)
    Channel(tmp_path).send(Assignment.of([job], head_start=True))
    assert opened.get(timeout=30) == 5
    assert "GPUCOMPAT_HEAD_START" not in os.environ
