"""A script that prints what NVML and the CUDA driver know, as JSON.

It runs in a process of its own because a sick driver can hang or crash its caller. To start quickly,
it imports nothing from this package.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import signal
import sys
from types import ModuleType
from typing import Any, TypedDict

CUDA_ONLY = "--cuda-only"
# Jetson's NVML starts, and then supports next to nothing.
_NOT_AVAILABLE = ("NVMLError_LibraryNotFound", "NVMLError_DriverNotLoaded", "NVMLError_NotSupported")
# What a healthy device says of a feature that it lacks, and what old bindings say of a query that they lack.
_NO_SUCH_THING = ("NVMLError_NotSupported", "NVMLError_NotFound", "NVMLError_FunctionNotFound", "AttributeError")
_EXCLUSIVE_MODES = (1, 3)
_INTEGRATED, _COMPUTE_MODE, _MAJOR, _MINOR = 18, 20, 75, 76
_PR_SET_PDEATHSIG = 1


class Device(TypedDict, total=False):
    """A GPU or a MIG slice. None stands for a query that was not answered."""

    name: str | None
    uuid: str
    sm: str
    memory_mib: int | None
    free_mib: int | None
    exclusive: bool | None
    mig: bool
    shares_ram: bool
    nvml_index: int
    # None where MIG is off.
    slices: list[Device] | None
    # Of a slice: "GPU instance/compute instance".
    instance: str


class Answer(TypedDict, total=False):
    """What the probe prints."""

    driver: str
    driver_cuda: str | None
    # As NVML lists them, and whether it left a query unanswered that it should have answered.
    devices: list[Device]
    has_gaps: bool
    # Why NVML did not answer, and whether that is because it is not there.
    error: str
    absent: bool
    # As CUDA lists them, if it was asked.
    cuda_devices: list[Device]
    # The kernel module's version, which is the driver's.
    module_version: str


def _text(value: str | bytes) -> str:
    """Decode the bytes that old bindings give in place of text."""
    return value.decode() if isinstance(value, bytes) else value


def _cuda_version(number: int | None) -> str | None:
    return f"{number // 1000}.{number % 1000 // 10}" if number else None


class _Nvml:
    """Lists the devices through a started NVML. Afterwards, `has_gaps` says whether any answer was missing."""

    def __init__(self, bindings: ModuleType) -> None:
        self._bindings = bindings
        # Whether a query that should have been answered was not.
        self.has_gaps = False

    def optional(self, function: str, *arguments: object) -> Any:
        """Call a function of NVML, and return None if it fails."""
        try:
            value = getattr(self._bindings, function)(*arguments)
            # Under WSL2 some drivers give a name that is not text.
            return _text(value) if isinstance(value, bytes) else value
        except Exception as error:
            self.has_gaps |= type(error).__name__ not in _NO_SUCH_THING
            return None

    def devices(self) -> list[Device]:
        devices = []
        for index in range(self._bindings.nvmlDeviceGetCount()):
            try:
                handle = self._bindings.nvmlDeviceGetHandleByIndex(index)
            except self._bindings.NVMLError_NoPermission:
                continue  # A scheduler's cgroup hides it from CUDA too.
            major, minor = self._bindings.nvmlDeviceGetCudaComputeCapability(handle)
            mode = self.optional("nvmlDeviceGetComputeMode", handle)
            device = self._describe(handle)
            device["sm"] = f"{major}.{minor}"
            device["exclusive"] = None if mode is None else mode in _EXCLUSIVE_MODES
            device["nvml_index"] = index
            device["slices"] = self._slices(handle)
            devices.append(device)
        return devices

    def _describe(self, handle: object) -> Device:
        memory = self.optional("nvmlDeviceGetMemoryInfo", handle)
        # A GPU that shares the CPU's memory, such as the GB10, refuses the query or answers that it has none.
        if memory is None or not memory.total:
            memory = None
            self.has_gaps = True
        return {
            "name": self.optional("nvmlDeviceGetName", handle),
            "uuid": _text(self._bindings.nvmlDeviceGetUUID(handle)),
            "memory_mib": memory.total >> 20 if memory else None,
            "free_mib": memory.free >> 20 if memory else None,
        }

    def _slices(self, handle: object) -> list[Device] | None:
        mode = self.optional("nvmlDeviceGetMigMode", handle)
        if not mode or mode[0] != 1:
            return None
        slices: list[Device] = []
        for index in range(self.optional("nvmlDeviceGetMaxMigDeviceCount", handle) or 0):
            part = self.optional("nvmlDeviceGetMigDeviceHandleByIndex", handle, index)
            if part is not None:
                ids = [self.optional(f"nvmlDeviceGet{kind}InstanceId", part) for kind in ("Gpu", "Compute")]
                slices.append({**self._describe(part), "instance": "{}/{}".format(*ids)})
        return slices


def ask_nvml() -> Answer:
    """Ask NVML for the driver and the devices. A failure is returned as the answer's `error`."""
    try:
        import pynvml
    except Exception as error:  # It says nothing of the hardware, which CUDA and the device nodes can still show.
        return {"error": f"NVML's bindings do not import: {error}", "absent": True}
    answer: Answer = {}
    try:
        pynvml.nvmlInit()
        nvml = _Nvml(pynvml)
        answer["driver"] = _text(pynvml.nvmlSystemGetDriverVersion())
        answer["driver_cuda"] = _cuda_version(nvml.optional("nvmlSystemGetCudaDriverVersion"))
        return {**answer, "devices": nvml.devices(), "has_gaps": nvml.has_gaps}
    except Exception as error:
        return {**answer, "error": f"NVML: {error}", "absent": type(error).__name__ in _NOT_AVAILABLE}


