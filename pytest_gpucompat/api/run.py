"""The object that a check's function is given."""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import pickle
import shlex
import shutil
import threading
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, ContextManager, Iterator, Mapping, NoReturn

from ..matrix.versions import release
from ..model.findings import CheckFailed, Finding
from ..model.words import Blame, Confidence, Severity
from .comparing import as_tensor, dtype_name, forced_precision, precision_of, relative_error, wrong_result
from .measuring import Alone, Measuring

if TYPE_CHECKING:
    from torch import Tensor

# The details of a report row that the plugin itself writes and reads.
_RESERVED_DETAILS = ("backend", "facts", "loaded", "optional", "ranks", "relative_error", "same_as")
# By environment variable: the compilers that torch and Triton look for where it is not set.
_USUAL_COMPILERS = {"CC": ("gcc", "clang"), "CXX": ("g++", "c++")}
# By library: the function in torch.backends.cuda that chooses it.
_LIBRARY_SWITCHES = {
    "cublas": "preferred_blas_library",
    "cublaslt": "preferred_blas_library",
    "cusolver": "preferred_linalg_library",
}
# By module. One for the process, like `sys.modules`.
_errors_of_imports_ahead: dict[str, BaseException] = {}


def import_ahead(module: str) -> None:
    """Import a module before a check needs it. If that fails, the check's `Run.load` raises the error."""
    try:
        importlib.import_module(module)
    except BaseException as error:
        _errors_of_imports_ahead[module] = error


class Skipped(BaseException):
    """Raised by `Run.skip`. It is not an Exception, so that a check's own `except Exception` lets it through."""


