"""Sum up many devices: the range of each measurement, and which machines should take no more jobs."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Hashable, Iterable, Iterator, NamedTuple, Sequence

from ..matrix.known_libraries import in_gpu_stack
from ..model.findings import Finding
from ..model.reports import ID_PREFIX, PAIR_TESTS, STARTUP_ID, HostRecord, Report, Row
from ..model.words import Blame, Confidence, DeviceKind, Outcome
from .measurements import (
    SLOW_DEVICE,
    MeasuredValue,
    Quantity,
    format_amount,
    group_by_quantity,
    is_number,
    measurements_of_report,
    median_of,
    percent_under,
    trusted_only,
)
from .merging import HOST_ID, without_number
from .slowdowns import UNDER_PEERS
from .wording import UNKNOWN_CAUSE, first_error, list_some, short_id

# The baseline is mentioned if it is at least this many times the median. A smaller gap is noise.
_NOTABLE_RATIO = 1.05

# A flag of the job or of its container cures the first two. Memory runs out for the job's own work, or a neighbour's.
_NEVER_THE_HOSTS = ("shm-too-small", "memlock-limit", "out-of-memory")
# These are blamed on the host, but if most hosts have one, the job is at fault: it asked for no GPU, say.
_MAY_BE_THE_JOBS = (
    "no-device",
    "device-busy",
    "disk-full",
    "driver-too-old",
    "nccl-transport",
    "host-lost",
    SLOW_DEVICE,
    UNKNOWN_CAUSE,
)
_REQUIREMENT_UNMET = "requirement-unmet"
_WRONG_RESULT = "wrong-result"
# With no fleet to compare with, these count against the host. The others may be a running job's or the image's.
_HOSTS_FAULT_WHEN_ALONE = ("no-device", "host-lost", SLOW_DEVICE, _REQUIREMENT_UNMET)
# What a machine can lose. Its GPUs' model, and the libraries, are no fault of the machine.
_HARDWARE_REQUIREMENT = re.compile(r"gpucompat::require-(gpus|driver|nvlink)\b")
# The rows of the user's own program or tests. Unlike a check, they may do other work on every host.
_USERS_PROGRAM = ID_PREFIX + "verify-"
_IMAGES_OWN_DRIVER = re.compile(r"/(compat|stubs)/")
# A name that is safe as a word of a command, and that cannot be taken for an option or a list.
_MACHINE_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")


@dataclass
class QuantitySummary:
    """All the measurements of one quantity in a report."""

    label: str
    quantity: Quantity
    # Slowest first.
    measurements: list[MeasuredValue]
    median: MeasuredValue
    # The measurements that are slow against the median.
    outliers: list[MeasuredValue]

    @property
    def amount(self) -> str:
        """The median with its unit, as text."""
        return format_amount(self.median.value, self.quantity.unit)

    @property
    def extremes(self) -> str:
        """The lowest and the highest value, as text."""
        return f"{format_amount(self.measurements[0].value)} to {format_amount(self.measurements[-1].value)}"

    @property
    def share_of_peak(self) -> float | None:
        """The median as a share of what the hardware can reach, if the check recorded that."""
        shares = self.median.row.details.get("share_of_peak")
        if not isinstance(shares, dict):
            return None
        share = shares.get(self.quantity.name)
        return share if is_number(share) else None

    @property
    def baseline(self) -> float | None:
        """The baseline's value. A report has it only if the run did not reach it."""
        for best in reversed(self.median.row.best):
            if (best["name"], best["unit"], best["card"], best["problem"]) == self.quantity[1:]:
                return best["value"]
        return None

    @property
    def is_slow(self) -> bool:
        """Whether the median is slow against the baseline."""
        return self.median.is_slow_against(self.baseline or 0)

    def remarks(self) -> Iterator[str]:
        """Yield short notes on the median: its share of the peak, its gap to the baseline, and any busy GPUs."""
        if self.share_of_peak is not None:
            yield f"{self.share_of_peak:.0%} of peak"
        baseline = self.baseline or 0
        if baseline > 0 and baseline >= self.median.value * _NOTABLE_RATIO:
            yield f"{percent_under(self.median.value, baseline)} the baseline"
        busy = sum(measurement.is_busy for measurement in self.measurements)
        if busy:
            yield "GPU busy" if len(self.measurements) == 1 else f"{busy} busy"

    def describe_outliers(self, limit: int) -> str:
        """List up to `limit` of the slow devices, with their values."""
        names = []
        for outlier in self.outliers:
            names.append(f"{outlier.row.host} {outlier.row.device} at {format_amount(outlier.value)}")
        return list_some(names, limit)


