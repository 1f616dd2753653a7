"""Options and registration. Every pytest start pays for this file, so all else loads on first use.

PYTEST_DONT_REWRITE
"""

from __future__ import annotations

import functools
import os
import shlex
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from .matrix.facts import Matrix
    from .suite.fixture_kernels import KernelResult

_FLAGS = {
    "gpucompat": "run the GPU stack checks, ahead of the project's tests",
    "gpucompat-only": "run the checks alone, without collecting the project's tests",
    "gpucompat-join": "run the distributed checks across the torchrun job that started pytest",
    "gpucompat-gpu-per-worker": "under xdist, put each worker's own GPU first in its CUDA_VISIBLE_DEVICES",
}
# Name: (metavar, repeatable, help). Each has an ini key of the same name.
_OPTIONS = {
    "device": (
        "auto|cuda|cpu",
        False,
        "where kernels run; with cuda, no usable GPU is a failure (default auto)",
    ),
    "require": ("CONDITION", True, "fail unless this holds, such as 'gpus>=2' or 'spconv>=2.3'"),
    "preload": ("MODULE", True, "import this before torch wherever a check runs, as your entry point does"),
    "level": ("quick|full", False, "quick for pre-merge, full for nightly runs (default quick)"),
    "target": ("sm_89,sm_120", False, "audit the binaries for these GPUs too, present or not"),
    "timeout": ("SECONDS", False, "deadline for one check; imports get five times as long (default 120)"),
    "diagnose": (
        "SECONDS",
        False,
        "time for experiments on failed checks; 0 switches them off (default 180)",
    ),
    "baseline": ("PATH", False, "an earlier JSON report to compare with; lost coverage fails the run"),
    "report": ("PATH", True, "write a report, in the format of the suffix; {host} expands"),
}
_SWITCHES = (
    "gpucompat",
    "gpucompat_only",
    "gpucompat_require",
    "gpucompat_report",
    "gpucompat_target",
    "gpucompat_baseline",
)
_MARKERS = (
    "gpucompat: one of pytest-gpucompat's checks",
    "gpucompat_requires(*conditions, gpu=None, check=None, reason=None): skip unless all conditions hold",
    "gpucompat_skipif(*conditions, gpu=None, reason=None): skip if all conditions hold",
    "gpucompat_xfail(*conditions, gpu=None, reason=None, raises=None, strict=None, run=True): "
    "expect a failure if all conditions hold",
    "gpucompat_isolated(timeout=None): run the test in a process of its own, under a deadline",
)
_TEST_MARKERS = {"gpucompat_requires", "gpucompat_skipif", "gpucompat_xfail", "gpucompat_isolated"}
_KERNEL_FIXTURES = (
    "gpucompat_conv3d_ddp",
    "gpucompat_inverse",
    "gpucompat_sparse_conv",
    "gpucompat_dali_reader",
)


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    group = parser.getgroup("gpucompat", "checks of the PyTorch GPU stack")
    for name, text in _FLAGS.items():
        group.addoption(f"--{name}", action="store_true", help=text)
    for name, (metavar, repeatable, text) in _OPTIONS.items():
        group.addoption(f"--gpucompat-{name}", action="append" if repeatable else "store", metavar=metavar, help=text)
        kind: Any = "linelist" if repeatable else "string"
        parser.addini(f"gpucompat_{name}", text, type=kind)
    parser.addini(
        "gpucompat_xfail", "accepted failures of checks: ID-PATTERN | CONDITION | ... | REASON", type="linelist"
    )
    # The earliest moment: the next plugin to load may be the one that imports a broken torch.
    config: Any = pluginmanager.get_plugin("pytestconfig")
    if hasattr(config, "known_args_namespace"):
        _claim_reports(config)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    # Given to pytest.main(), the plugin is registered before the ini is found.
    if not early_config.pluginmanager.hasplugin("gpucompat-claim"):
        _claim_reports(early_config)


def _claim_reports(config: pytest.Config) -> None:
    variable = os.environ.get("PYTEST_ADDOPTS", "")
    arguments = [*config.getini("addopts"), *shlex.split(variable), *map(str, config.invocation_params.args)]
    if any(each.startswith(("--gpucompat", "gpucompat::", "@")) for each in arguments):
        from .session.early_arguments import claim_early

        claim_early(config, arguments, _SWITCHES)


