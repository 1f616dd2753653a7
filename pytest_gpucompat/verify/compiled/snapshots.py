"""Keep a call's inputs and torch's state, and run a reference on them where it can touch nothing of the program's."""

from __future__ import annotations

import contextlib
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Callable, Iterable, Iterator, Sequence, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from ...processes.capacity import free_bytes
from ..operators.calls import as_bytes
from ..operators.judgements import UNUSUAL_TENSOR, CannotVerify
from ..operators.rounding import unit
from ..records.live import ALIGNMENT, current_settings

T = TypeVar("T")

TOO_LARGE_TO_COPY = "too little free memory for a reference"
# Copies may wait for the backward pass, while the program's own memory grows. So they take only this share.
_SHARE_OF_FREE_MEMORY = 1 / 8
# Of a larger storage, such as a whole data set, only the part that is used is copied.
_LARGEST_WHOLE_STORAGE = 64 << 20
_THREAD_NAME = "gpucompat reference"
_ATTENTION_KERNELS = ("flash", "mem_efficient", "math", "cudnn")


def read_at_once(tensors: Sequence[Tensor]) -> list[Any]:
    """Return the values of small tensors of one shape. Each wait for a GPU is slow, so there is only one."""
    values: dict[int, Any] = {}
    for device in {tensor.device for tensor in tensors}:
        places = [place for place, tensor in enumerate(tensors) if tensor.device == device]
        values.update(zip(places, torch.stack([tensors[place] for place in places]).tolist()))
    return [values[place] for place in range(len(tensors))]


def are_finite(tensors: Iterable[Tensor]) -> bool:
    return all(read_at_once([tensor.isfinite().all() for tensor in tensors]))


def is_plain(tensor: Tensor) -> bool:
    """Tell whether a tensor is only a layout of numbers in the memory of the CPU or a GPU."""
    if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.device.type not in ("cpu", "cuda"):
        return False
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)


@dataclass
class _SavedTensor:
    memory: _StorageSpan
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    # In bytes
    start: int
    is_conjugate: bool
    is_negative: bool


@dataclass
class _StorageSpan:
    """The bytes from `start` to `end` of one storage."""

    device: torch.device
    start: int
    end: int
    # All of the program's storage at first, and then the copy
    content: Tensor
    # A parameter that lives there, and its version, for as long as no copy was made
    owner: Tensor | None
    version: int = 0


class Snapshot:
    """The arguments of a call, as they were before it. `restore` gives fresh copies that alias as the originals did.

    Where memory is short, parameters are borrowed in place of being copied, and the other copies wait on the CPU.
    """

    def __init__(self, values: Sequence[object]) -> None:
        self._memories: dict[int, _StorageSpan] = {}
        self._values = [self._note(value) if isinstance(value, Tensor) else value for value in values]
        for device in {memory.device for memory in self._memories.values()}:
            self._copy([memory for memory in self._memories.values() if memory.device == device])

    @property
    def borrowed(self) -> set[int]:
        """The addresses of the storages that nothing may write to."""
        memories = [memory for memory in self._memories.values() if memory.owner is not None]
        return {memory.content.untyped_storage().data_ptr() for memory in memories}

    @property
    def nbytes(self) -> int:
        return _size([memory for memory in self._memories.values() if memory.owner is None])

    def restore(self) -> list[Any]:
        copies = {}
        for memory in self._memories.values():
            if memory.owner is None:
                copies[id(memory)] = memory.content.to(memory.device, copy=True).untyped_storage()
            elif _version(memory.owner) != memory.version or memory.owner.untyped_storage().nbytes() < memory.end:
                raise CannotVerify(TOO_LARGE_TO_COPY)
            else:
                copies[id(memory)] = memory.owner.untyped_storage()
        values = []
        for value in self._values:
            values.append(_tensor_at(copies[id(value.memory)], value) if isinstance(value, _SavedTensor) else value)
        return values

    def _note(self, tensor: Tensor) -> _SavedTensor:
        if not is_plain(tensor):
            raise CannotVerify(UNUSUAL_TENSOR, type(tensor).__name__)
        storage, itemsize = tensor.untyped_storage(), tensor.element_size()
        first = int(tensor.storage_offset()) * itemsize
        span = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride())) + 1
        last = first + span * itemsize if tensor.numel() else first
        if tensor.numel() and last > storage.nbytes():
            raise CannotVerify(UNUSUAL_TENSOR, "its memory was freed")
        start, end = 0, storage.nbytes()
        if end > _LARGEST_WHOLE_STORAGE:
            start, end = first // ALIGNMENT * ALIGNMENT, last
        if id(storage) not in self._memories:
            self._memories[id(storage)] = _StorageSpan(tensor.device, start, end, as_bytes(storage), None)
        memory = self._memories[id(storage)]
        memory.start, memory.end = min(memory.start, start), max(memory.end, end)
        if isinstance(tensor, torch.nn.Parameter):
            memory.owner, memory.version = tensor, _version(tensor)
        shape = tuple(tensor.shape)
        return _SavedTensor(memory, tensor.dtype, shape, tensor.stride(), first, tensor.is_conj(), tensor.is_neg())

    def _copy(self, memories: list[_StorageSpan]) -> None:
        place = memories[0].device
        if _size(memories) > free_bytes(place) * _SHARE_OF_FREE_MEMORY:
            for memory in memories:
                if memory.owner is not None:
                    memory.start = 0
            memories = [memory for memory in memories if memory.owner is None]
        if _size(memories) > free_bytes(place) * _SHARE_OF_FREE_MEMORY:
            place = torch.device("cpu")
            if _size(memories) > free_bytes(place) * _SHARE_OF_FREE_MEMORY:
                raise CannotVerify(TOO_LARGE_TO_COPY)
        for memory in memories:
            memory.content = memory.content[memory.start : memory.end].to(place, copy=True)
            memory.owner = None


