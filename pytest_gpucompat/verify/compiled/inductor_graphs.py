"""Hold Inductor's generated code to the graph that it was made from.

Inductor keeps the text of that graph with the code, also in its caches, from before its own passes. So this works on
a cache hit, and on code that was compiled before the verification began. The text is run one node at a time.
"""

from __future__ import annotations

import ast
import linecache
import math
import re
import textwrap
from dataclasses import dataclass, field
from types import CodeType, SimpleNamespace
from typing import Any, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from ..operators.calls import tensors_in
from ..operators.judgements import CannotVerify, Unverified
from ..operators.trials import PROVED_NOTHING
from ..records.calls import CallRecord, Settings, Site
from . import twins
from .comparing import UNKNOWN_VALUES, Pair, RegionVerdict, judge
from .custom_calls import CustomCall, Replay, is_collective
from .shadow import Shadow
from .snapshots import Snapshot, are_finite, is_plain
from .twins import RoundingNoise

NO_GRAPH = "this torch does not keep the graph of its generated code"

_FORWARD = re.compile(r"^    def forward\(self.*\n(?:(?:        .*)?\n)+", re.MULTILINE)
_SOURCE_COMMENT = re.compile(r"\s*# File: (.+?):(\d+) in ")
_ASSIGNED_NAME = re.compile(r"\s*(\w+)(?::| =)")
# All but the first result of these are workspaces, padded or partly unwritten.
_HAS_WORKSPACES = re.compile(r"(attention|rnn|ctc_loss|embedding_bag|cudnn_batch_norm)(?!.*backward)")
_ONLY_PASSES_ON = re.compile(r"aten\.(copy_|view|reshape|permute|expand|unsqueeze|squeeze|alias|clone)\.")
_NAMES = {"torch": torch, "inf": math.inf, "nan": math.nan, "device": torch.device, "math": math}
_NAMES.update({f"math_{name}": value for name, value in vars(math).items()})
# Less than this, and the graph as a whole does not count as verified.
_LEAST_SHARE_OF_NODES = 0.7


@dataclass
class GraphNode:
    name: str
    # Such as "aten.rsqrt.default". It is empty for arithmetic on sizes, and for taking one of several results.
    operator: str
    code: CodeType
    inputs: list[str]
    # The nodes that are not needed after this one
    frees: list[str] = field(default_factory=list)
    is_workspace: bool = False

    @property
    def is_opaque(self) -> bool:
        """Whether it is a collective, or runs a kernel or a graph of its own."""
        namespace = self.operator.partition(".")[0]
        return namespace == "higher_order" or is_collective(namespace)

    def __str__(self) -> str:
        return f"{self.name} ({self.operator.rpartition('.')[0]})" if self.operator else self.name


