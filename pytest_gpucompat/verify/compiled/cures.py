"""Find the stage of the compiler that is at fault, and the narrowest setting under which a region comes out right.

The region is compiled again and again, and is judged each time as the program's own call was. Inductor's tables are
changed only for the length of one trial, and no trial with a change reads or writes the compiler's caches.
"""

from __future__ import annotations

import contextlib
import itertools
import time
from dataclasses import dataclass, field
from typing import Any, Callable, ContextManager, Iterator, Mapping, Sequence, TypeVar

import torch

from ..operators.calls import tensors_in
from .comparing import RegionVerdict
from .region_calls import RegionCall
from .scripts import CompileSettings, RegionFunction

T = TypeVar("T")

# No trial begins that is expected to end later than this.
SECONDS_FOR_TRIALS = 60.0

NO_COMPILER = "Take torch.compile off this function, or decorate it with torch.compiler.disable."

_GENERATED_CODE = "Inductor's generated code"
_PASS = "one of Inductor's passes"
# By setting, the value that switches an optimisation off and the stage that it belongs to. The narrowest come first.
_SWITCHES: dict[str, tuple[object, str]] = {
    "pre_grad_custom_pass": (None, "a custom pass"),
    "joint_custom_pre_pass": (None, "a custom pass"),
    "joint_custom_post_pass": (None, "a custom pass"),
    "post_grad_custom_pre_pass": (None, "a custom pass"),
    "post_grad_custom_post_pass": (None, "a custom pass"),
    "triton.mix_order_reduction": (False, _GENERATED_CODE),
    "epilogue_fusion": (False, _GENERATED_CODE),
    "max_autotune": (False, _GENERATED_CODE),
    "combo_kernels": (False, _GENERATED_CODE),
    "split_reductions": (False, _GENERATED_CODE),
    "loop_ordering_after_fusion": (False, _GENERATED_CODE),
    "inplace_buffers": (False, _GENERATED_CODE),
    "allow_buffer_reuse": (False, _GENERATED_CODE),
    "comprehensive_padding": (False, _GENERATED_CODE),
    "layout_optimization": (False, _GENERATED_CODE),
    "triton.persistent_reductions": (False, _GENERATED_CODE),
    "reorder_for_locality": (False, _PASS),
    "joint_graph_constant_folding": (False, _PASS),
    "pattern_matcher": (False, _PASS),
    "max_fusion_size": (1, _GENERATED_CODE),
    "use_pre_grad_passes": (False, _PASS),
    "use_joint_graph_passes": (False, _PASS),
    "use_post_grad_passes": (False, _PASS),
}
# These come last, since they have the C++ compiler build its headers again.
_CPU_SWITCHES: dict[str, tuple[object, str]] = {"cpp.simdlen": (1, _GENERATED_CODE)}
_CLEAR_THE_CACHE = "Then run once with a new, empty TORCHINDUCTOR_CACHE_DIR, since the old one holds the wrong code."
_THE_CACHE = "the compiler's cache, which gave the code of another graph"
_RIGHT_ALONE = "it was right when compiled on its own: the fault comes and goes, or needs the rest"
_NO_CACHES = "Set TORCHINDUCTOR_FX_GRAPH_CACHE=0 and TORCHINDUCTOR_AUTOGRAD_CACHE=0."
_NO_AUTOCAST = (
    "Before compiling, run `import torch._functorch.config; torch._functorch.config.backward_pass_autocast = 'off'`."
)
_THE_CAPTURE = "Dynamo, which drops the gradient of an autograd.Function that writes to its result in place"
_CLONE_THE_RESULT = "In that function's forward, return a clone of the result."
_THE_WIRING = "Dynamo, which keeps only one gradient of a tensor that an autograd.Function is given twice"
_GIVE_A_VIEW = "Give that function `x.view_as(x)` in each further place of such a tensor `x`."
_titles = itertools.count()


@dataclass
class Cure:
    stage: str | None
    fix: str
    # The region was run with this fix on the same inputs, and came out right.
    is_verified: bool = False
    evidence: list[str] = field(default_factory=list)
    # False if the region is right on its own, so that a script of it would show nothing
    can_be_reproduced: bool = True


class _SearchOutOfTime(Exception):
    pass


