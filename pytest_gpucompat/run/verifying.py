"""From options to diagnosed rows, for `gpucompat verify`, for verified tests and for `verify_operators()`."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Callable, Iterator, Protocol, Sequence

from ..matrix.facts import Matrix, host_name
from ..model.findings import CheckFailed, Finding
from ..model.masking import recorded
from ..model.reports import HostRecord, Row, verdict
from ..model.words import Blame, Kind, Outcome
from ..options import DEFAULT_MIN_COVERAGE, OptionError
from ..report.terminal import failure_text
from ..verify.block import VerifiedBlock
from ..verify.directory import VerifyOptions, refusal_of_torch
from ..verify.event_log import EventLog
from ..verify.events import TorchWatched, WatchRefused
from ..verify.results.problems import ProgramProblem, step_lines
from ..verify.results.rows import RowBuilder
from ..verify.results.tallies import VERIFY_PREFIX, tally_lines
from ..verify.supervising.peers import Peers
from ..verify.supervising.program import Program, parse_program
from ..verify.supervising.stopping import cleaner_on_watch
from ..verify.supervising.supervisor import Supervisor
from ..verify.workloads.recording import refuse_to_replace_another_file, write_workload
from .other_python import OtherPythonEnded
from .settings import Settings
from .verified_python import StackSummary, VerifiedPython, verified_python


@dataclass(frozen=True)
class VerifyRequest:
    """What `gpucompat verify` was asked to do."""

    # The script, module or command, and its arguments
    words: Sequence[str]
    host: str
    # The Python that runs a script or a module
    python: VerifiedPython
    is_module: bool = False
    peers: Peers = field(default_factory=Peers)
    device: str = "auto"
    timeout: float = 120.0
    # Its devices are chosen here, from `device`.
    options: VerifyOptions = field(default_factory=VerifyOptions)
    # Where repro scripts go. None is a new temporary folder.
    script_folder: Path | None = None


@dataclass(frozen=True)
class VerifyResult:
    """What came of a program. Under torchrun only the leading copy has rows."""

    rows: list[Row] = field(default_factory=list)
    interrupted: bool = False
    # Lines that say how much was verified, and how far the program came
    summary: list[str] = field(default_factory=list)
    # We ended some of its processes.
    was_stopped: bool = False
    # For the other copies, the exit code that they were given
    given_code: int | None = None

    @property
    def exit_code(self) -> int:
        if self.given_code is not None:
            return self.given_code
        return 0 if verdict(self.rows, self.interrupted).is_green else 1


class VerifyListener(Protocol):
    """Is told what happens, in this order. Under torchrun, only the leading copy's listener is."""

    def host_described(self, record: HostRecord) -> None:
        """Called again if the program turns out to compute in another Python."""

    def say(self, line: str) -> None:
        """Something that the user should hear at once."""

    def running(self, log: EventLog, rows_so_far: Callable[[], list[Row]]) -> None:
        """Called many times a second while the program runs."""

    def finished(self, result: VerifyResult) -> None:
        """Called before the other copies may exit, since torchrun would end this one if they failed."""


def verify_program(request: VerifyRequest, listener: VerifyListener) -> VerifyResult:
    """Run a program, watch it, and return its diagnosed rows. Raises OptionError if it cannot be verified."""
    with contextlib.ExitStack() as cleanup:
        return _ProgramRun(request, listener, cleanup).run()


