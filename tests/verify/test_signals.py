"""A signal to `gpucompat verify` does to the program what it would have done without it."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import pytest
from support.project import heed_signals, wait_until
from support.stack import needs

VERIFY = [sys.executable, "-m", "pytest_gpucompat", "verify", "--report", "report.json"]
COUNTS_SIGNALS = """
    import os, signal, time

    def note(number, frame):
        with open("signals", "a") as log:
            print(signal.Signals(number).name, file=log)

    for name in "INT TERM HUP QUIT USR1 USR2".split():
        signal.signal(getattr(signal, f"SIG{name}"), note)
    open("signals", "w")
    open("started", "w")
    while not os.path.exists("go on"):
        time.sleep(0.02)
"""


@contextlib.contextmanager
def running(project, *program):
    options = {"cwd": project.folder, "env": project.environ, "preexec_fn": heed_signals, "start_new_session": True}
    with subprocess.Popen([*VERIFY, *program], **options) as process:
        try:
            wait_until((project.folder / "started").exists)
            yield process
            process.wait(120)
        finally:
            process.kill()


def verdict(project):
    return json.loads((project.folder / "report.json").read_text())["verdict"]


@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["to the command", "to the group"])
def test_each_signal_reaches_the_program_once(project, any_torch, send):
    project.write("train.py", COUNTS_SIGNALS)
    log = project.folder / "signals"
    names = ["SIGUSR1", "SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR2"]
    with running(project, "train.py") as process:
        for name in names:
            send(process.pid, getattr(signal, name))
            wait_until(lambda name=name: name in log.read_text() or process.poll() is not None)
        # Signals are passed on in turn, so when this last one has arrived, any double has too.
        process.send_signal(signal.SIGALRM)
    assert log.read_text().split() == names
    assert (process.returncode, verdict(project)) == (1, "incomplete")


def test_a_save_after_sigterm_gets_all_its_time_even_if_the_shell_has_died(project, any_torch):
    project.write(
        "train.py",
        """
        import signal, sys, time

        def save(number, frame):
            time.sleep(7)
            open("saved", "w")
            sys.exit()

        signal.signal(signal.SIGTERM, save)
        open("started", "w")
        time.sleep(999)
        """,
    )
    project.write("run.sh", f"{sys.executable} train.py\necho done")
    with running(project, "bash", "run.sh") as process:
        os.killpg(process.pid, signal.SIGTERM)
    assert (project.folder / "saved").exists() and verdict(project) == "incomplete"


@needs("torch>=2.4")
def test_a_program_that_goes_on_after_sigusr1_is_not_interrupted(project):
    project.write("train.py", COUNTS_SIGNALS + "    import torch\n    torch.randn(3).exp()")
    with running(project, "train.py") as process:
        process.send_signal(signal.SIGUSR1)
        wait_until(lambda: (project.folder / "signals").read_text() or process.poll() is not None)
        project.write("go on", "")
    assert (process.returncode, verdict(project)) == (0, "cpu-only")


def test_sigkill_leaves_no_worker_and_no_folder(project, any_torch):
    project.write(
        "train.py",
        """
        import os, subprocess, sys, time
        try:
            if len(sys.argv) == 1:
                subprocess.run([sys.executable, __file__, "worker"], start_new_session=True)
            else:
                with open("checkpoint", "wb", buffering=0) as checkpoint:
                    open("started", "w")
                    time.sleep(2)
                    checkpoint.write(b"whole")
                time.sleep(150)
        finally:
            open("saved", "w")
        """,
    )
    with running(project, "train.py") as process:
        process.kill()
    wait_until(lambda: not project.leftovers(), seconds=60)
    assert (project.folder / "checkpoint").read_text() == "whole" and not (project.folder / "saved").exists()


@needs("torch>=2.4")
def test_a_second_ctrl_c_ends_a_program_that_is_stuck_in_an_operator(project):
    project.write(
        "train.py",
        """
        import signal, time, torch

        def stuck(x):
            signal.signal(signal.SIGINT, lambda *_: open("interrupted", "w"))
            time.sleep(6)
            open("started", "w")
            time.sleep(999)

        library = torch.library.Library("aten", "IMPL")
        library.impl("cosh", stuck, "CPU")
        torch.ones(3).cosh()
        """,
    )
    with running(project, "--timeout=999", "train.py") as process:
        process.send_signal(signal.SIGINT)
        wait_until((project.folder / "interrupted").exists)
        process.send_signal(signal.SIGINT)
    assert "aten.cosh hung" in (project.folder / "report.json").read_text() and not project.leftovers()
