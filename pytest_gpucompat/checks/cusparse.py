"""Sparse products through cuSPARSE."""

from __future__ import annotations

from ..api import Run, check


@check(
    "cusparse",
    params=[
        {"layout": "coo", "operand": "matrix"},
        {"layout": "csr", "operand": "matrix", "requires": "torch>=1.13"},
        {"layout": "csr", "operand": "vector", "requires": "torch>=1.13"},
    ],
    group="core",
)
def cusparse(run: Run, layout: str, operand: str) -> None:
    """Verify the product of a sparse matrix with a dense matrix or vector."""
    import torch

    matrix = run.randn(96, 128) * (run.randn(96, 128) > 1)
    sparse = (matrix.float().to_sparse() if layout == "coo" else matrix.float().to_sparse_csr()).to(run.device)
    dense = run.randn(128, 32) if operand == "matrix" else run.randn(128)
    multiply = torch.sparse.mm if operand == "matrix" else torch.mv
    run.verify(multiply(sparse, run.put(dense)), matrix @ dense)
