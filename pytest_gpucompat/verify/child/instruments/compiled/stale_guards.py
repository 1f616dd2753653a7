"""Find stale guards: Dynamo goes on using a graph although a Python value that went into it has changed.

Only the Python function shows that, and running it would repeat its side effects. So Dynamo is asked to trace it
afresh, which runs none of it, and the new graph is the reference. A region with dynamic sizes is traced again too, for
just the sizes of a call.
"""

from __future__ import annotations

import enum
import functools
import inspect
import itertools
import logging
import sys
import time
import types
from dataclasses import dataclass
from typing import Any, Iterator, Sequence

import torch

from ....compiled.comparing import RegionVerdict
from ....compiled.dynamo_graphs import DynamoGraph
from ....compiled.region_calls import RegionCall
from ....operators.judgements import CannotVerify
from ....user_files import is_users
from ...recorder import Recorder
from . import checks
from .checks import Work

# The values are read at each of the first calls. Later, that takes no more than this share of the time.
_FIRST_CALLS = 32
_SHARE_OF_TIME = 0.01
# Tracing takes seconds for a large model. Beyond this many times, it needs time to spare.
_FREE_TRACINGS = 2
_MOST_TRACINGS = 32
# A dynamic graph of at most this many nodes is held to a static one, at its first few sizes.
_MOST_NODES_FOR_STATIC_TRACING = 500
_STATIC_TRACINGS = 3

_CANNOT_RETRACE = "a Python value changed, and the function could not be traced again"

_PLAIN_VALUES = (type(None), bool, int, float, complex, str, torch.dtype, enum.Enum)
# Classes, and functions that have no Python code
_KNOWN_BY_NAME = (
    type,
    types.BuiltinFunctionType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    torch._ops.OpOverload,
    torch._ops.OpOverloadPacket,
)
# How far the search for Python values goes: in all, and in one object
_MOST_VALUES = 20_000
_MOST_MEMBERS = 200

_trace_numbers = itertools.count()


@dataclass
class FreshTrace:
    """A call of a graph that was captured just now, to which the old code's results are held."""

    # What has changed, in words. None if the graph differs only in having static sizes.
    change: str | None
    call: RegionCall
    inputs: list[Any]

    def judge(self, outputs: Sequence[Any]) -> RegionVerdict:
        if len(outputs) != len(self.call.graph.outputs):  # Only a dynamic graph returns sizes and numbers.
            outputs = [value for value in outputs if isinstance(value, torch.Tensor)]
        return self.call.judge_outputs(self.inputs, outputs)


class GuardWatch:
    """The Python values with which one region was last known to be right. Call `look` at each of its calls."""

    def __init__(self, module: Any) -> None:
        self._graph_break = _break_of(module)
        self._values: dict[str, object] | None = None
        self._calls = 0
        self._tracings = 0
        self._next_look = 0.0
        self._traced_sizes: set[tuple[int, ...]] = set()

    def look(self, old: DynamoGraph, works: dict[Recorder, Work]) -> FreshTrace | None:
        """Return the graph that Dynamo would capture now, if a value has changed and it is not the old one."""
        now = time.monotonic()
        found = self._change(all(work.schedule.has_time(now) for work in works.values()))
        if found is None:
            return None
        fresh = self._attempt(*found, old, works)
        if not isinstance(fresh, RegionVerdict):
            return fresh
        for recorder, work in works.items():
            recorder.report_unseen(f"the guards of {work.record.name}", _CANNOT_RETRACE)
        return None

    def look_at_sizes(self, old: DynamoGraph, sizes: tuple[int, ...], works: dict[Recorder, Work]) -> FreshTrace | None:
        """Return the graph that Dynamo captures for just these sizes, since its arithmetic on sizes may be wrong."""
        has_had_enough = sizes in self._traced_sizes or len(self._traced_sizes) >= _STATIC_TRACINGS
        if not sizes or has_had_enough or len(old.nodes) > _MOST_NODES_FOR_STATIC_TRACING:
            return None
        self._traced_sizes.add(sizes)
        frame = _calling_frame()
        fresh = self._attempt(None, frame, old, works) if frame else None
        return fresh if isinstance(fresh, FreshTrace) else None

    def _attempt(
        self, change: str | None, frame: _UsersFrame, old: DynamoGraph, works: dict[Recorder, Work]
    ) -> FreshTrace | RegionVerdict | None:
        # Dynamo traces the program's torch function modes, such as a default device, only while they are enabled.
        with checks.own_work(works), torch._C._EnableTorchFunction():
            return checks.attempt(lambda: self._trace(change, frame, old))

    def _change(self, has_time: bool) -> tuple[str, _UsersFrame] | None:
        """If the function is to be traced again now, say what has changed, and return its frame."""
        self._calls += 1
        started = time.monotonic()
        if self._calls > _FIRST_CALLS and started < self._next_look:
            return None
        if self._tracings >= (_MOST_TRACINGS if has_time else _FREE_TRACINGS):
            return None
        frame = _calling_frame()
        if frame is None:
            self._tracings = _MOST_TRACINGS
            return None
        before, self._values = self._values, _python_values(frame)
        self._next_look = started + (time.monotonic() - started) / _SHARE_OF_TIME
        change = None if before is None else _describe_change(before, self._values)
        if change is None:
            return None
        self._tracings += 1
        return change, frame

    def _trace(self, change: str | None, frame: _UsersFrame, old: DynamoGraph) -> FreshTrace | None:
        module, inputs = _trace_afresh(frame)
        graph = DynamoGraph(module, is_users)
        inputs = [*inputs, *graph.attributes]
        if _break_of(module) != self._graph_break:
            raise CannotVerify(_CANNOT_RETRACE)
        return None if graph.text == old.text else FreshTrace(change, RegionCall(graph, inputs), inputs)


