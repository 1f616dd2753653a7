"""A script that prints, as JSON, the first fault that the driver reports. It works even where torch is broken."""

from __future__ import annotations

import json
import os
import sys

# With these, NVML says that the driver or a GPU is broken. "Unknown Error" is how older drivers report a lost GPU.
_FAULTS_OF_THE_HOST = ("GPU is lost", "requires restart", "version mismatch")
_FAULT_ONCE_STARTED = "Unknown Error"


def first_fault() -> str | None:
    """Describe a fault of the driver or of a visible GPU."""
    from pytest_gpucompat.matrix.child.gpu_probe import survey
    from pytest_gpucompat.matrix.gpu_faults import faults_of
    from pytest_gpucompat.matrix.hardware import cuda_devices

    answer = survey()
    error = answer.get("error", "")
    if any(text in error for text in _FAULTS_OF_THE_HOST) or (_FAULT_ONCE_STARTED in error and "driver" in answer):
        return error
    for index, gpu in enumerate(cuda_devices(answer, os.environ)):
        if "nvml_index" not in gpu:
            continue
        try:
            faults = faults_of(gpu, answer["devices"])
        except Exception as failure:
            if any(text in str(failure) for text in _FAULTS_OF_THE_HOST):
                return f"hardware-fault on cuda:{index}: {failure}"
            continue
        if faults:
            return f"{faults[0].cause} on cuda:{index}: {faults[0].evidence}"
    return None


if __name__ == "__main__":
    sys.path[:] = json.loads(sys.argv[-1])
    print("\n" + json.dumps(first_fault()), flush=True)
    os._exit(0)
