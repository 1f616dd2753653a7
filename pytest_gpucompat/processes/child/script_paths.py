"""In a child: make a script's changes to `sys.path` between its imports, without running the script."""

from __future__ import annotations

import ast
import contextlib
import copy
import inspect
import itertools
import os
import pathlib
import sys
import warnings
from pathlib import Path
from types import FunctionType
from typing import Any, Callable, Container, Dict, Generator, Iterator

from ..scripts import Block, Position, ScriptImport

# The variables of the script, or of one call of a function in it.
Scope = Dict[str, Any]

_MOST_ROUNDS_OF_A_LOOP = 200
_DEEPEST_CALL = 5
# The name under which the script's statements find `PathFollower._guarded`.
_GUARD = "__harmless__"
_SIMPLE_STATEMENTS = (ast.AnnAssign, ast.Assign, ast.AugAssign, ast.Delete, ast.Expr, ast.Import, ast.ImportFrom)

# The calls that may change `sys.path`.
_CHANGES_A_LIST = ("append", "clear", "extend", "insert", "pop", "remove", "reverse")
# site's, and that of the package rootutils.
_ADDS_A_FOLDER = ("addsitedir", "setup_root")
# What a followed statement may call: functions by module, and methods of paths.
_HARMLESS_FUNCTIONS = {
    "builtins": "all any bool enumerate globals int isinstance iter len list next range reversed set str tuple",
    "glob": "glob iglob",
    "importlib.util": "find_spec",
    "inspect": "currentframe getabsfile getfile getsourcefile",
    "os": "chdir fspath getcwd getenv listdir",
    "os.path": """abspath basename dirname exists expanduser expandvars isabs isdir isfile join normpath realpath
        relpath split splitext""",
    "pathlib": "Path PosixPath PurePath PurePosixPath",
    "platform": "machine system",
    "pyrootutils": "find_root setup_root",
    "rootutils": "find_root setup_root",
    "site": "addsitedir",
}
_HARMLESS_PATH_METHODS = """__str__ absolute as_posix cwd exists expanduser glob home is_dir is_file iterdir joinpath
    relative_to resolve rglob with_name with_suffix""".split()


class ScriptPaths:
    """Keeps `sys.path` as the preloaded scripts would have it. It is told of each import, just before it is made."""

    def __init__(self, failed: Container[Block]) -> None:
        self._failed = failed
        self._followers: dict[str, PathFollower] = {}

    @property
    def missed_a_change(self) -> bool:
        return any(follower.missed_a_change for follower in self._followers.values())

    def prepare_for(self, wanted: ScriptImport) -> None:
        for script, follower in self._followers.items():
            if script != wanted.script:
                follower.finish()
        if wanted.script:
            if wanted.script not in self._followers:
                self._followers[wanted.script] = PathFollower(wanted.script, self._failed)
            self._followers[wanted.script].advance(wanted.position)


