"""Patches of the standard library that follow a process: its children, its environment and how it ends.

They patch `os`, `subprocess`, `multiprocessing` and the exception hooks, and hold for Python 3.8 and later. A process
reports its own end, since its parent may never look.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import signal
import sys
import threading
import traceback
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any, Callable, Mapping

from ....model.masking import is_recorded
from ....processes.jobs import EnvironChange
from ...directory import VARIABLE, RunDirectory
from ...events import AskedToEnd, PythonLeaving, PythonStarted, VariableSet
from ...heartbeat import read_heartbeats
from .imports import after_import

_PYTHONPATH = b"PYTHONPATH"
# The place of `env` among the arguments of Popen._execute_child, counting `self`.
_POPEN_ENV = 7

_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "fish", "timeout", "xargs", "make")
# With these a program ends a worker that it no longer needs.
_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGKILL)


@functools.lru_cache(maxsize=None)
def keep_children_watched() -> None:
    """Patch `os` and `subprocess`, once, to keep a child watched if the program gives it a PYTHONPATH of its own.

    The patches do nothing while this process is not being verified. A shell that sets PYTHONPATH is out of their reach:
    see supervising/unwatched.py.
    """
    _patch_own_environment()
    for name in ("execve", "posix_spawn", "posix_spawnp"):
        setattr(os, name, _with_watched_environment(getattr(os, name), position=2))
    after_import("subprocess", _patch_popen)


def report_variables(directory: RunDirectory) -> None:
    """Report the variables that imports set. A changed LD_LIBRARY_PATH breaks the ranks that are spawned later."""
    usual = os.putenv

    def putenv(name: bytes, value: bytes, /) -> None:
        usual(name, value)
        variable = os.fsdecode(name)
        importers = _imports_under_way() if is_recorded(variable) else ()
        if importers:
            change = EnvironChange(os.environ.get(variable), os.fsdecode(value), importers)
            directory.send(VariableSet(os.getpid(), variable, change))

    os.putenv = putenv  # type: ignore[assignment]


def report_start_and_exit(directory: RunDirectory) -> None:
    """Report when this process or a fork of it starts, leaves, or signals another to end."""

    def leave(*arguments: object) -> None:
        directory.send(PythonLeaving(os.getpid()))

    _report_start(directory)
    os.register_at_fork(after_in_child=lambda: _report_start(directory))
    atexit.register(leave)
    for name in ("_exit", "execv", "execve"):
        setattr(os, name, _preceded_by(leave, getattr(os, name)))
    os.kill = _preceded_by(functools.partial(_report_signal, directory), os.kill)
    os.killpg = _preceded_by(lambda group, number: _report_signal(directory, -group, number), os.killpg)


def report_uncaught_errors(directory: RunDirectory) -> None:
    """Report an exception that ends this process or one of its threads, after Python has printed it."""
    usual, usual_in_threads = sys.excepthook, threading.excepthook

    def report(error: BaseException | None, in_thread: bool) -> None:
        from ..errors import uncaught_event  # Late, since most processes never need it.

        if isinstance(error, Exception):
            directory.send(uncaught_event(error, in_thread))

    def in_main_thread(kind: type[BaseException], error: BaseException, stack: TracebackType | None) -> None:
        usual(kind, error, stack)
        report(error, in_thread=False)

    def in_thread(arguments: threading.ExceptHookArgs) -> None:
        usual_in_threads(arguments)
        report(arguments.exc_value, in_thread=True)

    sys.excepthook, threading.excepthook = in_main_thread, in_thread


def after_each_worker(action: Callable[[str, int], None]) -> None:
    """Call `action` with its name and exit code in each process of multiprocessing, as that ends.

    Such a process calls no excepthook, and a forked one runs none of atexit's functions.
    """

    def patch(process: ModuleType) -> None:
        usual = process.BaseProcess._bootstrap

        @functools.wraps(usual)
        def bootstrap(worker: Any, *args: object, **kwargs: object) -> int:
            code = usual(worker, *args, **kwargs)
            action(worker.name, code)
            return code

        process.BaseProcess._bootstrap = bootstrap

    after_import("multiprocessing.process", patch)


def _patch_popen(subprocess: ModuleType) -> None:
    popen = subprocess.Popen
    popen._execute_child = _with_watched_environment(popen._execute_child, _POPEN_ENV)


def _with_watched_environment(start: Callable[..., object], position: int) -> Callable[..., object]:
    """Wrap a function that starts a process, and that takes the process's environment at `position`."""

    @functools.wraps(start)
    def wrapper(*args: Any, **kwargs: object) -> object:
        if len(args) > position and args[position] is not None:
            args = (*args[:position], _watched_environment(args[position]), *args[position + 1 :])
        return start(*args, **kwargs)

    return wrapper


def _watched_environment(environ: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """Return `environ` with the variables that have a Python process watched."""
    if VARIABLE not in os.environ:
        return environ
    as_text = {os.fsdecode(name): os.fsdecode(value) for name, value in environ.items()}
    # A verification inside this one has named a folder of its own.
    directory = RunDirectory(as_text.get(VARIABLE, os.environ[VARIABLE]))
    return {**as_text, **directory.variables(as_text)}


def _patch_own_environment() -> None:
    """Keep the folder on the PYTHONPATH that children inherit. `os.environ` shows what the program wrote."""
    putenv, unsetenv = os.putenv, os.unsetenv

    def put(name: Any, value: Any, /) -> None:
        if os.fsencode(name) == _PYTHONPATH:
            value = _watched_environment({"PYTHONPATH": value})["PYTHONPATH"]
        putenv(name, value)

    def unset(name: Any, /) -> None:
        if os.fsencode(name) == _PYTHONPATH and VARIABLE in os.environ:
            put(name, "")
        else:
            unsetenv(name)

    os.putenv, os.unsetenv = put, unset


def _imports_under_way() -> tuple[str, ...]:
    """Name the modules that are being imported, outermost first."""
    frames = [frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "<module>"]
    names = [str(frame.f_globals.get("__name__", "__")) for frame in reversed(frames)]
    return tuple(dict.fromkeys(name for name in names if not name.startswith("__")))


def _report_start(directory: RunDirectory) -> None:
    parent = os.getppid()
    parent_name = ""
    with contextlib.suppress(OSError):
        parent_name = Path(f"/proc/{parent}/comm").read_text().strip()
    has_plain_parent = parent_name in _SHELLS or directory.is_watching(parent)
    is_one_liner = sys.argv[:1] == ["-c"] and "--multiprocessing-fork" not in sys.argv
    directory.send(PythonStarted(os.getpid(), is_one_liner, has_plain_parent))


def _report_signal(directory: RunDirectory, target: int, number: int) -> None:
    if number not in _ENDING_SIGNALS:
        return
    for pid in read_heartbeats(directory):
        with contextlib.suppress(ProcessLookupError):
            if pid != os.getpid() and target in (pid, -os.getpgid(pid)):
                directory.send(AskedToEnd(pid, number))


def _preceded_by(action: Callable[..., None], function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def wrapper(*args: object, **kwargs: object) -> Any:
        action(*args)
        return function(*args, **kwargs)

    wrapper.__module__ = "os"  # Where pickle finds it.
    return wrapper
