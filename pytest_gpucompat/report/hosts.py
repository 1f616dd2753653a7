"""Describing hosts as flat facts, to show which host differs and what changed overnight."""

from __future__ import annotations

from collections import Counter
from enum import IntEnum
from typing import Dict, List

from ..matrix.known_libraries import in_gpu_stack
from ..model.reports import GpuRecord, HostRecord, Report, Row
from ..model.words import DeviceKind
from .wording import list_some

ABSENT = "(absent)"
# The prefixes of the facts that are a loaded library's path, a label and an environment variable.
LOADED = "loaded "
LABEL = "label "
_VARIABLE = "$"
_CORE_FACTS = ("driver", "python", "torch", "cuda", "cudnn", "nccl")

# By fact and then by value, the hosts that have that value. The most common value comes first.
FactTable = Dict[str, Dict[str, List[str]]]


class Importance(IntEnum):
    """How likely a fact is to explain a failure, most likely first."""

    BLAMED = -1
    CORE = 0  # The hardware and torch.
    GPU_STACK = 1
    OTHER = 2


def describe_gpus(host: HostRecord) -> str:
    """Count a host's GPUs by model, as in "2 x Tesla T4 (sm 7.5, 16 GiB)"."""
    models = Counter(map(_describe_gpu, host.get("gpus", ())))
    if not models:
        return "no GPU"
    return ", ".join(f"{count} x {model}" for model, count in models.items())


def _describe_gpu(gpu: GpuRecord) -> str:
    traits = [f"sm {gpu.get('sm')}", f"{gpu.get('memory') or '?'} GiB"]
    if gpu.get("mig"):
        traits.append("MIG")
    if gpu.get("exclusive"):
        traits.append("exclusive")
    return f"{gpu.get('name')} ({', '.join(traits)})"


def describe_device(device: str, host: HostRecord) -> str:
    """Name a device so that it can be found and replaced, as in "cuda:3 (Tesla T4, GPU-1b2c...)"."""
    for position, gpu in enumerate(host.get("gpus", ())):
        if device == f"cuda:{gpu.get('index', position)}":
            names = [name for name in (gpu.get("name"), gpu.get("uuid")) if name]
            if names:
                return f"{device} ({', '.join(names)})"
    return device


def describe_place(row: Row, report: Report) -> str:
    """Name a row's GPU, and in a fleet its host. It is empty for the CPU of a single host."""
    words = [row.host] if len(report.hosts) > 1 else []
    if row.device != DeviceKind.CPU:
        words.append(describe_device(row.device, report.hosts.get(row.host, {})))
    return " ".join(words)


def describe_torch(host: HostRecord) -> str | None:
    """Return torch's version and what it was built with, or None if the host has no torch."""
    version = host.get("torch") or host.get("libraries", {}).get("torch")
    if version and host.get("hip"):
        return f"{version} (ROCm {host['hip']}, whose GPUs are not supported)"
    if not host.get("torch"):
        return version
    parts = {"CUDA": host.get("cuda"), "cuDNN": host.get("cudnn"), "NCCL": host.get("nccl")}
    build = ", ".join(f"{name} {number}" for name, number in parts.items() if number)
    return f"{version} ({build or 'CPU-only build'})"


def machine_facts(report: Report) -> dict[str, str]:
    """Return the few facts that head a report. For a fleet, each lists its most common values."""
    names = list(report.hosts)
    facts = {"host": names[0]} if len(names) == 1 else {"hosts": f"{len(names):,}"}
    hosts = [host for host in report.hosts.values() if is_described(host)]
    values_by_label: dict[str, list[str | None]] = {
        "GPUs": [describe_gpus(host) for host in hosts],
        "driver": [host.get("driver") for host in hosts],
        "torch": [describe_torch(host) for host in hosts],
        "Python": [host.get("python") for host in hosts],
    }
    for label, values in values_by_label.items():
        counts = Counter(value for value in values if value)
        if len(counts) > 1:
            facts[label] = list_some(f"{value} on {count:,}" for value, count in counts.most_common())
        elif counts:
            facts[label] = next(iter(counts))
    return facts


def labels_in(report: Report) -> dict[str, str]:
    """Return the key of each label on the report's hosts, with its most common values."""
    counts_by_key: dict[str, Counter[str]] = {}
    for host in report.hosts.values():
        for key, value in host.get("labels", {}).items():
            counts_by_key.setdefault(key, Counter())[value] += 1
    return {key: list_some(dict(counts.most_common())) for key, counts in counts_by_key.items()}


def facts_of(host: HostRecord) -> dict[str, str]:
    """Flatten a host's record into names and values."""
    facts = {"gpus": describe_gpus(host), **host.get("libraries", {})}
    for name in _CORE_FACTS:
        if host.get(name):
            facts[name] = str(host.get(name))
    for name, path in host.get("loaded", {}).items():
        facts[LOADED + name] = path
    for key, value in host.get("labels", {}).items():
        facts[LABEL + key] = value
    for name, value in host.get("environment", {}).items():
        if not name.endswith("_VISIBLE_DEVICES"):  # Schedulers hand out other GPUs every night.
            facts[_VARIABLE + name] = value
    return facts


def importance(fact: str) -> Importance:
    """Rank a fact by how likely it is to explain a failure."""
    if fact == "gpus" or fact in _CORE_FACTS:
        return Importance.CORE
    if fact.startswith((LOADED, LABEL, _VARIABLE)) or in_gpu_stack(fact):
        return Importance.GPU_STACK
    return Importance.OTHER


def is_gpu_stack(fact: str) -> bool:
    """Whether a fact bears on the GPU stack, unlike the version of an unrelated package."""
    return importance(fact) <= Importance.GPU_STACK


def fact_table(report: Report) -> FactTable:
    """Tabulate which hosts have which value of each fact, with the most important facts first."""
    facts_by_host = {name: facts_of(host) for name, host in report.hosts.items() if is_described(host)}
    known: set[str] = set()
    for facts in facts_by_host.values():
        known.update(facts)
    names = dict.fromkeys(["gpus", *_CORE_FACTS, *sorted(known)])

    table: FactTable = {}
    for fact in sorted(names, key=importance):
        hosts_by_value: dict[str, list[str]] = {}
        for host, facts in facts_by_host.items():
            # A library that a host did not load is not absent: that depends on which checks ran there.
            if fact in facts or not fact.startswith(LOADED):
                hosts_by_value.setdefault(facts.get(fact, ABSENT), []).append(host)
        if set(hosts_by_value) - {ABSENT}:
            table[fact] = dict(sorted(hosts_by_value.items(), key=lambda entry: -len(entry[1])))
    return table


def is_described(host: HostRecord) -> bool:
    """Whether the record says anything about the machine. That of a lost host does not."""
    return any(value for key, value in host.items() if key not in ("run", "task", "labels", "machine"))
