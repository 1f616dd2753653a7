"""The references for kernels that only a GPU has, and the search of large results."""

import pytest

torch = pytest.importorskip("torch", minversion="2.5")

from support.operators import judge, scaled, train  # noqa: E402
from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402
from torch.nn.attention import SDPBackend, sdpa_kernel  # noqa: E402

from pytest_gpucompat.workload.operators.judgements import Matched, Mismatched  # noqa: E402

pytestmark = pytest.mark.usefixtures("gpu_lock")


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, device="cuda", requires_grad=True)


def assert_tells_apart(name, program, factor):
    assert isinstance(judge(name, program), Matched)
    assert isinstance(judge(name, program, scaled(factor)), Mismatched)


@pytest.mark.gpucompat_requires("sm>=8.0")
@pytest.mark.parametrize("direction", ["", "_backward"])
@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn"])
def test_attention(kernel, direction):
    def program():
        query, key, value = (randn(2, 4, 512, 64, dtype=torch.float16) for _ in range(3))
        with sdpa_kernel(getattr(SDPBackend, f"{kernel.upper()}_ATTENTION")):
            train(F.scaled_dot_product_attention(query, key, value, is_causal=True))

    assert_tells_apart(f"_scaled_dot_product_{kernel}_attention{direction}", program, 1.05)


@pytest.mark.parametrize("direction", ["", "_backward"])
def test_cudnn_batch_norm(direction):
    assert_tells_apart(
        f"cudnn_batch_norm{direction}", lambda: train(nn.BatchNorm2d(32).cuda()(randn(8, 32, 40, 40))), 1.02
    )


@pytest.mark.parametrize("direction", ["", "_backward"])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_cudnn_rnn(kind, autocast, direction):
    def program():
        with torch.autocast("cuda", enabled=autocast):
            output = kind(16, 32, 2, bidirectional=True).cuda()(randn(20, 4, 16))[0]
        train(output)

    assert_tells_apart(f"_cudnn_rnn{direction}", program, 1.05 if autocast else 1.02)


def test_two_percent_is_seen_under_tf32(request):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    assert_tells_apart("mm", lambda: randn(512, 8192) @ randn(8192, 512), 1.02)


@pytest.mark.parametrize("name", ["mm", "relu", "convolution"])
def test_one_wrong_element_of_a_large_result_is_found(name):
    def program():
        images = (randn(2048, 1024) @ randn(1024, 2048)).relu().view(4, 16, 256, 256)
        nn.Conv2d(16, 8, 3).cuda()(images)

    assert judge(name, program).sampled
    place = (3, 5, 100, 77) if name == "convolution" else (1234, 567)
    found = judge(name, program, lambda output: output[place].add_(1))
    assert (found.index, found.wrong) == (place, 1)


@pytest.mark.parametrize(
    "name, program",
    [
        ("_fused_rms_norm", lambda: F.rms_norm(randn(64, 256), [256], randn(256))),
        ("_fused_rms_norm_backward", lambda: train(F.rms_norm(randn(64, 256), [256], randn(256)))),
        ("log_sigmoid_backward", lambda: train(F.logsigmoid(randn(64, 256)))),
        ("_cdist_forward", lambda: torch.cdist(randn(20, 8), randn(20, 8), p=1)),
        ("_unique2", lambda: randn(256).detach().round().unique(return_counts=True)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.gpucompat_requires("torch>=2.9")
def test_operators_whose_gpu_form_differs(name, program):
    assert_tells_apart(name, program, 1.05)
