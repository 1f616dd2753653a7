"""The fused optimizers, with each option, each piece of state and the gradient scaler's arguments."""

import math

import pytest

torch = pytest.importorskip("torch", minversion="2.5")

from support.rule_cases import FLOAT16, FLOAT32, Case, assert_matches, assert_mismatches, check_case, for_each_case  # noqa: E402
from torch import nn  # noqa: E402

# The fused kernels take only dense tensors.
DENSE = [FLOAT32, FLOAT16]


def members(make):
    """Return one tensor for each of two parameters.

    Both have fewer than 16 elements: in half precision, torch 2.13's fused SGD for the CPU really is wrong beyond that.
    """
    return [make(3, 5).detach(), make(5).detach()]


def step_counts():
    return [torch.tensor(3.0), torch.tensor(40.0)]


def adam(operator, **changes):
    options = {"lr": 0.1, "beta1": 0.8, "beta2": 0.9, "weight_decay": 0.0, "eps": 1e-3}
    options.update({"amsgrad": False, "maximize": False}, **changes)

    def program(new):
        largest = members(new.fractions) if options["amsgrad"] else []
        operator(members(new), members(new), members(new), members(new.fractions), largest, step_counts(), **options)

    return program


def sgd(**changes):
    options = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.0, "dampening": 0.0}
    options.update({"nesterov": False, "maximize": False, "is_first_step": False}, **changes)

    def program(new):
        velocities = members(new) if options["momentum"] else []
        torch._fused_sgd_(members(new), members(new), velocities, **options)

    return program


def adagrad(new):
    options = {"lr": 0.1, "lr_decay": 0.2, "weight_decay": 0.3, "eps": 1e-3, "maximize": True}
    torch._fused_adagrad_(members(new), members(new), members(new.fractions), step_counts(), **options)


SCALED = {"grad_scale": torch.tensor(8.0), "found_inf": torch.tensor(0.0)}
OVERFLOWED = {"grad_scale": torch.tensor(8.0), "found_inf": torch.tensor(1.0)}

# Outputs 0 and 1 are the parameters. 2 and 3 are the gradients, which change only to be unscaled. The state follows.
CASES = [
    Case("_fused_adam", adam(torch._fused_adam_), [0, 1, 4, 5, 6, 7], DENSE),
    Case("_fused_adam", adam(torch._fused_adam_, weight_decay=0.3, maximize=True), [0, 4, 6], DENSE),
    Case("_fused_adam", adam(torch._fused_adam_, **SCALED), [0, 2, 3, 4, 6], DENSE),
    Case("_fused_adam", adam(torch._fused_adam_, **OVERFLOWED), [0, 2, 4, 6], DENSE),
    Case("_fused_adamw", adam(torch._fused_adamw_, weight_decay=0.3, amsgrad=True), [0, 4, 6, 8, 9], DENSE),
    Case("_fused_adamw", adam(torch._fused_adamw_, lr=torch.tensor(0.1)), [0, 1], DENSE),
    Case("_fused_sgd", sgd(momentum=0.0, weight_decay=0.3), [0, 1], DENSE),
    Case("_fused_sgd", sgd(dampening=0.4, maximize=True), [0, 4, 5], DENSE),
    Case("_fused_sgd", sgd(nesterov=True, **SCALED), [0, 2, 4], DENSE),
    Case("_fused_sgd", sgd(dampening=0.4, is_first_step=True), [0, 4], DENSE),
    Case("_fused_adagrad", adagrad, [0, 1, 4, 5], DENSE),
]


@for_each_case(CASES)
def test_healthy_call_matches_and_each_spoiled_output_is_caught(case, new):
    check_case(case, new)


@pytest.mark.parametrize("name", ["Adam", "AdamW", "SGD", "Adagrad"])
def test_a_small_step_that_is_not_taken_is_caught(name):
    def program():
        parameter = nn.Parameter(torch.ones(5))
        parameter.grad = torch.ones(5)
        getattr(torch.optim, name)([parameter], lr=1e-4, fused=True).step()

    assert_matches(f"_fused_{name.lower()}", program)
    assert_mismatches(f"_fused_{name.lower()}", program, lambda parameter: parameter.fill_(1))


@pytest.mark.parametrize("count", [2, 100, 1000, 20000])
@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.99, 0.9999), (0.9, 0.95)])
def test_adam_may_raise_rounded_betas_to_the_step_count_as_on_a_gpu(betas, count):
    """That shows in weights that are no larger than their update, such as a bias that began at zero."""
    first, second = torch.tensor(betas).tolist()
    update = -1e-5 / (1 - first**count) * math.sqrt(1 - second**count)

    def program():
        weights, ones = [torch.zeros(5)], [[torch.ones(5)] for _ in range(3)]
        options = {"weight_decay": 0.0, "eps": 0.0, "amsgrad": False, "maximize": False}
        steps = [torch.tensor(float(count))]
        torch._fused_adamw_(weights, *ones, [], steps, lr=1e-5, beta1=betas[0], beta2=betas[1], **options)

    assert_matches("_fused_adamw", program, lambda weights: weights.fill_(update))
    assert_mismatches("_fused_adamw", program, lambda weights: weights.fill_(1.003 * update))
