"""Ranks that are spawned before the run is planned, as on a host with cores to spare."""

import contextlib
import os

from pytest_gpucompat.checks import distributed
from pytest_gpucompat.processes import engine as engine_module
from pytest_gpucompat.processes.jobs import Backend, Job, Startup


def test_the_first_distributed_batch_takes_the_early_ranks_and_adds_the_rest(project, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", project.environ["PYTHONPATH"])
    monkeypatch.setattr(engine_module, "usable_cores", lambda: 16)
    monkeypatch.setattr(engine_module, "available_ram", lambda: 64)
    startup = Startup.like_this_process(os.getcwd(), (), 120)
    params = '{"collective": "broadcast"}'
    job = Job(startup, distributed.__name__, distributed.__file__, "nccl", params, ("cpu",) * 3, "ranks", Backend.GLOO)
    with contextlib.closing(engine_module.Engine()) as engine:
        engine.warm_up(startup)
        channels = set(engine.workspace.folder.glob("[0-9]*"))
        ((_, result),) = engine.run([job], [])
        assert (result.status, result.details["ranks"]) == ("passed", 3)
        assert set(engine.workspace.folder.glob("[0-9]*")) == channels  # No other worker was started.
