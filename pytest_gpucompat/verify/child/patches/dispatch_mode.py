"""The dispatch mode, which shows each operator call of each thread to the observers and must change nothing else.

It uses torch's private dispatch stack, as it is from torch 2.4 on. Before 2.8 it also patches `Tensor.as_subclass` and
`HigherOrderOperator.dispatch`. Its patches of `threading` and `concurrent.futures` hold for Python 3.8 and later.
"""

from __future__ import annotations

import contextlib
import os
import threading
from functools import lru_cache, partial, wraps
from types import ModuleType
from typing import Any, Callable, Iterator, Sequence

import torch
from torch._C import DisableTorchFunction, DispatchKey, _has_torch_function
from torch._C import _dispatch_tls_set_dispatch_key_excluded as _set_excluded
from torch._C import _len_torch_dispatch_stack as _count_modes
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode, _pop_mode, _pop_mode_temporarily
from torch.utils._pytree import tree_flatten

from ...events import COMPILED
from .. import pace
from ..operator_info import OperatorInfo, has_kernel, operator_of
from ..recorder import active_recorders
from .imports import after_import
from .unseen_work import UnseenWork, run_unseen

_OUR_PACKAGE = str(__package__).rpartition(".")[0]
# torch switches off all dispatch keys above a mode's. Kernels that conjugate or negate lazily go wrong without these.
_LAZY_KEYS = [getattr(DispatchKey, name) for name in ("Conjugate", "Negative", "ZeroTensor")]
_AUTOCAST_KEYS = ("AutocastCPU", "AutocastCUDA")
_WHOLE_LAYERS = ("aten._transformer_encoder_layer_fwd", "aten._native_multi_head_attention")
_PLAIN = torch.Tensor.__torch_dispatch__
# Later on, a view's backward calls get the line of the next call that computes, which saves a walk up the stack.
_STEPS_WITH_LINES_FOR_VIEWS = 2
# The module of `ThreadPoolExecutor`
_THREAD_POOLS = "concurrent.futures.thread"

# Each is called with an operator, its arguments, its keyword arguments and a function that makes the call.
Observer = Callable[[OperatorInfo, Any, Any, Callable[[], object]], object]
observers: list[Observer] = []
# An observer that is listed here sees only the operators that its filter accepts. That is asked once for each.
observer_filters: dict[Observer, Callable[[OperatorInfo], bool]] = {}
# Each lets go of the GPU memory that it holds, and returns whether there was any.
memory_holders: list[Callable[[], bool]] = []

# By the name of an overload: its route. That holds while `observers` equals the copy.
_routes: dict[str, _Route] = {}
_routed_observers: list[Observer] = []
# The ids of the threads that have the mode
_watched_threads: set[int] = set()
# By thread: its mode, and whether that is off the stack for the steps that are not watched
_modes: dict[int, _Mode] = {}
_set_aside: set[int] = set()


@lru_cache(maxsize=None)
def prepare_torch() -> None:
    """Install the patches of torch, once. They do nothing while no verification is under way."""
    after_import("torch._dynamo", _hide_from_compiler)
    _step_aside_on_older_torch()
    os.register_at_fork(after_in_child=lambda: _watched_threads.intersection_update([threading.get_ident()]))


@contextlib.contextmanager
def in_this_thread() -> Iterator[None]:
    """Set the mode in this thread. Autograd's threads take it over from the one that calls backward."""
    thread = threading.get_ident()
    if thread in _watched_threads:
        yield
        return
    _watched_threads.add(thread)
    _modes[thread] = _Mode()
    try:
        with _pushed(_modes[thread]):
            follow_the_pace()
            yield
    finally:
        _watched_threads.discard(thread)
        _set_aside.discard(thread)
        del _modes[thread]


def follow_the_pace() -> None:
    """Take this thread's mode off the stack if the step is not watched, or put it back beneath the program's own."""
    thread = threading.get_ident()
    is_in_place = pace.is_watching() != (thread in _set_aside)
    # Autograd restores the stack when a backward pass ends.
    if is_in_place or thread not in _modes or torch._C._current_autograd_node() is not None:
        return
    if thread not in _set_aside:
        _set_aside.add(thread)
        _remove(_modes[thread])
        return
    _set_aside.remove(thread)
    programs_modes = [_pop_mode() for _ in range(_count_modes())]
    for mode in (_modes[thread], *reversed(programs_modes)):
        torch._C._push_on_torch_dispatch_stack(mode)


