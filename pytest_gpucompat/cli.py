"""The `gpucompat` command."""

from __future__ import annotations

import argparse
import json
from typing import Sequence

from . import __version__


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="gpucompat", description="Tools beside `pytest --gpucompat`.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    matrix = commands.add_parser("matrix", help="show the GPUs, driver and libraries that conditions see")
    matrix.add_argument("--json", action="store_true", help="print JSON")
    matrix.set_defaults(run=_matrix)

    options = parser.parse_args(arguments)
    return options.run(options)


def _matrix(options: argparse.Namespace) -> int:
    from .matrix.facts import Matrix
    from .report.terminal import matrix_lines

    host = Matrix().to_dict()
    print(
        json.dumps(host, indent=1)
        if options.json
        else "\n".join([*matrix_lines(host), f"Python {host['python']}"])
    )
    return 0
