"""The twin of a tensor: the same values, computed in float64, with or without the noise of correct kernels.

A twin hangs on the tensor's storage, so that views share it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Sequence

import torch
from torch import Tensor

from ..operators.rounding import inexact, underflow, unit, wide, working_unit

_ATTRIBUTE = "_gpucompat_twin"
_PARTS = {torch.complex32: torch.float16, torch.complex64: torch.float32, torch.complex128: torch.float64}

# The size of the noise, in units of one rounding. The root mean square is then three times that of real rounding.
_NARROW_UNITS = 2.5
# Generated code uses approximate instructions for float32 division, roots and exponentials.
_WIDE_UNITS = 32
# Winograd and FFT convolutions lose this much in float32.
_CONVOLUTION_ERROR = 1e-4


@dataclass
class Twin:
    """What is known of a storage that a reference has written. A storage without one holds exact inputs."""

    # One number for each of the storage's. None where the storage's own are exact.
    flat: Tensor | None = None
    # The type of the storage's numbers
    dtype: torch.dtype | None = None
    # The coarsest rounding on the way to these values
    unit: float = 0.0
    # Compiled code may rightly have other values here, as after a random draw.
    is_unknown: bool = False
    # The graph's node that wrote here last
    node: str = ""


def twin_of(tensor: Tensor) -> Twin | None:
    return getattr(tensor.untyped_storage(), _ATTRIBUTE, None)


def ensure_twin(tensor: Tensor) -> Twin:
    twin = twin_of(tensor)
    if twin is None:
        twin = Twin()
        setattr(tensor.untyped_storage(), _ATTRIBUTE, twin)
    return twin


def is_unknown(tensor: Tensor) -> bool:
    """Tell whether a tensor cannot be judged. Bits that are read as another type can, if nothing was rounded."""
    twin = twin_of(tensor)
    if twin is None:
        return False
    if twin.is_unknown or twin.flat is None or twin.dtype == _number_type(tensor):
        return twin.is_unknown
    return not torch.equal(_numbers(tensor, twin.dtype).to(twin.flat.dtype), twin.flat)


def precise(tensor: Tensor) -> Tensor:
    """Return the most precise values that there are of a tensor. They are not a copy."""
    twin = twin_of(tensor)
    if twin is None or twin.flat is None or not _fits(twin, tensor):
        return tensor
    return _view(twin.flat, tensor)


def widened(tensor: Tensor) -> Tensor:
    return precise(tensor).to(wide(tensor.dtype))


def rounded_again(tensor: Tensor) -> Tensor:
    """Return a copy of the precise values, in the tensor's own type and layout."""
    twin = twin_of(tensor)
    if twin is None or twin.flat is None or not _fits(twin, tensor):
        return _view(_numbers(tensor).clone(), tensor)
    return _view(twin.flat.to(_number_type(tensor), copy=True), tensor)


