"""The whole catalogue on a real GPU: healthy, with a fault in each library, and short of resources."""

import os
import sys

import pytest
from support.faults import CORRUPT
from support.packages import Package, needs_nvcc
from support.reports import validate
from support.stack import MATRIX, compile_library

LIBRARY_FAULTS = {
    "cublas": dict.fromkeys(["cublasSgemm_v2", "cublasDgemm_v2", "cublasGemmEx"], "nothing"),
    "cublaslt": {"cublasLtMatmul": "nothing"},
    "cudnn": {"cudnnCreate": "error"},
    "attention-cuda-cudnn": {"cudnnBackendExecute": "nothing"},
    "cusolver": {"cusolverDnCreate": "error"},
    "cusparse": {"cusparseCreate": "crash"},
    "cufft": {"cufftXtExec": "hang"},
    "nccl": dict.fromkeys(
        ["ncclAllReduce", "ncclBcast", "ncclBroadcast", "ncclAllGather", "ncclReduceScatter"], "nothing"
    ),
}


def test_full_level_passes_with_no_warning(project):
    result = project.checks("--gpucompat-level=full", "-k", "not (numba or onnxruntime-cuda)")
    validate(result.report)
    assert (result.code, result.report["verdict"]) == (0, "passed")
    # The other tests really are busy neighbours.
    assert {finding["cause"] for row in result.rows.values() for finding in row["findings"]} <= {"device-busy"}
    assert sum(row["kind"] == "kernel" and row["outcome"] == "passed" for row in result.rows.values()) >= 50
    assert project.leftovers() == []


@pytest.mark.parametrize("family", LIBRARY_FAULTS)
def test_every_check_of_a_family_reaches_its_library(project, inject, family):
    inject(**LIBRARY_FAULTS[family])
    deadline = ["--gpucompat-timeout=10"] * (family == "cufft")
    result = project.checks(f"gpucompat::{family}", "gpucompat::torch_kernels-cuda-softmax", *deadline)
    assert result.named("passed") == ["require-device-cuda", "torch_kernels-cuda-softmax"]
    assert result.named("failed")


def test_nvrtc_without_its_builtins(project):
    name = f"libnvrtc-builtins.so.{MATRIX.cuda}"
    hollow = compile_library(project.folder / name, "int nothing;", f"-Wl,-soname,{name}")
    result = project.checks("gpucompat::nvrtc", "gpucompat::torch_kernels-cuda-softmax", LD_PRELOAD=str(hollow))
    assert result.named("failed") == ["nvrtc-cuda"]


def test_every_other_check_notices_corrupted_data(project):
    project.write("corrupt.py", CORRUPT)
    others = "not (binary or nvml or dali or ddp or nccl or toolchain or cublas or cusolver or cufft or cusparse"
    others += " or import or side_effects or numba)"
    result = project.checks("--gpucompat-level=full", "-k", others, "--gpucompat-preload=corrupt")
    assert result.named("passed") == []
    assert {result.finding(name)["cause"] for name in result.named("failed")} == {"wrong-result"}


@needs_nvcc
def test_an_nvcc_that_cannot_build(project):
    result = project.checks("gpucompat::toolchain-cuda-nvcc", "gpucompat::triton", CC="/bin/false")
    assert result.named("passed") == ["require-device-cuda"]
    assert {result.finding(name)["cause"] for name in result.named("failed")} == {"toolchain"}


@needs_nvcc
def test_architecture_verdicts_agree_with_real_launches(project):
    builds = ["sm_80", "sm_100", "compute_100", "compute_80", "sm_90a", "sm_90", "compute_90a", "sm_100f"]
    launches = {}
    for code in builds:
        package = Package(project.folder, f"built_{code}")
        library = package.device_code("_C.so", code)
        package.record()
        script = f"import ctypes as c; f = c.CDLL('{library}').launch; f.restype = c.c_char_p; print(f().decode())"
        launches[f"binary-built-{code.replace('_', '-')}"] = project.run(sys.executable, "-c", script).out.strip()
    result = project.checks("-k", "binary-built")
    assert result.named("failed") == sorted(name for name, said in launches.items() if "no kernel image" in said)
    assert result.named("passed") == [
        *sorted(name for name, said in launches.items() if said == "ran"),
        "require-device-cuda",
    ]
    assert len(result.named("failed")) >= 2 and len(result.rows) == len(builds) + 1


def test_quick_passes_on_two_cores_with_4_gib_and_says_out_of_memory_with_less(project, leave_free):
    leave_free(4096)
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
    result = project.run("taskset", "-c", cores, sys.executable, "-m", "pytest", "--gpucompat-report=report.json")
    assert result.report["verdict"] == "passed"
    assert result.rows["conv3d_ddp-cuda-float16-benchmark"]["details"]["ranks"] == 2
    for mib in (600, 100):
        leave_free(mib)
        result = project.checks(
            "gpucompat::cublas-cuda-float32", "gpucompat::cudnn-cuda-conv3d-float16", "gpucompat::cusolver-cuda-solve"
        )
        assert {result.finding(name)["cause"] for name in result.named("failed")} <= {"out-of-memory"}
    assert result.named("failed")
