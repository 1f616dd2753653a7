"""Ask for the state of CUDA in this thread, without starting CUDA and without raising."""

from __future__ import annotations

import contextlib
from typing import Any

import torch


def is_on_default_stream(gpu: int | None) -> bool:
    return not torch._C._cuda_getCurrentRawStream(gpu)


def is_capturing() -> bool:
    """Tell whether calls are being put into a CUDA graph. They do not run then, and a wait would spoil the graph."""
    try:
        return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    except RuntimeError:  # The context is poisoned.
        return False


def default_stream(device: Any) -> contextlib.AbstractContextManager[Any]:
    """Switch to a device's default stream."""
    if device.type != "cuda" or is_on_default_stream(device.index):
        return contextlib.nullcontext()
    return torch.cuda.stream(torch.cuda.default_stream(device))


def pending_error(device: Any) -> Exception | None:
    """Wait for a GPU's kernels, and return the error of one. It shows only when it is waited for."""
    if device.type == "cuda" and torch.cuda.is_initialized():
        try:
            torch.cuda.current_stream(device).synchronize()
        except RuntimeError as error:
            return error.with_traceback(None)
    return None
