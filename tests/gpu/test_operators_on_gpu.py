"""The references for kernels that only a GPU has, and the search of large results."""

from functools import partial

import pytest

torch = pytest.importorskip("torch", minversion="2.5")

from support.operators import judge, lone_pixels, scaled, train  # noqa: E402
from support.sums import HARD_TERMS, SUMS, nearly_cancelling  # noqa: E402
from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402
from torch.nn.attention import SDPBackend, sdpa_kernel  # noqa: E402

from pytest_gpucompat import verify_operators  # noqa: E402
from pytest_gpucompat.verify.operators.judgements import Matched, Mismatched  # noqa: E402

pytestmark = pytest.mark.usefixtures("gpu_lock")


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, device="cuda", requires_grad=True)


def assert_tells_apart(name, program, factor, positions=(0,)):
    assert isinstance(judge(name, program), Matched)
    for position in positions:
        assert isinstance(judge(name, program, scaled(factor), position), Mismatched)


@pytest.mark.gpucompat_requires("sm>=8.0")
@pytest.mark.parametrize("direction", ["", "_backward"])
@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn"])
def test_attention(kernel, direction):
    def program():
        query, key, value = (randn(2, 4, 512, 64, dtype=torch.float16) for _ in range(3))
        with sdpa_kernel(getattr(SDPBackend, f"{kernel.upper()}_ATTENTION")):
            train(F.scaled_dot_product_attention(query, key, value, is_causal=True))

    assert_tells_apart(f"_scaled_dot_product_{kernel}_attention{direction}", program, 1.05)


@pytest.mark.gpucompat_requires("sm>=8.0")
@pytest.mark.parametrize(
    ("kernel", "form"),
    [
        *[(kernel, "causal") for kernel in ("flash", "efficient", "cudnn")],
        *[(kernel, "grouped") for kernel in ("flash", "cudnn")],
        *[(kernel, "masked") for kernel in ("efficient", "cudnn")],
    ],
)
def test_attention_with_dropout(kernel, form):
    def program():
        keys = 256 if form == "causal" else 192
        query = randn(2, 256, 4, 64, dtype=torch.float16).transpose(1, 2)
        key, value = (randn(2, 2 if form == "grouped" else 4, keys, 64, dtype=torch.float16) for _ in range(2))
        mask = torch.rand(2, 1, 256, keys, device="cuda") > 0.3 if form == "masked" else None
        with sdpa_kernel(getattr(SDPBackend, f"{kernel.upper()}_ATTENTION")):
            options = {"is_causal": form == "causal", "enable_gqa": form == "grouped"}
            train(F.scaled_dot_product_attention(query, key, value, mask, dropout_p=0.2, **options))

    assert_tells_apart(f"_scaled_dot_product_{kernel}_attention", program, 1.05)
    assert_tells_apart(f"_scaled_dot_product_{kernel}_attention_backward", program, 1.1, range(3))


@pytest.mark.gpucompat_requires("sm>=8.0")
@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn"])
def test_reading_the_mask_leaves_a_gradient_of_another_layout_alone(kernel):
    """In one thread, as under a checkpoint, both passes share cuDNN's plans."""
    query, key, value = (randn(3, 100, 4, 32, dtype=torch.bfloat16).transpose(1, 2) for _ in range(3))
    backend = getattr(SDPBackend, f"{kernel.upper()}_ATTENTION")
    with sdpa_kernel(backend), torch.autograd.set_multithreading_enabled(False), verify_operators("cuda"):
        output = F.scaled_dot_product_attention(query, key, value, dropout_p=0.1)
        output.backward(randn(*output.shape, dtype=output.dtype))


@pytest.mark.parametrize("terms", HARD_TERMS)
def test_hard_sums_are_no_alarm(terms):
    values = HARD_TERMS[terms](192 << 9).cuda()
    for program in SUMS.values():
        assert isinstance(judge("sum", partial(program, values)), Matched)
    assert isinstance(judge("dot", lambda: values @ torch.ones_like(values)), Matched)


def test_two_percent_is_seen_in_a_sum_that_cancels():
    values = nearly_cancelling(73_728).cuda()
    assert_tells_apart("sum", values.sum, 1.02)
    assert_tells_apart("dot", lambda: values @ torch.ones_like(values), 1.02)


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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("channels", "size"), [(64, 16), (128, 96)])
def test_convolving_nearly_empty_images(channels, size, dtype):
    """For the first shape, cuDNN takes a transform."""

    def program():
        images, gradient = (each.to("cuda", dtype) for each in lone_pixels(channels, size))
        nn.Conv2d(channels, channels, 3, padding=1).to("cuda", dtype)(images.requires_grad_()).backward(gradient)

    assert isinstance(judge("convolution", program), Matched)
    assert_tells_apart("convolution_backward", program, 1.05 if dtype == torch.float32 else 1.2, range(2))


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


def rms_norm():
    train(F.rms_norm(randn(64, 256), [256], randn(256)))


def sync_batch_norm():
    """The calls of one of two ranks."""
    x, gradient = (randn(8, 16, 20, 20).detach() + 2 for _ in range(2))
    weight, bias, running_mean, running_var = torch.rand(4, 16, device="cuda")
    counts = torch.full([2], 3200.0, device="cuda")
    mean, scale = torch.batch_norm_stats(x, 1e-5)
    of_ranks = torch.stack([mean, mean + 1]), torch.stack([scale, scale * 2])
    running = running_mean.clone(), running_var.clone()
    mean, scale = torch.batch_norm_gather_stats_with_counts(x, *of_ranks, *running, 0.1, 1e-5, counts)
    torch.batch_norm_elemt(x, weight, bias, mean, scale, 1e-5)
    sums = torch.batch_norm_backward_reduce(gradient, x, mean, scale, weight, True, True, True)
    torch.batch_norm_backward_elemt(gradient, x, mean, scale, weight, *sums[:2], counts.int())


