"""Find how the installed torch was built, and the facts that only a condition asks for.

Most of these may cost a child process, so they are found only on demand.
"""

from __future__ import annotations

import os
import pkgutil
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Sequence, TypedDict, cast

from ..model.findings import DetectionError
from .ask_child import ask_child
from .hardware import PROBE_SECONDS
from .installed import module_file

# How long any child may take to import torch or another package.
_IMPORT_SECONDS = 600

# Scripts for a child. The three that call `answer` run after this prelude.
_PRELUDE = "import json, sys\nsys.path[:] = json.loads(sys.argv[-1])\nanswer = lambda it: print('\\n' + json.dumps(it))"
_ASK_GLOO = """
import torch.distributed as dist
answer(dist.is_available() and dist.is_gloo_available())
"""
_ASK_IMPORT = """
try:
    __import__(sys.argv[1])
except ImportError:
    answer(False)
else:
    answer(True)
"""
# A GPU answers InvalidArgument for a link beyond its last.
_ASK_NVLINK = """
import pynvml as nvml
def is_up(gpu, link):
    try:
        return bool(nvml.nvmlDeviceGetNvLinkState(gpu, link))
    except (nvml.NVMLError_NotSupported, nvml.NVMLError_InvalidArgument):
        return False
try:
    nvml.nvmlInit()
    gpu = nvml.nvmlDeviceGetHandleByUUID(sys.argv[1].encode())
except (nvml.NVMLError_LibraryNotFound, nvml.NVMLError_DriverNotLoaded, nvml.NVMLError_NotSupported):
    answer(0)
else:
    answer(sum(is_up(gpu, link) for link in range(64)))
"""

_ASK_TORCH = """
import json, sys
sys.path[:] = json.loads(sys.argv[1])
import torch
cudnn = torch.backends.cudnn.version() if torch.version.cuda else None
nccl = None
if torch.version.cuda and hasattr(torch._C, "_nccl_version"):
    nccl = torch.cuda.nccl.version()
print()
print(json.dumps({"cudnn": cudnn, "nccl": nccl, "gpus": torch.cuda.device_count()}))
"""


@dataclass(frozen=True)
class TorchBuild:
    """torch's version, and the versions of CUDA or HIP that it was built with."""

    version: str | None
    cuda: str | None = None
    hip: str | None = None
    folder: str = ""
    # Why `cuda` and `hip` cannot be trusted.
    error: str | None = None


@dataclass(frozen=True)
class ImportedTorch:
    """The facts that only an imported torch knows."""

    cudnn: str | None
    nccl: str | None
    gpus: int


class _TorchAnswer(TypedDict):
    cudnn: int | None
    # Old releases of torch pack it into one number.
    nccl: int | list[int | str] | None
    gpus: int


def read_torch_build() -> TorchBuild | None:
    """Read how torch was built from its version.py, without importing it. None if it is not installed."""
    origin = module_file("torch")
    if origin is None:
        return None
    folder = Path(origin).parent
    try:
        source = (folder / "version.py").read_text(errors="replace")
    except OSError as error:
        return TorchBuild(None, folder=str(folder), error=f"torch's build is unknown: {error}")

    def assigned(name: str) -> str | None:
        match = re.search(rf"""^{name}\b[^=\n]*=\s*['"]([^'"]+)""", source, re.M)
        return match[1] if match else None

    return TorchBuild(assigned("__version__"), assigned("cuda"), assigned("hip"), str(folder))


def ask_torch() -> ImportedTorch:
    """Import torch in a child, and ask it. This takes seconds, so it is the last resort."""
    answer = cast(_TorchAnswer, ask_child("import torch", ["-c", _ASK_TORCH], _IMPORT_SECONDS))
    return ImportedTorch(_cudnn_version(answer["cudnn"]), _nccl_version(answer["nccl"]), answer["gpus"])


def _cudnn_version(number: int | None) -> str | None:
    if not number:
        return None
    return _unpack_version(number, 10000 if number >= 90000 else 1000)


def _nccl_version(given: int | list[int | str] | None) -> str | None:
    if isinstance(given, int):
        return _unpack_version(given, 10000 if given >= 20000 else 1000)
    return ".".join(map(str, given[:3])) if given else None


def _unpack_version(number: int, major: int) -> str:
    return f"{number // major}.{number % major // 100}.{number % 100}"


class RareFacts:
    """The facts that only a condition asks for. Each may cost a child process, so the usual detection has none.

    Each is found when it is first asked for, and then kept. Any can raise DetectionError.
    """

    def __init__(self) -> None:
        self._links: dict[str, int] = {}

    @cached_property
    def gloo(self) -> bool:
        """Whether torch was built with the gloo backend."""
        return bool(_ask_by_script("import torch", _ASK_GLOO))

    @cached_property
    def nvcc(self) -> str | None:
        """The version of the nvcc that torch would build extensions with."""
        home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
        path = os.path.join(home, "bin", "nvcc") if home else shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
        if not os.path.exists(path):
            return None
        try:
            said = subprocess.run([path, "--version"], capture_output=True, timeout=PROBE_SECONDS).stdout
        except (OSError, subprocess.TimeoutExpired) as error:
            raise DetectionError(f"{path} does not run: {error}") from None
        version = re.search(rb"release (\d+\.\d+)", said)
        if not version:
            raise DetectionError(f"{path} --version names no release")
        return version[1].decode()

    def nvlinks(self, uuid: str) -> int:
        """Count a GPU's NVLinks that are up."""
        if uuid not in self._links:
            self._links[uuid] = cast(int, _ask_by_script("NVML", _ASK_NVLINK, uuid, seconds=PROBE_SECONDS))
        return self._links[uuid]


def has_submodule(dotted: str) -> bool:
    """Whether a dotted module exists, ignoring case.

    Packages are searched by their files. Only for a name below a plain module, such as os.path, does a child import it.
    """
    folders: Sequence[str] = [entry or "." for entry in sys.path]
    parts = dotted.split(".")
    found: list[str] = []
    for part in parts:
        if found and not folders:
            return bool(_ask_by_script(f"import {dotted}", _ASK_IMPORT, ".".join([*found, *parts[len(found) :]])))
        module = _look_in(folders, part)
        if module is None:
            return False
        name, folders = module
        found.append(name)
    return True


def _look_in(folders: Sequence[str], wanted: str) -> tuple[str, list[str]] | None:
    """Find a module, and return its own spelling and the folders of its submodules. A package may have several."""
    spellings = [module.name for module in pkgutil.iter_modules(folders) if module.name.lower() == wanted.lower()]
    name = wanted
    if spellings and wanted not in spellings:
        name = spellings[0]
    candidates = [os.path.join(folder, name) for folder in folders]
    package_folders = [path for path in candidates if os.path.isdir(path)]
    if not spellings and not package_folders:
        return None
    return name, package_folders


def _ask_by_script(subject: str, source: str, *arguments: str, seconds: float = _IMPORT_SECONDS) -> object:
    return ask_child(subject, ["-c", _PRELUDE + source, *arguments], seconds)
