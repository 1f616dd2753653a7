"""The reference for an operator without a formula of ours: its own CPU kernel, in float64."""

from __future__ import annotations

import contextlib
import itertools
import math
from dataclasses import replace
from typing import Any, Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from .calls import Arguments, OperatorCall, endangered_names, map_tensors, out_names, outputs_of, positional, tensors_in
from .judgements import ILL_CONDITIONED, NO_CPU_KERNEL, RANDOM, SAME_KERNEL, CannotVerify
from .parts import Expected, Operand, Part
from .rounding import growth, inexact, narrow_unit, operand_unit, squared, underflow, unit, wide, working_unit

Run = Callable[[Sequence[Tensor]], Sequence[Tensor]]

_TRIALS = 2
# A position is added to others, so its error is absolute. On a pixel's edge, that changes the pixel.
_POSITIONS = ("grid", "offset", "rois")
# Their CPU and GPU kernels are written separately.
_TWO_KERNELS = ("aten", "torchvision", "torchaudio")
# Parts of the names of operators whose algorithms differ in how far they spread an infinity or a NaN
_SPREADING = """
    backward fft linalg solve cholesky lu_ ormqr matrix upsample grid_sampler conv mm mv addr linear dist attention
    transformer embedding_bag hist prod var std norm loss
""".split()
_KEEPING_INFINITIES = ("logsumexp", "_logcumsumexp", "logcumsumexp", "nansum", "scatter_reduce", "index_reduce")


def is_its_own_reference(call: OperatorCall) -> bool:
    """Tell whether running an extension's operator on the CPU runs the same code again, with the same mistakes."""
    if call.op.namespace in _TWO_KERNELS:
        return False
    return call.on_cpu or not torch._C._dispatch_has_kernel_for_dispatch_key(call.op.name(), "CPU")


