"""Describe an exception of the user's process, and the process itself. This module does not import torch."""

from __future__ import annotations

import contextlib
import os
import re
import sys

from ...matrix.loaded_libraries import loaded_cuda_libraries
from ...model.masking import masked
from ...processes.failures import failure_from
from ...processes.jobs import ProcessFacts
from ..events import CallRaised, UncaughtError
from ..records.calls import CallRecord
from ..user_files import is_users

_LONGEST_ERROR = 4000
_FRAME = re.compile(r'File "(.+)", line (\d+)')
_UNINDENTED = re.compile(r"\n(\w.{,300})")


def uncaught_event(error: BaseException, in_thread: bool = False) -> UncaughtError:
    """Describe an exception that ended the program's code, with the innermost line of the user's own."""
    failure = failure_from(error)
    # From the text, since a spawned rank's error reaches its parent as text.
    frames = list(_FRAME.finditer(failure.traceback))
    source = next((f"{frame[1]}:{frame[2]}" for frame in reversed(frames) if is_users(frame[1])), None)
    last_error = _UNINDENTED.search(failure.traceback, frames[-1].end()) if frames else None
    headline = last_error[1] if last_error else failure.message
    return UncaughtError(os.getpid(), headline, failure.traceback, source, in_thread, process_facts())


def raised_event(call: CallRecord, error: Exception) -> CallRaised:
    """Describe an exception that a call has raised."""
    return CallRaised(os.getpid(), call, type(error).__name__, error_text(error), facts=process_facts(call.device))


def error_text(error: Exception) -> str:
    return masked(str(error))[:_LONGEST_ERROR]


def process_facts(device: str = "cpu") -> ProcessFacts:
    """Return what the diagnosis wants to know of this process."""
    free = None
    if device != "cpu":
        with contextlib.suppress(Exception):  # The context may be poisoned.
            free = int(sys.modules["torch"].cuda.mem_get_info(device)[0]) >> 20
    return ProcessFacts(loaded=tuple(loaded_cuda_libraries()), gpu_free_mib=free)