def summaries(report: Report) -> list[QuantitySummary]:
    """Summarise each quantity that the report has measurements of."""
    groups = group_by_quantity(measurements_of_report(report))
    result = []
    for quantity, label in quantity_labels(groups).items():
        measurements = sorted(groups[quantity], key=lambda measurement: measurement.value)
        sound = trusted_only(measurements)
        median = median_of(sound or measurements)
        outliers = [measurement for measurement in sound if measurement.is_slow_against(median.value)]
        result.append(QuantitySummary(label, quantity, measurements, median, outliers))
    return result


def quantity_labels(quantities: Iterable[Quantity]) -> dict[Quantity, str]:
    """Label each quantity with its name, and with whatever tells it from the others of that name."""
    by_name: dict[str, list[Quantity]] = {}
    for quantity in quantities:
        by_name.setdefault(quantity.name, []).append(quantity)
    labels = {}
    for name, group in by_name.items():
        traits = {quantity: (short_id(quantity.check), quantity.card, quantity.problem) for quantity in group}
        trait_differs = [len(set(column)) > 1 for column in zip(*traits.values())]
        for quantity, own_traits in traits.items():
            shown = [trait for trait, differs in zip(own_traits, trait_differs) if differs and trait]
            labels[quantity] = f"{name} [{', '.join(shown)}]" if shown else name
    return labels


@dataclass
class DrainedMachine:
    """A machine to drain, and the rows that say so."""

    name: str
    # Each row with its cause. They may come from several environments on the machine.
    faults: list[tuple[Row, str]] = field(default_factory=list)

    @property
    def can_be_pasted(self) -> bool:
        """Whether the name can go into a scheduler's command. That of a host which never reported cannot."""
        return bool(_MACHINE_NAME.fullmatch(self.name))

    @property
    def reason(self) -> str:
        """Each cause with its checks, as in "hardware-fault in nvml_health-cuda"."""
        checks_by_cause: dict[str, dict[str, None]] = {}
        for row, cause in self.faults:
            checks_by_cause.setdefault(cause, {})[short_id(row.id)] = None
        reasons = []
        for cause, checks in checks_by_cause.items():
            reasons.append(cause if cause == "host-lost" else f"{cause} in {list_some(checks, 2)}")
        return "; ".join(reasons)


def hosts_to_drain(report: Report) -> dict[str, str]:
    """Return the reason for each machine of a fleet that should take no more jobs. One host is no fleet."""
    if len(report.hosts) < 2:
        return {}
    return {machine.name: machine.reason for machine in machines_to_drain(report)}


def machines_to_drain(report: Report) -> list[DrainedMachine]:
    """Return each machine that is at fault, once. Those with a failure come before those that are only slow.

    A machine is drained for a fault that stays with it. A fault that follows the job to any machine drains none: one of
    the image, the project or the job's flags. Where a fault could be either, the rest of the fleet decides.
    """
    troubled = [row for row in report.checks if row.findings or row.outcome == Outcome.FAILED]
    if not troubled:
        return []
    troubled.sort(key=lambda row: row.outcome != Outcome.FAILED)
    judge = _FaultJudge(report, troubled)
    machines: dict[str, DrainedMachine] = {}
    for row in troubled:
        cause = judge.cause_to_drain_for(row)
        if cause:
            name = machine_of(report, row.host)
            machines.setdefault(name, DrainedMachine(name)).faults.append((row, cause))
    return list(machines.values())


def machine_of(report: Report, host: str) -> str:
    """Return the name of a host's machine. An older report has none, and the host's own name then stands in."""
    return report.hosts.get(host, {}).get("machine") or without_number(host)


def _fault_in(row: Row) -> Finding | None:
    """Return a row's error, or else its warning of slowness, unless that is known not to be the host's fault."""
    if row.outcome != Outcome.FAILED:
        candidates = [finding for finding in row.findings if finding.cause == SLOW_DEVICE]
    elif PAIR_TESTS in row.details:  # The pair tests have put first what decides.
        candidates = [first_error(row) or Finding(UNKNOWN_CAUSE)]
    else:  # A program may have met a fault of the hardware after one of its own.
        candidates = [*filter(_is_proof, row.findings), first_error(row) or Finding(UNKNOWN_CAUSE)]
    for finding in candidates:
        if finding.blame in (Blame.HOST, None) and finding.cause not in _NEVER_THE_HOSTS:
            return finding
    return None


