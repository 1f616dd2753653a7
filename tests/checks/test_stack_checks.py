"""The checks on the CPU: all pass, and each beyond the founding four can fail."""

import contextlib
import os
import shutil
import sys

import pytest
from support.faults import CORRUPT
from support.project import H100
from support.stack import MATRIX, needs

from pytest_gpucompat import CheckFailed, Run
from pytest_gpucompat.api.run import Skipped
from pytest_gpucompat.checks.compilers import build_for_the_host, torch_compile
from pytest_gpucompat.matrix.facts import Matrix
from pytest_gpucompat.matrix.hardware import Gpu, Hardware
from pytest_gpucompat.processes.capacity import Capacity
from pytest_gpucompat.processes.jobs import Startup
from pytest_gpucompat.run.placement import place
from pytest_gpucompat.run.plan import cases_of
from pytest_gpucompat.run.registry import built_in_checks

NEEDS_WHAT_MAY_BE_ABSENT = ("not installed", "needs torch", "needs nvcc")
FOUNDING = ("conv3d_ddp", "inverse", "sparse_conv", "dali_reader")


@pytest.fixture
def run(tmp_path):
    return Run("cpu", 0, 1, tmp_path / "scratch", contextlib.nullcontext)


def test_a_healthy_stack_passes_the_full_level_in_an_empty_folder(project):
    slow_imports = "lightning or transformers or torchmetrics"
    strict_project = ["-W", "error", "--timeout=1"]
    result = project.checks("--gpucompat-level=full", "-k", f"not ({slow_imports})", *strict_project)
    assert (result.code, result.report["verdict"]) == (0, "cpu-only")
    assert "nothing was verified on a GPU" in result.out and "preloaded nothing" in result.out
    assert project.leftovers() == []

    passed = set(result.named("passed"))
    assert {"binary-torch", "memory_pattern-cpu", "dataloader-cpu", "nccl-cpu-all_reduce"} <= passed
    assert result.rows["conv3d_ddp-cpu-float32-heuristic"]["details"]["ranks"] == 2

    audits = {name: row for name, row in result.rows.items() if name.startswith("binary-")}
    assert "binary-pytest" not in audits
    assert [name for name, row in audits.items() if row["findings"]] == []

    for name in result.named("skipped"):
        reason = result.rows[name]["reason"]
        assert any(words in reason for words in NEEDS_WHAT_MAY_BE_ABSENT)
        if name.startswith(FOUNDING) and MATRIX.satisfies("torch>=2.2"):
            assert "not installed" in reason


def test_every_check_notices_corrupted_data(project):
    project.write("corrupt.py", CORRUPT)
    result = project.checks(
        "-k", "not (binary or dali or ddp or nccl-cpu-b or nccl-cpu-all_g)", "--gpucompat-preload=corrupt"
    )
    assert result.named("passed") == [] and len(result.named("failed")) > 25
    assert {result.finding(name)["cause"] for name in result.named("failed")} == {"wrong-result"}


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_toolchain_fails_with_a_compiler_that_cannot_build(run, monkeypatch, capsys):
    monkeypatch.setenv("CXX", "g++ -nostdinc++")
    with pytest.raises(CheckFailed) as failure:
        build_for_the_host(run)
    assert failure.value.findings[0].cause == "toolchain" and "No such file" in capsys.readouterr().out


