"""In a rank: find the other ranks, on this host or across a torchrun job, and start the process group with them."""

from __future__ import annotations

import json
import os
import socket
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, MutableMapping, NamedTuple, Sequence

from ...matrix.versions import release
from ..deadline import wait_until
from ..jobs import Backend, Job, Join

if TYPE_CHECKING:
    from torch.distributed import Store

# The parent's deadline ends a wait, with a stack dump. torch's own timeout must not come first.
TORCH_TIMEOUT = timedelta(days=1)
# From here on, NCCL ignores the current device and picks a GPU by LOCAL_RANK or the global rank, unless it is told.
_TORCH_THAT_NEEDS_DEVICE_ID = (2, 15)


class _RankFacts(NamedTuple):
    """What each rank tells the others before they choose a back end."""

    # Equal for ranks that share a GPU.
    gpu: str
    has_nccl: bool
    # The function, parameters and kind of device of each job.
    work: list[list[str]]


class Rendezvous:
    """This rank's link to the others, through a store, so that it does not rely on the back end under test.

    Making one waits for all the ranks and starts torch's default process group. After each job the ranks `exchange`
    their results, and after the last they `leave`.
    """

    def __init__(self, folder: Path, jobs: Sequence[Job], local_rank: int) -> None:
        import torch.distributed as dist

        devices = jobs[0].devices
        self._join = jobs[0].join
        if self._join:
            self._store = _store_of_torchrun(self._join, local_rank)
            counts = self._exchange_rank_counts(self._join, len(devices))
            self.rank = sum(counts[: self._join.member]) + local_rank
            self.world_size = sum(counts)
        else:
            self._store = local_store(folder / "rendezvous", len(devices))
            self.rank = local_rank
            self.world_size = len(devices)

        device = devices[local_rank]
        ranks = self._exchange_facts(jobs, device)
        self.backend = Backend.NCCL if all(rank.has_nccl for rank in ranks) else Backend.GLOO
        shares_gpus = len({rank.gpu for rank in ranks}) < self.world_size
        group_store = dist.PrefixStore("group", self._store)
        start_process_group(group_store, self.backend, self.rank, self.world_size, device, shares_gpus)

    def publish(self, topic: str, text: str) -> None:
        """Leave a text for the other ranks. Other hosts read it, so it is JSON and never a pickle."""
        self._store.set(f"{topic}/{self.rank}", text)

    def exchange(self, topic: str, text: str) -> list[str]:
        """Publish a text, and return every rank's once all have done so."""
        self.publish(topic, text)
        return [self._store.get(f"{topic}/{rank}").decode() for rank in range(self.world_size)]

    def leave(self) -> None:
        import torch.distributed as dist

        dist.destroy_process_group()
        self.exchange("left", "null")
        if self._join:
            self._store.add("gone", 1)
            if self.rank == 0:  # The store dies with the first member, which therefore goes last.
                wait_until(lambda: self._store.add("gone", 0) >= self.world_size)

    def _exchange_rank_counts(self, join: Join, ranks_here: int) -> list[int]:
        """Return how many ranks each member of the torchrun job brings."""
        self._store.set(f"count/{join.member}", str(ranks_here))
        return [int(self._store.get(f"count/{member}")) for member in range(join.members)]

    def _exchange_facts(self, jobs: Sequence[Job], device: str) -> list[_RankFacts]:
        import torch.distributed as dist

        has_nccl = jobs[0].backend == Backend.NCCL and dist.is_nccl_available()
        device_kind = device.partition(":")[0]
        work = [[job.function, job.params, device_kind] for job in jobs]
        texts = self.exchange("introduction", json.dumps(_RankFacts(gpu_identity(device), has_nccl, work)))
        ranks = [_RankFacts(*json.loads(text)) for text in texts]
        differing = [str(number) for number, rank in enumerate(ranks) if rank.work != work]
        if differing:
            raise RuntimeError(f"rank {', '.join(differing)} selected other distributed checks or another device")
        return ranks


def local_store(file: Path, world_size: int) -> Store:
    """Return a store for ranks that are all on this host, and keep their sockets on loopback."""
    import torch.distributed as dist

    # An interface that the user named is left alone: if it is wrong, training would fail too.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    store = dist.FileStore(str(file), world_size)
    store.set_timeout(TORCH_TIMEOUT)
    return store


def start_process_group(
    store: Store, backend: Backend, rank: int, world_size: int, device: str, shares_gpus: bool
) -> None:
    """Join torch's default group, which waits for all its ranks. `shares_gpus`: some GPU has more than one rank.

    The ranks of checks and of a project's tests both start their group this way.
    """
    import torch
    import torch.distributed as dist

    if backend == Backend.NCCL and shares_gpus:
        pose_as_a_host(os.environ, rank)
    options: dict[str, Any] = {}
    if needs_device_id(backend, torch.__version__):
        options["device_id"] = torch.device(device)
    dist.init_process_group(
        backend.value, store=store, rank=rank, world_size=world_size, timeout=TORCH_TIMEOUT, **options
    )


def needs_device_id(backend: Backend, torch_version: str) -> bool:
    """Tell whether the group must be bound to a device. In an older torch that would change how NCCL connects."""
    return backend == Backend.NCCL and release(torch_version) >= _TORCH_THAT_NEEDS_DEVICE_ID


def pose_as_a_host(environ: MutableMapping[str, str], rank: int) -> None:
    """Make NCCL take this rank for a host of its own. It refuses two ranks on one GPU of one host."""
    environ["NCCL_HOSTID"] = f"gpucompat-{rank}"
    # Multi-node NVLink would join the hosts into one again.
    environ["NCCL_MNNVL_ENABLE"] = "0"
    # A plugin would otherwise come before sockets. A network that the user named is under test, so it stays.
    if environ.setdefault("NCCL_NET", "Socket").lower() == "socket":
        environ.setdefault("NCCL_IB_DISABLE", "1")


def gpu_identity(device: str) -> str:
    """Return a text that is equal for ranks which share a GPU."""
    import torch

    if device != "cpu":
        uuid = getattr(torch.cuda.get_device_properties(device), "uuid", None)
        if uuid:
            return str(uuid)
    return str((socket.gethostname(), os.environ.get("CUDA_VISIBLE_DEVICES"), device))


def _store_of_torchrun(join: Join, local_rank: int) -> Store:
    import torch.distributed as dist

    from ...matrix.facts import machine_name  # Late, since every child loads this file before torch.

    is_master = join.hosts_store and local_rank == 0
    store = dist.TCPStore(join.address, join.port, is_master=is_master, timeout=TORCH_TIMEOUT)
    # With this, the pair tests can name a member that is lost later.
    store.set(f"{join.key}/machines/{join.member}", machine_name())
    store.add(f"{join.key}/named/{join.member}", 1)
    # The store keeps an earlier run's addresses, so each run in this job counts itself a new prefix.
    visit = store.add(f"{join.key}/visits/{join.member}/{local_rank}", 1)
    return dist.PrefixStore(f"{join.key}/{visit}", store)
