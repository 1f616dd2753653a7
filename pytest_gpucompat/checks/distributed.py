"""Check spawned ranks: their collectives, and autocast Conv3d under DistributedDataParallel (DDP)."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import importlib
import math
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Iterator, Sequence

from ..api import Run, check

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

# 25 MiB of float32, the size of DDP's buckets
_BUCKET_ROWS, _BUCKET_COLUMNS = 6400, 1024

_CONV_FILTERS = 32
# Of the convolution's output, at most this many positions are verified.
_MOST_POSITIONS = 8192
# From this release on, DistributedDataParallel imports torch's compiler.
_TORCH_WITH_DYNAMO_IN_DDP = (2, 3)
_DYNAMO = "torch._dynamo"


@check(
    "nccl",
    params=[
        *({"collective": name} for name in ("all_reduce", "broadcast", "all_gather")),
        {"collective": "reduce_scatter", "devices": "cuda"},
    ],
    distributed=True,
    group="ranks",
)
def nccl(run: Run, collective: str) -> None:
    """Verify one collective on every rank: by NCCL on GPUs, and by gloo on the CPU."""
    import torch
    import torch.distributed as dist

    if run.on_gpu and dist.get_backend() != "nccl":
        run.skip("NCCL cannot run here: this is a MIG slice, or torch was built without it", optional=True)
    ranks = run.world_size
    shares = run.randn(ranks, ranks, max(16, (1 << 16) // ranks**2))
    own = run.put(shares[run.rank])
    if collective == "all_reduce":
        dist.all_reduce(own)
        run.verify(own, shares.sum(0))
        _all_reduce_a_bucket(run)
    elif collective == "broadcast":
        dist.broadcast(own, ranks - 1)
        run.verify(own, shares[-1], precision="exact")
    elif collective == "all_gather":
        gathered = [torch.zeros_like(own) for _ in range(ranks)]
        dist.all_gather(gathered, own)
        run.verify(torch.stack(gathered), shares, precision="exact")
    else:
        part = torch.zeros_like(own[0])
        dist.reduce_scatter(part, list(own))
        run.verify(part, shares.sum(0)[run.rank])


def _all_reduce_a_bucket(run: Run) -> None:
    """Verify every value of one large all-reduce, for which NCCL takes other algorithms and paths than for a small one.

    Each value is the sum of a whole number for its row and one for its column. So the bucket is made and searched on
    the device, its sum is exact, and only one row goes to the CPU.
    """
    import torch.distributed as dist

    # All are positive, so that a sum that lacks one rank's share is never right by chance.
    rows = (run.randn(run.world_size, _BUCKET_ROWS, 1).abs() * 64).round() + 1
    columns = (run.randn(run.world_size, 1, _BUCKET_COLUMNS).abs() * 64).round()
    bucket = run.put(rows[run.rank]) + run.put(columns[run.rank])
    dist.all_reduce(bucket)
    row_sums, column_sums = rows.sum(0), columns.sum(0)
    errors = (bucket - run.put(row_sums)).sub_(run.put(column_sums)).abs_().sum(1)
    worst = int(errors.cpu().argmax())  # A NaN counts as the largest.
    what = f"the 25 MiB all-reduce, from element {worst * _BUCKET_COLUMNS} on"
    run.verify(bucket[worst], row_sums[worst] + column_sums[0], what, precision="exact")


def _conv3d_variant(dtype: str, benchmark: bool, **extra: str) -> dict[str, object]:
    return {
        "id": f"{dtype}-{'benchmark' if benchmark else 'heuristic'}",
        "dtype": dtype,
        "benchmark": benchmark,
        **extra,
    }


@check(
    "conv3d_ddp",
    params=[
        _conv3d_variant("float16", True),
        _conv3d_variant("float16", False),
        _conv3d_variant("bfloat16", True, requires="bf16"),
        _conv3d_variant("bfloat16", False, requires="bf16"),
        # Old torch has no autocast on the CPU, and DDP should still be proved there.
        _conv3d_variant("float32", False, devices="cpu"),
    ],
    distributed=True,
    group="ranks",
)
def conv3d_ddp(run: Run, dtype: str, benchmark: bool, shape: Sequence[int] = (2, 1, 18, 18, 18)) -> None:
    """Verify an autocast Conv3d's output on each rank, and the gradients that DDP has averaged."""
    import torch

    mixed_precision = run.autocast(dtype)
    torch.backends.cudnn.benchmark = benchmark
    weight, bias = run.randn(_CONV_FILTERS, shape[1], 3, 3, 3, dtype=dtype) / 8, run.randn(_CONV_FILTERS, dtype=dtype)
    positions = _positions_to_verify(shape)
    base = run.randn(*shape, dtype=dtype)
    # The loss weighs each output at random. A plain mean underflows to a zero gradient in float16.
    slopes = run.randn(len(positions), _CONV_FILTERS, dtype=dtype)

    def volume_of(rank: int) -> Tensor:
        return base.flatten().roll(101 * rank).view(base.shape)

    def slopes_of(rank: int) -> Tensor:
        return slopes.roll((7 * rank, rank), dims=(0, 1))

    layer = torch.nn.Conv3d(shape[1], _CONV_FILTERS, 3)
    # Only rank 0 has the right weights, so DDP's broadcast is under test too.
    layer.load_state_dict({"weight": weight + run.rank, "bias": bias})
    layer.to(run.device)
    volume = run.put(volume_of(run.rank))
    if run.torch_version >= _TORCH_WITH_DYNAMO_IN_DDP and _DYNAMO not in sys.modules:
        # The first calls of NCCL and cuDNN take as long as DDP's import, and leave Python idle.
        with _importing_meanwhile(run, _DYNAMO):
            _make_first_calls(run, layer, volume, dtype)
    device_ids = [torch.device(run.device).index] if run.on_gpu else None
    model = torch.nn.parallel.DistributedDataParallel(layer, device_ids=device_ids)
    with mixed_precision:
        output = model(volume)
    run.expect_dtype(output, dtype)
    sample, depth, height, width = positions.to(run.device).unbind(1)
    sampled = output[sample, :, depth, height, width]
    (sampled.float() * run.put(slopes_of(run.rank))).sum().backward()

    run.record(shape=list(shape))
    windows = _patches(volume_of(run.rank), positions)
    run.verify(sampled, windows @ weight.flatten(1).T + bias)
    if not math.isfinite(output.amax().item() + output.amin().item()):
        run.fail("the output has NaN or infinite values")
    ranks = range(run.world_size)
    weight_sum: Tensor = sum(slopes_of(rank).T @ _patches(volume_of(rank), positions) for rank in ranks)
    bias_sum: Tensor = sum(slopes_of(rank).sum(0) for rank in ranks)
    run.verify(layer.weight.grad.flatten(1), weight_sum / len(ranks), "averaged weight gradient", precision=dtype)
    run.verify(layer.bias.grad, bias_sum / len(ranks), "averaged bias gradient", precision=dtype)


