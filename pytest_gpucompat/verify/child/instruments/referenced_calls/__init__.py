"""The instrument for `@reference_for`: it loads the references, and hooks what each describes once that is defined.

`names` finds what a reference describes, and `calls` compares its calls.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import inspect
import json
import os
import sys
import threading
from types import FrameType, ModuleType
from typing import Any

import torch

from .... import references
from ....references.libraries import MODULES_BY_PACKAGE
from ...patches import hooking
from ...patches.imports import after_import
from ...recorder import Instrument, Recorder
from .calls import ReferencedCalls
from .names import find_target, running_modules, why_missing

# In the run's directory: the files, such as a conftest, from which a verified test's process has its references
_INHERITED = "references"


class ReferenceInstrument(Instrument):
    """From `start` on, `_hook_new_targets` runs whenever a name may have come to exist. `flush` reports the others."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._calls = ReferencedCalls(recorder)
        self._undo = contextlib.ExitStack()
        # The names that were found, and by id what they stand for, with the name whose reference counts
        self._found: set[str] = set()
        self._hooked: dict[int, tuple[object, str]] = {}
        # By path, with the error of the latest attempt
        self._unloaded: dict[str, Exception | None] = {}
        # By path, the module names of the files that the process which started this one had imported
        self._inherited: dict[str, str] = {}
        self._followed: dict[str, FrameType] = {}
        self._is_busy = self._follows_operators = False

    def start(self, undo: contextlib.ExitStack) -> None:
        undo.enter_context(self._undo)
        _load_built_in_references()
        self._exchange_files()
        self._unloaded = dict.fromkeys([*self.recorder.options.references, *self._inherited])
        listener = self._hook_new_targets
        references.listeners.append(listener)
        undo.callback(references.listeners.remove, listener)
        undo.callback(self._follow, {})
        self._hook_new_targets()

    def after_fork(self) -> None:
        self._calls.after_fork()

    def flush(self) -> None:
        if not self.recorder.has_seen_calls:  # A launcher need not have the program's modules.
            return
        self._calls.table.report_counts()
        for path, error in self._unloaded.items():
            reason = f"the references in {path} cannot be loaded: {type(error).__name__}: {error}"
            if path in self.recorder.options.references:
                self._calls.report_bad_reference(os.path.basename(path), reason, error)
            else:
                self.recorder.report_unseen(f"references in {os.path.basename(path)}", reason)
        folders = [os.getcwd(), *map(os.path.dirname, self.recorder.options.references)]
        for name, reference in list(references.registered.items()):
            if name in self._found or reference.is_built_in:
                continue
            if find_target(name, {}):
                self.recorder.report_unseen(name, "it was defined too late for its reference to be used")
            elif _file_of(reference) not in self._inherited:
                why = why_missing(name, folders)
                if why:
                    self._calls.report_bad_reference(name, f"a reference is for {name}, but {why}")

    def _exchange_files(self) -> None:
        """Leave this process's files of references for the processes that it starts, and read those left for it."""
        folder = self.recorder.directory.path
        for file in folder.glob(f"{_INHERITED}.*"):
            with contextlib.suppress(ValueError):  # Another process is writing it.
                self._inherited.update(json.loads(file.read_text()))
        own = {}
        for reference in references.registered.values():
            path = _file_of(reference)
            if path and not reference.is_built_in and path not in self.recorder.options.references:
                own[path] = reference.function.__module__
        if own:
            self.recorder.directory.attempt(
                lambda: (folder / f"{_INHERITED}.{os.getpid()}").write_text(json.dumps(own))
            )

    def _hook_new_targets(self) -> None:
        if self._is_busy:
            return
        self._is_busy = True
        try:
            self._load_files()
            running = {**self._followed, **running_modules()}
            variables = {module: frame.f_globals for module, frame in running.items()}
            waiting = [name for name in list(references.registered) if not self._hook(name, variables)]
            for name in list(references.registered):
                if name in waiting or name.startswith("torch.ops."):
                    self._wait_for(name)
            # A module that is running now may define a name, or end a circle of imports, in any of its next lines.
            prefixes = {prefix for name in waiting for prefix in _prefixes(name)}
            is_in_a_circle = any(map(_is_circular_import, self._unloaded.values()))
            self._follow({module: frame for module, frame in running.items() if module in prefixes or is_in_a_circle})
        finally:
            self._is_busy = False

    def _load_files(self) -> None:
        for path, earlier in list(self._unloaded.items()):
            if earlier and not _is_circular_import(earlier):
                continue
            try:
                with self.recorder.times.own_work(), torch.random.fork_rng(devices=[]):
                    _load(path, self._inherited.get(path))
                del self._unloaded[path]
            except Exception as error:
                self._unloaded[path] = error

    def _hook(self, name: str, running: dict[str, Any]) -> bool:
        """Hook what a name stands for, and tell whether it exists."""
        if name in self._found and not name.startswith("torch.ops."):  # torch may make an operator's object anew.
            return True
        target = find_target(name, running)
        if target is None:
            return False
        self._found.add(name)
        key = id(target.value)
        is_new = key not in self._hooked
        if is_new or not references.registered[name].is_built_in:
            self._hooked[key] = target.value, name
        try:
            if is_new:
                target.install(lambda parameters: functools.partial(self._observe, key, parameters), self._undo)
        except (TypeError, AttributeError) as error:
            if not references.registered[name].is_built_in:
                self._calls.report_bad_reference(name, f"a reference is for {name}, but {error}")
        return True

    def _observe(self, key: int, parameters: Any, args: Any, kwargs: Any, usual: Any) -> Any:
        __tracebackhide__ = True
        if self._hook_new_targets not in references.listeners:  # The program has kept a hook past the verification.
            return usual(*args, **kwargs)
        return self._calls.observe(self._hooked[key][1], parameters, args, kwargs, usual)

    def _wait_for(self, name: str) -> None:
        if not name.startswith("torch.ops."):
            for prefix in _prefixes(name):
                _notify_after_import(prefix)
        if not (self._follows_operators or references.registered[name].is_built_in):
            self._follows_operators = True
            hooking.after_each_new_operator(self._hook_new_targets, self._undo)

    def _follow(self, frames: dict[str, FrameType]) -> None:
        """Have Python call us at each line of these frames, unless a debugger or coverage.py is tracing."""
        is_main_thread = threading.current_thread() is threading.main_thread()
        if not is_main_thread or sys.gettrace() not in (None, _trace_no_new_frame):
            return
        for frame in self._followed.values():
            frame.f_trace = None
        self._followed = frames
        for frame in frames.values():
            frame.f_trace = self._at_line
        sys.settrace(_trace_no_new_frame if frames else None)

    def _at_line(self, frame: FrameType, event: str, argument: object) -> None:
        self._hook_new_targets()
        if event == "return":
            self._follow({module: other for module, other in self._followed.items() if other is not frame})


