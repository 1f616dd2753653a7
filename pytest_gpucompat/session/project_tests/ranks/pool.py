"""The rank groups of one pytest process: which devices each gets, and how it is kept from test to test."""

from __future__ import annotations

import os
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Sequence

import pytest

from ....matrix.hardware import Gpu
from ....processes.capacity import GPU_MEMORY_PER_PROCESS, available_ram, free_gib, usable_cores
from ....processes.deadline import Deadline
from ....processes.jobs import IMPORT_ALLOWANCE, Backend
from ...messages import RankSetup, TearDownCollectors
from ...state import once_per_session, skip_at_the_test, state_of
from .marker import DISTRIBUTED, MarkerOptions, parameters_of
from .rank_group import GroupResult, RankGroup

# GiB of RAM for a rank: torch alone, and with a CUDA context and its libraries.
_RAM_ON_THE_CPU = 0.25
_RAM_ON_A_GPU = 1.4
_NCCL_RANKS_PER_GPU = 2

# Ranks collect their files when they start. More would slow each replacement, and fewer would end reuse sooner.
_MOST_FILES = 30
# A short deadline for tests should not also cut short the import of torch.
_LEAST_START_SECONDS = 60.0


class RankPool:
    """Keeps one group for each layout, and under the layout None the process of an isolated test.

    It is made for the first such test, and registers itself as a plugin. `group_for` starts or reuses a group. After
    every test, marked or not, `finish_test` tears down the ranks' fixtures whose scope has ended, and ends the groups
    that are of no more use. The end of the session ends the rest.
    """

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._state = state_of(config)
        self._groups: dict[RankLayout | None, RankGroup] = {}
        # The session's distributed tests with their positions, and the file of each.
        self._positions: dict[pytest.Item, int] = {}
        self._files: list[str] = []
        # What fixtures raised when they were torn down outside their own test.
        self._teardown_errors: list[str] = []
        config.pluginmanager.register(self, "gpucompat-ranks")

    def group_for(
        self, item: pytest.Item, options: MarkerOptions, layout: RankLayout | None, switches: Sequence[str]
    ) -> RankGroup:
        """Return ranks that are ready for the test. Raises pytest's failure or skip if they cannot start."""
        group = self._groups.get(layout)
        if group and not options.fresh and group.alive and str(item.path) in group.files:
            # An error may have cut the last teardown short.
            self._tear_down_collectors(group, count_ending(group.collectors, item))
            if group.reusable:
                return group
        self._retire(layout)
        self._make_room_for(layout)

        group = RankGroup([str(item.path)] if options.fresh else self._files_from(item))
        self._groups[layout] = group
        result = self._start(group, options, layout, switches)
        if result.problem:
            self._retire(layout)
            pytest.fail(f"before the test could start, {result.problem}", pytrace=False)
        if group.ranks[0].unavailable:
            self._retire(layout)
            raise skip_at_the_test(group.ranks[0].unavailable)
        for rank in group.ranks:  # What the imports printed has been seen in this process already.
            rank.read_new_output("stdout")
            rank.read_new_output("stderr")
        return group

    def abandon(self, layout: RankLayout | None) -> None:
        """Kill a group at once, without tearing its fixtures down."""
        if layout in self._groups:
            self._groups[layout].complete = False
            self._retire(layout)

    def finish_test(self, item: pytest.Item, nextitem: pytest.Item | None) -> None:
        """End the ranks' fixtures that the next test does not share, as pytest does here. Raises what they raised."""
        for layout, group in list(self._groups.items()):
            if group.reusable and group.alive:
                self._tear_down_collectors(group, count_ending(group.collectors, nextitem))
            # After the last distributed test, those that follow get the GPUs to themselves.
            if not group.reusable or nextitem is None or self._is_last_distributed_test(item):
                self._retire(layout)
        errors, self._teardown_errors = self._teardown_errors, []
        if errors:
            pytest.fail("\n\n".join(errors), pytrace=False)

    # After pytest's own, so that an error here cannot keep it from tearing down its fixtures.
    @pytest.hookimpl(trylast=True)
    def pytest_runtest_teardown(self, item: pytest.Item, nextitem: pytest.Item | None) -> None:
        self.finish_test(item, nextitem)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        """End the groups that -x or Ctrl-C has left."""
        for layout in list(self._groups):
            self._retire(layout)

    def _start(
        self, group: RankGroup, options: MarkerOptions, layout: RankLayout | None, switches: Sequence[str]
    ) -> GroupResult:
        seconds = self._state.settings.timeout * IMPORT_ALLOWANCE
        if layout is None:
            return group.start(self._config, switches, [None], seconds)
        folder = self._state.engine.workspace.new_folder()
        setups = layout.rank_setups(folder, backend_is_required=options.backend is not None)
        return group.start(self._config, switches, setups, max(seconds, _LEAST_START_SECONDS))

    def _make_room_for(self, layout: RankLayout | None) -> None:
        """End the idle groups if the new processes could not run beside them."""
        idle = [other for other in self._groups if other]
        if not idle:
            return
        if layout is None:
            has_room = not any(gpu.exclusive for gpu in self._state.matrix.hardware.gpus)
        else:
            uses_gpus = any(other.on_gpus for other in (layout, *idle))
            has_room = _fits_beside(layout, idle, self._state.matrix.hardware.gpus if uses_gpus else ())
        if not has_room:
            for other in idle:
                self._retire(other)

    def _retire(self, layout: RankLayout | None) -> None:
        group = self._groups.get(layout)
        if group:
            if group.complete and group.alive:
                self._tear_down_collectors(group, len(group.collectors))
            del self._groups[layout]
            group.end()

    def _tear_down_collectors(self, group: RankGroup, count: int) -> None:
        if count <= group.ended_collectors:
            return
        group.ended_collectors = count
        group.lift_time_limits()
        result = group.request(TearDownCollectors(count), Deadline(self._state.settings.timeout))
        if result.problem:
            self._teardown_errors.append(result.problem)
        self._teardown_errors += [report.longreprtext for report in result.reports if report.failed]
        for rank in group.ranks:
            rank.output.clear()

    def _position_of(self, item: pytest.Item) -> int | None:
        """Return the test's place among the session's distributed tests."""
        if not self._positions:
            for test in item.session.items:
                if test.get_closest_marker(DISTRIBUTED):
                    self._positions[test] = len(self._files)
                    self._files.append(str(test.path))
        return self._positions.get(item)

    def _files_from(self, item: pytest.Item) -> list[str]:
        """Return the files for new ranks to collect: this test's, and those of the distributed tests after it."""
        position = self._position_of(item) or 0
        files = dict.fromkeys([str(item.path), *self._files[position:]])
        return list(files)[:_MOST_FILES]

    def _is_last_distributed_test(self, item: pytest.Item) -> bool:
        return self._position_of(item) == len(self._files) - 1


