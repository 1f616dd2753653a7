"""The part of `Run` with which a check reports how fast something was, and whether it had the GPU to itself."""

from __future__ import annotations

import contextlib
import math
import numbers
import re
import time
from typing import TYPE_CHECKING, Any, Callable, ContextManager, Iterator, Sequence

from ..model.reports import Measurement

if TYPE_CHECKING:
    from ..matrix.sensors import Sensors

# The queue of short kernels in which another process on the GPU shows as pauses.
_QUEUED_KERNELS = 80
_CYCLES_PER_KERNEL = 200_000
_SHORTEST_PAUSE_MS = 0.15
# A desktop takes less than this, and so does a monitoring agent.
_BUSY_SHARE = 0.08
# A neighbour must be there each time. One of our own processes that is exiting is gone by the last.
_SECONDS_BETWEEN_LOOKS = (0.03, 0.06, 0.12)

# Takes whether the whole host is wanted, and returns a block in which no other check of the run is at work.
Alone = Callable[[bool], ContextManager[None]]


class Measuring:
    """The base class of `Run`, with its methods for timing. The caller of the check reads `measurements` afterwards."""

    device: str
    world_size: int
    details: dict[str, Any]

    def __init__(self, alone: Alone | None, progress: Callable[[str], None] | None) -> None:
        self.measurements: dict[str, Measurement] = {}
        self._alone: Alone = alone or (lambda whole_host: contextlib.nullcontext())
        self._progress = progress or (lambda text: None)

    def measure(self, name: str, value: float, unit: str, *, peak: float | None = None) -> None:
        """Report a measurement for which higher is better. `peak` is the most that the hardware could give."""
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_][\w.-]*", name):
            raise ValueError(f'measure() takes a name of letters, digits, "_", "." and "-" first, not {name!r}')
        if name in self.measurements:
            raise ValueError(f"measure(): {name} was measured already; give each measurement a name of its own")
        if not isinstance(unit, str) or not unit.strip() or not unit.isprintable():
            raise ValueError(f'measure(): the unit of {name} must be a word such as "GB/s", not {unit!r}')
        value = _checked_number(value, f"the value of {name}")
        if peak is not None:
            peak = _checked_number(peak, f"the peak of {name}")
            if peak == 0:
                raise ValueError(f"measure(): the peak of {name} is 0; leave it out where it is not known")
            self.details.setdefault("share_of_peak", {})[name] = round(value / peak, 3)
        self.measurements[name] = Measurement(value=value, unit=unit.strip())

    def progress(self, text: str) -> None:
        """Say how far a long check has come. Its deadline starts again."""
        self._progress(str(text))

    def alone(self, *, whole_host: bool = False) -> ContextManager[None]:
        """Return a block in which no other check uses the device, or with `whole_host` any device or core."""
        return self._alone(whole_host or self.device == "cpu")

    @contextlib.contextmanager
    def timing(self, *, whole_host: bool = False) -> Iterator[None]:
        """Run a block as `alone` does, and record the GPU's clocks at its end and whether others were using it."""
        if self.device == "cpu":
            self.details["host_bound"] = True
            with self.alone():
                yield
            return
        from ..matrix.sensors import sensors_of

        sensors = sensors_of(self.device)
        sensors.conditions()  # NVML's first answers are slow, and others need not wait for them.
        with self.alone(whole_host=whole_host):
            self._look_for_neighbours()
            yield
            self._record_conditions(sensors)
            self._look_for_neighbours()

    def _record_conditions(self, sensors: Sensors) -> None:
        from ..model.slowness import debugging_variables

        earlier = self.details.get("conditions", {})
        now = sensors.conditions()
        if "throttle" in now:
            now["throttle"] = sorted({*earlier.get("throttle", ()), *now["throttle"]})
        self.details["conditions"] = {**now, "variables": debugging_variables()}

    def _look_for_neighbours(self) -> None:
        lost = _share_lost_to_others(self.world_size)
        self.details["busy"] = self.details.get("busy", False) or lost > 0
        if lost:
            self.details["lost_to_others"] = round(lost, 2)


def _checked_number(value: object, what: str) -> float:
    """Convert a number, or a tensor or array with no dimensions, to a float that can be a measurement."""
    number = value
    if getattr(value, "shape", None) == () and hasattr(value, "item"):
        number = value.item()
    if isinstance(number, bool) or not isinstance(number, numbers.Real):
        raise TypeError(f"measure(): {what} must be one number, not {type(value).__name__}")
    if not 0 <= float(number) < math.inf:
        raise ValueError(f"measure(): {what} must be finite and not negative, since higher is better, not {number}")
    return float(number)


def _share_lost_to_others(world_size: int) -> float:
    """Measure the share of the current GPU's time that other processes take, or 0 if it is small.

    All ranks get the same answer.

    NVML cannot say: in a container its process ids are not ours, a process that it lists may be idle, and its
    utilisation includes our own last second. But a GPU serves processes in turns of about 2 ms, so a neighbour at work
    shows as pauses in a queue of short kernels.
    """
    import torch

    if world_size == 1:
        return _lasting_loss()
    if world_size > torch.cuda.device_count() and torch.cuda.device_count() == 1:
        return 0.0  # The ranks may be each other's neighbours.
    torch.cuda.synchronize()
    worst = torch.tensor(_lasting_loss(), device="cuda")
    torch.distributed.all_reduce(worst, torch.distributed.ReduceOp.MAX)
    return float(worst)


def _lasting_loss() -> float:
    """Measure the loss several times. Return the median, or 0 as soon as one measurement finds the GPU free."""
    import statistics  # Late, since every run loads this module before it begins to import torch.

    losses = []
    for seconds in (0, *_SECONDS_BETWEEN_LOOKS):
        time.sleep(seconds)
        losses.append(paused_share(_intervals()))
        if losses[-1] < _BUSY_SHARE:
            return 0.0
    return statistics.median(losses)


def paused_share(intervals: Sequence[float]) -> float:
    """Return the share of time that was spent in pauses, given the milliseconds that each run of one kernel took."""
    if len(intervals) < _QUEUED_KERNELS // 2:
        return 0.0
    fastest = min(intervals)
    delays = [interval - fastest for interval in intervals]
    paused = sum(delay for delay in delays if delay > _SHORTEST_PAUSE_MS)
    return paused / sum(intervals)


def _intervals() -> list[float]:
    """Time a queue of equal kernels, in milliseconds.

    Only those count that were queued before they could start. For the others, the GPU may have waited for this process.
    """
    import torch

    events = [torch.cuda.Event(enable_timing=True) for _ in range(_QUEUED_KERNELS + 1)]
    torch.cuda._sleep(_CYCLES_PER_KERNEL * 4)
    events[0].record()
    queued = []
    for start, end in zip(events, events[1:]):
        torch.cuda._sleep(_CYCLES_PER_KERNEL)
        end.record()
        if not start.query():
            queued.append((start, end))
    events[-1].synchronize()
    return [start.elapsed_time(end) for start, end in queued]
