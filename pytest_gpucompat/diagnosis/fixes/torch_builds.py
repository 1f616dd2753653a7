"""torch's official builds, and the nearest one that fits a machine."""

from __future__ import annotations

import functools
import sys
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Mapping, Sequence

from packaging.specifiers import SpecifierSet

from ...binaries.compatibility import Code, cuda_of_driver, first_cuda_if_newer
from ...matrix.versions import matches, release
from .setups import Setup

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

TABLE = Path(__file__).with_suffix(".toml")
COMPANIONS = ("torchvision", "torchaudio")
_INDEXES = "https://download.pytorch.org/whl/"
CPU_INDEX = _INDEXES + "cpu"


@dataclass(frozen=True)
class Build:
    """One official build of torch: a release, for one CUDA version."""

    # Of torch and of each companion.
    versions: Mapping[str, str]
    cuda: str
    architectures: tuple[str, ...]
    least_driver: int
    pythons: tuple[str, str]
    on_pypi: bool
    # The companions of which a later patch is as good.
    stable: tuple[str, ...]
    # Other builds are recognised where they are installed, and never advised.
    is_supported: bool = True

    @property
    def torch(self) -> tuple[int, ...]:
        return release(self.versions["torch"])

    @property
    def index(self) -> str | None:
        return None if self.on_pypi else self.own_index

    @property
    def own_index(self) -> str:
        return f"{_INDEXES}cu{self.cuda.replace('.', '')}"

    def pin(self, name: str) -> str:
        return f"{name}{self._comparison(name)}{self.versions[name]}"

    def goes_with(self, name: str, version: str) -> bool:
        return matches(version, self._comparison(name), self.versions[name])

    def _comparison(self, name: str) -> str:
        return "~=" if name in self.stable else "=="

    def runs_on(self, capability: str) -> bool:
        """Tell whether it has machine code for a GPU. NVIDIA's libraries do not follow torch's PTX to a newer one."""
        codes = (Code(release(sm)) for sm in self.architectures)
        has_code = any(code.runs_on(release(capability), cuda=self.cuda) for code in codes)
        return has_code and not first_cuda_if_newer(capability, self.cuda)

    def fits(self, setup: Setup) -> bool:
        first, last = self.pythons
        if setup.python and not (matches(setup.python, ">=", first) and matches(setup.python, "<=", last)):
            return False
        return all(map(self.runs_on, setup.capabilities)) and self.least_driver <= (setup.driver or self.least_driver)


def parse_builds(text: str) -> list[Build]:
    """Parse a table in the format of torch_builds.toml."""
    table = tomllib.loads(text)
    drivers = table["drivers"]
    found = []
    for entry in table["release"]:
        versions = {name: entry[name] for name in ("torch", *COMPANIONS)}
        stable = tuple(name for name, first in table["stable"].items() if release(entry[name]) >= release(first))
        for cuda, architectures in entry["cuda"].items():
            build = Build(
                versions=versions,
                cuda=cuda,
                architectures=tuple(architectures.split()),
                least_driver=drivers.get(cuda) or drivers[cuda.partition(".")[0]],
                pythons=tuple(entry["pythons"]),
                on_pypi=cuda == entry["pypi"],
                stable=stable,
                is_supported=cuda not in entry.get("unsupported", ()),
            )
            found.append(build)
    return found


@functools.lru_cache(maxsize=None)
def builds() -> list[Build]:
    return parse_builds(TABLE.read_text("utf-8"))


def releases_for(name: str, torch: tuple[int, ...]) -> list[str]:
    """Return the requirements that install a package's release for a release of torch, or none if that is unknown."""
    table = tomllib.loads(TABLE.with_name("releases.toml").read_text("utf-8"))
    version = ".".join(map(str, torch))
    for wanted, requirements in table.get(name, {}).items():
        if torch and version in SpecifierSet(wanted):
            return requirements.split()
    return []


def first_for_common_cuda(fitting: Sequence[Build]) -> Build:
    """Return the first build on the index with most releases, within the oldest major CUDA, which asks least."""
    oldest = [build for build in fitting if release(build.cuda)[0] == release(fitting[0].cuda)[0]]
    releases = Counter(build.cuda for build in oldest)
    return max(oldest, key=lambda build: releases[build.cuda])


def same_release(setup: Setup) -> list[Build]:
    """Return the builds of the installed release. There are none for a newer torch, a nightly or a vendor's."""
    return [build for build in builds() if build.torch == setup.official_torch]


def installed_build(setup: Setup) -> Build | None:
    """Return the build that is installed. A log that shows a bare version and no CUDA shows PyPI's."""
    if setup.cpu_torch:
        return None
    for build in same_release(setup):
        if build.cuda == setup.cuda or (build.on_pypi and not setup.cuda):
            return build
    return None


def nearest_build(setup: Setup) -> Build | None:
    """Return the build that fits and is closest to the installed one, or None if none fits or too little is known."""
    present = installed_build(setup)
    if present and setup.driver and not setup.capabilities:
        # The GPU may be any that the present build serves and that this driver knows.
        driver_cuda = cuda_of_driver(str(setup.driver))
        known = [sm for sm in present.architectures if not first_cuda_if_newer(sm, driver_cuda)]
        setup = replace(setup, capabilities=tuple(known))
    if not (setup.capabilities and same_release(setup)):
        return None
    torch = same_release(setup)[0].torch
    series = sorted({build.torch[:2] for build in builds()})

    def distance(build: Build) -> tuple[tuple[int, ...], bool, bool, int, tuple[int, ...]]:
        steps = series.index(build.torch[:2]) - series.index(torch[:2])
        # An unknown driver is most likely to run the CUDA that was chosen for it.
        risks_the_driver = bool(not setup.driver and present and build.least_driver > present.least_driver)
        nearest_release = (abs(steps), steps < 0, build.torch != torch, -build.torch[2])
        # Within one major CUDA, the oldest asks least of the driver's compiler.
        return nearest_release, risks_the_driver, not build.on_pypi, -build.least_driver, release(build.cuda)

    return min((build for build in builds() if build.is_supported and build.fits(setup)), key=distance, default=None)
