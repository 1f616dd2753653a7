"""The GPUs and the driver."""

from __future__ import annotations

import glob
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Mapping

from ..errors import DetectionError
from .asking import ask_child
from .visibility import hides_everything, visible_devices

PROBE_SECONDS = 20.0
_NODES = "/dev/nvidia[0-9]*"
_SIZES_SOLD_WITH_INLINE_ECC = (16, 20, 24, 32, 48, 72)


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    uuid: str
    sm: str
    memory_mib: int | None = None
    free_mib: int | None = None
    exclusive: bool = False
    mig: bool = False

    @property
    def capability(self) -> tuple[int, int]:
        major, minor = self.sm.split(".")
        return int(major), int(minor)

    @property
    def memory(self) -> int | None:
        """The size on the box, in GiB."""
        if self.memory_mib is None:
            return None
        gib = self.memory_mib / 1024
        for size in _SIZES_SOLD_WITH_INLINE_ECC:
            if abs(gib * 16 / 15 - size) < 0.1:  # GDDR cards give a sixteenth to ECC.
                return size
        return math.ceil(gib - 0.05)


@dataclass(frozen=True)
class Hardware:
    gpus: tuple[Gpu, ...] = ()
    driver: str | None = None
    driver_cuda: str | None = None
    # Why `gpus` and `driver` cannot be trusted.
    error: str | None = None
    # Whether a GPU ought to work here, even if it could not be described.
    expects_gpu: bool = False
    # Why there is no GPU, and what else the user should know.
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


def detect_hardware(timeout: float = PROBE_SECONDS) -> Hardware:
    try:
        answer = ask_child("NVML", [str(Path(__file__).with_name("probe.py"))], timeout)
    except DetectionError as error:
        answer = {"error": str(error), "silent": True}
    if answer.get("devices"):
        return interpret(answer, os.environ, node=True, pci=True)
    # Opening a node can block on a driver that has just hung NVML.
    node = bool(glob.glob(_NODES)) if answer.get("silent") else _device_node_opens()
    return interpret(answer, os.environ, node, _on_pci_bus())


def interpret(answer: Mapping[str, Any], environ: Mapping[str, str], node: bool, pci: bool) -> Hardware:
    """`node`: a /dev/nvidiaN opens. `pci`: the bus has an NVIDIA GPU."""
    listed = answer.get("devices", [])
    devices = visible_devices(listed, environ)
    if answer.get("cuda_devices") and not any(device.get("mig") for device in devices):
        by_uuid = {device["uuid"]: device for device in listed}
        devices = [by_uuid.get(device["uuid"], device) for device in answer["cuda_devices"]]
    fields = [name for name in Gpu.__dataclass_fields__ if name != "index"]
    gpus = tuple(
        Gpu(index, **{name: device[name] for name in fields if name in device}) for index, device in enumerate(devices)
    )

    setting = environ.get("CUDA_VISIBLE_DEVICES")
    hidden = hides_everything(environ) or (setting is not None and bool(listed) and not gpus)
    problem = answer.get("error")
    unexplained = bool(problem) and not gpus and not hidden and (node or not answer.get("absent"))
    notes = [problem] if problem else []
    if hidden:
        notes.append(f"CUDA_VISIBLE_DEVICES={setting!r} hides every GPU")
    expects_gpu = not hidden and bool(gpus or listed or node)
    warnings = []
    if pci and not (expects_gpu or hidden):
        warnings.append(
            "an NVIDIA GPU is on the PCI bus but cannot be reached: "
            "start the container with --gpus all, or load the driver"
        )
    return Hardware(
        gpus=gpus,
        driver=answer.get("driver"),
        driver_cuda=answer.get("driver_cuda"),
        error=problem if unexplained else None,
        expects_gpu=expects_gpu,
        notes=tuple(notes),
        warnings=tuple(warnings),
    )


def _device_node_opens() -> bool:
    for path in glob.glob(_NODES):
        try:
            os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
        except OSError:
            continue
        return True
    return False


def _on_pci_bus() -> bool:
    for device in Path("/sys/bus/pci/devices").glob("*"):
        try:
            nvidia = (device / "vendor").read_text().strip() == "0x10de"
            if nvidia and (device / "class").read_text().startswith("0x03"):
                return True
        except OSError:
            continue
    return False