def rounded_together(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Like `rounded_again`, with copies that share their memory as the tensors do."""
    by_storage: dict[int, Tensor] = {}
    copies = []
    for tensor in tensors:
        storage = id(tensor.untyped_storage())
        if storage not in by_storage:
            by_storage[storage] = rounded_again(tensor)
        copies.append(_view(_numbers(by_storage[storage]).view(_number_type(tensor)), tensor))
    return copies


def store(tensor: Tensor, values: Tensor) -> None:
    """Set the precise values of a tensor. Those of a 16-bit tensor are kept in float32, to spare memory."""
    twin = ensure_twin(tensor)
    if twin.flat is None or not _fits(twin, tensor):
        dtype = twin.dtype = _number_type(tensor)
        if inexact(dtype):
            dtype = torch.float32 if dtype.itemsize < 4 else torch.float64
        twin.flat = _numbers(tensor).to(dtype, copy=True)
    target = _view(twin.flat, tensor)
    without_repeats(target, tensor).copy_(without_repeats(values, tensor))


def without_repeats(values: Tensor, layout: Tensor) -> Tensor:
    """Leave out the elements that `layout` has only through `expand`, since they cannot be written twice."""
    for dim, stride in enumerate(layout.stride()):
        if stride == 0 and values.shape[dim] > 1:
            values = values.narrow(dim, 0, 1)
    return values


def fills_its_storage(tensor: Tensor) -> bool:
    return without_repeats(tensor, tensor).numel() * tensor.element_size() >= tensor.untyped_storage().nbytes()


class RoundingNoise:
    """Random errors a few times as large as those of correct kernels. They show how far a right result may stray.

    Each instance is for one run. Runs 0 and 1, 2 and 3 and so on have opposite errors, so one of each pair tips a tie.
    """

    def __init__(self, run: int) -> None:
        self._seed = run // 2
        self._sign = -1 if run % 2 else 1
        self._generators: dict[torch.device, torch.Generator] = {}

    def of_rounding(self, values: Tensor, dtype: torch.dtype, rounding: float, spare_exact: bool) -> Tensor:
        """Disturb a result. With `spare_exact`, values that `dtype` holds exactly stay as they are."""
        if not inexact(dtype):
            return values
        size = rounding * (_NARROW_UNITS if rounding > unit(torch.float32) else _WIDE_UNITS)
        errors = self._draw(values) * (values.abs() * size + underflow(dtype))
        is_spared = ~values.isfinite() | (values == 0)
        if spare_exact:
            is_spared |= values == values.to(dtype).to(values.dtype)
        return torch.where(is_spared, values, values + errors)

    def of_terms(self, values: Tensor, size: float) -> Tensor:
        """Disturb the terms of a sum, which may cancel. Whole numbers add up exactly."""
        if not values.is_floating_point():
            return values * (1 + self._draw(values) * size) if values.is_complex() else values
        return torch.where(values == values.round(), values, values * (1 + self._draw(values) * size))

    def of_a_kernel(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        """Disturb the result of a kernel that rounds on the way, such as fused attention."""
        if not values.is_floating_point() or not values.numel():
            return values
        typical = values.nan_to_num(0.0, 0.0, 0.0).square().mean().sqrt()
        return values + self._draw(values) * typical * unit(dtype) * _NARROW_UNITS

    def _draw(self, values: Tensor) -> Tensor:
        device = values.device
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(self._seed)
        draws = torch.empty(values.shape, dtype=torch.float32, device=device)
        return draws.uniform_(-1, 1, generator=self._generators[device]).mul_(self._sign).double()


def error_of_sum(name: str, inputs: Sequence[Tensor], result: Tensor) -> float:
    """Estimate the relative error of each term of a sum, from how many terms there may be."""
    terms = 1
    for tensor in inputs:
        terms = max(terms, tensor.numel() // max(result.numel(), 1), *tensor.shape)
    dtypes = [tensor.dtype for tensor in [*inputs, result] if inexact(tensor.dtype)]
    step = max(map(working_unit, dtypes), default=0.0)
    error = step * (_WIDE_UNITS + 4 * math.sqrt(terms))
    if "conv" in name and step >= unit(torch.float32):
        return max(error, _CONVOLUTION_ERROR)
    return error


def _number_type(tensor: Tensor) -> torch.dtype:
    return _PARTS.get(tensor.dtype, tensor.dtype)


def _fits(twin: Twin, tensor: Tensor) -> bool:
    dtype = _number_type(tensor)
    if twin.flat is None or twin.dtype != dtype:
        return False
    return twin.flat.numel() == tensor.untyped_storage().nbytes() // dtype.itemsize


def _numbers(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Return all of a tensor's storage, as real numbers of its own type or of `dtype`."""
    return torch.empty(0, dtype=dtype or _number_type(tensor), device=tensor.device).set_(tensor.untyped_storage())


def _view(flat: Tensor, tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        flat = torch.view_as_complex(flat[: flat.numel() // 2 * 2].view(-1, 2))
    view = flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    if tensor.is_conj():
        view = view.conj()
    return torch._neg_view(view) if tensor.is_neg() else view
