"""Whole runs of `gpucompat check` that start no process, for testing what a run makes of its checks' results."""

import copy
import json
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

from pytest_gpucompat import Finding, Severity, check
from pytest_gpucompat.cli.commands import main
from pytest_gpucompat.matrix.hardware import Hardware
from pytest_gpucompat.model.words import Outcome
from pytest_gpucompat.processes.jobs import Failure, JobResult
from pytest_gpucompat.run import environment, registry, running

from .project import Result

PASSED = JobResult(Outcome.PASSED)
SKIPPED = JobResult(Outcome.SKIPPED, "its library went missing")
FAILED = JobResult(Outcome.FAILED, "it broke", Failure.ERROR)


def measured(rate, busy=False):
    findings = [Finding("device-busy", Severity.WARNING)] if busy else []
    return JobResult(Outcome.PASSED, measurements={"images": {"value": rate, "unit": "1/s"}}, findings=findings)


def never_called(run, name):
    raise AssertionError("the result is scripted")


class ScriptedRuns:
    def __init__(self, monkeypatch, capsys):
        self._monkeypatch = monkeypatch
        self._capsys = capsys
        monkeypatch.setattr(environment, "detect_hardware", lambda seconds: Hardware())
        # It would read every installed binary, for audits that these runs do not have.
        monkeypatch.setattr(running, "_prepare_while_gpus_are_detected", lambda environment: None)

    def check(self, *arguments, **results):
        """Each keyword makes a check `mine-cpu-NAME`. Its value is a JobResult, or a function that returns one."""

        def run_jobs(jobs, gpus):
            for job in jobs:
                result = results[json.loads(job.params)["name"]]
                yield job, result() if callable(result) else copy.deepcopy(result)

        declared = check("mine", params={"name": list(results)})(never_called)
        self._monkeypatch.setattr(registry, "built_in_checks", lambda: [declared])
        self._monkeypatch.setattr("pytest_gpucompat.processes.engine.Engine", lambda: Mock(run=run_jobs))
        return self.command("check", "--report=report.json", "--diagnose=0", *arguments)

    def command(self, *arguments):
        self._capsys.readouterr()
        code = main(list(arguments))
        out, err = self._capsys.readouterr()
        return Result(SimpleNamespace(returncode=code, stdout=out, stderr=err), Path("report.json"))
