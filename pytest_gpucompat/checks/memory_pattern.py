"""Whether a device's memory keeps what is written to it."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

from ..api import Run, check

if TYPE_CHECKING:
    from torch import Tensor

_MIB = 1 << 20
_PATTERNS = (0x55555555, 0x2AAAAAAA, 0, -1)
# Where the memory is the host's too.
_MODEST_BYTES = 2048 * _MIB
# What the run's own contexts and a desktop may hold on a GPU that still counts as unshared.
_HELD_BY_FEW = 3072 * _MIB


@check("memory_pattern", level="full", group="speed", gpu_memory=1.1)
def memory_pattern(run: Run) -> None:
    """Fill memory with each word's own address mixed with a pattern, which shows stuck bits and aliased rows."""
    import torch

    with run.alone() if run.on_gpu else contextlib.nullcontext():
        size = _bytes_to_test(run)
        words = (256 if size > _MODEST_BYTES else 16) * _MIB // 4
        offsets = torch.arange(words, dtype=torch.int32, device=run.device)
        blocks = _allocate(run, size // 4 // words, words)
        run.record(bytes=len(blocks) * words * 4)
        for pattern in _PATTERNS:
            _test(run, blocks, offsets, pattern)
        del blocks
        if run.on_gpu:
            torch.cuda.empty_cache()


def _bytes_to_test(run: Run) -> int:
    """Choose most of the free memory. Another program that holds memory on the GPU is left more room to grow."""
    import torch

    if not run.on_gpu:
        return 32 * _MIB
    if not hasattr(torch.cuda, "mem_get_info"):
        return 512 * _MIB
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    run.record(free_bytes=free)
    if torch.cuda.get_device_properties(run.device).is_integrated:
        size = min(_MODEST_BYTES, free // 2)
    elif total - free > _HELD_BY_FEW:
        size = free * 0.6
    else:
        size = max(free * 0.6, min(free * 0.9, free - 1024 * _MIB))
    return int(max(32 * _MIB, size))


def _allocate(run: Run, count: int, words: int) -> list[Tensor]:
    import torch

    blocks = [torch.empty(words, dtype=torch.int32, device=run.device)]
    try:
        while len(blocks) < count:
            blocks.append(torch.empty_like(blocks[0]))
    except RuntimeError as error:
        if "out of memory" not in str(error):
            raise
        del blocks[max(1, len(blocks) - 4) :]  # A quota, or a newcomer. The test itself needs some room.
    return blocks


def _test(run: Run, blocks: list[Tensor], offsets: Tensor, pattern: int) -> None:
    import torch

    # A block's address, with the bits that a word cannot hold folded into its lowest ones.
    addresses = torch.arange(len(blocks)) * len(offsets)
    keys = ((addresses ^ (addresses >> 32)) ^ pattern).int()
    for block, key in zip(blocks, keys.tolist()):
        torch.bitwise_xor(offsets, key, out=block)
    stride = len(offsets) // 1024 + 3
    sample = torch.stack([block[::stride] for block in blocks])
    spoilt = [block.bitwise_xor_(offsets).ne(key).any() for block, key in zip(blocks, keys.tolist())]
    bad = 0
    for index in torch.stack(spoilt).nonzero().flatten().tolist():
        bad += int(blocks[index].ne(int(keys[index])).sum())
    if bad:
        run.fail(f"{bad} words of memory did not keep the pattern {pattern & 0xFFFFFFFF:#010x}")
    # The device judged itself above, so the host reads a sample too.
    run.verify(
        sample, keys[:, None] ^ torch.arange(0, len(offsets), stride, dtype=torch.int32), "a sample of the memory"
    )
