"""The object that a check's function is given."""

from __future__ import annotations

import importlib
import os
import pickle
import threading
from pathlib import Path
from typing import Any, Callable, ContextManager, NoReturn

from ..model.errors import CheckFailed
from ..model.findings import Finding
from .comparing import as_tensor, dtype_name, precision_of, relative_error, wrong_result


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
        self._process = os.getpid()
        self._comparing = threading.Lock()
        self._failure: BaseException | None = None
        # A forked child shares no memory with the process that reports.
        self._failure_in_fork = scratch.with_name(f"{scratch.name}-failure")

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
        """A copy of a tensor, array or list on the device under test."""
        import torch

        converted = as_tensor(tensor).detach().to(getattr(torch, dtype))
        return converted.to(self.device, copy=True).requires_grad_(requires_grad)

    def verify(self, actual: Any, reference: Any, what: str = "output", *, precision: str | None = None) -> None:
        """Fail unless `actual`, on the device under test, matches the float64 CPU `reference`.

        `precision` names the tolerance where it is not that of `actual`'s dtype. A failure is final: the check
        fails even if it catches the exception.
        """
        if os.getpid() != self._process:
            self._verify_in_fork(actual, reference, what, precision)
            return
        with self._comparing:
            try:
                self._compare(actual, reference, what, precision)
            except BaseException as error:
                self._failure = self._failure or error
                raise

    def failed_comparison(self) -> BaseException | None:
        """The first failure of `verify`, once no thread is in the middle of one."""
        with self._comparing:
            if self._failure is None and self._failure_in_fork.exists():
                self._failure = pickle.loads(self._failure_in_fork.read_bytes())
            return self._failure

    def _verify_in_fork(self, actual: Any, reference: Any, what: str, precision: str | None) -> None:
        try:
            self._compare(actual, reference, what, precision)
        except Exception as error:
            failure = CheckFailed(f"in a forked child: {error}", getattr(error, "findings", ()))
            draft = self._failure_in_fork.with_suffix(f".{os.getpid()}")
            draft.write_bytes(pickle.dumps(failure))
            draft.replace(self._failure_in_fork)
            raise

    def _compare(self, actual: Any, reference: Any, what: str, precision: str | None) -> None:
        import torch

        if not isinstance(actual, torch.Tensor):
            raise TypeError(f"{what} must be a tensor on {self.device}, not {type(actual).__name__}")
        if str(actual.device) != self.device:
            raise wrong_result(f"{what} is on {actual.device}, so it does not prove {self.device}")
        precision = precision or precision_of(actual)
        if precision == "float32" and self.on_gpu and _tf32_is_forced():
            precision = "tf32"
        error = relative_error(actual, as_tensor(reference), precision, what)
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
