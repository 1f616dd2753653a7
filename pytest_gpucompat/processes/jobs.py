"""What the engine is asked to run, and what it answers. Both the parent and the children use these."""

from __future__ import annotations

import json
import os
import sys
from dataclasses import dataclass, field, replace
from typing import Iterable

from ..model.findings import Finding
from ..model.reports import Measurement, finding_from_dict
from ..model.words import Outcome, Word

# A launcher's variables would make torch in a child think that it is a rank of that job.
_LAUNCHER_VARIABLES = frozenset(
    "RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE GROUP_RANK GROUP_WORLD_SIZE ROLE_RANK ROLE_WORLD_SIZE "
    "ROLE_NAME NODE_RANK MASTER_ADDR MASTER_PORT".split()
)
_NOT_FOR_CHILDREN = ("TORCHELASTIC_", "PYTEST_CURRENT_TEST", "PYTHONWARNINGS", "PYTHONINSPECT", "COV_CORE_")
# Imports get this many deadlines.
IMPORT_ALLOWANCE = 5
# And a wait for other checks to leave a device, which may span several of their imports.
WAITING_ALLOWANCE = 30


class Backend(Word):
    NCCL = "nccl"
    GLOO = "gloo"


class Failure(Word):
    """How a job failed."""

    ERROR = "error"
    CRASH = "crash"
    HANG = "hang"
    EXIT = "exit"


class Root(Word):
    """A failure that is not one job's own, and that every job which it stopped shares."""

    IMPORT = "import"
    START = "start"
    SPAWN = "spawn"
    CONTEXT = "context"
    RENDEZVOUS = "rendezvous"
    # A job failed that all the hosts of a torchrun job were running together.
    JOINT_RUN = "joint-run"
    # The job was given up because another one had hung.
    EARLIER_HANG = "earlier-hang"


@dataclass(frozen=True)
class Startup:
    """How a child starts. Jobs with equal startups share one import of torch."""

    environ: tuple[tuple[str, str], ...] = field(repr=False)
    path: tuple[str, ...]
    cwd: str
    preload: tuple[str, ...] = ()
    timeout: float = 120.0
    # Python statements to run after the imports, with `os` and `torch` bound: a remedy on trial.
    statements: tuple[str, ...] = ()
    # Makes an otherwise equal startup a fresh one.
    trial: int = 0

    @classmethod
    def like_this_process(cls, cwd: str, preload: Iterable[str], timeout: float) -> Startup:
        environ = tuple(sorted(child_environ(os.environ.items()).items()))
        return cls(environ, tuple(map(str, sys.path)), cwd, tuple(preload), timeout)


