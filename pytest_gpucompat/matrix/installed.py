"""Installed libraries, by distribution or import name, without importing any."""

from __future__ import annotations

import importlib.util
import os
import re
import sys
from dataclasses import dataclass
from functools import cached_property
from importlib import metadata
from typing import NamedTuple

from .requirements import dependencies, without_build
from .requirements import normalise as normalise


@dataclass(frozen=True)
class Library:
    """A library that can be imported."""

    name: str
    # None for code on `sys.path` that no installer recorded.
    version: str | None


class Installed(NamedTuple):
    """An installed distribution and its version."""

    version: str
    distribution: metadata.Distribution


def name_and_version(distribution: metadata.Distribution) -> tuple[str, str] | None:
    """Read a distribution's normalised name and its version, or return None if they are not on record."""
    try:
        text = distribution.read_text("METADATA") or distribution.read_text("PKG-INFO")
        text = text or distribution.read_text("") or ""
    except (OSError, ValueError):
        return None
    # importlib.metadata parses the whole file as an email, which costs ten times as much.
    name = re.search(r"^Name: *(\S+)", text, re.M)
    version = re.search(r"^Version: *(\S+)", text, re.M)
    if not name or not version:
        return None
    return normalise(name[1]), version[1]


def import_names(distribution: metadata.Distribution) -> set[str]:
    """Return the top-level modules that a distribution provides."""
    declared = (distribution.read_text("top_level.txt") or "").split()
    recorded = re.findall(r"^(\w+)(?:/|\.py,|\.[^/,]*so,)", distribution.read_text("RECORD") or "", re.M)
    return {*declared, *recorded} - {"__pycache__"}


class Libraries:
    """The libraries on `sys.path`, found on first use and then kept. An earlier entry hides a later one."""

    @cached_property
    def distributions(self) -> dict[str, Installed]:
        """Every installed distribution, by its normalised name."""
        found: dict[str, Installed] = {}
        for distribution in metadata.distributions():
            identity = name_and_version(distribution)
            if identity:
                name, version = identity
                found.setdefault(name, Installed(version, distribution))
        return found

    def versions(self) -> dict[str, str]:
        """Return each distribution's version, sorted by name."""
        return {name: self.distributions[name].version for name in sorted(self.distributions)}

    def required_by(self, name: str) -> list[str]:
        """Return the names that a distribution lists as requirements, with those of its extras."""
        installed = self.distributions.get(name)
        if installed is None:
            return []
        return [dependency.name for dependency in dependencies(installed.distribution)]

    def find(self, name: str) -> Library | None:
        """Find a library by its distribution's name, with or without its CUDA suffix, or by its import name."""
        wanted = normalise(name)
        for installed, (version, _) in self.distributions.items():
            plain = without_build(installed)
            if wanted in (installed, plain) or (plain != installed and plain == f"nvidia-{wanted}"):
                return Library(installed, version)
        module = self._importable_spelling(wanted)
        if module is None:
            return None
        for installed, (version, distribution) in self.distributions.items():
            if module in import_names(distribution):
                return Library(installed, version)
        return Library(module, None)

    def _importable_spelling(self, wanted: str) -> str | None:
        usual = wanted.replace("-", "_")
        if _importable(usual):
            return usual
        for name in self._top_level:
            if normalise(name) == wanted and _importable(name):
                return name
        return None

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
    """Return the file that a top-level module would be imported from. A bare folder of that name does not count."""
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return None
    return spec.origin if spec and spec.origin != "namespace" else None


def _importable(name: str) -> bool:
    return name.isidentifier() and module_file(name) is not None
