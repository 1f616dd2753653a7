"""Writing a report to a file."""

from __future__ import annotations

import contextlib
import json
import os
import uuid
from pathlib import Path

from ..model.reports import SCHEMA, Report
from .diff import Difference
from .markdown import render_markdown
from .page import render_html


def render_json(report: Report, difference: Difference | None = None) -> str:
    """A line for each host and each check: easy to grep, and far faster than indenting."""
    encode = json.JSONEncoder(default=vars).encode
    head = {"schema": SCHEMA, "verdict": report.verdict, **vars(report)}
    del head["hosts"], head["checks"]
    hosts = ",\n".join(f"{encode(name)}: {encode(host)}" for name, host in report.hosts.items())
    checks = ",\n".join(map(encode, map(vars, report.checks)))
    return f'{encode(head)[:-1]},\n"hosts": {{\n{hosts}\n}},\n"checks": [\n{checks}\n]}}\n'


_RENDERERS = {".json": render_json, ".md": render_markdown, ".html": render_html}


def check_writable(path: Path) -> None:
    """Raises ValueError now for a path that `write_report` would fail on later."""
    if path.suffix.lower() not in _RENDERERS:
        raise ValueError(f"{path} must end in {' or '.join(_RENDERERS)}, which chooses the format")
    try:
        if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
            raise ValueError(f"cannot write {path}: it is {'read-only' if path.is_file() else 'not a regular file'}")
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch = _beside(path)
        scratch.touch()
        scratch.unlink()
    except OSError as error:
        raise ValueError(f"cannot write {path}: {error.strerror}") from None


def write_report(report: Report, path: Path, difference: Difference | None = None) -> None:
    """A reader sees the old file or the new one, never a part."""
    data = _RENDERERS[path.suffix.lower()](report, difference).encode("utf-8", "backslashreplace")
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = _beside(path)
    try:
        with open(scratch, "xb") as stream:
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(scratch, path.resolve())
    finally:
        with contextlib.suppress(FileNotFoundError):
            scratch.unlink()


def discard(path: Path) -> None:
    """Do away with an earlier report that cannot be replaced. Neither way needs room on the disk."""
    with contextlib.suppress(OSError):
        if path.suffix.lower() in _RENDERERS and path.is_file() and os.access(path, os.W_OK):
            if os.access(path.resolve().parent, os.W_OK):
                path.resolve().unlink()
            else:
                os.truncate(path, 0)


def _beside(path: Path) -> Path:
    return path.resolve().with_name(f".gpucompat-{uuid.uuid4().hex[:8]}")
