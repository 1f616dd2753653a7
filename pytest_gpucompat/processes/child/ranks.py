"""In a child: spawn ranks as a training script does, and run a batch of jobs in all of them."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import time
from dataclasses import replace
from typing import Any, Sequence

from ...model.words import Outcome
from ..channel import Channel
from ..failures import failure_from
from ..jobs import Job, JobResult
from ..messages import Assignment, PhaseStarted, RankExited, RankStarted, WorkerPhase
from . import preloading
from .global_settings import keeping_process_state, reset_interpreter
from .rendezvous import Rendezvous
from .worker import Worker, create_context_meanwhile

# A failing rank waits this long, so that a crashed peer is reported first, rather than the broken connection to it.
_PEER_SECONDS = 0.2
_DETAILS_OF_A_GPU = ("conditions", "lost_to_others")
# Tells a rank with a head start its place, as "LOCAL_RANK:FOLDER", before multiprocessing hands it its arguments.
_HEAD_START = "GPUCOMPAT_HEAD_START"


def spawn_ranks(channel: Channel, assignment: Assignment, early_ranks: Sequence[Any] = ()) -> None:
    """In the worker: spawn a rank for each device that has none in `early_ranks`, and report each one's exit."""
    jobs = assignment.jobs
    if preloading.record.failure:
        Worker(channel, jobs[0]).report(None, preloading.record.failure)
        return
    if not assignment.head_start and not torch_has_distributed():
        skip = JobResult(Outcome.SKIPPED, "this torch was built without torch.distributed", optional=True)
        worker = Worker(channel, jobs[0])
        for index in range(len(jobs)):
            worker.report(index, skip)
        return

    count = len(jobs[0].devices)
    for local_rank in range(count):
        channel.send(PhaseStarted(WorkerPhase.SPAWN, local_rank))
    if assignment.head_start:
        later_ranks = spawn_without_torch(str(channel.folder), range(len(early_ranks), count))
        _watch_ranks(channel, [*early_ranks, *later_ranks])
    else:
        import torch.multiprocessing

        # The context must outlive the ranks' start: in old torch it holds queues that they open.
        context = torch.multiprocessing.spawn(_run_rank, (str(channel.folder),), nprocs=count, join=False)
        _watch_ranks(channel, context.processes)


def torch_has_distributed() -> bool:
    """Tell whether this torch can have ranks. Many builds for Jetson cannot."""
    import torch.distributed

    return bool(torch.distributed.is_available())


def inherited_state() -> tuple[set[bytes], list[str]]:
    """Return the variables and the path that a rank would get from this process."""
    # libc's environment, unlike Python's copy, also has what native code has set.
    entries = ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.CDLL(None), "environ")
    variables: list[bytes] = []
    while entry := entries[len(variables)]:
        variables.append(entry)
    return set(variables), list(sys.path)


def spawn_without_torch(folder: str, local_ranks: range) -> list[Any]:
    """Spawn ranks from a process that has not imported torch, and return their processes."""
    import multiprocessing  # Like torch, not before the preloads.

    with keeping_process_state():  # For the signals, which the imports would have put in order.
        reset_interpreter()
    context = multiprocessing.get_context("spawn")
    processes = []
    for local_rank in local_ranks:
        os.environ[_HEAD_START] = f"{local_rank}:{folder}"
        process = context.Process(target=_run_rank, args=(local_rank, folder))
        process.start()
        processes.append(process)
    return processes


def use_head_start() -> None:
    """In a new rank with a head start, which has no preload: open its GPU while it imports torch."""
    if _HEAD_START in os.environ:
        local_rank, _, folder = os.environ.pop(_HEAD_START).partition(":")
        create_context_meanwhile(lambda: Assignment.read(Channel(folder)).jobs[0].devices[int(local_rank)])


