"""Register the parts of the plugin that this process needs."""

from __future__ import annotations

import os
import signal
import threading
from pathlib import Path
from typing import Any

import pytest

from ..model.errors import DetectionError
from .early_arguments import only_lists
from .state import UNSUPPORTED, Runtime, runtime_of
from .verdict.claim import Claim, claim_of


def start(config: pytest.Config, checks_on: bool) -> None:
    runtime = runtime_of(config)
    # Without the checks, device=cuda still must not let marked tests skip their way to green.
    if not checks_on and (runtime.settings.device != "cuda" or _torch_has_a_gpu(runtime)):
        return
    if UNSUPPORTED:
        raise pytest.UsageError(UNSUPPORTED)
    workerinput = getattr(config, "workerinput", None)
    listing = only_lists(config.option)
    controls_workers = config.getoption("dist", "no") != "no" and bool(config.getoption("tx", None)) and not listing
    if runtime.settings.join and controls_workers:
        raise pytest.UsageError("--gpucompat-join cannot be combined with xdist: torchrun starts the processes")

    register = config.pluginmanager.register
    if workerinput is None and not listing:
        claim = _claim_reports(runtime)
        _start_engine(runtime, controls_workers)
        from .verdict.gathering import Gathering
        from .verdict.reporting import Reporting

        gathering = Gathering(runtime)
        register(gathering, "gpucompat-gathering")
        register(Reporting(runtime, gathering, claim), "gpucompat-reporting")
        _treat_sigterm_as_interrupt(config)
    if controls_workers and workerinput is None:
        from .xdist_controller import Workers

        register(Workers(runtime), "gpucompat-workers")
    else:
        _register_runner(runtime, workerinput, checks_on, listing)


def _torch_has_a_gpu(runtime: Runtime) -> bool:
    try:
        return bool(runtime.matrix.hardware.gpus and runtime.matrix.cuda)
    except DetectionError:
        return False  # The requirement runs, and says why.


def _claim_reports(runtime: Runtime) -> Claim:
    """Again, now that the settings are final."""
    claim, settings = claim_of(runtime.config), runtime.settings
    if settings.join:
        claim.join_as(settings.join.member)
    runtime.host = claim.host
    baselines = [settings.baseline] if settings.baseline else []
    problems = claim.stake(settings.reports, baselines, runtime.config.getoption("xmlpath", None))
    if problems:
        raise pytest.UsageError(*problems)
    return claim


def _start_engine(runtime: Runtime, controls_workers: bool) -> None:
    try:
        engine = runtime.engine
        engine.workspace  # noqa: B018  (made now, so that a full disk is refused before the session)
        if not controls_workers:
            # Importing torch takes longer than all of pytest's start, so it begins now.
            engine.launcher(runtime.boot())
    except OSError as error:
        from .checks.full_disk import no_room

        problem = no_room(error)
        if problem:
            raise pytest.UsageError(problem) from None
        raise


def _register_runner(runtime: Runtime, workerinput: dict[str, Any] | None, checks_on: bool, listing: bool) -> None:
    from .checks.collection import Collection
    from .checks.full_disk import FullDisk
    from .checks.item_order import Execution
    from .checks.row_source import Results, SharedResults
    from .project_tests.failure_causes import OwnTests
    from .project_tests.poisoning import Poisoning

    shared = (workerinput or {}).get("gpucompat_shared")
    results = SharedResults(runtime, Path(shared)) if shared else Results(runtime)
    register = runtime.config.pluginmanager.register
    register(Collection(runtime, results, checks_on), "gpucompat-collection")
    if not listing:
        register(Execution(results, in_worker=workerinput is not None), "gpucompat-execution")
        register(FullDisk(results, in_worker=workerinput is not None), "gpucompat-full-disk")
    if checks_on:
        register(OwnTests(), "gpucompat-own-tests")
        register(Poisoning(), "gpucompat-poisoning")


def _treat_sigterm_as_interrupt(config: pytest.Config) -> None:
    """A cancelled job then still leaves its report."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        return
    owner = os.getpid()

    def interrupt(number: int, frame: Any) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if os.getpid() != owner:  # A test's own fork.
            os.kill(os.getpid(), number)
        raise KeyboardInterrupt("SIGTERM")

    def restore() -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)

    signal.signal(signal.SIGTERM, interrupt)
    config.add_cleanup(restore)
