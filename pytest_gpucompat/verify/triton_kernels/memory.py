"""Pointers, and the memory that one program of a kernel sees. The user's tensors are only ever read."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Callable, Sequence

import torch
import triton.language as tl
from torch import Tensor

from ..operators.calls import as_bytes
from ..operators.judgements import CannotVerify
from .arithmetic import binary, select, without_overflow
from .blocks import UNPREDICTABLE, Block, as_block, cast, from_stored, torch_type, unknown, unknown_where

OUT_OF_BOUNDS = "a Triton kernel that writes outside the tensors it was given"
# A buffer up to this size is copied to the host when it is first used. A larger one is read piece by piece.
MOST_COPIED_BYTES = 32 << 20


class OffsetOverflow(Exception):
    """An offset that would have been inside its tensor did not fit into its integer type."""

    def __init__(self, buffer: Buffer, meant: int, actual: int) -> None:
        super().__init__(f"the offset {meant:,} into {buffer.name} overflows 32 bits and becomes {actual:,}")


class Buffer:
    """The whole storage behind a pointer argument, as elements of one type. Make it before the launch."""

    def __init__(self, name: str, storage: Any, dtype: Any) -> None:
        self.name = name
        self.storage = storage
        self.dtype = dtype
        self.size = storage.nbytes() // self.element_bytes
        # The storage as it was when it was first used, if it is small enough
        self.copy: Any = None

    @property
    def element_bytes(self) -> int:
        return max(self.dtype.primitive_bitwidth // 8, 1)

    def keep_copy(self) -> None:
        if self.copy is None and self.storage.nbytes() <= MOST_COPIED_BYTES:
            self.copy = as_bytes(self.storage).to("cpu", copy=True).untyped_storage()

    def read(self, indexes: Tensor) -> Block:
        self.keep_copy()
        return self.read_from(self.storage if self.copy is None else self.copy, indexes)

    def read_from(self, storage: Any, indexes: Tensor) -> Block:
        """Read elements of this buffer, or of a copy of it."""
        bits = getattr(torch, f"int{8 * self.element_bytes}")
        elements = torch.empty(0, dtype=bits, device=storage.device).set_(storage, 0, (self.size,))
        stored = elements[indexes.to(storage.device)].cpu()
        return from_stored(stored.view(torch_type(self.dtype)), self.dtype)


@dataclass
class Pointer:
    """One address, or a block of them."""

    buffer: Buffer
    # In elements from the start of the buffer, as int64
    offsets: Block

    @property
    def dtype(self) -> Any:
        return tl.pointer_type(self.buffer.dtype)

    type = dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.offsets.shape

    def moved(self, name: str, distance: Any) -> Pointer:
        """`name` is "add" or "sub"."""
        return Pointer(self.buffer, binary(name, self.offsets, cast(as_block(distance), tl.int64)))

    def rearranged(self, move: Callable[[Tensor], Tensor]) -> Pointer:
        return Pointer(self.buffer, self.offsets.rearranged(move))


@dataclass
class Window:
    """A block pointer or a tensor descriptor: a block of a strided array."""

    base: Pointer
    shape: Sequence[Any]
    strides: Sequence[Any]
    block_shape: Sequence[int]
    offsets: Sequence[Any] = ()
    # What a descriptor reads beyond the array's edges
    padding: str = "zero"

    @property
    def dtype(self) -> Any:
        """A descriptor has the type of its elements. A block pointer's points to a block of them."""
        if not self.offsets:
            return self.base.buffer.dtype
        return tl.pointer_type(tl.block_type(self.base.buffer.dtype, list(self.block_shape)))

    type = dtype

    def advanced(self, offsets: Sequence[Any]) -> Window:
        return replace(self, offsets=[binary("add", *pair) for pair in zip(self.offsets, offsets)])

    def addresses(self, checked_axes: Sequence[int]) -> tuple[Pointer, Block]:
        """Return a pointer to each element, and a mask of those that are inside the array along these axes."""
        pointer, mask = self.base, as_block(True)
        for axis, size in enumerate(self.block_shape):
            along_axis = [size if other == axis else 1 for other in range(len(self.block_shape))]
            steps = Block(torch.arange(int(size), device="cpu").view(along_axis), tl.int64)
            positions = binary("add", steps, self.offsets[axis])
            pointer = pointer.moved("add", binary("mul", positions, self.strides[axis]))
            if axis in checked_axes:
                inside = binary("and_", binary("ge", positions, 0), binary("lt", positions, self.shape[axis]))
                mask = binary("and_", mask, inside)
        return pointer, mask


@dataclass
class Write:
    """One store, or one atomic addition, with its indexes in rising order."""

    buffer: Buffer
    indexes: Tensor
    block: Block
    # The line of the kernel's source, as "file:number"
    line: str
    is_addition: bool = False
    # Its addresses were read from memory, as in a scatter, so that any other program may have the same.
    is_scattered: bool = False


