"""The `gpucompat` command."""

from __future__ import annotations

import argparse
import contextlib
import gc
import io
import os
import sys
import traceback
from dataclasses import asdict
from pathlib import Path
from typing import Iterator, Sequence, TextIO

from .. import __version__
from ..report.reading import Merger, ReportError, read_report
from ..report.terminal import printable, printable_json


class _BadInput(Exception):
    pass


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="gpucompat", description="Tools beside `pytest --gpucompat`.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    matrix = commands.add_parser("matrix", help="show the GPUs, driver and libraries that conditions see")
    matrix.add_argument("--json", action="store_true", help="print JSON")
    matrix.set_defaults(run=_matrix)

    explain = commands.add_parser("explain", help="name the cause of the errors in a log")
    explain.add_argument("file", metavar="FILE|-", help="a log, plain or gzipped, or - for standard input")
    explain.add_argument("--here", action="store_true", help="the log is from this machine, so use its facts")
    explain.add_argument("--json", action="store_true", help="print JSON")
    explain.set_defaults(run=_explain)

    diff = commands.add_parser("diff", help="what changed between two JSON reports; exits 1 on a regression")
    diff.add_argument("old", metavar="OLD")
    diff.add_argument("new", metavar="NEW")
    diff.add_argument("--json", action="store_true", help="print JSON")
    diff.set_defaults(run=_diff)

    joining = commands.add_parser("merge", help="join the JSON reports of several hosts, or convert one")
    joining.add_argument("reports", metavar="REPORT", nargs="+")
    joining.add_argument(
        "-o",
        "--output",
        metavar="PATH",
        action="append",
        default=[],
        type=Path,
        help=".json, .md or .html; repeatable",
    )
    joining.add_argument("--check", action="store_true", help="exit 1 unless the verdict is passed or cpu-only")
    joining.set_defaults(run=_merge)

    options = parser.parse_args(arguments)
    try:
        return options.run(options)
    except (_BadInput, ReportError) as error:
        problem = " ".join(str(error).splitlines())
    except MemoryError:
        problem = "out of memory"
    except Exception:  # Python's own exit code would be 1, which stands for a regression or a failed fleet.
        problem = f"internal error\n{traceback.format_exc()}"
    with contextlib.suppress(OSError):
        _write(printable(f"gpucompat: {problem}"), sys.stderr)
    return 2


def _matrix(options: argparse.Namespace) -> int:
    from ..matrix.facts import Matrix
    from ..report.terminal import matrix_lines

    host = Matrix().to_dict()
    _say(printable_json(host) if options.json else "\n".join([*matrix_lines(host), f"Python {host['python']}"]))
    return 0


def _explain(options: argparse.Namespace) -> int:
    from ..diagnosis.clues import Host
    from ..diagnosis.reasoning import explain
    from ..diagnosis.text.logs import read_blocks
    from ..diagnosis.text.matching import hits_in
    from ..matrix.facts import Matrix
    from ..report.terminal import finding_lines

    try:
        with sys.stdin.buffer if options.file == "-" else open(options.file, "rb") as stream:
            hits = hits_in(read_blocks(stream))
    except OSError as error:
        raise _BadInput(f"cannot read {options.file}: {error.strerror or error}") from None
    findings = explain(hits, Host(Matrix()).facts() if options.here else None)
    if options.json:
        _say(printable_json({"findings": [asdict(finding) for finding in findings]}))
    elif findings:
        _say("\n\n".join("\n".join(finding_lines(finding)) for finding in findings))
    else:
        _say("  cause:     unknown: nothing in this log matches a known cause")
    return 0


def _diff(options: argparse.Namespace) -> int:
    from ..report.diff import compare

    with _without_garbage_collection():
        difference = compare(read_report(options.old), read_report(options.new))
    if options.json:
        _say(printable_json({"regression": difference.regression, **asdict(difference)}))
    else:
        _say(printable("\n".join(difference.lines())))
    return int(difference.regression)


def _merge(options: argparse.Namespace) -> int:
    from ..report.files import check_writable, write_report
    from ..report.terminal import some, summary_lines, verdict_line

    if not (options.output or options.check):
        raise _BadInput("merge needs -o PATH, --check, or both")
    try:
        for path in options.output:
            check_writable(path)
    except ValueError as error:
        raise _BadInput(str(error)) from None
    merger = Merger()
    with _without_garbage_collection():
        for path in dict.fromkeys(options.reports):
            merger.add(read_report(path))
        report = merger.report()
        for path in options.output:
            try:
                write_report(report, path)
            except OSError as error:
                raise _BadInput(f"cannot write {path}: {error.strerror}") from None
        lines = [*summary_lines(report), verdict_line(report)]
    if merger.repeated:
        lines.insert(0, printable(f"given more than once, and counted once: {some(dict.fromkeys(merger.repeated))}"))
    _say("\n".join(lines))
    return int(options.check and report.verdict not in ("passed", "cpu-only"))


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """A fleet's rows are many and none is garbage."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _say(text: str) -> None:
    try:
        _write(text, sys.stdout)
    except BrokenPipeError:
        pass  # The reader has had enough, as `head` does. The exit code still gives the result.
    except OSError as error:
        raise _BadInput(f"cannot write the output: {error.strerror}") from None


def _write(text: str, stream: TextIO) -> None:
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(errors="backslashreplace")
    try:
        print(text, file=stream, flush=True)
    except OSError:
        # Python would try what is left again as it exits, and change the exit code.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        raise
