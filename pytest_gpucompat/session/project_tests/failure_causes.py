"""In the process that runs tests: explain a project's own failures by a known cause, or by an earlier test."""

from __future__ import annotations

import re
import sys
import traceback
from typing import TYPE_CHECKING, Generator

import pytest

from ...model.findings import Finding
from ...report.terminal import finding_lines
from ..checks.items import CheckItem
from ..messages import set_poisoner

if TYPE_CHECKING:
    from pluggy import Result

    from ...diagnosis.facts import Facts

_MOST_FINDINGS = 3
# In pytest's rendering of an exception: its message, a frame's place, and what links two of them.
_NOT_SOURCE = re.compile(r"E |\S+:\d+: in |During handling of|The above exception was")
# Once the context is poisoned, an error with one of these words counts as a consequence.
_CUDA_FAILURE = re.compile(r"CUDA|CUBLAS|CUDNN|cuDNN|CUSOLVER|CUFFT|NCCL")


class FailureCauses:
    """Adds a short section to the report of a project's own failure, where it matches a known cause."""

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Result[pytest.TestReport], None]:
        report = (yield).get_result()
        if report.failed and call.excinfo and not isinstance(item, CheckItem):
            _add_section(report, explain_failure(messages_of(call.excinfo.value), report.capstderr))

    @pytest.hookimpl(tryfirst=True)
    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            raised = "\n".join(line for line in report.longreprtext.splitlines() if _NOT_SOURCE.match(line))
            raised = re.sub(r"(?m)^E ", "", raised)
            _add_section(report, explain_failure(raised, report.capstderr))


class Poisoning:
    """Notices the test after which CUDA fails for good, and marks its victims.

    It probes CUDA after each test until one has broken it, and from then on labels the failures that follow.
    """

    def __init__(self) -> None:
        self._poisoner: str | None = None

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Result[pytest.TestReport], None]:
        report = (yield).get_result()
        if self._poisoner is None:
            # After the teardown, when the test's own mocks are gone.
            if call.when == "teardown" and _context_is_poisoned():
                self._poisoner = item.nodeid
                set_poisoner(report, item.nodeid)
        elif report.failed and call.excinfo and _CUDA_FAILURE.search(call.excinfo.exconly()):
            set_poisoner(report, self._poisoner)
            text = f"  a consequence of {self._poisoner}, which poisoned this process's CUDA context"
            report.sections[:] = [
                *(section for section in report.sections if section[0] != "gpucompat"),
                ("gpucompat", text),
            ]


def explain_failure(raised: str, stderr: str, facts: Facts | None = None) -> list[Finding]:
    """Find the causes of an exception. Output can choose among those, but is never blamed on its own."""
    # Late, so that a run without failures does not load the diagnosis.
    from ...diagnosis.explaining import explain_failure_text

    return explain_failure_text(raised, facts, stderr)[:_MOST_FINDINGS]


def messages_of(error: BaseException | None) -> str:
    """Describe a chain of exceptions, without source lines or assertions, which may only quote an error."""
    messages, seen = [], set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if not hasattr(error, "findings") and not isinstance(error, pytest.fail.Exception):
            try:
                text = str(error)
            except Exception:
                text = ""
            compared = isinstance(error, AssertionError) and ("assert " in text or text.startswith("Regex pattern"))
            files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
            frames = "".join(f'File "{file}", line 1\n' for file in files)
            messages.append("" if compared else f"{frames}{type(error).__name__}: {text}")
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return "\nThe above exception was followed by:\n".join(reversed(messages))


def _add_section(report: pytest.TestReport | pytest.CollectReport, findings: list[Finding]) -> None:
    if findings:
        report.sections.append(
            ("gpucompat", "\n".join(line for finding in findings for line in finding_lines(finding)))
        )


def _context_is_poisoned() -> bool:
    """Tell whether CUDA fails for good. Only the contexts that the tests themselves have made are asked."""
    torch = sys.modules.get("torch")
    try:
        if torch and torch.cuda.is_initialized():
            for index in range(torch.cuda.device_count()):
                if torch._C._cuda_hasPrimaryContext(index):
                    torch.cuda.synchronize(index)
    except Exception as error:
        return "CUDA error" in str(error)
    return False
