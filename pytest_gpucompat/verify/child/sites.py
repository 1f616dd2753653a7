"""Find out from the stack who has called an operator or a collective: which line, and which module.

Hooks on modules would tell that too, but would change their code paths.
"""

from __future__ import annotations

import bisect
import dis
import functools
import linecache
import os
import re
import sys
import threading
import weakref
from dataclasses import dataclass, field
from enum import IntEnum
from types import CodeType, FrameType
from typing import Any, Iterator, Optional, Tuple

import torch
from torch._C import _current_autograd_node
from torch.autograd import _get_sequence_nr as _upcoming_node_number

from ..records.calls import Site
from ..user_files import is_users

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
# The code of an FX graph, and Inductor's, which is named after its hash
_GENERATED = re.compile(r"^<eval_with_key|/\w\w/c\w{51}\.py$")
# The files through which a call passes on its way from the caller of a collective to our kernel
_PLUMBING = (_OURS, *(_TORCH + name for name in ("_ops.py", "_dynamo", "_compile.py", "utils/_python_dispatch.py")))

_MODULE_CALL = torch.nn.Module._call_impl.__code__
_OPTIMIZER_STEP = torch.optim.Optimizer.profile_hook_step(print).__code__
_KEPT_STACK = "_gpucompat_stack"
_MOST_NODES = 100_000
_MOST_NODES_OF_A_CALL = 8

# A stack, without its variables: the code of each frame and the offset in it, from the innermost frame up to a
# module's call; a weak reference to that module; and the stack that called the module.
KeptStack = Tuple[Tuple[Any, ...], Optional["weakref.ref[Any]"], Any]
# Where a call was made: its stack, unless it is a plain backward call; the name and the number of its autograd node
# in the backward pass; its thread; and whether autograd was on
CallMark = Tuple[Optional[KeptStack], Optional[str], int, int, bool]


class _CodeOwner(IntEnum):
    """Whose code a source file holds. Of the lines on a stack, one with the highest owner is shown."""

    # Python, torch or gpucompat. Their lines are never shown.
    FRAMEWORK = 0
    LIBRARY = 1
    USER = 2


class SiteFinder:
    """Finds the line and the module that made an operator call.

    Call `note_new_nodes` or `mark` at every operator, so that a backward call can be traced to its forward line. Nearly
    every call is marked and hardly any mark is read, so a mark only notes things down, and reading it does the work.
    """

    def __init__(self) -> None:
        self._threads: dict[int, _ThreadNodes] = {}
        self._main_thread = threading.main_thread().ident or 0

    def note_new_nodes(self, stack: KeptStack | None = None) -> None:
        """Remember where the latest autograd nodes were made. A call's node exists by the time the call is seen."""
        thread, upcoming = threading.get_ident(), _upcoming_node_number()
        nodes = self._threads.get(thread)
        if nodes is None or upcoming < nodes.ends[-1]:  # A new thread may get the id of one that has ended.
            nodes = self._threads[thread] = _ThreadNodes()
        if upcoming == nodes.ends[-1]:
            return
        nodes.ends.append(upcoming)
        nodes.stacks.append(stack or _keep(sys._getframe(1)))
        if len(nodes.ends) > _MOST_NODES:
            del nodes.ends[:1000], nodes.stacks[:1000]

    def mark(self, own_frames: int = 0) -> CallMark:
        """Note where the current call is made, and its autograd nodes. The innermost `own_frames` are left out."""
        node, is_tracked = _current_autograd_node(), torch.is_grad_enabled()
        stack = None
        if node is None or is_tracked:
            stack = _keep(sys._getframe(own_frames).f_back)
            self.note_new_nodes(stack)
            if node is None:
                return stack, None, 0, 0, is_tracked
        return stack, node.name(), node._sequence_nr(), threading.get_ident(), is_tracked

    def current(self) -> Site:
        return self.site_of(self.mark())

    def site_of(self, mark: CallMark) -> Site:
        """Name the line and the module of a call. A backward call gets those of its forward call."""
        stack, backward, number, thread, _ = mark
        # A module on the stack is being run again for a checkpoint, unless it is the one that called backward.
        if backward and not (stack and _modules_of(stack)):
            stack = self._origin(number, thread) or stack
        if stack is None and _current_autograd_node() is not None:
            stack = _keep(sys._getframe())
        code, offset = _best_line(stack)
        if code is None:
            return Site(module=_module_name(stack), backward=backward)
        file, line = code.co_filename, _line_at(code, offset)
        return Site(f"{file}:{line}", linecache.getline(file, line).strip() or None, _module_name(stack), backward)

    def parameter_name(self, parameter: torch.Tensor) -> str:
        """Name a parameter after the outermost module that has been called and that holds it."""
        outermost = {}
        for nodes in list(self._threads.values()):
            for stack in nodes.stacks:
                outermost.update({id(reference): reference for reference in _modules_of(stack)[-1:]})
        for reference in outermost.values():
            module = reference()
            for name, candidate in module.named_parameters() if module is not None else ():
                if candidate is parameter:
                    return f"{type(module).__name__}.{name}"
        return f"one of shape {list(parameter.shape)}"

    def _origin(self, number: int, thread: int) -> KeptStack | None:
        # On the CPU the caller's thread runs the backward pass. A GPU has a thread for that, which made no node.
        for maker in (thread, self._main_thread, *reversed(list(self._threads))):
            stack = self._threads[maker].stack_of(number) if maker in self._threads else None
            if stack:
                return stack
        return None


def is_backward(mark: CallMark) -> bool:
    return mark[1] is not None


