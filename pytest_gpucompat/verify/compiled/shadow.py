"""Run eager code twice at once: each operator in its own precision, as eager code would, and again in float64.

The float64 values are the tensors' twins. Since the work is done operator by operator, below autocast and autograd,
casts, views, writes in place and backward passes need no care of their own.
"""

from __future__ import annotations

import contextlib
from typing import Any, Collection, Iterator, Sequence

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode

from ..operators.calls import map_tensors, tensors_in
from ..operators.judgements import UNUSUAL_TENSOR, CannotVerify
from ..operators.rounding import dropped_by_settings, inexact, unit, wide
from ..records.calls import CallRecord, Settings
from ..records.live import record_operator
from . import custom_calls, twins
from .custom_calls import NEVER_TWICE, Replay
from .operator_kinds import OperatorKind, kind_of
from .snapshots import TOO_LARGE_TO_COPY
from .twins import RoundingNoise, error_of_sum

_LAZY_KEYS = (torch._C.DispatchKey.Conjugate, torch._C.DispatchKey.Negative, torch._C.DispatchKey.ZeroTensor)
# A Triton kernel is taken to round as this operator does: it computes, and no setting of torch's changes how.
_KERNEL = kind_of(torch.ops.aten.exp.default)


class Shadow(TorchDispatchMode):  # type: ignore[misc]
    """One run of a reference. Make it, run the code inside `active()`, and then read the twins of the results.

    With `noise`, the twins get rounding errors, and so show another result that a correct compiler might give.
    """

    supports_higher_order_operators = True

    def __init__(self, settings: Settings, noise: RoundingNoise | None = None, least_unit: float = 0.0) -> None:
        super().__init__()
        self.noise = noise
        # Set by the code that runs the graph
        self.node = ""
        self.replay = Replay([])
        # The addresses of storages that are the program's own
        self.borrowed: Collection[int] = ()
        # If this is a list, each call is added to it, with its node.
        self.records: list[tuple[str, CallRecord]] | None = None
        # The first node that called each operator
        self.callers: dict[Any, str] = {}
        self.has_unwritten_memory = False
        # A shape depends on values, so rounding may change it.
        self.has_computed_shapes = False
        self._settings = settings
        self._least_unit = least_unit
        # A number that cannot be judged has left the tensors, so it may be in any later result.
        self._is_all_unknown = False
        self._float16_peaks: list[Tensor] = []

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Set the mode without `with self`, which sets flags for the whole process that turn the compiler off."""
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            yield
        finally:
            _pop_mode()

    def came_near_overflow(self) -> bool:
        """Tell whether a float16 value was so large that another order of rounding could make it infinite."""
        limit = torch.finfo(torch.float16).max / 8
        return any(not peak <= limit for peak in self._float16_peaks)

    def adopt(self, own: Tensor, actual: Tensor) -> None:
        """Go on from the compiled code's value, so that errors do not pile up from one layer to the next."""
        twin = twins.ensure_twin(own)
        twins.without_repeats(own, own).copy_(twins.without_repeats(actual, own))
        twin.unit = max(twin.unit, unit(own.dtype))
        is_whole = twins.fills_its_storage(own)
        if is_whole:
            twin.flat, twin.is_unknown = None, False
        if self.noise and inexact(own.dtype):
            # Later kernels may have used the value from before it was rounded.
            twins.store(own, self.noise.of_rounding(own.to(wide(own.dtype)), own.dtype, twin.unit, False))
        elif not is_whole:
            twins.store(own, own)

    def __torch_dispatch__(self, overload: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        kernels = custom_calls.kernels_of(overload, kwargs)
        if kernels is not None:
            custom_calls.refuse_stored_pointers(kernels)
            with torch.no_grad():
                return self._launch(overload, args, kwargs)
        if isinstance(overload, torch._ops.HigherOrderOperator):
            raise CannotVerify(f"it calls {overload.name()}, and {NEVER_TWICE}")
        # torch switches these off above a mode, and kernels that conjugate lazily go wrong without them.
        for key in _LAZY_KEYS:
            torch._C._dispatch_tls_set_dispatch_key_excluded(key, False)
        kind = kind_of(overload)
        if kind.is_skipped:
            return None
        if kind.is_view:
            if "resize" in kind.name:
                self._refuse_borrowed(args[:1])
            return overload(*args, **kwargs)
        arguments = kind.by_name(args, kwargs)
        inputs = tensors_in(arguments)
        if any(tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized for tensor in inputs):
            raise CannotVerify(UNUSUAL_TENSOR)
        written = tensors_in([arguments.get(name) for name in kind.written_names(arguments)])
        self._refuse_borrowed(written)
        self.callers.setdefault(overload, self.node)
        if self.records is not None:
            self.records.append((self.node, record_operator(overload, args, kwargs)[0]))

        if not kind.is_torchs:
            result = self.replay.call(overload, arguments, written)
            for tensor in [*tensors_in(result), *written]:
                twins.ensure_twin(tensor).node = self.node
                twins.store(tensor, tensor)
            return result
        self.has_computed_shapes |= kind.computes_its_shape(inputs)
        if kind.is_empty:
            return self._unwritten(overload(*args, **kwargs))
        if kind.is_random(arguments):
            return self._draw(overload, args, kwargs, inputs, written)
        return self._compute(overload, kind, args, kwargs, inputs, written)

    def _launch(self, overload: Any, args: Any, kwargs: Any) -> Any:
        """Run the program's own Triton kernels. Only what they change tells what they write to."""
        inputs = tensors_in([args, kwargs])
        self._refuse_borrowed(inputs)
        is_unknown = self._is_all_unknown or any(map(twins.is_unknown, inputs))
        rounding = self._coarsest_rounding(_KERNEL, inputs)
        launch = custom_calls.launch_with_twins(overload, args, kwargs)
        for tensor, values in launch.pairs:
            if self.noise:
                values = self.noise.of_a_kernel(values.to(wide(values.dtype)), values.dtype)
            self._keep(_KERNEL, tensor, None if is_unknown or launch.drew_random_numbers else values, rounding)
        return launch.result

    def _refuse_borrowed(self, tensors: Sequence[Tensor]) -> None:
        if any(tensor.untyped_storage().data_ptr() in self.borrowed for tensor in tensors):
            raise CannotVerify(TOO_LARGE_TO_COPY)

    def _unwritten(self, tensor: Tensor) -> Tensor:
        """Mark new memory, in which anything is right until it is written."""
        twin = twins.ensure_twin(tensor)
        if inexact(tensor.dtype):
            self.has_unwritten_memory = True
            twins.without_repeats(tensor, tensor).fill_(float("nan"))
        else:
            twins.without_repeats(tensor, tensor).zero_()
            twin.is_unknown = True
        return tensor

    def _draw(self, overload: Any, args: Any, kwargs: Any, inputs: list[Tensor], written: list[Tensor]) -> Any:
        """Make a random call, and leave the program's generators as they were."""
        if kwargs.get("generator") is not None:
            kwargs = {**kwargs, "generator": None}
        devices = [tensor.device for tensor in inputs]
        devices += [value for value in [*args, *kwargs.values()] if isinstance(value, torch.device)]
        with torch.random.fork_rng({device for device in devices if device.type == "cuda"}):
            result = overload(*args, **kwargs)
        for tensor in [*tensors_in(result), *written]:
            twins.ensure_twin(tensor).is_unknown = True
        return result

    def _compute(
        self, overload: Any, kind: OperatorKind, args: Any, kwargs: Any, inputs: list[Tensor], written: list[Tensor]
    ) -> Any:
        read = inputs[1:] if kind.ignores_first else inputs
        is_unknown = self._is_all_unknown or any(map(twins.is_unknown, read))
        if self.noise and not is_unknown:
            is_unknown = kind.has_several_right_results(kind.by_name(args, kwargs))
        # What is written to is copied first, since the call in float64 needs the old values.
        before = {id(tensor): twins.widened(tensor).clone() for tensor in written}
        if written:
            precise = [] if is_unknown else self._in_float64(overload, kind, args, kwargs, before, written[0])
        result = overload(*args, **kwargs)
        results = tensors_in(result)
        if not results and not written:
            self._note_number(result, read, is_unknown)
            return result
        if not written:
            if results[0].untyped_storage() is (inputs[0].untyped_storage() if inputs else None):
                return result  # It is a view, though its schema does not say so.
            precise = [] if is_unknown else self._in_float64(overload, kind, args, kwargs, before, results[0])

        rounding = self._coarsest_rounding(kind, read)
        stored = set()
        for position, tensor in enumerate([*results, *written]):
            if id(tensor) not in stored:
                stored.add(id(tensor))
                values = precise[position] if len(precise) == len(results) + len(written) else None
                self._keep(kind, tensor, values, rounding)
        return result

    def _note_number(self, number: object, inputs: list[Tensor], is_unknown: bool) -> None:
        """Carry what is known of a tensor over to all later results, when `item()` has taken its value."""
        self.has_computed_shapes |= any(map(twins.twin_of, inputs))
        if is_unknown:
            self._is_all_unknown = True
        elif isinstance(number, (float, complex)):
            self._least_unit = max([self._least_unit, *(twin.unit for twin in map(twins.twin_of, inputs) if twin)])
        elif not all(torch.equal(twins.widened(tensor), tensor.to(wide(tensor.dtype))) for tensor in inputs):
            self._is_all_unknown = True

    def _in_float64(
        self, overload: Any, kind: OperatorKind, args: Any, kwargs: Any, before: dict[int, Tensor], result: Tensor
    ) -> list[Tensor]:
        """Make the call on the twins. Return its results, and then the tensors that it wrote to."""
        inputs = tensors_in([args, kwargs])
        size = 0.0
        if self.noise and kind.adds_up:
            size = max(error_of_sum(kind.name, inputs, result), 2.5 * self._dropped_by_tensor_cores(kind, inputs))

        def widen(tensor: Tensor) -> Tensor:
            if id(tensor) in before:
                return before[id(tensor)]
            values = twins.widened(tensor)
            return self.noise.of_terms(values, size) if self.noise and size else values

        if not kind.keeps_its_precision:
            wide_args, wide_kwargs = map_tensors(widen, [_with_wide_types(args), _with_wide_types(kwargs)])
            if "half_to_float" in kind.argument_names:
                wide_args = (*wide_args[:2], False)
            try:
                return _call(overload, kind, wide_args, wide_kwargs)
            except torch.cuda.OutOfMemoryError:
                raise
            except (RuntimeError, TypeError):  # There is no float64 kernel.
                pass
        # The twins' errors are at least passed on.
        values = _call(overload, kind, *map_tensors(twins.rounded_again, [args, kwargs]))
        if self.noise and (kind.is_product or "norm" in kind.name):
            return [self.noise.of_a_kernel(tensor.to(wide(tensor.dtype)), tensor.dtype) for tensor in values]
        return values

    def _dropped_by_tensor_cores(self, kind: OperatorKind, inputs: list[Tensor]) -> float:
        if not kind.is_product or not inputs:
            return 0.0
        library = "conv" if "conv" in kind.name else "matmul"
        return dropped_by_settings(self._settings, inputs[0].is_cpu, inputs[0].dtype, library)

    def _coarsest_rounding(self, kind: OperatorKind, inputs: list[Tensor]) -> float:
        rounding = max(self._least_unit, self._dropped_by_tensor_cores(kind, inputs))
        for tensor in inputs:
            twin = twins.twin_of(tensor)
            if inexact(tensor.dtype):
                rounding = max(rounding, unit(tensor.dtype), twin.unit if twin else 0.0)
        return rounding

    def _keep(self, kind: OperatorKind, tensor: Tensor, values: Tensor | None, rounding: float) -> None:
        """Store the twin of one result. Without `values`, it is unknown."""
        twin = twins.ensure_twin(tensor)
        twin.node = self.node
        twin.unit = max(twin.unit, rounding, unit(tensor.dtype))
        if values is None or values.shape != tensor.shape:
            twin.is_unknown = True
            return
        if twins.fills_its_storage(tensor):
            twin.is_unknown = False
        elif twins.is_unknown(tensor):
            twin.is_unknown = True
        if not tensor.numel():
            return
        if tensor.dtype in (torch.int32, torch.int64):
            # An index that rounding has pushed out of range would stop the GPU, and the program with it.
            values = values.clamp(tensor.min(), tensor.max())
        elif self.noise and not kind.moves_values:
            values = values.to(wide(tensor.dtype))
            values = self.noise.of_rounding(values, tensor.dtype, unit(tensor.dtype), not kind.is_approximate)
        if self.noise and tensor.dtype == torch.float16:
            self._float16_peaks.append(values.abs().max())
        twins.store(tensor, values)


def _call(overload: Any, kind: OperatorKind, args: Any, kwargs: Any) -> list[Tensor]:
    result = overload(*args, **kwargs)
    arguments = kind.by_name(args, kwargs)
    return tensors_in([result, [arguments.get(name) for name in kind.written_names(arguments)]])


def _with_wide_types(values: Any) -> Any:
    if isinstance(values, dict):
        return dict(zip(values, _with_wide_types(list(values.values()))))
    return [wide(value) if isinstance(value, torch.dtype) else value for value in values]
