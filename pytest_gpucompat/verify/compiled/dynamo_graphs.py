"""A copy of the graph that Dynamo hands to a backend, and how to run it eagerly without any side effect."""

from __future__ import annotations

import copy
import functools
import linecache
import operator
import re
from typing import Any, Callable, Sequence

import torch
from torch import Tensor, fx

from ..operators.judgements import CannotVerify
from ..records.calls import Site
from . import custom_calls
from .custom_calls import NEVER_TWICE, is_collective
from .shadow import Shadow

# In the meta of a backward graph's node: the places of the inputs whose gradients it belongs to, but was left out of
DROPPED_GRADIENT = "gpucompat_dropped_gradient"

_FRAME = re.compile(r'File "(.+)", line (\d+)')
_PURE_MODULES = ("torch", "_operator", "operator", "builtins", "math", "einops")
_IMPURE_MODULES = ("torch.distributed", "torch._dynamo.external_utils", "torch._dynamo.variables", "torch.cuda")
_IMPURE_NAME = re.compile(r"hook$|^backward$|seed|rng_state|stream|synchronize|^print$|accumulate_grad|deterministic")
# These functions of torch.cuda change nothing.
_DEVICE_QUERIES = (
    "get_device_capability",
    "get_device_name",
    "get_device_properties",
    "current_device",
    "device_count",
)
# These only run the graph that is their first argument.
_WRAPPERS = ("tag_activation_checkpoint", "wrap_activation_checkpoint", "wrap")
# These call their graphs in Python, and never reach the dispatcher.
_PYTHON_OPERATORS = ("autograd_function_apply", "wrap_with_autocast", "wrap_with_set_grad_enabled")
_OWN_REFERENCES = ("flex_attention", "cond", "while_loop", "invoke_subgraph")
_DROPOUTS = (torch.nn.functional.dropout, torch.dropout)


