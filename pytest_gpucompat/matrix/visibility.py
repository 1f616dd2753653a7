"""CUDA's reading of CUDA_VISIBLE_DEVICES, which NVML ignores."""

from __future__ import annotations

import re
from typing import Any, Dict, Mapping, Sequence

Device = Dict[str, Any]


def visible_devices(devices: Sequence[Device], environ: Mapping[str, str]) -> list[Device]:
    """The NVML devices or MIG slices that CUDA would list, in its order."""
    ordered = list(devices)
    if environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID" and ordered:
        # CUDA puts the fastest card first and leaves the rest in bus order.
        fastest = max(ordered, key=lambda device: float(device["sm"]))
        ordered.sort(key=lambda device: device is not fastest)
    setting = environ.get("CUDA_VISIBLE_DEVICES")
    chosen = ordered if setting is None else _choose(ordered, setting)
    slices = [_slice(device, part) for device in chosen for part in device.get("slices") or ()]
    # A process sees one MIG slice, and then no whole GPU.
    return slices[:1] or [device for device in chosen if device.get("slices") is None]


def hides_everything(environ: Mapping[str, str]) -> bool:
    """Whether the setting leaves no device, whatever devices there are."""
    setting = environ.get("CUDA_VISIBLE_DEVICES")
    return setting is not None and not re.match(r"\s*(\+?\d|GPU-|MIG-)", setting)


def _choose(devices: Sequence[Device], setting: str) -> list[Device]:
    chosen: list[Device] = []
    for token in setting.split(","):
        matches = _matches(devices, token.strip())
        if len(matches) != 1:
            break  # CUDA keeps what came before the first bad entry.
        if matches[0] in chosen:
            return []
        chosen += matches
    return chosen


def _matches(devices: Sequence[Device], token: str) -> list[Device]:
    if token.startswith("GPU-"):
        return [device for device in devices if device["uuid"].startswith(token)]
    if token.startswith("MIG-"):
        return [
            {**device, "slices": [part]}
            for device in devices
            for part in device.get("slices") or ()
            if part["uuid"].startswith(token) or token == f"MIG-{device['uuid']}/{part['instance']}"
        ]
    number = re.match(r"\+?\d+", token)
    return list(devices[int(number[0]) :][:1]) if number else []


def _slice(device: Device, part: Device) -> Device:
    return {**device, **part, "mig": True}
