"""What one pytest process shares between checks, markers and fixtures. Each part is made on first use.

The engine and the suite are imported late, since a run that only uses markers needs neither.
"""

from __future__ import annotations

import contextlib
import os
import sys
from dataclasses import replace
from functools import cached_property, partial
from types import ModuleType
from typing import TYPE_CHECKING, Iterator

import pytest

from ..isolation.jobs import Boot, Job, JobResult
from ..matrix.conditions import parse_condition, unmet
from ..matrix.facts import Matrix, host_name
from ..matrix.hardware import PROBE_SECONDS, detect_hardware
from ..model.hosts import HostRecord
from ..model.variables import recorded
from ..model.words import DeviceKind, Level
from ..suite.plan import Case, cases_of
from ..suite.registry import all_checks
from .messages import briefing_of
from .reproduce import conftest_folders, reproduce_command
from .settings import read_settings
from .stash import once_per_session

if TYPE_CHECKING:
    from ..isolation.engine import Engine
    from ..suite.runner import Suite

UNSUPPORTED = None if sys.platform == "linux" else f"gpucompat's checks run on Linux only, not {sys.platform}"


class SessionState:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.settings = read_settings(config)
        self.host = host_name() + (f"-rank{self.settings.join.member}" if self.settings.join else "")
        self.briefing = briefing_of(config)
        self.outcomes: dict[Job, JobResult] = {}
        self._matrices: dict[str | None, Matrix] = {}

    @property
    def matrix(self) -> Matrix:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")  # A conftest may yet change it.
        if visible not in self._matrices:
            patience = min(PROBE_SECONDS, max(self.settings.timeout, 2))
            self._matrices[visible] = Matrix(partial(detect_hardware, patience))
        return self._matrices[visible]

    @property
    def device(self) -> DeviceKind:
        if self.settings.device:
            return self.settings.device
        return DeviceKind.CUDA if self.matrix.hardware.expects_gpu else DeviceKind.CPU

    @property
    def own_device(self) -> str:
        """For the project's tests, which must not be handed a GPU that is demanded but absent."""
        if self.settings.device == DeviceKind.CUDA:
            problems = unmet([parse_condition("gpus>=1", self.matrix)], self.matrix)
            if problems:
                pytest.fail(
                    f"gpucompat_device is cuda, but no GPU is usable: {problems[0]}. "
                    "Pass --gpucompat-device=auto to run on the CPU here.",
                    pytrace=False,
                )
        if self.settings.device != DeviceKind.CPU and self._rocm_gpus():
            return f"cuda:{self.seat % self._rocm_gpus()}"  # torch calls AMD's GPUs that too.
        return self.seat_device

    def _rocm_gpus(self) -> int:
        build = self.matrix.torch_build
        return self.matrix.usable_gpus if build and build.hip else 0

    @property
    def seat_device(self) -> str:
        if self.device == DeviceKind.CPU:
            return "cpu"
        return f"cuda:{self.seat % max(len(self.matrix.hardware.gpus), 1)}"

    @property
    def seat(self) -> int:
        """This worker's place among those of its host."""
        return self.briefing.get("gpucompat_seat", 0)

    @contextlib.contextmanager
    def callers_gpus(self) -> Iterator[None]:
        """Undo --gpucompat-gpu-per-worker, so that the checks number GPUs as the caller does."""
        own, callers = os.environ.get("CUDA_VISIBLE_DEVICES"), self.briefing.get("gpucompat_callers_gpus")
        if own is None or callers is None:
            yield
            return
        os.environ["CUDA_VISIBLE_DEVICES"] = callers
        try:
            self.matrix.hardware  # noqa: B018  (detected now, under this setting)
            yield
        finally:
            os.environ["CUDA_VISIBLE_DEVICES"] = own

    @cached_property
    def engine(self) -> Engine:
        from ..suite.engines import engine_for_checks

        engine = engine_for_checks()
        self.config.add_cleanup(engine.close)
        return engine

    def boot(self) -> Boot:
        folder = str(self.config.invocation_params.dir)
        return Boot.like_this_process(folder, self.settings.preload, self.settings.timeout)

    def cases(self, device: DeviceKind) -> list[Case]:
        """Every registered check for that kind of device, at all levels."""
        try:
            modules = [each for _, each in self.config.pluginmanager.list_name_plugin() if isinstance(each, ModuleType)]
            checks = all_checks(self.matrix, modules)
            cases = cases_of(checks, device, self.matrix, self.settings.targets)
            return [self._with_burn_seconds(case) for case in cases]
        except ValueError as error:
            raise pytest.UsageError(str(error)) from None

    def _with_burn_seconds(self, case: Case) -> Case:
        if not (self.settings.burn and case.check and case.check.burn and case.variant):
            return case
        params = {**case.variant.params, "seconds": self.settings.burn}
        return replace(case, variant=replace(case.variant, params=params))

    def describe_host(self) -> HostRecord:
        with self.callers_gpus():
            host = self.matrix.to_dict()
            host["device"] = self.device.value
            host["preload"] = list(self.settings.preload)
            host["environment"] = recorded(os.environ)
            return host

    def within_level(self, case: Case) -> bool:
        if case.check and case.check.burn:
            return self.settings.burn is not None
        return self.settings.level == Level.FULL or case.variant is None or case.variant.level == Level.QUICK

    def suite(self) -> Suite:
        """A suite for the environment as it is now."""
        from ..suite.runner import Suite

        boot = self.boot()
        self.engine.retire(keep=[boot])
        return Suite(self.engine, self.matrix, boot, self.host, self._reproduce, outcomes=self.outcomes)

    def _reproduce(self, case: Case) -> str:
        plugins = [name for name, _ in self.config.pluginmanager.list_name_plugin()]
        folders = conftest_folders(plugins, self.config.invocation_params.dir)
        return reproduce_command(case, self.settings, self.device, folders)


state_of = once_per_session(SessionState)
