"""Check the formula by which torch differentiates an operator, against finite differences in float64.

A wrong formula is made of operators that are each computed correctly, so comparing those cannot show it.
"""

from __future__ import annotations

import _thread
import math
import sys
import traceback
from collections import Counter
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any, Callable, Sequence, TypeVar

import torch
from torch import Tensor

from .calls import Arguments, OperatorCall, invoke, map_tensors, plain_name, tensors_in, written_names
from .comparing import widened
from .judgements import FaultKind, Mismatched
from .rules import is_pointwise, is_random

Function = Callable[[Tensor], Tensor]
T = TypeVar("T")

# A formula is the same for every shape, so a few small calls of each operator are enough.
_MOST_ELEMENTS = 1 << 14
_MOST_WITH_SAME_OPTIONS, _MOST_OF_AN_OPERATOR = 8, 64
_STEP = 1e-6
_TOLERANCE = 1e-3
# Parts of names. These are not differentiated as finite differences would have it, on purpose: they ignore padding,
# assume symmetry or normalised inputs, pass gradients straight through, or pick a side at a corner or a duplicate.
_BY_CONVENTION = """
    backward embedding ctc_loss linalg_cholesky eig svd pinv lstsq linalg_qr linalg_lu fake_quantize batch_norm
    attention rnn lstm gru unpool index_put index_copy put binary_cross_entropy clamp relu threshold hardtanh shrink
    _foreach_ cudnn nested
""".split()
_WHOLE_NAMES_BY_CONVENTION = ("cholesky", "scatter")
# These take a triangular factor, which must stay triangular.
_OF_A_FACTOR = ("cholesky_inverse", "cholesky_solve")
# The result that is differentiated, where it is not the first
_OUTPUTS = {"_linalg_slogdet": 1}
# These are most of the calls, and every program tries their formulas.
_COMMON = frozenset("add sub mul div neg mm bmm addmm convolution sum mean cat stack clone _to_copy".split())

FORWARD, REVERSE = "forward", "reverse"
# The functions through which all transforms of `torch.func` call the function that they differentiate
_TRANSFORMS = {"_jvp_with_argnums": FORWARD, "_vjp_with_argnums": REVERSE, "grad_and_value_impl": REVERSE}

_checks: Counter[object] = Counter()


@dataclass(frozen=True)
class Differentiation:
    """How the program differentiates a call."""

    # The arguments that require a gradient
    names: tuple[str, ...]
    # The first two modes in which `torch.func` differentiates it, from the innermost
    modes: tuple[str, ...]


def differentiation_of(op: Any, arguments: Arguments) -> Differentiation | None:
    """Tell how a call that is about to run is differentiated. Return None if its formula is not to be checked."""
    names = [name for name, value in arguments.items() if isinstance(value, Tensor) and value.requires_grad]
    if not torch.is_grad_enabled():
        names = []
    modes = _modes()[:2]
    if not (names or modes) or op.namespace != "aten" or written_names(op) or is_random(op):
        return None
    name = plain_name(op)
    is_by_convention = name in _WHOLE_NAMES_BY_CONVENTION or any(word in name for word in _BY_CONVENTION)
    if name in _COMMON or "dropout" in name or is_by_convention:
        return None
    return Differentiation(tuple(names), tuple(modes))


def wrong_derivative(call: OperatorCall, differentiation: Differentiation) -> Mismatched | None:
    """Return how a derivative of this call is wrong, if it is."""
    arguments = _small_arguments(call)
    if arguments is None:
        return None
    options = repr(map_tensors(lambda tensor: tensor.dtype, call.arguments))
    kinds = [(call.op, differentiation, options), call.op]
    if _checks[kinds[0]] >= _MOST_WITH_SAME_OPTIONS or _checks[call.op] >= _MOST_OF_AN_OPERATOR:
        return None
    _checks.update(kinds)

    def check_on(device: torch.device) -> Mismatched | None:
        moved = map_tensors(lambda tensor: tensor.to(device), arguments)
        return in_a_clean_thread(lambda: _check(call.op, moved, differentiation))

    try:
        mismatch = check_on(torch.device("cpu"))
        # The backward kernel that the program uses may be another one.
        return check_on(call.device) if mismatch and not call.on_cpu else mismatch
    except Exception:  # It has no derivative, or no kernel for float64.
        return None


