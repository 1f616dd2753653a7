"""The options that watch every test of the project, with the checks on or off: leaks, and skips that must fail."""

from __future__ import annotations

import bisect
import contextlib
import functools
import gc
import heapq
import sys
import warnings
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Generator, Iterable, Iterator, NamedTuple

import pytest

from ...model.reports import ID_PREFIX
from ...report.text_safety import printable
from ..state import state_of
from .markers import READERS

if TYPE_CHECKING:
    from pluggy import Result
    from torch import Tensor

# On a teardown report: the bytes in use when the test began, and at their highest.
_PEAK_ATTRIBUTE = "gpucompat_peak_bytes"
_MOST_PEAKS = 5
_LEAK_ADVICE = (
    "Look for a tensor in a global, a class attribute, `self` or a hook that was not removed. "
    "What tests are meant to share belongs in a fixture of wider scope."
)

# cuBLAS keeps a workspace for each stream, of up to this size, and cuDNN a state for dropout. No tensor holds them.
# Freeing them, as torch's own leak check does, would break a CUDA graph that a fixture has captured.
_LARGEST_WORKSPACE = 128 << 20
_LIBRARIES_WITH_CACHES = ("torch", "triton")
_LRU_CACHE = type(functools.lru_cache(len))


def register_watchers(config: pytest.Config) -> None:
    settings, register = state_of(config).settings, config.pluginmanager.register
    if settings.fail_skips:
        register(_SkipsFail(), "gpucompat-skips")
    if settings.leaks:
        register(_Leaks(), "gpucompat-leaks")
        register(_Peaks(), "gpucompat-peaks")


class _SkipsFail:
    """`--gpucompat-skips=fail`: fails a marked test that was skipped."""

    # Here and not where reports are made, since those of a test in another process only pass through this hook.
    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None, None, None]:
        if report.skipped and not hasattr(report, "wasxfail") and any(name in report.keywords for name in READERS):
            reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
            report.outcome = "failed"
            report.longrepr = f"{reason}\nWith --gpucompat-skips=fail, every marked test has to run."
        yield


class _Leaks:
    """`--gpucompat-leaks`, in the process that runs the tests: fails the test that keeps GPU memory.

    It never imports torch or starts CUDA itself.
    """

    def __init__(self) -> None:
        self._before: set[_MemoryBlock] = set()
        self._inherited = 0
        self._passed = True
        # What fixtures of a wider scope than one test allocated, and the values of those that are set up.
        self._of_fixtures: set[_MemoryBlock] = set()
        self._fixture_values: dict[object, object] = {}
        self._reported: set[_MemoryBlock] = set()

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_setup(self) -> Generator[None, None, None]:
        if not self._passed:
            # The last failure's frames hold its tensors, and a new leak could hide at one of their addresses.
            for name in ("last_exc", "last_type", "last_value", "last_traceback"):
                vars(sys).pop(name, None)
            if _allocated_blocks():
                gc.collect()
        self._before, self._passed = _allocated_blocks(), True
        self._of_fixtures &= self._before
        self._reported &= self._before
        _reset_peak_bytes()
        self._inherited = _peak_bytes()
        yield

    @pytest.hookimpl(hookwrapper=True)
    def pytest_fixture_setup(self, request: pytest.FixtureRequest) -> Generator[None, Result[object], None]:
        if request.scope == "function":
            yield
            return
        before = _allocated_blocks()
        outcome = yield
        self._of_fixtures |= _allocated_blocks() - before
        if outcome.excinfo is None:
            self._fixture_values[request] = outcome.get_result()
            request.addfinalizer(lambda: self._fixture_values.pop(request))

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Result[pytest.TestReport], None]:
        report = (yield).get_result()
        self._passed &= report.passed and not hasattr(report, "wasxfail")
        if report.when != "teardown" or item.nodeid.startswith(ID_PREFIX):
            return
        setattr(report, _PEAK_ATTRIBUTE, [self._inherited, _peak_bytes()])
        if not self._passed:
            return
        getattr(item, "funcargs", {}).clear()  # pytest lets go of them only after this report.
        amount = self._leaked_bytes()
        if amount > 0:
            report.outcome = "failed"
            report.longrepr = (
                f"leak: the test kept {_format_bytes(amount)} of GPU memory after its teardown\n{_LEAK_ADVICE}"
            )

    def _leaked_bytes(self) -> int:
        if not _allocated_blocks() - self._before - self._of_fixtures:
            return 0
        gc.collect()
        now = _allocated_blocks()
        leaked = _leaked_blocks(now - self._before - self._of_fixtures, list(self._fixture_values.values()))
        # A test that only replaces what an earlier one leaked makes nothing worse.
        replaced = self._reported - now
        self._reported |= leaked
        return sum(block.size for block in leaked) - sum(block.size for block in replaced)


