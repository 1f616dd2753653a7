import re

from support.project import H100, T4


def outcomes(result):
    return dict(re.findall(r"::test_(\w+) (PASSED|SKIPPED|XFAIL|XPASS|FAILED|ERROR)", result.out))


def test_marks_follow_the_hardware(project):
    project.fake_gpus(H100, T4, cuda_torch=True)
    project.write(
        "test_it.py",
        """
        import sys
        from pytest import mark

        @mark.gpucompat_requires("gpus>=2", "sm>=7.5", "cuda==12.4")
        def test_met(gpucompat_matrix, gpucompat_device):
            assert [gpu.sm for gpu in gpucompat_matrix.gpus] == ["9.0", "7.5"]
            assert gpucompat_device == "cuda:0" and "torch" not in sys.modules

        @mark.gpucompat_requires("sm>=8.0", "torchsparse>=2", reason="fused kernels")
        def test_unmet(): assert False

        @mark.gpucompat_skipif("driver<550", gpu="*T4*")
        def test_skipif(): assert False

        @mark.gpucompat_skipif("sm>=9.0", gpu="*T4*")
        def test_not_on_one_gpu(): pass

        @mark.gpucompat_xfail("sm==7.5", reason="old", raises=RuntimeError)
        def test_xfail(): raise RuntimeError

        @mark.gpucompat_xfail("sm==7.5", raises=RuntimeError)
        def test_other_error(): raise KeyError

        @mark.gpucompat_xfail("sm==7.5", strict=True)
        def test_strict(): pass

        @mark.gpucompat_xfail("sm==8.9")
        def test_xfail_elsewhere(): assert False

        @mark.gpucompat_requires("gpus>=3")
        class TestClass:
            def test_inherited(self): assert False
        """,
    )
    result = project.pytest("-v", "--strict-markers", "-W", "error")
    assert outcomes(result) == {
        **dict.fromkeys(["met", "not_on_one_gpu"], "PASSED"),
        **dict.fromkeys(["unmet", "skipif", "inherited"], "SKIPPED"),
        **dict.fromkeys(["other_error", "strict", "xfail_elsewhere"], "FAILED"),
        "xfail": "XFAIL",
    }
    reason = "fused kernels (needs sm>=8.0, found sm 7.5 on cuda:1 (Tesla T4); needs torchsparse>=2, found"
    assert re.search(rf"test_it.py:\d+: {re.escape(reason)}", result.out)


def test_bad_marks_are_errors_even_beside_a_skip_and_under_xdist(project):
    project.write(
        "test_it.py",
        """
        from pytest import mark

        @mark.gpucompat_requires("gpus>=1")
        @mark.gpucompat_skipif("gpu_memroy>=24")
        def test_slip(): pass

        @mark.gpucompat_requires
        def test_bare(): pass

        @mark.gpucompat_xfail("sm==8.9", reasons="x")
        def test_keyword(): pass

        @mark.gpucompat_requires(check="invert")
        def test_family(): pass

        @mark.gpucompat_require("gpus>=1")
        def test_marker(): pass
        """,
    )
    result = project.pytest("-n", "2", "-W", "ignore")
    assert result.tally == "5 errors"
    for words in (
        "'gpu_memory>=24'?",
        "at least one condition",
        "'reasons'",
        "'inverse'?",
        "'gpucompat_requires'?",
    ):
        assert words in result.out


CHECKED = "import pytest\n@pytest.mark.gpucompat_requires(check='inverse')\ndef test_it(): pass"


def test_check_skips_without_a_gpu(project):
    project.write("test_it.py", CHECKED)
    result = project.pytest()
    assert result.tally == "1 skipped" and "found no GPU" in result.out


def test_check_is_an_error_when_the_family_fails(project):
    project.fake_gpus(H100, cuda_torch=True)
    project.write("test_it.py", CHECKED)
    result = project.pytest()
    assert result.tally == "1 error"
    assert "needs gpucompat::inverse-cuda" in result.out and "import torch failed" in result.out


def test_device_cuda_never_skips_its_way_to_green(project):
    project.stub_torch()
    project.write("test_it.py", "import pytest\n@pytest.mark.gpucompat_requires('gpus')\ndef test_it(): pass")
    result = project.pytest("--gpucompat-device=cuda")
    assert result.tally == "1 failed, 1 skipped" and "FAILED gpucompat::require-device-cuda" in result.out
