"""Choose the commands that fix a finding, from its cause and its culprit. Nothing here runs them."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Iterable

from ...binaries.compatibility import first_driver
from ...matrix.installed import import_names
from ...matrix.loaded_libraries import NVIDIA, TORCH
from ...matrix.requirements import normalise, without_build
from ...matrix.versions import release
from ...model.findings import Finding
from ...model.words import Confidence
from ..text.culprits import ASKER
from ..text.packages import package_of_module
from . import for_packages, for_torch
from .installers import as_one_command
from .setups import Setup, need_in
from .torch_builds import COMPANIONS
from .wheels import is_damaged, required_by_torch

_BUILD_CAUSES = ("arch-unsupported", "driver-too-old", "cpu-only-build")
_LOADING_CAUSES = ("abi-mismatch", "corrupt-binary", "library-shadowed", "missing-library", "package-mismatch")
# Their last releases still import what torchvision has removed, so an upgrade changes nothing.
_NO_LONGER_RELEASED = ("basicsr", "pytorchvideo")
_LIBRARY = re.compile(r"\blib[\w+-]+\.so[.\d]*")


def with_commands(findings: Iterable[Finding], setup: Setup) -> list[Finding]:
    """Return the findings with commands added, except where they have some or an experiment verified their fix."""
    completed = []
    for finding in findings:
        if not (finding.commands or finding.fix_verified):
            finding = replace(finding, commands=as_one_command(_steps(finding, setup)))
        completed.append(finding)
    return completed


def _steps(finding: Finding, setup: Setup) -> list[str]:
    """Return the steps that fix a finding, or none if no safe ones are known."""
    cause = finding.cause
    culprit = finding.culprit or ""
    evidence = "\n".join(finding.evidence)
    if ", " in culprit and cause in ("library-shadowed", "cpu-only-build"):
        return for_packages.keep_one(setup, [normalise(name) for name in culprit.split(", ")])
    name = _distribution(culprit, setup)
    if setup.is_out_of_reach(name):
        return []
    needed = need_in(finding.evidence)
    # A name that is known to be in other releases is no misspelling, so that mismatch need not be more than possible.
    is_sure = finding.confidence != Confidence.POSSIBLE or cause == "package-mismatch"
    if needed and is_sure and (steps := for_packages.install_needed(setup, needed, _asker(evidence) or name)):
        return steps
    if opening := for_packages.add_library_opened_by_name(setup, name, evidence):
        return opening
    is_wheel_of_torch = for_torch.is_cuda_wheel(name) and name in required_by_torch(setup)
    concerns_torch = name in ("", "torch") or is_wheel_of_torch or _is_torch_library(culprit)
    # The table of torch's builds has to agree, so this is safe even for a cause that is only possible.
    if cause in _BUILD_CAUSES and concerns_torch:
        refused_by_torch = "not compatible with the current PyTorch" in evidence
        return for_torch.change_torch(setup) or (for_torch.upgrade_unknown_torch(setup) if refused_by_torch else [])
    concerns_its_libraries = is_wheel_of_torch or (concerns_torch and _names_torch_library(evidence))
    if cause in _LOADING_CAUSES and concerns_its_libraries and (restoring := for_torch.restore_wheels(setup, evidence)):
        return restoring
    if finding.confidence == Confidence.POSSIBLE:
        # A requirement that is not met is a fact, however unsure the text is.
        return for_packages.meet_requirements(setup, name) if cause == "package-mismatch" and name != "torch" else []
    return _for_a_package(cause, name, evidence, setup)


def _for_a_package(cause: str, name: str, evidence: str, setup: Setup) -> list[str]:
    """Return the steps for a sure finding whose culprit is one package."""
    if cause == "numpy-abi":
        return for_packages.fit_numpy(setup, name, evidence)
    if cause == "missing-package":
        # If the package that asks is itself the wrong version, the right one brings all that it needs.
        asker = _asker(evidence)
        for_the_asker = (
            for_packages.meet_requirements(setup, asker) if asker in setup.versions.keys() - {"torch"} else []
        )
        return for_the_asker or for_packages.add_missing(setup, name)
    if cause == "package-mismatch" and name in COMPANIONS:
        return for_torch.match_companions(setup) or _upgrade_the_asker(name, evidence, setup)
    if cause == "package-mismatch":
        return (
            for_packages.meet_requirements(setup, name)
            or for_packages.meet_own_requirements(setup, _asker(evidence) or name)
            or _upgrade_the_asker(name, evidence, setup)
        )
    if cause not in (*_BUILD_CAUSES, *_LOADING_CAUSES) or cause == "library-shadowed":
        return []
    if cause in ("corrupt-binary", "missing-library") and is_damaged(setup, name, evidence):
        return for_packages.reinstall_damaged(setup, name)
    if cause == "corrupt-binary":
        damaged = [installed for installed in setup.distributions if is_damaged(setup, installed, evidence)]
        return for_packages.reinstall_damaged(setup, damaged[0] if len(damaged) == 1 else name)
    if cause == "missing-library" and name != "bitsandbytes" and not _names_torch_library(evidence):
        return []
    return _another_build(cause, name, setup)


def _asker(evidence: str) -> str:
    """Return the package that missed a name in another, or "" if the evidence names none."""
    asker = ASKER.search(evidence)
    return normalise(asker[1]) if asker else ""


def _upgrade_the_asker(name: str, evidence: str, setup: Setup) -> list[str]:
    """Upgrade a package that misses a name, and the one that lacks it. Either may be the one that is too old."""
    asker = _asker(evidence)
    needed = need_in(evidence.splitlines())
    if asker in _NO_LONGER_RELEASED:
        return []
    if not asker or (needed and ">" in str(needed.specifier)):  # It is known to be the newer one.
        return []
    # A later numpy may not suit the compiled packages.
    return for_packages.upgrade_together(setup, [asker] if name == "numpy" else [asker, name])


def _another_build(cause: str, name: str, setup: Setup) -> list[str]:
    """Return the steps that replace a package by a build for this torch and GPU."""
    if name == "torch":
        return []
    if cause == "driver-too-old" and setup.cuda and (first_driver(setup.cuda) or 0) > (setup.driver or 0):
        return for_torch.change_torch(setup)  # Whatever is built for this torch needs the newer driver too.
    if name in COMPANIONS:
        if cause in _BUILD_CAUSES and (setup.cpu_torch or cause != "cpu-only-build"):
            return for_torch.change_torch(setup)
        return for_torch.install_matching(setup, name)
    if name in ("xformers", "torchcodec"):  # An old release does not compile against a later torch.
        return [] if cause == "arch-unsupported" else for_torch.release_for_this_torch(setup, name)
    if name == "bitsandbytes":
        return for_packages.upgrade_together(setup, [name])
    if name in ("spconv", "cumm") and release(setup.versions.get("spconv", "2")) >= (2,):
        return for_packages.spconv_with_cuda(setup) if cause == "cpu-only-build" else []
    return for_packages.rebuild(setup, name, needs_gpu=cause in _BUILD_CAUSES)


def _names_torch_library(evidence: str) -> bool:
    return any(_is_torch_library(library) for library in _LIBRARY.findall(evidence))


def _is_torch_library(library: str) -> bool:
    """Tell whether a library comes with torch or NVIDIA's wheels. The driver's libraries do not."""
    return bool(NVIDIA.match(library) or TORCH.match(library))


def _distribution(culprit: str, setup: Setup) -> str:
    """Return the installed name of a culprit, which may be a module or lack the CUDA suffix of its wheel."""
    if normalise(culprit) in setup.versions or not culprit:
        return normalise(culprit)
    name = normalise(package_of_module(culprit))
    builds = [installed for installed in setup.distributions if without_build(installed) == name]
    if not builds and name not in setup.versions:
        builds = [installed for installed, record in setup.distributions.items() if culprit in import_names(record)]
    return builds[0] if len(builds) == 1 else name
