"""A kernel that finds the peaks of many small GPU tensors in one launch.

torch's norms make a new tensor for each peak, which costs the host nearly as much as the call that gave the result.
"""

from __future__ import annotations

import array
import functools
import warnings
from typing import Any, Sequence

import torch
from torch import Tensor

# A tensor whose memory was freed has an address near zero.
LOWEST_USUAL_ADDRESS = 1 << 40
# This many threads, or lanes, share a tensor. For a larger tensor, that would leave most of the GPU idle.
_LANES = 8192
_MOST_BYTES = 64 << 20
_FORMATS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
# Without their signs, the bits of floats are in the order of their magnitudes, with NaN last. So each number is moved
# to the top of a 32-bit word, and the words are compared. A lane reads 16 bytes at a time where it can, and then single
# numbers. It returns the bits of a float64.
_SOURCE = """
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


class PeakKernel:
    """The kernel on one GPU. Making it raises RuntimeError if it cannot be compiled."""

    def __init__(self, device: Any) -> None:
        self._device = device
        self._lanes = torch.arange(_LANES, device=device)
        self._function = torch.cuda.jiterator._create_jit_fn(_SOURCE)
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
                and size <= _MOST_BYTES
                and address >= LOWEST_USUAL_ADDRESS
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


def _fills_its_storage(tensor: Tensor) -> bool:
    return not tensor.storage_offset() and tensor.nbytes == tensor.untyped_storage().nbytes()


@functools.lru_cache(maxsize=None)
def peak_kernel(device: Any) -> PeakKernel | None:
    """Return the kernel for a device. None where there is none, as on the CPU or without NVRTC."""
    try:
        return PeakKernel(device) if device.type == "cuda" else None
    except RuntimeError:
        return None
