"""Matrix products through cuBLAS and cuBLASLt, and a mixed-precision training step on top of them."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator

from ..api.comparing import wrong_result
from ..api.declaring import check
from ..api.run import Run
from ._precision import autocast, expect_dtype

_PRECISIONS = [
    {"precision": "float32"},
    {"precision": "tf32", "requires": "sm>=8.0", "devices": "cuda"},
    {"precision": "float16", "devices": "cuda"},
    {"precision": "bfloat16", "requires": "bf16"},
]


@contextlib.contextmanager
def _served_by(run: Run, library: str, precision: str) -> Iterator[str]:
    """Gives the dtype for the precision."""
    import torch

    torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    prefer = getattr(torch.backends.cuda, "preferred_blas_library", None) if run.on_gpu else None
    before = prefer and prefer()
    if prefer:
        prefer(library)
    yield "float32" if precision == "tf32" else precision
    if prefer:
        prefer(before)


@check("cublas", params=[*_PRECISIONS, {"precision": "float64", "devices": "cuda"}], group="blas")
def cublas(run: Run, precision: str) -> None:
    with _served_by(run, "cublas", precision) as dtype:
        left, right = run.randn(3, 96, 128, dtype=dtype), run.randn(3, 128, 64, dtype=dtype)
        a, b = run.put(left, dtype), run.put(right, dtype)
        run.verify(a[0] @ b[0], left[0] @ right[0], "the product", precision=precision)
        run.verify(a @ b, left @ right, "the batched product", precision=precision)


@check(
    "cublaslt",
    params=[{**entry, "devices": "cuda"} for entry in _PRECISIONS],
    requires=["torch>=1.13", "cuda>=11.4"],
    group="blas",
)
def cublaslt(run: Run, precision: str) -> None:
    """A product with a fused bias, which torch gives to cuBLASLt."""
    import torch

    with _served_by(run, "cublaslt", precision) as dtype:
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
    run.details["dtype"] = dtype
    run.verify(output, x @ weight.T * 2)


class _Descent:
    """The least that GradScaler needs. torch.optim would import the compiler stack, which takes seconds."""

    def __init__(self, weight: Any) -> None:
        self.param_groups = [{"params": [weight]}]
        self._weight = weight

    def step(self) -> None:
        self._weight.data -= self._weight.grad


def _scaler(run: Run, scale: float) -> Any:
    import torch

    modern = getattr(getattr(torch, "amp", None), "GradScaler", None)
    return modern(run.device.partition(":")[0], scale) if modern else torch.cuda.amp.GradScaler(scale)


@check("amp_step", params=[{"devices": "cuda"}, {"devices": "cpu", "requires": "torch>=2.3"}], group="blas")
def amp_step(run: Run) -> None:

    x, start, slopes = (run.randn(*shape, dtype="float16") for shape in ((32, 64), (64, 16), (32, 16)))
    weight = run.put(start, requires_grad=True)
    scaler = _scaler(run, 256.0)
    optimizer = _Descent(weight)
    for factor in (1.0, 1e6):  # The second step overflows, so the scaler must drop it.
        weight.grad = None
        with autocast(run, "float16"):
            output = run.put(x) @ weight
        expect_dtype(output, "float16")
        scaler.scale((output.float() * run.put(slopes * factor)).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        run.verify(weight, start - x.T @ slopes, "the updated weight", precision="float16")
    if scaler.get_scale() != 128:
        raise wrong_result(f"the loss scale is {scaler.get_scale()} after an overflow at 256, expected 128")
