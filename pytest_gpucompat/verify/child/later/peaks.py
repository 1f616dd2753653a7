"""Find the peak of a tensor: its largest magnitude, or NaN if it holds one."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any, Iterable, Sequence

import torch
from torch import Tensor

from ..cuda_state import default_stream

# A tensor whose memory was freed has an address near zero.
_LOWEST_USUAL_ADDRESS = 1 << 40


class PendingPeaks:
    """The peaks of many tensors, with few launches. `launch` them in any number of parts, `send` them, and `wait`."""

    def __init__(self) -> None:
        self._count = 0
        # By device and dtype, since one kernel can measure all of those: the places of tensors, and their peaks
        self._launched: dict[tuple[Any, Any], tuple[list[int], list[Tensor]]] = defaultdict(lambda: ([], []))
        self._sent: list[tuple[list[int], Tensor, Any]] = []

    def launch(self, tensors: Sequence[Tensor]) -> None:
        """Launch the kernels that read the tensors as they are now. Nothing is waited for."""
        groups: dict[tuple[Any, Any], list[int]] = defaultdict(list)
        for place, tensor in enumerate(tensors):
            groups[tensor.device, tensor.dtype].append(place)
        for group, members in groups.items():
            places, peaks = self._launched[group]
            with default_stream(group[0]):
                peaks += torch._foreach_norm(_readable([tensors[place] for place in members]), math.inf)
            places += [self._count + place for place in members]
        self._count += len(tensors)

    def send(self) -> None:
        """Start to copy all peaks to the host. Nothing is waited for."""
        while self._launched:
            (device, _), (places, peaks) = self._launched.popitem()
            with default_stream(device):
                on_host = torch.stack(peaks).to("cpu", non_blocking=True)
                arrival = torch.cuda.default_stream(device).record_event() if device.type == "cuda" else None
            self._sent.append((places, on_host, arrival))

    def wait(self) -> list[float]:
        """Return the peaks, in the order of their tensors."""
        peaks = [0.0] * self._count
        for places, on_host, arrival in self._sent:
            if arrival is not None:
                arrival.synchronize()
            for place, peak in zip(places, on_host.tolist()):
                peaks[place] = peak
        return peaks


def _readable(tensors: list[Tensor]) -> list[Tensor]:
    """Put a zero in the place of each tensor that has no values."""
    if min(map(Tensor.data_ptr, tensors)) >= _LOWEST_USUAL_ADDRESS:
        return tensors
    return [tensor if tensor.numel() and has_memory(tensor) else tensor.new_zeros(1) for tensor in tensors]


def has_memory(tensor: Tensor) -> bool:
    """FSDP frees the memory under its tensors, and reading one of those would crash."""
    return bool(tensor.untyped_storage().nbytes()) or not tensor.numel()


def peak_of(tensor: Tensor) -> float:
    """Return a tensor's peak. This waits for the GPU."""
    return max(-float(tensor.amin()), float(tensor.amax()))


def peaks_of(tensors: Sequence[Tensor]) -> list[float]:
    """Like `peak_of`, for many tensors with few launches."""
    peaks = [0.0] * len(tensors)
    groups: dict[object, list[int]] = defaultdict(list)
    for place, tensor in enumerate(tensors):
        if tensor.is_cuda:
            groups[tensor.device, tensor.dtype].append(place)
        else:
            peaks[place] = peak_of(tensor)
    for places in groups.values():
        norms = torch._foreach_norm([tensors[place] for place in places], math.inf)
        for place, peak in zip(places, torch.stack(norms).tolist()):
            peaks[place] = peak
    return peaks


def are_finite(peaks: Iterable[float]) -> bool:
    return all(map(math.isfinite, peaks))