class _Peaks:
    """`--gpucompat-leaks`, in the process that talks to the user: lists the highest peaks of GPU memory."""

    def __init__(self) -> None:
        self._peaks: dict[str, int] = {}
        self._highest = 0

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        inherited, highest = getattr(report, _PEAK_ATTRIBUTE, (0, 0))
        self._highest = max(self._highest, highest)
        if highest - inherited > self._peaks.get(report.nodeid, 0):
            self._peaks[report.nodeid] = highest - inherited

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        terminalreporter.section("gpucompat: highest peaks of GPU memory")
        for test in heapq.nlargest(_MOST_PEAKS, self._peaks, key=self._peaks.__getitem__):
            terminalreporter.line(printable(f"{_format_bytes(self._peaks[test]):>10}  {test}"))
        if self._peaks:
            terminalreporter.line(
                f"with what it held from earlier tests, a process needed {_format_bytes(self._highest)}"
            )
        else:
            terminalreporter.line("no test took GPU memory from torch's caching allocator, so none was checked")


def _format_bytes(count: int) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} bytes"


class _MemoryBlock(NamedTuple):
    address: int
    size: int


def _started_cuda() -> ModuleType | None:
    cuda = sys.modules.get("torch.cuda")
    return cuda if cuda and cuda.is_initialized() else None


def _allocated_blocks() -> set[_MemoryBlock]:
    """Return what torch's caching allocator has handed out in this process."""
    cuda, found = _started_cuda(), set()
    with contextlib.suppress(RuntimeError):  # Other allocators keep no such record.
        for segment in cuda.memory_snapshot() if cuda else ():
            address = segment["address"]
            for block in segment["blocks"]:
                if block["state"] == "active_allocated":
                    found.add(_MemoryBlock(address, block["size"]))
                address += block["size"]
    return found


def _reset_peak_bytes() -> None:
    for cuda, device in _devices_in_use():
        cuda.reset_peak_memory_stats(device)


def _peak_bytes() -> int:
    """Return the most memory in use since the last reset, on the GPU where it was highest."""
    return max((cuda.max_memory_allocated(device) for cuda, device in _devices_in_use()), default=0)


def _devices_in_use() -> list[tuple[ModuleType, int]]:
    cuda = _started_cuda()
    with contextlib.suppress(RuntimeError):
        if cuda:
            return [(cuda, device) for device in range(cuda.device_count()) if cuda.max_memory_allocated(device)]
    return []


def _leaked_blocks(new: set[_MemoryBlock], fixture_values: Iterable[object]) -> set[_MemoryBlock]:
    """Those of the new blocks that belong to no wider fixture, no cache and no library's workspace."""
    if not new:
        return set()
    everything = gc.get_objects()
    holders = _holders(new, _tensors_among(everything))
    if holders:
        caches = [value for value in everything if type(value) is _LRU_CACHE]
        modules = [module for name, module in list(sys.modules.items()) if name.split(".")[0] in _LIBRARIES_WITH_CACHES]
        roots = [*fixture_values, *caches, *gc.get_referents(*modules)]
        for block in _holders(new, _tensors_among(_reachable(roots))):
            holders.pop(block, None)
            new = new - {block}
    # An output keeps its whole autograd graph alive, whose saved tensors Python cannot see.
    keeps_a_graph = any(tensor.grad_fn is not None for tensor in holders.values())
    return {block for block in new if block in holders or keeps_a_graph or block.size > _LARGEST_WORKSPACE}


def _reachable(roots: Iterable[object]) -> Iterator[object]:
    """It stops at modules, classes, functions and pytest's own objects, from which everything can be reached."""
    pending, seen = list(roots), set()
    while pending:
        value = pending.pop()
        if id(value) in seen or issubclass(type(value), (ModuleType, type, FunctionType)):
            continue
        seen.add(id(value))
        if not str(type(value).__module__).startswith(("_pytest", "pluggy")):
            yield value
            pending += filter(gc.is_tracked, gc.get_referents(value))


def _tensors_among(objects: Iterable[object]) -> Iterator[Tensor]:
    kind = sys.modules["torch"].Tensor
    tensors: list[Tensor] = [value for value in objects if issubclass(type(value), kind)]
    for tensor in tensors:
        yield tensor
        if tensor.is_leaf and tensor.grad is not None:
            yield tensor.grad


def _holders(candidates: set[_MemoryBlock], tensors: Iterable[Tensor]) -> dict[_MemoryBlock, Tensor]:
    """Return, for each of the blocks that one of these tensors holds, such a tensor."""
    ordered, found = sorted(candidates), {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for tensor in tensors:
            for address in _addresses(tensor):
                place = bisect.bisect(ordered, (address + 1,)) - 1
                if place >= 0 and address < ordered[place].address + ordered[place].size:
                    found[ordered[place]] = tensor
    return found


def _addresses(tensor: Tensor) -> list[int]:
    with contextlib.suppress(RuntimeError):  # Tensors that only describe data, or wrap others, have no storage.
        if tensor.is_sparse:
            return [tensor._indices().data_ptr(), tensor._values().data_ptr()]
        if "sparse" in str(tensor.layout):
            return [tensor.values().data_ptr()]
        return [tensor.data_ptr()]
    return []
