"""Patches of Triton's `JITFunction.run` and `Autotuner._bench`, as they are in Triton 3.0 to 3.6."""

from __future__ import annotations

import functools
import threading
from types import ModuleType
from typing import Any, Callable

from .hooking import with_hook
from .imports import after_import

# Called with the kernel, the arguments and keyword arguments of `run`, and the function that takes those and launches
Observer = Callable[[Any, Any, Any, Callable[..., object]], object]
observers: list[Observer] = []


class _LaunchState(threading.local):
    is_autotuning = False


_thread = _LaunchState()


def is_autotuning() -> bool:
    """Tell whether the autotuner is timing a configuration. Only the one that it then chooses gives a result."""
    return _thread.is_autotuning


@functools.lru_cache(maxsize=None)
def watch_launches() -> None:
    """Install the patches, once. They do nothing while there is no observer."""
    after_import("triton.runtime.jit", _patch_run)
    after_import("triton.runtime.autotuner", _patch_autotuner)


def _patch_run(jit: ModuleType) -> None:
    usual = jit.JITFunction.run
    jit.JITFunction.run = functools.wraps(usual)(with_hook(observed_launch, usual))


def observed_launch(args: Any, kwargs: Any, usual: Callable[..., object]) -> object:
    """Make a launch by way of the observers. The kernel is the first argument."""
    __tracebackhide__ = True
    kernel = args[0]
    launch: Callable[..., object] = functools.partial(usual, kernel)
    if not kwargs.get("warmup"):
        for observe in observers:
            launch = functools.partial(_through, observe, kernel, launch)
    return launch(*args[1:], **kwargs)


def _through(observe: Observer, kernel: Any, launch: Callable[..., object], /, *args: object, **kwargs: object) -> Any:
    __tracebackhide__ = True
    return observe(kernel, args, kwargs, launch)


def _patch_autotuner(autotuner: ModuleType) -> None:
    usual = autotuner.Autotuner._bench

    @functools.wraps(usual)
    def bench(*args: object, **kwargs: object) -> object:
        _thread.is_autotuning = True
        try:
            return usual(*args, **kwargs)
        finally:
            _thread.is_autotuning = False

    autotuner.Autotuner._bench = bench
