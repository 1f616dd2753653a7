"""Reading one GPU's clocks, limits and errors from NVML, in a check's child. A query that fails is left out."""

from __future__ import annotations

import contextlib
import functools
import os
from typing import Any, Iterator

from ..model.slowness import NARROWEST_HEALTHY_LINK
from .child.gpu_probe import survey
from .hardware import cuda_devices

_SM_CLOCK, _MEMORY_CLOCK, _CORE_TEMPERATURE = 1, 2, 0
_CORRECTED, _UNCORRECTED, _SINCE_DRIVER_LOAD = 0, 1, 0
_XID_EVENT = 0x8
# A program's own mistake raises these. One of ours would raise a CUDA error too, so they are a neighbour's.
_XIDS_OF_PROGRAMS = {13, 31, 43, 45, 68}
# DCGM only warns of these: the error was corrected or contained, or is a change of clocks or power.
_XIDS_THAT_WARN = {32, 38, 39, 42, 54, 56, 57, 58, 60, 61, 62, 63, 67, 73, 78, 93, 94, 121, 137}
_MOST_EVENTS_AT_ONCE = 64
# The GPU instance of an event that concerns the whole GPU.
_NO_INSTANCE = 0xFFFFFFFF
_WORDS_IN_A_CPU_MASK = 64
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
    "default_sm_mhz": ("DefaultApplicationsClock", _SM_CLOCK),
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
    """Return the sensors of a device such as "cuda:0", which are opened once in each process."""
    return Sensors(device)


