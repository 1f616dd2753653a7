"""Run a function of ours in another Python, for `--python` and for the single file.

The function runs there as a whole, and only sends events back. Nothing is put into that Python's environment.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path
from typing import Any, Callable, Iterator, Sequence

from packaging.specifiers import SpecifierSet

from ..matrix.installed import module_file
from ..options import OptionError
from ..processes.child_process import ChildProcess
from ..processes.deadline import polling
from ..processes.descendants import Descendants
from ..processes.workspace import Workspace
from .child.send_events import CallRefused

_OLDEST_PYTHON = [3, 8]
_START_SECONDS = 60
_END_SECONDS = 10
_PYTHONS_IN_A_FOLDER = ("bin/python", "bin/python3", "python", "python3")
# Any Python can run this, even 2.7, and the working folder is not searched for its imports.
_VERSION_SCRIPT = """
import sys
sys.path[:] = [entry for entry in sys.path if entry]
import glob, json, os
wheels = glob.glob(os.path.join(os.path.dirname(os.__file__), "ensurepip", "_bundled", "pip-*.whl"))
spares = [os.path.join(entry, "pip", "_vendor") for entry in sys.path] + wheels + sys.path
sys.stdout.write("\\n" + json.dumps([sys.version_info[:3], spares]))
"""

# For the copy of this package that the other Python imports.
_PACKAGE = Path(__file__).parents[1]
_VENDORED = f"{_PACKAGE.name}._vendored"
_MAIN_SCRIPT = f"from {__package__}.child.send_events import main\n\nmain()\n"
_IMPORT_REWRITES = (
    (rb"^(\s*from )((?:packaging|pynvml|tomli)\b)", rf"\1{_VENDORED}.\2"),
    (rb"^(\s*)(import (?:packaging|pynvml|tomli)\b)", rf"\1from {_VENDORED} \2"),
    (rb"^(\s*from )pip\._vendor\b", rf"\1{_VENDORED}"),
)


class OtherPythonEnded(Exception):
    """The other Python crashed, or was killed."""


class OtherPython:
    """Another Python, and a temporary copy of this package that it can import.

    Life cycle: `other_python` makes one, `call` may be used any number of times, and the copy goes with the block.
    """

    def __init__(self, executable: str, workspace: Workspace) -> None:
        self.executable = executable
        # The variables for any process of that Python.
        self.environ = _environ_of(executable)
        # With this folder on its sys.path, that Python can import pytest_gpucompat, and no other package of ours.
        self.import_path = workspace.folder / "package"
        self._workspace = workspace
        version, spares = _ask_version(executable, self.environ)
        copy_package(self.import_path, version, spares)

    def call(self, function: Callable[..., None], arguments: Sequence[object], on_event: Callable[[Any], None]) -> None:
        """Run `function(*arguments, send)` there, and pass all that it sends to `on_event` here.

        The arguments and events are pickled, so they may hold only our own classes and plain values. An OptionError
        or OSError of the function is raised here, and any other failure is an OtherPythonEnded.
        """
        channel = self._workspace.new_channel()
        command = [self.executable, "-B", str(self.import_path)]
        # It ends when this process does. It is not left to our cleaner, which would kill that child's own cleaner.
        child = ChildProcess.in_background(command, channel, self.environ, os.getcwd(), Descendants(channel.folder))
        try:
            child.send((function, arguments))
            for _ in polling():
                for event in child.receive():
                    if isinstance(event, CallRefused):
                        raise event.error
                    on_event(event)
                if child.exit_code is not None:
                    break
        finally:
            child.stop(_END_SECONDS)
        if child.exit_code:
            said = channel.read_output()[-3000:]
            problem = f"{self.executable} ended unexpectedly (exit code {child.exit_code})\n{said}"
            raise OtherPythonEnded(problem.strip())


@contextlib.contextmanager
def other_python(name: str) -> Iterator[OtherPython]:
    """Prepare the Python that the user named. Raise OptionError if it cannot run our code."""
    executable = find_python(name)
    # A workspace's folder is removed even if a signal ends this process.
    with contextlib.closing(Workspace()) as workspace:
        yield OtherPython(executable, workspace)


def find_python(name: str) -> str:
    """Find an interpreter by its path, its name on PATH, or its environment's folder.

    A link is not followed, since a virtual environment's Python is one.
    """
    path = os.path.expanduser(name)
    candidates = [os.path.join(os.path.abspath(path), python) for python in _PYTHONS_IN_A_FOLDER if name]
    for candidate in (*candidates, path, os.path.abspath(path)):
        if found := shutil.which(candidate, path=_users_environ().get("PATH")):
            return os.path.abspath(found)
    if os.path.isdir(path):
        raise OptionError(f"the folder {name!r} has no bin/python")
    if os.path.exists(path):
        raise OptionError(f"{name!r} is not a program")
    raise OptionError(f"{name!r} does not exist")


def _users_environ() -> dict[str, str]:
    """Return our variables, without the folder that uvx puts first on PATH for its tool."""
    environ = dict(os.environ)
    own, folders = os.path.dirname(sys.executable), os.get_exec_path()
    if "UV" in environ and folders[0] == own:
        environ["PATH"] = os.pathsep.join(folders[1:])
    return environ


def _environ_of(python: str) -> dict[str, str]:
    """Return the variables as they would be if that Python's environment were active, and ours were not."""
    environ = _users_environ()
    home = os.path.dirname(python)
    folders = os.get_exec_path(environ)
    if home != os.path.dirname(sys.executable):
        for name in ("VIRTUAL_ENV", "CONDA_PREFIX"):
            if environ.get(name) == sys.prefix:
                del environ[name]
                folders = [folder for folder in folders if folder != os.path.dirname(sys.executable)]
    if folders[:1] != [home]:
        folders.insert(0, home)
    environ["PATH"] = os.pathsep.join(folders)
    # After `pip install --target`, PYTHONPATH names a folder with our dependencies.
    ours = Path(__file__).resolve().parents[2]
    if "PYTHONPATH" in environ and (ours / "pytest").is_dir() and not (ours / "torch").is_dir():
        entries = environ["PYTHONPATH"].split(os.pathsep)
        environ["PYTHONPATH"] = os.pathsep.join(entry for entry in entries if Path(entry).resolve() != ours)
    return environ


