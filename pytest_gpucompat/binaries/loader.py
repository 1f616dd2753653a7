"""The dynamic loader's view: where a file's libraries would come from, and what it would then lack."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import platform
import re
import struct
import sys
from dataclasses import dataclass, field
from typing import Iterable, Sequence

from ..matrix import loaded_libraries
from .elf import BadBinary, Elf, ForeignBinary

_CACHE_MAGIC = b"glibc-ld.so.cache1.1"
_DEFAULT_FOLDERS = (f"/usr/lib/{platform.machine()}-linux-gnu", "/lib64", "/usr/lib64", "/lib", "/usr/lib")
_DRIVER_SYMBOL = re.compile(rb"(cu|cuvid|nvml)[A-Z]")
_LINKER_SCRIPT = re.compile(rb"\s*(/\*|INPUT|GROUP)")


@dataclass
class Obstacles:
    """Why a file would not load."""

    damage: BadBinary | None = None
    # Each name, with the file that wants it.
    libraries: dict[str, str] = field(default_factory=dict)
    symbols: dict[bytes, str] = field(default_factory=dict)
    # Each symbol version, with the library that lacks it.
    versions: dict[str, str] = field(default_factory=dict)
    links_torch: bool = False

    def __bool__(self) -> bool:
        return bool(self.damage or self.libraries or self.symbols or self.versions)


@functools.lru_cache(maxsize=None)
def read_elf(path: str) -> Elf:
    """Read a binary's headers, once for each path. Raises BadBinary."""
    return Elf(path)


class Loader:
    """Predicts what the dynamic loader would do in a process with these libraries and this LD_LIBRARY_PATH."""

    def __init__(self, loaded: Iterable[str], library_path: str) -> None:
        """`loaded` has the paths that the process holds already, which the loader reuses by name before it searches."""
        self._library_path = [folder or "." for folder in re.split("[:;]", library_path)] if library_path else []
        self._loaded: dict[str, Elf] = {}
        for path in loaded:
            with contextlib.suppress(BadBinary):
                elf = read_elf(path)
                self._loaded.setdefault(elf.soname or os.path.basename(path), elf)
        self._loaded_paths = {elf.path for elf in self._loaded.values()}
        self._process = ctypes.CDLL(None)
        self._process.dlsym.restype = ctypes.c_void_p

    def obstacles(self, path: str) -> Obstacles:
        """Find what would keep a file from loading. The driver's libraries are taken to be there."""
        found = Obstacles()
        if os.path.realpath(path) in self._loaded_paths:
            return found
        try:
            closure = self.closure(read_elf(path), found.libraries)
            found.links_torch = any(map(loaded_libraries.TORCH.match, [*closure, *found.libraries]))
            missing_from_driver = [name for name in found.libraries if loaded_libraries.DRIVER.match(name)]
            for name in missing_from_driver:
                del found.libraries[name]
            if not found.libraries:  # A missing library explains any missing symbol.
                self._check_symbols(closure, found, no_driver=bool(missing_from_driver))
        except BadBinary as damage:
            found.damage = None if _is_linker_script(path) else damage
        return found

    def closure(self, root: Elf, missing: dict[str, str]) -> dict[str, Elf]:
        """Return a file and all the libraries that it needs, by name, in the loader's breadth-first order.

        Each library that is not found is added to `missing`, with the file that needs it.
        """
        found = {root.soname or os.path.basename(root.path): root}
        queue = [(root, _executables_rpath())]
        for elf, inherited in queue:
            rpath = _expand(elf.rpath, elf) + inherited
            for name in elf.needed:
                if name not in found and name not in missing:
                    library = self._loaded.get(name) or self.search(name, elf, rpath)
                    if library is None:
                        missing[name] = elf.path
                    else:
                        found[name] = library
                        queue.append((library, rpath))
        return found

    def finds(self, name: str, opened_by: Elf) -> bool:
        """Tell whether a call of dlopen in this file would find a library by its name."""
        rpath = _expand(opened_by.rpath, opened_by) + _executables_rpath()
        return name in self._loaded or self.search(name, opened_by, rpath) is not None

    def search(self, name: str, wanted_by: Elf, rpath: Sequence[str]) -> Elf | None:
        """Find a library in the loader's order: RPATH, LD_LIBRARY_PATH, RUNPATH, the cache, and the default folders."""
        folders = [] if wanted_by.runpath else list(rpath)
        folders += self._library_path
        folders += _expand(wanted_by.runpath, wanted_by)
        candidates = [os.path.join(folder, name) for folder in folders]
        candidates += _cache().get(name, ())
        candidates += [os.path.join(folder, name) for folder in _DEFAULT_FOLDERS]
        if "/" in name:  # A path is not searched for.
            candidates = _expand([name], wanted_by)
        for candidate in candidates:
            if os.path.exists(candidate):
                try:
                    return read_elf(candidate)
                except ForeignBinary:
                    continue  # The loader passes over only another processor's file.
                except BadBinary as damage:
                    raise BadBinary(f"needs {candidate}, which {damage}") from None
        return None

    def _check_symbols(self, closure: dict[str, Elf], found: Obstacles, no_driver: bool) -> None:
        for elf in closure.values():
            if os.path.realpath(elf.path) in self._loaded_paths:
                continue
            for library, version in elf.versions_needed:
                provider = closure.get(library)
                if provider and provider.versions_defined and version not in provider.versions_defined:
                    found.versions[version] = provider.path
            wanted = {symbol for symbol in elf.symbols.wanted if not self._process.dlsym(None, symbol)}
            for provider in closure.values():
                if wanted:
                    wanted -= wanted & provider.symbols.exported
            for symbol in sorted(wanted):
                if not (no_driver and _DRIVER_SYMBOL.match(symbol)):
                    found.symbols.setdefault(symbol, elf.path)


def _expand(folders: Iterable[str], elf: Elf) -> list[str]:
    origin = os.path.dirname(os.path.abspath(elf.path))
    return [re.sub(r"\$ORIGIN|\$\{ORIGIN\}", lambda _: origin, folder) or "." for folder in folders]


@functools.lru_cache(maxsize=None)
def _executables_rpath() -> list[str]:
    """Return the RPATH of Python itself, by which conda's Python finds its environment's libraries."""
    with contextlib.suppress(BadBinary):
        python = read_elf(os.path.realpath(sys.executable))
        return _expand(python.rpath, python)
    return []


@functools.lru_cache(maxsize=None)
def _cache() -> dict[str, list[str]]:
    """Read /etc/ld.so.cache: the paths of the system's libraries, by name."""
    found: dict[str, list[str]] = {}
    with contextlib.suppress(OSError, ValueError, struct.error), open("/etc/ld.so.cache", "rb") as stream:
        data = stream.read()
        data = data[data.index(_CACHE_MAGIC) :]
        (count,) = struct.unpack_from("<I", data, len(_CACHE_MAGIC))
        for offsets in struct.iter_unpack("<4xII12x", data[48 : 48 + 24 * count]):
            name, path = (os.fsdecode(data[at : data.index(b"\0", at)]) for at in offsets)
            found.setdefault(name, []).append(path)
    return found


def _is_linker_script(path: str) -> bool:
    if os.path.isfile(path):
        with contextlib.suppress(OSError), open(path, "rb") as stream:
            return bool(_LINKER_SCRIPT.match(stream.read(64)))
    return False
