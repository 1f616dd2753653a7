"""Installed libraries, by distribution or import name, without importing any."""

from __future__ import annotations

import importlib.util
import os
import re
import sys
from dataclasses import dataclass
from functools import cached_property
from importlib import metadata
from typing import Iterator, NamedTuple

from .package_names import normalise as normalise
from .package_names import without_build
from .requirements import dependencies


@dataclass(frozen=True)
class Library:
    name: str
    # None for code on `sys.path` that no installer recorded.
    version: str | None


class Installed(NamedTuple):
    version: str
    distribution: metadata.Distribution


def name_and_version(distribution: metadata.Distribution) -> tuple[str, str] | None:
    """Parsing the whole of each METADATA as an email costs ten times as much."""
    try:
        text = distribution.read_text("METADATA") or distribution.read_text("PKG-INFO")
        text = text or distribution.read_text("") or ""
    except (OSError, ValueError):
        return None
    name, version = (re.search(rf"^{key}: *(\S+)", text, re.M) for key in ("Name", "Version"))
    return (normalise(name[1]), version[1]) if name and version else None


def import_names(distribution: metadata.Distribution) -> set[str]:
    declared = (distribution.read_text("top_level.txt") or "").split()
    recorded = re.findall(r"^(\w+)(?:/|\.py,|\.[^/,]*so,)", distribution.read_text("RECORD") or "", re.M)
    return {*declared, *recorded} - {"__pycache__"}


class Libraries:
    """What `sys.path` holds when first asked. An earlier entry hides a later one, as for imports."""

    @cached_property
    def distributions(self) -> dict[str, Installed]:
        found: dict[str, Installed] = {}
        for distribution in metadata.distributions():
            identity = name_and_version(distribution)
            if identity:
                name, version = identity
                found.setdefault(name, Installed(version, distribution))
        return found

    def versions(self) -> dict[str, str]:
        return {name: self.distributions[name].version for name in sorted(self.distributions)}

    def required_by(self, name: str) -> list[str]:
        """The names that a distribution lists as requirements, those of its extras too."""
        installed = self.distributions.get(name)
        return [each.name for each in dependencies(installed.distribution)] if installed else []

    def find(self, name: str) -> Library | None:
        wanted = normalise(name)
        for installed, (version, _) in self.distributions.items():
            plain = without_build(installed)
            if wanted in (installed, plain) or (plain != installed and plain == f"nvidia-{wanted}"):
                return Library(installed, version)
        module = next((spelling for spelling in self._spellings(wanted) if _importable(spelling)), None)
        if module is None:
            return None
        for installed, (version, distribution) in self.distributions.items():
            if module in import_names(distribution):
                return Library(installed, version)
        return Library(module, None)

    def _spellings(self, wanted: str) -> Iterator[str]:
        yield wanted.replace("-", "_")
        yield from (entry for entry in self._top_level if normalise(entry) == wanted)

    @cached_property
    def _top_level(self) -> set[str]:
        names: set[str] = set()
        for folder in sys.path:
            try:
                names.update(entry.partition(".")[0] for entry in os.listdir(folder or "."))
            except OSError:
                continue
        return names


def module_file(name: str) -> str | None:
    """Where a top-level module would be imported from. A bare folder of that name does not count."""
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return None
    return spec.origin if spec and spec.origin != "namespace" else None


def _importable(name: str) -> bool:
    return name.isidentifier() and module_file(name) is not None
