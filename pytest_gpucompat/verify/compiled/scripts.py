"""Write a region as a plain function, for the search for a cure and for a bug report's script that needs only torch."""

from __future__ import annotations

import linecache
import math
import re
import sys
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Callable, Mapping, Sequence

import torch
from torch import Tensor, fx

from ..records.live import record_call, with_inputs
from ..records.scripts import TENSOR_FUNCTION, expression_for
from .dynamo_graphs import DynamoGraph
from .region_calls import RegionCall

_SCRIPT = '''\
"""A region of torch.compile against eager code. Seen with torch {version}. Exits with 1 if they differ."""
{imports}


{tensor_function}


{functions}


def results(function, changes):
    """Call it, and return its outputs, its inputs afterwards, the gradients, and which outputs alias an input."""
    torch.manual_seed(0)
    args = {args}
    saved = os.path.splitext(__file__)[0] + ".pt"
    if os.path.exists(saved):
        args = list(torch.load(saved))
    for place, number in changes.items():
        args[place] = number
    leaves = [args[place].requires_grad_() for place in {needs_gradient}]
    for place in {not_leaves}:
        args[place] = args[place].clone()
    with {context}:
        outputs = [value for value in function(*args) if isinstance(value, torch.Tensor)]
    inputs = [value for value in args if isinstance(value, torch.Tensor)]
    storages = [value.untyped_storage().data_ptr() for value in inputs]
    found = {{"aliases": torch.tensor([value.untyped_storage().data_ptr() in storages for value in outputs])}}
    found.update({{f"output {{place}}": value.detach().clone() for place, value in enumerate(outputs)}})
    found.update({{f"input {{place}}": value.detach().clone() for place, value in enumerate(inputs)}})
    roots = [value for value in outputs if value.requires_grad]
    if roots and leaves:
        torch.manual_seed(1)
        seeds = [torch.randn(root.shape).to(root) for root in roots]
        for place, gradient in enumerate(torch.autograd.grad(roots, leaves, seeds, allow_unused=True)):
            found[f"gradient {{place}}"] = torch.zeros_like(leaves[place]) if gradient is None else gradient
    return found


{setup}compiled = torch.compile({region}, {options})
wrong = False
for changes in {changes}:  # The Python numbers of earlier calls come first.
    actual, expected = results(compiled, changes), results(region, changes)
    for name, want in expected.items():
        got = actual.get(name, torch.zeros_like(want))
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            print(f"{{name}} is {{got.dtype}}{{list(got.shape)}}, and not {{want.dtype}}{{list(want.shape)}}")
            wrong = True
        elif want.numel():
            got, want = (value.cpu().to(torch.complex128).nan_to_num(1e30, 1e30, -1e30) for value in (got, want))
            error = float((got - want).abs().max() / want.abs().max().clamp_min(1e-30))
            if error > {allowed}:
                print(f"{{name}} is off by {{error:.2g}} of its largest value, where {allowed} is allowed")
                wrong = True
sys.exit(wrong)
'''


@dataclass(frozen=True)
class CompileSettings:
    """What the program gave to `torch.compile`, and what came of it."""

    name: str
    # A name, or the program's own function
    backend: Any
    options: Mapping[str, Any]
    is_dynamic: bool
    # If the program's code came from the compiler's cache: a function that runs and judges it again
    cached_code: Callable[..., Any] | None = None

    @property
    def uses_cuda_graphs(self) -> bool:
        if self.name != "inductor":
            return self.name == "cudagraphs"
        return bool(self.options.get("triton.cudagraphs", torch._inductor.config.triton.cudagraphs))


