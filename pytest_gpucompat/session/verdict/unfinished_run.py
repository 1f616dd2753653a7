"""What the report files and the exit code say until a pytest run has a result, however early it ends."""

from __future__ import annotations

import contextlib
import os
import sys
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Callable, Generator, NoReturn, Sequence

import pytest

from ...matrix.facts import host_name
from ...report.text_safety import printable
from ...run.environment import host_in_job
from ...run.report_files import ReportFiles

if TYPE_CHECKING:
    from pluggy import Result

_PLUGIN_NAME = "gpucompat-unfinished-run"

RULE = "With the checks on, only the verdicts passed and cpu-only exit with 0."
_CODE_WAS_RESET = "a hook or plugin set the exit code to 0"


def unfinished_run_of(config: pytest.Config) -> UnfinishedRun:
    run: UnfinishedRun | None = config.pluginmanager.get_plugin(_PLUGIN_NAME)
    if run is None:
        run = UnfinishedRun()
        config.pluginmanager.register(run, _PLUGIN_NAME)
        config.pluginmanager.register(_LastExit(config, run.code_for_zero), "gpucompat-last-exit")
        config.add_cleanup(run.close)
    return run


class UnfinishedRun:
    """Keeps the report files, from before pytest has parsed its arguments.

    Life cycle: `mark_incomplete` takes the files over. A run that reaches its end sets `verdicts_code` and
    `has_result`. For any other, `close` writes why it did not.
    """

    def __init__(self) -> None:
        # Named once, because the name depends on variables that a conftest may change.
        self._machine = host_name()
        self.files = ReportFiles(self._machine)
        self.has_result = False
        self.verdicts_code: int = pytest.ExitCode.OK
        self._caught: BaseException | None = None
        self._callers_error = sys.exc_info()[1]  # pytest.main() may be called from an except block.

    def mark_incomplete(
        self, reports: Sequence[Path], baselines: Sequence[Path], junit: str | None, rank: object | None
    ) -> list[str]:
        """Take these files over, and return what is wrong with them. `rank` is that in a joined torchrun job."""
        self.files.host = host_in_job(self._machine, rank)
        self.files.use(reports, baselines)
        if junit:
            self.files.junit = Path(os.path.abspath(os.path.expanduser(os.path.expandvars(junit))))
        return self.files.mark_incomplete()

    def code_for_zero(self) -> int:
        """Return the best exit code that agrees with what the files say now."""
        return self.verdicts_code if self.has_result else pytest.ExitCode.INTERRUPTED

    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._caught = excinfo.value

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._caught = excinfo.value  # pytest.exit() comes here too.

    def close(self) -> None:
        """Report a failed start. pytest has no hook for one, but runs its cleanups while the exception is under way."""
        error = self._caught or sys.exc_info()[1]
        if isinstance(error, pytest.UsageError):
            error.args = tuple(printable(str(argument)) for argument in error.args)
        if self.has_result or error is None or error is self._callers_error or isinstance(error, KeyboardInterrupt):
            return
        if isinstance(error, SystemExit) and not error.code:
            error.code = int(pytest.ExitCode.TESTS_FAILED)
        # Late, so that torch's import can begin sooner.
        from ...report import terminal
        from .failed_start import explain_failed_start

        row, self.files.host_record = explain_failed_start(self.files.host, error)
        self.files.mark_incomplete([row])
        if not isinstance(error, pytest.UsageError):  # That explains itself.
            report = self.files.new_report([row], interrupted=True)
            with contextlib.suppress(OSError):
                print(*terminal.summary_lines(report), terminal.verdict_line(report), sep="\n", flush=True)


class _LastExit:
    """Has the last say on an exit code of 0, whether it comes from a late hook, from sys.exit or from os._exit."""

    def __init__(self, config: pytest.Config, code_for_zero: Callable[[], int]) -> None:
        """`code_for_zero`: what a process that tried to exit with 0 at this moment should exit with."""
        self._config = config
        self._code_for_zero = code_for_zero
        self._guard_os_exit()

    def _guard_os_exit(self) -> None:
        """GPU projects end with os._exit(0) to dodge a crash or a hang in a library's teardown."""
        real_exit = os._exit
        guarded_process: int | None = os.getpid()  # Not its forks.

        def _exit(status: int) -> NoReturn:
            if status == 0 and os.getpid() == guarded_process:
                status = self._correct("os._exit(0) was called")
            real_exit(status)

        def restore() -> None:
            nonlocal guarded_process
            guarded_process = None  # For those who have imported the name.
            if os._exit is _exit:
                os._exit = real_exit

        _exit.__module__, _exit.__qualname__ = "os", "_exit"  # So that it can still be pickled.
        os._exit = _exit
        # The caller of pytest.main() chooses its own exit code. A conftest's atexit handler does not.
        if not _is_the_program(self._config):
            self._config.add_cleanup(restore)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self) -> Generator[None, None, None]:
        yield
        # Of the wrappers that ask to be outermost, the last to register is.
        plugins = self._config.pluginmanager
        name = plugins.get_name(self)
        plugins.unregister(self)
        plugins.register(self, name)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_cmdline_main(self) -> Generator[None, Result[object], None]:
        outcome = yield
        error = outcome.excinfo[1] if outcome.excinfo else None
        if isinstance(error, SystemExit) and not error.code:
            error.code = self._correct("sys.exit(0) was called")
        elif error is None and not outcome.get_result():
            outcome.force_result(self._correct(_CODE_WAS_RESET))

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> Generator[None, None, None]:
        """Where a conftest turns the checks on, it is too late to wrap pytest_cmdline_main."""

        def undo_reset() -> None:
            session.exitstatus = session.exitstatus or self._correct(_CODE_WAS_RESET)

        self._config.add_cleanup(undo_reset)  # Cleanups follow the last hook.
        yield

    def _correct(self, what: str) -> int:
        code = self._code_for_zero()
        if code:
            with contextlib.suppress(OSError, ValueError):  # The stream may be full or closed.
                capture = self._config.pluginmanager.get_plugin("capturemanager")
                if capture:
                    capture.suspend()
                print(f"\ngpucompat: {what}. {RULE}", file=sys.stderr, flush=True)
        return code


def _is_the_program(config: pytest.Config) -> bool:
    """`pytest` and `python -m pytest` start in console_main. A run inside one of their tests has its own arguments."""
    from_console = any(frame.f_code.co_name.endswith("console_main") for frame, _ in traceback.walk_stack(None))
    return from_console and list(config.invocation_params.args) == sys.argv[1:]
