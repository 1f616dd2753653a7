"""What a check is written with. `pytest_gpucompat` exports the same names, and docs/own-checks.md describes them."""

from ..model.findings import CheckFailed, Finding
from ..model.words import Blame, Severity
from .declaring import Stack, check
from .run import Run

__all__ = ["Blame", "CheckFailed", "Finding", "Run", "Severity", "Stack", "check"]