def child_environ(variables: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Return the variables that a check's process inherits."""
    environ = {}
    for name, value in variables:
        if name not in _LAUNCHER_VARIABLES and not name.startswith(_NOT_FOR_CHILDREN):
            environ[name] = value
    return environ


@dataclass(frozen=True)
class Join:
    """This process's place in a torchrun job."""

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

    startup: Startup
    module: str
    file: str
    function: str
    # JSON, which keeps the job hashable.
    params: str
    devices: tuple[str, ...]
    # Jobs of one group take turns in one process, until one of them fails.
    group: str
    # Set for spawned ranks.
    backend: Backend | None = None
    join: Join | None = None
    # It runs no kernel, so its device is not opened, and a failed preload does not stop it.
    audit: bool = False
    # Modules to import while the driver opens the GPU, if this is a worker's first job.
    imports: tuple[str, ...] = ()
    keeps_settings: bool = False
    gpu_memory: float = 0.0
    # Overrides the startup's deadline for the check itself.
    timeout: float | None = None
    # Such jobs start last, all at once, and with nothing beside them.
    burn: bool = False
    # It opens a context on every other GPU too.
    opens_all_gpus: bool = False

    @property
    def is_built_in(self) -> bool:
        return self.module.startswith("pytest_gpucompat.")

    @property
    def waits_for_a_context(self) -> bool:
        """Whether its worker has nothing to do until its device is open."""
        return not (self.audit or self.backend or self.imports)


@dataclass(frozen=True)
class EnvironChange:
    """What the imports did to one variable. None is unset."""

    before: str | None
    after: str | None
    # The chain of imports that set it, outermost first.
    by: tuple[str, ...] = ()

    @property
    def is_torchs_own(self) -> bool:
        return self.by[:1] == ("torch",)


@dataclass(frozen=True)
class StuckCall:
    """Where a process hangs: its main thread's Python frame, and the native one where that could be read."""

    file: str | None = None
    line: int = 0
    function: str | None = None
    library: str | None = None
    symbol: str | None = None
    # The entry of LD_PRELOAD that `library` is.
    preloaded: str | None = None

    @property
    def identity(self) -> tuple[object, ...]:
        """Equal for checks that are stuck for one reason. Many Python calls lead into one replaced function."""
        return (self.library, self.symbol) if self.preloaded else (self.file, self.line)

    def __str__(self) -> str:
        places = []
        if self.library:
            library = os.path.basename(self.library)
            places.append(f"{self.symbol} of {library}" if self.symbol else library)
        if self.file:
            places.append(f"{self.function} ({os.path.basename(self.file)}:{self.line})")
        return ", under ".join(places)


@dataclass(frozen=True)
class ProcessFacts:
    """What was seen of one child process, by itself or from outside. The diagnosis works from this.

    A field is None, or empty, where it is not known.
    """

    # The paths of its CUDA libraries.
    loaded: tuple[str, ...] = ()
    changes: dict[str, EnvironChange] = field(default_factory=dict)
    # By preload, the third-party packages that it imported.
    brought: dict[str, list[str]] = field(default_factory=dict)
    failed_import: str | None = None
    torch_kernel_ran: bool | None = None
    gpu_free_mib: int | None = None
    # After a hang, where each rank was.
    stuck: tuple[StuckCall, ...] = ()
    # What shows that the run's folder has no room left.
    disk_full: str | None = None

    def updated(self, newer: ProcessFacts) -> ProcessFacts:
        """Return these facts with all that `newer` knows in their place."""
        known = {name: value for name, value in vars(newer).items() if value not in (None, (), {})}
        return replace(self, **known)


@dataclass
class JobResult:
    """How one job ended."""

    # Passed, failed or skipped.
    status: Outcome
    message: str = ""
    failure: Failure | None = None
    traceback: str = ""
    seconds: float = 0.0
    details: dict[str, object] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    # A skip that stands even where the check's library is required.
    optional: bool = False
    measurements: dict[str, Measurement] = field(default_factory=dict)
    # For ranks that passed: by device, the warnings and details that are its own, as the JSON of a JobResult.
    by_device: dict[str, str] = field(default_factory=dict)
    # The rest is not for a check to fill in, and stays on this host.
    output: str = ""
    root: Root | None = None
    facts: ProcessFacts = field(default_factory=ProcessFacts)

    def to_json(self) -> str:
        """Return what the check said, for other ranks and hosts. Any object that JSON lacks becomes its text."""
        said = {name: value for name, value in vars(self).items() if name not in ("output", "root", "facts")}
        return json.dumps({**said, "findings": list(map(vars, self.findings))}, default=str)

    @classmethod
    def from_json(cls, text: str) -> JobResult:
        said = json.loads(text)
        said["status"] = Outcome(said["status"])
        said["failure"] = Failure(said["failure"]) if said["failure"] else None
        said["findings"] = list(map(finding_from_dict, said["findings"]))
        return cls(**said)

    def plain(self) -> JobResult:
        """Return a copy that is safe to pickle: a check's tensor in `details` would make the reader import torch."""
        return JobResult.from_json(self.to_json())

    @property
    def failed(self) -> bool:
        return self.status == Outcome.FAILED

    @property
    def raw_error(self) -> str:
        output = f"captured output:\n{self.output}" if self.output.strip() else ""
        return "\n".join(filter(None, [self.traceback.rstrip(), output.rstrip()]))
