"""Settings and variables that must not fail a healthy GPU."""

import pytest
from support import tastes

CUDA_TASTE = """
    import torch
    torch.set_default_tensor_type(torch.cuda.FloatTensor)
    torch.cuda.set_per_process_memory_fraction(1e-6)
    torch.cuda.set_sync_debug_mode("error")
"""


def test_quick_passes_whatever_a_preload_sets(project):
    project.write("python_taste.py", tastes.PYTHON)
    project.write("torch_taste.py", tastes.TORCH)
    project.write("elsewhere/empty", "")
    result = project.checks("-k", "not binary", "--gpucompat-preload=torch_taste,python_taste")
    assert (result.named("failed"), result.report["verdict"]) == ([], "passed")
    assert {"cublas-cuda-float32", "conv3d_ddp-cuda-float16-benchmark"} <= set(result.named("passed"))


def test_settings_that_start_cuda(project):
    project.write("cuda_taste.py", CUDA_TASTE)
    result = project.checks("gpucompat::torch_kernels", "gpucompat::cuda_graphs", "--gpucompat-preload=cuda_taste")
    assert result.code == 0 and "cuda_graphs-cuda" in result.named("passed")


@pytest.mark.parametrize(
    "variable, graphs", [("PYTORCH_NO_CUDA_MEMORY_CACHING", "skipped"), ("CUDA_LAUNCH_BLOCKING", "passed")]
)
def test_debugging_variables(project, variable, graphs):
    families = ("cuda_graphs", "context", "cublas", "cudnn", "nccl")
    result = project.checks(*(f"gpucompat::{family}" for family in families), **{variable: "1"})
    assert (result.code, result.rows["cuda_graphs-cuda"]["outcome"]) == (0, graphs)
