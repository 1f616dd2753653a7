"""Find the GPUs and the driver that this process can see, from the answer of the probe in child/."""

from __future__ import annotations

import contextlib
import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Mapping, Sequence, cast

from ..model.findings import DetectionError
from .ask_child import ask_child
from .child.gpu_probe import CUDA_ONLY, Answer, Device
from .versions import release

PROBE_SECONDS = 20.0
UNKNOWN_NAME = "an NVIDIA GPU of unknown name"
_PROBE = str(Path(__file__).parent / "child" / "gpu_probe.py")
# A card's, and Jetson's new and old.
_NODES = ("dev/nvidia[0-9]*", "dev/nvgpu/igpu0/ctrl", "dev/nvhost-ctrl-gpu")
_SIZES_SOLD_WITH_INLINE_ECC = (16, 20, 24, 32, 48, 72)
_NVLINK_FAMILIES = re.compile(r"\b(G?[ABH][1238]00|H20)\b")
_CARDS_IN_SLOTS = re.compile(r"PCIe|NVL\b|Active", re.IGNORECASE)
# Before it, a process sees only one MIG slice.
_FIRST_DRIVER_WITH_SEVERAL_SLICES = (570,)


@dataclass(frozen=True)
class Gpu:
    """One GPU or MIG slice. `index` is its number in CUDA's order."""

    index: int
    name: str
    uuid: str
    sm: str
    memory_mib: int | None = None
    free_mib: int | None = None
    exclusive: bool = False
    mig: bool = False
    # Its memory is the CPU's, as on Jetson and the GB10.
    shares_ram: bool = False

    @property
    def capability(self) -> tuple[int, int]:
        """The compute capability as numbers, such as (8, 9)."""
        major, minor = self.sm.split(".")
        return int(major), int(minor)

    @property
    def memory(self) -> int | None:
        """The memory size that the card is sold with, in GiB."""
        if self.memory_mib is None:
            return None
        gib = self.memory_mib / 1024
        for size in _SIZES_SOLD_WITH_INLINE_ECC:
            if abs(gib * 16 / 15 - size) < 0.1:  # GDDR cards give a sixteenth to ECC.
                return size
        return math.ceil(gib - 0.05)


@dataclass(frozen=True)
class Hardware:
    """The GPUs and the driver that this process can see."""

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
    # How many more there are than CUDA_VISIBLE_DEVICES shows.
    hidden_gpus: int = 0


def detect_hardware(timeout: float = PROBE_SECONDS) -> Hardware:
    """Find the GPUs and the driver.

    It asks NVML. If that fails, it asks again with twice the timeout, and then it asks CUDA alone.
    """
    answer = _survey(timeout)
    if _failed(answer):
        answer = _survey(2 * timeout)
    if _failed(answer):
        with contextlib.suppress(DetectionError):
            answer.update(cast(Answer, ask_child("CUDA", [_PROBE, CUDA_ONLY], max(timeout, PROBE_SECONDS))))
    if answer.get("devices"):
        return interpret(answer, os.environ, node=True, pci=True)
    # Opening a node can block on a driver that has just hung NVML.
    node = not _failed(answer) and any(map(_opens, device_nodes()))
    return interpret(answer, os.environ, node, _on_pci_bus())


def interpret(answer: Answer, environ: Mapping[str, str], node: bool, pci: bool) -> Hardware:
    """Work out the hardware from the probe's answer.

    `node` says that a GPU's device node can be opened, and `pci` that the PCI bus has an NVIDIA GPU.
    """
    listed = answer.get("devices", [])
    gpus = tuple(_gpu(index, device) for index, device in enumerate(cuda_devices(answer, environ)))

    setting = environ.get("CUDA_VISIBLE_DEVICES")
    hidden = _hides_everything(environ) or (setting is not None and bool(listed) and not gpus)
    problem = answer.get("error")
    unexplained = bool(problem) and not gpus and not hidden and (node or _failed(answer))
    notes = [problem] if problem else []
    if hidden:
        notes.append(f"CUDA_VISIBLE_DEVICES={setting!r} hides every GPU")
    expects_gpu = not hidden and bool(gpus or listed or node or unexplained)
    warnings = []
    if gpus and _failed(answer):
        warnings.append(f"the GPUs are as CUDA describes them, because of this: {problem}")
    if pci and not (expects_gpu or hidden):
        warnings.append(
            "an NVIDIA GPU is on the PCI bus but cannot be reached: "
            "start the container with --gpus all, or load the driver"
        )
    return Hardware(
        gpus=gpus,
        driver=answer.get("driver") or answer.get("module_version"),
        driver_cuda=answer.get("driver_cuda"),
        error=problem if unexplained else None,
        expects_gpu=expects_gpu,
        notes=tuple(notes),
        warnings=tuple(warnings),
        hidden_gpus=0 if setting is None else max(len(listed) - len(gpus), 0),
    )


def cuda_devices(answer: Answer, environ: Mapping[str, str]) -> list[Device]:
    """Return the GPUs and MIG slices in the probe's answer that CUDA lists, in CUDA's order.

    NVML ignores CUDA_VISIBLE_DEVICES, and has an order of its own.
    """
    listed = answer.get("devices", [])
    if not answer.get("cuda_devices"):
        several_slices = release(answer.get("driver") or "") >= _FIRST_DRIVER_WITH_SEVERAL_SLICES
        return _predicted_cuda_devices(listed, environ, several_slices)
    by_uuid = {part["uuid"]: part for part in _all_slices(listed)}
    for device in listed:
        # An old CUDA gives a slice its GPU's UUID.
        by_uuid[device["uuid"]] = device if device.get("slices") is None else {"nvml_index": device["nvml_index"]}
    return [_completed(by_uuid.get(device["uuid"], {}), device) for device in answer["cuda_devices"]]


