"""Plain text: the header, a failure, the closing summary. The other formats borrow its wording."""

from __future__ import annotations

import json
import re
from collections import Counter
from typing import Any, Iterable, Iterator, Mapping, Sequence

from ..model.findings import Finding
from ..model.reports import Report, Row
from .grouping import stories
from .hosts import describe_gpus, spread

RAN = "ran"
_NOTABLE = ("spconv", "torchsparse", "nvidia-dali", "torchvision", "torchaudio", "triton", "cupy", "opencv")
_CONTROLS = re.compile(r"\x1b\[[0-9;?]{0,40}[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
# GitHub Actions obeys a line that starts with :: once white space is trimmed. It compares by culture, which passes
# over invisible characters, so only visible ASCII counts as something in the way.
_LEADING_COMMAND = re.compile(r"^[^!-~\n]*(?=:[^!-~\n]*:)", re.MULTILINE)
# Anywhere in a line: ##[ for GitHub Actions and Azure Pipelines, ##vso[ for Azure, ##teamcity[ for TeamCity.
_INLINE_COMMAND = re.compile(r"#[^!-~\n]*#(?:vso|teamcity)?[^!-~\n]*(?=\[)", re.IGNORECASE)
_MOST_WARNINGS_OF_A_CAUSE = 2
_MOST_DIFFERENCES = 15


def without_controls(text: str) -> str:
    return _CONTROLS.sub("", text).replace("\u2028", "\n").replace("\u2029", "\n")


def printable(text: str) -> str:
    """Text that neither a terminal nor a CI runner takes for a command. Applying it twice changes nothing."""
    text = _LEADING_COMMAND.sub(r"\g<0>\\", without_controls(text))
    return _INLINE_COMMAND.sub(r"\g<0>\\", text)


def printable_json(data: object) -> str:
    """As safe in a log as `printable`, and still the same data to a JSON reader."""
    return json.dumps(data, indent=1).replace("##", r"#\u0023")


def some(names: Iterable[str], most: int = 3) -> str:
    names = list(names)
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)


def matrix_lines(host: Mapping[str, Any]) -> list[str]:
    hardware = describe_gpus(host)
    if host["driver"]:
        hardware += f", driver {host['driver']}" + f" (CUDA {host['driver_cuda']})" * bool(host["driver_cuda"])
    if host["notes"]:
        hardware += f" ({'; '.join(host['notes'])})"
    build = [f"{label} {host[label.lower()]}" for label in ("CUDA", "cuDNN", "NCCL") if host[label.lower()]]
    if host["hip"]:
        build = [f"ROCm {host['hip']}, whose GPUs are not supported"]
    torch = f"torch {host['torch']} ({', '.join(build) or 'CPU-only build'})" if host["torch"] else "no torch"
    others = [f"{name} {version}" for name, version in host["libraries"].items() if name.startswith(_NOTABLE)]
    lines = [hardware, ", ".join([torch, *others]), *(f"warning: {text}" for text in host["warnings"])]
    return list(map(printable, lines))


def finding_fields(finding: Finding) -> dict[str, list[str]]:
    notes = [str(finding.confidence)] if finding.cause != "unknown" else []
    notes += [f"{label}: {value}" for label, value in (("culprit", finding.culprit), ("blame", finding.blame)) if value]
    return {
        "cause" if finding.severity == "error" else "warning": [finding.cause + f" ({', '.join(notes)})" * bool(notes)],
        "evidence": finding.evidence,
        "fix": ["(verified) " * bool(finding.fix_verified) + finding.fix] if finding.fix else [],
    }


def finding_lines(finding: Finding) -> list[str]:
    return [line for label, texts in finding_fields(finding).items() for line in _labelled(label, texts)]


