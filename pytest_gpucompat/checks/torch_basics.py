"""Check what every training run needs of torch itself, from copies and its own kernels to a DataLoader."""

from __future__ import annotations

import os
import tempfile
from typing import TYPE_CHECKING, Callable

from ..api import Run, check
from ._shared import as_tensor

if TYPE_CHECKING:
    from torch import Tensor
    from torch.amp import GradScaler


@check("context", params={"copy": ["pageable", "pinned", "streams"]}, devices=["cuda"], group="core")
def context(run: Run, copy: str) -> None:
    """Verify that a CUDA context works, by one kind of copy between the host and the GPU."""
    import torch

    values = run.randn(1 << 16)
    host = values.float()
    if copy == "pageable":
        run.verify(host.to(run.device).clone(), values, precision="exact")
        return
    stream = torch.cuda.Stream() if copy == "streams" else torch.cuda.current_stream()
    back = torch.zeros_like(host).pin_memory()
    with torch.cuda.stream(stream):
        doubled = host.pin_memory().to(run.device, non_blocking=True) * 2
    torch.cuda.current_stream().wait_stream(stream)
    back.copy_(doubled, non_blocking=True)
    torch.cuda.synchronize()
    run.verify(doubled, values * 2, "the copy to the GPU", precision="exact")
    run.verify(back.to(run.device), values * 2, "the copy to pinned memory", precision="exact")


@check("peer_copy", requires=["gpus>=2"], devices=["cuda"], level="full")
def peer_copy(run: Run) -> None:
    """Verify a copy from every other GPU to this one. Broken PCIe peer access loses data without an error."""
    import torch

    for index in range(torch.cuda.device_count()):
        if f"cuda:{index}" != run.device:
            values = run.randn(1 << 20)
            received = values.float().to(f"cuda:{index}").to(run.device)
            run.verify(received, values, f"the copy from cuda:{index}", precision="exact")


def _gather_rows(x: Tensor, y: Tensor) -> Tensor:
    import torch

    rows = (torch.arange(100) * 7 % 23).to(x.device)
    return x[rows] + y.index_select(0, rows)


def _layer_norm(x: Tensor, y: Tensor) -> Tensor:
    import torch

    return torch.nn.functional.layer_norm(x, x.shape[1:], y[0], y[1])


_TORCH_OPERATORS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "elementwise": lambda x, y: (x * y).tanh() + x.sigmoid() * y.exp(),
    "reduction": lambda x, y: (x * x).sum(0) + y.mean(0),
    "softmax": lambda x, y: (x + y).softmax(-1),
    "layer_norm": _layer_norm,
    "scan": lambda x, y: x.cumsum(1) + y.cumsum(0),
    "sort": lambda x, y: x.sort(1)[0] + y.topk(5, 1)[0][:, :1],
    "index": _gather_rows,
}


@check("torch_kernels", params={"operator": list(_TORCH_OPERATORS)}, group="core")
def torch_kernels(run: Run, operator: str) -> None:
    """Verify one kind of operator among those compiled into torch itself, and its gradients."""
    run.verify_with_gradients(_TORCH_OPERATORS[operator], {"x": run.randn(32, 256), "y": run.randn(32, 256)}, "float32")


@check("random", params={"distribution": ["uniform", "normal"]}, group="core")
def random(run: Run, distribution: str) -> None:
    """Verify that torch's random numbers follow from the seed, have the right distribution, and are not correlated."""
    import torch

    count = 1 << 18
    sample = torch.rand if distribution == "uniform" else torch.randn

    def draw(seed: int) -> Tensor:
        return sample(count, generator=torch.Generator(run.device).manual_seed(seed), device=run.device)

    values = draw(1)
    if not torch.equal(values, draw(1)) or torch.equal(values, draw(2)):
        run.fail("the numbers do not follow from the seed")
    uniform = values if distribution == "uniform" else (1 + torch.erf(values / 2**0.5)) / 2
    quantiles = (torch.arange(count, dtype=torch.float64) + 0.5) / count
    run.verify(uniform.sort()[0], quantiles, "the distribution", precision="statistical")
    products = torch.stack([(uniform * uniform.roll(lag)).mean() for lag in (1, 2, 4, 32, 256)])
    independent = torch.full((5,), 0.25, dtype=torch.float64)
    run.verify(products, independent, "the correlation of neighbours", precision="statistical")


