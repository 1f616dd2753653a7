"""Will it run? A package needs CUDA code that suits these GPUs, and the driver of the hosts that it is meant for.

Runs in a check's child, which has imported torch.
"""

from __future__ import annotations

import contextlib
import functools
import glob
import mmap
import multiprocessing
import os
import re
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from typing import Iterator, Mapping, NamedTuple

from ..matrix.loaded_libraries import NVIDIA, TORCH, unnumbered
from ..matrix.versions import release
from ..model.causes import finding
from ..model.findings import Finding
from ..model.words import Confidence, Severity
from .compatibility import (
    Code,
    cuda_of_driver,
    cuda_that_dropped,
    first_cuda_if_newer,
    first_driver,
    read_device_code,
    runs_on_driver,
)
from .elf import BadBinary, Elf
from .loader import read_elf
from .packages import CPU_BUILD_WORDS, GENERAL_FIX, Package, cuda_build_fix, has_optional_kernels

# cuFFT keeps most of its kernels outside the section that lists architectures.
_UNREADABLE_DEVICE_CODE = "libcufft"
# The others of NVIDIA's libraries, such as NVBLAS, come along in a wheel and are not called.
_CALLED = re.compile(r"lib(cublas(Lt)?|cudnn\w*|cusolver|cusparse(Lt)?|curand|nccl)(-[0-9a-f]{8})?")
# torch installs these everywhere, and calls them only on GPUs that have the hardware.
_USED_FROM = {"libcusparseLt": (8, 0)}
_NAMES_AN_ARCHITECTURE = re.compile(r"sm_?\d\d|_\d{2,3}[af](?![a-z])|hopper|blackwell")
# The libraries that hold torch's own kernels. Some builds split them in two.
_TORCH_KERNELS = re.compile(r"libtorch_cuda(_cu|_cpp)?")

# NVIDIA's container runtime and entry point put these on the loader's path where the host needs them.
_COMPAT_FOLDERS = ("/usr/local/cuda/compat", "/usr/local/cuda/compat/lib.real")
# JSON, which NVIDIA's container toolkit reads to decide whether to use the package.
_COMPAT_NOTE = b".note.cuda.fwd_compatibility"
# For packages without that note: the last CUDA whose images accept each branch. docs/audit.md has the sources.
_LAST_CUDA_ON_BRANCH = {
    418: (11, 8),
    440: (11, 4),
    450: (12, 2),
    460: (11, 6),
    470: (12, 8),
    510: (12, 1),
    515: (12, 1),
    520: (12, 0),
    525: (12, 4),
    535: (12, 8),
    550: (12, 8),
    560: (12, 8),
    565: (12, 8),
}


def cpu_build_findings(package: Package) -> Iterator[Finding]:
    """Yield an error if a package that is meant for a GPU was built without CUDA."""
    torch = sys.modules["torch"]
    if getattr(torch.version, "hip", None):
        return
    fix = cuda_build_fix(package.name)
    if package.name == "torch":
        if not torch.version.cuda:
            yield finding("cpu-only-build", "torch", [f"torch {torch.__version__} was built without CUDA"], fix)
        return
    binaries = [elf for elf in readable(package) if not _is_nvidias(elf)]
    links_cuda = any(NVIDIA.match(name) for elf in binaries for name in elf.needed)
    if not binaries or links_cuda or any(elf.device_code for elf in binaries):
        return
    evidence = [f"{package.name} {package.version} has no CUDA code in {', '.join(elf.path for elf in binaries[:3])}"]
    if fix:
        yield finding("cpu-only-build", package.name, evidence, fix)
        return
    # A package that we do not know may be for the CPU by design, unless its binary says otherwise.
    for elf in binaries:
        admission = _admits_cpu_build(elf)
        if admission:
            evidence.append(f"its binary says {admission!r}")
            yield finding("cpu-only-build", package.name, evidence, GENERAL_FIX)
            return


