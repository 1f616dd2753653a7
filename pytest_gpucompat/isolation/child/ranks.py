"""In a child: spawn ranks as a training script does, and run a batch of jobs in all of them."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import multiprocessing.connection
import os
import threading
import time
from typing import Any, Sequence

from ..failures import describe_exception
from ..journal import Journal
from . import preloading
from .rendezvous import Team
from .worker import JobSpec, Worker, read_batch

# Long enough for a crashed peer to be reported first, rather than the broken connection to it.
_PEER_SECONDS = 0.2


def spawn(journal: Journal, batch: Sequence[JobSpec]) -> None:
    if preloading.record["failure"]:
        Worker(journal, "cpu").report(None, preloading.record["failure"])
        return
    import torch.distributed
    import torch.multiprocessing

    if not torch.distributed.is_available():  # As in many builds for Jetson.
        reason = "this torch was built without torch.distributed"
        worker = Worker(journal, "cpu")
        for index in range(len(batch)):
            worker.report(index, {"status": "skipped", "message": reason, "details": {"optional": True}})
        return
    slots = range(len(batch[0]["devices"]))
    for slot in slots:
        journal.write("phase", phase="spawn", job=None, slot=slot, pid=None, offset=0)
    context = torch.multiprocessing.spawn(_rank, (str(journal.folder),), nprocs=len(slots), join=False)
    running = {process.sentinel: slot for slot, process in enumerate(context.processes)}
    for slot, process in enumerate(context.processes):
        journal.write("spawned", slot=slot, pid=process.pid)
    while running:
        for sentinel in multiprocessing.connection.wait(list(running)):
            slot = running.pop(sentinel)
            context.processes[slot].join()
            journal.write("rank-exit", slot=slot, code=context.processes[slot].exitcode)


def _rank(slot: int, folder: str) -> None:
    journal = Journal(folder)
    batch = read_batch(journal)
    worker = Worker(journal, batch[0]["devices"][slot], slot)
    threading.Thread(target=_create_context, args=[worker.device]).start()
    # DistributedDataParallel would import this inside a check's deadline.
    with preloading.without_collector(), contextlib.suppress(Exception):
        importlib.import_module("torch._dynamo")
    if worker.open_device():
        _run_in_step(worker, batch)
    os._exit(0)


def _create_context(device: str) -> None:
    """Let the driver work while Python imports. torch then finds this context, or meets the same error."""
    if device != "cpu":
        os.environ.setdefault("CUDA_MODULE_LOADING", "LAZY")  # As torch does before it starts the driver.
        with contextlib.suppress(OSError, AttributeError):
            driver = ctypes.CDLL("libcuda.so.1")
            if driver.cuInit(0) == 0:
                driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), int(device.partition(":")[2]))


def _run_in_step(worker: Worker, batch: Sequence[JobSpec]) -> None:
    index = None
    try:
        worker.enter("rendezvous")
        team = Team(worker.journal.folder, batch, worker.slot)
        worker.rank, worker.world_size = team.rank, team.size
        for index, job in enumerate(batch):
            result = worker.run(index, job)
            if result["status"] == "failed":
                time.sleep(_PEER_SECONDS)
                with contextlib.suppress(Exception):  # Other hosts should learn the cause, if they are still there.
                    team.tell(f"job-{index}", result)
                worker.report(index, _from_rank(team.rank, result))
                return
            result = _combine(team.exchange(f"job-{index}", result), team)
            if index == len(batch) - 1 and result["status"] != "failed":
                team.leave()
            # Every rank writes it, so it is on file before any of them can fail the next job.
            worker.report(index, result)
            if result["status"] == "failed":
                return
    except BaseException as error:
        time.sleep(_PEER_SECONDS)
        worker.report(index, _from_rank(worker.rank, describe_exception(error)))


def _from_rank(rank: int, result: dict[str, Any]) -> dict[str, Any]:
    return {**result, "message": f"rank {rank}: {result['message']}"}


def _combine(results: list[dict[str, Any]], team: Team) -> dict[str, Any]:
    for status in ("failed", "skipped"):
        for rank, result in enumerate(results):
            if result["status"] == status:
                return _from_rank(rank, result) if status == "failed" else result
    worst = max(results, key=lambda result: result["details"].get("relative_error", 0))
    return {**worst, "details": {**worst["details"], "ranks": team.size, "backend": team.backend}}
