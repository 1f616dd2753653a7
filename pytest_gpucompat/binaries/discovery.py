"""Which packages to audit, and what each audit is told. Runs in the parent process."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import re
from collections import Counter
from typing import Iterator, Sequence, TypedDict

from ..matrix import loaded_libraries
from ..matrix.facts import Matrix
from ..matrix.installed import Libraries
from ..matrix.known_libraries import known_libraries
from ..matrix.requirements import Dependency, dependencies, without_build
from ..model.words import DeviceKind
from .elf import BadBinary, Elf
from .packages import Package, cuda_build_fix, installed_packages, recorded_files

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
    """Yield the audit of each installed package of the GPU stack, torch first."""
    packages, audited = _scan(matrix.installed)
    hardware = matrix.hardware
    # A target is some other host's GPU, whose driver the audit works out.
    gpus: dict[str, str | None] = dict.fromkeys(targets)
    if device == DeviceKind.CUDA:
        gpus.update(dict.fromkeys((gpu.sm for gpu in hardware.gpus), hardware.driver_cuda))
    overlaps = _overlaps(packages, {package.name for package in audited})
    provided = _nvidia_libraries(audited)
    audited_names = [package.name for package in audited]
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
            audited=audited_names if is_torch else (),
            overlaps=overlaps.get(package.name, []),
            pinned=pinned_libraries(packages, matrix) if is_torch else {},
            unreachable=hardware.warnings if is_torch else (),
        )


@functools.lru_cache(maxsize=1)
def _scan(installed: Libraries) -> tuple[list[Package], list[Package]]:
    """Return all packages with binaries, and those of the GPU stack. Cached, because two families of checks ask."""
    unrecorded = [library.import_name for library in known_libraries() if library.built_in_place]
    packages = installed_packages(installed, unrecorded)
    return packages, [package for package in packages if _belongs_to_the_gpu_stack(package)]


def _nvidia_libraries(packages: Sequence[Package]) -> list[str]:
    """Return the names by which NVIDIA's libraries in these packages are loaded."""
    sonames = set()
    for package in packages:
        for file in package.files:
            name = os.path.basename(file)
            if loaded_libraries.NVIDIA.match(name):
                # conda records libcublas.so.12.9.1.4, to which libcublas.so.12 is a link.
                sonames.add(re.sub(r"(\.so\.\d+)\..*", r"\1", name))
    return sorted(sonames)


def _overwritten(package: Package, packages: Sequence[Package]) -> list[str]:
    """Return the CPU build that has overwritten this package and a file that shows it, or an empty list.

    The builds of one library have names that differ only in their ending. The sizes tell whose files are on disk.
    """
    if package.name.endswith("-cpu"):
        return []
    stem = _BUILD_ENDING.sub("", package.name)
    for other in packages:
        if other.name == package.name or other.name not in (f"{stem}-cpu", stem):
            continue
        own = recorded_files(package)
        theirs = recorded_files(other)
        binaries_first = sorted(own.keys() & theirs.keys(), key=lambda file: (file not in package.files, file))
        for file in binaries_first:
            _, own_size = own[file]
            _, their_size = theirs[file]
            with contextlib.suppress(OSError):
                if own_size != their_size and their_size == str(os.path.getsize(file)):
                    return [f"{other.name} {other.version}", file]
    return []


def _belongs_to_the_gpu_stack(package: Package) -> bool:
    return bool(cuda_build_fix(package.name)) or any(_uses_the_gpu_stack(file, package) for file in package.files)


def _uses_the_gpu_stack(file: str, package: Package) -> bool:
    if loaded_libraries.NVIDIA.match(os.path.basename(file)):
        return True
    try:
        elf = Elf(file)
    except BadBinary:
        return _requires_torch(package) or _mentions_the_gpu_stack(file)
    return bool(elf.device_code) or any(map(loaded_libraries.concerns_the_gpu_stack, elf.needed))


def _requires_torch(package: Package) -> bool:
    required = dependencies(package.distribution) if package.distribution else []
    return Dependency("torch", optional=False) in required


def _mentions_the_gpu_stack(file: str) -> bool:
    """Search a damaged file for the names of torch's or CUDA's libraries, which often survive in it."""
    if os.path.isfile(file):
        with contextlib.suppress(OSError), open(file, "rb") as stream:
            return bool(re.search(rb"\0lib(c10|torch|cudart)\w*\.so", stream.read(_LINK_TABLE_BYTES)))
    return False


def _overlaps(packages: Sequence[Package], audited: set[str]) -> dict[str, list[list[str]]]:
    """Find the pairs of packages that own one file, keyed by the package whose audit reports them."""
    owners_by_file: dict[str, list[Package]] = {}
    for package in packages:
        for file in package.files:
            owners_by_file.setdefault(file, []).append(package)

    recorded = functools.lru_cache(maxsize=None)(recorded_files)
    shared_files = {}
    for file, owners in owners_by_file.items():
        for one, other in itertools.combinations(owners, 2):
            # Two copies of the very same file do no harm.
            if file not in recorded(one) or recorded(one)[file] != recorded(other).get(file):
                shared_files[one, other] = file

    overlaps: dict[str, list[list[str]]] = {}
    for pair, file in shared_files.items():
        reporter = min((package.name for package in pair if package.name in audited), default="torch")
        labels = sorted(f"{package.name} {package.version}" for package in pair)
        overlaps.setdefault(reporter, []).append([*labels, file])
    return overlaps


def pinned_libraries(packages: Sequence[Package], matrix: Matrix) -> dict[str, list[str]]:
    """Return the path and the wheel of each CUDA library that torch ships or pins, by its file name."""
    required = set(matrix.installed.required_by("torch"))
    if "cuda-toolkit" in required:
        required.update(matrix.installed.required_by("cuda-toolkit"))
    pinned = {}
    for package in packages:
        if package.name == "torch" or (package.name in required and package.name.startswith("nvidia-")):
            for file in package.files:
                name = os.path.basename(file)
                if loaded_libraries.NVIDIA.match(name):
                    pinned[name] = [file, f"{package.name} {package.version}"]
    return pinned
