"""Make a watched program's report rows: one for each device, with its tally, diagnosed problems and repro scripts."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import shlex
import shutil
import tempfile
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Callable, Collection, List, Sequence

from ...model.causes import finding
from ...model.findings import Finding
from ...model.reports import Row
from ...model.words import Confidence, Outcome
from ..directory import RunDirectory
from ..event_log import EventLog
from ..events import DetailNoted, Repro, WorkNotSeen
from ..records.calls import CallRecord, record_to_json
from ..supervising.policy import ProgramEnding
from .coverage import time_shares
from .problems import (
    CUT_SHORT,
    ProgramProblem,
    ending_problems,
    found_failures,
    found_warnings,
    lost_work,
    program_warning,
    stacks_text,
    whereabouts,
    why_unfinished,
)
from .tallies import VERIFY_PREFIX, Tally, WorkTally, coverage_of, shortfall_of

# Returns the findings of each problem. The second argument is the kind of device that the program was meant to use.
Diagnose = Callable[[Sequence[ProgramProblem], str], List[List[Finding]]]

_PROGRAMS_FIX = "Look in your own code, at the line that is named. The error would be the same on any stack."
_MOST_NAMED = 5


class RowBuilder:
    """Makes the rows of one verification from its log.

    Make it when the program starts, since it times the run. Rows can be asked for at any time and any number of times,
    as long as the run directory exists.
    """

    def __init__(
        self,
        name: str,
        host: str,
        directory: RunDirectory,
        log: EventLog,
        diagnose: Diagnose,
        script_folder: Path | None = None,
    ) -> None:
        self._name = name
        self._host = host
        self._directory = directory
        self._options = directory.options()
        self._log = log
        self._diagnose = diagnose
        self._scripts = _ReproFiles(script_folder)
        self._started_at = time.monotonic()

    def rows_so_far(self) -> list[Row]:
        """Return the rows of a program that still runs."""
        return self.rows([], f"the program had not ended{whereabouts(self._log.open_calls())}")

    def rows_at_end(self, ending: ProgramEnding) -> list[Row]:
        """Return the rows of a program that is over."""
        log = self._log
        fatal = ending_problems(log, ending)
        unfinished = fatal[0].reason if fatal else why_unfinished(log, ending, self._options.steps)
        rows = self.rows(fatal, unfinished)
        hold_to_coverage(rows, self._options.min_coverage, "--min-coverage")
        first = rows[0]
        lines = [
            f"{path} was still open for writing when the program was stopped" for path in ending.stopped.open_files
        ]
        first.findings += program_warning(lines, "If that is more than a log, check that it is whole.")
        if not unfinished:
            first.findings += lost_work(log)
        if ending.interrupted_by:
            first.error = first.error or stacks_text(ending.stacks) or None
        if log.finished:
            for row in rows:
                row.details["cut_short"] = CUT_SHORT
        return rows

    def rows(self, errors: Sequence[ProgramProblem], unfinished: str | None) -> list[Row]:
        """Return rows with the faults that the instruments found, and with `errors` besides.

        `unfinished` says why the code did not run to its end. What it did until then is no pass.
        """
        problems = [*found_failures(self._log), *errors]
        rows = {device: self._new_row(device, unfinished) for device in self._devices(problems)}
        first_row = next(iter(rows.values()))

        def row_of(call: CallRecord | None) -> Row:
            return rows.get(call.device, first_row) if call else first_row

        for problem, findings in zip(problems, self._findings_of(problems)):
            self._add_problem(row_of(problem.call), problem, findings)
        if not self._directory.is_intact():
            for row in rows.values():
                self._fail_for_lost_events(row)
        for fault, warning in found_warnings(self._log):
            script = self._write_script(fault.repro, fault.culprit, fault.call)
            if script:
                warning.evidence.append(f"{script} shows it")
            row_of(fault.call).findings.append(warning)
        return list(rows.values())

    def _devices(self, problems: Sequence[ProgramProblem]) -> list[str]:
        """List the devices that get a row. The CPU is left out where it only prepared the work of a GPU."""
        gpus = [device for device in self._log.devices if device != "cpu"]
        failed_on_the_cpu = any(problem.call and problem.call.device == "cpu" for problem in problems)
        if tally_of(self._log, gpus)["compared"] and not failed_on_the_cpu:
            return gpus
        return self._log.devices or [self._options.devices[0]]

    def _new_row(self, device: str, unfinished: str | None) -> Row:
        log = self._log
        tally = tally_of(log, [device])
        row_id = VERIFY_PREFIX + self._name
        if unfinished or not tally["compared"]:
            row = Row.skip(row_id, self._host, unfinished or self._why_nothing(device, tally), device=device)
        else:
            row = Row(row_id, self._host, device, Outcome.PASSED)
        row.seconds = round(time.monotonic() - self._started_at, 3)
        row.details.update(_noted_details(log, device))
        row.details["operators"] = tally
        ranks = {event.call.rank for event in log.judged} - {None}
        if ranks:
            row.details["ranks"] = len(ranks)
        if log.steps:
            row.details["steps"] = max(log.steps.values())
        return row

    def _why_nothing(self, device: str, tally: Tally) -> str:
        on_the_cpu = self._log.calls_by_device["cpu"]
        if device != "cpu" and not tally["calls"] and on_the_cpu:
            return f"nothing was compared: all {on_the_cpu} calls ran on the CPU; --device cpu verifies those"
        names = [f"{name} ({reason})" for name, reason in tally["unverified"].items()]
        if names:
            return f"nothing was compared; not verified: {', '.join(names[:_MOST_NAMED])}"
        return "nothing was compared: no operator of torch computed anything"

    def _findings_of(self, problems: Sequence[ProgramProblem]) -> list[list[Finding]]:
        if not problems:
            return []  # A green run does not load the diagnosis.
        changes = self._log.environ_changes
        problems = [replace(problem, facts=replace(problem.facts, changes=changes)) for problem in problems]
        diagnosed = self._diagnose(problems, self._options.devices[0])
        return [_with_place(problem, findings) for problem, findings in zip(problems, diagnosed)]

    def _add_problem(self, row: Row, problem: ProgramProblem, findings: list[Finding]) -> None:
        script = self._write_script(problem.repro, problem.culprit, problem.call)
        if row.outcome != Outcome.FAILED:
            row.outcome = Outcome.FAILED
            row.reason = problem.reason
            row.intermittent = problem.repeats is False
            row.reproduce = f"python {shlex.quote(str(script))}" if script else None
        elif script:
            findings[0].evidence.append(f"{script} shows it")
        row.findings += findings
        row.error = row.error or problem.traceback.rstrip() or None
        if problem.call:
            failure = {
                "operator": problem.culprit,
                "call": problem.call.signature,
                **asdict(problem.call.site),
                "problem": problem.message,
                "repeats": problem.repeats,
                "script": problem.repro.script if problem.repro else None,
                "record": record_to_json(self._with_count(problem.call)),
            }
            row.details.setdefault("failures", []).append(failure)

    def _with_count(self, call: CallRecord) -> CallRecord:
        """Return the record with how often the call was made, which was not known yet when it failed."""
        for record in self._log.records():
            if replace(record, count=call.count) == call:
                return record
        return call

    def _fail_for_lost_events(self, row: Row) -> None:
        """Fail the row, since an event that could not be written may have told of a wrong result."""
        place = self._directory.path.parent
        reason = f"the temporary folder {place} was full or could not be written to, so results may be missing"
        if row.outcome != Outcome.FAILED:
            row.outcome = Outcome.FAILED
            row.reason = reason
        row.findings.append(finding("disk-full", str(place), [reason]))

    def _write_script(self, repro: Repro | None, culprit: str | None, call: CallRecord | None) -> Path | None:
        if repro is None:
            return None
        words = [self._name, culprit, call.device if call else None]
        return self._scripts.write(repro, "_".join(filter(None, words)))


def tally_of(log: EventLog, devices: Collection[str]) -> Tally:
    """Count what was compared on these devices."""
    judged = [event for event in log.judged if event.call.device in devices]
    reasons = {event.name: {event.reason} for event in log.of_type(WorkNotSeen)}
    by_name: dict[str, WorkTally] = {}
    for share in time_shares(log, devices):
        work = by_name.setdefault(share.name, WorkTally(compared=0, seconds=0.0, verified_seconds=0.0))
        work["seconds"] = round(work["seconds"] + share.seconds, 9)
        work["verified_seconds"] = round(work["verified_seconds"] + share.verified_seconds, 9)
        if share.reason:
            reasons.setdefault(share.name, set()).add(share.reason)
    for event in judged:
        work = by_name.setdefault(event.call.name, WorkTally(compared=0, seconds=0.0, verified_seconds=0.0))
        work["compared"] += not event.unverified
    calls = log.calls_by_device
    return Tally(
        coverage=coverage_of(by_name),
        calls=sum(calls[device] for device in devices),
        distinct=len(judged),
        compared=sum(not event.unverified for event in judged),
        sampled=sum(event.sampled for event in judged),
        mismatched=sum(event.mismatched for event in judged),
        unverified={name: "; ".join(sorted(reasons[name])) for name in sorted(reasons)},
        by_name=dict(sorted(by_name.items())),
    )


def hold_to_coverage(rows: Sequence[Row], least_percent: float, option: str) -> None:
    """Turn each pass with too little of its device's time verified into a skip that makes the run incomplete."""
    for row in rows:
        shortfall = shortfall_of(row.details["operators"], row.device, least_percent, option)
        if shortfall and row.outcome == Outcome.PASSED:
            row.outcome = Outcome.SKIPPED
            row.reason = shortfall
            row.details["operators"]["min_coverage"] = least_percent / 100


