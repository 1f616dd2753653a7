"""The instrument for torch.compile, which watches each graph of Inductor's generated code, forward and backward.

`regions` watches the regions that those graphs belong to. `verify.compiled` has the references that both use.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from typing import Any, Callable

from ....compiled import custom_calls
from ....compiled.comparing import RegionVerdict
from ....compiled.inductor_graphs import GraphCall, InductorGraph, dropout_masks
from ....operators.trials import PROVED_NOTHING
from ....records.calls import CallRecord
from ....records.live import current_settings
from ... import pace
from ...kept_gradients import GradientWatch
from ...patches import compiler, dispatch_mode
from ...recorder import Instrument, Recorder
from . import checks, faults
from .checks import RegionCheck, Work, WorkByRecorder, this_thread
from .regions import compile_region

_UNKNOWN_REGION = "torch.compile"
_COMPILED_EARLIER = "compiled before the verification began, so only its generated code was compared"

# By the id of torch's `CompiledFxGraph`, which cannot be hashed, and which must not be changed since it is pickled
_graphs: dict[int, _WatchedGraph] = {}


class CompiledCodeInstrument(Instrument):
    """Installs the patches. Regions outlive a verification, so they keep their own state for each recorder."""

    def start(self, undo: contextlib.ExitStack) -> None:
        compiler.install(compile_region, _run_graph)


def _run_graph(compiled: Any, inputs: Any, run: Callable[[], Any]) -> Any:
    """Stand in for each call of a graph of generated code."""
    __tracebackhide__ = True
    if not checks.is_watched():
        return run()
    if id(compiled) not in _graphs:
        watched = checks.attempt(lambda: _WatchedGraph(compiled, inputs))
        if isinstance(watched, RegionVerdict):
            return run()
        _graphs[id(compiled)] = watched
        weakref.finalize(compiled, _graphs.pop, id(compiled), None)
    return _graphs[id(compiled)].run(inputs, run)


class _WatchedGraph:
    """One graph of generated code, from its first call until torch drops it.

    It is compared whenever its region is. One without a known region follows a schedule of its own.
    """

    def __init__(self, compiled: Any, inputs: Any) -> None:
        self._graph = checks.attempt(lambda: InductorGraph(compiled))
        self._is_backward = bool(compiled.fx_kwargs.get("is_backward"))
        self._uses_cuda_graphs = getattr(compiled, "cudagraph_info", None) is not None
        self._number_places = checks.places_of_numbers(inputs)
        self._works = WorkByRecorder()
        self._gradients = GradientWatch()
        self._name = _UNKNOWN_REGION
        # For `--record`: the operators of the call that was compared last
        self._operators: list[CallRecord] = []

    def run(self, inputs: Any, run: Callable[[], Any]) -> Any:
        __tracebackhide__ = True
        if self._uses_cuda_graphs:
            run = functools.partial(_run_in_graph_pool, run)
        check = this_thread.check
        if check and check.is_backward != self._is_backward:
            check = None
        if this_thread.trial_verdicts is not None:
            return self._run_and_judge(inputs, run, {}, check) if check else run()
        if this_thread.region is not None:
            self._name = this_thread.region.name
        works = self._works.get(self._name, inputs, self._uses_cuda_graphs)
        for recorder, work in works.items():
            run = functools.partial(work.timer.run, run)
            recorder.heartbeat.count(work.device.index, work.padded_name)
            if self._uses_cuda_graphs:
                run = functools.partial(self._gradients.run, recorder, work.record, inputs, run)
        if check:
            check.graph_works.append(works)
            check.graph_operators.append(self._operators)
        is_due = check is not None
        if not is_due and self._name == _UNKNOWN_REGION:
            is_due = checks.is_due(works, checks.numbers_at(inputs, self._number_places))
        if not checks.is_recording():
            return self._run_and_judge(inputs, run, works, check) if is_due else run()

        # The operators are known only once a reference has run. In a check, the region adds them after its own.
        with checks.recorded_as([]):
            outputs = self._run_and_judge(inputs, run, works, check) if is_due else run()
        if not check:
            checks.add_to_workload(self._operators)
        return outputs

    def _run_and_judge(
        self, inputs: Any, run: Callable[[], Any], works: dict[Recorder, Work], check: RegionCheck | None
    ) -> Any:
        __tracebackhide__ = True
        graph = self._graph
        with checks.own_work(works):
            call: GraphCall | RegionVerdict = graph  # type: ignore[assignment]
            if isinstance(graph, InductorGraph):
                call = checks.attempt(lambda: GraphCall(graph, inputs, current_settings(), self._is_backward))
        if isinstance(call, RegionVerdict):
            outputs = run()
            self._conclude(call, works, check)
            return outputs

        # Copies of a custom call's tensors would end up in a CUDA graph's pool.
        is_recorded = call.graph.has_custom_calls and not self._uses_cuda_graphs
        with custom_calls.recording(call.custom_calls) if is_recorded else contextlib.nullcontext():
            outputs = run()
        with checks.own_work(works):
            call.records = [] if checks.is_recording() else None
            verdict = checks.judge_apart(lambda: call.judge(outputs))
            if call.records:
                self._operators[:] = [record for _, record in call.records]
            if check:
                check.custom_calls += call.custom_calls
                check.draws_numbers = check.draws_numbers or call.graph.draws_numbers
                with contextlib.suppress(Exception):  # Without masks, the region's dropout is only not compared.
                    check.masks = dropout_masks(call.graph, outputs)
            self._conclude(verdict, works, check)
        return outputs

    def _conclude(self, verdict: RegionVerdict, works: dict[Recorder, Work], check: RegionCheck | None) -> None:
        if check:
            check.graph_verdicts.append(verdict)
            return
        checks.report(works, verdict)
        for recorder, work in works.items():
            if not self._is_backward:
                recorder.report_unseen(f"{_UNKNOWN_REGION}, before Inductor", _COMPILED_EARLIER)
            if verdict.is_wrong:
                work.schedule.stop()
                record = recorder.located(work.record)
                recorder.report_fault(faults.wrong_result(record, verdict, faults.in_generated_code()))
            elif checks.reason_of(verdict) == PROVED_NOTHING:
                work.schedule.try_again()


def _run_in_graph_pool(run: Callable[[], Any]) -> Any:
    """Run code that Inductor puts into a CUDA graph. That fails if we keep any tensor of its pool alive."""
    __tracebackhide__ = True
    for release in dispatch_mode.memory_holders:
        release()
    checks.collect_garbage()
    with pace.paused():
        return run()