@check("cuda_graphs", requires=["torch>=1.10", "cuda>=11"], devices=["cuda"], group="core")
def cuda_graphs(run: Run) -> None:
    """Capture a CUDA graph, and verify two replays of it on new data."""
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


@check("amp_step", params=[{"devices": "cuda"}, {"devices": "cpu", "requires": "torch>=2.3"}], group="blas")
def amp_step(run: Run) -> None:
    """Verify that GradScaler applies an ordinary mixed-precision training step, and drops one that overflows."""
    x = run.randn(32, 64, dtype="float16")
    start = run.randn(64, 16, dtype="float16")
    slopes = run.randn(32, 16, dtype="float16")
    weight = run.put(start, requires_grad=True)
    scaler = _grad_scaler(run, 256.0)
    optimizer = _Descent(weight)
    for factor in (1.0, 1e6):  # The second step overflows, so the scaler must drop it.
        weight.grad = None
        with run.autocast("float16"):
            output = run.put(x) @ weight
        run.expect_dtype(output, "float16")
        scaler.scale((output.float() * run.put(slopes * factor)).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        run.verify(weight, start - x.T @ slopes, "the updated weight", precision="float16")
    if scaler.get_scale() != 128:
        run.fail(f"the loss scale is {scaler.get_scale()} after an overflow at 256, expected 128")


class _Descent:
    """A minimal optimizer for GradScaler. torch.optim would import the compiler stack, which takes seconds."""

    def __init__(self, weight: Tensor) -> None:
        self.param_groups = [{"params": [weight]}]
        self._weight = weight

    def step(self) -> None:
        self._weight.data -= self._weight.grad


def _grad_scaler(run: Run, scale: float) -> GradScaler:
    import torch

    modern = getattr(getattr(torch, "amp", None), "GradScaler", None)
    return modern(run.device.partition(":")[0], scale) if modern else torch.cuda.amp.GradScaler(scale)


@check("dataloader", group="core")
def dataloader(run: Run) -> None:
    """Verify that batches arrive unchanged from a DataLoader's workers, which hand them over in shared memory."""
    import torch
    from torch.utils.data import DataLoader, TensorDataset

    # The workers' sockets go in the temporary folder, and a socket's path has room for 107 bytes.
    tempfile.tempdir = f"/proc/{os.getpid()}/fd/{os.open(run.tmp_path, os.O_RDONLY)}"
    samples = run.randn(32, 3, 64, 64)
    dataset = TensorDataset(samples.float())
    loader = DataLoader(dataset, batch_size=8, num_workers=2, pin_memory=run.on_gpu, multiprocessing_context="fork")
    batches = [batch for (batch,) in loader]
    if not all(batch.is_pinned() if run.on_gpu else batch.is_shared() for batch in batches):
        run.fail("the batches did not come through shared or pinned memory")
    placed = torch.cat([batch.to(run.device, non_blocking=True) for batch in batches])
    run.verify(placed, samples, precision="exact")


@check("numpy", requires=["numpy"], group="core")
def numpy(run: Run) -> None:
    """Verify the conversion of a tensor to an array, and of arrays and scalars to tensors.

    A torch that was built for another numpy imports, and fails only here.
    """
    import torch

    library = run.load("numpy")
    values = run.randn(8, 16)
    array = run.put(values).cpu().numpy()
    # Each way alone, so that two faults cannot cancel. The arithmetic shows an array of a dtype that numpy misreads.
    run.verify(as_tensor(run, array + array), values * 2, "tensor.numpy()")
    made = library.array(values.tolist(), dtype="float32")
    run.verify(torch.from_numpy(made).to(run.device), values, "torch.from_numpy()")
    scalars = torch.tensor(list(made[0]))
    run.verify(scalars.to(run.device), values[0], "a tensor of numpy's scalars")
