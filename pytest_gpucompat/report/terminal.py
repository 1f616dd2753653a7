"""Plain text for the terminal: the header, a failure, the closing summary."""

from __future__ import annotations

from collections import Counter
from typing import Any, Iterable, Mapping, Sequence

from .model import ID_PREFIX, Finding, Report, Row

_NOTABLE = ("spconv", "torchsparse", "nvidia-dali", "torchvision", "torchaudio", "triton", "cupy", "opencv")
_MOST_NAMED = 3


def describe_gpus(host: Mapping[str, Any]) -> str:
    kinds = Counter(
        f"{gpu.get('name')} (sm {gpu.get('sm')}, {gpu.get('memory') or '?'} GiB"
        + ", MIG" * bool(gpu.get("mig"))
        + ", exclusive" * bool(gpu.get("exclusive"))
        + ")"
        for gpu in host.get("gpus", ())
    )
    return ", ".join(f"{count} x {kind}" for kind, count in kinds.items()) or "no GPU"


def matrix_lines(host: Mapping[str, Any]) -> list[str]:
    hardware = describe_gpus(host)
    if host["driver"]:
        hardware += f", driver {host['driver']}" + f" (CUDA {host['driver_cuda']})" * bool(
            host["driver_cuda"]
        )
    if host["notes"]:
        hardware += f" ({'; '.join(host['notes'])})"
    build = [f"{label} {host[label.lower()]}" for label in ("CUDA", "cuDNN", "NCCL") if host[label.lower()]]
    if host["hip"]:
        build = [f"ROCm {host['hip']}, whose GPUs are not supported"]
    torch = f"torch {host['torch']} ({', '.join(build) or 'CPU-only build'})" if host["torch"] else "no torch"
    others = [f"{name} {version}" for name, version in host["libraries"].items() if name.startswith(_NOTABLE)]
    return [hardware, ", ".join([torch, *others]), *(f"warning: {text}" for text in host["warnings"])]


def finding_lines(finding: Finding) -> list[str]:
    notes = [finding.confidence] if finding.cause != "unknown" else []
    notes += [
        f"{label}: {value}"
        for label, value in (("culprit", finding.culprit), ("blame", finding.blame))
        if value
    ]
    label = "cause" if finding.severity == "error" else "warning"
    lines = _labelled(label, [finding.cause + f" ({', '.join(notes)})" * bool(notes)])
    lines += _labelled("evidence", finding.evidence)
    return lines + _labelled(
        "fix", ["(verified) " * finding.fix_verified + finding.fix] if finding.fix else []
    )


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
        lines += [line for finding in row.findings for line in finding_lines(finding)]
        lines += _labelled("reproduce", [row.reproduce] if row.reproduce else [])
        sections.append("\n".join(lines) + f"\n\n{row.error}" * bool(row.error))
    return "\n\n".join(sections)


def summary_lines(report: Report) -> list[str]:
    """Each cause once, with the checks that share it."""
    shared: dict[tuple[Any, ...], tuple[Finding, dict[str, None]]] = {}
    for row in report.checks:
        errors = [
            finding for finding in row.findings if finding.severity == "error" and row.outcome == "failed"
        ]
        for finding in errors[:1] + [finding for finding in row.findings if finding.severity == "warning"]:
            apart = tuple(finding.evidence[:1]) if finding.cause in ("unknown", "requirement-unmet") else ()
            key = (finding.severity, finding.cause, finding.culprit, finding.fix, apart)
            name = row.id.replace(ID_PREFIX, "") + f" on {row.host}" * (len(report.hosts) > 1)
            shared.setdefault(key, (finding, {}))[1][name] = None
    lines = []
    for finding, names in sorted(shared.values(), key=lambda entry: entry[0].severity != "error"):
        lines.append(f"{'FAILED' if finding.severity == 'error' else 'WARNING'} {some(names)}")
        lines += finding_lines(finding)
    return lines


def verdict_line(report: Report) -> str:
    counts = Counter(row.outcome for row in report.checks)
    tally = ", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items())) or "no check ran"
    gpus = len({(row.host, row.device) for row in report.checks if row.verified_on_gpu})
    cpu_hosts = len(set(report.hosts) - {row.host for row in report.checks if row.verified_on_gpu})
    meaning = {
        "passed": f"kernels were verified on {gpus} GPU{'s' * (gpus > 1)}"
        + f"; nothing was verified on a GPU on {cpu_hosts} of the hosts" * bool(cpu_hosts),
        "cpu-only": "nothing was verified on a GPU",
        "incomplete": "the run was interrupted" if report.interrupted else "nothing was verified",
        "failed": "see the causes above" + "; nothing was verified on a GPU" * (not gpus),
    }
    return f"gpucompat verdict: {report.verdict} - {meaning[report.verdict]} ({tally})"


def some(names: Iterable[str], most: int = _MOST_NAMED) -> str:
    names = list(names)
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)


def _labelled(label: str, texts: Iterable[str]) -> list[str]:
    lines = [line for text in texts for line in text.splitlines()]
    return [f"  {f'{label}:' if not index else '':<11}{line}" for index, line in enumerate(lines)]
