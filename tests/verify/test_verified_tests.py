import shutil

from support.stack import needs

TESTS = """
    import os, pytest, torch

    library = torch.library.Library("aten", "IMPL")
    library.impl("cosh", lambda x: (x.exp() + (-x).exp()) / (2.1 if x.dtype == torch.float32 else 2), "CPU")

    def test_right():
        torch.ones(3).exp()

    def test_no_tensors():
        pass

    @pytest.mark.xfail
    def test_wrong():
        torch.ones(3).cosh()
        assert False

    @pytest.mark.xfail
    def test_expected_error():
        def unsupported(x):
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

        library.impl("sinh", unsupported, "CPU")
        torch.ones(3).sinh()

    @pytest.mark.gpucompat_verify
    def test_marked_and_idle():
        pass

    @pytest.mark.gpucompat_verify
    def test_marked():
        torch.ones(3).exp()
"""


@needs("torch>=2.4")
def test_rows_reach_every_report_under_xdist_and_hold_the_next_run(project):
    project.write("test_model.py", TESTS)
    only_tests = ["-m", "not gpucompat"]
    result = project.checks("--gpucompat-verify", "-n1", "--junitxml=junit.xml", *only_tests)
    names = {name: f"verify-test_model.py::test_{name}" for name in ("right", "wrong", "marked", "marked_and_idle")}
    assert result.code == 1 and result.named("passed") == [names["marked"], names["right"]]
    assert result.named("failed") == [names["marked_and_idle"], names["wrong"]]
    assert result.rows[names["right"]]["details"]["operators"]["compared"] == 2
    assert 'name="gpucompat.culprit" value="aten.cosh"' in (project.folder / "junit.xml").read_text()

    shutil.copy(project.folder / "report.json", project.folder / "baseline.json")
    chosen = ["-k", "test_right or test_marked and not idle"]
    result = project.checks("--gpucompat-baseline=baseline.json", *chosen, *only_tests)
    assert result.code == 1 and result.named("failed") == ["verify-baseline"]
    assert result.finding("verify-baseline")["evidence"] == [f"gpucompat::{names['right']}"]


@needs("torch>=2.4")
def test_a_session_that_compares_nothing_fails(project):
    project.write("test_idle.py", "def test_idle(): pass")
    result = project.pytest("--gpucompat-verify")
    assert result.code == 1 and "nothing was compared in any test" in result.out
