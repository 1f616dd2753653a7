import json

import pytest
from support.stack import needs, wheels

NIGHTLY = ["--gpucompat-baseline=base.json", "--gpucompat-report=base.json"]
CHECKS = """
    import os
    from pytest_gpucompat import check

    @check("mine", params={"name": os.environ.get("NAMES", "kept lost").split()})
    def mine(run, name):
        if name == os.environ.get("SKIP"):
            run.skip("its library went missing")
        values = run.randn(3)
        run.verify(run.put(values), values)
"""


@pytest.fixture
def baseline(project):
    project.write("conftest.py", CHECKS)
    first = project.checks("-k", "mine", *NIGHTLY)
    assert first.code == 0 and "no baseline yet" in first.out
    return project.folder / "base.json"


@pytest.mark.parametrize("change, words", [({"SKIP": "lost"}, "newly skip"), ({"NAMES": "kept"}, "gone")])
def test_lost_coverage_fails_unless_deselected_and_spares_the_baseline(project, baseline, change, words):
    before = baseline.read_bytes()
    result = project.checks("-k", "mine", *NIGHTLY, "-n", "1" if words == "gone" else "0", **change)
    assert (result.code, result.named("failed")) == (
        1,
        ["baseline"],
    ) and f"{words}: gpucompat::mine-cpu-lost" in result.out
    assert json.loads((project.folder / "base.latest.json").read_text())["verdict"] == "failed"
    assert project.cli("diff", "base.json", "report.json").code == 1
    assert project.checks("-k", "mine and not lost", *NIGHTLY, **change).code == 0
    assert project.cli("diff", "base.json", "report.json").code == 0
    assert baseline.read_bytes() == before


def test_a_good_night_replaces_the_baseline(project, baseline):
    assert project.checks("-k", "mine", *NIGHTLY, NAMES="kept lost new").code == 0
    assert "mine-cpu-new" in baseline.read_text() and not (project.folder / "base.latest.json").exists()


def test_a_corrupt_baseline_is_refused_and_left_alone(project):
    project.write("base.json", "{")
    result = project.checks(*NIGHTLY)
    assert result.code == pytest.ExitCode.USAGE_ERROR and "corrupt" in result.out
    assert (project.folder / "base.json").read_text() == "{"
    assert (
        result.report["verdict"] == json.loads((project.folder / "base.latest.json").read_text())["verdict"] == "failed"
    )


def test_a_run_that_verified_nothing_does_not_become_the_first_baseline(project):
    project.checks(*NIGHTLY, "no_such_folder")
    assert not (project.folder / "base.json").exists()
    assert json.loads((project.folder / "base.latest.json").read_text())["verdict"] == "incomplete"


@needs("torch>=2.13")
def test_a_night_with_a_broken_wheel_names_the_check_the_package_and_the_fix(project):
    assert project.checks("-k", "binary", *NIGHTLY).code == 0
    project.add_path(wheels("torchtext==0.18.0", "torchtext==0.18.0"))
    result = project.checks("-k", "binary", *NIGHTLY, "--gpucompat-report=night.md")
    for text in (result.out, (project.folder / "night.md").read_text().replace("&gt;", ">")):
        assert "newly fail: gpucompat::binary-torchtext" in text and "suspect: torchtext (absent) -> 0.18.0" in text
        assert "Install the build of torchtext that was made for torch" in text