class CureSearch:
    """The trials for one wrong call. Make it and call `find`, in a thread of its own.

    `collecting` gives a list, to which the verdicts on all compiled code that runs inside are added. `earlier` has
    the Python floats of earlier calls, by place.
    """

    def __init__(
        self,
        function: RegionFunction,
        call: RegionCall,
        settings: CompileSettings,
        earlier: Sequence[Mapping[int, float]],
        collecting: Callable[[], ContextManager[list[RegionVerdict]]],
        is_backward: bool,
    ) -> None:
        self._function = function
        self._call = call
        self._settings = settings
        self._earlier = earlier
        self._collecting = collecting
        self._is_backward = is_backward
        self._deadline = time.monotonic() + SECONDS_FOR_TRIALS
        self._longest_trial = 0.0
        # Dynamo cannot trace all of its own nodes again. The backend then gets the graph directly.
        self._is_traced_again = not (call.graph.has_subgraphs or call.graph.has_launches)
        # The best that is known so far, for when time runs out
        self._best = Cure(None, NO_COMPILER)

    def find(self, verdict: RegionVerdict, is_in_generated_code: bool) -> Cure:
        try:
            return self._search(verdict, is_in_generated_code)
        except (AssertionError, AttributeError, ImportError, TypeError):  # This torch has other tables.
            return self._best
        except _SearchOutOfTime:
            self._best.evidence.append(f"the search for a narrower fix was ended after {SECONDS_FOR_TRIALS:.0f} s")
            return self._best

    def is_right_afresh(self) -> bool:
        """Tell whether the region is right when it is compiled anew, with no change."""
        return bool(self._trial(with_caches=True))

    def _search(self, verdict: RegionVerdict, is_in_generated_code: bool) -> Cure:
        settings = self._settings
        if is_in_generated_code:
            # This trial comes first, since one with Inductor may use up all the time.
            self._best = Cure("Inductor", _with("backend='aot_eager'"))
            self._best.is_verified = bool(self._first_trial(backend="aot_eager"))
        is_right = self._first_trial(with_caches=True)
        if is_right is None:
            self._best.evidence.append("the region could not be compiled on its own, so no narrower fix was tried")
            return self._best
        if is_right:
            alone = self._when_right_alone()
            # A trial's graph has other names than the program's, so it has not found the same entry of the cache.
            return self._blame_the_cache(alone) if settings.cached_code else alone
        if settings.name != "inductor":
            if settings.name != "aot_eager" and self._trial(backend="aot_eager"):
                return Cure(f"the backend {settings.name}", _with("backend='aot_eager'"), True)
            return self._without_aot_autograd()

        if not is_in_generated_code:
            if not self._trial(backend="aot_eager"):
                return self._without_aot_autograd()
            self._best = Cure(None, _with("backend='aot_eager'"), True)
        if self._trial():
            return Cure(_THE_CACHE, _NO_CACHES, True)
        if not is_in_generated_code and self._trial(backend="aot_eager_decomp_partition") is False:
            self._best.stage = "a decomposition, or the partition into forward and backward"
            return self._without_decompositions() or self._best
        self._best.stage = "Inductor"
        cure = self._with_switches(_SWITCHES) or self._with_eager_kernels(verdict.operators)
        if cure is None and any(tensor.is_cpu and tensor.dim() for tensor in tensors_in(self._call.snapshot.restore())):
            cure = self._with_switches(_CPU_SWITCHES)
        return cure or self._best

    def _first_trial(self, backend: str | None = None, with_caches: bool = False) -> bool | None:
        """Make a trial. If Dynamo cannot trace the region again, this one and all later ones do without."""
        is_right = self._trial(backend, with_caches=with_caches)
        if is_right is None and self._is_traced_again:
            self._is_traced_again = False
            is_right = self._trial(backend, with_caches=with_caches)
        return is_right

    def _when_right_alone(self) -> Cure:
        """Explain a region that is right when it is compiled afresh for the same inputs."""
        settings = self._settings
        if settings.uses_cuda_graphs:
            return Cure("the CUDA graph", _with("options={'triton.cudagraphs': False}, in place of its mode"), True)
        if settings.is_dynamic and self._trial(is_dynamic=False):
            return Cure("the guards, which let code for other sizes or numbers run", _with("dynamic=False"), True)
        return Cure(None, self._best.fix, evidence=[_RIGHT_ALONE])

    def _blame_the_cache(self, other: Cure) -> Cure:
        """Explain cached code that is right when it is compiled afresh. `other` is what else could explain that."""
        evidence = ["its code came from the cache, and it was right when compiled afresh"]
        if other.stage:
            stage = f"{_THE_CACHE}; or else {other.stage}"
            return Cure(stage, f"{_NO_CACHES} {other.fix}", other.is_verified, evidence)
        if self._trial(code=self._settings.cached_code) is not False:
            return other
        return Cure(_THE_CACHE, _NO_CACHES, bool(self._trial()), evidence, can_be_reproduced=False)

    def _without_aot_autograd(self) -> Cure:
        """Explain a region that is wrong even without Inductor."""
        if self._settings.is_dynamic and self._trial(is_dynamic=False):
            return Cure("AOTAutograd, with dynamic sizes or numbers", _with("dynamic=False"), True)
        if self._is_backward and self._call.state.autocast:
            with _backward_without_autocast():
                if self._trial():
                    return Cure("AOTAutograd, which keeps autocast on in the backward pass", _NO_AUTOCAST, True)
        mended = self._call.graph.new_mended_module()
        if mended is not None and self._trial(module=mended):
            if self._call.graph.drops_gradients:
                return Cure(_THE_WIRING, _GIVE_A_VIEW)
            return Cure(_THE_CAPTURE, _CLONE_THE_RESULT)
        if self._trial(backend="eager"):
            return Cure("AOTAutograd", _with("backend='eager'"), True)
        return self._best

    def _without_decompositions(self) -> Cure | None:
        from torch._inductor.decomposition import decompositions

        def cures(overloads: Sequence[Any], backend: str = "aot_eager_decomp_partition") -> bool:
            with _undecomposed(overloads):
                return bool(self._trial(backend=backend))

        found = _narrowest([overload for overload in self._call.callers if overload in decompositions], cures)
        if not found:
            return None
        self._best.stage = f"the decomposition of {', '.join(map(str, found))}"
        graph, node = self._call.graph, self._call.callers[found[0]]
        if graph.site_of(node).source:
            self._best.evidence.append(f"{graph.title_of(node)} calls it, at {graph.site_of(node).source}")
        if not cures(found, "inductor"):
            return None
        lines = [f"torch._inductor.decomposition.decompositions.pop(torch.ops.{overload})" for overload in found]
        fix = f"Before compiling, run `import torch._inductor.decomposition; {'; '.join(lines)}`. {_CLEAR_THE_CACHE}"
        return Cure(self._best.stage, fix, True, self._best.evidence)

    def _with_switches(self, switches: Mapping[str, tuple[object, str]]) -> Cure | None:
        from torch._inductor import config

        current = {name: self._settings.options.get(name, _setting(config, name)) for name in switches}
        names = [name for name, (off, _) in switches.items() if current[name] not in (off, NotImplemented)]

        def cures(chosen: Sequence[str]) -> bool:
            options = {name: switches[name][0] for name in chosen}
            if not self._trial(options=options):
                return False
            lines = "; ".join(f"torch._inductor.config.{name} = {value}" for name, value in options.items())
            fix = f"Before compiling, run `import torch._inductor.config; {lines}`."
            if set(chosen) & set(self._settings.options):
                fix = _with(f"options={ {**self._settings.options, **options} }")
            self._best = Cure(switches[chosen[0]][1] if len(chosen) == 1 else "Inductor", fix, True)
            return True

        return self._best if _narrowest(names, cures) else None

    def _with_eager_kernels(self, operators: Sequence[Any]) -> Cure | None:
        def cures(overloads: Sequence[Any]) -> bool:
            with _not_generated(overloads):
                if not self._trial():
                    return False
            lines = [f"make_fallback(torch.ops.{name}, warn=False, override_decomp=True)" for name in overloads]
            code = "; ".join(["from torch._inductor.lowering import make_fallback", *lines])
            fix = f"Before compiling, run `{code}`. {_CLEAR_THE_CACHE}"
            self._best = Cure(f"{_GENERATED_CODE} for {', '.join(map(str, overloads))}", fix, True)
            return True

        from torch._inductor.lowering import fallbacks

        overloads = []
        for overload in dict.fromkeys(operators):
            if overload.namespace == "aten" and overload not in fallbacks and not overload.is_view:
                overloads.append(overload)
        if overloads and (cures(overloads[:1]) or (len(overloads) > 1 and _narrowest(overloads, cures))):
            return self._best
        return None

    def _trial(
        self,
        backend: str | None = None,
        options: Mapping[str, object] | None = None,
        is_dynamic: bool | None = None,
        with_caches: bool = False,
        code: Callable[..., Any] | None = None,
        module: Any = None,
    ) -> bool | None:
        """Compile the region or another `module` with a change, or take its `code`. Tell if it is known to be right."""
        started = time.monotonic()
        if started + self._longest_trial > self._deadline:
            raise _SearchOutOfTime
        settings = self._settings
        chosen = backend or settings.backend
        # CUDA graphs belong to the program's thread, and to its pool of memory.
        changes = {**settings.options, **(options or {}), "triton.cudagraphs": False}
        chosen = "aot_eager" if chosen != backend and settings.name == "cudagraphs" else chosen
        try:
            with self._collecting() as verdicts, _as_a_trial(changes, with_caches):
                if code:
                    self._run(code, None)
                else:
                    compiled = self._compile(chosen, settings.is_dynamic if is_dynamic is None else is_dynamic, module)
                    for floats in [*self._earlier, {}]:
                        self._run(compiled, floats if self._is_traced_again else None)
        except Exception:  # The compiler refuses this setting.
            return None
        finally:
            self._longest_trial = max(self._longest_trial, time.monotonic() - started)
        if any(verdict.is_wrong for verdict in verdicts):
            return False
        return True if any(verdict.is_right for verdict in verdicts) else None

    def _compile(self, backend: Any, is_dynamic: bool, module: Any) -> Any:
        graph = self._call.graph
        if self._is_traced_again:
            function = self._function.new_function(f"region {next(_titles)}")
            return torch.compile(function, backend=backend, dynamic=is_dynamic, fullgraph=True)
        if backend == "inductor":
            wrapper = torch._TorchCompileInductorWrapper(None, None, False)
        else:
            wrapper = torch._TorchCompileWrapper(backend, None, None, False)
        with self._call.state.applied():
            return wrapper(module or graph.new_module(), self._call.restored_inputs()[0])

    def _run(self, compiled: Any, floats: Mapping[int, float] | None) -> None:
        """Run code on copies of the inputs. A function that was traced again takes `floats`, in place of tensors."""
        inputs, leaves = self._call.restored_inputs()
        arguments = inputs
        if floats is not None:
            arguments = [floats.get(place, value) for place, value in enumerate(self._function.arguments(inputs))]
        with self._call.state.applied():
            outputs = compiled(*arguments)
        if not self._is_backward:
            return
        roots, seeds = [], []
        for place, output in enumerate(outputs):
            if isinstance(output, torch.Tensor) and output.requires_grad:
                # A fault may need the program's own gradient, such as one that a GradScaler has made large.
                seed = self._call.output_gradients.get(place)
                roots.append(output)
                seeds.append(torch.randn_like(output) if seed is None else seed.clone())
        torch.autograd.grad(roots, list(leaves.values()), seeds, allow_unused=True)


