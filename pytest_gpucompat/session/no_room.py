"""Telling, in any pytest process, that an error means a full temporary folder."""

from __future__ import annotations

import errno
import tempfile

from ..report.text_safety import printable

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def no_room(error: BaseException | None) -> str | None:
    """The line to print, if that is what the error means."""
    if not (isinstance(error, OSError) and error.errno in _NO_ROOM):
        return None
    where = f"gpucompat cannot write its temporary files in {tempfile.gettempdir()}"
    return printable(f"{where}: {error.strerror}. Make room, or set TMPDIR to another folder.")
