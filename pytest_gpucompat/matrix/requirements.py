"""What an installed distribution requires."""

from __future__ import annotations

import contextlib
from importlib import metadata
from typing import TYPE_CHECKING, Mapping, NamedTuple

from .package_names import normalise
from .versions import release

if TYPE_CHECKING:
    from packaging.requirements import Requirement


class Dependency(NamedTuple):
    name: str
    # Only one of the distribution's extras asks for it.
    optional: bool


def dependencies(distribution: metadata.Distribution) -> list[Dependency]:
    """For every platform."""
    return [Dependency(normalise(each.name), "extra" in str(each.marker)) for each in _requirements(distribution)]


def _requirements(distribution: metadata.Distribution) -> list[Requirement]:
    """A line that is no valid requirement is left out, as old wheels have some."""
    # Old releases of packaging load pyparsing for this, which most marked tests need not wait for.
    from packaging.requirements import InvalidRequirement, Requirement

    try:
        lines = distribution.requires or []
    except (OSError, ValueError):
        return []
    found = []
    for line in lines:
        with contextlib.suppress(InvalidRequirement):
            found.append(Requirement(line))
    return found


def unmet_requirements(installed: Mapping[str, tuple[str, metadata.Distribution]]) -> list[tuple[str, str, str]]:
    """Among these versions and distributions: who requires, whom, and the specifier that is not met.

    An extra counts where one of them asks for it. A package that is absent is not judged.
    """
    required = {name: _requirements(distribution) for name, (_, distribution) in installed.items()}
    queue, unmet = [(name, "") for name in installed], []
    for name, extra in queue:
        for requirement in required[name]:
            wanted = normalise(requirement.name)
            if wanted in installed and wanted != name and _applies(requirement, extra):
                queue += [(wanted, each) for each in sorted(requirement.extras) if (wanted, each) not in queue]
                if not _allows(requirement, installed[wanted][0]):
                    unmet.append((name, wanted, str(requirement.specifier)))
    return list(dict.fromkeys(unmet))


def _applies(requirement: Requirement, extra: str) -> bool:
    try:
        return requirement.marker is None or requirement.marker.evaluate({"extra": extra})
    except ValueError:
        return False


def _allows(requirement: Requirement, version: str) -> bool:
    """A vendor's 2.8.0a0+nv25.06 stands for 2.8.0."""
    plain = ".".join(map(str, release(version)))
    try:
        return not plain or any(requirement.specifier.contains(each, prereleases=True) for each in (plain, version))
    except ValueError:
        return False
