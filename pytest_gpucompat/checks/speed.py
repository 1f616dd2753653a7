"""How fast a device computes and moves data. What is timed is verified too."""

from __future__ import annotations

import functools
import math
import platform
import re
import statistics
import time
from pathlib import Path
from typing import TYPE_CHECKING, Callable

from ..api import Run, check
from ._shared import Product, fastest_dtype, free_bytes, side_for

if TYPE_CHECKING:
    from torch import Tensor

    from ..matrix.sensors import Sensors

_MIB = 1 << 20
_GPU_MEMORY = 1.1
# Work is timed in batches, each long enough to span a neighbour's turn on the GPU.
_BATCH_SECONDS, _BATCHES = 0.008, 7
# A GPU runs above its power limit for the first twentieth of a second.
_SUSTAINED_BATCHES = 24
_OUTLIER_RATIO = 1.2
_LAUNCHES, _LAUNCH_TRIALS = 200, 100
_PERIOD = 1 << 16


def _in_quick(name: str) -> list[dict[str, object]]:
    return [{"id": name, "devices": "cuda"}, {"id": name, "devices": "cpu", "level": "full"}]


@check("speed", params=_in_quick("gemm"), gpu_memory=_GPU_MEMORY)
def speed_of_products(run: Run) -> None:
    """Measure the TFLOPS of a large matrix product, in the dtype that training uses."""
    import torch

    dtype, side = fastest_dtype(run), side_for(run, 16)
    _record_problem(run, f"{side}x{side}x{side}")
    exact = Product(run, (side, side, side), dtype, exact=True)
    output = torch.mm(exact.left, exact.right)
    exact.verify(output, "the product")
    del exact
    # Timed on normal values, as in training. Ones and zeros draw less power, and so run at a higher clock.
    product = Product(run, (side, side, side), dtype, exact=False)
    work = functools.partial(torch.mm, product.left, product.right, out=output)
    with run.timing():
        seconds = _mean_seconds(run, work, _SUSTAINED_BATCHES) if run.on_gpu else _best_seconds(run, work)
    product.verify(output, "the timed product")
    run.measure(f"gemm_{dtype}", _rounded(2 * side**3 / seconds / 1e12), "TFLOPS")


@check("speed", params=_in_quick("memory"), gpu_memory=_GPU_MEMORY)
def speed_of_memory(run: Run) -> None:
    """Measure memory bandwidth: the bytes read and written in a copy that is too large for any cache."""
    import torch

    size = _size(run, 512 * _MIB if run.on_gpu else 128 * _MIB)
    source, pattern = _filled(run, size)
    target = torch.zeros_like(source)
    with run.timing():
        seconds = _best_seconds(run, lambda: target.copy_(source))
    _verify_copy(run, target, pattern, "the copy")
    peak = _sensors(run).memory_peak() if run.on_gpu else None
    run.measure("memory_copy", _rounded(2 * size / seconds / 1e9), "GB/s", peak=peak)


@check("speed", params=[{"id": "copies"}], devices=["cuda"], level="full", gpu_memory=_GPU_MEMORY)
def speed_of_copies(run: Run) -> None:
    """Measure copies to pinned memory and back. GPUs may share a PCIe switch, so they take turns."""
    import torch

    size = _size(run, 64 * _MIB)
    source, pattern = _filled(run, size)
    with _sensors(run).on_nearby_cores():  # Memory on the other socket can be three times slower to reach.
        host = torch.empty(source.shape, dtype=source.dtype, pin_memory=True).zero_()
    target = torch.zeros_like(source)
    with run.timing(whole_host=True):
        out = _mean_seconds(run, lambda: host.copy_(source, non_blocking=True), _BATCHES)
        back = _mean_seconds(run, lambda: target.copy_(host, non_blocking=True), _BATCHES)
    _verify_copy(run, target, pattern, "the copy to the host and back")
    # On a healthy host these differ by up to 30% from run to run.
    run.record(over_link=True, host_bound=True)
    peak = _sensors(run).link_peak()
    run.measure("host_to_device", _rounded(size / back / 1e9), "GB/s", peak=peak)
    run.measure("device_to_host", _rounded(size / out / 1e9), "GB/s", peak=peak)


@check("speed", params=[{"id": "launches"}], level="full")
def speed_of_launches(run: Run) -> None:
    """Measure the rate of kernel launches, as the best of many trials: other work can only slow one down."""
    values = run.randn(16).mul(8).round()
    counters, one = run.put(values), run.put(values * 0 + 1)
    counters.add_(one)
    best = math.inf
    with run.timing(whole_host=True):
        for _ in range(_LAUNCH_TRIALS):
            started = time.perf_counter()
            for _ in range(_LAUNCHES):
                counters.add_(one)
            _synchronize(run)
            best = min(best, time.perf_counter() - started)
    run.verify(counters, values + 1 + _LAUNCH_TRIALS * _LAUNCHES, "the count of the kernels", precision="exact")
    run.record(host_bound=True, problem=f"{_LAUNCHES} additions on {_processor()}")
    run.measure("kernel_launches", _rounded(_LAUNCHES / best / 1e3), "1/ms")


