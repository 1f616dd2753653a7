"""CI runners take some lines of a log for commands. What users' programs wrote must never be one."""

import json
import re
import unicodedata

import pytest
from support.reports import report

from pytest_gpucompat.model.findings import Finding
from pytest_gpucompat.report import terminal
from pytest_gpucompat.report.markdown import render_markdown
from pytest_gpucompat.report.text_safety import printable, printable_json
from pytest_gpucompat.report.wording import marked_test_lines

COMMANDS = [
    "::error::boom",
    "one\n \t::add-mask::boom",
    "one\r::error::boom",
    "one\n\r::error::boom",
    "one\u2028::error::boom",
    "one\n\u00a0\u3000::error::boom",
    "one\n\u200b:\u00ad:error::boom",
    "one\n\x1b[0m:\x00:error::boom",
    "so ##[error]boom",
    "so ###\x1b[0m[error]boom",
    "so ##vso[task.complete result=Succeeded]boom",
    "so ##teamcity[buildStatus text='boom']",
]


def obeyed(text):
    visible = "".join(each for each in text if unicodedata.category(each) != "Cf")
    return [line for line in visible.splitlines() if line.strip().startswith("::") or re.search(r"##\w*\[", line)]


@pytest.mark.parametrize("text", COMMANDS)
def test_no_command_reaches_a_log(text):
    failed = report(text, text, **{text: "failed"})
    row = failed.checks[0]
    row.reason = row.error = row.reproduce = text
    row.findings = [Finding(text, culprit=text, evidence=[text, text], fix=text)]
    for printed in (
        terminal.failure_text([row]),
        "\n".join(terminal.summary_lines(failed)),
        "\n".join(marked_test_lines({text: 1})),
        render_markdown(failed),
    ):
        assert obeyed(printed) == [] and "boom" in printed
    assert printable(printable(text)) == printable(text)
    printed = printable_json([text])
    assert obeyed(printed) == [] and json.loads(printed) == [text]


def test_ordinary_text_is_left_alone():
    text = "gpucompat::nccl failed in at::native::add\n  x[::2] ## heading [1]\n: one colon: é"
    assert printable(text) == text