def ctc():
    """cuDNN takes only targets of this kind."""
    targets = torch.randint(1, 20, [40], dtype=torch.int32)
    F.ctc_loss(randn(50, 4, 20).log_softmax(2), targets, [50] * 4, [10] * 4)


def grid_sample():
    train(F.grid_sample(randn(4, 8, 30, 30), randn(4, 20, 20, 2).tanh(), align_corners=True))


def cell(kind):
    layer, x = kind(32, 64).cuda(), randn(20, 32)
    state = layer(x, layer(x))
    train(state[0] if kind is nn.LSTMCell else state)


# The operator, a program that calls it, and how many of its outputs to spoil
GPU_FORMS = [
    ("_fused_rms_norm", rms_norm, 2),
    ("_fused_rms_norm_backward", rms_norm, 2),
    ("log_sigmoid_backward", lambda: train(F.logsigmoid(randn(64, 256))), 1),
    ("_cdist_forward", lambda: torch.cdist(randn(20, 8), randn(20, 8), p=1), 1),
    ("_cdist_backward", lambda: train(torch.cdist(randn(20, 8), randn(20, 8), p=torch.inf)), 1),
    ("_euclidean_dist", lambda: torch.cdist(x := randn(300, 8), x), 1),
    ("_unique2", lambda: randn(256).detach().round().unique(return_counts=True), 1),
    ("native_dropout", lambda: F.dropout(randn(1024, 512), 0.3), 1),
    ("batch_norm_stats", sync_batch_norm, 2),
    ("batch_norm_gather_stats_with_counts", sync_batch_norm, 4),
    ("batch_norm_elemt", sync_batch_norm, 1),
    ("batch_norm_backward_reduce", sync_batch_norm, 4),
    ("batch_norm_backward_elemt", sync_batch_norm, 1),
    ("_cudnn_ctc_loss", ctc, 2),
    ("cudnn_grid_sampler", grid_sample, 1),
    ("cudnn_grid_sampler_backward", grid_sample, 2),
    ("_thnn_fused_lstm_cell", partial(cell, nn.LSTMCell), 2),
    ("_thnn_fused_lstm_cell_backward_impl", partial(cell, nn.LSTMCell), 3),
    ("_thnn_fused_gru_cell", partial(cell, nn.GRUCell), 1),
    ("_thnn_fused_gru_cell_backward", partial(cell, nn.GRUCell), 5),
]


@pytest.mark.parametrize(("name", "program", "outputs"), GPU_FORMS, ids=[name for name, *_ in GPU_FORMS])
@pytest.mark.gpucompat_requires("torch>=2.9")
def test_operators_whose_gpu_form_differs(name, program, outputs):
    assert_tells_apart(name, program, 1.02, range(outputs))


@pytest.mark.parametrize("zero_infinity", [False, True])
def test_an_infinite_ctc_loss_is_wrong_only_where_it_was_to_be_zero(zero_infinity):
    scores = torch.randn(12, 2, 6, device="cuda")
    scores[:, 1, 5] = -torch.inf
    targets = torch.tensor([1, 2, 5, 1], dtype=torch.int32)
    losses = []

    def program():
        losses.append(F.ctc_loss(scores.log_softmax(2), targets, [12, 12], [2, 2], zero_infinity=zero_infinity))

    is_wrong = isinstance(judge("_cudnn_ctc_loss", program), Mismatched)
    assert is_wrong == (zero_infinity and not losses[0].isfinite())


@pytest.mark.gpucompat_requires("sm>=8.9")
@pytest.mark.parametrize("fast", [False, True])
def test_float8_product(fast):
    def program():
        left, right = (randn(256, 1024).detach().to(torch.float8_e4m3fn) for _ in range(2))
        scale = torch.full([], 0.5, device="cuda")
        torch._scaled_mm(left, right.T, scale, scale, out_dtype=torch.float32, use_fast_accum=fast)

    assert_tells_apart("_scaled_mm", program, 1.05)


@pytest.mark.parametrize("count", [60, 700, 20000])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {"fused": True}),
        ("AdamW", {"fused": True, "betas": (0.99, 0.9999)}),
        ("Adam", {"fused": True, "amsgrad": True, "weight_decay": 0.1}),
        ("AdamW", {"foreach": True}),
        ("AdamW", {"capturable": True}),
        ("AdamW", {"capturable": True, "foreach": False}),
        ("NAdam", {"capturable": True}),
        ("RAdam", {"capturable": True}),
        ("Adamax", {"capturable": True}),
    ],
)
def test_a_late_step_of_weights_near_zero_is_no_alarm(name, options, count):
    torch.manual_seed(0)
    weights = nn.Parameter(torch.zeros(64, 64, device="cuda"))
    optimizer = getattr(torch.optim, name)([weights], lr=1e-5, **options)
    for _ in range(20):
        weights.grad = torch.randn_like(weights)
        optimizer.step()
    optimizer.state[weights]["step"].fill_(count)
    with verify_operators("cuda"):
        optimizer.step()
