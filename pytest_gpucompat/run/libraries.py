"""Which libraries a run cares about, so that their on-demand checks run at any level."""

from __future__ import annotations

from typing import Iterable

from ..matrix.conditions import Condition
from ..matrix.facts import Matrix
from ..matrix.known_libraries import known_library, library_behind
from ..matrix.requirements import normalise, without_build
from ..model.words import DeviceKind, Kind
from .plan import Case


def library_key(name: str, matrix: Matrix) -> str:
    """Return one key for all names of a library: its import name if it is known, else its distribution's."""
    known = library_behind(name)
    if known:
        return known.import_name
    installed = matrix.library(name)
    return installed.name if installed else normalise(name)


def libraries_in(conditions: Iterable[Condition], matrix: Matrix) -> set[str]:
    """Return the keys of the libraries that these conditions need."""
    keys = set()
    for condition in conditions:
        if condition.is_library and not condition.negated:
            keys.add(library_key(condition.name, matrix))
    return keys


class WantedLibraries:
    """The libraries that the user has required or preloaded, and those that are installed."""

    def __init__(
        self, matrix: Matrix, cases: Iterable[Case], required: Iterable[Condition], preloaded: Iterable[str]
    ) -> None:
        """`cases`: those of all levels. `preloaded`: names of modules."""
        self._matrix = matrix
        # By key. The family `import` has found each installed library already, and requires its distribution.
        self._distributions: dict[str, str] = {}
        for case in cases:
            if case.name.startswith("import-") and case.conditions:
                distribution = case.conditions[0].name
                self._distributions[library_key(distribution, matrix)] = distribution
        self._asked_for = libraries_in(required, matrix)
        for module in preloaded:
            parts = module.split(".")
            self._asked_for.add(library_key(parts[0], matrix))
            self._asked_for.add(library_key(".".join(parts[:2]), matrix))  # Such as nvidia.dali.

    def includes(self, case: Case) -> bool:
        """Tell whether an on-demand case runs, although the user has not named it and the level is `quick`."""
        for library in self.installed_for(case):
            if library in self._asked_for or self._is_free_to_check(case, library):
                return True
        return False

    def runs_with_another_build(self, case: Case) -> bool:
        """Tell whether some build of its library would make this case run unasked, so that a baseline can have it."""
        if not _is_gpu_kernel(case):
            return False
        for key in libraries_in(case.conditions, self._matrix):
            known = library_behind(key)
            if known and known.quick_builds:
                return True
        return False

    def installed_for(self, case: Case) -> set[str]:
        """Return the keys of the libraries that the case needs and that are installed."""
        installed = set()
        for key in libraries_in(case.conditions, self._matrix):
            if key in self._distributions or (not library_behind(key) and self._matrix.library(key)):
                installed.add(key)
        return installed

    def _is_free_to_check(self, case: Case, library: str) -> bool:
        """On a GPU, cores stand idle while the ranks import, so a quick check adds no time."""
        distribution = self._distributions.get(library, library)
        known = known_library(distribution)
        is_quick = known is not None and without_build(distribution) in known.quick_builds
        return is_quick and _is_gpu_kernel(case)


def _is_gpu_kernel(case: Case) -> bool:
    return case.device == DeviceKind.CUDA and case.kind == Kind.KERNEL