pool_of = once_per_session(RankPool)


def count_ending(collectors: Sequence[object], nextitem: pytest.Item | None) -> int:
    """Return how many of a test's collectors end before the next test."""
    staying = nextitem.listchain() if nextitem else []
    return sum(collector not in staying for collector in collectors)


@dataclass(frozen=True)
class RankLayout:
    """A device for each rank, and their back end. Tests with equal layouts can use the same ranks."""

    devices: tuple[str, ...]
    backend: Backend

    @property
    def on_gpus(self) -> bool:
        return self.devices[0] != "cpu"

    @property
    def ram(self) -> float:
        """The GiB of RAM that the ranks need."""
        return len(self.devices) * (_RAM_ON_A_GPU if self.on_gpus else _RAM_ON_THE_CPU)

    def rank_setups(self, folder: Path, backend_is_required: bool) -> list[RankSetup]:
        """Return what to tell each rank. They meet in `folder`."""
        world_size = len(self.devices)
        # Libraries take LOCAL_RANK for the index of a GPU. So ranks that share one count as on different hosts.
        ranks_per_host = len(set(self.devices)) if self.on_gpus else world_size
        threads_per_rank = max(usable_cores() // world_size, 1)
        common_variables = {
            "WORLD_SIZE": str(world_size),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(_free_port()),
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(threads_per_rank)),
        }
        authkey = os.urandom(32)
        setups = []
        for rank, device in enumerate(self.devices):
            host, local_rank = divmod(rank, ranks_per_host)
            variables = {
                **common_variables,
                "RANK": str(rank),
                "LOCAL_RANK": str(local_rank),
                "LOCAL_WORLD_SIZE": str(min(ranks_per_host, world_size - host * ranks_per_host)),
                "GROUP_RANK": str(host),
            }
            setup = RankSetup(
                rank=rank,
                world_size=world_size,
                device=device,
                backend=self.backend,
                backend_is_required=backend_is_required,
                shares_gpus=ranks_per_host < world_size,
                store_file=folder / "rendezvous",
                authkey=authkey,
                variables=variables,
            )
            setups.append(setup)
        return setups


