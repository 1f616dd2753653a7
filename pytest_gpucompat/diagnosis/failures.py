"""Diagnose a failure from its text or its stacks, the facts of its process and host, and the audit of the binaries.

Nothing is run again here. `experiments` does that, for the failures that can be repeated.
"""

from __future__ import annotations

import os
import re
import sys
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Sequence

from ..matrix.facts import Matrix
from ..matrix.known_libraries import import_name
from ..matrix.loaded_libraries import CUDA_SYMBOL
from ..model.causes import cause_ids, cause_named, finding
from ..model.findings import Finding
from ..model.words import Blame, Confidence
from ..processes.jobs import ProcessFacts
from .explaining import explain_failure_text, unexplained
from .facts import FactGatherer, Facts
from .fixes.setups import setup_here
from .fixes.wheels import truncated_libraries
from .text.packages import looks_compiled

# The facts that help a reader when no cause is clear.
SHOWN_WHEN_UNDECIDED = ("shadowed", "memory_low", "memory_plenty", "shm_small", "all_libraries_pinned")
_DISK_FULL = re.compile("No space left on device|Disk quota exceeded")
_MISSING_MODULE = re.compile(r"ModuleNotFoundError: No module named '([\w.]+)'")
# Where one of these facts holds, CUDA can fail with any message at all. The values are the causes.
_CAUSES_OF_ANY_ERROR = {"no_gpu": "no-device", "nvml_mismatch": "driver-mismatch", "memory_low": "out-of-memory"}
# The causes that a wrong version of an NVIDIA wheel may lie behind.
_LIBRARY_CAUSES = ("unknown", "abi-mismatch", "library-shadowed", "missing-library", "package-mismatch")

_MOST_STUCK_PLACES = 3
_PACKAGE_IN_PATH = re.compile(r"(?:site|dist)-packages/(?:nvidia/)?([A-Za-z_]\w*)")


@dataclass(frozen=True)
class ObservedFailure:
    """What was seen of one failure: a check's, a verified program's, or that of pytest's own start."""

    # One line, such as "RuntimeError: CUDA error: out of memory".
    message: str
    traceback: str = ""
    # The findings that the failing code declared itself. An error among them is taken as the cause.
    findings: Sequence[Finding] = ()
    device: str = "cpu"
    process: ProcessFacts = field(default_factory=ProcessFacts)
    # What the process printed.
    output: str = ""
    # The failing process's LD_PRELOAD. By default it has inherited ours.
    ld_preload: str = field(default_factory=lambda: os.environ.get("LD_PRELOAD", ""))
    # The modules that the process imported before it began its work.
    preloads: Sequence[str] = ()
    # It failed in an import, before it used the device.
    during_import: bool = False
    # It missed its deadline. `process.stuck` says where it was.
    hung: bool = False
    # None of the project's code or data took part, so the project cannot be the cause.
    only_built_in_code: bool = False
    # An audit only reads files, so what imports did to the environment is no evidence.
    is_audit: bool = False


@dataclass
class Diagnosis:
    """The causes of one failure, most likely first, and the facts that they were chosen by."""

    findings: list[Finding]
    facts: Facts
    # An experiment ran it again unchanged, and it passed.
    intermittent: bool = False
    # Each CUDA library that the process had loaded, and the package that owns that copy.
    loaded: dict[str, str] = field(default_factory=dict)


class StuckModule(NamedTuple):
    """A module in whose code a process hung, and the preload that imported it. They may be the same."""

    preload: str
    module: str
    file: str


def diagnose_failures(
    failures: Sequence[ObservedFailure], matrix: Matrix, audited: Sequence[Finding] = ()
) -> list[Diagnosis]:
    """Return a diagnosis for each failure, in order. Each has at least one finding, if only `unknown`.

    `audited` is what the audit of the binaries found wrong, if it ran.
    """
    if not failures:
        return []
    host = FactGatherer(matrix)
    diagnoses = [_diagnose(failure, host, audited) for failure in failures]
    bus_errors = []
    for failure, diagnosis in zip(failures, diagnoses):
        if "SIGBUS" in failure.message and diagnosis.findings[0].cause == "unknown":
            bus_errors.append(diagnosis)
    if bus_errors:
        _blame_truncated_library(bus_errors, matrix)
    return diagnoses


def find_stuck_module(process: ProcessFacts, preloads: Sequence[str]) -> StuckModule | None:
    """Find the preload, or the module that one imported, in whose code the process hung."""
    for call in process.stuck:
        for preload in preloads:
            for module in (preload, *process.brought.get(preload, ())):
                path = re.escape(module.replace(".", "/"))
                if call.file and module.partition(".")[0] != "torch" and re.search(rf"/{path}(\.py$|/)", call.file):
                    return StuckModule(preload, module, call.file)
    return None


