"""Placing a case on devices: the jobs that run it, or why it is skipped on a device."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from typing import Dict, List, Sequence

from ..api.declaring import Variant
from ..matrix.conditions import unmet
from ..matrix.facts import Matrix
from ..matrix.hardware import Gpu
from ..model.findings import DetectionError
from ..model.words import DeviceKind
from ..processes.capacity import GPU_MEMORY_PER_PROCESS, available_ram, free_gib, ram_for
from ..processes.jobs import Backend, Job, Join, Startup
from .plan import Case, undecided


@dataclass(frozen=True)
class Placement:
    """The devices that share one outcome, and either the job that gives it or the reason to skip."""

    devices: tuple[str, ...]
    job: Job | None = None
    skip: str | None = None
    # The skip comes from the hardware, so no library is to blame for it.
    optional: bool = False


Placed = Dict[Case, List[Placement]]


def jobs_of(placements: Sequence[Placement]) -> list[Job]:
    return [placement.job for placement in placements if placement.job]


def place(
    case: Case,
    matrix: Matrix,
    startup: Startup,
    join: Join | None = None,
    only: str | None = None,
    world_size: int | None = None,
) -> list[Placement]:
    """Place a case on every visible GPU, or on the CPU. `only` names one device in place of all."""
    assert case.check and case.variant
    on_gpu = case.device == DeviceKind.CUDA and not case.check.discover
    gpus = matrix.hardware.gpus if on_gpu else ()
    if case.check.distributed:
        return [_place_ranks(case, matrix, startup, gpus, join, world_size)]
    # With no GPU detected, the attempt to open one is what tells why.
    gpus_by_device: dict[str, list[Gpu]] = {f"cuda:{gpu.index}": [gpu] for gpu in gpus}
    if not gpus:
        gpus_by_device = {"cuda:0" if on_gpu else "cpu": []}
    placements = []
    for device, own_gpus in gpus_by_device.items():
        if only in (None, device):
            placement = _if_conditions_unmet(case, matrix, startup, (device,), own_gpus)
            placements.append(placement or Placement((device,), _job(case, startup, (device,))))
    return placements


def _place_ranks(
    case: Case, matrix: Matrix, startup: Startup, gpus: Sequence[Gpu], join: Join | None, world_size: int | None
) -> Placement:
    """Place a distributed case: by default one rank on each GPU, or two on a lone device that can hold them."""
    assert case.check
    if join and join.local_members > 1 and gpus:
        gpus = [gpus[join.local_member % len(gpus)]]
    devices = tuple(f"cuda:{gpu.index}" for gpu in gpus)
    if not devices:
        devices = ("cuda:0" if case.device == DeviceKind.CUDA else "cpu",)
    if world_size is None:
        can_share = not any(gpu.exclusive or free_gib(gpu) < 2.2 * GPU_MEMORY_PER_PROCESS for gpu in gpus)
        alone = len(devices) == 1 and not (join and join.members > 1)
        world_size = 2 if alone and can_share else len(devices)
    elif world_size > len(devices) and any(gpu.exclusive for gpu in gpus):
        reason = f"needs {world_size} ranks, found {len(devices)} exclusive-process GPU(s) of one rank each"
        return Placement(devices, skip=reason, optional=True)
    ranks = tuple(devices[rank % len(devices)] for rank in range(world_size))
    backend = Backend.GLOO if case.device == DeviceKind.CPU or any(gpu.mig for gpu in gpus) else Backend.NCCL
    used = devices[:world_size]
    # The kernel would kill some of them, which looks like a fault. Joined hosts must all run the same checks.
    if len(used) > 2 and not join and available_ram() < ram_for(world_size):
        needs = f"needs {ram_for(world_size):.0f} GiB of RAM for {world_size} ranks, found {available_ram():.1f}"
        return Placement(used, skip=f"{needs}; ask the scheduler for more", optional=True)
    return _if_conditions_unmet(case, matrix, startup, used, gpus) or Placement(
        used, _job(case, startup, ranks, backend, join)
    )


def _if_conditions_unmet(
    case: Case, matrix: Matrix, startup: Startup, devices: tuple[str, ...], gpus: Sequence[Gpu]
) -> Placement | None:
    """Return a skip if a condition is unmet, a failing job if one cannot be decided, and else None."""
    doubt = None
    for condition in sorted(case.conditions, key=lambda condition: not condition.is_library):
        try:
            problems = unmet([condition], matrix, gpus)
        except DetectionError as error:
            # A library of unknown version is tried. On a GPU of unknown kind, the check might blame a healthy stack.
            if not condition.is_library:
                doubt = str(error)
            continue
        if problems:
            return Placement(devices, skip="; ".join(problems), optional=not condition.is_library)
    if doubt is None:
        return None
    stand_in = Case(case.name, case.device, undecided, Variant({"problem": doubt}, ""))
    return Placement(devices, _job(stand_in, startup, devices[:1]))


def _job(
    case: Case, startup: Startup, devices: tuple[str, ...], backend: Backend | None = None, join: Join | None = None
) -> Job:
    assert case.check and case.variant
    check = case.check
    if check.preload:
        startup = replace(startup, preload=tuple(dict.fromkeys((*check.preload, *startup.preload))))
    group = check.group
    opens_all_gpus = "gpus>=2" in case.variant.requires and not check.distributed
    if join:  # Joined hosts must go through their checks in one order, so those share one spawn.
        group = "joined"
    elif check.own_process:
        group = case.name
    elif opens_all_gpus:  # Its contexts last as long as its process.
        group += "-peers"
    return Job(
        startup,
        *check.address,
        json.dumps(case.variant.params, sort_keys=True),
        devices,
        group=group,
        backend=backend,
        join=join,
        audit=check.audit,
        imports=check.imports,
        keeps_settings=check.keeps_settings,
        gpu_memory=check.gpu_memory,
        burn=check.burn,
        opens_all_gpus=opens_all_gpus,
    )
