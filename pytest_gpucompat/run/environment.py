"""The Python environment under test, which is this process's own.

The engine and the checks are imported late: a run that only uses markers needs neither, and any other run should begin
to import torch first.
"""

from __future__ import annotations

import os
import shlex
import sys
import threading
from concurrent.futures import Future
from dataclasses import replace
from types import ModuleType
from typing import TYPE_CHECKING, Callable, Sequence, TypeVar

from ..matrix.facts import Matrix, host_name
from ..matrix.hardware import PROBE_SECONDS, Hardware, detect_hardware
from ..model.masking import recorded
from ..model.reports import HostRecord
from ..model.words import DeviceKind, Kind
from ..options import OptionError, spelled
from ..processes.jobs import Job, JobResult, Startup
from .plan import Case, cases_of
from .settings import DEFAULT_TIMEOUT, Settings

if TYPE_CHECKING:
    from ..processes.engine import Engine
    from .runner import CheckRunner

UNSUPPORTED = None if sys.platform == "linux" else f"gpucompat's checks run on Linux only, not {sys.platform}"
T = TypeVar("T")


def host_in_job(machine: str, rank: object | None) -> str:
    """Name a host for reports. In a joined torchrun job, each rank is a host."""
    return machine if rank is None else f"{machine}-rank{rank}"


class Environment:
    """This Python's GPUs, libraries and checks, and the child processes that run those checks.

    Life cycle: each part is made on first use. `start` begins the slow ones ahead of that, and `close` ends the
    children and removes their files.
    """

    def __init__(self, settings: Settings, folder: str, program: Sequence[str] = ("pytest",)) -> None:
        """`folder`: where the user started the run. `program`: the words that start it again."""
        self.settings = settings
        self.folder = folder
        self.program = program
        self.host = host_in_job(host_name(), settings.join.member if settings.join else None)
        # Every result so far. A job that is in here does not run again.
        self.results: dict[Job, JobResult] = {}
        self._engine: Engine | None = None
        # By CUDA_VISIBLE_DEVICES, which a conftest may yet change.
        self._matrices: dict[str | None, Matrix] = {}

    def start(self) -> None:
        """Begin to detect the GPUs and to import torch, which take longest, and return at once."""
        if UNSUPPORTED:
            raise OptionError(UNSUPPORTED)
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        if visible not in self._matrices:
            self._matrices[visible] = Matrix(_in_background(self._detect_hardware))
        self.engine.workspace  # noqa: B018  (made now, so that a full disk is refused before anything runs)
        self.engine.warm_up(self.startup())

    def close(self) -> None:
        if self._engine:
            self._engine.close()

    @property
    def matrix(self) -> Matrix:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        if visible not in self._matrices:
            self._matrices[visible] = Matrix(self._detect_hardware)
        return self._matrices[visible]

    def _detect_hardware(self) -> Hardware:
        return detect_hardware(min(PROBE_SECONDS, max(self.settings.timeout, 2)))

    @property
    def device(self) -> DeviceKind:
        """The kind of device that the checks run on."""
        if self.settings.device:
            return self.settings.device
        return DeviceKind.CUDA if self.matrix.hardware.expects_gpu else DeviceKind.CPU

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            from ..processes.engine import Engine

            self._engine = Engine()
        return self._engine

    def startup(self) -> Startup:
        """Describe how a child would start now. Raise OptionError for a preloaded script that cannot be read."""
        from ..processes.scripts import with_scripts_read

        try:
            return with_scripts_read(
                Startup.like_this_process(self.folder, self.settings.preload, self.settings.timeout)
            )
        except ValueError as error:
            raise OptionError(str(error)) from None

    def cases(self, device: DeviceKind | None = None) -> list[Case]:
        """Plan every check at all levels, by default for the run's device. Raise OptionError for a bad check."""
        from .registry import all_checks

        settings = self.settings
        try:
            checks = all_checks(self.matrix, self.project_modules())
            cases = cases_of(checks, device or self.device, self.matrix, settings.targets, settings.target_driver)
        except ValueError as error:
            raise OptionError(str(error)) from None
        if settings.workloads:
            from .workloads import workload_cases

            cases += workload_cases(settings.workloads, device or self.device, settings.min_coverage)
        return [self._with_burn_seconds(case) for case in cases]

    def _with_burn_seconds(self, case: Case) -> Case:
        if not (self.settings.burn and case.check and case.check.burn and case.variant):
            return case
        params = {**case.variant.params, "seconds": self.settings.burn}
        return replace(case, variant=replace(case.variant, params=params))

    def describe_host(self) -> HostRecord:
        host = self.matrix.to_dict()
        host["device"] = self.device.value
        host["preload"] = list(self.settings.preload)
        host["environment"] = recorded(os.environ)
        return host

    def runner(self) -> CheckRunner:
        """Make a runner for the environment as it is now. It accepts no failure and makes no experiment."""
        from .runner import CheckRunner

        startup = self.startup()
        self.engine.retire(keep=[startup])
        return CheckRunner(
            self.engine,
            self.matrix,
            startup,
            self.host,
            self.reproduce,
            results=self.results,
            targets=self.settings.targets,
            target_driver=self.settings.target_driver,
        )

    def runner_for_checks(self, announce: Callable[[str], None]) -> CheckRunner:
        """Make the runner of the run's own checks, which follows all settings. `announce` shows a line of progress."""
        settings = self.settings
        return replace(
            self.runner(),
            required=settings.required,
            accepted=settings.accepted,
            join=settings.join,
            experiment_seconds=settings.diagnose,
            announce=announce,
        )

    def reproduce(self, case: Case) -> str:
        """Return the command that runs a case again."""
        command = _reproduce_command(self.program, case, self.settings, self.device, self.project_folders())
        if case.workload:
            command += " " + shlex.quote(f"{spelled('workload')}={case.workload}")
        return command

    def project_modules(self) -> list[ModuleType]:
        """Return the project's modules that may declare checks. Only pytest has any."""
        return []

    def project_folders(self) -> list[str]:
        """Return the folders that a command must name for those modules to load."""
        return []


def _reproduce_command(
    program: Sequence[str], case: Case, settings: Settings, device: DeviceKind, folders: Sequence[str] = ()
) -> str:
    """Write the command that runs one check again: `program`, the case's id and the options that affect it.

    `folders` hold conftests that it may need.
    """
    words = [*program, case.id]

    def add(option: str, value: object) -> None:
        words.append(f"{spelled(option)}={value}")

    if case.check is None:
        add("require", case.conditions[0])
        return shlex.join(words)
    if folders:
        words += [*folders, spelled("only")]
    add("device", device)
    for condition in settings.required:
        if condition.is_library and case.conditions:
            add("require", condition)
    for name in settings.preload:
        add("preload", name)
    if settings.targets and case.kind == Kind.AUDIT:
        add("target", ",".join(settings.targets))
    if settings.target_driver and case.kind == Kind.AUDIT:
        add("target-driver", settings.target_driver)
    if case.check.burn and case.variant:
        add("burn", f"{case.variant.params['seconds']:g}")
    if settings.timeout != DEFAULT_TIMEOUT:
        add("timeout", f"{settings.timeout:g}")
    return shlex.join(words)


def _in_background(function: Callable[[], T]) -> Callable[[], T]:
    """Start a function in a thread, and return one that waits for its result.

    The thread is a daemon, unlike a pool's, so that a driver that hangs does not delay the exit after Ctrl-C.
    """
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future.result