class PathFollower:
    """Goes through one script, and carries out only the statements that bear on `sys.path`.

    It starts at the script's top. `advance` takes it to each import in turn, and `finish` to the end; it never goes
    back. Every call in a statement is refused unless it is known to be harmless. A refused statement is passed over.
    """

    def __init__(self, script: str, failed: Container[Block]) -> None:
        """`failed`: the `try` blocks in which an import has failed so far."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(Path(script).read_bytes(), script)
        # True once a change could not be made, so that the script may find modules which we do not.
        self.missed_a_change = False
        self._script, self._failed = script, failed
        self._statements = _PathStatements(tree)
        self._depth = 0
        self._globals: Scope = {"__name__": "__main__", "__file__": script, _GUARD: self._guarded}
        self._steps = self._run(tree.body, self._globals)
        self._position: Position = (0, 0)

    def advance(self, position: Position) -> None:
        """Carries out what stands before that place in the script."""
        while self._position < position:
            self._position = next(self._steps, position)

    def finish(self) -> None:
        self.advance((sys.maxsize, 0))

    def _run(self, body: list[ast.stmt], scope: Scope) -> Iterator[Position]:
        """Pauses before each statement."""
        for node in body:
            yield node.lineno, node.col_offset
            if not self._statements.matters(node):
                self.missed_a_change |= self._statements.calls_an_imported_change(node)
                continue
            if isinstance(node, ast.If):
                yield from self._run_if(node, scope)
            elif isinstance(node, ast.For):
                yield from self._run_for(node, scope)
            elif isinstance(node, ast.While):
                yield from self._run_while(node, scope)
            elif isinstance(node, ast.Try):
                yield from self._run_try(node, scope)
            elif isinstance(node, (ast.With, ast.ClassDef)):
                yield from self._run(node.body, scope)
            elif isinstance(node, ast.FunctionDef):
                scope[node.name] = _ScriptFunction(node, self._call)
            elif isinstance(node, (ast.Break, ast.Continue)):
                raise _Jumped(node)
            elif isinstance(node, ast.Return):
                raise _ScriptReturned(self._evaluate(node.value, scope) if node.value else None)
            elif isinstance(node, _SIMPLE_STATEMENTS):
                self._run_simple(node, scope)
            else:
                self._pass_over(node, scope)

    def _run_if(self, node: ast.If, scope: Scope) -> Iterator[Position]:
        try:
            chosen = node.body if self._evaluate(node.test, scope) else node.orelse
        except Exception:
            # As with its imports, every branch counts, and none ends the loop around it.
            with contextlib.suppress(_Jumped):
                yield from self._run([*node.body, *node.orelse], scope)
        else:
            yield from self._run(chosen, scope)

    def _run_for(self, node: ast.For, scope: Scope) -> Iterator[Position]:
        try:
            values = list(itertools.islice(self._evaluate(node.iter, scope), _MOST_ROUNDS_OF_A_LOOP))
        except Exception:
            _forget_names_in(node.target, scope)
            yield from self._run_round(node, scope)
            return
        assignment = ast.copy_location(ast.Assign([node.target], ast.Name("__value__", ast.Load())), node)
        for value in values:
            scope["__value__"] = value
            self._run_simple(assignment, scope)
            if not (yield from self._run_round(node, scope)):
                break

    def _run_while(self, node: ast.While, scope: Scope) -> Iterator[Position]:
        for _ in range(_MOST_ROUNDS_OF_A_LOOP):
            try:
                if not self._evaluate(node.test, scope):
                    break
            except Exception:
                yield from self._run_round(node, scope)
                break
            if not (yield from self._run_round(node, scope)):
                break

    def _run_round(self, loop: ast.For | ast.While, scope: Scope) -> Generator[Position, None, bool]:
        """Goes through a loop's body once, and returns whether the loop goes on."""
        try:
            yield from self._run(loop.body, scope)
        except _Jumped as jumped:
            return isinstance(jumped.args[0], ast.Continue)
        return True

    def _run_try(self, node: ast.Try, scope: Scope) -> Iterator[Position]:
        yield from self._run(node.body, scope)
        for handler in node.handlers:
            yield handler.lineno, handler.col_offset  # Only now have the imports of the body been tried.
            if f"{self._script}:{node.lineno}" in self._failed:
                yield from self._run(handler.body, scope)
        if f"{self._script}:{node.lineno}" not in self._failed:
            yield from self._run(node.orelse, scope)
        yield from self._run(node.finalbody, scope)

    def _run_simple(self, node: ast.stmt, scope: Scope) -> None:
        before = list(sys.path)
        try:
            self._refuse_other_effects(node)
            statement = _GuardCalls().visit(copy.deepcopy(node))
            module = ast.fix_missing_locations(ast.Module([statement], []))
            with self._as_the_script():
                exec(compile(module, self._script, "exec", dont_inherit=True), scope)
        except (Exception, SystemExit):
            self._pass_over(node, scope)
        # The working folder is put back after the imports. Python passes over an entry that is no string.
        entries = [entry for entry in sys.path if isinstance(entry, str)]
        sys.path[:] = [entry if entry in before else os.path.abspath(entry) for entry in entries]

    def _pass_over(self, node: ast.stmt, scope: Scope) -> None:
        _forget_names_in(node, scope)
        self.missed_a_change |= self._statements.changes_the_path(node)

    def _refuse_other_effects(self, node: ast.stmt) -> None:
        """A statement may set variables and `sys.path`, and no other object's attribute or item."""
        for part in ast.walk(node):
            if isinstance(part, (ast.Attribute, ast.Subscript)) and not isinstance(part.ctx, ast.Load):
                target = part.value if isinstance(part, ast.Subscript) else part
                if not self._statements.is_sys_path(target):
                    raise _NotFollowed

    def _evaluate(self, node: ast.expr, scope: Scope) -> Any:
        expression = ast.fix_missing_locations(ast.Expression(_GuardCalls().visit(copy.deepcopy(node))))
        with self._as_the_script():
            return eval(compile(expression, self._script, "eval", dont_inherit=True), scope)

    @contextlib.contextmanager
    def _as_the_script(self) -> Iterator[None]:
        arguments, sys.argv = sys.argv, [self._script]
        try:
            yield
        finally:
            sys.argv = arguments

    def _guarded(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Gives what to call in place of `function`. Raises _NotFollowed if that may do harm."""
        if isinstance(function, _ScriptFunction):
            return function
        if function is map:
            return lambda applied, *lists: map(self._guarded(applied), *lists)
        if function is sorted:
            return lambda values, key=str, reverse=False: sorted(values, key=self._guarded(key), reverse=reverse)
        if not _is_harmless(function):
            raise _NotFollowed
        return function

    def _call(self, node: ast.FunctionDef, arguments: tuple[Any, ...], keywords: Scope) -> Any:
        if self._depth >= _DEEPEST_CALL:
            raise _NotFollowed
        # A lambda with the function's parameters lets Python match the arguments to them.
        parameters = copy.deepcopy(node.args)
        for parameter in ast.walk(parameters):
            if isinstance(parameter, ast.arg):
                parameter.annotation = None
        stand_in = self._evaluate(ast.Lambda(parameters, ast.Constant(None)), self._globals)
        bound = inspect.signature(stand_in).bind(*arguments, **keywords)
        bound.apply_defaults()
        self._depth += 1
        try:
            for _ in self._run(node.body, {**self._globals, **bound.arguments}):
                pass
        except _ScriptReturned as returned:
            return returned.args[0]
        finally:
            self._depth -= 1
        return None


class _NotFollowed(Exception):
    """Only running the script would tell."""


class _ScriptReturned(BaseException):
    """Carries the result of a function of the script to its caller."""


class _Jumped(BaseException):
    """Carries a `break` or a `continue` to its loop."""


class _ScriptFunction:
    """A function that the script defines. Calling it follows its body, and does not run it."""

    def __init__(self, node: ast.FunctionDef, follow: Callable[[ast.FunctionDef, tuple[Any, ...], Scope], Any]) -> None:
        self._node, self._follow = node, follow

    def __call__(self, *arguments: object, **keywords: object) -> Any:
        return self._follow(self._node, arguments, keywords)


class _GuardCalls(ast.NodeTransformer):
    """Rewrites each `function(...)` as `__harmless__(function)(...)`."""

    def visit_Call(self, node: ast.Call) -> ast.Call:
        self.generic_visit(node)
        node.func = ast.Call(ast.Name(_GUARD, ast.Load()), [node.func], [])
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        node.annotation = ast.Constant(None)
        return self.generic_visit(node)


def _is_harmless(function: Callable[..., Any]) -> bool:
    """Whether a function is known to write no file and to run none of the script's code."""
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
    if type(owner) in (str, list, tuple, dict):
        return name != "sort"  # Its key could be any function.
    if isinstance(owner, pathlib.PurePath) or owner is pathlib.Path:
        return name in _HARMLESS_PATH_METHODS
    if owner is os.environ:
        return name == "get"
    for module, names in _HARMLESS_FUNCTIONS.items():
        if any(function is getattr(sys.modules.get(module), known, _NotFollowed) for known in names.split()):
            return True
    return False


def _forget_names_in(node: ast.AST, scope: Scope) -> None:
    """Drops the variables that a statement would have set, since their old values would be wrong."""
    for part in ast.walk(node):
        if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store):
            scope.pop(part.id, None)


