"""Patches that time and name the work that does not pass through torch's dispatcher.

They wrap `CUDAGraph.replay` (torch 2.4 and later), Inductor's `CompiledFxGraph.__call__` (torch 2.6 and later),
Triton's `JITFunction.run`, the functions of torch extensions, and `ctypes` calls into libraries that may hold kernels.
Such work counts as verified only where another instrument's timer lies around it.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import os
import re
import sys
from importlib.machinery import ExtensionFileLoader
from types import BuiltinFunctionType, ModuleType
from typing import Any, Callable, Hashable, NamedTuple

import torch

from ....binaries.elf import BadBinary, Elf
from ....matrix.loaded_libraries import TOOLKIT_LIBRARY, loaded_libraries
from ...compiled.snapshots import is_apart
from ...events import BYPASSES, CAPTURED, COMPILED, CTYPES, EXTENSION, TRITON
from ...user_files import is_users
from .. import pace
from ..cuda_state import is_capturing
from ..device_time import WorkTimer, note_compiler_import
from ..recorder import Instrument
from .imports import after_import

__all__ = ["CAPTURED", "COMPILED", "UnseenWork", "UnseenWorkInstrument", "run_unseen"]

_TORCH = os.path.realpath(os.path.dirname(torch.__file__)) + os.sep
_PACKAGE = re.compile(r"(?:site|dist)-packages/(\w+)")
_SYSTEM_FOLDERS = ("/lib", "/usr/lib", os.path.join(os.path.realpath(sys.base_prefix), "lib"))
# The first call of a compiled library only loads its kernels. Any other first call may compile them.
_LOADING_SECONDS, _COMPILING_SECONDS = 0.1, 3600.0

# The real paths of the libraries whose calls are timed
_timed_libraries: set[str] = set()


class UnseenWork(NamedTuple):
    """One distinct piece of work that no instrument may be looking into."""

    name: str
    reason: str
    # What tells it from other work of that name, such as its size
    variant: Hashable = None
    # False if it is known to have no kernels for a GPU
    may_use_gpu: bool = True


class UnseenWorkInstrument(Instrument):
    """Keeps a timer for each piece of unseen work. At the end, it names the loaded libraries that it could not time."""

    def start(self, undo: contextlib.ExitStack) -> None:
        self.after_fork()
        _install_patches()
        listener = self._after_step
        pace.step_listeners.append(listener)
        undo.callback(pace.step_listeners.remove, listener)
        _instruments.append(self)
        undo.callback(_instruments.remove, self)

    def after_fork(self) -> None:
        self._timers: dict[UnseenWork, WorkTimer] = {}

    def timer_of(self, work: UnseenWork) -> WorkTimer:
        if work not in self._timers:
            device, start_up = "cpu", None
            if work.may_use_gpu and torch.cuda.is_initialized():
                device = f"cuda:{torch.cuda.current_device()}"
                start_up = _LOADING_SECONDS if work.reason in (CTYPES, EXTENSION) else _COMPILING_SECONDS
            self._timers[work] = self.recorder.times.timer(work.name, device, None, work.reason, start_up)
        return self._timers[work]

    def _after_step(self, step: pace.FinishedStep) -> None:
        """Report the times now and then, since the process may be killed."""
        if step.recorder is self.recorder and step.number & (step.number - 1) == 0:
            self.recorder.report_times(wait_seconds=0)

    def flush(self) -> None:
        if not self.recorder.has_seen_calls:
            return
        registered = set(map(os.path.realpath, torch.ops.loaded_libraries))
        for path in loaded_libraries():
            if (
                path not in registered
                and path not in _timed_libraries
                and not _is_nvidias(path)
                and _has_gpu_code(path)
            ):
                self.recorder.report_unseen(
                    _library_name(path), f"a loaded library; a call into it {BYPASSES}, untimed"
                )


_instruments: list[UnseenWorkInstrument] = []


def run_unseen(work: UnseenWork, usual: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call `usual`, and count its device time as that of `work`, unless a reference makes the call."""
    __tracebackhide__ = True
    run = functools.partial(usual, *args, **kwargs)
    if pace.is_watching() and not is_capturing() and not is_apart():
        for instrument in _instruments:
            run = functools.partial(instrument.timer_of(work).run, run)
    return run()


