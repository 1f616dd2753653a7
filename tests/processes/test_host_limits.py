"""What schedulers, shared memory and shared GPUs allow."""

import os

import pytest

from pytest_gpucompat.matrix.hardware import Gpu, device_nodes
from pytest_gpucompat.processes.capacity import Capacity, available_ram, usable_cores
from pytest_gpucompat.processes.child.rendezvous import needs_device_id, pose_as_a_host
from pytest_gpucompat.processes.jobs import Backend, Job, Startup

GIB = 2**30
JOB = "slurm/uid_1000/job_7"
CGROUPS = {
    "slurm-v1": {
        "proc/self/cgroup": f"5:memory:/{JOB}/step_0\n4:cpu,cpuacct:/{JOB}/step_0\n0::/system.slice\n",
        f"sys/fs/cgroup/memory/{JOB}/step_0/memory.limit_in_bytes": 2**63 - 4096,
        f"sys/fs/cgroup/memory/{JOB}/step_0/memory.stat": "total_rss 0",
        f"sys/fs/cgroup/memory/{JOB}/memory.limit_in_bytes": 8 * GIB,
        f"sys/fs/cgroup/memory/{JOB}/memory.stat": f"rss 0\ntotal_rss {GIB}",
        f"sys/fs/cgroup/cpu/{JOB}/step_0/cpu.cfs_quota_us": -1,
        f"sys/fs/cgroup/cpu/{JOB}/step_0/cpu.cfs_period_us": 100000,
        f"sys/fs/cgroup/cpu/{JOB}/cpu.cfs_quota_us": 250000,
        f"sys/fs/cgroup/cpu/{JOB}/cpu.cfs_period_us": 100000,
    },
    "docker-v1": {
        "proc/self/cgroup": "5:memory:/docker/abc\n4:cpu,cpuacct:/docker/abc\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": 8 * GIB,
        "sys/fs/cgroup/memory/memory.stat": f"total_rss {GIB}",
        "sys/fs/cgroup/cpu/cpu.cfs_quota_us": 300000,
        "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000,
    },
    "v2-with-a-tighter-parent": {
        "proc/self/cgroup": "0::/job/step\n",
        "sys/fs/cgroup/job/step/memory.max": 32 * GIB,
        "sys/fs/cgroup/job/step/memory.stat": "anon 0",
        "sys/fs/cgroup/job/step/cpu.max": "max 100000",
        "sys/fs/cgroup/job/memory.max": 8 * GIB,
        "sys/fs/cgroup/job/memory.stat": f"anon {GIB}",
        "sys/fs/cgroup/job/cpu.max": "300000 100000",
    },
}


def lay_out(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}")


@pytest.mark.parametrize("kind", CGROUPS)
def test_the_tightest_cgroup_limit_counts(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(64))
    lay_out(tmp_path, {"proc/meminfo": f"MemAvailable: {512 << 20} kB"})
    assert (usable_cores(tmp_path), available_ram(tmp_path)) == (64, 512)
    lay_out(tmp_path, CGROUPS[kind])
    assert (usable_cores(tmp_path), available_ram(tmp_path)) == (3, 7)


@pytest.mark.parametrize("ram, room", [(7, 2), (100, 8)])
def test_a_gpu_that_shares_the_ram_is_limited_by_it(ram, room):
    capacity = Capacity(7, ram, (Gpu(0, "Orin", "GPU-a", "8.7", shares_ram=True),))
    job = Job(Startup((), (), "."), "", "", "", "{}", ("cuda:0",), "")
    assert capacity.fits([job] * room) and not capacity.fits([job] * (room + 1))


@pytest.mark.parametrize(
    "files, nodes",
    [
        (["dev/nvidia0", "dev/nvidiactl"], ["nvidia0"]),
        (["dev/nvgpu/igpu0/ctrl"], ["ctrl"]),
        (["dev/dxg", "usr/lib/wsl/lib/libcuda.so.1"], ["dxg"]),
        (["dev/dxg", "usr/lib/wsl/lib/libd3d12.so"], []),
    ],
)
def test_device_nodes_of_cards_jetson_and_wsl2(tmp_path, files, nodes):
    lay_out(tmp_path, dict.fromkeys(files, ""))
    assert [node.name for node in device_nodes(tmp_path)] == nodes


def test_ranks_on_one_gpu_use_sockets_unless_the_user_named_a_network():
    plain, named = {"NCCL_MNNVL_ENABLE": "1"}, {"NCCL_NET": "IB"}
    pose_as_a_host(plain, 0)
    pose_as_a_host(named, 1)
    assert plain == {
        "NCCL_HOSTID": "gpucompat-0",
        "NCCL_MNNVL_ENABLE": "0",
        "NCCL_NET": "Socket",
        "NCCL_IB_DISABLE": "1",
    }
    assert named == {"NCCL_HOSTID": "gpucompat-1", "NCCL_MNNVL_ENABLE": "0", "NCCL_NET": "IB"}


@pytest.mark.parametrize("version, needed", [("1.9.0", False), ("2.14.1+cu130", False), ("2.15.0a0+git1", True)])
def test_nccl_is_bound_to_its_device_where_torch_would_guess_one(version, needed):
    assert needs_device_id(Backend.NCCL, version) == needed
    assert not needs_device_id(Backend.GLOO, version)


def test_checks_with_ranks_skip_on_a_torch_without_distributed(project):
    project.write(
        "jetson.py", "import torch.distributed as dist\ndist.is_available = lambda: False\ndel dist.FileStore"
    )
    result = project.checks("gpucompat::nccl", "gpucompat::inverse", "--gpucompat-preload=jetson")
    assert result.code == 0 and len(result.named("skipped")) == 3
    assert all("without torch.distributed" in result.rows[name]["reason"] for name in result.named("skipped"))
