"""Past one machine: two Python environments, a real sshd on loopback, two torchrun agents."""

import os
import shutil
import site
import socket
import subprocess
import sys
import sysconfig
import venv

import pytest
from support.fleet import free_port, merged, torchrun_nodes
from support.project import wait_until
from support.reports import validate

SSHD = shutil.which("sshd", path="/usr/sbin:/usr/local/sbin")


@pytest.fixture
def other_python(project):
    """An environment with this one's packages, and one more whose import breaks torch.inverse."""
    folder = project.folder / "envs/other"
    venv.create(folder, symlinks=True)
    packages = f"envs/other/lib/python{sysconfig.get_python_version()}/site-packages"
    project.write(
        f"{packages}/shared.pth",
        "\n".join(f"import site; site.addsitedir({each!r})" for each in site.getsitepackages()),
    )
    project.write(f"{packages}/fastmath.py", "import torch\ntorch.inverse = lambda matrix: matrix")
    project.write(f"{packages}/fastmath-1.0.dist-info/METADATA", "Name: fastmath\nVersion: 1.0\n")
    project.write("app.py", "try: import fastmath\nexcept ImportError: pass")
    project.write("pytest.ini", "[pytest]\ngpucompat_preload = app\npythonpath = .")
    return folder / "bin/python"


@pytest.fixture
def over_ssh(project):
    """Gives the --tx option for a Python behind an sshd that only this test can log in to."""
    if SSHD is None and not os.environ.get("CI"):
        pytest.skip("needs sshd")
    for name in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", project.folder / name], check=True)
    port, folder = free_port(), project.folder
    server = f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\n"
    server += (
        "PidFile none\nStrictModes no\nUsePAM yes\nPasswordAuthentication no\nChallengeResponseAuthentication no\n"
    )
    client = f"HostName 127.0.0.1\nPort {port}\nIdentityFile {folder}/user\nBatchMode yes\n"
    client += f"UserKnownHostsFile {folder}/known\nStrictHostKeyChecking accept-new\n"
    project.write("ssh_config", client)
    if os.getuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)

    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([SSHD, "-D", "-e", "-f", project.write("sshd_config", server)]) as daemon:
        wait_until(listening, 20)
        spec = f"//ssh_config={folder}/ssh_config//chdir={folder}//env:CUDA_VISIBLE_DEVICES=-1"
        yield lambda name, python: f"--tx=ssh={name}//python={python}{spec}"
        daemon.terminate()


def outcomes_by_host(result):
    outcomes = {}
    for row in result.report["checks"]:
        outcomes.setdefault("other" if "-other-" in row["host"] else "this", set()).add(row["outcome"])
    return outcomes


@pytest.mark.any_version
def test_one_run_for_each_environment_then_merge(project, other_python):
    for python in (sys.executable, other_python):
        project.run(
            python,
            "-m",
            "pytest",
            "gpucompat::inverse",
            "--gpucompat-report=nodes/{host}.json",
            "--gpucompat-diagnose=0",
        )
    result = merged(project)
    assert outcomes_by_host(result) == {"this": {"passed"}, "other": {"failed"}}
    assert "hosts differ in fastmath" in result.out


def test_another_python_through_popen_is_refused(project, other_python):
    project.stub_torch()
    result = project.checks("--dist=each", f"--tx=popen//python={other_python}")
    assert result.code == pytest.ExitCode.USAGE_ERROR and "sys.path" in result.out
    result = project.checks("--dist=load", "--tx=popen", "--tx=popen//env:CUDA_VISIBLE_DEVICES=1")
    assert result.code == pytest.ExitCode.USAGE_ERROR and "--dist each" in result.out


def test_each_ssh_host_detects_its_own_matrix(project, other_python, over_ssh):
    result = project.checks(
        "--dist=each", over_ssh("a", sys.executable), over_ssh("b", other_python), "-k", "inverse", "--gpucompat-only"
    )
    validate(result.report)
    assert outcomes_by_host(result) == {"this": {"passed"}, "other": {"failed"}}
    assert result.tally == "4 failed, 4 passed" and "hosts differ in fastmath" in result.out


