"""Costs that need no GPU: python benchmarks/cpu_costs.py [startup marks audit extensions explain fleet namesakes]"""

import json
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import venv
from pathlib import Path

from pytest_gpucompat import Matrix
from pytest_gpucompat.diagnosis.text.matching import signatures

PYTEST = ["-m", "pytest", "-q", "-p", "no:cacheprovider"]
COMMAND = ["-m", "pytest_gpucompat"]
ROOT = Path(__file__).resolve().parents[1]
STORED = ROOT / "tests/stored_reports/schema-1-gpu.json"


def measure(*arguments, python=sys.executable, **environ):
    """Seconds, and the peak MB of the process itself."""
    start = time.perf_counter()
    process = subprocess.Popen([python, *arguments], stdout=subprocess.DEVNULL, env={**os.environ, **environ})
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = status
    assert status == 0, arguments
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def alternate(one, other, rounds):
    """The best time of each, since on a shared machine the noise is larger than what is measured."""
    pairs = [(measure(*one)[0], measure(*other)[0]) for _ in range(rounds + 1)][1:]
    return [min(times) for times in zip(*pairs)]


def instructions(*arguments, python, **environ):
    """The mean for several seeds of Python's hashes, which move the count by about 0.1%."""
    command = ["valgrind", "--tool=cachegrind", "--cache-sim=no", "--cachegrind-out-file=counted", python, *arguments]
    counts = []
    for seed in "012345":
        subprocess.run(command, env={**os.environ, "PYTHONHASHSEED": seed, **environ}, capture_output=True, check=True)
        counts.append(int(re.search(r"^summary: (\d+)", Path("counted").read_text(), re.MULTILINE)[1]))
    return sum(counts) / len(counts)


def startup():
    """The wheel on the path or not. Needs valgrind: wall times vary by far more than this, and instructions don't."""
    venv.create("env", with_pip=True)
    pip = ["env/bin/pip", "install", "-q"]
    subprocess.run([*pip, "pytest", "pytest-xdist", "nvidia-ml-py"], check=True)
    subprocess.run([*pip, "--no-deps", "--target=plugin", ROOT], check=True)
    Path("counted").touch()  # pytest lists this folder, so it must be the same in every run.
    Path("suite").mkdir()
    Path("suite/test_one.py").write_text("def test_one(): pass")
    for forbidden in ("1", ""):  # pytest keeps its own bytecode of plugins, if it may.
        how = {"python": "env/bin/python", "PYTHONDONTWRITEBYTECODE": forbidden}
        measure(*PYTEST, "suite", PYTHONPATH="plugin", **how)
        best = min(measure(*PYTEST, "suite", PYTHONPATH="suite", **how)[0] for _ in range(50)) * 1000
        installed, absent = (instructions(*PYTEST, "suite", PYTHONPATH=path, **how) for path in ("plugin", "suite"))
        more = installed / absent - 1
        print(f"unused, PYTHONDONTWRITEBYTECODE={forbidden}: {more:+.2%}, or {more * best:.0f} ms of {best:.0f} ms")


STOPWATCH = """
import time
spent = [0.0]
def timed(function):
    def call(*arguments):
        start = time.perf_counter()
        try:
            return function(*arguments)
        finally:
            spent[0] += time.perf_counter() - start
    return call
def pytest_sessionstart(session):
    plugins = session.config.pluginmanager
    for hook in plugins.get_hookcallers(plugins.get_plugin("gpucompat")):
        for each in hook.get_hookimpls():
            if each.plugin_name == "gpucompat":
                each.function = timed(each.function)
def pytest_unconfigure():
    open("spent", "w").write(str(spent[0]))
"""


def marks():
    """Time inside the plugin's hooks, detection included. Whole runs vary by more than this."""
    Path("conftest.py").write_text(STOPWATCH)
    test = "import pytest\n@pytest.mark.{}\n@pytest.mark.parametrize('n', range(10_000))\ndef test(n): pass"
    for fate, condition in (("run", "gpus>=0"), ("skip", "gpus>=99")):
        Path(f"test_{fate}.py").write_text(test.format(f"gpucompat_requires('{condition}', 'pytest')"))
        runs = [(measure(*PYTEST, f"test_{fate}.py")[0], float(Path("spent").read_text())) for _ in range(3)]
        print("10,000 marked tests that {}: {:.2f} s of {:.1f} s".format(fate, *sorted(runs)[1][::-1]))


