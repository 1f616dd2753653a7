"""Both ends of the pipes between pytest and the other Python, which may be of another version."""

from __future__ import annotations

import os
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Call:
    """A method of the other end. While it runs, that end may make calls in return."""

    method: str
    arguments: tuple[object, ...]


@dataclass(frozen=True)
class Reply:
    value: object = None
    error: Exception | None = None


def _path(text: str) -> Path:
    return Path(text)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        # The module that defines Path differs between versions of Python.
        return (_path, (str(value),)) if isinstance(value, Path) else NotImplemented


class Channel:
    def __init__(self, reading: int, writing: int) -> None:
        os.set_inheritable(reading, False)
        os.set_inheritable(writing, False)
        self._incoming, self._outgoing = os.fdopen(reading, "rb"), os.fdopen(writing, "wb")

    def send(self, message: Call | Reply) -> None:
        _Pickler(self._outgoing, protocol=5).dump(message)
        self._outgoing.flush()

    def receive(self, callee: object) -> Any:
        """The next reply's value, after answering the calls that come first. Raises EOFError if none can come."""
        while isinstance(message := pickle.load(self._incoming), Call):
            try:
                reply = Reply(getattr(callee, message.method)(*message.arguments))
            except (ValueError, OSError) as error:
                reply = Reply(error=error)
            self.send(reply)
        if message.error:
            raise message.error
        return message.value

    def close(self) -> None:
        self._incoming.close()
        self._outgoing.close()
