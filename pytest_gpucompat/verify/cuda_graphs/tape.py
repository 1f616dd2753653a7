"""The calls that a CUDA graph has captured. Tensors are held weakly, so the graph's memory is used as without us."""

from __future__ import annotations

import ctypes
import functools
import weakref
from dataclasses import dataclass, field
from typing import Any, Callable, Sequence

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_flatten, tree_map_only

from ..operators.calls import as_bytes
from ..records.live import current_settings

OTHER_KERNELS = "a CUDA graph with kernels that do not pass through torch's dispatcher or Triton"


@dataclass(eq=False)
class Memory:
    """One storage that the captured calls use."""

    storage: StorageWeakRef
    address: int
    size: int
    device: torch.device
    # The tensor that the program held. It may be given other memory later, by `tensor.data = ...`.
    owner: weakref.ref[Tensor] | None = None
    # If it is autocast's cached copy of a weight: that weight, and the copy's view of this memory
    cached_from: tuple[weakref.ref[Tensor], View] | None = None
    # A captured call returned it.
    is_result: bool = False
    # It belongs to the private memory of a graph, which stays when the tensor has gone.
    is_in_pool: bool = False
    # It was allocated during the capture, as by `torch.empty`.
    is_scratch: bool = False
    written: dict[View, None] = field(default_factory=dict)
    last_use: int = 0

    def as_bytes(self) -> Tensor:
        storage = torch._C._construct_storage_from_data_pointer(self.address, self.device, self.size)
        return as_bytes(storage)


@dataclass(frozen=True)
class View:
    """A tensor, as a part of a memory."""

    memory: Memory
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def of(self, data: Tensor) -> Tensor:
        """Return this part of a copy of the memory."""
        empty = torch.empty(0, dtype=self.dtype, device=data.device)
        return empty.set_(data.untyped_storage(), self.offset, self.shape, self.strides)


@dataclass(frozen=True)
class HostScalar:
    """A tensor on the CPU that a kernel took by value. A graph keeps the value that it had during the capture."""

    tensor: Tensor
    captured: Tensor


@dataclass
class TapedCall:
    name: str
    function: Callable[..., object]
    args: Any
    kwargs: Any
    results: list[View | None]


class Tape:
    """Make it when a capture has begun, pass each captured call through `record`, and `finish` before it ends.

    `refusal` says why the tape is of no use, if it is not. After the capture, call `find_pools`.
    """

    def __init__(self, cached_casts: dict[int, weakref.ref[Tensor]]) -> None:
        self.calls: list[TapedCall] = []
        # By the address of torch's storage object, which a weak reference keeps from being used again
        self.memories: dict[int, Memory] = {}
        self.host_scalars: list[HostScalar] = []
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
            self.refusal = OTHER_KERNELS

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
        results: list[View | None] = []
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
        self.calls.append(TapedCall(name, function, args, kwargs, results))

    def _argument(self, tensor: Tensor) -> View | HostScalar | Tensor:
        if tensor.is_cuda:
            return self._view(tensor)
        if tensor.is_pinned():  # A copy from it reads it anew in each replay.
            return tensor.detach()
        if tensor.dim() or tensor.untyped_storage()._cdata in self._written_on_host:
            return tensor.detach().clone()
        self.host_scalars.append(HostScalar(tensor.detach(), tensor.detach().clone()))
        return self.host_scalars[-1]

    def _view(self, tensor: Tensor) -> View:
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_conj() or tensor.is_neg():
            raise ValueError("it has an unusual kind of tensor")
        storage = tensor.untyped_storage()
        memory = self.memories.get(storage._cdata)
        if memory is None:
            memory = self.memories[storage._cdata] = Memory(StorageWeakRef(storage), 0, 0, tensor.device)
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


def graph_pools() -> list[range]:
    """List the ranges of addresses that are set aside for CUDA graphs."""
    segments = [segment for segment in torch.cuda.memory_snapshot() if any(segment["segment_pool_id"])]
    return [range(segment["address"], segment["address"] + segment["total_size"]) for segment in segments]


def _view_of(memory: Memory, tensor: Tensor) -> View:
    return View(memory, tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride())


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
