"""One run of `gpucompat check`: show its events, write its report, and choose its exit code."""

from __future__ import annotations

import contextlib
import os
import sys
import traceback
from typing import Callable, Sequence

from ..matrix.facts import host_name
from ..model.reports import Report, overall_outcome
from ..options import OptionError
from ..report.checklist import checklist, lines_in_checklist
from ..report.grouping import group_findings
from ..report.terminal import verdict_line
from ..report.text_safety import printable
from ..report.wording import family_of
from ..run import endings, reporting
from ..run.baseline import Expectations, read_baseline
from ..run.environment import Environment, host_in_job
from ..run.report_files import ReportFiles
from ..run.running import (
    CheckFinished,
    CheckProgress,
    ChecksSelected,
    HostDescribed,
    RunEvent,
    run_checks,
    send_host_name,
    start_and_run_checks,
)
from ..run.selection import CheckChoice, parse_keywords
from ..run.settings import GivenValues, Settings, read_settings
from .output import CommandError, complain
from .screen import Screen

# It makes the run, and sends its events.
_Runner = Callable[[Expectations, Callable[[RunEvent], None]], None]


class CheckRun:
    """Life cycle: make it, and call `here` or `elsewhere` once. Each returns the exit code.

    From the moment that the host has a name, the report files say that the run has not finished.
    """

    # These are known once the run has begun.
    _settings: Settings
    _builder: reporting.ReportBuilder

    def __init__(self, given: GivenValues, choice: CheckChoice, program: Sequence[str]) -> None:
        self._given = given
        self._choice = choice
        self._program = program
        self._files = self._files_for(host_name())
        self._screen = Screen(carry_on=True)
        self._host_is_described = False

    def here(self, environment: Environment | None) -> int:
        """Check this Python. `environment` is None if the settings are bad."""

        def run(expected: Expectations, send: Callable[[RunEvent], None]) -> None:
            assert environment
            environment.start()
            run_checks(environment, self._choice, expected, send)

        return self._run(self._given, run)

    def elsewhere(self, name: str | None) -> int:
        """Check the Python that the user named, or else this one as if it were another."""
        from ..run.other_python import OtherPythonEnded, other_python

        with contextlib.ExitStack() as stack:
            names: list[str] = []
            try:
                python = stack.enter_context(other_python(sys.executable if name is None else name))
                python.call(send_host_name, (), names.append)
            except (OptionError, OSError, OtherPythonEnded) as error:
                return self._refuse(f"cannot check {name or sys.executable}: {error}")
            except KeyboardInterrupt:
                self._files.mark_incomplete()
                return endings.EXIT_INTERRUPTED
            self._files = self._files_for(names[0])
            program = self._program if name is None else [*self._program, f"--python={python.executable}"]

            def run(expected: Expectations, send: Callable[[RunEvent], None]) -> None:
                try:
                    python.call(start_and_run_checks, (self._given, program, self._choice, expected), send)
                except OtherPythonEnded as error:
                    raise CommandError(str(error)) from None

            # Only the other Python can tell a misspelt condition from one of its libraries.
            return self._run({**self._given, "require": ()}, run)

    def _files_for(self, machine: str) -> ReportFiles:
        """Name the files from the values as given, so that they can also tell of a bad setting."""
        rank = os.environ.get("RANK", 0) if self._given["join"] else None
        files = ReportFiles(host_in_job(machine, rank))
        reports = [value.path for value in self._given["report"] if value.text]
        baselines = [value.path for value in self._given["baseline"] if value.text]
        files.use(reports, baselines)
        files.describe_run([value.text for value in self._given["label"]], baselines)
        return files

    def _run(self, given: GivenValues, run: _Runner) -> int:
        try:
            self._mark_incomplete()
            self._settings = read_settings(given)
            parse_keywords(self._choice.keywords)
            baseline = read_baseline(self._settings, self._files.host)
        except OptionError as error:
            return self._refuse(str(error))
        self._builder = reporting.ReportBuilder(self._settings)

        code = None
        try:
            run(Expectations.of(baseline, self._settings.accept), self._on_event)
        except KeyboardInterrupt:
            code = endings.EXIT_INTERRUPTED
        except Exception as error:
            self._screen.end()
            problem = str(error) if isinstance(error, OptionError) else endings.full_disk_message(error)
            if problem and not self._host_is_described:
                return self._refuse(problem)
            code = endings.EXIT_INTERRUPTED if problem else endings.EXIT_INTERNAL_ERROR
            if isinstance(error, CommandError):
                problem = str(error)
            complain(problem or f"internal error\n{traceback.format_exc()}")
        finally:
            self._screen.end()
        self._builder.interrupted = code is not None
        return self._conclude(baseline, code)

    def _mark_incomplete(self) -> None:
        problems = self._files.mark_incomplete()
        if problems:
            raise OptionError("; ".join(problems))

    def _refuse(self, problem: str) -> int:
        complain(problem)
        self._files.mark_incomplete([endings.refusal_row(self._files.host, "gpucompat check", problem)])
        return endings.EXIT_USAGE_ERROR

    def _on_event(self, event: RunEvent) -> None:
        host = self._files.host
        if isinstance(event, HostDescribed):
            # If this process is killed, what stays behind should say where it ran.
            self._files.host_record = {**event.record, "labels": dict(self._settings.labels)}
            self._mark_incomplete()
            self._host_is_described = True
            self._builder.describe(host, event.record)
            self._screen.show(reporting.header_lines(event.record, self._settings))
        elif isinstance(event, ChecksSelected):
            self._builder.expect(event.ids)
            self._builder.leave_out(event.left_out)
            if event.unchecked:
                self._builder.describe(host, {"unchecked": event.unchecked})
            self._screen.begin(len(event.ids))
        elif isinstance(event, CheckProgress):
            self._screen.show([printable(f"gpucompat: {event.text}")])
        elif isinstance(event, CheckFinished):
            self._builder.add(host, event.id, event.rows)
            self._screen.advance(family_of(event.id), overall_outcome(event.rows))

    def _conclude(self, baseline: Report | None, code: int | None) -> int:
        """Write and show the result. `code` is the exit code of a run that was cut short."""
        report = self._builder.report(self._files.host)
        result = reporting.conclude(report, self._settings, self._files, baseline)
        self._screen.show_checklist(checklist(report))
        already_shown = lines_in_checklist(report)
        lines: list[str] = []
        for line in result.lines():
            if lines and line.startswith(("FAILED ", "WARNING ")):
                lines.append("")
            if line not in already_shown:
                lines.append(line)
        if lines:
            lines.append("")
        lines.append(verdict_line(report))
        failures = [group for group in group_findings(report.checks) if group.finding.is_error]
        reproduced = set()
        for group in failures:
            finding = group.finding
            remedy = (finding.cause, *(finding.commands or [group.first.id]))
            if group.first.reproduce and remedy not in reproduced:
                reproduced.add(remedy)
                lines.append(printable(f"reproduce {finding.cause}: {group.first.reproduce}"))
        if failures and not self._settings.reports:
            lines.append("For the raw errors, add --report=report.html")
        self._screen.show(lines)
        if code is not None:
            return code
        if not report.checks:
            return endings.EXIT_NOTHING_SELECTED
        if report.verdict.is_green and not result.all_written:
            return endings.EXIT_USAGE_ERROR
        return endings.exit_code(report)
