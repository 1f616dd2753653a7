"""Compare a call, and later its gradients, with a reference that is run on copies of its inputs."""

from __future__ import annotations

import contextlib
import copy
import inspect
import math
from dataclasses import dataclass, field, replace
from types import FunctionType, ModuleType
from typing import Any, Callable, Dict, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from ..operators import judgements
from ..operators.judgements import CannotVerify, Judgement, Mismatched, Unverified
from ..operators.rounding import dropped_by_settings, inexact, unit, wide
from ..records.live import current_settings
from . import Reference
from .noise import PROVED_NOTHING, NoisyMode, NoisyOutput, Precision, judge_with_noise

# How deep to look into containers and modules. Anything deeper reaches the reference as it is.
_DEEPEST_NESTING = 12

_NO_MEMORY = "too little free memory for its reference"
Tensors = Dict[str, Tensor]


class BadReference(Exception):
    """The reference raised, or does not fit the function that it describes."""


class ReferencedCall:
    """One call of a function that has a reference. Make it before the call, since it copies the inputs.

    Afterwards call `judge_result`, and after the program's backward pass `judge_gradients`. All three need the
    program's dispatch modes switched off, and may raise CannotVerify or BadReference.
    """

    def __init__(
        self, reference: Reference, parameters: Parameters, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> None:
        self._reference = reference
        self._parameters = parameters
        inputs = tensors_by_path(parameters.named(args, kwargs))
        self._device = next((tensor.device for tensor in inputs.values() if tensor.is_cuda), torch.device("cpu"))
        with _enough_memory():
            self._before = {path: tensor.detach().clone() for path, tensor in inputs.items()}
        copies = {id(tensor): self._before[path] for path, tensor in inputs.items()}
        self._args, self._kwargs = _replace_tensors((tuple(args), dict(kwargs)), lambda _, tensor: copies[id(tensor)])
        # The coarsest of these sets the precision.
        self._dtypes = {tensor.dtype for tensor in inputs.values()}
        if self._device.type == "cuda" and torch.is_autocast_enabled():
            self._dtypes.add(torch.get_autocast_dtype("cuda"))
        if self._device.type == "cpu" and torch.is_autocast_enabled("cpu"):
            self._dtypes.add(torch.get_autocast_dtype("cpu"))
        settings = current_settings()
        dropped = [dropped_by_settings(settings, True, torch.float32, kind) for kind in ("matmul", "conv")]
        self._uses_tf32 = self._device.type == "cuda" or any(dropped)
        self._widenings: list[Callable[[torch.dtype], torch.dtype]] = [wide, _at_least_float32, lambda dtype: dtype]

    def judge_result(self, result: object, inputs: Tensors) -> Judgement:
        """`inputs` are the program's own, by path, as they are after the call."""
        actual = results_by_path(result)
        self._dtypes.update(tensor.dtype for tensor in actual.values() if tensor.element_size() > 1)
        returned = {tensor.untyped_storage().data_ptr() for tensor in actual.values()}
        changed = [path for path in inputs if not _are_equal(inputs[path], self._before[path])]
        stands_for_changed = not actual
        compared: list[str] = []

        def evaluate(noise: NoisyMode) -> Tensors:
            with torch.no_grad():
                copies = self._copies(noise)
                versions = {path: tensor._version for path, tensor in copies.items()}
                expected = self._run(noise, copies)
            written = [path for path, tensor in copies.items() if tensor._version != versions[path]]
            if stands_for_changed:  # The function only writes to its inputs. A reference may return those instead.
                expected = {} if written else dict(zip(map(_after_the_call, changed), expected.values()))
            if not compared:
                unexplained = [path for path in changed if inputs[path].untyped_storage().data_ptr() not in returned]
                compared.extend(path for path in {*written, *unexplained} if not self._is_scratch(path))
            return {**{_after_the_call(path): copies[path] for path in compared}, **expected}

        actual.update({_after_the_call(path): tensor for path, tensor in inputs.items()})
        with torch.inference_mode(False):
            return self._judge(actual, evaluate, self._precision())

    def judge_gradients(self, of_results: Tensors, of_inputs: Mapping[str, Tensor | None]) -> Judgement:
        """Judge the gradients that the program's backward pass gave, from those that it was given."""
        actual = {}
        for path, gradient in of_inputs.items():
            actual[f"the gradient of {path}"] = torch.zeros_like(self._before[path]) if gradient is None else gradient
        precision = self._precision()
        if precision.absolute:
            if not all(tensor.isfinite().all() for tensor in actual.values()):
                return Unverified(PROVED_NOTHING)  # A GradScaler overflows on purpose.
            # A fused loss makes its gradients in the forward pass, where they underflow, and scales them later.
            scales = [abs(gradient.item()) for gradient in of_results.values() if gradient.numel() == 1]
            precision = replace(precision, absolute=precision.absolute * max([1.0, *scales]))

        def evaluate(noise: NoisyMode) -> Tensors:
            copies = self._copies(noise)
            leaves = {path: copies[path].requires_grad_() for path in of_inputs}
            # Copies of the leaves, since the reference may work in place
            copies.update({path: leaf.clone() for path, leaf in leaves.items()})
            outputs = {**{_after_the_call(path): tensor for path, tensor in copies.items()}, **self._run(noise, copies)}
            terms = []
            for path, gradient in of_results.items():
                if path in outputs and outputs[path].requires_grad:
                    terms.append((outputs[path] * gradient.conj()).sum().real)
                elif gradient.any():
                    raise CannotVerify(judgements.NO_REFERENCE, f"the reference gives no gradient for {path}")
            if not terms:
                raise CannotVerify(PROVED_NOTHING)
            loss = sum(terms)
            with self._blaming_the_reference(), noise:
                gradients = torch.autograd.grad(loss, list(leaves.values()), allow_unused=True)
            if all(gradient is None for gradient in gradients):
                raise CannotVerify(judgements.NO_REFERENCE, "the reference gives no gradient")
            pairs = zip(leaves, gradients)
            return {f"the gradient of {path}": gradient for path, gradient in pairs if gradient is not None}

        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
            return self._judge(actual, evaluate, precision)

    def _is_scratch(self, path: str) -> bool:
        return path.replace("[", ".").partition(".")[0] in self._reference.overwrites

    def _precision(self) -> Precision:
        # Eight-bit numbers are only stored. Kernels compute with them in a wider type.
        computed = [dtype for dtype in self._dtypes if inexact(dtype) and dtype.itemsize > 1]
        return Precision.of(max(computed, key=unit, default=torch.float32), self._uses_tf32)

    def _copies(self, noise: NoisyMode) -> Tensors:
        copies = {}
        for path, tensor in self._before.items():
            widened = tensor.to(self._widenings[0](tensor.dtype), copy=True)
            copies[path] = noise.disturb(widened, noise.precision.relative)
        return copies

    def _run(self, noise: NoisyMode, copies: Tensors) -> Tensors:
        by_id = {id(tensor): copies[path] for path, tensor in self._before.items()}
        args, kwargs = _replace_tensors((self._args, self._kwargs), lambda _, tensor: by_id[id(tensor)])
        with self._blaming_the_reference(), noise:
            result = self._parameters.call(self._reference.function, args, kwargs)
        return results_by_path(result)

    @contextlib.contextmanager
    def _blaming_the_reference(self) -> Iterator[None]:
        try:
            with _enough_memory():
                yield
        except NotImplementedError as error:
            if "not implemented for '" in str(error):  # torch's words for a type that a kernel lacks
                raise BadReference(f"it raised {error!r}") from error
            raise CannotVerify(judgements.NO_REFERENCE, str(error)) from None
        except (CannotVerify, BadReference):
            raise
        except Exception as error:
            if torch.are_deterministic_algorithms_enabled() and "eterministic" in str(error):
                raise CannotVerify("its reference needs an operator that is not deterministic") from None
            raise BadReference(f"it raised {type(error).__name__}: {error}") from error

    def _judge(self, actual: Tensors, evaluate: Callable[[NoisyMode], Tensors], precision: Precision) -> Judgement:
        gpus = [self._device] if self._device.type == "cuda" else []
        with _enough_memory(), torch._C._DisableAutocast(), torch.random.fork_rng(gpus):
            states = _random_states(gpus)
            noise, expected = self._exact_run(evaluate, precision)
            if not all(map(torch.equal, states, _random_states(gpus))):
                return Unverified(judgements.RANDOM)
            if not expected:
                raise BadReference("it returned no tensor, and wrote to none")
            outputs = []
            for name, values in expected.items():
                if name not in actual:
                    raise BadReference(f"it gave a {name}, which the real function does not")
                if actual[name].shape != values.shape:
                    shapes = tuple(actual[name].shape), tuple(values.shape)
                    return Mismatched(name, (), actual[name].numel(), values.numel(), math.inf, 0, 1, 1, shapes=shapes)
                if values.numel():
                    outputs.append(NoisyOutput(name, actual[name], values, precision))
            try:
                return judge_with_noise(outputs, noise, evaluate)
            except BadReference as error:
                raise CannotVerify("its reference fails on slightly different inputs", str(error)[:100]) from None

    def _exact_run(self, evaluate: Callable[[NoisyMode], Tensors], precision: Precision) -> tuple[NoisyMode, Tensors]:
        """Run the reference in the widest type that it takes. It may mix its inputs with float32 tensors of its own."""
        while True:
            noise = NoisyMode(precision)
            try:
                return noise, evaluate(noise)
            except BadReference:
                if len(self._widenings) == 1:
                    raise
                del self._widenings[0]


@dataclass(frozen=True)
class Parameters:
    """What is known of the real function's parameters, by which its arguments are passed on to a reference."""

    # Those that can be given by position, in order
    names: Sequence[str] = ()
    defaults: Mapping[str, object] = field(default_factory=dict)

    @classmethod
    def of(cls, function: Any, skipped: int = 0) -> Parameters:
        try:
            parameters = list(inspect.signature(function).parameters.values())[skipped:]
        except (TypeError, ValueError):  # A compiled extension's
            return cls()
        names = [parameter.name for parameter in parameters if parameter.kind < parameter.VAR_POSITIONAL]
        return cls(names, {parameter.name: parameter.default for parameter in parameters})

    def named(self, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, object]:
        """Return all arguments by name, with "argument 3" and the like where there is none."""
        names = [*self.names, *(f"argument {place + 1}" for place in range(len(self.names), len(args)))]
        return {**dict(zip(names, args)), **kwargs}

    def call(self, reference: Callable[..., Any], args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
        """Call a reference, which may name its parameters otherwise, or leave out those that have their defaults."""
        try:
            signature = inspect.signature(reference)
        except ValueError:  # One of torch's own functions
            return reference(*args, **kwargs)
        named = self.named(args, kwargs)
        chosen = {name: value for name, value in named.items() if not self._is_default(name, value)}
        shortened = list(args)
        while 0 < len(shortened) <= len(self.names) and self.names[len(shortened) - 1] not in chosen:
            shortened.pop()
        ways: list[tuple[Sequence[object], Mapping[str, object]]] = [(args, kwargs)]
        if not any(parameter.kind == parameter.VAR_POSITIONAL for parameter in signature.parameters.values()):
            known = {name: value for name, value in named.items() if name in chosen or name in signature.parameters}
            ways.insert(0, ((), known))
        ways.append((shortened, {name: value for name, value in kwargs.items() if name in chosen}))
        for positional, by_name in ways:
            with contextlib.suppress(TypeError):
                signature.bind(*positional, **by_name)
                break
        else:
            positional, by_name = args, kwargs
        return reference(*positional, **by_name)

    def _is_default(self, name: str, value: object) -> bool:
        default = self.defaults.get(name, inspect.Parameter.empty)
        return value is default or (type(value) in (int, float, str) and value == default)


def tensors_by_path(named: Mapping[str, object]) -> dict[str, Tensor]:
    """Return the tensors in named values, each once, under a path such as "self.weight" or "result[1]"."""
    found: dict[int, tuple[str, Tensor]] = {}

    def note(path: str, tensor: Tensor) -> Tensor:
        found.setdefault(id(tensor), (path, tensor))
        return tensor

    for name, value in named.items():
        _replace_tensors(value, note, name)
    return dict(found.values())


def results_by_path(result: object) -> dict[str, Tensor]:
    """Return what a call gave, by a path that is the same for a lone tensor and for the first of several."""
    members = result if isinstance(result, (list, tuple)) else [result]
    found = {}

    def note(path: str, tensor: Tensor) -> Tensor:
        found[path] = tensor
        return tensor

    for place, member in enumerate(members):
        if isinstance(member, float):
            member = torch.tensor(member, dtype=torch.float64, device="cpu")
        _replace_tensors(member, note, f"result[{place}]" if place else "result")
    return found


def changed_inputs(inputs: Tensors, versions: Mapping[str, int]) -> Tensors:
    """Return the inputs that a call wrote to in a way that autograd follows, under their names as results."""
    return {_after_the_call(path): inputs[path] for path in versions if inputs[path]._version != versions[path]}


def _replace_tensors(value: Any, change: Callable[[str, Tensor], Tensor], path: str = "", depth: int = 0) -> Any:
    """Return a copy of `value` with `change(path, tensor)` for each tensor in it.

    This reaches into containers, into modules, and into other objects that hold a tensor themselves, such as `self`.
    """
    if isinstance(value, Tensor):
        return change(path, value)
    if depth > _DEEPEST_NESTING:
        return value

    def inner(member: Any, suffix: str) -> Any:
        return _replace_tensors(member, change, path + suffix, depth + 1)

    if type(value) in (list, tuple) or hasattr(value, "_make"):
        members = [inner(member, f"[{place}]") for place, member in enumerate(value)]
        return value._make(members) if hasattr(value, "_make") else type(value)(members)
    if isinstance(value, tuple) and type(value).__module__ == "torch.return_types":
        return inner(tuple(value), "")
    if isinstance(value, dict):
        mapping = copy.copy(value)  # Of its own class, which may give its members as attributes too
        for key, member in value.items():
            replaced = inner(member, f"[{key!r}]")
            if replaced is not member:
                mapping[key] = replaced
        return mapping
    if isinstance(value, torch.nn.Module):
        module = object.__new__(type(value))
        for name, member in vars(value).items():
            if name in ("_parameters", "_buffers", "_modules"):
                member = {key: inner(part, f".{key}") for key, part in member.items()}
            elif name.endswith("_hooks"):  # The program's hooks must not see our calls.
                member = type(member)()
            elif isinstance(member, Tensor):
                member = inner(member, f".{name}")
            vars(module)[name] = member
        return module
    attributes = {} if isinstance(value, (type, ModuleType, FunctionType)) else getattr(value, "__dict__", {})
    held = {name: member for name, member in attributes.items() if isinstance(member, (Tensor, torch.nn.Module))}
    if not held:
        return value
    holder = copy.copy(value)
    vars(holder).update({name: inner(member, f".{name}") for name, member in held.items()})
    return holder


def _after_the_call(path: str) -> str:
    return f"{path} after the call"


def _at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point and dtype != torch.float64 else dtype


def _are_equal(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and not ((first != second) & ((first == first) | (second == second))).any()


def _random_states(gpus: Sequence[Any]) -> list[Tensor]:
    return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus)]


@contextlib.contextmanager
def _enough_memory() -> Iterator[None]:
    try:
        yield
    except (torch.cuda.OutOfMemoryError, MemoryError):
        raise CannotVerify(_NO_MEMORY) from None
