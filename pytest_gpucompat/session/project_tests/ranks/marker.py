"""The marker `gpucompat_distributed`: its arguments, a test for each of its sizes, and the fixture's value."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Iterable

import pytest

from ....model.findings import did_you_mean
from ....processes.jobs import Backend

DISTRIBUTED = "gpucompat_distributed"
ISOLATED = "gpucompat_isolated"
_SIZE_PARAMETER = "gpucompat_world_size"
_ARGUMENTS = ("world_size", "backend", "timeout", "fresh")
_SIZE_OF_A_COPY = pytest.StashKey[int]()
_COPY = re.compile(r"\[ranks\d+\]$")


@dataclass
class Rank:
    """One process of a test that is marked `gpucompat_distributed`."""

    rank: int
    world_size: int
    # Such as "cuda:1" or "cpu".
    device: str
    # "nccl" or "gloo".
    backend: str
    # The current test's: empty when that starts, and the same in all its ranks.
    folder: Path


RANK = pytest.StashKey[Rank]()


def rank_of(config: pytest.Config) -> Rank:
    if RANK not in config.stash:
        pytest.fail(f"gpucompat_rank needs a test that is marked @pytest.mark.{DISTRIBUTED}", pytrace=False)
    return config.stash[RANK]


class MarkerError(ValueError):
    """A marker has an argument that it does not take."""


@dataclass(frozen=True)
class MarkerOptions:
    """What a test's markers ask for."""

    # None for a test that is only isolated.
    world_size: int | None
    backend: Backend | None
    timeout: float | None
    fresh: bool


def marker_options(item: pytest.Item) -> MarkerOptions:
    """Read a test's markers. Raises MarkerError for a mistake in them."""
    isolated = item.get_closest_marker(ISOLATED)
    mark = item.get_closest_marker(DISTRIBUTED)
    if isolated and (isolated.args or set(isolated.kwargs) - {"timeout"}):
        raise MarkerError(f"{ISOLATED} takes only timeout=SECONDS")
    timeout = _timeout(isolated) if isolated else None
    if mark is None:
        return MarkerOptions(None, None, timeout, fresh=True)
    for name in sorted(set(mark.kwargs).difference(_ARGUMENTS)):
        hint = did_you_mean(name, _ARGUMENTS) or f" It takes {', '.join(_ARGUMENTS)}."
        raise MarkerError(f"{DISTRIBUTED} has no argument {name!r}.{hint}")
    backend = _backend(mark)
    fresh = mark.kwargs.get("fresh", False)
    if not isinstance(fresh, bool):
        raise MarkerError(f"{DISTRIBUTED}: fresh must be True or False, not {fresh!r}")
    return MarkerOptions(_size_of(item, mark), backend, _timeout(mark) or timeout, fresh or isolated is not None)


def _backend(mark: pytest.Mark) -> Backend | None:
    given = mark.kwargs.get("backend")
    if given is None:
        return None
    try:
        return Backend(str(given).lower())
    except ValueError:
        raise MarkerError(f"{DISTRIBUTED}: backend must be 'nccl' or 'gloo', not {given!r}") from None


def _timeout(mark: pytest.Mark) -> float | None:
    seconds = mark.kwargs.get("timeout")
    is_number = isinstance(seconds, (int, float)) and not isinstance(seconds, bool)
    if seconds is None or (is_number and 0 < seconds < math.inf):
        return seconds
    raise MarkerError(f"{mark.name}: timeout must be a positive number of seconds, not {seconds!r}")


def _given_size(mark: pytest.Mark) -> object:
    if len(mark.args) + ("world_size" in mark.kwargs) > 1:
        raise MarkerError(f"{DISTRIBUTED} takes one world_size; write several as a list, such as world_size=[1, 2]")
    return mark.args[0] if mark.args else mark.kwargs.get("world_size", 2)


def _sizes(mark: pytest.Mark) -> list[int]:
    given = _given_size(mark)
    listed: list[object] = list(given) if isinstance(given, (list, tuple, range)) else [given]
    sizes = [size for size in listed if type(size) is int and size > 0]
    if not sizes or len(sizes) < len(listed):
        raise MarkerError(f"{DISTRIBUTED}: world_size must be a whole number from 1, or a list of them, not {given!r}")
    return list(dict.fromkeys(sizes))


def _size_of(item: pytest.Item, mark: pytest.Mark) -> int:
    sizes = _sizes(mark)
    size = item.stash.get(_SIZE_OF_A_COPY, parameters_of(item).get(_SIZE_PARAMETER))
    if isinstance(size, int) and size in sizes:
        return size
    if len(sizes) > 1:
        raise MarkerError(f"{DISTRIBUTED}: a list of sizes has to be written on the test, its class or its module")
    return sizes[0]


def parameters_of(item: pytest.Item) -> dict[str, object]:
    return item.callspec.params if hasattr(item, "callspec") else {}


def _listed_sizes(item: pytest.Item) -> list[int]:
    """Return the sizes that are given as a list. Mistakes are left for the test's setup, to stop no other test."""
    mark = item.get_closest_marker(DISTRIBUTED)
    try:
        return _sizes(mark) if mark and not isinstance(_given_size(mark), int) else []
    except MarkerError:
        return []


def parametrize_sizes(metafunc: pytest.Metafunc) -> None:
    """Make a test for each world size in the marker's list."""
    sizes = _listed_sizes(metafunc.definition)
    if sizes:
        metafunc.fixturenames.append(_SIZE_PARAMETER)
        metafunc.parametrize(_SIZE_PARAMETER, sizes, ids=[f"ranks{size}" for size in sizes])


def copy_for_sizes(
    collector: pytest.Class, nodes: Iterable[pytest.Item | pytest.Collector]
) -> list[pytest.Item | pytest.Collector]:
    """Give a unittest class a copy of each marked method for each size, since pytest does not parametrize those."""
    result: list[pytest.Item | pytest.Collector] = []
    for node in nodes:
        if not isinstance(node, pytest.Function) or hasattr(node, "callspec"):
            result.append(node)
        elif not _COPY.search(node.name):  # Otherwise it was made for a base class.
            result += [_copy(collector, node, size) for size in _listed_sizes(node)] or [node]
    return result


def _copy(collector: pytest.Class, method: pytest.Function, size: int) -> pytest.Function:
    name = f"{method.name}[ranks{size}]"
    setattr(collector.obj, name, getattr(collector.obj, method.name))
    copy = type(method).from_parent(collector, name=name)
    if hasattr(copy, "_id"):  # Since pytest 9.2, --lf finds a test only if its id holds the brackets apart.
        copy._id = copy._id.parse(copy.nodeid)
    copy.stash[_SIZE_OF_A_COPY] = size
    return copy
