"""The twin of a tensor: the same values, computed in float64. It hangs on the storage, so that views share it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

import torch
from torch import Tensor

from ..operators.rounding import inexact, wide

_ATTRIBUTE = "_gpucompat_twin"
_PARTS = {torch.complex32: torch.float16, torch.complex64: torch.float32, torch.complex128: torch.float64}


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
