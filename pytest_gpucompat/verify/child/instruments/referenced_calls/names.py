"""Find what a reference's name stands for, without importing anything that the program has not."""

from __future__ import annotations

import contextlib
import importlib.util
import inspect
import sys
import traceback
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path
from types import FrameType, FunctionType, ModuleType
from typing import Any, Callable, Mapping

import torch

from ....references.comparing import Parameters
from ...patches import hooking
from ...patches.hooking import Hook

_OPERATORS = "torch.ops."
_MISSING = object()


@dataclass(frozen=True)
class Target:
    """Something that has a reference, and where it was found."""

    value: Any
    owner: Any
    attribute: str

    def install(self, make_hook: Callable[[Parameters], Hook], undo: contextlib.ExitStack) -> None:
        """Put a hook in front of it. Raises TypeError if it is nothing that can be called."""
        value = self.value
        if isinstance(value, torch._ops.OpOverloadPacket):
            overloads = [getattr(value, name) for name in value.overloads()]
            hooking.hook_operator(value, make_hook(_parameters_of_operator(overloads[0])), undo)
            for overload in overloads:
                hooking.hook_operator(overload, make_hook(_parameters_of_operator(overload)), undo)
        elif isinstance(value, torch._ops.OpOverload):
            hooking.hook_operator(value, make_hook(_parameters_of_operator(value)), undo)
        elif isinstance(value, torch.autograd.function.FunctionMeta):
            takes_ctx = value.setup_context is torch.autograd.Function.setup_context
            hooking.hook_autograd_function(value, make_hook(Parameters.of(value.forward, int(takes_ctx))), undo)
        elif isinstance(value, FunctionType):
            hooking.hook_function(value, make_hook(Parameters.of(value)), undo)
        elif callable(value) and not isinstance(value, (type, torch.nn.Module)) and not hasattr(value, "arg_names"):
            hooking.hook_by_name(self.owner, self.attribute, make_hook(Parameters.of(value)), undo)
        else:
            kind = "Triton kernel" if hasattr(value, "arg_names") else type(value).__name__
            raise TypeError(f"it is a {kind}, and no function, method, autograd.Function or operator")


def _parameters_of_operator(overload: Any) -> Parameters:
    arguments = overload._schema.arguments
    defaults = {argument.name: argument.default_value for argument in arguments if argument.has_default_value()}
    return Parameters([argument.name for argument in arguments if not argument.kwarg_only], defaults)


def find_target(name: str, running: Mapping[str, Mapping[str, Any]]) -> Target | None:
    """Return None if it does not exist yet. `running` has the globals of modules whose code is still running."""
    parts = name.split(".")
    for count in range(len(parts) - 1, 0, -1):
        module_name = ".".join(parts[:count])
        module = sys.modules.get(module_name)
        if name.startswith(_OPERATORS) or (module is None and module_name not in running):
            continue
        variables = running.get(module_name) or vars(module)
        owner, value = module, variables.get(parts[count], _MISSING)
        for attribute in parts[count + 1 :]:
            owner, value = value, _attribute(value, attribute)
        if value is not _MISSING:
            return Target(_what_is_called(value, owner, parts[-1]), owner, parts[-1])
    return _find_operator(parts[2:] if name.startswith(_OPERATORS) else parts)


def _attribute(owner: Any, name: str) -> Any:
    if isinstance(owner, ModuleType):  # Its `__getattr__` might import something.
        return vars(owner).get(name, _MISSING)
    return getattr(owner, name, _MISSING)


def _what_is_called(value: Any, owner: Any, attribute: str) -> Any:
    if isinstance(owner, type) and issubclass(owner, torch.autograd.Function) and attribute in ("apply", "forward"):
        return owner
    if inspect.ismethod(value):
        is_apply = isinstance(value.__self__, torch.autograd.function.FunctionMeta) and value.__name__ == "apply"
        return value.__self__ if is_apply else value.__func__
    if isinstance(value, type) and issubclass(value, torch.nn.Module):
        return _attribute(value, "forward")
    if type(value).__name__ == "CustomOpDef":
        return value._opoverload.overloadpacket
    return value


def _find_operator(parts: list[str]) -> Target | None:
    """Take "namespace.name" or "namespace.name.overload"."""
    namespace = vars(torch.ops).get(parts[0]) if len(parts) in (2, 3) else None
    packet = vars(namespace).get(parts[1]) if isinstance(namespace, torch._ops._OpNamespace) else None
    if packet is None:
        return None
    if len(parts) == 2 or packet.overloads() == parts[2:]:
        return Target(packet, namespace, parts[1])
    return Target(getattr(packet, parts[2]), packet, parts[2]) if parts[2] in packet.overloads() else None


def running_modules() -> dict[str, FrameType]:
    """Return the frames of the modules that are being run or imported. A script goes by its file's name too."""
    frames = {}
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name != "<module>":
            continue
        name = frame.f_globals.get("__name__", "")
        frames[name] = frame
        if name in ("__main__", "__mp_main__"):
            spec = frame.f_globals.get("__spec__")
            frames["__main__"] = frames[spec.name if spec else Path(frame.f_code.co_filename).stem] = frame
    return frames


def why_missing(name: str, folders: list[str]) -> str | None:
    """Say why a name that was never found cannot exist. Return None if the program has only not imported it.

    A module in one of `folders` exists, since another process of the program may be run from there.
    """
    parts = name.split(".")
    if name.startswith(_OPERATORS):
        if len(parts) > 3 and hasattr(getattr(torch.ops, parts[2]), parts[3]) and _find_operator(parts[2:]):
            return None
        return f"there is no operator {name}"
    search_path = None
    for count, part in enumerate(parts, 1):
        module_name = ".".join(parts[:count])
        module = sys.modules.get(module_name)
        main_file = getattr(sys.modules["__main__"], "__file__", None) or ""
        if module is None and count == 1 and Path(main_file).stem == part:
            module = sys.modules["__main__"]
        if module is not None:
            search_path = list(vars(module).get("__path__", ()))
            continue
        spec = importlib.util.find_spec(part) if search_path is None else None
        spec = spec or PathFinder.find_spec(part, folders if search_path is None else search_path)
        if spec is None and count == 1:
            return f"there is no module {part}"
        if spec is None:
            parent = ".".join(parts[: count - 1])
            is_loaded = parent in sys.modules or parent == Path(main_file).stem
            loaded_lazily = "__getattr__" in vars(sys.modules.get(parent, sys))
            return f"{parent} has no {'.'.join(parts[count - 1 :])}" if is_loaded and not loaded_lazily else None
        search_path = list(spec.submodule_search_locations or ())
    return None