def ask_cuda() -> Answer:
    """Ask CUDA for the visible devices in its own order. The answer is empty if the driver does not start."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
        count, version = ctypes.c_int(), ctypes.c_int()
        _succeeds(cuda.cuInit(0))
        _succeeds(cuda.cuDeviceGetCount(ctypes.byref(count)))
        _succeeds(cuda.cuDriverGetVersion(ctypes.byref(version)))
        devices = [_cuda_device(cuda, ordinal) for ordinal in range(count.value)]
    except (OSError, AttributeError):
        return {}
    answer: Answer = {"cuda_devices": devices, "driver_cuda": _cuda_version(version.value)}
    with contextlib.suppress(OSError), open("/sys/module/nvidia/version") as version_file:
        answer["module_version"] = version_file.read().strip()
    return answer


def _succeeds(status: int) -> None:
    if status:
        raise OSError(f"CUDA error {status}")


def _cuda_device(cuda: ctypes.CDLL, ordinal: int) -> Device:
    def attribute(number: int) -> int:
        value = ctypes.c_int()
        _succeeds(cuda.cuDeviceGetAttribute(ctypes.byref(value), number, ordinal))
        return value.value

    name = ctypes.create_string_buffer(256)
    uuid = ctypes.create_string_buffer(16)
    total = ctypes.c_size_t()
    # Only the second version, from CUDA 11.4, tells a MIG slice from its GPU.
    knows_slices = hasattr(cuda, "cuDeviceGetUuid_v2")
    _succeeds((cuda.cuDeviceGetUuid_v2 if knows_slices else cuda.cuDeviceGetUuid)(uuid, ordinal))
    _succeeds(cuda.cuDeviceGetName(name, len(name), ordinal))
    _succeeds(cuda.cuDeviceTotalMem_v2(ctypes.byref(total), ordinal))
    digits, mig = uuid.raw.hex(), b" MIG " in name.value
    kind = "MIG" if mig and knows_slices else "GPU"
    return {
        "name": name.value.decode(errors="replace"),
        "uuid": "-".join([kind, digits[:8], digits[8:12], digits[12:16], digits[16:20], digits[20:]]),
        "memory_mib": total.value >> 20,
        "sm": f"{attribute(_MAJOR)}.{attribute(_MINOR)}",
        "exclusive": attribute(_COMPUTE_MODE) in _EXCLUSIVE_MODES,
        "mig": mig,
        "shares_ram": bool(attribute(_INTEGRATED)),
    }


def survey() -> Answer:
    """Ask NVML, and then CUDA if NVML leaves something open. Starting CUDA costs twice as much."""
    answer = ask_nvml()
    if "error" in answer and not answer["absent"]:
        return answer
    devices = answer.get("devices", [])
    # Only CUDA knows how it orders cards of different models, and which MIG slices it takes.
    one_model = len({device["name"] for device in devices}) == 1
    no_slices = all(device["slices"] is None for device in devices)
    if one_model and no_slices and not answer["has_gaps"]:
        return answer
    return {**answer, **ask_cuda()}


def main() -> None:
    """Print the answer as the last line, and exit at once."""
    with contextlib.suppress(Exception):
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # That signal never comes if the parent has gone already. Then this write fails, and ends the probe.
    print(flush=True)
    sys.path[:] = json.loads(sys.argv[-1])
    answer = ask_cuda() if CUDA_ONLY in sys.argv else survey()
    print("\n" + json.dumps(answer), flush=True)
    os._exit(0)


if __name__ == "__main__":
    main()
