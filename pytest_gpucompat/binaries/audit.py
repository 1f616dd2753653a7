"""The whole audit of one package. Runs in a check's child, which has imported torch."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import ContextManager, Iterable

from ..matrix.loaded_libraries import loaded_libraries
from ..matrix.process import startup_environ
from ..model.causes import finding
from ..model.findings import Finding
from ..model.words import Severity
from .discovery import Audit
from .mixed import overlap_findings, stray_findings
from .packages import Package
from .will_it_load import load_findings
from .will_it_run import architecture_findings, cpu_build_findings

_MOST_FURTHER_FILES = 2


def audit_findings(audit: Audit, scratch: Path, while_loading: ContextManager[object]) -> list[Finding]:
    """Errors and warnings. `while_loading` is entered around the step that may import the package, which is slow."""
    package = Package(audit["name"], audit["version"], tuple(audit["files"]), tuple(audit["modules"]))
    # The loader read the variable when the process started, and ignores later changes.
    library_path = startup_environ().get("LD_LIBRARY_PATH", "")
    with while_loading:
        findings = _one_of_each_kind(load_findings(package, library_path, scratch))
    if package.name == "torch":  # conda keeps torch's CUDA half in another package.
        halves = [path for path in loaded_libraries() if os.path.basename(path).startswith("libtorch_cuda")]
        package = replace(package, files=(*package.files, *halves))
    if audit["wants_gpu"]:
        findings += cpu_build_findings(package)
    findings += architecture_findings(package, audit["gpus"])
    findings += overlap_findings(audit["overlaps"])
    findings += stray_findings(audit["files"], audit["pinned"])
    findings += [finding("no-device", None, [text], severity=Severity.WARNING) for text in audit["unreachable"]]
    return findings


def _one_of_each_kind(findings: Iterable[Finding]) -> list[Finding]:
    """Many files of a package fail alike. The first tells the story, and names a few of the others."""
    kinds: dict[tuple[Severity, str], list[Finding]] = {}
    for each in findings:
        kinds.setdefault((each.severity, each.cause), []).append(each)
    for first, *others in kinds.values():
        first.evidence += [f"also: {each.evidence[0]}" for each in others[:_MOST_FURTHER_FILES]]
    return [alike[0] for alike in kinds.values()]
