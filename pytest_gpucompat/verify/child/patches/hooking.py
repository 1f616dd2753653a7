"""Put code of ours in the path of a program's call, unseen by torch.compile. It holds for torch 2.4 and later."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any, Callable

import torch

from .imports import after_import

# Older torch does not let it be imported.
set_eval_frame = torch._C._dynamo.eval_frame.set_eval_frame

# Called with a call's arguments, its keyword arguments, and the function that takes those and makes the call
Hook = Callable[[Any, Any, Callable[..., Any]], Any]


def with_hook(hook: Hook, usual: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that calls `hook` in the place of `usual`.

    The compiler is off in the hook, and as the program had it in `usual`, so that it compiles what it did before.
    """

    def hooked(*args: object, **kwargs: object) -> Any:
        __tracebackhide__ = True
        compiler = set_eval_frame(None)
        try:
            return hook(args, kwargs, functools.partial(_resume, compiler, usual))
        finally:
            set_eval_frame(compiler)

    skip_frames(hooked.__code__)
    return hooked


def wrap_uncompiled(owner: object, name: str, around: Callable[..., Any]) -> None:
    """Have `around` called in a function's place, if this torch has it, with the original as its first argument."""
    usual = getattr(owner, name, None)
    if usual is None:
        return
    wrapper = functools.wraps(usual)(with_hook(lambda args, kwargs, run: around(run, *args, **kwargs), usual))
    setattr(owner, name, staticmethod(wrapper) if name == "__new__" else wrapper)


def is_under_compile(usual: Callable[..., Any]) -> bool:
    """Tell from the function that a hook was given whether torch.compile will compile what that runs."""
    return isinstance(usual, functools.partial) and usual.func is _resume and bool(usual.args[0])


def _resume(compiler: object, usual: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
    __tracebackhide__ = True
    set_eval_frame(compiler)
    try:
        return usual(*args, **kwargs)
    finally:
        set_eval_frame(None)


@functools.lru_cache(maxsize=None)
def skip_frames(code: Any) -> None:
    """Have the compiler pass over a function's own frames, and go on to what it calls."""

    def skip(dynamo: ModuleType) -> None:
        dynamo.eval_frame.skip_code(code)

    after_import("torch._dynamo", skip)
