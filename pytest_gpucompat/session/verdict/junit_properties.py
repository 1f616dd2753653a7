"""In the process that talks to the user: add the verdict and the hosts to the JUnit file that pytest wrote.

pytest's own way to set a suite's properties is a fixture, which xdist's controller cannot use.
"""

from __future__ import annotations

from pathlib import Path
from xml.etree import ElementTree

from ...model.reports import Report
from ...report.hosts import LABEL, facts_of, is_gpu_stack
from ...report.text_safety import printable

_MOST_HOSTS = 64


def add_suite_properties(report: Report, path: Path) -> None:
    if not path.is_file():  # Such as a pipe, which cannot be read back.
        return
    try:
        root = ElementTree.parse(path).getroot()
    except ElementTree.ParseError:  # pytest could not finish it, or was given a name that XML cannot hold.
        return
    suite = next(root.iter("testsuite"))
    properties = suite.find("properties")
    if properties is None:
        properties = ElementTree.Element("properties")
        suite.insert(0, properties)
    elif properties.find("property[@name='gpucompat.verdict']") is not None:
        return  # pytest wrote nothing, so the file still says that the run did not finish.
    for name, value in _properties(report).items():
        ElementTree.SubElement(properties, "property", name=printable(name), value=printable(value))
    path.write_bytes(ElementTree.tostring(root, encoding="utf-8", xml_declaration=True))


def _properties(report: Report) -> dict[str, str]:
    properties = {"gpucompat.verdict": str(report.verdict)}
    for name, host in list(report.hosts.items())[:_MOST_HOSTS]:
        prefix = f"gpucompat.{name}" if len(report.hosts) > 1 else "gpucompat"
        properties[f"{prefix}.host"] = name
        properties.update((f"{prefix}.label.{key}", value) for key, value in host.get("labels", {}).items())
        for fact, value in facts_of(host).items():
            if is_gpu_stack(fact) and not fact.startswith(LABEL):
                properties[f"{prefix}.{fact}"] = str(value)
    return properties
