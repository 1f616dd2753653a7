"""Hold one call of a compiled region to Dynamo's graph: its outputs, its writes, its aliases and its gradients."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from ..operators.calls import tensors_in
from ..operators.judgements import ILL_CONDITIONED, UNUSUAL_TENSOR, CannotVerify
from ..operators.trials import PROVED_NOTHING
from ..records.calls import CallRecord
from . import twins
from .comparing import Pair, RegionVerdict, WrongForm, judge
from .custom_calls import CustomCall, Replay
from .dynamo_graphs import DynamoGraph
from .shadow import Shadow
from .snapshots import Snapshot, TorchState, are_finite, is_plain, read_at_once
from .twins import RoundingNoise

UNTRACED_GRADIENT = "its gradients could not be traced to its inputs and outputs"


@dataclass
class BackwardWiring:
    """How the autograd node of a compiled call is connected to the call's tensors."""

    # For each gradient that comes in: "output", "base" (of an output that is a view) or "input", and its place
    sources: dict[int, tuple[str, int]] = field(default_factory=dict)
    # For each gradient that goes out, the place of its input
    targets: dict[int, int] = field(default_factory=dict)


class _NotALeaf(torch.autograd.Function):  # type: ignore[misc]
    """Gives a tensor a history without a copy, so that it keeps its aliases and may be written to."""

    @staticmethod
    def forward(context: Any, leaf: Tensor, holder: list[Tensor]) -> Tensor:
        return holder.pop()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class RegionCall:
    """One call of a region. Make it before the call, use `judge_outputs` after it, and `judge_gradients` later on.

    It holds copies of the inputs until it is dropped, and none of the program's tensors unless memory is short.
    """

    def __init__(self, graph: DynamoGraph, args: Sequence[Any]) -> None:
        if graph.refusal:
            raise CannotVerify(graph.refusal)
        if any(isinstance(value, (list, tuple, dict)) for value in args):
            raise CannotVerify(UNUSUAL_TENSOR, "a list of them")
        self.graph = graph
        self.state = TorchState()
        self.snapshot = Snapshot(args)
        # By the place of each input that needs a gradient, whether it is a leaf
        self.is_leaf: dict[int, bool] = {}
        for place, value in enumerate(args):
            if isinstance(value, Tensor) and value.requires_grad:
                self.is_leaf[place] = value.is_leaf
        # What the compiled code drew and was given, for the reference to use
        self.masks: list[Tensor] | None = None
        self.custom_calls: list[CustomCall] = []
        # Once its gradients have been judged: those that came in, by the place of their output
        self.output_gradients: dict[int, Tensor] = {}
        # If this is a list, the first run of the next judgement adds its operators to it.
        self.records: list[tuple[str, CallRecord]] | None = None
        # The first node that called each operator
        self.callers: dict[Any, str] = {}
        self._warning = ""

    def restored_inputs(self) -> tuple[list[Any], dict[int, Tensor]]:
        """Return copies of the inputs, and by place the leaves that their gradients go to."""
        inputs, leaves = self.snapshot.restore(), {}
        with torch.enable_grad():
            for place, is_leaf in self.is_leaf.items():
                if is_leaf:
                    leaves[place] = inputs[place].requires_grad_()
                else:
                    leaves[place] = inputs[place].new_zeros(()).expand(inputs[place].shape).requires_grad_()
                    inputs[place] = _NotALeaf.apply(leaves[place], [inputs[place]])
        return inputs, leaves

    def judge_outputs(self, args: Sequence[Any], outputs: Sequence[Any]) -> RegionVerdict:
        """Judge what the call returned, and what has become of its arguments."""
        try:
            verdict = judge(lambda noise: self._forward_pairs(args, outputs, noise))
        except WrongForm as wrong:
            verdict = wrong.verdict
        verdict.warning = self._warning
        return verdict

    def judge_gradients(
        self, wiring: BackwardWiring, incoming: Mapping[int, Tensor], gradients: Mapping[int, Tensor | None]
    ) -> RegionVerdict:
        """Judge the gradients that the call's node gave out, for those that it took in. Both are in its order."""
        if not set(incoming) <= set(wiring.sources) or not set(gradients) <= set(wiring.targets):
            raise CannotVerify(UNTRACED_GRADIENT)
        # After an overflow, which a GradScaler provokes, it is a matter of chance which gradients are finite.
        if not are_finite(incoming.values()):
            raise CannotVerify(PROVED_NOTHING)
        for position, gradient in incoming.items():
            kind, place = wiring.sources[position]
            if kind == "output":
                self.output_gradients[place] = gradient
        by_input: dict[int, list[Tensor]] = {}
        for position, gradient in gradients.items():
            by_input.setdefault(wiring.targets[position], []).extend(tensors_in(gradient))
        return judge(lambda noise: self._backward_pairs(wiring, incoming, by_input, noise))

    def _new_shadow(self, noise: RoundingNoise | None) -> Shadow:
        shadow = Shadow(self.state.settings, noise, self.state.autocast_unit)
        shadow.borrowed = self.snapshot.borrowed
        shadow.replay = Replay(self.custom_calls)
        shadow.callers = self.callers
        return shadow

    def _pair(self, name: str, actual: Tensor, own: Tensor, node: str, is_gradient: bool = False) -> Pair:
        return Pair(name, actual, own, self.graph.title_of(node), self.graph.site_of(node), is_gradient)

    def _forward_pairs(
        self, args: Sequence[Any], outputs: Sequence[Any], noise: RoundingNoise | None
    ) -> Iterator[tuple[Pair, Shadow]]:
        graph = self.graph
        shadow = self._new_shadow(noise)
        shadow.records = None if noise else self.records
        inputs, _ = self.restored_inputs()
        with self.state.applied(), shadow.active():
            expected = graph.run(inputs, shadow, self.masks)
        if not all(map(is_plain, tensors_in([outputs, expected]))) or len(outputs) != len(expected):
            raise CannotVerify(UNUSUAL_TENSOR)

        if shadow.replay.wrongly_aliased:
            what = f"{shadow.replay.wrongly_aliased} is given one tensor both to read and to write to"
            self._refuse(f"{what}, where eager code gives it two", "")
        for number, (operator, actual, own) in enumerate(shadow.replay.arguments):
            twin = twins.twin_of(own)
            if twin and actual.dtype == own.dtype and own._version == 0:
                yield self._pair(f"input {number} of {operator}", actual, own, twin.node), shadow
        for place, (actual, own) in enumerate(zip(outputs, expected)):
            node = getattr(graph.outputs[place], "name", "")
            if isinstance(own, Tensor) and isinstance(actual, Tensor):
                if actual.shape != own.shape and shadow.has_computed_shapes:
                    raise CannotVerify(ILL_CONDITIONED)
                self._require_same_form(f"output {place}", actual, own, node)
                # A new leaf requires a gradient too, but passes none on.
                has_history = actual.grad_fn is not None or any(actual is value for value in args)
                if own.grad_fn is not None and not (actual.requires_grad and has_history):
                    self._refuse(f"output {place} has no gradient, where eager code gives it one", node)
                yield self._pair(f"output {place}", actual, own, node), shadow
            elif isinstance(own, int) and actual != own and not shadow.has_computed_shapes:
                self._refuse(f"output {place} is {actual}, where eager code gives {own}", node)
        for place in _written_inputs(args, inputs):
            twin = twins.twin_of(inputs[place])
            name = f"the updated input {graph.input_name(place)}"
            node = twin.node if twin else graph.placeholders[place].name
            self._require_same_form(name, args[place], inputs[place], node)
            yield self._pair(name, args[place], inputs[place], node), shadow
        if noise is None:
            self._compare_aliases(args, outputs, inputs, expected)

    def _require_same_form(self, name: str, actual: Tensor, own: Tensor, node: str) -> None:
        if (actual.shape, actual.dtype) != (own.shape, own.dtype):
            self._refuse(f"{name} is {_form(actual)}, where eager code gives {_form(own)}", node)

    def _refuse(self, difference: str, node: str) -> None:
        raise WrongForm(difference, self.graph.title_of(node), self.graph.site_of(node))

    def _compare_aliases(
        self, args: Sequence[Any], outputs: Sequence[Any], inputs: Sequence[Any], expected: Sequence[Any]
    ) -> None:
        """Require that an output shares an input's memory just where it does in eager code."""
        actual_inputs, own_inputs = _places_by_storage(args), _places_by_storage(inputs)
        first_at: dict[tuple[int, int], int] = {}
        for place, (actual, own) in enumerate(zip(outputs, expected)):
            if not isinstance(own, Tensor) or not isinstance(actual, Tensor) or not own.numel():
                continue
            node = getattr(self.graph.outputs[place], "name", "")
            shared = actual_inputs.get(id(actual.untyped_storage()))
            should_share = own_inputs.get(id(own.untyped_storage()))
            if shared is not None and should_share is None:
                what = f"output {place} shares its memory with the input {self.graph.input_name(shared)}"
                self._refuse(f"{what}, where eager code gives a new tensor: a write to one changes the other", node)
            # Dropout that is switched off returns its input, and its compiled form a copy.
            if should_share is not None and shared is None and not self.graph.has_dropout:
                what = f"output {place} is a copy, where eager code gives a view of the input"
                self._refuse(f"{what} {self.graph.input_name(should_share)}: a write to it is lost", node)
            other = first_at.setdefault((actual.data_ptr(), actual.numel()), place)
            if expected[other].untyped_storage() is not own.untyped_storage():
                self._warning = f"outputs {other} and {place} are one tensor, where eager code gives two"

    def _backward_pairs(
        self,
        wiring: BackwardWiring,
        incoming: Mapping[int, Tensor],
        gradients: Mapping[int, list[Tensor]],
        noise: RoundingNoise | None,
    ) -> Iterator[tuple[Pair, Shadow]]:
        shadow = self._new_shadow(noise)
        expected = self.eager_gradients(shadow, wiring, incoming, list(gradients))
        # The gradients of later layers come first in a backward pass.
        for place, own in reversed(list(expected.items())):
            actual = sum(gradients[place][1:], gradients[place][0]) if gradients[place] else torch.zeros_like(own)
            if is_plain(own) and is_plain(actual) and actual.shape == own.shape:
                name = f"the gradient of {self.graph.input_name(place)}"
                user = next(iter(self.graph.placeholders[place].users), None)
                yield self._pair(name, actual, own, user.name if user else "", is_gradient=True), shadow

    def eager_gradients(
        self, shadow: Shadow, wiring: BackwardWiring, incoming: Mapping[int, Tensor], places: Sequence[int]
    ) -> dict[int, Tensor]:
        """Run the graph forward and backward under a shadow, and return the gradients of the inputs at `places`."""
        inputs, leaves = self.restored_inputs()
        with self.state.applied(), shadow.active():
            outputs = self.graph.run(inputs, shadow, self.masks)
        roots, seeds = [], []
        for position, seed in incoming.items():
            kind, place = wiring.sources[position]
            root = inputs[place] if kind == "input" else outputs[place]
            root = root._base if kind == "base" else root
            if root is None or root.shape != seed.shape:
                raise CannotVerify(UNTRACED_GRADIENT)
            if root.requires_grad:  # AOTAutograd gives a history to more outputs than eager code does.
                roots.append(root)
                seeds.append(seed.clone())
        places = [place for place in places if place in leaves]
        if not roots or not places:
            raise CannotVerify(UNTRACED_GRADIENT)
        shadow.node = ""
        shadow.records = None if shadow.noise else self.records
        with shadow.active():
            found = torch.autograd.grad(roots, [leaves[place] for place in places], seeds, allow_unused=True)
        gradients = {}
        for place, gradient in zip(places, found):
            gradients[place] = torch.zeros_like(leaves[place]) if gradient is None else gradient
        return gradients


