"""A preload's taste in settings is not under test, and its name is found as a script's import would be."""

import sys

from support import tastes

OWN_CHECK = """
    import os, subprocess, sys, warnings
    from pytest_gpucompat import check

    def expect_defaults(run):
        import numpy, torch

        print("output still works")
        warnings.warn("only a warning")
        numpy.ones(1) / 0
        assert os.path.exists("conftest.py")
        assert subprocess.call([sys.executable, "-c", "exit(3)"]) == 3
        # These raise where the old and the new switches for TF32 disagree.
        assert not (torch.backends.cudnn.allow_tf32 or torch.backends.cuda.matmul.allow_tf32)
        assert torch.backends.cudnn.enabled and torch.backends.cudnn.benchmark
        assert torch.tensor(1e-40) * 1 != 0
        assert torch.autocast_increment_nesting() == 1
        values = run.randn(4)
        run.verify(run.put(values), values)
        # What one check leaves behind must not reach the next.
        if hasattr(torch, "set_default_device"):
            torch.set_default_device("meta")
        torch.set_default_dtype(torch.float64)

    @check("defaults", params={"turn": [1, 2]})
    def in_a_worker(run, turn):
        expect_defaults(run)

    # In the ranks of the built-in checks, since starting two more takes seconds.
    @check("defaults_in_ranks", distributed=True, group="builtin.ranks")
    def in_ranks(run):
        expect_defaults(run)
"""


def from_the_folder_alone(project, *arguments):
    """Unlike `python -m pytest`, the pytest command leaves the working folder off sys.path."""
    project.environ["PYTHONPATH"] = project.environ["PYTHONPATH"].replace(str(project.folder), "/nowhere")
    project.write("bin/main.py", "import sys, pytest\nsys.exit(pytest.main())")
    options = ["--gpucompat-report=report.json", "--gpucompat-diagnose=0"]
    return project.run(sys.executable, "bin/main.py", *options, *arguments)


def test_workers_and_ranks_find_preloads_in_the_working_folder_and_no_setting_raises_a_false_alarm(project):
    project.write("train.py", "import sibling")
    project.write("sibling.py", "open('imports', 'a').write('x')")
    project.write("python_taste.py", tastes.PYTHON)
    project.write("torch_taste.py", tastes.TORCH)
    project.write("elsewhere/empty", "")
    project.write("conftest.py", OWN_CHECK)
    in_workers = "defaults or cublas or cudnn or amp_step or attention or dataloader"
    selection = f"{in_workers} or (ddp and float32) or (nccl and broadcast)"
    result = from_the_folder_alone(project, "-k", selection, "--gpucompat-preload=train,torch_taste,python_taste")
    assert result.named("failed") == []
    expected = {"defaults-cpu-2", "defaults_in_ranks-cpu", "dataloader-cpu", "conv3d_ddp-cpu-float32-heuristic"}
    assert {*expected, "nccl-cpu-broadcast"} <= set(result.named("passed"))
    assert (project.folder / "imports").read_text() == "xxx"  # One fork server and two ranks.


def test_a_misspelt_preload_is_the_projects_mistake(project):
    project.write("train.py", "")
    result = from_the_folder_alone(project, "gpucompat::dataloader", "--gpucompat-preload=trian")
    finding = result.finding("dataloader-cpu")
    assert (finding["cause"], finding["blame"], finding["culprit"]) == ("missing-package", "project", "trian")
    assert "Did you mean 'train'?" in finding["fix"]
