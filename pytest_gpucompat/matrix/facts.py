"""The matrix: every fact that a condition can ask about."""

from __future__ import annotations

import hashlib
import os
import platform
import re
import socket
import sys
from dataclasses import asdict
from functools import cached_property
from typing import Callable, cast

from ..model.findings import DetectionError
from ..model.reports import GpuRecord, HostRecord
from .conditions import parse_condition, unmet
from .hardware import Gpu, Hardware, detect_hardware
from .installed import Libraries, Library
from .rare_facts import ImportedTorch, RareFacts, TorchBuild, ask_torch, read_torch_build
from .requirements import without_build


class Matrix:
    """The GPUs, driver and libraries of this process. Each fact is found when first read, and then kept."""

    def __init__(
        self,
        hardware: Callable[[], Hardware] = detect_hardware,
        torch: Callable[[], TorchBuild | None] = read_torch_build,
    ) -> None:
        self._detect_hardware = hardware
        self._read_torch = torch
        self._found: dict[str, Library | None] = {}
        self._path = list(sys.path)
        self._installed = Libraries()
        self.rare = RareFacts()

    @cached_property
    def hardware(self) -> Hardware:
        """The GPUs and the driver, or why they could not be detected."""
        return self._detect_hardware()

    @cached_property
    def torch_build(self) -> TorchBuild | None:
        """How torch was built, or None if it is not installed."""
        return self._read_torch()

    @property
    def installed(self) -> Libraries:
        """The installed libraries. They are found again whenever `sys.path` has changed."""
        if self._path != sys.path:  # Conftests and collection add folders.
            self._path = list(sys.path)
            self._installed = Libraries()
            self._found = {}
        return self._installed

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        """The visible NVIDIA GPUs, in CUDA's order."""
        if self.hardware.error:
            raise DetectionError(f"the GPUs could not be detected: {self.hardware.error}")
        return self.hardware.gpus

    @property
    def usable_gpus(self) -> int:
        """How many GPUs this process's torch could use."""
        if self.torch_build and self.torch_build.hip:
            return self._from_torch.gpus
        visible = len(self.gpus)
        return visible if visible and self.cuda else 0

    @property
    def driver(self) -> str | None:
        """The NVIDIA driver's version, or None if there is no driver."""
        if self.hardware.driver is None and (self.hardware.error or self.hardware.gpus):
            raise DetectionError(f"the driver could not be detected: {'; '.join(self.hardware.notes)}")
        return self.hardware.driver

    @property
    def cuda(self) -> str | None:
        """The CUDA version that torch was built with."""
        if self.torch_build and self.torch_build.error:
            raise DetectionError(self.torch_build.error)
        return self.torch_build.cuda if self.torch_build else None

    @property
    def rocm(self) -> str | None:
        """The HIP version that torch was built with."""
        return self.torch_build.hip if self.torch_build and not self.cuda else None

    @property
    def cudnn(self) -> str | None:
        """The version of cuDNN that torch uses."""
        return self.cuda and (self._pinned_by_torch("cudnn") or self._from_torch.cudnn)

    @property
    def nccl(self) -> str | None:
        """The version of NCCL that torch uses."""
        return self.cuda and (self._pinned_by_torch("nccl") or self._from_torch.nccl)

    @property
    def python(self) -> str:
        """Python's version."""
        return platform.python_version()

    @property
    def libraries(self) -> dict[str, str]:
        """The version of every installed distribution."""
        return self.installed.versions()

    def library(self, name: str) -> Library | None:
        """Find a library by its distribution or import name."""
        installed = self.installed
        if name not in self._found:
            self._found[name] = installed.find(name)
        return self._found[name]

    def satisfies(self, *conditions: str) -> bool:
        """Whether `gpucompat_requires` would let a test with these conditions run."""
        return not unmet([parse_condition(text, self) for text in conditions], self)

    def to_dict(self) -> HostRecord:
        """Return the facts as plain values for a report. It never raises and never imports torch."""
        hardware = self.hardware
        torch = self.torch_build or TorchBuild(None)
        notes = list(hardware.notes)
        if torch.error:
            notes.append(torch.error)
        record: HostRecord = {
            "machine": machine_name(),
            "gpus": [cast(GpuRecord, {**asdict(gpu), "memory": gpu.memory}) for gpu in hardware.gpus],
            "driver": hardware.driver,
            "driver_cuda": hardware.driver_cuda,
            "python": self.python,
            "platform": _describe_platform(),
            "torch": torch.version,
            "cuda": torch.cuda,
            "hip": torch.hip,
            "cudnn": self._pinned_by_torch("cudnn"),
            "nccl": self._pinned_by_torch("nccl"),
            "libraries": self.libraries,
            "notes": notes,
            "warnings": list(hardware.warnings),
        }
        if hardware.hidden_gpus:
            record["hidden_gpus"] = hardware.hidden_gpus
        return record

    def _pinned_by_torch(self, library: str) -> str | None:
        """The version of NVIDIA's wheel of this library, if torch requires it and it is installed."""
        if not (self.torch_build and self.torch_build.cuda):
            return None
        for wheel in self._required_by_torch:
            if without_build(wheel) == f"nvidia-{library}":
                installed = self.installed.distributions.get(wheel)
                return installed.version if installed else None
        return None

    @cached_property
    def _required_by_torch(self) -> list[str]:
        return self.installed.required_by("torch")

    @cached_property
    def _from_torch(self) -> ImportedTorch:
        return ask_torch()


def _describe_platform() -> str:
    """Name the system, its release, the processor and the C library, as `platform.platform()` does on Linux.

    In Python 3.8 that function searches the whole interpreter, and names the glibc that it was built for.
    """
    parts = [platform.system(), platform.release(), platform.machine()]
    library, version = platform.libc_ver()
    if library:
        parts += ["with", library + version]
    return "-".join(parts)


def machine_name() -> str:
    """Return this machine's name as its scheduler knows it, which may differ from the host name in a container."""
    if os.environ.get("SLURMD_NODENAME"):
        return os.environ["SLURMD_NODENAME"]
    # A pod learns its node only from a variable of its own. Outside Kubernetes, Jenkins sets one of this name too.
    if os.environ.get("NODE_NAME") and "KUBERNETES_SERVICE_HOST" in os.environ:
        return os.environ["NODE_NAME"]
    return socket.gethostname()


def host_name() -> str:
    """Name this machine and this Python environment, in a form that is safe in a file name."""
    environment = os.fsencode(f"{sys.prefix}:{sys.version_info[:2]}:{os.environ.get('PYTHONPATH', '')}")
    parts = [socket.gethostname(), hashlib.sha256(environment).hexdigest()[:4]]
    if sys.prefix != sys.base_prefix:
        parts.insert(1, os.path.basename(sys.prefix).lstrip("."))
    return re.sub(r"[^\w.-]", "_", "-".join(parts))