class InductorGraph:
    """A forward or backward graph, read from the `CompiledFxGraph` that holds its code."""

    def __init__(self, compiled: Any) -> None:
        found = _FORWARD.search(getattr(compiled, "runnable_graph_str", None) or "")
        if not found:
            raise CannotVerify(NO_GRAPH)
        function: Any = ast.parse(textwrap.dedent(found[0])).body[0]
        self.placeholders = [argument.arg for argument in function.args.args[1:]]
        self.nodes: dict[str, GraphNode] = {}
        # By node, its place among the results
        self.outputs: dict[str, int] = {}
        for statement in function.body:
            self._read(statement)
        self.constants = SimpleNamespace(**(compiled.constants or {}))
        self._annotated_text = getattr(compiled, "inductor_post_grad_graph_str", "") or ""
        self._sites: Mapping[str, Site] | None = None

        # The places of the inputs that it writes to
        self.written = []
        for node in self.nodes.values():
            if node.operator == "aten.copy_.default" and node.inputs[0] in self.placeholders:
                self.written.append(self.placeholders.index(node.inputs[0]))
        namespaces = {node.operator.partition(".")[0] for node in self.nodes.values() if not node.is_opaque}
        self.has_custom_calls = bool(namespaces - {"", "aten", "prims"}) or "auto_functionalized" in found[0]
        self.draws_numbers = any(node.operator.startswith("prims.inductor_seed") for node in self.nodes.values())

    def _read(self, statement: Any) -> None:
        value = getattr(statement, "value", None)
        if isinstance(statement, ast.Return):
            for place, element in enumerate(getattr(value, "elts", [value])):
                if isinstance(element, ast.Name):
                    self.outputs.setdefault(element.id, place)
        elif isinstance(value, ast.Constant) and value.value is None:
            if self.nodes:
                next(reversed(self.nodes.values())).frees += [target.id for target in statement.targets]
        elif isinstance(statement, (ast.Assign, ast.AnnAssign)):
            name = getattr(statement, "targets", None) or [statement.target]  # type: ignore[union-attr]
            self._add_node(name[0].id, value)

    def _add_node(self, name: str, value: Any) -> None:
        operator = _dotted(value.func) if isinstance(value, ast.Call) else ""
        operator = operator[len("torch.ops.") :] if operator.startswith("torch.ops.") else ""
        names = [part for part in ast.walk(value) if isinstance(part, ast.Name)]
        names.sort(key=lambda part: part.col_offset)
        inputs = [part.id for part in names if part.id in self.nodes or part.id in self.placeholders]
        node = GraphNode(name, operator, compile(ast.Expression(value), "<graph>", "eval"), inputs)
        if isinstance(value, ast.Subscript) and inputs and inputs[0] in self.nodes:
            place = getattr(value.slice, "value", None)
            is_first = getattr(place, "value", place) == 0  # Python 3.8 wraps it once more.
            node.is_workspace = not is_first and bool(_HAS_WORKSPACES.search(self.nodes[inputs[0]].operator))
        self.nodes[name] = node

    def site_of(self, name: str) -> Site:
        """Return the line that a node came from, or else that of the nearest node before it."""
        if self._sites is None:
            self._sites = _read_sites(self._annotated_text)
        for node in [name, *(node.name for node in self.leading_to(name))]:
            if node in self._sites:
                return self._sites[node]
        return Site()

    def leading_to(self, name: str) -> list[GraphNode]:
        """List a node and those that lead to it from the graph's inputs and other outputs, the nearest first."""
        names = [name] if name in self.nodes else []
        seen = set(names)
        for current in names:
            for earlier in self.nodes[current].inputs:
                if earlier in self.nodes and earlier not in self.outputs and earlier not in seen:
                    seen.add(earlier)
                    names.append(earlier)
        return [self.nodes[name] for name in names]

    def title_of(self, name: str) -> str:
        """Name a node, by the operator that computed its values."""
        for node in self.leading_to(name):
            if node.operator and not _ONLY_PASSES_ON.match(node.operator):
                return str(node)
        return name

    def evaluate(self, inputs: Sequence[Any], shadow: Shadow) -> Iterator[tuple[GraphNode, dict[str, Any]]]:
        """Run the nodes in turn. After each, give it and the live values, which lack what could not be computed."""
        values = dict(zip(self.placeholders, inputs))
        names = {**_NAMES, "self": self.constants}
        for node in self.nodes.values():
            if not node.is_opaque and all(name in values for name in node.inputs):
                shadow.node = node.name
                try:
                    with shadow.active(), torch.no_grad():
                        values[node.name] = eval(node.code, names, values)
                except torch.cuda.OutOfMemoryError:
                    raise
                except Exception:  # A constant was left out, a custom call was not recorded, or eager code refuses.
                    pass
            if node.is_workspace and isinstance(values.get(node.name), Tensor):
                twins.ensure_twin(values[node.name]).is_unknown = True
            yield node, values
            for name in node.frees:
                values.pop(name, None)