class Rerun:
    """Calls the operator again, with other tensors in the places of `self.inputs`."""

    def __init__(
        self,
        call: OperatorCall,
        keep: Sequence[int] | None = None,
        resize: Callable[[Arguments], Arguments] | None = None,
        promotes: bool = False,
    ) -> None:
        """`keep` gives the positions of the outputs that mean something; `resize` fits sizes to a block.

        A kernel that `promotes` converts its inputs to the result's type before it computes.
        """
        self.call = call
        self._outs = out_names(call.op)
        self.arguments = {name: value for name, value in call.arguments.items() if name not in self._outs}
        self.inputs = tensors_in(self.arguments)
        self.outputs = {name: each for at, (name, each) in enumerate(call.outputs.items()) if not keep or at in keep}
        self._resize = resize
        # The least precise type that is involved
        involved = [*self.outputs.values()]
        # With `out=`, or a result such as a comparison's, the result's type says nothing of the arithmetic.
        if not promotes or self._outs or not all(inexact(tensor.dtype) for tensor in involved):
            involved += self.inputs
        self.dtype = max((tensor.dtype for tensor in involved), key=unit, default=torch.int64)
        if call.on_cpu and unit(self.dtype) <= unit(torch.float64) and self.outputs:
            raise CannotVerify(SAME_KERNEL)

    def __call__(self, tensors: Sequence[Tensor], /, **changes: Any) -> list[Tensor]:
        """`changes` gives other values to arguments, by name. An operator's first one is named "self"."""
        try:
            return self._run(tensors, wide, changes)
        except CannotVerify:
            raise
        except Exception as error:
            if any(tensor.is_cuda for tensor in tensors):
                raise RuntimeError("no float64 kernel") from error
            if not self.call.on_cpu or narrow_unit(self.dtype):
                with contextlib.suppress(Exception):
                    return self.in_float32(tensors)
            raise CannotVerify(NO_CPU_KERNEL, str(error).partition("\n")[0][:200]) from error

    def arguments_with(self, tensors: Sequence[Tensor]) -> Arguments:
        supply = iter(tensors)
        return map_tensors(lambda _: next(supply), self.arguments)

    def in_float32(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        def single(dtype: torch.dtype) -> torch.dtype:
            return {torch.float64: torch.float32, torch.complex128: torch.complex64}.get(wide(dtype), dtype)

        return self._run([tensor.to(single(tensor.dtype)) for tensor in tensors], single, {})

    def second_opinion(self, tensors: Sequence[Tensor]) -> list[Tensor] | None:
        """What the CPU gives in the call's own types. Where that differs from float64, torch means it to."""
        if self.call.on_cpu or self.call.op.namespace not in _TWO_KERNELS or any(tensor.is_cuda for tensor in tensors):
            return None
        try:
            opinion = self._run([new.to(old.dtype) for new, old in zip(tensors, self.inputs)], lambda dtype: dtype, {})
        except RuntimeError:
            return None
        if self.dtype == torch.float16 or not any(value.isnan().any() for value in opinion):
            return opinion
        # But nobody means a NaN where float64 has a number.
        pairs = zip(opinion, self(tensors))
        return [value.where(~value.isnan(), exact) if value.shape == exact.shape else value for value, exact in pairs]

    def _run(
        self, tensors: Sequence[Tensor], retype: Callable[[torch.dtype], torch.dtype], changes: Arguments
    ) -> list[Tensor]:
        op = self.call.op
        device = tensors[0].device if tensors else torch.device("cpu")
        arguments = {**self.arguments_with(tensors), **changes}
        for name in endangered_names(op):
            if name in self._outs:
                outs = self.call.written[name]
                arguments[name] = map_tensors(lambda out: torch.empty(0, dtype=retype(out.dtype), device=device), outs)
            elif name in arguments:
                arguments[name] = map_tensors(torch.clone, arguments[name])
        for declared in op._schema.arguments:
            name, value = declared.name, arguments.get(declared.name)
            if isinstance(value, torch.dtype):
                arguments[name] = retype(value)
            elif isinstance(value, torch.device) or (name == "device" and declared.kwarg_only):
                arguments[name] = device
            elif name in ("pin_memory", "half_to_float", "non_blocking") and value:
                arguments[name] = False
            elif name == "dtype" and not tensors and isinstance(self.call.result, Tensor):
                arguments[name] = retype(self.call.result.dtype)
        if self._resize:
            arguments.update(self._resize(arguments))
        with contextlib.nullcontext() if op.namespace == "aten" else _refusing_randomness():
            args, kwargs = positional(op, arguments)
            outputs = outputs_of(op, arguments, (self.call.stand_in or op)(*args, **kwargs))
        return [_comparable(outputs[name]) for name in self.outputs]


def _comparable(tensor: Tensor) -> Tensor:
    return tensor.to(wide(tensor.dtype)).resolve_conj().resolve_neg()


@contextlib.contextmanager
def _refusing_randomness() -> Iterator[None]:
    """An extension need not declare that it draws random numbers."""
    state = torch.get_rng_state()
    try:
        yield
    finally:
        drew = not torch.equal(state, torch.get_rng_state())
        if drew:
            torch.set_rng_state(state)
    if drew:
        raise CannotVerify(RANDOM)


def rerun_part(
    rerun: Rerun,
    axes: Mapping[str, str] | None = None,
    output_axes: str = "",
    exact: bool = False,
    terms: int = 0,
    floor: float = 0.0,
) -> Part:
    """Without a formula, a sum may have as many terms as there are inputs, each as large as a typical result."""
    inputs = [
        Operand(tensor, (axes or {}).get(name, ""))
        for name, value in rerun.arguments.items()
        for tensor in tensors_in(value)
    ]
    outputs = {name: Operand(tensor, output_axes) for name, tensor in rerun.outputs.items()}
    if exact:
        return Part(
            inputs, outputs, lambda *tensors: [Expected(value) for value in rerun(tensors)], keeps_infinities=True
        )

    single = dict.fromkeys(output_axes.replace(".", ""), 1)
    terms = terms or max(sum(each.elements(single) for each in side) for side in (inputs, outputs.values()))
    share = growth(terms + 64, rerun.dtype) + 4 * narrow_unit(rerun.dtype)
    step = max(4 * working_unit(rerun.dtype), narrow_unit(rerun.dtype))
    if not output_axes:
        # It may well multiply matrices or convolve inside.
        kind = "conv" if rerun.call.op.namespace != "aten" or "conv" in rerun.call.name else "matmul"
        step = max(step, operand_unit(rerun.call, rerun.dtype, kind) / 2)
    floor += 16 * underflow(rerun.dtype) if inexact(rerun.dtype) else 0.0
    positions = [at for at, each in enumerate(rerun.inputs) if any(each is rerun.call[name] for name in _POSITIONS)]

    def reference(*tensors: Tensor) -> list[Expected]:
        return [Expected(value, share * magnitude(value, output_axes) + floor) for value in rerun(tensors)]

    def second_look(*tensors: Tensor) -> list[Expected]:
        expected = with_sensitivity(rerun, tensors, reference(*tensors), step, output_axes, positions)
        for roundings in (-8, -2, 2, 8) if positions else ():
            shift = roundings * unit(rerun.dtype)
            moved = [each + shift * (each.abs() + 1) if at in positions else each for at, each in enumerate(tensors)]
            expected = with_opinion(expected, rerun(moved))
        if rounded := _rounded_scalars(rerun):
            expected = with_opinion(expected, rerun(tensors, **rounded))
        return with_opinion(expected, rerun.second_opinion(tensors))

    call = rerun.call
    spreads = call.op.namespace != "aten" or any(word in call.name for word in _SPREADING)
    keeps_infinities = call.name in _KEEPING_INFINITIES and call["reduce"] != "prod"
    contagious = rerun.inputs if spreads or call["reduce"] == "prod" else ()
    return Part(inputs, outputs, reference, second_look, contagious=contagious, keeps_infinities=keeps_infinities)


def _rounded_scalars(rerun: Rerun) -> dict[str, float]:
    """Python's 0.3 equals a tensor's only once it has that tensor's type."""
    if not rerun.dtype.is_floating_point:
        return {}
    numbers = [argument.name for argument in rerun.call.op._schema.arguments if "number" in str(argument.type)]
    scalars = {name: rerun.arguments[name] for name in numbers if isinstance(rerun.arguments.get(name), float)}
    return {name: torch.tensor(value, dtype=rerun.dtype, device="cpu").item() for name, value in scalars.items()}


def with_more_slack(part: Part, more: Callable[..., Tensor]) -> Part:
    """For a second look at its one output. `more` takes the expected value, and then the inputs."""
    usual = part.second_look or part.reference

    def second_look(*tensors: Tensor) -> list[Expected]:
        ((value, slack),) = usual(*tensors)
        return [Expected(value, more(value, *tensors).nan_to_num(0.0, 0.0) + slack)]

    return replace(part, second_look=second_look)


def magnitude(values: Tensor, axes: str = "") -> Tensor | float:
    """An element's size plus that of its typical neighbour, from which it may have inherited an error."""
    if not inexact(values.dtype):
        return 0.0
    sizes = values.abs().nan_to_num_(0.0, 0.0)
    dims = [dim for dim, axis in enumerate(axes.ljust(values.dim(), ".")[: values.dim()]) if axis == "."]
    return sizes + (squared(sizes).mean(dims, keepdim=True).sqrt_() if dims else sizes)


def distance(one: Tensor, other: Tensor) -> Tensor:
    """Infinite where only one of them is finite."""
    if not inexact(one.dtype):
        one, other = one.double(), other.double()
    gap = (one - other).abs().nan_to_num_(math.inf, math.inf)
    return gap.masked_fill_(~one.isfinite() & ~other.isfinite(), 0)


def with_sensitivity(
    run: Run,
    tensors: Sequence[Tensor],
    expected: Sequence[Expected],
    step: float,
    axes: str = "",
    positions: Sequence[int] = (),
) -> list[Expected]:
    """Widens the slack by what errors of one rounding in the inputs do to the result."""
    generator = torch.Generator()

    def shaken(at: int, size: float) -> Tensor:
        tensor = tensors[at]
        if not inexact(tensor.dtype):
            return tensor
        if tensor.layout != torch.strided:
            return tensor * (1 + size)
        noise = torch.randn(tensor.shape, generator=generator, dtype=torch.float32, device="cpu")
        noise = noise.abs().clamp_(min=1).copysign_(noise).to(tensor.device).double().mul_(size)
        return tensor + noise * (tensor.abs() + 1) if at in positions else tensor * noise.add_(1)

    moves = [torch.zeros_like(value, dtype=torch.float64) for value, _ in expected]
    # Each way, so that a result that stands at a jump is sure to be pushed over it.
    for seed, size in itertools.product(range(_TRIALS), (step, -step)):
        generator.manual_seed(seed)
        for at, moved in enumerate(run([shaken(each, size) for each in range(len(tensors))])):
            if moved.shape != moves[at].shape:
                raise CannotVerify(ILL_CONDITIONED)
            gap = distance(moved, expected[at].value).nan_to_num_(posinf=0.0)
            moves[at] = torch.maximum(moves[at], gap)
    return [
        Expected(value, slack + (4 * magnitude(move, axes) if inexact(value.dtype) else move))
        for (value, slack), move in zip(expected, moves)
    ]


def with_opinion(expected: Sequence[Expected], opinion: Sequence[Tensor] | None) -> list[Expected]:
    if opinion is None:
        return list(expected)
    return [
        Expected(value.where(value.isfinite(), other), slack + 2 * distance(value, other))
        if other.shape == value.shape and other.dtype == value.dtype
        else Expected(other, slack)
        for (value, slack), other in zip(expected, opinion)
    ]
