"""Register the hook objects that each role of a pytest process gets.

Without xdist, one process gives the verdict and runs the checks too.
"""

from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Sequence

import pytest

from .checks.collection import Collection, CollectionErrors
from .checks.items import RowSource, SharedRowSource
from .checks.running import FullDisk, ItemOrder, RowSender
from .messages import in_xdist_worker
from .project_tests.failure_causes import FailureCauses, Poisoning
from .state import SessionState, expectations_of
from .verdict.reporting import ExitCodeGuard, Reporting, RowCollector, host_key

if TYPE_CHECKING:
    from execnet import XSpec
    from xdist.workermanage import WorkerController


def register_verdict(state: SessionState) -> None:
    """Register the hooks of the process that talks to the user."""
    register = state.config.pluginmanager.register
    collector = RowCollector(state)
    register(collector, "gpucompat-row-collector")
    register(ExitCodeGuard(collector), "gpucompat-exit-code")
    register(Reporting(state, collector), "gpucompat-reporting")


def register_xdist_controller(state: SessionState) -> None:
    """Register the hooks of xdist's controller, which decide which workers are allowed and what each is told."""
    state.config.pluginmanager.register(_XdistController(state), "gpucompat-xdist-controller")


def register_checks(state: SessionState, checks_on: bool, listing: bool) -> None:
    """Register the hooks of a process that collects and runs items."""
    register = state.config.pluginmanager.register
    in_worker = in_xdist_worker(state.config)
    shared = state.worker_input.get("gpucompat_shared")
    source = SharedRowSource(state, Path(shared)) if shared else RowSource(state)
    register(Collection(state, source, checks_on), "gpucompat-collection")
    register(CollectionErrors(in_worker), "gpucompat-collection-errors")
    if not listing:
        register(ItemOrder(source, in_worker), "gpucompat-item-order")
        register(RowSender(source), "gpucompat-row-sender")
        register(FullDisk(source, in_worker), "gpucompat-full-disk")
    if checks_on:
        register(FailureCauses(), "gpucompat-failure-causes")
        register(Poisoning(), "gpucompat-poisoning")


class _XdistController:
    """Refuses workers that would give a false result, and tells each the baseline and its host's shared folder."""

    def __init__(self, state: SessionState) -> None:
        self._state = state
        self._shared: dict[str, Path] = {}
        option = state.config.option
        all_local = all(str(spec).lstrip("0123456789*").startswith("popen") for spec in option.tx)
        if option.maxworkerrestart is None and not all_local:
            option.maxworkerrestart = "0"  # Reconnecting to a dead host would abort the run for all.

    def pytest_xdist_setupnodes(self, config: pytest.Config, specs: Sequence[XSpec]) -> None:
        for spec in specs:
            if spec.popen and spec.python and not _is_this_python(spec.python):
                raise pytest.UsageError(
                    f"--tx {host_key(spec)}: xdist gives popen workers this process's sys.path, so the checks would "
                    "test this environment's torch and not that one's. Use --tx ssh=HOST//python=..., or run "
                    "each environment by itself and join the reports with gpucompat merge."
                )
        if len(set(map(host_key, specs))) > 1 and config.getoption("dist") != "each":
            raise pytest.UsageError(
                "these --tx workers differ, and each would report only some of the checks. Use --dist each, "
                "or for one GPU to a worker, -n with --gpucompat-gpu-per-worker."
            )

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        # With -x, xdist would stop before the checks. The workers drop the project's tests instead.
        controller = self._state.config.pluginmanager.get_plugin("dsession")
        if report.failed and controller and 0 < (controller.maxfail or 0) <= controller.countfailures + 1:
            controller.countfailures -= 1

    def pytest_configure_node(self, node: WorkerController) -> None:
        worker_input = {"gpucompat_expectations": expectations_of(self._state.config).to_json()}
        key = host_key(node.gateway.spec)
        if node.gateway.spec.popen:
            if key not in self._shared:
                self._shared[key] = self._state.engine.workspace.new_folder()
            worker_input["gpucompat_shared"] = str(self._shared[key])
        node.workerinput.update(worker_input)


def _is_this_python(command: str) -> bool:
    path = shutil.which(command)
    # A virtual environment's python is a link to the base one, so the folder has to match too.
    folders = {os.path.realpath(os.path.dirname(python)) for python in (path or "", sys.executable)}
    return bool(path and len(folders) == 1 and os.path.samefile(path, sys.executable))
