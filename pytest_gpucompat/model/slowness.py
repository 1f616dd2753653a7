"""What one row's own details say about a device's speed, and the likely reason where it is low."""

from __future__ import annotations

import os
import re
import statistics
from dataclasses import replace
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

from .findings import Finding
from .reports import Measurement
from .words import Blame, Confidence, Severity

Details = Mapping[str, Any]

# The throttle reasons that no healthy GPU shows. One at full load does reach its power cap.
FAULTY_THROTTLE = {
    "hardware_thermal": "it is overheating",
    "software_thermal": "it is above its highest working temperature",
    "power_brake": "the power supply has asked it to",
    "hardware_slowdown": "of heat or of its power supply",
}
COOLING_FIX = "Drain the host, and check the GPU's cooling and power supply."
_LEAST_SHARE = 0.5
_LEAST_SHARE_OF_BEST = 0.85
# By variable: the values that slow a program down, and how.
_DEBUGGING = {
    "CUDA_LAUNCH_BLOCKING": ("0*[1-9].*", "makes every kernel launch wait for its kernel"),
    "PYTORCH_NO_CUDA_MEMORY_CACHING": ("1", "makes every tensor a call to the driver's allocator"),
    "TORCH_CUDA_SANITIZER": (".+", "checks every operator for races between streams"),
    "TORCH_DISTRIBUTED_DEBUG": ("DETAIL", "adds a check among the ranks to every collective"),
    "NCCL_DEBUG": ("TRACE", "logs every collective"),
    "CUBLAS_LOGINFO_DBG": ("1", "logs every call of cuBLAS"),
    "CUDNN_LOGINFO_DBG": ("1", "logs every call of cuDNN"),
    "CUDNN_LOGLEVEL_DBG": ("3", "logs every call of cuDNN"),
}


class _Reason(NamedTuple):
    evidence: str
    fix: str
    culprit: str | None = None
    blame: Blame = Blame.HOST
    command: str | None = None


