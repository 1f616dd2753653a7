"""Import a package in a fork, and watch which shared objects it tries to load and how each attempt ends."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import importlib.machinery
import importlib.util
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Callable, Iterator, Sequence

from ..isolation.journal import Journal
from ..matrix.loaded_libraries import loaded_libraries

# Where packages keep operators that their top level does not import.
_OPERATOR_MODULES = ("ops", "_ops", "_custom_ops", "_C", "_ext", "backend", "functional", "pytorch")
_CRASHED = "loading it crashed the process"
_MOST_IMPORTERS = 3


@dataclass
class Attempts:
    # By real path: the loader's message, or None if the file loaded in the end.
    loads: dict[str, str | None] = field(default_factory=dict)
    # Why the package itself did not import.
    import_error: str | None = None
    loaded: list[str] = field(default_factory=list)


def try_import(modules: Sequence[str], wanted: Sequence[str], then_load: Sequence[str], folder: Path) -> Attempts:
    """`wanted`: files whose importers count as operators. `then_load`: files to load if the import fails."""
    journal = Journal(folder)
    pid = os.fork()
    if pid == 0:
        try:
            _in_the_fork(journal, modules, wanted, then_load)
        finally:
            os._exit(0)
    os.waitpid(pid, 0)
    attempts = Attempts()
    for event in journal.read():
        if event["event"] == "load":
            attempts.loads[os.path.realpath(event["path"])] = event["error"]
        elif event["event"] == "failed":
            attempts.import_error = attempts.import_error or event["error"]
        else:
            attempts.loaded = event["paths"]
    if not attempts.loaded:
        attempts.import_error = attempts.import_error or "the import crashed the process"
    return attempts


def _in_the_fork(journal: Journal, modules: Sequence[str], wanted: Sequence[str], then_load: Sequence[str]) -> None:
    def watched(load: Callable[..., Any], path_of: Callable[..., Any]) -> Callable[..., Any]:
        def attempt(*arguments: Any, **options: Any) -> Any:
            path = os.fsdecode(path_of(*arguments, **options) or "")
            journal.write("load", path=path, error=_CRASHED)
            try:
                loaded = load(*arguments, **options)
            except (ImportError, OSError) as error:
                journal.write("load", path=path, error=str(error))
                raise
            journal.write("load", path=path, error=None)
            return loaded

        return attempt

    extensions: Any = importlib.machinery.ExtensionFileLoader
    libraries: Any = ctypes.CDLL
    extensions.create_module = watched(extensions.create_module, lambda _, spec: spec.origin)
    libraries.__init__ = watched(libraries.__init__, lambda _, name, *rest, **options: name)

    failed = False
    for module in modules:
        try:
            package = importlib.import_module(module)
        except BaseException as error:
            failed = True
            journal.write("failed", error=f"import {module}: {type(error).__name__}: {error}"[:500])
            continue
        for name in (*_OPERATOR_MODULES, *_importers(package, wanted)):
            with contextlib.suppress(BaseException):
                importlib.import_module(f"{module}.{name}")
    for path in then_load if failed else ():
        with contextlib.suppress(OSError):
            ctypes.CDLL(path)
    journal.write("loaded", paths=loaded_libraries())


def _importers(package: Any, files: Sequence[str]) -> Iterator[str]:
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