def _trace_no_new_frame(frame: FrameType, event: str, argument: object) -> None:
    return None


def _is_circular_import(error: Exception | None) -> bool:
    """A file of references is loaded when torch is, which may be in the middle of a module that the file imports."""
    return "circular import" in str(error) or "partially initialized" in str(error)


def _prefixes(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:count]) for count in range(1, len(parts))]


def _file_of(reference: references.Reference) -> str | None:
    """Return the file that another process can run to get this reference, if there is one."""
    function = inspect.unwrap(reference.function)
    if "<locals>" in getattr(function, "__qualname__", "<locals>") or str(function.__module__).endswith("main__"):
        return None
    return getattr(function, "__globals__", {}).get("__file__")


def _load(path: str, module_name: str | None) -> None:
    """Run a file of references, unless this process has imported it."""
    for module in list(sys.modules.values()):
        if type(module) is ModuleType and vars(module).get("__file__") == path:
            return
    with contextlib.suppress(ModuleNotFoundError, ValueError):  # It may belong to a package, and import from that.
        spec = importlib.util.find_spec(module_name) if module_name else None
        if spec and spec.origin == path:
            importlib.import_module(spec.name)
            return
    name = f"gpucompat_references_{abs(hash(path))}"
    module = ModuleType(name)
    module.__file__ = path
    with open(path, "rb") as stream:
        code = compile(stream.read(), path, "exec", dont_inherit=True)
    sys.modules[name] = module
    sys.path.append(os.path.dirname(path))  # It may import the files beside it.
    try:
        exec(code, vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    finally:
        del sys.path[len(sys.path) - 1 - sys.path[::-1].index(os.path.dirname(path))]


@functools.lru_cache(maxsize=None)
def _notify_after_import(module: str) -> None:
    def notify(imported: ModuleType) -> None:
        for listener in list(references.listeners):
            listener()

    after_import(module, notify)


@functools.lru_cache(maxsize=None)
def _load_built_in_references() -> None:
    for package, module in MODULES_BY_PACKAGE.items():
        after_import(package, functools.partial(_import_built_in, module))


def _import_built_in(module: str, package: ModuleType) -> None:
    importlib.import_module(f"{references.__name__}.libraries.{module}")
