"""Whether a device's memory keeps what is written to it."""

from __future__ import annotations

from ..api import Run, check

_MOST_PATTERN_BYTES = 2 << 30
_PATTERNS = (0x55555555, 0x2AAAAAAA, 0, -1)


@check("memory_pattern", level="full", gpu_memory=_MOST_PATTERN_BYTES / 2**30 + 0.3)
def memory_pattern(run: Run) -> None:
    """Each word holds its own address mixed with a pattern, which shows stuck bits and aliased rows."""
    import torch

    size, step = 32 << 20, 1 << 22
    if run.on_gpu:
        free = torch.cuda.mem_get_info()[0] if hasattr(torch.cuda, "mem_get_info") else 1 << 30
        size = max(size, min(_MOST_PATTERN_BYTES, free // 2))
    memory = torch.empty((size // 4 // step, step), dtype=torch.int32, device=run.device)
    offsets = torch.arange(step, dtype=torch.int32, device=run.device)
    run.record(bytes=memory.numel() * 4)
    for pattern in _PATTERNS:
        for index, block in enumerate(memory):
            block.copy_((offsets + index * step) ^ pattern)
        bad = sum(((block ^ pattern) - index * step != offsets).sum() for index, block in enumerate(memory))
        if int(bad):
            run.fail(f"{int(bad)} words of memory did not keep the pattern {pattern & 0xFFFFFFFF:#010x}")
        # The device judged itself above, so the host reads a sample too.
        addresses = torch.arange(len(memory))[:, None] * step + torch.arange(0, step, 4099)
        run.verify(memory[:, ::4099], addresses ^ pattern, "a sample of the memory")
