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

from ..checks._run import Run, Skipped
from ..errors import CheckFailed
from . import imports
from .failures import describe_exception
from .journal import Journal
from .loaded import loaded_cuda_libraries

JobSpec = Dict[str, Any]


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
        if imports.record["failure"]:
            self.report(None, imports.record["failure"])
            return False
        self.enter("context")
        try:
            import torch

            # Checks run side by side, and spconv's CPU build is wrong at random with more threads.
            torch.set_num_threads(1)
            if self.device != "cpu":
                torch.cuda.init()
                torch.cuda.set_device(self.device)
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
            with imports.without_collector():
                yield
            self.enter("check", index)
            started += time.perf_counter() - began

        scratch = self.journal.folder / f"job-{index}-{self.slot}"
        run = Run(self.device, self.rank, self.world_size, scratch, importing)
        try:
            with importing():
                function = _find_function(job)
            with contextlib.nullcontext() if job["audit"] else _known_state():
                function(run, **json.loads(job["params"]))
            if self._has_context:
                sys.modules["torch"].cuda.synchronize()
            if not (run.comparisons or job["audit"]):
                raise CheckFailed("the check returned without calling run.verify(), so it proved nothing")
            result: dict[str, Any] = {"status": "passed", "findings": []}
        except Skipped as skip:
            result = {"status": "skipped", "message": str(skip), "findings": []}
        except BaseException as error:
            result = describe_exception(error)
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


@contextlib.contextmanager
def _known_state() -> Iterator[None]:
    """Neither a preload nor the previous check may change the precision that a tolerance assumes."""
    import torch

    benchmark = torch.backends.cudnn.benchmark
    if torch.empty(0).device.type != "cpu":  # References are made without naming a device.
        torch.set_default_tensor_type(torch.FloatTensor)
        if hasattr(torch, "set_default_device"):
            torch.set_default_device("cpu")
    torch.set_default_dtype(torch.float32)
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False
    torch.set_grad_enabled(True)
    if torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(False)  # It would refuse kernels that work.
    yield
    torch.backends.cudnn.benchmark = benchmark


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
    declared = getattr(module, job["function"])
    return getattr(declared, "function", declared)


def _file_of(name: str) -> str | None:
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return None
    return spec.origin if spec else None
