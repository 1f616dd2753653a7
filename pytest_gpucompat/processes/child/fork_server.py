"""The main functions of the engine's children: a server imports once, and then forks a worker for each batch."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import os
import select
import sys
import threading
import traceback
from pathlib import Path
from typing import Any, NoReturn, Sequence

from ...matrix.loaded_libraries import loaded_cuda_libraries
from ..channel import Channel, ParentChannel, open_for_appending
from ..jobs import ProcessFacts
from ..messages import EARLY_RANK_COUNT, Assignment, ImportPlan, ImportsEnded, WorkerExited, WorkerStarted
from ..stacks import enable_stack_dumps
from . import preloading, ranks, worker

_CUDA_ERROR_NOT_INITIALIZED = 3
_REAP_SECONDS = 0.005


def run_server(plan: ImportPlan, stacks_folder: str) -> NoReturn:
    """Make the imports, report on them, and fork workers until the parent is done."""
    parent = ParentChannel()
    _enable_stack_dumps(stacks_folder)
    inherited = ranks.inherited_state()
    preloading.make_imports(plan, parent)
    importlib.import_module(f"{__package__}.run_check")  # Once here, and not in each fork.
    can_fork = _can_fork()
    record = preloading.record
    facts = ProcessFacts(tuple(loaded_cuda_libraries()), record.changes, record.brought)
    can_have_ranks = not record.failure and "torch.distributed" in sys.modules and ranks.torch_has_distributed()
    head_start_is_valid = can_have_ranks and ranks.inherited_state() == inherited
    parent.send(ImportsEnded(can_fork, "torch" in sys.modules, facts, record.failure, head_start_is_valid))
    if can_fork:
        _serve(parent, stacks_folder)
    os._exit(0)


def run_new_worker(plan: ImportPlan, stacks_folder: str) -> NoReturn:
    """Run one batch in a process that was not forked, and so has to make the imports itself."""
    parent = ParentChannel()
    _enable_stack_dumps(stacks_folder)
    assignment = Assignment.read(parent)
    if not assignment.head_start:
        preloading.make_imports(plan)
    _work(parent, assignment)


def run_early_ranks(stacks_folder: str) -> NoReturn:
    """Spawn the first ranks of a batch that is not planned yet, so that they import torch meanwhile."""
    parent = ParentChannel()
    _enable_stack_dumps(stacks_folder)
    early_ranks = ranks.spawn_without_torch(str(parent.folder), range(EARLY_RANK_COUNT))
    _work(parent, Assignment.read(parent), early_ranks)


def prepare_rank(plan: ImportPlan, stacks_folder: str) -> None:
    """Make the imports in a process that multiprocessing has just spawned."""
    _enable_stack_dumps(stacks_folder)
    ranks.use_head_start()
    preloading.make_imports(plan)


def _enable_stack_dumps(folder: str) -> None:
    with contextlib.suppress(OSError):  # On a full disk the check may still have something to report.
        enable_stack_dumps(Path(folder))


def _can_fork() -> bool:
    """Tell whether a fork would work. It inherits neither CUDA nor threads, which a preload may have started."""
    if threading.active_count() > 1 or _has_started_the_driver():
        return False
    # torch can also arm its own fork guard without starting the driver.
    in_bad_fork = getattr(sys.modules.get("torch.cuda"), "_is_in_bad_fork", lambda: False)
    pid = os.fork()
    if pid == 0:
        os._exit(int(in_bad_fork()))
    _, status = os.waitpid(pid, 0)
    return status == 0


def _has_started_the_driver() -> bool:
    for path in loaded_cuda_libraries():
        if os.path.basename(path).startswith("libcuda.so"):
            with contextlib.suppress(OSError, AttributeError):
                count = ctypes.c_int()
                if ctypes.CDLL(path).cuDeviceGetCount(ctypes.byref(count)) != _CUDA_ERROR_NOT_INITIALIZED:
                    return True
    return False


def _serve(parent: ParentChannel, stacks_folder: str) -> None:
    """Fork a worker for each folder that the parent sends, and report each worker's exit in its channel."""
    workers: dict[int, Channel] = {}
    while True:
        has_request, _, _ = select.select([parent.pipe], [], [], _REAP_SECONDS if workers else None)
        if has_request:
            folder = parent.next_request()
            if folder is None:
                return
            channel = Channel(folder)
            pid = os.fork()
            if pid == 0:
                parent.pipe.close()
                _run_forked_worker(channel, stacks_folder)
            workers[pid] = channel
        for pid in list(workers):
            has_exited, status = os.waitpid(pid, os.WNOHANG)
            if has_exited:
                workers.pop(pid).send(WorkerExited(_exit_code(status)))


def _exit_code(status: int) -> int:
    if os.WIFSIGNALED(status):
        return -os.WTERMSIG(status)
    return os.WEXITSTATUS(status)


def _run_forked_worker(channel: Channel, stacks_folder: str) -> NoReturn:
    os.setpgid(0, 0)
    output = open_for_appending(channel.output)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)
    _enable_stack_dumps(stacks_folder)
    _work(channel, Assignment.read(channel))


def _work(channel: Channel, assignment: Assignment, early_ranks: Sequence[Any] = ()) -> NoReturn:
    try:
        channel.send(WorkerStarted(os.getpid()))
        if assignment.jobs[0].backend:
            ranks.spawn_ranks(channel, assignment, early_ranks)
        else:
            worker.run_jobs(channel, assignment.jobs)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    # The results are written; a library's exit handlers could only delay or hang.
    os._exit(0)
