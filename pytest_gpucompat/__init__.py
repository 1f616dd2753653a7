"""Prove that a PyTorch GPU stack works before anyone trains on it.

PYTEST_DONT_REWRITE: there is no assert here, and looking for one would slow every pytest start.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .checks._run import Run
    from .errors import CheckFailed, ConditionError, DetectionError
    from .matrix.facts import Matrix
    from .registry import check
    from .suite.kernels import KernelResult

__all__ = ["CheckFailed", "ConditionError", "DetectionError", "KernelResult", "Matrix", "Run", "check"]
__version__ = "0.1.0"

# Every pytest start imports this package, so its names load on first use.
_HOMES = {
    "CheckFailed": ".errors",
    "ConditionError": ".errors",
    "DetectionError": ".errors",
    "KernelResult": ".suite.kernels",
    "Matrix": ".matrix.facts",
    "Run": ".checks._run",
    "check": ".registry",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