def is_fully_linked(gpu_name: str) -> bool:
    """Whether NVLink joins every GPU of this model to all others in its host, as on HGX boards since the A100."""
    return bool(_NVLINK_FAMILIES.search(gpu_name)) and not _CARDS_IN_SLOTS.search(gpu_name)


def device_nodes(root: Path = Path("/")) -> list[Path]:
    """List the device nodes of NVIDIA GPUs."""
    nodes: list[Path] = []
    for pattern in _NODES:
        nodes += root.glob(pattern)
    # WSL2 has one node for every maker's GPU, and mounts this library only for NVIDIA's.
    if (root / "usr/lib/wsl/lib/libcuda.so.1").exists():
        nodes += root.glob("dev/dxg")
    return nodes


def _survey(timeout: float) -> Answer:
    try:
        return cast(Answer, ask_child("NVML", [_PROBE], timeout))
    except DetectionError as error:
        return {"error": str(error)}


def _failed(answer: Answer) -> bool:
    return "error" in answer and not answer.get("absent")


def _gpu(index: int, device: Device) -> Gpu:
    name = device.get("name")
    return Gpu(
        index=index,
        name=UNKNOWN_NAME if name is None else name,
        uuid=device["uuid"],
        sm=device["sm"],
        memory_mib=device.get("memory_mib"),
        free_mib=device.get("free_mib"),
        exclusive=bool(device.get("exclusive")),
        mig=device.get("mig", False),
        shares_ram=device.get("shares_ram", False),
    )


def _opens(node: Path) -> bool:
    try:
        os.close(os.open(node, os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


def _on_pci_bus() -> bool:
    for device in Path("/sys/bus/pci/devices").glob("*"):
        try:
            nvidia = (device / "vendor").read_text().strip() == "0x10de"
            if nvidia and (device / "class").read_text().startswith("0x03"):
                return True
        except OSError:
            continue
    return False


def _completed(from_nvml: Device, from_cuda: Device) -> Device:
    answered = {name: value for name, value in from_nvml.items() if value is not None}
    return cast(Device, {**from_cuda, **answered})


def _predicted_cuda_devices(
    devices: Sequence[Device], environ: Mapping[str, str], several_slices: bool
) -> list[Device]:
    """Predict CUDA's list from NVML's, for when CUDA itself did not answer."""
    ordered = list(devices)
    if environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID" and ordered:
        # CUDA puts the fastest card first and leaves the rest in bus order.
        fastest = max(ordered, key=lambda device: float(device["sm"]))
        ordered.sort(key=lambda device: device is not fastest)
    setting = environ.get("CUDA_VISIBLE_DEVICES")
    chosen = ordered if setting is None else _chosen_by_setting(ordered, setting)
    if not several_slices:  # A process sees one MIG slice, and then no whole GPU.
        return _all_slices(chosen)[:1] or [device for device in chosen if device.get("slices") is None]
    seen: dict[tuple[str, str], Device] = {}
    for device in chosen:
        if device.get("slices") is None:
            seen[device["uuid"], ""] = device
        for part in device.get("slices") or ():  # The first compute instance of each GPU instance.
            seen.setdefault((device["uuid"], part["instance"].partition("/")[0]), _slice(device, part))
    return list(seen.values())


def _hides_everything(environ: Mapping[str, str]) -> bool:
    """Whether CUDA_VISIBLE_DEVICES leaves no device, whatever devices there are."""
    setting = environ.get("CUDA_VISIBLE_DEVICES")
    return setting is not None and not re.match(r"\s*(\+?\d|GPU-|MIG-)", setting)


def _chosen_by_setting(devices: Sequence[Device], setting: str) -> list[Device]:
    chosen: list[Device] = []
    for token in setting.split(","):
        matches = _matches_of_entry(devices, token.strip())
        if len(matches) != 1:
            break  # CUDA keeps what came before the first bad entry.
        if matches[0] in chosen:
            return []
        chosen += matches
    return chosen


def _matches_of_entry(devices: Sequence[Device], token: str) -> list[Device]:
    """Return the devices that one entry of CUDA_VISIBLE_DEVICES could mean."""
    if token.startswith("GPU-"):
        return [device for device in devices if device["uuid"].startswith(token)]
    if token.startswith("MIG-"):
        matches: list[Device] = []
        for device in devices:
            for part in device.get("slices") or ():
                if part["uuid"].startswith(token) or token == f"MIG-{device['uuid']}/{part['instance']}":
                    matches.append({**device, "slices": [part]})
        return matches
    number = re.match(r"\+?\d+", token)
    if number and int(number[0]) < len(devices):
        return [devices[int(number[0])]]
    return []


def _all_slices(devices: Sequence[Device]) -> list[Device]:
    slices = []
    for device in devices:
        for part in device.get("slices") or ():
            slices.append(_slice(device, part))
    return slices


def _slice(device: Device, part: Device) -> Device:
    return {**device, **part, "mig": True}
