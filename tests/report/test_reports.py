import json
import re
import xml.etree.ElementTree as ElementTree
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt
from support.reports import STORED, merge, report, validate

from pytest_gpucompat.model.findings import Finding
from pytest_gpucompat.model.reports import Row, verdict
from pytest_gpucompat.report.diff import compare
from pytest_gpucompat.report.files import render_json, write_report
from pytest_gpucompat.report.html import render_html
from pytest_gpucompat.report.markdown import render_markdown
from pytest_gpucompat.report.reading import read_report
from pytest_gpucompat.report.terminal import failure_text, summary_lines

NASTY = "<script>alert(1)</script> | **b** _i_ [a](http://x.example) ![i](y) `c` "
NASTY += '\x1b[31m</pre>\n\n# h\n"><img src=x> \udc80'


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def row(outcome, device="cuda:0", kind="kernel"):
    return Row("gpucompat::x", "a", device, outcome, kind=kind)


@pytest.mark.parametrize(
    "rows, interrupted, expected",
    [
        ([row("passed"), row("failed")], True, "failed"),
        ([row("passed")], True, "incomplete"),
        ([row("skipped"), row("xfailed"), row("passed", kind="requirement")], False, "incomplete"),
        ([row("passed", "cpu"), row("passed", kind="audit"), row("skipped")], False, "cpu-only"),
        ([row("passed"), row("xfailed")], False, "passed"),
    ],
)
def test_verdict(rows, interrupted, expected):
    assert verdict(rows, interrupted) == expected


def test_one_run_writes_every_format(project):
    project.write("broken.py", "import torch\ntorch.inverse = lambda matrix: matrix")
    project.write("test_it.py", "import pytest\n@pytest.mark.gpucompat_requires('gpus')\ndef test_inverse(): pass")
    paths = [f"--gpucompat-report=out/{{host}}.{suffix}" for suffix in ("md", "html")]
    arguments = ["-k", "inverse or binary-torch", "--gpucompat-preload=broken", "--junitxml=junit.xml", *paths]
    result = project.checks(*arguments, NCCL_DEBUG="WARN", NCCL_SECRET="hunter2", AWS_SECRET_ACCESS_KEY="hunter2")
    validate(result.report)
    ((name, host),) = result.report["hosts"].items()
    assert host["environment"]["NCCL_DEBUG"] == "WARN" and "marked tests: 0 ran, 1 skipped" in result.out
    for path in (f"out/{name}.md", f"out/{name}.html", "junit.xml", "report.json"):
        text = (project.folder / path).read_text()
        assert "wrong-result" in text and "inverse-cpu-float32-single" in text and "hunter2" not in text
    properties = {
        each.get("name"): each.get("value") for each in ElementTree.parse(project.folder / "junit.xml").iter("property")
    }
    assert (properties["gpucompat.torch"], properties["gpucompat.cause"]) == (host["torch"], "wrong-result")


def test_marked_tests_are_counted_without_the_checks_too(project):
    project.write(
        "test_it.py",
        """
        from pytest import mark
        @mark.gpucompat_requires("gpus>=2")
        @mark.parametrize("n", range(3))
        def test_big(n): pass
        @mark.gpucompat_skipif("python<3")
        def test_runs(): pass
        def test_unmarked(): pass
        """,
    )
    assert "marked tests: 1 ran, 3 skipped\n  3 skipped: needs gpus>=2, found gpus=0" in project.pytest("-n", "2").out


