"""A call that saw only zeros or overflows is tried on made-up inputs, or is not counted as compared."""

import contextlib

import pytest

from pytest_gpucompat import CheckFailed, verify_operators

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def spoil(torch):
    """Inside this, `operator` triples one argument. The fault is hidden while that argument counts for nothing."""
    from torch.utils._python_dispatch import TorchDispatchMode

    @contextlib.contextmanager
    def spoil(operator, argument):
        from pytest_gpucompat.verify.operators import calls, trials

        def run(op, arguments):
            if str(op.overloadpacket) == operator:
                arguments = {**arguments, argument: tripled(arguments[argument])}
            return calls.invoke(op, arguments)

        class Spoiler(TorchDispatchMode):
            def __torch_dispatch__(self, op, types, args=(), kwargs=None):
                return run(op, calls.by_name(op, args, kwargs or {}))

        # Most kernels cannot be wrapped where they are registered. So both ways to the kernel are spoiled.
        with pytest.MonkeyPatch.context() as patch, Spoiler():
            patch.setattr(trials, "invoke", run)
            yield

    return spoil


def tripled(value):
    return [tripled(member) for member in value] if isinstance(value, (list, tuple)) else value * 3


def zero_gradient(output):
    output.backward(output.detach().new_zeros(output.shape))


def inputs(torch, *shape):
    return torch.randn(shape, requires_grad=True)


def backward_of(make, *shape):
    return lambda torch: zero_gradient(make(torch.nn)(inputs(torch, *shape)))


def linear_with_zero_weight(torch):
    torch.addmm(torch.randn(5), torch.randn(3, 4), torch.zeros(5, 4).t())


def convolution_with_zero_weight(torch):
    torch.conv2d(torch.randn(1, 2, 6, 6), torch.zeros(3, 2, 3, 3), torch.randn(3))


def attention_with_zero_values(torch):
    mask = torch.full((8, 8), -torch.inf).triu(1)
    query, key = torch.randn(2, 1, 2, 8, 4)
    torch.nn.functional.scaled_dot_product_attention(query, key, torch.zeros(1, 2, 8, 4), mask)


def attention_with_zero_gradient(torch):
    zero_gradient(torch.nn.functional.scaled_dot_product_attention(*inputs(torch, 3, 1, 2, 8, 4), is_causal=True))


def embedding_with_zero_gradient(torch):
    zero_gradient(torch.nn.Embedding(7, 4)(torch.tensor([6, 0, 6])))


def overflowed_product(torch):
    torch.full((3, 4), torch.nan) @ torch.randn(4, 5)


def one_zero_in_a_list(torch):
    torch._foreach_add_([torch.randn(4), torch.randn(5)], [torch.zeros(4), torch.zeros(5)])


def step(lr, **options):
    def program(torch):
        parameter = inputs(torch, 40)
        parameter.grad = torch.randn(40)
        torch.optim.AdamW([parameter], lr=lr, **options).step()

    return program


def skipped_fused_step(torch):
    options = {"lr": 0.1, "beta1": 0.9, "beta2": 0.99, "weight_decay": 0, "eps": 0, "amsgrad": False, "maximize": False}
    weights, gradients, means, squares = ([torch.rand(4) + 1] for _ in range(4))
    flags = {"found_inf": torch.tensor(1.0), "grad_scale": torch.tensor(65536.0)}
    torch._fused_adam_(weights, gradients, means, squares, [], [torch.tensor(5.0)], **options, **flags)


ATTENTION = "aten._scaled_dot_product_flash_attention_for_cpu"
# The operator, the argument that its kernel gets wrong, and a program in which that does not show
HIDDEN_FAULTS = [
    ("aten.addmm", "mat1", linear_with_zero_weight),
    ("aten.convolution", "input", convolution_with_zero_weight),
    (ATTENTION, "value", attention_with_zero_values),
    (f"{ATTENTION}_backward", "grad_out", attention_with_zero_gradient),
    ("aten.convolution_backward", "weight", backward_of(lambda nn: nn.Conv2d(2, 3, 3), 1, 2, 6, 6)),
    ("aten.native_layer_norm_backward", "grad_out", backward_of(lambda nn: nn.LayerNorm(8), 3, 8)),
    ("aten.native_batch_norm_backward", "grad_out", backward_of(lambda nn: nn.BatchNorm1d(4), 6, 4)),
    ("aten._softmax_backward_data", "grad_output", backward_of(lambda nn: nn.Softmax(1), 3, 8)),
    ("aten.log_sigmoid_backward", "grad_output", backward_of(lambda nn: nn.LogSigmoid(), 9)),
    ("aten.max_pool2d_with_indices_backward", "grad_output", backward_of(lambda nn: nn.MaxPool2d(2), 1, 4, 4)),
    ("aten.embedding_dense_backward", "grad_output", embedding_with_zero_gradient),
    ("aten.mm", "mat2", overflowed_product),
    ("aten.sqrt", "self", lambda torch: torch.zeros(9).sqrt()),
    ("aten.mul", "self", lambda torch: torch.randn(9) * torch.zeros([])),
    ("aten._foreach_add_", "other", one_zero_in_a_list),
    ("aten.addcdiv_", "tensor1", step(0.0, foreach=False)),
    ("aten._foreach_addcdiv_", "tensor1", step(1e-12, foreach=True)),
    ("aten._fused_adamw_", "lr", step(0.0, fused=True)),
    ("aten._fused_adam_", "lr", skipped_fused_step),
]


