"""The messages between the engine and its children.

A `local_rank` is a rank's place on this host, and 0 for a worker without ranks. A `job` is a position in the batch.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Sequence

from ..model.words import Word
from .channel import Channel
from .deadline import polling
from .jobs import Job, JobResult, ProcessFacts
from .scripts import Scripts

# How many ranks are spawned before the jobs are known. Distributed checks have two even on one GPU.
EARLY_RANK_COUNT = 2


class WorkerPhase(Word):
    """What a worker or a rank is doing. The phase sets its deadline, and says what to blame if it dies."""

    START = "start"
    SPAWN = "spawn"
    CONTEXT = "context"
    RENDEZVOUS = "rendezvous"
    IMPORT = "import"
    CHECK = "check"
    # For another check to leave the device.
    WAITING = "waiting"


# To a child.


@dataclass(frozen=True)
class ImportPlan:
    """What every child of one startup imports and runs first."""

    preload: tuple[str, ...]
    statements: tuple[str, ...]
    scripts: Scripts


@dataclass(frozen=True)
class Assignment:
    """A worker's jobs. It is the first message in the worker's channel, where its ranks find it too."""

    jobs: list[Job]
    # The worker is to spawn its ranks at once, without importing torch itself.
    head_start: bool

    @classmethod
    def of(cls, jobs: Sequence[Job], head_start: bool) -> Assignment:
        # The child has its environment already, and secrets in it should not reach the disk.
        startup = replace(jobs[0].startup, environ=())
        return cls([replace(job, startup=startup) for job in jobs], head_start)

    @classmethod
    def read(cls, channel: Channel) -> Assignment:
        """Return the channel's assignment. Early ranks wait for it here."""
        messages: list[object] = []
        for _ in polling():
            messages = channel.receive()
            if messages:
                break
        assignment = messages[0]
        assert isinstance(assignment, Assignment)
        return assignment


# From a fork server.


@dataclass(frozen=True)
class ImportStarted:
    module: str


@dataclass(frozen=True)
class ImportsEnded:
    can_fork: bool
    has_torch: bool
    facts: ProcessFacts
    failure: JobResult | None
    # Ranks that were spawned before these imports are as good as ranks that are spawned after them.
    head_start_is_valid: bool


# From a worker and its ranks.


@dataclass(frozen=True)
class WorkerStarted:
    pid: int


@dataclass(frozen=True)
class RankStarted:
    local_rank: int
    pid: int


@dataclass(frozen=True)
class PhaseStarted:
    phase: WorkerPhase
    local_rank: int
    pid: int | None = None
    job: int | None = None
    # How many bytes of output there were by then.
    output_size: int = 0


@dataclass(frozen=True)
class DeviceOpened:
    facts: ProcessFacts


@dataclass(frozen=True)
class JobProgressed:
    local_rank: int
    text: str


@dataclass(frozen=True)
class JobEnded:
    # None for a failure before the first job.
    job: int | None
    local_rank: int
    result: JobResult


@dataclass(frozen=True)
class RankExited:
    local_rank: int
    code: int


@dataclass(frozen=True)
class WorkerExited:
    code: int
