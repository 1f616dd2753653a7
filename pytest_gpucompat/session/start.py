"""The start of a run with checks, in each pytest process: claim the reports, begin to import torch, register."""

from __future__ import annotations

import os
import signal
import threading
from types import FrameType

import pytest

from ..model.errors import DetectionError
from ..model.words import DeviceKind
from .early_arguments import only_lists
from .messages import in_xdist_worker
from .no_room import no_room
from .state import UNSUPPORTED, SessionState, state_of
from .verdict.claim import claim_of


def start(config: pytest.Config, checks_on: bool) -> None:
    state = state_of(config)
    # Without the checks, device=cuda still must not let marked tests skip their way to green.
    if not checks_on and (state.settings.device != DeviceKind.CUDA or _torch_has_a_gpu(state)):
        return
    if UNSUPPORTED:
        raise pytest.UsageError(UNSUPPORTED)
    in_worker = in_xdist_worker(config)
    listing = only_lists(config.option)
    controls_workers = config.getoption("dist", "no") != "no" and bool(config.getoption("tx", None)) and not listing
    if state.settings.join and controls_workers:
        raise pytest.UsageError("--gpucompat-join cannot be combined with xdist: torchrun starts the processes")

    talks_to_user = not (in_worker or listing)
    if talks_to_user:
        _claim_reports(state)
        _start_engine(state, controls_workers)
    from . import registration  # Late, so that it loads while a child imports torch.

    if talks_to_user:
        registration.register_verdict(state)
        _treat_sigterm_as_interrupt(config)
    if controls_workers and not in_worker:
        registration.register_xdist_controller(state)
    else:
        registration.register_checks(state, checks_on, listing)


def _torch_has_a_gpu(state: SessionState) -> bool:
    try:
        return bool(state.matrix.hardware.gpus and state.matrix.cuda)
    except DetectionError:
        return False  # The requirement runs, and says why.


def _claim_reports(state: SessionState) -> None:
    """Again, now that the settings are final."""
    claim, settings = claim_of(state.config), state.settings
    if settings.join:
        claim.join_as(settings.join.member)
    state.host = claim.host
    baselines = [settings.baseline] if settings.baseline else []
    problems = claim.stake(settings.reports, baselines, state.config.getoption("xmlpath", None))
    if problems:
        raise pytest.UsageError(*problems)


def _start_engine(state: SessionState, controls_workers: bool) -> None:
    try:
        engine = state.engine
        engine.workspace  # noqa: B018  (made now, so that a full disk is refused before the session)
        if not controls_workers:
            # Importing torch takes longer than all of pytest's start, so it begins now.
            engine.launcher(state.boot())
    except OSError as error:
        problem = no_room(error)
        if problem:
            raise pytest.UsageError(problem) from None
        raise


def _treat_sigterm_as_interrupt(config: pytest.Config) -> None:
    """A cancelled job then still leaves its report."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        return
    owner = os.getpid()

    def interrupt(number: int, frame: FrameType | None) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if os.getpid() != owner:  # A test's own fork.
            os.kill(os.getpid(), number)
        raise KeyboardInterrupt("SIGTERM")

    def restore() -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)

    signal.signal(signal.SIGTERM, interrupt)
    config.add_cleanup(restore)