def architecture_findings(package: Package, gpus: Mapping[str, str | None]) -> Iterator[Finding]:
    """Yield a finding for each GPU that the package's device code does not cover.

    `gpus` has each capability, with its driver's CUDA version where that is known.
    """
    code: dict[Elf, Counter[frozenset[Code]]] = {}
    for elf in readable(package) if gpus else ():
        if elf.device_code and not os.path.basename(elf.path).startswith(_UNREADABLE_DEVICE_CODE):
            try:
                code[elf] = read_device_code(elf)
            except BadBinary as damage:
                evidence = [f"{elf.path} {damage}, so its architectures are unknown"]
                yield finding(
                    "corrupt-binary", package.name, evidence, severity=Severity.WARNING, confidence=Confidence.POSSIBLE
                )
    code = {elf: containers for elf, containers in code.items() if containers}
    own = [elf for elf in code if not _is_nvidias(elf) and not package.name.startswith("nvidia-")]
    torch_cuda = sys.modules["torch"].version.cuda
    for capability, driver_cuda in gpus.items():
        shares = {elf: _runnable_share(containers, capability, driver_cuda) for elf, containers in code.items()}
        gaps = []
        for elf, share in shares.items():
            # Many libraries keep some source files for one architecture, and choose among them at run time.
            too_little_runs = share == 0 or (elf in own and share < 0.5)
            if too_little_runs and _is_called_on(elf, capability):
                gaps.append(elf)
        if package.name == "torch":
            kernels = [elf for elf in own if _TORCH_KERNELS.fullmatch(_stem(elf))]
            # What torch links in, such as MAGMA, has its own list of architectures, and torch knows when to call it.
            if gaps and any(shares[elf] for elf in kernels) and _torch_lists(capability):
                gaps = []
            fatal = any(elf in gaps for elf in kernels)
        else:
            fatal = bool(own and package.modules) and not any(shares[elf] for elf in own)
            if own and (not fatal or has_optional_kernels(package.name) or all(map(_named_for_one_gpu, own))):
                usable = {unnumbered(elf.path) for elf in own if elf not in gaps}
                gaps = [elf for elf in gaps if unnumbered(elf.path) not in usable]
                gaps = [elf for elf in gaps if elf not in own or _left_behind(code[elf], capability, driver_cuda)]
                fatal = fatal and not has_optional_kernels(package.name)
        if gaps:
            worst = {elf: code[elf] for elf in sorted(gaps, key=lambda elf: elf not in own)[:3]}
            severity = Severity.ERROR if fatal else Severity.WARNING
            yield _gap_finding(package, worst, gpus, capability, severity, rebuildable=bool(own))
        first = first_cuda_if_newer(capability, torch_cuda) if package.name == "torch" and not fatal else None
        if first:
            evidence = [f"torch was built with CUDA {torch_cuda}, and {_sm(capability)} came with CUDA {first}"]
            evidence.append("its own kernels can run, but cuSOLVER, cuSPARSE, cuFFT and NVRTC may refuse this GPU")
            fix = f"Install a torch built with CUDA {first} or later."
            yield finding(
                "arch-unsupported", "torch", evidence, fix, severity=Severity.WARNING, confidence=Confidence.POSSIBLE
            )


class TargetDriver(NamedTuple):
    """The driver of the hosts that an image is meant for."""

    version: str
    # The newest CUDA that it runs, with the image's help. None if it is newer than any that is known.
    cuda: str | None
    # What became of the image's forward-compatibility package.
    notes: tuple[str, ...] = ()


def target_driver(version: str, library_path: str) -> TargetDriver:
    """Work out which CUDA a driver runs, with the help of any forward-compatibility package in this image.

    NVIDIA's forward-compatibility packages (cuda-compat) can bring a newer CUDA to an older driver.
    """
    own = cuda_of_driver(version)
    notes = []
    for package in _forward_packages(library_path):
        if own and release(package.cuda) > release(own):
            brings = f"{package.file} brings CUDA {package.cuda}"
            if release(version)[0] in package.branches:
                return TargetDriver(version, package.cuda, (f"{brings}, on data-centre GPUs only",))
            notes.append(f"{brings}, but NVIDIA does not support it on driver {version}")
    return TargetDriver(version, own, tuple(notes))


def driver_findings(package: Package, driver: TargetDriver, has_targets: bool) -> Iterator[Finding]:
    """Yield an error if the package needs a newer CUDA than the driver runs.

    Its PTX is judged here only without targets. With them, `architecture_findings` does that.
    """
    if driver.cuda is None or not package.modules or package.name.startswith("nvidia-"):
        return
    cuda = sys.modules["torch"].version.cuda if package.name == "torch" else _oldest_runtime(package)
    has = f"driver {driver.version} runs CUDA {driver.cuda}"
    # An extension for torch's own CUDA has the same fault as torch, and the same cure.
    follows_torch = package.name != "torch" and release(cuda or "")[:1] == release(_cuda_of_torch())[:1]
    if cuda and not follows_torch and not runs_on_driver(cuda, driver.cuda):
        evidence = [f"{package.name} {package.version} is built for CUDA {cuda}, and {has}", *driver.notes]
        fix = (
            f"Install a build of {package.name} for CUDA {release(driver.cuda)[0]}, or update the hosts to driver "
            f"{first_driver(cuda) or 'of that CUDA'} or later. On data-centre GPUs, NVIDIA's cuda-compat package in "
            "the image may do instead."
        )
        yield finding("driver-too-old", package.name, evidence, fix)
    elif not has_targets and (needed := _cuda_for_its_ptx(package)) > release(driver.cuda):
        cuda = ".".join(map(str, needed))
        evidence = [f"{package.name} {package.version} has only PTX, of CUDA {cuda}, and {has}", *driver.notes]
        fix = (
            f"Rebuild {package.name} with machine code for your GPUs, or update the hosts to a driver for CUDA {cuda}."
        )
        yield finding("driver-too-old", package.name, evidence, fix)


