"""What `gpucompat verify` writes and says. It speaks on standard error, since standard output is the program's."""

from __future__ import annotations

import contextlib
import fcntl
import os
import sys
import time
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Callable, Iterator, Sequence
from xml.etree.ElementTree import Element, SubElement, tostring

from ..matrix.facts import Matrix
from ..model.hosts import unknown_host
from ..model.reports import Report, Row
from ..model.variables import recorded
from ..model.words import Outcome
from ..report.files import check_writable, discard, write_report
from ..report.junit import write_unfinished_junit
from ..report.reading import ReportError, read_report
from ..report.terminal import failure_text, finding_lines, verdict_line
from ..report.text_safety import printable
from ..report.wording import short
from ..suite.verification.tallies import tally_words
from ..workload.folder import Phase
from ..workload.launcher import Peers
from ..workload.ledger import Ledger
from .output import CommandError, complain

_SECONDS_BETWEEN_LINES = 5.0
_DOING = {Phase.COMPARING: "comparing"}


class Reports:
    """From the first moment to the result, the files say that the run has not finished."""

    def __init__(self, paths: Sequence[Path], host: str, peers: Peers) -> None:
        self._paths = [Path(str(path).replace("{host}", host)).expanduser().absolute() for path in paths]
        self._host = host
        created = datetime.now(timezone.utc).isoformat(timespec="seconds")
        self._report = Report({host: unknown_host()}, interrupted=True, created=created)
        self._write_files(self._report)
        # No host of a job ends before all have begun, so what that file holds from now on is this job's.
        in_json = [path for path in self._paths if path.suffix.lower() == ".json"]
        self._shared = in_json[0] if in_json and peers.node is not None else None

    @property
    def folder(self) -> Path | None:
        return self._paths[0].parent if self._paths else None

    def describe_host(self, matrix: Matrix, device: str) -> None:
        self._report.hosts[self._host] = {**matrix.to_dict(), "device": device, "environment": recorded(os.environ)}
        self._write(self._report)

    def so_far(self, rows: Callable[[], list[Row]]) -> None:
        """What stays if this process is killed."""
        if self._paths:
            with contextlib.suppress(CommandError):  # The last write will say so.
                self._write(replace(self._report, checks=rows()))

    def conclude(self, rows: list[Row], interrupted: bool = False) -> int:
        report = replace(self._report, checks=rows, interrupted=interrupted)
        for row in rows:
            if row.outcome == Outcome.FAILED:
                # The program has printed its own traceback.
                is_printed = (row.error or "").startswith("Traceback")
                complain(f"FAILED {failure_text([replace(row, error=None) if is_printed else row])}")
            elif row.outcome == Outcome.SKIPPED:
                complain(f"{row.device}: {row.reason}")
            elif row.findings:
                complain("\n".join(["WARNING", *finding_lines(row.findings[0])]))
        self._write(report)
        for path in self._paths:
            complain(f"report written to {path}")
        with contextlib.suppress(OSError):
            print(verdict_line(report), file=sys.stderr)
        return 0 if report.verdict.is_green else 1

    def _write(self, report: Report) -> None:
        if self._shared is None:
            self._write_files(report)
            return
        with _locked(self._shared.parent):
            with contextlib.suppress(ReportError):
                theirs = read_report(self._shared)
                rows = [row for row in theirs.checks if row.host != self._host]
                report = replace(report, hosts={**theirs.hosts, **report.hosts}, checks=[*rows, *report.checks])
            self._write_files(report)

    def _write_files(self, report: Report) -> None:
        failures = []
        for path in self._paths:
            try:
                _write_file(report, path)
            except (ValueError, OSError) as error:
                failures.append(f"cannot write {path}: {error.strerror}" if isinstance(error, OSError) else str(error))
                discard(path)
        if failures:
            raise CommandError(f"--report: {'; '.join(failures)}")


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):  # Without locks, a host's rows can be lost, and the report is incomplete.
            lock = held.enter_context(open(folder / ".gpucompat-lock", "a"))
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _write_file(report: Report, path: Path) -> None:
    if path.suffix.lower() != ".xml":
        check_writable(path)
        write_report(report, path)
    elif not report.checks:
        write_unfinished_junit(report, path)
    else:
        path.write_bytes(_junit(report))


def _junit(report: Report) -> bytes:
    """A row that verified nothing is a failure here, as it is for the exit code."""
    root = Element("testsuites")
    failed = [row for row in report.checks if not (row.verified or report.verdict.is_green)]
    suite = SubElement(root, "testsuite", name="gpucompat", tests=str(len(report.checks)), failures=str(len(failed)))
    SubElement(SubElement(suite, "properties"), "property", name="gpucompat.verdict", value=report.verdict)
    for row in report.checks:
        name = printable(f"{short(row.id)}[{row.device}]")
        case = SubElement(suite, "testcase", classname="gpucompat", name=name, time=str(row.seconds))
        if row in failed:
            SubElement(case, "failure", message=printable(row.reason or "")).text = failure_text([row])
        elif not row.verified:
            SubElement(case, "skipped", message=printable(row.reason or ""))
    return tostring(root, encoding="utf-8")


class Progress:
    def __init__(self, ledger: Ledger, on_news: Callable[[], None]) -> None:
        self._ledger, self._on_news = ledger, on_news
        self._wrong: set[str] = set()
        self._line = ""
        self._shown_at = time.monotonic()
        self._pause = _SECONDS_BETWEEN_LINES

    def show(self) -> None:
        ledger = self._ledger
        for wrong in ledger.wrong:
            if wrong.call.operator not in self._wrong:
                self._wrong.add(wrong.call.operator)
                complain(f"{wrong.call.operator} gave a wrong result; the program goes on")
                self._on_news()
        if not ledger.devices or time.monotonic() < self._shown_at + self._pause:
            return
        inside = "".join(f"; now {_DOING.get(each.phase, 'in')} {each.operator}" for each in ledger.unreturned()[:1])
        line = f"so far {tally_words(ledger.tally(ledger.devices))}{inside}"
        if line != self._line:
            complain(line)
            self._on_news()
            self._pause *= 1.2  # A long run's log is not flooded.
        self._line, self._shown_at = line, time.monotonic()
