"""Kernels that are compiled at run time: NVRTC, Triton and torch.compile."""

from __future__ import annotations

import os
from typing import Any

from ..api.declaring import check
from ..api.run import Run
from ..model.errors import CheckFailed
from ._autograd import verify_both_ways
from ._compilers import compiler


@check("nvrtc", requires=["torch>=1.12"], devices=["cuda"])
def nvrtc(run: Run) -> None:
    source = "template <typename T> T blend(T x, T y) { return x * y + x - T(2) * y; }"
    blend = run.load("torch.cuda.jiterator")._create_jit_fn(source)
    x, y = run.randn(4096), run.randn(4096)
    run.verify(blend(run.put(x), run.put(y)), x * y + x - 2 * y)


@check("triton", requires=["triton", "sm>=7.0"], devices=["cuda"])
def triton(run: Run) -> None:
    compiler(run, "CC")
    rows = run.randn(16, 100)
    run.verify(run.load(f"{__package__}._triton_kernel").softmax(run.put(rows)), rows.softmax(1))


@check(
    "torch_compile",
    params=[{"devices": "cuda", "requires": ["triton", "sm>=7.0"]}, {"devices": "cpu"}],
    requires=["torch>=2.1"],
    level="full",
)
def torch_compile(run: Run) -> None:
    import torch

    compiler(run, "CC" if run.on_gpu else "CXX")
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

    def block(x: Any, y: Any) -> Any:
        return (x.sin() * y + x).relu().sum(1)

    inputs = {"x": run.randn(32, 64), "y": run.randn(32, 64)}
    with run.importing():  # Compiling takes as long as a big import, so it gets the same deadline.
        verify_both_ways(run, torch.compile(block, fullgraph=True), inputs, "float32", block)
    if not run.load("torch._inductor.metrics").generated_kernel_count:
        raise CheckFailed("torch.compile generated no kernel, so the result came from eager mode")
