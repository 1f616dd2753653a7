"""The object that a check's function is given."""

from __future__ import annotations

import importlib
import os
from pathlib import Path
from typing import Any, Callable, ContextManager, NoReturn

from ..report.model import Finding
from ._compare import dtype_name, precision_of, relative_error, wrong_result


class Skipped(BaseException):
    """Not an Exception, so that a check's own `except Exception` lets it through."""


class Run:
    """Where a check runs, its source of seeded data, and its only way to pass."""

    def __init__(
        self,
        device: str,
        rank: int,
        world_size: int,
        scratch: Path,
        importing: Callable[[], ContextManager[None]],
    ) -> None:
        self.device = device
        self.rank = rank
        self.world_size = world_size
        self.comparisons = 0
        self.details: dict[str, Any] = {}
        self.warnings: list[Finding] = []
        self._scratch = scratch
        self.importing = importing
        self._draws = 0

    @property
    def on_gpu(self) -> bool:
        return self.device != "cpu"

    @property
    def tmp_path(self) -> Path:
        """An empty folder that goes when the run ends."""
        self._scratch.mkdir(exist_ok=True)
        return self._scratch

    def load(self, module: str) -> Any:
        """Import a module under the longer deadline for imports."""
        with self.importing():
            return importlib.import_module(module)

    def randn(self, *shape: int, dtype: str = "float32") -> Any:
        """Normal float64 values on the CPU that `dtype` holds exactly. The nth draw is equal on all ranks."""
        import torch

        self._draws += 1
        generator = torch.Generator().manual_seed(self._draws)
        values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        if dtype == "float64":
            return values.double() / 3  # Fills the bits that float32 lacks.
        return values.to(getattr(torch, dtype)).double()

    def put(self, tensor: Any, dtype: str = "float32", requires_grad: bool = False) -> Any:
        """A copy of a tensor on the device under test."""
        import torch

        converted = tensor.detach().to(getattr(torch, dtype))
        return converted.to(self.device, copy=True).requires_grad_(requires_grad)

    def verify(self, actual: Any, reference: Any, what: str = "output", *, precision: str | None = None) -> None:
        """Fail unless `actual`, on the device under test, matches the float64 CPU `reference`.

        `precision` names the tolerance where it is not that of `actual`'s dtype.
        """
        if str(actual.device) != self.device:
            raise wrong_result(f"{what} is on {actual.device}, so it does not prove {self.device}")
        precision = precision or precision_of(actual)
        if precision == "float32" and self.on_gpu and _tf32_is_forced():
            precision = "tf32"
        error = relative_error(actual, reference, precision, what)
        self.comparisons += 1
        self.details.setdefault("dtype", dtype_name(actual))
        self.details.setdefault("shape", list(actual.shape))
        self.details["relative_error"] = max(error, self.details.get("relative_error", 0.0))

    def skip(self, reason: str, *, optional: bool = False) -> NoReturn:
        """`optional`: the skip stands even where the check's library is required."""
        if optional:
            self.details["optional"] = True
        raise Skipped(reason)


def _tf32_is_forced() -> bool:
    """NGC images set the first of these."""
    return "1" in (os.environ.get("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"), os.environ.get("NVIDIA_TF32_OVERRIDE"))
