"""The compiled operators of torchvision."""

from __future__ import annotations

from ..api import Run, check


@check("torchvision", params={"operator": ["nms", "roi_align"]}, requires=["torchvision"], imports=["torchvision"])
def torchvision(run: Run, operator: str) -> None:
    """Verify non-maximum suppression or RoIAlign."""
    import torch

    run.load("torchvision")
    # torch.ops, because the Python wrappers can fall back to plain torch.
    compiled = torch.ops.torchvision
    if operator == "nms":
        # Unit squares in a row, in overlapping pairs: the better of each pair stays.
        left = torch.arange(32.0).repeat_interleave(2) * 3 + torch.tensor([0.0, 0.1]).repeat(32)
        boxes, scores = torch.stack([left, left * 0, left + 1, left * 0 + 1], 1), run.randn(64)
        winners = scores.view(32, 2).argmax(1) + torch.arange(32) * 2
        run.verify(
            compiled.nms(run.put(boxes), run.put(scores), 0.5),
            winners[scores[winners].argsort(descending=True)],
        )
    else:
        # A region on pixel borders, sampled at pixel centres, is an average pooling.
        image, region = run.randn(1, 4, 16, 16), torch.tensor([[0.0, 4, 4, 12, 12]])
        pooled = compiled.roi_align(run.put(image), run.put(region), 1.0, 4, 4, 2, True)
        run.verify(pooled, image[..., 4:12, 4:12].reshape(1, 4, 4, 2, 4, 2).mean((3, 5)))
