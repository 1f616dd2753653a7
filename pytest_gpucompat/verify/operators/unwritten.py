"""Find memory that a kernel leaves unwritten, or that is read before it is written.

A reused block of memory may hold the right answer by chance. So a call that matched is made once more, in memory
that is full of NaN.
"""

from __future__ import annotations

import contextlib
import math
import weakref
from typing import Any, Iterator, Sequence

import torch
from torch import Tensor

from . import products, reductions
from .calls import OperatorCall, invoke, map_tensors, tensors_in
from .judgements import FaultKind, Mismatched
from .rounding import inexact, unit

# A larger result is not made twice. It is unlikely to find its own values in a reused block.
MOST_BYTES = 256 << 20
# In every floating-point type, these bytes are a NaN.
_POISON = 0xFF
_HOST_COPIES = 16
# To align a block, glibc looks for a free one that is somewhat larger, and so passes over one of the exact size.
_ROOM_TO_ALIGN = 128

# By storage: the layout of the part that its kernel does not write by design, and the bytes that were there
_left_unwritten: weakref.WeakKeyDictionary[Any, tuple[tuple[Any, ...], Tensor]] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def poisoned_memory(outputs: Sequence[Tensor]) -> Iterator[None]:
    """Have the allocator hand out NaN for tensors like these. Drop them before leaving, so that it can be wiped."""
    sizes = []
    for tensor in outputs:
        size = tensor.untyped_storage().nbytes()
        sizes += [(each, tensor.device) for each in ([size] if tensor.is_cuda else _host_block_sizes(size))]

    def fill_free_blocks(byte: int) -> None:
        blocks = [torch.full([size], byte, dtype=torch.uint8, device=device) for size, device in sizes]
        del blocks

    fill_free_blocks(_POISON)
    try:
        yield
    finally:
        fill_free_blocks(0)


def _host_block_sizes(size: int) -> list[int]:
    """Return the blocks to poison for a result on the host, whose allocator is less predictable than a GPU's."""
    copies = min(_HOST_COPIES, MOST_BYTES // 16 // max(size, 1))
    return [size, size + _ROOM_TO_ALIGN] * copies or [size]


def poisoned_like(tensor: Tensor) -> Tensor:
    """Return a tensor for `out=` with this one's layout, and full of NaN."""
    poisoned = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
    poisoned.untyped_storage().fill_(1 if tensor.dtype == torch.bool else _POISON)
    return poisoned


def are_alike(again: Sequence[Tensor], first: Sequence[Tensor]) -> bool:
    """Tell whether two results of one call differ by no more than the order of additions explains."""
    for position, (one, other) in enumerate(zip(again, first)):
        is_workspace = position > 0 and not inexact(one.dtype) and (one.numel() <= 2 or one.dtype == torch.uint8)
        if is_workspace or not one.numel() or torch.equal(one, other):
            continue
        if not one.is_floating_point() or one.element_size() == 1:
            return False
        if not (one - other).abs_().amax() <= 16 * unit(one.dtype) * max(-other.amin(), other.amax()):
            return False
    return True


def note_unwritten(call: OperatorCall) -> None:
    """Remember the rows or columns after a grouped product's last offset, which it does not write."""
    if call.name not in ("_grouped_mm", "_scaled_grouped_mm") or call["offs"] is None or call.result.dim() != 2:
        return
    dim = 0 if call["self"].dim() == 2 else 1
    end = int(call["offs"][-1])
    rest = call.result.narrow(dim, end, call.result.shape[dim] - end)
    if 0 < rest.nbytes <= MOST_BYTES:
        layout = rest.dtype, rest.storage_offset(), rest.shape, rest.stride()
        _left_unwritten[rest.untyped_storage()] = layout, _bytes_of(rest)


def read_of_unwritten(call: OperatorCall) -> Mismatched | None:
    """Tell whether all of a product's or a sum's result depends on memory that was left unwritten."""
    is_a_sum = call.name in products.RULES or call.name in reductions.ARITHMETIC_RULES
    if not _left_unwritten or not is_a_sum or call.written or not isinstance(call.result, Tensor):
        return None
    if not call.result.numel() or not any(map(_holds_unwritten, tensors_in(call.arguments))):
        return None

    def result_with(number: float) -> Tensor:
        result: Tensor = invoke(call.op, map_tensors(lambda tensor: _filled(tensor, number), call.arguments))
        return result

    clean = result_with(0.0)
    if not result_with(math.nan).isnan().all() or clean.isnan().any() or torch.equal(clean, result_with(1.0)):
        return None
    first, count = (0,) * clean.dim(), clean.numel()
    name, expected = "with NaN in the unwritten memory, result", clean[first].item()
    return Mismatched(name, first, math.nan, expected, math.nan, 0.0, count, count, kind=FaultKind.READS_UNWRITTEN)


def unwritten_momentum(call: OperatorCall) -> Mismatched | None:
    """Find the momentum that fused SGD leaves unwritten if its first step is skipped. The next step reads it."""
    if call.name != "_fused_sgd" or not call["is_first_step"] or call["found_inf"] is None or not call["found_inf"]:
        return None
    for position, momentum in enumerate(call.written["momentum_buffer_list"]):
        places = momentum.nonzero()
        if len(places):
            index = tuple(places[0].tolist())
            name, value = f"momentum_buffer_list[{position}]", float(momentum[index])
            counts = len(places), momentum.numel()
            return Mismatched(name, index, value, 0.0, abs(value), 0.0, *counts, kind=FaultKind.UNWRITTEN_MOMENTUM)
    return None


def _holds_unwritten(tensor: Tensor) -> bool:
    if tensor.layout != torch.strided or tensor.is_inference() or tensor._version:
        return False
    if tensor.untyped_storage() not in _left_unwritten:
        return False
    layout, garbage = _left_unwritten[tensor.untyped_storage()]
    return bool(torch.equal(_bytes_of(_view(tensor.untyped_storage(), *layout)), garbage))


def _filled(tensor: Tensor, number: float) -> Tensor:
    """Return a copy with a number in the unwritten places, or the tensor itself if it has none."""
    if not _holds_unwritten(tensor):
        return tensor
    storage = tensor.untyped_storage().clone()
    _view(storage, *_left_unwritten[tensor.untyped_storage()][0]).fill_(number)
    return _view(storage, tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride())


def _view(storage: Any, dtype: torch.dtype, offset: int, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(torch.uint8).to("cpu", copy=True)
