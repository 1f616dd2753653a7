"""The parent's side of a fork server, which imports torch once for all workers, and of the workers that it forks."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import pickle
import pwd
import re
import shutil
import sys
import sysconfig
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Iterable, Sequence

from ..matrix.installed import module_file
from ..model.words import Outcome
from .capacity import usable_cores
from .channel import Channel
from .child import entry, precompile
from .child_process import ChildProcess
from .deadline import FairDeadline
from .descendants import BYTECODE_FOLDER, send_signal
from .failures import failure_from_exit
from .jobs import IMPORT_ALLOWANCE, Failure, Job, JobResult, ProcessFacts, Root, Startup, StuckCall
from .messages import EARLY_RANK_COUNT, Assignment, ImportPlan, ImportsEnded, ImportStarted, WorkerExited, WorkerStarted
from .native_stack import native_call, with_python_frame
from .scripts import Scripts, ScriptStartup
from .stacks import dump_stacks
from .workspace import Workspace

# These go inside the run's folder. An empty cache also means that a compiler check cannot pass on yesterday's binary.
_CACHE_VARIABLES = (
    "TRITON_CACHE_DIR",
    "TRITON_HOME",
    "TORCHINDUCTOR_CACHE_DIR",
    "TORCH_EXTENSIONS_DIR",
    "PYTORCH_KERNEL_CACHE_PATH",
    "CUPY_CACHE_DIR",
    "NUMBA_CACHE_DIR",
)
# A preloaded JAX or TensorFlow would take most of the GPU's memory in each worker and rank.
_FORCED_VARIABLES = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    "JAX_ENABLE_COMPILATION_CACHE": "false",
}

# Where torch has no bytecode, these are compiled on the cores that the checks can spare.
_PACKAGES_TO_COMPILE = ("torch", "numpy", "sympy", "mpmath")
_CORES_FOR_THE_CHECKS = 2
_MOST_COMPILERS = 16
# A private bytecode cache links to the standard library's bytecode, but for these folders.
_UNUSED_STANDARD_FOLDERS = ("test", "idlelib", "lib2to3", "tkinter", "turtledemo", "site-packages")
# With this much room in /dev/shm, that cache goes there.
_LEAST_FREE_SHM_BYTES = 1 << 30


class ForkServer:
    """The child that makes one startup's imports, and then forks a worker for each batch.

    It starts importing when it is made. `poll` follows it until `is_ready`; `failure` then tells whether the imports
    worked. If they started CUDA or a thread, the server exits, and each worker is a new process that imports for
    itself. `close` ends it.
    """

    def __init__(self, startup: Startup, workspace: Workspace, bytecode: Path | None) -> None:
        self.is_ready = False
        self.failure: JobResult | None = None
        self.facts = ProcessFacts()
        # If a preload failed but torch imported, audits can still run.
        self.has_torch = False
        self.head_start_is_valid = False
        self._can_fork = False
        self._early_ranks: ChildProcess | None = None
        self._startup = startup
        self._workspace = workspace
        self._importing = "Python"
        self._deadline = FairDeadline(startup.timeout * IMPORT_ALLOWANCE)

        channel = workspace.new_channel()
        self._environ = _environ_for(startup, channel.folder, bytecode)
        self._environ[entry.STARTUP_FILE] = str(_write_startup_file(startup, channel.folder))
        self.process = self._start(entry.FORK_SERVER, channel)

    def poll(self) -> bool:
        """Read the server's news. Return whether its imports have ended, well or badly."""
        if self.is_ready:
            return True
        for message in self.process.receive():
            self._handle(message)
        if not self.is_ready:
            self._check_health()
        return self.is_ready

    def start_early_ranks(self) -> None:
        """Spawn ranks for the first distributed batch now. Their imports are the longest chain of a run."""
        if self._early_ranks is None and not self.is_ready:
            self._early_ranks = self._start(entry.EARLY_RANKS, self._workspace.new_channel())

    def dismiss_early_ranks(self) -> None:
        """End the early ranks, if no batch has taken them."""
        if self._early_ranks:
            self._early_ranks.kill()
            self._early_ranks = None

    def start_worker(self, jobs: Sequence[Job]) -> WorkerProcess:
        """Start a worker. Until the server is ready that is a head start, which only spawned ranks can use."""
        if self._early_ranks and self._suits_early_ranks(jobs[0]):
            process, self._early_ranks = self._early_ranks, None
            process.channel.send(Assignment.of(jobs, head_start=True))
            return WorkerProcess(self, process.channel, process)
        channel = self._workspace.new_channel()
        channel.send(Assignment.of(jobs, head_start=not self.is_ready))
        if self._can_fork and self.process.is_running():
            self.process.send(channel.folder)
            return WorkerProcess(self, channel, None)
        return WorkerProcess(self, channel, self._start(entry.WORKER, channel))

    def _suits_early_ranks(self, job: Job) -> bool:
        if not job.backend or job.join or len(job.devices) < EARLY_RANK_COUNT:
            return False
        return not self.is_ready or self.head_start_is_valid

    def locate(self, pids: Sequence[int], with_python: bool = True) -> tuple[list[StuckCall], str]:
        """Return the call that each of these processes of the startup is in, and the text of their Python stacks."""
        preloaded = re.findall(r"[^: ]+", self._environ.get("LD_PRELOAD", ""))
        # The native calls come first, since the signal for a dump can cut a native sleep short.
        calls = [native_call(pid, preloaded) for pid in pids]
        if not with_python:
            return calls, ""
        dumps = dump_stacks(self.process.channel.folder, pids)
        calls = [with_python_frame(call, dumps[pid]) for call, pid in zip(calls, pids)]
        return calls, "".join(dumps.values())

    def close(self) -> None:
        self.dismiss_early_ranks()
        if self.process.is_running():
            self.process.kill()

    def _start(self, role: str, channel: Channel) -> ChildProcess:
        return self._workspace.start_python([entry.__file__, role], channel, self._environ, self._startup.cwd)

    def _handle(self, message: object) -> None:
        if isinstance(message, ImportStarted):
            self._importing = message.module
        elif isinstance(message, ImportsEnded):
            self.is_ready = True
            self.facts = message.facts
            self.has_torch = message.has_torch
            self.head_start_is_valid = message.head_start_is_valid
            self._can_fork = message.can_fork
            if message.failure:
                self._record_failure(message.failure)

    def _check_health(self) -> None:
        if self.process.exit_code is not None:
            self._give_up(failure_from_exit(f"import {self._importing}", self.process.exit_code))
        elif self._deadline.has_run_out([self.process.pid]):
            calls, stacks = self.locate([self.process.pid])
            message = f"import {self._importing} hung for {self._deadline.seconds:g} s"
            facts = ProcessFacts(stuck=tuple(calls))
            self._give_up(JobResult(Outcome.FAILED, message, Failure.HANG, output=stacks, facts=facts))

    def _give_up(self, failure: JobResult) -> None:
        self.process.kill()
        self.is_ready = True
        self.facts = ProcessFacts(failed_import=self._importing)
        self._record_failure(failure)

    def _record_failure(self, failure: JobResult) -> None:
        output = self.process.channel.read_output() + failure.output
        self.failure = replace(failure, output=output, root=Root.IMPORT, facts=self.facts.updated(failure.facts))


