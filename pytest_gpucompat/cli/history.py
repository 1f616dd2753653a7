"""`gpucompat history`: when each check broke or slowed, and what changed then."""

from __future__ import annotations

import argparse
from pathlib import Path

from ..report.files import Content, check_history_output, write_text
from ..report.history import HISTORY_RENDERERS, history_json, history_of, history_text
from ..report.reading import read_report
from .output import say
from .stored_reports import add_output_option, leaving_no_old_result, without_garbage_collection, writing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("reports", metavar="REPORT", nargs="+", help="one JSON report for each night, in any order")
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_output_option(parser, ".json, .md or .html")


def run(options: argparse.Namespace) -> int:
    outputs: list[Path] = options.output
    guard = leaving_no_old_result(outputs, options.reports, check_history_output, Content.HISTORY)
    with without_garbage_collection(), guard as unwritten:
        history = history_of((path, read_report(path)) for path in dict.fromkeys(options.reports))
        for path in outputs:
            with writing(path):
                write_text(HISTORY_RENDERERS[path.suffix.lower()](history), path)
            unwritten.remove(path)
    say(history_json(history) if options.json else history_text(history))
    return 0
