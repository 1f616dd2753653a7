"""The kernel fixtures: the built-in checks' own code, run on request."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import pytest

from ...api.declaring import Variant
from ...checks._npy_files import readable_files
from ...model.errors import CheckFailed
from ...model.reports import Row
from ...report.terminal import failure_text
from ...suite.fixture_kernels import KernelResult, founding_check, variant_for
from ...suite.plan import Case, case_for
from ..state import UNSUPPORTED, Runtime, runtime_of


def parametrize(metafunc: pytest.Metafunc, fixture: str) -> None:
    for mark in metafunc.definition.iter_markers("parametrize"):
        given = mark.args[0] if mark.args else mark.kwargs["argnames"]
        if fixture in ([name.strip() for name in given.split(",")] if isinstance(given, str) else given):
            return
    device = runtime_of(metafunc.config).device
    variants = [v for v in founding_check(_family(fixture)).variants if device in v.devices]
    metafunc.parametrize(fixture, variants, indirect=True, ids=[variant.label for variant in variants])


def run_kernel(request: pytest.FixtureRequest, fixture: str) -> KernelResult:
    __tracebackhide__ = True
    if UNSUPPORTED:
        pytest.skip(UNSUPPORTED)
    from ...suite.placement import place

    runtime, family = runtime_of(request.config), _family(fixture)
    case, world_size = _case(runtime, family, getattr(request, "param", {}))
    assert case.check and case.variant
    if runtime.device not in case.variant.devices:
        pytest.skip(f"needs a GPU for {family} with {case.variant.params}, found device cpu")
    wanted = _default_requests(request, runtime, fixture) if case.check.distributed else {}
    own_files = "files" in case.variant.params
    if own_files:
        case = _with_checked_files(case)
    suite = runtime.suite()
    if own_files:
        suite.outcomes = {}  # The files may have changed since the last test.
    placed = {
        each: place(each, runtime.matrix, suite.boot, None, runtime.seat_device, size)
        for each, size in {case: world_size, **wanted}.items()
    }
    row = dict(suite.run_placed(placed))[case][0]
    if row.outcome == "skipped":
        pytest.skip(row.reason or "")
    if row.outcome == "failed":
        custom = case.name.endswith("custom")
        raise CheckFailed(failure_text([replace(row, reproduce=None) if custom else row]), row.findings)
    return KernelResult.from_row(row)


def _family(fixture: str) -> str:
    return fixture.partition("_")[2]


def _case(runtime: Runtime, family: str, wishes: Any) -> tuple[Case, int | None]:
    variant, world_size = variant_for(family, wishes, runtime.matrix)
    return case_for(founding_check(family), variant, runtime.device, runtime.matrix), world_size


def _with_checked_files(case: Case) -> Case:
    __tracebackhide__ = True
    assert case.variant
    try:
        params = {**case.variant.params, "files": readable_files(case.variant.params["files"])}
    except CheckFailed as error:
        findings = list(error.findings)
        row = Row(case.id, "", "cpu", "failed", reason=str(error), findings=findings)
        raise CheckFailed(failure_text([row]), findings) from None
    return replace(case, variant=replace(case.variant, params=params))


def _default_requests(request: pytest.FixtureRequest, runtime: Runtime, fixture: str) -> dict[Case, int | None]:
    """The default parameter sets of all selected tests, so that one spawn serves them."""
    if not isinstance(getattr(request, "param", None), Variant):
        return {}
    if fixture not in runtime.decisions:
        specs = (getattr(item, "callspec", None) for item in request.session.items)
        wishes = (spec.params.get(fixture) for spec in specs if spec)
        runtime.decisions[fixture] = {wish.label: wish for wish in wishes if isinstance(wish, Variant)}
    variants = runtime.decisions[fixture]
    return dict(_case(runtime, _family(fixture), variant) for variant in variants.values())
