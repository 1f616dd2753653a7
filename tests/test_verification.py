"""What may count as a pass."""

import pytest
import torch

from pytest_gpucompat import CheckFailed
from pytest_gpucompat.checks import _reference
from pytest_gpucompat.checks._compare import relative_error

REFERENCE = torch.randn(100_000, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def changed(value):
    return torch.cat([torch.tensor([value], dtype=torch.float64), REFERENCE[1:]])


def test_rounding_passes_at_its_own_precision_only():
    assert 1e-4 < relative_error(REFERENCE.half(), REFERENCE, "float16", "x") < 1e-3
    with pytest.raises(CheckFailed, match="above the float32 limit"):
        relative_error(REFERENCE.half(), REFERENCE, "float32", "x")


@pytest.mark.parametrize(
    "actual, reference, why",
    [
        (changed(float("nan")), REFERENCE, "NaN"),
        (changed(float("inf")), REFERENCE, "infinite"),
        (changed(REFERENCE[0] + 0.5), REFERENCE, "element 0"),
        (REFERENCE * 0, REFERENCE, "relative error 1"),
        (REFERENCE[None], REFERENCE, "shape"),
        (REFERENCE * 0, REFERENCE * 0, "prove nothing"),
        (REFERENCE[:0], REFERENCE[:0], "prove nothing"),
        (changed(float("nan")), changed(float("nan")), "prove nothing"),
    ],
)
def test_never_passes(actual, reference, why):
    with pytest.raises(CheckFailed, match=why):
        relative_error(actual, reference, "float16", "x")


def test_reference_must_be_float64():
    with pytest.raises(ValueError, match="float64"):
        relative_error(REFERENCE.float(), REFERENCE.float(), "float32", "x")


@pytest.mark.parametrize("shape", [(1, 1), (500, 2, 2), (500, 3, 3), (200, 200)])
def test_reference_inverse_agrees_with_lapack(shape):
    matrices = _reference.well_conditioned(REFERENCE[: torch.Size(shape).numel()].view(shape))
    assert relative_error(torch.inverse(matrices), _reference.inverse(matrices), "float64", "x") < 1e-14
