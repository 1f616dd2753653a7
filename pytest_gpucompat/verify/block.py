"""Verify a stretch of code in this process, and in the processes that it starts."""

from __future__ import annotations

import contextlib
import os
from dataclasses import replace
from pathlib import Path
from typing import Iterator, Mapping

from ..model.causes import finding
from ..model.findings import CheckFailed, Finding
from ..model.reports import Row
from ..model.words import Blame, Outcome
from .child.errors import uncaught_event
from .directory import VerifyOptions, refusal_of_torch
from .event_log import EventLog
from .events import UncaughtError, WorkerFailed
from .results.problems import unhandled_errors
from .results.rows import Diagnose, RowBuilder, hold_to_coverage
from .supervising.peers import Peers

_DEVICES = {"auto": ("cpu", "cuda"), "cuda": ("cuda",), "cpu": ("cpu",)}
_NOTHING_FIX = "Run the operators inside the verified code, or do not ask for it to be verified."


class VerifiedBlock:
    """The verification of a test's body, or of a `with verify_operators()` block.

    Call `start`, run the code, and call `stop` in the same thread. Nothing is raised on the operators' account: after
    `stop`, `rows` has the result and `log` the events.
    """

    def __init__(
        self,
        name: str,
        host: str,
        diagnose: Diagnose,
        device: str = "auto",
        options: VerifyOptions | None = None,
        script_folder: Path | None = None,
    ) -> None:
        if device not in _DEVICES:
            raise ValueError(f"device must be one of {', '.join(_DEVICES)}, not {device!r}")
        self._name = name
        self._host = host
        self._diagnose = diagnose
        self._options = replace(options or VerifyOptions(), devices=_DEVICES[device])
        self._script_folder = script_folder
        self._undo = contextlib.ExitStack()
        self.log = EventLog()
        self.rows: list[Row] = []

    def start(self) -> None:
        """Begin to watch. Raises CheckFailed if torch is too old, or if the temporary folder is of no use."""
        import torch

        refusal = refusal_of_torch(str(torch.__version__))
        if refusal:
            raise CheckFailed(refusal, [Finding("requirement-unmet", culprit="torch", evidence=[refusal])])
        from .child.watching import ProcessWatch

        try:
            directory = self._undo.enter_context(Peers().directory(self._options))
        except OSError as error:
            cause = finding("disk-full", None, [str(error)])
            raise CheckFailed(f"nothing can be verified: {error}. {cause.fix}", [cause]) from None
        self._directory = directory
        self._builder = RowBuilder(self._name, self._host, directory, self.log, self._diagnose, self._script_folder)
        self._undo.enter_context(_variables(directory.variables(os.environ)))
        self._watch = ProcessWatch(directory)
        self._watch.start()

    def stop(self, error: BaseException | None) -> None:
        """Stop watching, and make the rows. `error` is what ended the code, if anything did."""
        with self._undo:
            self._watch.stop()
            self.log.read(self._directory)
            uncaught = self.log.of_type(UncaughtError)
            escaped = [event for event in uncaught if event.in_thread]
            if isinstance(error, Exception):
                escaped += [uncaught_event(error), *uncaught]
            errors = unhandled_errors(self.log, escaped, given_up=self.log.latest(WorkerFailed))
            self.rows = self._builder.rows(errors, f"it ended with {type(error).__name__}" if error else None)

    @property
    def findings(self) -> list[Finding]:
        return [found for row in self.rows for found in row.findings]

    @property
    def has_failed(self) -> bool:
        return any(row.outcome == Outcome.FAILED for row in self.rows)

    @property
    def has_found_faults(self) -> bool:
        """Whether an instrument found a failure, such as a wrong result. No test can expect one or catch it."""
        return bool(self.log.failures)

    @property
    def met_its_own_bug(self) -> bool:
        """Whether it failed only through an error of its own. The exception says that best, and may be expected."""
        causes = {found.cause for found in self.findings if found.is_error}
        return self.has_failed and causes <= {"not-environment"}

    def hold_to_coverage(self, option: str) -> list[Row]:
        """Mark the rows in which too little was verified, and return them. `option` is how the user sets the limit."""
        hold_to_coverage(self.rows, self._options.min_coverage, option)
        return [row for row in self.rows if "min_coverage" in row.details["operators"]]

    def insist_on_a_comparison(self) -> None:
        """Fail the block if nothing in it was compared."""
        if all(row.outcome == Outcome.SKIPPED for row in self.rows):
            row = self.rows[-1]
            row.outcome = Outcome.FAILED
            unmet = Finding("requirement-unmet", blame=Blame.PROJECT, evidence=[str(row.reason)], fix=_NOTHING_FIX)
            row.findings.insert(0, unmet)


@contextlib.contextmanager
def _variables(values: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables for a while."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        # The directory's variable goes first: while it is set, PYTHONPATH keeps the directory.
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
