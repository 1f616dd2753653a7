"""Options, markers and fixtures. Every pytest process pays for this file, so all else is imported on first use.

PYTEST_DONT_REWRITE
"""

from __future__ import annotations

import functools
import os
import shlex
from typing import TYPE_CHECKING, Callable, Generator

import pytest

from .options import OPTIONS, PYTEST_PREFIX

if TYPE_CHECKING:
    from execnet import XSpec
    from pluggy import Result

    from .matrix.facts import Matrix
    from .run.fixture_kernels import KernelResult
    from .session.project_tests.ranks.marker import Rank


# The options that turn the checks on, as pytest stores them.
_SWITCHES = ["gpucompat", *(option.ini_key for option in OPTIONS if option.turns_checks_on)]
# For the project's tests. Each has a reader in session/project_tests/markers.py.
_MARKERS = {
    "gpucompat_requires": "(*conditions, gpu=None, check=None, reason=None): skip unless all conditions hold",
    "gpucompat_skipif": "(*conditions, gpu=None, reason=None): skip if all conditions hold",
    "gpucompat_xfail": "(*conditions, gpu=None, reason=None, raises=None, strict=None, run=True): "
    "expect a failure if all conditions hold",
    "gpucompat_verify": "(save_tensors=False): compare the test's operators with float64 on the CPU",
    "gpucompat_isolated": "(timeout=None): run the test in a process of its own, under a deadline",
    "gpucompat_distributed": "(world_size=2, backend=None, timeout=None, fresh=False): "
    "run the test in every rank of a process group; a list of sizes gives a test for each",
}
_KERNEL_FIXTURES = ("gpucompat_conv3d_ddp", "gpucompat_inverse", "gpucompat_sparse_conv", "gpucompat_dali_reader")
_ISOLATED_CHILD = "gpucompat-isolated-child"


def __dir__() -> list[str]:
    """List only the hooks and the fixtures, since pytest examines every listed name at each start."""
    return [name for name in globals() if name.startswith(("pytest_", "gpucompat_"))]


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    group = parser.getgroup("gpucompat", "checks of the PyTorch GPU stack")
    group.addoption("--gpucompat", action="store_true", help="run the GPU stack checks, ahead of the project's tests")
    for option in OPTIONS:
        # Without `dest`, pytest compares each option with all others, which adds a twentieth to our share of its start.
        name, key = PYTEST_PREFIX + option.name, option.ini_key
        if option.metavar is None:
            group.addoption(name, dest=key, action="store_true", help=option.help)
        elif option.repeatable:
            group.addoption(name, dest=key, action="append", metavar=option.metavar, help=option.help)
            parser.addini(key, option.help, type="linelist")
        else:
            group.addoption(name, dest=key, metavar=option.metavar, help=option.help)
            parser.addini(key, option.help, type="string")
    parser.addini("gpucompat_leaks", "fail a test that keeps GPU memory after its teardown", type="bool", default=False)
    parser.addini(
        "gpucompat_xfail", "accepted failures of checks: ID-PATTERN | CONDITION | ... | REASON", type="linelist"
    )
    # The earliest moment: the next plugin to load may be the one that imports a broken torch.
    config = pluginmanager.get_plugin("pytestconfig")
    if isinstance(config, pytest.Config) and hasattr(config, "known_args_namespace"):
        _mark_reports_incomplete(config)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    # Given to pytest.main(), the plugin is registered before the ini is found.
    if not early_config.pluginmanager.hasplugin("gpucompat-unfinished-run"):
        _mark_reports_incomplete(early_config)


def _mark_reports_incomplete(config: pytest.Config) -> None:
    variable = os.environ.get("PYTEST_ADDOPTS", "")
    arguments = [*config.getini("addopts"), *shlex.split(variable), *map(str, config.invocation_params.args)]
    if any(argument.startswith(("--gpucompat", "gpucompat::", "@")) for argument in arguments):
        from .session.early_arguments import mark_reports_early

        mark_reports_early(config, arguments, _SWITCHES)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "gpucompat: one of pytest-gpucompat's checks")
    for name, usage in _MARKERS.items():
        config.addinivalue_line("markers", f"{name}{usage}")
    pasted = any(str(argument).startswith("gpucompat::") for argument in getattr(config, "args", ()))
    checks_on = pasted or any(_is_given(config, name) for name in _SWITCHES)
    idle = config.getoption("help") or config.pluginmanager.hasplugin(_ISOLATED_CHILD)
    if (checks_on or _is_given(config, "gpucompat_device")) and not idle:
        from .session.start import start

        start(config, checks_on)
    if any(config.getoption(name) or _in_ini(config, name) for name in ("gpucompat_leaks", "gpucompat_skips")):
        from .session.project_tests.watchers import register_watchers

        register_watchers(config)
    records = _is_given(config, "gpucompat_record") and not idle
    if records or config.getoption("gpucompat_verify") or config.pluginmanager.hasplugin("gpucompat-row-collector"):
        from .session.project_tests.verified_tests import start_verifying

        start_verifying(config)