class WorkerProcess:
    """One batch's worker, which looks the same whether the server forked it or it is a child of its own.

    A fork's `pid` is None until its first message. The last message from `receive` is always `WorkerExited`.
    """

    def __init__(self, server: ForkServer, channel: Channel, process: ChildProcess | None) -> None:
        self.pid = process.pid if process else None
        self._server = server
        self._channel = channel
        self._process = process

    def receive(self) -> list[object]:
        # The server reports the exit of a fork, unless the server itself has died.
        owner = self._process or self._server.process
        owner.is_running()  # Before the messages, so that a result written just before an exit is not missed.
        messages = self._channel.receive()
        for message in messages:
            if isinstance(message, WorkerStarted):
                self.pid = message.pid
        if owner.exit_code is not None:
            messages.append(WorkerExited(owner.exit_code))
        return messages

    def send_signal(self, number: int) -> None:
        """Signal the worker, its ranks and whatever else is in its process group."""
        if self.pid:
            send_signal([-self.pid], number)

    def read_output(self, start: int) -> str:
        """Return the output from byte `start` on, after that of the imports which a fork inherited."""
        output = self._channel.read_output(start)
        if self._process:
            return output
        return self._server.process.channel.read_output() + output


class ForkServers:
    """A run's workspace, and a fork server for each startup. Each is made on first use, and `close` ends them all."""

    def __init__(self) -> None:
        self._by_startup: dict[Startup, ForkServer] = {}
        self._workspace: Workspace | None = None

    @property
    def workspace(self) -> Workspace:
        if self._workspace is None:
            self._workspace = Workspace()
        return self._workspace

    @cached_property
    def _bytecode(self) -> Path | None:
        return _prepare_bytecode(self.workspace)

    def get(self, startup: Startup) -> ForkServer:
        """Return the startup's server, and start it if need be. Raises OSError."""
        if startup not in self._by_startup:
            self._by_startup[startup] = ForkServer(startup, self.workspace, self._bytecode)
        return self._by_startup[startup]

    def dismiss_early_ranks(self) -> None:
        for server in self._by_startup.values():
            server.dismiss_early_ranks()

    def lack_of_room(self) -> str | None:
        return self._workspace.lack_of_room() if self._workspace else None

    def stop(self, startup: Startup) -> None:
        if startup in self._by_startup:
            self._by_startup.pop(startup).close()

    def stop_all(self, keep: Iterable[Startup] = ()) -> None:
        for startup in set(self._by_startup) - set(keep):
            self.stop(startup)

    def close(self) -> None:
        self.stop_all()
        if self._workspace:
            self._workspace.close()