class _ProgramRun:
    """One call of `verify_program`. What it opens, such as another Python, lasts until `cleanup` is closed."""

    def __init__(self, request: VerifyRequest, listener: VerifyListener, cleanup: contextlib.ExitStack) -> None:
        self._request = request
        self._listener = listener
        self._cleanup = cleanup
        self._log = EventLog()
        self._python = request.python
        self._stack = self._python.summary(request.device)
        self._device = "cuda" if self._stack.expects_gpu else "cpu"
        self._has_followed = False

    def run(self) -> VerifyResult:
        request, python, stack = self._request, self._python, self._stack
        try:
            program = parse_program(request.words, request.is_module, python.executable, python.environ)
        except ValueError as error:
            raise OptionError(str(error)) from None
        # A shell script may start any Python, so this one's torch says nothing about it.
        is_python_known = program.runs_in(python.executable)
        refusal = refusal_of_torch(stack.torch_version or "") if is_python_known else None
        if refusal:
            raise OptionError(refusal)
        if request.peers.leads:
            self._describe_host(stack)

        # Most programs would quietly fall back to the CPU.
        if stack.no_gpu and (is_python_known or not stack.record["gpus"]):
            if not request.peers.leads:
                return VerifyResult(given_code=0)  # The leader's exit code fails the job.
            result = VerifyResult([self._no_gpu_row(program, stack.no_gpu, "was not run")])
            self._listener.finished(result)
            return result
        return self._supervise(program)

    def _supervise(self, program: Program) -> VerifyResult:
        request, listener, log, peers = self._request, self._listener, self._log, self._request.peers
        options = replace(request.options, devices=(self._device,))
        directory = self._cleanup.enter_context(peers.directory(options))
        if peers.leads:
            self._cleanup.enter_context(cleaner_on_watch(directory))
        environ = dict(self._python.environ)
        if request.device == "cpu":
            environ["CUDA_VISIBLE_DEVICES"] = ""
        builder = RowBuilder(program.name, request.host, directory, log, self._diagnose, request.script_folder)

        def on_progress() -> None:
            listener.running(log, builder.rows_so_far)

        supervisor = Supervisor(directory, log, peers, request.timeout, on_progress, listener.say)
        ending = supervisor.run(program.command, environ)
        if not peers.leads:
            code = 128 + ending.interrupted_by if ending.interrupted_by else peers.leaders_code(directory)
            return VerifyResult(given_code=code)
        refusals = log.of_type(WatchRefused)
        if refusals:
            raise OptionError(refusals[0].why)

        self._follow_the_program()
        rows = builder.rows_at_end(ending)
        summary = [*tally_lines(rows), *step_lines(log, options.steps)]
        if options.overhead:
            summary.append(_watched_line(rows[0]))
        if self._stack.no_gpu and log.activity and not log.devices and not rows[0].findings:
            rows = [self._no_gpu_row(program, self._stack.no_gpu, "ran on the CPU")]
        if options.record:
            summary.append(self._record(Path(options.record), rows, bool(ending.interrupted_by)))
        result = VerifyResult(rows, bool(ending.interrupted_by), summary, was_stopped=bool(ending.stopped.pids))
        listener.finished(result)
        peers.announce(directory, result.exit_code)
        return result

    def _record(self, path: Path, rows: list[Row], interrupted: bool) -> str:
        """Write the workload, and return a line that says so. If that cannot be done, add a failed row."""
        if interrupted or any(row.outcome == Outcome.FAILED for row in rows):
            return f"{path} was not written, because the run {'was interrupted' if interrupted else 'failed'}"
        try:
            return write_workload(path, [self._log])
        except ValueError as error:
            unmet = Finding("requirement-unmet", blame=Blame.PROJECT, evidence=[str(error)])
            rows.append(Row.failure(VERIFY_PREFIX + "record", self._request.host, f"--record: {error}", [unmet]))
            return f"{path} was not written"

    def _follow_the_program(self) -> None:
        """Turn to the Python in which the program has computed, if that is another one than was expected."""
        watched = self._log.of_type(TorchWatched)
        watched = [event for event in watched if event.pid in self._log.activity] or watched
        if self._has_followed or not watched or any(event.prefix == self._stack.prefix for event in watched):
            return
        self._has_followed = True
        try:
            python = self._cleanup.enter_context(verified_python(watched[0].python))
            stack = python.summary(self._request.device)
        except (OptionError, OtherPythonEnded, OSError) as error:  # A script may remove the environment that it made.
            self._listener.say(f"the report describes {self._python.executable}, and not the program's Python: {error}")
            return
        self._python, self._stack = python, stack
        self._describe_host(stack)

    def _describe_host(self, stack: StackSummary) -> None:
        self._listener.host_described({**stack.record, "device": self._device, "environment": recorded(os.environ)})

    def _diagnose(self, problems: Sequence[ProgramProblem], device: str) -> list[list[Finding]]:
        self._follow_the_program()
        try:
            return self._python.diagnose(problems, device)
        except (OtherPythonEnded, OSError):  # A failure must be reported even if its Python no longer runs.
            return VerifiedPython(Matrix()).diagnose(problems, device)

    def _no_gpu_row(self, program: Program, cause: Finding, outcome: str) -> Row:
        reason = f"no GPU is usable, so the program {outcome}: {cause.evidence[0]}"
        row_id = VERIFY_PREFIX + program.name
        return Row.failure(row_id, self._request.host, reason, [cause], device="cuda", kind=Kind.KERNEL)


