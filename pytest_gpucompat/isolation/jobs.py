"""What the engine is asked to run, and what it answers."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass, field
from typing import Any, Iterable

# A launcher's variables would make torch in a child think that it is a rank of that job.
_LAUNCHER_VARIABLES = frozenset(
    "RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE GROUP_RANK GROUP_WORLD_SIZE ROLE_RANK ROLE_WORLD_SIZE "
    "ROLE_NAME NODE_RANK MASTER_ADDR MASTER_PORT".split()
)
_NOT_FOR_CHILDREN = ("TORCHELASTIC_", "PYTEST_CURRENT_TEST", "PYTHONWARNINGS", "PYTHONINSPECT", "COV_CORE_")
IMPORT_ALLOWANCE = 5


@dataclass(frozen=True)
class Boot:
    """How a child starts. Jobs with equal boots share one import of torch."""

    environ: tuple[tuple[str, str], ...] = field(repr=False)
    path: tuple[str, ...]
    cwd: str
    preload: tuple[str, ...] = ()
    timeout: float = 120.0
    # Python statements to run after the imports, with `os` and `torch` bound: a remedy on trial.
    statements: tuple[str, ...] = ()
    # Makes an otherwise equal boot a fresh one.
    trial: int = 0

    @classmethod
    def like_this_process(cls, cwd: str, preload: Iterable[str], timeout: float) -> Boot:
        environ = tuple(sorted(child_environ(os.environ.items()).items()))
        return cls(environ, tuple(map(str, sys.path)), cwd, tuple(preload), timeout)


def startup_environ() -> dict[str, str]:
    """The environment before any conftest ran, which the kernel keeps apart from later changes."""
    with open("/proc/self/environ", "rb") as stream:
        pairs = [os.fsdecode(entry).partition("=") for entry in stream.read().split(b"\0") if entry]
    return child_environ((name, value) for name, _, value in pairs)


def child_environ(variables: Iterable[tuple[str, str]]) -> dict[str, str]:
    return {
        name: value
        for name, value in variables
        if name not in _LAUNCHER_VARIABLES and not name.startswith(_NOT_FOR_CHILDREN)
    }


@dataclass(frozen=True)
class Join:
    """This pytest process's place in a torchrun job."""

    address: str
    port: int
    member: int
    members: int
    local_member: int
    local_members: int
    hosts_store: bool
    key: str


@dataclass(frozen=True)
class Job:
    """One call of a check's function: in one process, or in one spawned rank for each device."""

    boot: Boot
    module: str
    file: str
    function: str
    # JSON, which keeps the job hashable.
    params: str
    devices: tuple[str, ...]
    group: str
    # Set for spawned ranks.
    backend: str | None = None
    join: Join | None = None
    audit: bool = False
    gpu_memory: float = 0.0
    # Overrides the boot's deadline for the check itself.
    timeout: float | None = None


@dataclass
class JobResult:
    status: str  # passed, failed or skipped
    message: str = ""
    # How it failed: error, crash, hang or exit.
    failure: str | None = None
    traceback: str = ""
    output: str = ""
    # Names a failure before any check began, which every job that it stopped shares.
    root: str | None = None
    seconds: float = 0.0
    details: dict[str, Any] = field(default_factory=dict)
    findings: list[dict[str, Any]] = field(default_factory=list)
    # What the process saw: loaded libraries, free memory, what the imports did.
    facts: dict[str, Any] = field(default_factory=dict)

    @property
    def raw_error(self) -> str:
        output = f"captured output:\n{self.output}" if self.output.strip() else ""
        return "\n".join(filter(None, [self.traceback.rstrip(), output.rstrip()]))
