"""The CUDA libraries that a package needs only later: are they there, new enough, and whose are they?

Runs in a check's child, which has imported torch.
"""

from __future__ import annotations

import contextlib
import glob
import multiprocessing
import os
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Collection, Iterable, Iterator

from ..matrix.known_libraries import known_library
from ..matrix.loaded_libraries import NVIDIA, loaded_libraries
from ..matrix.versions import release
from ..model.causes import finding
from ..model.findings import Finding
from .elf import BadBinary, Elf
from .loader import Loader
from .mixed import Pinned
from .packages import Package
from .real_import import try_import
from .will_it_run import readable

# No package that links one of these has a way round it.
_ESSENTIAL = re.compile(r"lib(cudart|cublas|cublasLt|cusolver|cusparse|cufft|curand|nvrtc|nvJitLink)\.so")
# cuDNN and NVRTC open these by name, at the first convolution or compilation.
_PARTS = re.compile(r"libcudnn_|libnvrtc-builtins\.so")
_TENSORRT = re.compile(r"lib(nvinfer|nvonnxparser)")
_WHEELS = {"cudart": "cuda-runtime", "cublaslt": "cublas", "nvrtc": "cuda-nvrtc", "cupti": "cuda-cupti"}
_WHEEL_LIBRARY = re.compile(
    r"lib(cudart|cublas|cusolver|cusparse(?:Lt)?|cufft|curand|nvrtc|nvJitLink|cupti|cudnn|nccl)"
)
# From CUDA 13 on, only these wheels have the CUDA in their names.
_ALWAYS_SUFFIXED = ("cudnn", "nccl", "cusparselt")
# The major CUDA in a package's name, as in cupy-cuda12x.
_BUILT_FOR = re.compile(r"-cu(?:da)?(\d\d)")
# From this release on, bitsandbytes takes another binary of the same major CUDA.
_TAKES_THE_NEAREST = (0, 50)

# In a binary's strings, the libraries that no GPU code does without. cuFFT, NCCL and the like serve single features.
_OPENED_BY_NAME = re.compile(rb"(lib(?:cublas|cudart))\.so(?:\.\d+){0,2}(?=\0)")
_SAME_BUT_LINKED = ("libcublas.so", "libcudart")
_FINDS_WHEELS = re.compile(rb"""pathfinder|nvidia[./]cu|["']nvidia["']""")


def lacking(missing: Iterable[str], links: Iterable[str], provided: Collection[str]) -> list[str]:
    """Return those of a file's `missing` libraries that it cannot do without, and that its package could find nowhere.

    A file that `links` cuDNN and nothing essential is a binding, which a package such as CuPy does without.
    """
    computes = any(map(_ESSENTIAL.match, links))
    needed = [name for name in missing if _ESSENTIAL.match(name) or (computes and name.startswith("libcudnn.so"))]
    return [name for name in needed if name not in provided and not _in_a_toolkit(name)]


def absent_wheel(package: Package, missing: Iterable[str]) -> str | None:
    """Name the wheel that has the first of these libraries, unless they belong to another CUDA than torch's."""
    missing = list(missing)
    cuda = sys.modules["torch"].version.cuda
    built_for = _BUILT_FOR.search(package.name)
    major = int(built_for[1]) if built_for else release(cuda or "0")[0]
    if missing and all(map(_TENSORRT.match, missing)):
        return f"tensorrt-cu{major}-libs" if major else "tensorrt-libs"
    if not cuda or major != release(cuda)[0]:
        return None
    loaded_stems = {os.path.basename(path).partition(".so")[0] for path in loaded_libraries()}
    if package.name != "torch" and any(name.partition(".so")[0] in loaded_stems for name in missing):
        return None
    for name in missing:
        match = _WHEEL_LIBRARY.match(name)
        if match:
            library = match[1].lower()
            suffix = f"-cu{major}" if major < 13 or library in _ALWAYS_SUFFIXED else ""
            return f"nvidia-{_WHEELS.get(library, library)}{suffix}"
    return None


def missing_part_findings(pinned: Pinned) -> Iterator[Finding]:
    """Yield an error if a part of cuDNN or NVRTC that is opened only on first use is gone from its wheel."""
    for name, (path, wheel) in pinned.items():
        if _PARTS.match(name) and not os.path.exists(path):
            culprit = wheel.split()[0]
            evidence = [f"{path} is gone from {wheel}, and is opened only when it is first needed"]
            yield finding("missing-library", culprit, evidence, f"Reinstall {wheel}.")
            return


def cudnn_findings(pinned: Pinned) -> Iterator[Finding]:
    """Yield an error if the loaded cuDNN does not suit torch, which would raise at its first convolution."""
    if not sys.modules["torch"].version.cuda or os.environ.get("PYTORCH_SKIP_CUDNN_COMPATIBILITY_CHECK") == "1":
        return
    # In a fork, because a cuDNN that lacks a part aborts.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fork:
        try:
            built, found = fork.submit(_cudnn_versions).result()
        except BrokenProcessPool:
            yield finding("missing-library", "cudnn", ["cuDNN crashes when it is asked for its version"])
            return
    if found[:1] == built[:1] and found[:2] >= built[:2]:
        return
    wanted = ".".join(map(str, built))
    has = ".".join(map(str, found))
    path = next((path for path in loaded_libraries() if os.path.basename(path).startswith("libcudnn.so")), "")
    evidence = [f"torch was built against cuDNN {wanted} and loads {has}, so it refuses to run a convolution", path]
    pin = next((pin for name, pin in pinned.items() if name.startswith("libcudnn.so")), None)
    if pin and os.path.realpath(pin[0]) != path:
        fix = f"Take {os.path.dirname(path)} off the loader's path, so that the cuDNN of {pin[1]} loads."
        yield finding("library-shadowed", os.path.dirname(path), evidence, fix)
    else:
        culprit = pin[1].split()[0] if pin else "cudnn"
        yield finding("package-mismatch", culprit, evidence, f"Install {culprit} {wanted}, which torch was built for.")