def debugging_variables(environ: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Those that are switched on."""
    on = (name for name, (values, _) in _DEBUGGING.items() if re.fullmatch(values, environ.get(name, ""), re.I))
    return {name: environ[name] for name in on}


def own_findings(measurements: Mapping[str, Measurement], details: Details) -> list[Finding]:
    """All that can be said with no baseline and no peer."""
    findings, conditions = [], _conditions(details)
    evidence = list(_clock_under_half(conditions))
    if details.get("busy"):
        findings.append(_busy(details))
    else:
        for name, share in _mapping(details.get("share_of_peak")).items():
            if share < _LEAST_SHARE and name in measurements:
                figure = f"{measurements[name]['value']:.4g} {measurements[name]['unit']}"
                evidence.append(f"{name} is {figure}, {share:.0%} of this hardware's peak")
    if evidence:
        findings.append(slow_finding(evidence, details))
    elif conditions.get("variables"):
        findings.append(_finding([], list(_variables(conditions)), Severity.WARNING, Confidence.CERTAIN))
    return findings


def slow_finding(evidence: Sequence[str], details: Details, earlier_details: Details | None = None) -> Finding:
    """`evidence` shows that it was slow, and this adds why. It is an error if the hardware was slowing itself down.

    `earlier_details`: those of the faster run that it was compared with.
    """
    now, before = _conditions(details), _conditions(earlier_details or {})
    faults = list(_faults(now))
    reasons = [*faults, *_variables(now), *_limits(now, before), *_link(now, before, details)]
    if not reasons:
        unknown = "no throttle flag, power limit, link or debugging variable explains it"
        reasons = [_Reason(unknown, "Run it again on an idle host. If it stays slow, compare the drivers and images.")]
        return _finding(evidence, reasons, Severity.WARNING, Confidence.POSSIBLE)
    if faults:
        return _finding(evidence, reasons, Severity.ERROR, Confidence.CERTAIN)
    return _finding(evidence, reasons, Severity.WARNING, Confidence.LIKELY)


def _finding(evidence: Sequence[str], reasons: list[_Reason], severity: Severity, confidence: Confidence) -> Finding:
    first = reasons[0]
    lines = [*evidence, *(reason.evidence for reason in reasons)]
    commands = [reason.command for reason in reasons if reason.command]
    return Finding("slow-device", severity, confidence, first.blame, first.culprit, lines, first.fix, commands=commands)


def _busy(details: Details) -> Finding:
    evidence = [f"another process took {details.get('lost_to_others', 0):.0%} of the GPU's time"]
    fix = "Find the other process with nvidia-smi on the host, and end it or measure when it is done."
    return Finding("device-busy", Severity.WARNING, Confidence.CERTAIN, Blame.HOST, evidence=evidence, fix=fix)


def _mapping(value: object) -> Details:
    """A stored report, or a project's own check, may have anything under these names."""
    return value if isinstance(value, Mapping) else {}


def _conditions(details: Details) -> Details:
    kinds = {"throttle": list, "variables": dict}
    given = _mapping(details.get("conditions"))
    return {name: value for name, value in given.items() if isinstance(value, kinds.get(name, (int, float)))}


def _under(value: float | None, other: float | None, share: float = 1.0) -> bool:
    return bool(value and other and value < other * share)


def _clock_under_half(now: Details) -> Iterator[str]:
    throttle = now.get("throttle", ())
    # A healthy T4 or L4 runs at about half of its top clock under its own power limit.
    by_design = "power_cap" in throttle and not _under(now.get("power_limit_w"), now.get("default_power_limit_w"))
    excused = (by_design or "idle" in throttle) and not any(_faults(now))
    if _under(now.get("sm_mhz"), now.get("max_sm_mhz"), _LEAST_SHARE) and not excused:
        yield f"the multiprocessors ran at {now['sm_mhz']} MHz, under half of their {now['max_sm_mhz']} MHz"


def _faults(now: Details) -> Iterator[_Reason]:
    raised = [flag for flag in FAULTY_THROTTLE if flag in now.get("throttle", ())]
    if raised:
        heat = f", at {now['temperature_c']} °C" if "temperature_c" in now else ""
        why = f"the GPU is throttling itself because {FAULTY_THROTTLE[raised[0]]} ({', '.join(raised)}{heat})"
        yield _Reason(why, COOLING_FIX)


def _variables(now: Details) -> Iterator[_Reason]:
    for name, value in now.get("variables", {}).items():
        if name in _DEBUGGING:
            fix = f"Unset {name}: it is for debugging."
            yield _Reason(f"{name}={value} {_DEBUGGING[name][1]}", fix, name, Blame.IMAGE, f"unset {name}")


def _limits(now: Details, before: Details) -> Iterator[_Reason]:
    limit, throttle = now.get("power_limit_w"), now.get("throttle", ())
    raise_it = "Raise the GPU's power limit with nvidia-smi -pl, unless the cap is meant."
    if _under(limit, before.get("power_limit_w")):
        yield _Reason(f"the power limit is {limit} W, against {before['power_limit_w']} W", raise_it)
    elif _under(limit, now.get("default_power_limit_w")) and "power_cap" in throttle:
        yield _Reason(f"the power limit is {limit} W, and its default is {now['default_power_limit_w']} W", raise_it)
    elif not any(_faults(now)):
        for clock, part in (("sm_mhz", "multiprocessors'"), ("memory_mhz", "memory's")):
            usual, share = (before[clock], 0.9) if clock in before else (now.get(f"max_{clock}"), 0.6)
            if _under(now.get(clock), usual, share):
                why = f"the {part} clock is {now[clock]} MHz, against {usual} MHz"
                if "power_cap" in throttle:
                    yield _Reason(f"{why}, at the power cap", "Check the GPU's cooling: a hot chip draws more power.")
                else:
                    yield _Reason(why, "Reset clocks that were set by hand, with nvidia-smi -rgc, -rmc and -rac.")


def _link(now: Details, before: Details, details: Details) -> Iterator[_Reason]:
    if not details.get("over_link"):
        return
    reseat = "Reseat the card and its riser, and check that the slot has all its lanes."
    for name, form in (("pcie_width", "is x{} wide, against x{}"), ("pcie_generation", "is generation {}, against {}")):
        usual = max(before.get(name, 0), now.get(f"max_{name}", 0))
        if _under(now.get(name), usual):
            yield _Reason(f"the PCIe link {form.format(now[name], usual)}", reseat)


def throttled_under_load(seen: Sequence[Details], rates: Sequence[float], name: str) -> Iterator[Finding]:
    """`seen`: the conditions after each round of a burn, whose TFLOPS are `rates`. A flag that costs little warns."""
    flagged = [(now, rate) for now, rate in zip(seen, rates) if any(_faults(now))]
    if flagged:
        rate, best = statistics.median(rate for _, rate in flagged), max(rates)
        evidence = f"{rate:.4g} TFLOPS while throttled, in {len(flagged)} of {len(rates)} rounds; {best:.4g} at best"
        finding = slow_finding([evidence], {"conditions": flagged[-1][0]})
        slowed = rate < best * _LEAST_SHARE_OF_BEST and len(flagged) > 1
        yield replace(finding, culprit=name, severity=Severity.ERROR if slowed else Severity.WARNING)
