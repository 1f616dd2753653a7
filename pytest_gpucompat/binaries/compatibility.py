"""Tell which GPUs and drivers can run a binary's device code, by NVIDIA's rules.

docs/audit.md has the sources of the rules, and describes the format in which a binary holds that code.
"""

from __future__ import annotations

import re
import struct
from collections import Counter
from typing import Callable, Iterator, NamedTuple, Tuple

from ..matrix.versions import release
from .elf import BadBinary, Elf

Version = Tuple[int, ...]

_CAPABILITIES_BY_NAME = {
    "maxwell": "5.0 5.2",
    "pascal": "6.0 6.1",
    "volta": "7.0",
    "turing": "7.5",
    "ampere": "8.0 8.6",
    "ada": "8.9",
    "hopper": "9.0",
    "blackwell": "10.0 12.0",
}
_FIRST_CUDA: dict[Version, str] = {
    (7, 0): "9.0",
    (7, 5): "10.0",
    (8, 0): "11.0",
    (8, 6): "11.1",
    (8, 7): "11.4",
    (8, 9): "11.8",
    (9, 0): "11.8",
    (10, 0): "12.8",
    (10, 1): "12.8",
    (10, 3): "12.9",
    (10, 7): "13.4",
    (11, 0): "13.0",
    (12, 0): "12.8",
    (12, 1): "12.9",
}
# The newest capability that each CUDA no longer knows.
_DROPPED_BY_CUDA = {"11.0": (3, 2), "12.0": (3, 7), "13.0": (7, 2)}
# Jetson's GPUs share no machine code with the cards of their generation.
_JETSON = {(5, 3), (6, 2), (7, 2), (8, 7), (10, 1), (11, 0)}
_CUDA_THAT_UNIFIED_ORIN = (13, 2)
# CUDA 13 renamed sm_101 to sm_110.
_THOR = {(10, 1), (11, 0)}
# Where PTX ISA x.y did not come with CUDA (x+4).y.
_CUDA_OF_ISA = {
    (6, 0): (9, 0),
    (6, 1): (9, 1),
    (6, 2): (9, 2),
    (6, 3): (10, 0),
    (6, 4): (10, 1),
    (6, 5): (10, 2),
    (8, 6): (12, 7),
    (8, 7): (12, 8),
    (8, 8): (12, 9),
}

# The first Linux driver of each CUDA. 495 to 520 and their like are short-lived branches.
_CUDA_OF_DRIVER = {
    384: "9.0",
    390: "9.1",
    396: "9.2",
    410: "10.0",
    418: "10.1",
    440: "10.2",
    450: "11.0",
    455: "11.1",
    460: "11.2",
    465: "11.3",
    470: "11.4",
    495: "11.5",
    510: "11.6",
    515: "11.7",
    520: "11.8",
    525: "12.0",
    530: "12.1",
    535: "12.2",
    545: "12.3",
    550: "12.4",
    555: "12.5",
    560: "12.6",
    565: "12.7",
    570: "12.8",
    575: "12.9",
    580: "13.0",
    590: "13.1",
    595: "13.2",
    610: "13.3",
    615: "13.4",
    620: "13.5",
}
# A branch's Windows drivers, which WSL2 shows, take the next numbers: 621.01 is of branch 620.
_NEWEST_DRIVER = max(_CUDA_OF_DRIVER) + 4
# From this CUDA on, a program runs on any driver of its major version.
_MINOR_COMPATIBILITY = 11

# A section of device code is a row of containers (fatbins), each with an entry for every architecture.
_CONTAINER_MAGIC = 0xBA55ED50
_ENTRY_KINDS = {1: "ptx", 2: "machine"}
_SUFFIX_OF_FLAG = {0x100000: "a", 0x200000: "f"}
_CONTAINER = struct.Struct("<I2xHQ")
_ENTRY = struct.Struct("<H2xIQ8xHHI8xQ")
_MOST_PADDING = 4096


class Code(NamedTuple):
    """Device code for one architecture: machine code such as sm_90a, or PTX such as compute_80."""

    capability: Version
    suffix: str = ""
    # The ISA version of PTX; None for machine code.
    isa: Version | None = None

    def __str__(self) -> str:
        return "{}_{}{}{}".format("compute" if self.isa else "sm", *self.capability, self.suffix)

    def runs_on(self, gpu: Version, driver_cuda: str | None = None, cuda: str | None = None) -> bool:
        """Whether this code runs on a GPU of that capability.

        `cuda` is the version that it was built with. Without `driver_cuda`, the driver is taken to know this PTX.
        """
        if self.isa and driver_cuda and self.needs_cuda > release(driver_cuda):
            return False
        if self.capability == gpu or {self.capability, gpu} == _THOR:
            return True
        if self.suffix == "a" or self.capability > gpu:
            return False
        if self.isa:
            return self.suffix != "f" or self.capability[0] == gpu[0]
        unified = gpu == (8, 7) and release(cuda or "") >= _CUDA_THAT_UNIFIED_ORIN
        if self.capability in _JETSON or (gpu in _JETSON and not unified and self.suffix != "f"):
            return False
        return self.capability[0] == gpu[0]

    @property
    def needs_cuda(self) -> Version:
        """The first CUDA whose driver can compile this PTX."""
        major, minor = self.isa or (0, 0)
        return _CUDA_OF_ISA.get((major, minor), (major + 4, minor))


