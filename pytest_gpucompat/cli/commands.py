"""The list of commands, and `main`, which loads and runs the one that is asked for."""

from __future__ import annotations

import argparse
import errno
import sys
import traceback
from importlib import import_module
from typing import Sequence

from .. import __version__
from ..model.findings import ReportError
from .output import CommandError, complain, say

# Each is a module of this package, with `add_arguments(parser)` and `run(options)`, which returns the exit code.
# `check` has `main(arguments)` instead, since its exit codes are pytest's, for bad options too.
COMMANDS = {
    "check": "check this machine's GPU stack, and name the cause and the fix of each failure",
    "verify": "run your own program, and compare each of its operators with float64 on the CPU",
    "matrix": "show the GPUs, driver and libraries that conditions see",
    "explain": "name the cause of the errors in a log",
    "diff": "what changed between two JSON reports; exits 1 on a regression",
    "merge": "join the JSON reports of several hosts, or convert one",
    "history": "when each check broke or slowed over the nights, and what changed then",
}
_DESCRIPTION = "Prove that a PyTorch GPU stack works."
_EXAMPLES = {
    "gpucompat check": "check this Python and its GPUs",
    "gpucompat check --python .venv": "check another environment, and install nothing into it",
    "gpucompat verify --steps 2 train.py": "check what your own program computes",
    "gpucompat explain job.log": "find out why a job failed",
}
_EXIT_ERROR = 2
_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command that the arguments name, and return its exit code."""
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        if not arguments:
            say(_overview())
            return 0
        if arguments[0] == "check":
            return import_module(".check", __package__).main(arguments[1:])
        options = _parse(arguments)
        return options.run(options)
    except (CommandError, ReportError) as error:
        complain(" ".join(str(error).splitlines()))
    except MemoryError:
        complain("out of memory")
    except Exception as error:  # Python's own exit code would be 1, which stands for a regression or a failed fleet.
        if _is_disk_full(error):
            complain(f"{error}. Free some space, or point TMPDIR at a folder that has room and can be written to.")
        else:
            complain(f"internal error\n{traceback.format_exc()}")
    return _EXIT_ERROR


def _overview() -> str:
    """Say what the commands do, and where to start."""
    lines = [f"gpucompat {__version__}: {_DESCRIPTION}", "", "Commands:"]
    lines += [f"  {name:<9}{summary}" for name, summary in COMMANDS.items()]
    lines += ["", "To start with:"]
    lines += [f"  {example:<38}{purpose}" for example, purpose in _EXAMPLES.items()]
    lines += ["", "gpucompat COMMAND --help lists the options of a command."]
    return "\n".join(lines)


def _is_disk_full(error: Exception) -> bool:
    """Tell whether a disk is full or read-only, or there is no temporary folder to write to."""
    if not isinstance(error, OSError):
        return False
    # What tempfile says, what FolderError says, and the name of a folder that could not be made
    signs = ("No usable temporary directory", "the temporary folder", "/gpucompat-verify-")
    return error.errno in _NO_SPACE or any(sign in str(error) for sign in signs)


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="gpucompat", description=_DESCRIPTION)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    chosen = next((word for word in arguments if word in COMMANDS), None)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary)
        if name == chosen and name != "check":
            module = import_module(f".{name}", __package__)
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser.parse_args(arguments)