class RegionFunction:
    """The source of a region, in which a Python float is a float again. Dynamo passes those as tensors."""

    def __init__(self, graph: DynamoGraph, floats: Sequence[int]) -> None:
        self.floats = floats
        self.namespace: dict[str, Any] = {}
        self.constants: dict[str, Tensor] = {}
        self.source = self._write(graph.module, "region")
        for place in floats:
            name = graph.placeholders[place].name
            self.source = re.sub(rf"\b{name}\.item\(\)", name, self.source)

    def _write(self, module: fx.GraphModule, name: str) -> str:
        code = module.graph.python_code("self")
        self.namespace.update(code.globals)
        text = code.src[code.src.index("def forward(") :].rstrip()
        text = re.sub(r"^def forward\(self,? ?", f"def {name}(", text)
        text = re.sub(r";  (\w+ = )+None$", "", text, flags=re.MULTILINE)
        parts = []
        for attribute in dict.fromkeys(re.findall(r"\bself\.(\w+)", text)):
            value = getattr(module, attribute)
            if isinstance(value, fx.GraphModule):
                parts.append(self._write(value, f"{name}_{attribute}"))
            else:
                self.constants[f"{name}_{attribute}"] = value
        return "\n\n\n".join([*parts, re.sub(r"\bself\.", f"{name}_", text)])

    def new_function(self, title: str) -> Any:
        """Make a function of which Dynamo has seen nothing. Its `title` must be new too."""
        namespace = {**self.namespace, **self.constants}
        file = f"<{title}>"
        # Dynamo would put all functions that have no source into one wrapper, which it compiles only so often.
        linecache.cache[file] = len(self.source), None, self.source.splitlines(keepends=True), file
        exec(compile(self.source, file, "exec"), namespace)
        return namespace["region"]

    def arguments(self, inputs: Sequence[Any]) -> list[Any]:
        return [value.item() if place in self.floats else value for place, value in enumerate(inputs)]


def region_script(
    function: RegionFunction, call: RegionCall, settings: CompileSettings, earlier: Sequence[Mapping[int, float]]
) -> str:
    """Return the script's text. Its inputs are made up, in the layouts of the program's."""
    imports = ["import os", "import sys", "", "import torch"]
    for name, value in function.namespace.items():
        if name != "torch" and re.search(rf"(?<![\w.]){name}\b", function.source):
            imports.append(_import_line(name, value))
    constants = [f"{name} = {_made_up([value])[0]}" for name, value in function.constants.items()]
    args = function.arguments(call.snapshot.restore())

    contexts = [f"torch.set_grad_enabled({call.state.is_grad_enabled})"]
    contexts += [f"torch.autocast({device!r}, {dtype})" for device, dtype in call.state.autocast.items()]
    options = [f"dynamic={settings.is_dynamic}"]
    setup = ["torch._inductor.config.fallback_random = True  # So that both draw the same numbers"]
    imports.append("import torch._inductor.config")
    if settings.name != "inductor":
        options.append(f"backend={settings.name!r}")
    plain_options = {name: value for name, value in settings.options.items() if isinstance(value, (bool, int, str))}
    if plain_options:
        options.append(f"options={plain_options!r}")
    for name, value in call.state.settings.items():
        if not name.isupper() and value in ("tf32", "bf16"):
            setup.append(f"torch.backends.{name} = {value!r}")
    has_flex_attention = "higher_order.flex_attention" in function.source
    if has_flex_attention:
        setup.append("torch.compiler.allow_in_graph(region)")
    dtypes = {*call.state.autocast.values(), *(value.dtype for value in args if isinstance(value, Tensor))}
    return _SCRIPT.format(
        # Dynamo cannot trace flex attention in this form.
        region="lambda *args: region(*args)" if has_flex_attention else "region",
        version=torch.__version__,
        tensor_function=TENSOR_FUNCTION,
        imports="\n".join(imports),
        functions="\n".join([*constants, function.source]),
        args="\n".join(["[", *(f"        {text}," for text in _made_up(args)), "    ]"]),
        needs_gradient=list(call.is_leaf),
        not_leaves=[place for place, is_leaf in call.is_leaf.items() if not is_leaf],
        context=", ".join(contexts),
        setup="".join(f"{line}\n" for line in setup),
        options=", ".join(options),
        changes=[*map(dict, earlier), {}],
        allowed=0.05 if dtypes & {torch.bfloat16, torch.float16} else 0.003,
    )


def _made_up(values: Sequence[Any]) -> list[str]:
    record = with_inputs(record_call("", "", values, {})[0], values, {})
    return [expression_for(value) for value in record.args]


def _import_line(name: str, value: Any) -> str:
    if isinstance(value, float):
        return f"{name} = float({'nan' if math.isnan(value) else str(value)!r})"
    if isinstance(value, ModuleType):
        return f"import {value.__name__} as {name}"
    home, title = getattr(value, "__module__", None), getattr(value, "__name__", name)
    if home and hasattr(sys.modules.get(home), title):
        return f"from {home} import {title} as {name}"
    return f"# Define {name} here."