def readable(package: Package) -> Iterator[Elf]:
    """Yield each of the package's binaries that can be read, once."""
    for file in dict.fromkeys(map(os.path.realpath, package.files)):
        with contextlib.suppress(BadBinary):  # The load audit reports it.
            yield read_elf(file)


def _is_called_on(elf: Elf, capability: str) -> bool:
    """Whether anything would call this library's kernels on such a GPU."""
    if release(capability) < _USED_FROM.get(_stem(elf), ()):
        return False
    return not _is_nvidias(elf) or bool(_CALLED.fullmatch(_stem(elf)))


def _left_behind(containers: Counter[frozenset[Code]], capability: str, driver_cuda: str | None) -> bool:
    """Whether most of the code fails to run, apart from kernels that use what only other GPUs have."""
    gpu = release(capability)
    general: Counter[frozenset[Code]] = Counter()
    for entries, count in containers.items():
        if any(entry.runs_on(gpu) or (not entry.suffix and entry.capability < gpu) for entry in entries):
            general[entries] = count
    return bool(general) and _runnable_share(general, capability, driver_cuda) < 0.5


def _named_for_one_gpu(elf: Elf) -> bool:
    return bool(_NAMES_AN_ARCHITECTURE.search(os.path.basename(elf.path).partition(".")[0]))


def _gap_finding(
    package: Package,
    code: Mapping[Elf, Counter[frozenset[Code]]],
    gpus: Mapping[str, str | None],
    capability: str,
    severity: Severity,
    rebuildable: bool,
) -> Finding:
    evidence = []
    gpu = release(capability)
    driver_cuda = gpus[capability]
    for elf, containers in code.items():
        total = sum(containers.values())
        counts: Counter[Code] = Counter()
        for entries, count in containers.items():
            counts.update(dict.fromkeys(entries, count))
        # Leave out the architectures that under a twentieth of the source files were built for.
        usual = [entry for entry, count in counts.items() if count * 20 >= total] or list(counts)
        usual.sort(key=lambda entry: (bool(entry.isa), entry.capability, entry.suffix))
        listed = ", ".join(dict.fromkeys(map(str, usual)))
        share = _runnable_share(containers, capability, driver_cuda)
        amount = f"only {share:.0%} of it runs" if share else "none of it runs"
        evidence.append(f"{elf.path} has device code for {listed}; {amount} on {_sm(capability)}")
    too_new = [entry.needs_cuda for entry in usual if entry.runs_on(gpu) and not entry.runs_on(gpu, driver_cuda)]
    architectures = ";".join(sorted(gpus, key=release))
    fix = f'Rebuild {package.name} with TORCH_CUDA_ARCH_LIST="{architectures}", or install a build that has them.'
    if not rebuildable or package.name == "torch":
        fix = f"Install a build of {package.name} for a CUDA version that supports {_sm(capability)}"
        fix += f', or build it with TORCH_CUDA_ARCH_LIST="{architectures}".' if rebuildable else "."
    dropped = cuda_that_dropped(capability, sys.modules["torch"].version.cuda)
    if dropped:
        evidence.append(f"CUDA {dropped} dropped {_sm(capability)}, so it cannot even be rebuilt for this GPU")
        fix = f"Install a torch built with a CUDA before {dropped}, and the packages that go with it."
    elif too_new:
        needed = ".".join(map(str, min(too_new)))
        evidence.append(f"its PTX needs a driver for CUDA {needed}, and this driver is for CUDA {driver_cuda}")
        fix = f"Update the driver to one for CUDA {needed}. Or: {fix}"
    return finding("driver-too-old" if too_new else "arch-unsupported", package.name, evidence, fix, severity=severity)