def _written_inputs(args: Sequence[Any], inputs: Sequence[Any]) -> list[int]:
    """Return the places of the inputs that either the compiled code or the reference has changed."""
    places, differs = [], {}
    for place, (actual, own) in enumerate(zip(args, inputs)):
        # Another process may write to shared memory at any time.
        if not isinstance(own, Tensor) or (actual.is_cpu and actual.is_shared()):
            continue
        if twins.twin_of(own) or actual.shape != own.shape:
            places.append(place)
        else:
            differs[place] = (actual != own).any()
    changed = read_at_once(list(differs.values()))
    return places + [place for place, has_changed in zip(differs, changed) if has_changed]


def gradient_edges(args: Sequence[Any]) -> list[tuple[Any, int] | None]:
    """Return where each argument's gradient goes. Ask before the call, which may write to the argument."""
    edges: list[tuple[Any, int] | None] = []
    for value in args:
        if isinstance(value, Tensor) and value.requires_grad:
            edges.append((value, 0) if value.is_leaf else (value.grad_fn, value.output_nr))
        else:
            edges.append(None)
    return edges


def backward_node(wiring: BackwardWiring, args: Sequence[Any], outputs: Sequence[Any]) -> Any:
    """Return the autograd node of a later call of the same region, or None."""
    kind, place = next(iter(wiring.sources.values()))
    if kind == "input":
        node = args[place].grad_fn.next_functions[1][0]
    else:
        node = (outputs[place]._base if kind == "base" else outputs[place]).grad_fn
    return node if type(node).__name__ == "CompiledFunctionBackward" else None


