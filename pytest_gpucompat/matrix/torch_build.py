"""How the installed torch was built: read from its files, or asked of a child that imports it."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict, cast

from .ask_child import ask_child
from .installed import module_file

_IMPORT_SECONDS = 600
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
    return _unpack(number, 10000 if number >= 90000 else 1000)


def _nccl_version(given: int | list[int | str] | None) -> str | None:
    if isinstance(given, int):
        return _unpack(given, 10000 if given >= 20000 else 1000)
    return ".".join(map(str, given[:3])) if given else None


def _unpack(number: int, major: int) -> str:
    return f"{number // major}.{number % major // 100}.{number % 100}"
