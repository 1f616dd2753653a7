"""Capture a call of one of torch's operators before it runs, and judge its result afterwards by the rules."""

from __future__ import annotations

import contextlib
import functools
from dataclasses import replace
from typing import Any, Callable, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor
from torch._decomp import decomposition_table

from ..records.calls import COLLECTIVE_NAMESPACES, Settings
from ..records.live import current_settings
from . import judgements, unwritten
from .calls import (
    Arguments,
    OperatorCall,
    by_name,
    count_overwritten,
    endangered_names,
    invoke,
    map_tensors,
    out_names,
    plain_name,
    positional,
    tensors_in,
    written_names,
)
from .comparing import compare
from .derivatives import differentiation_of, wrong_derivative
from .judgements import CannotVerify, FaultKind, Judgement, Matched, Mismatched, Unverified, WrongShape
from .large_calls import judge_samples
from .randomness import draws_a_mask, impossible_draw
from .rerun import is_its_own_reference
from .rules import BOOKKEEPING, is_random, parts_of

# An instrument of their own verifies these.
_COLLECTIVES = (*COLLECTIVE_NAMESPACES, "_dtensor")
_ANSWER_WITH_A_NUMBER = ("_local_scalar_dense", "equal", "allclose")
_OVERWRITE_SELF = ("copy", "zero", "bernoulli")
# Larger blocks are no faster.
_MOST_GPU_BYTES = 2 << 30
# A fault of a larger call is likely to come from its size, which the CPU's kernel does not mind.
_MOST_DISPUTED_BYTES = 16 << 20

# The bytes of the inputs and outputs of the largest call so far, which is all the GPU memory that judging may take
_largest_call = 0


@functools.lru_cache(maxsize=None)
def computes_nothing(op: Any) -> bool:
    """Tell whether an operator is a view, an allocation, bookkeeping or a collective."""
    if op.namespace != "aten":
        return op.namespace in ("profiler", "prim", *_COLLECTIVES)
    name = plain_name(op)
    if op.is_view or torch.Tag.inplace_view in op.tags or name in BOOKKEEPING:
        return True
    returns_tensors = any("Tensor" in str(declared.type) for declared in op._schema.returns)
    return not (returns_tensors or written_names(op) or name in _ANSWER_WITH_A_NUMBER)


