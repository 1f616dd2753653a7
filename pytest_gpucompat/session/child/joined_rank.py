"""In a rank of the project's tests: its place in torch's default process group, and the upkeep between tests."""

from __future__ import annotations

import contextlib
import multiprocessing
import os

import torch
import torch.distributed as dist

from ...processes.child.rendezvous import local_store, start_process_group
from ...processes.jobs import Backend
from ..messages import RankSetup


def why_unavailable(setup: RankSetup) -> str | None:
    if not dist.is_available():
        return "needs torch.distributed, found a torch built without it"
    if setup.backend_is_required and setup.backend == Backend.NCCL and not dist.is_nccl_available():
        return "needs nccl, found a torch built without it"
    return None


class JoinedRank:
    """This process as a member of the default group.

    Making one waits for all the ranks. Around each test come `prepare_for_test`, `finish_queued_work` and
    `release_memory`. It serves until the process ends, or until a test destroys the group: see `has_its_group`.
    """

    def __init__(self, setup: RankSetup) -> None:
        self.setup = setup
        self.backend = setup.backend if dist.is_nccl_available() else Backend.GLOO
        self._on_gpu = setup.device != "cpu"
        multiprocessing.current_process().authkey = setup.authkey
        self.prepare_for_test()
        store = local_store(setup.store_file, setup.world_size)
        start_process_group(store, self.backend, setup.rank, setup.world_size, setup.device, setup.shares_gpus)
        self._group = dist.group.WORLD
        # NCCL connects on first use, which should not count against a test's deadline.
        token = torch.ones(1, device=setup.device)
        dist.all_reduce(token)
        token.cpu()

    def prepare_for_test(self) -> None:
        """Put back the rank's variables and its current GPU, which the last test may have changed."""
        os.environ.update(self.setup.variables)
        if self._on_gpu:
            torch.cuda.set_device(self.setup.device)

    def finish_queued_work(self) -> None:
        """Wait for queued kernels and collectives, whose errors and hangs belong to the test that queued them."""
        if self._on_gpu:
            torch.cuda.synchronize(self.setup.device)

    def release_memory(self) -> None:
        if self._on_gpu:
            with contextlib.suppress(RuntimeError):
                torch.cuda.empty_cache()

    @property
    def has_its_group(self) -> bool:
        """Whether the default group is still the one that the rank started with."""
        return dist.is_initialized() and dist.group.WORLD is self._group

    @property
    def collectives(self) -> int:
        """How many collectives the rank has entered. Always 0 where torch does not count them."""
        try:
            return int(self._group._get_sequence_number_for_group())
        except (AttributeError, RuntimeError):
            return 0
