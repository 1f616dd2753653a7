"""A script that prints what NVML and the CUDA driver know, as JSON.

It runs in a process of its own because a sick driver can hang or crash its caller.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import signal
import sys
from typing import Any

_NOT_INSTALLED = ("NVMLError_LibraryNotFound", "NVMLError_DriverNotLoaded")
_EXCLUSIVE_MODES = (1, 3)
_PR_SET_PDEATHSIG = 1


def _text(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _optional(nvml: Any, function: str, *args: Any) -> Any:
    """Healthy devices answer NotSupported to many queries, and old bindings lack some."""
    try:
        return getattr(nvml, function)(*args)
    except Exception:
        return None


def _describe(nvml: Any, handle: Any) -> dict[str, Any]:
    memory = _optional(nvml, "nvmlDeviceGetMemoryInfo", handle)
    return {
        "name": _text(nvml.nvmlDeviceGetName(handle)),
        "uuid": _text(nvml.nvmlDeviceGetUUID(handle)),
        "memory_mib": memory.total >> 20 if memory else None,
        "free_mib": memory.free >> 20 if memory else None,
    }


def _mig_slices(nvml: Any, handle: Any) -> list[dict[str, Any]] | None:
    mode = _optional(nvml, "nvmlDeviceGetMigMode", handle)
    if not mode or mode[0] != 1:
        return None
    slices = []
    for index in range(_optional(nvml, "nvmlDeviceGetMaxMigDeviceCount", handle) or 0):
        part = _optional(nvml, "nvmlDeviceGetMigDeviceHandleByIndex", handle, index)
        if part is not None:
            ids = [_optional(nvml, f"nvmlDeviceGet{kind}InstanceId", part) for kind in ("Gpu", "Compute")]
            slices.append({**_describe(nvml, part), "instance": "{}/{}".format(*ids)})
    return slices


def ask_nvml() -> dict[str, Any]:
    try:
        import pynvml as nvml

        nvml.nvmlInit()
        devices = []
        for index in range(nvml.nvmlDeviceGetCount()):
            try:
                handle = nvml.nvmlDeviceGetHandleByIndex(index)
            except Exception as error:
                if type(error).__name__ == "NVMLError_NoPermission":
                    continue  # A scheduler's cgroup hides it from CUDA too.
                raise
            major, minor = nvml.nvmlDeviceGetCudaComputeCapability(handle)
            mode = _optional(nvml, "nvmlDeviceGetComputeMode", handle)
            device = {"sm": f"{major}.{minor}", "exclusive": mode in _EXCLUSIVE_MODES}
            devices.append({**_describe(nvml, handle), **device, "slices": _mig_slices(nvml, handle)})
        cuda = _optional(nvml, "nvmlSystemGetCudaDriverVersion")
        return {
            "devices": devices,
            "driver": _text(nvml.nvmlSystemGetDriverVersion()),
            "driver_cuda": f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else None,
        }
    except Exception as error:
        return {"error": f"NVML: {error}", "absent": type(error).__name__ in _NOT_INSTALLED}


def ask_cuda() -> list[dict[str, Any]] | None:
    """The visible devices in CUDA's own order, or None if the driver does not start."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
        count = ctypes.c_int()
        if cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
            return None
        return [_cuda_device(cuda, ordinal) for ordinal in range(count.value)]
    except (OSError, AttributeError):
        return None


def _cuda_device(cuda: ctypes.CDLL, ordinal: int) -> dict[str, Any]:
    def attribute(number: int) -> int:
        value = ctypes.c_int()
        cuda.cuDeviceGetAttribute(ctypes.byref(value), number, ordinal)
        return value.value

    name, uuid, total = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16), ctypes.c_size_t()
    cuda.cuDeviceGetName(name, len(name), ordinal)
    cuda.cuDeviceGetUuid(uuid, ordinal)
    cuda.cuDeviceTotalMem_v2(ctypes.byref(total), ordinal)
    digits = uuid.raw.hex()
    return {
        "name": _text(name.value),
        "uuid": "-".join(["GPU", digits[:8], digits[8:12], digits[12:16], digits[16:20], digits[20:]]),
        "memory_mib": total.value >> 20,
        "free_mib": None,
        "sm": f"{attribute(75)}.{attribute(76)}",
        "exclusive": attribute(20) in _EXCLUSIVE_MODES,
    }


def main() -> None:
    with contextlib.suppress(Exception):
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    sys.path[:] = json.loads(sys.argv[1])
    answer = ask_nvml()
    # Only CUDA knows how it orders unlike cards, and some containers have it without NVML.
    if answer.get("absent") or len({device["name"] for device in answer.get("devices", ())}) > 1:
        answer["cuda_devices"] = ask_cuda()
    print("\n" + json.dumps(answer), flush=True)
    os._exit(0)


if __name__ == "__main__":
    main()