def _is_given(config: pytest.Config, name: str) -> bool:
    """Tell whether an option is given. An empty value counts, so that `--gpucompat-target=$UNSET` is refused."""
    return config.getoption(name) not in (None, False)


def _in_ini(config: pytest.Config, name: str) -> bool:
    try:
        return bool(config.getini(name))
    except (TypeError, ValueError, pytest.UsageError):
        return True  # Reading the settings says what is wrong with it.


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    # Ahead of pytest-split: the checks differ between runners, and would move the borders of its shares.
    if config.pluginmanager.hasplugin("gpucompat-collection"):  # That puts them back.
        items[:] = [item for item in items if not item.nodeid.startswith("gpucompat::")]


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    for name in _KERNEL_FIXTURES:
        if name in metafunc.fixturenames:
            from .session.project_tests.fixtures import parametrize

            parametrize(metafunc, name)
    if metafunc.definition.get_closest_marker("gpucompat_distributed"):
        from .session.project_tests.ranks.marker import parametrize_sizes

        parametrize_sizes(metafunc)


@pytest.hookimpl(hookwrapper=True, trylast=True)
def pytest_make_collect_report(collector: pytest.Collector) -> Generator[None, Result[pytest.CollectReport], None]:
    outcome = yield
    if isinstance(collector, pytest.Class) and outcome.excinfo is None:
        report = outcome.get_result()
        if any("gpucompat_distributed" in node.keywords for node in report.result):
            from .session.project_tests.ranks.marker import copy_for_sizes

            report.result = copy_for_sizes(collector, report.result)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    marks = [mark for mark in item.iter_markers() if mark.name.startswith("gpucompat_")]
    if marks:
        _mark_applier()(item, marks)


@functools.lru_cache(maxsize=None)
def _mark_applier() -> Callable[[pytest.Item, list[pytest.Mark]], None]:
    """Import the markers' code once. An import statement for each test would add a fifth to its cost."""
    from .session.project_tests import markers

    return markers.apply_marks


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
    marked = any(mark.name in ("gpucompat_isolated", "gpucompat_distributed") for mark in item.iter_markers())
    if not marked or item.config.pluginmanager.hasplugin(_ISOLATED_CHILD) or item.config.getoption("setupplan", False):
        return None
    from .session.project_tests.own_process import run_elsewhere

    run_elsewhere(item, nextitem, _SWITCHES)
    return True


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter, config: pytest.Config) -> None:
    reports = [report for group in terminalreporter.stats.values() for report in group]
    if any(hasattr(report, "gpucompat") and not report.nodeid.startswith("gpucompat::") for report in reports):
        from .session.project_tests.verified_tests import print_verified_tests

        print_verified_tests(terminalreporter, reports)
    if config.pluginmanager.hasplugin("gpucompat-reporting"):
        return
    names = set(_MARKERS)
    if any(isinstance(report, pytest.TestReport) and not names.isdisjoint(report.keywords) for report in reports):
        from .session.project_tests.markers import print_marked_tests

        print_marked_tests(terminalreporter)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(config: pytest.Config, specs: list[XSpec]) -> None:
    from .session.xdist_workers import number_workers

    number_workers(config, specs)


@pytest.fixture(scope="session")
def gpucompat_matrix(pytestconfig: pytest.Config) -> Matrix:
    """The detected GPUs, driver and libraries."""
    from .session.state import state_of

    return state_of(pytestconfig).matrix


@pytest.fixture(scope="session")
def gpucompat_device(pytestconfig: pytest.Config) -> str:
    """This worker's device, such as "cuda:0" or "cpu"."""
    from .session.state import state_of

    return state_of(pytestconfig).own_device


@pytest.fixture(params=["cpu", "cuda"])
def gpucompat_each_device(request: pytest.FixtureRequest) -> str:
    """Runs the test on "cpu", and again on this worker's GPU, such as "cuda:0"."""
    from .session.project_tests.fixtures import device_for

    return device_for(request)


@pytest.fixture(scope="session")
def gpucompat_rank(pytestconfig: pytest.Config) -> Rank:
    """In a test marked gpucompat_distributed: its rank, world_size, device and backend, and the ranks' folder."""
    from .session.project_tests.ranks.marker import rank_of

    return rank_of(pytestconfig)


def _kernel_fixture(name: str, description: str) -> object:
    def fixture(request: pytest.FixtureRequest) -> KernelResult:
        __tracebackhide__ = True
        from .session.project_tests.fixtures import run_kernel

        return run_kernel(request, name)

    fixture.__doc__ = f"Runs and verifies {description} in a child process."
    return pytest.fixture(name=name)(fixture)


gpucompat_conv3d_ddp = _kernel_fixture("gpucompat_conv3d_ddp", "autocast Conv3d under spawned DDP")
gpucompat_inverse = _kernel_fixture("gpucompat_inverse", "torch.inverse")
gpucompat_sparse_conv = _kernel_fixture("gpucompat_sparse_conv", "a sparse convolution")
gpucompat_dali_reader = _kernel_fixture("gpucompat_dali_reader", "DALI's numpy reader")
