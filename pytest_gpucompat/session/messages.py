"""What pytest processes tell each other.

xdist's controller gives its workers their input, and a check's report takes its rows to whoever gathers them. For
`gpucompat_isolated` and `gpucompat_distributed`, a pytest sends requests to the child pytests that it starts, and they
answer with the messages from `CollectivesCounted` on.
"""

from __future__ import annotations

import builtins
import json
import warnings
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Tuple, TypedDict, Union

import pytest

from ..model.reports import HostRecord, Row

if TYPE_CHECKING:
    from ..processes.jobs import Backend

STDOUT_FILE = "stdout"
# A test's file and the names below it. Unlike its id, that is the same whatever the arguments and xdist make of it.
Address = Tuple[str, ...]


class WorkerInput(TypedDict, total=False):
    """Our keys in xdist's `workerinput`, which carries only exact built-in types."""

    # This worker's place among those of its host.
    gpucompat_worker_index: int
    # CUDA_VISIBLE_DEVICES as it was before --gpucompat-gpu-per-worker turned it.
    gpucompat_callers_gpus: str
    # The baseline's `Expectations` as JSON, since its file may be on another host.
    gpucompat_expectations: str
    # The folder through which the workers of one host share their rows.
    gpucompat_shared: str


# For a process that gets its input by other means than xdist.
WORKER_INPUT = pytest.StashKey[WorkerInput]()


def worker_input_of(config: pytest.Config) -> WorkerInput:
    from_xdist: WorkerInput = getattr(config, "workerinput", WorkerInput())
    return config.stash.get(WORKER_INPUT, from_xdist)


def in_xdist_worker(config: pytest.Config) -> bool:
    return hasattr(config, "workerinput")


@dataclass
class Introduction:
    """What a process says of itself, along with its first rows."""

    host: HostRecord
    deselected: list[str]
    checks_on: bool


@dataclass
class RowsMessage:
    """One check's rows, which ride on its test report."""

    rows: list[Row]
    introduction: Introduction | None = None

    def attach_to(self, report: pytest.TestReport) -> None:
        introduction = vars(self.introduction) if self.introduction else {}
        # As one string, since xdist carries only exact built-in types.
        vars(report)["gpucompat"] = json.dumps({"rows": [asdict(row) for row in self.rows], **introduction})

    @classmethod
    def on(cls, report: pytest.TestReport) -> RowsMessage | None:
        if "gpucompat" not in vars(report):
            return None
        data = json.loads(report.gpucompat)
        message = cls([Row.from_dict(row) for row in data["rows"]])
        if "host" in data:
            message.introduction = Introduction(data["host"], data["deselected"], data.get("checks_on", True))
        return message


def set_poisoner(report: pytest.TestReport, nodeid: str) -> None:
    """Name the test that poisoned the CUDA context: this report's own, or an earlier one."""
    vars(report)["gpucompat_poisoned_by"] = nodeid


def poisoner_of(report: pytest.TestReport) -> str | None:
    return vars(report).get("gpucompat_poisoned_by")


def address_of(item: pytest.Item) -> Address:
    names = [node.name for node in item.listchain() if not _is_on_disk(node)]
    return (str(item.path), *names)


def _is_on_disk(node: object) -> bool:
    return isinstance(node, (pytest.Session, pytest.File, pytest.Package, getattr(pytest, "Directory", pytest.File)))


@dataclass(frozen=True)
class RankSetup:
    """What one rank needs to join the others."""

    rank: int
    world_size: int
    device: str
    backend: Backend
    # Whether the test named the back end, so that no other will do.
    backend_is_required: bool
    shares_gpus: bool
    store_file: Path
    # multiprocessing's. Ranks need the same one to open each other's managers and shared tensors.
    authkey: bytes
    variables: dict[str, str]


@dataclass(frozen=True)
class ChildSetup:
    """The first request to a child pytest, which says how to start."""

    files: list[str]
    arguments: list[str]
    # The options that turn the checks on, which the child has to turn off.
    switches: list[str]
    explains_failures: bool
    # The child picks its GPU as the xdist worker with this index would.
    worker_index: int
    # None for an isolated test.
    rank: RankSetup | None


@dataclass(frozen=True)
class RunTest:
    """A request to set the test up and call it."""

    address: Address
    nodeid: str
    folder: str
    # How many of the test's innermost collectors end with it, and their fixtures with them.
    ending_collectors: int


@dataclass(frozen=True)
class TearDownTest:
    """A request to tear the test down, now that no rank is still in its body."""


@dataclass(frozen=True)
class TearDownCollectors:
    """A request to end that many of the last test's innermost collectors."""

    count: int


@dataclass(frozen=True)
class CountCollectives:
    """A request to answer with `CollectivesCounted`, even in the middle of a test."""


# A child ends its answer to each of these with `Paused`, so that all ranks go through a test in step.
Request = Union[RunTest, TearDownTest, TearDownCollectors]


@dataclass(frozen=True)
class CollectivesCounted:
    """How many collectives this rank has entered on the default group."""

    collectives: int


@dataclass(frozen=True)
class Paused:
    """The child has done what it was asked, and waits for the next request."""

    collectives: int
    # False once the process group is not the one that the rank started with.
    has_its_group: bool


@dataclass(frozen=True)
class RanksUnavailable:
    """This torch cannot make such ranks."""

    reason: str


@dataclass(frozen=True)
class TimeLimitSet:
    """pytest-timeout's limit for this test, from now."""

    seconds: float


@dataclass(frozen=True)
class TestWarning:
    """A warning that a test gave."""

    text: str
    category: str
    filename: str
    lineno: int

    def restored(self) -> warnings.WarningMessage:
        """Rebuild the warning. Only Python's and pytest's categories are imported, since others may be torch's."""
        category = getattr(builtins, self.category, None) or getattr(pytest, self.category, None)
        if isinstance(category, type) and issubclass(category, Warning):
            return warnings.WarningMessage(category(self.text), category, self.filename, self.lineno)
        message = UserWarning(f"{self.category}: {self.text}")
        return warnings.WarningMessage(message, UserWarning, self.filename, self.lineno)


@dataclass(frozen=True)
class PhaseReport:
    """One phase's test report. As JSON, since a test can put any object in its properties."""

    text: str
    # When the phase ended, on the host's monotonic clock.
    ended_at: float
    # Whether it raised what a rank gets when another has gone.
    lost_a_peer: bool
    # How many bytes the process had written to stdout and stderr by then.
    output_sizes: tuple[int, int]

    @staticmethod
    def text_of(config: pytest.Config, report: pytest.TestReport, nodeid: str) -> str:
        data = config.hook.pytest_report_to_serializable(config=config, report=report)
        return json.dumps({**data, "nodeid": nodeid}, default=str)

    def restored(self, config: pytest.Config) -> pytest.TestReport:
        report = config.hook.pytest_report_from_serializable(config=config, data=json.loads(self.text))
        # JSON has made lists of the tuples.
        report.location = tuple(report.location)
        report.sections = list(map(tuple, report.sections))
        report.user_properties = list(map(tuple, report.user_properties))
        if isinstance(report.longrepr, list):
            report.longrepr = tuple(report.longrepr)
        return report