def _noted_details(log: EventLog, device: str) -> dict[str, Any]:
    """Return the entries that instruments gave for a device's row."""
    latest = {}
    for event in log.of_type(DetailNoted):
        if event.device in (None, device):
            latest[event.pid, event.name] = event
    details: dict[str, Any] = {}
    for event in latest.values():
        details[event.name] = _joined(details.get(event.name), event.value)
    return details


def _joined(first: Any, second: Any) -> Any:
    """Join the values that two processes gave for one entry."""
    if isinstance(first, dict) and isinstance(second, dict):
        return {key: _joined(first.get(key), second.get(key)) for key in {**first, **second}}
    if isinstance(first, list) and isinstance(second, list):
        return first + [member for member in second if member not in first]
    if isinstance(first, (int, float)) and isinstance(second, (int, float)):
        return max(first, second)
    return second if first is None else first


def _with_place(problem: ProgramProblem, findings: list[Finding]) -> list[Finding]:
    """Return the diagnosis's findings, with the call and its place in the first."""
    if problem.is_likely_the_programs and findings[0].confidence == Confidence.POSSIBLE:
        findings = [finding("not-environment", None, [problem.message], _PROGRAMS_FIX, confidence=Confidence.LIKELY)]
    first, *others = findings
    first = replace(first, evidence=[*problem.evidence, *first.evidence], culprit=first.culprit or problem.culprit)
    return [first, *others]