@dataclass
class _UsersFrame:
    """The call of the program's function, or of the part of it after a graph break, that a region belongs to."""

    code: types.CodeType
    globals: dict[str, Any]
    arguments: dict[str, Any]


def _calling_frame() -> _UsersFrame | None:
    """Return the frame that is calling a region. There is none if DDP has cut the function's graph into several."""
    from torch._dynamo.utils import orig_code_map

    frame: types.FrameType | None = sys._getframe(1)
    while frame and frame.f_code not in orig_code_map:
        if frame.f_code.co_filename.startswith("<eval_with_key>"):  # The region is a part of another graph.
            return None
        frame = frame.f_back
    if frame is None:
        return None
    code = orig_code_map[frame.f_code]
    stars = bool(code.co_flags & inspect.CO_VARARGS) + bool(code.co_flags & inspect.CO_VARKEYWORDS)
    names = [*code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + stars], *code.co_freevars]
    values = frame.f_locals
    arguments = {name: values[name] for name in names if name in values}
    # Before Python 3.13 this is a copy that the frame keeps, and it would keep the program's tensors alive.
    # A debugger writes it back, so it stays whole for one.
    if isinstance(values, dict) and sys.gettrace() is None and sys.getprofile() is None:
        values.clear()
    return _UsersFrame(code, frame.f_globals, arguments)


def _python_values(frame: _UsersFrame) -> dict[str, object]:
    """Collect, by their paths, the numbers, strings and functions that a frame can reach. No code of theirs is run."""
    found: dict[str, object] = {}
    seen = set()
    waiting = [*frame.arguments.items(), *_globals_of(frame.code, frame.globals)]
    for path, value in waiting:
        kind = type(value)
        if issubclass(kind, _PLAIN_VALUES):
            found[path] = value if value == value else "nan"
        elif id(value) not in seen and len(waiting) < _MOST_VALUES and not issubclass(kind, torch.Tensor):
            seen.add(id(value))
            if kind is types.FunctionType:
                found[path] = value.__code__
            elif issubclass(kind, _KNOWN_BY_NAME):
                found[path] = type.__repr__(value) if issubclass(kind, type) else value.__name__
            for step, member in itertools.islice(_members(value), _MOST_MEMBERS):
                waiting.append((path + step, member))
    return found


def _globals_of(code: types.CodeType, namespace: dict[str, Any]) -> list[tuple[str, Any]]:
    return [(name, namespace[name]) for name in code.co_names if name in namespace]


