"""Gather what is known of a failing process and its host, as the named facts that the causes refer to."""

from __future__ import annotations

import contextlib
import os
import shutil
from dataclasses import dataclass, field, replace
from typing import Iterator, Mapping

from ..binaries.compatibility import cuda_that_dropped, first_cuda_if_newer
from ..binaries.discovery import pinned_libraries
from ..binaries.elf import BadBinary, Elf
from ..binaries.mixed import strays
from ..binaries.packages import installed_packages
from ..matrix.facts import Matrix
from ..matrix.hardware import Gpu
from ..matrix.loaded_libraries import CUDA_SYMBOL
from ..matrix.requirements import without_build
from ..matrix.versions import release
from ..model.masking import is_recorded
from ..processes.jobs import EnvironChange, ProcessFacts
from .text.logs import LoggedMachine, cuda_of_build

_LOW_MIB, _PLENTY_MIB = 1024, 4096
_SMALL_SHM_MIB, _LARGE_SHM_MIB = 64, 1024
_FIRST_TORCH_FOR_NUMPY_2 = (2, 3)
_CULPRITS_IN_A_LOG = dict.fromkeys(["torch_cpu_only", "cuda_predates_gpu", "cuda_dropped_gpu"], "torch")


@dataclass
class Facts:
    """What is known beside the text of an error. The names of facts are those in `confirmed_by` and `ruled_out_by`."""

    # By the name of each fact that holds, the lines that show it.
    evidence: dict[str, list[str]] = field(default_factory=dict)
    # By the name of a fact, the package or folder that it points at.
    culprits: dict[str, str] = field(default_factory=dict)
    # Worth showing whatever the cause.
    context: list[str] = field(default_factory=list)
    torch_kernel_ran: bool | None = None
    # The files that the evidence points at.
    suspects: list[str] = field(default_factory=list)
    # All the facts were read in a log, and none was measured.
    pasted: bool = False

    def lines(self) -> list[str]:
        """Return all the evidence, for a report."""
        lines = []
        for evidence in self.evidence.values():
            lines += evidence
        return lines + self.context


class FactGatherer:
    """Gathers the facts of failures on this host.

    Making one reads the installed packages, so do it once, after something has failed. Then call `facts` for each.
    """

    def __init__(self, matrix: Matrix) -> None:
        self._matrix = matrix
        packages = installed_packages(matrix.installed)
        self._pinned = pinned_libraries(packages, matrix)
        self._owners: dict[str, str] = {}
        for package in packages:
            self._owners.update(dict.fromkeys(package.files, f"{package.name} {package.version}"))

    def owner(self, path: str) -> str:
        """Return the name and version of the package that installed a file."""
        return self._owners.get(path) or self._owners.get(os.path.realpath(path), "no installed package")

    def facts(self, device: str = "cuda:0", process: ProcessFacts | None = None, preload: str = "") -> Facts:
        """Return the facts of one failure. `process` is what it recorded, and `preload` is its LD_PRELOAD."""
        process = process or ProcessFacts()
        facts = Facts(torch_kernel_ran=process.torch_kernel_ran)
        hardware, torch = self._matrix.hardware, self._matrix.torch_build
        gpu = next((gpu for gpu in hardware.gpus if f"cuda:{gpu.index}" == device), None)
        sm = gpu.sm if gpu else None
        cuda = torch.cuda if torch else None
        found = [
            *self._device_facts(gpu, device),
            *_version_facts(sm, cuda, hardware.driver, hardware.driver_cuda),
            *_memory_facts(gpu, process),
            *self._library_facts(process, preload, facts),
        ]
        for name, evidence in found:
            facts.evidence.setdefault(name, []).append(evidence)
        facts.context += _describe_changes(process.changes)
        return facts

    def _device_facts(self, gpu: Gpu | None, device: str) -> Iterator[tuple[str, str]]:
        hardware, torch = self._matrix.hardware, self._matrix.torch_build
        notes = "; ".join(hardware.notes)
        if "mismatch" in notes.lower():  # NVML's own words.
            yield "nvml_mismatch", notes
        elif device != "cpu" and not hardware.gpus and not hardware.error:
            yield "no_gpu", f"no GPU is visible ({notes or 'NVML lists none'})"
        if torch and torch.version and not torch.cuda and device != "cpu":
            yield "torch_cpu_only", f"torch {torch.version} was built without CUDA"
        if gpu and gpu.exclusive:
            yield "exclusive", f"{gpu.name} is in exclusive-process mode"

    def _library_facts(self, process: ProcessFacts, preload: str, facts: Facts) -> Iterator[tuple[str, str]]:
        """Yield the facts about the loaded CUDA libraries, and add the stray ones to the suspects in `facts`."""
        stray = strays(process.loaded, self._pinned)
        for path, wheel in stray.items():
            facts.culprits.setdefault("shadowed", os.path.dirname(path))
            yield "shadowed", f"loaded {path} (from {self.owner(path)}) in place of the copy in {wheel}"
        replaced = {}
        for path in preload.replace(":", " ").split():
            if names := _cuda_exports(path):
                replaced[path] = names
        facts.suspects += [*replaced, *stray]
        for path, names in replaced.items():
            facts.culprits["shadowed"] = path
            yield "shadowed", f"LD_PRELOAD has {path}, which replaces {', '.join(names[:4])}"
        if self._pinned and process.loaded and not stray and not replaced:
            yield "all_libraries_pinned", "every CUDA library came from the wheel that torch pins"


