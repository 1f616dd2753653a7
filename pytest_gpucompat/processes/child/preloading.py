"""In a child: import the modules to preload and then torch, and record what those imports did."""

from __future__ import annotations

import contextlib
import difflib
import gc
import importlib
import importlib.machinery
import importlib.util
import os
import pkgutil
import sys
import sysconfig
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Callable, Iterable, Iterator, Mapping

from ...model.findings import CheckFailed, Finding
from ...model.words import Blame, Confidence, Severity
from ...options import spelled
from ..channel import Channel
from ..failures import failure_from
from ..jobs import EnvironChange, JobResult, ProcessFacts
from ..messages import ImportPlan, ImportStarted
from ..scripts import Block, ScriptImport
from .global_settings import keeping_process_state, reset_interpreter
from .script_paths import ScriptPaths

# For suggesting a module in place of a misspelt one. Among thousands of installed names, a looser match is chance.
_LEAST_LIKENESS = 0.75


@dataclass
class ImportRecord:
    """What `make_imports` did in this process."""

    # Of the first import or statement that failed.
    failure: JobResult | None = None
    changes: dict[str, EnvironChange] = field(default_factory=dict)
    # By preload, the third-party packages that it imported.
    brought: dict[str, list[str]] = field(default_factory=dict)


# One for the process, like `sys.modules`. Forked workers inherit it.
record = ImportRecord()


def make_imports(plan: ImportPlan, channel: Channel | None = None) -> None:
    """Import the preloads and torch, and run the plan's statements. What happens goes into `record`."""
    before = dict(os.environ)
    if plan.preload:
        sys.path[:0] = plan.scripts.folders
    _add_working_folder(plan.preload)
    imports = plan.scripts.imports_for(plan.preload)
    failed: set[Block] = set()
    paths = ScriptPaths(failed)
    reset_interpreter()
    with without_collector(), keeping_process_state(), _watching_environ() as setters:
        for wanted in (*imports, ScriptImport("torch")):
            name = wanted.name
            if not failed.isdisjoint(wanted.unless_failed) or not failed.issuperset(wanted.only_if_failed):
                continue  # The script would not get here.
            if channel:
                channel.send(ImportStarted(name))
            known = set(sys.modules)
            with _recording_failure(name):
                paths.prepare_for(wanted)
                _import(wanted, failed, may_be_absent=paths.missed_a_change)
            reset_interpreter()
            if name != "torch":
                brought = _third_party([new for new in list(sys.modules) if new not in known])
                record.brought.setdefault(name, []).extend(brought)
    record.changes = _changes_since(before, setters)
    for statement in plan.statements:
        with _recording_failure(statement):
            exec(statement, {"os": os, "torch": sys.modules.get("torch")})


