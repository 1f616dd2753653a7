"""What the kernel records of the calling process."""

from __future__ import annotations

import os
from pathlib import Path


def startup_environ() -> dict[str, str]:
    """The environment as it was when the process started, whatever has been set since. A fork has its parent's."""
    entries = Path("/proc/self/environ").read_bytes().split(b"\0")
    pairs = (os.fsdecode(entry).partition("=") for entry in entries if entry)
    return {name: value for name, _, value in pairs}
