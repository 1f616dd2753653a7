"""Doubt about the hardware never shrinks a run."""

import os

import pytest
from support import fake_nvml
from support.fake_nvml import zoo
from support.packages import FINE
from support.stack import compile_library

from pytest_gpucompat import DetectionError, Matrix
from pytest_gpucompat.checks.compilers import runtime_warnings, version_warnings
from pytest_gpucompat.matrix.conditions import gpu_named, gpu_obstacle, met_on_any_gpu, parse_condition
from pytest_gpucompat.matrix.hardware import Gpu, Hardware, detect_hardware, device_nodes
from pytest_gpucompat.matrix.rare_facts import TorchBuild
from pytest_gpucompat.processes.jobs import Startup
from pytest_gpucompat.run.placement import place
from pytest_gpucompat.run.plan import cases_of, detection_cases
from pytest_gpucompat.run.registry import built_in_checks

CUDA_TORCH = TorchBuild("2.5.1", "12.4")


@pytest.fixture
def detect(monkeypatch, tmp_path):
    def detect(*gpus, once=False, patience=20, **host):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if once:
            monkeypatch.setenv("FAKE_NVML_ONCE", str(tmp_path / "struck"))
        for name, value in fake_nvml.environment(os.environ, gpus, libcuda=True, **host).items():
            monkeypatch.setenv(name, value)
        hardware = detect_hardware(patience)
        return Matrix(lambda: hardware, lambda: CUDA_TORCH)

    return detect


def kernel_cases(matrix):
    return cases_of([check for check in built_in_checks() if not check.discover], "cuda", matrix)


def plan(matrix):
    """By check, the function that runs on each device, or None for a skip."""
    return {
        case.name: [each.job and each.job.function for each in place(case, matrix, Startup((), (), "."))]
        for case in kernel_cases(matrix)
    }


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["hang", "crash", "timeout"])
def test_a_bad_first_answer_is_asked_for_again(detect, fault, tmp_path):
    doubted = detect(zoo.H100, zoo.H100, init=fault, once=True, cuda_init="unknown", patience=2)
    assert (tmp_path / "struck").exists()
    assert doubted.hardware == detect(zoo.H100, zoo.H100).hardware


@pytest.mark.parametrize("fault", ["crash", "mismatch", "not-loaded"])
def test_cuda_answers_when_nvml_never_does(detect, fault):
    doubted = detect(zoo.H100, zoo.H100, init=fault)
    assert plan(doubted) == plan(detect(zoo.H100, zoo.H100))
    assert doubted.hardware.driver_cuda == "12.2" and detection_cases(doubted, "cuda") == []
    assert bool(doubted.hardware.warnings) == (fault != "not-loaded")


@pytest.mark.parametrize("source", ["raise OSError('broken')", "import warnings; warnings.warn('old'); import nothing"])
def test_broken_bindings_neither_hide_a_gpu_nor_invent_one(detect, source, tmp_path, monkeypatch):
    (tmp_path / "pynvml.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONWARNINGS", "error")
    hardware = detect(zoo.H100).hardware
    assert len(hardware.gpus) == 1 and "old" not in hardware.notes[0]
    assert detect(cuda_init="unknown").hardware.expects_gpu == bool(device_nodes())


def test_cuda_answers_the_single_queries_that_fail(detect):
    (gpu,) = detect({**zoo.H100, "mib": "timeout", "cuda_mib": 81000, "mode": "unknown", "cuda_mode": 3}).gpus
    assert (gpu.memory, gpu.exclusive) == (80, True)
    (gpu,) = detect({**zoo.A100_WITH_MIG, "mig": "timeout"}, cuda_sees=[(0, 2)]).gpus
    assert (gpu.memory, gpu.mig) == (5, True)


def test_a_healthy_host_of_one_kind_never_waits_for_cuda(detect):
    assert len(detect(zoo.H100, zoo.H100, cuda_init="crash").hardware.gpus) == 2
    assert detect(zoo.RTX_4090, cuda_init="crash").hardware.warnings == ()


