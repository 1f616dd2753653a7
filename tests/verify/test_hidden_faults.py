"""Faults that the same kernel in float64 would not show, and the advice that follows from each."""

import math

import pytest


def only_finding(block):
    (found,) = block.rows[0].findings
    return found


def test_a_wrong_derivative_formula_is_found(torch, replace_kernel, verified):
    # torch's formula is that of cosh, so it is wrong for this function, whose float32 and float64 kernels agree.
    replace_kernel("cosh", lambda x: x.exp())
    with verified() as block:
        torch.randn(5).cosh()
    assert not block.has_failed
    with verified() as block:
        torch.randn(5, requires_grad=True).cosh()
    found = only_finding(block)
    assert found.culprit == "aten.cosh" and "the derivative by self" in "".join(found.evidence)
    assert "autograd.Function" in found.fix and block.rows[0].reproduce is None


@pytest.mark.parametrize(
    ("code", "culprit"),
    [
        ("jacrev(jacfwd(lambda m: m.slogdet()[1]))(matrix)", "aten._linalg_slogdet"),
        ("hessian(lambda m: m.slogdet()[1])(matrix)", None),
        ("hessian(torch.det)(matrix)", None),
        ("hessian(torch.det)(torch.eye(3))", "aten._linalg_det"),
        ("jacfwd(torch.cholesky_inverse)(matrix.tril())", "aten.cholesky_inverse"),
        ("jacrev(torch.cholesky_inverse)(matrix.tril())", None),
        ("hessian(torch.norm)(torch.zeros(3))", None),
    ],
)
def test_torchs_own_wrong_formulas_are_found_in_the_modes_that_use_them(torch, verified, code, culprit):
    """These faults are in torch 2.11 to 2.13."""
    with verified() as block:
        eval(code, {**vars(torch.func), "torch": torch, "matrix": torch.randn(3, 3) + 3 * torch.eye(3)})
    assert [found.culprit for found in block.findings] == [culprit] * bool(culprit)


def test_corners_and_ties_are_no_wrong_derivatives(torch, verified):
    x = torch.zeros(3, 4, requires_grad=True)
    with verified() as block:
        x.abs(), x.sign(), x.median(), x.amax(1), x.norm(), x.sqrt(), x.round(), x.sort(), x.maximum(x), x.prod()
        torch.func.jvp(lambda y: y.softmax(0), (torch.randn(4),), (torch.randn(4),))
    assert not block.has_failed


def test_a_special_function_that_is_wrong_in_float64_too_is_found(torch, replace_kernel, verified):
    with verified() as block:
        torch.linspace(-4.3, 30, 50).digamma(), torch.linspace(-5, 5, 11).lgamma(), torch.rand(9).igamma(torch.rand(9))
    assert not block.has_failed
    replace_kernel("digamma", lambda x: x.log())
    with verified() as block:
        torch.rand(9).digamma()
    assert only_finding(block).culprit == "aten.digamma"


def test_a_result_that_is_right_only_by_what_the_memory_held_is_found(torch, replace_kernel, verified):
    def accumulates(left, right, *, out):
        return out.add_((left[:, :, None] * right).sum(1))

    replace_kernel("mm.out", accumulates)
    with verified() as block:
        torch.mm(torch.randn(4, 5), torch.randn(5, 6), out=torch.zeros(4, 6))
    assert "memory that it has not written" in "".join(only_finding(block).evidence)


@pytest.mark.parametrize(("found_inf", "left_over"), [(1.0, 7.0), (0.0, 7.0), (1.0, 0.0)])
def test_momentum_that_a_skipped_first_step_leaves_unwritten(torch, verified, found_inf, left_over):
    lists = [torch.randn(8)], [torch.randn(8)], [torch.full([8], left_over)]
    options = {"weight_decay": 0.0, "momentum": 0.9, "lr": 0.1, "dampening": 0.0, "nesterov": False, "maximize": False}
    with verified() as block:
        torch._fused_sgd_(*lists, **options, is_first_step=True, found_inf=torch.tensor(found_inf))
    assert block.has_failed == bool(found_inf and left_over)
    assert not block.has_failed or "fused=True" in only_finding(block).fix


