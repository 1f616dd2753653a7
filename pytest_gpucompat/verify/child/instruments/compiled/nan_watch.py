"""Hand every call of a region to the search for the first NaN, with a way to find the node that made it.

The node at which a region made a NaN or an infinity is found by running its graph eagerly.
"""

from __future__ import annotations

import contextlib
import functools
import math
from dataclasses import dataclass
from typing import Any, Mapping, Sequence

import torch
from torch import Tensor

from ....compiled import twins
from ....compiled.operator_kinds import OperatorKind
from ....compiled.region_calls import BackwardWiring, RegionCall, backward_node
from ....compiled.shadow import Shadow
from ....compiled.snapshots import run_apart
from ....operators.calls import tensors_in
from ....operators.rounding import inexact
from ....records.calls import Settings
from ...later.blame import RegionNode
from ...later.instrument import hold_region
from ...patches.compiler import hidden_from_dynamo
from ...recorder import active_recorders
from . import checks

# On a storage: the `_NonFiniteNode` that its NaN or infinity comes from
_ORIGIN_ATTRIBUTE = "_gpucompat_origin"


class NanWatch:
    """Made from a region's first call that was compared. Dynamo's guards keep the later ones alike."""

    def __init__(self, name: str, call: RegionCall, wiring: BackwardWiring | None) -> None:
        self._name = name
        self._graph, self._state, self._is_leaf = call.graph, call.state, call.is_leaf
        self._wiring = wiring

    def hold(self, args: Sequence[Any], outputs: Sequence[Any]) -> None:
        """Call it after each call. It waits for no GPU."""
        with contextlib.suppress(Exception):  # No trouble of ours may reach the program.
            for recorder in active_recorders:
                hold_region(recorder, self._name, list(args), list(outputs), self._find_node)
            node = backward_node(self._wiring, args, outputs) if self._wiring else None
            if node is not None:
                # An argument that the call wrote to has this node in its history, and would never be freed.
                with torch._C._DisableTorchDispatch():
                    kept = [[value.detach() if getattr(value, "grad_fn", None) else value for value in args]]
                node.register_hook(hidden_from_dynamo(functools.partial(self._after_backward, kept)))

    def _after_backward(self, kept: list[list[Any]], gradients: Sequence[Any], incoming: Sequence[Any]) -> None:
        if kept and checks.is_watched():
            inputs = [*kept.pop(), *incoming]
            for recorder in active_recorders:
                hold_region(recorder, f"{self._name}, backward", inputs, list(gradients), self._find_node)

    def _find_node(self, inputs: Sequence[Any]) -> RegionNode | None:
        count = len(self._graph.placeholders)
        call = RegionCall(self._graph, inputs[:count])
        call.state, call.is_leaf = self._state, self._is_leaf
        incoming = {position: value for position, value in enumerate(inputs[count:]) if isinstance(value, Tensor)}
        origin = run_apart(lambda: _first_non_finite(call, self._wiring, incoming))
        if origin is None:
            return None
        return RegionNode(_describe_origin(origin, call), origin.dtype, origin.float64_peak)


@dataclass(frozen=True)
class _NonFiniteNode:
    """The call that made a value which is not finite."""

    operator: str
    node: str
    # The autograd node, in the backward pass
    backward: str | None
    dtype: torch.dtype
    # The largest magnitude of its result in float64
    float64_peak: float
    # The program wrote the infinity on purpose, as in a mask.
    is_deliberate: bool


def _first_non_finite(
    call: RegionCall, wiring: BackwardWiring | None = None, incoming: Mapping[int, Tensor] | None = None
) -> _NonFiniteNode | None:
    """Return the origin of a NaN or an infinity in a call's outputs.

    Given the gradients that came in, look in the call's gradients instead.
    """
    tracer = _Tracer(call.state.settings)
    tracer.borrowed = call.snapshot.borrowed
    if wiring and incoming:
        results = list(call.eager_gradients(tracer, wiring, incoming, list(call.is_leaf)).values())
    else:
        inputs, _ = call.restored_inputs()
        with call.state.applied(), tracer.active():
            results = tensors_in([call.graph.run(inputs, tracer), inputs])
    for tensor in results:
        origin = _origin_of(tensor)
        if origin and not origin.is_deliberate and not tensor.isfinite().all():
            return origin
    return None


def _describe_origin(origin: _NonFiniteNode, call: RegionCall) -> str:
    words = f"node {origin.node} ({origin.operator})" if origin.node else origin.operator
    if origin.backward:
        words += f", in the backward pass ({origin.backward}),"
    site = call.graph.site_of(origin.node)
    return f"{words} at {site.source}: {site.code}" if site.source else words.rstrip(",")


class _Tracer(Shadow):
    """Marks each storage that holds a NaN or an infinity with its origin."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        # By autograd's number for a node, the graph's node that made it
        self._makers: dict[int, str] = {}

    def _compute(
        self, overload: Any, kind: OperatorKind, args: Any, kwargs: Any, inputs: list[Tensor], written: list[Tensor]
    ) -> Any:
        backward = torch._C._current_autograd_node()
        if backward is None:
            self._makers.setdefault(torch.autograd._get_sequence_nr() - 1, self.node)
        earlier = [origin for origin in map(_origin_of, inputs) if origin]
        result = super()._compute(overload, kind, args, kwargs, inputs, written)
        for tensor in [*tensors_in(result), *written]:
            if not inexact(tensor.dtype) or tensor.isfinite().all():
                if twins.fills_its_storage(tensor):
                    setattr(tensor.untyped_storage(), _ORIGIN_ATTRIBUTE, None)
                continue
            has_nan = bool(tensor.isnan().any())
            accidents = [origin for origin in earlier if not origin.is_deliberate]
            if accidents or (earlier and not has_nan):
                origin = (accidents or earlier)[0]
            else:
                node = self._makers.get(backward._sequence_nr(), "") if backward else self.node
                is_given = any(isinstance(value, float) and math.isinf(value) for value in [*args, *kwargs.values()])
                peak = float(twins.precise(tensor).abs().max())
                name = backward.name() if backward else None
                origin = _NonFiniteNode(
                    str(overload.overloadpacket), node, name, tensor.dtype, peak, is_given and not has_nan
                )
            setattr(tensor.untyped_storage(), _ORIGIN_ATTRIBUTE, origin)
        return result


def _origin_of(tensor: Tensor) -> _NonFiniteNode | None:
    return getattr(tensor.untyped_storage(), _ORIGIN_ATTRIBUTE, None)