def _write_startup_file(startup: Startup, folder: Path) -> Path:
    """Write what every process of the startup reads first. It is a file because spawned ranks need it too."""
    scripts = startup.scripts if isinstance(startup, ScriptStartup) else Scripts()
    plan = ImportPlan(startup.preload, startup.statements, scripts)
    file = folder / "startup"
    # The path comes first and alone, since a child needs it to find the class of the rest.
    file.write_bytes(pickle.dumps(startup.path) + pickle.dumps(plan))
    return file


def _environ_for(startup: Startup, folder: Path, bytecode: Path | None) -> dict[str, str]:
    """Return the startup's variables, with those that keep a child's files inside `folder`."""
    environ = {**dict(startup.environ), **_FORCED_VARIABLES}
    # Else each import of numpy or scipy leaves a thread spinning on every core for a tenth of a second.
    environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    environ["TMPDIR"] = str(folder)
    environ["CUFILE_LOGFILE_PATH"] = str(folder / "cufile.log")
    for name in _CACHE_VARIABLES:
        cache = folder / name.lower()
        cache.mkdir(exist_ok=True)
        environ[name] = str(cache)
    if bytecode:
        environ["PYTHONPYCACHEPREFIX"] = str(bytecode)
        environ.pop("PYTHONDONTWRITEBYTECODE", None)
    elif sys.dont_write_bytecode:
        environ["PYTHONDONTWRITEBYTECODE"] = "1"
    try:
        pwd.getpwuid(os.getuid())
    except KeyError:
        environ.setdefault("USER", f"uid{os.getuid()}")  # torch asks getpass for a name.
    return environ


def _prepare_bytecode(workspace: Workspace) -> Path | None:
    """Start to compile torch's Python once for the run, on images that ship it without bytecode.

    Return a cache for the children if Python's own is not writable.
    """
    origin = module_file("torch")
    if origin is None or os.path.exists(importlib.util.cache_from_source(origin)):
        return None
    environ = dict(os.environ)
    usual = sys.pycache_prefix or os.path.dirname(origin)
    private = None
    if environ.pop("PYTHONDONTWRITEBYTECODE", None) or sys.dont_write_bytecode or not os.access(usual, os.W_OK):
        if sys.flags.ignore_environment:  # The children could not be told of it.
            return None
        private = _private_bytecode_cache(workspace)
        environ["PYTHONPYCACHEPREFIX"] = str(private)
    spare = min(usable_cores() - _CORES_FOR_THE_CHECKS, _MOST_COMPILERS)
    if spare > 0:
        packages = [os.path.dirname(file) for file in map(module_file, _PACKAGES_TO_COMPILE) if file]
        arguments = ["-S", precompile.__file__, str(spare), *packages]
        workspace.start_python(arguments, workspace.new_channel(), environ, str(workspace.folder))
    return private


def _private_bytecode_cache(workspace: Workspace) -> Path:
    cache = workspace.folder / BYTECODE_FOLDER
    # Removing thousands of files from a disk takes a second, and from memory no time.
    with contextlib.suppress(OSError):
        if shutil.disk_usage("/dev/shm").free > _LEAST_FREE_SHM_BYTES:
            in_memory = Path("/dev/shm", workspace.folder.name)
            in_memory.mkdir(mode=0o700)
            cache.symlink_to(in_memory)
    # A prefix also hides the bytecode that the standard library came with.
    standard = Path(sysconfig.get_path("stdlib"))
    for compiled in (standard / "__pycache__", *standard.glob("*/__pycache__")):
        if compiled.parent.name not in _UNUSED_STANDARD_FOLDERS:
            mirror = cache / compiled.parent.relative_to("/")
            with contextlib.suppress(OSError):
                mirror.mkdir(parents=True, exist_ok=True)
                for name in os.listdir(compiled):
                    if ".opt-" not in name:
                        os.symlink(compiled / name, mirror / name)
    return cache
