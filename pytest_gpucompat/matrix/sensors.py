"""In a child: what NVML says of one GPU while it works. A query that is not answered is left out."""

from __future__ import annotations

import contextlib
import functools
import os
from typing import Any, Iterator

from .child.gpu_probe import survey
from .visibility import cuda_devices

_SM_CLOCK, _MEMORY_CLOCK, _CORE_TEMPERATURE = 1, 2, 0
_CORRECTED, _UNCORRECTED, _SINCE_DRIVER_LOAD = 0, 1, 0
_XID_EVENT = 0x8
# A program's own mistake raises these. One of ours would raise a CUDA error too, so they are a neighbour's.
_XIDS_OF_PROGRAMS = {13, 31, 43, 45, 68}
_MOST_EVENTS_AT_ONCE = 64
# nvmlClocksThrottleReasons, by bit.
_THROTTLE_REASONS = {
    0x1: "idle",
    0x2: "application_clocks",
    0x4: "power_cap",
    0x8: "hardware_slowdown",
    0x10: "sync_boost",
    0x20: "software_thermal",
    0x40: "hardware_thermal",
    0x80: "power_brake",
}
# By the name in a report, the query after "nvmlDeviceGet" and its arguments.
_NUMBERS: dict[str, tuple[str] | tuple[str, int]] = {
    "sm_mhz": ("ClockInfo", _SM_CLOCK),
    "max_sm_mhz": ("MaxClockInfo", _SM_CLOCK),
    "memory_mhz": ("ClockInfo", _MEMORY_CLOCK),
    "max_memory_mhz": ("MaxClockInfo", _MEMORY_CLOCK),
    "temperature_c": ("Temperature", _CORE_TEMPERATURE),
    "pcie_generation": ("CurrPcieLinkGeneration",),
    "max_pcie_generation": ("MaxPcieLinkGeneration",),
    "pcie_width": ("CurrPcieLinkWidth",),
    "max_pcie_width": ("MaxPcieLinkWidth",),
    "pcie_replays": ("PcieReplayCounter",),
}
_MILLIWATTS = {"power_limit_w": "EnforcedPowerLimit", "default_power_limit_w": "PowerManagementDefaultLimit"}
# GB/s of one PCIe lane in one direction, by generation, after its line code.
_LANE = {1: 0.25, 2: 0.5, 3: 0.985, 4: 1.969, 5: 3.938, 6: 7.563}


@functools.lru_cache(maxsize=None)
def sensors_of(device: str) -> Sensors:
    return Sensors(device)


