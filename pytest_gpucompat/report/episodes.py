"""What a history holds: its nights, measurements and changes, and the episodes in which a check had trouble."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Collection, Mapping, NamedTuple, Sequence

from ..model.words import Verdict, Word
from .diff import Change
from .measurements import Location, Quantity, format_amount, percent_under
from .wording import format_date, list_some, shortened

_MAX_CHANGES = 8

# A night is part of a slide if it is this far under the best of the week before it.
_SLIDING_SHARE = 0.98
_WEEK = 7


@dataclass
class History:
    """Everything that `gpucompat history` shows."""

    nights: list[Night] = field(default_factory=list)
    episodes: list[Episode] = field(default_factory=list)
    series: list[Series] = field(default_factory=list)
    stack_changes: list[StackChange] = field(default_factory=list)

    def headline(self) -> str:
        """Say which nights are covered, and give the last verdict."""
        first = self.nights[0]
        last = self.nights[-1]
        span = f"1 night, {first}"
        if len(self.nights) > 1:
            span = f"{len(self.nights)} nights, from {first} to {last}"
        return f"{span}; the last verdict is {last.verdict}"

    def describe_unfinished_nights(self) -> str | None:
        """Name the nights that prove nothing, or not all that they should. Return None if there are none."""
        nights = [night for night in self.nights if night.interrupted or night.verdict == Verdict.INCOMPLETE]
        if not nights:
            return None
        names = list_some(map(str, reversed(nights)), 5)
        return f"{len(nights)} of {len(self.nights)} nights were interrupted or incomplete: {names}"

    def describe_no_episodes(self) -> str | None:
        """Say that all was well, if that is so."""
        if self.episodes or self.describe_unfinished_nights():
            return None
        return "no check broke or slowed"

    def episode_groups(self) -> list[list[Episode]]:
        """Group the episodes that began and ended together: the unresolved ones first, and otherwise the latest."""
        groups: dict[object, list[Episode]] = {}
        for episode in self.episodes:
            key = (episode.trouble, episode.first_bad, episode.last_good, episode.recovered)
            groups.setdefault(key, []).append(episode)
        latest_first = reversed(groups.values())
        return sorted(latest_first, key=lambda group: group[0].recovered is not None)


@dataclass(frozen=True)
class Night:
    """One report in a history."""

    report: str
    created: str | None
    verdict: Verdict
    hosts: int
    interrupted: bool = False

    def __str__(self) -> str:
        if not self.created:
            return self.report
        return f"{format_date(self.created)} ({self.report})"


class Trouble(Word):
    """What went wrong with a check."""

    BROKE = "broke"
    SLOWED = "slowed"
    LOST = "stopped running"
    LOST_ACCURACY = "lost accuracy"


_UNRESOLVED = {
    Trouble.BROKE: "still failing",
    Trouble.SLOWED: "still slow",
    Trouble.LOST: "still not running",
    Trouble.LOST_ACCURACY: "still less accurate",
}


@dataclass
class Episode:
    """One check's trouble, from its first bad night until it recovers."""

    id: str
    trouble: Trouble
    # The name of the measurement that slowed.
    measurement: str | None
    detail: str
    # How many devices had the trouble on its first night.
    devices: int
    first_bad: Night
    # The night that it is compared with: for a gradual slowdown, the last before it began. None if there is none.
    last_good: Night | None
    changes: list[Change]
    recovered: Night | None = None

    def describe_recovery(self) -> str:
        """Say whether the check has recovered, and when."""
        return f"recovered on {self.recovered}" if self.recovered else _UNRESOLVED[self.trouble]

    def change_lines(self) -> list[str]:
        """List what changed on the hosts between the last good night and the first bad one."""
        if not self.last_good:
            return ["it was not good on any earlier night"]
        lines = [str(change) for change in self.changes] or ["nothing that the reports record changed"]
        return [f"compared with {self.last_good}:", *shortened(lines, _MAX_CHANGES, "more changes; --json lists all")]


@dataclass(frozen=True)
class Point:
    """One night's median and range of one quantity."""

    # A position in `History.nights`.
    night: int
    value: float
    lowest: float
    highest: float
    slow: bool
    # It was measured on a busy GPU, or by a check that failed.
    doubtful: bool


