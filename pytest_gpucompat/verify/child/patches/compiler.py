"""Patches of torch.compile, which put the instrument around each region and around each graph of generated code.

They wrap the `__call__` of the two classes through which `torch.compile` calls its backend (torch 2.4 and later), and
Inductor's `CompiledFxGraph.__call__` (torch 2.6 and later). Where one is missing, that work stays unverified. A third
patch looks on while Dynamo connects the gradients of an `autograd.Function` (torch 2.11; 2.13 needs none).
"""

from __future__ import annotations

import contextlib
import functools
from types import ModuleType
from typing import Any, Callable

import torch

from ...compiled.dynamo_graphs import DROPPED_GRADIENT
from .imports import after_import

# Takes torch's wrapper of the backend, Dynamo's graph, and a function that compiles it. Returns what Dynamo is to call.
CompileRegion = Callable[[Any, Any, Callable[[], Any]], Any]
# Takes a `CompiledFxGraph`, its list of inputs, and a function that runs it. Returns the results.
RunGraph = Callable[[Any, Any, Callable[[], Any]], Any]


@functools.lru_cache(maxsize=None)
def install(compile_region: CompileRegion, run_graph: RunGraph) -> None:
    """Install the patches, once. They stay, so that code which one test compiles can be verified in the next."""
    for name in ("_TorchCompileInductorWrapper", "_TorchCompileWrapper"):
        if hasattr(torch, name):
            _wrap_backend(getattr(torch, name), compile_region)
    after_import("torch._inductor.output_code", functools.partial(_wrap_generated_code, run_graph))
    after_import("torch._dynamo.variables.higher_order_ops", _mark_dropped_gradients)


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


def hidden_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep Dynamo from compiling our own code, as it would in a backward pass that a compiled function starts."""

    def call(*args: Any, **kwargs: Any) -> Any:  # torch sets an attribute on it, which a method would refuse.
        __tracebackhide__ = True
        return function(*args, **kwargs)

    return torch._disable_dynamo(call)
