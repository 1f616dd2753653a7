"""Operators without a formula of their own, whose reference is their CPU kernel in float64."""

import math

import pytest

torch = pytest.importorskip("torch", minversion="2.5")

from support.operators import scaled, train  # noqa: E402
from support.rule_cases import (  # noqa: E402
    ONLY_FLOAT32,
    Case,
    assert_matches,
    assert_mismatches,
    assert_refused,
    check_case,
    for_each_case,
)
from torch.nn import functional as F  # noqa: E402

from pytest_gpucompat.verify.operators import judgements  # noqa: E402

CASES = [
    Case("mse_loss", lambda new: F.mse_loss(new(4, 5), new(4, 5))),
    Case("smooth_l1_loss_backward", lambda new: train(F.smooth_l1_loss(new(4, 5), new(4, 5), beta=0.3))),
    Case("glu", lambda new: F.glu(new(4, 6))),
    Case("cumprod", lambda new: new(4, 5).cumprod(1)),
    Case("linalg_cross", lambda new: torch.linalg.cross(new(4, 3), new(4, 3))),
    Case("renorm", lambda new: new(4, 5).renorm(2, 0, 0.3)),
    Case("_weight_norm_interface", lambda new: torch._weight_norm(new(4, 5), new(4, 1)), range(2)),
    Case("searchsorted", lambda new: torch.searchsorted(new(9).sort().values.contiguous(), new(5).contiguous())),
    Case("linspace", lambda new: torch.linspace(-1, 3, 9, dtype=new.dtype)),
    Case("arange", lambda new: torch.arange(0.5, 3, 0.25, dtype=new.dtype)),
    Case("_fft_r2c", lambda new: torch.fft.rfft(new(3, 10), norm="ortho"), inputs=ONLY_FLOAT32),
    Case(
        "grid_sampler_2d",
        lambda new: F.grid_sample(new(1, 2, 4, 5), new.fractions(1, 3, 3, 2), align_corners=True),
        inputs=ONLY_FLOAT32,
    ),
    # The other outputs of these two are workspaces.
    Case("log_sigmoid_forward", lambda new: F.logsigmoid(new(4, 5))),
    Case("_embedding_bag", lambda new: F.embedding_bag(torch.tensor([[0, 2], [3, 3]]), new(4, 5))),
]


@for_each_case(CASES)
def test_healthy_call_matches_and_each_spoiled_output_is_caught(case, new):
    check_case(case, new)


def test_a_workspace_may_hold_anything():
    assert_matches("log_sigmoid_forward", lambda: F.logsigmoid(torch.randn(5)), scaled(math.nan), 1)


def test_a_result_of_the_wrong_shape_is_caught():
    found = assert_mismatches("glu", lambda: F.glu(torch.randn(4, 6)), lambda output: output.resize_(3, 3))
    assert found.describe() == "result has shape [3, 3], expected [4, 3]"


def only_float32(values):
    if values.dtype == torch.float64:
        raise RuntimeError("not implemented for Double")
    return values.float().sin().to(values.dtype)


@pytest.fixture(scope="module")
def extension():
    library = torch.library.Library("gpucompat_rerun", "DEF")
    library.impl(library.define("narrow_sine(Tensor values) -> Tensor"), only_float32, "CPU")
    library.impl(library.define("total(Tensor[] pieces) -> float"), lambda pieces: float(sum(pieces).sum()), "CPU")
    yield torch.ops.gpucompat_rerun
    library._destroy()


def test_without_a_float64_kernel_float32_is_the_reference_for_half_precision(extension):
    operator, values = "gpucompat_rerun::narrow_sine", torch.randn(9).half()
    assert_refused(operator, lambda: extension.narrow_sine(values), judgements.SAME_KERNEL)
    assert_mismatches(operator, lambda: extension.narrow_sine(values), scaled(1.1))


def test_without_a_float64_kernel_float32_has_no_reference(extension):
    operator = "gpucompat_rerun::narrow_sine"
    assert_refused(operator, lambda: extension.narrow_sine(torch.ones(3)), judgements.NO_CPU_KERNEL)


def test_an_extension_may_take_a_list_and_return_a_number(extension):
    pieces = [torch.rand(9), torch.rand(9)]
    assert_refused("gpucompat_rerun::total", lambda: extension.total(pieces), judgements.SAME_KERNEL)


@pytest.mark.parametrize(
    ("operator", "program", "reason"),
    [
        (
            "_c10d_functional::wait_tensor",
            lambda: torch.ops._c10d_functional.wait_tensor(torch.ones(3)),
            judgements.COLLECTIVE,
        ),
        ("randn", lambda: torch.randn(3), judgements.RANDOM),
        ("glu", lambda: F.glu(torch.ones(4).double()), judgements.SAME_KERNEL),
        ("glu", lambda: F.glu(torch.ones(4, device="meta")), judgements.UNUSUAL_TENSOR),
        ("ones", lambda: torch.ones(4, device="meta"), judgements.UNUSUAL_TENSOR),
        (
            "as_strided_scatter",
            lambda: torch.ones(4).as_strided_scatter(torch.ones(2), [2], [2]),
            judgements.NO_REFERENCE,
        ),
    ],
)
def test_refusals(operator, program, reason):
    assert_refused(operator, program, reason)


def test_a_number_as_the_first_argument_is_rounded_as_the_kernel_rounds_it():
    def program():
        0.9999 ** torch.tensor([20000.0, 30000.0])

    assert_matches("pow", program)
    assert_mismatches("pow", program, scaled(1.05))  # At this power, each rounding of the base is worth 0.2%.
