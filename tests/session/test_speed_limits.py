"""Floors, baselines and labels, on a project's own figures."""

import json
import shlex
import xml.etree.ElementTree as ElementTree

import pytest
from support.reports import validate

NIGHTLY = ["-k", "loader", "--gpucompat-baseline=base.json", "--gpucompat-report=base.json"]
CHECKS = """
    import os
    from pytest_gpucompat import Finding, check

    @check("loader")
    def loader(run):
        values = run.randn(3)
        run.verify(run.put(values), values)
        run.measure("images", float(os.environ["RATE"]), "1/s")
        if os.environ.get("BUSY"):
            run.warn(Finding("device-busy"))
"""


@pytest.fixture(autouse=True)
def with_a_measuring_check(project):
    project.write("conftest.py", CHECKS)


def causes(result):
    return [each["cause"] for each in result.rows["loader-cpu"]["findings"]]


def test_only_accepting_lowers_the_baseline(project):
    latest = project.folder / "base.latest.json"

    def stored():
        (row,) = [
            row for row in json.loads((project.folder / "base.json").read_text())["checks"] if row["measurements"]
        ]
        return row["measurements"]["images"]["value"], [each["value"] for each in row["best"]]

    first = project.checks(*NIGHTLY, "--gpucompat-floor=images>=85%", RATE="100")
    assert first.code == 0 and "was not applied" in first.out and "figures: images 100 1/s" in first.out
    drifting = project.checks(*NIGHTLY, RATE="90")
    assert (causes(drifting), stored()) == ([], (90, [100]))
    validate(drifting.report)
    slow = project.checks(*NIGHTLY, "-n", "2", RATE="82")
    assert (slow.code, causes(slow), stored(), latest.exists()) == (0, ["slow-device"], (90, [100]), True)
    busy = project.checks(*NIGHTLY, RATE="500", BUSY="1")
    assert (causes(busy), stored()) == (["device-busy"], (90, [100]))
    assert project.checks(*NIGHTLY[:-1], RATE="99").code == 0 and not latest.exists()
    accepted = project.checks(*NIGHTLY[:-1], "--gpucompat-accept", RATE="50")
    assert (accepted.code, causes(accepted), stored()) == (0, [], (50, []))


@pytest.mark.parametrize("workers", ["0", "2"])
def test_floors_fail_items_and_rows(project, workers):
    row = {"id": "gpucompat::loader-cpu", "host": "old", "device": "cpu", "outcome": "passed"}
    row["measurements"] = {"images": {"value": 100, "unit": "1/s"}}
    project.write("base.json", json.dumps({"schema": 1, "hosts": {}, "checks": [row]}))
    floors = [f"--gpucompat-floor={each}" for each in ("images>=90", "images >= 95%", "imagez>=1")]
    labels = ["--gpucompat-label=image=train:a=b", "--gpucompat-label=rack=7"]
    result = project.checks(*NIGHTLY, *floors, *labels, "-n", workers, "--junitxml=junit.xml", RATE="90")
    assert (result.code, result.named("failed")) == (1, ["floor-imagez>=1", "loader-cpu"])
    assert result.tally.startswith("2 failed") and "Did you mean 'images'?" in result.out
    failed = result.rows["loader-cpu"]
    assert causes(result) == ["slow-device"] and "under the floor of 95 (95% of the baseline's 100)" in failed["reason"]
    assert shlex.split(failed["reproduce"])[-1] == "--gpucompat-floor=images>=95"
    assert [host["labels"] for host in result.report["hosts"].values()] == [{"image": "train:a=b", "rack": "7"}]
    junit = ElementTree.parse(project.folder / "junit.xml")
    properties = {each.get("name"): each.get("value") for each in junit.iter("property")}
    assert (properties["gpucompat.images"], properties["gpucompat.label.rack"]) == ("90.0 1/s", "7")


@pytest.mark.parametrize("option", ["--gpucompat-accept", "--gpucompat-floor=images>=85%", "--gpucompat-label=rack"])
def test_an_option_that_could_do_nothing_is_refused(project, option):
    result = project.checks(option)
    assert result.code == pytest.ExitCode.USAGE_ERROR and option.partition("=")[0] in result.out