def tally(block):
    return block.rows[0].details["operators"]


@pytest.mark.parametrize(("operator", "argument", "program"), HIDDEN_FAULTS, ids=[case[0] for case in HIDDEN_FAULTS])
def test_a_hidden_fault_is_caught_and_a_healthy_kernel_counts(torch, verified, spoil, operator, argument, program):
    with verified() as block:
        program(torch)
    assert block.rows[0].outcome == "passed" and operator not in tally(block)["unverified"]
    with spoil(operator, argument), verified() as block:
        program(torch)
    (found,) = block.rows[0].findings
    assert (found.cause, found.culprit) == ("wrong-result", operator)
    assert "the inputs were made up" in " ".join(found.evidence)


def test_lora_with_warm_up_and_a_product_that_is_three_times_too_large(torch, replace_kernel):
    def multiply(left, right):
        is_hit = left.dtype == torch.float32 and left.shape == (6, 2)
        return torch.bmm(left[None], right[None])[0] * (3 if is_hit else 1)

    replace_kernel("mm", multiply)
    down, up = inputs(torch, 8, 2), torch.zeros(2, 8, requires_grad=True)
    optimizer = torch.optim.SGD([down, up], lr=0.0)
    with pytest.raises(CheckFailed, match=r"(?s)aten.mm gave a wrong result.*made up.*wrong again"), verify_operators():
        for _ in range(2):
            batch = torch.randn(6, 8)
            (batch + batch @ down @ up).square().mean().backward()
            optimizer.step()


def test_the_programs_own_values_are_still_compared_when_they_come(torch, replace_kernel):
    replace_kernel("sinh", lambda x: (x.exp() - (-x).exp()) / 2 * (1 + (x.dtype == torch.float32) * (x > 5)))
    with pytest.raises(CheckFailed, match=r"aten.sinh gave") as caught, verify_operators():
        torch.zeros(4).sinh(), torch.full([4], 6.0).sinh()
    assert "made up" not in str(caught.value)


def test_a_trial_has_the_strides_and_alignment_of_what_the_call_overwrote(torch, replace_kernel):
    def wrong_for_gaps(x):
        has_fault = x.stride() == (2,) and x.storage_offset() == 1
        return x.copy_((x.exp() - (-x).exp()) / (1 if has_fault else 2))

    replace_kernel("sinh_", wrong_for_gaps)
    with pytest.raises(CheckFailed, match="made up"), verify_operators():
        torch.zeros(9)[1::2].sinh_()


def test_long_lists_are_tried_in_groups(torch, verified, spoil, monkeypatch):
    from pytest_gpucompat.verify.operators import trials

    lengths, usual = [], trials.invoke
    monkeypatch.setattr(trials, "_GROUP_BYTES", 100)
    monkeypatch.setattr(trials, "invoke", lambda op, given: lengths.append(len(given["self"])) or usual(op, given))
    states = list(torch.zeros(5, 4).clone().unbind())
    with verified() as block:
        torch._foreach_mul_(states, 0.9)
    assert sum(lengths) == 5 and len(lengths) > 1 and tally(block)["compared"] == 1


def test_an_extension_gets_no_trial(torch, verified):
    weights_seen = []

    def linear(x, weight, bias):
        weights_seen.append(bool(weight.any()))
        return x @ weight + bias

    x, zeros, ones = torch.randn(3, 4), torch.zeros(4, 4), torch.ones(4, 4)
    with torch.library._scoped_library("gpucompat_blank", "DEF") as library:
        library.define("linear(Tensor x, Tensor weight, Tensor bias) -> Tensor")
        library.impl("linear", linear, "CPU")
        with verified() as block:
            torch.ops.gpucompat_blank.linear(x, zeros, ones[0])
        assert not any(weights_seen) and (block.rows[0].outcome, tally(block)["compared"]) == ("skipped", 0)
        assert list(tally(block)["unverified"]) == ["gpucompat_blank.linear"]


def test_an_extension_that_matched_on_zeros_gets_no_trial(torch):
    from pytest_gpucompat.verify.operators import judgements, judging, trials

    calls = []
    with torch.library._scoped_library("gpucompat_blank", "DEF") as library:
        library.define("product(Tensor x, Tensor weight) -> Tensor")
        library.impl("product", lambda x, weight: calls.append(weight) or x @ weight, "CPU")
        arguments = {"x": torch.randn(3, 4), "weight": torch.zeros(4, 4)}
        captured = judging.Captured(torch.ops.gpucompat_blank.product.default, arguments, {})
        conclusion = trials.conclude(captured, torch.zeros(3, 4), judgements.Matched(), may_try=True)
    assert not calls and conclusion.judgement == judgements.Unverified(trials.PROVED_NOTHING)


def test_saved_inputs_that_are_zero_are_not_replaced_and_not_counted(torch, verified):
    with verified() as block:
        torch.nn.LayerNorm(8)(torch.zeros(3, 8, requires_grad=True)).backward(torch.randn(3, 8))
    assert block.rows[0].outcome == "passed"
    assert tally(block)["unverified"]["aten.native_layer_norm_backward"] == "it saw only zeros or overflows"


def test_a_first_state_of_zeros_does_not_keep_an_rnn_from_counting(torch, verified):
    network, batch = torch.nn.LSTM(4, 4, bias=False), inputs(torch, 5, 2, 4)
    with verified() as block:
        network(batch)[0].square().sum().backward()
    assert (block.rows[0].outcome, tally(block)["unverified"]) == ("passed", {})
