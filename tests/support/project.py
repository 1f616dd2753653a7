"""A user's project, run in real subprocesses."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

from . import fake_nvml

H100 = {"name": "NVIDIA H100 80GB HBM3", "sm": [9, 0], "mib": 81559}
T4 = {"name": "Tesla T4", "sm": [7, 5], "mib": 15360}
# These come with the tests' dependencies. They double the time of a short run. `-p NAME` brings one back.
_UNUSED_PLUGINS = "-p no:anyio -p no:huggingface_hub -p no:hypothesispytest -p no:platformdirs -p no:pytest_cov"


class Result:
    def __init__(self, process, report):
        self.code = process.returncode
        self.out = process.stdout + process.stderr
        self.report = json.loads(report.read_text()) if report.exists() else None
        print(self.out)

    @property
    def rows(self):
        return {row["id"].partition("::")[2]: row for row in self.report["checks"]}

    def named(self, outcome):
        return sorted(name for name, row in self.rows.items() if row["outcome"] == outcome)

    def finding(self, name):
        return self.rows[name]["findings"][0]

    @property
    def tally(self):
        """pytest's closing counts, such as "1 passed, 2 skipped"."""
        line = [
            line
            for line in self.out.splitlines()
            if " in " in line and line.rstrip("= )").endswith(("s", *"0123456789"))
        ][-1]
        return line.strip("= ").rpartition(" in ")[0]


class Project:
    def __init__(self, folder, **environ):
        self.folder = folder
        # Not under tmp_path, whose long name would overflow the path of a Unix socket.
        self.temp = Path(tempfile.mkdtemp())
        self.environ = {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST_", "TOX_"))}
        self.environ.pop("CI", None)  # With it, pytest prints every failure a second time in its short summary.
        self.environ.update(environ, TMPDIR=str(self.temp), COLUMNS="200")
        self.environ["PYTEST_ADDOPTS"] = f"{_UNUSED_PLUGINS} {environ.get('PYTEST_ADDOPTS', '')}"
        self.add_path(folder)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        # After a sudden exit of pytest, the plugin's processes are still clearing this folder.
        wait_until(lambda: not self.processes())
        shutil.rmtree(self.temp)

    def add_path(self, folder):
        self.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), self.environ.get("PYTHONPATH")]))

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def stub_torch(self):
        """For a run that needs no kernel. Its fork server would still spend seconds on importing the real one."""
        self.write("torch/__init__.py", "")
        self.write("torch/version.py", "__version__ = '2.5.1+cpu'\ncuda = None\n")

    def fake_gpus(self, *gpus, cuda_torch=False, **host):
        """Hardware at the NVML boundary. `cuda_torch` describes a CUDA build to the matrix; it cannot run."""
        self.environ.update(fake_nvml.environment(self.environ, gpus, **host))
        self.environ.pop("CUDA_VISIBLE_DEVICES", None)
        if cuda_torch:
            self.write("torch/__init__.py", "raise ImportError('only the matrix may look at this torch')")
            self.write("torch/version.py", "__version__ = '2.5.1+cu124'\ncuda = '12.4'\n")

    def run(self, *command, input=None, **environ):
        report = self.folder / "report.json"
        if report.exists() and "pytest" in command:
            report.unlink()
        process = subprocess.run(
            list(map(str, command)),
            cwd=self.folder,
            env={**self.environ, **environ},
            input=input,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=500,
        )
        return Result(process, report)

    def pytest(self, *arguments, **environ):
        return self.run(sys.executable, "-m", "pytest", "-ra", *arguments, **environ)

    def diagnosed(self, *arguments, **environ):
        return self.pytest("--gpucompat-report=report.json", *arguments, **environ)

    def checks(self, *arguments, **environ):
        """Without the experiments, which take most of a failing run's time."""
        return self.pytest("--gpucompat-report=report.json", "--gpucompat-diagnose=0", *arguments, **environ)

    def cli(self, *arguments, **options):
        return self.run(sys.executable, "-m", "pytest_gpucompat", *arguments, **options)

    def start(self, *arguments, **options):
        command = [sys.executable, "-m", "pytest", *arguments]
        return subprocess.Popen(command, cwd=self.folder, env=self.environ, preexec_fn=heed_signals, **options)

    def processes(self):
        """The live processes that inherited this project's temporary folder."""
        found = []
        for environ in Path("/proc").glob("[0-9]*/environ"):
            try:
                if f"TMPDIR={self.temp}".encode() in environ.read_bytes():
                    found.append(int(environ.parent.name))
            except OSError:
                continue
        return found

    def leftovers(self):
        return self.processes() + [name for name in os.listdir(self.temp) if not name.startswith("pytest-of-")]


def heed_signals():
    """Undo what a shell's background job and nohup ignore, since their children inherit that."""
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
