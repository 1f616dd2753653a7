"""Find the line and the module that made a call, from the stack. Hooks on modules would change their code paths."""

from __future__ import annotations

import dis
import linecache
import sys
import threading
import weakref
from collections import OrderedDict
from types import CodeType, FrameType
from typing import Any, NamedTuple, Optional, Tuple

import torch
from torch._C import _current_autograd_node
from torch.autograd import _get_sequence_nr as _upcoming_node_number

from ..records.calls import Site
from .callers import CodeOwner, owner_of

_MODULE_CALL = torch.nn.Module._call_impl.__code__
_OPTIMIZER_STEP = torch.optim.Optimizer.profile_hook_step(print).__code__
_KEPT_PLACE = "_gpucompat_place"
_MOST_NODES = 100_000
_MOST_NODES_OF_A_CALL = 8


class StackPlace(NamedTuple):
    """What the stack shows of a call."""

    # The line is looked up only when it is needed, from the code and the offset in it.
    code: CodeType | None = None
    offset: int = 0
    owner: CodeOwner = CodeOwner.FRAMEWORK
    outermost: weakref.ref[Any] | None = None
    innermost: weakref.ref[Any] | None = None
    is_in_a_step: bool = False


_NOWHERE = StackPlace()
# Where a call was made, in a form that is quick to make: its place, the name of its autograd node in the backward
# pass, and whether an optimizer made it
CallMark = Tuple[StackPlace, Optional[str], bool]


class SiteFinder:
    """Call `note_new_nodes` or `mark` at every operator, so that a backward call can be traced to its forward line."""

    def __init__(self) -> None:
        # By thread and then by autograd's number for a node, where the node was made. Each thread counts by itself.
        self._nodes: dict[int, OrderedDict[int, StackPlace]] = {}
        self._next: dict[int, int] = {}
        self._main_thread = threading.main_thread().ident or 0

    def note_new_nodes(self, place: StackPlace | None = None) -> None:
        """Remember where the latest autograd nodes were made. A call's node exists by the time the call is seen."""
        thread, upcoming = threading.get_ident(), _upcoming_node_number()
        first = self._next.get(thread, 0)
        if first == upcoming:
            return
        self._next[thread] = upcoming
        if thread not in self._nodes:
            self._nodes[thread] = OrderedDict()
        nodes, place = self._nodes[thread], place or _here()
        nodes[upcoming - 1] = place
        if first < upcoming - 1:
            for number in range(max(first, upcoming - _MOST_NODES_OF_A_CALL), upcoming - 1):
                nodes[number] = place
        while len(nodes) > _MOST_NODES:
            nodes.popitem(last=False)

    def mark(self) -> CallMark:
        """Return where the current call is made, and note its autograd nodes."""
        node = _current_autograd_node()
        if node is None:
            place = _here()
            self.note_new_nodes(place)
            return place, None, place.is_in_a_step and not place.innermost and not torch.is_grad_enabled()
        # A module on the stack is being run again for a checkpoint, unless it is the one that called backward.
        if torch.is_grad_enabled():
            place = _here()
            self.note_new_nodes(place)
            if place.innermost:
                return place, node.name(), False
        return self._origin(node._sequence_nr()) or _here(), node.name(), False

    def current(self) -> Site:
        place, backward, _ = self.mark()
        return site_of(place, backward)

    def parameter_name(self, parameter: torch.Tensor) -> str:
        """Name a parameter after the outermost module that has been called and that holds it."""
        outermost = {id(place.outermost): place.outermost for nodes in self._nodes.values() for place in nodes.values()}
        for reference in outermost.values():
            module = reference() if reference else None
            for name, candidate in module.named_parameters() if module is not None else ():
                if candidate is parameter:
                    return f"{type(module).__name__}.{name}"
        return f"one of shape {list(parameter.shape)}"

    def _origin(self, number: int) -> StackPlace | None:
        # On the CPU the caller's thread runs the backward pass. A GPU has a thread for that, which made no node.
        for thread in (threading.get_ident(), self._main_thread):
            if number in self._nodes.get(thread, ()):
                return self._nodes[thread][number]
        for nodes in reversed(list(self._nodes.values())):
            if number in nodes:
                return nodes[number]
        return None


def site_of(place: StackPlace, backward: str | None) -> Site:
    if place.code is None:
        return Site(module=_module_name(place), backward=backward)
    file, line = place.code.co_filename, _line_at(place.code, place.offset)
    code = linecache.getline(file, line).strip() or None
    return Site(f"{file}:{line}", code, _module_name(place), backward)


def _here() -> StackPlace:
    return _place_from(sys._getframe(2))


def _place_from(frame: FrameType | None) -> StackPlace:
    """Find the innermost line of the user's own code, or else of a library, from a frame outwards."""
    chosen, chosen_owner, is_in_a_step = None, _NOWHERE.owner, False
    around = _NOWHERE
    while frame:
        code = frame.f_code
        if code is _MODULE_CALL:
            around = _place_of_module(frame)
            break
        if code is _OPTIMIZER_STEP:
            is_in_a_step = True
        owner = owner_of(code.co_filename)
        if owner > chosen_owner:
            chosen, chosen_owner = frame, owner
        frame = frame.f_back
    if chosen is not None and chosen_owner >= around.owner:
        is_in_a_step = is_in_a_step or around.is_in_a_step
        return StackPlace(chosen.f_code, chosen.f_lasti, chosen_owner, around.outermost, around.innermost, is_in_a_step)
    return around._replace(is_in_a_step=True) if is_in_a_step else around


def _place_of_module(frame: FrameType) -> StackPlace:
    """Return where a module was called. That cannot change while it runs, so it is kept in the frame of the call."""
    variables = frame.f_locals
    place: StackPlace | None = variables.get(_KEPT_PLACE)
    if place is None:
        around, module = _place_from(frame.f_back), weakref.ref(variables["self"])
        place = StackPlace(
            around.code, around.offset, around.owner, around.outermost or module, module, around.is_in_a_step
        )
        variables[_KEPT_PLACE] = place
    return place


def _line_at(code: CodeType, offset: int) -> int:
    line = code.co_firstlineno
    for start, number in dis.findlinestarts(code):
        if start > offset:
            break
        line = number or line
    return line


def _module_name(place: StackPlace) -> str | None:
    outermost = place.outermost() if place.outermost else None
    innermost = place.innermost() if place.innermost else None
    if innermost is None:
        return None
    kind = type(innermost).__name__
    named = outermost.named_modules() if outermost is not None else ()
    path = next((name for name, module in named if module is innermost), None)
    return f"{type(outermost).__name__}.{path} ({kind})" if path else kind