class GraphCall:
    """One call of generated code. Make it before the call, which may overwrite its inputs, and `judge` it after."""

    def __init__(self, graph: InductorGraph, inputs: Sequence[Any], settings: Settings, is_backward: bool) -> None:
        if len(inputs) != len(graph.placeholders):
            raise CannotVerify(NO_GRAPH)
        self.graph = graph
        self.custom_calls: list[CustomCall] = []
        # If this is a list, the first run adds its operators to it.
        self.records: list[tuple[str, CallRecord]] | None = None
        self._snapshot = Snapshot(inputs)
        self._written = {place: inputs[place] for place in graph.written}
        self._settings = settings
        self._is_backward = is_backward
        self._known_nodes = 0

    def judge(self, outputs: Sequence[Any]) -> RegionVerdict:
        graph = self.graph
        verdict = judge(lambda noise: self._pairs(outputs, noise))
        if verdict.is_wrong:
            name = verdict.node
            verdict.node, verdict.site = graph.title_of(name), graph.site_of(name)
            verdict.operators = [_overload(node.operator) for node in graph.leading_to(name) if node.operator]
        elif verdict.is_right:
            for node in graph.nodes.values():
                if "flex_attention" in node.operator:
                    return RegionVerdict(Unverified("its flex attention has no reference here"))
            if self._known_nodes < _LEAST_SHARE_OF_NODES * len(graph.nodes):
                return RegionVerdict(Unverified(UNKNOWN_VALUES))
        return verdict

    def _pairs(self, outputs: Sequence[Any], noise: RoundingNoise | None) -> Iterator[tuple[Pair, Shadow]]:
        graph = self.graph
        shadow = Shadow(self._settings, noise)
        shadow.borrowed = self._snapshot.borrowed
        shadow.replay = Replay(self.custom_calls)
        shadow.records = None if noise else self.records
        inputs = self._snapshot.restore()
        # After an overflow, which a GradScaler provokes, it is a matter of chance which gradients are finite.
        if not are_finite(value for name, value in zip(graph.placeholders, inputs) if name.startswith("tangents")):
            raise CannotVerify(PROVED_NOTHING)
        # Views of the inputs and constants are not computed, and are nothing to write to.
        given = [tensor.untyped_storage() for tensor in tensors_in([inputs, vars(graph.constants)]) if is_plain(tensor)]
        given_ids = set(map(id, given))

        for node, values in graph.evaluate(inputs, shadow):
            own: Any = values.get(node.name)
            if noise is None and node.name in values and not any(map(twins.is_unknown, tensors_in(own))):
                self._known_nodes += 1
            actual = outputs[graph.outputs[node.name]] if node.name in graph.outputs else None
            if actual is None or (isinstance(actual, Tensor) and not is_plain(actual)):
                continue
            if not _is_alike(own, actual):
                values[node.name] = Snapshot([actual]).restore()[0]
            elif id(own.untyped_storage()) not in given_ids:
                # The pair outlives the next line, which writes to `own`.
                yield Pair(node.name, actual, _detached(own), node.name, is_gradient=self._is_backward), shadow
                if twins.is_unknown(own) or own.is_floating_point() or _is_in_range(actual, own):
                    shadow.adopt(own, actual)

        for place, actual in self._written.items():
            twin = twins.twin_of(inputs[place])
            if twin and _is_alike(inputs[place], actual):
                yield Pair(f"the updated input {graph.placeholders[place]}", actual, inputs[place], twin.node), shadow


def dropout_masks(graph: InductorGraph, outputs: Sequence[Any]) -> list[Tensor] | None:
    """Return copies of the masks that a forward graph drew, in order. Return None unless it saved every one."""
    masks: dict[int, Tensor] = {}
    draws = [node for node in graph.nodes.values() if node.operator.startswith("prims.inductor_rand")]
    for name, place in graph.outputs.items():
        if name in graph.nodes and graph.nodes[name].operator == "aten.gt.Scalar":
            chain = graph.leading_to(name)
            lookups = [node for node in chain if "lookup_seed" in node.operator]
            if len(lookups) == 1 and all(node.operator.startswith("prims.") for node in chain[1:]):
                masks[lookups[0].code.co_consts[0]] = outputs[place].clone()
    if len(masks) != len(draws):
        return None
    return [masks[seed] for seed in sorted(masks)]


def _detached(own: Tensor) -> Tensor:
    """Copy a tensor with its twin."""
    copy = own.clone()
    twin, new = twins.twin_of(own), twins.ensure_twin(copy)
    new.is_unknown, new.unit = twins.is_unknown(own), twin.unit if twin else 0.0
    if copy.numel():
        twins.store(copy, twins.precise(own))
    return copy


def _is_alike(own: object, actual: object) -> bool:
    if not isinstance(own, Tensor) or not isinstance(actual, Tensor):
        return False
    return (own.shape, own.dtype, own.device) == (actual.shape, actual.dtype, actual.device)


def _is_in_range(actual: Tensor, own: Tensor) -> bool:
    """Tell whether the compiled code's whole numbers are safe as indices. A wrong one could stop the GPU."""
    if own.dtype == torch.bool or own.is_complex() or not own.numel():
        return True
    return bool((actual.min() >= own.min().clamp_max(0)) & (actual.max() <= own.max()))


def _dotted(expression: ast.AST) -> str:
    if isinstance(expression, ast.Attribute):
        return f"{_dotted(expression.value)}.{expression.attr}"
    return expression.id if isinstance(expression, ast.Name) else ""


def _overload(operator: str) -> object:
    found = torch.ops
    for part in operator.split("."):
        found = getattr(found, part)
    return found


def _read_sites(text: str) -> Mapping[str, Site]:
    """Read a graph's printed form, in which a comment gives the source of the nodes below it."""
    sites = {}
    site = None
    for line in text.splitlines():
        comment, assigned = _SOURCE_COMMENT.match(line), _ASSIGNED_NAME.match(line)
        if comment:
            site = Site(f"{comment[1]}:{comment[2]}", linecache.getline(comment[1], int(comment[2])).strip() or None)
        elif "# No stacktrace" in line:
            site = None
        elif assigned and site:
            sites[assigned[1]] = site
    return sites
