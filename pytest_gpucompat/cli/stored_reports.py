"""What `diff`, `history` and `merge` share: reading many reports fast, and leaving no outdated output behind."""

from __future__ import annotations

import argparse
import contextlib
import gc
from pathlib import Path
from typing import Callable, Iterator, Sequence

from ..model.findings import ReportError
from ..report.files import Content, check_writable, content_of, is_among, remove
from .output import CommandError


@contextlib.contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Pause the garbage collector, which would search a fleet's many rows in vain."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def add_output_option(parser: argparse.ArgumentParser, suffixes: str) -> None:
    parser.add_argument(
        "-o", "--output", metavar="PATH", action="append", default=[], type=Path, help=f"{suffixes}; repeatable"
    )


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write this file into the command's error."""
    try:
        yield
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from None


@contextlib.contextmanager
def leaving_no_old_result(
    outputs: Sequence[Path], inputs: Sequence[str], check: Callable[[Path, Sequence[str]], None], own: Content
) -> Iterator[list[Path]]:
    """Yield the outputs that are yet to be written. If the command fails, its earlier results among them are removed.

    Otherwise a later step of the job would publish last night's file as tonight's. `check` raises ValueError for a
    file that the command may not replace, and `own` is what the command writes.
    """
    unwritten, refusals = [], []
    for path in outputs:
        try:
            check_writable(path)
            check(path, inputs)
            unwritten.append(path)
        except ValueError as error:
            refusals.append(str(error))
    try:
        if refusals:
            raise CommandError(refusals[0])
        yield unwritten
    except BaseException as error:
        outdated = [path for path in unwritten if content_of(path) == own and not is_among(path, inputs)]
        removed = [str(path) for path in outdated if remove(path)]
        if removed and isinstance(error, (CommandError, ReportError)):
            raise CommandError(f"{error}; removed as out of date: {', '.join(removed)}") from None
        raise
