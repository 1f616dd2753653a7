"""In a child: the preload imports and then torch, with a record of what they did."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import sys
import sysconfig
from types import FrameType
from typing import Any, Iterator

from ..failures import describe_exception
from ..journal import Journal
from .preload_names import add_working_folder, is_absent, unknown_preload
from .python_settings import keeping_process_state, reset_interpreter

# One for the process, like `sys.modules`. Forked workers inherit it.
record: dict[str, Any] = {"failure": None, "changes": {}, "brought": {}}


def make_imports(boot: dict[str, Any], journal: Journal | None) -> None:
    before = dict(os.environ)
    add_working_folder(boot["preload"])
    reset_interpreter()
    with without_collector(), keeping_process_state(), _watching_environ() as setters:
        for name in (*boot["preload"], "torch"):
            if journal:
                journal.write("importing", module=name)
            known = set(sys.modules)
            _attempt(name, _import, name)
            reset_interpreter()
            if name != "torch":
                record["brought"][name] = _third_party([new for new in list(sys.modules) if new not in known])
    for name in {*before, *os.environ}:
        if before.get(name) != os.environ.get(name):
            change = {"before": before.get(name), "after": os.environ.get(name), "by": setters.get(name, [])}
            record["changes"][name] = change
    for statement in boot["statements"]:
        _attempt(statement, exec, statement, {"os": os, "torch": sys.modules.get("torch")})


def _import(name: str) -> None:
    process = os.getpid()
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        if name.partition(".")[0] == "torch" or not is_absent(name, error):
            raise
        raise unknown_preload(error.name or name) from None
    finally:
        if os.getpid() != process:  # The module forked, and only one of the two may serve.
            os._exit(0)


def _attempt(name: str, function: Any, *arguments: Any) -> None:
    try:
        function(*arguments)
    except BaseException as error:
        if record["failure"] is None:
            failure = describe_exception(error)
            failure["message"] = f"import {name} failed: {failure['message']}"
            record["failure"] = {**failure, "facts": {"failed_import": name}}


@contextlib.contextmanager
def without_collector() -> Iterator[None]:
    """Big imports make no garbage, yet spend a fifth of their time looking for it."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextlib.contextmanager
def _watching_environ() -> Iterator[dict[str, list[str]]]:
    """Gives, for each variable set meanwhile, the chain of imports that set it."""
    setters: dict[str, list[str]] = {}
    kind: Any = type(os.environ)
    set_item = kind.__setitem__

    def watched(environ: Any, name: Any, value: Any) -> None:
        chain: list[str] = []
        frame: FrameType | None = sys._getframe(1)
        while frame:
            module = frame.f_globals.get("__name__", "__")
            if frame.f_code.co_name == "<module>" and not module.startswith("__") and module not in chain:
                chain.insert(0, module)
            frame = frame.f_back
        setters[os.fsdecode(name)] = chain
        set_item(environ, name, value)

    kind.__setitem__ = watched
    try:
        yield setters
    finally:
        kind.__setitem__ = set_item


def _third_party(modules: list[str]) -> list[str]:
    """Top-level packages outside the standard library, innermost first: the order their imports ended in."""
    standard = sysconfig.get_path("stdlib")
    found = []
    for name in modules:
        file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
        if "." in name or name.startswith("_") or not isinstance(file, str):
            continue
        if "-packages" in file or not file.startswith(standard):
            found.append(name)
    return found
