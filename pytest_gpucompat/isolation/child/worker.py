"""In a child: run a batch of jobs in turn, and stop at the first failure, which may have poisoned CUDA."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import json
import os
import sys
import time
from dataclasses import asdict
from typing import Any, Dict, Iterator, Sequence

from ...api.run import Run
from ...matrix.loaded_libraries import loaded_cuda_libraries
from ...model.errors import CheckFailed
from ...suite.child import calling
from ..failures import describe_exception
from ..journal import Journal
from . import preloading
from .python_settings import reset_interpreter
from .torch_settings import default_settings, reset_gpu_settings

JobSpec = Dict[str, Any]
_BUILT_IN = "pytest_gpucompat."


def read_batch(journal: Journal) -> list[JobSpec]:
    return json.loads((journal.folder / "jobs").read_text())


def run_batch(journal: Journal, batch: Sequence[JobSpec]) -> None:
    worker = Worker(journal, batch[0]["devices"][0])
    if batch[0]["audit"] or worker.open_device():
        for index, job in enumerate(batch):
            result = worker.run(index, job)
            worker.report(index, result)
            if result["status"] == "failed":
                return


class Worker:
    def __init__(self, journal: Journal, device: str, slot: int = 0) -> None:
        self.journal = journal
        self.device = device
        # The place among this host's ranks; `rank` counts across hosts.
        self.slot = self.rank = slot
        self.world_size = 1
        self._has_context = False

    def enter(self, phase: str, job: int | None = None) -> None:
        """Each phase has its own deadline, and says whom to blame if the process dies in it."""
        offset = self.journal.output_size()
        self.journal.write("phase", phase=phase, job=job, slot=self.slot, pid=os.getpid(), offset=offset)

    def open_device(self) -> bool:
        if preloading.record["failure"]:
            self.report(None, preloading.record["failure"])
            return False
        self.enter("context")
        try:
            import torch

            with default_settings():
                if self.device != "cpu":
                    started_by_a_preload = torch.cuda.is_initialized()
                    torch.cuda.init()
                    torch.cuda.set_device(self.device)
                    if started_by_a_preload:
                        reset_gpu_settings()
                    torch.ones(1, device=self.device).cpu()
                    self._has_context = True
        except BaseException as error:
            self.report(None, describe_exception(error))
            return False
        self.journal.write("facts", facts=self.facts())
        return True

    def run(self, index: int, job: JobSpec) -> dict[str, Any]:
        self.enter("check", index)
        started = time.perf_counter()

        @contextlib.contextmanager
        def importing() -> Iterator[None]:
            nonlocal started
            began = time.perf_counter()
            self.enter("import", index)
            with preloading.without_collector():
                yield
            self.enter("check", index)
            started += time.perf_counter() - began

        scratch = self.journal.folder / f"job-{index}-{self.slot}"
        run = Run(self.device, self.rank, self.world_size, scratch, importing)
        ending = None
        try:
            with importing():
                reset_interpreter()
                function = _find_function(job)
                reset_interpreter()
            with contextlib.nullcontext() if job["audit"] else default_settings():
                calling.call(function, run, json.loads(job["params"]), job["module"].startswith(_BUILT_IN))
            if self._has_context:
                sys.modules["torch"].cuda.synchronize()
            if not (run.failed_comparison() or run.comparisons or job["audit"]):
                raise CheckFailed("the check returned without calling run.verify(), so it proved nothing")
        except BaseException as error:
            ending = error
        result = calling.result_of(run, ending)
        result["findings"] += map(asdict, run.warnings)
        return {**result, "details": run.details, "seconds": time.perf_counter() - started}

    def report(self, index: int | None, result: dict[str, Any]) -> None:
        facts = {**self.facts(), **result.get("facts", {})}
        if result["status"] == "failed" and self._has_context:
            with contextlib.suppress(Exception):
                facts["gpu_free_mib"] = sys.modules["torch"].cuda.mem_get_info()[0] >> 20
        self.journal.write("result", job=index, slot=self.slot, outcome={**result, "facts": facts})

    def facts(self) -> dict[str, Any]:
        return {"loaded": loaded_cuda_libraries(), "torch_kernel_ran": self._has_context}


def _find_function(job: JobSpec) -> Any:
    """Conftests share a module name, so the file decides."""
    name, file = job["module"], job["file"]
    module = sys.modules.get(name)
    if module is None and (name != "conftest" and _file_of(name) == file):
        module = importlib.import_module(name)
    if getattr(module, "__file__", None) != file:
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec and spec.loader
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    return getattr(module, job["function"])


def _file_of(name: str) -> str | None:
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return None
    return spec.origin if spec else None