def _is_proof(fault: Finding) -> bool:
    """Whether the fault is the host's whatever the other hosts show."""
    if not fault.is_error or fault.blame != Blame.HOST or fault.confidence == Confidence.POSSIBLE:
        return False
    is_throttling = fault.cause == SLOW_DEVICE and fault.confidence == Confidence.CERTAIN
    return is_throttling or fault.cause not in _MAY_BE_THE_JOBS


def _comes_and_goes(row: Row, fault: Finding) -> bool:
    """Whether one of torch's own kernels was wrong, and then right on the same inputs. Other code may have a race."""
    is_torchs = not row.id.startswith(_USERS_PROGRAM) or (fault.culprit or "").startswith("aten.")
    return row.intermittent and fault.cause == _WRONG_RESULT and is_torchs


def _follows_the_job(row: Row, fault: Finding, host: HostRecord) -> bool:
    """Whether the report shows that a fault which is often the host's is the job's or the image's here."""
    if fault.cause == _REQUIREMENT_UNMET:
        return not _HARDWARE_REQUIREMENT.match(row.id) or ("require-gpus" in row.id and "hidden_gpus" in host)
    if fault.cause == "no-device":
        return any("hides every GPU" in note for note in host.get("notes", ()))
    if fault.cause == "driver-mismatch":
        return bool(_IMAGES_OWN_DRIVER.search(host.get("loaded", {}).get("libcuda", "")))
    # A program that fails on one host only may have been given other data there.
    return row.id.startswith(_USERS_PROGRAM) and not fault.blame and not _comes_and_goes(row, fault)


def _ends_the_other_ranks(row: Row) -> bool:
    """Whether the user's program failed by itself here, for which its launcher ends it on all hosts."""
    error = first_error(row) if row.id.startswith(_USERS_PROGRAM) else None
    # Ranks also report a mismatch when another's host has died.
    return bool(error and error.blame in (Blame.PROJECT, Blame.IMAGE) and error.cause != "collective-mismatch")


class _HostSetup(NamedTuple):
    """What a host must share with another for their results to be comparable."""

    gpu_models: frozenset[Hashable]
    # The versions of torch and the other GPU libraries.
    software: frozenset[Hashable]


def _setups_of(report: Report) -> dict[str, _HostSetup]:
    is_gpu_library = lru_cache(maxsize=None)(in_gpu_stack)
    setups = {}
    for name, host in report.hosts.items():
        versions: list[Hashable] = [entry for entry in host.get("libraries", {}).items() if is_gpu_library(entry[0])]
        models = frozenset(gpu.get("name") for gpu in host.get("gpus", ()))
        setups[name] = _HostSetup(models, frozenset([host.get("torch"), *versions]))
    return setups


@dataclass
class _CheckTally:
    """Where one check had a fault, and where it had none."""

    # By host, the devices.
    faulty: dict[str, set[str]] = field(default_factory=dict)
    fine: dict[str, set[str]] = field(default_factory=dict)
    # Each fine device with its machine, and the setups that have one.
    fine_places: set[tuple[str, str]] = field(default_factory=set)
    fine_setups: set[_HostSetup] = field(default_factory=set)
    # How many hosts of each setup have a fault, and how many have none.
    faulty_hosts: Counter[_HostSetup] = field(default_factory=Counter)
    healthy_hosts: Counter[_HostSetup] = field(default_factory=Counter)


