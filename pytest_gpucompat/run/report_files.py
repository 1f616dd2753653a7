"""The report files of one run of pytest, `gpucompat check` or `gpucompat verify`, which a job's tasks may share."""

from __future__ import annotations

import contextlib
import hashlib
import os
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Iterable, Iterator, Mapping, Sequence

from ..matrix.facts import machine_name
from ..model.findings import ReportError
from ..model.masking import mask_report
from ..model.reports import HostRecord, Report, Row, unknown_host
from ..options import spelled
from ..report.diff import Difference, compare
from ..report.files import check_report_output, check_writable, discard_report, locked, write_report
from ..report.hosts import is_described
from ..report.junit import write_junit
from ..report.merging import free_name
from ..report.reading import read_report
from ..report.wording import parse_timestamp

# For each launcher, the variables with a task's number, the count of tasks, and the name of this one launch.
_SCHEDULERS: tuple[tuple[str, str, tuple[str, ...]], ...] = (
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", ("SLURM_STEP_ID", "SLURM_RESTART_COUNT")),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid")),
)
_TASK_PER_RANK = ("RANK", "WORLD_SIZE", ())
_TASK_PER_NODE = ("GROUP_RANK", "GROUP_WORLD_SIZE", ())
# These tell some launches apart, but may also be the same for several.
_LAUNCH_HINTS = ("SLURM_JOB_ID", "TORCHELASTIC_RUN_ID")
# Where a launch has no name, a task that starts this long after the others belongs to another one.
_LONGEST_STAGGER = timedelta(hours=1)


def timestamp() -> str:
    """Return the time as a report's `created` holds it."""
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


def path_for_host(path: Path, host: str) -> Path:
    """Make a path absolute, with the host's name in place of `{host}`."""
    return Path(os.path.expanduser(str(path).replace("{host}", host))).absolute()


def latest_path(baseline: Path) -> Path:
    """Name the file for a result that may not replace the baseline."""
    return baseline.with_suffix(".latest.json")


@dataclass
class Written:
    """What came of writing a report."""

    # For each file that was written, the line that says so.
    notices: list[str] = field(default_factory=list)
    # For each file that was not, the reason.
    problems: list[str] = field(default_factory=list)


