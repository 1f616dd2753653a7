"""Find the installed packages and their shared objects: wheels, editable and develop installs, conda, --target.

For a package that is meant for a GPU but was built without CUDA, it also knows the signs and the advice.
"""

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
from ..matrix.known_libraries import known_library
from ..matrix.loaded_libraries import SHARED_OBJECT
from ..matrix.requirements import normalise

_NOT_THE_PACKAGE = re.compile(r"\..*|__pycache__|build|dist|site-packages|node_modules|third_?party|v?env")
_NOT_TO_IMPORT = frozenset("test tests testing benchmark benchmarks example examples docs scripts setup tools".split())
_PYTHON_TAG = re.compile(r"\.(cpython|pypy)[^./]*\.so$")

# The advice for a build without CUDA.
_REBUILD_WITH_CUDA = "Rebuild it with {switch} and TORCH_CUDA_ARCH_LIST set, using pip's --no-cache-dir{why}"
_WHY_CUDA_IS_LOST = ": a build that sees no GPU, as in docker build, drops CUDA without a word."
GENERAL_FIX = _REBUILD_WITH_CUDA.format(switch="FORCE_CUDA=1", why=_WHY_CUDA_IS_LOST)
# How an extension that is not in the table of libraries tells that its CUDA half was left out.
CPU_BUILD_WORDS = (
    "Not compiled with GPU support",
    "not compiled with GPU support",
    "Not compiled with CUDA support",
    "not compiled with CUDA support",
    "compiled without GPU support",
    "compiled without CUDA support",
)


@dataclass(frozen=True)
class Package:
    """An installed package, with the paths of its shared objects."""

    name: str
    version: str
    files: tuple[str, ...]
    # What a user would import.
    modules: tuple[str, ...]
    # None where no installer of Python packages recorded it.
    distribution: metadata.Distribution | None = field(default=None, compare=False)


def installed_packages(libraries: Libraries, unrecorded: Iterable[str] = ()) -> list[Package]:
    """List the packages that have shared objects. `unrecorded` names modules to look for that no installer lists."""
    packages = [_from_distribution(name, *entry) for name, entry in libraries.distributions.items()]
    for module in unrecorded:
        library = libraries.find(module)
        if library and (library.version is None or library.name not in libraries.distributions):
            packages.append(
                Package(normalise(module), "(unrecorded)", _shared_objects(_files_of_module(module)), (module,))
            )
    packages = [package for package in packages if package.files]

    known_names = {package.name for package in packages}
    known_files: set[str] = set()
    for package in packages:
        known_files.update(package.files)
    for package in _conda_packages():
        if package.name not in known_names and known_files.isdisjoint(package.files):
            packages.append(package)
    return packages


def installed_by_conda(distribution: metadata.Distribution) -> bool:
    """Whether conda installed this distribution, and not pip."""
    return _metadata_file(distribution, "INSTALLER").strip() == "conda"


def recorded_files(package: Package) -> dict[str, tuple[str, str]]:
    """Return the hash and the size that each file had when this package was installed, by its path."""
    if package.distribution is None:
        return {}
    root = os.path.abspath(str(package.distribution.locate_file("")))
    files = {}
    for row in csv.reader(_metadata_file(package.distribution, "RECORD").splitlines()):
        if len(row) == 3 and row[2]:
            path, digest, size = row
            files[os.path.normpath(os.path.join(root, path))] = (digest, size)
    return files


def cuda_build_fix(distribution: str) -> str | None:
    """Say how to get a CUDA build of a library that is known to be meant for a GPU. None for any other."""
    library = known_library(distribution)
    if library is None or not library.cuda_switch:
        return None
    return (library.cuda_fix or _REBUILD_WITH_CUDA).format(switch=library.cuda_switch, why=_WHY_CUDA_IS_LOST)


def has_optional_kernels(distribution: str) -> bool:
    """Whether a package works through torch and Triton, so that its binaries only speed up some GPUs."""
    return distribution == "torchao"


