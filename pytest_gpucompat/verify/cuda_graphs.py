"""Compare the replay of a program's own CUDA graph with the calls that were captured in it.

A `Tape` writes the calls down during the capture. An `ExpectedReplay` makes them again, and compares.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import weakref
from dataclasses import dataclass, field
from typing import Any, Callable, Dict, Iterator, Sequence

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_flatten, tree_map, tree_map_only

from .operators.calls import as_bytes
from .operators.judgements import CannotVerify, Judgement, Matched, Mismatched, Unverified
from .operators.rounding import inexact, unit
from .records.calls import TensorRecord
from .records.live import current_settings
from .references.noise import NoisyMode, NoisyOutput, Precision, judge_with_noise, unravelled

_OTHER_KERNELS = "a CUDA graph with kernels that do not pass through torch's dispatcher or Triton"
FREED = "a CUDA graph that reads a tensor which has been freed"
_NO_OUTPUT = "a CUDA graph whose results are all zeros or gone"

# Smaller inputs are always copied, since some operators write to one without saying so, as batch norm does.
_MOST_COPIED_BYTES = 16 << 20
_SAME_MEMORY = "Copy new values into the tensor that was captured, with tensor.copy_(new), and keep that tensor alive."


@dataclass(frozen=True)
class _StaleInput:
    """An input whose current value a replay cannot see."""

    evidence: str
    fix: str


_CACHED_WEIGHT = _StaleInput(
    "the graph reads autocast's cached copy of a weight, which was made before the capture and no longer matches it",
    "Capture under torch.autocast(..., cache_enabled=False), or call torch.clear_autocast_cache() just before.",
)
_MOVED = _StaleInput(
    "a tensor has been given other memory since the capture, and the graph reads the old", _SAME_MEMORY
)
_HOST_SCALAR = _StaleInput(
    "a scalar tensor on the CPU has changed since the capture, and the graph holds its old value",
    "Put that tensor on the GPU before the capture.",
)


@dataclass(eq=False)
class _Memory:
    """One storage that the captured calls use."""

    storage: StorageWeakRef
    address: int
    size: int
    device: torch.device
    # The tensor that the program held. It may be given other memory later, by `tensor.data = ...`.
    owner: weakref.ref[Tensor] | None = None
    # If it is autocast's cached copy of a weight: that weight, and the copy's view of this memory
    cached_from: tuple[weakref.ref[Tensor], _View] | None = None
    # A captured call returned it.
    is_result: bool = False
    # It belongs to the private memory of a graph, which stays when the tensor has gone.
    is_in_pool: bool = False
    # It was allocated during the capture, as by `torch.empty`.
    is_scratch: bool = False
    written: dict[_View, None] = field(default_factory=dict)
    last_use: int = 0

    def as_bytes(self) -> Tensor:
        storage = torch._C._construct_storage_from_data_pointer(self.address, self.device, self.size)
        return as_bytes(storage)


@dataclass(frozen=True)
class _View:
    """A tensor, as a part of a memory."""

    memory: _Memory
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def of(self, data: Tensor) -> Tensor:
        """Return this part of a copy of the memory."""
        empty = torch.empty(0, dtype=self.dtype, device=data.device)
        return empty.set_(data.untyped_storage(), self.offset, self.shape, self.strides)


@dataclass(frozen=True)
class _HostScalar:
    """A tensor on the CPU that a kernel took by value. A graph keeps the value that it had during the capture."""

    tensor: Tensor
    captured: Tensor


@dataclass
class _TapedCall:
    name: str
    function: Callable[..., object]
    args: Any
    kwargs: Any
    results: list[_View | None]


_Copies = Dict[_Memory, Tensor]


class Tape:
    """The calls that a CUDA graph has captured. Tensors are held weakly, so the graph's memory is used as without us.

    Make it when a capture has begun, pass each captured call through `record`, and `finish` before it ends. After the
    capture, call `find_pools`. `refusal` says why the tape is of no use, if it is not.
    """

    def __init__(self, cached_casts: dict[int, weakref.ref[Tensor]]) -> None:
        self.calls: list[_TapedCall] = []
        # By the address of torch's storage object, which a weak reference keeps from being used again
        self.memories: dict[int, _Memory] = {}
        self.host_scalars: list[_HostScalar] = []
        self.refusal: str | None = None
        self.settings = current_settings()
        self.device = torch.device("cuda", torch.cuda.current_device())
        self._cached_casts = cached_casts
        self._written_on_host: set[int] = set()
        self._stream = torch.cuda.current_stream().cuda_stream
        self._nodes = _count_nodes(self._stream)

    def record(
        self, name: str, function: Any, args: Any, kwargs: Any, written: Sequence[Tensor], run: Callable[[], object]
    ) -> object:
        """Make a call with `run`, and note that `function(*args, **kwargs)` makes it again."""
        __tracebackhide__ = True
        self.finish()
        result = run()
        self._attempt(functools.partial(self._note, name, function, args, kwargs, written, result))
        return result

    def finish(self) -> None:
        self._attempt(self._look_for_other_kernels)

    def _look_for_other_kernels(self) -> None:
        if _count_nodes(self._stream) != self._nodes:
            self.refusal = _OTHER_KERNELS

    def _attempt(self, action: Callable[[], None]) -> None:
        if self.refusal is None:
            try:
                with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                    action()
            except Exception as error:  # No trouble of ours may reach the program.
                self.refusal = f"a CUDA graph whose calls cannot be made again: {error}"[:200]

    def _note(self, name: str, function: Any, args: Any, kwargs: Any, written: Any, result: object) -> None:
        self._nodes = _count_nodes(self._stream)
        returned = tree_flatten(result)[0]
        outputs = [tensor for tensor in (*written, *returned) if isinstance(tensor, Tensor)]
        if any(tensor.is_cpu for tensor in outputs) and not any(tensor.is_cuda for tensor in outputs):
            self._written_on_host.update(tensor.untyped_storage()._cdata for tensor in outputs)
            return
        if any(isinstance(value, torch.Generator) for value in tree_flatten((args, kwargs))[0]):
            raise ValueError(f"{name} has a generator of its own")
        args, kwargs = tree_map_only(Tensor, self._argument, (args, kwargs))
        for tensor in written:
            if tensor.is_cuda:
                view = self._view(tensor)
                view.memory.written[view] = None
        results: list[_View | None] = []
        for place, tensor in enumerate(returned):
            is_new = isinstance(tensor, Tensor) and tensor.is_cuda
            if not (is_new and tensor.untyped_storage()._cdata not in self.memories):
                results.append(None)
                continue
            view = self._view(tensor)
            view.memory.is_result = True
            if place == 0 or "backward" in name:  # A forward call's other results may be workspaces, half written.
                view.memory.written[view] = None
            results.append(view)
        self.calls.append(_TapedCall(name, function, args, kwargs, results))

    def _argument(self, tensor: Tensor) -> _View | _HostScalar | Tensor:
        if tensor.is_cuda:
            return self._view(tensor)
        if tensor.is_pinned():  # A copy from it reads it anew in each replay.
            return tensor.detach()
        if tensor.dim() or tensor.untyped_storage()._cdata in self._written_on_host:
            return tensor.detach().clone()
        self.host_scalars.append(_HostScalar(tensor.detach(), tensor.detach().clone()))
        return self.host_scalars[-1]

    def _view(self, tensor: Tensor) -> _View:
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_conj() or tensor.is_neg():
            raise ValueError("it has an unusual kind of tensor")
        storage = tensor.untyped_storage()
        memory = self.memories.get(storage._cdata)
        if memory is None:
            memory = self.memories[storage._cdata] = _Memory(StorageWeakRef(storage), 0, 0, tensor.device)
            base = tensor if tensor._base is None else tensor._base
            memory.owner = weakref.ref(base)
            if storage._cdata in self._cached_casts:
                memory.cached_from = self._cached_casts[storage._cdata], _view_of(memory, base)
        memory.address, memory.size, memory.last_use = storage.data_ptr(), storage.nbytes(), len(self.calls)
        return _view_of(memory, tensor)

    def find_pools(self, earlier: Sequence[Tape]) -> None:
        """Tell the graph's inputs from what it allocated. It may share its pool with the graphs of `earlier` tapes."""
        self._attempt(functools.partial(self._find_pools, earlier))

    def _find_pools(self, earlier: Sequence[Tape]) -> None:
        pools = graph_pools()
        for key, memory in self.memories.items():
            memory.is_in_pool = any(memory.address in pool for pool in pools)
            if memory.is_in_pool and not memory.is_result:
                memory.is_scratch = not any(key in tape.memories for tape in earlier)
                if memory.is_scratch and not memory.written and memory.size:
                    self.refusal = "a CUDA graph that reads what unseen work has written"


