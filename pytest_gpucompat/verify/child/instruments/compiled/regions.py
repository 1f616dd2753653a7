"""Watch each region that Dynamo compiles, in its calls and in the program's own backward pass through them.

A region is a graph that Dynamo captured, and what a backend made of it.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from dataclasses import replace
from typing import Any, Callable, Dict, Iterator, Optional, Sequence

import torch
from torch import Tensor

from ....compiled.comparing import RegionVerdict, WrongForm
from ....compiled.cures import Cure
from ....compiled.dynamo_graphs import DynamoGraph
from ....compiled.region_calls import BackwardWiring, RegionCall, find_backward, gradient_edges
from ....compiled.scripts import CompileSettings
from ....events import Repro
from ....operators.trials import PROVED_NOTHING
from ....records.calls import Site
from ....user_files import is_users
from ...cuda_state import pending_error
from ...errors import raised_event
from ...patches.compiler import hidden_from_dynamo
from ...recorder import Recorder, active_recorders
from . import checks, faults
from .checks import RegionCheck, Work, WorkByRecorder, this_thread
from .nan_watch import NanWatch
from .stale_guards import FreshTrace, GuardWatch

_HOMES_OF_EAGER_BACKENDS = ("torch._dynamo.backends.debugging", "torch._higher_order_ops", "torch.nn.attention")
_RESUMED = "torch_dynamo_resume_in_"
# Of the calls whose copies are larger than this, only the latest waits for its backward pass.
_MOST_WAITING_BYTES = 16 << 20

# An autograd node's gradients, by their place among its own
_Gradients = Dict[int, Optional[Tensor]]
# Takes the check, the gradients that came in, and those that went out
_BackwardJudge = Callable[[RegionCheck, Dict[int, Tensor], _Gradients], None]


def compile_region(backend: Any, module: Any, compile_it: Callable[[], Any]) -> Any:
    """Have the backend compile a graph, and return its code inside a `Region`."""
    region = checks.attempt(lambda: _new_region(backend, module))
    hits = _cache_hits()
    compiled = compile_it()
    if not isinstance(region, Region) or not callable(compiled):
        return compiled
    if _cache_hits() > hits:
        region.note_cache_hit(compiled)

    def run_region(*args: Any) -> Any:
        __tracebackhide__ = True
        return region.run(compiled, args) if checks.is_watched() else compiled(*args)

    # Dynamo would follow its own attributes to the function inside.
    for name, value in getattr(compiled, "__dict__", {}).items():
        if not name.startswith(("_torchdynamo", "__")) and not isinstance(compiled, torch.nn.Module):
            setattr(run_region, name, value)
    return run_region


class Region:
    """One region, from its compilation until Dynamo drops it. `run` stands in for each of its calls."""

    def __init__(self, backend: Any, module: Any, graph: DynamoGraph) -> None:
        self.name = f"torch.compile({_function_name()})"
        self._graph = graph
        options = getattr(backend, "config", {})
        function = "inductor" if backend.compiler_name == "inductor" else backend.compiler_fn
        self._settings = CompileSettings(backend.compiler_name, function, options, is_dynamic=False)
        self._guards = GuardWatch(module)
        self._forward, self._backward = WorkByRecorder(), WorkByRecorder()
        self._number_places: list[int] | None = None
        self._float_places: list[int] = []
        # The places of the inputs that needed gradients in its first call
        self._first_tracked: tuple[int, ...] = ()
        self._nan_watch: NanWatch | None = None
        self._large_backward: weakref.ref[_AwaitedBackward] | None = None

    def note_cache_hit(self, compiled: Callable[..., Any]) -> None:
        # Code that holds tensors of its own, such as an optimizer's state, would change the program's.
        if not self._graph.attributes:
            region = weakref.proxy(self)
            self._settings = replace(self._settings, cached_code=lambda *args: region.run(compiled, args))

    def run(self, compiled: Callable[..., Any], args: Sequence[Any]) -> Any:
        __tracebackhide__ = True
        compiled = functools.partial(compiled, *args)
        args = [*args, *self._graph.attributes]
        if this_thread.trial_verdicts is not None:
            return self._run_and_judge(compiled, args, {}, None)
        plan = checks.attempt(lambda: self._plan(args))
        if isinstance(plan, RegionVerdict):
            return compiled()
        works, is_due, fresh = plan
        if is_due or fresh:
            outputs = self._run_and_judge(compiled, args, works, fresh)
        else:
            with self._running(None):
                outputs = compiled()
        if self._nan_watch:
            self._nan_watch.hold(args, outputs)
        return outputs

    def _plan(self, args: Sequence[Any]) -> tuple[dict[Recorder, Work], bool, FreshTrace | None]:
        """Tell whether this call is due, and trace the function again if a Python value or a size is new."""
        tracked = tuple([place for place, value in enumerate(args) if getattr(value, "requires_grad", False)])
        if self._number_places is None:
            self._first_tracked = tracked
            self._number_places = checks.places_of_numbers(args)
            self._float_places = [place for place in self._number_places if self._graph.is_python_float(place)]
            self._settings = replace(self._settings, is_dynamic=bool(self._number_places))
        works = self._forward.get(self.name, args, self._settings.uses_cuda_graphs)
        is_due = checks.is_due(works, (*checks.numbers_at(args, self._number_places), tracked))
        if is_due and self._float_places:
            floats = checks.numbers_at(args, self._float_places)
            faults.remember_floats(self._graph.text, dict(zip(self._float_places, floats)))
        if not checks.wanted(works) or self._graph.refusal:
            return works, is_due, None
        fresh = checks.attempt(lambda: self._guards.look(self._graph, works))
        if is_due and fresh is None:
            sizes = tuple(value for value in args if isinstance(value, int))
            fresh = checks.attempt(lambda: self._guards.look_at_sizes(self._graph, sizes, works))
        return works, is_due, fresh if isinstance(fresh, FreshTrace) else None

    @contextlib.contextmanager
    def _running(self, check: RegionCheck | None) -> Iterator[None]:
        before = this_thread.region, this_thread.check
        this_thread.region, this_thread.check = self, check
        try:
            yield
        finally:
            this_thread.region, this_thread.check = before

    def _run_and_judge(
        self, compiled: Callable[..., Any], args: Sequence[Any], works: dict[Recorder, Work], fresh: FreshTrace | None
    ) -> Any:
        __tracebackhide__ = True
        with checks.own_work(works):
            call = checks.attempt(lambda: RegionCall(self._graph, args))
            edges = gradient_edges(args)
            was_sound = not any(pending_error(work.device) for work in works.values())
        check = RegionCheck(is_backward=False)
        with self._running(check):
            outputs = compiled()
        with contextlib.suppress(Exception), checks.own_work(works):  # No trouble of ours may reach the program.
            if was_sound and _report_kernel_error(works):
                return outputs
            if isinstance(call, RegionCall):
                call.custom_calls, call.masks = check.custom_calls, check.masks
            verdict = _judge(call, check, lambda call: call.judge_outputs(args, outputs))
            if not self._conclude(check, call, verdict, works, works):
                return outputs
            if fresh:
                self._judge_guards(fresh, check, outputs, works)
            # Compiled autograd would trace our hooks.
            is_traced = getattr(torch._dynamo.config, "compiled_autograd", False)
            node, wiring = (not is_traced and find_backward(args, edges, outputs)) or (None, None)
            if wiring:
                self._await_backward(call, node, wiring, works)
            # A CUDA graph counts on its outputs being freed, so nothing may hold them.
            if isinstance(call, RegionCall) and works and not self._settings.uses_cuda_graphs:
                self._nan_watch = NanWatch(self.name, call, wiring)
        return outputs

    def _judge_guards(self, fresh: FreshTrace, check: RegionCheck, outputs: Any, works: dict[Recorder, Work]) -> None:
        fresh.call.custom_calls, fresh.call.masks = check.custom_calls, check.masks
        verdict = checks.judge_apart(lambda: fresh.judge(outputs))
        if verdict.is_wrong:
            for graph_works in check.graph_works or [works]:
                checks.report(graph_works, verdict)
            is_verified = faults.is_right_afresh(fresh.call, self._settings)
            cure = faults.stale_guard(fresh.change, is_verified) if fresh.change else faults.dynamic_sizes(is_verified)
            _report_fault(works, works, verdict, cure, None)

    def _await_backward(
        self, call: RegionCall | RegionVerdict, node: Any, wiring: BackwardWiring, works: dict[Recorder, Work]
    ) -> None:
        awaited = _AwaitedBackward(self, node, functools.partial(self._judge_backward, call, wiring, works))
        if isinstance(call, RegionCall) and call.snapshot.nbytes > _MOST_WAITING_BYTES:
            earlier = self._large_backward and self._large_backward()
            if earlier:
                earlier.cancel()
            self._large_backward = weakref.ref(awaited)

    def _judge_backward(
        self,
        call: RegionCall | RegionVerdict,
        wiring: BackwardWiring,
        forward_works: dict[Recorder, Work],
        check: RegionCheck,
        incoming: dict[int, Tensor],
        gradients: _Gradients,
    ) -> None:
        # The verification in which the forward pass ran may be over.
        forward_works = {recorder: work for recorder, work in forward_works.items() if recorder in active_recorders}
        works = self._backward.get(self.name, list(incoming.values())) if this_thread.trial_verdicts is None else {}
        with checks.own_work(forward_works):
            if isinstance(call, RegionCall):
                call.custom_calls = call.custom_calls + check.custom_calls
            verdict = _judge(call, check, lambda call: call.judge_gradients(wiring, incoming, gradients))
            # Only the program's own code may draw in a backward pass, as for stochastic rounding.
            has_own_code = self._graph.has_subgraphs or self._graph.has_custom_calls
            if check.draws_numbers and isinstance(call, RegionCall) and not has_own_code:
                verdict = WrongForm(faults.DRAWS_AGAIN).verdict
            self._conclude(check, call, verdict, works, forward_works)

    def _conclude(
        self,
        check: RegionCheck,
        call: RegionCall | RegionVerdict,
        verdict: RegionVerdict,
        works: dict[Recorder, Work],
        forward_works: dict[Recorder, Work],
    ) -> bool:
        """Report one direction of a call, from the verdicts of both references. Return False if it is wrong."""
        verdicts = [*check.graph_verdicts, verdict]
        # That of the generated code goes first, since it knows the first wrong node.
        wrong = next((found for found in verdicts if found.is_wrong), None)
        if this_thread.trial_verdicts is not None:
            this_thread.trial_verdicts += verdicts
            return wrong is None
        overall = wrong or next((found for found in reversed(verdicts) if found.is_right), verdict)
        for graph_works in check.graph_works or [works]:
            checks.report(graph_works, overall)
        if wrong:
            is_generated = wrong is not verdict
            cure, repro = self._explain(call, wrong, is_generated, check.is_backward)
            site = self._graph.users_site(wrong.site) if is_generated else wrong.site
            _report_fault(works, forward_works, replace(wrong, site=site), cure, repro)
            return False

        reason = checks.reason_of(verdict)
        for recorder, work in forward_works.items():
            if reason == PROVED_NOTHING:
                work.schedule.try_again()
            elif reason and overall.is_right:
                part = f"{self.name}{', backward' if check.is_backward else ''}, before Inductor"
                recorder.report_unseen(part, f"only its generated code was compared: {reason}")
            if verdict.warning:
                recorder.report_fault(faults.shared_outputs(work.record, verdict.warning))
        return True

    def _explain(
        self, call: RegionCall | RegionVerdict, wrong: RegionVerdict, is_generated: bool, is_backward: bool
    ) -> tuple[Cure, Repro | None]:
        """Return the cure and the script for a wrong call. A weight that was unfrozen since shows a stale guard."""
        if wrong.difference == faults.DRAWS_AGAIN:
            return faults.recomputed_draw(), None
        if isinstance(call, RegionCall):
            unfrozen = [place for place in call.is_leaf if place not in self._first_tracked]
            if unfrozen:
                change = f"requires_grad of {self._graph.input_name(unfrozen[0])}"
                is_verified = faults.is_right_afresh(call, self._settings, is_backward)
                return faults.stale_guard(change, is_verified), None
        return faults.explain(call, wrong, self._settings, self._float_places, is_generated, is_backward)


class _AwaitedBackward:
    """Looks on while the program's own backward pass goes through a compiled call. The hooks change no gradient.

    That pass may never come. The call's autograd node keeps this alive. It is judged at most once. After that, or after
    `cancel`, nothing is kept of the call.
    """

    def __init__(self, region: Any, node: Any, judge: _BackwardJudge) -> None:
        self._region = region
        self._judge: _BackwardJudge | None = judge
        self._following = [following for following, _ in node.next_functions]
        self._check: RegionCheck | None = None
        self._incoming: dict[int, Tensor] = {}
        node.register_prehook(hidden_from_dynamo(self._before))
        node.register_hook(hidden_from_dynamo(self._after))

    def cancel(self) -> None:
        self._judge = self._check = None
        self._incoming = {}

    def _before(self, gradients: Sequence[Tensor | None]) -> None:
        if self._judge is None or not checks.is_watched():
            return
        self._check = this_thread.check = RegionCheck(is_backward=True)
        this_thread.region = self._region
        with contextlib.suppress(Exception), checks.own_work({}):  # No trouble of ours may reach the program.
            for position, gradient in enumerate(gradients):
                if gradient is not None:
                    self._incoming[position] = gradient.detach().clone()

    def _after(self, gradients: Sequence[Tensor | None], _: object) -> None:
        judge, check, incoming = self._judge, self._check, self._incoming
        if check is None:
            return
        self.cancel()
        this_thread.region = this_thread.check = None
        with contextlib.suppress(Exception):
            given: _Gradients = {}
            for position, (gradient, following) in enumerate(zip(gradients, self._following)):
                if following is not None and (gradient is not None or _will_run(following)):
                    given[position] = gradient
            if judge:
                judge(check, incoming, given)


def _will_run(node: Any) -> bool:
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # It is a leaf's, and `autograd.grad` is running.
        return False


def _new_region(backend: Any, module: Any) -> Region | None:
    # Code that is to be saved must stay an object of torch's.
    if getattr(torch._dynamo.config, "caching_precompile", False) or backend.compiler_name == "aotinductor":
        return None
    if getattr(torch._functorch.config, "bundled_autograd_cache", False):
        return None
    if getattr(torch.compiler, "is_exporting", bool)():
        return None
    graph = DynamoGraph(module, is_users)
    home = getattr(getattr(backend, "compiler_fn", None), "__module__", "") or ""
    is_eager = home.startswith(_HOMES_OF_EAGER_BACKENDS) and not backend.compiler_name.startswith("aot")
    # That is how torch runs flex attention and cond without compiling them.
    if is_eager and graph.has_subgraphs:
        return None
    return Region(backend, module, graph)


def _cache_hits() -> int:
    counters = torch._dynamo.utils.counters
    # Indexing would add to them.
    autograd, inductor = counters.get("aot_autograd", {}), counters.get("inductor", {})
    return int(autograd.get("autograd_cache_hit", 0) + inductor.get("fxgraph_cache_hit", 0))


def _function_name() -> str:
    """Name the program's function or module that Dynamo is compiling, through wrappers and graph breaks."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    if this_thread.trial_verdicts is not None:
        return "a trial"
    tracer = InstructionTranslator.current_tx()
    name = getattr(tracer.f_code, "co_qualname", tracer.f_code.co_name).rpartition("<locals>.")[2]
    while name.startswith(_RESUMED):
        name = name[len(_RESUMED) :].rpartition("_at_")[0]
    if name in ("inner", "wrapper", "forward"):
        inner = tracer.f_locals.get("self", tracer.f_locals.get("fn"))
        if isinstance(inner, torch.nn.Module):
            return f"{type(inner).__name__}.forward"
        return str(getattr(inner, "__name__", name))
    return name