def _cudnn_versions() -> tuple[tuple[int, ...], tuple[int, ...]]:
    cudnn = getattr(sys.modules["torch"]._C, "_cudnn", None)
    return (cudnn.getCompileVersion(), cudnn.getRuntimeVersion()) if cudnn else ((), ())


def chosen_binary_findings(package: Package) -> Iterator[Finding]:
    """Yield an error if a package that picks its binary by torch's CUDA version has none for that version."""
    known = known_library(package.name)
    cuda = sys.modules["torch"].version.cuda
    tags = (re.search(r"cuda(\d\d)(\d)\D", os.path.basename(file)) for file in package.files)
    built = sorted({f"{tag[1]}.{tag[2]}" for tag in tags if tag})
    if not (known and known.chooses_binary and cuda and built) or os.environ.get("BNB_CUDA_VERSION"):
        return
    parts = 1 if release(package.version) >= _TAKES_THE_NEAREST else 2
    if release(cuda)[:parts] not in [release(version)[:parts] for version in built]:
        evidence = [f"{package.name} {package.version} has no binary for CUDA {cuda}, only for {', '.join(built)}"]
        fix = f"Install a release of {package.name} that has a binary for CUDA {cuda}, which torch is built for."
        yield finding("missing-library", package.name, evidence, fix)


def opened_by_name_findings(package: Package, library_path: str, scratch: Path) -> Iterator[Finding]:
    """Yield an error if the package's GPU code will open a cuBLAS or a CUDA runtime that it cannot find.

    It opens them by name at its first computation, so no link table shows them.
    """
    if package.name == "torch" or not package.modules or _is_for_the_cuda_of_torch(package):
        return
    for elf in readable(package):
        if not elf.device_code or NVIDIA.match(os.path.basename(elf.path)):
            continue
        missing = _named_but_missing(elf, Loader(loaded_libraries(), library_path))
        if not missing:
            continue
        # The import may load it from a wheel, and the loader then finds it by name.
        missing = _named_but_missing(
            elf, Loader(try_import(package, [], [], scratch).loaded or loaded_libraries(), library_path)
        )
        folder = _folder_in_a_wheel(missing) if missing else None
        if missing and not (folder and _looks_in_wheels(package)):
            yield _opened_by_name_finding(package, elf, missing, folder)
            return


def _is_for_the_cuda_of_torch(package: Package) -> bool:
    """Tell whether the package's name says that torch's own libraries serve it. Such files need not be read."""
    built_for = _BUILT_FOR.search(package.name)
    return built_for is not None and (int(built_for[1]),) == release(sys.modules["torch"].version.cuda or "")[:1]


def _named_but_missing(elf: Elf, loader: Loader) -> str | None:
    """Return a library that the file names and cannot find in any of the versions that it names."""
    spellings: dict[bytes, list[str]] = {}
    with contextlib.suppress(BadBinary):
        if not any(name.startswith(_SAME_BUT_LINKED) for name in elf.needed):
            for match in _OPENED_BY_NAME.finditer(elf.section(b".rodata")):
                spellings.setdefault(match[1], []).append(match[0].decode())
        for alternatives in spellings.values():
            numbered = [name for name in alternatives if name[-1].isdigit()]
            # A bare name is often completed with a version as the program runs.
            if numbered == alternatives and not any(
                loader.finds(name, elf) or _in_a_toolkit(name) for name in numbered
            ):
                return max(numbered)
    return None


def _folder_in_a_wheel(library: str) -> str | None:
    for entry in sys.path:
        for file in Path(entry, "nvidia").glob(f"*/lib/{library}"):
            return str(file.parent)
    return None


def _looks_in_wheels(package: Package) -> bool:
    """Tell whether the package's Python code looks for NVIDIA's wheels, as it may do after its import."""
    files = (package.distribution.files if package.distribution else None) or ()
    for file in files:
        with contextlib.suppress(OSError):
            if file.suffix == ".py" and _FINDS_WHEELS.search(file.read_binary()):
                return True
    return False


def _opened_by_name_finding(package: Package, elf: Elf, library: str, folder: str | None) -> Finding:
    evidence = [f"{elf.path} opens {library} by name when it first computes, and the loader cannot find it"]
    if folder:
        evidence.append(f"it is in {folder}, which is not on the loader's path")
        fix = f"Add {folder} to LD_LIBRARY_PATH wherever {package.name} is started."
    else:
        cuda = release(library.partition(".so.")[2])[0]
        fix = (
            f"{package.name} {package.version} is built for CUDA {cuda}. Install that CUDA's {library} and put its "
            f"folder on LD_LIBRARY_PATH wherever {package.name} is started, or use a torch for CUDA {cuda}."
        )
    return finding("missing-library", package.name, evidence, fix)


def _in_a_toolkit(name: str) -> bool:
    """Whether a CUDA toolkit has this library. Packages search those folders themselves, unlike the loader."""
    roots = filter(None, [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"])
    return any(glob.glob(os.path.join(glob.escape(root), "lib*", name)) for root in roots)