def _diagnose(failure: ObservedFailure, host: FactGatherer, audited: Sequence[Finding]) -> Diagnosis:
    facts = host.facts(failure.device, failure.process, failure.ld_preload)
    if failure.only_built_in_code:
        facts.evidence["built_in_check"] = []
    errors = [_complete(declared) for declared in failure.findings if declared.is_error]
    warnings = [replace(declared) for declared in failure.findings if not declared.is_error]
    errors = errors or _find_causes(failure, facts, audited)

    first = errors[0]
    if first.cause in ("unknown", "wrong-result") or first.confidence == Confidence.POSSIBLE:
        for name in SHOWN_WHEN_UNDECIDED:
            first.evidence += facts.evidence.get(name, [])[:2]
    if not failure.is_audit:
        first.evidence += facts.context
        for line in _unmet_requirements(first, failure, audited):
            if line not in first.evidence:
                first.evidence.append(line)
    loaded = {path: host.owner(path) for path in failure.process.loaded}
    return Diagnosis([*errors, *warnings], facts, loaded=loaded)


def _complete(declared: Finding) -> Finding:
    """Copy a check's own finding, which jobs may share, and give it its cause's usual fix if it has none."""
    if isinstance(declared.evidence, str):
        evidence = [declared.evidence]
    else:
        evidence = [str(line) for line in declared.evidence or ()]
    # A project's check may name a cause of its own.
    usual_fix = cause_named(declared.cause).fix if declared.cause in cause_ids() else None
    return replace(declared, evidence=evidence, fix=declared.fix or usual_fix)


def _find_causes(failure: ObservedFailure, facts: Facts, audited: Sequence[Finding]) -> list[Finding]:
    if failure.process.disk_full:
        return [finding("disk-full", None, [failure.process.disk_full])]
    findings = _causes_in_text(failure, facts, audited)
    if failure.hung:
        return _explain_hang(failure.message, failure.process, failure.preloads, facts, findings)
    if findings[0].cause == "unknown" and _DISK_FULL.search(failure.message):
        return [finding("disk-full", None, [failure.message], confidence=Confidence.LIKELY)]
    return findings


def _causes_in_text(failure: ObservedFailure, facts: Facts, audited: Sequence[Finding]) -> list[Finding]:
    findings = explain_failure_text("\n".join([failure.output, failure.traceback, failure.message]), facts)
    # The audit has read the binary itself, which is better evidence than an error that came out of it.
    for audit_finding in audited:
        if _audit_explains(audit_finding, failure, findings):
            return [replace(audit_finding, evidence=list(audit_finding.evidence))]

    missing = _MISSING_MODULE.search(failure.message)
    if missing and (not findings or findings[0].cause == "missing-package"):
        return [_missing_module(missing[1], failure.message, findings)]

    undecided = not findings or findings[0].confidence == Confidence.POSSIBLE
    if undecided and not failure.during_import:
        for fact, cause in _CAUSES_OF_ANY_ERROR.items():
            if fact in facts.evidence:
                return [finding(cause, None, [failure.message, *facts.evidence[fact]], confidence=Confidence.LIKELY)]
    findings = findings or [unexplained(failure.message)]
    findings[0].culprit = findings[0].culprit or failure.process.failed_import
    return findings


def _missing_module(module: str, message: str, from_text: Sequence[Finding]) -> Finding:
    """Return the finding for a module that is surely missing, with the advice that the text gave, if any."""
    if module == "torch":
        return finding("missing-package", module, [message], _no_torch_fix())
    if not from_text:
        return finding("missing-package", module, [message])
    notes = [line for line in from_text[0].evidence if not line.startswith("the error says")]
    return finding("missing-package", module, [message, *notes], from_text[0].fix)


def _no_torch_fix() -> str:
    return (
        f"{sys.executable} has no torch. To check the environment that you train in, name it: "
        "`gpucompat check --python /path/to/its/python`. Or install torch here."
    )


def _audit_explains(audit_finding: Finding, failure: ObservedFailure, from_text: Sequence[Finding]) -> bool:
    """Tell whether the failure came out of the package in which the audit found this fault."""
    if not audit_finding.is_error:
        return False
    module = import_name(audit_finding.culprit or "")
    missing = _MISSING_MODULE.search(failure.message)
    if missing and not f"{missing[1]}.".startswith(f"{module}.") and not looks_compiled(missing[1]):
        return False  # The package only asked for another, which is not installed.
    if not _is_in_traceback(module, failure):
        return False
    # torch is in nearly every traceback, so there the text must point to the same cause.
    return module != "torch" or any(found.cause == audit_finding.cause for found in from_text)


