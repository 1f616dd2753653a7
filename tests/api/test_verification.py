"""What may count as a pass."""

import numpy
import pytest
import torch

from pytest_gpucompat import CheckFailed
from pytest_gpucompat.api.comparing import relative_error
from pytest_gpucompat.checks.cuda_libraries import inverse_by_iteration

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


@pytest.mark.parametrize(
    "actual, reference",
    [
        (torch.tensor([2**53 + 1]), torch.tensor([2**53])),
        (torch.tensor([1, -(2**63)]), torch.tensor([1, 1 - 2**63])),
        (torch.tensor([2**53 + 1]), torch.tensor([2.0**53], dtype=torch.float64)),
        (torch.tensor([2**63 - 1]), [2**63 - 2]),
    ],
)
def test_integers_compare_as_integers(run, actual, reference):
    run.verify(actual, actual.clone())
    with pytest.raises(CheckFailed, match=f"is {actual[-1].item()}, expected"):
        run.verify(actual, reference)


@pytest.mark.parametrize(
    "reference, values",
    [
        (numpy.array([0.1, 0.2]), [0.1, 0.2]),
        (numpy.array([0.2, 0.1])[::-1], [0.1, 0.2]),
        (numpy.array([0.1, 0.2], ">f8"), [0.1, 0.2]),
        (numpy.array([1, 2], "uint16"), [1, 2]),
        (numpy.float64(0.1), 0.1),
        ([[0.1, 2]], [[0.1, 2]]),
        (0.1, 0.1),
    ],
)
def test_references_that_are_not_tensors(run, reference, values):
    actual = torch.tensor(values, dtype=torch.float64)
    run.verify(actual, reference, precision="exact")
    run.verify(run.put(reference, "float64"), actual, precision="exact")
    with pytest.raises(CheckFailed):
        run.verify(actual + 1e-9, reference)


def test_the_output_must_be_a_tensor(run):
    with pytest.raises(TypeError, match="must be a tensor on cpu, not list"):
        run.verify([1.0], [1.0])


def test_reference_must_be_float64():
    with pytest.raises(ValueError, match="float64"):
        relative_error(REFERENCE.float(), REFERENCE.float(), "float32", "x")


@pytest.mark.parametrize("shape", [(1, 1), (500, 2, 2), (500, 3, 3), (200, 200)])
def test_reference_inverse_agrees_with_lapack(run, shape):
    matrices = run.invertible(*shape)
    assert relative_error(torch.inverse(matrices), inverse_by_iteration(matrices), "float64", "x") < 1e-14