class ExpectedReplay:
    """Makes a graph's calls one by one on copies of its current inputs, and holds a replay to what they give.

    Make it just before a replay, and `judge` just after. It leaves the program's tensors and random state alone.
    """

    def __init__(self, tape: Tape) -> None:
        if current_settings() != tape.settings:
            raise CannotVerify("a CUDA graph that was captured under other settings")
        self._tape = tape
        self._gpus = sorted({memory.device.index for memory in tape.memories.values()})
        self._random_states = [torch.cuda.get_rng_state(gpu) for gpu in self._gpus]
        self._outputs = [view for memory in tape.memories.values() for view in memory.written if _is_output(view)]
        # The inputs as the graph sees them, and those that the program has changed where the graph cannot see it
        self._inputs: _Copies = {}
        self._current: _Copies = {}
        self._draws_numbers = False
        self.stale: _StaleInput | None = None
        inputs = [memory for memory in tape.memories.values() if not (memory.is_result or memory.is_scratch)]
        # The graph may work by luck, as long as nothing reuses that memory. Another stream is never given it.
        self._stream = torch.cuda.Stream(tape.device) if any(map(_is_freed, inputs)) else None
        with self._on_own_stream():
            for memory in inputs:
                self._keep_input(memory)
            if not all(torch.equal(scalar.tensor, scalar.captured) for scalar in tape.host_scalars):
                self.stale = _HOST_SCALAR
            # Now, since pinned inputs may change once the replay is over
            self._expected = self._run(is_current=True)

    @contextlib.contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        torch.cuda.current_stream(self._tape.device).synchronize()
        with torch.cuda.stream(self._stream):
            try:
                yield
            finally:
                torch.cuda.current_stream(self._tape.device).synchronize()

    def _keep_input(self, memory: _Memory) -> None:
        current, why = _current_value(memory)
        if _is_freed(memory) and (current is None or not _is_mapped(memory)):
            raise CannotVerify(FREED)
        data = memory.as_bytes()
        self._inputs[memory] = data.clone() if _may_be_written(memory) else data
        if current is not None and not torch.equal(current, data):
            self._current[memory], self.stale = current, why

    def _run(self, is_current: bool, noise: NoisyMode | None = None) -> dict[str, Tensor]:
        copies = {**self._inputs, **(self._current if is_current else {})}
        copies = {memory: data.clone() if _may_be_written(memory) else data for memory, data in copies.items()}
        kept = {view.memory for view in self._outputs}

        def restored(value: Any) -> Any:
            if isinstance(value, _HostScalar):
                return value.tensor if is_current else value.captured
            if not isinstance(value, _View):
                return value
            if value.memory not in copies:  # These bits are a NaN in every type, which is never compared.
                copies[value.memory] = torch.full(
                    [value.memory.size], 255, dtype=torch.uint8, device=value.memory.device
                )
            return value.of(copies[value.memory])

        with torch.random.fork_rng(self._gpus):
            for gpu, state in zip(self._gpus, self._random_states):
                torch.cuda.set_rng_state(state, gpu)
            for place, call in enumerate(self._tape.calls):
                args, kwargs = tree_map(restored, (call.args, call.kwargs))
                with noise or contextlib.nullcontext():
                    result = call.function(*args, **kwargs)
                for view, tensor in zip(call.results, tree_flatten(result)[0]):
                    if view and (view.shape, view.strides) != (tensor.shape, tensor.stride()) and tensor.numel() > 1:
                        raise CannotVerify(f"a CUDA graph in which {call.name} chose another layout")
                    if view:
                        copies[view.memory] = tensor
                for view in tree_flatten((call.args, call.kwargs, call.results))[0]:
                    if isinstance(view, _View) and view.memory.last_use == place and view.memory not in kept:
                        copies.pop(view.memory, None)
            states = map(torch.cuda.get_rng_state, self._gpus)
            self._draws_numbers = not all(map(torch.equal, states, self._random_states))
        return {_output_name(place, view): view.of(copies[view.memory]) for place, view in enumerate(self._outputs)}

    def judge(self) -> Judgement:
        with self._on_own_stream():
            return self._judge()

    def _judge(self) -> Judgement:
        actual = {
            _output_name(place, view): view.of(view.memory.as_bytes()) for place, view in enumerate(self._outputs)
        }
        expected = self._expected
        differing = [name for name in actual if _distance(actual[name], expected[name])]
        if not differing:
            proves_something = any(tensor.double().nan_to_num(0, 0, 0).any() for tensor in expected.values())
            return Matched() if proves_something else Unverified(_NO_OUTPUT)
        if self.stale:  # However little the input has changed so far, the replay follows the old value.
            as_captured = self._run(is_current=False)
            for name in differing:
                if _distance(actual[name], as_captured[name]) < _distance(actual[name], expected[name]) / 10:
                    return _largest_difference(name, actual[name], expected[name])

        # Some kernels add in another order each time.
        dtypes = [view.dtype for call in self._tape.calls for view in call.results if view]
        computed = [dtype for dtype in dtypes if inexact(dtype) and dtype.itemsize > 1]
        precision = Precision.of(max(computed, key=unit, default=torch.float32), uses_tf32=False)
        noise = NoisyMode(precision)
        self._run(True, noise)
        outputs = [NoisyOutput(name, actual[name], expected[name], precision) for name in differing]
        judgement = judge_with_noise(outputs, noise, lambda noise: self._run(True, noise))
        if isinstance(judgement, Mismatched) and self._draws_numbers:
            # The program may have switched or rewound its generator during the capture, as a checkpoint does.
            return Unverified("a CUDA graph that may draw other random numbers than its calls do")
        return Matched() if isinstance(judgement, Unverified) and len(differing) < len(actual) else judgement


