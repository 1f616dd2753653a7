"""In a child: call a check's function, and decide what its ending means."""

from __future__ import annotations

import importlib
import inspect
import os
import sys
import threading
import time
import traceback
from types import FrameType
from typing import Any, Callable, NoReturn

from ...api.run import Run, Skipped
from ...isolation.child.preload_names import is_absent
from ...isolation.failures import describe_exception
from ...model.errors import CheckFailed

# Bounded, because a library that the check imported may have started a thread that never ends.
_STRAGGLER_SECONDS = 10.0


def call(function: Callable[..., object], run: Run, params: dict[str, Any], built_in: bool) -> None:
    """Returns in the calling process only, once the threads and processes that might still compare have ended."""
    process, earlier = os.getpid(), _busy()
    try:
        returned = function(run, **params)
    except BaseException as error:
        if os.getpid() != process:
            _end_fork(error)
        raise
    else:
        if os.getpid() != process:
            os._exit(0)
        if inspect.isawaitable(returned) or inspect.isgenerator(returned) or inspect.isasyncgen(returned):
            raise CheckFailed("the check is async or a generator, so its body did not run; make it a plain function")
    finally:
        deadline = time.monotonic() + _STRAGGLER_SECONDS
        while not built_in and _busy() - earlier and time.monotonic() < deadline:
            time.sleep(0.01)


def _end_fork(error: BaseException) -> NoReturn:
    if isinstance(error, SystemExit) and isinstance(error.code, (int, type(None))):
        os._exit(error.code or 0)
    traceback.print_exc()
    os._exit(1)


def _busy() -> set[object]:
    """What Python would wait for at its exit, but for the threads of a pool that has no work."""
    idle = {ident for ident, frame in sys._current_frames().items() if _is_idle_pool_thread(frame)}
    threads = [thread for thread in threading.enumerate() if thread.ident not in idle]
    children = sys.modules["multiprocessing"].active_children() if "multiprocessing" in sys.modules else []
    # A pool's threads are daemons in Python 3.8, which waits for them all the same.
    pooled = getattr(sys.modules.get("concurrent.futures.thread"), "_threads_queues", ())
    return {each for each in (*threads, *children) if not each.daemon or each in pooled}


def _is_idle_pool_thread(frame: FrameType) -> bool:
    waits = frame.f_globals.get("__name__") == "concurrent.futures.thread" and frame.f_code.co_name == "_worker"
    return waits and frame.f_locals["work_queue"].empty()


def result_of(run: Run, error: BaseException | None) -> dict[str, Any]:
    """`error`: what ended the check, if it did not return. A failed comparison outranks whatever followed it."""
    failure = run.failed_comparison()
    if failure is not None:
        result = describe_exception(failure)
        if error is not None and error is not failure and _skip_reason(error) is None:
            result["traceback"] = describe_exception(error)["traceback"] or result["traceback"]
        return result
    if error is None:
        return {"status": "passed", "findings": []}
    reason = _skip_reason(error)
    if reason is None:
        return describe_exception(error)
    broken = _hidden_by_importorskip(error)
    return describe_exception(broken) if broken else {"status": "skipped", "message": reason, "findings": []}


def _skip_reason(error: BaseException) -> str | None:
    kinds: list[type] = [Skipped]
    if "pytest" in sys.modules:
        kinds.append(sys.modules["pytest"].skip.Exception)
    if "unittest" in sys.modules:
        kinds.append(sys.modules["unittest"].SkipTest)
    return (str(error) or "skipped by the check") if isinstance(error, tuple(kinds)) else None


def _hidden_by_importorskip(skip: BaseException) -> Exception | None:
    """pytest also skips for a module that is installed and broken, which here is a failure."""
    for frame, _ in traceback.walk_tb(skip.__traceback__):
        if frame.f_code.co_name == "importorskip" and "modname" in frame.f_locals:
            name = frame.f_locals["modname"]
            try:
                importlib.import_module(name)
            except Exception as error:
                return None if is_absent(name, error) else error
    return None