def _watch_ranks(channel: Channel, processes: Sequence[Any]) -> None:
    import multiprocessing.connection

    running = {}
    for local_rank, process in enumerate(processes):
        running[process.sentinel] = local_rank
        channel.send(RankStarted(local_rank, process.pid))
    while running:
        for sentinel in multiprocessing.connection.wait(list(running)):
            local_rank = running.pop(sentinel)
            processes[local_rank].join()
            channel.send(RankExited(local_rank, processes[local_rank].exitcode))


def _run_rank(local_rank: int, folder: str) -> None:
    """The main function of a rank. The entry script has made its imports by now."""
    channel = Channel(folder)
    jobs = Assignment.read(channel).jobs
    worker = Worker(channel, jobs[0], local_rank)
    if worker.open_device():
        _run_jobs_in_step(worker, jobs)
    os._exit(0)


def _run_jobs_in_step(worker: Worker, jobs: Sequence[Job]) -> None:
    index = None
    try:
        worker.enter(WorkerPhase.RENDEZVOUS)
        peers = Rendezvous(worker.channel.folder, jobs, worker.local_rank)
        worker.rank = peers.rank
        worker.world_size = peers.world_size
        for index, job in enumerate(jobs):
            result = _share_result(worker.run(index, job), worker, job, peers, f"job-{index}")
            if index == len(jobs) - 1 and not result.failed:
                worker.leave_device()
                peers.leave()
            # Every rank reports it, so it is on file before any of them can fail the next job.
            worker.report(index, result)
            if result.failed:
                return
    except BaseException as error:
        time.sleep(_PEER_SECONDS)
        worker.report(index, _with_rank(worker.rank, failure_from(error)))


def _share_result(own: JobResult, worker: Worker, job: Job, peers: Rendezvous, topic: str) -> JobResult:
    """Return the result of all the ranks together. A rank that failed does not wait for the others."""
    if own.failed:
        time.sleep(_PEER_SECONDS)
        with contextlib.suppress(Exception):  # Other hosts should learn the cause, if they are still there.
            peers.publish(topic, own.to_json())
        return _with_rank(peers.rank, own)
    results = [JobResult.from_json(text) for text in peers.exchange(topic, own.to_json())]
    combined = combine_results(results, peers.backend)
    if combined.status == Outcome.PASSED and any(map(_says_something_of_its_gpu, results)):
        first = peers.rank - worker.local_rank
        keep_what_is_each_gpus_own(combined, list(zip(job.devices, results[first:])))
    return combined


def _says_something_of_its_gpu(result: JobResult) -> bool:
    return bool(result.findings) or "conditions" in result.details


def keep_what_is_each_gpus_own(combined: JobResult, local_results: Sequence[tuple[str, JobResult]]) -> None:
    """Give each of this host's devices its own rank's warnings and conditions, in place of one rank's for all."""
    for device, result in local_results:
        if device in combined.by_device and not result.findings:  # Two ranks share it.
            continue
        details = {name: result.details[name] for name in _DETAILS_OF_A_GPU if name in result.details}
        combined.by_device[device] = JobResult(Outcome.PASSED, details=details, findings=result.findings).to_json()
    for name in _DETAILS_OF_A_GPU:
        combined.details.pop(name, None)
    combined.findings = []


def combine_results(results: Sequence[JobResult], backend: str) -> JobResult:
    """Return the first rank's failure, else the first skip, else the pass that was least accurate."""
    for rank, result in enumerate(results):
        if result.failed:
            return _with_rank(rank, result)
    for result in results:
        if result.status == Outcome.SKIPPED:
            return result
    worst = max(results, key=_relative_error)
    details = {**worst.details, "ranks": len(results), "backend": backend}
    if any(result.details.get("busy") for result in results):  # One busy GPU slows all the ranks.
        details["busy"] = True
    return replace(worst, details=details)


def _with_rank(rank: int, result: JobResult) -> JobResult:
    return replace(result, message=f"rank {rank}: {result.message}")


def _relative_error(result: JobResult) -> float:
    error = result.details.get("relative_error")
    return error if isinstance(error, (int, float)) else 0.0
