"""Hosts as flat facts, for showing which host differs and what changed overnight."""

from __future__ import annotations

from collections import Counter
from typing import Any, Dict, List, Mapping

from ..model.reports import Report

ABSENT = "(absent)"
# By fact and then by value, the hosts that have it. The most common value comes first.
Spread = Dict[str, Dict[str, List[str]]]
_CORE = ("driver", "python", "torch", "cuda", "cudnn", "nccl")
_GPU_STACK = (
    "torch",
    "nvidia-",
    "cuda-",
    "spconv",
    "cumm",
    "triton",
    "cupy",
    "opencv",
    "numpy",
    "mmcv",
    "flash",
    "xformers",
)


def describe_gpus(host: Mapping[str, Any]) -> str:
    kinds = Counter(
        f"{gpu.get('name')} (sm {gpu.get('sm')}, {gpu.get('memory') or '?'} GiB"
        + ", MIG" * bool(gpu.get("mig"))
        + ", exclusive" * bool(gpu.get("exclusive"))
        + ")"
        for gpu in host.get("gpus", ())
    )
    return ", ".join(f"{count} x {kind}" for kind, count in kinds.items()) or "no GPU"


def facts_of(host: Mapping[str, Any]) -> dict[str, str]:
    facts = {"gpus": describe_gpus(host), **host.get("libraries", {})}
    facts.update((name, host[name]) for name in _CORE if host.get(name))
    facts.update((f"loaded {name}", path) for name, path in host.get("loaded", {}).items())
    # Schedulers hand out other GPUs every night.
    variables = host.get("environment", {}).items()
    facts.update((f"${name}", value) for name, value in variables if not name.endswith("_VISIBLE_DEVICES"))
    return {name: str(value) for name, value in facts.items()}


def importance(fact: str) -> int:
    """0 for the hardware and torch, 1 for the rest of the GPU stack, 2 for other packages."""
    return 0 if fact in ("gpus", *_CORE) else 1 if fact.startswith(("loaded ", "$", *_GPU_STACK)) else 2


def _described(host: Mapping[str, Any]) -> bool:
    return any(value for key, value in host.items() if key != "run")


def spread(report: Report) -> Spread:
    facts = {name: facts_of(host) for name, host in report.hosts.items() if _described(host)}
    names = dict.fromkeys(["gpus", *_CORE, *sorted({fact for each in facts.values() for fact in each})])
    table: Spread = {}
    for fact in sorted(names, key=importance):
        values: dict[str, list[str]] = {}
        for host, own in facts.items():
            # What a host loaded depends on which checks ran there.
            if fact in own or not fact.startswith("loaded "):
                values.setdefault(own.get(fact, ABSENT), []).append(host)
        if set(values) - {ABSENT}:
            table[fact] = dict(sorted(values.items(), key=lambda entry: -len(entry[1])))
    return table
