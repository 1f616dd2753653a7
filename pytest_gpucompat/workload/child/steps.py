"""Counting optimizer steps, and stopping the program after the last that was asked for."""

from __future__ import annotations

import contextlib
import os
import sys
import time
import traceback

import torch

from ..folder import Folder
from ..messages import Stepped
from ..processes import ancestors

_SECONDS_FOR_OTHER_RANKS = 60


class StepCounter:
    """A hook for after each step of any optimizer."""

    def __init__(self, folder: Folder, most: int) -> None:
        self._folder, self._most = folder, most
        self._steps = 0

    def __call__(self, *hook_arguments: object) -> None:
        stepping = sys._getframe(1)
        if any(frame.f_code is stepping.f_code for frame, _ in traceback.walk_stack(stepping.f_back)):
            return  # One optimizer has called another.
        self._steps += 1
        is_last = self._steps >= self._most
        if not is_last:
            self._folder.send(Stepped(os.getpid(), self._steps, is_last))
            return
        self._finish()
        self._folder.send(Stepped(os.getpid(), self._most, is_last, frozenset(ancestors(os.getpid()))))
        raise SystemExit(0)

    def _finish(self) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, OSError, ValueError):
                stream.flush()
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            self._wait_for_the_other_ranks()

    def _wait_for_the_other_ranks(self) -> None:
        """A rank that left first would break their connections. A barrier could be taken for another collective."""
        (self._folder.path / f"done.{os.getpid()}").touch()
        others = set(self._folder.readings()) - ancestors(os.getpid())
        deadline = time.monotonic() + _SECONDS_FOR_OTHER_RANKS
        while any(map(self._is_working, others)) and time.monotonic() < deadline:
            time.sleep(0.02)

    def _is_working(self, pid: int) -> bool:
        return os.path.exists(f"/proc/{pid}") and not (self._folder.path / f"done.{pid}").exists()
