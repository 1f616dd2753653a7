"""Run one program of a Triton kernel by walking its syntax tree."""

from __future__ import annotations

import ast
import builtins
import functools
import inspect
import operator
import time
from collections import ChainMap
from typing import Any, Callable, Iterable, Mapping, Sequence

import triton.language as tl
from triton.runtime.jit import JITFunction

from ..operators.judgements import CannotVerify
from .arithmetic import binary, negative, promoted
from .blocks import NOT_INTERPRETED, Block, as_block, cast
from .language import FUNCTIONS, GridProgram, maximum, minimum
from .memory import Pointer, Window

TOO_SLOW = "a Triton kernel whose programs are too long to interpret"

_OPERATORS = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "truediv",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Pow: "pow",
    ast.LShift: "lshift",
    ast.RShift: "rshift",
    ast.BitAnd: "and_",
    ast.BitOr: "or_",
    ast.BitXor: "xor",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Is: "is_",
    ast.IsNot: "is_not",
    ast.USub: "neg",
    ast.UAdd: "pos",
    ast.Invert: "invert",
    ast.Not: "not_",
}
_PYTHONS_OWN = (float, int, bool, len, list, tuple, getattr, hasattr)
_KERNEL_VALUES = (Block, Pointer, Window)


class _KernelReturned(Exception):
    def __init__(self, value: object) -> None:
        self.value = value


def run_function(function: Any, program: GridProgram, deadline: float, /, *args: object, **kwargs: object) -> Any:
    """Run a kernel, or a function that it calls, until `time.monotonic()` passes the deadline."""
    arguments = function.signature.bind(*args, **kwargs)
    arguments.apply_defaults()
    frame = _Frame(function, program, deadline, {name: plain(value) for name, value in arguments.arguments.items()})
    try:
        frame.run(_parsed(function.src).body)
    except _KernelReturned as returned:
        return returned.value
    return None


def plain(value: Any) -> Any:
    """Return the Python value of a `tl.constexpr`, and anything else as it is."""
    while isinstance(value, tl.constexpr):
        value = value.value
    return value


@functools.lru_cache(maxsize=None)
def _parsed(source: str) -> Any:
    return ast.parse(source).body[0]