@check("speed", params=[{"id": "peer"}], requires=["gpus>=2"], devices=["cuda"], level="full", gpu_memory=_GPU_MEMORY)
def speed_of_peer_copies(run: Run) -> None:
    """Measure a copy from the next GPU to this one. Over all GPUs, each also sends once."""
    import torch

    peer = (torch.cuda.current_device() + 1) % torch.cuda.device_count()
    size = _size(run, 128 * _MIB)
    target, pattern = _filled(run, size)
    source = target.to(f"cuda:{peer}", copy=True)
    target.zero_()
    with run.timing(whole_host=True):
        seconds = _best_seconds(run, lambda: target.copy_(source))
    _verify_copy(run, target, pattern, f"the copy from cuda:{peer}")
    direct = torch.cuda.can_device_access_peer(torch.cuda.current_device(), peer)
    run.record(over_link=True, problem=f"{size // _MIB} MiB from cuda:{peer}", direct_peer_access=direct)
    run.measure("peer_copy", _rounded(size / seconds / 1e9), "GB/s")


@check(
    "speed",
    params=[{"id": "all_reduce"}],
    requires=["gpus>=2"],
    level="full",
    distributed=True,
    group="ranks",
    gpu_memory=_GPU_MEMORY,
)
def speed_of_all_reduce(run: Run) -> None:
    """Measure the bus bandwidth as nccl-tests defines it, which does not depend on the number of ranks."""
    import torch.distributed as dist

    ranks, size = run.world_size, 128 * _MIB if run.on_gpu else 4 * _MIB
    own, pattern = _filled(run, size)
    # One for each call, so that every result can be verified. The first call is not timed.
    buffers = [own * (run.rank + 1) for _ in range(_BATCHES)]
    dist.all_reduce(buffers[0])
    with run.timing():
        seconds = min(_time(run, [functools.partial(dist.all_reduce, buffer) for buffer in buffers[1:]]))
    for buffer in buffers:
        _verify_copy(run, buffer, pattern * (ranks * (ranks + 1) // 2), "the sum")
    _record_problem(run, f"{size // _MIB} MiB among {ranks} ranks")
    run.record(over_link=True)
    run.measure("all_reduce_bus", _rounded(size / seconds / 1e9 * 2 * (ranks - 1) / ranks), "GB/s")


def _best_seconds(run: Run, work: Callable[[], object]) -> float:
    """Return the shortest time of one call of `work`, since whatever else happens can only slow it down."""
    return min(_time_batches(run, work, _BATCHES))


def _mean_seconds(run: Run, work: Callable[[], object], count: int) -> float:
    """Return the mean time of one call of `work` over `count` batches, without the batches that are outliers."""
    batches = _time_batches(run, work, count)
    longest = _OUTLIER_RATIO * statistics.median(batches)
    return statistics.mean(seconds for seconds in batches if seconds <= longest)


def _time_batches(run: Run, work: Callable[[], object], count: int) -> list[float]:
    """Repeat `work` in `count` batches, and return the seconds per call in each."""
    repeats = math.ceil(_BATCH_SECONDS / max(min(_time(run, [work, work])), 1e-5))

    def batch() -> None:
        for _ in range(repeats):
            work()

    return [seconds / repeats for seconds in _time(run, [batch] * count)]


def _time(run: Run, steps: list[Callable[[], object]]) -> list[float]:
    """Return the seconds of each step. On a GPU they come from its own clock, so the host's delays do not count."""
    import torch

    if not run.on_gpu:
        moments = [time.perf_counter()]
        for step in steps:
            step()
            moments.append(time.perf_counter())
        return [end - start for start, end in zip(moments, moments[1:])]
    events = [torch.cuda.Event(enable_timing=True) for _ in range(len(steps) + 1)]
    events[0].record()
    for step, event in zip(steps, events[1:]):
        step()
        event.record()
    _synchronize(run)
    return [start.elapsed_time(end) / 1e3 for start, end in zip(events, events[1:])]


def _synchronize(run: Run) -> None:
    import torch

    if run.on_gpu:
        torch.cuda.synchronize()


def _size(run: Run, wanted: int) -> int:
    size = wanted
    while size > free_bytes(run) // 4 and size > 64 * _MIB:
        size //= 2
    _record_problem(run, f"{size // _MIB} MiB")
    return size


def _filled(run: Run, size: int) -> tuple[Tensor, Tensor]:
    """Fill `size` bytes on the device with rows of one pattern of small integers. Return them and the pattern."""
    pattern = run.randn(_PERIOD).mul(4).round()
    return run.put(pattern).repeat(size // 4 // _PERIOD, 1), pattern


def _verify_copy(run: Run, copy: Tensor, pattern: Tensor, what: str) -> None:
    run.verify(copy.amin(0), pattern, what, precision="exact")
    run.verify(copy.amax(0), pattern, what, precision="exact")


def _record_problem(run: Run, problem: str) -> None:
    """Record what was timed. Measurements are compared only where this is equal."""
    run.record(problem=problem if run.on_gpu else f"{problem} on one thread of {_processor()}")


def _processor() -> str:
    model = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(errors="replace"), re.M)
    return model[1] if model else platform.machine()


def _sensors(run: Run) -> Sensors:
    from ..matrix.sensors import sensors_of

    return sensors_of(run.device)


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")
