"""`gpucompat check --node-health`: one line and an exit code for a scheduler, in time whatever hangs.

The checks run as an ordinary `gpucompat check` in a child, so that this process can give up on them. Meanwhile a probe
asks the driver directly, since the checks need a working torch.
"""

from __future__ import annotations

import contextlib
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple, Sequence

from ..matrix.ask_child import NoAnswerError, ask_child
from ..model.findings import DetectionError, ReportError
from ..model.reports import Report
from ..model.words import DeviceKind, Outcome, Verdict
from ..processes.deadline import Deadline
from ..report.fleet import machines_to_drain
from ..report.reading import read_report
from ..report.text_safety import printable
from ..report.wording import UNKNOWN_CAUSE, first_error, short_id
from ..run.child import health_probe
from ..run.endings import sigterm_as_interrupt
from .output import say

# As node-problem-detector reads them.
HEALTHY = 0
HOST_AT_FAULT = 1
CANNOT_TELL = 2
_WORDS = {HEALTHY: "healthy", HOST_AT_FAULT: "faulty", CANNOT_TELL: "unknown"}

# Slurm kills a health check after 60 s.
_TOTAL_SECONDS = 50.0
# Without persistence mode, a healthy driver can take tens of seconds to start eight GPUs.
_DRIVER_SECONDS = 40.0
_STOP_SECONDS = 2.0
_CHECK_SECONDS = 15
# The checks of the hardware and its driver. The others test libraries.
_DEFAULT_CHECKS = "nvml_health or context or cublas or speed or burn"
_MAX_LINE_LENGTH = 200


class Health(NamedTuple):
    """An exit code, and the reason for it."""

    code: int
    reason: str


def check_node_health(command: Sequence[str], arguments: Sequence[str], chooses_checks: bool) -> int:
    """Run `command`, which is `gpucompat check`, with the user's arguments. Print one line, and return the code."""
    defaults = [f"--timeout={_CHECK_SECONDS}", "--diagnose=0"]
    if not chooses_checks:
        defaults += ["-k", _DEFAULT_CHECKS]
    try:
        with sigterm_as_interrupt(), tempfile.TemporaryDirectory(prefix="gpucompat-health-") as folder:
            health = _run_checks([*command, *defaults, f"--report={folder}/{{host}}.json", *arguments], Path(folder))
    except KeyboardInterrupt:
        health = Health(CANNOT_TELL, "interrupted")
    except OSError as error:
        health = Health(CANNOT_TELL, str(error))
    line = " ".join(printable(f"{_WORDS[health.code]}: {health.reason}").split())
    say(line[:_MAX_LINE_LENGTH])
    return health.code


def _run_checks(command: Sequence[str], folder: Path) -> Health:
    deadline = Deadline(_TOTAL_SECONDS)
    log = folder / "errors.txt"
    # No pipes: a process that is stuck in the driver would keep them open, and our caller waiting.
    with open(log, "wb") as errors:
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=errors)
    try:
        reported_fault = _ask_the_driver()
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(max(deadline.remaining, 0))
        has_finished = child.poll() is not None
    except NoAnswerError as error:
        return Health(HOST_AT_FAULT, str(error))
    finally:
        _stop(child)

    complaints = log.read_text(errors="replace").strip().splitlines()
    health = Health(CANNOT_TELL, complaints[-1] if complaints else f"the checks ended with status {child.returncode}")
    for path in folder.glob("*.json"):
        with contextlib.suppress(ReportError):
            health = health_of(read_report(path))
    if health.code != CANNOT_TELL:
        return health
    if reported_fault:
        return Health(HOST_AT_FAULT, reported_fault)
    return health if has_finished else Health(CANNOT_TELL, f"the checks did not finish within {_TOTAL_SECONDS:g} s")


def _ask_the_driver() -> str | None:
    """Return the fault that the driver reports, if any. Raise NoAnswerError if it hangs."""
    try:
        fault = ask_child("NVML", [health_probe.__file__], _DRIVER_SECONDS)
    except NoAnswerError:
        raise
    except DetectionError:  # The image's own copy of a library may have made it crash.
        return None
    return str(fault) if fault else None


def _stop(child: subprocess.Popen[bytes]) -> None:
    """End the checks, first so that they can write their reports. Their cleaner ends what they started."""
    for send_signal in (child.terminate, child.kill):
        send_signal()
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(_STOP_SECONDS)


def health_of(report: Report) -> Health:
    """Say what one host's report shows of the host itself."""
    for machine in machines_to_drain(report):
        for row, cause in machine.faults:
            if row.outcome == Outcome.FAILED:  # A warning takes no node out of service.
                place = "" if row.device == DeviceKind.CPU else f" on {row.device}"
                return Health(HOST_AT_FAULT, f"{cause}{place}: {row.reason}")
    for row in report.checks:
        if row.outcome == Outcome.FAILED:
            error = first_error(row)
            cause = error.cause if error else UNKNOWN_CAUSE
            return Health(
                CANNOT_TELL, f"{cause} in {short_id(row.id)}, which may not be the host's fault: {row.reason}"
            )
    if not report.verdict.is_green:
        return Health(CANNOT_TELL, "the checks were interrupted" if report.interrupted else "nothing was verified")
    if report.verdict == Verdict.PASSED:
        gpus = {row.device for row in report.checks if row.verified_on_gpu}
        return Health(HEALTHY, f"kernels were verified on {len(gpus)} GPU{'s' if len(gpus) > 1 else ''}")
    for host in report.hosts.values():
        for warning in host.get("warnings", ()):  # Such as a GPU on the bus that cannot be reached.
            return Health(CANNOT_TELL, warning)
    return Health(HEALTHY, "the checks passed, but no kernel ran on a GPU")
