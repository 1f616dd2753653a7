"""torch.inverse. On a GPU, cuBLAS serves the batch and cuSOLVER the single matrix."""

from __future__ import annotations

from typing import Sequence

from ..api.declaring import check
from ..api.run import Run
from . import _reference

_SHAPES = {"batched": (64, 3, 3), "single": (64, 64)}


@check(
    "inverse",
    params=[
        {"id": f"{dtype}-{name}", "dtype": dtype, "shape": shape}
        for dtype in ("float32", "float64")
        for name, shape in _SHAPES.items()
    ],
    group="solvers",
)
def inverse(run: Run, dtype: str, shape: Sequence[int]) -> None:
    import torch

    matrices = _reference.well_conditioned(run.randn(*shape)).to(getattr(torch, dtype)).double()
    run.verify(torch.inverse(run.put(matrices, dtype)), _reference.inverse(matrices))
