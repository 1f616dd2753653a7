"""`gpucompat matrix`: the GPUs, driver and libraries of this host."""

from __future__ import annotations

import argparse

from ..matrix.facts import Matrix
from ..report.terminal import matrix_lines
from ..report.text_safety import printable_json
from .output import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(options: argparse.Namespace) -> int:
    host = Matrix().to_dict()
    say(printable_json(host) if options.json else "\n".join([*matrix_lines(host), f"Python {host['python']}"]))
    return 0
