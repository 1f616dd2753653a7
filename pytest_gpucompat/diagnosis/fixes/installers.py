"""Command lines for pip, uv and conda, by who installed a package. Every word is quoted here."""

from __future__ import annotations

import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Iterable, Mapping, Sequence

from ...matrix.package_names import normalise
from .setups import Setup

_CONDA_NAMES = {"torch": "pytorch"}


@dataclass(frozen=True)
class CondaPackage:
    name: str
    version: str
    build: str
    from_conda_forge: bool


def conda_package(setup: Setup, name: str) -> CondaPackage | None:
    """conda's record of a package, unless pip or uv has since put its own in that place."""
    if not setup.prefix or name not in setup.distributions or _installed_by(setup, name) in ("pip", "uv"):
        return None
    for record in Path(setup.prefix, "conda-meta").glob("*-*-*.json"):
        conda_name, version, build = record.stem.rsplit("-", 2)
        if normalise(conda_name) == _CONDA_NAMES.get(name, name):
            return CondaPackage(conda_name, version, build, "conda-forge" in _text(record))
    return None


def conda_install(setup: Setup, package: CondaPackage, constraint: str, again: bool = False) -> str:
    options = ["-c", "conda-forge"] if package.from_conda_forge else []
    options += ["--force-reinstall"] if again else []
    return _conda(setup, "install", [*options, package.name + constraint])


def install(setup: Setup, name: str, requirements: Sequence[str], index: str | None = None) -> str:
    """With dependencies. Whoever installed the package `name` does it."""
    return shlex.join([*_wheel_tool(setup, name, "install"), *requirements, *_index(index)])


def reinstall(setup: Setup, name: str, requirements: Sequence[str], index: str | None = None) -> str:
    """These packages alone, and not from the cache, which may hold the faulty files."""
    uv = _uses_uv(setup, name)
    afresh = ["--reinstall", "--no-deps", "--no-cache"] if uv else ["--force-reinstall", "--no-deps", "--no-cache-dir"]
    return install(setup, name, [*afresh, *requirements], index)


def compile_again(setup: Setup, name: str, source: Sequence[str], variables: Mapping[str, str]) -> str:
    """Without isolation, so that it is built against the torch that is installed."""
    assignments = [f"{variable}={shlex.quote(value)}" for variable, value in variables.items()]
    return " ".join([*assignments, reinstall(setup, name, ["--no-build-isolation", *source])])


def uninstall(setup: Setup, names: Iterable[str]) -> list[str]:
    owners = {name: conda_package(setup, name) for name in names}
    condas = [package.name for package in owners.values() if package]
    wheels = [name for name, package in owners.items() if not package]
    commands = [_conda(setup, "remove", ["--force", *condas])] if condas else []
    if wheels:
        unasked = [] if _uses_uv(setup, wheels[0]) else ["-y"]
        commands.append(shlex.join([*_wheel_tool(setup, wheels[0], "uninstall"), *unasked, *wheels]))
    return commands


def _index(index: str | None) -> list[str]:
    return ["--index-url", index] if index else []


def _wheel_tool(setup: Setup, name: str, action: str) -> list[str]:
    if _uses_uv(setup, name):
        return ["uv", "pip", action, "--python", setup.executable]
    return [setup.executable, "-m", "pip", action]


def _uses_uv(setup: Setup, name: str) -> bool:
    """A package that is not here gets the installer of torch, or else the maker of the environment."""
    if not setup.prefix:
        return False
    made_by_uv = bool(re.search(r"^uv *=", _text(Path(setup.prefix, "pyvenv.cfg")), re.M))
    if made_by_uv and "pip" not in setup.versions:
        return True
    installers = (_installed_by(setup, each) for each in (name, "torch"))
    return next((each == "uv" for each in installers if each in ("pip", "uv")), made_by_uv)


def _installed_by(setup: Setup, name: str) -> str:
    distribution = setup.distributions.get(name)
    return (distribution.read_text("INSTALLER") or "").strip() if distribution else ""


def _conda(setup: Setup, action: str, arguments: Sequence[str]) -> str:
    prefix = setup.prefix or ""
    used = re.findall(r"^# cmd: \S*?\b(micromamba|mamba|conda)\s", _text(Path(prefix, "conda-meta", "history")), re.M)
    return shlex.join([used[-1] if used else "conda", action, "-y", "-p", prefix, *arguments])


def _text(path: Path) -> str:
    try:
        return path.read_text("utf-8", "replace")
    except OSError:
        return ""
