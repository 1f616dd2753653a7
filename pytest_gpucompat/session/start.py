"""The start of a run with checks, in each pytest process: mark the reports, begin to import torch, and register."""

from __future__ import annotations

import contextlib

import pytest

from ..model.findings import DetectionError
from ..model.words import DeviceKind
from ..run.endings import full_disk_message, sigterm_as_interrupt
from .early_arguments import only_lists
from .messages import in_xdist_worker
from .state import UNSUPPORTED, SessionState, state_of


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
        _mark_reports_incomplete(state)
        _start_children(state, controls_workers)
    # These load while one child imports torch and another detects the GPUs.
    from ..run.registry import built_in_checks
    from . import registration

    if talks_to_user:
        if not controls_workers:
            built_in_checks()
        registration.register_verdict(state)
        signals = contextlib.ExitStack()
        signals.enter_context(sigterm_as_interrupt())
        config.add_cleanup(signals.close)
    if controls_workers and not in_worker:
        registration.register_xdist_controller(state)
    else:
        registration.register_checks(state, checks_on, listing)


def _torch_has_a_gpu(state: SessionState) -> bool:
    try:
        return bool(state.matrix.hardware.gpus and state.matrix.cuda)
    except DetectionError:
        return False  # The requirement runs, and says why.


def _mark_reports_incomplete(state: SessionState) -> None:
    """Do again what early_arguments.py did, now that the settings are final."""
    from .verdict.unfinished_run import unfinished_run_of

    settings = state.settings
    run = unfinished_run_of(state.config)
    baselines = [settings.baseline] if settings.baseline else []
    rank = settings.join.member if settings.join else None
    problems = run.mark_incomplete(settings.reports, baselines, state.config.getoption("xmlpath", None), rank)
    state.host = run.files.host
    if problems:
        raise pytest.UsageError(*problems)


def _start_children(state: SessionState, controls_workers: bool) -> None:
    try:
        if controls_workers:
            state.engine.workspace  # noqa: B018  (made now, so that a full disk is refused before the session)
        else:
            state.start()
    except OSError as error:
        problem = full_disk_message(error)
        if problem:
            raise pytest.UsageError(problem) from None
        raise
