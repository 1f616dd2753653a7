"""What distributions require of each other: their names as PyPI compares them, and ranges of versions."""

from __future__ import annotations

import contextlib
import re
from importlib import metadata
from typing import TYPE_CHECKING, Mapping, NamedTuple

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from .versions import release

if TYPE_CHECKING:
    from packaging.requirements import Requirement

_BUILD_SUFFIX = re.compile(r"-(cu|cuda)\d+x?$")


class Dependency(NamedTuple):
    """A distribution that another one requires."""

    name: str
    # Only one of the distribution's extras asks for it.
    optional: bool


def normalise(name: str) -> str:
    """Return a distribution's name as PyPI compares it: in lower case, with hyphens."""
    return canonicalize_name(name)


def without_build(name: str) -> str:
    """Normalise a name and drop the CUDA that it was built for: spconv-cu126 is spconv, and cupy-cuda12x is cupy."""
    return _BUILD_SUFFIX.sub("", normalise(name))


def dependencies(distribution: metadata.Distribution) -> list[Dependency]:
    """List what a distribution requires, on any platform."""
    found = []
    for requirement in _requirements(distribution):
        found.append(Dependency(normalise(requirement.name), optional="extra" in str(requirement.marker)))
    return found


def unmet_requirements(installed: Mapping[str, tuple[str, metadata.Distribution]]) -> list[tuple[str, str, str]]:
    """Find the conflicts among these distributions, each as (who requires, whom, the specifier that is not met).

    An extra counts where one of them asks for it. A package that is absent is not judged.
    """
    required = {name: _requirements(distribution) for name, (_, distribution) in installed.items()}
    unmet = []
    queue = [(name, "") for name in installed]
    for name, extra in queue:  # The queue grows as extras are asked for.
        for requirement in required[name]:
            wanted = normalise(requirement.name)
            if wanted not in installed or wanted == name or not _applies(requirement, extra):
                continue
            for wanted_extra in sorted(requirement.extras):
                if (wanted, wanted_extra) not in queue:
                    queue.append((wanted, wanted_extra))
            version, _ = installed[wanted]
            if not _allows(requirement, version):
                unmet.append((name, wanted, str(requirement.specifier)))
    return list(dict.fromkeys(unmet))


def can_be_met(wanted: SpecifierSet) -> bool:
    """Tell whether a range, as several requirements have narrowed it, still has any version.

    If so, it has one at or just above one of its bounds, or at 0.
    """
    bounds = [specifier.version.rstrip(".*") for specifier in wanted]
    candidates = ["0", *bounds, *(".".join(map(str, (*release(bound), 0, 0, 1))) for bound in bounds)]
    return any(wanted.contains(version, prereleases=True) for version in candidates)


def simplified(wanted: SpecifierSet) -> str:
    """Write a range with only its tightest lower and upper bounds: ">=1,>=2,<3" becomes "<3,>=2"."""
    lower = [bound for bound in wanted if bound.operator in (">", ">=")]
    upper = [bound for bound in wanted if bound.operator in ("<", "<=")]
    kept = [bound for bound in wanted if bound not in lower + upper]
    if lower:
        kept.append(max(lower, key=lambda bound: (Version(bound.version), bound.operator == ">")))
    if upper:
        kept.append(min(upper, key=lambda bound: (Version(bound.version), bound.operator == "<=")))
    return ",".join(sorted(map(str, kept)))


def _requirements(distribution: metadata.Distribution) -> list[Requirement]:
    """Parse a distribution's requirements, skipping the invalid lines that old wheels have."""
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


def _applies(requirement: Requirement, extra: str) -> bool:
    try:
        return requirement.marker is None or requirement.marker.evaluate({"extra": extra})
    except ValueError:
        return False


def _allows(requirement: Requirement, version: str) -> bool:
    """Whether a version meets a requirement. A vendor's 2.8.0a0+nv25.06 also counts as 2.8.0."""
    plain = ".".join(map(str, release(version)))
    try:
        return not plain or any(requirement.specifier.contains(form, prereleases=True) for form in (plain, version))
    except ValueError:
        return False
