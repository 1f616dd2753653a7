"""Prove that a PyTorch GPU stack works before anyone trains on it.

PYTEST_DONT_REWRITE: there is no assert here, and looking for one would slow every pytest start.
"""

from __future__ import annotations

import atexit
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from typing import TYPE_CHECKING, Sequence

if TYPE_CHECKING:
    from .api import Blame, CheckFailed, Finding, Run, Severity, Stack, check
    from .matrix.facts import Matrix
    from .model.findings import ConditionError, DetectionError
    from .run.fixture_kernels import KernelResult
    from .run.verifying import verify_operators
    from .session.project_tests.ranks.marker import Rank
    from .verify.references import reference_for

__all__ = [
    "Blame",
    "CheckFailed",
    "ConditionError",
    "DetectionError",
    "Finding",
    "KernelResult",
    "Matrix",
    "Rank",
    "Run",
    "Severity",
    "Stack",
    "check",
    "reference_for",
    "verify_operators",
]
__version__ = "0.2.0"

# Every pytest start imports this package, so its names load on first use.
_HOMES = {
    "Blame": ".api",
    "CheckFailed": ".api",
    "ConditionError": ".model.findings",
    "DetectionError": ".model.findings",
    "Finding": ".api",
    "KernelResult": ".run.fixture_kernels",
    "Matrix": ".matrix.facts",
    "Rank": ".session.project_tests.ranks.marker",
    "Run": ".api",
    "Severity": ".api",
    "Stack": ".api",
    "check": ".api",
    "reference_for": ".verify.references",
    "verify_operators": ".run.verifying",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)


class _AheadOfPytest:
    """Finds this package's modules as Python does, so that the bytecode that pip made is used.

    pytest would compile each of them itself. Where it may not keep the result, that adds half a second to every run.
    """

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, path) if name.startswith("pytest_gpucompat.") else None


def _remove_finder() -> None:
    """Left in place, it keeps all of pytest alive far into Python's shutdown, which then takes a fifth longer."""
    if _AheadOfPytest in sys.meta_path:
        sys.meta_path.remove(_AheadOfPytest)


if "pytest" in sys.modules:
    sys.meta_path.insert(0, _AheadOfPytest)
    atexit.register(_remove_finder)