class _FaultJudge:
    """Tells whether a troubled row is its host's fault. Making one counts, once, who else has each trouble."""

    def __init__(self, report: Report, troubled: Sequence[Row]) -> None:
        self._report = report
        self._setups = _setups_of(report)
        self._tallies: dict[str, _CheckTally] = {}
        self._cached_counts: dict[Hashable, tuple[int, int]] = {}
        # By job in which the pair tests found anything, the ranks of its bad nodes.
        self._bad_ranks: dict[str, set[str]] = {}
        self._a_program_ended_all = any(map(_ends_the_other_ranks, troubled))

        for row in troubled:
            if row.outcome == Outcome.FAILED or _fault_in(row):
                self._tallies.setdefault(row.id, _CheckTally()).faulty.setdefault(row.host, set()).add(row.device)
            self._note_pair_tests(row)
        for row in report.checks:
            tally = self._tallies.get(row.id)
            if tally and row.outcome in (Outcome.PASSED, Outcome.XPASSED) and not _fault_in(row):
                tally.fine.setdefault(row.host, set()).add(row.device)
                tally.fine_places.add((machine_of(report, row.host), row.device))
                tally.fine_setups.add(self._setups[row.host])
        for check, tally in self._tallies.items():
            passed = report.hosts if check in (HOST_ID, STARTUP_ID) else tally.fine  # These have no row if all is well.
            tally.faulty_hosts.update(self._setups[host] for host in tally.faulty)
            tally.healthy_hosts.update(self._setups[host] for host in passed if host not in tally.faulty)

    def cause_to_drain_for(self, row: Row) -> str | None:
        """Return the row's cause if its host is at fault."""
        fault = _fault_in(row)
        if fault is None or _follows_the_job(row, fault, self._report.hosts[row.host]):
            return None
        if _is_proof(fault):
            return fault.cause
        pairs = row.details.get(PAIR_TESTS)
        if isinstance(pairs, dict) and str(pairs.get("job")) in self._bad_ranks:
            # All nodes of a joint check fail alike. One that was cut off is known to be bad only from the others.
            if str(pairs.get("rank")) not in self._bad_ranks[str(pairs.get("job"))]:
                return None
            return "bad-node" if row.outcome == Outcome.FAILED else fault.cause
        return fault.cause if self._stands_out(row, fault) else None

    def _note_pair_tests(self, row: Row) -> None:
        pairs = row.details.get(PAIR_TESTS)
        ranks = pairs.get("bad_ranks") if isinstance(pairs, dict) else None
        if pairs and isinstance(ranks, list) and (ranks or pairs.get("bad_links")):
            self._bad_ranks.setdefault(str(pairs.get("job")), set()).update(map(str, ranks))

    def _stands_out(self, row: Row, fault: Finding) -> bool:
        """Whether other hosts, or else this host's other GPUs, show that the fault is this one's."""
        tally = self._tallies[row.id]
        # Another release of a library may be the cause, unless the hardware's own readings are.
        may_be_software = not fault.blame or (fault.cause == SLOW_DEVICE and fault.confidence == Confidence.POSSIBLE)
        if fault.cause == SLOW_DEVICE and UNDER_PEERS in row.details:
            return not may_be_software or self._setups[row.host] in tally.fine_setups
        if row.id == HOST_ID and self._a_program_ended_all:
            return False
        is_fine_elsewhere = (machine_of(self._report, row.host), row.device) in tally.fine_places
        if is_fine_elsewhere and not fault.blame and not _comes_and_goes(row, fault):
            return False  # The same device passes in another environment.
        faulty, healthy = self._count_peers(row, fault, may_be_software and fault.cause != _REQUIREMENT_UNMET)
        if faulty + healthy > 1:
            return healthy >= faulty
        return fault.is_error and self._counts_without_peers(row, fault)

    def _count_peers(self, row: Row, fault: Finding, needs_same_software: bool) -> tuple[int, int]:
        """Count the hosts that fail this check and those that pass it: those with the same GPUs, if there are any."""
        own = self._setups[row.host]
        key = (row.id, own, fault.cause, needs_same_software)
        if key not in self._cached_counts:
            tally = self._tallies[row.id]
            hosts = tally.faulty_hosts + tally.healthy_hosts
            peers = [setup for setup in hosts if setup.software == own.software or not needs_same_software]
            alike = [setup for setup in peers if setup.gpu_models == own.gpu_models]
            # A smaller kind of machine never had what the requirement asks for.
            has_alike = sum(hosts[setup] for setup in alike) > 1 or fault.cause == _REQUIREMENT_UNMET
            if has_alike and own.gpu_models and row.id != HOST_ID:
                peers = alike
            faulty = sum(tally.faulty_hosts[setup] for setup in peers)
            self._cached_counts[key] = faulty, sum(tally.healthy_hosts[setup] for setup in peers)
        return self._cached_counts[key]

    def _counts_without_peers(self, row: Row, fault: Finding) -> bool:
        if fault.cause in (_WRONG_RESULT, "hang") and row.device != DeviceKind.CPU:
            tally = self._tallies[row.id]
            faulty, fine = len(tally.faulty[row.host]), len(tally.fine.get(row.host, ()))
            if _comes_and_goes(row, fault) and faulty == 1:
                return True
            return fine >= faulty and len(self._setups[row.host].gpu_models) == 1
        if len(self._report.hosts) > 1:
            return False
        return fault.cause in _HOSTS_FAULT_WHEN_ALONE or (fault.cause == UNKNOWN_CAUSE and fault.blame == Blame.HOST)
