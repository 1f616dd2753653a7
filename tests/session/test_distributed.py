"""gpucompat_distributed, with real ranks on the CPU. Each start of ranks costs seconds, so the runs are few."""

import re
import signal

from support.project import wait_until

HEAD = """
import ctypes, logging, os, sys, time, unittest, warnings, pytest
distributed = pytest.mark.gpucompat_distributed
def total(value=1):
    import torch, torch.distributed as dist
    tensor = torch.tensor([float(value)])
    dist.all_reduce(tensor)
    return tensor.item()
def log(*words):
    with open("log", "a") as stream:
        print(*words, file=stream)
"""

PASSING = """
@distributed(world_size=[1, 2])
@pytest.mark.parametrize("value", [1, 5])
def test_sum(gpucompat_rank, tmp_path, per_module, value, record_property):
    import measured
    me = gpucompat_rank
    assert (me.device, me.backend, me.folder) == ("cpu", "gloo", tmp_path)
    assert os.environ["RANK"] == os.environ["LOCAL_RANK"] == str(me.rank) == measured.name_of(me.rank)
    (tmp_path / str(me.rank)).touch()
    assert total(value) == value * me.world_size == value * int(os.environ["WORLD_SIZE"])
    assert len(list(tmp_path.iterdir())) == me.world_size
    os.write(1, b"native %d\\n" % me.rank)
    logging.warning("logged by %d", me.rank)
    warnings.warn("careful", FutureWarning)

class TestOld(unittest.TestCase):
    def setUp(self): self.size = int(os.environ["WORLD_SIZE"])
    @distributed([1, 2])
    def test_method(self): log("method", type(self).__name__, self.size, total())
class TestHeir(TestOld): pass

@distributed
def test_shares_memory_as_spawned_ranks_do(gpucompat_rank):
    import multiprocessing, torch.distributed as dist
    manager = multiprocessing.Manager() if gpucompat_rank.rank == 0 else None
    sent = [manager and manager.list([7])]
    kept = sent[0]
    dist.broadcast_object_list(sent)
    assert sent[0][0] == 7
    total()
@distributed
def test_all_skip(): pytest.skip("not today")
@distributed
@pytest.mark.gpucompat_requires("gpus>=99")
def test_needs_gpus(): pass
@distributed(backend="nccl")
def test_needs_nccl(): pass
@distributed(world_size=10**6)
def test_too_many(): pass
def test_torch_stays_out(): assert "torch" not in sys.modules
"""


def test_ranks_serve_many_tests_and_modules(project):
    project.write("helpers.py", HEAD)
    project.write("measured.py", "def name_of(rank):\n    if rank:\n        return '1'\n    return '0'\n")
    project.write("alone.py", "def work():\n    return 1\n")
    project.write(
        "conftest.py",
        """
        import os, pytest
        from helpers import log
        @pytest.fixture(scope="session")
        def per_session(gpucompat_rank):
            yield
            log("session", gpucompat_rank.world_size, gpucompat_rank.rank)
        @pytest.fixture(scope="module")
        def per_module(per_session, gpucompat_rank, request):
            yield
            log(request.module.__name__, gpucompat_rank.world_size, gpucompat_rank.rank)
        """,
    )
    project.write("test_a.py", "from helpers import *" + PASSING)
    project.write(
        "test_b.py",
        """
        from helpers import *
        @distributed
        def test_next_module(per_module): assert open("log").read().count("test_a") == 3
        @pytest.mark.gpucompat_isolated
        def test_isolated(): __import__("alone").work()
        """,
    )
    result = project.pytest("-rA", "-p", "pytest_cov", "--cov=measured", "--cov=alone", "--cov-fail-under=100")
    assert result.code == 0 and result.tally.startswith("12 passed, 4 skipped")
    log = (project.folder / "log").read_text().splitlines()
    sessions = sorted(line for line in log if line.startswith("session"))
    assert sessions == ["session 1 0", "session 2 0", "session 2 1"]
    assert {"method TestOld 1 1.0", "method TestHeir 2 2.0", "test_b 2 1"} <= set(log)
    for words in (
        "test_sum[5-ranks2]",
        "TestHeir::test_method[ranks1]",
        "FutureWarning: careful",
        "needs a GPU for nccl",
        "GiB of RAM for 1000000 ranks",
    ):
        assert words in result.out
    assert re.search(r"Captured stdout call \(rank 1\) -+\nnative 1\n", result.out)
    assert re.search(r"Captured log call \(rank 1\) -+\n.*logged by 1\n", result.out)
    assert project.processes() == []


