"""Stands in for hardware that the test machine lacks, as FAKE_NVML describes it."""

import ctypes
import json
import os
import time
from types import SimpleNamespace

_HOST = json.loads(os.environ["FAKE_NVML"])
_GPUS = [{"uuid": f"GPU-{index}{index}aa-bb", **gpu} for index, gpu in enumerate(_HOST["gpus"])]


class NVMLError(Exception):
    pass


class NVMLError_NotSupported(NVMLError):
    pass


class NVMLError_LibRmVersionMismatch(NVMLError):
    pass


def _field(name):
    def query(gpu, *ignored):
        if name not in gpu:
            raise NVMLError_NotSupported("Not Supported")
        return gpu[name]

    return query


def nvmlInit():
    if _HOST.get("init") == "mismatch":
        raise NVMLError_LibRmVersionMismatch("Driver/library version mismatch")
    if _HOST.get("init") == "hang":
        time.sleep(600)
    if _HOST.get("init") == "crash":
        os.abort()


def nvmlSystemGetDriverVersion():
    return _HOST.get("driver", "535.104.05")


def nvmlSystemGetCudaDriverVersion():
    return _HOST.get("cuda", 12020)


def nvmlDeviceGetCount():
    return len(_GPUS)


def nvmlDeviceGetHandleByUUID(uuid):
    return next(gpu for gpu in _GPUS if gpu["uuid"] == uuid)


def nvmlDeviceGetMemoryInfo(gpu):
    return SimpleNamespace(total=gpu["mib"] << 20, free=gpu.get("free", gpu["mib"]) << 20)


def nvmlDeviceGetMigMode(gpu):
    return [int("slices" in gpu)] * 2


def nvmlDeviceGetMaxMigDeviceCount(gpu):
    return len(gpu["slices"])


def nvmlDeviceGetMigDeviceHandleByIndex(gpu, index):
    return gpu["slices"][index]


class c_nvmlGpuFabricInfo_t(ctypes.Structure):
    _fields_ = (("state", ctypes.c_int), ("status", ctypes.c_int))


def nvmlDeviceGetGpuFabricInfo(gpu, reference):
    reference._obj.state, reference._obj.status = _field("fabric")(gpu)


nvmlDeviceGetHandleByIndex = _GPUS.__getitem__
nvmlDeviceGetName = _field("name")
nvmlDeviceGetUUID = _field("uuid")
nvmlDeviceGetCudaComputeCapability = _field("sm")
nvmlDeviceGetComputeMode = _field("mode")
nvmlDeviceGetTotalEccErrors = _field("ecc")
nvmlDeviceGetRemappedRows = _field("rows")
nvmlDeviceGetRetiredPagesPendingStatus = _field("retiring")
