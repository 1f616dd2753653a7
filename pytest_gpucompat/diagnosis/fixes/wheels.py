"""What the installers' records say of the packages here: who requires what, which files are whose, and from where."""

from __future__ import annotations

import contextlib
import csv
import json
import os
from typing import Iterable, NamedTuple
from urllib.parse import urlsplit
from urllib.request import url2pathname

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet

from ...binaries.elf import BadBinary
from ...binaries.loader import read_elf
from ...matrix.requirements import normalise
from ...model.causes import finding
from ...model.findings import Finding
from ...model.words import Confidence
from .setups import Setup


class Origin(NamedTuple):
    """Where a package came from, if not from an index."""

    # As an installer takes it.
    arguments: list[str]
    is_wheel: bool = False
    # The source tree on this machine.
    folder: str | None = None


def requirements_of(setup: Setup, name: str, extras: Iterable[str] = ()) -> list[Requirement]:
    """Return the requirements of a package that apply on this machine."""
    distribution = setup.distributions.get(name)
    found = []
    for line in (distribution.requires if distribution else None) or ():
        with contextlib.suppress(InvalidRequirement):
            requirement = Requirement(line)
            if not requirement.marker or any(requirement.marker.evaluate({"extra": extra}) for extra in ("", *extras)):
                found.append(requirement)
    return found


def required_by_torch(setup: Setup) -> dict[str, SpecifierSet]:
    """Return what torch requires, with the NVIDIA wheels that it names through the extras of cuda-toolkit."""
    direct = requirements_of(setup, "torch")
    indirect = []
    for requirement in direct:
        if requirement.extras:
            indirect += requirements_of(setup, normalise(requirement.name), requirement.extras)
    return {normalise(requirement.name): requirement.specifier for requirement in [*indirect, *direct]}


def demands_on(setup: Setup, name: str) -> dict[str, SpecifierSet]:
    """Return the versions of a package that others require, by the name of each of those."""
    demands: dict[str, SpecifierSet] = {}
    for requirer in setup.distributions:
        for requirement in requirements_of(setup, requirer):
            if normalise(requirement.name) == name:
                demands[requirer] = demands.get(requirer, SpecifierSet()) & requirement.specifier
    return demands


def is_met(setup: Setup, name: str, wanted: SpecifierSet) -> bool:
    return name in setup.versions and wanted.contains(setup.versions[name], prereleases=True)


def libraries_of(setup: Setup, name: str) -> dict[str, int]:
    """Return the path of each shared library that a package installed, with its size then."""
    distribution = setup.distributions.get(name)
    if distribution is None:
        return {}
    rows = csv.reader((distribution.read_text("RECORD") or "").splitlines())
    return {
        str(distribution.locate_file(row[0])): int(row[2])
        for row in rows
        if len(row) == 3 and row[2].isdigit() and (row[0].endswith(".so") or ".so." in row[0])
    }


def is_damaged(setup: Setup, name: str, mentioned_in: str) -> bool:
    """Tell whether a library that the failure mentions is gone or changed. Slim images drop others on purpose."""
    return any(
        not os.path.isfile(path) or os.path.getsize(path) != size
        for path, size in libraries_of(setup, name).items()
        if os.path.basename(path) in mentioned_in
    )


def has_lost_modules(setup: Setup, name: str) -> bool:
    """Tell whether the __init__.py of one of a package's top-level modules is gone."""
    distribution = setup.distributions[name]
    rows = csv.reader((distribution.read_text("RECORD") or "").splitlines())
    modules = [row[0] for row in rows if row and row[0].partition("/")[2] == "__init__.py"]
    return not all(os.path.exists(str(distribution.locate_file(module))) for module in modules)


def truncated_libraries(setup: Setup) -> list[Finding]:
    """Find the libraries that are shorter than recorded and unreadable. A stripped one can still be read."""
    findings = []
    for name in setup.distributions:
        for path, size in libraries_of(setup, name).items():
            if os.path.isfile(path) and os.path.getsize(path) < size:
                try:
                    read_elf(path)
                except BadBinary:
                    evidence = [f"{path} has {os.path.getsize(path)} bytes, and was installed with {size}"]
                    findings.append(finding("corrupt-binary", name, evidence, confidence=Confidence.LIKELY))
    return findings


def origin_of(setup: Setup, name: str) -> Origin | None:
    """Return where a package came from, or None for an index. The arguments are empty if the place is gone."""
    distribution = setup.distributions.get(name)
    text = distribution.read_text("direct_url.json") if distribution else None
    if not text:
        return None
    try:
        record = json.loads(text)
        url, inside = urlsplit(record["url"]), record.get("subdirectory", "")
        fragment = f"#subdirectory={inside}" if inside else ""
        if "vcs_info" in record:
            return Origin([f"{record['vcs_info']['vcs']}+{url.geturl()}@{record['vcs_info']['commit_id']}{fragment}"])
        editable = ["-e"] if record.get("dir_info", {}).get("editable") else []
    except (ValueError, KeyError, TypeError, AttributeError):
        return Origin([])
    is_wheel = url.path.endswith(".whl")
    if url.scheme != "file":
        return Origin([url.geturl() + fragment] if url.scheme in ("http", "https") else [], is_wheel)
    path = os.path.abspath(url2pathname(url.path))
    if os.path.isdir(path):
        path = os.path.normpath(os.path.join(path, inside))
        return Origin([*editable, path], folder=path)
    return Origin([path] if os.path.exists(path) else [], is_wheel)
