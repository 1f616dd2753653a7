"""The whole audit of one package. Runs in a check's child, which has imported torch."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import ContextManager, Iterable

from ..matrix.installed import Libraries
from ..matrix.loaded_libraries import loaded_libraries
from ..matrix.process import startup_environ
from ..matrix.versions import release
from ..model.causes import finding
from ..model.findings import Finding
from ..model.words import Severity
from .cuda_libraries import chosen_binary_findings, cudnn_findings, missing_part_findings
from .discovery import Audit
from .mismatches import mismatch_findings
from .mixed import overlap_findings, overwritten_finding, stray_findings
from .packages import Package
from .target_driver import driver_findings, target_driver
from .will_it_load import Needs, load_findings
from .will_it_run import architecture_findings, cpu_build_findings

_MOST_FURTHER_FILES = 2


def audit_findings(audit: Audit, scratch: Path, while_loading: ContextManager[object]) -> list[Finding]:
    """Errors and warnings. `while_loading` is entered around the step that may import the package, which is slow."""
    package = Package(audit["name"], audit["version"], tuple(audit["files"]), tuple(audit["modules"]))
    # The loader read the variable when the process started, and ignores later changes.
    library_path = startup_environ().get("LD_LIBRARY_PATH", "")
    with while_loading:
        needs = Needs(audit["provided"], audit["has_twin"]) if audit["wants_gpu"] else None
        chosen = chosen_binary_findings(package) if needs else ()
        findings = _one_of_each_kind([*chosen, *load_findings(package, library_path, scratch, needs)])
    if package.name == "torch":  # conda keeps torch's CUDA half in another package.
        halves = [path for path in loaded_libraries() if os.path.basename(path).startswith("libtorch_cuda")]
        package = replace(package, files=(*package.files, *halves))
        if audit["wants_gpu"]:
            findings += list(missing_part_findings(audit["pinned"])) or cudnn_findings(audit["pinned"])
        failed = {each.culprit for each in findings if each.is_error}
        findings += [each for each in mismatch_findings(Libraries(), audit["audited"]) if each.culprit not in failed]
    overlaps = audit["overlaps"]
    if audit["wants_gpu"] and audit["overwritten"]:
        findings.insert(0, overwritten_finding(package.name, package.version, *audit["overwritten"]))
        overlaps = [each for each in overlaps if audit["overwritten"][0] not in each]
    elif audit["wants_gpu"]:
        findings += cpu_build_findings(package)
    gpus = dict(audit["gpus"])
    if audit["target_driver"]:
        driver = target_driver(audit["target_driver"], library_path)
        if not audit["has_twin"]:
            findings += driver_findings(package, driver, bool(gpus))
        # The GPUs that are here stand for the hosts' where no target is named.
        for capability in audit["targets"] or gpus:
            gpus[capability] = min(filter(None, [gpus[capability], driver.cuda]), key=release, default=None)
    findings += architecture_findings(package, gpus)
    findings += overlap_findings(overlaps)
    findings += stray_findings(audit["files"], audit["pinned"])
    findings += [finding("no-device", None, [text], severity=Severity.WARNING) for text in audit["unreachable"]]
    return findings


def describe_target_driver(version: str) -> str:
    """A pass may rest on a forward-compatibility package, which the report should show."""
    driver = target_driver(version, startup_environ().get("LD_LIBRARY_PATH", ""))
    return "; ".join([f"{version}, for CUDA {driver.cuda or 'of any version'}", *driver.notes])


def _one_of_each_kind(findings: Iterable[Finding]) -> list[Finding]:
    """Many files of a package fail alike. The first tells the story, and names a few of the others."""
    kinds: dict[tuple[Severity, str], list[Finding]] = {}
    for each in findings:
        kinds.setdefault((each.severity, each.cause), []).append(each)
    for first, *others in kinds.values():
        first.evidence += [f"also: {each.evidence[0]}" for each in others[:_MOST_FURTHER_FILES]]
    return [alike[0] for alike in kinds.values()]
