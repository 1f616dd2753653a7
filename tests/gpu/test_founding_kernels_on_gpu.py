"""The four founding families on a real GPU: healthy, and under real faults."""

import pytest
from support.stack import MATRIX, wheels

FOUNDING = [f"gpucompat::{family}" for family in ("conv3d_ddp", "inverse", "sparse_conv", "dali_reader")]
DDP = [
    f"conv3d_ddp-cuda-{dtype}-{search}" for dtype in ("bfloat16", "float16") for search in ("benchmark", "heuristic")
]


def founding(project, *arguments):
    return project.checks(*FOUNDING, *arguments)


def test_healthy_stack_passes(project):
    result = founding(project, "-W", "error")
    assert (result.code, result.report["verdict"]) == (0, "passed")
    for name in result.named("skipped"):
        assert "gpudirect" in name or "not installed" in result.rows[name]["reason"] or "bfloat16" in name
    details = result.rows["conv3d_ddp-cuda-float16-benchmark"]["details"]
    assert (details["backend"], details["ranks"]) == ("nccl", max(2, len(MATRIX.gpus)))
    assert project.leftovers() == []


@pytest.mark.gpucompat_requires("bf16")
def test_cv2_shadowing_cudnn_fails_only_the_spawned_convolution(project, cv2_beside_an_old_cudnn):
    assert founding(project, "--gpucompat-preload=cv2").named("failed") == DDP
    assert project.checks("gpucompat::conv3d_ddp").code == 0


def test_both_code_paths_of_inverse_are_covered(project, inject):
    inject(cusolverDnCreate="error", cublasSgetrfBatched="error")
    result = founding(project)
    assert result.named("failed") == [
        f"inverse-cuda-{name}" for name in ("float32-batched", "float32-single", "float64-single")
    ]
    assert "cublas" in result.rows["inverse-cuda-float32-batched"]["reason"].lower()
    assert "cusolver" in result.rows["inverse-cuda-float32-single"]["reason"].lower()
    assert {result.finding(name)["cause"] for name in result.named("failed")} == {"library-shadowed"}


def test_cpu_only_spconv_fails_only_its_own_checks(project):
    needs = ("pccm", "ccimport", "fire", "termcolor", "lark")
    project.add_path(wheels("spconv-cpu", "spconv==2.3.8", "cumm==0.7.11", *needs))
    result = founding(project)
    assert result.named("failed") == sorted(name for name in result.rows if "-spconv-" in name)
    assert {result.finding(name)["cause"] for name in result.named("failed")} == {"cpu-only-build"}
    assert project.checks("gpucompat::binary").named("failed") == ["binary-spconv"]


def test_wrong_result_hang_and_crash_each_fail_one_check(project, inject):
    inject(cublasSgetrsBatched="nothing", cublasDgetrfBatched="hang", cusolverDnDgetrf="crash")
    result = founding(project, "--gpucompat-timeout=15")
    wrong, hung, crashed = (f"inverse-cuda-{name}" for name in ("float32-batched", "float64-batched", "float64-single"))
    assert result.named("failed") == [wrong, hung, crashed]
    assert result.finding(wrong)["cause"] == "wrong-result"
    assert "hung" in result.rows[hung]["reason"] and "SIGSEGV" in result.rows[crashed]["reason"]
    assert (result.finding(hung)["cause"], result.finding(crashed)["cause"]) == ("library-shadowed", "unknown")
    for name in (hung, crashed):
        assert "checks/cuda_libraries.py" in result.rows[name]["error"]
    assert project.leftovers() == []


@pytest.mark.parametrize("call", ["torch.cuda.is_available()", "torch.ones(1, device='cuda')"])
def test_cuda_initialised_by_the_conftest_and_by_a_preload(project, call):
    project.write("early.py", f"import torch\n{call}")
    project.write("conftest.py", "import early")
    result = project.checks("gpucompat::inverse", "gpucompat::conv3d_ddp", "--gpucompat-preload=early")
    assert (result.code, result.report["verdict"]) == (0, "passed")


def test_poisoned_context_spares_the_next_check(project):
    project.write(
        "conftest.py",
        """
        from pytest_gpucompat import check

        @check("lookup", params={"index": [99, 1]})
        def lookup(run, index):
            import torch
            values = run.randn(4)
            run.verify(run.put(values)[torch.tensor([index], device=run.device)], values[1:2])
        """,
    )
    result = project.checks("gpucompat::lookup")
    assert (result.named("failed"), result.named("passed")) == (
        ["lookup-cuda-99"],
        ["lookup-cuda-1", "require-device-cuda"],
    )


def test_hidden_gpus_are_reported_once(project):
    result = project.checks(*FOUNDING, CUDA_VISIBLE_DEVICES="")
    assert (result.named("failed"), result.named("passed")) == (["require-device-cuda"], [])
    assert result.finding("require-device-cuda")["cause"] == "no-device"


@pytest.mark.gpucompat_requires("dali")
def test_fixtures_and_markers(project):
    project.write(
        "test_user.py",
        """
        import numpy as np, pytest
        np.save("größe 1.npy", np.arange(6.0).reshape(2, 3))

        @pytest.mark.gpucompat_requires("gpus>=1", "cudnn>=8", "nccl>=2", "gpu_memory>=4", check="inverse")
        def test_ddp(gpucompat_conv3d_ddp, gpucompat_device):
            assert (gpucompat_conv3d_ddp.device, gpucompat_conv3d_ddp.backend) == (gpucompat_device, "nccl")

        wishes = [{"files": ["größe 1.npy"]}, {"files": [0.0, 1.0]}]
        @pytest.mark.parametrize("gpucompat_dali_reader", wishes, indirect=True)
        def test_reader(gpucompat_dali_reader):
            assert (gpucompat_dali_reader.device, gpucompat_dali_reader.shape) == ("cuda:0", (2, 3))
        """,
    )
    result = project.pytest("-k", "not bfloat16")
    assert result.tally == "3 passed, 2 deselected, 1 error"
    assert "files[0] = 0.0 is a value (float), not a path" in result.out