def _size(memories: Sequence[_StorageSpan]) -> int:
    return sum(memory.end - memory.start for memory in memories)


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


def _tensor_at(storage: Any, layout: _SavedTensor) -> Tensor:
    offset = (layout.start - layout.memory.start) // layout.dtype.itemsize
    tensor = torch.empty(0, dtype=layout.dtype, device=layout.memory.device)
    tensor.set_(storage, offset, layout.shape, layout.strides)
    torch._C._set_conj(tensor, layout.is_conjugate)
    torch._C._set_neg(tensor, layout.is_negative)
    return tensor


class TorchState:
    """The state of torch in the thread that makes this, which decides what eager code computes."""

    def __init__(self) -> None:
        self.settings = current_settings()
        self.is_grad_enabled = torch.is_grad_enabled()
        # By kind of device, where it is on
        self.autocast: dict[str, torch.dtype] = {}
        for device in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device):
                self.autocast[device] = torch.get_autocast_dtype(device)

    @property
    def autocast_unit(self) -> float:
        """AOTAutograd casts in the backward pass as in the forward pass, which eager code does not."""
        return max(map(unit, self.autocast.values()), default=0.0)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.is_grad_enabled))
            for device, dtype in self.autocast.items():
                stack.enter_context(torch.autocast(device, dtype, cache_enabled=False))
            yield


def is_apart() -> bool:
    """Tell whether this is a thread of `run_apart`."""
    return threading.current_thread().name.startswith(_THREAD_NAME)


def run_apart(work: Callable[[], T]) -> T:
    """Do some work in a new thread, on the caller's GPU stream, and wait for it.

    Autograd, autocast, checkpointing, vmap and the compiler keep their state by thread. The work thus starts clean,
    and leaves nothing behind even if it stops halfway through a graph.
    """
    stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None

    def in_the_thread() -> T:
        if stream is not None:
            torch.cuda.set_stream(stream)
            stream.query()  # This gives the thread its context, without which cuBLAS warns.
        # The GPU's autograd thread may be the one that waits for us.
        with _disable_current_modes(), torch.autograd.set_multithreading_enabled(False):
            return work()

    with _keeping_global_settings(), warnings.catch_warnings(), ThreadPoolExecutor(1, _THREAD_NAME) as pool:
        warnings.simplefilter("ignore")
        return pool.submit(in_the_thread).result()


@contextlib.contextmanager
def _keeping_global_settings() -> Iterator[None]:
    """Undo what a graph that stops halfway has set. Also spare cuDNN a search for its best float64 kernels."""
    backends = torch.backends.cuda
    attention = {name: getattr(backends, f"{name}_sdp_enabled")() for name in _ATTENTION_KERNELS}
    benchmark = torch._C._get_cudnn_benchmark()
    torch._C._set_cudnn_benchmark(False)
    try:
        yield
    finally:
        torch._C._set_cudnn_benchmark(benchmark)
        for name, is_enabled in attention.items():
            getattr(backends, f"enable_{name}_sdp")(is_enabled)