class ReportFiles:
    """The files that a run writes. From its first moment to its result, they say that it has not finished.

    Life cycle: `use` names the files. `mark_incomplete` replaces what an earlier run left in them, and may be called
    again whenever more is known, so that a killed run leaves what it had. `write` puts the result in them.

    Every write masks secrets, and refuses a file that is not a report. If the tasks of one job name the same file, it
    holds the report of them all.
    """

    def __init__(self, host: str, *, runs_a_program: bool = False) -> None:
        """`runs_a_program`: this is `gpucompat verify`, which is started wherever the user's program would be."""
        self.host = host
        # What is known of the host so far.
        self.host_record: HostRecord = unknown_host()
        self.paths: list[Path] = []
        # pytest's own JUnit file, which is only marked incomplete here.
        self.junit: Path | None = None
        self._option = "--report" if runs_a_program else spelled("report")
        self._created = timestamp()
        self._task = _Task.of(os.environ, runs_a_program)
        self._shared: _SharedReport | None = None
        self._baselines: set[str] = set()
        self._labels: dict[str, str] = {}
        self._baseline: Path | None = None

    def use(self, reports: Sequence[Path], baselines: Sequence[Path] = ()) -> None:
        """Name the files to write, and the baselines, which an unfinished run must not replace."""
        self.paths = [path_for_host(path, self.host) for path in reports]
        self._baselines = {os.path.realpath(path_for_host(path, self.host)) for path in baselines}
        shared = []
        for given, path in zip(reports, self.paths):
            if "{host}" not in str(given) and not self.is_baseline(path):
                shared.append(path)
        if not (self._task and shared):
            self._shared = None
        elif self._shared:
            self._shared.use(shared)
        else:
            self._shared = _SharedReport(self._task, shared)

    def describe_run(self, labels: Sequence[str], baselines: Sequence[Path]) -> None:
        """Take the labels (KEY=VALUE) and the baseline as given, for the report of a run that cannot start."""
        for label in labels:
            key, equals, value = label.partition("=")
            if key and equals:
                self._labels[key.strip()] = value.strip()
        if baselines:
            self._baseline = path_for_host(baselines[-1], self.host)

    def is_baseline(self, path: Path) -> bool:
        return os.path.realpath(path) in self._baselines

    def new_report(self, rows: Iterable[Row] = (), *, interrupted: bool = False) -> Report:
        """Make the report of this host with these rows, without secrets."""
        record: HostRecord = {"machine": machine_name(), **self.host_record}
        if self._labels:
            record.setdefault("labels", dict(self._labels))
        report = Report({self.host: record}, list(rows), interrupted, created=self._created)
        mask_report(report)
        return report

    def mark_incomplete(self, rows: Iterable[Row] = ()) -> list[str]:
        """Write the report of an unfinished run to every file. Return a line for each that cannot be written."""
        if not (self.paths or self.junit):
            return []
        report = self.new_report(rows, interrupted=True)
        problems, paths = [], []
        for path in self.paths:
            if self.is_baseline(path):
                try:
                    check_writable(path)  # A good result will go there.
                except ValueError as error:
                    problems.append(str(error))
                path = latest_path(path)
            paths.append(path)
        problems += self.write(report, paths, self._changes_before_failed_start(report)).problems
        problems = [f"{self._option}: {problem}" for problem in problems]
        if self.junit:
            try:
                write_junit(report, self.junit)
            except OSError as error:
                problems.append(f"--junitxml: cannot write {self.junit}: {error.strerror}")
        return problems

    def _changes_before_failed_start(self, report: Report) -> Difference | None:
        """Compare the report of a run that could not start with the baseline, since what changed may be the cause."""
        if not (report.checks and self._baseline):
            return None
        try:
            changes = compare(read_report(self._baseline), report)
        except ReportError:
            return None
        changes.gone = []  # No check ran.
        if not is_described(report.hosts[self.host]):
            changes.changes = []
        return changes

    def write(self, report: Report, paths: Sequence[Path] | None = None, changes: Difference | None = None) -> Written:
        """Write a report to the run's files, or else to `paths`. `changes` are those since the baseline."""
        written = Written()
        shared_paths = self._shared.paths if self._shared else []
        with self._shared.joined(report) if self._shared else contextlib.nullcontext(report) as whole_job:
            for path in self.paths if paths is None else paths:
                if path in shared_paths:
                    # The changes are known for this task alone.
                    self._write_file(whole_job, path, None, written)
                else:
                    self._write_file(report, path, changes, written)
        return written

    def _write_file(self, report: Report, path: Path, changes: Difference | None, written: Written) -> None:
        try:
            if path.suffix.lower() == ".xml":
                check_report_output(path)
                mask_report(report)
                write_junit(report, path)
            else:
                check_writable(path)
                check_report_output(path)
                write_report(report, path, changes)
        except ValueError as error:
            written.problems.append(str(error))
        except OSError as error:
            written.problems.append(f"cannot write {path}: {error.strerror}")
        else:
            written.notices.append(_written_words(path, report))
            return
        if not self.is_baseline(path):
            discard_report(path)  # An earlier green report must not pass for this run's.


def _written_words(path: Path, report: Report) -> str:
    """Return the line that announces a file. The verdict of a shared file may differ from this task's."""
    if any("task" in host for host in report.hosts.values()):
        return f"report written to {path}, which all tasks of the job share; so far its verdict is {report.verdict}"
    return f"report written to {path}"


