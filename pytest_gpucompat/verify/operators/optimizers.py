"""The fused optimizers, which the CPU has only in recent versions and only with float32 steps."""

from __future__ import annotations

import math
from typing import Callable, Iterator, Sequence

import torch
from torch import Tensor

from .calls import OperatorCall
from .parts import Expected, Operand, Part, Rule, axes_except, for_all
from .rounding import narrow_unit, underflow, working_unit

# From the parameter, its gradient with that gradient's size, and its state: the new parameter and state
Update = Callable[..., Sequence[Expected]]


def _parts(call: OperatorCall, states: Sequence[str], update_for: Callable[[int, float], Update]) -> Iterator[Part]:
    names = ["self", "grads", *(name for name in states if call[name])]
    skipped = call["found_inf"] is not None and float(call["found_inf"]) == 1
    scale = 1.0 if call["grad_scale"] is None else float(call["grad_scale"])

    def part(at: int) -> Part:
        parameter = call["self"][at]
        step = 16 * working_unit(parameter.dtype)
        update = update_for(at, step + 2 * narrow_unit(parameter.dtype))

        def reference(weights: Tensor, gradient: Tensor, *state: Tensor) -> list[Expected]:
            if skipped:
                return [Expected(each) for each in (weights, gradient, *state)]
            unscaled = gradient / scale
            signed = -unscaled if call["maximize"] else unscaled
            size = signed.abs()
            if call["weight_decay"] and call.name != "_fused_adamw":
                signed = signed.add(weights, alpha=call["weight_decay"])
                size.add_(weights.abs(), alpha=call["weight_decay"])
            (moved, slack), *new_state = update(weights, signed, size, *state)
            return [Expected(moved, weights.abs().mul_(step).add_(slack)), Expected(unscaled), *new_state]

        axes = axes_except(parameter.dim())
        outputs = {f"{name}[{at}]": Operand(call.written[name][at], axes) for name in names}
        if call["grad_scale"] is None:
            outputs[f"grads[{at}]"] = Operand(None)
        return Part([Operand(call[name][at], axes) for name in names], outputs, reference)

    return map(part, range(len(call["self"])))


def _adam(call: OperatorCall) -> Iterator[Part]:
    rate, first, second, epsilon = (float(call[name]) for name in ("lr", "beta1", "beta2", "eps"))

    def update_for(at: int, share: float) -> Update:
        count, dtype = float(call["state_steps"][at]), call["self"][at].dtype
        corrections = (1 - first**count) or math.nan, (1 - second**count) or math.nan
        # The betas are rounded before they are taken from 1.
        step = 4 * working_unit(dtype)
        # A GPU also rounds them before it raises them to the count, which multiplies that error by the count.
        powers = count * first**count / corrections[0] + count * second**count / corrections[1]
        of_corrections = step / min(corrections) + powers * working_unit(dtype)

        def update(weights: Tensor, gradient: Tensor, size: Tensor, *state: Tensor) -> list[Expected]:
            mean = Expected(
                torch.lerp(state[0], gradient, 1 - first),
                state[0].abs().mul_(share).add_(size, alpha=step + share * (1 - first)),
            )
            square = Expected(
                torch.lerp(state[1], gradient.square(), 1 - second),
                (state[1] * share).addcmul_(size, size, value=step + 2 * share * (1 - second)).add_(underflow(dtype)),
            )
            used = Expected(torch.maximum(square.value, state[2]), square.slack) if call["amsgrad"] else square
            root = (used.value / corrections[1]).sqrt_()
            root_error = ((used.value + used.slack) / corrections[1]).sqrt_().sub_(root)
            gain = root.add_(epsilon).reciprocal_().mul_(rate / corrections[0])
            change = mean.value * gain
            relative = root_error.mul_(root).mul_(2 * corrections[0] / (rate or 1)).add_(share + of_corrections)
            decay = rate * call["weight_decay"] if call.name == "_fused_adamw" else 0
            slack = relative.mul_(change.abs()).addcmul_(gain, mean.slack)
            slack.add_(weights.abs(), alpha=narrow_unit(dtype))
            return [Expected(change.neg_().add_(weights, alpha=1 - decay), slack), mean, square, used]

        return update

    return _parts(call, ["exp_avgs", "exp_avg_sqs", "max_exp_avg_sqs"], update_for)


def _sgd(call: OperatorCall) -> Iterator[Part]:
    rate, momentum = float(call["lr"]), call["momentum"]

    def update_for(at: int, share: float) -> Update:
        def update(weights: Tensor, gradient: Tensor, size: Tensor, *state: Tensor) -> list[Expected]:
            velocity = gradient
            if state and not call["is_first_step"]:
                velocity, size = momentum * state[0] + (1 - call["dampening"]) * gradient, size + state[0].abs()
            direction = gradient + momentum * velocity if call["nesterov"] else velocity
            return [Expected(weights - rate * direction, size * (2 * share * rate)), Expected(velocity, size * share)]

        return update

    return _parts(call, ["momentum_buffer_list"], update_for)


def _adagrad(call: OperatorCall) -> Iterator[Part]:
    def update_for(at: int, share: float) -> Update:
        rate = float(call["lr"]) / (1 + (float(call["state_steps"][at]) - 1) * call["lr_decay"])
        floor = underflow(call["self"][at].dtype)

        def update(weights: Tensor, gradient: Tensor, size: Tensor, total: Tensor) -> list[Expected]:
            new_total = total + gradient.square()
            gain = rate / (new_total.sqrt() + call["eps"])
            slack = (gain * size * (2 * share)).masked_fill_(new_total < 4 * floor, math.inf)
            return [Expected(weights - gain * gradient, slack), Expected(new_total, (total + size.square()) * share)]

        return update

    return _parts(call, ["state_sums"], update_for)


RULES: dict[str, Rule] = {**for_all("_fused_adam _fused_adamw", _adam), "_fused_sgd": _sgd, "_fused_adagrad": _adagrad}