def _pass_on(describe: Callable[[Any], UnseenWork], usual: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Make the call of a patched function. `describe` tells from its arguments what work that is."""
    __tracebackhide__ = True
    if not _instruments:
        return usual(*args, **kwargs)
    return run_unseen(describe(args), usual, args, kwargs)


@functools.lru_cache(maxsize=None)
def _install_patches() -> None:
    """Install the patches, once. They only pass their calls on while no verification is under way."""
    _time_method(torch.cuda.CUDAGraph, "replay", _graph_replay)
    after_import("torch._dynamo", _hide_from_compiler)
    after_import("triton.runtime.jit", lambda jit: _time_method(jit.JITFunction, "run", _triton_launch))
    after_import("torch._inductor.output_code", lambda code: _time_method(code.CompiledFxGraph, "__call__", _region))
    _watch_extensions()
    _watch_ctypes()


def _hide_from_compiler(dynamo: ModuleType) -> None:
    """Keep the compiler out of the timers. It breaks its graph at such a call anyway."""
    global _pass_on
    _pass_on = dynamo.disable(_pass_on)
    note_compiler_import()


def _time_method(owner: Any, method: str, describe: Callable[[Any], UnseenWork]) -> None:
    usual = getattr(owner, method)

    @functools.wraps(usual)
    def wrapper(*args: object, **kwargs: object) -> object:
        __tracebackhide__ = True
        return _pass_on(describe, usual, args, kwargs)

    setattr(owner, method, wrapper)


def _graph_replay(args: Any) -> UnseenWork:
    return UnseenWork("torch.cuda.CUDAGraph", CAPTURED, id(args[0]))


def _triton_launch(args: Any) -> UnseenWork:
    return UnseenWork(f"triton.{args[0].__name__}", TRITON, _rough_size(args))


def _region(args: Any) -> UnseenWork:
    return UnseenWork("torch.compile", COMPILED, id(args[0]), "cuda" in args[0].device_types)


def _rough_size(args: Any) -> int:
    """Return a number that differs between calls whose tensors differ much in size."""
    elements = 0
    with torch._C.DisableTorchFunction():
        for value in args:
            if isinstance(value, torch.Tensor):
                elements += value.numel()
    return elements.bit_length() if isinstance(elements, int) else 0


# Extensions


class _TimedFunction:
    """Stands in for a function of an extension. Like that, it does not become a method when a class holds it."""

    def __init__(self, function: BuiltinFunctionType, work: UnseenWork) -> None:
        functools.update_wrapper(self, function)
        self._function = function
        self._work = work

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        __tracebackhide__ = True
        return _pass_on(self._describe, self._function, args, kwargs)

    def _describe(self, args: Any) -> UnseenWork:
        return self._work._replace(variant=_rough_size(args))

    def __reduce__(self) -> tuple[object, ...]:
        return _function_named, (self._function.__module__, self._function.__name__)


def _function_named(module: str, name: str) -> object:
    __import__(module)
    return getattr(sys.modules[module], name)


def _watch_extensions() -> None:
    usual = ExtensionFileLoader.exec_module

    @functools.wraps(usual)
    def exec_module(loader: ExtensionFileLoader, module: ModuleType) -> None:
        usual(loader, module)
        with contextlib.suppress(Exception):  # No trouble of ours may reach the program.
            _time_functions(module)

    ExtensionFileLoader.exec_module = exec_module  # type: ignore[method-assign,assignment]

    # A verified test begins after its imports, and `from extension import function` has made other names.
    modules = [module for module in list(sys.modules.values()) if type(module) is ModuleType]
    stand_ins: dict[int, _TimedFunction] = {}
    for module in _instances_of(ModuleType):  # torch's own builder leaves its modules out of sys.modules.
        if type(module) is ModuleType and isinstance(vars(module).get("__loader__"), ExtensionFileLoader):
            stand_ins.update(_time_functions(module))
    for module in modules if stand_ins else ():
        for name, value in list(vars(module).items()):
            if id(value) in stand_ins:
                setattr(module, name, stand_ins[id(value)])


def _time_functions(module: ModuleType) -> dict[int, _TimedFunction]:
    """Replace the functions of a module that computes on tensors. Return the stand-ins by the functions' ids."""
    path = os.path.realpath(getattr(module, "__file__", None) or "")
    if not (_is_torch_extension(path) or (is_users(path) and _has_gpu_code(path))):
        return {}
    _timed_libraries.add(path)
    stand_ins = {}
    for name, function in list(vars(module).items()):
        if isinstance(function, BuiltinFunctionType):
            work = UnseenWork(f"{module.__name__}.{name}", EXTENSION, may_use_gpu=_may_launch_kernels(path))
            stand_ins[id(function)] = _TimedFunction(function, work)
            setattr(module, name, stand_ins[id(function)])
    return stand_ins


def _instances_of(kind: type) -> list[Any]:
    return [candidate for candidate in gc.get_objects() if issubclass(type(candidate), kind)]


# ctypes


def _watch_ctypes() -> None:
    usual = ctypes.CDLL.__init__

    @functools.wraps(usual)
    def initialise(library: ctypes.CDLL, /, *args: Any, **kwargs: Any) -> None:
        usual(library, *args, **kwargs)
        with contextlib.suppress(Exception):  # No trouble of ours may reach the program.
            _time_library(library)

    ctypes.CDLL.__init__ = initialise  # type: ignore[method-assign,assignment]
    for library in _instances_of(ctypes.CDLL):
        _time_library(library)


def _time_library(library: Any) -> None:
    """Time the calls into the user's own library, or one with kernels. Packages use ctypes for much else."""
    given = vars(library).get("_name")
    if not given or "_FuncPtr" not in vars(library):
        return
    given = os.fsdecode(given)
    name = os.path.basename(given)
    if os.sep in given:
        path = os.path.realpath(given)
    else:
        path = next((path for path in loaded_libraries() if os.path.basename(path).startswith(name)), "")
    is_own = bool(path) and is_users(path) and not path.startswith(_SYSTEM_FOLDERS)
    if _is_nvidias(path) or not (is_own or _has_gpu_code(path)):
        return
    _timed_libraries.add(path)
    work = UnseenWork(name, CTYPES, may_use_gpu=_may_launch_kernels(path))
    # Each library has a class of its own for its functions.
    _time_method(library._FuncPtr, "__call__", lambda args: work._replace(variant=id(args[0])))


# What a library's file says


@functools.lru_cache(maxsize=None)
def _facts_of(path: str) -> tuple[bool, tuple[str, ...]]:
    """Return whether a library that is not torch's holds GPU code, and which libraries it needs."""
    if path.startswith(_TORCH) or "/functorch/" in path or not os.path.isfile(path):
        return False, ()
    try:
        elf = Elf(path)
        return bool(elf.device_code), tuple(elf.needed)
    except (BadBinary, OSError):
        return False, ()


def _has_gpu_code(path: str) -> bool:
    return _facts_of(path)[0]


def _is_torch_extension(path: str) -> bool:
    return "libtorch_python.so" in _facts_of(path)[1]


def _may_launch_kernels(path: str) -> bool:
    has_gpu_code, needed = _facts_of(path)
    return has_gpu_code or any(name.startswith(("libcu", "libtorch_cuda", "libc10_cuda")) for name in needed)


def _is_nvidias(path: str) -> bool:
    name = os.path.basename(path)
    return bool(TOOLKIT_LIBRARY.match(name)) or name.startswith(("libcuda.", "libnvidia-"))


def _library_name(path: str) -> str:
    package = _PACKAGE.search(path)
    return package[1] if package else os.path.basename(path).partition(".")[0]
