"""Patches of torch.compile and Triton, which put the instruments around regions, generated code and launches.

`watch_torch_compile` is for torch 2.4 and later, and `watch_launches` for Triton 3.0 to 3.6.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from types import ModuleType
from typing import Any, Callable

import torch

from ...compiled.dynamo_graphs import DROPPED_GRADIENT
from .hooking import with_hook
from .imports import after_import

# Takes torch's wrapper of the backend, Dynamo's graph, and a function that compiles it. Returns what Dynamo is to call.
CompileRegion = Callable[[Any, Any, Callable[[], Any]], Any]
# Takes a `CompiledFxGraph`, its list of inputs, and a function that runs it. Returns the results.
RunGraph = Callable[[Any, Any, Callable[[], Any]], Any]
# Takes a Triton kernel, the arguments and keyword arguments of its `run`, and the function that launches with those.
LaunchObserver = Callable[[Any, Any, Any, Callable[..., object]], object]


class _LaunchState(threading.local):
    is_autotuning = False


launch_observers: list[LaunchObserver] = []
_thread = _LaunchState()


@functools.lru_cache(maxsize=None)
def watch_torch_compile(compile_region: CompileRegion, run_graph: RunGraph) -> None:
    """Patch torch.compile, once. The patches stay, so that code which one test compiles can be verified in the next.

    They wrap the `__call__` of the two classes through which `torch.compile` calls its backend (torch 2.4 and later),
    and Inductor's `CompiledFxGraph.__call__` (torch 2.6 and later). Where one is missing, that work stays unverified. A
    third patch looks on while Dynamo connects the gradients of an `autograd.Function` (torch 2.11; 2.13 needs none).
    """
    for name in ("_TorchCompileInductorWrapper", "_TorchCompileWrapper"):
        if hasattr(torch, name):
            _wrap_backend(getattr(torch, name), compile_region)
    after_import("torch._inductor.output_code", functools.partial(_wrap_generated_code, run_graph))
    after_import("torch._dynamo.variables.higher_order_ops", _mark_dropped_gradients)


def hidden_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep Dynamo from compiling our own code, as it would in a backward pass that a compiled function starts."""

    def call(*args: Any, **kwargs: Any) -> Any:  # torch sets an attribute on it, which a method would refuse.
        __tracebackhide__ = True
        return function(*args, **kwargs)

    return torch._disable_dynamo(call)


@functools.lru_cache(maxsize=None)
def watch_launches() -> None:
    """Patch Triton's `JITFunction.run` and `Autotuner._bench`, once. The patches do nothing without an observer."""
    after_import("triton.runtime.jit", _patch_triton_run)
    after_import("triton.runtime.autotuner", _patch_triton_autotuner)


def observed_launch(args: Any, kwargs: Any, usual: Callable[..., object]) -> object:
    """Launch a Triton kernel by way of the observers. The kernel is the first argument."""
    __tracebackhide__ = True
    kernel = args[0]
    launch: Callable[..., object] = functools.partial(usual, kernel)
    if not kwargs.get("warmup"):
        for observe in launch_observers:
            launch = functools.partial(_through_observer, observe, kernel, launch)
    return launch(*args[1:], **kwargs)


def is_autotuning() -> bool:
    """Tell whether Triton's autotuner is timing a configuration. Only the one that it then chooses gives a result."""
    return _thread.is_autotuning


def _wrap_backend(wrapper: Any, compile_region: CompileRegion) -> None:
    usual = wrapper.__call__

    @functools.wraps(usual)
    def call(backend: Any, graph: Any, /, *args: Any, **kwargs: Any) -> Any:
        return compile_region(backend, graph, lambda: usual(backend, graph, *args, **kwargs))

    wrapper.__call__ = call


def _wrap_generated_code(run_graph: RunGraph, output_code: ModuleType) -> None:
    if not hasattr(output_code, "CompiledFxGraph"):
        return
    usual = output_code.CompiledFxGraph.__call__

    @functools.wraps(usual)
    def call(graph: Any, inputs: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return run_graph(graph, inputs, lambda: usual(graph, inputs, *args, **kwargs))

    output_code.CompiledFxGraph.__call__ = torch._disable_dynamo(call)


def _mark_dropped_gradients(operators: ModuleType) -> None:
    """Dynamo keeps only the last gradient of a tensor that a function is given twice. Mark the nodes of the others."""
    tracer = getattr(operators, "AutogradFunctionApplyVariable", None)
    usual = getattr(tracer, "rewire_bwd_graph_outputs", None)
    if tracer is None or usual is None:
        return

    def mark(inputs: Any, gradients: Any, graph: Any, lifted: Any, arguments: Any) -> None:
        pairs = [pair for pair in zip(arguments, gradients.items) if pair[0].is_tensor()]
        for place, proxy in enumerate(inputs):
            returned = [gradient for argument, gradient in pairs if argument.proxy is proxy]
            for gradient in returned[:-1]:
                if gradient.is_tensor():
                    node = lifted.get(gradient.proxy, gradient.proxy).node
                    node.meta[DROPPED_GRADIENT] = (*node.meta.get(DROPPED_GRADIENT, ()), place)

    @functools.wraps(usual)
    def rewire(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = usual(self, *args, **kwargs)
        with contextlib.suppress(Exception):  # There is only one gradient, or this torch has other arguments.
            mark(*args)
        return result

    tracer.rewire_bwd_graph_outputs = rewire


def _patch_triton_run(jit: ModuleType) -> None:
    usual = jit.JITFunction.run
    jit.JITFunction.run = functools.wraps(usual)(with_hook(observed_launch, usual))


def _through_observer(
    observe: LaunchObserver, kernel: Any, launch: Callable[..., object], /, *args: object, **kwargs: object
) -> Any:
    __tracebackhide__ = True
    return observe(kernel, args, kwargs, launch)


def _patch_triton_autotuner(autotuner: ModuleType) -> None:
    usual = autotuner.Autotuner._bench

    @functools.wraps(usual)
    def bench(*args: object, **kwargs: object) -> object:
        _thread.is_autotuning = True
        try:
            return usual(*args, **kwargs)
        finally:
            _thread.is_autotuning = False

    autotuner.Autotuner._bench = bench