def _ask_version(python: str, environ: dict[str, str]) -> tuple[str, list[str]]:
    """Return that Python's version, and the places where it may have a `packaging`."""
    command, no_input = [python, "-B", "-c", _VERSION_SCRIPT], subprocess.DEVNULL
    try:
        done = subprocess.run(command, stdin=no_input, capture_output=True, env=environ, timeout=_START_SECONDS)
    except subprocess.TimeoutExpired:
        raise OptionError(f"{python} did not start within {_START_SECONDS} s") from None
    try:
        numbers, spares = json.loads(done.stdout.splitlines()[-1])
    except (IndexError, ValueError, TypeError):
        said = done.stderr.decode(errors="replace").strip()[-500:]
        raise OptionError(f"{python} is not a working Python (exit code {done.returncode}) {said}".strip()) from None
    version = ".".join(map(str, numbers))
    if numbers < _OLDEST_PYTHON:
        raise OptionError(f"{python} is Python {version}, and the checks need 3.8 or later")
    return version, spares


def copy_package(target: Path, version: str, spares: Sequence[str]) -> None:
    """Fill `target` with a copy of this package that a Python of this version can import.

    `python TARGET` runs child/send_events.py. `spares` are the folders and wheels of that Python that may hold a
    `packaging`.

    The copy hides none of that Python's packages: the few libraries that it needs move inside it, as
    `pytest_gpucompat._vendored`. So torch finds its own `packaging` or none, and no installed package is added to those
    that are reported.
    """
    package = shutil.copytree(_PACKAGE, target / _PACKAGE.name, copy_function=shutil.copy2)
    for path in (package, *package.rglob("*")):
        if path.is_dir():
            path.chmod(0o700)  # The original may be read-only.
    vendored = package / "_vendored"
    vendored.mkdir()
    (vendored / "__init__.py").touch()
    _copy_sources(_location_of("pynvml"), vendored / "pynvml.py")
    _copy_sources(_location_of("tomllib" if sys.version_info >= (3, 11) else "tomli"), vendored / "tomli")
    for library in _packaging_for(version, spares, target.parent):
        _copy_sources(library, vendored / library.name)
    for file in package.rglob("*.py"):
        _import_vendored_libraries(file)
    (target / "__main__.py").write_text(_MAIN_SCRIPT)


def _import_vendored_libraries(file: Path) -> None:
    source = file.read_bytes()
    if not re.search(rb"packaging|pynvml|tomli|_vendor", source):
        return
    changed = source
    for pattern, replacement in _IMPORT_REWRITES:
        changed = re.sub(pattern, replacement.encode(), changed, flags=re.M)
    if changed != source:
        file.unlink()  # It may be read-only.
        file.write_bytes(changed)


def _location_of(module: str) -> Path:
    origin = module_file(module)
    if origin is None:
        raise OptionError(f"gpucompat's own installation lacks the module {module}; install gpucompat again")
    return Path(origin).parent if origin.endswith("__init__.py") else Path(origin)


def _copy_sources(source: Path, target: Path) -> None:
    """Copy a module or a package, but not its compiled parts, which are for one version of Python."""
    for file in source.rglob("*.py") if source.is_dir() else [source]:
        copy = target / file.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)


def _packaging_for(version: str, spares: Sequence[str], scratch: Path) -> list[Path]:
    """Choose our `packaging`, or if that has dropped this Python, the one in its pip with the parser that it needs."""
    ours = _location_of("packaging")
    records = metadata.distributions(name="packaging", path=[str(ours.parent)])
    if all(version in SpecifierSet(record.metadata["Requires-Python"] or "") for record in records):
        return [ours]
    for folder in map(Path, spares):
        if zipfile.is_zipfile(folder):
            shutil.unpack_archive(folder, scratch / "wheel", "zip")
            folder = scratch / "wheel/pip/_vendor"
        if (folder / "packaging/requirements.py").exists():
            return [folder / "packaging", *folder.glob("pyparsing"), *folder.glob("pyparsing.py")]
    raise OptionError(
        f"our `packaging` is too new for Python {version}, which has neither pip nor a `packaging` of its own. "
        "Use gpucompat.pyz, or install gpucompat with 'packaging<26.3'"
    )
