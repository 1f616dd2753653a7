"""The architectures in a binary's device code. docs/audit.md describes the format."""

from __future__ import annotations

import struct
from collections import Counter
from typing import Callable, Iterator

from .architectures import Code
from .elf import BadBinary, Elf

_MAGIC = 0xBA55ED50
_KINDS = {1: "ptx", 2: "machine"}
_SUFFIXES = {0x100000: "a", 0x200000: "f"}
_CONTAINER = struct.Struct("<I2xHQ")
_ENTRY = struct.Struct("<H2xIQ8xHHI8xQ")
_MOST_PADDING = 4096


def read_device_code(elf: Elf) -> Counter[frozenset[Code]]:
    """How many containers, one for each compiled source file, hold each set of architectures."""
    found: Counter[frozenset[Code]] = Counter()
    with elf.opened() as descriptor:
        for section in elf.device_code:
            found.update(containers(lambda at, size: elf.read(descriptor, at, size), section.offset, section.size))
    return found


def containers(read: Callable[[int, int], bytes], at: int, size: int) -> Iterator[frozenset[Code]]:
    end = at + size
    while at + _CONTAINER.size <= end:
        magic, header, length = _CONTAINER.unpack(read(at, _CONTAINER.size))
        if magic != _MAGIC:
            gap = read(at, min(_MOST_PADDING, end - at))
            padding = len(gap) - len(gap.lstrip(b"\0"))
            if not padding:
                raise BadBinary(f"has device code in an unknown form at byte {at}")
            at += padding
            continue
        if header < _CONTAINER.size or at + header + length > end:
            raise BadBinary(f"has malformed device code at byte {at}")
        entries = frozenset(_entries(read, at + header, at + header + length))
        if entries:
            yield entries
        at += header + length


def _entries(read: Callable[[int, int], bytes], at: int, end: int) -> Iterator[Code]:
    while at + _ENTRY.size <= end:
        kind, header, payload, minor, major, architecture, flags = _ENTRY.unpack(read(at, _ENTRY.size))
        if header < _ENTRY.size or at + header + payload > end:
            raise BadBinary(f"has malformed device code at byte {at}")
        if kind in _KINDS:
            suffix = next((letter for bit, letter in _SUFFIXES.items() if flags & bit), "")
            yield Code(divmod(architecture, 10), suffix, (major, minor) if _KINDS[kind] == "ptx" else None)
        at += header + payload
