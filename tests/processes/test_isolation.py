import json
import os
import signal
import subprocess
import sys

import pytest
from support.project import H100, wait_until

MISHAPS = """
    import ctypes, os, subprocess, sys, time
    from pytest_gpucompat import check

    def misbehave(run, how):
        print("about to", how)
        if how == "segfault": ctypes.string_at(0)
        if how == "abort": os.abort()
        if how == "hang": ctypes.PyDLL(None).sleep(600)  # With the GIL held.
        if how == "exit": os._exit(0)
        if how == "sysexit": sys.exit(0)
        if how == "daemon": subprocess.Popen(["sleep", "600"], start_new_session=True)
        if how == "flood": os.write(1, b"\\xff" * 5_000_000); raise KeyError("after the flood")
        if how == "unverified": return
        values = run.randn(3)
        run.verify(run.put(values), values)

    @check("solo", params={"how": "segfault abort hang exit sysexit flood unverified daemon fine".split()})
    def solo(run, how):
        misbehave(run, how)

    @check("team", params={"how": ["fine", "segfault", "hang"]}, distributed=True)
    def team(run, how):
        import torch
        misbehave(run, how if run.rank == 1 else "fine")
        torch.distributed.all_reduce(torch.ones(1))

    @check("stuck", distributed="STUCK_RANKS" in os.environ)
    def stuck(run):
        subprocess.Popen(["sleep", "600"], start_new_session=True)
        open(f"started-{run.world_size - 1 - run.rank}", "w").close()
        time.sleep(600)
"""


def test_each_mishap_fails_its_own_check_and_the_rest_run(project):
    project.write("conftest.py", MISHAPS)
    result = project.checks("gpucompat::solo", "--gpucompat-timeout=5")
    assert result.named("passed") == ["solo-cpu-daemon", "solo-cpu-fine"]
    reasons = {"segfault": "SIGSEGV", "abort": "SIGABRT", "hang": "no result within 5 s", "exit": "status 0"}
    reasons.update(sysexit="SystemExit", flood="after the flood", unverified="proved nothing")
    for how, words in reasons.items():
        row = result.rows[f"solo-cpu-{how}"]
        assert row["outcome"] == "failed" and words in row["reason"]
        assert f"about to {how}" in row["error"] and len(row["error"]) < 100_000
    for how in ("segfault", "abort", "hang"):
        assert "in misbehave" in result.rows[f"solo-cpu-{how}"]["error"]
    assert project.leftovers() == []


def test_one_bad_rank_ends_the_others(project):
    project.write("conftest.py", MISHAPS)
    result = project.checks("gpucompat::team", "--gpucompat-timeout=5")
    assert result.named("passed") == ["team-cpu-fine"]
    assert "rank 1 was killed by SIGSEGV" in result.rows["team-cpu-segfault"]["reason"]
    assert all(frame in result.rows["team-cpu-hang"]["error"] for frame in ("in misbehave", "in all_reduce"))
    assert project.leftovers() == []


@pytest.mark.parametrize(
    "source, why",
    [
        ("raise OSError('no such thing')", "import torch failed: OSError: no such thing"),
        ("import os; os.abort()", "import torch was killed by SIGABRT"),
        ("import os; os._exit(0)", "import torch exited with status 0"),
        ("import time; time.sleep(600)", "import torch hung"),
    ],
    ids=["error", "abort", "exit", "hang"],
)
def test_a_torch_that_will_not_import_is_reported_once(project, source, why):
    project.write("torch/__init__.py", source)
    result = project.checks("gpucompat::inverse", "gpucompat::conv3d_ddp", "--gpucompat-timeout=0.5")
    (failed,) = result.named("failed")
    assert why in result.rows[failed]["reason"] and result.named("passed") == []
    assert {result.rows[name]["reason"] for name in result.named("skipped")} == {f"not run: see gpucompat::{failed}"}


@pytest.mark.gpucompat_requires("not gpus")
def test_a_gpu_that_torch_cannot_open_fails_once(project):
    project.fake_gpus(H100)
    result = project.checks("gpucompat::inverse", "gpucompat::conv3d_ddp")
    assert (result.named("failed"), result.named("passed")) == (["inverse-cuda-float32-batched"], [])
    assert "opening cuda:0" in result.out


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
@pytest.mark.parametrize("workers", ["0", "2"])
def test_nothing_outlives_a_signal(project, number, workers):
    project.write("conftest.py", MISHAPS)
    if (number, workers) == (signal.SIGTERM, "0"):  # One cleaner ends all, so one costly start of ranks is enough.
        project.environ["STUCK_RANKS"] = "1"
    process = project.start("gpucompat::stuck", "-n", workers, "--gpucompat-report=report.json")
    wait_until((project.folder / "started-0").exists)
    assert len(project.processes()) >= 5
    process.send_signal(number)
    process.wait(60)
    if number == signal.SIGKILL:
        wait_until(lambda: not project.leftovers())
    else:
        assert project.leftovers() == []
        assert json.loads((project.folder / "report.json").read_text())["verdict"] == "incomplete"


