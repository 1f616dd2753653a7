"""A context, copies to and from it, and its memory."""

from __future__ import annotations

from ..api.comparing import wrong_result
from ..api.declaring import check
from ..api.run import Run

_MOST_PATTERN_BYTES = 2 << 30
_PATTERNS = (0x55555555, 0x2AAAAAAA, 0, -1)


@check("context", params={"copy": ["pageable", "pinned", "streams"]}, devices=["cuda"], group="core")
def context(run: Run, copy: str) -> None:
    import torch

    values = run.randn(1 << 16)
    host = values.float()
    if copy == "pageable":
        run.verify(host.to(run.device).clone(), values, precision="exact")
        return
    stream = torch.cuda.Stream() if copy == "streams" else torch.cuda.current_stream()
    back = torch.zeros_like(host).pin_memory()
    with torch.cuda.stream(stream):
        doubled = host.pin_memory().to(run.device, non_blocking=True) * 2
    torch.cuda.current_stream().wait_stream(stream)
    back.copy_(doubled, non_blocking=True)
    torch.cuda.synchronize()
    run.verify(doubled, values * 2, "the copy to the GPU", precision="exact")
    run.verify(back.to(run.device), values * 2, "the copy to pinned memory", precision="exact")


@check("peer_copy", requires=["gpus>=2"], devices=["cuda"], level="full")
def peer_copy(run: Run) -> None:
    """Each GPU receives from every other. Broken PCIe peer access loses data without an error."""
    import torch

    for index in range(torch.cuda.device_count()):
        if f"cuda:{index}" != run.device:
            values = run.randn(1 << 20)
            received = values.float().to(f"cuda:{index}").to(run.device)
            run.verify(received, values, f"the copy from cuda:{index}", precision="exact")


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
    run.details["bytes"] = memory.numel() * 4
    for pattern in _PATTERNS:
        for index, block in enumerate(memory):
            block.copy_((offsets + index * step) ^ pattern)
        bad = sum(((block ^ pattern) - index * step != offsets).sum() for index, block in enumerate(memory))
        if int(bad):
            raise wrong_result(f"{int(bad)} words of memory did not keep the pattern {pattern & 0xFFFFFFFF:#010x}")
        # The device judged itself above, so the host reads a sample too.
        addresses = torch.arange(len(memory))[:, None] * step + torch.arange(0, step, 4099)
        run.verify(memory[:, ::4099], addresses ^ pattern, "a sample of the memory")