class _ReproFiles:
    """Writes a run's repro scripts and their tensors where the user can find them, never over an earlier file.

    Rows are made again as the program goes on, and each script is written only once.
    """

    def __init__(self, folder: Path | None = None) -> None:
        """Without a `folder`, a temporary one is made for the first script, and is kept."""
        self._folder = folder
        self._written: dict[tuple[str, Repro], Path] = {}

    def write(self, repro: Repro, about: str) -> Path | None:
        """Return the path of a script that is named after `about`, or None if it cannot be written."""
        name = re.sub(r"\W+", "_", f"repro_{about}")[-120:]
        if (name, repro) not in self._written:
            try:
                self._folder = self._folder or Path(tempfile.mkdtemp(prefix="gpucompat-repro-"))
                self._written[name, repro] = _save_repro(repro, self._folder, name)
            except OSError:
                return None  # The report still holds its text.
        return self._written[name, repro]


def _save_repro(repro: Repro, folder: Path, name: str) -> Path:
    """Write the script, and move its tensors beside it. Return the script's path."""
    script = _claim_script(folder, name)
    tensors = script.with_suffix(".pt")
    try:
        script.write_text(repro.script, "utf-8")
    except OSError:
        script.unlink()
        raise
    if repro.tensors:
        try:
            shutil.move(repro.tensors, tensors)
        except OSError:  # The script could not load a part of the file, and does without one.
            tensors.unlink(missing_ok=True)
    return script


def _claim_script(folder: Path, name: str) -> Path:
    """Create an empty script under a new name. Earlier runs' scripts may have been edited, and their tensors stay."""
    numbers = itertools.count(2)
    script = folder / f"{name}.py"
    while True:
        # A script loads the tensors that share its name, so those of an earlier run rule the name out too.
        if not os.path.lexists(script.with_suffix(".pt")):
            with contextlib.suppress(FileExistsError):
                script.touch(exist_ok=False)
                return script
        script = folder / f"{name}_{next(numbers)}.py"
