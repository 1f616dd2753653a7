"""Keeping the commands fast on the reports of large fleets."""

from __future__ import annotations

import contextlib
import gc
from typing import Iterator


@contextlib.contextmanager
def without_garbage_collection() -> Iterator[None]:
    """A fleet's rows are many and none is garbage."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
