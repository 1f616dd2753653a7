"""The folder through which the processes of one program are watched. All that is in it survives their crash."""

from __future__ import annotations

import contextlib
import json
import mmap
import os
import signal
from dataclasses import asdict, dataclass
from enum import IntEnum
from pathlib import Path
from typing import Mapping

from ..isolation.journal import Journal
from .messages import Message

VARIABLE = "GPUCOMPAT_VERIFY_FOLDER"
# Training programs give SIGUSR1 and SIGUSR2 meanings of their own.
DUMP_SIGNAL = signal.SIGRTMIN + 7
OLDEST_TORCH = (2, 4)

# Python imports this at start-up in the program and in all that it spawns. It then gives way to the host's own.
_SITECUSTOMIZE = """\
import importlib.util, os, sys

def _start(home):
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    sys.path.insert(0, home)
    try:
        import pytest_gpucompat
    finally:
        sys.path.remove(home)
    from pytest_gpucompat.workload.child import boot

    boot.start(here)
    ours = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, ours)

_start({home!a})
"""


@dataclass(frozen=True)
class Orders:
    # The kinds of device whose operators are compared.
    devices: tuple[str, ...]
    steps: int | None = None
    save_tensors: bool = False


class Folder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.journal = Journal(path)

    def prepare(self, orders: Orders) -> None:
        home = str(Path(__file__).parents[2])
        self.write("orders.json", json.dumps(asdict(orders)))
        self.write("sitecustomize.py", _SITECUSTOMIZE.format(home=home))

    def write(self, name: str, text: str) -> None:
        """A reader sees all of it or none."""
        scratch = self.path / f"{name}.{os.getpid()}"
        scratch.write_text(text)
        scratch.replace(self.path / name)

    def orders(self) -> Orders:
        return Orders(**json.loads((self.path / "orders.json").read_text()))

    def variables(self, environ: Mapping[str, str]) -> dict[str, str]:
        """With these, a Python process is watched from its start."""
        outer = environ.get(VARIABLE)
        others = [entry for entry in environ.get("PYTHONPATH", "").split(os.pathsep) if entry != outer]
        return {VARIABLE: str(self.path), "PYTHONPATH": os.pathsep.join([str(self.path), *others]).rstrip(os.pathsep)}

    def send(self, message: Message) -> None:
        with contextlib.suppress(FileNotFoundError):  # The process has outlived the verification.
            self.journal.send(message)

    def stacks(self, pid: int) -> Path:
        return self.path / f"stacks-{pid}"

    def readings(self) -> dict[int, Reading]:
        """By process id."""
        contents = {int(path.suffix[1:]): path.read_bytes() for path in self.path.glob("pulse.*")}
        return {pid: Reading.of(data) for pid, data in contents.items() if len(data) == _PULSE_BYTES}


class Phase(IntEnum):
    IDLE = 0
    REPEATED_CALL = 1
    FIRST_CALL = 2
    COMPARING = 3


# A pulse: the calls on the CPU and on each GPU, the phase, and the name of the latest operator.
_DEVICES = 129
_NAME_AT = 8 * (_DEVICES + 1)
NAME_BYTES = 120
_PULSE_BYTES = _NAME_AT + NAME_BYTES


class Pulse:
    """What a process is doing, in a mapped file, since a message for every call would be too slow."""

    def __init__(self, folder: Folder) -> None:
        try:
            with open(folder.path / f"pulse.{os.getpid()}", "w+b") as stream:
                stream.write(bytes(_PULSE_BYTES))
                stream.flush()
                self._bytes = mmap.mmap(stream.fileno(), _PULSE_BYTES)
        except FileNotFoundError:  # The process has outlived the verification.
            self._bytes = mmap.mmap(-1, _PULSE_BYTES)
        self._numbers = memoryview(self._bytes)[:_NAME_AT].cast("q")

    def count(self, gpu: int | None, padded_name: bytes) -> None:
        self._numbers[0 if gpu is None else gpu + 1] += 1
        self._bytes[_NAME_AT:] = padded_name

    def enter(self, phase: Phase) -> None:
        self._numbers[_DEVICES] = phase

    @property
    def calls(self) -> int:
        return sum(self._numbers[:_DEVICES])


@dataclass(frozen=True)
class Reading:
    # By device.
    calls: dict[str, int]
    phase: Phase
    operator: str

    @classmethod
    def of(cls, data: bytes) -> Reading:
        *counts, phase = memoryview(data)[:_NAME_AT].cast("q")
        calls = {f"cuda:{slot - 1}" if slot else "cpu": count for slot, count in enumerate(counts) if count}
        return cls(calls, Phase(phase), data[_NAME_AT:].decode(errors="replace").strip(" \0"))


def too_old(version: str) -> str | None:
    """The refusal of that version of torch, if it earns one."""
    release = tuple(int(part) for part in version.split(".")[:2] if part.isdigit())
    if len(release) < 2 or release >= OLDEST_TORCH:
        return None
    return f"verifying operators needs torch {'.'.join(map(str, OLDEST_TORCH))} or later, and this is torch {version}"
