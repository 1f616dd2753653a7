"""A short checklist of what a run on one host proved: each GPU, torch, each library, and the speeds."""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple, Sequence

from ..matrix.known_libraries import library_behind
from ..model.reports import HostRecord, Report, Row
from ..model.words import Kind, Outcome
from .terminal import describe_measurements, measurement_lines
from .text_safety import printable
from .wording import family_of, first_error, list_some, notes, short_id

_MOST_LIBRARIES = 20
# Their ids go on with the name of the package that they check.
_FAMILIES_BY_PACKAGE = ("binary", "import")


class Mark(Enum):
    """How one item of the checklist came out."""

    PROVED = "proved"
    WARNED = "warned"
    FAILED = "failed"
    NOT_CHECKED = "not checked"


class ChecklistItem(NamedTuple):
    mark: Mark
    subject: str
    text: str


def checklist(report: Report) -> list[ChecklistItem]:
    """Sum up the report of one host. What no check tried is left out, except that a lack of GPUs is said."""
    if not report.checks:
        return []
    host = next(iter(report.hosts.values()))
    rows_by_library: dict[str, list[Row]] = {}
    for row in report.checks:
        # What is measured has an item of its own.
        if row.kind != Kind.REQUIREMENT and row.outcome != Outcome.SKIPPED and not row.measurements:
            rows_by_library.setdefault(_library_of(row), []).append(row)

    items = _gpu_items(host, report.checks)
    torch_rows = rows_by_library.pop("torch", [])
    if torch_rows and _lacks_torch(torch_rows):
        items.append(ChecklistItem(Mark.FAILED, "torch", "not installed"))
    elif torch_rows:
        items.append(_item("torch", torch_rows, host.get("torch") or "", _what_was_proved(torch_rows)))
    items += _library_items(host, rows_by_library)

    measurements = describe_measurements(report)
    if measurements:
        measured = [row for row in report.checks if row.measurements]
        items.append(ChecklistItem(_mark(measured), "Speed", "\n".join(measurements)))
    for note in _unchecked_notes(report):
        items.append(ChecklistItem(Mark.NOT_CHECKED, "Others", note))
    return [ChecklistItem(item.mark, printable(item.subject), printable(item.text)) for item in items]


def lines_in_checklist(report: Report) -> list[str]:
    """Return the lines of the closing summary that the checklist already has."""
    return [*measurement_lines(report), *_unchecked_notes(report)] if report.checks else []


def _lacks_torch(rows: Sequence[Row]) -> bool:
    return any(
        error and (error.cause, error.culprit) == ("missing-package", "torch") for error in map(first_error, rows)
    )


def _unchecked_notes(report: Report) -> list[str]:
    return [note for note in notes(report) if note.startswith("installed but not checked")]


def _gpu_items(host: HostRecord, rows: Sequence[Row]) -> list[ChecklistItem]:
    items = []
    for gpu in host.get("gpus", []):
        tried = [row for row in rows if row.device == f"cuda:{gpu['index']}" and row.outcome != Outcome.SKIPPED]
        passed = sum(row.verified for row in tried)
        items.append(_item(f"GPU {gpu['index']}", tried, gpu["name"], f"{passed} of its checks passed"))
    return items or [ChecklistItem(Mark.NOT_CHECKED, "GPU", "none was found")]


def _library_items(host: HostRecord, rows_by_library: dict[str, list[Row]]) -> list[ChecklistItem]:
    """Give a line to each library that computed or had trouble. Those that only loaded share one."""
    versions: dict[str, str] = {}
    for name, version in host.get("libraries", {}).items():
        versions.setdefault(_library_name(name), version)
    versions.update(host.get("libraries", {}))
    items = []
    only_loaded = []
    for name, rows in sorted(rows_by_library.items()):
        if _mark(rows) == Mark.PROVED and all(row.kind == Kind.AUDIT for row in rows):
            only_loaded.append(name)
        else:
            items.append(_item(name, rows, versions.get(name, ""), _what_was_proved(rows)))
    if only_loaded:
        items.append(ChecklistItem(Mark.PROVED, "Load only", list_some(only_loaded, _MOST_LIBRARIES)))
    return items


def _library_of(row: Row) -> str:
    """Return the library that a row is about. NVIDIA's wheels and the checks of no library count as torch's."""
    family, _, rest = short_id(row.id).partition("-")
    if family in _FAMILIES_BY_PACKAGE:
        name = _library_name(rest.replace("_", "-"))
        is_part_of_torch = name.startswith(("nvidia-", "cuda-")) and name != "nvidia-dali"
        return "torch" if is_part_of_torch else name
    # As in dali_reader and sparse_conv-cuda-spconv.
    for word in (family, family.partition("_")[0], *rest.split("-")):
        library = library_behind(word)
        if library and library.name != "torch":
            return library.name
    return "torch"


def _library_name(package: str) -> str:
    library = library_behind(package)
    return library.name if library else package


def _what_was_proved(rows: Sequence[Row]) -> str:
    if any(row.verified_on_gpu for row in rows):
        return "verified on the GPU"
    if any(row.verified and row.kind == Kind.KERNEL for row in rows):
        return "verified on the CPU"
    return "loads"


def _item(subject: str, rows: Sequence[Row], description: str, if_proved: str) -> ChecklistItem:
    mark = _mark(rows)
    failed = [row for row in rows if row.outcome in (Outcome.FAILED, Outcome.XFAILED)]
    if failed:
        causes = dict.fromkeys(error.cause for error in map(first_error, failed) if error)
        families = list_some(dict.fromkeys(family_of(row.id) for row in failed))
        result = f"fails {families}" + (f" ({list_some(causes)})" if causes else "")
    elif mark == Mark.WARNED:
        result = f"{if_proved}, with a warning"
    elif mark == Mark.NOT_CHECKED:
        result = "not checked"
    else:
        result = if_proved
    return ChecklistItem(mark, subject, f"{description}: {result}" if description else result)


def _mark(rows: Sequence[Row]) -> Mark:
    if any(row.outcome == Outcome.FAILED for row in rows):
        return Mark.FAILED
    if any(row.findings or row.outcome == Outcome.XFAILED for row in rows):
        return Mark.WARNED
    return Mark.PROVED if any(row.verified for row in rows) else Mark.NOT_CHECKED
