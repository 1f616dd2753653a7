"""Short logs of the kind that users paste, written for these tests, with what each should be blamed on."""

import pytest

from pytest_gpucompat.diagnosis.explaining import explain_log
from pytest_gpucompat.diagnosis.text.logs import read_text
from pytest_gpucompat.diagnosis.text.matching import Phrase
from pytest_gpucompat.model.causes import causes

LOGS = {
    "collective-mismatch": "RuntimeError: Detected mismatch between collectives on ranks. Rank 1 is running BARRIER",
    "arch-unsupported": """
          File "/srv/app/net.py", line 41, in forward
        RuntimeError: CUDA error: no kernel image is available for execution on the device
        CUDA kernel errors might be asynchronously reported at some other API call""",
    "driver-too-old": """
        docker: Error response from daemon: failed to create shim task: OCI runtime create failed:
        nvidia-container-cli: requirement error: unsatisfied condition: cuda>=12.6, please update your driver""",
    "driver-mismatch": """
            torch._C._cuda_init()
        RuntimeError: Unexpected error from cudaGetDeviceCount(). Error 804: forward compatibility was
        attempted on non supported HW""",
    "no-device": """
            from ._backend import launch
        ImportError: libcuda.so.1: cannot open shared object file: No such file or directory""",
    "cpu-only-build": """
            keep = nms(boxes, scores, 0.5)
        NotImplementedError: Could not run 'torchvision::nms' with arguments from the 'CUDA' backend.""",
    "abi-mismatch": """
            import voxels._C
        ImportError: /venv/lib/python3.10/site-packages/voxels/_C.so: undefined symbol: _ZN2at4_ops5zeros4callEv""",
    "missing-library": """
            self._handle = _dlopen(self._name, mode)
        OSError: libcusparse.so.11: cannot open shared object file: No such file or directory""",
    "library-shadowed": """
            from torch._C import *
        ImportError: /venv/nvidia/cusparse/lib/libcusparse.so.12: undefined symbol: __nvJitLinkComplete_12_4,
        version libnvJitLink.so.12""",
    "system-abi": """
        ImportError: /opt/conda/lib/libstdc++.so.6: version `GLIBCXX_3.4.30' not found (required by /venv/ops.so)""",
    "corrupt-binary": """
            ctypes.CDLL(path, mode=ctypes.RTLD_GLOBAL)
        OSError: /venv/lib/python3.11/site-packages/torch/lib/libtorch_cuda.so: file too short""",
    "numpy-abi": """
          File "boxes/_overlap.pyx", line 1, in init boxes._overlap
        ValueError: numpy.dtype size changed, may indicate binary incompatibility. Expected 96 from C header""",
    "toolchain": """
        /src/ops/pool.cpp:3:10: fatal error: cuda_runtime_api.h: No such file or directory
        ninja: build stopped: subcommand failed.
        RuntimeError: Error building extension 'pool'""",
    "shm-too-small": """
        node4:88:131 [1] NCCL WARN Error while creating shared memory segment /dev/shm/nccl-Qx81 (size 9637888)
        torch.distributed.DistBackendError: NCCL error, unhandled system error""",
    "nccl-transport": """
        node2:17:60 [0] NCCL WARN socketStartConnect: Connect to 172.17.0.1<40211> failed : Software caused abort
        [rank8]: ncclSystemError: System call (e.g. socket, malloc) or external library call failed""",
    "fabric-manager": """
            torch._C._cuda_init()
        RuntimeError: Unexpected error from cudaGetDeviceCount(). Error 802: system not yet initialized""",
    "hardware-fault": """
        [81234.5] NVRM: Xid (PCI:0000:3b:00): 48, pid=4121, name=python
        [rank5]: RuntimeError: CUDA error: unspecified launch failure""",
    "out-of-memory": """
        RuntimeError: DataLoader worker (pid 5120) is killed by signal: Killed.
        slurmstepd: error: Detected 1 oom_kill event in StepId=771.0.""",
    "device-busy": """
            model = model.to("cuda:1")
        RuntimeError: CUDA error: CUDA-capable device(s) is/are busy or unavailable""",
    "fork-after-init": """
        RuntimeError: Caught RuntimeError in DataLoader worker process 0.
        RuntimeError: Cannot re-initialize CUDA in forked subprocess. Use the 'spawn' start method""",
    "bad-input": """
        Error in CPU operator `nvidia.dali.fn.readers.numpy`:
        [/opt/dali/util/std_file.cc:33] Assert on "fp_ != nullptr" failed: Could not open file /data/7: No such file""",
    "package-mismatch": """
        RuntimeError: jaxlib is version 0.4.20, but this version of jax requires version >= 0.4.27.""",
    "missing-package": """
        ImportError: This reader needs h5py, which is not installed. Run pip install h5py""",
    "gpu-lacks-feature": """
        ptxas /tmp/k.ptx, line 88; error : Feature 'cp.async' requires .target sm_80 or higher""",
    "stale-build": """
        ImportError: /home/me/.cache/torch_extensions/py311_cu121/pool/pool.so: undefined symbol: _ZN3c105ErrorC2Ev""",
    "memlock-limit": """
        node1:7:9 [0] NCCL WARN Call to ibv_reg_mr failed with error Cannot allocate memory
        ncclSystemError: System call (e.g. socket, malloc) or external library call failed""",
    "driver-state": """
        $ nvidia-smi
        Failed to initialize NVML: Unknown Error""",
    "not-environment": """
        Loss.cu:250: block: [0,0,0], thread: [3,0,0] Assertion `t >= 0 && t < n_classes` failed.
        RuntimeError: cuDNN error: CUDNN_STATUS_EXECUTION_FAILED""",
}


def blamed(log):
    return [(finding.cause, finding.confidence) for finding in explain_log(read_text(log))]


@pytest.mark.parametrize("cause", [cause.id for cause in causes().values() if cause.errors])
def test_each_cause_with_error_texts_is_found_in_a_log(cause):
    ((found, confidence),) = blamed(LOGS[cause])
    assert found == cause and confidence != "possible"


def test_an_ambiguous_error_lists_its_candidates_most_common_first():
    log = "    out = F.conv3d(x, weight)\nRuntimeError: GET was unable to find an engine to execute this computation"
    assert blamed(log) == [(cause, "possible") for cause in ("out-of-memory", "library-shadowed", "driver-too-old")]


@pytest.mark.parametrize("text", ["* failed", " failed", "lib*", "a * b * c * d"])
def test_a_pattern_that_could_be_slow_is_refused(text):
    with pytest.raises(ValueError, match="literal start"):
        Phrase(text)
