"""Trace a region's function again, when a Python value has changed or when the region has dynamic sizes."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Any, Sequence

import torch

from ....compiled import retracing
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
        self._graph_break = retracing.break_of(module)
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
            recorder.report_unseen(f"the guards of {work.record.name}", retracing.CANNOT_RETRACE)
        return None

    def look_at_sizes(self, old: DynamoGraph, sizes: tuple[int, ...], works: dict[Recorder, Work]) -> FreshTrace | None:
        """Return the graph that Dynamo captures for just these sizes, since its arithmetic on sizes may be wrong."""
        has_had_enough = sizes in self._traced_sizes or len(self._traced_sizes) >= _STATIC_TRACINGS
        if not sizes or has_had_enough or len(old.nodes) > _MOST_NODES_FOR_STATIC_TRACING:
            return None
        self._traced_sizes.add(sizes)
        frame = retracing.calling_frame()
        fresh = self._attempt(None, frame, old, works) if frame else None
        return fresh if isinstance(fresh, FreshTrace) else None

    def _attempt(
        self, change: str | None, frame: retracing.UsersFrame, old: DynamoGraph, works: dict[Recorder, Work]
    ) -> FreshTrace | RegionVerdict | None:
        # Dynamo traces the program's torch function modes, such as a default device, only while they are enabled.
        with checks.own_work(works), torch._C._EnableTorchFunction():
            return checks.attempt(lambda: self._trace(change, frame, old))

    def _change(self, has_time: bool) -> tuple[str, retracing.UsersFrame] | None:
        """If the function is to be traced again now, say what has changed, and return its frame."""
        self._calls += 1
        started = time.monotonic()
        if self._calls > _FIRST_CALLS and started < self._next_look:
            return None
        if self._tracings >= (_MOST_TRACINGS if has_time else _FREE_TRACINGS):
            return None
        frame = retracing.calling_frame()
        if frame is None:
            self._tracings = _MOST_TRACINGS
            return None
        before, self._values = self._values, retracing.python_values(frame)
        self._next_look = started + (time.monotonic() - started) / _SHARE_OF_TIME
        change = None if before is None else retracing.describe_change(before, self._values)
        if change is None:
            return None
        self._tracings += 1
        return change, frame

    def _trace(self, change: str | None, frame: retracing.UsersFrame, old: DynamoGraph) -> FreshTrace | None:
        module, inputs = retracing.trace_afresh(frame)
        graph = DynamoGraph(module, is_users)
        inputs = [*inputs, *graph.attributes]
        if retracing.break_of(module) != self._graph_break:
            raise CannotVerify(retracing.CANNOT_RETRACE)
        return None if graph.text == old.text else FreshTrace(change, RegionCall(graph, inputs), inputs)