def _watched_line(row: Row) -> str:
    if "watched_steps" not in row.details:
        return "no optimizer step was seen, so --overhead had no effect and every call was watched"
    return f"watched {row.details['watched_steps']:,} of {row.details['steps']:,} steps"


def verified_block(
    name: str,
    host: str,
    matrix: Matrix,
    device: str = "auto",
    save_tensors: bool = False,
    script_folder: Path | None = None,
    options: VerifyOptions | None = None,
) -> VerifiedBlock:
    """Prepare to verify code in this process. The caller starts and stops the block."""
    options = replace(options or VerifyOptions(), save_tensors=save_tensors)
    return VerifiedBlock(name, host, VerifiedPython(matrix).diagnose, device, options, script_folder)


def check_record_path(path: Path, reports: Sequence[Path]) -> None:
    """Raise OptionError if writing a workload there would replace another file."""
    if any(os.path.realpath(path) == os.path.realpath(report) for report in reports):
        raise OptionError(f"{path} is given both for a report and for the workload")
    try:
        refuse_to_replace_another_file(path)
    except (ValueError, OSError) as error:
        raise OptionError(str(error)) from None


def verify_options(settings: Settings) -> VerifyOptions:
    """Return what the watched processes are told of the user's settings."""
    return VerifyOptions(
        min_coverage=settings.min_coverage,
        references=tuple(map(str, settings.references)),
        record=str(settings.record) if settings.record else None,
        overhead=settings.overhead,
    )


@contextlib.contextmanager
def verify_operators(
    device: str = "auto", *, save_tensors: bool = False, min_coverage: float = DEFAULT_MIN_COVERAGE
) -> Iterator[None]:
    """Compare each distinct operator call that is made inside with float64 on the CPU.

    On leaving, raises CheckFailed if a result was wrong, if an operator's error got out, or if less than
    `min_coverage` percent of the device's time was verified. `device` is "cuda" or "cpu" to compare only the calls
    there. With `save_tensors`, the inputs of a failing call are kept beside the script that shows it.
    """
    __tracebackhide__ = True
    if not 0 <= min_coverage <= 100:
        raise ValueError(f"min_coverage must be a percentage from 0 to 100, not {min_coverage!r}")
    options = VerifyOptions(min_coverage=min_coverage)
    block = verified_block("operators", host_name(), Matrix(), device, save_tensors, options=options)
    block.start()
    try:
        yield
    except BaseException as error:
        block.stop(error)
        if block.has_failed and not isinstance(error, KeyboardInterrupt) and not block.met_its_own_bug:
            raise CheckFailed(failure_text(block.rows), block.findings) from error
        raise
    block.stop(None)
    block.insist_on_a_comparison()
    if block.has_failed:
        raise CheckFailed(failure_text(block.rows), block.findings)
    for row in block.hold_to_coverage("min_coverage"):
        unmet = Finding("requirement-unmet", blame=Blame.PROJECT, evidence=[str(row.reason)])
        raise CheckFailed(f"incomplete: {row.reason}", [unmet])
