"""`gpucompat merge`: one report from those of several hosts."""

from __future__ import annotations

import argparse
import contextlib
import os
from pathlib import Path
from typing import Iterator, Sequence

from ..report.files import check_writable, discard, write_report
from ..report.merging import Merger
from ..report.reading import ReportError, read_report
from ..report.terminal import summary_lines, verdict_line
from ..report.text_safety import printable
from ..report.wording import some
from .memory import without_garbage_collection
from .output import CommandError, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("reports", metavar="REPORT", nargs="+")
    add_output_option(parser)
    parser.add_argument("--check", action="store_true", help="exit 1 unless the verdict is passed or cpu-only")


def add_output_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o", "--output", metavar="PATH", action="append", default=[], type=Path, help=".json, .md or .html; repeatable"
    )


def run(options: argparse.Namespace) -> int:
    if not (options.output or options.check):
        raise CommandError("merge needs -o PATH, --check, or both")
    merger = Merger()
    with without_garbage_collection(), leaving_no_old_result(options.output, options.reports) as unwritten:
        for source in dict.fromkeys(options.reports):
            merger.add(read_report(source))
        report = merger.report()
        for path in options.output:
            with writing(path):
                write_report(report, path)
            unwritten.remove(path)
        lines = [*summary_lines(report), verdict_line(report)]
    if merger.repeated:
        lines.insert(0, printable(f"given more than once, and counted once: {some(dict.fromkeys(merger.repeated))}"))
    say("\n".join(lines))
    return 1 if options.check and not report.verdict.is_green else 0


def _check(path: Path) -> None:
    try:
        check_writable(path)
    except ValueError as error:
        raise CommandError(str(error)) from None


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from None


@contextlib.contextmanager
def leaving_no_old_result(outputs: Sequence[Path], inputs: Sequence[str]) -> Iterator[list[Path]]:
    """If the command fails, a later step of the job would publish last night's file as tonight's."""
    unwritten = list(outputs)
    try:
        for path in outputs:
            _check(path)
        yield unwritten
    except BaseException as error:
        spared = set(map(os.path.realpath, inputs))
        removed = [str(path) for path in unwritten if os.path.realpath(path) not in spared and discard(path)]
        if removed and isinstance(error, (CommandError, ReportError)):
            raise CommandError(f"{error}; removed as out of date: {', '.join(removed)}") from None
        raise
