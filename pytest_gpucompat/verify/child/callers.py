"""Find out from the stack who has called a collective or an operator."""

from __future__ import annotations

import functools
import os
import re
import sys
import threading
from enum import IntEnum
from types import FrameType

import torch

from ..user_files import is_users

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
# The code of an FX graph, and Inductor's, which is named after its hash
_GENERATED = re.compile(r"^<eval_with_key|/\w\w/c\w{51}\.py$")
# The files through which a call passes on its way from the caller to our kernel
_PLUMBING = (_OURS, *(_TORCH + name for name in ("_ops.py", "_dynamo", "_compile.py", "utils/_python_dispatch.py")))


class CodeOwner(IntEnum):
    """Whose code a source file holds. Of the lines on a stack, one with the highest owner is shown."""

    # Python, torch or gpucompat. Their lines are never shown.
    FRAMEWORK = 0
    LIBRARY = 1
    USER = 2


def _callers() -> list[FrameType]:
    """Return the frames from the caller of the collective outwards."""
    frames = []
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if not frame.f_code.co_filename.startswith(_PLUMBING):
            frames.append(frame)
        frame = frame.f_back
    return frames


def is_called_by_the_reducer() -> bool:
    """Tell whether DDP's reducer calls, or its communication hook, in the outermost backward pass.

    The reducer then waits for the collective at the end of that pass.
    """
    node = torch._C._current_autograd_node()
    if node is None or "AccumulateGrad" not in node.name():
        return False
    frames = _callers()
    names = [frame.f_code.co_name for frame in frames]
    # A reentrant checkpoint makes a backward pass of its own, which ends before the reducer waits.
    if names.count("_engine_run_backward") > 1 or "apply" in names:
        return False
    # On a GPU, autograd has a thread of its own, with no frames.
    hook_frames = frames[: names.index("_engine_run_backward")] if "_engine_run_backward" in names else frames
    return not hook_frames or "bucket" in hook_frames[-1].f_code.co_varnames[:2]


def has_asked_for_a_handle() -> bool:
    """Tell whether the program has called one of torch's collectives with `async_op=True`."""
    frames = _callers()
    if not frames or not frames[0].f_code.co_filename.endswith("distributed_c10d.py"):
        return False
    return bool(frames[0].f_locals.get("async_op"))


def calling_line() -> str:
    """Return the program's line that has led to this call."""
    # A GPU's backward pass runs in a thread that has none of the program's frames.
    found = _line_in(sys._getframe(1)) or _line_in(sys._current_frames().get(threading.main_thread().ident or 0))
    return found or "an unknown line"


def _line_in(frame: FrameType | None) -> str | None:
    """Return the innermost line of the user's own code, or else of a library other than torch."""
    library_line = None
    while frame:
        owner = owner_of(frame.f_code.co_filename)
        if owner == CodeOwner.USER:
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        if owner == CodeOwner.LIBRARY and library_line is None:
            library_line = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return library_line


@functools.lru_cache(maxsize=None)
def owner_of(file: str) -> CodeOwner:
    if file.startswith((_TORCH, _OURS)) or _GENERATED.search(file):
        return CodeOwner.FRAMEWORK
    if is_users(file):
        return CodeOwner.USER
    return CodeOwner.LIBRARY if "-packages/" in file else CodeOwner.FRAMEWORK