def _with(arguments: str) -> str:
    return f"Call torch.compile with {arguments}."


def _setting(config: Any, name: str) -> object:
    for part in name.split("."):
        config = getattr(config, part, NotImplemented)
    return config


def _narrowest(items: Sequence[T], cures: Callable[[Sequence[T]], bool]) -> Sequence[T] | None:
    """Return as few of the items as halving finds to cure, or None if all of them together do not."""
    if not items or not cures(items):
        return None
    proved = items
    while len(items) > 1:
        first = items[: len(items) // 2]
        if cures(first):
            proved = items = first
        else:
            items = items[len(first) :]
    return items if items is proved or cures(items) else proved


@contextlib.contextmanager
def _as_a_trial(options: Mapping[str, object], with_caches: bool) -> Iterator[None]:
    from torch._functorch import config as aot_config
    from torch._inductor import config

    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices))
        stack.enter_context(config.patch(dict(options)))
        if not with_caches:
            stack.enter_context(config.patch(fx_graph_cache=False, fx_graph_remote_cache=False))
            stack.enter_context(aot_config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False))
        yield


def _backward_without_autocast() -> ContextManager[Any]:
    from torch._functorch import config

    has_setting = hasattr(config, "backward_pass_autocast")  # From torch 2.8 on
    return config.patch(backward_pass_autocast="off") if has_setting else contextlib.nullcontext()


@contextlib.contextmanager
def _restoring(*tables: Any) -> Iterator[None]:
    copies = [table.copy() for table in tables]
    try:
        yield
    finally:
        for table, copy in zip(tables, copies):
            table.clear()
            table.update(copy)


@contextlib.contextmanager
def _undecomposed(overloads: Sequence[Any]) -> Iterator[None]:
    from torch._inductor import decomposition

    try:
        with _restoring(decomposition.decompositions), _not_generated([]):
            for overload in overloads:
                del decomposition.decompositions[overload]
            decomposition.fast_random_decomps.cache_clear()
            yield
    finally:
        decomposition.fast_random_decomps.cache_clear()


@contextlib.contextmanager
def _not_generated(overloads: Sequence[Any]) -> Iterator[None]:
    """Have Inductor call the eager kernels of some operators. It also adds to these tables by itself."""
    from torch._inductor import lowering

    tables = lowering.lowerings, lowering.fallbacks, lowering.needs_realized_inputs, lowering._maybe_layout_constraints
    with _restoring(*tables):
        for overload in overloads:
            lowering.make_fallback(overload, warn=False, override_decomp=True)
        yield
