"""The start of every Python process of a watched program. torch is left for the program to import."""

from __future__ import annotations

import atexit
import os
import sys
from types import ModuleType

from ...processes.stacks import enable_stack_dumps
from ..directory import RunDirectory, refusal_of_torch
from ..events import TorchWatched, WatchRefused
from .flushing import flush_on_request
from .patches.imports import after_import
from .patches.processes import keep_children_watched, report_start_and_exit, report_uncaught_errors, report_variables


def start(path: str) -> None:
    """Watch this process. The run directory's sitecustomize calls this."""
    directory = RunDirectory(path)
    _dump_stacks_to(directory)
    os.register_at_fork(after_in_child=lambda: _dump_stacks_to(directory))
    report_start_and_exit(directory)
    keep_children_watched()
    flush_on_request(directory)
    report_uncaught_errors(directory)
    report_variables(directory)
    after_import("torch", lambda torch: _watch_torch(directory, torch))


def _watch_torch(directory: RunDirectory, torch: ModuleType) -> None:
    if not directory.path.exists():  # The process has outlived the verification.
        return
    refusal = refusal_of_torch(str(torch.__version__))
    if refusal:
        directory.send(WatchRefused(os.getpid(), refusal))
        return
    try:
        from .watching import ProcessWatch

        watch = ProcessWatch(directory)
        watch.start()
    except Exception as error:  # Raised from the program's `import torch`, it would look like the program's.
        directory.send(WatchRefused(os.getpid(), f"cannot verify with torch {torch.__version__}: {error!r}"))
    else:
        atexit.register(watch.stop)
        directory.send(TorchWatched(os.getpid(), sys.executable, sys.prefix))


def _dump_stacks_to(directory: RunDirectory) -> None:
    directory.attempt(lambda: enable_stack_dumps(directory.path, on_crash=True))
