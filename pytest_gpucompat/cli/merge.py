"""`gpucompat merge`: one report from those of several hosts."""

from __future__ import annotations

import argparse

from ..model.reports import Report
from ..report.files import Content, check_merge_output, write_report
from ..report.fleet import machines_to_drain
from ..report.merging import Merger
from ..report.reading import read_report
from ..report.terminal import summary_lines, verdict_line
from ..report.text_safety import printable
from ..report.wording import list_some
from .output import CommandError, complain, say
from .stored_reports import add_output_option, leaving_no_old_result, without_garbage_collection, writing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("reports", metavar="REPORT", nargs="+")
    add_output_option(parser, ".json, .md, .html or .prom")
    parser.add_argument("--check", action="store_true", help="exit 1 unless the verdict is passed or cpu-only")
    parser.add_argument("--drain", action="store_true", help="print only the machines to drain, one in a line")


def run(options: argparse.Namespace) -> int:
    if not (options.output or options.check or options.drain):
        raise CommandError("merge needs -o PATH, --check or --drain")
    merger = Merger()
    outputs = leaving_no_old_result(options.output, options.reports, check_merge_output, Content.MERGED)
    with without_garbage_collection(), outputs as unwritten:
        for source in dict.fromkeys(options.reports):
            merger.add(read_report(source))
        report = merger.report()
        for path in options.output:
            with writing(path):
                write_report(report, path)
            unwritten.remove(path)
        notices = []
        if merger.repeated:
            notices.append(f"given more than once, and counted once: {list_some(dict.fromkeys(merger.repeated))}")
        if options.drain:
            _print_machines_to_drain(report, notices)
        else:
            say("\n".join([*map(printable, notices), *summary_lines(report), verdict_line(report)]))
    return 1 if options.check and not report.verdict.is_green else 0


def _print_machines_to_drain(report: Report, notices: list[str]) -> None:
    """Print the names for a scheduler's command. The reasons, and all else, go to standard error."""
    for notice in notices:
        complain(notice)
    names = []
    for machine in machines_to_drain(report):
        first_row, _ = machine.faults[0]
        remark = ""
        if not machine.can_be_pasted:
            remark = " (not listed, since this is no machine's name)"
        elif not report.hosts[first_row.host].get("machine"):
            remark = " (its report does not name the machine, so the host's name is listed)"
        complain(f"{machine.name}: {machine.reason}{remark}")
        if machine.can_be_pasted:
            names.append(machine.name)
    if names:
        say("\n".join(names))
    else:
        complain(f"no machine to drain; the verdict is {report.verdict}")
