"""cuSOLVER's factorisations, of matrices that are built from their answers."""

from __future__ import annotations

from types import ModuleType
from typing import TYPE_CHECKING

from ..api import Run, check

if TYPE_CHECKING:
    from torch import Tensor

_SIZE = 48


def _solve(run: Run, linalg: ModuleType) -> None:
    matrix, answer = run.invertible(_SIZE, _SIZE), run.randn(_SIZE, 4)
    run.verify(linalg.solve(run.put(matrix), run.put(matrix @ answer)), answer)


def _cholesky(run: Run, linalg: ModuleType) -> None:
    factor = run.invertible(_SIZE, _SIZE).roll(-1, 0).tril()
    run.verify(linalg.cholesky(run.put(factor @ factor.T)), factor)


def _svd(run: Run, linalg: ModuleType) -> None:
    values = _spectrum().flip(0)
    matrix = _orthogonal(run) * values @ _orthogonal(run)
    left, found, right = linalg.svd(run.put(matrix, "float64"))
    run.verify(found, values, "the singular values")
    run.verify(_product(left * found, right), matrix, "the product of the factors")


def _eigh(run: Run, linalg: ModuleType) -> None:
    basis, values = _orthogonal(run), _spectrum()
    matrix = basis * values @ basis.T
    found, vectors = linalg.eigh(run.put(matrix, "float64"))
    run.verify(found, values, "the eigenvalues")
    run.verify(_product(vectors * found, vectors.T), matrix, "the product of the factors")


def _product(left: Tensor, right: Tensor) -> Tensor:
    """Multiply on the CPU, so that cuSOLVER is not blamed for a fault in cuBLAS."""
    return (left.cpu() @ right.cpu()).to(left.device)


def _spectrum() -> Tensor:
    import torch

    return torch.linspace(1, 4, _SIZE, dtype=torch.float64)


def _orthogonal(run: Run) -> Tensor:
    """Draw an orthogonal matrix, as a product of reflections."""
    import torch

    matrix = torch.eye(_SIZE, dtype=torch.float64)
    for normal in run.randn(8, _SIZE, 1):
        matrix = matrix - 2 * (matrix @ normal) @ normal.T / (normal.T @ normal)
    return matrix


_ROUTINES = {"solve": _solve, "cholesky": _cholesky, "svd": _svd, "eigh": _eigh}


@check("cusolver", params={"routine": list(_ROUTINES)}, group="core")
def cusolver(run: Run, routine: str) -> None:
    """Verify one of cuSOLVER's routines."""
    import torch

    if run.on_gpu and not hasattr(torch.backends.cuda, "preferred_linalg_library"):
        run.skip(f"needs torch>=1.11 to choose cuSOLVER over MAGMA, found {torch.__version__}")
    with run.prefer("cusolver"):
        _ROUTINES[routine](run, torch.linalg)