def _runnable_share(containers: Counter[frozenset[Code]], capability: str, driver_cuda: str | None) -> float:
    """Return the share of the containers that have code for this GPU."""
    gpu = release(capability)
    cuda = sys.modules["torch"].version.cuda
    runnable = 0
    for entries, count in containers.items():
        if any(entry.runs_on(gpu, driver_cuda, cuda) for entry in entries):
            runnable += count
    return runnable / sum(containers.values())


def _stem(elf: Elf) -> str:
    return os.path.basename(elf.path).partition(".so")[0]


def _is_nvidias(elf: Elf) -> bool:
    return bool(NVIDIA.match(os.path.basename(elf.path)))


def _admits_cpu_build(elf: Elf) -> str | None:
    if not any(map(TORCH.match, elf.needed)):
        return None
    with elf.opened() as descriptor, mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ) as data:
        return next((words for words in CPU_BUILD_WORDS if data.find(words.encode()) >= 0), None)


def _sm(capability: str) -> str:
    return "sm_" + capability.replace(".", "")


def _torch_lists(capability: str) -> bool:
    """Whether `torch.cuda.get_arch_list()` has machine code that runs on this GPU."""
    cuda = sys.modules["torch"].version.cuda
    return any(code.runs_on(release(capability), cuda=cuda) for code in _listed_by_torch())


@functools.lru_cache(maxsize=None)
def _listed_by_torch() -> list[Code]:
    # In a fork, because asking makes CUDA unusable in this process's later forks.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fork:
        flags = fork.submit(_architecture_flags).result()
    codes = []
    for number, suffix in re.findall(r"sm_(\d+)([af]?)", flags):
        major, minor = divmod(int(number), 10)
        codes.append(Code((major, minor), suffix))
    return codes


def _architecture_flags() -> str:
    """Ask torch for its architectures. Unlike `get_arch_list()`, this answers without a GPU."""
    ask = getattr(sys.modules["torch"]._C, "_cuda_getArchFlags", None)
    if ask is None:
        return ""
    return ask() or ""


def _cuda_of_torch() -> str:
    return sys.modules["torch"].version.cuda or ""


def _oldest_runtime(package: Package) -> str | None:
    """Return the oldest major CUDA that the package links, or else the one in its name."""
    majors = []
    for elf in readable(package):
        for name in elf.needed:
            runtime = re.match(r"lib(?:cudart|cublas)\.so\.(\d+)", name)
            if runtime:
                majors.append(int(runtime[1]))
    if majors:
        return str(min(majors))
    named = re.search(r"-cu(?:da)?(\d\d)", package.name)
    return named[1] if named else None


def _cuda_for_its_ptx(package: Package) -> tuple[int, ...]:
    """Return the oldest CUDA that compiles some of the package's PTX. Empty if it has any machine code."""
    needs = []
    for elf in readable(package):
        with contextlib.suppress(BadBinary):
            for entries in read_device_code(elf):
                if not all(entry.isa for entry in entries):
                    return ()
                needs += [entry.needs_cuda for entry in entries]
    return min(needs, default=())


class _ForwardPackage(NamedTuple):
    """A forward-compatibility package's libcuda, and the CUDA version that it brings."""

    file: str
    cuda: str
    # The driver branches that it runs on.
    branches: tuple[int, ...]


def _forward_packages(library_path: str) -> Iterator[_ForwardPackage]:
    """Find the forward-compatibility packages on the loader's path and in their usual folders."""
    folders = [folder for folder in library_path.split(":") if "compat" in folder]
    for folder in [*folders, *_COMPAT_FOLDERS]:
        for file in glob.glob(os.path.join(glob.escape(folder), "libcuda.so.[1-9][0-9][0-9].*")):
            with contextlib.suppress(BadBinary):  # A library that cannot be loaded brings nothing.
                if package := _forward_package_by_note(file) or _forward_package_by_name(file):
                    yield package


def _forward_package_by_note(file: str) -> _ForwardPackage | None:
    note = Elf(file).section(_COMPAT_NOTE).decode("latin-1").lower()
    cuda = re.search(r'"cuda version": *"(\d{1,3}\.\d{1,3})"', note)
    drivers = re.search(r'"driver": *\[([\d, ]*)\]', note)
    if not (cuda and drivers):
        return None
    return _ForwardPackage(file, cuda[1], tuple(map(int, re.findall(r"\d{3}", drivers[1]))))


def _forward_package_by_name(file: str) -> _ForwardPackage | None:
    cuda = cuda_of_driver(file.rpartition(".so.")[2])
    if cuda is None:
        return None
    branches = tuple(branch for branch, last_cuda in _LAST_CUDA_ON_BRANCH.items() if release(cuda) <= last_cuda)
    return _ForwardPackage(file, cuda, branches)