def in_a_clean_thread(work: Callable[[], T]) -> T:
    """Run code of our own that needs autograd, from inside one of the program's operators, and return its result.

    Inside an operator autograd is switched off, and the program's modes, transforms and hooks are in force. All that is
    kept for each thread, so `work` gets a new one. It is not one of `threading`, since those are watched.
    """
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    _thread.start_new_thread(run, ())
    return future.result()


def _modes() -> list[str]:
    """List the modes of the transforms that are under way. torch hides its own list of them from an operator."""
    transforms = sys.modules.get("torch._functorch.eager_transforms")
    # In a backward pass, the stack may be another thread's, and autograd's engine is busy.
    if transforms is None or torch._C._current_autograd_node() is not None:
        return [FORWARD] * getattr(transforms, "JVP_NESTING", 0)
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_globals is vars(transforms)]
    modes = [_TRANSFORMS[frame.f_code.co_name] for frame in frames if frame.f_code.co_name in _TRANSFORMS]
    return modes if torch.is_grad_enabled() else [mode for mode in modes if mode == FORWARD]


def _small_arguments(call: OperatorCall) -> Arguments | None:
    """Return the arguments in float64 on the CPU. A large pointwise call gives its first elements."""
    tensors = tensors_in(call.arguments)
    if any(tensor.layout != torch.strided or tensor.is_complex() for tensor in [*tensors, *tensors_in(call.result)]):
        return None
    arguments = call.arguments
    if sum(tensor.numel() for tensor in [*tensors, *tensors_in(call.result)]) > _MOST_ELEMENTS:
        if not (is_pointwise(call.op) and isinstance(call.result, Tensor) and call.result.numel()):
            return None
        first_row = (0,) * (call.result.dim() - 1) + (slice(_MOST_ELEMENTS // 16),)
        arguments = map_tensors(lambda tensor: tensor.expand(call.result.shape)[first_row], arguments)
    arguments = map_tensors(lambda tensor: widened(tensor).clone(), arguments)
    for name, value in arguments.items():
        if isinstance(value, torch.dtype) and value.is_floating_point:
            arguments[name] = torch.float64
        elif name == "half_to_float":
            arguments[name] = False
    return arguments


def _check(op: Any, arguments: Arguments, differentiation: Differentiation) -> Mismatched | None:
    generator = torch.Generator().manual_seed(0)

    def noise(like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=generator, dtype=torch.float64, device="cpu").to(like.device)

    for name, point in arguments.items():
        if not (isinstance(point, Tensor) and point.is_floating_point() and point.numel() and point.isfinite().all()):
            continue

        def function(value: Tensor, name: str = name) -> Tensor:
            return tensors_in(invoke(op, {**arguments, name: value}))[_OUTPUTS.get(plain_name(op), 0)]

        scale = point.abs() if plain_name(op) in _OF_A_FACTOR else point.abs().clamp(min=1e-2)
        directions = [noise(point) * scale for _ in range(2)]
        if name in differentiation.names:
            mismatch = _check_backward(function, point, directions, noise, is_pointwise(op))
            if mismatch:
                return replace(mismatch, output=f"{mismatch.output} {name}")
        # Which arguments a transform follows cannot be seen here. A loss's target is seldom one of them.
        for order, mode in enumerate(() if name == "target" else differentiation.modes, 1):
            slope, error = _slope(function, point, directions)
            if mode == FORWARD:
                derivative = _forward_derivative(function, directions[0])
            else:
                weights = noise(slope)
                derivative = _reverse_derivative(function, directions[0], weights)
                slope, error = _weighted(slope, error, weights)
            mismatch = _worst(derivative(point), slope, error)
            if mismatch:
                return replace(mismatch, output=f"{mode} mode's derivative of order {order} by {name}")
            function = derivative  # type: ignore[assignment]
    return None


def _forward_derivative(function: Function, direction: Tensor) -> Function:
    return lambda point: torch.func.jvp(function, (point,), (direction,))[1]


def _reverse_derivative(function: Function, direction: Tensor, weights: Tensor) -> Function:
    """Return the slope along a direction of the weighted sum of a function's results."""
    return lambda point: (torch.func.vjp(function, point)[1](weights)[0] * direction).sum()


def _weighted(slope: Tensor, error: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weighted sum of slopes, and its error."""
    return (weights * slope).sum(), (weights.abs() * error).sum() + _TOLERANCE * (weights * slope).norm()


def _check_backward(
    function: Function, point: Tensor, directions: Sequence[Tensor], noise: Function, is_elementwise: bool
) -> Mismatched | None:
    leaf = point.clone().requires_grad_()
    output = function(leaf)
    node = output.grad_fn
    if node is None or output.dtype != torch.float64:
        return None
    places = [at for at, (source, _) in enumerate(node.next_functions) if getattr(source, "variable", None) is leaf]
    if len(places) != 1:
        return None
    slope, error = _slope(function, point, directions)
    is_elementwise = is_elementwise and output.shape == point.shape
    weights = torch.ones_like(output) if is_elementwise else noise(output)
    # The node is called by itself, since autograd's engine would start threads that make a later fork fail.
    with torch.no_grad():
        gradients = node(*[weights if at == output.output_nr else None for at in range(len(node._input_metadata))])
        gradient = gradients[places[0]] if isinstance(gradients, tuple) else gradients
        if is_elementwise:
            return _worst(gradient, slope / directions[0], error / directions[0].abs(), "the derivative by")
        actual = (gradient.sum_to_size(point.shape) * directions[0]).sum()
        return _worst(actual, *_weighted(slope, error, weights), "along a random direction, the gradient of")


def _slope(function: Function, point: Tensor, directions: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the slope of each result along the first direction, and its error. A corner or a jump makes that large."""
    here = function(point)
    first, second = directions

    def sides(direction: Tensor, step: float) -> tuple[Tensor, Tensor]:
        return (function(point + step * direction) - here) / step, (here - function(point - step * direction)) / step

    def central(direction: Tensor, step: float = _STEP) -> Tensor:
        return torch.lerp(*sides(direction, step), 0.5)

    ahead, behind = sides(first, _STEP)
    slope = (ahead + behind) / 2
    doubts = (ahead - behind).abs() + (central(first, 8 * _STEP) - slope).abs()
    doubts += (central(first + second) - central(second) - slope).abs()
    rounding = 1e-13 * (here.abs() + here.abs().mean() + 1) / _STEP
    return slope, 8 * doubts + rounding


def _worst(actual: Tensor, slope: Tensor, error: Tensor, name: str = "") -> Mismatched | None:
    """Compare a derivative with the slope, wherever that is finite."""
    bound = error + _TOLERANCE * slope.abs() + 1e-30
    # At a corner or a jump there is no derivative, and NaN is as good an answer as any.
    is_undefined = ~bound.isfinite() | (actual.isnan() & (error > slope.abs() + _TOLERANCE))
    shares = ((actual - slope).abs() / bound).nan_to_num(math.inf).masked_fill(is_undefined, 0)
    if not shares.numel() or shares.max() <= 1:
        return None
    index = tuple(int(place) for place in (shares == shares.max()).nonzero()[0])
    got, want = float(actual[index]), float(slope[index])
    counts = int((shares > 1).sum()), shares.numel()
    return Mismatched(name, index, got, want, abs(got - want), float(bound[index]), *counts, kind=FaultKind.DERIVATIVE)
