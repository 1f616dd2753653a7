"""Start and stop the instruments of this process."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import pkgutil

from ..directory import RunDirectory
from ..events import WorkerFailed
from . import instruments
from .operator_calls import OperatorInstrument
from .patches.processes import after_each_worker, keep_children_watched
from .patches.unseen_work import UnseenWorkInstrument
from .recorder import Instrument, Recorder, active_recorders
from .steps import StepInstrument


def _found_instruments() -> list[type[Instrument]]:
    """Return the instruments that the modules and sub-packages of `instruments` expose, in the order of their names."""
    found = []
    for entry in pkgutil.iter_modules(instruments.__path__, f"{instruments.__name__}."):
        for value in vars(importlib.import_module(entry.name)).values():
            is_instrument = isinstance(value, type) and issubclass(value, Instrument)
            if is_instrument and f"{value.__module__}.".startswith(f"{entry.name}."):
                found.append(value)
    return found


# They start in this order, so a later one's patch lies around an earlier one's.
INSTRUMENTS: list[type[Instrument]] = [
    OperatorInstrument,
    StepInstrument,
    UnseenWorkInstrument,
    *_found_instruments(),
]


class ProcessWatch:
    """One verification of this process. Call `start` and then `stop`, once each and in the same thread."""

    def __init__(self, directory: RunDirectory) -> None:
        self._recorder = Recorder(directory)
        self._undo = contextlib.ExitStack()

    def start(self) -> None:
        _follow_new_processes()
        recorder = self._recorder
        with contextlib.ExitStack() as undo:
            active_recorders.append(recorder)
            undo.callback(active_recorders.remove, recorder)
            for make_instrument in INSTRUMENTS:
                instrument = make_instrument(recorder)
                recorder.instruments.append(instrument)
                instrument.start(undo)
            self._undo = undo.pop_all()

    def stop(self) -> None:
        with self._undo:
            self._recorder.flush()


@functools.lru_cache(maxsize=None)
def _follow_new_processes() -> None:
    """Install hooks, once. They do nothing while no verification is under way."""
    keep_children_watched()
    after_each_worker(_finish_worker)
    os.register_at_fork(after_in_child=_after_fork)


def _finish_worker(name: str, exit_code: int) -> None:
    for recorder in active_recorders:
        recorder.flush()
        if exit_code:
            recorder.directory.send(WorkerFailed(os.getpid(), name))


def _after_fork() -> None:
    for recorder in active_recorders:
        recorder.after_fork()
