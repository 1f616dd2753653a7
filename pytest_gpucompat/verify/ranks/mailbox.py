"""How ranks compare values without waiting for each other: each leaves a file, and the last to come takes them all."""

from __future__ import annotations

import contextlib
import os
import pickle
from collections import deque
from typing import Any, Sequence

from ...processes.channel import encode
from ..directory import RunDirectory
from .journal import Journal, local_ranks

# A rank takes back what no other has answered after this many later posts, so that the folder stays small.
_MOST_POSTS = 2048


class Mailbox:
    """One rank's access to the posts of its job. It lives as long as the rank's journal, and raises no OSError."""

    def __init__(self, directory: RunDirectory, journal: Journal, world_size: int) -> None:
        self._directory = directory
        self._rank = journal.rank
        self._job = journal.folder
        self._folder = journal.folder / "posts"
        self._world_size = world_size
        self._local: set[int] = set()
        self._posted: deque[str] = deque()
        directory.attempt(lambda: self._folder.mkdir(exist_ok=True))

    def on_this_host(self, ranks: Sequence[int]) -> list[int]:
        """Return those of the ranks that can be compared, since they run under the same verification."""
        if len(self._local) < self._world_size:
            self._local = local_ranks(self._job)
        return [rank for rank in ranks if rank in self._local]

    def post(self, topic: str, ranks: Sequence[int], value: object) -> dict[int, Any]:
        """Leave a value. The last of the ranks on this host to do so gets all values by rank, and the others none."""
        paths = {rank: f"{self._folder}/{topic}.{rank}" for rank in self.on_this_host(ranks)}
        if self._rank not in paths or not self._directory.attempt(lambda: _write(paths[self._rank], value)):
            return {}
        if not all(map(os.path.exists, paths.values())):
            self._remember(paths[self._rank])
            return {}
        first = min(paths)
        values = {}
        try:
            # Two ranks may both find the set complete. Only one of them can rename the file.
            os.rename(paths[first], paths[first] + ".taken")
            paths[first] += ".taken"
            for rank, path in paths.items():
                with open(path, "rb") as stream:
                    values[rank] = pickle.load(stream)
                os.unlink(path)
        except OSError:
            return {}
        return values

    def _remember(self, path: str) -> None:
        self._posted.append(path)
        if len(self._posted) > _MOST_POSTS:
            with contextlib.suppress(OSError):
                os.unlink(self._posted.popleft())


def _write(path: str, value: object) -> None:
    with open(path + ".draft", "wb") as stream:
        stream.write(encode(value))
    os.rename(path + ".draft", path)
