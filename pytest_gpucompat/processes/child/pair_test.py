"""In a child: one node's half of one pair test. Its ranks verify collectives with the other node's, and time a sum."""

from __future__ import annotations

import multiprocessing
import time
from typing import TYPE_CHECKING, Any, NamedTuple, Sequence

from ..deadline import polling
from ..jobs import Backend, Join
from .global_settings import default_settings
from .rendezvous import TORCH_TIMEOUT, gpu_identity, start_process_group

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

    from torch import Tensor
    from torch.distributed import Store

_GPU_BYTES = 64 << 20
_CPU_BYTES = 2 << 20
_SMALL_COUNT = 1 << 10
# The best counts. With so many, a busy CPU does not make a pair look slow.
_TRIALS = 25
# A slow link gets no further trial after this long, so that it is found slow and not hung.
_TRIAL_SECONDS = 1.0
_POLL_SECONDS = 0.1
_EXIT_SECONDS = 5.0
_MAX_ERROR_LENGTH = 300


class PairPlace(NamedTuple):
    """Where this member's ranks stand in a pair."""

    join: Join
    # The prefix of all this run's pair tests in the store, and below that the pair's own.
    prefix: str
    key: str
    backend: str
    world_size: int
    first_rank: int


class _WrongResult(Exception):
    """A collective gave other numbers than it should."""


def run_pair_test(store: Store, place: PairPlace, devices: Sequence[str], seconds: float) -> tuple[str | None, float]:
    """Run a rank on each device, and return the first error and the bus bandwidth in GB/s.

    If the other node has failed, this one gives up with neither.
    """
    import torch

    # A fork needs no new import of torch, but is impossible once a preload has started CUDA.
    context: Any = multiprocessing.get_context("spawn" if torch.cuda.is_initialized() else "fork")
    ranks = []
    for offset, device in enumerate(devices):
        receiver, sender = context.Pipe(duplex=False)
        process = context.Process(target=_run_rank, args=(sender, place, place.first_rank + offset, device))
        process.start()
        sender.close()
        ranks.append((process, receiver))
    try:
        error, speed = _wait_for_ranks(store, place.key, [receiver for _, receiver in ranks], seconds)
        if error:
            store.add(f"{place.key}/failed", 1)
        else:  # Ranks that leave early would break the connections of those that are still at work.
            _wait_for_partner(store, place, len(devices), seconds)
        return error, speed
    finally:
        for process, _ in ranks:
            process.kill()
        for process, receiver in ranks:
            process.join(_EXIT_SECONDS)
            receiver.close()


def _wait_for_ranks(store: Store, key: str, receivers: list[Connection], seconds: float) -> tuple[str | None, float]:
    speeds = []
    waiting = list(receivers)
    for _ in polling(seconds, _POLL_SECONDS):
        if store.add(f"{key}/failed", 0):
            return None, 0.0
        for receiver in [receiver for receiver in waiting if receiver.poll()]:
            waiting.remove(receiver)
            try:
                error, speed = receiver.recv()
            except EOFError:
                error, speed = "a rank crashed", 0.0
            if error:
                return error, 0.0
            speeds.append(speed)
        if not waiting:
            return None, min(speeds)
    return f"hung: no result within {seconds:g} s", 0.0


def _wait_for_partner(store: Store, place: PairPlace, own_ranks: int, seconds: float) -> None:
    store.add(f"{place.key}/finished", own_ranks)
    for _ in polling(seconds, _POLL_SECONDS):
        if store.add(f"{place.key}/finished", 0) >= place.world_size or store.add(f"{place.key}/failed", 0):
            return


def _run_rank(sender: Connection, place: PairPlace, rank: int, device: str) -> None:
    """The main function of a rank. It sends its result, and then waits to be ended."""
    try:
        with default_settings():
            store = _join_pair(place, rank, device)
            sender.send((None, _test_collectives(store, place, rank, device)))
    except Exception as error:
        text = str(error) if isinstance(error, _WrongResult) else f"{type(error).__name__}: {error}"
        sender.send((" ".join(text.split())[:_MAX_ERROR_LENGTH], 0.0))
    time.sleep(TORCH_TIMEOUT.total_seconds())


def _join_pair(place: PairPlace, rank: int, device: str) -> Store:
    import torch
    import torch.distributed as dist

    if device != "cpu":
        torch.cuda.set_device(device)
    connection = dist.TCPStore(place.join.address, place.join.port, is_master=False, timeout=TORCH_TIMEOUT)
    store = dist.PrefixStore(f"{place.prefix}/{place.key}/ranks", connection)
    store.set(f"gpu/{rank}", gpu_identity(device))
    gpus = {store.get(f"gpu/{other}") for other in range(place.world_size)}
    shares_gpus = len(gpus) < place.world_size
    group_store = dist.PrefixStore("group", store)
    start_process_group(group_store, Backend(place.backend), rank, place.world_size, device, shares_gpus)
    return store


def _test_collectives(store: Store, place: PairPlace, rank: int, device: str) -> float:
    """Verify three collectives, and return the best bus bandwidth of a large sum, as nccl-tests defines it."""
    import torch
    import torch.distributed as dist

    ranks = place.world_size
    size = _CPU_BYTES if place.backend == Backend.GLOO else _GPU_BYTES
    # Small whole numbers, whose sums are exact.
    pattern = torch.arange(size // 4, device=device).remainder(251).float()
    small = pattern[:_SMALL_COUNT]

    gathered = [torch.zeros_like(small) for _ in range(ranks)]
    dist.all_gather(gathered, small + rank)
    _verify(torch.stack(gathered), torch.stack([small + other for other in range(ranks)]), "all_gather")
    for source in (0, ranks - 1):
        received = small + rank
        dist.broadcast(received, source)
        _verify(received, small + source, "broadcast")

    expected = pattern * ranks + ranks * (ranks - 1) // 2
    times = []
    for trial in range(_TRIALS):
        summed = pattern + rank
        _synchronize(device)
        started = time.perf_counter()
        dist.all_reduce(summed)
        _synchronize(device)
        times.append(time.perf_counter() - started)
        _verify(summed, expected, "all_reduce")
        # NCCL connects in its first large sum, so that one does not count towards the limit.
        counted = times[1:] if place.backend == Backend.NCCL else times
        if rank == 0:
            store.set(f"enough/{trial}", "yes" if sum(counted) > _TRIAL_SECONDS else "no")
        if store.get(f"enough/{trial}") == b"yes":
            break
    return size / min(times) / 1e9 * 2 * (ranks - 1) / ranks


def _verify(actual: Tensor, expected: Tensor, collective: str) -> None:
    wrong = int((actual != expected).sum())
    if wrong:
        raise _WrongResult(f"{collective} gave {wrong:,} wrong values of {actual.numel():,}")


def _synchronize(device: str) -> None:
    import torch

    if device != "cpu":
        torch.cuda.synchronize()
