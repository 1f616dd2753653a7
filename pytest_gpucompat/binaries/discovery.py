"""Which packages to audit, and what each audit is told. Runs in the pytest process."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import re
from typing import Iterator, Sequence, TypedDict

from ..matrix.facts import Matrix
from ..matrix.installed import Libraries
from ..matrix.known_libraries import known_libraries
from ..matrix.requirements import Dependency, dependencies
from ..model.words import DeviceKind
from . import names
from .cpu_builds import cuda_build_fix
from .elf import BadBinary, Elf
from .packages import Package, installed_packages

_LINK_TABLE_BYTES = 4 << 20


class Audit(TypedDict):
    """What the audit of one package is told. It goes to the child as JSON."""

    name: str
    version: str
    files: Sequence[str]
    modules: Sequence[str]
    # Each capability to audit for, with its driver's CUDA version where that is known.
    gpus: dict[str, str | None]
    wants_gpu: bool
    # Each is two packages and a file that both own.
    overlaps: list[list[str]]
    # For torch only: its `pinned_libraries`, and the warnings about the hardware.
    pinned: dict[str, list[str]]
    unreachable: Sequence[str]


def plan_audits(matrix: Matrix, targets: Sequence[str], device: str) -> Iterator[Audit]:
    """One for each installed package of the GPU stack, torch first."""
    packages, audited = _scan(matrix.installed)
    hardware = matrix.hardware
    # A target is some other host's GPU, whose driver is unknown.
    gpus: dict[str, str | None] = dict.fromkeys(targets)
    if device == DeviceKind.CUDA:
        gpus.update(dict.fromkeys((gpu.sm for gpu in hardware.gpus), hardware.driver_cuda))
    overlaps = _overlaps(packages, {package.name for package in audited})
    for package in sorted(audited, key=lambda package: (package.name != "torch", package.name)):
        is_torch = package.name == "torch"
        yield Audit(
            name=package.name,
            version=package.version,
            files=package.files,
            modules=package.modules,
            gpus=gpus,
            wants_gpu=bool(gpus) or device == DeviceKind.CUDA,
            overlaps=overlaps.get(package.name, []),
            pinned=pinned_libraries(packages, matrix) if is_torch else {},
            unreachable=hardware.warnings if is_torch else (),
        )


@functools.lru_cache(maxsize=1)
def _scan(installed: Libraries) -> tuple[list[Package], list[Package]]:
    """All packages with binaries, and those of the GPU stack. Two families ask, while the ranks wait to start."""
    unrecorded = [library.import_name for library in known_libraries() if library.built_in_place]
    packages = installed_packages(installed, unrecorded)
    return packages, [package for package in packages if _belongs_to_the_gpu_stack(package)]


def _belongs_to_the_gpu_stack(package: Package) -> bool:
    return bool(cuda_build_fix(package.name)) or any(_uses_the_gpu_stack(file, package) for file in package.files)


def _uses_the_gpu_stack(file: str, package: Package) -> bool:
    if names.NVIDIA.match(os.path.basename(file)):
        return True
    try:
        elf = Elf(file)
    except BadBinary:
        return _requires_torch(package) or _mentions_the_gpu_stack(file)
    return bool(elf.device_code) or any(map(names.concerns_the_gpu_stack, elf.needed))


def _requires_torch(package: Package) -> bool:
    required = dependencies(package.distribution) if package.distribution else []
    return Dependency("torch", optional=False) in required


def _mentions_the_gpu_stack(file: str) -> bool:
    """A damaged file often still has the names of the libraries that it needs."""
    if os.path.isfile(file):
        with contextlib.suppress(OSError), open(file, "rb") as stream:
            return bool(re.search(rb"\0lib(c10|torch|cudart)\w*\.so", stream.read(_LINK_TABLE_BYTES)))
    return False


def _overlaps(packages: Sequence[Package], audited: set[str]) -> dict[str, list[list[str]]]:
    """By the audit that reports it: two packages and a file that both own."""
    owners: dict[str, list[Package]] = {}
    for package in packages:
        for file in package.files:
            owners.setdefault(file, []).append(package)
    shared = {pair: file for file, found in owners.items() for pair in itertools.combinations(found, 2)}
    reports: dict[str, list[list[str]]] = {}
    for pair, file in shared.items():
        reporter = min((package.name for package in pair if package.name in audited), default="torch")
        reports.setdefault(reporter, []).append([*sorted(f"{each.name} {each.version}" for each in pair), file])
    return reports


def pinned_libraries(packages: Sequence[Package], matrix: Matrix) -> dict[str, list[str]]:
    """By file name: the path and the wheel of each CUDA library that torch ships or pins."""
    wanted = set(matrix.installed.required_by("torch"))
    if "cuda-toolkit" in wanted:
        wanted.update(matrix.installed.required_by("cuda-toolkit"))
    return {
        os.path.basename(file): [file, f"{package.name} {package.version}"]
        for package in packages
        if package.name == "torch" or (package.name in wanted and package.name.startswith("nvidia-"))
        for file in package.files
        if names.NVIDIA.match(os.path.basename(file))
    }