def is_in_optimizer(mark: CallMark) -> bool:
    """Tell whether an optimizer's step made a call, and not the closure that it was given."""
    stack, backward, _, _, is_tracked = mark
    if backward or is_tracked or _modules_of(stack):
        return False
    return any(code is _OPTIMIZER_STEP for code, _ in _frames_of(stack))


def calling_line() -> str:
    """Return the program's line that has led to this call."""
    # A GPU's backward pass runs in a thread that has none of the program's frames.
    found = _line_in(sys._getframe(1)) or _line_in(sys._current_frames().get(threading.main_thread().ident or 0))
    return found or "an unknown line"


def is_called_by_the_reducer() -> bool:
    """Tell whether DDP's reducer or its communication hook calls this collective, in the outermost backward pass.

    The reducer then waits for the collective at the end of that pass.
    """
    node = torch._C._current_autograd_node()
    if node is None or "AccumulateGrad" not in node.name():
        return False
    frames = _callers_of_collective()
    names = [frame.f_code.co_name for frame in frames]
    # A reentrant checkpoint makes a backward pass of its own, which ends before the reducer waits.
    if names.count("_engine_run_backward") > 1 or "apply" in names:
        return False
    # On a GPU, autograd has a thread of its own, with no frames.
    hook_frames = frames[: names.index("_engine_run_backward")] if "_engine_run_backward" in names else frames
    return not hook_frames or "bucket" in hook_frames[-1].f_code.co_varnames[:2]


def has_asked_for_a_handle() -> bool:
    """Tell whether the program has called one of torch's collectives with `async_op=True`."""
    frames = _callers_of_collective()
    if not frames or not frames[0].f_code.co_filename.endswith("distributed_c10d.py"):
        return False
    return bool(frames[0].f_locals.get("async_op"))


@dataclass
class _ThreadNodes:
    """Where one thread made its latest autograd nodes. Each thread counts its nodes by itself."""

    # The number after the last node of each call, and that call's stack
    ends: list[int] = field(default_factory=lambda: [0])
    stacks: list[KeptStack | None] = field(default_factory=lambda: [None])

    def stack_of(self, number: int) -> KeptStack | None:
        place = bisect.bisect_right(self.ends, number)
        if place == len(self.ends) or number < self.ends[place] - _MOST_NODES_OF_A_CALL:
            return None
        return self.stacks[place]


def _keep(frame: FrameType | None) -> KeptStack:
    """Note down the stack from a frame outwards."""
    lines: tuple[Any, ...] = ()
    while frame:
        code = frame.f_code
        if code is _MODULE_CALL:
            # Where a module was called cannot change while it runs, so that is kept in the frame of the call.
            variables = frame.f_locals
            if _KEPT_STACK not in variables:
                variables[_KEPT_STACK] = weakref.ref(variables["self"]), _keep(frame.f_back)
            module, outer = variables[_KEPT_STACK]
            return lines, module, outer
        lines += (code, frame.f_lasti)
        frame = frame.f_back
    return lines, None, None


def _frames_of(stack: KeptStack | None) -> Iterator[tuple[CodeType, int]]:
    """Yield the code and the offset of each frame, from the innermost."""
    while stack:
        lines, _, stack = stack
        yield from zip(lines[::2], lines[1::2])


def _modules_of(stack: KeptStack | None) -> list[weakref.ref[Any]]:
    """List the modules that are being called, from the innermost."""
    modules = []
    while stack and stack[1]:
        modules.append(stack[1])
        stack = stack[2]
    return modules


def _best_line(stack: KeptStack | None) -> tuple[CodeType | None, int]:
    """Find the innermost line of the user's own code, or else of a library."""
    best: tuple[CodeType | None, int] = None, 0
    best_owner = _CodeOwner.FRAMEWORK
    for code, offset in _frames_of(stack):
        if _owner_of(code.co_filename) > best_owner:
            best, best_owner = (code, offset), _owner_of(code.co_filename)
    return best


def _line_at(code: CodeType, offset: int) -> int:
    line = code.co_firstlineno
    for start, number in dis.findlinestarts(code):
        if start > offset:
            break
        line = number or line
    return line


def _module_name(stack: KeptStack | None) -> str | None:
    modules = _modules_of(stack)
    innermost, outermost = (modules[0](), modules[-1]()) if modules else (None, None)
    if innermost is None:
        return None
    kind = type(innermost).__name__
    named = outermost.named_modules() if outermost is not None else ()
    path = next((name for name, module in named if module is innermost), None)
    return f"{type(outermost).__name__}.{path} ({kind})" if path else kind


def _line_in(frame: FrameType | None) -> str | None:
    """Return the innermost line of the user's own code, or else of a library other than torch."""
    library_line = None
    while frame:
        owner = _owner_of(frame.f_code.co_filename)
        if owner == _CodeOwner.USER:
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        if owner == _CodeOwner.LIBRARY and library_line is None:
            library_line = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return library_line


@functools.lru_cache(maxsize=None)
def _owner_of(file: str) -> _CodeOwner:
    if file.startswith((_TORCH, _OURS)) or _GENERATED.search(file):
        return _CodeOwner.FRAMEWORK
    if is_users(file):
        return _CodeOwner.USER
    return _CodeOwner.LIBRARY if "-packages/" in file else _CodeOwner.FRAMEWORK


def _callers_of_collective() -> list[FrameType]:
    """Return the frames from the caller of the collective outwards."""
    frames = []
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if not frame.f_code.co_filename.startswith(_PLUMBING):
            frames.append(frame)
        frame = frame.f_back
    return frames