FAILING = """
@distributed(timeout=500)
def test_asserts(gpucompat_rank):
    import torch.distributed as dist
    log(os.getpid())
    print("said by", gpucompat_rank.rank)
    try:
        assert [gpucompat_rank.rank] == [0]
        total()
    finally:
        dist.destroy_process_group()
@distributed
@pytest.mark.timeout(1, method="thread")
def test_hangs(gpucompat_rank):
    log(os.getpid())
    time.sleep(600) if gpucompat_rank.rank else total()
@distributed
@pytest.mark.xfail
def test_crashes(gpucompat_rank):
    log(os.getpid())
    total()
    ctypes.string_at(0) if gpucompat_rank.rank else total()
"""


def test_the_rank_at_fault_leads_the_report_and_all_are_replaced(project):
    project.write("test_it.py", HEAD + FAILING)
    result = project.pytest("-n1")
    assert result.tally == "3 failed"
    for words in (
        "test_asserts - rank 1: assert [1] == [0]",
        "said by 0",
        "no result within 1 s; rank 1 never reached the collective",
        "rank 0 waits in all_reduce",
        "rank 1 was killed by SIGSEGV",
    ):
        assert words in result.out
    assert result.out.count("in test_hangs") == 2 and "by peer" not in result.out
    assert len(set((project.folder / "log").read_text().split())) == 6
    assert project.processes() == []


def test_a_rank_is_replaced_on_request_or_without_its_group_and_dies_with_pytest(project):
    tests = """
@distributed(1, fresh=True)
def test_fresh(): log(os.getpid())
@distributed(1)
def test_destroys():
    log(os.getpid())
    sys.modules["torch"].distributed.destroy_process_group()
@distributed(1)
def test_waits():
    log(os.getpid(), total())
    open("waiting", "w").close()
    time.sleep(600)
"""
    project.write("test_it.py", HEAD + tests)
    with project.start() as process:
        wait_until(lambda: (project.folder / "waiting").exists() or process.poll() is not None)
        process.send_signal(signal.SIGKILL)
    assert len(set((project.folder / "log").read_text().split())) == 4
    wait_until(lambda: not project.processes(), 20)


def test_last_failed_finds_one_size_of_a_unittest_method(project):
    tests = """
class TestOld(unittest.TestCase):
    @distributed([1, 2], timeout=0)
    def test_method(self): pass
"""
    project.write("test_it.py", HEAD + tests)
    assert project.pytest("-k", "ranks2").tally == "1 failed, 1 deselected"
    assert project.pytest("--lf").tally.startswith("1 failed")


MISTAKES = {
    "world_size=0": "world_size must be a whole number from 1",
    "world_size=[]": "world_size must be a whole number from 1",
    "world_size=[1, '2']": "not [1, '2']",
    "world_size=True": "not True",
    "1, 2": "write several as a list",
    "worldsize=2": "Did you mean 'world_size'?",
    "backend='mpi'": "backend must be 'nccl' or 'gloo'",
    "timeout=-1": "timeout must be a positive number",
    "fresh='no'": "fresh must be True or False",
}


def test_mistakes_fail_their_own_test_and_start_nothing(project):
    tests = [f"@pytest.mark.xfail\n@distributed({each})\ndef test_{n}(): pass\n" for n, each in enumerate(MISTAKES)]
    tests.append("def test_unmarked(gpucompat_rank): pass\n")
    project.write("test_it.py", HEAD + "".join(tests))
    result = project.pytest()
    assert result.tally == f"{len(MISTAKES)} failed, 1 error"
    for words in (*MISTAKES.values(), "gpucompat_rank needs a test that is marked"):
        assert words in result.out
