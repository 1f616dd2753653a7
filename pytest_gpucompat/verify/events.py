"""What a watched process reports. An event is pickled, so it holds only plain values and this package's classes."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..model.words import Confidence, Severity
from ..processes.jobs import EnvironChange, ProcessFacts
from .records.calls import CallRecord

WRONG_RESULT = "wrong-result"

# Why work that does not pass through torch's dispatcher was not verified
CAPTURED = "captured in a CUDA graph"
COMPILED = "compiled"
BYPASSES = "bypasses the dispatcher"
TRITON = f"a Triton kernel, which {BYPASSES}"
CTYPES = f"called through ctypes, which {BYPASSES}"
EXTENSION = f"an extension's function, which {BYPASSES}"


@dataclass(frozen=True)
class Repro:
    """The text of a script that shows a fault."""

    script: str
    # The file with the program's own inputs, if they were asked for
    tensors: str | None = None


@dataclass(frozen=True)
class Fault:
    """A failure or a warning that an instrument has found. It becomes a finding of its device's row."""

    # One line, such as "aten.mm gave a wrong result"
    reason: str
    # An id in model/causes, whose blame the finding takes, and whose fix too unless one is given here
    cause: str
    culprit: str | None = None
    # It follows the lines that describe `call`.
    evidence: tuple[str, ...] = ()
    fix: str | None = None
    fix_verified: bool = False
    severity: Severity = Severity.ERROR
    confidence: Confidence = Confidence.CERTAIN
    call: CallRecord | None = None
    repro: Repro | None = None
    # Whether it happened again when the call was repeated. None if that was not tried.
    repeats: bool | None = None


@dataclass(frozen=True)
class WatchEvent:
    """The base of all events. `EventLog` keeps those of any subclass, so a new one needs no registering."""

    pid: int


# What was computed. Any instrument may send these, through its `Recorder`.


@dataclass(frozen=True)
class CallEntered(WatchEvent):
    """A distinct call is about to run, and may never return."""

    call: CallRecord


@dataclass(frozen=True)
class CallJudged(WatchEvent):
    """A distinct call was compared with its reference, or could not be."""

    # Numbers the distinct calls of a process. A call whose first values proved nothing is judged again.
    number: int
    call: CallRecord
    # The reason, if it was not compared
    unverified: str | None = None
    sampled: bool = False
    mismatched: bool = False


@dataclass(frozen=True)
class CallsCounted(WatchEvent):
    """How often the process has made its distinct calls so far, by their numbers."""

    counts: dict[int, int]


@dataclass(frozen=True)
class FaultFound(WatchEvent):
    """An instrument reports a failure or a warning."""

    fault: Fault
    facts: ProcessFacts = field(default_factory=ProcessFacts)


@dataclass(frozen=True)
class WorkNotSeen(WatchEvent):
    """The process does work that no instrument can look into."""

    name: str
    reason: str


@dataclass(frozen=True)
class WorkTime:
    """The device time of one distinct piece of work."""

    name: str
    device: str
    # The number of its `CallJudged`, or else the reason that it has none
    number: int | None
    reason: str | None
    runs: int
    # Of one run, with all that runs inside it
    seconds: float
    # What was taken off a lone first run as its start-up, though it may have been work. It counts only if verified.
    start_up_seconds: float = 0.0
    # How many of the runs were part of other work, by that work's place in `TimeSpent.work`
    runs_inside: dict[int, int] = field(default_factory=dict)


@dataclass(frozen=True)
class TimeSpent(WatchEvent):
    """Where the process's device time has gone so far."""

    work: list[WorkTime]


@dataclass(frozen=True)
class DetailNoted(WatchEvent):
    """An instrument gives an entry for the `details` of a device's row, or of every row."""

    name: str
    value: object
    device: str | None = None


# Errors


@dataclass(frozen=True)
class CallRaised(WatchEvent):
    """A call raised an exception, which the program may yet handle."""

    call: CallRecord
    error_type: str
    text: str
    # No device could have run it with these arguments.
    bad_arguments: bool = False
    repro: Repro | None = None
    facts: ProcessFacts = field(default_factory=ProcessFacts)

    @property
    def first_line(self) -> str:
        return self.text.strip().partition("\n")[0] or self.error_type


@dataclass(frozen=True)
class WorkResumed(WatchEvent):
    """The process has computed something since its last `CallRaised`."""


@dataclass(frozen=True)
class UncaughtError(WatchEvent):
    """An exception ended the process, or one of its threads."""

    headline: str
    traceback: str
    # The innermost line of the user's own code
    source: str | None = None
    in_thread: bool = False
    facts: ProcessFacts = field(default_factory=ProcessFacts)


# The life of a process


@dataclass(frozen=True)
class PythonStarted(WatchEvent):
    """A Python process has started, or was forked."""

    # Started as `python -c`, which is how programs try something out
    is_one_liner: bool = False
    # Its parent is Python or a shell, and not a scheduler such as Ray's, which kills the workers that it is done with.
    has_plain_parent: bool = True


@dataclass(frozen=True)
class TorchWatched(WatchEvent):
    """The process has imported torch, and its instruments are running."""

    python: str
    # Its `sys.prefix`, which tells one environment from another
    prefix: str


@dataclass(frozen=True)
class WatchRefused(WatchEvent):
    """The process has a torch that cannot be watched."""

    why: str


@dataclass(frozen=True)
class VariableSet(WatchEvent):
    """An import has changed an environment variable that matters to GPU libraries."""

    name: str
    change: EnvironChange


@dataclass(frozen=True)
class TrainingBegan(WatchEvent):
    """The process has begun its first backward pass."""


@dataclass(frozen=True)
class StepMade(WatchEvent):
    """With `--steps`: the process has made this many of them."""

    steps: int


@dataclass(frozen=True)
class StepsFinished(WatchEvent):
    """The process has made all the steps that were asked for, and waits to be ended."""

    # The processes above this one, which may go on or fail without it
    launchers: frozenset[int] = frozenset()
    # The paths of the logs that it holds open
    logs: frozenset[str] = frozenset()


@dataclass(frozen=True)
class AskedToEnd(WatchEvent):
    """Another process of the program has sent this one a signal."""

    signal: int


@dataclass(frozen=True)
class PythonLeaving(WatchEvent):
    """The process is exiting by itself."""


@dataclass(frozen=True)
class WorkerFailed(WatchEvent):
    """A process of multiprocessing is ending with a failure, which its parent may never look at."""

    name: str


@dataclass(frozen=True)
class CommandExited(WatchEvent):
    """The command that starts the program has exited. Its supervisor sends this, or each of them under torchrun."""

    code: int
