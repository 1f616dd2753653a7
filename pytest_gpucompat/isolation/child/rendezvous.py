"""In a spawned rank: find the other ranks, on this host or across a torchrun job."""

from __future__ import annotations

import json
import os
import socket
import time
from datetime import timedelta
from pathlib import Path
from typing import Any, MutableMapping, Sequence

# The engine's deadline ends a wait, with a stack dump; torch's own must not come first.
_PATIENCE = timedelta(days=1)


class Team:
    def __init__(self, folder: Path, batch: Sequence[dict[str, Any]], slot: int) -> None:
        import torch.distributed as dist

        job = batch[0]
        devices, self._join = job["devices"], job["join"]
        self._serves_store = bool(self._join and self._join["hosts_store"] and slot == 0)
        if self._join:
            self._store = self._launchers_store(slot)
            self._store.set(f"count/{self._join['member']}", str(len(devices)))
            counts = [int(self._store.get(f"count/{member}")) for member in range(self._join["members"])]
            self.rank, self.size = sum(counts[: self._join["member"]]) + slot, sum(counts)
        else:
            self.rank, self.size = slot, len(devices)
            self._store = dist.FileStore(str(folder / "rendezvous"), self.size)
            self._store.set_timeout(_PATIENCE)
            _stay_on_loopback()

        usable = job["backend"] == "nccl" and dist.is_nccl_available()
        work = [[each["function"], each["params"], each["devices"][0][:3]] for each in batch]
        seats = self.exchange("seat", {"seat": _seat(devices[slot]), "nccl": usable, "work": work})
        others = [str(rank) for rank, seat in enumerate(seats) if seat["work"] != work]
        if others:
            raise RuntimeError(f"rank {', '.join(others)} selected other distributed checks or another device")
        self.backend = "nccl" if all(seat["nccl"] for seat in seats) else "gloo"
        if self.backend == "nccl" and len({seat["seat"] for seat in seats}) < self.size:
            pose_as_a_host(os.environ, self.rank)
        store = dist.PrefixStore("group", self._store)
        dist.init_process_group(self.backend, store=store, rank=self.rank, world_size=self.size)

    def tell(self, topic: str, value: Any) -> None:
        self._store.set(f"{topic}/{self.rank}", json.dumps(value, default=str))

    def exchange(self, topic: str, value: Any) -> list[Any]:
        """Every rank's value. It goes through the store, so it does not rely on the back end under test."""
        self.tell(topic, value)
        return [json.loads(self._store.get(f"{topic}/{rank}")) for rank in range(self.size)]

    def leave(self) -> None:
        import torch.distributed as dist

        dist.destroy_process_group()
        self.exchange("left", None)
        if self._join:
            # The store dies with the first member, which therefore goes last.
            self._store.add("gone", 1)
            while self.rank == 0 and self._store.add("gone", 0) < self.size:
                time.sleep(0.01)

    def _launchers_store(self, slot: int) -> Any:
        import torch.distributed as dist

        join = self._join
        store = dist.TCPStore(join["address"], join["port"], is_master=self._serves_store, timeout=_PATIENCE)
        # The store keeps an earlier run's addresses, so each run in this job counts itself a new prefix.
        visit = store.add(f"{join['key']}/visits/{join['member']}/{slot}", 1)
        return dist.PrefixStore(f"{join['key']}/{visit}", store)


def pose_as_a_host(environ: MutableMapping[str, str], rank: int) -> None:
    """NCCL refuses two ranks on one GPU of one host, but lets two hosts talk over sockets."""
    environ["NCCL_HOSTID"] = f"gpucompat-{rank}"
    # Multi-node NVLink would join the hosts into one again.
    environ["NCCL_MNNVL_ENABLE"] = "0"
    # A plugin would otherwise come before sockets. A network that the user named is under test, so it stays.
    if environ.setdefault("NCCL_NET", "Socket").lower() == "socket":
        environ.setdefault("NCCL_IB_DISABLE", "1")


def _stay_on_loopback() -> None:
    # An interface that the user named is left alone: if it is wrong, training would fail too.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")


def _seat(device: str) -> str:
    """Equal for ranks that share a GPU."""
    import torch

    uuid = getattr(torch.cuda.get_device_properties(device), "uuid", None) if device != "cpu" else None
    return str(uuid or (socket.gethostname(), os.environ.get("CUDA_VISIBLE_DEVICES"), device))
