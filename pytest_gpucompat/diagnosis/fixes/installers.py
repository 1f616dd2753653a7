"""Command lines for pip, uv and conda, by who installed a package. Every word is quoted here.

An installer fetches and builds all that it needs before it changes anything, so one `install` is safe by itself.
Packages are removed only by `swap` and `conda_swap`, which fetch the replacement first.
"""

from __future__ import annotations

import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Iterable, Mapping, Sequence

from ...matrix.requirements import normalise
from .setups import Setup

_CONDA_NAMES = {"torch": "pytorch"}
# The shell's variable for the temporary folder that holds a replacement until it is installed.
_FOLDER = "new_wheels"


class ShellWord(str):
    """A word that the shell has to expand, and so is printed as it is."""


@dataclass(frozen=True)
class CondaPackage:
    name: str
    version: str
    build: str
    # Empty for conda's default channels.
    channel: str


def as_one_command(steps: Sequence[str]) -> list[str]:
    """Join steps so that the shell stops at the first that fails, even when all lines are pasted at once."""
    return [" &&\n".join(steps)] if steps else []


def conda_package(setup: Setup, name: str) -> CondaPackage | None:
    """Return conda's record of a package, unless pip or uv has since put its own in that place."""
    if not setup.prefix or name not in setup.distributions or _installed_by(setup, name) in ("pip", "uv"):
        return None
    for record in Path(setup.prefix, "conda-meta").glob("*-*-*.json"):
        conda_name, version, build = record.stem.rsplit("-", 2)
        if normalise(conda_name) == _CONDA_NAMES.get(name, name):
            return CondaPackage(conda_name, version, build, _channel_in(_text(record)))
    return None


def _channel_in(record: str) -> str:
    """Return the channel that a package came from. conda 24.11 and later no longer add it by themselves."""
    channel = re.search(r'"channel": *"(?:https://conda\.anaconda\.org/)?([\w-]+)(?:/(?:linux-\w+|noarch))?/?"', record)
    if channel and channel[1] != "defaults":
        return channel[1]
    return "conda-forge" if "conda-forge" in record else ""


def conda_install(setup: Setup, package: CondaPackage, constraint: str, again: bool = False) -> str:
    options = ["-c", package.channel] if package.channel else []
    options += ["-c", "nvidia"] if package.channel == "pytorch" else []
    options += ["--force-reinstall"] if again else []
    return _conda(setup, "install", [*options, package.name + constraint])


def conda_swap(setup: Setup, removed: Sequence[str], package: CondaPackage) -> list[str]:
    """Download a conda package again, remove the `removed`, and put that package back."""
    put_back = conda_install(setup, package, f"={package.version}={package.build}", again=True)
    return [f"{put_back} --download-only", *_uninstall(setup, removed), put_back]


def install(setup: Setup, name: str, requirements: Sequence[str], index: str | None = None) -> str:
    """Install requirements with their dependencies, using the installer of the package `name`."""
    return _join([*_wheel_tool(setup, name, "install"), *requirements, *_index(index)])


def upgrade(setup: Setup, names: Sequence[str], held: Sequence[str]) -> str:
    """Upgrade these packages, and others only where they must be. uv's own --upgrade would upgrade all."""
    options = [f"--upgrade-package={name}" for name in names] if _uses_uv(setup, names[0]) else ["--upgrade"]
    return install(setup, names[0], [*options, *names, *held])


def reinstall(setup: Setup, name: str, requirements: Sequence[str], index: str | None = None) -> str:
    """Install only these requirements again, and not from the cache, which may hold the faulty files."""
    uv = _uses_uv(setup, name)
    afresh = ["--reinstall", "--no-deps", "--no-cache"] if uv else ["--force-reinstall", "--no-deps", "--no-cache-dir"]
    return install(setup, name, [*afresh, *requirements], index)


def compile_again(setup: Setup, name: str, source: Sequence[str], variables: Mapping[str, str]) -> str:
    """Build a package from source without isolation, so that it is built against the installed torch."""
    assignments = [f"{variable}={shlex.quote(value)}" for variable, value in variables.items()]
    return " ".join([*assignments, reinstall(setup, name, ["--no-build-isolation", *source])])