def private_memory_of_children(peak, running):
    while running:
        for rollup in Path("/proc").glob("[0-9]*/smaps_rollup"):
            try:
                if b"GPUCOMPAT_BOOT=" in rollup.with_name("environ").read_bytes():
                    fields = dict(line.split()[:2] for line in rollup.read_text().splitlines()[1:])
                    peak.append(int(fields["Anonymous:"]) / 1024)
            except (OSError, KeyError):
                continue
        time.sleep(0.05)


def audit():
    """Run it in a CUDA install of torch."""
    command = [*PYTEST, "gpucompat::binary", "--gpucompat-target=sm_90"]
    audited, imported = alternate(command, ["-c", "import torch"], 3)
    peak, running = [], [True]
    watcher = threading.Thread(target=private_memory_of_children, args=(peak, running))
    watcher.start()
    measure(*command)
    running.clear()
    watcher.join()
    print(f"audit: {audited - imported:+.1f} s on {imported:.1f} s of import torch; {max(peak):.0f} MB, torch included")


def extensions():
    library = Path(Matrix().torch_build.folder, "lib/libshm.so")
    for count in (100, 1000):
        package = Path(f"site{count}/many")
        package.mkdir(parents=True)
        for number in range(count):
            shutil.copy(library, package / f"op{number}.so")
        info = package.with_name("many-1.dist-info")
        info.mkdir()
        (info / "METADATA").write_text("Name: many\nVersion: 1\n")
        (info / "RECORD").write_text("".join(f"many/op{number}.so,,\n" for number in range(count)))
        seconds, _ = measure(*PYTEST, "gpucompat::binary-many", PYTHONPATH=str(package.parent.resolve()))
        print(f"audit of {count} extensions: {seconds:.1f} s")


def explain():
    generator = random.Random(0)
    words = sorted({word.decode() for each in signatures() for word in each.phrase.words})
    logs = {
        "training log": lambda: (
            f"\x1b[32m2026-01-02T03:04:05Z\x1b[0m [rank3]: step {generator.random()} loss 0.25 cuda:0\n"
        ),
        "one line of JSON": lambda: f'{{"log": "step {generator.random()}\\n\\u001b[0m"}}, ',
        "one word": lambda: "a" * 100,
        "harmless NCCL lines": lambda: (
            "h:1 [0] NCCL INFO NET/Plugin : libnccl-net.so: cannot open shared object file\n"
        ),
        "the catalogue's words, shuffled": lambda: " ".join(generator.choices(words, k=10)) + "\n",
    }
    for name, line in logs.items():
        megabyte = "".join(line() for _ in range(30_000))[: 10**6]
        with open("log", "w") as log:
            log.writelines([megabyte] * 100)
        print("explain, 100 MB, {}: {:.1f} s, {:.0f} MB".format(name, *measure(*COMMAND, "explain", "log")))


def fleet():
    """Copies of a real report, one in a hundred of them with a failure."""
    real = json.loads(STORED.read_text())
    (host,) = real["hosts"].values()
    for number in range(1000):
        rows = [{**row, "host": f"node{number}"} for row in real["checks"]]
        rows[-1]["outcome"] = "passed" if number % 100 else "failed"
        Path(f"node{number}.json").write_text(json.dumps({**real, "hosts": {f"node{number}": host}, "checks": rows}))
    outputs = ["-o", "all.json", "-o", "all.md", "-o", "all.html"]
    seconds, memory = measure(*COMMAND, "merge", *Path().glob("node*.json"), *outputs)
    print(f"merge and render 1,000 hosts of {len(rows)} rows: {seconds:.1f} s, {memory:.0f} MB")


def namesakes():
    """Ten times the hosts should take ten times as long. Ten checks each, and every failure has its own culprit."""
    real = json.loads(STORED.read_text())
    for count in (1000, 10_000):
        Path(f"of{count}").mkdir()
        for number in range(count):
            rows = [{**row, "seconds": number / 1000} for row in real["checks"][:10]]
            rows[-1].update(outcome="failed", findings=[{"cause": "unknown", "culprit": f"/lib/{number}.so"}])
            Path(f"of{count}/{number}.json").write_text(json.dumps({**real, "checks": rows}))
        outputs = ["-o", "all.json", "-o", "all.md", "-o", "all.html"]
        merging, _ = measure(*COMMAND, "merge", *Path().glob(f"of{count}/*.json"), *outputs)
        comparing, _ = measure(*COMMAND, "diff", "all.json", "all.json")
        print(f"{count:,} hosts of one name: merge and render {merging:.1f} s, diff {comparing:.1f} s")


if __name__ == "__main__":
    for benchmark in sys.argv[1:] or ["startup", "marks", "audit", "extensions", "explain", "fleet", "namesakes"]:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            globals()[benchmark]()