def test_gpus_that_stay_unknown_fail_what_they_would_have_skipped(detect):
    unknown = detect(zoo.H100, init="unknown", cuda_init="unknown")
    healthy = plan(detect(zoo.H100))
    changed = {name: functions for name, functions in plan(unknown).items() if functions != healthy[name]}
    assert "cublas-cuda-bfloat16" in changed and set(map(tuple, changed.values())) == {("undecided",)}
    assert unknown.hardware.expects_gpu
    assert [(case.name, case.required) for case in detection_cases(unknown, "cuda")] == [("require-detection", True)]
    assert detection_cases(unknown, "cpu") == []


def test_a_name_or_a_size_that_nobody_gives_is_not_a_mismatch(detect):
    with pytest.raises(DetectionError, match="name"):
        met_on_any_gpu([gpu_named("*4090*")], detect(*zoo.MACHINES["wsl2"]["gpus"], cuda_init="unknown"))
    with pytest.raises(DetectionError, match="memory"):
        detect(zoo.GB10, cuda_init="unknown").satisfies("gpu_memory>=8")


def test_a_gpu_that_claims_no_memory_gets_the_size_from_cuda(detect):
    (gpu,) = detect({**zoo.GB10, "mib": 0, "free": 0}).gpus
    assert (gpu.memory, gpu.shares_ram) == (120, True)


def test_a_run_on_unknown_gpus_fails_and_says_why(project):
    project.fake_gpus(zoo.H100, init="unknown", libcuda=True, cuda_init="unknown")
    result = project.checks("gpucompat::inverse-cuda-float32-batched")
    assert (result.code, result.report["verdict"]) == (1, "failed")
    assert "require-detection" in result.rows and "NVML: Unknown Error" in result.out


@pytest.mark.parametrize(
    "gpus, torch, text, cause",
    [
        (1, None, "gpus>=1", "missing-package"),
        (0, None, "gpus>=1", "missing-package"),
        (1, TorchBuild("2.5.1"), "gpus", "cpu-only-build"),
        (0, CUDA_TORCH, "gpus>=1", "no-device"),
        (0, CUDA_TORCH, "sm>=8.0", "no-device"),
        (1, CUDA_TORCH, "gpus>=2", None),
        (0, CUDA_TORCH, "python<3", None),
    ],
)
def test_what_keeps_torch_from_a_gpu(gpus, torch, text, cause):
    matrix = Matrix(lambda: Hardware((Gpu(0, "T4", "GPU-a", "7.5"),) * gpus), lambda: torch)
    obstacle = gpu_obstacle(parse_condition(text, matrix), matrix)
    assert (obstacle and obstacle.cause) == cause


def test_a_missing_torch_is_reported_as_missing(project):
    project.stub_torch()
    project.fake_gpus(zoo.H100)
    project.write("conftest.py", "import sys\nsys.modules['torch'] = None")
    result = project.checks("gpucompat::require-gpus>=1", "--gpucompat-require=gpus>=1")
    finding = result.finding("require-gpus>=1")
    assert (finding["cause"], finding["culprit"]) == ("missing-package", "torch")


def test_the_host_compiler_proves_no_gpu():
    kinds = {case.name: case.kind for case in kernel_cases(Matrix())}
    assert (kinds["toolchain-cuda-host"], kinds["toolchain-cuda-nvcc"]) == ("audit", "kernel")


@pytest.mark.parametrize("cuda, remarks", [("12.4", []), ("12.8", [1]), ("13.0", [2])])
def test_another_nvcc_only_warns(cuda, remarks):
    findings = version_warnings("nvcc", "Cuda compilation tools, release 12.4, V12.4.131", cuda)
    assert [len(each.evidence) for each in findings if each.severity == "warning"] == remarks
    assert any("--gpucompat-require=nvcc==13 " in each.fix for each in findings) == (cuda == "13.0")


def test_an_nvcc_outside_its_toolkit_warns(tmp_path):
    def culprits():  # With no default folders, since this machine may have a libcudart.so in one.
        found = runtime_warnings(
            str(tmp_path / "bin/nvcc"), ["cc", "-nostdlib", f"--sysroot={tmp_path}/none"], tmp_path
        )
        return [each.culprit for each in found]

    assert culprits() == ["CUDA_HOME"]
    compile_library(tmp_path / "lib/libcudart.so", FINE)
    assert culprits() == []
