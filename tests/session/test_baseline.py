"""Baselines, floors and report files under pytest. Their rules are tested in tests/run."""

import json
import shlex
from xml.etree import ElementTree

from support.stack import needs, wheels

NIGHTLY = ["--gpucompat-baseline=base.json", "--gpucompat-report=base.json"]
TOKEN = "zebra7quartz9violin3maple5otter"
CHECKS = """
    import os
    from pytest_gpucompat import check

    @check("loader", params={"name": ["images", "remote"]})
    def loader(run, name):
        if name == "remote":
            print("using", os.environ["MY_TOKEN"])
            raise OSError(f"cannot fetch https://me:zebra7pw@example.com with {'.' * 225}{os.environ['MY_TOKEN']}")
        values = run.randn(3)
        run.verify(run.put(values), values)
        run.measure("images", 90.0, "1/s")
"""


def test_workers_hold_the_checks_to_the_baseline_and_the_floors_and_leak_no_secret(project):
    project.write("conftest.py", CHECKS)
    row = {"id": "gpucompat::loader-cpu-images", "host": "old", "device": "cpu", "outcome": "passed"}
    rows = [{**row, "measurements": {"images": {"value": 100, "unit": "1/s"}}}]
    rows += [{**row, "id": "gpucompat::loader-cpu-gone"}, {**row, "id": "gpucompat::unselected-cpu"}]
    baseline = project.write("base.json", json.dumps({"schema": 1, "hosts": {}, "checks": rows}))
    before = baseline.read_bytes()
    options = ["--gpucompat-floor=images >= 95%", "--gpucompat-floor=imagez>=1", "--gpucompat-label=rack=7"]
    options += ["--gpucompat-label=api_key=zebra7x", "--gpucompat-report=r.md", "--junitxml=junit.xml"]
    result = project.checks("-k", "loader", "-n", "2", *NIGHTLY, *options, MY_TOKEN=TOKEN)

    assert result.named("failed") == ["baseline", "floor-imagez>=1", "loader-cpu-images", "loader-cpu-remote"]
    assert result.code == 1 and result.tally.startswith("4 failed") and baseline.read_bytes() == before
    assert result.finding("baseline")["evidence"] == ["gpucompat::loader-cpu-gone is gone"]
    assert shlex.split(result.rows["loader-cpu-images"]["reproduce"])[-1] == "--gpucompat-floor=images>=95"
    junit = ElementTree.parse(project.folder / "junit.xml")
    properties = {element.get("name"): element.get("value") for element in junit.iter("property")}
    assert (properties["gpucompat.images"], properties["gpucompat.label.rack"]) == ("90.0 1/s", "7")
    files = [(project.folder / name).read_text() for name in ("report.json", "base.latest.json", "r.md", "junit.xml")]
    for text in (result.out, *files):
        assert "zebra7" not in text and "me:REDACTED@" in text


def test_a_run_that_verified_nothing_does_not_become_the_first_baseline(project):
    project.stub_torch()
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
