"""Ask a short-lived Python child for a JSON answer."""

from __future__ import annotations

import contextlib
import json
import subprocess
import sys
from typing import Sequence

from ..model.errors import DetectionError


def ask_child(subject: str, arguments: Sequence[str], timeout: float) -> object:
    """The child gets this process's `sys.path` as its last argument, and answers on its last line."""
    isolation = {"-I": sys.flags.isolated, "-E": sys.flags.ignore_environment, "-s": sys.flags.no_user_site}
    isolation["-B"] = sys.dont_write_bytecode
    # PYTHONWARNINGS=error would make a failure of the notice that some bindings give on import.
    flags = [*(flag for flag, on in isolation.items() if on), "-Wignore"]
    child = subprocess.Popen(
        [sys.executable, *flags, *arguments, json.dumps([str(entry) for entry in sys.path])],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )
    try:
        out, err = child.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        raise DetectionError(f"{subject} did not answer within {timeout:g} s") from None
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
