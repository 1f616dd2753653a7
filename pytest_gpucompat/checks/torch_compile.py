"""Kernels that torch.compile generates, for forward and backward."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from ..api import CheckFailed, Run, check

if TYPE_CHECKING:
    from torch import Tensor


@check(
    "torch_compile",
    params=[{"devices": "cuda", "requires": ["triton", "sm>=7.0"]}, {"devices": "cpu"}],
    requires=["torch>=2.1"],
    level="full",
    imports=["torch._dynamo"],
)
def torch_compile(run: Run) -> None:
    """Compile a small function, and verify its output and gradients."""
    import torch

    run.compiler("CC" if run.on_gpu else "CXX")
    for switch in ("TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE"):
        if os.environ.get(switch) == "1":
            run.skip(f"{switch}=1 switches torch.compile off")
    dynamo = run.load("torch._dynamo")
    if not dynamo.is_dynamo_supported():
        run.skip(f"torch {torch.__version__} cannot compile on this Python")
    dynamo.config.suppress_errors = dynamo.config.disable = False
    if hasattr(torch.compiler, "set_stance"):
        torch.compiler.set_stance("default")
    run.load("torch._inductor.config").compile_threads = 1  # A pool costs more than two kernels do.
    run.load("torch._inductor.compile_fx")

    def block(x: Tensor, y: Tensor) -> Tensor:
        return (x.sin() * y + x).relu().sum(1)

    inputs = {"x": run.randn(32, 64), "y": run.randn(32, 64)}
    with run.long_deadline():  # Compiling takes as long as a big import, so it gets the same deadline.
        run.verify_with_gradients(torch.compile(block, fullgraph=True), inputs, "float32", block)
    if not run.load("torch._inductor.metrics").generated_kernel_count:
        raise CheckFailed("torch.compile generated no kernel, so the result came from eager mode")
