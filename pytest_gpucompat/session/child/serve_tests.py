"""The script of an isolated test or of a rank: a pytest with its caller's options, which runs tests on order."""

from __future__ import annotations

import faulthandler
import json
import os
import signal
import sys

if __name__ == "__main__":
    with open(os.path.join(sys.argv[1], "start")) as stream:
        sys.path[:] = json.load(stream)["path"]

import pytest

from pytest_gpucompat.session.child.server import Server
from pytest_gpucompat.session.isolated_messages import STACKS_FILE, STDOUT_FILE, Start


def main(folder: str) -> int:
    with open(os.path.join(folder, "start")) as stream:
        start: Start = json.load(stream)
    flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
    os.dup2(os.open(os.path.join(folder, STDOUT_FILE), flags, 0o600), 1)
    faulthandler.register(signal.SIGUSR1, os.open(os.path.join(folder, STACKS_FILE), flags, 0o600))
    # What is captured dies with the process, unless it is passed on too. The last --capture holds.
    arguments = start["arguments"]
    arguments.insert(arguments.index("--") if "--" in arguments else len(arguments), "--capture=tee-sys")
    return pytest.main(arguments, plugins=[Server(folder, start)])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
