"""The fixture `gpucompat_each_device`, in the process that runs the test."""

from __future__ import annotations

import pytest

from ...matrix.conditions import parse_condition, unmet
from ...model.errors import DetectionError
from ...model.words import DeviceKind
from ..skipping import skip_at_the_test
from ..state import state_of

_NEEDS = "gpus>=1"


def device_for(request: pytest.FixtureRequest) -> str:
    if request.param not in list(DeviceKind):
        pytest.fail(f"gpucompat_each_device takes 'cpu' or 'cuda', not {request.param!r}", pytrace=False)
    if request.param == DeviceKind.CPU:
        return "cpu"
    # So that it counts among the marked tests, and --gpucompat-skips applies to it.
    request.node.add_marker(pytest.mark.gpucompat_requires(_NEEDS))
    state = state_of(request.config)
    if state.settings.device == DeviceKind.CPU:
        raise skip_at_the_test("needs a GPU, found --gpucompat-device=cpu")
    try:
        problems = unmet([parse_condition(_NEEDS, state.matrix)], state.matrix)
    except DetectionError as error:
        raise pytest.fail.Exception(f"gpucompat_each_device: {error}", pytrace=False) from None
    if problems and state.settings.device != DeviceKind.CUDA:
        raise skip_at_the_test(problems[0])
    return state.own_device
