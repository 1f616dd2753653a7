"""Put a hook in front of a function, an `autograd.Function` or an operator, however the program reaches it.

torch.compile does not see the hooks. They use torch's `_SingleLevelFunction`, `OpOverload._op` and `_OpNamespace`, and
all of this holds for torch 2.4 and later.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import sys
import weakref
from types import FunctionType, ModuleType
from typing import Any, Callable

import torch

from .imports import after_import

# Called with a call's arguments, its keyword arguments, and the function that takes those and makes the call
Hook = Callable[[Any, Any, Callable[..., Any]], Any]

# Older torch does not let it be imported.
_set_eval_frame = torch._C._dynamo.eval_frame.set_eval_frame

# The code that `hook_function` gives a function
_REDIRECTION = """
def enclosing({cells}):
    def redirected{signature}:
        if False:
            [{cells}]
        if {prefix}is_compiling():
            return {prefix}usual({arguments})
        return {prefix}hooked({arguments})
    return redirected
"""
_redirection_numbers = itertools.count()


def with_hook(hook: Hook, usual: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that calls `hook` in the place of `usual`.

    The compiler is off in the hook, and as the program had it in `usual`, so that it compiles what it did before.
    """

    def hooked(*args: object, **kwargs: object) -> Any:
        __tracebackhide__ = True
        compiler = _set_eval_frame(None)
        try:
            return hook(args, kwargs, functools.partial(_resume, compiler, usual))
        finally:
            _set_eval_frame(compiler)

    _skip_frames(hooked.__code__)
    return hooked


def wrap_uncompiled(owner: object, name: str, around: Callable[..., Any]) -> None:
    """Have `around` called in a function's place, if this torch has it, with the original as its first argument."""
    usual = getattr(owner, name, None)
    if usual is None:
        return
    wrapper = functools.wraps(usual)(with_hook(lambda args, kwargs, run: around(run, *args, **kwargs), usual))
    setattr(owner, name, staticmethod(wrapper) if name == "__new__" else wrapper)


def is_under_compile(usual: Callable[..., Any]) -> bool:
    """Tell from the function that a hook was given whether torch.compile will compile what that runs."""
    return isinstance(usual, functools.partial) and usual.func is _resume and bool(usual.args[0])


def hook_function(function: Any, hook: Hook, undo: contextlib.ExitStack) -> None:
    """Give a Python function code with the same parameters that calls the hook. torch.compile traces the old code.

    The function stays the same object, so every alias of it is covered.
    """
    code = function.__code__
    usual = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, function.__closure__)
    usual.__kwdefaults__ = function.__kwdefaults__
    parameters, arguments = [], []
    for parameter in inspect.signature(usual).parameters.values():
        parameters.append(inspect.Parameter(parameter.name, parameter.kind))
        is_keyword = parameter.kind == parameter.KEYWORD_ONLY
        arguments.append(f"{parameter.name}={parameter.name}" if is_keyword else str(parameters[-1]))
    prefix = f"_gpucompat_{next(_redirection_numbers)}_"
    cells = [f"{prefix}cell{place}" for place in range(len(code.co_freevars))]  # The count must stay the same.
    source = _REDIRECTION.format(
        cells=", ".join(cells), signature=inspect.Signature(parameters), prefix=prefix, arguments=", ".join(arguments)
    )
    made: dict[str, Any] = {}
    exec(compile(source, __file__, "exec"), made)
    helpers = {"is_compiling": torch.compiler.is_dynamo_compiling, "usual": usual, "hooked": with_hook(hook, usual)}
    # These stay, since code that was compiled meanwhile refers to them.
    function.__globals__.update({prefix + name: helper for name, helper in helpers.items()})
    _set_until_undone(function, "__code__", made["enclosing"](*cells).__code__.replace(co_name=code.co_name), undo)
    if "__wrapped__" not in vars(function):  # Where `inspect` and TorchScript look for the source
        usual.__annotations__ = function.__annotations__
        function.__wrapped__ = usual
        undo.callback(vars(function).pop, "__wrapped__", None)


def hook_autograd_function(function_class: Any, hook: Hook, undo: contextlib.ExitStack) -> None:
    """Put a class behind `Function`, whose `apply` calls ours. That also covers an earlier `op = MyFunction.apply`."""

    def usual(called: Any, /, *args: object, **kwargs: object) -> Any:
        return super(behind, called).apply(*args, **kwargs)

    def hook_if_ours(args: Any, kwargs: Any, apply: Callable[..., Any]) -> Any:
        __tracebackhide__ = True
        if args[0].forward is not function_class.forward:  # A subclass that computes something else
            return apply(*args, **kwargs)
        return hook(args[1:], kwargs, functools.partial(apply, args[0]))

    _skip_frames(usual.__code__)
    base = torch.autograd.function._SingleLevelFunction
    behind: Any = type(base)("Referenced", (base,), {"apply": classmethod(with_hook(hook_if_ours, usual))})
    _set_until_undone(function_class, "__bases__", (*function_class.__bases__, behind), undo)


def hook_operator(operator: Any, hook: Hook, undo: contextlib.ExitStack) -> None:
    """Hook one overload, or a packet. The call is seen above autograd, unless it comes from C++ or TorchScript."""
    _set_until_undone(operator, "_op", functools.wraps(operator._op)(with_hook(hook, operator._op)), undo)


def hook_by_name(owner: Any, name: str, hook: Hook, undo: contextlib.ExitStack) -> None:
    """Replace any other callable, such as a compiled extension's, in its owner and in the modules that imported it."""
    usual = getattr(owner, name)
    hooked = functools.wraps(usual)(with_hook(hook, usual))
    _set_until_undone(owner, name, hooked, undo)
    for module in list(sys.modules.values()):
        if type(module) is ModuleType:
            for alias in [alias for alias, value in list(vars(module).items()) if value is usual]:
                _set_until_undone(module, alias, hooked, undo)


def after_each_new_operator(action: Callable[[], None], undo: contextlib.ExitStack) -> None:
    """Call `action` whenever `torch.ops.namespace.name` has been looked up for the first time."""

    def hook(args: Any, kwargs: Any, look_up: Callable[..., Any]) -> Any:
        packet = look_up(*args, **kwargs)
        action()
        return packet

    namespace = torch._ops._OpNamespace
    _set_until_undone(namespace, "__getattr__", with_hook(hook, namespace.__getattr__), undo)


def run_backward_through(node: Any, run: Callable[[Callable[[], Any]], Any]) -> None:
    """Have the autograd engine pass one Python node's backward to `run`. It looks `apply` up on the node itself."""
    reference, usual = weakref.ref(node), type(node).apply
    earlier = vars(node).get("apply")

    def hook(args: Any, kwargs: Any, apply: Callable[..., Any]) -> Any:
        __tracebackhide__ = True
        return run(functools.partial(apply, *args) if earlier else functools.partial(apply, reference(), *args))

    node.apply = with_hook(hook, earlier or usual)


def _resume(compiler: object, usual: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
    __tracebackhide__ = True
    _set_eval_frame(compiler)
    try:
        return usual(*args, **kwargs)
    finally:
        _set_eval_frame(None)


@functools.lru_cache(maxsize=None)
def _skip_frames(code: Any) -> None:
    """Have the compiler pass over a function's own frames, and go on to what it calls."""

    def skip(dynamo: ModuleType) -> None:
        dynamo.eval_frame.skip_code(code)

    after_import("torch._dynamo", skip)


def _set_until_undone(owner: Any, name: str, value: object, undo: contextlib.ExitStack) -> None:
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)