def failure_text(rows: Sequence[Row]) -> str:
    """What failed, the cause, the evidence, the fix, and only then the raw error."""
    alike: dict[str | None, list[Row]] = {}
    for row in rows:
        if row.outcome in ("failed", "xfailed"):
            alike.setdefault(row.reason, []).append(row)
    sections = []
    for row, *others in alike.values():
        devices = ", ".join(each.device for each in (row, *others))
        lines = [f"{row.reason}" + f" [{devices}]" * (devices != "cpu")]
        lines += _labelled("repeats", ["no: intermittent, it passed when run again"] * row.intermittent)
        if row.findings and (told_by := row.details.get("same_as")):
            lines += _labelled("cause", finding_fields(row.findings[0]).get("cause", []))
            lines += _labelled("same as", [f"{told_by}, which has the evidence, the fix and the raw error"])
            sections.append("\n".join(lines))
            continue
        lines += [line for finding in row.findings for line in finding_lines(finding)]
        lines += _labelled("reproduce", [row.reproduce] if row.reproduce else [])
        sections.append("\n".join(lines) + f"\n\n{row.error}" * bool(row.error))
    return printable("\n\n".join(sections))


def summary_lines(report: Report) -> Iterator[str]:
    """Each cause once, with the checks that share it, and then how the hosts differ."""
    warned: dict[str, list[str]] = {}
    for story in stories(report.checks):
        failed = story.finding.severity == "error"
        if not failed:
            warned.setdefault(story.finding.cause, []).append(some(story.checks))
        if failed or len(warned[story.finding.cause]) <= _MOST_WARNINGS_OF_A_CAUSE:
            where = f" on {some(story.hosts)}" * (len(report.hosts) > 1)
            yield printable(f"{'FAILED' if failed else 'WARNING'} {some(story.checks)}{where}")
            yield from finding_lines(story.finding)
    for cause, names in warned.items():
        if len(names) > _MOST_WARNINGS_OF_A_CAUSE:
            yield printable(
                f"WARNING {cause} also in {some(names[_MOST_WARNINGS_OF_A_CAUSE:], 8)}; a report has the details"
            )
    differing = [(fact, values) for fact, values in spread(report).items() if len(values) > 1]
    for fact, values in differing[:_MOST_DIFFERENCES]:
        yield printable(
            f"hosts differ in {fact}: "
            + "; ".join(f"{value} on {some(own)}" for value, own in list(values.items())[:4])
        )
    if len(differing) > _MOST_DIFFERENCES:
        yield f"hosts differ in {len(differing) - _MOST_DIFFERENCES} more ways; the HTML report has them all"


def marked_test_lines(counts: Mapping[str, int]) -> list[str]:
    """`counts`: how many marked tests ran, and how many were skipped for each reason."""
    skipped = Counter({reason: count for reason, count in counts.items() if reason != RAN})
    lines = [f"marked tests: {counts.get(RAN, 0)} ran, {sum(skipped.values())} skipped"]
    return lines + [printable(f"  {count} {reason}") for reason, count in skipped.most_common()]


def verdict_words(report: Report) -> str:
    counts = Counter(row.outcome for row in report.checks)
    tally = ", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items())) or "no check ran"
    gpus = {(row.host, row.device) for row in report.checks if row.verified_on_gpu}
    failing = {row.host for row in report.checks if row.outcome == "failed"}
    unverified = [host for host in report.unverified_hosts if host not in failing]
    meaning = "nothing was verified on a GPU"
    if gpus:
        meaning = f"kernels were verified on {len(gpus)} GPU{'s' * (len(gpus) > 1)}"
        with_gpus = {host for host, _ in gpus}
        if cpu_hosts := [host for host in report.hosts if host not in with_gpus]:
            meaning += f", but on none on {len(cpu_hosts)} of the hosts: {some(cpu_hosts)}"
    idle = "nothing was verified"
    if len(report.hosts) > 1:
        idle += f" on {len(unverified)} of {len(report.hosts)} hosts: {some(unverified, 10)}"
    verdict = report.verdict
    if verdict == "failed":
        where = f" on {len(failing)} of {len(report.hosts)} hosts" if len(report.hosts) > 1 else ""
        meaning = f"not all checks passed{where}" if gpus else f"not all checks passed{where}; {meaning}"
        if unverified:
            meaning += f"; {idle}"
    elif verdict == "incomplete":
        meaning = "the run was interrupted" if report.interrupted else idle
    return f"{meaning} ({tally})"


def verdict_line(report: Report) -> str:
    return printable(f"gpucompat verdict: {report.verdict} - {verdict_words(report)}")


def _labelled(label: str, texts: Iterable[str]) -> list[str]:
    lines = [line for text in texts for line in printable(text).splitlines()]
    return [f"  {f'{label}:' if not index else '':<11}{line}" for index, line in enumerate(lines)]
