"""The compiled operators of torchvision, torchaudio and CuPy."""

from __future__ import annotations

from ..api.declaring import check
from ..api.run import Run


@check("torchvision", params={"operator": ["nms", "roi_align"]}, requires=["torchvision"])
def torchvision(run: Run, operator: str) -> None:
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


@check("torchaudio", requires=["torchaudio>=0.10"])
def torchaudio(run: Run) -> None:
    """The RNN-T loss has no fallback in Python. With one label and two frames there are two paths to sum."""
    import torch

    functional = run.load("torchaudio.functional")
    if not hasattr(functional, "rnnt_loss"):
        run.skip("this torchaudio has no compiled RNN-T loss", optional=True)
    logits = run.randn(8, 2, 2, 5)
    labels, frames, lengths = (
        run.put(torch.full(shape, value), "int32") for shape, value in (((8, 1), 3), ((8,), 2), ((8,), 1))
    )
    loss = functional.rnnt_loss(run.put(logits), labels, frames, lengths, blank=0, reduction="none")
    blank, label = logits.log_softmax(-1)[..., 0], logits.log_softmax(-1)[..., 3]
    early, late = label[:, 0, 0] + blank[:, 0, 1], blank[:, 0, 0] + label[:, 1, 0]
    run.verify(loss, -(torch.logaddexp(early, late) + blank[:, 1, 1]))


@check("cupy", params={"operator": ["elementwise", "matmul"]}, requires=["cupy"], devices=["cuda"])
def cupy(run: Run, operator: str) -> None:
    import torch

    cupy = run.load("cupy")
    left, right = run.randn(64, 64), run.randn(64, 64)
    with cupy.cuda.Device(torch.device(run.device).index):
        x, y = cupy.asarray(run.put(left)), cupy.asarray(run.put(right))
        output = x * y if operator == "elementwise" else x @ y
        cupy.cuda.Device().synchronize()
    expected = left * right if operator == "elementwise" else left @ right
    run.verify(torch.from_numpy(output.get()).to(run.device), expected)
