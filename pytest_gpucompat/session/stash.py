"""Values that a pytest process makes on first use and keeps for the session."""

from __future__ import annotations

from typing import Callable, TypeVar

import pytest

T = TypeVar("T")


def once_per_session(make: Callable[[pytest.Config], T]) -> Callable[[pytest.Config], T]:
    key: pytest.StashKey[T] = pytest.StashKey()

    def get(config: pytest.Config) -> T:
        if key not in config.stash:
            config.stash[key] = make(config)
        return config.stash[key]

    return get
