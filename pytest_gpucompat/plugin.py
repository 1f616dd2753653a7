"""Options and registration. Every pytest start pays for this file, so all else loads on first use."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from .matrix.facts import Matrix
    from .suite.kernels import KernelResult

_FLAGS = {
    "gpucompat": "run the GPU stack checks, ahead of the project's tests",
    "gpucompat-only": "run the checks alone, without collecting the project's tests",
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
    "report": ("PATH", True, "write a report, in the format of the suffix; {host} expands"),
}
_SWITCHES = ("gpucompat", "gpucompat_only", "gpucompat_require", "gpucompat_report", "gpucompat_target")
_MARKERS = (
    "gpucompat: one of pytest-gpucompat's checks",
    "gpucompat_requires(*conditions, gpu=None, check=None, reason=None): skip unless all conditions hold",
    "gpucompat_skipif(*conditions, gpu=None, reason=None): skip if all conditions hold",
    "gpucompat_xfail(*conditions, gpu=None, reason=None, raises=None, strict=None, run=True): "
    "expect a failure if all conditions hold",
)
_KERNEL_FIXTURES = (
    "gpucompat_conv3d_ddp",
    "gpucompat_inverse",
    "gpucompat_sparse_conv",
    "gpucompat_dali_reader",
)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("gpucompat", "checks of the PyTorch GPU stack")
    for name, text in _FLAGS.items():
        group.addoption(f"--{name}", action="store_true", help=text)
    for name, (metavar, repeatable, text) in _OPTIONS.items():
        group.addoption(
            f"--gpucompat-{name}", action="append" if repeatable else "store", metavar=metavar, help=text
        )
        parser.addini(f"gpucompat_{name}", text, type="linelist" if repeatable else None)
    parser.addini(
        "gpucompat_xfail", "accepted failures of checks: ID-PATTERN | CONDITION | ... | REASON", "linelist"
    )


def pytest_configure(config: pytest.Config) -> None:
    for line in _MARKERS:
        config.addinivalue_line("markers", line)
    pasted = any(str(argument).startswith("gpucompat::") for argument in getattr(config, "args", ()))
    checks_on = pasted or any(config.getoption(name) for name in _SWITCHES)
    if (checks_on or config.getoption("gpucompat_device")) and not config.getoption("help"):
        from .session.start import start

        start(config, checks_on)


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    for name in _KERNEL_FIXTURES:
        if name in metafunc.fixturenames:
            from .session.fixtures import parametrize

            parametrize(metafunc, name)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    marks = [mark for mark in item.iter_markers() if mark.name.startswith("gpucompat_")]
    if marks:
        from .session.markers import apply_marks

        apply_marks(item, marks)


@pytest.fixture(scope="session")
def gpucompat_matrix(pytestconfig: pytest.Config) -> Matrix:
    """The detected GPUs, driver and libraries."""
    from .session.runtime import runtime_of

    return runtime_of(pytestconfig).matrix


@pytest.fixture(scope="session")
def gpucompat_device(pytestconfig: pytest.Config) -> str:
    """This worker's device, such as "cuda:0" or "cpu"."""
    from .session.runtime import runtime_of

    return runtime_of(pytestconfig).own_device


def _kernel_fixture(name: str, description: str) -> Any:
    def fixture(request: pytest.FixtureRequest) -> KernelResult:
        __tracebackhide__ = True
        from .session.fixtures import run_kernel

        return run_kernel(request, name)

    fixture.__doc__ = f"Runs and verifies {description} in a child process."
    return pytest.fixture(name=name)(fixture)


gpucompat_conv3d_ddp = _kernel_fixture("gpucompat_conv3d_ddp", "autocast Conv3d under spawned DDP")
gpucompat_inverse = _kernel_fixture("gpucompat_inverse", "torch.inverse")
gpucompat_sparse_conv = _kernel_fixture("gpucompat_sparse_conv", "a sparse convolution")
gpucompat_dali_reader = _kernel_fixture("gpucompat_dali_reader", "DALI's numpy reader")
