"""One HTML file that needs no network and no script."""

from __future__ import annotations

import html
from pathlib import Path
from typing import Iterable, Iterator, Sequence

from ..model.reports import Report, Row
from .diff import Difference
from .grouping import short
from .hosts import Spread, importance, spread
from .terminal import finding_fields, marked_test_lines, some, verdict_words, without_controls

_CLASSES = {"failed": "f", "passed": "p", "xpassed": "p", "xfailed": "x", "skipped": "s"}
_KEY = {"p": "passed", "f": "failed", "w": "passed with a warning", "x": "accepted failure", "s": "skipped"}
_FEW_COLUMNS = 8
_MOST_STORIES_OF_A_CHECK = 8
_OPEN_AT_FIRST = 3


def render_html(report: Report, difference: Difference | None = None) -> str:
    style = Path(__file__).with_name("style.css").read_text("utf-8")
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">""",
        f"<title>gpucompat: {report.verdict}</title><style>{style}</style>",
        f'<header class="{report.verdict}"><h1>gpucompat: {report.verdict}</h1><p>{_text(verdict_words(report))}</p>',
        f"<p>{_text(some(report.hosts))} &middot; {_text(str(report.created or ''))}</p></header>",
    ]
    if difference:
        parts += ["<h2>Since the baseline</h2>", _list(difference.lines())]
    parts += ["<h2>Checks</h2>", *_grid(report)]
    if report.marked_tests:
        parts += ["<h2>The project's tests</h2>", _list(marked_test_lines(report.marked_tests))]
    table = spread(report)
    main = {fact: values for fact, values in table.items() if len(values) > 1 or importance(fact) < 2}
    rest = {fact: values for fact, values in table.items() if fact not in main}
    parts += ["<h2>Library matrix</h2>", *_matrix(main, len(report.hosts))]
    parts += [
        f"<details><summary>{len(rest)} other packages</summary>",
        *_matrix(rest, len(report.hosts)),
        "</details>",
    ]
    return "\n".join([*parts, "</html>\n"])


def _grid(report: Report) -> Iterator[str]:
    checks: dict[str, list[Row]] = {}
    devices: dict[str, set[str]] = {host: set() for host in report.hosts}
    for row in report.checks:
        checks.setdefault(row.id, []).append(row)
        devices[row.host].add(row.device)
    failing = {row.host for row in report.checks if row.outcome == "failed"}
    columns = {
        host: sorted(devices[host] - {"cpu"}, key=lambda device: (len(device), device)) or ["cpu"]
        for host in sorted(devices, key=lambda host: host not in failing)
    }
    width = sum(map(len, columns.values()))
    many = width > _FEW_COLUMNS
    yield (
        '<p class="key">' + " ".join(f'<span class="{code}"></span> {words}' for code, words in _KEY.items()) + "</p>"
    )
    yield f'<div class="scroll"><table class="grid{" many" * many}"><thead><tr><th></th>'
    yield from (f'<th colspan="{len(own)}"><span>{_text(host)}</span></th>' for host, own in columns.items())
    labels = (device.replace("cuda:", "") if many else device for own in columns.values() for device in own)
    yield ("</tr><tr><th></th>" + "".join(f"<th>{_text(label)}</th>" for label in labels) + "</tr></thead><tbody>")
    ranked = sorted(checks.items(), key=lambda entry: min("fxwps".index(_class(row)) for row in entry[1]))
    for position, (name, rows) in enumerate(ranked):
        skipped = next((row.reason or "" for row in rows if row.outcome == "skipped"), "")
        cells = "".join(_cells(rows, columns))
        yield f'<tr><th scope="row">{_text(short(name))}</th>{cells}<td class="note">{_text(skipped)}</td></tr>'
        details = "".join(_explanations(rows, position < _OPEN_AT_FIRST))
        if details:
            yield f'<tr><td class="why" colspan="{min(width + 2, 1000)}">{details}</td></tr>'
    yield "</tbody></table></div>"


def _class(row: Row) -> str:
    return "w" if row.findings and row.outcome == "passed" else _CLASSES[row.outcome]


def _cells(rows: Sequence[Row], columns: dict[str, list[str]]) -> Iterator[str]:
    classes = {(row.host, row.device): _class(row) for row in rows}
    for host, devices in columns.items():
        if (host, "cpu") in classes:  # It speaks for the whole host.
            yield f'<td class="{classes[host, "cpu"]}" colspan="{len(devices)}"></td>'
        else:
            yield from (f'<td class="{classes.get((host, device), "")}"></td>' for device in devices)


def _explanations(rows: Sequence[Row], opened: bool) -> Iterator[str]:
    alike: dict[tuple[object, ...], list[Row]] = {}
    for row in sorted((row for row in rows if row.findings or row.outcome == "failed"), key=_class):
        alike.setdefault((row.outcome, *((each.cause, each.culprit) for each in row.findings)), []).append(row)
    for row, *others in list(alike.values())[:_MOST_STORIES_OF_A_CHECK]:
        where = some(f"{each.host} {each.device}" for each in (row, *others))
        cause = row.findings[0].cause if row.findings else "unknown"
        fields = [("error", [row.reason])] if row.reason else []
        fields += [("repeats", ["no, it is intermittent"])] * row.intermittent
        fields += [entry for finding in row.findings for entry in finding_fields(finding).items()]
        fields += [("reproduce", [row.reproduce])] if row.reproduce else []
        state = " open" * (opened and row.outcome == "failed")
        yield f"<details{state}><summary><b>{_text(cause)}</b> on {_text(where)}</summary><dl>"
        yield from (f"<dt>{label}</dt><dd>{_text(chr(10).join(texts))}</dd>" for label, texts in fields if texts)
        raw = (
            f"<dt>raw error</dt><dd><details><summary>show</summary><pre>{_text(row.error)}</pre></details></dd>"
            if row.error
            else ""
        )
        yield f"{raw}</dl></details>"


def _matrix(table: Spread, hosts: int) -> Iterator[str]:
    yield '<table class="matrix">'
    for fact, values in sorted(table.items(), key=lambda entry: len(entry[1]) == 1):
        for position, (value, own) in enumerate(values.items()):
            where = "" if hosts == 1 else "all hosts" if len(own) == hosts else some(own, 3 if position == 0 else 12)
            odd = ' class="odd"' * (position > 0)
            yield f"<tr{odd}><th>{_text(fact)}</th><td>{_text(value)}</td><td>{_text(where)}</td></tr>"
    yield "</table>"


def _list(lines: Iterable[str]) -> str:
    return "<ul>" + "".join(f"<li>{_text(line)}</li>" for line in lines) + "</ul>"


def _text(text: str) -> str:
    return html.escape(without_controls(text))
