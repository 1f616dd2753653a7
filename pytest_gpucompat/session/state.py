"""What checks, markers and fixtures share in one pytest process, such as its settings, its host and its baseline."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Callable, Iterable, Iterator, TypeVar

import pytest

from ..matrix.conditions import parse_condition, unmet
from ..model.reports import HostRecord, Report
from ..model.words import DeviceKind
from ..options import OPTIONS, PYTEST_PREFIX, Option, OptionError
from ..processes.jobs import Startup
from ..report.text_safety import printable
from ..run.environment import UNSUPPORTED, Environment
from ..run.plan import Case
from ..run.settings import GivenValue, Settings, read_settings
from .messages import in_xdist_worker, worker_input_of

if TYPE_CHECKING:
    from ..run.baseline import Expectations
    from ..run.runner import CheckRunner

T = TypeVar("T")

__all__ = ["UNSUPPORTED", "SessionState", "state_of"]


def once_per_session(make: Callable[[pytest.Config], T]) -> Callable[[pytest.Config], T]:
    """Turn `make` into a function that makes its value on first use, and keeps it for the session."""
    key: pytest.StashKey[T] = pytest.StashKey()

    def get(config: pytest.Config) -> T:
        if key not in config.stash:
            config.stash[key] = make(config)
        return config.stash[key]

    return get


class SessionState(Environment):
    """The environment under pytest, which adds the project's conftests and xdist's workers.

    Life cycle: `state_of` makes one for each pytest process, and pytest's cleanup closes it.
    """

    def __init__(self, config: pytest.Config) -> None:
        super().__init__(settings_of(config), str(config.invocation_params.dir))
        self.config = config
        self.worker_input = worker_input_of(config)
        config.add_cleanup(self.close)

    @property
    def worker_index(self) -> int:
        """This xdist worker's place among those of its host."""
        return self.worker_input.get("gpucompat_worker_index", 0)

    @property
    def worker_device(self) -> str:
        """The device of this worker's kernel fixtures. The workers of a host take the GPUs in turn."""
        if self.device == DeviceKind.CPU:
            return "cpu"
        return f"cuda:{self.worker_index % max(len(self.matrix.hardware.gpus), 1)}"

    @property
    def own_device(self) -> str:
        """The device for the project's tests. Asking for it fails the test if a GPU is demanded but absent."""
        if self.settings.device == DeviceKind.CUDA:
            problems = unmet([parse_condition("gpus>=1", self.matrix)], self.matrix)
            if problems:
                pytest.fail(
                    f"gpucompat_device is cuda, but no GPU is usable: {problems[0]}. "
                    "Pass --gpucompat-device=auto to run on the CPU here.",
                    pytrace=False,
                )
        if self.settings.device != DeviceKind.CPU and self._rocm_gpus():
            return f"cuda:{self.worker_index % self._rocm_gpus()}"  # torch calls AMD's GPUs that too.
        return self.worker_device

    def _rocm_gpus(self) -> int:
        build = self.matrix.torch_build
        return self.matrix.usable_gpus if build and build.hip else 0

    @contextlib.contextmanager
    def _callers_gpus(self) -> Iterator[None]:
        """Undo --gpucompat-gpu-per-worker, so that the checks number GPUs as the caller does."""
        own = os.environ.get("CUDA_VISIBLE_DEVICES")
        callers = self.worker_input.get("gpucompat_callers_gpus")
        if own is None or callers is None:
            yield
            return
        os.environ["CUDA_VISIBLE_DEVICES"] = callers
        try:
            self.matrix.hardware  # noqa: B018  (detected now, under this setting)
            yield
        finally:
            os.environ["CUDA_VISIBLE_DEVICES"] = own

    def startup(self) -> Startup:
        with as_usage_error():
            return super().startup()

    def cases(self, device: DeviceKind | None = None) -> list[Case]:
        with as_usage_error():
            return super().cases(device)

    def describe_host(self) -> HostRecord:
        with self._callers_gpus():
            return super().describe_host()

    def runner_for_checks(self, announce: Callable[[str], None]) -> CheckRunner:
        with self._callers_gpus():
            return super().runner_for_checks(announce)

    def project_modules(self) -> list[ModuleType]:
        plugins = self.config.pluginmanager.list_name_plugin()
        return [plugin for _, plugin in plugins if isinstance(plugin, ModuleType)]

    def project_folders(self) -> list[str]:
        names = [name for name, _ in self.config.pluginmanager.list_name_plugin()]
        return conftest_folders(names, self.config.invocation_params.dir)