class Sensors:
    def __init__(self, device: str) -> None:
        gpus = {f"cuda:{index}": gpu for index, gpu in enumerate(cuda_devices(survey(), os.environ))}
        gpu = gpus.get(device, {})
        self.name = " ".join(filter(None, [gpu.get("name"), gpu.get("uuid")])) or device
        self.shares_ram = bool(gpu.get("shares_ram"))
        # NVML answers for the whole GPU, of which a slice has a part.
        self._is_slice = bool(gpu.get("mig"))
        self._nvml: Any = None
        self._handle = self._events = None
        with contextlib.suppress(Exception):
            import pynvml

            self._nvml, self._handle = pynvml, pynvml.nvmlDeviceGetHandleByIndex(gpu["nvml_index"])

    def _ask(self, query: str, *arguments: object) -> Any:
        try:
            return getattr(self._nvml, f"nvmlDeviceGet{query}")(self._handle, *arguments)
        except Exception:
            return None

    def conditions(self) -> dict[str, Any]:
        found = {"throttle": self._throttle(), **{name: self._ask(*query) for name, query in _NUMBERS.items()}}
        for name, query in _MILLIWATTS.items():
            milliwatts = self._ask(query)
            found[name] = round(milliwatts / 1000) if milliwatts else None
        processes = self._ask("ComputeRunningProcesses")
        found["processes"] = None if processes is None else len(processes)
        return {name: value for name, value in found.items() if value is not None}

    def load(self) -> dict[str, Any]:
        """The few conditions that change from moment to moment."""
        found = {
            "throttle": self._throttle(),
            **{name: self._ask(*_NUMBERS[name]) for name in ("sm_mhz", "temperature_c")},
        }
        return {name: value for name, value in found.items() if value is not None}

    def _throttle(self) -> list[str] | None:
        bits = self._ask("CurrentClocksThrottleReasons")
        return None if bits is None else sorted(word for bit, word in _THROTTLE_REASONS.items() if bits & bit)

    def memory_peak(self) -> float | None:
        """GB/s: the bus carries its width twice in each of the cycles that NVML counts."""
        megahertz, bits = self._ask("MaxClockInfo", _MEMORY_CLOCK), self._ask("MemoryBusWidth")
        return megahertz * bits / 4000 if megahertz and bits and not (self._is_slice or self.shares_ram) else None

    def link_peak(self) -> float | None:
        """GB/s over PCIe in one direction, at the generation that both the card and its slot support."""
        lane, lanes = _LANE.get(self._ask("MaxPcieLinkGeneration")), self._ask("MaxPcieLinkWidth")
        return lane * lanes if lane and lanes and not (self._is_slice or self.shares_ram) else None

    def ecc_errors(self) -> tuple[int, int]:
        """The corrected and the uncorrected ones since the driver was loaded."""
        corrected, uncorrected = (
            self._ask("TotalEccErrors", kind, _SINCE_DRIVER_LOAD) or 0 for kind in (_CORRECTED, _UNCORRECTED)
        )
        return corrected, uncorrected

    def watch_xids(self) -> bool:
        """Whether the driver will tell of them."""
        with contextlib.suppress(Exception):
            events = self._nvml.nvmlEventSetCreate()
            self._nvml.nvmlDeviceRegisterEvents(self._handle, _XID_EVENT, events)
            self._events = events
        return self._events is not None

    def new_xids(self) -> Iterator[int]:
        for _ in range(_MOST_EVENTS_AT_ONCE if self._events is not None else 0):
            try:
                event = self._nvml.nvmlEventSetWait(self._events, 0)
            except self._nvml.NVMLError:  # A timeout says that there is none.
                return
            yield int(event.eventData)


class Watch:
    """What happens to a device from now on. For the CPU, or without NVML, nothing ever does."""

    def __init__(self, device: str) -> None:
        self._sensors = None if device == "cpu" else sensors_of(device)
        self.name = self._sensors.name if self._sensors else device
        self._hears_xids = bool(self._sensors and self._sensors.watch_xids())
        self._ecc_before = self._sensors.ecc_errors() if self._sensors else (0, 0)
        self.corrected = self._uncorrected = 0
        self._xids: set[int] = set()
        # The conditions at each look.
        self.seen: list[dict[str, Any]] = []

    def look(self) -> None:
        if self._sensors:
            self._xids.update(self._sensors.new_xids())
            now = self._sensors.ecc_errors()
            self.corrected = max(self.corrected, now[0] - self._ecc_before[0])
            self._uncorrected = max(self._uncorrected, now[1] - self._ecc_before[1])
            self.seen.append(self._sensors.load())

    def errors(self) -> list[str]:
        errors = [f"Xid {number}" for number in sorted(self._xids - _XIDS_OF_PROGRAMS)]
        return [*errors, f"{self._uncorrected} uncorrected ECC errors"] if self._uncorrected else errors

    def reading(self) -> str:
        """For a line of progress."""
        last = self.seen[-1] if self.seen else {}
        parts = [f"{last[name]} {unit}" for name, unit in (("sm_mhz", "MHz"), ("temperature_c", "°C")) if name in last]
        return "".join(f", {part}" for part in (*parts, *last.get("throttle", ())))

    def summary(self) -> dict[str, object]:
        if not self._sensors:
            return {}
        return {"xids": sorted(self._xids) if self._hears_xids else None, "corrected_ecc_errors": self.corrected}
