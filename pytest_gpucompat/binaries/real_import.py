"""Import a package in a fork, and watch which shared objects it tries to load and how each attempt ends.

`try_import` runs in a check's child. The fork writes each step to a file, which outlasts a crash.
"""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import importlib.machinery
import json
import os
import re
import tempfile
from dataclasses import asdict, dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Callable, Iterator, Sequence

from ..matrix.known_libraries import known_library
from ..matrix.loaded_libraries import loaded_libraries
from .packages import Package

# Where any package may keep operators that its top level does not import.
_USUAL_PARTS = ("ops", "_ops", "_custom_ops", "_C", "_ext", "backend", "functional", "pytorch")
_CRASHED = "loading it crashed the process"
_MOST_IMPORTERS = 3


@dataclass
class Attempts:
    # By real path: the loader's message, or None if the file loaded in the end.
    loads: dict[str, str | None] = field(default_factory=dict)
    # Why the package itself did not import.
    import_error: str | None = None
    # What the fork held at its end. Empty if it crashed.
    loaded: list[str] = field(default_factory=list)

    def add(self, later: Attempts) -> None:
        self.loads.update(later.loads)
        self.import_error = self.import_error or later.import_error
        self.loaded += later.loaded


class _Channel:
    """From the fork to its parent: a line for each step. Opened for each, since an import may close descriptors."""

    def __init__(self, path: str) -> None:
        self._path = Path(path)

    def send(self, step: Attempts) -> None:
        with self._path.open("ab") as file:
            file.write(f"{json.dumps(asdict(step))}\n".encode())

    def receive(self) -> Attempts:
        attempts = Attempts()
        for line in self._path.read_bytes().splitlines():
            with contextlib.suppress(ValueError):  # Cut short by a full disk.
                attempts.add(Attempts(**json.loads(line)))
        return attempts


def try_import(package: Package, wanted: Sequence[str], then_load: Sequence[str], folder: Path) -> Attempts:
    """`wanted`: files whose importers count as operators. `then_load`: files to load if the import fails."""
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        channel = _Channel(file.name)
        pid = os.fork()
        if pid == 0:
            try:
                _in_the_fork(channel, package, wanted, then_load)
            finally:
                os._exit(0)
        os.waitpid(pid, 0)
        attempts = channel.receive()
    if not attempts.loaded:
        attempts.import_error = attempts.import_error or "the import crashed the process"
    return attempts


def _in_the_fork(channel: _Channel, package: Package, wanted: Sequence[str], then_load: Sequence[str]) -> None:
    known = known_library(package.name)
    parts = [*_USUAL_PARTS, *(known.compiled if known else ())]
    _watch_loads(channel)
    failed = False
    for name in package.modules:
        try:
            module = importlib.import_module(name)
        except BaseException as error:
            failed = True
            channel.send(Attempts(import_error=f"import {name}: {type(error).__name__}: {error}"[:500]))
            continue
        for part in dict.fromkeys([*parts, *_importers(module, wanted)]):
            with contextlib.suppress(BaseException):
                importlib.import_module(f"{name}.{part}")
    if failed:
        for path in then_load:
            with contextlib.suppress(OSError):
                ctypes.CDLL(path)
    channel.send(Attempts(loaded=loaded_libraries()))


def _watch_loads(channel: _Channel) -> None:
    """Wraps both ways in which Python loads a shared object."""

    def watch(owner: type, method: str, path_of: Callable[..., str | bytes | None]) -> None:
        load = getattr(owner, method)

        def attempt(*arguments: object, **options: object) -> object:
            path = os.path.realpath(os.fsdecode(path_of(*arguments, **options) or ""))
            channel.send(Attempts({path: _CRASHED}))
            try:
                loaded = load(*arguments, **options)
            except (ImportError, OSError) as error:
                channel.send(Attempts({path: str(error)}))
                raise
            channel.send(Attempts({path: None}))
            return loaded

        setattr(owner, method, attempt)

    watch(importlib.machinery.ExtensionFileLoader, "create_module", lambda _, spec: spec.origin)
    watch(ctypes.CDLL, "__init__", lambda _, name, *rest, **options: name)


def _importers(package: ModuleType, files: Sequence[str]) -> Iterator[str]:
    """The package's modules that name one of these files."""
    for file in files:
        mention = re.compile(rf"\b{re.escape(os.path.basename(file).split('.')[0])}\b".encode())
        for root in map(Path, getattr(package, "__path__", ())):
            sources = sorted(root.rglob("*.py"), key=lambda source: (len(source.parts), source))
            public = (
                source for source in sources if not re.search(r"test|setup|__main__", str(source.relative_to(root)))
            )
            naming = [source for source in public if source.is_file() and mention.search(source.read_bytes())]
            for source in naming[:_MOST_IMPORTERS]:
                yield ".".join(source.relative_to(root).with_suffix("").parts).replace(".__init__", "")