@check(
    "conv3d_ddp",
    params=[{"id": "float16-benchmark-192"}],
    requires=["gpu_memory>=16"],
    devices=["cuda"],
    level="full",
    distributed=True,
    group="ranks",
    gpu_memory=5,
)
def conv3d_ddp_at_full_size(run: Run) -> None:
    """Run `conv3d_ddp` on a volume of the size that medical imaging uses, for which cuDNN picks other engines."""
    import torch

    conv3d_ddp(run, "float16", True, (1, 1, 192, 192, 192))
    torch.cuda.empty_cache()  # These ranks may live on while `memory_pattern` runs.


def _make_first_calls(run: Run, layer: Module, volume: Tensor, dtype: str) -> None:
    """Make NCCL connect the ranks, and cuDNN load its kernels."""
    import torch

    torch.distributed.all_reduce(run.put([0.0]))
    with run.autocast(dtype):
        layer(volume)


@contextlib.contextmanager
def _importing_meanwhile(run: Run, module: str) -> Iterator[None]:
    """A block during which a thread imports a module. Its end waits for that, and raises the import's error."""
    gc.disable()  # As for every import. The end of `long_deadline` starts the collector again.
    faulthandler.enable(2, all_threads=False)  # Else the import's hundred frames would bury those of a crash.
    with ThreadPoolExecutor(1) as pool:
        importing = pool.submit(importlib.import_module, module)
        try:
            yield
        finally:
            with run.long_deadline():
                pool.shutdown()
            faulthandler.enable(2)
    importing.result()


def _positions_to_verify(shape: Sequence[int]) -> Tensor:
    """Choose the output positions to verify: all, or an even spread where float64 for all would take minutes."""
    import torch

    output_shape = [shape[0], *(size - 2 for size in shape[2:])]
    total = output_shape[0] * output_shape[1] * output_shape[2] * output_shape[3]
    flat = torch.linspace(0, total - 1, min(total, _MOST_POSITIONS), dtype=torch.float64).round()
    columns: list[Tensor] = []
    for length in reversed(output_shape):
        columns.insert(0, flat % length)
        flat = (flat / length).floor()
    return torch.stack(columns, dim=1).long()


def _patches(volume: Tensor, corners: Tensor) -> Tensor:
    """The windows of an (N, C, D, H, W) tensor at (n, d, h, w) rows, flattened like a convolution's weight."""
    windows = volume.unfold(2, 3, 1).unfold(3, 3, 1).unfold(4, 3, 1)
    sample, depth, height, width = corners.unbind(1)
    return windows[sample, :, depth, height, width].flatten(1)
