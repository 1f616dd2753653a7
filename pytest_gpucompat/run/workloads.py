"""The checks that replay the user's workload files, and their cases."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Sequence

from ..api import Run, check
from ..api.declaring import Check, Params, Variant
from ..model.words import DeviceKind
from ..options import OptionError, spelled
from ..report.text_safety import printable
from ..verify.workloads.reading import read_workload
from ..verify.workloads.workload import Workload, WorkloadError, collectives_of, input_bytes
from .plan import Case

# The GPU memory of a replay, as a multiple of the inputs of its largest call
_MEMORY_FACTOR = 4

# The parameters of a declaration only have to fit its function.
_ANY_WORKLOAD = {"path": "", "min_coverage": 0}


def workload_cases(paths: Sequence[Path], device: DeviceKind, min_coverage: float) -> list[Case]:
    """Plan the replay of each file, which is named after it. Raise OptionError for a file that cannot be used."""
    paths_by_name: dict[str, Path] = {}
    for path in paths:
        name = "workload-" + re.sub(r"[^\w.+-]+", "_", path.stem)
        earlier = paths_by_name.setdefault(name, path)
        if os.path.realpath(earlier) != os.path.realpath(path):
            problem = f"{earlier} and {path} would both be named {name}; rename one of them"
            raise OptionError(printable(f"{spelled('workload')}: {problem}"))

    cases = []
    for name, path in paths_by_name.items():
        try:
            workload = read_workload(path)
        except WorkloadError as error:
            raise OptionError(printable(f"{spelled('workload')}: {error}")) from None
        params = {"path": os.path.abspath(path), "min_coverage": min_coverage}
        if collectives_of(workload):
            cases.append(_case(f"{name}-{device}-collectives", device, replay_collectives, params))
        if workload.computations:
            check = replace(replay_calls, gpu_memory=_gpu_gib(workload), keeps_settings=True)
            cases.append(_case(f"{name}-{device}", device, check, {**params, "wants_advice": True}))
        elif not collectives_of(workload):
            raise OptionError(printable(f"{spelled('workload')}: no call in {path} computes or moves anything"))
    return cases


def _case(name: str, device: DeviceKind, check: Check, params: Params) -> Case:
    return Case(name, device, check, Variant(params, ""), workload=params["path"])


def _gpu_gib(workload: Workload) -> float:
    largest = max(map(input_bytes, workload.computations))
    return _MEMORY_FACTOR * largest / 2**30


def without_advice(case: Case) -> Case:
    """Return a workload's case for a run that has its baseline, and so tries no alternatives."""
    if not (case.variant and case.variant.params.get("wants_advice")):
        return case
    return replace(case, variant=replace(case.variant, params={**case.variant.params, "wants_advice": False}))


@check("workload", params=[{**_ANY_WORKLOAD, "wants_advice": True}], own_process=True)
def replay_calls(run: Run, path: str, min_coverage: float, wants_advice: bool) -> None:
    """Verify and time every call of a workload that is no collective."""
    _require_torch(run, min_coverage)
    with run.long_deadline():
        from ..verify.workloads.child.replay import replay

    replay(run, read_workload(Path(path)), min_coverage, wants_advice)


@check("workload", params=[_ANY_WORKLOAD], distributed=True, group="ranks")
def replay_collectives(run: Run, path: str, min_coverage: float) -> None:
    """Verify a workload's collectives on every rank."""
    _require_torch(run, min_coverage)
    with run.long_deadline():
        from ..verify.workloads.child.collectives import verify_collectives

    verify_collectives(run, read_workload(Path(path)), min_coverage)


def _require_torch(run: Run, min_coverage: float) -> None:
    if run.torch_version < (2, 4):
        nothing = dict.fromkeys(("calls", "distinct", "compared", "sampled", "mismatched", "coverage"), 0)
        run.record(operators={**nothing, "unverified": {}, "min_coverage": min_coverage / 100})
        run.skip(f"replaying a workload needs torch>=2.4, found {'.'.join(map(str, run.torch_version))}")
