"""In xdist's controller: what each worker is told."""

from __future__ import annotations

from typing import Any

from .runtime import Runtime


class Workers:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._shared = runtime.engine.workspace.journal().folder

    def pytest_configure_node(self, node: Any) -> None:
        if node.gateway.spec.popen:
            node.workerinput["gpucompat_shared"] = str(self._shared)
