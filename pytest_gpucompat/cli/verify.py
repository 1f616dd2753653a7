"""`gpucompat verify`: run a program unchanged, and compare its operators with float64 on the CPU."""

from __future__ import annotations

import argparse
import contextlib
import math
import os
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Callable

from ..matrix.facts import host_name
from ..model.reports import HostRecord, Row
from ..model.words import DeviceKind, Outcome
from ..options import OptionError
from ..report.terminal import failure_text, finding_lines, verdict_line
from ..run.other_python import OtherPythonEnded
from ..run.report_files import ReportFiles
from ..run.settings import GivenValue, read_settings
from ..run.verified_python import verified_python
from ..run.verifying import VerifyRequest, VerifyResult, check_record_path, verify_options, verify_program
from ..verify.directory import VerifyOptions
from ..verify.event_log import EventLog
from ..verify.heartbeat import CallPhase
from ..verify.results.rows import tally_of
from ..verify.results.tallies import tally_words
from ..verify.supervising.peers import Peers
from .output import CommandError, complain

_SHOW_CURSOR = "\x1b[?25h"
_SECONDS_BETWEEN_LINES = 5.0
_SECONDS_BETWEEN_REPORTS = 30.0
# The options that pytest has too, and that are read as there: each one's name, value and help
_SHARED_OPTIONS = (
    ("min-coverage", "PERCENT", "the least share of device time that must be verified (default 90)"),
    ("references", "FILE", "a Python file of @reference_for functions; repeatable"),
    ("record", "PATH", "write the program's calls as a workload file"),
    ("overhead", "PERCENT", "watch only as many training steps as this share of the time pays for"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False  # The program's own options must not be taken for short forms of these.
    parser.usage = "%(prog)s [--python PATH] [--device D] [--steps N] [...] SCRIPT|-m MODULE|COMMAND [ARGS]"
    add = parser.add_argument
    add(
        "--device",
        type=str.lower,
        choices=["auto", *DeviceKind],
        default="auto",
        help="cpu hides the GPUs (default auto)",
    )
    add("--python", metavar="PATH", help="run the program in this Python or environment, which needs nothing of ours")
    add("--steps", type=_count, metavar="N", help="stop the program once each optimizer has made N steps")
    add("--report", type=Path, metavar="PATH", action="append", default=[], help=".json, .md, .html or .xml")
    add("--timeout", type=_seconds, default=120.0, metavar="SECONDS", help="for one new operator call (default 120)")
    add("--save-tensors", action="store_true", help="keep the inputs of a failing call beside the script that shows it")
    for name, metavar, text in _SHARED_OPTIONS:
        add(f"--{name}", dest=name, metavar=metavar, action="append", default=[], help=text)
    add("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    add("script", nargs=argparse.REMAINDER, metavar="SCRIPT", help="the program, and then its own arguments")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")
    return float(text)


def run(options: argparse.Namespace) -> int:
    peers = Peers.of(os.environ)
    try:
        with contextlib.ExitStack() as stack:
            machine = host_name()
            try:
                python = stack.enter_context(verified_python(options.python))
                machine = python.host_name()
            finally:  # Even if that Python is of no use, no earlier result may stay in the files.
                files = _unfinished_files(machine, peers, options.report)
            request = VerifyRequest(
                words=[*(options.module or []), *options.script],
                host=files.host,
                python=python,
                is_module=options.module is not None,
                peers=peers,
                device=options.device,
                timeout=options.timeout,
                options=_verify_options(options),
                script_folder=files.paths[0].parent if files.paths else None,
            )
            return verify_program(request, VerifyOutput(files)).exit_code
    except (OptionError, OtherPythonEnded) as error:
        raise CommandError(str(error)) from None


def _verify_options(options: argparse.Namespace) -> VerifyOptions:
    given = {}
    for name, _, _ in _SHARED_OPTIONS:
        given[name] = [GivenValue(text, f"--{name}", Path.cwd()) for text in getattr(options, name)]
    settings = read_settings(given)
    if settings.record:
        check_record_path(settings.record, options.report)
    return replace(verify_options(settings), steps=options.steps, save_tensors=options.save_tensors)


def _unfinished_files(machine: str, peers: Peers, reports: list[Path]) -> ReportFiles:
    """Name the report files, and have them say that the run has not finished."""
    host = machine if peers.node is None else f"{machine}-node{peers.node}"
    files = ReportFiles(host, runs_a_program=True)
    files.use(reports if peers.leads else [])
    _refuse(files.mark_incomplete())
    return files


def _refuse(problems: list[str]) -> None:
    if problems:
        raise CommandError("; ".join(problems))


class VerifyOutput:
    """What the command writes and says. It speaks on standard error, since standard output is the program's.

    Until `finished`, the report files hold what is known so far, which is what stays if this process is killed.
    """

    def __init__(self, files: ReportFiles) -> None:
        self._files = files
        self._failures_said: set[str] = set()
        self._line = ""
        self._shown_at = time.monotonic()
        self._pause = _SECONDS_BETWEEN_LINES
        self._written_at = time.monotonic()

    def host_described(self, record: HostRecord) -> None:
        self._files.host_record = record
        if not self._failures_said:  # Otherwise the files hold rows, which must stay.
            self._files.mark_incomplete()

    def say(self, line: str) -> None:
        complain(line)

    def running(self, log: EventLog, rows_so_far: Callable[[], list[Row]]) -> None:
        has_news = False
        for fault in log.failures:
            if fault.reason not in self._failures_said:
                self._failures_said.add(fault.reason)
                complain(f"{fault.reason}; the program goes on")
                has_news = True
        if self._show_progress(log):
            has_news = True
        is_stale = time.monotonic() > self._written_at + _SECONDS_BETWEEN_REPORTS
        if self._files.paths and (has_news or (is_stale and log.devices)):
            self._written_at = time.monotonic()
            self._files.mark_incomplete(rows_so_far())  # If it cannot be written, the last write will say so.

    def _show_progress(self, log: EventLog) -> bool:
        """Print a line if it is time and something has changed. Return whether one was printed."""
        if time.monotonic() < self._shown_at + self._pause or not log.devices:
            return False
        self._shown_at = time.monotonic()
        line = f"so far {tally_words(tally_of(log, log.devices))}"
        for call in log.open_calls()[:1]:
            line += f"; now {'comparing' if call.phase == CallPhase.COMPARING else 'in'} {call.name}"
        if line == self._line:
            return False
        complain(line)
        self._line = line
        self._pause *= 1.2  # A long run's log is not flooded.
        return True

    def finished(self, result: VerifyResult) -> None:
        if result.was_stopped and os.isatty(2):
            print(_SHOW_CURSOR, file=sys.stderr)  # A progress bar had no chance to end its line.
        for line in result.summary:
            complain(line)
        report = self._files.new_report(result.rows, interrupted=result.interrupted)
        for row in report.checks:
            _print_row(row)
        written = self._files.write(report)
        _refuse([f"--report: {problem}" for problem in written.problems])
        for notice in written.notices:
            complain(notice)
        with contextlib.suppress(OSError):
            print(verdict_line(report), file=sys.stderr)


def _print_row(row: Row) -> None:
    if row.outcome == Outcome.FAILED:
        if (row.error or "").startswith("Traceback"):  # The program has printed it already.
            row = replace(row, error=None)
        complain(f"FAILED {failure_text([row])}")
        return
    if row.outcome == Outcome.SKIPPED:
        complain(f"{row.device}: {row.reason}")
    for finding in row.findings:
        complain("\n".join(["WARNING", *finding_lines(finding)]))