def test_hostile_text_stays_text(tmp_path):
    hostile = report(NASTY, NASTY, {"torch" + NASTY: NASTY}, NASTY, **{NASTY: "failed"})
    first = hostile.checks[0]
    first.reason = first.error = first.reproduce = f"error: {NASTY}"
    first.findings = [
        Finding(NASTY, culprit=NASTY, evidence=[NASTY, "1. x", "- y"], fix=NASTY, commands=[NASTY, "```"])
    ]
    first.measurements, hostile.hosts[NASTY]["labels"] = {NASTY: {"value": 1, "unit": NASTY}}, {NASTY: NASTY}
    first.details = {"operators": {"unverified": {NASTY: NASTY}}}
    tame = report("a", "1", {"torchx": "1"}, x="failed")
    tame.checks[0].error = tame.checks[0].reproduce = "e"
    tame.checks[0].findings[0].evidence = ["a", "b", "c"]
    tame.checks[0].findings[0].commands = ["ls"]
    tame.checks[0].measurements, tame.hosts["a"]["labels"] = {"m": {"value": 1, "unit": "u"}}, {"k": "v"}
    tame.checks[0].details = {"operators": {"unverified": {"o": "why"}}}
    markdown = MarkdownIt().enable(["table", "strikethrough"])
    for render in (render_html, lambda each: markdown.render(render_markdown(each))):
        page = Page(render(hostile))
        assert page.tags == Page(render(tame)).tags and "<script>alert(1)</script> | **b** _i_" in page.text
    assert "\x1b" not in "".join(summary_lines(hostile))
    for suffix in ("md", "html", "json"):
        write_report(hostile, tmp_path / f"report.{suffix}")
    assert read_report(tmp_path / "report.json") == hostile


def test_a_cause_is_told_once_with_commands_that_can_be_pasted():
    failed = report(x="failed", y="failed", z="failed")
    for each in failed.checks:
        each.findings[0].commands = ["pip install 'a>=1'", "unset B"]
    markdown = MarkdownIt().render(render_markdown(failed))
    for text in (Page(render_html(failed)).text, Page(markdown).text, "\n".join(map(str.strip, summary_lines(failed)))):
        assert text.count("mend it") == text.count("pip install 'a>=1'\nunset B") == 1


def test_a_failure_that_another_check_has_told_points_there():
    (failed,) = report(x="failed").checks
    failed.error = "Traceback"
    assert "mend it" in failure_text([failed]) and "Traceback" in failure_text([failed])
    failed.details["same_as"] = "gpucompat::first"
    assert failure_text([failed]).splitlines() == [
        "it broke [cuda:0]",
        "  cause:     abi-mismatch (certain, culprit: thing)",
        "  same as:   gpucompat::first, which has the evidence, the fix and the raw error",
    ]


def test_a_fleet_shows_which_host_differs_and_fits_a_summary():
    checks = {f"check{number}": "passed" for number in range(100)}
    hosts = [report(f"node{number}", **checks) for number in range(300)]
    fleet = merge([*hosts, report("odd", "535.2", **{**checks, "check77": "failed"})])
    assert "hosts differ in driver: 580.1 on node0, node1, node2 and 297 more; 535.2 on odd" in summary_lines(fleet)
    markdown, page = render_markdown(fleet), Page(render_html(fleet)).text
    assert len(markdown) < 65536 and "| driver | 535.2 | odd |" in markdown
    assert page.index("check77") < page.index("mend it") < page.index("check0") < page.index("Library matrix")
    assert not re.search(r"<script|<link|src=|https?://", render_html(fleet))


def holds(written, stored):
    """All that was stored, and beyond it only empty fields."""
    if isinstance(stored, dict):
        added = [value for key, value in written.items() if key not in stored]
        return not any(added) and all(holds(written[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(written) == len(stored) and all(map(holds, written, stored))
    return written == stored


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.name)
def test_a_stored_report_opens_whole(path):
    stored = json.loads(path.read_text())
    validate(stored)
    assert holds(json.loads(render_json(read_report(path))), stored)


def test_difference():
    old = report(
        "monday", libraries={"aaa": "1", "thing": "1"}, a="passed", b="passed", c="passed", d="passed", e="failed"
    )
    new = report("tuesday", "590.1", {"aaa": "2", "thing": "2"}, a="failed", b="skipped", e="passed", f="skipped")
    new.deselected = ["gpucompat::d"]
    assert compare(old, new).lines() == [
        "newly fail: gpucompat::a",
        "newly skip: gpucompat::b",
        "gone: gpucompat::c",
        "newly pass: gpucompat::e",
        "suspect: thing 1 -> 2",
        "suspect: driver 580.1 -> 590.1",
        "changed: aaa 1 -> 2",
    ]
    assert not compare(new, new).regression