def capture(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Captured:
    """Capture a live call, to be judged under the settings that are in force now."""
    return Captured(op, by_name(op, args, kwargs), current_settings())


class Captured:
    """An operator's call. Make it before the call runs, since it copies the inputs that the call will overwrite.

    Afterwards, `judge` the result, and `repeat` a wrong call to see whether the fault comes and goes.
    """

    def __init__(self, op: Any, arguments: Arguments, settings: Settings) -> None:
        self._op = op
        self._settings = settings
        # The program's own tensors. A copy may have other strides and another alignment.
        self.given = self._before = arguments
        self._written = {name: arguments[name] for name in written_names(op) if name in arguments}
        self._endangered = [name for name in endangered_names(op) if name in arguments]
        self._copied_bytes = 0
        self._refusal = _refusal(op, arguments)
        self._differentiation = None if self._refusal else differentiation_of(op, arguments)
        if self._endangered and not self._refusal:
            with unobserved():
                self._before = self._preserved()

    def inputs(self) -> tuple[tuple[Any, ...], Arguments]:
        """The positional and keyword arguments, as they were before the call."""
        return positional(self._op, self._before)

    def call(self, result: Any) -> OperatorCall:
        """The call, with its inputs as they were before it and its outputs as they are now."""
        return self._call(self._written, result)

    def _call(self, written: Arguments, result: Any) -> OperatorCall:
        tensors = tensors_in([result, written, self._before])
        device = next((tensor.device for tensor in tensors if not tensor.is_cpu), torch.device("cpu"))
        return OperatorCall(self._op, self._before, written, result, device, self._settings)

    def judge(self, result: Any) -> Judgement:
        return self._refusal or self._judge(self._written, result)

    def repeat(self) -> Judgement | None:
        """Runs the call again, on copies of what it writes to. None if that cannot be done, or would draw numbers."""
        if self._refusal or draws_a_mask(self._call({}, None)):
            return None
        try:
            with unobserved():
                copies = {name: map_tensors(torch.clone, self._before[name]) for name in self._endangered}
                result = invoke(self._op, {**self._before, **copies})
        except RuntimeError:
            return None
        judgement = self._judge({name: copies[name] for name in self._written}, result)
        # A fault may need the very layout that the copies have lost, so a right result does not show that it is gone.
        return None if isinstance(judgement, Matched) and not self._is_copied_exactly(copies) else judgement

    def _is_copied_exactly(self, copies: Arguments) -> bool:
        """Tell whether the copies of the arguments lie in memory as the program's own do."""
        pairs = zip(tensors_in(self.given), tensors_in({**self._before, **copies}))
        return not self._writes_to_another_argument() and all(_layout(own) == _layout(copy) for own, copy in pairs)

    def hidden_fault(self, result: Any, may_repeat: bool) -> Mismatched | None:
        """Look for what no reference shows: a wrong derivative, an impossible draw, or the use of unwritten memory."""
        is_a_draw = self._refusal == Unverified(judgements.RANDOM)
        if (self._refusal and not is_a_draw) or any(map(is_unusual, tensors_in([result, self.given]))):
            return None
        with unobserved(), contextlib.suppress(RuntimeError):  # The GPU may have no room for a second result.
            call = self.call(result)
            if is_a_draw:
                return impossible_draw(call)
            fault = unwritten.read_of_unwritten(call) or unwritten.unwritten_momentum(call)
            unwritten.note_unwritten(call)
            if not fault and self._differentiation:
                fault = wrong_derivative(call, self._differentiation)
            if not fault and may_repeat:
                fault = self._fault_in_poisoned_memory(call)
            return fault
        return None

    def _fault_in_poisoned_memory(self, call: OperatorCall) -> Mismatched | None:
        outputs = tensors_in([call.result, call.written])
        # An extension may have side effects, and an RNN's backward kernel uses up its workspace.
        draws_numbers = torch.Tag.nondeterministic_seeded in self._op.tags and call["dropout_p"] != 0
        if self._op.namespace != "aten" or "rnn" in call.name or draws_numbers:
            return None
        outs = out_names(self._op)
        if set(self._written) - set(outs) or any(tensor.layout != torch.strided for tensor in outputs):
            return None
        if not 0 < _bytes(outputs) <= unwritten.MOST_BYTES:
            return None
        written = {name: map_tensors(unwritten.poisoned_like, self._written[name]) for name in outs}
        with unwritten.poisoned_memory([] if outs else outputs):
            again = invoke(self._op, {**self._before, **written})
            is_same = unwritten.are_alike(tensors_in([again, written]), outputs)
            judgement = None if is_same else self._judge(written, again)
            del again
        if not isinstance(judgement, Mismatched):
            return None
        is_poison = judgement.actual != judgement.actual or judgement.actual in (-1, 255)
        return replace(judgement, kind=FaultKind.LEAVES_UNWRITTEN) if is_poison else judgement

    def _preserved(self) -> Arguments:
        # A fused optimizer writes to the gradients only to unscale them.
        spared = "grads" if self._op.namespace == "aten" and self._before.get("grad_scale") is None else None
        doomed = set(map(_memory, tensors_in([self._before[name] for name in self._endangered if name != spared])))
        unread = [*out_names(self._op), *(["self"] if plain_name(self._op) in _OVERWRITE_SELF else [])]

        def preserve(tensor: Tensor) -> Tensor:
            if _memory(tensor) not in doomed:
                return tensor
            try:
                copy = tensor.detach().clone()
            except torch.cuda.OutOfMemoryError:
                return tensor.detach().cpu()
            self._copied_bytes += _bytes([copy])
            return copy

        return {name: each if name in unread else map_tensors(preserve, each) for name, each in self._before.items()}

    def _writes_to_another_argument(self) -> bool:
        written = tensors_in(self._written)
        return count_overwritten(tensors_in(self.given), written) > count_overwritten(written, written)

    def _judge(self, written: Arguments, result: Any) -> Judgement:
        global _largest_call
        returned = tensors_in([result, written])
        if any(map(is_unusual, returned)):
            return Unverified(judgements.UNUSUAL_TENSOR)
        given = tensors_in(self._before)
        devices = [tensor.device for tensor in (*returned, *given) if tensor.device.type != "cpu"]
        try:
            with unobserved():
                size = _bytes({id(tensor): tensor for tensor in (*tensors_in(self.given), *returned)}.values())
                _largest_call = max(_largest_call, size if devices else 0)
                for device in {device for device in devices if device.type == "cuda"}:
                    torch.cuda.current_stream(device).synchronize()  # A copy to the host may be under way.
                call = self._call(written, result)
                spare = max(_largest_call - self._copied_bytes, self._copied_bytes // 8)
                judgement = _compare_call(call, min(spare, _MOST_GPU_BYTES))
        except (CannotVerify, WrongShape) as ending:
            return ending.judgement
        except Exception as error:  # The user's program must go on.
            return Unverified(judgements.REFERENCE_FAILED, f"{type(error).__name__}: {error}".partition("\n")[0][:200])
        # The reference gets a copy of each argument. Only torch's own operators give the same either way.
        if isinstance(judgement, Mismatched) and self._op.namespace != "aten" and self._writes_to_another_argument():
            return Unverified(judgements.READS_WHAT_IT_WRITES)
        if not isinstance(judgement, Matched):
            return judgement
        if is_its_own_reference(call):
            return Unverified(judgements.SAME_KERNEL)
        return replace(judgement, drew_a_mask=draws_a_mask(call))


def _compare_call(call: OperatorCall, gpu_bytes: int) -> Judgement:
    try:
        judgement = compare(parts_of(call), call.device, gpu_bytes)
    except CannotVerify as refusal:
        if refusal.judgement.reason != judgements.TOO_LARGE:
            raise
        try:
            return judge_samples(call)
        except (CannotVerify, WrongShape, RuntimeError):  # Its first dimension is no batch.
            raise refusal from None
    if isinstance(judgement, Mismatched) and call.op.namespace == "aten":
        return _with_third_opinion(call, judgement, gpu_bytes)
    return judgement


def _with_third_opinion(call: OperatorCall, mismatch: Mismatched, gpu_bytes: int) -> Judgement:
    """Judge a wrong call by torch's decomposition of it too, since the CPU's kernel may be the wrong one."""

    def judge_by(function: Callable[..., Any]) -> Judgement | None:
        """Return None if the function fails, or if the rule has a formula and so does not call it."""
        results = []

        def stand_in(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            results.append(True)
            return result

        with contextlib.suppress(Exception):
            judgement = compare(parts_of(replace(call, stand_in=stand_in)), call.device, gpu_bytes)
            return judgement if results and not isinstance(judgement, Unverified) else None
        return None

    def on_the_gpu(*args: Any, **kwargs: Any) -> Any:
        moved_args, moved_kwargs = map_tensors(lambda tensor: tensor.to(call.device), [args, kwargs])
        return map_tensors(Tensor.cpu, call.op(*moved_args, **moved_kwargs))

    decomposition = decomposition_table.get(call.op)
    third = judge_by(decomposition) if decomposition else None
    if third:
        return third if isinstance(third, Matched) else mismatch
    is_small = _bytes(tensors_in([call.arguments, call.result])) <= _MOST_DISPUTED_BYTES
    if not call.on_cpu and not call.written and is_small and isinstance(judge_by(on_the_gpu), Matched):
        return replace(mismatch, kind=FaultKind.DISPUTED)
    return mismatch


def _refusal(op: Any, arguments: Arguments) -> Unverified | None:
    if op.namespace in (*_COLLECTIVES, "symm_mem"):
        return Unverified(judgements.COLLECTIVE)
    if is_random(op):
        return Unverified(judgements.RANDOM)
    if any(map(is_unusual, tensors_in(arguments))):
        return Unverified(judgements.UNUSUAL_TENSOR)
    if plain_name(op).startswith("as_strided"):
        return Unverified(judgements.NO_REFERENCE, "it reads memory, not elements")
    if any(isinstance(each, torch.ScriptObject) for each in arguments.values()):
        return Unverified(judgements.NO_REFERENCE, "an argument holds state of its own")
    written = tensors_in([arguments.get(name) for name in written_names(op)])
    starts = [tensor.data_ptr() for tensor in written if tensor.layout == torch.strided and tensor.numel()]
    if op.namespace == "aten" and len(set(starts)) < len(starts):  # As when an optimizer has a parameter twice
        return Unverified(judgements.WRITTEN_TWICE)
    return None


def is_unusual(tensor: Tensor) -> bool:
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    has_no_values = tensor.is_meta or tensor._is_zerotensor()
    return is_wrapper or has_no_values or tensor.is_nested or tensor.is_quantized or tensor.is_mkldnn


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Run code unseen by all dispatch and function modes, ours and the program's, and without autocast or autograd."""
    guards = torch._C
    with guards.DisableTorchFunction(), guards._DisableTorchDispatch(), guards._DisableAutocast(), torch.no_grad():
        yield


def _layout(tensor: Tensor) -> object:
    if tensor.layout != torch.strided:
        return tensor.layout
    return tensor.stride(), tensor.data_ptr() % 16, tensor.is_conj(), tensor.is_neg()


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else id(tensor)


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(
        min(tensor.numel() * tensor.element_size(), tensor.untyped_storage().nbytes())
        for tensor in tensors
        if tensor.layout == torch.strided
    )
