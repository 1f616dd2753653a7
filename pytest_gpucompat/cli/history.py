"""`gpucompat history`: when each check broke or slowed, and what changed then."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from ..report.files import write_text
from ..report.history import history_of
from ..report.history_formats import HISTORY_RENDERERS, history_json, history_text
from ..report.reading import read_report
from .memory import without_garbage_collection
from .merge import add_output_option, leaving_no_old_result, writing
from .output import CommandError, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("reports", metavar="REPORT", nargs="+", help="one JSON report for each night, in any order")
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_output_option(parser)


def run(options: argparse.Namespace) -> int:
    outputs: list[Path] = options.output
    nights = set(map(os.path.realpath, options.reports))
    for path in outputs:
        if os.path.realpath(path) in nights:
            raise CommandError(f"{path} is one of the reports, and the history would replace it")
    with without_garbage_collection(), leaving_no_old_result(outputs, options.reports) as unwritten:
        history = history_of((path, read_report(path)) for path in dict.fromkeys(options.reports))
        for path in outputs:
            with writing(path):
                write_text(HISTORY_RENDERERS[path.suffix.lower()](history), path)
            unwritten.remove(path)
    say(history_json(history) if options.json else history_text(history))
    return 0
