"""What a command must fit: the requirement that an error states, and the environment and GPUs that it is for."""

from __future__ import annotations

import contextlib
import os
import platform
import re
import site
import sys
from dataclasses import dataclass, field
from importlib import metadata
from typing import Iterable, Mapping, NamedTuple, Sequence

from packaging.requirements import InvalidRequirement, Requirement
from packaging.version import InvalidVersion, Version

from ...binaries.compatibility import first_driver
from ...matrix.facts import Matrix
from ...matrix.versions import release
from ..text.logs import LoggedMachine

_NEED = "the version to install: "

# A plain release, as PyPI or torch's own indexes have it.
_OFFICIAL = re.compile(r"\d+\.\d+\.\d+(\.post\d+)?(\+(cpu|cu\d+))?")


class Advice(NamedTuple):
    """A fix that is built from what an error says."""

    fix: str
    # A requirement that would cure the fault, such as "numpy>=1.22". A bare name stands for the newest release.
    needs: str = ""


def need_line(requirement: str) -> str:
    """Return the line of evidence in which a requirement is handed on to the commands."""
    return _NEED + requirement


def need_in(evidence: Iterable[str]) -> Requirement | None:
    """Return the requirement that advice has added to this evidence, if any."""
    for line in evidence:
        if line.startswith(_NEED):
            with contextlib.suppress(InvalidRequirement):
                return Requirement(line[len(_NEED) :])
    return None


@dataclass(frozen=True)
class Setup:
    """The environment that a command will run in, and the GPUs that it must serve. Unknowns are None or empty."""

    torch: str | None = None
    cuda: str | None = None
    cpu_torch: bool = False
    python: str | None = None
    # Of every GPU and target.
    capabilities: tuple[str, ...] = ()
    # The oldest driver branch that has to work.
    driver: int | None = None
    linux_x86: bool = True
    # By normalised name. A log's names are untrusted: they are looked up, and never printed.
    versions: Mapping[str, str] = field(default_factory=dict)
    # The rest is known only of this environment. These are the packages that an installer can change.
    distributions: Mapping[str, metadata.Distribution] = field(default_factory=dict)
    executable: str = "python"
    prefix: str | None = None

    @property
    def official_torch(self) -> tuple[int, ...] | None:
        """The release of torch, if it is an official build for Linux on x86-64."""
        return release(self.torch) if self.torch and self.linux_x86 and _OFFICIAL.fullmatch(self.torch) else None

    def is_out_of_reach(self, name: str) -> bool:
        """Tell whether a package comes from a folder, as on PYTHONPATH, that would hide whatever is installed."""
        return self.prefix is not None and name in self.versions and name not in self.distributions


def setup_here(matrix: Matrix, targets: Sequence[str] = (), target_driver: str | None = None) -> Setup:
    """Describe this environment. `targets` and `target_driver` are those of other machines that it must run on."""
    hardware, torch = matrix.hardware, matrix.torch_build
    own_driver = _branch(hardware.driver, hardware.driver_cuda)
    folders = {os.path.realpath(folder) for folder in (*site.getsitepackages(), site.getusersitepackages())}
    installed = matrix.installed.distributions
    return Setup(
        torch=torch.version if torch and not (torch.error or torch.hip) else None,
        cuda=torch.cuda if torch else None,
        cpu_torch=bool(torch and not torch.cuda),
        python=matrix.python,
        capabilities=tuple(sorted({*targets, *(gpu.sm for gpu in hardware.gpus)}, key=release)),
        driver=min(filter(None, [own_driver, _branch(target_driver)]), default=None),
        linux_x86=sys.platform == "linux" and platform.machine() == "x86_64",
        versions=_valid(matrix.libraries),
        distributions={
            name: package.distribution
            for name, package in installed.items()
            if os.path.realpath(str(package.distribution.locate_file(""))) in folders
        },
        executable=sys.executable,
        prefix=sys.prefix,
    )


def setup_of_log(machine: LoggedMachine) -> Setup:
    """Describe the environment that a log shows."""
    return Setup(
        torch=machine.torch,
        cuda=machine.torch_cuda,
        cpu_torch=machine.torch_cpu_only,
        python=machine.python,
        capabilities=(machine.capability,) if machine.capability else (),
        driver=_branch(machine.driver, machine.driver_cuda),
        linux_x86=not machine.other_platform,
        versions=_valid(machine.packages),
    )


def _branch(driver: str | None, its_cuda: str | None = None) -> int | None:
    """Return the branch that a driver acts as. With a forward-compatibility package it is later than its own."""
    branches = [*release(driver or "")[:1], first_driver(its_cuda) if its_cuda else None]
    return max(filter(None, branches), default=None)


def _valid(versions: Mapping[str, str]) -> dict[str, str]:
    valid = {}
    for name, version in versions.items():
        try:
            valid[name] = str(Version(version))
        except InvalidVersion:
            continue
    return valid