class Run(Measuring):
    """Tells a check where it runs, gives it seeded data, and verifies its results, which is its only way to pass.

    One is made for each call of a check's function. When the function has ended, its caller reads `comparisons`,
    `details`, `measurements`, `warnings` and `failed_comparison` to make the check's row.
    """

    def __init__(
        self,
        device: str,
        rank: int,
        world_size: int,
        scratch: Path,
        importing: Callable[[], ContextManager[None]],
        alone: Alone | None = None,
        progress: Callable[[str], None] | None = None,
    ) -> None:
        super().__init__(alone, progress)
        self.device = device
        self.rank = rank
        self.world_size = world_size
        self.comparisons = 0
        self.details: dict[str, Any] = {}
        self.warnings: list[Finding] = []
        self._scratch = scratch
        self._importing = importing
        self._draws = 0
        self._process = os.getpid()
        self._comparing = threading.Lock()
        self._failure: BaseException | None = None
        # A forked child shares no memory with the process that reports.
        self._failure_in_fork = scratch.with_name(f"{scratch.name}-failure")

    @property
    def on_gpu(self) -> bool:
        """Whether the device under test is a GPU."""
        return self.device != "cpu"

    @property
    def tmp_path(self) -> Path:
        """An empty folder that is removed when the run ends."""
        self._scratch.mkdir(exist_ok=True)
        return self._scratch

    @property
    def torch_version(self) -> tuple[int, ...]:
        """The leading numbers of the imported torch's version, such as (2, 5, 1)."""
        import torch

        return release(torch.__version__)

    def long_deadline(self) -> ContextManager[None]:
        """Return a block that gets the longer deadline for imports, and whose time is not counted as the check's."""
        return self._importing()

    def load(self, module: str) -> Any:
        """Import a module under the longer deadline for imports."""
        # A second try would fail on what the first one left behind, and hide the cause.
        if module in _errors_of_imports_ahead:
            raise _errors_of_imports_ahead.pop(module)
        with self.long_deadline():
            return importlib.import_module(module)

    def compiler(self, variable: str) -> list[str]:
        """Return the compiler command in "CC" or "CXX", or else the usual one on PATH.

        Skips the check where there is none, and fails it if the variable names a program that does not exist.
        """
        if variable not in _USUAL_COMPILERS:
            raise ValueError(f'compiler() takes "CC" or "CXX", not {variable!r}')
        command = shlex.split(os.environ.get(variable, ""))
        if command:
            if not shutil.which(command[0]):
                problem = f"{variable} names {command[0]}, which does not exist"
                fix = f"Unset {variable}, or point it at a compiler."
                self.fail(problem, cause="toolchain", blame=Blame.IMAGE, culprit=variable, fix=fix)
            return command
        usual = _USUAL_COMPILERS[variable]
        for name in usual:
            if shutil.which(name):
                return [name]
        self.skip(f"needs a compiler, found no {' or '.join(usual)} on PATH and no {variable}")

    def autocast(self, dtype: str) -> ContextManager[object]:
        """Return a block in mixed precision. Skips the check where this torch has none for the device and dtype."""
        import torch

        if dtype == "float32":
            return torch.enable_grad()
        if dtype == "bfloat16":
            major, minor = 1, 10
        elif self.on_gpu:
            major, minor = 1, 6
        else:
            major, minor = 2, 2
        if self.torch_version < (major, minor):
            where = "GPU" if self.on_gpu else "CPU"
            self.skip(f"needs torch>={major}.{minor} for {dtype} autocast on the {where}, found {torch.__version__}")
        if not hasattr(torch, "autocast"):
            return torch.cuda.amp.autocast()
        return torch.autocast(self.device.partition(":")[0], getattr(torch, dtype))

    @contextlib.contextmanager
    def prefer(self, library: str) -> Iterator[None]:
        """Make torch prefer a CUDA library within a block. Does nothing on the CPU, or if torch offers no choice."""
        import torch

        if library not in _LIBRARY_SWITCHES:
            raise ValueError(f"prefer() takes one of {', '.join(_LIBRARY_SWITCHES)}, not {library!r}")
        switch = getattr(torch.backends.cuda, _LIBRARY_SWITCHES[library], None)
        if not self.on_gpu or switch is None:
            yield
            return
        before = switch()
        switch(library)
        try:
            yield
        finally:
            switch(before)

    def randn(self, *shape: int, dtype: str = "float32") -> Tensor:
        """Draw normal float64 values on the CPU that `dtype` holds exactly. The nth draw is equal on all ranks."""
        import torch

        self._draws += 1
        generator = torch.Generator().manual_seed(self._draws)
        values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        if dtype == "float64":
            return values.double() / 3  # Fills the bits that float32 lacks.
        return values.to(getattr(torch, dtype)).double()

    def invertible(self, *shape: int) -> Tensor:
        """Draw well-conditioned float64 matrices on the CPU, with rows out of order so that a solver must pivot."""
        import torch

        if len(shape) < 2 or shape[-1] != shape[-2]:
            raise ValueError(f"invertible() takes a shape (..., n, n), not {shape!r}")
        size = shape[-1]
        identity = torch.eye(size, dtype=torch.float64)
        noise = self.randn(*shape).clamp(-2.5, 2.5) / size**0.5
        return (noise + 5 * identity).roll(1, dims=-2)

    def put(self, tensor: object, dtype: str = "float32", requires_grad: bool = False) -> Tensor:
        """Copy a tensor, array or list to the device under test."""
        import torch

        converted = as_tensor(tensor).detach().to(getattr(torch, dtype))
        return converted.to(self.device, copy=True).requires_grad_(requires_grad)

    def verify(self, actual: Tensor, reference: object, what: str = "output", *, precision: str | None = None) -> None:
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

    def verify_with_gradients(
        self,
        operator: Callable[..., Tensor],
        inputs: Mapping[str, Tensor],
        dtype: str = "float32",
        reference: Callable[..., Tensor] | None = None,
    ) -> None:
        """Verify an operator's output and gradients against `reference`, or against itself, in float64 on the CPU."""
        exact = [tensor.clone().requires_grad_() for tensor in inputs.values()]
        expected = (reference or operator)(*exact)
        slopes = self.randn(*expected.shape, dtype=dtype)
        # A loss, because backward(slopes) imports sympy.
        (expected * slopes).sum().backward()

        placed = [self.put(tensor, dtype, requires_grad=True) for tensor in inputs.values()]
        output = operator(*placed)
        self.expect_dtype(output, dtype)
        self.verify(output, expected)
        (output * self.put(slopes, dtype)).sum().backward()
        for name, actual, wanted in zip(inputs, placed, exact):
            self.verify(actual.grad, wanted.grad, f"gradient of {name}")

    def expect_dtype(self, tensor: Tensor, dtype: str) -> None:
        """Fail on another dtype. Autocast that does nothing gives float32, which would pass every comparison."""
        if dtype_name(tensor) != dtype:
            self.fail(f"the output is {dtype_name(tensor)}, so the {dtype} kernel did not run")

    def fail(
        self,
        message: str,
        *,
        cause: str = "wrong-result",
        blame: Blame | None = None,
        culprit: str | None = None,
        fix: str | None = None,
    ) -> NoReturn:
        """Raise CheckFailed with one finding, whose evidence is the message."""
        raise CheckFailed(message, [Finding(cause, blame=blame, culprit=culprit, evidence=[message], fix=fix)])

    def skip(self, reason: str, *, optional: bool = False) -> NoReturn:
        """Skip the check. With `optional`, it is skipped even where its library is required."""
        if optional:
            self.details["optional"] = True
        raise Skipped(reason)

    def warn(self, finding: Finding) -> None:
        """Report a finding as a warning, which does not fail the check."""
        if not isinstance(finding, Finding) or isinstance(finding.evidence, str):
            raise TypeError(f"warn() takes a Finding whose evidence is a list of lines, not {finding!r}")
        warning = replace(
            finding,
            severity=Severity.WARNING,
            confidence=Confidence(finding.confidence),
            blame=Blame(finding.blame) if finding.blame else None,
            evidence=[str(line) for line in finding.evidence],
        )
        self.warnings.append(warning)

    def record(self, **details: object) -> None:
        """Add values that JSON can hold to the details of the check's row in the report."""
        for name in details:
            if name in _RESERVED_DETAILS:
                raise ValueError(f"record(): the report has a detail {name!r} of its own; choose another name")
        self.details.update(json.loads(json.dumps(details, allow_nan=False)))

    def failed_comparison(self) -> BaseException | None:
        """Return the first failure of `verify`, after waiting for any thread that is in the middle of one."""
        with self._comparing:
            if self._failure is None and self._failure_in_fork.exists():
                self._failure = pickle.loads(self._failure_in_fork.read_bytes())
            return self._failure

    def _verify_in_fork(self, actual: Tensor, reference: object, what: str, precision: str | None) -> None:
        """Compare in a forked child, and leave any failure in a file for the parent to find."""
        try:
            self._compare(actual, reference, what, precision)
        except Exception as error:
            failure = CheckFailed(f"in a forked child: {error}", getattr(error, "findings", ()))
            draft = self._failure_in_fork.with_suffix(f".{os.getpid()}")
            draft.write_bytes(pickle.dumps(failure))
            draft.replace(self._failure_in_fork)
            raise

    def _compare(self, actual: Tensor, reference: object, what: str, precision: str | None) -> None:
        import torch

        if not isinstance(actual, torch.Tensor):
            raise TypeError(f"{what} must be a tensor on {self.device}, not {type(actual).__name__}")
        if str(actual.device) != self.device:
            raise wrong_result(f"{what} is on {actual.device}, so it does not prove {self.device}")
        precision = precision or precision_of(actual)
        if self.on_gpu:
            precision = forced_precision(precision)
        error = relative_error(actual, as_tensor(reference), precision, what)
        self.comparisons += 1
        self.details.setdefault("dtype", dtype_name(actual))
        self.details.setdefault("shape", list(actual.shape))
        self.details["relative_error"] = max(error, self.details.get("relative_error", 0.0))