def test_toolchain_skips_without_nvcc(run, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", "/nowhere")
    with pytest.raises(Skipped, match="needs nvcc"):
        build_for_the_host(run)


@needs("torch>=2.1")
def test_torch_compile_skips_without_a_compiler(run, monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    monkeypatch.setenv("CXX", "")
    with pytest.raises(Skipped, match="needs a compiler"):
        torch_compile(run)


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give a process its own /dev/shm")
def test_dataloader_passes_with_64_mib_of_shared_memory_and_explains_less(project):
    def with_shm(size):
        script = f'mount -t tmpfs -o size={size} tmpfs /dev/shm && exec "$@"'
        command = [sys.executable, "-m", "pytest", "gpucompat::dataloader", "--gpucompat-report=report.json"]
        return project.run(
            "unshare", "-m", "sh", "-c", script, "-", *command, "--gpucompat-timeout=10", "--gpucompat-diagnose=0"
        )

    assert with_shm("64m").code == 0
    finding = with_shm("64k").finding("dataloader-cpu")
    assert finding["cause"] == "shm-too-small" and "/dev/shm has 0 MiB free" in finding["evidence"][-1]


def test_nvml_health_has_a_row_for_each_gpu(project):
    project.stub_torch()
    states = [
        {},
        {"ecc": 0, "rows": [3, 0, 0, 0], "fabric": [3, 0]},
        {"ecc": 2},
        {"rows": [0, 1, 1, 0]},
        {"rows": [0, 1, 0, 1]},
    ]
    project.fake_gpus(*({**H100, **state} for state in [*states, {"fabric": [2, 0]}]))
    result = project.checks("gpucompat::nvml_health")
    causes = {row["device"]: [each["cause"] for each in row["findings"]] for row in result.report["checks"]}
    assert list(causes.values()) == [[], [], *[["hardware-fault"]] * 3, ["fabric-manager"]]
    assert list(causes) == [f"cuda:{index}" for index in range(6)] and result.tally == "1 failed"


def jobs_on(*gpus, family):
    matrix = Matrix(lambda: Hardware(gpus, expects_gpu=True))
    checks = [check for check in built_in_checks() if check.family == family]
    return [each.job for each in place(cases_of(checks, "cuda", matrix)[0], matrix, Startup((), (), "."))]


def gpu(index=0, free=80_000, **fields):
    return Gpu(index, "H100", f"GPU-{index}", "9.0", 81559, free, **fields)


@pytest.mark.parametrize(
    "gpus, devices, backend",
    [
        ([gpu()], ("cuda:0", "cuda:0"), "nccl"),
        ([gpu(0), gpu(1), gpu(2)], ("cuda:0", "cuda:1", "cuda:2"), "nccl"),
        ([gpu(exclusive=True)], ("cuda:0",), "nccl"),
        ([gpu(free=2000)], ("cuda:0",), "nccl"),
        ([gpu(mig=True)], ("cuda:0", "cuda:0"), "gloo"),
    ],
)
def test_ranks_follow_the_hardware(gpus, devices, backend):
    (job,) = jobs_on(*gpus, family="conv3d_ddp")
    assert (job.devices, job.backend) == (devices, backend)


def test_concurrency_follows_what_is_free():
    def room(cores, ram, *gpus):
        jobs = jobs_on(*gpus, family="inverse") * 50
        return max(count for count in range(50) if Capacity(cores, ram, gpus).fits(jobs[:count]) or not count)

    assert room(16, 128, gpu()) == 17
    assert room(2, 8, gpu()) == 3
    assert room(16, 128, gpu(free=4096)) == 3
    assert room(16, 4, gpu()) == 2
    assert room(16, 128, gpu(0, exclusive=True), gpu(1, exclusive=True)) == 2


def test_a_check_that_ran_out_of_memory_beside_others_is_tried_alone(project):
    project.write(
        "conftest.py",
        """
        import os
        from pytest_gpucompat import check

        @check("greedy", params={"always": [False, True]})
        def greedy(run, always):
            if always or not os.path.exists("tried"):
                open("tried", "w").close()
                raise RuntimeError("CUDA out of memory")
            values = run.randn(3)
            run.verify(run.put(values), values)
        """,
    )
    result = project.checks("gpucompat::greedy", "gpucompat::inverse")
    assert (
        result.named("failed") == ["greedy-cpu-True"] and result.finding("greedy-cpu-True")["cause"] == "out-of-memory"
    )
