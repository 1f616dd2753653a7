"""The kernels compiled into torch itself."""

from __future__ import annotations

import os
from typing import Any, Callable

from ..api.comparing import wrong_result
from ..api.declaring import check
from ..api.run import Run
from ._autograd import verify_both_ways


def _gather_rows(x: Any, y: Any) -> Any:
    import torch

    rows = (torch.arange(100) * 7 % 23).to(x.device)
    return x[rows] + y.index_select(0, rows)


def _layer_norm(x: Any, y: Any) -> Any:
    import torch

    return torch.nn.functional.layer_norm(x, x.shape[1:], y[0], y[1])


_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "elementwise": lambda x, y: (x * y).tanh() + x.sigmoid() * y.exp(),
    "reduction": lambda x, y: (x * x).sum(0) + y.mean(0),
    "softmax": lambda x, y: (x + y).softmax(-1),
    "layer_norm": _layer_norm,
    "scan": lambda x, y: x.cumsum(1) + y.cumsum(0),
    "sort": lambda x, y: x.sort(1)[0] + y.topk(5, 1)[0][:, :1],
    "index": _gather_rows,
}


@check("torch_kernels", params={"operator": list(_OPERATORS)}, group="core")
def torch_kernels(run: Run, operator: str) -> None:
    verify_both_ways(run, _OPERATORS[operator], {"x": run.randn(32, 256), "y": run.randn(32, 256)}, "float32")


@check("random", params={"distribution": ["uniform", "normal"]}, group="core")
def random(run: Run, distribution: str) -> None:
    import torch

    count = 1 << 18
    sample = torch.rand if distribution == "uniform" else torch.randn

    def draw(seed: int) -> Any:
        return sample(count, generator=torch.Generator(run.device).manual_seed(seed), device=run.device)

    values = draw(1)
    if not torch.equal(values, draw(1)) or torch.equal(values, draw(2)):
        raise wrong_result("the numbers do not follow from the seed")
    uniform = values if distribution == "uniform" else (1 + torch.erf(values / 2**0.5)) / 2
    quantiles = (torch.arange(count, dtype=torch.float64) + 0.5) / count
    run.verify(uniform.sort()[0], quantiles, "the distribution", precision="statistical")
    products = torch.stack([(uniform * uniform.roll(lag)).mean() for lag in (1, 2, 4, 32, 256)])
    independent = torch.full((5,), 0.25, dtype=torch.float64)
    run.verify(products, independent, "the correlation of neighbours", precision="statistical")


@check("cuda_graphs", requires=["torch>=1.10", "cuda>=11"], devices=["cuda"], group="core")
def cuda_graphs(run: Run) -> None:
    import torch

    source = run.put(run.randn(64, 64))
    # A capture may not call cudaMalloc, so it depends on the pools of torch's allocator.
    if getattr(torch.cuda, "get_allocator_backend", str)() == "pluggable":
        run.skip("CUDA graphs need torch's own allocator, and another is plugged in", optional=True)
    # Which values of the variable count differs between versions, so the allocator is asked.
    if "PYTORCH_NO_CUDA_MEMORY_CACHING" in os.environ and not torch.cuda.memory_allocated():
        run.skip("PYTORCH_NO_CUDA_MEMORY_CACHING switches off the allocator that CUDA graphs need", optional=True)
    (source.sin() * 2 + source).sum(0)  # Kernels cannot be loaded during a capture.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = (source.sin() * 2 + source).sum(0)
    for replay in (1, 2):
        values = run.randn(64, 64)
        source.copy_(run.put(values))
        graph.replay()
        run.verify(output, (values.sin() * 2 + values).sum(0), f"replay {replay}")
