"""torch.inverse. On a GPU, cuBLAS serves the batch and cuSOLVER the single matrix."""

from __future__ import annotations

from typing import TYPE_CHECKING, Sequence

from ..api import Run, check

if TYPE_CHECKING:
    from torch import Tensor

_SHAPES = {"batched": (64, 3, 3), "single": (64, 64)}


@check(
    "inverse",
    params=[
        {"id": f"{dtype}-{name}", "dtype": dtype, "shape": shape}
        for dtype in ("float32", "float64")
        for name, shape in _SHAPES.items()
    ],
    group="core",
)
def inverse(run: Run, dtype: str, shape: Sequence[int]) -> None:
    """Verify the inverse of a matrix, or of a batch of them."""
    import torch

    matrices = run.invertible(*shape).to(getattr(torch, dtype)).double()
    run.verify(torch.inverse(run.put(matrices, dtype)), inverse_by_iteration(matrices))


def inverse_by_iteration(matrices: Tensor) -> Tensor:
    """Invert well-conditioned matrices by Newton-Schulz, which shares no factorisation with torch.inverse."""
    import torch

    identity = torch.eye(matrices.shape[-1], dtype=torch.float64)
    magnitudes = matrices.abs()
    bound = magnitudes.sum(-1).amax(-1) * magnitudes.sum(-2).amax(-1)
    guess = matrices.transpose(-1, -2) / bound[..., None, None]
    for _ in range(60):
        residual = identity - matrices @ guess
        guess = guess + guess @ residual
        if residual.abs().max() < 1e-9:
            break
    return guess
