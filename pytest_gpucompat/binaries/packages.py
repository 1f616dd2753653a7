"""Installed packages and their shared objects: wheels, editable and develop installs, conda, --target."""

from __future__ import annotations

import contextlib
import csv
import glob
import json
import os
import re
import sys
from dataclasses import dataclass, field
from importlib import metadata
from importlib.machinery import EXTENSION_SUFFIXES
from typing import Iterable, Iterator

from ..matrix.installed import Libraries, import_names, module_file
from ..matrix.package_names import normalise
from .names import SHARED_OBJECT

_NOT_THE_PACKAGE = re.compile(r"\..*|__pycache__|build|dist|site-packages|node_modules|third_?party|v?env")
_NOT_TO_IMPORT = frozenset("test tests testing benchmark benchmarks example examples docs scripts setup tools".split())
_PYTHON_TAG = re.compile(r"\.(cpython|pypy)[^./]*\.so$")


@dataclass(frozen=True)
class Package:
    name: str
    version: str
    files: tuple[str, ...]
    # What a user would import.
    modules: tuple[str, ...]
    # None where no installer of Python packages recorded it.
    distribution: metadata.Distribution | None = field(default=None, compare=False)


def installed_packages(libraries: Libraries, unrecorded: Iterable[str] = ()) -> list[Package]:
    """Those that have shared objects. `unrecorded`: modules to look for even where no installer lists them."""
    packages = [_from_distribution(name, *entry) for name, entry in libraries.distributions.items()]
    for module in unrecorded:
        library = libraries.find(module)
        if library and (library.version is None or library.name not in libraries.distributions):
            packages.append(Package(normalise(module), "(unrecorded)", _usable(_files_of_module(module)), (module,)))
    packages = [package for package in packages if package.files]
    owned, names = {file for each in packages for file in each.files}, {each.name for each in packages}
    return packages + [each for each in _conda_packages() if each.name not in names and owned.isdisjoint(each.files)]


def _from_distribution(name: str, version: str, distribution: metadata.Distribution) -> Package:
    record = _text(distribution, "RECORD")
    lines = [line for line in record.splitlines() if ".so" in line or ".pth" in line]
    entries = [row[0] for row in csv.reader(lines) if row]
    root = os.path.abspath(str(distribution.locate_file("")))
    files = [os.path.normpath(os.path.join(root, entry)) for entry in entries]
    if record and not re.search(r'"editable":\s*true', _text(distribution, "direct_url.json")):
        files = list(_usable(files))
        if files and installed_by_conda(distribution):  # Its recipes move files after the record is written.
            files = [file for file in files if os.path.lexists(file)]
        sources = re.findall(r'^"?([^,"\n]+\.(?:py|so))"?,', record, re.M) if files else []
        modules = _modules(_as_imported(sources, root))
    else:
        # The code lies outside the record, wherever its import leads.
        folders = [folder for file in files if file.endswith(".pth") for folder in _folders_in(file)]
        modules = sorted(_declared(distribution) or {name.replace("-", "_"), *_packages_in(folders)})
        files += [file for module in modules for file in _files_of_module(module)]
        files += [file for folder in folders for file in glob.glob(os.path.join(glob.escape(folder), "*.so"))]
    modules = [module for module in modules if module not in _NOT_TO_IMPORT]
    return Package(name, version, _usable(files), tuple(modules), distribution)


def installed_by_conda(distribution: metadata.Distribution) -> bool:
    return _text(distribution, "INSTALLER").strip() == "conda"


def recorded_files(package: Package) -> dict[str, tuple[str, str]]:
    """By path: the hash and the size that each file had when this package was installed."""
    if package.distribution is None:
        return {}
    root = os.path.abspath(str(package.distribution.locate_file("")))
    rows = csv.reader(_text(package.distribution, "RECORD").splitlines())
    return {os.path.normpath(os.path.join(root, row[0])): (row[1], row[2]) for row in rows if len(row) == 3 and row[2]}


def _text(distribution: metadata.Distribution, name: str) -> str:
    try:
        return distribution.read_text(name) or ""
    except (OSError, ValueError):
        return ""


def _declared(distribution: metadata.Distribution) -> set[str]:
    return {name for name in import_names(distribution) if not name.startswith(("__editable", "_editable"))}


def _usable(files: Iterable[str]) -> tuple[str, ...]:
    """Some wheels carry a module for every Python version."""
    objects = [file for file in dict.fromkeys(files) if SHARED_OBJECT.search(file)]
    own = {file for file in objects if file.endswith(EXTENSION_SUFFIXES[0])}
    return tuple(file for file in objects if file in own or _PYTHON_TAG.sub(EXTENSION_SUFFIXES[0], file) not in own)


def _as_imported(paths: list[str], root: str) -> list[str]:
    """A .pth file may put a folder inside the package on `sys.path`."""
    for inner in [os.path.relpath(each, root) + "/" for each in sys.path if each.startswith(root + "/")]:
        paths = [path[len(inner) :] if path.startswith(inner) else path for path in paths]
    return paths


def _modules(paths: Iterable[str]) -> list[str]:
    """The outermost importable names, looking inside namespace packages."""
    paths = list(paths)
    packages = {os.path.dirname(path) for path in paths if path.endswith("/__init__.py")} - {"nvidia"}
    outermost = [each for each in packages if not any(each[: at.start()] in packages for at in re.finditer("/", each))]
    loose = [path for path in paths if "/" not in path and not re.fullmatch(r"lib[^.]*\.so", path)]
    names = [each.replace("/", ".") for each in outermost] + [path.split(".")[0] for path in loose]
    return sorted({name for name in names if all(map(str.isidentifier, name.split(".")))})


def _folders_in(pth: str) -> list[str]:
    with contextlib.suppress(OSError), open(pth, errors="replace") as stream:
        return [line for line in stream.read().splitlines() if os.path.isabs(line) and os.path.isdir(line)]
    return []


def _packages_in(folders: Iterable[str]) -> list[str]:
    found = (glob.glob(os.path.join(glob.escape(folder), "*", "__init__.py")) for folder in folders)
    return [os.path.basename(os.path.dirname(file)) for files in found for file in files]


def _files_of_module(module: str) -> Iterator[str]:
    origin = module_file(module) if module.isidentifier() else None
    if origin and not os.path.basename(origin).startswith("__init__."):
        yield origin
    elif origin:
        for folder, subfolders, files in os.walk(os.path.dirname(origin)):
            subfolders[:] = [name for name in subfolders if not _NOT_THE_PACKAGE.fullmatch(name)]
            yield from (os.path.join(folder, name) for name in files)


def _conda_packages() -> Iterator[Package]:
    for path in sorted(glob.glob(os.path.join(glob.escape(sys.prefix), "conda-meta", "*.json"))):
        try:
            with open(path, "rb") as stream:
                record = json.load(stream)
            name, version, entries = normalise(record["name"]), str(record["version"]), list(record["files"])
        except (OSError, ValueError, KeyError, TypeError):
            continue
        files = [
            file for file in _usable(os.path.join(sys.prefix, each) for each in entries) if not os.path.islink(file)
        ]
        if files:
            modules = _modules(each.partition("site-packages/")[2] for each in entries if "site-packages/" in each)
            yield Package(name, version, tuple(files), tuple(modules))
