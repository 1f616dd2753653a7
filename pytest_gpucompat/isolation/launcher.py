"""In pytest's process: the fork server of one boot, and the way to start a worker with or without it."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from .child import entry
from .child_environ import environment_for
from .jobs import IMPORT_ALLOWANCE, Boot, JobResult
from .journal import Journal, describe_exit
from .starvation import Starvation
from .stuck_calls import native_call, preloaded_libraries, whole_call
from .workspace import Workspace, signal_group


class Launcher:
    def __init__(self, boot: Boot, workspace: Workspace, bytecode: Path | None) -> None:
        self._boot = boot
        self._workspace = workspace
        self._journal = workspace.journal()
        self._module = "Python"
        self._deadline = time.monotonic() + boot.timeout * IMPORT_ALLOWANCE
        self._starvation = Starvation()
        self.settled = False
        self.forkable = False
        # If a preload failed but torch imported, audits can still run.
        self.has_torch = False
        self.failure: JobResult | None = None
        self.facts: dict[str, Any] = {}

        boot_file = self._journal.folder / "boot"
        boot_file.write_text(json.dumps({key: getattr(boot, key) for key in ("path", "preload", "statements")}))
        self._environ = environment_for(boot, self._journal.folder, bytecode)
        self._environ[entry.BOOT_FILE] = str(boot_file)
        reading, self._requests = os.pipe()
        try:
            self._server = self._start(self._journal, reading)
        except OSError:
            os.close(self._requests)
            raise
        finally:
            os.close(reading)

    @property
    def import_output(self) -> str:
        return self._journal.read_output()

    @property
    def exit_code(self) -> int | None:
        return self._server.poll()

    def poll(self) -> bool:
        """Whether the imports have ended, well or badly."""
        if not self.settled:
            code = self.exit_code
            for event in self._journal.read():
                self._handle(event)
            if not self.settled and code is not None:
                self._fail("crash" if code < 0 else "exit", describe_exit(code))
            elif not self.settled:
                self._watch()
        return self.settled

    def launch(self, journal: Journal) -> subprocess.Popen[bytes] | None:
        """Start the worker for a journal's batch. Returns its process, unless the server forks it."""
        if self.forkable and self.exit_code is None:
            with contextlib.suppress(BrokenPipeError):
                os.write(self._requests, os.fsencode(journal.folder) + b"\0")
                return None
        return self._start(journal)

    def close(self) -> None:
        os.close(self._requests)
        if self.exit_code is None:
            signal_group(self._server.pid, signal.SIGKILL)

    def _start(self, journal: Journal, *pipe: int) -> subprocess.Popen[bytes]:
        arguments = [entry.__file__, str(journal.folder), *map(str, pipe)]
        return self._workspace.start(arguments, journal, self._environ, self._boot.cwd, pipe)

    def _watch(self) -> None:
        pid, seconds = self._server.pid, self._boot.timeout * IMPORT_ALLOWANCE
        if time.monotonic() > self._deadline + self._starvation.credit([pid], seconds):
            call = whole_call(pid, native_call(pid, preloaded_libraries(self._boot.environ)), self._journal)
            self._fail("hang", f"hung for {seconds:g} s", stuck=[asdict(call)])

    def _handle(self, event: dict[str, Any]) -> None:
        if event["event"] == "importing":
            self._module = event["module"]
            return
        self.settled, self.forkable, self.has_torch = True, event["forkable"], event["has_torch"]
        self.facts = {key: event[key] for key in ("loaded", "changes", "brought")}
        if event["failure"]:
            facts = {**self.facts, **event["failure"].pop("facts")}
            self.failure = JobResult(**event["failure"], output=self.import_output, root="import", facts=facts)

    def _fail(self, failure: str, what: str, **facts: Any) -> None:
        signal_group(self._server.pid, signal.SIGKILL)
        self.settled = True
        self.failure = JobResult(
            "failed",
            f"import {self._module} {what}",
            failure,
            output=self.import_output,
            root="import",
            facts={"failed_import": self._module, **facts},
        )
