"""Reading a log as people have it: a file or standard input, plain or compressed, of any size."""

from __future__ import annotations

import io
import sys
from typing import Iterator, cast

import webencodings
import xopen

from .matching import BLOCK
from .reading import Reader, Reading

# These optional accelerators drop the last block of an archive that is cut short, which is where the error is.
xopen.igzip = xopen.gzip_ng = None


def read_log(path: str) -> Reading:
    """Reads a file, or standard input for "-". Raises OSError if it cannot be read."""
    decoder = webencodings.IncrementalDecoder("utf-8")
    as_decoded, as_utf8 = Reader(), Reader()
    with sys.stdin.buffer if path == "-" else open(path, "rb") as file:
        for piece in _unpacked(file.fileno()):
            as_decoded.feed(decoder.decode(piece))
            # A log that PowerShell began in UTF-16 may have been continued by a program that writes UTF-8.
            if decoder.encoding is not webencodings.UTF8:
                as_utf8.feed(piece.decode(errors="replace"))
    decoded, continued = as_decoded.finish(), as_utf8.finish()
    return continued if (continued.hits or continued.chain) and not decoded.hits else decoded


def _unpacked(descriptor: int) -> Iterator[bytes]:
    """A job that was killed leaves its archive cut short, and what came before is still worth reading."""
    anything = False
    try:
        # With no name to go by, xopen goes by the content: browsers unpack a download and leave it named .gz.
        # With threads=0 it starts no thread and no other program.
        with open(descriptor, "rb", closefd=False) as file, xopen.xopen(file, "rb", threads=0) as stream:
            while piece := cast(io.BufferedIOBase, stream).read1(BLOCK):
                anything = True
                yield piece
    except Exception as error:  # Each decompressor has error classes of its own.
        if isinstance(error, OSError) and error.errno:
            raise
        if not anything:
            raise OSError(f"it is not a readable compressed file ({error})") from None
