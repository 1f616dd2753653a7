"""Find the faults that a GPU reports of itself through NVML: those for which DCGM's health watch fails it.

NVML must have been started. A query that the driver or the GPU does not answer counts as healthy.
"""

from __future__ import annotations

import ctypes
import re
from types import ModuleType
from typing import Any, Iterator, NamedTuple, Sequence

from .child.gpu_probe import Device
from .hardware import is_fully_linked

_UNCORRECTED, _SINCE_DRIVER_LOAD = 1, 0
_FABRIC_STATES = {1: "has not started", 2: "is still in progress"}
_FABRIC_COMPLETED = 3
# The two-bit fields of the fabric's health mask, by their shift. In each, 1 means yes, 2 no, and 0 not supported.
_FABRIC_FLAGS = {
    0: "has degraded bandwidth",
    2: "is recovering a route",
    4: "has an unhealthy route",
    6: "is recovering from a timeout",
}
# In this four-bit field, every value above 1 is a mistake in the configuration.
_CONFIGURATION_SHIFT = 8

_NOT_SUPPORTED = 3
_MOST_NVLINKS = 36
_NO_FAULT = (
    "NVMLError_NotSupported",
    "NVMLError_NoPermission",
    "NVMLError_FunctionNotFound",
    "AttributeError",
)

_RESET = "Drain the host and reset the GPU (nvidia-smi -r); replace it if the errors return."
_FABRIC_ON_HOST = "Start nvidia-fabricmanager on the host, in exactly the driver's version."
_FABRIC_IN_RACK = "Check NMX-C, which manages the fabric from the rack's NVLink switch trays, then restart this node."
_LINK_FIX = "Drain the host and restart it. If the link stays down, have the board and its switches checked."
# By nvmlDeviceGpuRecoveryAction_t, what the driver asks for. DCGM fails a GPU for all but a pause of peer traffic.
_RECOVERY_ACTIONS = {1: "a reset", 2: "a reboot", 4: "a drain and a reset", 6: "a reset of its bus", 7: "a reboot"}
_RECOVERY_ACTION_FIELD = 230


class GpuFault(NamedTuple):
    """One fault of one GPU."""

    cause: str
    evidence: str
    fix: str


def faults_of(gpu: Device, devices: Sequence[Device]) -> list[GpuFault]:
    """List the faults of one of the `devices` that `survey` has found in this process."""
    import pynvml as nvml  # Ours, which the survey started.

    # For a MIG slice this is the whole GPU, which is what has the error state.
    handle = nvml.nvmlDeviceGetHandleByIndex(gpu["nvml_index"])
    fabric = _fabric_info(nvml, handle)
    is_registered = fabric.state == _FABRIC_COMPLETED and not fabric.status
    return [
        *_memory_faults(nvml, handle),
        *_recovery_faults(handle),
        *_fabric_faults(fabric, handle, gpu["name"] or ""),
        *_link_faults(nvml, gpu, devices, is_registered),
    ]


def _memory_faults(nvml: ModuleType, handle: object) -> Iterator[GpuFault]:
    errors = _ask_bindings(nvml, "nvmlDeviceGetTotalEccErrors", handle, _UNCORRECTED, _SINCE_DRIVER_LOAD)
    if errors:
        yield GpuFault("hardware-fault", f"{errors} uncorrected ECC errors since the driver was loaded", _RESET)
    _, _, pending, failed = _ask_bindings(nvml, "nvmlDeviceGetRemappedRows", handle) or (0, 0, 0, 0)
    if failed:
        yield GpuFault("hardware-fault", "a row of memory could not be remapped", "Drain the host and replace the GPU.")
    if pending or _ask_bindings(nvml, "nvmlDeviceGetRetiredPagesPendingStatus", handle):
        yield GpuFault("hardware-fault", "faulty memory is still in use until the next reset", _RESET)
    if _has_unrepairable_memory(handle):
        yield GpuFault(
            "hardware-fault", "the GPU has memory that cannot be repaired", "Drain the host and replace the GPU."
        )


def _has_unrepairable_memory(handle: object) -> bool:
    """Whether the GPU has run out of spare memory to repair faults with."""
    status = _UnrepairableMemory(version=_structure_version(_UnrepairableMemory, 1))
    return _call_directly("nvmlDeviceGetUnrepairableMemoryFlag_v1", handle, ctypes.byref(status)) and bool(status.flag)


def _recovery_faults(handle: object) -> Iterator[GpuFault]:
    action = _RECOVERY_ACTIONS.get(_recovery_action(handle))
    if action:
        fix = f"Drain the host, and give the GPU {action}. The kernel log has the Xid error that led to it."
        yield GpuFault("hardware-fault", f"the driver says that the GPU needs {action}", fix)


def _recovery_action(handle: object) -> int:
    """Return what the driver wants done to the GPU, as an nvmlDeviceGpuRecoveryAction_t. 0 is nothing."""
    field = _FieldValue(field=_RECOVERY_ACTION_FIELD)
    if _call_directly("nvmlDeviceGetFieldValues", handle, 1, ctypes.byref(field)) and field.status == 0:
        return int(field.value)
    return 0


