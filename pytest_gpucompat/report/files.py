"""Write a report to a file, in the format that its suffix names, and never over a file that the user needs."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import json
import os
import re
import uuid
from enum import Enum, auto
from pathlib import Path
from typing import Iterator, Sequence

from ..model.findings import ReportError
from ..model.masking import mask_report
from ..model.reports import SCHEMA, Report
from .diff import Difference
from .html import render_html
from .markdown import render_markdown
from .prometheus import render_prometheus
from .reading import is_too_large, read_report, size_limit

# How much of a file is read to tell what it holds.
_HEAD_BYTES = 2048


class Content(Enum):
    """What an existing file holds."""

    NOTHING = auto()
    RUN = auto()
    MERGED = auto()
    HISTORY = auto()
    FOREIGN = auto()


_HTML_START = r"<!doctype html>.*"
# How each of our files begins. The first that matches counts.
_BEGINNINGS = [
    (Content.MERGED, r'\{"schema": \d+, "verdict": "[\w-]+", "merged": true'),
    (Content.MERGED, r"## gpucompat: [\w-]+\s+<!-- merged -->"),
    (Content.MERGED, _HTML_START + r'<meta name="generator" content="gpucompat merge">'),
    (Content.MERGED, r"# gpucompat merge: [\w-]+\n"),
    (Content.RUN, r"# gpucompat run: [\w-]+\n"),
    (Content.RUN, r'\{"schema": \d+, "verdict": "[\w-]+", "merged": false'),
    (Content.RUN, r"## gpucompat: [\w-]+\r?\n"),
    (Content.RUN, _HTML_START + r"<title>gpucompat: [\w-]+</title>"),
    (Content.RUN, r'(<\?xml[^>]*>\s*)?<testsuites.*name="gpucompat\.verdict"'),
    (Content.HISTORY, r'\{\s*"nights": \[\s*\{[^}]*"verdict"'),
    (Content.HISTORY, r"## gpucompat history\r?\n"),
    (Content.HISTORY, _HTML_START + r"<title>gpucompat history</title>"),
]
_REASONS_TO_KEEP = {
    Content.RUN: "it is the report of a run",
    Content.HISTORY: "it is a history",
    Content.FOREIGN: "it is not a gpucompat report",
}


def render_json(report: Report, difference: Difference | None = None) -> str:
    """Render a report as the JSON that schema.json describes.

    Each host and each check gets one line, which is easy to grep and far faster to write than indented JSON.
    `difference` is ignored, and is there because all renderers are called alike.
    """
    encode = json.JSONEncoder(default=vars).encode
    # `content_of` recognises the file by its first three fields.
    head = {"schema": SCHEMA, "verdict": report.verdict, "merged": report.merged, **vars(report)}
    del head["hosts"], head["checks"]
    hosts = ",\n".join(f"{encode(name)}: {encode(host)}" for name, host in report.hosts.items())
    checks = ",\n".join(encode(vars(row)) for row in report.checks)
    unclosed_head = encode(head)[:-1]
    return f'{unclosed_head},\n"hosts": {{\n{hosts}\n}},\n"checks": [\n{checks}\n]}}\n'


_RENDERERS = {".json": render_json, ".md": render_markdown, ".html": render_html, ".prom": render_prometheus}


def check_writable(path: Path) -> None:
    """Raise ValueError now for a path that `write_report` would fail on later."""
    if path.suffix.lower() not in _RENDERERS:
        raise ValueError(f"{path} must end in {' or '.join(_RENDERERS)}, which chooses the format")
    try:
        if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
            raise ValueError(f"cannot write {path}: it is {'read-only' if path.is_file() else 'not a regular file'}")
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch = _scratch_file_beside(path)
        scratch.touch()
        scratch.unlink()
    except OSError as error:
        raise ValueError(f"cannot write {path}: {error.strerror}") from None


def write_report(report: Report, path: Path, difference: Difference | None = None) -> None:
    """Write a report without its secrets. `difference` is what changed since a baseline."""
    mask_report(report)
    render = _RENDERERS[path.suffix.lower()]
    data = render(report, difference).encode("utf-8", "backslashreplace")
    if render is render_json and is_too_large(len(data)):
        raise OSError(errno.EFBIG, f"it would be larger than {size_limit()}, so it could not be read back")
    _replace_file(path, data)


def write_text(text: str, path: Path) -> None:
    _replace_file(path, text.encode("utf-8", "backslashreplace"))


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep other runs, on any host, from this file while it is read and then replaced."""
    lock = path.resolve().with_name(f".{path.resolve().name}.lock")
    with contextlib.ExitStack() as held:
        # Some network file systems have no locks. Whatever else is wrong, the write itself will say.
        with contextlib.suppress(OSError):
            lock.parent.mkdir(parents=True, exist_ok=True)
            while True:
                stream = held.enter_context(open(lock, "a"))
                fcntl.flock(stream, fcntl.LOCK_EX)
                # Each holder removes the file, so the one that was waited for may no longer be the lock.
                with contextlib.suppress(FileNotFoundError):
                    if os.path.samestat(os.fstat(stream.fileno()), lock.stat()):
                        break
                stream.close()
            held.callback(remove, lock)
        yield


