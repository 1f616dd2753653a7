"""The project's own tests on GPU runners: xdist, -x, and gpucompat_isolated."""

import re

import pytest
from support.project import H100

RECORD_DEVICE = """
    import os, pytest
    SEEN_BY_CONFTEST = os.environ["CUDA_VISIBLE_DEVICES"]

    @pytest.mark.parametrize("n", range(12))
    def test_it(n, gpucompat_device, worker_id):
        open("seen", "a").write(f"{worker_id} {gpucompat_device} {SEEN_BY_CONFTEST}\\n")
        if worker_id == "gw1":
            os._exit(1)
"""


def seen(project):
    return dict(line.split(" ", 1) for line in (project.folder / "seen").read_text().splitlines())


def test_workers_spread_over_the_visible_gpus_and_a_replacement_keeps_its_own(project):
    project.fake_gpus(H100, H100, H100, H100)
    project.write("test_it.py", RECORD_DEVICE)
    project.pytest("-n", "2", "--dist=each", CUDA_VISIBLE_DEVICES="3,1")
    assert seen(project) == {"gw0": "cuda:0 3,1", "gw1": "cuda:1 3,1", "gw2": "cuda:1 3,1"}
    project.pytest("-n", "2", "--dist=each", "--gpucompat-gpu-per-worker", CUDA_VISIBLE_DEVICES="3,1")
    assert seen(project) == {"gw0": "cuda:0 3,1", "gw1": "cuda:0 1,3", "gw2": "cuda:0 1,3"}


def test_checks_run_once_for_each_gpu_in_the_callers_numbering(project):
    project.stub_torch()
    project.fake_gpus(H100, {**H100, "ecc": 1}, H100)
    result = project.checks("gpucompat::nvml_health", "-n", "3", "--gpucompat-gpu-per-worker")
    assert [(row["device"], row["outcome"]) for row in result.report["checks"]] == [
        ("cuda:0", "passed"),
        ("cuda:1", "failed"),
        ("cuda:2", "passed"),
    ]


@pytest.mark.parametrize("workers", ["0", "2"])
def test_exitfirst_stops_before_the_projects_tests(project, workers):
    project.write("broken.py", "import torch\ntorch.inverse = lambda matrix: matrix")
    project.write(
        "test_it.py", "import pytest\n@pytest.mark.parametrize('n', range(9))\ndef test_inverse(n): open('ran', 'w')"
    )
    result = project.checks("-x", "-n", workers, "-k", "inverse", "--gpucompat-preload=broken")
    assert result.report["verdict"] == "failed" and not (project.folder / "ran").exists()


def test_a_modules_fixtures_end_after_its_last_test_though_that_is_isolated(project):
    project.write(
        "test_a.py",
        """
        import pytest
        @pytest.fixture(scope="module")
        def held():
            yield
            open("released", "w").close()
            raise OSError("would not close")
        def test_here(held): pass
        @pytest.mark.gpucompat_isolated
        def test_elsewhere(): pass
        """,
    )
    project.write("test_b.py", "import os\ndef test_next(): assert os.path.exists('released')")
    result = project.pytest()
    assert result.tally == "3 passed, 1 error" and "ERROR at teardown of test_elsewhere" in result.out


@pytest.mark.parametrize("workers", ["0", "1"])
def test_isolated_tests(project, workers):
    project.write(
        "conftest.py",
        """
        import os, pytest
        os.environ.setdefault("FIRST_PID", str(os.getpid()))
        def pytest_addoption(parser): parser.addoption("--flavour")

        @pytest.fixture
        def dies_afterwards():
            yield
            os.abort()
        """,
    )
    project.write(
        "test_it.py",
        """
        import ctypes, os, time, uuid, pytest
        isolated = pytest.mark.gpucompat_isolated
        state = []

        @pytest.fixture(scope="module")
        def folder(tmp_path_factory): return tmp_path_factory.mktemp("kept")

        def test_before(folder): state.append(folder)

        @isolated
        @pytest.mark.parametrize("n", [1, "a b::c"])
        def test_fresh(n, request, folder, record_property):
            assert not state and request.config.getoption("flavour") == "mint"
            state.append(n)
            record_property("n", n)

        def test_after(folder): assert state == [folder] and folder.exists()

        @isolated
        def test_fails(): assert 1 + 1 == 3
        @isolated
        @pytest.mark.xfail
        def test_crashes():
            print("last words")
            ctypes.string_at(0)
        @isolated
        def test_exits(): os._exit(0)
        @isolated
        def test_ends_pytest(): pytest.exit("bye", 0)
        @isolated(timeout=1)
        def test_hangs(): time.sleep(600)
        @isolated
        @pytest.mark.parametrize("n", [uuid.uuid4().hex])
        def test_unstable(n): pass
        @isolated(seconds=1)
        def test_bad_mark(): pass
        @isolated
        @pytest.mark.gpucompat_requires("gpus>=99")
        def test_skips(): pass
        @isolated
        @pytest.mark.xfail(raises=KeyError)
        def test_xfails(): raise KeyError
        @isolated
        def test_teardown(dies_afterwards): pass
        """,
    )
    project.write("test_later.py", "def test_another_module(): pass")
    result = project.pytest(
        "--flavour", "mint", "-n", workers, "--junitxml=junit.xml", "--basetemp=base", "--timeout=200"
    )
    assert result.tally == "7 failed, 6 passed, 1 skipped, 1 xfailed, 1 error"
    failed = set(re.findall(r"^FAILED \S+::test_([a-z_]+)", result.out, re.M))
    assert failed == {"fails", "crashes", "exits", "ends_pytest", "hangs", "unstable", "bad_mark"}
    for words in ("assert (1 + 1) == 3", "SIGSEGV", "last words", "in test_hangs", "was not collected", "SIGABRT"):
        assert words in result.out
    assert '<property name="n" value="1"' in (project.folder / "junit.xml").read_text()
    assert project.leftovers() == []
