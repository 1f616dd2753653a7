"""Prove that a PyTorch GPU stack works before anyone trains on it.

PYTEST_DONT_REWRITE: there is no assert here, and looking for one would slow every pytest start.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api.declaring import check
    from .api.run import Run
    from .matrix.facts import Matrix
    from .model.errors import CheckFailed, ConditionError, DetectionError
    from .suite.fixture_kernels import KernelResult

__all__ = ["CheckFailed", "ConditionError", "DetectionError", "KernelResult", "Matrix", "Run", "check"]
__version__ = "0.1.0"

# Every pytest start imports this package, so its names load on first use.
_HOMES = {
    "CheckFailed": ".model.errors",
    "ConditionError": ".model.errors",
    "DetectionError": ".model.errors",
    "KernelResult": ".suite.fixture_kernels",
    "Matrix": ".matrix.facts",
    "Run": ".api.run",
    "check": ".api.declaring",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
