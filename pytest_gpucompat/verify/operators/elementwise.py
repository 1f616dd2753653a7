"""Operators whose every result follows from one element of each input, with copies and constants."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import Any, Callable, Iterator

import torch
from torch import Tensor

from .calls import OperatorCall, out_names
from .judgements import SAME_KERNEL, CannotVerify, expect_shape
from .parts import Expected, Operand, Part, Reference, Rule, axes_except, broadcast, for_all
from .rerun import Rerun, distance, with_opinion
from .rounding import inexact, narrow_unit, underflow, unit, wide, working_unit

# Library functions are good to a few roundings, and a formula chains several.
_ROUNDINGS = 32
_ADDITIONS = frozenset("add sub rsub lerp addcmul addcdiv".split())
# Other formulas may subtract inside, as GELU does in 1 + erf(x), which loses the digits of a small result.
_NO_HIDDEN_SUBTRACTION = _ADDITIONS | frozenset("mul div reciprocal sqrt rsqrt pow exp exp2 sigmoid".split())
# A NaN must pass through these. Where a kernel drops it, it may well do so in float64 too.
_KEEPING_NAN = frozenset(
    """
    relu leaky_relu elu celu hardtanh hardshrink softshrink hardsigmoid hardswish softplus logit clamp clamp_min
    clamp_max maximum minimum
    """.split()
)
_UNTAGGED = """
    hardswish hardswish_backward hardsigmoid hardsigmoid_backward hardtanh hardtanh_backward elu elu_backward celu
    leaky_relu leaky_relu_backward softplus softplus_backward mish mish_backward silu silu_backward gelu threshold
    hardshrink hardshrink_backward softshrink softshrink_backward _prelu_kernel _prelu_kernel_backward floor_divide
    masked_fill complex polar rsub where copysign heaviside eq ne lt le gt ge fill
