"""Writing a report to a file."""

from __future__ import annotations

import contextlib
import json
import os
import uuid
from dataclasses import asdict
from pathlib import Path

from .model import SCHEMA, Report


def render_json(report: Report) -> str:
    return json.dumps({"schema": SCHEMA, "verdict": report.verdict, **asdict(report)}, indent=1) + "\n"


_RENDERERS = {".json": render_json}


def check_writable(path: Path) -> None:
    """Raises ValueError now for a path that `write_report` would fail on later."""
    if path.suffix.lower() not in _RENDERERS:
        raise ValueError(f"{path} must end in {' or '.join(_RENDERERS)}, which chooses the format")
    if path.is_dir():
        raise ValueError(f"{path} is a folder")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch = _beside(path)
        scratch.touch()
        scratch.unlink()
    except OSError as error:
        raise ValueError(f"cannot write {path}: {error.strerror}") from None


def write_report(report: Report, path: Path) -> None:
    """A reader sees the old file or the new one, never a part."""
    data = _RENDERERS[path.suffix.lower()](report).encode("utf-8", "backslashreplace")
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


def _beside(path: Path) -> Path:
    return path.resolve().with_name(f".gpucompat-{uuid.uuid4().hex[:8]}")