class DynamoGraph:
    """Make it before the backend runs, since the backend's passes change the graph in place."""

    def __init__(self, module: fx.GraphModule, is_users: Callable[[str], bool]) -> None:
        self.module = _copy_of(module)
        # Tensors that the graph held itself, such as an optimizer's state. They are now its last inputs.
        self.attributes = _lift_attributes(self.module)
        self.nodes = {node.name: node for node in self.module.graph.nodes}
        self.placeholders = [node for node in self.nodes.values() if node.op == "placeholder"]
        self.outputs = list(next(node for node in self.nodes.values() if node.op == "output").args[0])
        self._is_users = is_users
        # Why it cannot be run again, if it cannot
        self.refusal: str | None = None
        self.has_custom_calls = self.has_dropout = self.has_subgraphs = self.has_launches = False
        for graph in self.module.modules():
            for node in graph.graph.nodes if isinstance(graph, fx.GraphModule) else ():
                self._survey(graph, node)

    def _survey(self, module: fx.GraphModule, node: fx.Node) -> None:
        target, name = node.target, _name_of(node.target)
        self.has_dropout |= node.op != "placeholder" and "dropout" in name
        is_pure = True
        if node.op == "call_module":
            is_pure = isinstance(module.get_submodule(name), fx.GraphModule)
        elif node.op == "call_method":
            is_pure = not _IMPURE_NAME.search(name)
        elif name == custom_calls.LAUNCH:
            self.has_launches = True
        elif isinstance(target, torch._ops.HigherOrderOperator):
            self.has_subgraphs = True
            is_pure = name in _WRAPPERS + _PYTHON_OPERATORS + _OWN_REFERENCES
        elif isinstance(target, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
            name = str(target)
            namespace = name.partition(".")[0]
            is_pure = not is_collective(namespace)
            self.has_custom_calls |= namespace not in ("aten", "prims", "profiler")
        elif node.op == "call_function" and target is not _detached:
            owner = getattr(target, "__objclass__", target)
            home = getattr(owner, "__module__", None) or ""
            is_pure = home.partition(".")[0] in _PURE_MODULES and not home.startswith(_IMPURE_MODULES)
            is_pure = (is_pure and not _IMPURE_NAME.search(name)) or (home == "torch.cuda" and name in _DEVICE_QUERIES)
        if not is_pure:
            self.refusal = self.refusal or f"it calls {name}, and {NEVER_TWICE}"

    def run(self, inputs: Sequence[Any], shadow: Shadow, masks: Sequence[Tensor] | None = None) -> list[Any]:
        """Run the graph under a shadow that is already active. Dropout takes the compiled code's `masks` if it can."""
        if self.refusal:
            raise CannotVerify(self.refusal)
        dropouts = [node for node in self.nodes.values() if _drop_probability(node)]
        by_node = dict(zip(dropouts, masks)) if masks and len(masks) == len(dropouts) else {}
        if self.has_subgraphs:  # Their own masks may be among these.
            by_node = {}
        return list(_Interpreter(self.module, shadow, by_node).run(*inputs))

    @functools.cached_property
    def text(self) -> str:
        """The code of the graph and of its subgraphs."""
        return "".join(graph.code for graph in self.module.modules() if isinstance(graph, fx.GraphModule))

    def new_module(self) -> fx.GraphModule:
        """Return a copy that a backend may change."""
        return _copy_of(self.module)

    @property
    def drops_gradients(self) -> bool:
        """Whether an autograd.Function is given one tensor twice, and Dynamo has kept only one of its gradients"""
        graphs = [module.graph for module in self.module.modules() if isinstance(module, fx.GraphModule)]
        return any(node.meta.get(DROPPED_GRADIENT) for graph in graphs for node in graph.nodes)

    def new_mended_module(self) -> fx.GraphModule | None:
        """Return a copy whose autograd.Functions keep their gradients, as the reference's do. None if it has none."""
        module, is_changed = _copy_of(self.module), self.drops_gradients
        for node in module.graph.nodes:
            if node.op == "call_function" and _name_of(node.target) == "autograd_function_apply":
                forward, backward = (module.get_submodule(part.target) for part in node.args[:2])
                setattr(module, node.args[0].target, _with_extra_outputs_apart(forward, backward))
                setattr(module, node.args[1].target, _with_all_gradients(backward))
                is_changed = is_changed or bool(_extra_outputs(backward))
        return module if is_changed else None

    def is_python_float(self, place: int) -> bool:
        """Tell whether an input that is a float64 scalar stands for a Python float."""
        users = self.placeholders[place].users
        return bool(users) and all(user.op == "call_method" and user.target == "item" for user in users)

    def title_of(self, name: str) -> str:
        node = self.nodes.get(name)
        if node is None or node.op == "placeholder":
            return ""
        called = _name_of(node.target)
        if called == "getitem" and isinstance(node.args[1], int):
            return self.title_of(node.args[0].name) or name
        return name if name == called else f"{name} ({called})"

    def site_of(self, name: str) -> Site:
        """Return the user's line and module of a node. For an input, that of the first node that uses it."""
        node = self.nodes.get(name)
        if node is not None and node.op == "placeholder":
            node = next(iter(node.users), None)
        frames = _FRAME.findall(node.meta.get("stack_trace") or "") if node else []
        if node is None or not frames:
            return Site()
        file, line = ([frame for frame in frames if self._is_users(frame[0])] or frames)[-1]
        return Site(f"{file}:{line}", linecache.getline(file, int(line)).strip() or None, node.meta.get("module"))

    def users_site(self, site: Site) -> Site:
        """Return the user's own line that leads to a line of a library."""
        file, _, line = (site.source or "").rpartition(":")
        for name, node in self.nodes.items():
            if f'File "{file}", line {line},' in (node.meta.get("stack_trace") or ""):
                found = self.site_of(name)
                return Site(found.source, found.code)  # Several modules may share the line.
        return site

    def input_name(self, place: int) -> str:
        """Name an input as the program does, such as `self.fc.weight`."""
        name = str(self.placeholders[place].target)
        name = re.sub(r"_(modules|parameters|buffers)_", ".", re.sub(r"^([LlGg]|held)_", "", name))
        return name.rstrip("_").replace("_.", ".")


def _copy_of(module: fx.GraphModule) -> fx.GraphModule:
    graph = copy.deepcopy(module.graph)
    for node in graph.nodes:
        # The rest holds fake tensors, and the compiler's state through them.
        kept = {key: node.meta.get(key) for key in ("stack_trace", DROPPED_GRADIENT)}
        node.meta = {**kept, "module": _module_of(node)}
        node.type = None
    duplicate = fx.GraphModule(module, graph)
    for name, child in duplicate.named_children():
        if isinstance(child, fx.GraphModule):
            setattr(duplicate, name, _copy_of(child))
    return duplicate


def _lift_attributes(module: fx.GraphModule) -> list[Tensor]:
    """Turn the tensors that a graph reads from its module into inputs, and return them."""
    tensors = []
    first_step = next(node for node in module.graph.nodes if node.op != "placeholder")
    for node in list(module.graph.nodes):
        value = operator.attrgetter(node.target)(module) if node.op == "get_attr" else None
        if isinstance(value, Tensor):
            tensors.append(value)
            with module.graph.inserting_before(first_step):
                lifted = module.graph.placeholder(f"held_{node.name}")
            node.replace_all_uses_with(lifted)
    for node in list(module.graph.nodes):
        if node.op == "get_attr" and not node.users:
            module.graph.erase_node(node)
    module.recompile()
    return tensors


def _module_of(node: fx.Node) -> str | None:
    modules = list((node.meta.get("nn_module_stack") or {}).values())
    if not modules:
        return None
    path, kind = modules[-1]
    path = re.sub(r"(?:^[LG]|\._modules)\['([^']+)'\]", r".\1", str(path)).lstrip(".")
    return f"{path} ({getattr(kind, '__name__', kind)})"


def _name_of(target: object) -> str:
    return target if isinstance(target, str) else str(getattr(target, "__name__", target))


def _drop_probability(node: fx.Node) -> float:
    """Return the probability of a dropout that draws a mask, and 0 for any other node."""
    if node.op != "call_function" or node.target not in _DROPOUTS:
        return 0.0
    given = {"p": 0.5, "training": True, **dict(zip(("input", "p", "training", "inplace"), node.args)), **node.kwargs}
    probability = given["p"]
    if not given.get("train", given["training"]) or given.get("inplace") or not isinstance(probability, float):
        return 0.0
    return probability if probability < 1 else 0.0


class _Interpreter(fx.Interpreter):  # type: ignore[misc]
    """Runs higher-order operators as plain Python, since torch's own eager forms compile, or bypass the shadow."""

    def __init__(self, module: fx.GraphModule, shadow: Shadow, masks: dict[fx.Node, Tensor] | None = None) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._shadow = shadow
        # None in a subgraph, whose work is put down to the node that calls it
        self._masks = masks

    def run_node(self, node: fx.Node) -> Any:
        if self._masks is None:
            return super().run_node(node)
        self._shadow.node = node.name
        if node in self._masks and node.args:
            values, mask = self.env[node.args[0]], self._masks[node]
            if mask.shape == values.shape:
                return values * mask * (1 / (1 - _drop_probability(node)))
        return super().run_node(node)

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        value = super().get_attr(target, args, kwargs)
        if isinstance(value, fx.GraphModule):
            return functools.partial(self._run_subgraph, value)
        # It may be the program's own, which must get neither a write nor a gradient.
        return value.detach().clone() if isinstance(value, Tensor) else value

    def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
        return self._run_subgraph(self.fetch_attr(target), *args)

    def _run_subgraph(self, module: fx.GraphModule, *args: Any) -> Any:
        return _Interpreter(module, self._shadow).run(*args)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        name = target.__name__ if isinstance(target, torch._ops.HigherOrderOperator) else None
        if name in _WRAPPERS:
            return args[0](*args[1:])
        if name == "invoke_subgraph":
            return args[0](*args[2:])
        if name == "cond":
            return args[1 if args[0] else 2](*args[3])
        if name == "while_loop":
            goes_on, body, state, others = args
            while goes_on(*state, *others):
                state = body(*state, *others)
            return tuple(state)
        if name == "flex_attention":
            return _flex_attention(*args)
        if name in _PYTHON_OPERATORS:  # They want the graphs themselves.
            args = [value.args[0] if isinstance(value, functools.partial) else value for value in args]
        if name == "autograd_function_apply":
            args[:2] = _with_extra_outputs_apart(*args[:2]), _with_all_gradients(args[1])
        return target(*args, **kwargs)


def _with_extra_outputs_apart(forward: fx.GraphModule, backward: fx.GraphModule) -> fx.GraphModule:
    """Return the forward graph of an autograd.Function, with a tensor of its own for each output that Dynamo added.

    If the function wrote to its result in place, such an output is that very result, and would take its gradient.
    """
    places = _extra_outputs(backward)
    if not places:
        return forward
    forward = _copy_of(forward)
    end = next(node for node in forward.graph.nodes if node.op == "output")
    outputs, saved = map(list, end.args[0])
    with forward.graph.inserting_before(end):
        for place in places:
            if isinstance(outputs[place], fx.Node):
                outputs[place] = forward.graph.call_function(_detached, (outputs[place],))
    end.args = ((tuple(outputs), tuple(saved)),)
    forward.recompile()
    return forward


def _with_all_gradients(backward: fx.GraphModule) -> fx.GraphModule:
    """Return the backward graph of an autograd.Function, with the gradients that Dynamo dropped added in."""
    if not any(node.meta.get(DROPPED_GRADIENT) for node in backward.graph.nodes):
        return backward
    backward = _copy_of(backward)
    *nodes, end = backward.graph.nodes
    gradients = list(end.args[0])
    with backward.graph.inserting_before(end):
        for node in nodes:
            for place in node.meta.pop(DROPPED_GRADIENT) or ():
                kept = gradients[place]
                gradients[place] = node if kept is None else backward.graph.call_function(operator.add, (kept, node))
    end.args = (tuple(gradients),)
    backward.recompile()
    return backward


def _extra_outputs(backward: fx.GraphModule) -> list[int]:
    """Return the places of the outputs that Dynamo added to an autograd.Function. Their gradients are dropped."""
    inputs = [node for node in backward.graph.nodes if node.op == "placeholder"]
    return [place for place, node in enumerate(inputs) if re.fullmatch(r"unused_\d+", node.name) and not node.users]


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value


def _flex_attention(query: Tensor, key: Tensor, value: Tensor, score_mod: Any, block_mask: Any, *others: Any) -> Any:
    """Compute flex attention in plain operators. Unlike torch's eager form, this heeds the mask's blocks."""
    from torch._higher_order_ops.flex_attention import math_attention

    first = next(place for place, member in enumerate(block_mask) if isinstance(member, Tensor))
    counts, columns, full_counts, full_columns = block_mask[first : first + 4]
    height, width, mask_mod = block_mask[-3:]
    blocks = max(-(-key.shape[-2] // width), columns.shape[-1])
    partly = _listed_blocks(counts, columns, blocks)
    wholly = torch.zeros_like(partly) if full_counts is None else _listed_blocks(full_counts, full_columns, blocks)

    def is_visible(batch: Tensor, head: Tensor, row: Tensor, column: Tensor, *buffers: Tensor) -> Tensor:
        block = batch % partly.shape[0], head % partly.shape[1], row // height, column // width
        return wholly[block] | (partly[block] & mask_mod(batch, head, row, column, *buffers))

    device = query.device.type
    if torch.is_autocast_enabled(device) and query.dtype != torch.float64:
        query, key, value = (tensor.to(torch.get_autocast_dtype(device)) for tensor in (query, key, value))
    with torch.autocast(device, enabled=False):
        return math_attention(query, key, value, score_mod, (*block_mask[:-1], is_visible), *others)


def _listed_blocks(counts: Tensor, columns: Tensor, blocks: int) -> Tensor:
    """Turn a block mask's lists of columns into a dense table."""
    is_listed = torch.arange(columns.shape[-1], device=columns.device) < counts.unsqueeze(-1)
    table = torch.zeros(*columns.shape[:-1], blocks + 1, dtype=torch.bool, device=columns.device)
    return table.scatter(-1, torch.where(is_listed, columns.clamp(0, blocks), blocks).long(), True)
