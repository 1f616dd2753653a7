"""gpucompat_distributed with NCCL, whose collectives are only queued, on however many GPUs there are."""

TESTS = """
import os, time, pytest, torch, torch.distributed as dist
distributed = pytest.mark.gpucompat_distributed

@distributed(world_size=[1, 2])
def test_sums(gpucompat_rank, gpucompat_device):
    me = gpucompat_rank
    assert me.backend == dist.get_backend() == "nccl"
    assert me.device == gpucompat_device == f"cuda:{torch.cuda.current_device()}" == f"cuda:{os.environ['LOCAL_RANK']}"
    tensor = torch.ones(3, device="cuda")
    dist.all_reduce(tensor)
    assert tensor.tolist() == [me.world_size] * 3

@distributed(timeout=3)
def test_queues_alone(gpucompat_rank):
    if gpucompat_rank.rank == 0:
        dist.all_reduce(torch.ones(3, device="cuda"))

@distributed
def test_asserts(gpucompat_rank):
    assert gpucompat_rank.rank == 0
    dist.barrier()

@distributed(world_size=1000)
def test_too_many(): pass
"""


def test_nccl_ranks(project):
    project.write("test_it.py", TESTS)
    result = project.pytest()
    assert result.tally.startswith("2 failed, 2 passed, 1 skipped")
    for words in ("rank 1 never reached the collective", "rank 1 of 2 failed first", "needs 1000 ranks"):
        assert words in result.out
    assert project.processes() == []
