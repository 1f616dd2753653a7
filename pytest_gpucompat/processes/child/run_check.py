"""In a worker or a rank: find a job's function, call it, and decide whether it passed, failed or skipped."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import inspect
import json
import os
import sys
import threading
import traceback
from types import FrameType
from typing import Callable, NoReturn

from ...api.run import Run, Skipped
from ...model.findings import CheckFailed
from ...model.words import Outcome
from ..deadline import wait_until
from ..failures import failure_from
from ..jobs import Job, JobResult
from .device_lock import DeviceUnavailable
from .global_settings import default_settings, reset_interpreter
from .preloading import is_absent

# Bounded, because a library that the check imported may have started a thread that never ends.
_BACKGROUND_WORK_SECONDS = 10.0


def run_check(job: Job, run: Run) -> JobResult:
    """Call the job's check with `run`, and return its result. Whatever the check raises becomes part of that."""
    ending = None
    try:
        with run.long_deadline():
            reset_interpreter()
            function = _find_function(job)
            reset_interpreter()
        with contextlib.nullcontext() if job.audit or job.keeps_settings else default_settings():
            _call(function, run, job)
        if not job.audit:
            _demand_proof(run)
        _judge_speed(run)
    except BaseException as error:
        ending = error
    result = _result_of(run, ending)
    result.findings += run.warnings
    result.details = dict(run.details)
    result.measurements = dict(run.measurements)
    result.optional = bool(result.details.pop("optional", False))
    return result


def _find_function(job: Job) -> Callable[..., object]:
    """Import the check's function. Conftests share a module name, so the file decides."""
    module = sys.modules.get(job.module)
    if module is None and job.module != "conftest" and _file_of(job.module) == job.file:
        module = importlib.import_module(job.module)
    if getattr(module, "__file__", None) != job.file:
        spec = importlib.util.spec_from_file_location(job.module, job.file)
        assert spec and spec.loader
        module = importlib.util.module_from_spec(spec)
        sys.modules[job.module] = module
        spec.loader.exec_module(module)
    function: Callable[..., object] = getattr(module, job.function)
    return function


def _file_of(module: str) -> str | None:
    try:
        spec = importlib.util.find_spec(module)
    except (ImportError, ValueError):
        return None
    return spec.origin if spec else None


def _call(function: Callable[..., object], run: Run, job: Job) -> None:
    """Call a check, and wait for the threads and processes that it started, which might still compare something.

    If the check forks, only the original process returns from here.
    """
    pid = os.getpid()
    earlier_work = _background_work()
    try:
        returned = function(run, **json.loads(job.params))
    except BaseException as error:
        if os.getpid() != pid:
            _end_fork(error)
        raise
    else:
        if os.getpid() != pid:
            os._exit(0)
        if inspect.isawaitable(returned) or inspect.isgenerator(returned) or inspect.isasyncgen(returned):
            raise CheckFailed("the check is async or a generator, so its body did not run; make it a plain function")
    finally:
        if not job.is_built_in:
            wait_until(lambda: _background_work() <= earlier_work, _BACKGROUND_WORK_SECONDS)


def _end_fork(error: BaseException) -> NoReturn:
    if isinstance(error, SystemExit) and isinstance(error.code, (int, type(None))):
        os._exit(error.code or 0)
    traceback.print_exc()
    os._exit(1)


def _background_work() -> set[object]:
    """Return the threads and processes that Python would wait for at its exit, without a pool's idle threads."""
    work: set[object] = set()
    frames = sys._current_frames()
    # A pool's threads are daemons in Python 3.8, which waits for them all the same.
    pooled = getattr(sys.modules.get("concurrent.futures.thread"), "_threads_queues", ())
    for thread in threading.enumerate():
        if (not thread.daemon or thread in pooled) and not _is_idle_in_a_pool(frames.get(thread.ident or 0)):
            work.add(thread)
    if "multiprocessing" in sys.modules:
        for process in sys.modules["multiprocessing"].active_children():
            if not process.daemon:
                work.add(process)
    return work


def _is_idle_in_a_pool(frame: FrameType | None) -> bool:
    if frame is None or frame.f_globals.get("__name__") != "concurrent.futures.thread":
        return False
    return frame.f_code.co_name == "_worker" and bool(frame.f_locals["work_queue"].empty())


def _demand_proof(run: Run) -> None:
    if run.on_gpu:  # A kernel's error may show only now.
        sys.modules["torch"].cuda.synchronize()
    if not (run.failed_comparison() or run.comparisons):
        raise CheckFailed("the check returned without calling run.verify(), so it proved nothing")


def _judge_speed(run: Run) -> None:
    if not (run.measurements or "conditions" in run.details):
        return
    from ...model.slowness import own_findings

    findings = own_findings(run.measurements, run.details)
    run.warnings += [finding for finding in findings if not finding.is_error]
    errors = [finding for finding in findings if finding.is_error]
    if errors:
        raise CheckFailed("; ".join(errors[0].evidence), errors)


def _result_of(run: Run, error: BaseException | None) -> JobResult:
    """Judge a check that returned, or that raised `error`. A failed comparison outranks whatever followed it."""
    failed_comparison = run.failed_comparison()
    if failed_comparison is not None:
        result = failure_from(failed_comparison)
        if error is not None and error is not failed_comparison and not _is_a_skip(error):
            result.traceback = failure_from(error).traceback or result.traceback
        return result
    if error is None:
        return JobResult(Outcome.PASSED)
    if not _is_a_skip(error):
        return failure_from(error)
    import_error = _hidden_by_importorskip(error)
    if import_error:
        return failure_from(import_error)
    return JobResult(Outcome.SKIPPED, str(error) or "skipped by the check")


def _is_a_skip(error: BaseException) -> bool:
    kinds: list[type] = [Skipped, DeviceUnavailable]
    if "pytest" in sys.modules:
        kinds.append(sys.modules["pytest"].skip.Exception)
    if "unittest" in sys.modules:
        kinds.append(sys.modules["unittest"].SkipTest)
    return isinstance(error, tuple(kinds))


def _hidden_by_importorskip(skip: BaseException) -> Exception | None:
    """Return the error of a module that is installed and broken. pytest skips for that too, but here it fails."""
    for frame, _ in traceback.walk_tb(skip.__traceback__):
        if frame.f_code.co_name == "importorskip" and "modname" in frame.f_locals:
            name = frame.f_locals["modname"]
            try:
                importlib.import_module(name)
            except Exception as error:
                return None if is_absent(name, error) else error
    return None
