"""Find the peak of a tensor: its largest magnitude, or NaN if it holds one."""

from __future__ import annotations

import array
import contextlib
import functools
import math
import warnings
from collections import defaultdict
from typing import Any, Callable, ContextManager, Iterable, Sequence

import torch
from torch import Tensor

from ..cuda_state import default_stream

# A tensor whose memory was freed has an address near zero.
_LOWEST_USUAL_ADDRESS = 1 << 40

# For fewer tensors, our own kernel is not worth compiling.
_FEWEST_FOR_OUR_KERNEL = 8
# This many threads, or lanes, share a tensor. For a larger tensor, that would leave most of the GPU idle.
_LANES = 8192
_MOST_BYTES_FOR_OUR_KERNEL = 64 << 20
_FORMATS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
# Without their signs, the bits of floats are in the order of their magnitudes, with NaN last. So each number is moved
# to the top of a 32-bit word, and the words are compared. A lane reads 16 bytes at a time where it can, and then single
# numbers. It returns the bits of a float64.
_KERNEL_SOURCE = """
template <typename T> T gpucompat_peak(T address, T bytes, T format, T lane) {
  const unsigned no_sign = 0x7fffffff;
  const int width = format == 0 ? 4 : 2;
  const int shift = 32 - 8 * width;
  const T wide_reads = address % 16 == 0 ? bytes / 16 : 0;
  unsigned largest = 0;
  #pragma unroll 4
  for (T place = lane; place < wide_reads; place += LANES) {
    const uint4 read = ((const uint4*) address)[place];
    const unsigned words[] = {read.x, read.y, read.z, read.w};
    for (unsigned word : words) {
      largest = max(largest, max(word & no_sign, (word << shift) & no_sign));
    }
  }
  for (T place = 16 * wide_reads + width * lane; place < bytes; place += width * LANES) {
    const T number = address + place;
    const unsigned word = width == 4 ? *(const unsigned*) number : *(const unsigned short*) number;
    largest = max(largest, (word << shift) & no_sign);
  }
  float peak = __uint_as_float(largest & (~0u << shift));
  if (format == 2) {
    asm("cvt.f32.f16 %0, %1;" : "=f"(peak) : "h"((unsigned short) (largest / 65536)));
  }
  return __double_as_longlong(peak) & 0x7fffffffffffffff;
}
""".replace("LANES", str(_LANES))


def peak_of(tensor: Tensor) -> float:
    """Return a tensor's peak. This waits for the GPU."""
    return max(-float(tensor.amin()), float(tensor.amax()))


def peaks_of(tensors: Sequence[Tensor]) -> list[float]:
    """Like `peak_of`, for many tensors with few launches, on the current streams."""
    if not any(tensor.is_cuda for tensor in tensors):
        return list(map(peak_of, tensors))
    pending = PendingPeaks(on_stream=contextlib.nullcontext)
    pending.launch(tensors)
    return pending.wait()


def are_finite(peaks: Iterable[float]) -> bool:
    return all(map(math.isfinite, peaks))


def has_memory(tensor: Tensor) -> bool:
    """FSDP frees the memory under its tensors, and reading one of those would crash."""
    return bool(tensor.untyped_storage().nbytes()) or not tensor.numel()


