"""Each test on each device, and runners on which nothing may skip."""

from support.project import H100

TESTS = """
    import pytest

    def test_it(gpucompat_each_device): print("device:", gpucompat_each_device)

    @pytest.mark.gpucompat_requires("absent_library")
    def test_marked(): pass

    @pytest.mark.gpucompat_xfail("linux")
    def test_expected(): assert False

    @pytest.mark.skip
    def test_unmarked(): pass
"""


def test_without_a_gpu(project):
    project.write("test_it.py", TESTS)
    result = project.pytest("-v")
    assert "test_it[cpu] PASSED" in result.out and "test_it[cuda] SKIPPED" in result.out
    assert "marked tests: 1 ran, 2 skipped" in result.out
    assert project.pytest("-o", "gpucompat_device=cuda").tally == "1 passed, 2 skipped, 1 xfailed, 1 error"


def test_skips_of_marked_tests_can_fail(project):
    project.write("test_it.py", TESTS)
    for arguments in (["--gpucompat-skips=fail"], ["-o", "gpucompat_skips=fail", "-n", "1"]):
        result = project.pytest(*arguments)
        assert (result.code, result.tally) == (1, "1 passed, 1 skipped, 1 xfailed, 2 errors")
        assert "needs absent-library, found absent-library not installed" in result.out
    assert "Did you mean 'fail'?" in project.pytest("--gpucompat-skips=fial").out
    assert "ini key gpucompat_leaks" in project.pytest("-o", "gpucompat_leaks=perhaps").out


def test_with_a_gpu(project):
    project.write("test_it.py", TESTS)
    project.fake_gpus(H100, cuda_torch=True)
    assert "device: cuda:0" in project.pytest("-s").out
    assert "found --gpucompat-device=cpu" in project.pytest("--gpucompat-device=cpu").out


def test_on_rocm_the_device_agrees_with_the_count(project):
    project.write("torch/version.py", "__version__ = '2.5.1+rocm6.2'\ncuda = None\nhip = '6.2.41133'\n")
    project.write("torch/__init__.py", "from . import version\nclass cuda:\n    device_count = lambda: 2\n")
    project.write(
        "test_it.py",
        """
        import pytest

        @pytest.mark.gpucompat_requires("gpus>=2", "rocm>=6")
        def test_it(gpucompat_device, gpucompat_each_device):
            assert gpucompat_device == "cuda:0" and gpucompat_each_device in ("cpu", "cuda:0")
        """,
    )
    assert project.pytest().tally == "2 passed"