def discard_report(path: Path) -> None:
    """Remove an earlier report that could not be replaced. Any other file stays."""
    if path.suffix.lower() in _RENDERERS and _holds_a_report(path):
        remove(path)


def remove(path: Path) -> bool:
    """Remove a file or else empty it, which needs no room on the disk. Return whether that was done."""
    with contextlib.suppress(OSError):
        if path.is_file() and os.access(path, os.W_OK):
            if os.access(path.resolve().parent, os.W_OK):
                path.resolve().unlink()
            else:
                os.truncate(path, 0)
            return True
    return False


def _replace_file(path: Path, data: bytes) -> None:
    """Replace a file in one step, so that a reader sees the old one or the new one, and never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = _scratch_file_beside(path)
    try:
        with open(scratch, "xb") as stream:
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(scratch, path.resolve())
    finally:
        with contextlib.suppress(FileNotFoundError):
            scratch.unlink()


def _scratch_file_beside(path: Path) -> Path:
    return path.resolve().with_name(f".gpucompat-{uuid.uuid4().hex[:8]}")


def content_of(path: Path) -> Content:
    """Tell what a file holds, from its first bytes if possible."""
    if not os.path.isfile(path):
        return Content.NOTHING
    try:
        with open(path, "rb") as stream:
            head = stream.read(_HEAD_BYTES).decode("utf-8-sig", "replace")
    except OSError:
        return Content.FOREIGN
    if not head.strip():
        return Content.NOTHING
    for content, beginning in _BEGINNINGS:
        if re.match(beginning, head, re.DOTALL):
            return content
    try:  # An earlier release wrote it, or a tool has saved it in its own way.
        return Content.MERGED if read_report(path).merged else Content.RUN
    except ReportError:
        return Content.FOREIGN


def check_report_output(path: Path) -> None:
    """Raise ValueError unless a run may put its report here."""
    _check_replaceable(path, [Content.RUN, Content.MERGED])


def check_history_output(path: Path, inputs: Sequence[str]) -> None:
    """Raise ValueError unless `gpucompat history` may write here."""
    if path.suffix.lower() == ".prom":
        raise ValueError(f"{path} must end in .json or .md or .html: a history has no form for Prometheus")
    if is_among(path, inputs):
        raise ValueError(f"{path} is one of the reports, and the history would replace it")
    _check_replaceable(path, [Content.HISTORY, Content.MERGED])
    # Each night of a fleet is a merged report.
    if any(_are_both_merged(path, name) for name in inputs):
        raise ValueError(_refusal(path, "it is a merged report, as the nights are"))


def check_merge_output(path: Path, inputs: Sequence[str]) -> None:
    """Raise ValueError unless `gpucompat merge` may write here."""
    # A page can be made again from its JSON, and an input lives on in the result.
    if path.suffix.lower() != ".json" or is_among(path, inputs):
        _check_replaceable(path, [Content.RUN, Content.MERGED, Content.HISTORY])
        return
    _check_replaceable(path, [Content.MERGED, Content.HISTORY])
    # Merged reports may be merged again, so `-o racks/*.json` shows only in the names.
    for name in inputs:
        if _without_numbers(name) == _without_numbers(path) and _are_both_merged(path, name):
            raise ValueError(_refusal(path, f"it is one of a series with {name}"))


def is_among(path: Path, names: Sequence[str]) -> bool:
    return os.path.realpath(path) in map(os.path.realpath, names)


def _holds_a_report(path: Path) -> bool:
    return content_of(path) in (Content.RUN, Content.MERGED)


def _are_both_merged(path: Path, name: str) -> bool:
    return path.suffix == Path(name).suffix and content_of(path) == content_of(Path(name)) == Content.MERGED


def _without_numbers(path: str | Path) -> str:
    return re.sub(r"\d+", "0", os.path.abspath(path))


def _check_replaceable(path: Path, replaceable: list[Content]) -> None:
    """Raise ValueError if the file holds anything but one of these.

    Only our own files may be replaced, and no run's results by mistake. A forgotten name makes the next word of a
    command line the output, and that is often a file that the user needs.
    """
    content = content_of(path)
    if content != Content.NOTHING and content not in replaceable:
        raise ValueError(_refusal(path, _REASONS_TO_KEEP[content]))


def _refusal(path: Path, why: str) -> str:
    return f"will not replace {path}: {why}. If you left out the output's name, add it; otherwise remove the file first"