def _from_distribution(name: str, version: str, distribution: metadata.Distribution) -> Package:
    record = _metadata_file(distribution, "RECORD")
    lines = [line for line in record.splitlines() if ".so" in line or ".pth" in line]
    entries = [row[0] for row in csv.reader(lines) if row]
    root = os.path.abspath(str(distribution.locate_file("")))
    files = [os.path.normpath(os.path.join(root, entry)) for entry in entries]
    if record and not re.search(r'"editable":\s*true', _metadata_file(distribution, "direct_url.json")):
        files = list(_shared_objects(files))
        if files and installed_by_conda(distribution):  # Its recipes move files after the record is written.
            files = [file for file in files if os.path.lexists(file)]
        sources = re.findall(r'^"?([^,"\n]+\.(?:py|so))"?,', record, re.M) if files else []
        modules = _modules(_as_imported(sources, root))
    else:
        # The code lies outside the record, wherever its import leads.
        folders = []
        for file in files:
            if file.endswith(".pth"):
                folders += _folders_in(file)
        modules = sorted(_declared(distribution) or {name.replace("-", "_"), *_packages_in(folders)})
        for module in modules:
            files += _files_of_module(module)
        for folder in folders:
            files += glob.glob(os.path.join(glob.escape(folder), "*.so"))
    modules = [module for module in modules if module not in _NOT_TO_IMPORT]
    return Package(name, version, _shared_objects(files), tuple(modules), distribution)


def _metadata_file(distribution: metadata.Distribution, name: str) -> str:
    try:
        return distribution.read_text(name) or ""
    except (OSError, ValueError):
        return ""


def _declared(distribution: metadata.Distribution) -> set[str]:
    return {name for name in import_names(distribution) if not name.startswith(("__editable", "_editable"))}


def _shared_objects(files: Iterable[str]) -> tuple[str, ...]:
    """Keep the shared objects, without the copies for other Python versions that some wheels carry."""
    objects = [file for file in dict.fromkeys(files) if SHARED_OBJECT.search(file)]
    own = {file for file in objects if file.endswith(EXTENSION_SUFFIXES[0])}
    return tuple(file for file in objects if file in own or _PYTHON_TAG.sub(EXTENSION_SUFFIXES[0], file) not in own)


def _as_imported(paths: list[str], root: str) -> list[str]:
    """Make paths relative to their entry of `sys.path`. A .pth file may put a folder inside the package there."""
    for entry in sys.path:
        if entry.startswith(root + "/"):
            prefix = os.path.relpath(entry, root) + "/"
            paths = [path[len(prefix) :] if path.startswith(prefix) else path for path in paths]
    return paths


def _modules(paths: Iterable[str]) -> list[str]:
    """Return the outermost importable names among these files, looking inside namespace packages."""
    paths = list(paths)
    packages = {os.path.dirname(path) for path in paths if path.endswith("/__init__.py")} - {"nvidia"}
    names = set()
    for package in packages:
        parents = [package[: slash.start()] for slash in re.finditer("/", package)]
        if packages.isdisjoint(parents):
            names.add(package.replace("/", "."))
    for path in paths:
        if "/" not in path and not re.fullmatch(r"lib[^.]*\.so", path):
            names.add(path.split(".")[0])
    return sorted(name for name in names if all(map(str.isidentifier, name.split("."))))


def _folders_in(pth: str) -> list[str]:
    with contextlib.suppress(OSError), open(pth, errors="replace") as stream:
        return [line for line in stream.read().splitlines() if os.path.isabs(line) and os.path.isdir(line)]
    return []


def _packages_in(folders: Iterable[str]) -> list[str]:
    names = []
    for folder in folders:
        for file in glob.glob(os.path.join(glob.escape(folder), "*", "__init__.py")):
            names.append(os.path.basename(os.path.dirname(file)))
    return names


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
            name = normalise(record["name"])
            version = str(record["version"])
            entries = list(record["files"])
        except (OSError, ValueError, KeyError, TypeError):
            continue
        shared_objects = _shared_objects(os.path.join(sys.prefix, entry) for entry in entries)
        files = [file for file in shared_objects if not os.path.islink(file)]
        if files:
            modules = _modules(entry.partition("site-packages/")[2] for entry in entries if "site-packages/" in entry)
            yield Package(name, version, tuple(files), tuple(modules))