@contextlib.contextmanager
def without_collector() -> Iterator[None]:
    """Pause the garbage collector. Big imports make no garbage, yet spend a fifth of their time looking for it."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def is_absent(name: str, error: BaseException) -> bool:
    """Whether importing `name` failed for want of that module, and not of one that it imports."""
    return isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}.")


def _add_working_folder(preload: Iterable[str]) -> None:
    """Put the working folder on `sys.path`, as `python train.py` does, if a preload needs it.

    Only then, since a source tree must not hide its own wheel.
    """
    folder = os.getcwd()
    for name in {name.partition(".")[0] for name in preload} - set(sys.modules):
        if importlib.machinery.PathFinder.find_spec(name, [folder]) and not importlib.util.find_spec(name):
            sys.path.insert(0, folder)
            return


def _import(wanted: ScriptImport, failed: set[Block], may_be_absent: bool) -> None:
    """Make one import. A failure that the script would survive only adds its block to `failed`.

    `may_be_absent`: a script has put a folder on `sys.path` that we could not tell.
    """
    name, process = wanted.name, os.getpid()
    try:
        if wanted.is_member:
            parent, _, member = name.rpartition(".")
            exec(f"from {parent} import {member}", {})
        else:
            importlib.import_module(name)
    except BaseException as error:
        kinds = {kind.__name__ for kind in type(error).__mro__}
        guard = next((guard for guard in wanted.guards if kinds.intersection(guard.catches)), None)
        if guard:
            failed.add(guard.block)
        elif may_be_absent and wanted.script and isinstance(error, ModuleNotFoundError):
            return
        elif isinstance(error, ModuleNotFoundError) and name.partition(".")[0] != "torch" and is_absent(name, error):
            raise _unknown_preload(error.name or name) from None
        else:
            raise
    finally:
        if os.getpid() != process:  # The module forked, and only one of the two may serve.
            os._exit(0)


def _unknown_preload(missing: str) -> CheckFailed:
    """Return the failure for a preload that is not there, with a similar name if there is one."""
    parent, dot, last = missing.rpartition(".")
    folders = getattr(sys.modules.get(parent), "__path__", []) if parent else [os.getcwd(), *sys.path]
    names = {module.name.lower(): module.name for module in pkgutil.iter_modules(folders) if module.name != last}
    close = difflib.get_close_matches(last.lower(), names, n=1, cutoff=_LEAST_LIKENESS)
    message = f"No module named {missing!r}, on sys.path or in the working folder."
    fix = (
        f"Correct the name in {spelled('preload')}, or in its ini key. "
        "If it is right, install the module, or put its folder on PYTHONPATH."
    )
    if close:
        hint = f"Did you mean {parent + dot + names[close[0]]!r}?"
        message, fix = f"{message} {hint}", f"{hint} {fix}"
    confidence = Confidence.CERTAIN if close else Confidence.LIKELY
    found = Finding("missing-package", Severity.ERROR, confidence, Blame.PROJECT, missing, [message], fix)
    return CheckFailed(message, [found])


@contextlib.contextmanager
def _recording_failure(name: str) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        if record.failure is None:
            failure = failure_from(error).plain()
            message = f"import {name} failed: {failure.message}"
            record.failure = replace(failure, message=message, facts=ProcessFacts(failed_import=name))


@contextlib.contextmanager
def _watching_environ() -> Iterator[dict[str, tuple[str, ...]]]:
    """Patch `os.environ`, on every Python, to record the chain of imports that sets each variable."""
    setters: dict[str, tuple[str, ...]] = {}
    kind = type(os.environ)
    set_item: Callable[..., None] = kind.__setitem__

    def watched(environ: object, name: str | bytes, value: str | bytes) -> None:
        setters[str(os.fsdecode(name))] = _imports_under_way(sys._getframe(1))
        set_item(environ, name, value)

    kind.__setitem__ = watched  # type: ignore[method-assign]
    try:
        yield setters
    finally:
        kind.__setitem__ = set_item  # type: ignore[method-assign]


def _imports_under_way(frame: FrameType | None) -> tuple[str, ...]:
    """Return the modules that are being imported at that frame, outermost first."""
    chain: list[str] = []
    while frame:
        module = str(frame.f_globals.get("__name__", "__"))
        if frame.f_code.co_name == "<module>" and not module.startswith("__") and module not in chain:
            chain.insert(0, module)
        frame = frame.f_back
    return tuple(chain)


def _changes_since(before: Mapping[str, str], setters: Mapping[str, tuple[str, ...]]) -> dict[str, EnvironChange]:
    changes = {}
    for name in {*before, *os.environ}:
        if before.get(name) != os.environ.get(name):
            changes[name] = EnvironChange(before.get(name), os.environ.get(name), setters.get(name, ()))
    return changes


def _third_party(modules: list[str]) -> list[str]:
    """Return the top-level packages outside the standard library, in the order that their imports ended."""
    standard = sysconfig.get_path("stdlib")
    found = []
    for name in modules:
        file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
        if "." in name or name.startswith("_") or not isinstance(file, str):
            continue
        if "-packages" in file or not file.startswith(standard):
            found.append(name)
    return found
