"""Patches of `torch.distributed` and DDP that show each collective, each wait for one, and each wrapped model.

They hold for torch 2.4 and later. All of them only pass the call on while no verification is under way.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from typing import Any, Callable, Protocol

import torch
import torch.distributed as dist

from .hooking import with_hook, wrap_uncompiled


class CollectiveListener(Protocol):
    """Is told of collectives. Where it is given `run`, it makes the call with that and returns the result."""

    def join(self) -> None:
        """The default process group has been made."""

    def leave(self, run: Callable[[], None]) -> None:
        """The default process group is being destroyed."""

    def launch(self, overload: Any, args: tuple[Any, ...], run: Callable[[], Any]) -> Any: ...

    def wait(self, work: Any, run: Callable[[], Any]) -> Any: ...

    def wait_for_tensor(self, tensor: Any, run: Callable[[], Any]) -> Any: ...

    def forget(self, work: Any) -> None:
        """The program may use this work's result at any time, without a wait."""

    def follow_future(self, work: Any, future: Any) -> Any:
        """Return the future that the program gets for this work."""


class WrapperListener(Protocol):
    """Is told of each `DistributedDataParallel`."""

    def wrapped(self, wrapper: Any) -> None:
        """A wrapper has been made, and has copied the first rank's parameters to the others."""


class _CollectiveState(threading.local):
    # Collectives are only gathered, and start later.
    is_coalescing = False
    # The caller is C++ that waits for all of its collectives before it returns.
    is_in_blocking_call = False


# In each list, only the last one is told.
listeners: list[CollectiveListener] = []
wrapper_listeners: list[WrapperListener] = []
thread = _CollectiveState()
# A library's kernels last as long as it does.
_libraries: list[Any] = []


@functools.lru_cache(maxsize=None)
def watch_process_groups(operators: tuple[str, ...]) -> None:
    """Wrap `_update_default_pg`, to watch these `c10d` operators from the time that the program has a process group."""

    def update_default_group(usual: Callable[..., None], group: object) -> None:
        if not listeners:
            usual(group)
            return
        listeners[-1].leave(functools.partial(usual, group))
        if group is not None:
            with contextlib.suppress(Exception):  # No trouble of ours may reach the program.
                add_kernels(operators)
                listeners[-1].join()

    wrap_uncompiled(dist.distributed_c10d, "_update_default_pg", update_default_group)


@functools.lru_cache(maxsize=None)
def add_kernels(operators: tuple[str, ...]) -> None:
    """Install the patches for collectives and waits, once. A program with no process group is spared them.

    Every collective passes through an operator of the `c10d` namespace: those of DDP's C++ reducer, of the functional
    forms and of compiled code too. A kernel at the `BackendSelect` key sees them all, in any thread and with no
    dispatch mode. Also wrapped are the methods of `Work`, the coalescing and `shutdown` of `ProcessGroup`, and four
    functions that DDP calls.
    """
    for name in operators:
        if hasattr(torch.ops.c10d, name):
            _add_kernel("c10d", name, _launch)
    _add_kernel("_c10d_functional", "wait_tensor", _wait_for_tensor)
    wrap_uncompiled(dist.Work, "wait", _wait)
    wrap_uncompiled(dist.Work, "is_completed", _is_completed)
    for name in ("synchronize", "block_current_stream"):
        wrap_uncompiled(dist.Work, name, _wait_in_another_way)
    wrap_uncompiled(dist.Work, "get_future", _get_future)
    wrap_uncompiled(dist.ProcessGroup, "shutdown", _shut_down)
    wrap_uncompiled(dist.ProcessGroup, "_start_coalescing", functools.partial(_set_coalescing, True))
    wrap_uncompiled(dist.ProcessGroup, "_end_coalescing", functools.partial(_set_coalescing, False))
    wrap_uncompiled(dist, "_broadcast_coalesced", _blocking_call)
    wrap_uncompiled(dist, "_verify_params_across_processes", _blocking_call)
    wrap_uncompiled(dist.Reducer, "_rebuild_buckets", _blocking_call)
    wrap_uncompiled(dist.Reducer, "_delay_all_reduce", _blocking_call)


@functools.lru_cache(maxsize=None)
def watch_wrappers() -> None:
    """Patch `DistributedDataParallel.__init__`, once, to show each model that is wrapped."""
    wrap_uncompiled(torch.nn.parallel.DistributedDataParallel, "__init__", _initialise_wrapper)


def _add_kernel(namespace: str, name: str, around: Callable[..., Any]) -> None:
    """Hand each call of an operator to `around`, with a function that runs the backend's own kernel."""
    overload = getattr(getattr(torch.ops, namespace), name).default
    keys_below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    def kernel(keys_and_args: tuple[Any, ...], kwargs: object, redispatch: object) -> object:
        __tracebackhide__ = True
        keys, args = keys_and_args[0], keys_and_args[1:]
        run = functools.partial(overload.redispatch, keys & keys_below, *args)
        with torch._C.DisableTorchFunction():
            return around(overload, args, run) if listeners else run()

    library = torch.library.Library(namespace, "IMPL")
    library.impl(name, with_hook(kernel, overload.redispatch), "BackendSelect", with_keyset=True)
    _libraries.append(library)


def _launch(overload: Any, args: tuple[Any, ...], run: Callable[[], Any]) -> Any:
    return listeners[-1].launch(overload, args, run)


def _wait_for_tensor(overload: Any, args: tuple[Any, ...], run: Callable[[], Any]) -> Any:
    return listeners[-1].wait_for_tensor(args[0], run)


def _wait(usual: Callable[..., Any], work: Any, *args: object, **kwargs: object) -> Any:
    run = functools.partial(usual, work, *args, **kwargs)
    return listeners[-1].wait(work, run) if listeners else run()


def _is_completed(usual: Callable[..., bool], work: Any) -> bool:
    is_completed = usual(work)
    if is_completed and listeners:
        listeners[-1].forget(work)
    return is_completed


def _wait_in_another_way(usual: Callable[..., None], work: Any) -> None:
    if listeners:
        listeners[-1].forget(work)
    usual(work)


def _get_future(usual: Callable[..., Any], work: Any) -> Any:
    future = usual(work)
    return listeners[-1].follow_future(work, future) if listeners else future


def _shut_down(usual: Callable[..., None], group: Any) -> None:
    # NCCL may block here for the other ranks, who should know why this one will not come.
    if listeners and group is dist.group.WORLD:
        listeners[-1].leave(functools.partial(usual, group))
    else:
        usual(group)


def _set_coalescing(is_coalescing: bool, usual: Callable[..., Any], *args: object, **kwargs: object) -> Any:
    thread.is_coalescing = is_coalescing
    return usual(*args, **kwargs)


def _blocking_call(usual: Callable[..., Any], *args: object, **kwargs: object) -> Any:
    thread.is_in_blocking_call = True
    try:
        return usual(*args, **kwargs)
    finally:
        thread.is_in_blocking_call = False


def _initialise_wrapper(usual: Callable[..., None], wrapper: Any, /, *args: object, **kwargs: object) -> None:
    __tracebackhide__ = True
    usual(wrapper, *args, **kwargs)
    for listener in wrapper_listeners[-1:]:
        with contextlib.suppress(Exception):  # No trouble of ours may reach the program.
            listener.wrapped(wrapper)
