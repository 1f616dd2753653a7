"""Each back end of scaled_dot_product_attention, with the others switched off."""

from __future__ import annotations

from typing import TYPE_CHECKING, ContextManager

from ..api import Run, check

if TYPE_CHECKING:
    from torch import Tensor

_BACKENDS = {
    "math": "MATH",
    "efficient": "EFFICIENT_ATTENTION",
    "flash": "FLASH_ATTENTION",
    "cudnn": "CUDNN_ATTENTION",
}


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
    import torch

    dtype = "float16" if run.on_gpu else "float32"
    inputs = {name: run.randn(2, 2, 128, 64, dtype=dtype) for name in ("query", "key", "value")}

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        try:
            with _only(run, backend):
                return torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        except RuntimeError as error:
            if "No available kernel" in str(error) or "No viable backend" in str(error):
                run.skip(f"this torch has no {backend} attention for this device", optional=True)
            raise

    run.verify_with_gradients(attend, inputs, dtype, _by_definition)


# In a process of its own, because it compiles its kernels on first use.
@check("attention", params=[{"id": "cudnn"}], requires=["torch>=2.5", "sm>=8.0"], devices=["cuda"])
def attention_by_cudnn(run: Run) -> None:
    attention(run, "cudnn")


def _only(run: Run, backend: str) -> ContextManager[object]:
    import torch

    if run.torch_version < (2, 3):
        return torch.backends.cuda.sdp_kernel(backend == "flash", backend == "math", backend == "efficient")
    selection = run.load("torch.nn.attention")
    return selection.sdpa_kernel(getattr(selection.SDPBackend, _BACKENDS[backend]))


def _by_definition(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    scores = query @ key.transpose(-1, -2) / query.shape[-1] ** 0.5
    future = scores.new_ones(scores.shape[-2:]).triu(1).bool()
    return scores.masked_fill(future, float("-inf")).softmax(-1) @ value
