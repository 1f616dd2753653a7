"""Ask a short-lived Python child for a JSON answer."""

from __future__ import annotations

import contextlib
import json
import subprocess
import sys
from typing import Sequence

from ..model.findings import DetectionError


class NoAnswerError(DetectionError):
    """The child did not answer in time."""


def ask_child(subject: str, arguments: Sequence[str], timeout: float) -> object:
    """Run Python with these arguments, and return the JSON on the last line of its output.

    The child gets this process's `sys.path` as its last argument. If it hangs or crashes, DetectionError names
    `subject`.
    """
    own_flags = {
        "-I": sys.flags.isolated,
        "-E": sys.flags.ignore_environment,
        "-s": sys.flags.no_user_site,
        "-B": sys.dont_write_bytecode,
    }
    flags = [flag for flag, is_set in own_flags.items() if is_set]
    # PYTHONWARNINGS=error would make a failure of the notice that some bindings give on import.
    flags.append("-Wignore")
    child = subprocess.Popen(
        [sys.executable, *flags, *arguments, json.dumps([str(entry) for entry in sys.path])],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )
    try:
        out, err = child.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        raise NoAnswerError(f"{subject} did not answer within {timeout:g} s") from None
    finally:
        child.kill()
        # A process stuck inside the driver cannot be reaped.
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.communicate(timeout=1)
    try:
        return json.loads(out.splitlines()[-1])
    except (IndexError, ValueError):
        last = "".join(err.decode(errors="replace").strip().splitlines()[-1:])
        raise DetectionError(f"{subject} crashed (status {child.returncode}) {last}".strip()) from None
