"""Each back end of scaled_dot_product_attention, with the others switched off."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from ..api import Run, check
from ._attending import attend

if TYPE_CHECKING:
    from torch import Tensor


@check(
    "attention",
    params=[
        {"backend": "math"},
        {"backend": "efficient", "devices": "cuda"},
        {"backend": "flash", "requires": ["sm>=8.0", "torch>=2.1"]},
    ],
    requires=["torch>=2"],
    group="blas",
)
def attention(run: Run, backend: str) -> None:
    """Verify one back end's causal attention and its gradients."""
    dtype = "float16" if run.on_gpu else "float32"
    inputs = {name: run.randn(2, 2, 128, 64, dtype=dtype) for name in ("query", "key", "value")}
    run.verify_with_gradients(functools.partial(attend, run, backend), inputs, dtype, _by_definition)


@check("attention", params=[{"id": "cudnn"}], requires=["torch>=2.5", "sm>=8.0"], devices=["cuda"], group="cudnn")
def attention_by_cudnn(run: Run) -> None:
    """Verify cuDNN's attention and its gradients."""
    attention(run, "cudnn")


def _by_definition(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    scores = query @ key.transpose(-1, -2) / query.shape[-1] ** 0.5
    future = scores.new_ones(scores.shape[-2:]).triu(1).bool()
    return scores.masked_fill(future, float("-inf")).softmax(-1) @ value