def with_logged_facts(measured: Facts, machine: LoggedMachine) -> Facts:
    """Add what a log says of its machine. What was measured of the GPU and the driver overrules it."""
    found = list(_package_facts(machine))
    if not measured.evidence:
        found += _version_facts(machine.capability, machine.torch_cuda, machine.driver, machine.driver_cuda)
        if machine.torch_cpu_only:
            found.append(("torch_cpu_only", f"torch {machine.torch or 'itself'} was built without CUDA"))
        if machine.free_mib is not None and machine.free_mib < _LOW_MIB:
            found.append(("memory_low", f"{machine.free_mib} MiB of GPU memory was free"))
    logged = {name: [f"by the log, {evidence}"] for name, evidence in found}
    culprits = {name: culprit for name, culprit in _CULPRITS_IN_A_LOG.items() if name in logged}
    return replace(
        measured,
        evidence={**logged, **measured.evidence},
        culprits={**culprits, **measured.culprits},
        pasted=not measured.evidence,
    )


def _package_facts(machine: LoggedMachine) -> Iterator[tuple[str, str]]:
    packages, torch = machine.packages, release(machine.torch or "")[:2]
    if torch and torch < _FIRST_TORCH_FOR_NUMPY_2 and release(packages.get("numpy", "")) >= (2,):
        yield "numpy_too_new", f"torch {machine.torch} was built for numpy 1, and numpy is {packages['numpy']}"
    for companion in ("torchvision", "torchaudio"):
        cuda = cuda_of_build(packages.get(companion, ""))
        if cuda and machine.torch_cuda and release(cuda)[0] != release(machine.torch_cuda)[0]:
            yield "cuda_builds_mixed", f"{companion} is for CUDA {cuda}, and torch for CUDA {machine.torch_cuda}"
    for library in ("nvidia-cudnn", "nvidia-nccl"):
        twins = [name for name in packages if without_build(name) == library]
        if len(twins) > 1:
            yield "twin_wheels", f"{' and '.join(twins)} are both installed, and own the same files"


def _version_facts(
    sm: str | None, cuda: str | None, driver: str | None, driver_cuda: str | None
) -> Iterator[tuple[str, str]]:
    """Yield the facts about how the GPU, the driver and torch fit. `cuda` is what torch was built with."""
    if sm and cuda:
        first = first_cuda_if_newer(sm, cuda)
        pair = f"torch has CUDA {cuda}, and the GPU is sm {sm}"
        if first:
            yield "cuda_predates_gpu", f"{pair}, which came with CUDA {first}"
        elif dropped := cuda_that_dropped(sm, cuda):
            yield "cuda_dropped_gpu", f"{pair}, which CUDA {dropped} dropped"
        else:
            yield "cuda_knows_gpu", pair
    if cuda and driver_cuda:
        pair = f"driver {driver} is for CUDA {driver_cuda}, and torch has CUDA {cuda}"
        # Within one major version a newer CUDA runs on an older driver, so that proves nothing either way.
        if release(driver_cuda)[0] < release(cuda)[0]:
            yield "driver_major_behind", pair
        elif release(driver_cuda) >= release(cuda)[:2]:
            yield "driver_current", pair


def _memory_facts(gpu: Gpu | None, process: ProcessFacts) -> Iterator[tuple[str, str]]:
    free = process.gpu_free_mib
    if free is None and gpu:
        free = gpu.free_mib
    if free is not None:
        name = "memory"
        if free < _LOW_MIB:
            name = "memory_low"
        elif (process.gpu_free_mib or 0) >= _PLENTY_MIB:  # Only the failing process can show that it had plenty.
            name = "memory_plenty"
        yield name, f"{free} MiB of GPU memory was free"
    with contextlib.suppress(OSError):
        usage = shutil.disk_usage("/dev/shm")
        room = usage.free >> 20
        name = "shm"
        if room <= _SMALL_SHM_MIB:
            name = "shm_small"
        elif room >= _LARGE_SHM_MIB:
            name = "shm_large"
        yield name, f"/dev/shm has {room} MiB free of {usage.total >> 20}"


def _describe_changes(changes: Mapping[str, EnvironChange]) -> Iterator[str]:
    """Describe what imports did to the variables that matter to CUDA."""
    for name, change in sorted(changes.items()):
        if is_recorded(name) and not change.is_torchs_own:
            who = f"import {' -> '.join(change.by)}" if change.by else "an import"
            yield f"{who} unset {name}" if change.after is None else f"{who} set {name}={change.after}"


def _cuda_exports(path: str) -> list[str]:
    """Return the CUDA functions that a library defines."""
    try:
        return sorted(symbol.decode(errors="replace") for symbol in Elf(path).symbols[0] if CUDA_SYMBOL.match(symbol))
    except BadBinary:
        return []