@lru_cache(maxsize=None)
def watch_new_threads() -> None:
    """Patch `threading` and `concurrent.futures`, once, to set the mode in other threads.

    A mode can be set only from within its thread. The patches do nothing while no verification is under way.
    """
    _run_in_the_mode(threading.Thread, "_bootstrap_inner")
    after_import(_THREAD_POOLS, lambda pools: _run_in_the_mode(pools._WorkItem, "run"))


def unwatched_threads() -> list[str]:
    """Name the running threads that may compute, and that `watch_new_threads` cannot reach."""
    names = []
    for thread in threading.enumerate():
        if thread is threading.current_thread() or thread.daemon or thread.ident in _watched_threads:
            continue
        target = getattr(thread, "_target", None)
        if getattr(target, "__module__", None) != _THREAD_POOLS:
            names.append(thread.name)
    return names


class _Mode(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise torch.compile would fall back to eager code."""
        return True


class _Route:
    """How the calls of one overload are passed on. It is worked out once, since `_dispatch` runs for every call."""

    def __init__(self, operator: OperatorInfo) -> None:
        self.operator = operator
        self.is_one_kernel = operator.name.startswith(("aten.", "profiler.")) and operator.name not in _WHOLE_LAYERS
        # A view takes no memory.
        is_view = operator.overload.is_view or operator.name == "aten._unsafe_view"
        self.is_view = self.is_one_kernel and is_view and not operator.is_composite
        self.run = _run_kernel if self.is_one_kernel else _run_other
        self.observers = []
        for observe in observers if operator.computes else ():
            if observe not in observer_filters or observer_filters[observe](operator):
                self.observers.append(observe)
        # Most routes have one observer, and tensors only where a quick look for `__torch_function__` finds them.
        self.is_direct = self.is_one_kernel and len(self.observers) == 1 and not _hides_tensors(operator.overload)


def _hides_tensors(overload: Any) -> bool:
    """Tell whether an overload takes tensors in a list or by keyword."""
    tensors = [argument for argument in overload._schema.arguments if "Tensor" in str(argument.type)]
    return any(argument.kwarg_only or "List" in str(argument.type) for argument in tensors)


def _new_route(overload: Any) -> _Route:
    if observers != _routed_observers:
        _routes.clear()
        _routed_observers[:] = observers
    route = _routes[overload._name] = _Route(operator_of(overload))
    return route


def _dispatch(mode: _Mode, overload: Any, types: Sequence[Any], args: Any = (), kwargs: Any = None) -> object:
    __tracebackhide__ = True
    kwargs = kwargs or {}
    route = _routes.get(overload._name)
    if route is None or route.operator.overload is not overload or observers != _routed_observers:
        if not isinstance(overload, torch._ops.OpOverload):
            return run_unseen(UnseenWork(f"higher_order.{overload.name()}", COMPILED), overload, args, kwargs)
        route = _new_route(overload)
    if _count_modes() and _is_tracing():
        return overload(*args, **kwargs)
    for kind in types:
        if kind.__torch_dispatch__ is not _PLAIN:
            return NotImplemented  # The subclass goes first, and its calls on plain tensors come back here.
    operator = route.operator
    try:
        if not operator.computes:
            for recorder in active_recorders:
                if recorder.step <= _STEPS_WITH_LINES_FOR_VIEWS:
                    recorder.sites.note_new_nodes()
            if route.is_view and not _has_torch_function(args):
                return operator.kernel(*args, **kwargs)
        if operator.calls_others:
            for key in _LAZY_KEYS:
                _set_excluded(key, False)
            if operator.is_composite and _has_no_kernel_of_its_own(overload, args):
                # In inference mode, linear and its like arrive whole. Their parts are the kernels.
                with _as_without_a_mode(operator, "ADInplaceOrView"), _pushed(mode):
                    return overload._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        run: Callable[[], object] = partial(route.run, operator, args, kwargs)
        if route.observers and pace.is_watching():
            if route.is_direct and not _has_torch_function(args):
                return route.observers[0](operator, args, kwargs, run)
            for observe in route.observers:
                run = partial(observe, operator, args, kwargs, run)
        if not route.is_one_kernel:
            return run()
        with DisableTorchFunction():
            return run()
    except Exception as error:
        stack = error.__traceback__
        while stack and str(stack.tb_frame.f_globals.get("__package__")).startswith(_OUR_PACKAGE):
            stack = stack.tb_next
        error.__traceback__ = stack  # Our frames would bury the program's.
        raise


# Set here and not in the class, where torch would wrap it in a function that imports the whole compiler.
_Mode.__torch_dispatch__ = _dispatch


def _run_kernel(operator: OperatorInfo, args: Any, kwargs: Any) -> object:
    __tracebackhide__ = True
    try:
        return operator.kernel(*args, **kwargs)
    except torch.cuda.OutOfMemoryError:
        # What we hold must not cost the program its run. Until it has its memory, a kernel has changed nothing.
        if operator.written or not any(release() for release in memory_holders):
            raise
    return _run_kernel(operator, args, kwargs)


def _run_other(operator: OperatorInfo, args: Any, kwargs: Any) -> object:
    __tracebackhide__ = True
    with _as_without_a_mode(operator):
        return operator.overload._op(*args, **kwargs)


def _is_tracing() -> bool:
    """Tell whether a mode for fake, functional or proxy tensors is set. Those hold no values."""
    beneath = map(torch._C._get_dispatch_stack_at, range(_count_modes()))
    return any(hasattr(mode, "_mode_key") for mode in beneath)


def _has_no_kernel_of_its_own(overload: Any, args: Any) -> bool:
    tensors = [leaf for leaf in tree_flatten(args)[0] if isinstance(leaf, torch.Tensor)]
    if any(tensor.is_nested or tensor.is_quantized or tensor.layout != torch.strided for tensor in tensors):
        return False
    backend = "CUDA" if any(tensor.is_cuda for tensor in tensors) else "CPU"
    return not (has_kernel(overload, backend) or has_kernel(overload, "CompositeExplicitAutograd"))


@contextlib.contextmanager
def _as_without_a_mode(operator: OperatorInfo, *others: str) -> Iterator[None]:
    """Leave autocast on for the calls that an operator makes, as torch does if it has no autocast rule of its own."""
    names = [*others, *(name for name in _AUTOCAST_KEYS if not has_kernel(operator.overload, name))]
    keys = [getattr(DispatchKey, name) for name in names]
    with torch._C._RestorePythonTLSSnapshot():
        keys = [key for key in keys if not torch._C._dispatch_tls_is_dispatch_key_excluded(key)]
    with contextlib.ExitStack() as guards:
        for key in keys:
            guards.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        yield


@contextlib.contextmanager
def _pushed(mode: _Mode) -> Iterator[None]:
    """Set the mode without `with mode`, which sets flags for the whole process that turn the compiler off."""
    torch._C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        _remove(mode)


def _remove(mode: _Mode) -> None:
    """Take the mode off the stack, even if the program has left one of its own above it."""
    stack = [torch._C._get_dispatch_stack_at(place) for place in range(_count_modes())]
    if mode in stack:
        above = stack[stack.index(mode) + 1 :]
        for _ in (*above, mode):
            _pop_mode()
        for other in above:
            torch._C._push_on_torch_dispatch_stack(other)


def _hide_from_compiler(dynamo: ModuleType) -> None:
    frames = torch._C._dynamo.eval_frame
    if not hasattr(frames, "_FrameExecStrategy"):  # Before torch 2.7
        _Mode.__torch_dispatch__ = dynamo.disable(_dispatch)
        return
    # Marking the code does the same as that wrapper, which costs as much as a kernel's launch.
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(_dispatch.__code__, frames._FrameExecStrategy(skip, skip))


def _step_aside_on_older_torch() -> None:
    """Before 2.8, a subclass such as MONAI's, torch.cond and flex attention can raise under any mode."""
    if hasattr(TorchDispatchMode, "supports_higher_order_operators"):
        return

    def without_the_mode(usual: Callable[..., object]) -> Callable[..., object]:
        def wrapper(first: Any, /, *args: object, **kwargs: object) -> object:
            if not isinstance(_get_current_dispatch_mode(), _Mode):
                return usual(first, *args, **kwargs)
            if isinstance(first, torch._ops.HigherOrderOperator):
                _name_higher_order(first)
            with _pop_mode_temporarily():
                return usual(first, *args, **kwargs)

        return wrapper

    torch.Tensor.as_subclass = without_the_mode(torch.Tensor.as_subclass)
    torch._ops.HigherOrderOperator.dispatch = without_the_mode(torch._ops.HigherOrderOperator.dispatch)


def _name_higher_order(operator: Any) -> None:
    for recorder in active_recorders:
        recorder.report_unseen(f"higher_order.{operator.name()}", COMPILED)


def _run_in_the_mode(owner: Any, method: str) -> None:
    usual: Callable[..., object] = getattr(owner, method)

    @wraps(usual)
    def watched(*args: object, **kwargs: object) -> object:
        with in_this_thread() if observers else contextlib.nullcontext():
            return usual(*args, **kwargs)

    setattr(owner, method, watched)