def _members(value: Any) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    if issubclass(kind, (list, tuple)):
        iterate = list.__iter__ if issubclass(kind, list) else tuple.__iter__
        yield from ((f"[{place}]", member) for place, member in enumerate(iterate(value)))
    elif issubclass(kind, dict):
        yield from ((f"[{key!r}]", member) for key, member in list(dict.items(value)) if isinstance(key, _PLAIN_VALUES))
    elif kind in (set, frozenset):
        yield from ((f"{{{member!r}}}", True) for member in value if isinstance(member, _PLAIN_VALUES))
    elif kind is functools.partial:
        yield from [(".func", value.func), (".args", value.args), (".keywords", value.keywords)]
    elif kind is types.MethodType:
        yield from [(".__func__", value.__func__), (".__self__", value.__self__)]
    elif kind is types.FunctionType:
        yield from _members_of_function(value)
    elif not issubclass(kind, (types.ModuleType, logging.Logger)) and not _is_torchs_class(value):
        try:
            attributes = (type if issubclass(kind, type) else object).__getattribute__(value, "__dict__")
        except AttributeError:
            return
        for name, member in list(attributes.items()):
            if not name.startswith("__") and "_hook" not in name:
                yield f".{name}", member
        if not issubclass(kind, type):
            yield ".__class__", kind


def _members_of_function(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    yield ".__defaults__", function.__defaults__
    yield ".__kwdefaults__", function.__kwdefaults__
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        try:
            yield f".<closure>.{name}", cell.cell_contents
        except ValueError:  # It is not set yet.
            continue
    if "-packages/" not in function.__code__.co_filename:
        for name, member in _globals_of(function.__code__, function.__globals__):
            yield f".<globals>.{name}", member


def _is_torchs_class(value: Any) -> bool:
    return issubclass(type(value), type) and str(value.__module__).partition(".")[0] in ("torch", "builtins")


def _describe_change(before: dict[str, object], now: dict[str, object]) -> str | None:
    """Name the first few values that differ. Their texts are left out, since they may be private."""
    changes = []
    for path in [*now, *(path for path in before if path not in now)]:
        old, new = before.get(path, _Traced), now.get(path, _Traced)
        if type(old) is not type(new) or old != new:
            are_numbers = isinstance(old, (int, float)) and isinstance(new, (int, float))
            changes.append(f"{path} (from {old} to {new})" if are_numbers else path)
    return ", ".join(changes[:3]) or None


def _break_of(module: Any) -> object:
    """Return where a graph ends. Two graphs of a function can be compared only if that is the same."""
    reason = getattr(module, "compile_subgraph_reason", None)
    if reason is None or not reason.graph_break:
        return None
    return [(frame.filename, frame.lineno) for frame in reason.user_stack]


class _Traced(BaseException):
    """Carries the graph out of Dynamo, which would wrap or swallow an ordinary exception."""


def _trace_afresh(frame: _UsersFrame) -> tuple[Any, list[Any]]:
    """Return the graph that Dynamo captures from a frame now, and its inputs. Dynamo's caches stay as they were.

    This uses Dynamo's private `convert_frame_assert`.
    """
    from torch._dynamo import config, convert_frame
    from torch._dynamo.hooks import Hooks

    def backend(module: Any, inputs: list[Any]) -> None:
        placeholders = [node for node in module.graph.nodes if node.op == "placeholder"]
        if any("random_value" in node.name for node in placeholders):
            raise _Traced(None)  # It would be another draw than the program's.
        raise _Traced((module, list(inputs)))

    # Under another name, Dynamo learns nothing about the program's function, such as which sizes to make dynamic.
    code = frame.code.replace(co_name=f"{frame.code.co_name}_again_{next(_trace_numbers)}")
    builtins = frame.globals.get("__builtins__", {})
    stand_in = types.SimpleNamespace(
        f_code=code,
        f_globals=frame.globals,
        f_locals=dict(frame.arguments),
        f_builtins=builtins if isinstance(builtins, dict) else vars(builtins),
        closure=tuple(types.CellType(frame.arguments[name]) for name in code.co_freevars),
        f_lasti=0,
        f_lineno=code.co_firstlineno,
    )
    static = config.patch(assume_static_by_default=True, automatic_dynamic_shapes=False, specialize_float=True)
    logging.disable(max(logging.WARNING, before := logging.root.manager.disable))
    try:
        with convert_frame.compile_lock, static:
            convert_frame.convert_frame_assert(backend, one_graph=False)(stand_in, None, Hooks(), {})
    except _Traced as traced:
        if traced.args[0]:
            module, inputs = traced.args[0]
            return module, [value.node.hint if isinstance(value, torch.SymInt) else value for value in inputs]
    finally:
        logging.disable(before)
    raise CannotVerify(_CANNOT_RETRACE)
