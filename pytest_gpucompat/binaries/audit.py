"""The whole audit of one package. Runs in a check's child, which has imported torch."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import ContextManager, Iterable

from ..matrix.installed import Libraries
from ..matrix.loaded_libraries import loaded_libraries, startup_environ
from ..matrix.versions import release
from ..model.causes import finding
from ..model.findings import Finding
from ..model.words import Severity
from .cuda_libraries import chosen_binary_findings, cudnn_findings, missing_part_findings, opened_by_name_findings
from .discovery import Audit
from .mixed import mismatch_findings, overlap_findings, overwritten_finding, stray_findings
from .packages import Package
from .will_it_load import Needs, load_findings
from .will_it_run import architecture_findings, cpu_build_findings, driver_findings, target_driver

_MOST_FURTHER_FILES = 2


def audit_findings(audit: Audit, scratch: Path, while_loading: ContextManager[object]) -> list[Finding]:
    """Audit one package, and return its errors and warnings.

    `while_loading` is entered around the step that may import the package, which is slow.
    """
    package = Package(audit["name"], audit["version"], tuple(audit["files"]), tuple(audit["modules"]))
    # The loader read the variable when the process started, and ignores later changes.
    library_path = startup_environ().get("LD_LIBRARY_PATH", "")
    with while_loading:
        findings = _loading_findings(audit, package, library_path, scratch)

    if package.name == "torch":
        # conda keeps torch's CUDA half in another package.
        cuda_files = [path for path in loaded_libraries() if os.path.basename(path).startswith("libtorch_cuda")]
        package = replace(package, files=(*package.files, *cuda_files))
        if audit["wants_gpu"]:
            findings += list(missing_part_findings(audit["pinned"])) or cudnn_findings(audit["pinned"])
        failed = {found.culprit for found in findings if found.is_error}
        for mismatch in mismatch_findings(Libraries(), audit["audited"]):
            if mismatch.culprit not in failed:
                findings.append(mismatch)

    overlaps = audit["overlaps"]
    if audit["wants_gpu"] and audit["overwritten"]:
        cpu_build, file = audit["overwritten"]
        findings.insert(0, overwritten_finding(package.name, package.version, cpu_build, file))
        overlaps = [overlap for overlap in overlaps if cpu_build not in overlap]
    elif audit["wants_gpu"]:
        findings += cpu_build_findings(package)

    findings += _gpu_and_driver_findings(audit, package, library_path)
    findings += overlap_findings(overlaps)
    findings += stray_findings(audit["files"], audit["pinned"])
    for warning in audit["unreachable"]:
        findings.append(finding("no-device", None, [warning], severity=Severity.WARNING))
    return findings


def _loading_findings(audit: Audit, package: Package, library_path: str, scratch: Path) -> list[Finding]:
    findings: list[Finding] = []
    needs = None
    if audit["wants_gpu"]:
        needs = Needs(audit["provided"], audit["has_twin"])
        findings += chosen_binary_findings(package)
    findings += load_findings(package, library_path, scratch, needs)
    if needs and not needs.has_twin:
        findings += opened_by_name_findings(package, library_path, scratch)
    return _one_of_each_kind(findings)


def _gpu_and_driver_findings(audit: Audit, package: Package, library_path: str) -> list[Finding]:
    findings: list[Finding] = []
    driver_cuda_by_gpu = dict(audit["gpus"])
    if audit["target_driver"]:
        driver = target_driver(audit["target_driver"], library_path)
        if not audit["has_twin"]:
            findings += driver_findings(package, driver, bool(driver_cuda_by_gpu))
        # Where no target is named, the GPUs that are here stand for those of the target hosts.
        for capability in audit["targets"] or driver_cuda_by_gpu:
            known = [cuda for cuda in (driver_cuda_by_gpu[capability], driver.cuda) if cuda]
            driver_cuda_by_gpu[capability] = min(known, key=release, default=None)
    findings += architecture_findings(package, driver_cuda_by_gpu)
    return findings


def describe_target_driver(version: str) -> str:
    """Describe the target driver for the report, with any forward-compatibility package that a pass rests on."""
    driver = target_driver(version, startup_environ().get("LD_LIBRARY_PATH", ""))
    return "; ".join([f"{version}, for CUDA {driver.cuda or 'of any version'}", *driver.notes])


def _one_of_each_kind(findings: Iterable[Finding]) -> list[Finding]:
    """Keep the first finding of each cause, and let it name a few of the others. Many files often fail alike."""
    groups: dict[tuple[Severity, str], list[Finding]] = {}
    for found in findings:
        groups.setdefault((found.severity, found.cause), []).append(found)
    kept = []
    for first, *others in groups.values():
        for other in others[:_MOST_FURTHER_FILES]:
            first.evidence.append(f"also: {other.evidence[0]}")
        kept.append(first)
    return kept