def _judge(
    call: RegionCall | RegionVerdict, check: RegionCheck, judge: Callable[[RegionCall], RegionVerdict]
) -> RegionVerdict:
    """Hold a call to Dynamo's graph. For `--record`, its eager operators replace Inductor's decomposed ones."""
    verdict = call
    if isinstance(call, RegionCall):
        call.records = [] if checks.is_recording() else None
        verdict = checks.judge_apart(functools.partial(judge, call))
        if call.records and verdict.is_right and len(check.graph_operators) == 1:
            sites = {node: Site(module=call.graph.site_of(node).module) for node, _ in call.records}
            check.graph_operators[0][:] = [replace(record, site=sites[node]) for node, record in call.records]
    if checks.is_recording():
        for operators in check.graph_operators:
            checks.add_to_workload(operators)
    assert isinstance(verdict, RegionVerdict)
    return verdict


def _report_kernel_error(works: dict[Recorder, Work]) -> bool:
    """Wait for a region's kernels, and report the error of one, such as an illegal address. Tell if there was any."""
    has_failed = False
    for recorder, work in works.items():
        error = pending_error(work.device)
        if error:
            has_failed = True
            recorder.directory.send(raised_event(recorder.located(work.record), error))
    return has_failed


def _report_fault(
    works: dict[Recorder, Work],
    forward_works: dict[Recorder, Work],
    verdict: RegionVerdict,
    cure: Cure,
    repro: Repro | None,
) -> None:
    for work in forward_works.values():
        work.schedule.stop()
    for recorder, work in checks.wanted(works).items():
        recorder.report_fault(faults.wrong_result(recorder.located(work.record), verdict, cure, repro))