@dataclass(frozen=True)
class _Task:
    """This process's place in a job of several."""

    job: str
    number: int
    count: int
    # No other launch has the same `job`.
    is_unique: bool

    @classmethod
    def of(cls, environ: Mapping[str, str], runs_a_program: bool = False) -> _Task | None:
        """Read the task from a launcher's variables. Return None for a process that runs alone.

        `runs_a_program`: this is `gpucompat verify`, which is started wherever the user's program would be.
        """
        if "SLURM_PTY_PORT" in environ and "TORCHELASTIC_RUN_ID" not in environ:
            return None  # A shell from `srun --pty` has a job's variables, but runs alone.
        launchers = list(_SCHEDULERS)
        if "TORCHELASTIC_RUN_ID" in environ:
            launchers.insert(
                0, _TASK_PER_NODE if runs_a_program else _TASK_PER_RANK
            )  # For verify, one rank reports for its node.
        elif runs_a_program:  # A pod has these set for all that runs in it, so they say little about a pytest.
            launchers.insert(0, _TASK_PER_RANK)
        for number_variable, count_variable, names in launchers:
            number, count = environ.get(number_variable, ""), environ.get(count_variable, "")
            if number.isdecimal() and count.isdecimal() and int(count) > 1:
                identity = repr([count, *map(environ.get, (*_LAUNCH_HINTS, *names))])
                job = hashlib.sha256(identity.encode()).hexdigest()[:16]
                return cls(job, int(number), int(count), any(name in environ for name in names))
        return None


class _SharedReport:
    """One report for all the tasks of a job, as under srun, mpirun or torchrun. They start and end in any order.

    The first `joined` decides whether the file holds this job or an earlier one, whose rows are dropped. Each later one
    replaces this task's part. A task that has not begun is a host without rows, which keeps the verdict from green.
    """

    def __init__(self, task: _Task, paths: Sequence[Path]) -> None:
        self._task = task
        self._has_begun = False
        self.use(paths)

    def use(self, paths: Sequence[Path]) -> None:
        """Name the files that the tasks share."""
        self.paths = list(paths)
        # Only JSON can be read back. If the user asked for none, a hidden file holds it.
        in_json = [path for path in paths if path.suffix.lower() == ".json"]
        self._store = in_json[0] if in_json else paths[0].with_name(f".{paths[0].name}.json")

    @contextlib.contextmanager
    def joined(self, own: Report) -> Iterator[Report]:
        """Yield the job's report. No other task writes until the block ends."""
        with locked(self._store):
            whole = self._join(self._stored(own), own)
            self._has_begun = True
            if self._store not in self.paths:
                with contextlib.suppress(OSError):  # The report beside it fails too, and says why.
                    write_report(whole, self._store)
            yield whole

    def _stored(self, own: Report) -> Report:
        """Read what the tasks of this job have written so far."""
        try:
            stored = read_report(self._store)
        except ReportError:
            return Report()
        tasks = [host["task"] for host in stored.hosts.values() if "task" in host]
        if not tasks or any(task.get("job") != self._task.job for task in tasks):
            return Report()
        if self._has_begun:
            return stored
        if any(task.get("number") == self._task.number for task in tasks):  # This task has run before.
            return Report()
        then, now = parse_timestamp(stored.created), parse_timestamp(own.created)
        if not self._task.is_unique and then and now and now - then > _LONGEST_STAGGER:
            return Report()
        return stored

    def _join(self, stored: Report, own: Report) -> Report:
        """Return the stored report with this task's part replaced."""
        task = self._task
        whole = replace(own, hosts={}, checks=[], created=max(stored.created or "", own.created or "") or None)
        for name, host in stored.hosts.items():
            if "task" in host and host["task"].get("number") != task.number:
                whole.hosts[name] = host
        whole.checks = [row for row in stored.checks if row.host in whole.hosts]
        for own_name, host in own.hosts.items():
            name = free_name(own_name, whole.hosts)
            whole.hosts[name] = host.copy()
            whole.hosts[name]["task"] = {"job": task.job, "number": task.number, "finished": not own.interrupted}
            whole.checks += [replace(row, host=name) for row in own.checks if row.host == own_name]
        begun = [host["task"] for host in whole.hosts.values()]
        whole.interrupted = not all(record.get("finished") for record in begun)
        for number in sorted(set(range(task.count)) - {record.get("number") for record in begun}):
            whole.hosts[f"(task {number}, which has not reported)"] = unknown_host()
        return whole
