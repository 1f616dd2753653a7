"""What is known of each GPU library, installed or not: the entries of known_libraries.toml.

Conditions do not use it, so a marked test never waits for the table to be read.
"""

from __future__ import annotations

import functools
import sys
from dataclasses import dataclass, fields
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Sequence

from ..model.findings import did_you_mean
from .installed import Libraries, module_file
from .requirements import normalise, without_build

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


@dataclass(frozen=True)
class KnownLibrary:
    """One entry of known_libraries.toml, the top of which says what each field means."""

    name: str
    variants: Sequence[str] = ()
    related: Sequence[str] = ()
    module: str = ""
    compiled: Sequence[str] = ()
    binaries: Sequence[str] = ()
    binary_fix: str = ""
    provides: Sequence[str] = ()
    provides_since: str = ""
    builds: str = ""
    pure_python: bool = False
    may_be_pure: bool = False
    chooses_binary: bool = False
    no_module: bool = False
    quick_builds: Sequence[str] = ()
    cuda_switch: str = ""
    cuda_fix: str = ""
    built_in_place: bool = False
    in_header: bool = False
    gpu_stack: bool = False
    prefix: str = ""

    @property
    def import_name(self) -> str:
        """The module that a user imports, which may be dotted."""
        return self.module or self.name.replace("-", "_")


_DEFAULTS = {field.name: field.default for field in fields(KnownLibrary) if field.name != "name"}


def parse_libraries(text: str) -> dict[str, KnownLibrary]:
    """Parse the table, and list each library under its name and its variants' names. Raises ValueError."""
    table: dict[str, KnownLibrary] = {}
    for name, entry in tomllib.loads(text).items():
        for key, value in entry.items():
            _validate(name, key, value)
        library = KnownLibrary(name, **entry)
        if library.cuda_fix and not (library.cuda_switch and "{switch}" in library.cuda_fix):
            raise ValueError(f"[{name}] needs a cuda_switch, and {{switch}} in its cuda_fix")
        for spelling in (name, *library.variants):
            if spelling != without_build(spelling):
                raise ValueError(f"[{name}] has the name {spelling!r}; write it as {without_build(spelling)!r}")
            if spelling in table:
                raise ValueError(f"[{name}] has the name {spelling!r}, which [{table[spelling].name}] has too")
            table[spelling] = library
    return table


def _validate(name: str, key: str, value: object) -> None:
    if key not in _DEFAULTS:
        raise ValueError(f"[{name}] has the unknown key {key!r}.{did_you_mean(key, _DEFAULTS)}")
    default = _DEFAULTS[key]
    if isinstance(default, tuple):
        if not (isinstance(value, list) and all(isinstance(item, str) for item in value)):
            raise ValueError(f"[{name}] {key} must be a list of strings")
    elif type(value) is not type(default):
        raise ValueError(f"[{name}] {key} must be a {type(default).__name__}")


@functools.lru_cache(maxsize=None)
def _table() -> dict[str, KnownLibrary]:
    return parse_libraries(Path(__file__).with_suffix(".toml").read_text("utf-8"))


def known_libraries() -> list[KnownLibrary]:
    """List every known library once."""
    return [library for name, library in _table().items() if name == library.name]


def known_library(distribution: str) -> KnownLibrary | None:
    """Find the entry for any build or variant of a library."""
    return _table().get(without_build(distribution))


@functools.lru_cache(maxsize=None)
def library_behind(name: str) -> KnownLibrary | None:
    """Find the entry that a distribution is a build, a part or an add-on of, or that a module is imported from."""
    name = normalise(name)
    exact = known_library(name)
    if exact:
        return exact
    # The patterns of those that are left out match every package that is named after torch or NVIDIA.
    libraries = [library for library in known_libraries() if library.name != "torch" and not library.no_module]
    for library in libraries:
        if name == normalise(library.import_name):
            return library
    for library in libraries:
        if _is_related(name, library):
            return library
    return None


def _is_related(name: str, library: KnownLibrary) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in library.related)


def installed_libraries(installed: Libraries) -> dict[str, str]:
    """Map the import name of each known library that is here to its distribution, or to itself if it has none."""
    found: dict[str, str] = {}
    for distribution in installed.distributions:
        library = known_library(distribution)
        if library and not library.no_module:
            found.setdefault(library.import_name, distribution)
    for library in known_libraries():
        if library.import_name not in found and library.import_name.isidentifier() and module_file(library.import_name):
            found[library.import_name] = library.import_name
    return found


def import_name(distribution: str) -> str:
    """Return the module that a user imports, which may be dotted. For an unknown library, guess from its name."""
    library = known_library(distribution) or KnownLibrary(without_build(distribution))
    return library.import_name


def where_builds_are(distribution: str) -> str:
    """Say how to get a library's build for a given torch, or return "" if that is not known."""
    library = known_library(distribution)
    return library.builds if library else ""


def names_a_gpu_library(word: str) -> bool:
    """Whether a word is a known library's distribution or import name, or that of a related package."""
    name = normalise(word)
    return library_behind(name) is not None or any(_is_related(name, library) for library in known_libraries())


def shown_in_header(distribution: str) -> bool:
    """Whether the header of a run shows this distribution's version."""
    return any(library.in_header for library in _by_prefix(distribution))


def in_gpu_stack(distribution: str) -> bool:
    """Whether reports put a difference in it before those in other packages."""
    return any(library.gpu_stack for library in _by_prefix(distribution))


def _by_prefix(distribution: str) -> list[KnownLibrary]:
    return [library for library in _table().values() if distribution.startswith(library.prefix or library.name)]
