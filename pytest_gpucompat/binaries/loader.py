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

from . import names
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
    return Elf(path)


class Loader:
    def __init__(self, loaded: Iterable[str], library_path: str) -> None:
        """`loaded`: what the process holds already. The loader reuses those by name before it searches."""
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
        found = Obstacles()
        if os.path.realpath(path) in self._loaded_paths:
            return found
        try:
            closure = self.closure(read_elf(path), found.libraries)
            found.links_torch = any(map(names.TORCH.match, [*closure, *found.libraries]))
            no_driver = [found.libraries.pop(name) for name in list(found.libraries) if names.DRIVER.match(name)]
            if not found.libraries:  # A missing library explains any missing symbol.
                self._check_symbols(closure, found, bool(no_driver))
        except BadBinary as damage:
            found.damage = None if _is_linker_script(path) else damage
        return found

    def closure(self, root: Elf, missing: dict[str, str]) -> dict[str, Elf]:
        """The file and all that it needs, by name, in the loader's breadth-first order."""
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

    def search(self, name: str, wanted_by: Elf, rpath: Sequence[str]) -> Elf | None:
        folders = [
            *(() if wanted_by.runpath else rpath),
            *self._library_path,
            *_expand(wanted_by.runpath, wanted_by),
        ]
        candidates = [os.path.join(folder, name) for folder in folders]
        candidates += [*_cache().get(name, ()), *(os.path.join(folder, name) for folder in _DEFAULT_FOLDERS)]
        for candidate in _expand([name], wanted_by) if "/" in name else candidates:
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
    """conda's Python finds its environment's libraries this way."""
    with contextlib.suppress(BadBinary):
        python = read_elf(os.path.realpath(sys.executable))
        return _expand(python.rpath, python)
    return []


@functools.lru_cache(maxsize=None)
def _cache() -> dict[str, list[str]]:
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
