"""`gpucompat verify`: run a program unchanged, and compare its operators with float64 on the CPU."""

from __future__ import annotations

import argparse
import math
import os
import re
import shutil
import sys
from functools import partial
from pathlib import Path
from typing import Sequence

from ..matrix.conditions import gpu_obstacle, parse_condition, unmet
from ..matrix.facts import Matrix, host_name
from ..model.causes import finding
from ..model.errors import DetectionError
from ..model.reports import Row
from ..model.words import DeviceKind, Outcome
from ..suite.verification import problems
from ..suite.verification.rows import RowMaker
from ..suite.verification.tallies import VERIFY_PREFIX, tally_lines
from ..workload.folder import Orders, too_old
from ..workload.launcher import Peers
from ..workload.ledger import Ledger, Unreturned
from ..workload.processes import read_stacks
from ..workload.supervising import Ending, Supervisor
from .output import CommandError, complain
from .verify_output import Progress, Reports

_LAUNCHERS = ("torch.distributed.run", "torch.distributed.launch", "torchrun", "accelerate", "deepspeed")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False  # The program's own options must not be taken for short forms of these.
    parser.usage = "%(prog)s [--device D] [--steps N] [--report PATH] [...] SCRIPT|-m MODULE [ARGS]"
    add = parser.add_argument
    add(
        "--device",
        type=str.lower,
        choices=["auto", *DeviceKind],
        default="auto",
        help="cpu hides the GPUs (default auto)",
    )
    add("--steps", type=_count, metavar="N", help="stop the program after N optimizer steps")
    add("--report", type=Path, metavar="PATH", action="append", default=[], help=".json, .md, .html or .xml")
    add("--timeout", type=_seconds, default=120.0, metavar="SECONDS", help="for one new operator call (default 120)")
    add("--save-tensors", action="store_true", help="keep the inputs of a failing call beside the script that shows it")
    add("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    add("script", nargs=argparse.REMAINDER, metavar="SCRIPT", help="the program, and then its own arguments")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")
    return float(text)


def run(options: argparse.Namespace) -> int:
    peers, matrix = Peers.of(os.environ), Matrix()
    host = host_name() + ("" if peers.node is None else f"-node{peers.node}")
    reports = Reports(options.report if peers.leads else [], host, peers)
    name, arguments = _program(options)
    refusal = too_old(matrix.torch_build.version or "") if matrix.torch_build else None
    if refusal:
        raise CommandError(refusal)
    device = options.device
    if device == "auto":
        device = DeviceKind.CUDA.value if matrix.hardware.expects_gpu else DeviceKind.CPU.value
    environ = {**os.environ, "CUDA_VISIBLE_DEVICES": ""} if options.device == DeviceKind.CPU else dict(os.environ)
    if peers.leads:
        reports.describe_host(matrix, device)
    no_gpu = _no_gpu(matrix, name, host) if device == DeviceKind.CUDA else None
    if no_gpu:
        return reports.conclude([no_gpu]) if peers.leads else 0  # The leader's exit code fails the job.

    with peers.folder(Orders((device,), options.steps, options.save_tensors)) as folder:
        ledger = Ledger(folder)
        maker = RowMaker(name, host, ledger, matrix, device, reports.folder)
        so_far = partial(reports.so_far, partial(_unfinished_rows, maker))
        progress = Progress(ledger, so_far).show if peers.leads else lambda: None
        ending = Supervisor(ledger, peers, options.timeout, progress).run([sys.executable, *arguments], environ)
        if not peers.leads:
            return 128 + ending.interrupted_by if ending.interrupted_by else peers.leaders_code(folder)
        if ledger.refusals:
            raise CommandError(ledger.refusals[0])
        rows = _rows(maker, ending)
        for line in [*tally_lines(rows), *_step_lines(ledger, options.steps)]:
            complain(line)
        code = reports.conclude(rows, interrupted=bool(ending.interrupted_by))
        peers.announce(folder, code)
        return code


def _program(options: argparse.Namespace) -> tuple[str, list[str]]:
    """Its name in the report, and Python's arguments."""
    is_module = options.module is not None
    words = [*options.module, *options.script] if is_module else options.script
    if not is_module and words[:1] == ["--"]:
        words = words[1:]
    if not words:
        raise CommandError("verify needs a program: SCRIPT [ARGS] or -m MODULE [ARGS]")
    first, *rest = words
    name = os.path.basename(os.path.normpath(first))
    if name in _LAUNCHERS:
        name = next((os.path.basename(word) for word in rest if word.endswith(".py")), name)
    if is_module:
        return name, ["-m", *words]
    if not os.path.exists(first):
        if re.fullmatch(r"python[\d.]*", first):
            raise CommandError(f"leave out {first!r}: the program runs in the Python that runs gpucompat")
        if not (first in _LAUNCHERS and shutil.which(first)):
            raise CommandError(f"cannot run {first}: no such file")
        first = shutil.which(first)
    return name, [first, *rest]


def _no_gpu(matrix: Matrix, name: str, host: str) -> Row | None:
    """Most programs would quietly fall back to the CPU."""
    condition = parse_condition("gpus>=1", matrix)
    try:
        reasons = unmet([condition], matrix)
    except DetectionError:
        return None  # The program itself will show whether the GPU works.
    if not reasons:
        return None
    obstacle = gpu_obstacle(condition, matrix)
    cause = finding(obstacle.cause, obstacle.culprit, reasons) if obstacle else finding("no-device", None, reasons)
    reason = f"no GPU is usable, so the program was not run: {reasons[0]}"
    return Row(VERIFY_PREFIX + name, host, DeviceKind.CUDA, Outcome.FAILED, reason=reason, findings=[cause])


def _rows(maker: RowMaker, ending: Ending) -> list[Row]:
    ledger = maker.ledger
    fatal = problems.of_the_ending(ledger, ending)
    unfinished = fatal[0].reason if fatal else None
    if ending.interrupted_by and not fatal:
        unfinished = f"interrupted by {ending.interrupted_by.name}{_whereabouts(ending.interrupted_in)}"
    rows = maker.rows([*problems.wrong_results(ledger), *fatal], unfinished)
    if not unfinished:
        rows[0].findings += problems.lost_work(ledger)
    if ending.interrupted_by:
        rows[0].error = rows[0].error or problems.stacks_text(read_stacks(ledger.folder)) or None
    return rows


def _unfinished_rows(maker: RowMaker) -> list[Row]:
    ledger = maker.ledger
    return maker.rows(problems.wrong_results(ledger), f"the program had not ended{_whereabouts(ledger.unreturned())}")


def _whereabouts(calls: Sequence[Unreturned]) -> str:
    return "".join(f", in {each.operator}" for each in calls[:1])


def _step_lines(ledger: Ledger, asked: int | None) -> list[str]:
    if asked is None:
        return []
    made = max(ledger.steps.values(), default=0)
    return [f"stopped after optimizer step {made}" if made == asked else f"it made {made} of {asked} optimizer steps"]
