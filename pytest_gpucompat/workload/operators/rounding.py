"""How much error correct arithmetic may make."""

from __future__ import annotations

import math
import os

import torch
from torch import Tensor

from .calls import Call

# Tensor cores may cut an operand off, where rounding it would lose half as much.
TF32_UNIT = 2.0**-10
# A sum's error grows with its length, but no kernel adds one by one for ever: long sums are split.
_LONGEST_CHAIN_ERROR = 2.0**-9


def inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def wide(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_complex:
        return torch.complex128
    return torch.float64 if dtype.is_floating_point else dtype


def unit(dtype: torch.dtype) -> float:
    """The largest relative error of one rounding."""
    return torch.finfo(dtype).eps / 2 if inexact(dtype) else 0.0


def working_unit(dtype: torch.dtype) -> float:
    """Kernels work in float32 on anything narrower."""
    return min(unit(dtype), unit(torch.float32))


def narrow_unit(dtype: torch.dtype) -> float:
    """`unit`, but only for what is narrower than float32."""
    return unit(dtype) if unit(dtype) > unit(torch.float32) else 0.0


def underflow(dtype: torch.dtype) -> float:
    """The absolute error near zero. Subnormal numbers may be flushed, except those of float16."""
    info = torch.finfo(dtype)
    return info.tiny * info.eps if info.tiny > 1e-10 else 16 * info.tiny


def growth(terms: float, dtype: torch.dtype) -> float:
    """The relative error of a sum: that of adding one by one up to a limit, and a random walk beyond it."""
    step = working_unit(dtype)
    return min((terms + 16) * step, _LONGEST_CHAIN_ERROR) + 8 * math.sqrt(terms) * step


def sum_slack(total: Tensor, spread: Tensor, terms: float, dtype: torch.dtype) -> Tensor:
    """`spread` is the root of the sum of the squared terms, which stays large when the terms cancel."""
    return (total.abs() + spread).mul_(growth(terms, dtype))


def squared(values: Tensor) -> Tensor:
    return values.abs().square_() if values.is_complex() else values * values


def operand_unit(call: Call, dtype: torch.dtype, kind: str) -> float:
    """How much of a float32 operand the settings let a `matmul`, `conv` or `rnn` kernel drop."""
    if dtype not in (torch.float32, torch.complex64):
        return 0.0
    if call.on_cpu:
        precision = _fp32_precision(getattr(torch.backends.mkldnn, kind, None))
        return {"tf32": TF32_UNIT, "bf16": unit(torch.bfloat16)}.get(precision or "", 0.0)
    if "1" in (os.environ.get("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"), os.environ.get("NVIDIA_TF32_OVERRIDE")):
        return TF32_UNIT
    # Convolutions and RNNs fall back on cuBLAS.
    allowed = _allows_tf32(torch.backends.cuda.matmul, torch.backends.cuda.matmul)
    if kind != "matmul":
        allowed = allowed or _allows_tf32(getattr(torch.backends.cudnn, kind, None), torch.backends.cudnn)
    return TF32_UNIT if allowed else 0.0


def _fp32_precision(switches: object) -> str | None:
    try:
        return switches.fp32_precision  # type: ignore[attr-defined]
    except (AttributeError, AssertionError):  # Before torch 2.9
        return None


def _allows_tf32(switches: object, older_switches: object) -> bool:
    # Reading the older switch raises once the newer one has been set.
    precision = _fp32_precision(switches)
    return precision == "tf32" if precision else older_switches.allow_tf32  # type: ignore[attr-defined]