@dataclass
class ProgramMemory:
    """The loads and stores of one program. It sees memory as it was before the launch, with its own stores on top."""

    has_read_outside: bool = False
    writes: list[Write] = field(default_factory=list)
    reads: list[tuple[Buffer, Tensor]] = field(default_factory=list)

    def load(self, pointer: Pointer, mask: Any, other: Any) -> Block:
        buffer = pointer.buffer
        offsets, chooser, is_active = _lanes(pointer, mask)
        is_inside = (offsets.values >= 0) & (offsets.values < buffer.size)
        block = unknown(offsets.shape, buffer.dtype)
        self.has_read_outside = self.has_read_outside or bool((is_active & ~is_inside | (offsets.slack > 0)).any())
        if (is_inside & is_active).any():
            wanted = offsets.values[is_inside & is_active]
            self.reads.append((buffer, wanted))
            indexes = torch.where(is_inside & is_active, offsets.values, wanted[0])
            block = self._with_own_stores(buffer, indexes, buffer.read(indexes))
            is_unknown = ~is_inside if chooser.is_certain else ~is_inside | ~is_active
            is_unknown = is_unknown & (is_active | (chooser.slack > 0)) | (offsets.slack > 0)
            if is_unknown.any():
                block.error = unknown_where(is_unknown, block.slack)
        if mask is None:
            return block
        # The language leaves masked elements open without `other`. The compiler gives zeros, and kernels rely on it.
        return select(chooser, block, cast(as_block(0 if other is None else other), buffer.dtype))

    def _with_own_stores(self, buffer: Buffer, indexes: Tensor, block: Block) -> Block:
        writes = [write for write in self.writes if write.buffer is buffer]
        if not writes:
            return block
        lowest, highest = int(indexes.min()), int(indexes.max())
        for write in writes:
            if write.indexes[0] > highest or write.indexes[-1] < lowest:
                continue
            places = torch.searchsorted(write.indexes, indexes.contiguous()).clamp_(max=len(write.indexes) - 1)
            is_written = Block((write.indexes[places] == indexes).long(), tl.int1)
            stored = unknown((), buffer.dtype) if write.is_addition else _taken(write.block, places)
            block = select(is_written, stored, block)
        return block

    def store(self, pointer: Pointer, value: Any, mask: Any, line: str, is_addition: bool = False) -> None:
        buffer = pointer.buffer
        offsets, chooser, is_active = _lanes(pointer, mask)
        block = cast(as_block(value), buffer.dtype).rearranged(lambda tensor: tensor.expand(offsets.shape))
        if not chooser.is_certain:
            block = replace(block, error=unknown_where(chooser.slack > 0, block.slack))
            is_active = is_active | (chooser.slack > 0)
        if offsets.error is not None and offsets.error[is_active].any():
            raise CannotVerify(UNPREDICTABLE)
        indexes, order = offsets.values[is_active].sort()
        if not len(indexes):
            return
        if indexes[0] < 0 or indexes[-1] >= buffer.size:
            raise CannotVerify(OUT_OF_BOUNDS)
        block = block.rearranged(lambda tensor: tensor[is_active][order])
        repeats = indexes[1:] == indexes[:-1]
        if not is_addition and repeats.any():  # Which of them wins is not defined.
            block.error = unknown_where(torch.isin(indexes, indexes[1:][repeats]), block.slack)
        buffer.keep_copy()
        is_scattered = offsets.is_loaded or chooser.is_loaded
        self.writes.append(Write(buffer, indexes, block, line, is_addition, is_scattered))


def _taken(block: Block, places: Tensor) -> Block:
    return block.rearranged(lambda tensor: tensor[places])


def _lanes(pointer: Pointer, mask: Any) -> tuple[Block, Block, Tensor]:
    """Return the offsets and the mask in one shape, and the mask as booleans. Raise if an offset in use overflowed."""
    chooser = cast(as_block(True if mask is None else mask), tl.int1)
    shape = torch.broadcast_tensors(pointer.offsets.values, chooser.values)[0].shape
    offsets = pointer.offsets.rearranged(lambda tensor: tensor.expand(shape))
    chooser = chooser.rearranged(lambda tensor: tensor.expand(shape))
    is_active = chooser.values.bool()
    if offsets.unwrapped is not None:
        meant = without_overflow(offsets)
        is_certain = (offsets.slack + chooser.slack) == 0
        overflowed = is_active & is_certain & (meant != offsets.values) & (meant >= 0) & (meant < pointer.buffer.size)
        if overflowed.any():
            raise OffsetOverflow(pointer.buffer, int(meant[overflowed][0]), int(offsets.values[overflowed][0]))
    return offsets, chooser, is_active


def merged(writes: Sequence[Write]) -> tuple[Tensor, Block]:
    """Return the indexes and the values of several writes to one buffer, one after another."""
    indexes = torch.cat([write.indexes for write in writes])
    values = torch.cat([write.block.values for write in writes])
    error = torch.cat([write.block.slack for write in writes])
    return indexes, Block(values, writes[0].buffer.dtype, error)