def _link_faults(nvml: ModuleType, gpu: Device, devices: Sequence[Device], is_registered: bool) -> Iterator[GpuFault]:
    """Find lost NVLinks. A healthy GPU also calls a link inactive if nothing is attached to it."""
    if any(device.get("slices") is not None for device in devices):
        return  # With MIG on any GPU, NVML calls healthy links inactive.
    links = _active_nvlinks(nvml, gpu["nvml_index"])
    active = sum(links)
    if active == len(links):
        return
    others = []
    for device in devices:
        if device["name"] == gpu["name"] and device["nvml_index"] != gpu["nvml_index"]:
            others.append(sum(_active_nvlinks(nvml, device["nvml_index"])))
    with_more = [count for count in others if count > active]

    if is_registered:  # Every link leads to a switch. A virtual machine with one GPU has them all switched off.
        has_lost_links = bool(active or others)
    elif is_fully_linked(gpu["name"] or ""):
        has_lost_links = bool(with_more)
    else:  # A card may have no bridge, and half of a V100 board has GPUs with four links and with five.
        has_lost_links = active > 0 and 2 * len(with_more) > len(others) + 1
    if has_lost_links:
        down = ", ".join(str(number) for number, is_up in enumerate(links) if not is_up)
        evidence = (
            f"only {active} of {max(others, default=0) if with_more else len(links)} NVLinks are up (down: {down})"
        )
        yield GpuFault("hardware-fault", evidence, _LINK_FIX)


def _active_nvlinks(nvml: ModuleType, index: int) -> list[bool]:
    """Tell for each of a GPU's NVLinks whether it is up. `index` is the GPU's in NVML."""
    handle = nvml.nvmlDeviceGetHandleByIndex(index)
    links = []
    for link in range(_MOST_NVLINKS):
        try:
            links.append(bool(nvml.nvmlDeviceGetNvLinkState(handle, link)))
        except nvml.NVMLError:  # It has no such link.
            break
    return links


def _fabric_info(nvml: ModuleType, handle: object) -> _FabricInfo:
    # Called directly, since bindings that are older than the driver lack it.
    query = getattr(ctypes.CDLL("libnvidia-ml.so.1"), "nvmlDeviceGetGpuFabricInfo", None)
    fabric = _FabricInfo()
    status = query(handle, ctypes.byref(fabric)) if query else _NOT_SUPPORTED
    if status:
        error = nvml.NVMLError(status)
        if type(error).__name__ in _NO_FAULT:
            return _FabricInfo()
        raise error
    return fabric


def _fabric_faults(fabric: _FabricInfo, handle: object, name: str) -> Iterator[GpuFault]:
    refused = fabric.state == _FABRIC_COMPLETED and fabric.status not in (0, _NOT_SUPPORTED)
    if refused or fabric.state in _FABRIC_STATES:
        state = _FABRIC_STATES.get(fabric.state, f"failed with status {fabric.status}")
        fix = _FABRIC_IN_RACK if re.search(r"\bGB[23]00\b", name) else _FABRIC_ON_HOST
        yield GpuFault("fabric-manager", f"the GPU's registration with the NVLink fabric {state}", fix)
    elif fabric.state == _FABRIC_COMPLETED:
        for problem in _fabric_problems(handle):
            yield GpuFault("hardware-fault", f"the GPU's NVLink fabric {problem}", _LINK_FIX)


def _fabric_problems(handle: object) -> list[str]:
    """List what the fabric's health mask says is wrong, in words that follow "the fabric"."""
    health = _FabricHealth(version=_structure_version(_FabricHealth, 2))
    if not _call_directly("nvmlDeviceGetGpuFabricInfoV", handle, ctypes.byref(health)):
        return []
    problems = [problem for shift, problem in _FABRIC_FLAGS.items() if health.mask >> shift & 0b11 == 1]
    configuration = health.mask >> _CONFIGURATION_SHIFT & 0b1111
    if configuration > 1:
        problems.append(f"is configured wrongly (code {configuration})")
    return problems


def _ask_bindings(nvml: ModuleType, function: str, *arguments: object) -> Any:
    """Call a function of NVML through its Python bindings. Return None if it is missing, unsupported or forbidden."""
    try:
        return getattr(nvml, function)(*arguments)
    except Exception as error:
        if type(error).__name__ in _NO_FAULT:
            return None
        raise


def _call_directly(function: str, *arguments: object) -> bool:
    """Call a function of NVML, and return whether it exists and succeeded.

    The newer queries go this way, since the bindings may be older than the driver.
    """
    query = getattr(ctypes.CDLL("libnvidia-ml.so.1"), function, None)
    return query is not None and query(*arguments) == 0


def _structure_version(structure: type[ctypes.Structure], number: int) -> int:
    return ctypes.sizeof(structure) | number << 24


class _FabricInfo(ctypes.Structure):
    """nvmlGpuFabricInfo_t. Most releases of the bindings make its first field 80 bytes long, and so misread it."""

    _fields_ = (
        ("cluster", ctypes.c_ubyte * 16),
        ("status", ctypes.c_uint),
        ("clique", ctypes.c_uint),
        ("state", ctypes.c_ubyte),
    )


class _FabricHealth(ctypes.Structure):
    """nvmlGpuFabricInfo_v2_t."""

    _fields_ = (
        ("version", ctypes.c_uint),
        ("cluster", ctypes.c_ubyte * 16),
        ("status", ctypes.c_uint),
        ("clique", ctypes.c_uint),
        ("state", ctypes.c_ubyte),
        ("mask", ctypes.c_uint),
    )


class _UnrepairableMemory(ctypes.Structure):
    """nvmlUnrepairableMemoryStatus_v1_t."""

    _fields_ = (("version", ctypes.c_uint), ("flag", ctypes.c_uint))


class _FieldValue(ctypes.Structure):
    """nvmlFieldValue_t, for a field whose value is an unsigned int."""

    _fields_ = (
        ("field", ctypes.c_uint),
        ("scope", ctypes.c_uint),
        ("timestamp", ctypes.c_longlong),
        ("latency", ctypes.c_longlong),
        ("type", ctypes.c_uint),
        ("status", ctypes.c_uint),
        ("value", ctypes.c_uint),
        ("rest_of_value", ctypes.c_uint),
    )
