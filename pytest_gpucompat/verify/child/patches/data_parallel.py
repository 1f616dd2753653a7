"""A patch of `DistributedDataParallel.__init__` that shows each model that is wrapped. For torch 2.4 and later."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Protocol

import torch

from .hooking import wrap_uncompiled


class WrapperListener(Protocol):
    def wrapped(self, wrapper: Any) -> None:
        """A wrapper has been made, and has copied the first rank's parameters to the others."""


# The last one is told.
listeners: list[WrapperListener] = []


@functools.lru_cache(maxsize=None)
def watch_wrappers() -> None:
    """Install the patch, once. It does nothing while no verification is under way."""
    wrap_uncompiled(torch.nn.parallel.DistributedDataParallel, "__init__", _initialise)


def _initialise(usual: Callable[..., None], wrapper: Any, /, *args: object, **kwargs: object) -> None:
    __tracebackhide__ = True
    usual(wrapper, *args, **kwargs)
    for listener in listeners[-1:]:
        with contextlib.suppress(Exception):  # No trouble of ours may reach the program.
            listener.wrapped(wrapper)