def _is_in_traceback(module: str, failure: ObservedFailure) -> bool:
    return f"/{module.replace('.', '/')}/" in failure.traceback


def _unmet_requirements(first: Finding, failure: ObservedFailure, audited: Sequence[Finding]) -> list[str]:
    """Describe the unmet requirements that have a part in this failure. Most environments have harmless ones too."""
    lines = []
    for unmet in audited:
        if unmet.cause != "package-mismatch" or not unmet.culprit or not unmet.evidence:
            continue
        module = import_name(unmet.culprit)
        is_nvidia_wheel = unmet.culprit.startswith("nvidia-") and first.cause in _LIBRARY_CAUSES
        was_running = module != "torch" and _is_in_traceback(module, failure)
        if is_nvidia_wheel or was_running or unmet.culprit == first.culprit:
            lines.append(unmet.evidence[0])
    return list(dict.fromkeys(lines))[:3]


def _blame_truncated_library(bus_errors: Sequence[Diagnosis], matrix: Matrix) -> None:
    """Explain SIGBUS by a truncated library, if there is one. Touching its missing part kills with no message."""
    truncated = truncated_libraries(setup_here(matrix))
    if not truncated:
        return
    for diagnosis in bus_errors:
        evidence = [*diagnosis.findings[0].evidence[:1], *truncated[0].evidence]
        diagnosis.findings[0] = replace(truncated[0], evidence=evidence)


def _explain_hang(
    message: str, process: ProcessFacts, preloads: Sequence[str], facts: Facts, from_text: Sequence[Finding]
) -> list[Finding]:
    """Explain a hang from where its processes were stuck, and put that file among `facts.suspects`.

    `from_text` holds the findings from what the process printed before it hung.
    """
    places = _describe_stuck_places(process)
    for call in process.stuck:
        if call.preloaded:
            return [_hang_in_ld_preload(call.preloaded, call.symbol, places, facts)]
    if from_text[0].confidence != Confidence.POSSIBLE:  # It said what was wrong before it hung.
        from_text[0].evidence += places
        return list(from_text)
    if stuck := find_stuck_module(process, preloads):
        facts.suspects = [stuck.file]
        fix = (
            f"Find out what {stuck.file} waits for, or do not import {stuck.preload} in the process that starts "
            "the work."
        )
        return [finding("hang", stuck.module, places, fix, confidence=Confidence.LIKELY)]
    if shadowed := facts.evidence.get("shadowed"):
        evidence = [*places, *shadowed[:2]]
        return [finding("library-shadowed", facts.culprits["shadowed"], evidence, confidence=Confidence.LIKELY)]
    hang = finding("hang", process.failed_import or _stuck_package(process), places or [message])
    return [hang, *(found for found in from_text if found.cause != "unknown")]


def _stuck_package(process: ProcessFacts) -> str | None:
    package = _PACKAGE_IN_PATH.search(" ".join(call.library or call.file or "" for call in process.stuck))
    # A wait in torch is most often for something else, and one in this plugin is for another rank.
    if package and package[1] not in ("torch", "pytest_gpucompat"):
        return package[1]
    return None


def _hang_in_ld_preload(library: str, symbol: str | None, places: Sequence[str], facts: Facts) -> Finding:
    replaces_cuda = CUDA_SYMBOL.match(os.fsencode(symbol)) if symbol else library in facts.suspects
    facts.suspects = [library]
    if replaces_cuda:
        cause, evidence = "library-shadowed", facts.evidence.get("shadowed", [])[:2]
    else:
        cause, evidence = "hang", [f"LD_PRELOAD has {library}"]
    found = finding(cause, library, [*places, *evidence], f"Take {library} out of LD_PRELOAD.")
    found.confidence = Confidence.LIKELY
    found.blame = Blame.IMAGE
    return found


def _describe_stuck_places(process: ProcessFacts) -> list[str]:
    """Return a line for each place where ranks were stuck."""
    ranks_by_place: dict[str, list[str]] = {}
    for rank, call in enumerate(process.stuck):
        if call.file or call.library:
            ranks_by_place.setdefault(str(call), []).append(str(rank))
    lines = []
    for place, ranks in ranks_by_place.items():
        who = f"rank {', '.join(ranks)}: " if len(process.stuck) > 1 else ""
        lines.append(f"{who}stuck in {place}")
    return lines[:_MOST_STUCK_PLACES]
