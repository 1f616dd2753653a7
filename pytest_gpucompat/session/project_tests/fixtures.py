"""What the fixtures do in the process that runs the test: `gpucompat_each_device`, and the kernel fixtures."""

from __future__ import annotations

from dataclasses import replace

import pytest

from ...api.declaring import Variant
from ...checks.dali_reader import readable_files
from ...matrix.conditions import parse_condition, unmet
from ...model.findings import CheckFailed, DetectionError
from ...model.reports import Row
from ...model.words import DeviceKind, Outcome
from ...report.terminal import failure_text
from ...run.fixture_kernels import KernelResult, founding_check, variant_for
from ...run.plan import Case, case_for
from ..state import UNSUPPORTED, SessionState, once_per_session, skip_at_the_test, state_of

_NEEDS_A_GPU = "gpus>=1"


def device_for(request: pytest.FixtureRequest) -> str:
    """Return the device for one parameter of `gpucompat_each_device`, or skip the test if it has no GPU to run on."""
    if request.param not in list(DeviceKind):
        pytest.fail(f"gpucompat_each_device takes 'cpu' or 'cuda', not {request.param!r}", pytrace=False)
    if request.param == DeviceKind.CPU:
        return "cpu"
    # So that it counts among the marked tests, and --gpucompat-skips applies to it.
    request.node.add_marker(pytest.mark.gpucompat_requires(_NEEDS_A_GPU))
    state = state_of(request.config)
    if state.settings.device == DeviceKind.CPU:
        raise skip_at_the_test("needs a GPU, found --gpucompat-device=cpu")
    try:
        problems = unmet([parse_condition(_NEEDS_A_GPU, state.matrix)], state.matrix)
    except DetectionError as error:
        raise pytest.fail.Exception(f"gpucompat_each_device: {error}", pytrace=False) from None
    if problems and state.settings.device != DeviceKind.CUDA:
        raise skip_at_the_test(problems[0])
    return state.own_device


def parametrize(metafunc: pytest.Metafunc, fixture: str) -> None:
    """Give a kernel fixture its check's variants for this device, unless the test parametrizes it itself."""
    for mark in metafunc.definition.iter_markers("parametrize"):
        given = mark.args[0] if mark.args else mark.kwargs["argnames"]
        if fixture in ([name.strip() for name in given.split(",")] if isinstance(given, str) else given):
            return
    device = state_of(metafunc.config).device
    variants = [variant for variant in founding_check(_family(fixture)).variants if device in variant.devices]
    metafunc.parametrize(fixture, variants, indirect=True, ids=[variant.label for variant in variants])


def run_kernel(request: pytest.FixtureRequest, fixture: str) -> KernelResult:
    """Serve a kernel fixture: ask a child to run the built-in check's own code, and return its result."""
    __tracebackhide__ = True
    if UNSUPPORTED:
        pytest.skip(UNSUPPORTED)
    from ...run.placement import place  # Late, since collection has to work where the checks cannot run.

    state, family = state_of(request.config), _family(fixture)
    requested = getattr(request, "param", {})
    is_default = isinstance(requested, Variant)
    case, world_size = _case(state, family, requested)
    assert case.check and case.variant
    if state.device not in case.variant.devices:
        pytest.skip(f"needs a GPU for {family} with {case.variant.params}, found device cpu")
    wanted = _default_requests(request, state, fixture) if is_default and case.check.distributed else {}
    own_files = "files" in case.variant.params
    if own_files:
        case = _with_checked_files(case)
    runner = state.runner()
    if own_files:
        runner.results = {}  # The files may have changed since the last test.
    placed = {}
    for wanted_case, size in {case: world_size, **wanted}.items():
        placed[wanted_case] = place(wanted_case, state.matrix, runner.startup, None, state.worker_device, size)
    row = dict(runner.run_placed(placed))[case][0]
    if row.outcome == Outcome.SKIPPED:
        pytest.skip(row.reason or "")
    if row.outcome == Outcome.FAILED:
        # No check id runs a test's own parameters again.
        raise CheckFailed(failure_text([row if is_default else replace(row, reproduce=None)]), row.findings)
    return KernelResult.from_row(row)


def _family(fixture: str) -> str:
    return fixture.partition("_")[2]


def _case(state: SessionState, family: str, requested: object) -> tuple[Case, int | None]:
    variant, world_size = variant_for(family, requested, state.matrix)
    return case_for(founding_check(family), variant, state.device, state.matrix), world_size


def _with_checked_files(case: Case) -> Case:
    __tracebackhide__ = True
    assert case.variant
    try:
        params = {**case.variant.params, "files": readable_files(case.variant.params["files"])}
    except CheckFailed as error:
        findings = list(error.findings)
        row = Row.failure(case.id, "", str(error), findings)
        raise CheckFailed(failure_text([row]), findings) from None
    return replace(case, variant=replace(case.variant, params=params))


def _default_requests(request: pytest.FixtureRequest, state: SessionState, fixture: str) -> dict[Case, int | None]:
    """The default parameter sets of all selected tests, so that one spawn serves them."""
    defaults = _defaults_by_fixture(request.config)
    if fixture not in defaults:
        specs = (getattr(item, "callspec", None) for item in request.session.items)
        requested = (spec.params.get(fixture) for spec in specs if spec)
        defaults[fixture] = {variant.label: variant for variant in requested if isinstance(variant, Variant)}
    return dict(_case(state, _family(fixture), variant) for variant in defaults[fixture].values())


@once_per_session
def _defaults_by_fixture(config: pytest.Config) -> dict[str, dict[str, Variant]]:
    return {}
