"""Check NVIDIA's libraries behind torch: cuBLAS, cuBLASLt, cuSOLVER, cuSPARSE, cuFFT and NVRTC."""

from __future__ import annotations

import math
from types import ModuleType
from typing import TYPE_CHECKING, Sequence

from ..api import Run, check

if TYPE_CHECKING:
    from torch import Tensor

# The side of the matrices that cuSOLVER factorises.
_SOLVER_SIZE = 48
_INVERSE_SHAPES = {"batched": (64, 3, 3), "single": (64, 64)}


@check(
    "cublas",
    params=[
        {"precision": "float32"},
        {"precision": "tf32", "requires": "sm>=8.0", "devices": "cuda"},
        {"precision": "float16", "devices": "cuda"},
        {"precision": "bfloat16", "requires": "bf16"},
        {"precision": "float64", "devices": "cuda"},
    ],
    group="blas",
)
def cublas(run: Run, precision: str) -> None:
    """Verify a matrix product and a batched one through cuBLAS."""
    import torch

    torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    dtype = "float32" if precision == "tf32" else precision
    with run.prefer("cublas"):
        left, right = run.randn(3, 96, 128, dtype=dtype), run.randn(3, 128, 64, dtype=dtype)
        a, b = run.put(left, dtype), run.put(right, dtype)
        run.verify(a[0] @ b[0], left[0] @ right[0], "the product", precision=precision)
        run.verify(a @ b, left @ right, "the batched product", precision=precision)


@check(
    "cublaslt",
    params=[
        {"precision": "float32"},
        {"precision": "tf32", "requires": "sm>=8.0"},
        {"precision": "float16"},
        {"precision": "bfloat16", "requires": "bf16"},
    ],
    requires=["torch>=1.13", "cuda>=11.4"],
    devices=["cuda"],
    group="blas",
)
def cublaslt(run: Run, precision: str) -> None:
    """Verify a product with a fused bias, which torch gives to cuBLASLt."""
    import torch

    torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    dtype = "float32" if precision == "tf32" else precision
    with run.prefer("cublaslt"):
        x, weight, bias = (run.randn(*shape, dtype=dtype) for shape in ((96, 128), (64, 128), (64,)))
        output = torch.nn.functional.linear(*(run.put(tensor, dtype) for tensor in (x, weight, bias)))
        run.verify(output, x @ weight.T + bias, precision=precision)


@check(
    "cublaslt",
    params=[{"id": "fp8"}],
    requires=["fp8", "torch>=2.5", "cuda>=12"],
    devices=["cuda"],
    group="blas",
)
def cublaslt_fp8(run: Run) -> None:
    """Verify a scaled product in fp8."""
    import torch

    dtype = "float8_e4m3fn"
    x, weight = run.randn(96, 128, dtype=dtype), run.randn(64, 128, dtype=dtype)
    scale_x, scale_weight = (torch.tensor(scale, device=run.device) for scale in (0.5, 4.0))
    output = torch._scaled_mm(
        run.put(x, dtype),
        run.put(weight, dtype).T,
        scale_a=scale_x,
        scale_b=scale_weight,
        out_dtype=torch.bfloat16,
    )
    run.record(dtype=dtype)
    run.verify(output, x @ weight.T * 2)


def _solve(run: Run, linalg: ModuleType) -> None:
    matrix, answer = run.invertible(_SOLVER_SIZE, _SOLVER_SIZE), run.randn(_SOLVER_SIZE, 4)
    run.verify(linalg.solve(run.put(matrix), run.put(matrix @ answer)), answer)


def _cholesky(run: Run, linalg: ModuleType) -> None:
    factor = run.invertible(_SOLVER_SIZE, _SOLVER_SIZE).roll(-1, 0).tril()
    run.verify(linalg.cholesky(run.put(factor @ factor.T)), factor)


def _svd(run: Run, linalg: ModuleType) -> None:
    values = _spectrum().flip(0)
    matrix = _orthogonal(run) * values @ _orthogonal(run)
    left, found, right = linalg.svd(run.put(matrix, "float64"))
    run.verify(found, values, "the singular values")
    run.verify(_product_on_the_cpu(left * found, right), matrix, "the product of the factors")


