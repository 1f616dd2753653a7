"""A compiled operator of torchaudio."""

from __future__ import annotations

from ..api import Run, check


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