def may_go_stale(tape: Tape) -> bool:
    return bool(tape.host_scalars) or any(memory.cached_from for memory in tape.memories.values())


def graph_pools() -> list[range]:
    """List the ranges of addresses that are set aside for CUDA graphs."""
    segments = [segment for segment in torch.cuda.memory_snapshot() if any(segment["segment_pool_id"])]
    return [range(segment["address"], segment["address"] + segment["total_size"]) for segment in segments]


def _view_of(memory: _Memory, tensor: Tensor) -> _View:
    return _View(memory, tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride())


@functools.lru_cache(maxsize=None)
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _count_nodes(stream: int) -> int:
    """Return how many nodes the stream's graph has so far. If that grows between two calls, we missed some work."""
    status, graph, count = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_size_t()
    outputs = ctypes.byref(status), None, ctypes.byref(graph), None, None
    error = _driver()["cuStreamGetCaptureInfo_v2"](ctypes.c_void_p(stream), *outputs)
    error = error or _driver()["cuGraphGetNodes"](graph, None, ctypes.byref(count))
    if error:
        raise ValueError(f"the driver gave error {error} for its nodes")
    return count.value


def _may_be_written(memory: _Memory) -> bool:
    # A replay may also reuse an input's place in the pool once it has read it.
    return bool(memory.written) or memory.is_in_pool or memory.size <= _MOST_COPIED_BYTES