class Sensors:
    """NVML's view of one GPU. It never raises: without NVML, every reading is empty.

    Readings can be taken at any time. Xid errors are reported by `new_xids` only after a call of `watch_xids`.
    """

    def __init__(self, device: str) -> None:
        gpus = {f"cuda:{index}": gpu for index, gpu in enumerate(cuda_devices(survey(), os.environ))}
        gpu = gpus.get(device, {})
        self.name = " ".join(filter(None, [gpu.get("name"), gpu.get("uuid")])) or device
        self.shares_ram = bool(gpu.get("shares_ram"))
        # NVML answers for the whole GPU, of which a slice has a part.
        self._is_slice = bool(gpu.get("mig"))
        self._gpu_instance = gpu.get("instance", "").partition("/")[0]
        self._nvml: Any = None
        self._handle = None
        self._events = None
        with contextlib.suppress(Exception):
            import pynvml

            self._nvml, self._handle = pynvml, pynvml.nvmlDeviceGetHandleByIndex(gpu["nvml_index"])

    def _ask(self, query: str, *arguments: object) -> Any:
        try:
            return getattr(self._nvml, f"nvmlDeviceGet{query}")(self._handle, *arguments)
        except Exception:
            return None

    def conditions(self) -> dict[str, Any]:
        """Read the throttle reasons, clocks, temperature, PCIe link, power limits and number of processes."""
        readings: dict[str, Any] = {"throttle": self._throttle()}
        for name, query in _NUMBERS.items():
            readings[name] = self._ask(*query)
        for name, power_query in _MILLIWATTS.items():
            milliwatts = self._ask(power_query)
            if milliwatts:
                readings[name] = round(milliwatts / 1000)
        processes = self._ask("ComputeRunningProcesses")
        if processes is not None:
            readings["processes"] = len(processes)
        return _without_none(readings)

    def load(self) -> dict[str, Any]:
        """Read only the conditions that change from moment to moment."""
        readings: dict[str, Any] = {"throttle": self._throttle()}
        for name in ("sm_mhz", "temperature_c"):
            readings[name] = self._ask(*_NUMBERS[name])
        return _without_none(readings)

    def _throttle(self) -> list[str] | None:
        bits = self._ask("CurrentClocksThrottleReasons")
        if bits is None:
            return None
        return sorted(reason for bit, reason in _THROTTLE_REASONS.items() if bits & bit)

    def memory_peak(self) -> float | None:
        """Return the memory's highest bandwidth in GB/s, or None where it is unknown or shared."""
        megahertz = self._ask("MaxClockInfo", _MEMORY_CLOCK)
        bits = self._ask("MemoryBusWidth")
        if not megahertz or not bits or self._is_slice or self.shares_ram:
            return None
        # The bus carries its width twice in each of the cycles that NVML counts.
        return float(megahertz * bits / 4000)

    def link_peak(self) -> float | None:
        """Return the PCIe link's GB/s in one direction, at the generation that both the card and its slot support."""
        lane_speed = _LANE.get(self._ask("MaxPcieLinkGeneration"))
        lanes = self._ask("MaxPcieLinkWidth")
        if not lane_speed or not lanes or self._is_slice or self.shares_ram:
            return None
        # The card's widest link may be wider than its slot. A link that is narrower than any slot counts as degraded.
        in_use = self._ask("CurrPcieLinkWidth") or lanes
        if in_use >= NARROWEST_HEALTHY_LINK:
            lanes = in_use
        return float(lane_speed * lanes)

    @contextlib.contextmanager
    def on_nearby_cores(self) -> Iterator[None]:
        """Keep this thread, and so the memory that it allocates, on the GPU's own socket as far as the job allows."""
        allowed = os.sched_getaffinity(0)
        mask = self._ask("CpuAffinity", _WORDS_IN_A_CPU_MASK) or [0] * _WORDS_IN_A_CPU_MASK
        nearby = {core for core in allowed if core < 64 * len(mask) and mask[core // 64] >> core % 64 & 1}
        os.sched_setaffinity(0, nearby or allowed)
        try:
            yield
        finally:
            os.sched_setaffinity(0, allowed)

    def ecc_errors(self) -> tuple[int, int]:
        """Count the corrected and the uncorrected ECC errors since the driver was loaded."""
        corrected = self._ask("TotalEccErrors", _CORRECTED, _SINCE_DRIVER_LOAD)
        uncorrected = self._ask("TotalEccErrors", _UNCORRECTED, _SINCE_DRIVER_LOAD)
        return corrected or 0, uncorrected or 0

    def watch_xids(self) -> bool:
        """Ask the driver to report Xid errors, and return whether it will."""
        with contextlib.suppress(Exception):
            events = self._nvml.nvmlEventSetCreate()
            self._nvml.nvmlDeviceRegisterEvents(self._handle, _XID_EVENT, events)
            self._events = events
        return self._events is not None

    def new_xids(self) -> Iterator[int]:
        """Yield the Xid errors that the driver has reported since the last call."""
        if self._events is None:
            return
        for _ in range(_MOST_EVENTS_AT_ONCE):
            try:
                event = self._nvml.nvmlEventSetWait(self._events, 0)
            except self._nvml.NVMLError:  # A timeout says that there is none.
                return
            instance = getattr(event, "gpuInstanceId", _NO_INSTANCE)
            is_another_slices = self._gpu_instance and instance != _NO_INSTANCE and str(instance) != self._gpu_instance
            if not is_another_slices:
                yield int(event.eventData)


def _without_none(readings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in readings.items() if value is not None}


class HealthMonitor:
    """Collects a device's errors and conditions during a burn. For the CPU, or without NVML, it finds nothing.

    Make one before the load starts, and call `sample` after each round. The other methods describe the samples so far.
    """

    def __init__(self, device: str) -> None:
        self.name = device
        self.corrected = 0
        # The conditions at each sample.
        self.samples: list[dict[str, Any]] = []
        self._uncorrected = 0
        self._xids: set[int] = set()
        self._sensors = None if device == "cpu" else sensors_of(device)
        if self._sensors:
            self.name = self._sensors.name
            self._reports_xids = self._sensors.watch_xids()
            self._corrected_before, self._uncorrected_before = self._sensors.ecc_errors()

    def sample(self) -> None:
        """Read the device's new errors and its present conditions."""
        if not self._sensors:
            return
        self._xids.update(self._sensors.new_xids())
        corrected, uncorrected = self._sensors.ecc_errors()
        self.corrected = max(self.corrected, corrected - self._corrected_before)
        self._uncorrected = max(self._uncorrected, uncorrected - self._uncorrected_before)
        self.samples.append(self._sensors.load())

    def errors(self) -> list[str]:
        """List the errors that show a fault of the hardware."""
        errors = [f"Xid {number}" for number in sorted(self._xids - _XIDS_OF_PROGRAMS - _XIDS_THAT_WARN)]
        if self._uncorrected:
            errors.append(f"{self._uncorrected} uncorrected ECC errors")
        return errors

    def warnings(self) -> list[str]:
        """List the errors that harmed no result."""
        warnings = [f"the driver reported Xid {number}" for number in sorted(self._xids & _XIDS_THAT_WARN)]
        if self.corrected:
            warnings.append(f"{self.corrected} memory errors were corrected by ECC")
        return warnings

    def reading(self) -> str:
        """Describe the last sample, as text to append to a line of progress."""
        last = self.samples[-1] if self.samples else {}
        text = ""
        for name, unit in (("sm_mhz", "MHz"), ("temperature_c", "°C")):
            if name in last:
                text += f", {last[name]} {unit}"
        for reason in last.get("throttle", ()):
            text += f", {reason}"
        return text

    def summary(self) -> dict[str, object]:
        """Return the details for the check's row. `xids` is None if the driver does not report them."""
        if not self._sensors:
            return {}
        return {"xids": sorted(self._xids) if self._reports_xids else None, "corrected_ecc_errors": self.corrected}