def pytest_configure(config: pytest.Config) -> None:
    for line in _MARKERS:
        config.addinivalue_line("markers", line)
    pasted = any(str(argument).startswith("gpucompat::") for argument in getattr(config, "args", ()))
    checks_on = pasted or any(config.getoption(name) for name in _SWITCHES)
    idle = config.getoption("help") or "gpucompat_isolated_seat" in config.option
    if (checks_on or config.getoption("gpucompat_device")) and not idle:
        from .session.start import start

        start(config, checks_on)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    # Ahead of pytest-split: the checks differ between runners, and would move the borders of its shares.
    if config.pluginmanager.hasplugin("gpucompat-collection"):  # That puts them back.
        items[:] = [item for item in items if not item.nodeid.startswith("gpucompat::")]


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    for name in _KERNEL_FIXTURES:
        if name in metafunc.fixturenames:
            from .session.project_tests.kernel_fixtures import parametrize

            parametrize(metafunc, name)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    marks = [mark for mark in item.iter_markers() if mark.name.startswith("gpucompat_")]
    if marks:
        _markers().apply_marks(item, marks)


@functools.lru_cache(maxsize=None)
def _markers() -> Any:
    """An import statement for each test would be a fifth of what a marked test costs."""
    from .session.project_tests import markers

    return markers


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
    mark = item.get_closest_marker("gpucompat_isolated") if "gpucompat_isolated" in item.keywords else None
    if mark is None or "gpucompat_isolated_seat" in item.config.option or item.get_closest_marker("skip"):
        return None
    from .session.project_tests.own_process import run_isolated

    run_isolated(item, nextitem, mark)
    return True


def is_marked(report: object) -> bool:
    return isinstance(report, pytest.TestReport) and not _TEST_MARKERS.isdisjoint(report.keywords)


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if config.pluginmanager.hasplugin("gpucompat-reporting"):
        return
    if any(is_marked(report) for reports in terminalreporter.stats.values() for report in reports):
        from .report.terminal import marked_test_lines
        from .session.project_tests.marked_count import count_marked_tests

        terminalreporter.section("gpucompat")
        terminalreporter.line("\n".join(marked_test_lines(count_marked_tests(terminalreporter))))


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(config: pytest.Config, specs: Any) -> None:
    # On the spec, because a crashed worker's replacement inherits that but not its number.
    for position, spec in enumerate(specs):
        spec.gpucompat = {"seat": sum(other.ssh == spec.ssh for other in specs[:position])}
    if config.getoption("gpucompat_gpu_per_worker"):
        from .session.state import runtime_of
        from .session.xdist_controller import give_each_its_gpu

        give_each_its_gpu(runtime_of(config), specs)


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    for name, value in (node.gateway.spec.gpucompat or {}).items():
        node.workerinput[f"gpucompat_{name}"] = value


@pytest.fixture(scope="session")
def gpucompat_matrix(pytestconfig: pytest.Config) -> Matrix:
    """The detected GPUs, driver and libraries."""
    from .session.state import runtime_of

    return runtime_of(pytestconfig).matrix


@pytest.fixture(scope="session")
def gpucompat_device(pytestconfig: pytest.Config) -> str:
    """This worker's device, such as "cuda:0" or "cpu"."""
    from .session.state import runtime_of

    return runtime_of(pytestconfig).own_device


def _kernel_fixture(name: str, description: str) -> Any:
    def fixture(request: pytest.FixtureRequest) -> KernelResult:
        __tracebackhide__ = True
        from .session.project_tests.kernel_fixtures import run_kernel

        return run_kernel(request, name)

    fixture.__doc__ = f"Runs and verifies {description} in a child process."
    return pytest.fixture(name=name)(fixture)


gpucompat_conv3d_ddp = _kernel_fixture("gpucompat_conv3d_ddp", "autocast Conv3d under spawned DDP")
gpucompat_inverse = _kernel_fixture("gpucompat_inverse", "torch.inverse")
gpucompat_sparse_conv = _kernel_fixture("gpucompat_sparse_conv", "a sparse convolution")
gpucompat_dali_reader = _kernel_fixture("gpucompat_dali_reader", "DALI's numpy reader")
