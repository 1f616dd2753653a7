"""Which packages to audit, and what each audit is told. Runs in the pytest process."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import re
from collections import Counter
from typing import Iterator, Sequence, TypedDict

from ..matrix.facts import Matrix
from ..matrix.installed import Libraries
from ..matrix.known_libraries import known_libraries
from ..matrix.package_names import without_build
from ..matrix.requirements import Dependency, dependencies
from ..model.words import DeviceKind
from . import names
from .cpu_builds import cuda_build_fix
from .elf import BadBinary, Elf
from .packages import Package, installed_packages, recorded_files

_LINK_TABLE_BYTES = 4 << 20
_BUILD_ENDING = re.compile(r"(-gpu|-cu(da)?\d+x?)+$")


class Audit(TypedDict):
    """What the audit of one package is told. It goes to the child as JSON."""

    name: str
    version: str
    files: Sequence[str]
    modules: Sequence[str]
    # Each capability to audit for, with its driver's CUDA version where that is known.
    gpus: dict[str, str | None]
    wants_gpu: bool
    targets: Sequence[str]
    target_driver: str | None
    # The names of NVIDIA's libraries in all installed packages, where a package may look for them itself.
    provided: Sequence[str]
    # Another installed build of it is for another CUDA, and the import picks one.
    has_twin: bool
    # A CPU build that has overwritten it, and a file that shows it.
    overwritten: list[str]
    # Each is two packages and a file that both own.
    overlaps: list[list[str]]
    # For torch only: its `pinned_libraries`, the warnings about the hardware, and every audited package.
    audited: Sequence[str]
    pinned: dict[str, list[str]]
    unreachable: Sequence[str]


def plan_audits(matrix: Matrix, targets: Sequence[str], device: str, driver: str | None = None) -> Iterator[Audit]:
    """One for each installed package of the GPU stack, torch first."""
    packages, audited = _scan(matrix.installed)
    hardware = matrix.hardware
    # A target is some other host's GPU, whose driver the audit works out.
    gpus: dict[str, str | None] = dict.fromkeys(targets)
    if device == DeviceKind.CUDA:
        gpus.update(dict.fromkeys((gpu.sm for gpu in hardware.gpus), hardware.driver_cuda))
    overlaps = _overlaps(packages, {package.name for package in audited})
    file_names = (os.path.basename(file) for package in audited for file in package.files)
    provided = sorted({_soname(name) for name in file_names if names.NVIDIA.match(name)})
    builds = Counter(without_build(package.name) for package in audited if package.name != without_build(package.name))
    for package in sorted(audited, key=lambda package: (package.name != "torch", package.name)):
        is_torch = package.name == "torch"
        yield Audit(
            name=package.name,
            version=package.version,
            files=package.files,
            modules=package.modules,
            gpus=gpus,
            wants_gpu=bool(gpus or driver) or device == DeviceKind.CUDA,
            targets=targets,
            target_driver=driver,
            provided=provided,
            has_twin=builds[without_build(package.name)] > 1,
            overwritten=_overwritten(package, packages),
            audited=[each.name for each in audited] if is_torch else (),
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


def _soname(name: str) -> str:
    """conda records libcublas.so.12.9.1.4, to which libcublas.so.12 is a link."""
    return re.sub(r"(\.so\.\d+)\..*", r"\1", name)


def _overwritten(package: Package, packages: Sequence[Package]) -> list[str]:
    """Builds of one library have names that differ in their ending, and sizes tell whose files are there."""
    stem = _BUILD_ENDING.sub("", package.name)
    for other in packages:
        if other.name != package.name and other.name in (f"{stem}-cpu", stem) and not package.name.endswith("-cpu"):
            own, theirs = recorded_files(package), recorded_files(other)
            for file in sorted(own.keys() & theirs.keys(), key=lambda file: (file not in package.files, file)):
                with contextlib.suppress(OSError):
                    if own[file][1] != theirs[file][1] == str(os.path.getsize(file)):
                        return [f"{other.name} {other.version}", file]
    return []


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
    recorded = functools.lru_cache(maxsize=None)(recorded_files)
    shared = {
        (one, other): file
        for file, found in owners.items()
        for one, other in itertools.combinations(found, 2)
        # Two copies of the very same file do no harm.
        if file not in recorded(one) or recorded(one)[file] != recorded(other).get(file)
    }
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