state_of = once_per_session(SessionState)


@once_per_session
def baseline_of(config: pytest.Config) -> Report | None:
    """Read the baseline. Only the process that talks to the user does, and it tells xdist's workers what it expects."""
    from ..run.baseline import read_baseline  # Late, so that a run can begin to import torch first.

    state = state_of(config)
    with as_usage_error():
        return read_baseline(state.settings, state.host)


@once_per_session
def expectations_of(config: pytest.Config) -> Expectations:
    from ..run.baseline import Expectations

    if not in_xdist_worker(config):
        return Expectations.of(baseline_of(config), state_of(config).settings.accept)
    text = worker_input_of(config).get("gpucompat_expectations")
    return Expectations.from_json(text) if text else Expectations()


def settings_of(config: pytest.Config) -> Settings:
    """Read the options and ini keys from pytest's configuration.

    Raise UsageError for a bad value, naming where it came from.
    """
    given = {"xfail": ini_values(config, "gpucompat_xfail")}
    for option in OPTIONS:
        given[option.name] = _command_line_values(config, option)
        if option.metavar:
            given[option.name][:0] = ini_values(config, option.ini_key)
    if _is_true_in_ini(config, "gpucompat_leaks"):
        given["leaks"].append(GivenValue("", "ini key gpucompat_leaks", _ini_folder(config)))
    with as_usage_error():
        return read_settings(given)


@contextlib.contextmanager
def as_usage_error() -> Iterator[None]:
    """Turn our OptionError into the error that pytest prints without a traceback."""
    try:
        yield
    except OptionError as error:
        raise pytest.UsageError(str(error)) from None


def ini_values(config: pytest.Config, key: str) -> list[GivenValue]:
    try:
        value = config.getini(key) or []
    except TypeError as error:  # A TOML value of the wrong type.
        raise pytest.UsageError(printable(str(error))) from None
    texts = value if isinstance(value, list) else [value]
    return [GivenValue(str(text), f"ini key {key}", _ini_folder(config)) for text in texts]


def conftest_folders(plugin_names: Iterable[str], start: Path) -> list[str]:
    """Return the folders of the conftests that a pytest started in `start` loads only if it is given them."""
    folders = set()
    for name in plugin_names:
        if name.endswith("conftest.py"):
            folders.add(os.path.relpath(os.path.dirname(name), start))
    return sorted(folder for folder in folders if folder.strip("./"))


def _command_line_values(config: pytest.Config, option: Option) -> list[GivenValue]:
    value = config.getoption(option.ini_key, None)
    if value is None or value is False:
        return []
    if value is True:
        value = ""
    texts = value if isinstance(value, list) else [value]
    return [GivenValue(str(text), PYTEST_PREFIX + option.name, config.invocation_params.dir) for text in texts]


def _is_true_in_ini(config: pytest.Config, key: str) -> bool:
    try:
        return bool(config.getini(key))
    except (TypeError, ValueError, pytest.UsageError) as error:
        raise pytest.UsageError(printable(f"ini key {key}: {error}; write true or false")) from None


def _ini_folder(config: pytest.Config) -> Path:
    return config.inipath.parent if config.inipath else config.rootpath


def skip_at_the_test(reason: str) -> BaseException:
    """Return a skip that pytest's summary shows at the test, and not in the plugin."""
    skip = pytest.skip.Exception(reason)
    # pytest has no public way. Should it drop this one, the summary points into the plugin and nothing else changes.
    skip._use_item_location = True
    return skip
