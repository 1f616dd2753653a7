"""Naming the bad node of a joined run, with gloo between network namespaces."""

import json
import subprocess
import sys

from support.network import DATA, STORE_ADDRESS, Network

WRONG_SUMS = """
    import os, torch.distributed as dist
    real = dist.all_reduce
    if os.environ["SLURMD_NODENAME"] == "node2":
        dist.all_reduce = lambda tensor: (real(tensor), tensor.add_(1))
"""


def run_nodes(project, network, count, *arguments):
    """Run one joined check on every node. Return their exit codes, and their rows by machine."""
    command = [sys.executable, "-m", "pytest_gpucompat", "check", "--join", "--report=nodes/{host}.json", *arguments]
    environ = {**project.environ, "MASTER_ADDR": STORE_ADDRESS, "MASTER_PORT": "29500", "WORLD_SIZE": str(count)}
    environ.update(GLOO_SOCKET_IFNAME=DATA, CUDA_VISIBLE_DEVICES="-1")
    nodes = []
    for node in range(count):
        own = {**environ, "RANK": str(node), "SLURMD_NODENAME": f"node{node}"}
        nodes.append(subprocess.Popen(network.on(node, *command, "nccl-cpu-all_reduce"), cwd=project.folder, env=own))
    try:
        codes = [node.wait(500) for node in nodes]
    finally:
        for node in nodes:
            node.kill()
    rows = {}
    for path in project.folder.glob("nodes/*.json"):
        report = json.loads(path.read_text())
        (host,) = report["hosts"].values()
        (rows[host["machine"]],) = report["checks"]
    return codes, rows


def test_one_node_cut_off_one_wrong_and_one_slow_are_all_named(project):
    project.write("wrong_sums.py", WRONG_SUMS)
    with Network(5) as network:
        network.cut_off(1)
        network.throttle(4, "20mbit")
        codes, rows = run_nodes(project, network, 5, "--preload=wrong_sums", "--timeout=12")
    assert codes == [1] * 5 and project.processes() == []
    named = {(found["cause"], found["culprit"]): found for found in rows["node0"]["findings"]}
    assert "wrong values" in "\n".join(named["bad-node", "node2 (rank 2)"]["evidence"])
    assert {("bad-node", "node1 (rank 1)"), ("slow-device", "node4 (rank 4)")} <= set(named)
    assert not any(found["blame"] for found in rows["node3"]["findings"])
    drain = [sys.executable, "-m", "pytest_gpucompat", "merge", "--drain", *project.folder.glob("nodes/*.json")]
    assert sorted(subprocess.check_output(drain, text=True).split()) == ["node1", "node2", "node4"]