class _PathStatements:
    """The statements that change `sys.path`, and those that give a value to a name which these use."""

    def __init__(self, tree: ast.Module) -> None:
        self._imported = _imported_names(tree)
        self._changing_functions: set[str] = set()
        self._needed_names: set[str] = set()
        self._chosen: set[ast.stmt] = set()
        if not any(map(self._is_a_change, ast.walk(tree))):
            return
        # Each round can find names that make earlier statements matter.
        count = -1
        while count < len(self._chosen) + len(self._changing_functions):
            count = len(self._chosen) + len(self._changing_functions)
            self._choose_among(tree.body)

    def matters(self, statement: ast.stmt) -> bool:
        return statement in self._chosen

    def changes_the_path(self, statement: ast.stmt) -> bool:
        return any(map(self._is_a_change, ast.walk(statement)))

    def calls_an_imported_change(self, statement: ast.stmt) -> bool:
        """Whether the statement calls a function of another module that seems to change `sys.path`."""
        if not (isinstance(statement, (ast.Expr, ast.Assign)) and isinstance(statement.value, ast.Call)):
            return False
        module, _, name = self._full_name(statement.value.func).rpartition(".")
        function = getattr(sys.modules.get(module), "__dict__", {}).get(name)
        if not isinstance(function, FunctionType):
            return False
        used = set(function.__code__.co_names)
        return "addsitedir" in used or ({"sys", "path"} <= used and not used.isdisjoint(_CHANGES_A_LIST))

    def _choose_among(self, body: list[ast.stmt], exits: tuple[type, ...] = ()) -> bool:
        """Returns whether any statement of `body` matters. `exits`: the kinds that leave a block which matters."""
        for statement in body:
            own_nodes = list(_own_nodes(statement))
            if isinstance(statement, ast.FunctionDef):
                if self.changes_the_path(statement):
                    self._changing_functions.add(statement.name)
                matters = statement.name in self._needed_names
                if matters:
                    self._choose_among(statement.body, (ast.Return,))
            else:
                inner_exits = exits
                if isinstance(statement, (ast.For, ast.While)) and self.matters(statement):
                    inner_exits = (*exits, ast.Break, ast.Continue)
                holds_one = [self._choose_among(block, inner_exits) for block in _blocks_of(statement)]
                matters = isinstance(statement, exits) or any(holds_one) or any(map(self._bears_on_the_path, own_nodes))
            if matters:
                self._chosen.add(statement)
                self._needed_names |= _names_read(own_nodes)
        return any(map(self.matters, body))

    def _bears_on_the_path(self, node: ast.AST) -> bool:
        if self._is_a_change(node) or _called_name(node) == "chdir":
            return True
        if isinstance(node, ast.alias):
            return node.name == "*" or (node.asname or node.name.partition(".")[0]) in self._needed_names
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _CHANGES_A_LIST:
            return isinstance(node.func.value, ast.Name) and node.func.value.id in self._needed_names
        return isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id in self._needed_names

    def _is_a_change(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Call):
            name = _called_name(node)
            if isinstance(node.func, ast.Attribute):
                return name in _ADDS_A_FOLDER or (name in _CHANGES_A_LIST and self.is_sys_path(node.func.value))
            return name in _ADDS_A_FOLDER or name in self._changing_functions
        if isinstance(node, ast.AugAssign):
            return self.is_sys_path(node.target)
        if isinstance(node, (ast.Attribute, ast.Subscript)) and not isinstance(node.ctx, ast.Load):
            return self.is_sys_path(node.value if isinstance(node, ast.Subscript) else node)
        return False

    def is_sys_path(self, node: ast.expr) -> bool:
        return self._full_name(node) in ("sys.path", "os.sys.path")

    def _full_name(self, node: ast.expr) -> str:
        """Gives "os.path.join" for `osp.join`, say. The result starts with no name unless that was imported."""
        if isinstance(node, ast.Attribute):
            return f"{self._full_name(node.value)}.{node.attr}"
        name = getattr(node, "id", "")
        return self._imported.get(name, "sys" if name == "sys" else "")


def _imported_names(tree: ast.Module) -> dict[str, str]:
    """Gives the full dotted name behind each name that an import binds."""
    names = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            names.update({alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names})
        elif isinstance(node, ast.Import):
            for alias in node.names:
                package = alias.name.partition(".")[0]
                names[alias.asname or package] = alias.name if alias.asname else package
    return names


def _called_name(node: ast.AST) -> str:
    if not isinstance(node, ast.Call):
        return ""
    return getattr(node.func, "attr", getattr(node.func, "id", ""))


def _names_read(nodes: list[ast.AST]) -> set[str]:
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}


def _blocks_of(statement: ast.stmt) -> list[list[ast.stmt]]:
    blocks = [getattr(statement, field, []) for field in ("body", "orelse", "finalbody")]
    return blocks + [handler.body for handler in getattr(statement, "handlers", [])]


def _own_nodes(statement: ast.stmt) -> Iterator[ast.AST]:
    """The nodes of a statement, without the statements inside it."""
    yield statement
    for child in ast.iter_child_nodes(statement):
        if not isinstance(child, (ast.stmt, ast.ExceptHandler)):
            yield from ast.walk(child)
