"""Judging a kernel's output against its reference."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from ..model.findings import CheckFailed, Finding

if TYPE_CHECKING:
    from torch import Tensor

# Limits on ‖out - ref‖ / ‖ref‖; docs/measurements.md has the errors of healthy GPUs that they come from.
TOLERANCES = {
    "exact": 0.0,
    "float64": 1e-11,
    "float32": 2e-5,
    "tf32": 4e-3,
    "float16": 4e-3,
    "bfloat16": 2.5e-2,
    "statistical": 1e-2,
}
# A norm hides one bad element among millions, so each element has a limit too.
_ELEMENT_FACTOR = 4
# From here on, float64 cannot tell neighbouring integers apart.
_LARGEST_EXACT_INTEGER = 2**53


def forced_precision(precision: str) -> str:
    """Return the precision that a GPU really computes in: a variable can force TF32 in place of float32."""
    # NGC images set the first of these.
    overrides = (os.environ.get("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"), os.environ.get("NVIDIA_TF32_OVERRIDE"))
    if precision == "float32" and "1" in overrides:
        return "tf32"
    return precision


def as_tensor(values: object) -> Tensor:
    """Convert a numpy array, a number or a list to a CPU tensor that loses no digit. A tensor is returned as it is."""
    import torch

    if isinstance(values, torch.Tensor):
        return values
    if hasattr(values, "__array__"):
        import numpy

        array = numpy.asarray(values)
        # A copy, since torch takes no negative stride or foreign byte order, and old torch no wide unsigned type.
        dtype = "int64" if array.dtype.name in ("uint16", "uint32") else array.dtype.name
        return torch.from_numpy(numpy.array(array, dtype, order="C"))
    guess = torch.tensor(values, device="cpu")
    if guess.is_complex():
        return torch.tensor(values, dtype=torch.complex128, device="cpu")
    if guess.is_floating_point():
        return torch.tensor(values, dtype=torch.float64, device="cpu")
    return guess


def dtype_name(tensor: Tensor) -> str:
    """Return a tensor's dtype without the module's name, as in "float32"."""
    return str(tensor.dtype).rpartition(".")[2]


def precision_of(tensor: Tensor) -> str:
    """Return the key in `TOLERANCES` for a tensor's dtype."""
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return "exact"
    name = dtype_name(tensor)
    return {"complex64": "float32", "complex128": "float64"}.get(name, name)


def relative_error(actual: Tensor, reference: Tensor, precision: str, what: str) -> float:
    """Return the error of `actual` against `reference`. Raises CheckFailed if it is above the tolerance."""
    import torch

    if precision not in TOLERANCES:
        raise ValueError(f"no tolerance for {precision!r}; pass precision= one of {', '.join(TOLERANCES)}")
    if reference.device.type != "cpu" or precision_of(reference) not in ("float64", "exact"):
        raise ValueError(
            f"{what}: the reference must be float64 on the CPU, not {reference.dtype} on {reference.device}"
        )
    if actual.shape != reference.shape:
        raise wrong_result(f"{what} has shape {tuple(actual.shape)}, expected {tuple(reference.shape)}")
    wide = torch.complex128 if reference.is_complex() or actual.is_complex() else torch.float64
    got = actual.detach().cpu().to(wide).flatten()
    want = reference.detach().to(wide).flatten()
    if not (want.numel() and torch.isfinite(want).all() and (want != 0).any()):
        raise CheckFailed(f"{what}: the reference is empty, all zero or not finite, so a match would prove nothing")
    not_finite = int((~torch.isfinite(got)).sum())
    if not_finite:
        raise wrong_result(f"{what}: {not_finite} of {got.numel()} values are NaN or infinite")

    scale = want.abs().max()
    has_integers = "exact" in (precision_of(actual), precision_of(reference))
    if precision == "exact" and has_integers and (scale >= _LARGEST_EXACT_INTEGER or not torch.equal(got, want)):
        _compare_integers(actual, reference, what)
    difference = (got - want).abs() / scale
    error = float(difference.norm() / (want.abs() / scale).norm())
    tolerance = TOLERANCES[precision]
    if not error <= tolerance:
        raise wrong_result(f"{what}: relative error {error:.2g}, above the {precision} limit of {tolerance:g}")
    if difference.max() > tolerance * _ELEMENT_FACTOR:
        worst = int(difference.argmax())
        raise wrong_result(f"{what}: element {worst} is {got[worst].item():.6g}, expected {want[worst].item():.6g}")
    return error


def _compare_integers(actual: Tensor, reference: Tensor, what: str) -> None:
    """Compare each element in Python, which is exact for an integer of any size, even against a float."""
    pairs = zip(actual.detach().cpu().flatten().tolist(), reference.detach().flatten().tolist())
    for index, (got, want) in enumerate(pairs):
        if got != want:
            raise wrong_result(f"{what}: element {index} is {got}, expected {want}")


def wrong_result(message: str) -> CheckFailed:
    """Make the error for a kernel that gave wrong numbers."""
    return CheckFailed(message, [Finding("wrong-result", evidence=[message])])
