"""What one pytest process shares between checks, markers and fixtures. Each part is made on first use."""

from __future__ import annotations

import contextlib
import os
import shlex
import sys
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Iterator

import pytest

from ..api.declaring import built_in_checks, checks_in, entry_point_checks
from ..isolation.jobs import Boot, Job, JobResult
from ..matrix.conditions import parse_condition, unmet
from ..matrix.facts import Matrix, host_name
from ..matrix.hardware import PROBE_SECONDS, detect_hardware
from ..model.reports import Report
from ..model.variables import recorded
from ..report.reading import ReportError, read_report
from ..suite.plan import Case, cases_of
from .settings import DEFAULT_TIMEOUT, read_settings

if TYPE_CHECKING:
    from ..isolation.engine import Engine
    from ..suite.runner import Suite

UNSUPPORTED = None if sys.platform == "linux" else f"gpucompat's checks run on Linux only, not {sys.platform}"
_KEY = pytest.StashKey["Runtime"]()


def runtime_of(config: pytest.Config) -> Runtime:
    if _KEY not in config.stash:
        config.stash[_KEY] = Runtime(config)
    return config.stash[_KEY]


class Runtime:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.settings = read_settings(config)
        self.host = host_name() + (f"-rank{self.settings.join.member}" if self.settings.join else "")
        self.workerinput: dict[str, Any] = getattr(config, "workerinput", {})
        self.outcomes: dict[Job, JobResult] = {}
        # By mark, so that ten thousand tests with one mark cost one evaluation.
        self.decisions: dict[Any, Any] = {}
        self._matrices: dict[str | None, Matrix] = {}

    @property
    def matrix(self) -> Matrix:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")  # A conftest may yet change it.
        if visible not in self._matrices:
            patience = min(PROBE_SECONDS, max(self.settings.timeout, 2))
            self._matrices[visible] = Matrix(partial(detect_hardware, patience))
        return self._matrices[visible]

    @property
    def device(self) -> str:
        """`cuda` or `cpu`."""
        if self.settings.device != "auto":
            return self.settings.device
        return "cuda" if self.matrix.hardware.expects_gpu else "cpu"

    @property
    def own_device(self) -> str:
        """For the project's tests, which must not be handed a GPU that is demanded but absent."""
        if self.settings.device == "cuda":
            problems = unmet([parse_condition("gpus>=1", self.matrix)], self.matrix)
            if problems:
                pytest.fail(
                    f"gpucompat_device is cuda, but no GPU is usable: {problems[0]}. "
                    "Pass --gpucompat-device=auto to run on the CPU here.",
                    pytrace=False,
                )
        return self.seat_device

    @property
    def seat_device(self) -> str:
        if self.device == "cpu":
            return "cpu"
        return f"cuda:{self.seat % max(len(self.matrix.hardware.gpus), 1)}"

    @property
    def seat(self) -> int:
        """This worker's place among those of its host."""
        return getattr(self.config.option, "gpucompat_isolated_seat", self.workerinput.get("gpucompat_seat", 0))

    @contextlib.contextmanager
    def callers_gpus(self) -> Iterator[None]:
        """Undo --gpucompat-gpu-per-worker, so that the checks number GPUs as the caller does."""
        own, callers = os.environ.get("CUDA_VISIBLE_DEVICES"), self.workerinput.get("gpucompat_callers_gpus")
        if own is None or callers is None:
            yield
            return
        os.environ["CUDA_VISIBLE_DEVICES"] = callers
        try:
            self.matrix.hardware  # noqa: B018  (detected now, under this setting)
            yield
        finally:
            os.environ["CUDA_VISIBLE_DEVICES"] = own

    def for_this_host(self, path: Path) -> Path:
        return Path(str(path).replace("{host}", self.host))

    @cached_property
    def baseline(self) -> Report | None:
        path = self.settings.baseline and self.for_this_host(self.settings.baseline)
        try:
            return read_report(path) if path and os.path.lexists(path) else None
        except ReportError as error:
            raise pytest.UsageError(f"--gpucompat-baseline: {error}") from None

    @property
    def covered_by_baseline(self) -> list[str] | None:
        """A worker is told, since the file may be on another host."""
        from ..report.diff import covered_everywhere

        if self.workerinput:
            return self.workerinput.get("gpucompat_covered")
        return covered_everywhere(self.baseline) if self.baseline else None

    @cached_property
    def engine(self) -> Engine:
        from ..isolation.engine import Engine

        engine = Engine()
        self.config.add_cleanup(engine.close)
        return engine

    def boot(self) -> Boot:
        folder = str(self.config.invocation_params.dir)
        return Boot.like_this_process(folder, self.settings.preload, self.settings.timeout)

    def cases(self, device: str) -> list[Case]:
        """Every registered check for that kind of device, at all levels."""
        try:
            plugins = [plugin for _, plugin in self.config.pluginmanager.list_name_plugin()]
            checks = checks_in([*built_in_checks(), *entry_point_checks(self.matrix), *plugins])
            return cases_of(checks, device, self.matrix, self.settings.targets)
        except ValueError as error:
            raise pytest.UsageError(str(error)) from None

    def describe_host(self) -> dict[str, Any]:
        with self.callers_gpus():
            settings = {"device": self.device, "preload": list(self.settings.preload)}
            return {**self.matrix.to_dict(), **settings, "environment": recorded(os.environ)}

    def within_level(self, case: Case) -> bool:
        return self.settings.level == "full" or case.variant is None or case.variant.level == "quick"

    def suite(self) -> Suite:
        """A suite for the environment as it is now."""
        from ..suite.runner import Suite

        boot = self.boot()
        self.engine.retire(keep=[boot])
        return Suite(self.engine, self.matrix, boot, self.host, self._reproduce, outcomes=self.outcomes)

    def _reproduce(self, case: Case) -> str:
        settings = self.settings
        if case.check is None:
            return shlex.join(["pytest", case.id, f"--gpucompat-require={case.conditions[0]}"])
        words = ["pytest", case.id, *self._conftest_folders(), f"--gpucompat-device={self.device}"]
        words += [f"--gpucompat-require={each}" for each in settings.required if each.is_library and case.conditions]
        words += [f"--gpucompat-preload={name}" for name in settings.preload]
        if settings.targets and case.kind == "audit":
            words.append(f"--gpucompat-target={','.join(settings.targets)}")
        if settings.timeout != DEFAULT_TIMEOUT:
            words.append(f"--gpucompat-timeout={settings.timeout:g}")
        return shlex.join(words)

    def _conftest_folders(self) -> list[str]:
        """Arguments that load the conftests below this folder, which may declare the check or set its environment."""
        files = [name for name, _ in self.config.pluginmanager.list_name_plugin() if name.endswith("conftest.py")]
        folders = {os.path.relpath(os.path.dirname(file), self.config.invocation_params.dir) for file in files}
        below = sorted(folder for folder in folders if folder.strip("./"))
        return [*below, "--gpucompat-only"] if below else []
