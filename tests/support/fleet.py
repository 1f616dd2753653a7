"""Several hosts on one machine."""

import socket
import subprocess
import sys


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def torchrun_nodes(project, *arguments, nodes=2):
    """Run pytest under one torchrun agent for each node. Returns their exit codes and outputs."""
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={nodes}", "--nproc_per_node=1"]
    launcher += ["--master_addr=127.0.0.1", f"--master_port={free_port()}", "--max_restarts=0", "--no_python"]
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "--gpucompat-join"]
    command += ["--gpucompat-report=nodes/{host}.json", *arguments]
    environ = {**project.environ, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    options = {"cwd": project.folder, "env": environ, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    agents = [
        subprocess.Popen([*launcher, f"--node_rank={node}", *command], text=True, **options) for node in range(nodes)
    ]
    try:
        outputs = [agent.communicate(timeout=300)[0] for agent in agents]
    finally:
        for agent in agents:
            agent.kill()
    print(*outputs, sep="\n")
    return [agent.returncode for agent in agents], outputs


def merged(project):
    return project.cli("merge", *sorted(project.folder.glob("nodes/*.json")), "-o", "report.json")