def _free_port() -> int:
    """Find a port for a test that starts a group of its own. Our group meets through a file."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def choose_layout(item: pytest.Item, world_size: int, backend: Backend | None) -> RankLayout:
    """Choose the devices that a test's ranks run on.

    Raises a skip that says why for ranks that cannot be had, and a failure if a demanded GPU is absent.
    """
    state = state_of(item.config)
    if parameters_of(item).get("gpucompat_each_device") == "cpu" or state.own_device == "cpu":
        if backend == Backend.NCCL:
            raise skip_at_the_test("needs a GPU for nccl, found that the device is cpu")
        _skip_without_ram(world_size, _RAM_ON_THE_CPU)
        return RankLayout(("cpu",) * world_size, Backend.GLOO)

    gpus = state.matrix.hardware.gpus
    gpu_count = len(gpus) or state.matrix.usable_gpus or 1  # With none detected, the attempt to open one tells why.
    if backend is None:
        backend = Backend.GLOO if any(gpu.mig for gpu in gpus) else Backend.NCCL
    if world_size > gpu_count:
        problem = _why_gpus_cannot_be_shared(world_size, gpu_count, gpus, backend)
        if problem:
            raise skip_at_the_test(f"needs {world_size} ranks, found {problem}")
    _skip_without_ram(world_size, _RAM_ON_A_GPU)
    return RankLayout(tuple(f"cuda:{rank % gpu_count}" for rank in range(world_size)), backend)


def _why_gpus_cannot_be_shared(world_size: int, gpu_count: int, gpus: Sequence[Gpu], backend: Backend) -> str | None:
    if any(gpu.exclusive for gpu in gpus):
        return f"{gpu_count} exclusive-process GPU(s) of one rank each"
    if backend == Backend.NCCL and world_size > gpu_count * _NCCL_RANKS_PER_GPU:
        return f"{gpu_count} GPU(s) of at most {_NCCL_RANKS_PER_GPU} nccl ranks each"
    for position, gpu in enumerate(gpus):
        ranks = len(range(position, world_size, gpu_count))
        if ranks > 1 and ranks * GPU_MEMORY_PER_PROCESS > free_gib(gpu):
            return f"{free_gib(gpu):.1f} GiB free on cuda:{gpu.index}, too little for {ranks} of them"
    return None


def _skip_without_ram(world_size: int, gib_per_rank: float) -> None:
    needed = world_size * gib_per_rank
    if world_size > 2 and needed > available_ram():  # Two ranks are always tried.
        raise skip_at_the_test(f"needs {needed:g} GiB of RAM for {world_size} ranks, found {available_ram():.0f} GiB")


def _fits_beside(layout: RankLayout, idle: Sequence[RankLayout], gpus: Sequence[Gpu]) -> bool:
    """Tell whether idle ranks may stay while these start. They must leave the tests most of each GPU."""
    if 2 * layout.ram > available_ram():
        return False
    for gpu in gpus:
        ranks = sum(other.devices.count(f"cuda:{gpu.index}") for other in (layout, *idle))
        if ranks > 1 and (gpu.exclusive or ranks * GPU_MEMORY_PER_PROCESS > free_gib(gpu) / 3):
            return False
    return True
