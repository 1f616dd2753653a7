"""`Run.measure`, and what a measurement's own conditions say about it."""

import math

import numpy
import pytest

from pytest_gpucompat.api.measuring import paused_share
from pytest_gpucompat.model.slowness import debugging_variables, own_findings, slow_finding

HEALTHY = {
    **{"sm_mhz": 1470, "max_sm_mhz": 1980, "memory_mhz": 2619, "max_memory_mhz": 2619, "throttle": ["power_cap"]},
    **{"power_limit_w": 700, "default_power_limit_w": 700, "temperature_c": 60, "variables": {}},
    **{"pcie_generation": 5, "max_pcie_generation": 5, "pcie_width": 16, "max_pcie_width": 16},
}


def test_a_figure_is_kept_as_a_plain_number_with_its_share(run):
    import torch

    run.measure("copy", torch.tensor(3.0), " GB/s", peak=numpy.float32(4))
    run.measure("none.at-all", 0, "1/s")
    assert run.measurements == {"copy": {"value": 3.0, "unit": "GB/s"}, "none.at-all": {"value": 0.0, "unit": "1/s"}}
    assert type(run.measurements["copy"]["value"]) is float and run.details == {"share_of_peak": {"copy": 0.75}}


@pytest.mark.parametrize(
    "name, value, unit, words",
    [
        *((name, 1, "s", "takes a name") for name in ("", "a b", "a>=1", "9", None)),
        ("taken", 1, "s", "measured already"),
        *(("a", value, "s", "finite and not negative") for value in (math.nan, math.inf, -1)),
        *(("a", value, "s", "one number") for value in ("3", True, None, 1j, numpy.ones(2))),
        *(("a", 1, unit, "the unit of a") for unit in ("", " ", "a\nb", 3)),
    ],
)
def test_a_bad_figure_is_refused(run, name, value, unit, words):
    run.measure("taken", 2, "s")
    with pytest.raises((ValueError, TypeError), match=words):
        run.measure(name, value, unit)
    assert run.measurements == {"taken": {"value": 2, "unit": "s"}}


def judged(share=0.9, busy=False, over_link=False, **changes):
    details = {
        "conditions": {**HEALTHY, **changes},
        "share_of_peak": {"a": share},
        "busy": busy,
        "over_link": over_link,
    }
    return own_findings({"a": {"value": 1.0, "unit": "GB/s"}}, details)


@pytest.mark.parametrize(
    "case",
    [
        {},
        {"share": 0.5},
        {"sm_mhz": 700, "power_limit_w": 70, "default_power_limit_w": 70},  # A T4 at full load.
        {"sm_mhz": 210, "throttle": ["idle"]},
        {"power_limit_w": 500},
        {"throttle": ["software_thermal"]},
        {"pcie_width": 8},
    ],
)
def test_a_gpu_that_is_not_slow_gets_no_finding(case):
    assert judged(**case) == []


@pytest.mark.parametrize(
    "case, severity, words",
    [
        ({"share": 0.4}, "warning", "no throttle flag"),
        ({"share": 0.4, "pcie_width": 4}, "warning", "no throttle flag"),
        ({"share": 0.2, "pcie_width": 4, "over_link": True}, "warning", "x4 wide, against x16"),
        ({"share": 0.2, "pcie_generation": 2, "over_link": True}, "warning", "generation 2, against 5"),
        ({"share": 0.2, "memory_mhz": 810, "throttle": []}, "warning", "memory's clock is 810 MHz"),
        ({"sm_mhz": 700, "power_limit_w": 200}, "warning", "200 W, and its default is 700 W"),
        ({"sm_mhz": 700, "throttle": []}, "warning", "700 MHz, against 1980"),
        ({"variables": {"CUDA_LAUNCH_BLOCKING": "1"}}, "warning", "CUDA_LAUNCH_BLOCKING=1"),
        ({"variables": {"CUDA_LAUNCH_BLOCKING": "1"}, "throttle": ["power_brake"]}, "warning", "every kernel launch"),
        ({"share": 0.4, "throttle": ["hardware_slowdown", "hardware_thermal"]}, "error", "overheating"),
        ({"sm_mhz": 700, "throttle": ["power_cap", "power_brake"]}, "error", "power supply"),
    ],
)
def test_a_slow_gpu_gets_the_likely_reason(case, severity, words):
    (finding,) = judged(**case)
    assert (finding.cause, finding.severity) == ("slow-device", severity) and words in "\n".join(finding.evidence)


def test_a_neighbour_is_not_the_gpus_fault():
    assert [finding.cause for finding in judged(share=0.3, busy=True)] == ["device-busy"]


def test_the_reason_may_lie_in_what_changed_and_stored_details_may_hold_anything():
    now = {"conditions": {**HEALTHY, "power_limit_w": 400, "default_power_limit_w": 400}}
    assert slow_finding(["slow"], now, {"conditions": HEALTHY}).evidence[1] == "the power limit is 400 W, against 700 W"
    for junk in (None, "text", 3, math.nan, [[]], {"a": None}):
        for details in ({"conditions": junk}, {"conditions": dict.fromkeys(HEALTHY, junk), "over_link": True}):
            assert slow_finding(["slow"], details, {"conditions": dict.fromkeys(HEALTHY, junk)}).severity == "warning"


def test_only_a_variable_that_is_switched_on_counts():
    environ = {"CUDA_LAUNCH_BLOCKING": "0", "NCCL_DEBUG": "WARN", "TORCH_DISTRIBUTED_DEBUG": "detail"}
    assert debugging_variables(environ) == {"TORCH_DISTRIBUTED_DEBUG": "detail"}


def test_pauses_between_equal_kernels_are_a_neighbours_share():
    assert paused_share([0.1, 0.12] * 40) == 0
    assert paused_share(([0.1] * 19 + [2.1]) * 4) == pytest.approx(0.5)
    assert paused_share([0.1, 5.0]) == 0
