"""Find the peak of a tensor: its largest magnitude, or NaN if it holds one."""

from __future__ import annotations

import contextlib
import math
from collections import defaultdict
from typing import Any, Callable, ContextManager, Iterable, Sequence

import torch
from torch import Tensor

from ..cuda_state import default_stream
from .peak_kernel import LOWEST_USUAL_ADDRESS, peak_kernel

# For fewer tensors, our own kernel is not worth compiling.
_FEWEST_FOR_OUR_KERNEL = 8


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


def _joined(vectors: list[Tensor]) -> Tensor:
    return torch.cat(vectors) if len(vectors) > 1 else vectors[0]


def _readable(tensor: Tensor) -> Tensor:
    """Return the tensor, or a zero if it has no values."""
    if tensor.data_ptr() >= LOWEST_USUAL_ADDRESS or (tensor.numel() and has_memory(tensor)):
        return tensor
    return tensor.new_zeros(1)


def has_memory(tensor: Tensor) -> bool:
    """FSDP frees the memory under its tensors, and reading one of those would crash."""
    return bool(tensor.untyped_storage().nbytes()) or not tensor.numel()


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