@functools.lru_cache(maxsize=None)
def _surroundings(function: Any) -> tuple[Mapping[str, Any], int]:
    """Return the names that a function sees, and the number of the line before its `def`."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or ())
    closure = {name: cell.cell_contents for name, cell in cells}
    lines, first = inspect.getsourcelines(function)
    decorators = next(count for count, line in enumerate(lines) if line.lstrip().startswith("def "))
    return ChainMap(closure, function.__globals__, vars(builtins)), first + decorators - 1


def _apply(name: str, left: Any, right: Any) -> Any:
    if name.startswith("is_") or not (isinstance(left, _KERNEL_VALUES) or isinstance(right, _KERNEL_VALUES)):
        return plain(getattr(operator, name)(left, right))
    if left is None or right is None:
        return name == "ne"
    if isinstance(left, Pointer) and name in ("add", "sub"):
        return left.moved(name, right)
    if isinstance(right, Pointer) and name == "add":
        return right.moved(name, left)
    return binary(name, left, right)


def _as_variable(value: Any) -> Any:
    """Triton turns a Python number into a scalar when it is assigned to a name that is no constexpr."""
    return as_block(value) if isinstance(value, (int, float)) else value


class _Frame:
    """One call of one function. It has a method for each kind of syntax node, named after it."""

    def __init__(self, function: Any, program: GridProgram, deadline: float, variables: dict[str, Any]) -> None:
        self._program = program
        self._deadline = deadline
        self._variables = variables
        self._outside, self._first_line = _surroundings(function.fn)
        self._file = function.fn.__code__.co_filename

    def run(self, statements: Iterable[ast.stmt]) -> None:
        for statement in statements:
            if time.monotonic() > self._deadline:
                raise CannotVerify(TOO_SLOW)
            self._program.line = f"{self._file}:{self._first_line + statement.lineno}"
            self._evaluate(statement)

    def _evaluate(self, node: ast.AST | None) -> Any:
        if node is None:
            return None
        method = getattr(self, f"_on_{type(node).__name__}", None)
        if method is None:
            raise CannotVerify(NOT_INTERPRETED, f"Python's {type(node).__name__}")
        return method(node)

    def _evaluate_all(self, nodes: Iterable[ast.expr]) -> list[Any]:
        values = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                values.extend(self._evaluate(node.value))
            else:
                values.append(self._evaluate(node))
        return values

    # Statements

    def _on_Expr(self, node: ast.Expr) -> None:
        self._evaluate(node.value)

    def _on_Pass(self, node: ast.AST) -> None:
        pass

    _on_Assert = _on_Pass

    def _on_Return(self, node: ast.Return) -> None:
        raise _KernelReturned(self._evaluate(node.value))

    def _on_Assign(self, node: ast.Assign) -> None:
        value = self._evaluate(node.value)
        for target in node.targets:
            self._assign(target, value)

    def _on_AnnAssign(self, node: ast.AnnAssign) -> None:
        value = self._evaluate(node.value)
        if isinstance(node.target, ast.Name) and "constexpr" in ast.dump(node.annotation):
            self._variables[node.target.id] = value
        else:
            self._assign(node.target, value)

    def _on_AugAssign(self, node: ast.AugAssign) -> None:
        value = _apply(_OPERATORS[type(node.op)], self._evaluate(node.target), self._evaluate(node.value))
        self._assign(node.target, value)

    def _assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self._variables[target.id] = _as_variable(value)
        elif isinstance(target, (ast.Tuple, ast.List)):
            for member, part in zip(target.elts, value):
                self._assign(member, part)
        else:
            raise CannotVerify(NOT_INTERPRETED, "an assignment to a part of a value")

    def _on_If(self, node: ast.If) -> None:
        self.run(node.body if self._evaluate(node.test) else node.orelse)

    def _on_While(self, node: ast.While) -> None:
        while self._evaluate(node.test):
            self.run(node.body)

    def _on_For(self, node: Any) -> None:
        limits = self._evaluate_all(node.iter.args)[:3]
        named = {keyword.arg: self._evaluate(keyword.value) for keyword in node.iter.keywords}
        if len(limits) == 1:
            limits = [0, *limits]
        start, end, step = [*limits, named.get("step", 1)][:3]
        is_static = self._evaluate(node.iter.func) is tl.static_range
        widest = promoted(promoted(as_block(start), as_block(end))[0], as_block(step))[0]
        for number in range(int(start), int(end), int(step)):
            counter = as_block(number, widest.dtype)
            counter.is_loaded = any(isinstance(limit, Block) and limit.is_loaded for limit in (start, step))
            self._variables[node.target.id] = number if is_static else counter
            self.run(node.body)

    # Expressions

    def _on_Constant(self, node: ast.Constant) -> Any:
        return node.value

    def _on_JoinedStr(self, node: ast.JoinedStr) -> str:
        """Such text is only ever printed."""
        return ""

    def _on_Name(self, node: ast.Name) -> Any:
        if node.id in self._variables:
            return self._variables[node.id]
        return plain(self._outside[node.id])

    def _on_Tuple(self, node: ast.Tuple | ast.List) -> tuple[Any, ...]:
        return tuple(self._evaluate_all(node.elts))

    _on_List = _on_Tuple

    def _on_Slice(self, node: ast.Slice) -> slice:
        return slice(self._evaluate(node.lower), self._evaluate(node.upper), self._evaluate(node.step))

    def _on_Subscript(self, node: ast.Subscript) -> Any:
        value, index = self._evaluate(node.value), self._evaluate(node.slice)
        if isinstance(value, (Block, Pointer)):
            return value.rearranged(lambda tensor: tensor[index])
        return plain(value[index])

    def _on_Attribute(self, node: ast.Attribute) -> Any:
        value, name = self._evaluate(node.value), node.attr
        if name == "value" and isinstance(value, (int, float, str, tl.dtype)):  # It was a constexpr.
            return value
        if isinstance(value, (*_KERNEL_VALUES, int, float)):
            if name == "T":
                return FUNCTIONS["trans"](value)
            if name not in ("dtype", "type", "shape", "numel", "block_shape", "strides"):
                return functools.partial(self._call_method, name, value)
            value = _as_variable(value)
        return plain(getattr(value, name))

    def _on_BinOp(self, node: ast.BinOp) -> Any:
        return _apply(_OPERATORS[type(node.op)], self._evaluate(node.left), self._evaluate(node.right))

    def _on_Compare(self, node: ast.Compare) -> Any:
        (comparison,), (right,) = node.ops, node.comparators
        return _apply(_OPERATORS[type(comparison)], self._evaluate(node.left), self._evaluate(right))

    def _on_UnaryOp(self, node: ast.UnaryOp) -> Any:
        value, name = self._evaluate(node.operand), _OPERATORS[type(node.op)]
        if not isinstance(value, Block):
            return getattr(operator, name)(value)
        if name == "not_":
            return binary("xor", cast(value, tl.int1), True)
        if name == "invert":
            return binary("xor", value, as_block(-1, value.dtype))
        return negative(value) if name == "neg" else value

    def _on_BoolOp(self, node: ast.BoolOp) -> Any:
        is_and = isinstance(node.op, ast.And)
        blocks = []
        for operand in node.values:
            value = self._evaluate(operand)
            if isinstance(value, Block):
                blocks.append(value)
            elif bool(value) != is_and:
                return value
        if len(blocks) < 2:
            return blocks[0] if blocks else value
        conditions = [cast(block, tl.int1) for block in blocks]
        return functools.reduce(functools.partial(binary, "and_" if is_and else "or_"), conditions)

    def _on_IfExp(self, node: ast.IfExp) -> Any:
        condition = self._evaluate(node.test)
        value = self._evaluate(node.body if condition else node.orelse)
        return _as_variable(value) if isinstance(condition, Block) else value

    def _on_Call(self, node: ast.Call) -> Any:
        function = self._evaluate(node.func)
        kwargs = {str(keyword.arg): self._evaluate(keyword.value) for keyword in node.keywords}
        return self._call(function, self._evaluate_all(node.args), kwargs)

    def _call_method(self, name: str, value: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(self._built_in(name) or getattr(tl, name), [value, *args], kwargs)

    def _built_in(self, name: str) -> Callable[..., Any] | None:
        function = FUNCTIONS.get(name) or getattr(self._program, name, None)
        return functools.partial(self._call_built_in, function) if function else None

    def _call_built_in(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        args = tuple(map(self._callable, args))
        return function(*args, **{name: self._callable(value) for name, value in kwargs.items()})

    def _callable(self, value: Any) -> Any:
        if isinstance(value, JITFunction):
            return functools.partial(run_function, value, self._program, self._deadline)
        return value

    def _call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if isinstance(function, functools.partial):  # One of ours
            return function(*args, **kwargs)
        name = getattr(function, "__name__", "")
        is_tritons = str(getattr(function, "__module__", "")).startswith("triton.language")
        built_in = self._built_in(name) if is_tritons and not inspect.ismethod(function) else None
        if built_in:
            return built_in(*args, **kwargs)
        if isinstance(function, JITFunction):
            return self._callable(function)(*args, **kwargs)
        has_kernel_values = any(isinstance(value, _KERNEL_VALUES) for value in args)
        if function in (min, max):
            pairwise = minimum if function is min else maximum
            return functools.reduce(pairwise, args) if has_kernel_values else function(*args)
        if function is print:
            return None
        if function is isinstance and args[1] in (tl.tensor, tl.constexpr):
            return has_kernel_values == (args[1] is tl.tensor)
        # What is left must be a function of constants, such as `dtype.is_int()`.
        if function not in _PYTHONS_OWN and (has_kernel_values or getattr(function, "__triton_builtin__", False)):
            raise CannotVerify(NOT_INTERPRETED, name)
        return plain(function(*args, **kwargs))