"""

# How many elements of a special function's result are computed with mpmath
_EXACT_SAMPLES = 24
# mpmath takes long for larger arguments.
_LARGEST_ARGUMENT = 1e4
# This looks for mistakes, and not for the last digits of an approximation.
_RELATIVE_ERROR, _ABSOLUTE_ERROR = 1e-2, 1e-5


def elementwise(call: OperatorCall) -> Iterator[Part]:
    name = call.name.replace("_foreach_", "")
    rerun = Rerun(call, promotes=name != "ldexp")  # That takes the power in the exponent's type.
    axes = axes_except(max(each.dim() for each in rerun.outputs.values()))
    if any(each.dim() < max(tensor.dim() for tensor in rerun.inputs) for each in rerun.outputs.values()):
        axes = ""  # As for `equal`, which is tagged pointwise
    share = _ROUNDINGS * working_unit(rerun.dtype) + narrow_unit(rerun.dtype)
    step = max(8 * working_unit(rerun.dtype), 2 * narrow_unit(rerun.dtype))

    def reference(*tensors: Tensor) -> list[Expected]:
        expected = []
        for value in rerun(tensors):
            if not inexact(value.dtype):
                expected.append(Expected(value))
            elif name in _ADDITIONS:
                expected.append(Expected(value, value.abs().add_(tensors[0].abs()).mul_(share / 4 + step / 2)))
            else:
                expected.append(Expected(value, value.abs().mul_(share)))
        return expected

    def second_look(*tensors: Tensor) -> list[Expected]:
        expected = reference(*tensors)
        if not any(inexact(each.dtype) for each in rerun.outputs.values()):
            return with_opinion(with_opinion(expected, _in_common_type(rerun, tensors)), rerun.second_opinion(tensors))
        for moved in _each_operand_moved(rerun, tensors, step):
            expected = [
                Expected(value, distance(value, other).nan_to_num_(posinf=0.0).add_(slack))
                for (value, slack), other in zip(expected, moved)
            ]
        if name not in _NO_HIDDEN_SUBTRACTION:
            moderate = rerun([tensor.clamp(-1, 1) if tensor.is_floating_point() else tensor for tensor in tensors])
            floor = _ROUNDINGS**2 * working_unit(rerun.dtype)
            expected = [
                Expected(value, other.abs().double().nan_to_num_(0.0, 0.0).mul_(floor).add_(slack))
                for (value, slack), other in zip(expected, moderate)
            ]
        return with_opinion(expected, rerun.second_opinion(tensors))

    looks: list[Reference] = [reference, second_look]
    if name in _KEEPING_NAN and inexact(rerun.dtype):
        looks = [partial(_with_nans_kept, look) for look in looks]
    outputs = {label: broadcast(each, axes) for label, each in rerun.outputs.items()}
    yield Part([broadcast(each, axes) for each in rerun.inputs], outputs, looks[0], looks[1])


def foreach(call: OperatorCall) -> Iterator[Part]:
    for at, single in enumerate(_one_tensor_each(call)):
        for part in elementwise(single):
            yield replace(part, outputs={name.replace("[0]", f"[{at}]"): each for name, each in part.outputs.items()})


def members_of(call: OperatorCall, span: slice) -> OperatorCall:
    """A foreach call with only that part of each of its lists."""

    def pick(name: str, value: Any) -> Any:
        is_list = isinstance(value, (list, tuple)) or (name == "scalars" and isinstance(value, Tensor))
        return value[span] if is_list else value

    return replace(
        call,
        arguments={name: pick(name, value) for name, value in call.arguments.items()},
        written={name: pick(name, value) for name, value in call.written.items()},
        result=pick("", call.result),
    )


def copied(name: str, output: Tensor, source: Tensor) -> Part:
    axes = axes_except(output.dim())

    def reference(values: Tensor) -> list[Expected]:
        if values.is_complex() and not output.is_complex() and output.dtype != torch.bool:
            values = values.real
        if inexact(output.dtype):
            return [Expected(values)]
        if output.dtype == torch.bool or not values.is_floating_point():
            return [Expected(values.to(output.dtype))]
        # C leaves it open what becomes of a number that the integer type cannot hold.
        limits = torch.iinfo(output.dtype)
        fits = (values > limits.min - 1.0) & (values < limits.max + 1.0)
        return [Expected(values.to(output.dtype), torch.zeros_like(values).masked_fill_(~fits, math.inf))]

    return Part([Operand(source.expand(output.shape), axes)], {name: Operand(output, axes)}, reference)


def _with_nans_kept(reference: Reference, *tensors: Tensor) -> list[Expected]:
    ((value, slack),) = reference(*tensors)
    if value.is_floating_point():
        value = value.masked_fill(tensors[0].isnan(), math.nan)
    return [Expected(value, slack)]


def _each_operand_moved(rerun: Rerun, tensors: tuple[Tensor, ...], step: float) -> Iterator[list[Tensor]]:
    """The results with one operand at a time a rounding larger, or smaller."""
    for factor in (1 + step, 1 - step):
        for at, tensor in enumerate(tensors):
            if inexact(tensor.dtype):
                yield rerun([*tensors[:at], tensor * factor, *tensors[at + 1 :]])
        for name, value in rerun.arguments.items():
            if isinstance(value, float) and not value.is_integer():
                yield rerun(tensors, **{name: value * factor})


def _in_common_type(rerun: Rerun, tensors: tuple[Tensor, ...]) -> list[Tensor] | None:
    """A comparison first rounds both sides to one type, so that float32's 0.1 equals Python's."""
    sides = [rerun.arguments.get(name) for name in ("self", "other")]
    if sides[0] is None or sides[1] is None:
        return None
    common = torch.result_type(*sides)
    if not inexact(common):
        return None
    rounded = [tensor.to(common).to(wide(common)) for tensor in tensors]
    if isinstance(sides[1], Tensor):
        return rerun(rounded)
    return rerun(rounded, other=torch.tensor(sides[1], dtype=wide(common), device="cpu").to(common).item())


def _one_tensor_each(call: OperatorCall) -> Iterator[OperatorCall]:
    """A foreach call as calls with lists of one."""
    lists = next(value for value in call.arguments.values() if isinstance(value, (list, tuple)))
    for at in range(len(lists)):
        yield members_of(call, slice(at, at + 1))


def _refuse_exact_on_cpu(call: OperatorCall, *tensors: Tensor) -> None:
    if call.on_cpu and all(unit(tensor.dtype) <= unit(torch.float64) for tensor in tensors):
        raise CannotVerify(SAME_KERNEL)


def _copy(call: OperatorCall) -> Iterator[Part]:
    source = call["src"] if call.name == "copy" else call["self"]
    if not isinstance(source, Tensor):
        source = torch.tensor(source, dtype=wide(call.result.dtype), device="cpu")
    expect_shape("result", call.result.shape, call["self"].shape)
    _refuse_exact_on_cpu(call, source, call.result)
    yield copied("result", call.result, source)


def _constant(call: OperatorCall) -> Iterator[Part]:
    output = call.result
    number = call["fill_value"] if "full" in call.name else int("ones" in call.name)
    expect_shape("result", output.shape, call["self"].shape if call["size"] is None else call["size"])
    _refuse_exact_on_cpu(call, output)
    axes = axes_except(output.dim())

    def reference(shaped: Tensor) -> list[Expected]:
        return [Expected(torch.full_like(shaped, number))]

    yield Part([Operand(output, axes)], {"result": Operand(output, axes)}, reference)


def _unscale(call: OperatorCall) -> Iterator[Part]:
    for at, (before, after) in enumerate(zip(call["self"], call.written["self"])):
        axes = axes_except(before.dim())
        inputs = [Operand(before, axes), Operand(call["inv_scale"].reshape(()))]
        floor = underflow(before.dtype)
        yield Part(inputs, {f"self[{at}]": Operand(after, axes)}, lambda x, by, floor=floor: [Expected(x * by, floor)])

    def found(before: Tensor) -> list[Expected]:
        extremes = [end(each) for each in call["self"] if each.numel() for end in (torch.amin, torch.amax)]
        return [Expected(before if all(math.isfinite(each) for each in extremes) else torch.ones_like(before))]

    yield Part([Operand(call["found_inf"])], {"found_inf": Operand(call.written["found_inf"])}, found)


def _is_pole(x: float) -> bool:
    return x <= 0 and x == int(x)


def _polygamma(mp: Any, order: float, x: float) -> Any:
    if _is_pole(x):
        return math.inf if order % 2 else None
    return mp.psi(int(order), x) if x > -50 else None


# Each takes mpmath and the operator's arguments. It gives None where torch has a convention of its own.
_SPECIAL_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "polygamma": _polygamma,
    "digamma": lambda mp, x: _polygamma(mp, 0, x),
    "lgamma": lambda mp, x: math.inf if _is_pole(x) else mp.loggamma(x).real,
    "erfinv": lambda mp, x: mp.erfinv(x) if abs(x) < 1 else None,
    "i0": lambda mp, x: mp.besseli(0, x) if abs(x) < 80 else None,
    "special_i1": lambda mp, x: mp.besseli(1, x) if abs(x) < 80 else None,
    "special_i0e": lambda mp, x: mp.besseli(0, x) * mp.exp(-abs(x)),
    "special_i1e": lambda mp, x: mp.besseli(1, x) * mp.exp(-abs(x)),
    "special_erfcx": lambda mp, x: mp.erfc(x) * mp.exp(x * x) if x > -9 else None,
    "special_log_ndtr": lambda mp, x: mp.log(mp.ncdf(x)),
    "special_bessel_j0": lambda mp, x: mp.besselj(0, x),
    "special_bessel_j1": lambda mp, x: mp.besselj(1, x),
    "special_bessel_y0": lambda mp, x: mp.bessely(0, x) if x > 0 else None,
    "special_bessel_y1": lambda mp, x: mp.bessely(1, x) if x > 0 else None,
    "special_modified_bessel_k0": lambda mp, x: mp.besselk(0, x) if x > 0 else None,
    "special_modified_bessel_k1": lambda mp, x: mp.besselk(1, x) if x > 0 else None,
    "special_airy_ai": lambda mp, x: mp.airyai(x) if abs(x) < 100 else None,
    "special_zeta": lambda mp, x, q: mp.zeta(x, q) if 1 < x < 100 and q > 0 else None,
    "igamma": lambda mp, a, x: mp.gammainc(a, 0, x, regularized=True) if a > 0 and x > 0 else None,
    "igammac": lambda mp, a, x: mp.gammainc(a, x, mp.inf, regularized=True) if a > 0 and x > 0 else None,
}


def _special_function(call: OperatorCall) -> Iterator[Part]:
    """Judge a special function, whose kernels share one approximation on all devices and in all types.

    The same kernel in float64 would repeat a mistake in that approximation. So a few elements are also computed with
    mpmath, which is installed with torch.
    """
    output = call.result
    if output.is_floating_point() and output.numel():
        yield _exact_part(call, output)
    try:
        yield from elementwise(call)
    except CannotVerify:  # In float64 on the CPU, the samples are all that can be compared.
        if not output.is_floating_point():
            raise


def _exact_part(call: OperatorCall, output: Tensor) -> Part:
    """Compare elements that are spread evenly over the result."""
    import mpmath

    count = output.numel()
    flat = sorted({sample * (count - 1) // (_EXACT_SAMPLES - 1) for sample in range(_EXACT_SAMPLES)})
    places = []
    for position in flat:
        places.append(tuple(position // math.prod(output.shape[dim + 1 :]) % n for dim, n in enumerate(output.shape)))
    given = [value for name, value in call.arguments.items() if name not in out_names(call.op)]
    if call.name == "polygamma" and isinstance(given[0], Tensor):  # The form that works in place
        given.reverse()

    context = mpmath.mp.clone()  # The program may use mpmath too, with a precision of its own.
    context.prec = 64
    actual, values, slacks = [], [], []
    for place in places:
        numbers = [float(each.expand(output.shape)[place]) if isinstance(each, Tensor) else each for each in given]
        expected = _exact_value(_SPECIAL_FUNCTIONS[call.name], context, numbers, output.dtype)
        actual.append(output[place])
        # An element without an exact value is compared with itself.
        values.append(expected[0] if expected else float(output[place]))
        slacks.append(expected[1] if expected else math.inf)
    value, slack = torch.tensor([values, slacks], dtype=torch.float64, device="cpu")
    name = "result.flatten()" if len(flat) == count else f"result.flatten()[{flat}]"
    return Part([], {name: Operand(torch.stack(actual))}, lambda: [Expected(value, slack)])


def _exact_value(
    formula: Callable[..., Any], context: Any, numbers: list[float], dtype: torch.dtype
) -> tuple[float, float] | None:
    """Return the value and the error that is allowed, which covers some roundings of the last argument."""
    if not all(abs(number) <= _LARGEST_ARGUMENT for number in numbers):
        return None
    step = 16 * unit(dtype)
    try:
        value = formula(context, *numbers)
        if value is None:
            return None
        value = float(value)
        if math.isinf(value):
            return value, 0.0
        nearby = [float(formula(context, *numbers[:-1], numbers[-1] * factor)) for factor in (1 - step, 1 + step)]
    except (ArithmeticError, ValueError, TypeError, context.NoConvergence):
        return None
    moved = max(abs(other - value) for other in nearby)
    return value, moved + abs(value) * (_RELATIVE_ERROR + 4 * narrow_unit(dtype)) + _ABSOLUTE_ERROR


# All but the special functions
GENERAL_RULES: dict[str, Rule] = {
    **for_all(_UNTAGGED, elementwise),
    **for_all("copy _to_copy clone", _copy),
    **for_all("zero zeros zeros_like new_zeros ones ones_like new_ones full full_like new_full", _constant),
    "_amp_foreach_non_finite_check_and_unscale": _unscale,
}
RULES: dict[str, Rule] = {**GENERAL_RULES, **dict.fromkeys(_SPECIAL_FUNCTIONS, _special_function)}
