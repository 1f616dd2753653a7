"""Patches of streams, events and CUDA graphs that show how a program orders its GPU work. For torch 2.4 and later."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import os
import sys
import threading
from types import FrameType
from typing import Any, Callable, Mapping

import torch

from ..stream_order import Stream, StreamOrder
from .hooking import Hook, with_hook

_PATCHES = os.path.dirname(__file__) + os.sep
_OURS = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_PASSED_OVER = (_PATCHES, os.path.dirname(torch.cuda.__file__) + os.sep)

# While there is one, it is told of each event and wait.
orders: list[StreamOrder] = []
# Each is called whenever the program selects another stream than the default one.
listeners: list[Callable[[], None]] = []
# By thread and device: the stream that the program has selected there, unless that is the default one
selected: dict[tuple[int, int], Stream] = {}


@functools.lru_cache(maxsize=None)
def watch_streams() -> None:
    """Patch torch's streams and events, once. The patches do nothing while no verification is under way.

    torch's CUDA sanitizer learns the same from a trace in C++, which cannot be turned off. That trace calls Python for
    each tensor that is freed, and so loses any exception that is on its way up the stack at that moment.
    """
    for kind in (torch.cuda.Event, torch.Event):
        _after(kind, "record", orders, _recorded)
        _after(kind, "wait", orders, _awaited)
        _after(kind, "synchronize", orders, _event_finished)
        _after(kind, "query", orders, _event_finished)
    for kind in (torch.cuda.Stream, torch.Stream):
        _after(kind, "synchronize", orders, _stream_finished)
        _after(kind, "query", orders, _stream_finished)
    # `torch.cuda.Stream` makes these three from the methods of its events.
    _after(torch.Stream, "record_event", orders, _stream_recorded)
    _after(torch.Stream, "wait_event", orders, _stream_awaited_event)
    _after(torch.Stream, "wait_stream", orders, _stream_awaited_stream)
    for name in ("_cuda_synchronize", "_accelerator_synchronizeDevice"):
        _after(torch._C, name, orders, _all_finished)
    _after(torch.UntypedStorage, "resize_", orders, _resized)
    for name in ("_cuda_setStream", "_accelerator_setStream"):
        _after(torch._C, name, listeners, _selected)
    for name in ("__enter__", "__exit__"):
        _after(torch.Stream, name, listeners, _selected)


def hook_graphs(hooks: Mapping[str, Hook], undo: contextlib.ExitStack) -> None:
    """Put hooks in the place of methods of `torch.cuda.CUDAGraph`, by name. The graph is the first argument of each.

    `torch.cuda.graph` and `make_graphed_callables` work through those methods too.
    """
    for name, hook in hooks.items():
        usual = getattr(torch.cuda.CUDAGraph, name)
        setattr(torch.cuda.CUDAGraph, name, functools.wraps(usual)(with_hook(hook, usual)))
        undo.callback(setattr, torch.cuda.CUDAGraph, name, usual)


def current_stream(device: int | None = None) -> Stream:
    if device is None:
        device = torch._C._cuda_getDevice()
    return Stream(device, torch._C._cuda_getCurrentStream(device)[0])


def _after(owner: Any, name: str, audience: list[Any], tell: Callable[..., None]) -> None:
    """After each call, call `tell` with each member of the audience, the call's result and the call's arguments."""
    usual = getattr(owner, name, None)
    if usual is None:
        return

    def hook(args: Any, kwargs: Any, run: Callable[..., object]) -> object:
        __tracebackhide__ = True
        result = run(*args, **kwargs)
        for member in audience:
            with contextlib.suppress(Exception):  # No trouble of ours may reach the program.
                tell(member, result, *args, **kwargs)
        return result

    wrapper = functools.wraps(usual)(with_hook(hook, usual))
    try:
        setattr(owner, name, wrapper)
    except TypeError:  # `torch.Stream` and `torch.Event` are written in C, and have a read-only view as their dict.
        gc.get_referents(vars(owner))[0][name] = wrapper
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))


def _named(stream: Any) -> Stream:
    return current_stream() if stream is None else Stream(stream.device_index, stream.stream_id)


def _recorded(order: StreamOrder, result: object, event: Any, stream: Any = None) -> None:
    order.record_event(id(event), _named(stream))


def _awaited(order: StreamOrder, result: object, event: Any, stream: Any = None) -> None:
    if not _is_ours():
        order.wait_for_event(id(event), _named(stream))


def _stream_recorded(order: StreamOrder, recorded: Any, stream: Any, event: Any = None) -> None:
    _recorded(order, None, recorded, stream)


def _stream_awaited_event(order: StreamOrder, result: object, stream: Any, event: Any) -> None:
    _awaited(order, None, event, stream)


def _stream_awaited_stream(order: StreamOrder, result: object, waiting: Any, stream: Any) -> None:
    order.wait_for_stream(_named(stream), _named(waiting))


def _event_finished(order: StreamOrder, answer: bool | None, event: Any) -> None:
    if answer is not False and not _is_ours():
        order.synchronize_event(id(event))


def _stream_finished(order: StreamOrder, answer: bool | None, stream: Any) -> None:
    if answer is not False and not _is_ours():
        order.synchronize_stream(_named(stream))


def _all_finished(order: StreamOrder, *ignored: object) -> None:
    if not _is_ours():
        order.synchronize_all()


def _resized(order: StreamOrder, result: object, storage: Any, *ignored: object) -> None:
    order.forget(storage)  # FSDP and offloaders free and allocate in this way.


def _selected(listener: Callable[[], None], *ignored: object, **ignored_too: object) -> None:
    if not torch.cuda.is_initialized():
        return
    stream = current_stream()
    if stream.is_default:
        selected.pop((threading.get_ident(), stream.device), None)
        return
    selected[threading.get_ident(), stream.device] = stream
    if not _is_ours():
        listener()


def _is_ours() -> bool:
    """Tell whether the verification itself has made this call, which the program would not have made."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(_PASSED_OVER):
        frame = frame.f_back
    return bool(frame and frame.f_code.co_filename.startswith(_OURS))