class PendingPeaks:
    """The peaks of many tensors, with few launches. `launch` them in any number of parts, and later `wait` for them.

    After a `send`, the wait leaves out any work that the GPU was given since.
    """

    def __init__(self, on_stream: Callable[[Any], ContextManager[Any]] = default_stream) -> None:
        # Selects the stream of a device
        self._on_stream = on_stream
        self._count = 0
        # By device: the places of tensors among all, and vectors of their peaks
        self._launched: dict[Any, tuple[list[int], list[Tensor]]] = defaultdict(lambda: ([], []))
        self._arrivals: list[Any] = []

    def launch(self, tensors: Sequence[Tensor]) -> None:
        """Launch the kernels that read the tensors as they are now. Nothing is waited for."""
        others: Iterable[int] = range(len(tensors))
        if len(tensors) >= _FEWEST_FOR_OUR_KERNEL:
            others = self._launch_our_kernel(tensors)
        # One call of torch's can measure all tensors of a device and a dtype.
        groups: dict[tuple[Any, Any], list[int]] = defaultdict(list)
        for place in others:
            groups[tensors[place].device, tensors[place].dtype].append(place)
        for (device, _), places in groups.items():
            with self._on_stream(device):
                norms = torch._foreach_norm([_readable(tensors[place]) for place in places], math.inf)
                self._add(places, torch.stack(norms))
        self._count += len(tensors)

    def _launch_our_kernel(self, tensors: Sequence[Tensor]) -> Iterable[int]:
        """Launch it on the first tensor's device. Return the places of the tensors that it cannot read."""
        device = tensors[0].device
        with self._on_stream(device):
            kernel = peak_kernel(device)
            if kernel is None:
                return range(len(tensors))
            table, places, others = kernel.describe(tensors)
            if table:
                self._add(places, kernel.launch(table))
        return others

    def _add(self, places: list[int], peaks: Tensor) -> None:
        all_places, vectors = self._launched[peaks.device]
        all_places += [self._count + place for place in places]
        vectors.append(peaks)

    def send(self) -> None:
        """Start to copy all peaks to the host. Nothing is waited for."""
        for device, (_, vectors) in self._launched.items():
            if device.type == "cuda":
                with self._on_stream(device):
                    vectors[:] = [_joined(vectors).to("cpu", non_blocking=True)]
                    self._arrivals.append(torch.cuda.current_stream(device).record_event())

    def wait(self) -> list[float]:
        """Return the peaks, in the order of their tensors."""
        for arrival in self._arrivals:
            arrival.synchronize()
        peaks = [0.0] * self._count
        for device, (places, vectors) in self._launched.items():
            with self._on_stream(device):
                for place, peak in zip(places, _joined(vectors).tolist()):
                    peaks[place] = peak
        return peaks


@functools.lru_cache(maxsize=None)
def peak_kernel(device: Any) -> PeakKernel | None:
    """Return our kernel for a device. None where there is none, as on the CPU or without NVRTC."""
    try:
        return PeakKernel(device) if device.type == "cuda" else None
    except RuntimeError:
        return None


class PeakKernel:
    """Our kernel on one GPU, which finds the peaks of many small tensors in one launch.

    torch's norms make a new tensor for each peak, which costs the host nearly as much as the call that gave the result.
    Making the kernel raises RuntimeError if it cannot be compiled.
    """

    def __init__(self, device: Any) -> None:
        self._device = device
        self._lanes = torch.arange(_LANES, device=device)
        self._function = torch.cuda.jiterator._create_jit_fn(_KERNEL_SOURCE)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns if it has no folder for compiled kernels.
            self.launch([0, 0, 0] * 2).tolist()  # After this wait, any stream may read the lanes.

    def describe(self, tensors: Sequence[Tensor]) -> tuple[list[int], list[int], list[int]]:
        """Return a table of the tensors that the kernel can read, their places, and the places of the others."""
        gpu = self._device.index
        table: list[int] = []
        places, others = [], []
        for place, tensor in enumerate(tensors):
            address = tensor.data_ptr()
            size = tensor.nbytes
            number_format = _FORMATS.get(tensor.dtype)
            if (
                number_format is not None
                and size <= _MOST_BYTES_FOR_OUR_KERNEL
                and address >= _LOWEST_USUAL_ADDRESS
                and tensor.get_device() == gpu
                and (tensor.is_contiguous() or _fills_its_storage(tensor))
            ):
                table += (address, size, number_format)
                places.append(place)
            else:
                others.append(place)
        return table, places, others

    def launch(self, table: list[int]) -> Tensor:
        """Return a vector with the peak of each tensor in the table. Nothing is waited for."""
        on_gpu = torch.frombuffer(array.array("q", table), dtype=torch.int64).to(self._device, non_blocking=True)
        columns = on_gpu.view(-1, 3, 1).unbind(1)
        return self._function(*columns, self._lanes).amax(1).view(torch.float64)


def _joined(vectors: list[Tensor]) -> Tensor:
    return torch.cat(vectors) if len(vectors) > 1 else vectors[0]


def _readable(tensor: Tensor) -> Tensor:
    """Return the tensor, or a zero if it has no values."""
    if tensor.data_ptr() >= _LOWEST_USUAL_ADDRESS or (tensor.numel() and has_memory(tensor)):
        return tensor
    return tensor.new_zeros(1)


def _fills_its_storage(tensor: Tensor) -> bool:
    return not tensor.storage_offset() and tensor.nbytes == tensor.untyped_storage().nbytes()
