"""torchsparse, which cannot be imported without a GPU. It is not on PyPI: build it from source to run these."""

import pytest

pytestmark = pytest.mark.gpucompat_requires("torchsparse>=2")
FORWARD = [
    f"sparse_conv-cuda-torchsparse-{dtype}-{mode}"
    for dtype in ("float16", "float32")
    for mode in ("strided", "submanifold")
]
BACKWARD = [f"{name}-backward" for name in FORWARD]
SINCE_2_1 = pytest.mark.gpucompat_requires("torchsparse>=2.1")
ONLY_2_0 = pytest.mark.gpucompat_requires("torchsparse<2.1")


def fault(release, label, kernel, spoiled, failing):
    return pytest.param(label, kernel, spoiled, failing, marks=release, id=kernel)


def test_healthy_build_passes(project):
    result = project.checks("--gpucompat-only", "--gpucompat-level=full", "-k", "torchsparse")
    assert (result.code, result.report["verdict"]) == (0, "passed")
    assert {*FORWARD, *BACKWARD, "binary-torchsparse", "import-torchsparse"} <= set(result.named("passed"))


@pytest.mark.parametrize(
    ("label", "kernel", "spoiled", "failing"),
    [
        fault(SINCE_2_1, "ImplicitGEMM", "conv_forward_implicit_gemm_cuda", "output", FORWARD),
        fault(SINCE_2_1, "ImplicitGEMM: input", "conv_forward_implicit_gemm_sorted_cuda", "output", BACKWARD),
        fault(SINCE_2_1, "GatherScatter", "conv_forward_gather_scatter_cuda", "output", FORWARD),
        fault(SINCE_2_1, "FetchOnDemand", "conv_forward_fetch_on_demand_cuda", "output", FORWARD),
        fault(SINCE_2_1, "ImplicitGEMM: weight", "conv_backward_wgrad_implicit_gemm_sorted_cuda", "output", BACKWARD),
        fault(SINCE_2_1, "GatherScatter: input", "conv_backward_gather_scatter_cuda", "arguments[1]", BACKWARD),
        fault(ONLY_2_0, "2.0", "convolution_forward_cuda", "output", FORWARD),
        fault(ONLY_2_0, "2.0: weight", "convolution_backward_cuda", "arguments[4]", BACKWARD),
    ],
)
def test_wrong_kernel_fails_the_checks_that_reach_it_and_is_named(project, label, kernel, spoiled, failing):
    project.write(
        "sabotage.py",
        f"""
        from torchsparse import backend
        real = backend.{kernel}

        def wrong(*arguments):
            output = real(*arguments)
            {spoiled}.mul_(1.1)
            return output

        backend.{kernel} = wrong
        """,
    )
    result = project.checks(
        "gpucompat::sparse_conv", "--gpucompat-level=full", "-k", "torchsparse", "--gpucompat-preload=sabotage"
    )
    assert result.named("failed") == sorted(failing)
    for name in failing:
        assert result.finding(name)["cause"] == "wrong-result"
        assert f"torchsparse {label}" in result.rows[name]["reason"]
