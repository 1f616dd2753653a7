import shutil
from pathlib import Path

from support.fleet import merged, torchrun_nodes
from support.packages import needs_nvcc

EXAMPLES = Path(__file__).parents[2] / "examples"
POISONING = """
    import pytest, torch

    def test_before(): assert torch.ones(1, device="cuda").item()
    {mark}
    def test_bad_index(): torch.ones(2, device="cuda")[torch.tensor([9], device="cuda")].item()
    def test_victim(): assert torch.ones(1, device="cuda").item()
    def test_unrelated(): assert 1 == 2
"""


def test_the_test_that_poisons_cuda_is_named(project):
    project.write("test_it.py", POISONING.format(mark=""))
    result = project.pytest("--gpucompat", "-k", "test_it")
    assert (
        "test_bad_index poisoned the CUDA context; these failures are its consequence: test_it.py::test_victim."
        in result.out
    )
    assert result.out.count("cause:     not-environment") == 1


def test_an_isolated_test_poisons_only_itself(project):
    project.write("test_it.py", POISONING.format(mark="@pytest.mark.gpucompat_isolated"))
    result = project.pytest("--gpucompat", "-m", "not gpucompat", "-k", "not unrelated")
    assert result.tally.startswith("1 failed, 3 passed") and "poisoned" not in result.out


def test_two_torchrun_agents_over_nccl(project):
    codes, _ = torchrun_nodes(project, "gpucompat::conv3d_ddp", "gpucompat::nccl")
    rows = [row for row in merged(project).report["checks"] if row["kind"] == "kernel" and row["outcome"] != "skipped"]
    assert codes == [0, 0] and {(row["outcome"], row["details"]["backend"]) for row in rows} == {("passed", "nccl")}
    assert all(row["details"]["ranks"] >= 2 for row in rows)


def test_the_example_suite_under_xdist(project):
    shutil.copytree(EXAMPLES / "project_suite", project.folder, dirs_exist_ok=True)
    result = project.checks("-n", "2", "--gpucompat-gpu-per-worker", "-k", "test_ or inverse")
    assert (result.code, result.report["verdict"]) == (0, "passed") and result.report["marked_tests"]["ran"] >= 4


@needs_nvcc
def test_the_example_extension(project):
    shutil.copytree(EXAMPLES / "custom_extension", project.folder, dirs_exist_ok=True)
    assert project.run("make").code == 0
    result = project.checks("gpucompat::scaled_add")
    assert result.named("passed") == ["require-device-cuda", "scaled_add-cuda-1000", "scaled_add-cuda-1048577"]
