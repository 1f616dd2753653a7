"""Logs as people have them, read in blocks and reduced to one form."""

from __future__ import annotations

import codecs
import gzip
import io
import re
import zlib
from typing import BinaryIO, Iterator

BLOCK = 256 << 10
_COLOUR = re.compile(rb"\x1b\[[0-9;?]{0,40}[A-Za-z]")
_ESCAPED_COLOUR = re.compile(rb"\\(?:u001[bB]|x1[bB]|033|e)\[[0-9;?]{0,40}[A-Za-z]")
_CODE_POINT = re.compile(rb"\\u([0-9a-fA-F]{4})")
# Quotes go because JSON escapes them and editors curl them; other bytes, because they may be anything.
_DROPPED = b"\"'`\\" + bytes(range(0x7F, 0x100))


def clean(data: bytes) -> bytes:
    """ASCII without colours, escapes or quotes. Line breaks are left to whoever splits it into words."""
    data = data.replace(b"\0", b"")  # UTF-16 that has lost its byte order mark.
    if b"\x1b" in data:
        data = _COLOUR.sub(b"", data)
    if b"\\" in data:
        data = _CODE_POINT.sub(_unescape, _ESCAPED_COLOUR.sub(b"", data))
        for escape in (b"\\n", b"\\r", b"\\t"):
            data = data.replace(escape, b" ")
    return data.replace(b"\xc2\xa0", b" ").translate(None, _DROPPED)


def _unescape(match: re.Match[bytes]) -> bytes:
    return chr(int(match[1], 16)).encode(errors="ignore")


class _Rewound(io.RawIOBase):
    """A pipe with the bytes that were sniffed put back."""

    def __init__(self, head: bytes, rest: BinaryIO) -> None:
        self._head, self._rest = head, rest

    def read(self, size: int = -1) -> bytes:
        head, self._head = self._head[:size], self._head[size:]
        return head + self._rest.read(size - len(head))


def read_blocks(stream: BinaryIO) -> Iterator[bytes]:
    head = stream.read(2)
    blocks = _gunzip(_Rewound(head, stream)) if head == b"\x1f\x8b" else _plain(_Rewound(head, stream))
    decoder = None
    for number, block in enumerate(blocks):
        if number == 0 and block.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) and block.count(0, 0, 64) > 8:
            decoder = codecs.getincrementaldecoder("utf-16")("ignore")
        yield decoder.decode(block).encode() if decoder else block


def _plain(stream: _Rewound) -> Iterator[bytes]:
    while block := stream.read(BLOCK):
        yield block


def _gunzip(stream: _Rewound) -> Iterator[bytes]:
    """A job that was killed leaves its archive cut short, and what came before is still worth reading."""
    pending, anything = b"", False
    try:
        with gzip.GzipFile(fileobj=stream) as archive:
            while piece := archive.read1(BLOCK):
                pending, anything = pending + piece, True
                if len(pending) >= BLOCK:
                    yield pending
                    pending = b""
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        if not anything:
            raise OSError(f"it is not a readable gzip file ({error})") from None
    yield pending