def _is_freed(memory: _Memory) -> bool:
    return memory.storage.expired() and not memory.is_in_pool and memory.size > 0


def _is_output(view: _View) -> bool:
    if view.memory.storage.expired() or 0 in view.shape:
        return False
    return inexact(view.dtype) or not view.memory.is_scratch


def _is_mapped(memory: _Memory) -> bool:
    for segment in torch.cuda.memory_snapshot():
        if 0 <= memory.address - segment["address"] <= segment["total_size"] - memory.size:
            return True
    return False


def _current_value(memory: _Memory) -> tuple[Tensor | None, _StaleInput | None]:
    """Return the bytes that the calls would read if they were made now, if those come from somewhere else."""
    if memory.cached_from:
        weight, view = memory.cached_from[0](), memory.cached_from[1]
        if weight is not None and weight.shape == view.shape:
            data = torch.zeros(memory.size, dtype=torch.uint8, device=memory.device)
            view.of(data).copy_(weight)
            return data, _CACHED_WEIGHT
    owner = memory.owner() if memory.owner else None
    if owner is None or memory.is_in_pool or memory.written or owner.device != memory.device:
        return None, None
    storage = owner.untyped_storage()
    if storage.data_ptr() == memory.address:
        return None, None
    if storage._cdata == memory.storage.cdata:  # It was resized.
        raise CannotVerify(FREED)
    if storage.nbytes() != memory.size:
        return None, None
    return as_bytes(storage).clone(), _MOVED


def _distance(actual: Tensor, expected: Tensor) -> float:
    """Return the sum of the differences, where the expected value is a finite number."""
    if actual.element_size() > 1 and torch.equal(actual, expected):
        return 0.0
    wide = torch.complex128 if expected.is_complex() else torch.float64
    actual, expected = actual.to(wide), expected.to(wide)
    return float((actual - expected).abs().nan_to_num_(1e300, 1e300)[expected.isfinite()].sum())


def _largest_difference(name: str, actual: Tensor, expected: Tensor) -> Mismatched:
    error = (actual.double() - expected.double()).abs().nan_to_num_(math.inf)
    index = unravelled(int(error.argmax()), error.shape)
    values = actual[index].item(), expected[index].item(), float(error[index])
    return Mismatched(name, index, *values, 0.0, int(error.count_nonzero()), error.numel())


def _output_name(place: int, view: _View) -> str:
    shown = TensorRecord(str(view.dtype).replace("torch.", ""), "", view.shape, view.strides)
    return f"result {place + 1} ({shown})"
