from support.stack import needs


def test_default_parameters_and_one_spawn(project):
    project.write("count.py", "import sys\nopen('imports', 'a').write('x')")
    project.write(
        "test_it.py",
        """
        import dataclasses, sys, pytest

        def test_inverse(gpucompat_inverse):
            result = gpucompat_inverse
            assert result.device == "cpu" and result.shape in [(64, 3, 3), (64, 64)] and result.seconds > 0
            assert 0 < result.relative_error < {"float32": 1e-6, "float64": 1e-14}[result.dtype]
            with pytest.raises(dataclasses.FrozenInstanceError):
                result.dtype = "other"
            assert "torch" not in sys.modules

        def test_ddp(gpucompat_conv3d_ddp):
            assert (gpucompat_conv3d_ddp.world_size, gpucompat_conv3d_ddp.backend) == (2, "gloo")
        """,
    )
    result = project.pytest("--gpucompat-preload=count", "--timeout=300", "-W", "error")
    assert result.tally in ("9 passed", "5 passed, 4 skipped")  # Old torch has no autocast on the CPU.
    assert (project.folder / "imports").read_text() == "xxx"  # One parent and two ranks.
    assert project.leftovers() == []


def test_own_parameters(project):
    project.write(
        "test_it.py",
        """
        import numpy, pytest

        @pytest.mark.parametrize("gpucompat_inverse", [{"shape": (2, 5, 5), "dtype": numpy.float64}], indirect=True)
        def test_inverse(gpucompat_inverse):
            assert (gpucompat_inverse.shape, gpucompat_inverse.dtype) == ((2, 5, 5), "float64")

        wish = {"shape": (1, 2, 30, 31, 32), "dtype": "float32", "world_size": 3}
        @pytest.mark.parametrize("gpucompat_conv3d_ddp", [wish], indirect=True)
        def test_ddp(gpucompat_conv3d_ddp):
            assert (gpucompat_conv3d_ddp.shape, gpucompat_conv3d_ddp.world_size) == (wish["shape"], 3)

        bad = [{"shap": (3, 3)}, {"shape": (3, 4)}, {"dtype": "int8"}, (3, 3)]
        @pytest.mark.parametrize("gpucompat_inverse", bad, indirect=True)
        def test_bad(gpucompat_inverse): pass
        """,
    )
    result = project.pytest()
    assert result.tally == "2 passed, 4 errors"
    for words in ("Did you mean 'shape'?", "(..., n, n)", "one of float32, float64", "takes a dict"):
        assert words in result.out


def test_failure_is_a_runtime_error_that_xfail_can_expect(project):
    project.write("broken.py", "import torch\ntorch.inverse = lambda matrix: matrix")
    project.write(
        "test_it.py",
        """
        import pytest
        from pytest_gpucompat import CheckFailed

        @pytest.mark.gpucompat_xfail("python>=3", raises=RuntimeError, strict=True)
        @pytest.mark.parametrize("gpucompat_inverse", [{}], indirect=True)
        def test_expected(gpucompat_inverse): pass

        def test_caught(request):
            with pytest.raises(CheckFailed, match="relative error") as error:
                request.getfixturevalue("gpucompat_inverse")
            assert error.value.findings[0].cause == "wrong-result"
        """,
    )
    assert project.pytest("--gpucompat-preload=broken").tally == "1 passed, 1 xfailed"


@needs("spconv", "dali")
def test_sparse_conv_and_the_users_own_files(project):
    project.write(
        "test_it.py",
        """
        import pathlib, numpy as np, pytest

        np.save("a b.npy", np.asfortranarray(np.arange(6.0).reshape(2, 3)))
        np.save("größe.npy", np.array([[np.nan, 2.0]]))
        np.save("empty mask.npy", np.zeros((4, 4)))
        np.save("label.npy", np.float16(3))
        np.save("mask.npy", np.eye(2, dtype=bool))
        names = ["a b.npy", "größe.npy", "empty mask.npy"]
        lists = [np.array(names), map(pathlib.Path, names), ["label.npy"], ["mask.npy"]]

        @pytest.mark.parametrize("gpucompat_dali_reader", [{"files": files} for files in lists], indirect=True)
        def test_good(gpucompat_dali_reader):
            assert gpucompat_dali_reader.relative_error == 0

        @pytest.mark.parametrize("gpucompat_dali_reader", [{"files": np.array([0.0, 1.0])}], indirect=True)
        def test_labels(gpucompat_dali_reader): pass

        wish = {"shape": (1, 32, 8, 9, 10), "mode": "strided"}
        @pytest.mark.parametrize("gpucompat_sparse_conv", [wish], indirect=True)
        def test_sparse(gpucompat_sparse_conv):
            assert gpucompat_sparse_conv.shape == (1, 32, 8, 9, 10)
        """,
    )
    result = project.pytest()
    assert result.tally == "5 passed, 1 error"
    assert "files[1] = 1.0 is a value (float64), not a path" in result.out and "blame: project" in result.out