def ask_for_version(setup: Setup, name: str) -> tuple[str, ShellWord]:
    """Return a step that reads the installed version of a package, and a requirement for that version."""
    code = f'from importlib.metadata import version; print(version("{name}").split("+")[0])'
    return f"old_version=$({_join([setup.executable, '-c', code])})", ShellWord(f'"{name}==$old_version"')


def swap(
    setup: Setup,
    name: str,
    removed: Sequence[str],
    requirements: Sequence[str],
    index: str | None = None,
    alone: bool = False,
) -> list[str]:
    """Fetch the requirements, remove the `removed`, and install what was fetched.

    `alone` leaves their dependencies as they are, and passes over the cache, as `reinstall` does.
    """
    if not removed:
        command = reinstall if alone else install
        return [command(setup, name, requirements, index)]
    folder = ShellWord(f'"${_FOLDER}"')
    if _uses_uv(setup, name):
        # uv has no command that only downloads. An install into a spare folder fills a cache for the real one.
        cache = ["--cache-dir", ShellWord(f'"${_FOLDER}/cache"')]
        spare = ["--target", ShellWord(f'"${_FOLDER}/trial"')]
        only_these = ["--reinstall", "--no-deps"] if alone else []
        fetch = install(setup, name, [*cache, *spare, *only_these, *requirements], index)
        put = install(setup, name, [*cache, "--link-mode=copy", *only_these, *requirements], index)
    else:
        # Unlike `pip download`, this also builds what comes as source, which may fail or need the index.
        pip_wheel = [*_wheel_tool(setup, name, "wheel"), "--prefer-binary", "--wheel-dir", folder]
        only_these = ["--no-deps", "--no-cache-dir"] if alone else []
        fetch = _join([*pip_wheel, *only_these, *requirements, *_index(index)])
        only_these = ["--force-reinstall", "--no-deps"] if alone else []
        put = install(setup, name, ["--no-index", "--find-links", folder, *only_these, *requirements])
    return [f"{_FOLDER}=$(mktemp -d)", fetch, *_uninstall(setup, removed), put, f"rm -r {folder}"]


def _uninstall(setup: Setup, names: Iterable[str]) -> list[str]:
    owners = {name: conda_package(setup, name) for name in names}
    condas = [package.name for package in owners.values() if package]
    wheels = [name for name, package in owners.items() if not package]
    commands = [_conda(setup, "remove", ["--force", *condas])] if condas else []
    if wheels:
        unasked = [] if _uses_uv(setup, wheels[0]) else ["-y"]
        commands.append(shlex.join([*_wheel_tool(setup, wheels[0], "uninstall"), *unasked, *wheels]))
    return commands


def _join(words: Iterable[str]) -> str:
    return " ".join(word if isinstance(word, ShellWord) else shlex.quote(word) for word in words)


def _index(index: str | None) -> list[str]:
    return ["--index-url", index] if index else []


def _wheel_tool(setup: Setup, name: str, action: str) -> list[str]:
    if _uses_uv(setup, name):
        return ["uv", "pip", action, "--python", setup.executable]
    return [setup.executable, "-m", "pip", action]


def _uses_uv(setup: Setup, name: str) -> bool:
    """Tell whether uv manages a package. For one that is not here, go by torch, or else by the environment."""
    if not setup.prefix:
        return False
    made_by_uv = bool(re.search(r"^uv *=", _text(Path(setup.prefix, "pyvenv.cfg")), re.M))
    if made_by_uv and "pip" not in setup.versions:
        return True
    for package in (name, "torch"):
        installer = _installed_by(setup, package)
        if installer in ("pip", "uv"):
            return installer == "uv"
    return made_by_uv


def _installed_by(setup: Setup, name: str) -> str:
    distribution = setup.distributions.get(name)
    return (distribution.read_text("INSTALLER") or "").strip() if distribution else ""


def _conda(setup: Setup, action: str, arguments: Sequence[str]) -> str:
    """Return a command line for the conda, mamba or micromamba that last changed the environment."""
    prefix = setup.prefix or ""
    used = re.findall(r"^# cmd: \S*?\b(micromamba|mamba|conda)\s", _text(Path(prefix, "conda-meta", "history")), re.M)
    return shlex.join([used[-1] if used else "conda", action, "-y", "-p", prefix, *arguments])


def _text(path: Path) -> str:
    try:
        return path.read_text("utf-8", "replace")
    except OSError:
        return ""
