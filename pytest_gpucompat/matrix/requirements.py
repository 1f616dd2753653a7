"""What an installed distribution requires."""

from __future__ import annotations

import contextlib
from importlib import metadata
from typing import NamedTuple

from .package_names import normalise


class Dependency(NamedTuple):
    name: str
    # Only one of the distribution's extras asks for it.
    optional: bool


def dependencies(distribution: metadata.Distribution) -> list[Dependency]:
    """For every platform. A line that is no valid requirement is left out, as old wheels have some."""
    # Old releases of packaging load pyparsing for this, which most marked tests need not wait for.
    from packaging.requirements import InvalidRequirement, Requirement

    try:
        lines = distribution.requires or []
    except (OSError, ValueError):
        return []
    found = []
    for line in lines:
        with contextlib.suppress(InvalidRequirement):
            requirement = Requirement(line)
            found.append(Dependency(normalise(requirement.name), "extra" in str(requirement.marker)))
    return found