def parse_targets(text: str) -> tuple[str, ...]:
    """Parse a list of architectures, in any of the usual spellings, into capabilities such as "8.9".

    Raises ValueError for a word that is not an architecture.
    """
    targets = []
    for word in re.findall(r"""[^,;\s'"]+""", text.lower().replace("+ptx", "")) or [text]:
        number = re.fullmatch(r"(?:sm|compute)?[_-]?(\d{1,2}?)\.?(\d)[af]?", word)
        if word in _CAPABILITIES_BY_NAME:
            targets += _CAPABILITIES_BY_NAME[word].split()
        elif number and int(number[1]) >= 3:
            targets.append(f"{int(number[1])}.{number[2]}")
        else:
            raise ValueError(f"{word!r} is not a GPU architecture; write it as sm_89, 8.9 or 89")
    return tuple(dict.fromkeys(targets))


def first_cuda_if_newer(capability: str, cuda: str | None) -> str | None:
    """Return the first CUDA that supported this GPU, if `cuda` is older than that."""
    first = _FIRST_CUDA.get(release(capability)[:2])
    if first and cuda and release(cuda) < release(first):
        return first
    return None


def cuda_that_dropped(capability: str, cuda: str | None) -> str | None:
    """Return the first CUDA that no longer supported this GPU, if `cuda` is that one or later."""
    for version, newest_dropped in _DROPPED_BY_CUDA.items():
        if cuda and release(capability) <= newest_dropped and release(cuda) >= release(version):
            return version
    return None


def parse_driver(text: str) -> str:
    """Parse a driver's version or branch, such as 535.104.05, 535 or R535. Raises ValueError."""
    number = re.fullmatch(r"[rv]?([1-9]\d\d(\.\d+){0,2})", text.strip("'\" ").lower())
    if number and release(number[1])[0] >= min(_CUDA_OF_DRIVER):
        return number[1]
    hint = ", not CUDA's" if re.fullmatch(r"\d\d?(\.\d+)*", text) else ""
    raise ValueError(f"{text!r} is not a driver for CUDA 9 or later; write the driver's version{hint}, such as 535")


def cuda_of_driver(driver: str) -> str | None:
    """Return the CUDA version that nvidia-smi shows for a driver, or None if the table does not cover it."""
    branch = release(driver)[0]
    earlier_branches = [first for first in _CUDA_OF_DRIVER if first <= branch]
    if not earlier_branches or branch > _NEWEST_DRIVER:
        return None
    return _CUDA_OF_DRIVER[earlier_branches[-1]]


def runs_on_driver(cuda: str, driver_cuda: str) -> bool:
    """Whether the machine code of a build for this CUDA runs. Its PTX is another question."""
    wanted = release(cuda)[:2]
    return release(driver_cuda) >= (wanted[:1] if wanted[0] >= _MINOR_COMPATIBILITY else wanted)


def first_driver(cuda: str) -> int | None:
    """Return the oldest driver branch that runs a build for this CUDA."""
    for branch, driver_cuda in _CUDA_OF_DRIVER.items():
        if runs_on_driver(cuda, driver_cuda):
            return branch
    return None


def read_device_code(elf: Elf) -> Counter[frozenset[Code]]:
    """Count the containers that hold each set of architectures. Each compiled source file has one container."""
    found: Counter[frozenset[Code]] = Counter()
    with elf.opened() as descriptor:
        for section in elf.device_code:
            found.update(
                containers(lambda offset, size: elf.read(descriptor, offset, size), section.offset, section.size)
            )
    return found


def containers(read: Callable[[int, int], bytes], offset: int, size: int) -> Iterator[frozenset[Code]]:
    """Yield the architectures of each container in a section. `read` takes an offset and a size."""
    end = offset + size
    while offset + _CONTAINER.size <= end:
        magic, header, length = _CONTAINER.unpack(read(offset, _CONTAINER.size))
        if magic != _CONTAINER_MAGIC:
            gap = read(offset, min(_MOST_PADDING, end - offset))
            padding = len(gap) - len(gap.lstrip(b"\0"))
            if not padding:
                raise BadBinary(f"has device code in an unknown form at byte {offset}")
            offset += padding
            continue
        if header < _CONTAINER.size or offset + header + length > end:
            raise BadBinary(f"has malformed device code at byte {offset}")
        entries = frozenset(_entries(read, offset + header, offset + header + length))
        if entries:
            yield entries
        offset += header + length


def _entries(read: Callable[[int, int], bytes], offset: int, end: int) -> Iterator[Code]:
    while offset + _ENTRY.size <= end:
        kind, header, payload, minor, major, architecture, flags = _ENTRY.unpack(read(offset, _ENTRY.size))
        if header < _ENTRY.size or offset + header + payload > end:
            raise BadBinary(f"has malformed device code at byte {offset}")
        if kind in _ENTRY_KINDS:
            suffix = next((letter for bit, letter in _SUFFIX_OF_FLAG.items() if flags & bit), "")
            isa = (major, minor) if _ENTRY_KINDS[kind] == "ptx" else None
            yield Code(divmod(architecture, 10), suffix, isa)
        offset += header + payload
