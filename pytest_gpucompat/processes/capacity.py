"""Work out how much room this host has: for child processes, and for the tensors of a reference or a replay."""

from __future__ import annotations

import contextlib
import math
import os
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Iterator, Sequence

from ..matrix.hardware import Gpu
from .jobs import Job

if TYPE_CHECKING:
    import torch

# GiB for one process with its context and library handles, and what to leave free.
GPU_MEMORY_PER_PROCESS = 1.1
_GPU_MEMORY_RESERVE = 0.3
_RAM_PER_PROCESS = 1.4
_RAM_PER_FURTHER_CONTEXT = 0.3
_RAM_RESERVE = 1.0


@dataclass(frozen=True)
class Capacity:
    """What the host has free when a run starts. `ram` is in GiB."""

    cores: int
    ram: float
    gpus: tuple[Gpu, ...] = ()

    def fits(self, jobs: Sequence[Job]) -> bool:
        """Whether these jobs can run side by side."""
        processes = Counter(device for job in jobs for device in job.devices)
        total = sum(processes.values())
        # One more than the cores, because a process spends part of its time waiting for the driver. Audits have a
        # lower priority and use the time that the others leave, so they count apart.
        audits = sum(job.audit for job in jobs)
        if max(audits, total - audits) > self.cores + 1:
            return False
        ram = ram_for(total)
        for gpu in self.gpus:
            device = f"cuda:{gpu.index}"
            visitors = sum(job.opens_all_gpus and device not in job.devices for job in jobs)
            if gpu.exclusive and processes[device] + visitors > 1:
                return False
            needed = sum((GPU_MEMORY_PER_PROCESS + job.gpu_memory) * job.devices.count(device) for job in jobs)
            needed += visitors * GPU_MEMORY_PER_PROCESS
            ram += visitors * _RAM_PER_FURTHER_CONTEXT
            if gpu.shares_ram:
                ram += needed
            elif needed and needed + _GPU_MEMORY_RESERVE > free_gib(gpu):
                return False
        return ram <= self.ram


def ram_for(processes: int) -> float:
    """Return the GiB of the host's memory that this many children need."""
    return processes * _RAM_PER_PROCESS + _RAM_RESERVE


def free_gib(gpu: Gpu) -> float:
    """Return the GPU's free memory. One that does not say is taken for a small one."""
    return 4.0 if gpu.free_mib is None else gpu.free_mib / 1024


def usable_cores(root: Path = Path("/")) -> int:
    """Return the number of cores, within the limits of the container or the scheduler's job."""
    cores = len(os.sched_getaffinity(0))
    for group in _cgroups("cpu", root):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):
                text = " ".join((group / name).read_text() for name in files)
                quota, period = map(int, text.split())
                if quota > 0:
                    cores = min(cores, math.ceil(quota / period))
    return cores


def available_ram(root: Path = Path("/")) -> float:
    """Return the GiB that are free, within the limits of the container or the scheduler's job."""
    match = re.search(r"MemAvailable: +(\d+)", (root / "proc/meminfo").read_text())
    available = int(match[1]) * 1024 if match else math.inf
    for group in _cgroups("memory", root):
        for limit in ("memory.max", "memory.limit_in_bytes"):
            with contextlib.suppress(OSError, ValueError):
                ceiling = int((group / limit).read_text())
                used = re.search(r"^(?:anon|total_rss) (\d+)", (group / "memory.stat").read_text(), re.M)
                available = min(available, ceiling - (int(used[1]) if used else 0))
    return available / 2**30


def free_bytes(device: torch.device) -> int:
    """Return the free bytes of a GPU, with those that torch has cached, or of the host within the job's limits."""
    import torch

    if device.type == "cpu":
        return int(available_ram() * 2**30)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(torch.cuda.mem_get_info(device)[0] + cached)


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """Yield this process's control group and all above it, since any may hold the tightest limit."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        # Version 1 has a tree for each controller; version 2 has one tree, and names none.
        if not controllers or controller in controllers.split(","):
            tree = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (tree / folder for folder in (group, *group.parents))