def test_children_get_the_conftests_path_and_environment_but_no_launcher_variables(project):
    project.write("tests/sub/test_it.py", "def test_it(): pass")
    project.write("tests/sub/conftest.py", "import os, sys\nos.environ['LATE'] = '1'\nsys.path.append('extra')")
    project.write("extra/first.py", "import os, sys\nassert 'torch' not in sys.modules and 'RANK' not in os.environ")
    project.write("extra/second.py", "import os, sys\nassert 'first' in sys.modules and os.environ['LATE']")
    project.write("pytest.ini", "[pytest]\ngpucompat_preload = first")
    result = project.checks("-k", "nccl and broadcast", "--gpucompat-preload=second", RANK="3", WORLD_SIZE="8")
    assert result.named("passed") == ["nccl-cpu-broadcast"]


def test_a_preload_that_starts_a_thread_gets_workers_that_are_not_forks(project):
    project.write(
        "busy.py",
        "import threading, time\nthread = threading.Thread(target=time.sleep, args=[600])\nthread.start()",
    )
    project.write(
        "conftest.py",
        """
        from pytest_gpucompat import check

        @check("alive")
        def alive(run):
            import busy
            values = run.randn(3)
            run.verify(run.put(values) * busy.thread.is_alive(), values)
        """,
    )
    assert project.checks("gpucompat::alive", "--gpucompat-preload=busy").named("passed") == ["alive-cpu"]


@pytest.mark.skipif(os.getuid() != 0, reason="only root can become another user")
def test_as_a_stranger_with_only_the_temporary_folder(project):
    # The interpreter may lie in root's home, so the stranger keeps the right to read, and no other.
    stranger = ["setpriv", "--reuid=54321", "--regid=54321", "--clear-groups"]
    stranger += ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    project.temp.chmod(0o1777)
    assert subprocess.run([*stranger, "touch", project.folder / "file"]).returncode != 0
    for name in ("USER", "LOGNAME"):
        project.environ.pop(name, None)
    pytest_command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "--gpucompat-only"]
    result = project.run(*stranger, *pytest_command, HOME="/nonexistent")
    assert result.code == 0 and "verdict: cpu-only" in result.out
    assert project.leftovers() == []


def test_a_private_bytecode_cache_is_shared_by_the_children_and_then_removed(project):
    project.write(
        "torch/__init__.py",
        "import sys\nraise ImportError(f'cached in {sys.pycache_prefix} {sys.dont_write_bytecode}')",
    )
    result = project.checks("gpucompat::inverse", PYTHONDONTWRITEBYTECODE="1", PYTHONPYCACHEPREFIX="")
    cache, unwritten = result.rows[result.named("failed")[0]]["reason"].split()[-2:]
    assert cache.startswith(str(project.temp)) and unwritten == "False"
    assert not os.path.exists(os.path.join("/dev/shm", os.path.basename(os.path.dirname(cache))))
    assert project.leftovers() == [] and not list(project.folder.rglob("*.pyc"))


# A fork server that is ready before the run is planned leaves no head start to give, so this one waits for a rank.
SLOW_SERVER = """
import os, time
command = open("/proc/self/cmdline").read()
if "spawn_main" in command:
    open("spawned", "w").close()
while "fork-server" in command and not os.path.exists("spawned"):
    time.sleep(0.02)
"""


def at_each_python_start(project, code):
    with open(project.folder / "sitecustomize.py", "a") as script:
        print(code, file=script)


def test_ranks_get_a_head_start_unless_importing_torch_changes_what_they_inherit(project):
    at_each_python_start(project, SLOW_SERVER)
    project.write(
        "conftest.py",
        """
        import os
        from pytest_gpucompat import check

        @check("child", distributed=True)
        def child(run):
            with open(f"/proc/{os.getppid()}/maps") as maps, open("/proc/self/environ") as environ:
                run.record(after_torch="libtorch" in maps.read(), inherited="SET_BY_IMPORT" in environ.read())
            run.verify(run.put([1.0]), [1.0])
        """,
    )
    details = project.checks("gpucompat::child").rows["child-cpu"]["details"]
    assert not details["after_torch"]
    # As conda's mkl does, where Python's own copy of the environment does not show it.
    hook = 'lambda event, what: event == "import" and what[0] == "torch._C" and os.putenv("SET_BY_IMPORT", "1")'
    at_each_python_start(project, f"import os, sys\nsys.addaudithook({hook})")
    (project.folder / "spawned").unlink()
    details = project.checks("gpucompat::child").rows["child-cpu"]["details"]
    assert details["after_torch"] and details["inherited"]