def _eigh(run: Run, linalg: ModuleType) -> None:
    basis, values = _orthogonal(run), _spectrum()
    matrix = basis * values @ basis.T
    found, vectors = linalg.eigh(run.put(matrix, "float64"))
    run.verify(found, values, "the eigenvalues")
    run.verify(_product_on_the_cpu(vectors * found, vectors.T), matrix, "the product of the factors")


_SOLVER_ROUTINES = {"solve": _solve, "cholesky": _cholesky, "svd": _svd, "eigh": _eigh}


@check("cusolver", params={"routine": list(_SOLVER_ROUTINES)}, group="core")
def cusolver(run: Run, routine: str) -> None:
    """Verify one of cuSOLVER's factorisations, of a matrix that is built from the answer."""
    import torch

    if run.on_gpu and not hasattr(torch.backends.cuda, "preferred_linalg_library"):
        run.skip(f"needs torch>=1.11 to choose cuSOLVER over MAGMA, found {torch.__version__}")
    with run.prefer("cusolver"):
        _SOLVER_ROUTINES[routine](run, torch.linalg)


def _product_on_the_cpu(left: Tensor, right: Tensor) -> Tensor:
    """Multiply on the CPU, so that cuSOLVER is not blamed for a fault in cuBLAS."""
    return (left.cpu() @ right.cpu()).to(left.device)


def _spectrum() -> Tensor:
    import torch

    return torch.linspace(1, 4, _SOLVER_SIZE, dtype=torch.float64)


def _orthogonal(run: Run) -> Tensor:
    """Draw an orthogonal matrix, as a product of reflections."""
    import torch

    matrix = torch.eye(_SOLVER_SIZE, dtype=torch.float64)
    for normal in run.randn(8, _SOLVER_SIZE, 1):
        matrix = matrix - 2 * (matrix @ normal) @ normal.T / (normal.T @ normal)
    return matrix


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
    """Verify cuSPARSE's product of a sparse matrix with a dense matrix or vector."""
    import torch

    matrix = run.randn(96, 128) * (run.randn(96, 128) > 1)
    sparse = (matrix.float().to_sparse() if layout == "coo" else matrix.float().to_sparse_csr()).to(run.device)
    dense = run.randn(128, 32) if operand == "matrix" else run.randn(128)
    multiply = torch.sparse.mm if operand == "matrix" else torch.mv
    run.verify(multiply(sparse, run.put(dense)), matrix @ dense)


@check("cufft", params={"transform": ["complex", "real", "back_to_real"]}, group="core")
def cufft(run: Run, transform: str) -> None:
    """Verify one kind of Fourier transform through cuFFT, against a product with the transform's matrix."""
    import torch

    if transform == "complex":
        signal = torch.complex(run.randn(8, 97), run.randn(8, 97))  # A prime size takes another algorithm.
        run.verify(torch.fft.fft(run.put(signal, "complex64")), signal @ _fourier_matrix(97))
        return
    image = run.randn(32, 48)
    spectrum = (_fourier_matrix(32) @ image.to(torch.complex128) @ _fourier_matrix(48))[:, :25]
    if transform == "real":
        run.verify(torch.fft.rfft2(run.put(image)), spectrum)
    else:
        run.verify(torch.fft.irfft2(run.put(spectrum, "complex64")), image)


def _fourier_matrix(size: int) -> Tensor:
    import torch

    steps = torch.arange(size, dtype=torch.float64)
    angles = -2 * math.pi * (steps[:, None] * steps % size) / size
    return torch.complex(angles.cos(), angles.sin())


@check("nvrtc", requires=["torch>=1.12"], devices=["cuda"], group="core")
def nvrtc(run: Run) -> None:
    """Verify an elementwise kernel that NVRTC compiles at run time, through torch's jiterator."""
    source = "template <typename T> T blend(T x, T y) { return x * y + x - T(2) * y; }"
    blend = run.load("torch.cuda.jiterator")._create_jit_fn(source)
    x, y = run.randn(4096), run.randn(4096)
    run.verify(blend(run.put(x), run.put(y)), x * y + x - 2 * y)


@check(
    "inverse",
    params=[
        {"id": f"{dtype}-{name}", "dtype": dtype, "shape": shape}
        for dtype in ("float32", "float64")
        for name, shape in _INVERSE_SHAPES.items()
    ],
    group="core",
)
def inverse(run: Run, dtype: str, shape: Sequence[int]) -> None:
    """Verify torch.inverse. On a GPU, cuBLAS serves the batch and cuSOLVER the single matrix."""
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
