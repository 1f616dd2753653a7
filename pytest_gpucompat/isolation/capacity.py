"""How many children this host has room for."""

from __future__ import annotations

import contextlib
import math
import os
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Sequence

from ..matrix.hardware import Gpu
from .jobs import Job

# GiB for one process with its context and library handles, and what to leave free.
GPU_MEMORY_PER_PROCESS = 1.1
_GPU_MEMORY_RESERVE = 0.3
_RAM_PER_PROCESS = 1.4
_RAM_RESERVE = 1.0


@dataclass(frozen=True)
class Capacity:
    cores: int
    ram: float
    gpus: tuple[Gpu, ...] = ()

    def fits(self, jobs: Sequence[Job]) -> bool:
        """Whether these jobs can run side by side."""
        processes = Counter(device for job in jobs for device in job.devices)
        total = sum(processes.values())
        # One more than the cores, because a process spends part of its time waiting for the driver.
        if total > self.cores + 1 or total * _RAM_PER_PROCESS + _RAM_RESERVE > self.ram:
            return False
        for gpu in self.gpus:
            device = f"cuda:{gpu.index}"
            if gpu.exclusive and processes[device] > 1:
                return False
            needed = sum((GPU_MEMORY_PER_PROCESS + job.gpu_memory) * job.devices.count(device) for job in jobs)
            if processes[device] and needed + _GPU_MEMORY_RESERVE > free_gib(gpu):
                return False
        return True


def free_gib(gpu: Gpu) -> float:
    """A GPU that does not say is taken for a small one."""
    return 4.0 if gpu.free_mib is None else gpu.free_mib / 1024


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0))
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join(map(_cgroup, files)).split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores


def available_ram() -> float:
    """GiB, within the container's limit."""
    match = re.search(r"MemAvailable: +(\d+)", Path("/proc/meminfo").read_text())
    available = int(match[1]) * 1024 if match else math.inf
    for limit, statistics in (
        ("memory.max", "memory.stat"),
        ("memory/memory.limit_in_bytes", "memory/memory.stat"),
    ):
        with contextlib.suppress(OSError, ValueError):
            ceiling = int(_cgroup(limit))
            used = re.search(r"^(?:anon|total_rss) (\d+)", _cgroup(statistics), re.M)
            available = min(available, ceiling - (int(used[1]) if used else 0))
    return available / 2**30


def _cgroup(name: str) -> str:
    """From the nearest group, going up from this process's own, that sets a limit in that file's kind."""
    own = re.search(r"^0::/(.*)", Path("/proc/self/cgroup").read_text(), re.M)
    group = Path(own[1] if own else "")
    limit = "memory.max" if name == "memory.stat" else name
    for folder in (group, *group.parents):
        with contextlib.suppress(OSError):
            if not Path("/sys/fs/cgroup", folder, limit).read_text().startswith("max"):
                return Path("/sys/fs/cgroup", folder, name).read_text()
    raise FileNotFoundError(name)