def test_a_host_that_dies_fails_and_the_others_results_survive(project, other_python, over_ssh):
    project.write(
        "conftest.py",
        """
        import os, sys
        def pytest_runtest_setup(item):
            if "other" in sys.prefix and "float64" in item.name:
                os.kill(os.getpid(), 9)
        """,
    )
    project.write("app.py", "")
    result = project.checks(
        "--dist=each", over_ssh("a", sys.executable), over_ssh("b", other_python), "-k", "inverse", "--gpucompat-only"
    )
    assert (result.code, outcomes_by_host(result)) == (1, {"this": {"passed"}, "other": {"passed", "failed"}})
    assert len(result.report["hosts"]) == 2 and result.finding("host")["cause"] == "host-lost"
    assert sum(row["outcome"] == "passed" for row in result.report["checks"]) == 6


@pytest.mark.any_version
def test_a_host_that_verifies_nothing_keeps_the_fleet_from_passing(project, other_python, over_ssh):
    project.write("pytest.ini", "[pytest]\ngpucompat_preload = app\npythonpath = .\ngpucompat_xfail = inverse | known")
    result = project.checks(
        "--dist=each", over_ssh("a", sys.executable), over_ssh("b", other_python), "-k", "inverse", "--gpucompat-only"
    )
    assert outcomes_by_host(result) == {"this": {"xpassed"}, "other": {"xfailed"}}
    assert "incomplete - nothing was verified on 1 of 2 hosts" in result.out
    assert result.code != 0


def test_a_killed_run_leaves_a_report_that_fails_its_host(project):
    project.stub_torch()
    project.write("conftest.py", "import os\ndef pytest_runtest_setup(): os.kill(os.getpid(), 9)")
    project.pytest("gpucompat::inverse", "--gpucompat-report=nodes/{host}.json")
    assert merged(project).finding("host")["cause"] == "host-lost"


def test_distributed_checks_join_the_torchrun_job(project):
    codes, _ = torchrun_nodes(project, "gpucompat::conv3d_ddp", "gpucompat::nccl", nodes=3)
    rows = [row for row in merged(project).report["checks"] if "autocast" not in (row["reason"] or "")]
    assert codes == [0, 0, 0] and len({row["host"] for row in rows}) == 3
    assert {(row["outcome"], row["details"]["ranks"]) for row in rows} == {("passed", 3)}


@pytest.mark.parametrize("mishap", ["os.abort()", "time.sleep(600)"], ids=["dies", "hangs"])
def test_a_node_that_dies_or_hangs_fails_the_others(project, mishap):
    project.write(
        "mishap.py",
        f"""
        import os, time, torch.distributed as dist
        real = dist.all_reduce
        dist.all_reduce = lambda tensor: {mishap} if dist.get_rank() == 1 else real(tensor)
        """,
    )
    codes, outputs = torchrun_nodes(project, "gpucompat::nccl", "--gpucompat-preload=mishap", "--gpucompat-timeout=10")
    assert 0 not in codes and all("FAILED gpucompat::nccl-cpu-all_reduce" in output for output in outputs)
    assert merged(project).named("passed") == [] and project.processes() == []


def test_joining_without_an_agents_store_passes_a_wrong_result_on(project):
    project.write(
        "skew.py",
        """
        import torch.distributed as dist
        real = dist.broadcast
        dist.broadcast = lambda tensor, source: (real(tensor, source), tensor.add_(dist.get_rank()))
        """,
    )
    launcher = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    arguments = [
        "gpucompat::nccl",
        "--gpucompat-join",
        "--gpucompat-preload=skew",
        "--gpucompat-report=nodes/{host}.json",
    ]
    project.environ.update(launcher, GLOO_SOCKET_IFNAME="lo", RANK="1")
    with project.start(*arguments):
        project.pytest(*arguments, RANK="0")
    rows = merged(project).report["checks"]
    assert [row["outcome"] for row in rows] == ["passed", "failed", "skipped"] * 2
    assert all(row["reason"].startswith("rank 1: output: relative error") for row in rows[1::3])
