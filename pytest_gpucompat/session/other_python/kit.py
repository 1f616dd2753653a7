"""A temporary copy of this package that another Python can import, and that hides none of that Python's packages.

The few libraries that it needs move inside it, as `pytest_gpucompat._lent`. So torch finds its own `packaging` or
none, and no installed package is added to those that are reported.
"""

from __future__ import annotations

import re
import shutil
import sys
import zipfile
from importlib import metadata
from pathlib import Path
from typing import Sequence

from packaging.specifiers import SpecifierSet

from ...matrix.installed import module_file

_PACKAGE = Path(__file__).parents[2]
_LENT = f"{_PACKAGE.name}._lent"
_MAIN = f"from {__package__}.server import main\n\nmain()\n"
_LENT_IMPORTS = (
    (rb"^(\s*from )((?:packaging|pynvml|tomli)\b)", rf"\1{_LENT}.\2"),
    (rb"^(\s*)(import (?:packaging|pynvml|tomli)\b)", rf"\1from {_LENT} \2"),
    (rb"^(\s*from )pip\._vendor\b", rf"\1{_LENT}"),
)


def build_kit(kit: Path, version: str, spares: Sequence[str]) -> None:
    """`python KIT` starts the server. `spares`: folders and wheels of that Python that may hold a `packaging`."""
    package = shutil.copytree(_PACKAGE, kit / _PACKAGE.name, copy_function=shutil.copy2)
    for folder in (package, *(each for each in package.rglob("*") if each.is_dir())):
        folder.chmod(0o700)  # The original may be read-only.
    lent = package / "_lent"
    lent.mkdir()
    (lent / "__init__.py").touch()
    _lend(_home_of("pynvml"), lent / "pynvml.py")
    _lend(_home_of("tomllib" if sys.version_info >= (3, 11) else "tomli"), lent / "tomli")
    for library in _packaging_for(version, spares, kit.parent):
        _lend(library, lent / library.name)
    for file in package.rglob("*.py"):
        source = changed = file.read_bytes()
        for pattern, replacement in _LENT_IMPORTS if re.search(rb"packaging|pynvml|tomli|_vendor", source) else ():
            changed = re.sub(pattern, replacement.encode(), changed, flags=re.M)
        if changed != source:
            file.unlink()
            file.write_bytes(changed)
    (kit / "__main__.py").write_text(_MAIN)


def _home_of(module: str) -> Path:
    origin = module_file(module)
    if origin is None:
        raise ValueError(f"gpucompat's own installation lacks the module {module}; install gpucompat again")
    return Path(origin).parent if origin.endswith("__init__.py") else Path(origin)


def _lend(source: Path, target: Path) -> None:
    """Sources only: compiled parts are for one version of Python."""
    for file in source.rglob("*.py") if source.is_dir() else [source]:
        copy = target / file.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)


def _packaging_for(version: str, spares: Sequence[str], scratch: Path) -> list[Path]:
    """Ours, unless it has dropped that Python. Then the one in that Python's pip, with the parser that it needs."""
    ours = _home_of("packaging")
    records = metadata.distributions(name="packaging", path=[str(ours.parent)])
    if all(version in SpecifierSet(record.metadata["Requires-Python"] or "") for record in records):
        return [ours]
    for folder in map(Path, spares):
        if zipfile.is_zipfile(folder):
            shutil.unpack_archive(folder, scratch / "wheel", "zip")
            folder = scratch / "wheel/pip/_vendor"
        if (folder / "packaging/requirements.py").exists():
            return [folder / "packaging", *folder.glob("pyparsing"), *folder.glob("pyparsing.py")]
    raise ValueError(
        f"our `packaging` is too new for Python {version}, which has neither pip nor a `packaging` of its own. "
        "Use gpucompat.pyz, or install gpucompat with 'packaging<26.3'"
    )
