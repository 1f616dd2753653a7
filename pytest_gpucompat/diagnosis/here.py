"""Explain a log that comes from this machine, but perhaps from another of its Python environments."""

from __future__ import annotations

import os
import re
import site
import sys
from dataclasses import replace

from ..matrix.facts import Matrix
from ..matrix.versions import release
from ..model.findings import Finding
from .explaining import explain_log
from .facts import FactGatherer, Facts, with_logged_facts
from .fixes import with_commands
from .fixes.setups import Setup, setup_here
from .text.logs import ParsedLog
from .text.matching import ascii_only, clean

# The facts that depend on which torch is installed.
_FACTS_OF_TORCH = (
    "torch_cpu_only",
    "cuda_predates_gpu",
    "cuda_dropped_gpu",
    "cuda_knows_gpu",
    "driver_major_behind",
    "driver_current",
)
_BEFORE_A_PATH = r"[\s(\[<=:,|]"


def explain_here(log: ParsedLog, matrix: Matrix) -> list[Finding]:
    """Explain a log with this machine's facts. It gives commands only if the log may be this environment's."""
    setup = setup_here(matrix)
    facts = FactGatherer(matrix).facts()
    difference = _other_environment(log, setup)
    if difference is None:
        return with_commands(explain_log(log, facts), setup)
    note = (
        f"the log is from another environment ({difference}), so there are no commands; "
        "run this in that environment, or without --here"
    )
    findings = explain_log(log, _with_the_logs_torch(facts, log, matrix))
    return [replace(finding, evidence=[*finding.evidence, note]) for finding in findings]


def _other_environment(log: ParsedLog, setup: Setup) -> str | None:
    """Say how the log's environment differs from this one, if it does."""
    for text in log.python_folders:
        if not _ends_in_a_folder_of_ours(text):
            return f"it names {_last_path(text)}"
    logged = log.machine
    if logged.python and setup.python and release(logged.python)[:2] != release(setup.python)[:2]:
        return f"it has Python {logged.python}, and this is {setup.python}"
    torch = setup.torch or setup.versions.get("torch")
    if logged.torch and not (torch and _may_be_the_same(logged.torch, torch)):
        return f"it has torch {logged.torch}, and this one has {torch or 'none'}"
    if setup.torch and logged.torch_cuda and release(logged.torch_cuda)[:2] != release(setup.cuda or "")[:2]:
        return f"its torch is built for CUDA {logged.torch_cuda}, and this one is not"
    if setup.cuda and logged.torch_cpu_only:
        return "its torch is a CPU build, and this one is not"
    for name in ("torchvision", "torchaudio", "numpy"):
        theirs, ours = logged.packages.get(name), setup.versions.get(name)
        if theirs and ours and not _may_be_the_same(theirs, ours):
            return f"it has {name} {theirs}, and this one has {ours}"
    return None


def _may_be_the_same(version: str, other: str) -> bool:
    """Compare two versions. `pip list` often leaves out the build, such as +cu121."""
    if "+" in version and "+" in other:
        return version == other
    return release(version.partition("+")[0]) == release(other.partition("+")[0])


def _ends_in_a_folder_of_ours(text: str) -> bool:
    folders = [*sys.path, *site.getsitepackages(), site.getusersitepackages()]
    if os.path.realpath(os.path.expanduser(_last_path(text))) in map(os.path.realpath, folders):
        return True
    # A folder's name may have spaces, or letters that reading a log drops.
    for folder in filter(None, folders):
        as_read = ascii_only(clean(os.fsencode(folder))).decode()
        if re.search(rf"(^|{_BEFORE_A_PATH}){re.escape(as_read)}$", text):
            return True
    return False


def _last_path(text: str) -> str:
    return re.split(_BEFORE_A_PATH, text)[-1]


def _with_the_logs_torch(measured: Facts, log: ParsedLog, matrix: Matrix) -> Facts:
    """Keep what was measured of the GPU and the driver, and take torch from the log."""
    hardware, machine = matrix.hardware, log.machine
    if hardware.gpus:
        machine = replace(
            machine, capability=hardware.gpus[0].sm, driver=hardware.driver, driver_cuda=hardware.driver_cuda
        )
    logged = with_logged_facts(Facts(), machine)
    evidence = {name: lines for name, lines in measured.evidence.items() if name not in _FACTS_OF_TORCH}
    evidence.update({name: lines for name, lines in logged.evidence.items() if name in _FACTS_OF_TORCH})
    return replace(measured, evidence=evidence)