def test_a_fault_that_needs_gaps_in_memory_is_not_blamed_on_the_hardware(torch, replace_kernel, verified):
    replace_kernel("sinh_", lambda x: x.copy_(x.sinh() if x.is_contiguous() else x.cosh()))
    with verified() as block:
        torch.randn(4, 4)[:, :2].sinh_()
    assert "the bug is in torch" in only_finding(block).fix and not block.rows[0].intermittent


def test_a_row_that_is_never_written_is_found_although_fresh_memory_is_zero(torch, replace_kernel, verified):
    def skips_the_last_row(left, right):
        result = torch.empty(len(left), right.shape[1])
        if not calls:
            result.zero_()
        calls.append(1)
        result[:-1] = (left[:-1, :, None] * right).sum(1)
        return result

    calls, left = [], torch.randn(40, 5)
    left[-1] = 0
    replace_kernel("mm", skips_the_last_row)
    with verified() as block:
        left @ torch.randn(5, 60)
    assert only_finding(block).culprit == "aten.mm"


@pytest.mark.parametrize(("rows", "is_read"), [(32, False), (16, True)])
def test_a_sum_over_the_rows_that_a_grouped_product_leaves_unwritten_is_found(torch, verified, rows, is_read):
    if torch.__version__ < "2.9":
        pytest.skip("no grouped product on the CPU")
    tokens, experts = torch.randn(32, 16).bfloat16(), torch.randn(2, 16, 16).bfloat16()
    with verified() as block:
        result = torch._grouped_mm(tokens, experts, offs=torch.tensor([8, rows], dtype=torch.int32))
        result[:rows].sum(0), result @ experts[0]
        assert not block.log.failures
        tokens.T @ result
    assert [found.culprit for found in block.rows[0].findings] == ["aten.mm"] * is_read


def test_a_draw_that_is_impossible_is_found(torch, replace_kernel, verified):
    chances = torch.tensor([0.0, 1.0, 2.0])
    with verified() as block:
        chances.multinomial(2), torch.randperm(9), torch.rand(300).half().uniform_(-0.1, 0.1), torch.randint(5, [9])
    assert not block.has_failed
    replace_kernel("multinomial", lambda chances, count, *options, **more: torch.zeros(count, dtype=torch.int64))
    with verified() as block:
        chances.multinomial(1)
    assert only_finding(block).culprit == "aten.multinomial"


def test_a_reference_kernel_that_is_wrong_is_outvoted_by_the_decomposition(torch, replace_kernel, verified):
    def wrong_in_float64(x):
        return x * (x + 3).clamp(0, 6) / (5 if x.dtype == torch.float64 else 6)

    replace_kernel("hardswish", wrong_in_float64)
    with verified() as block:
        torch.nn.functional.hardswish(torch.randn(20))
    assert block.rows[0].outcome == "passed"


def test_a_repeatable_fault_does_not_blame_the_hardware(torch, replace_kernel, verified):
    replace_kernel("cosh", lambda x: (x.exp() + (-x).exp()) / (2 if x.dtype == torch.float64 else 3))
    with verified() as block:
        torch.randn(5).cosh()
    found = only_finding(block)
    assert "bug in torch" in found.fix and "replace this" not in found.fix and not found.fix_verified


def test_another_attention_back_end_is_recommended_once_it_was_right(torch, replace_kernel, verified):
    def gives_nan(query, *others, **options):
        return torch.full_like(query, math.nan), torch.zeros(query.shape[:3])

    replace_kernel("_scaled_dot_product_flash_attention_for_cpu", gives_nan)
    with verified() as block:
        torch.nn.functional.scaled_dot_product_attention(*torch.randn(3, 1, 2, 6, 8))
    found = block.rows[0].findings[0]
    assert found.fix_verified and "SDPBackend.MATH" in found.fix
    assert torch.backends.cuda.flash_sdp_enabled()