def find_backward(
    args: Sequence[Any], edges: Sequence[tuple[Any, int] | None], outputs: Sequence[Any]
) -> tuple[Any, BackwardWiring] | None:
    """Return the autograd node that AOTAutograd made for a call, and its wiring, if there is one."""
    places = {(id(edge[0]), edge[1]): place for place, edge in enumerate(edges) if edge}
    earlier_nodes = {identity for identity, _ in places}
    candidates: list[tuple[Any, ...]] = []
    for place, output in enumerate(outputs):
        if isinstance(output, Tensor):
            candidates.append((output.grad_fn, output.output_nr, "output", place))
            if output._base is not None and not any(output._base is value for value in args):
                candidates.append((output._base.grad_fn, output._base.output_nr, "base", place))
    for place, value in enumerate(args):
        history: Any = getattr(value, "grad_fn", None)
        if type(history).__name__ == "CopyBackwards" and id(history) not in earlier_nodes:
            candidates.append((*history.next_functions[1], "input", place))

    found, wiring = None, BackwardWiring()
    # An output that is the node's own goes before one that is a view of the same.
    for node, position, kind, place in sorted(candidates, key=lambda candidate: candidate[2] != "output"):
        is_new = type(node).__name__ == "CompiledFunctionBackward" and id(node) not in earlier_nodes
        if is_new and (found is None or node is found) and not _is_behind_a_view(node, args):
            found = node
            wiring.sources.setdefault(position, (kind, place))
    if found is None:
        return None
    for position, (node, number) in enumerate(found.next_functions):
        key = id(getattr(node, "variable", node)), number
        if key in places:
            wiring.targets[position] = places[key]
    return found, wiring


def _is_behind_a_view(node: Any, args: Sequence[Any]) -> bool:
    """Tell whether a node is an earlier region's, which made the base of one of these arguments."""
    bases = [value._base for value in tensors_in(args) if value._base is not None]
    return any(base.grad_fn is node for base in bases)


def _places_by_storage(values: Sequence[Any]) -> dict[int, int]:
    places: dict[int, int] = {}
    for place, value in enumerate(values):
        if isinstance(value, Tensor):
            places.setdefault(id(value.untyped_storage()), place)
    return places


def _form(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).replace('torch.', '')}{list(tensor.shape)}"