@dataclass
class Series:
    """One quantity over all the nights that measured it."""

    quantity: Quantity
    label: str = ""
    points: list[Point] = field(default_factory=list)

    def __str__(self) -> str:
        trusted = [point for point in self.points if not point.doubtful]
        values = [point.value for point in trusted or self.points]
        last = values[-1]
        best = max(values)
        text = f"{format_amount(values[0])} at first, {format_amount(last, self.quantity.unit)} at last"
        if best > 0 and best >= last * 1.01:
            text += f", {percent_under(last, best)} its best of {format_amount(best)}"
        return text


@dataclass(frozen=True)
class StackChange:
    """What changed in the GPU stack or the labels just before a night, which is a position in `History.nights`."""

    night: int
    changes: list[Change]

    def __str__(self) -> str:
        return list_some((f"{change.what} {change.before} -> {change.after}" for change in self.changes), 4)


class Observation(NamedTuple):
    """One night's results of one check or measurement. A device in neither `bad` nor `good` showed nothing for sure."""

    # The cause on each device that is bad.
    bad: Mapping[Location, str]
    good: Collection[Location]
    # All the night's hosts.
    hosts: Collection[str]


@dataclass
class _OpenEpisode:
    episode: Episode
    cause: str
    locations: set[Location]


class TroubleTracker:
    """Follows one check or measurement on each device, to tell when each trouble began and ended.

    Each night, `update` ends the open episodes whose devices have all recovered, and returns the troubles that are new.
    The caller then calls `begin` for each of them.
    """

    def __init__(self) -> None:
        self._open: list[_OpenEpisode] = []
        self._earlier_hosts: Collection[str] = ()

    @property
    def has_open_episodes(self) -> bool:
        return bool(self._open)

    def begin(self, episode: Episode, cause: str, locations: Collection[Location]) -> None:
        self._open.append(_OpenEpisode(episode, cause, set(locations)))

    def add_to_same_slide(self, last_good: Night, locations: Collection[Location]) -> bool:
        """Add devices to the open slowdown that began after this night. Return whether there is one."""
        for entry in self._open:
            if entry.episode.trouble == Trouble.SLOWED and entry.episode.last_good == last_good:
                entry.locations.update(locations)
                return True
        return False

    def end_all(self, night: Night) -> None:
        """End every open episode, whatever its devices."""
        for entry in self._open:
            entry.episode.recovered = night
        self._open.clear()

    def update(self, night: Night, seen: Observation) -> dict[str, list[Location]]:
        """Return, by cause, the bad devices that no open episode covers."""
        covered: set[tuple[Location, str]] = set()
        for entry in self._open:
            covered.update((location, entry.cause) for location in entry.locations)
        new_troubles: dict[str, list[Location]] = {}
        for location, cause in seen.bad.items():
            if (location, cause) not in covered:
                new_troubles.setdefault(cause, []).append(location)

        for entry in list(self._open):
            self._follow_renamed_hosts(entry, new_troubles.get(entry.cause, []), seen)
            entry.locations.difference_update(seen.good)
            if not entry.locations and (seen.good or entry.episode.trouble != Trouble.LOST):
                entry.episode.recovered = night
                self._open.remove(entry)
        self._earlier_hosts = seen.hosts
        return {cause: locations for cause, locations in new_troubles.items() if locations}

    def _follow_renamed_hosts(self, entry: _OpenEpisode, new_locations: list[Location], seen: Observation) -> None:
        """Take a new host with the same trouble for one that has gone, since names may change every night."""
        vanished = [location for location in entry.locations if location[0] not in seen.hosts]
        if not vanished or not (seen.good or seen.bad):
            return
        heirs = [location for location in new_locations if location[0] not in self._earlier_hosts][: len(vanished)]
        if heirs or seen.good:
            entry.locations.difference_update(vanished)
        entry.locations.update(heirs)
        new_locations[:] = [location for location in new_locations if location not in entry.locations]


def start_of_slide(values: Sequence[float]) -> int:
    """Return the position of the last value before the decline that ends with the last of these nightly values."""
    position = len(values) - 2
    while position > 0 and values[position] < _SLIDING_SHARE * max(values[max(position - _WEEK, 0) : position]):
        position -= 1
    if position < len(values) - 2:
        # The first nights of a slow slide are told from noise only by falling about as fast as the rest.
        nightly_fall = (values[position] - values[-1]) / (len(values) - 1 - position)
        while position > 0 and values[position - 1] - values[position] > nightly_fall / 2 > 0:
            position -= 1
    return position
