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
from ...matrix.package_names import normalise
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
    """Those that hold on this machine."""
    distribution = setup.distributions.get(name)
    found = []
    for line in (distribution.requires if distribution else None) or ():
        with contextlib.suppress(InvalidRequirement):
            each = Requirement(line)
            if not each.marker or any(each.marker.evaluate({"extra": extra}) for extra in ("", *extras)):
                found.append(each)
    return found


def required_by_torch(setup: Setup) -> dict[str, SpecifierSet]:
    """Recent torch names most of NVIDIA's wheels through the extras of cuda-toolkit."""
    direct = requirements_of(setup, "torch")
    through = [requirements_of(setup, normalise(each.name), each.extras) for each in direct if each.extras]
    return {normalise(each.name): each.specifier for group in (*through, direct) for each in group}


def demands_on(setup: Setup, name: str) -> dict[str, SpecifierSet]:
    """By the name of each package that requires this one."""
    demands: dict[str, SpecifierSet] = {}
    for requirer in setup.distributions:
        for each in requirements_of(setup, requirer):
            if normalise(each.name) == name:
                demands[requirer] = demands.get(requirer, SpecifierSet()) & each.specifier
    return demands


def is_met(setup: Setup, name: str, wanted: SpecifierSet) -> bool:
    return name in setup.versions and wanted.contains(setup.versions[name], prereleases=True)


def libraries_of(setup: Setup, name: str) -> dict[str, int]:
    """The path of each shared library that it installed, with its size then."""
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
    """Only a library that the failure mentions counts, since slim images drop and strip the others on purpose."""
    return any(
        not os.path.isfile(path) or os.path.getsize(path) != size
        for path, size in libraries_of(setup, name).items()
        if os.path.basename(path) in mentioned_in
    )


def truncated_libraries(setup: Setup) -> list[Finding]:
    """A library that was stripped is shorter than its record too, but can still be read."""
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
    """Its arguments are empty if the place is gone or its record unreadable."""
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
