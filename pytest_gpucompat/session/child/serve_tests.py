"""The script of an isolated test or of a rank: a pytest with its parent's options, which runs tests on request."""

from __future__ import annotations

import json
import os
import sys

if __name__ == "__main__":
    with open(sys.argv[1]) as stream:
        sys.path[:] = json.load(stream)

import pytest

from pytest_gpucompat.processes.channel import ParentChannel, open_for_appending
from pytest_gpucompat.processes.stacks import enable_stack_dumps
from pytest_gpucompat.session.child.server import ChildPytestPlugin
from pytest_gpucompat.session.messages import STDOUT_FILE, ChildSetup


def main() -> int:
    parent = ParentChannel()
    setup: ChildSetup = parent.next_request()
    os.dup2(open_for_appending(parent.folder / STDOUT_FILE), 1)
    enable_stack_dumps(parent.folder)
    # What is captured dies with the process, unless it is passed on too. The last --capture holds.
    arguments = list(setup.arguments)
    end_of_options = arguments.index("--") if "--" in arguments else len(arguments)
    arguments.insert(end_of_options, "--capture=tee-sys")
    return pytest.main(arguments, plugins=[ChildPytestPlugin(parent, setup)])


if __name__ == "__main__":
    sys.exit(main())
