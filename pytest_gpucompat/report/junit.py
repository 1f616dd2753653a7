"""The JUnit file of a run that did not finish. pytest writes its own only at the end."""

from __future__ import annotations

from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, tostring

from ..model.reports import Report
from .terminal import failure_text, verdict_line


def write_unfinished_junit(report: Report, path: Path) -> None:
    """In place, as pytest does, so that an earlier run's file is gone even where the disk is full."""
    if path.exists() and not path.is_file():  # Such as /dev/stdout, which keeps nothing.
        return
    root = Element("testsuites")
    suite = SubElement(root, "testsuite", name="pytest", tests="1", errors="1", failures="0", skipped="0", time="0")
    SubElement(SubElement(suite, "properties"), "property", name="gpucompat.verdict", value=report.verdict)
    case = SubElement(suite, "testcase", classname="gpucompat", name="startup", time="0")
    SubElement(case, "error", message=verdict_line(report)).text = failure_text(report.checks)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(tostring(root, encoding="utf-8"))
