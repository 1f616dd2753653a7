"""The hardware's own error state."""

from __future__ import annotations

import ctypes
import os
from typing import Any, Iterator

from ..errors import CheckFailed
from ..matrix.hardware import interpret
from ..matrix.probe import ask_cuda, ask_nvml
from ..registry import Check, Variant
from ..report.model import Finding
from ._run import Run

_UNCORRECTED, _SINCE_DRIVER_LOAD = 1, 0
_FABRIC_STATES = {1: "has not started", 2: "is still in progress"}
_FABRIC_COMPLETED = 3
_NO_FAULT = (
    "NVMLError_NotSupported",
    "NVMLError_NoPermission",
    "NVMLError_FunctionNotFound",
    "AttributeError",
)
_RESET = "Drain the host and reset the GPU (nvidia-smi -r); replace it if the errors return."


def read_health(run: Run) -> None:
    answer = ask_nvml()
    if answer.get("absent"):
        run.skip(answer["error"])
    if "error" in answer:
        raise CheckFailed(answer["error"])
    if len({device["name"] for device in answer["devices"]}) > 1:
        answer["cuda_devices"] = ask_cuda()
    gpus = interpret(answer, os.environ, node=True, pci=True).gpus
    gpu = next((gpu for gpu in gpus if f"cuda:{gpu.index}" == run.device), None)
    if gpu is None:
        run.skip(f"NVML lists no GPU as {run.device}")
    nvml = run.load("pynvml")
    handle = nvml.nvmlDeviceGetHandleByUUID(gpu.uuid)
    if gpu.mig:
        handle = _ask(nvml, "nvmlDeviceGetDeviceHandleFromMigDeviceHandle", handle) or handle
    findings = [
        Finding(cause, blame="host", culprit=f"{gpu.name} {gpu.uuid}", evidence=[evidence], fix=fix)
        for cause, evidence, fix in _faults(nvml, handle)
    ]
    if findings:
        raise CheckFailed("; ".join(finding.evidence[0] for finding in findings), findings)


def _faults(nvml: Any, handle: Any) -> Iterator[tuple[str, str, str]]:
    errors = _ask(nvml, "nvmlDeviceGetTotalEccErrors", handle, _UNCORRECTED, _SINCE_DRIVER_LOAD)
    if errors:
        yield "hardware-fault", f"{errors} uncorrected ECC errors since the driver was loaded", _RESET
    _, _, pending, failed = _ask(nvml, "nvmlDeviceGetRemappedRows", handle) or (0, 0, 0, 0)
    if failed:
        yield "hardware-fault", "a row of memory could not be remapped", "Drain the host and replace the GPU."
    if pending or _ask(nvml, "nvmlDeviceGetRetiredPagesPendingStatus", handle):
        yield "hardware-fault", "faulty memory is still in use until the next reset", _RESET
    fabric = _ask(nvml, "c_nvmlGpuFabricInfo_t")
    if fabric is not None:
        _ask(nvml, "nvmlDeviceGetGpuFabricInfo", handle, ctypes.byref(fabric))
        if fabric.state in _FABRIC_STATES or (fabric.state == _FABRIC_COMPLETED and fabric.status):
            state = _FABRIC_STATES.get(fabric.state, f"failed with status {fabric.status}")
            fix = "Start nvidia-fabricmanager on the host, in exactly the driver's version."
            yield "fabric-manager", f"the GPU's registration with the NVLink fabric {state}", fix


def _ask(nvml: Any, function: str, *arguments: Any) -> Any:
    try:
        return getattr(nvml, function)(*arguments)
    except Exception as error:
        if type(error).__name__ in _NO_FAULT:
            return None
        raise


nvml_health = Check("nvml_health", read_health, (Variant({}, "", devices=("cuda",)),), group="nvml", audit=True)
