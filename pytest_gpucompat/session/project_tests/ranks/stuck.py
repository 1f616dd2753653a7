"""The report of a hang: each rank's stack, and which rank the others wait for."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import time
from typing import Sequence

from ...isolated_messages import STACKS_FILE, Count
from .member import Member

_ANSWER_SECONDS = 2.0
_ADVICE = "If the test is only slow, raise the marker's timeout=, and pytest-timeout's limit if there is one."
_THREAD = re.compile(r"^(?=(?:Current t|T)hread 0x)", re.M)
_OF_THE_RUNNER = re.compile(r'  File ".*/(_pytest|pluggy|pytest_gpucompat/session)/.*", line \d+ in ')
_COLLECTIVE = re.compile(r'torch/distributed/distributed_c10d\.py", line \d+ in ([a-z]\w+)')


def describe_hang(members: Sequence[Member], seconds: float) -> str:
    stacks = _stacks([member for member in members if member.busy])
    if members[0].rank is None:
        return f"the isolated test's process hung: no result within {seconds:g} s\n\n{stacks.get(members[0], '')}"
    waiting = _waiting(members, stacks)
    lines = [f"the test hung: no result within {seconds:g} s"]
    absent = [member for member in members if member not in waiting]
    if waiting and absent:
        lines[0] += f"; {named(absent)} never reached the collective"
    for member in members:
        if member in waiting:
            state = f"waits in {waiting[member]}"
        elif member.busy:
            state = "is still running"
        else:
            state = "had finished"
        lines += ["", f"rank {member.rank} {state}", *stacks.get(member, "").splitlines()]
    return "\n".join([*lines, "", _ADVICE])


def without_runner_frames(text: str) -> str:
    """Some forty lines of every stack are pytest's own."""
    return "\n".join(line for line in text.strip().splitlines() if not _OF_THE_RUNNER.match(line))


def named(members: Sequence[Member]) -> str:
    return ", ".join(f"rank {member.rank}" for member in members)


def _waiting(members: Sequence[Member], stacks: dict[Member, str]) -> dict[Member, str]:
    """The call that each waiting rank is in. NCCL and DDP wait elsewhere than where they call, so the count helps."""
    fewest = min((member.collectives for member in members if member.collectives is not None), default=0)
    waiting = {}
    for member, stack in stacks.items():
        calls = _COLLECTIVE.findall(stack.partition("\n\n")[0])
        if calls:
            waiting[member] = calls[-1]
        elif (member.collectives or 0) > fewest:
            waiting[member] = "a collective that it has queued"
    return waiting


def _stacks(members: Sequence[Member]) -> dict[Member, str]:
    for member in members:
        member.order(Count())
        with contextlib.suppress(ProcessLookupError):
            os.kill(member.process.pid, signal.SIGUSR1)
    dumps = dict.fromkeys(members, "")
    deadline = time.monotonic() + _ANSWER_SECONDS
    while time.monotonic() < deadline:
        time.sleep(0.05)
        before, dumps = dumps, {member: _dump_of(member) for member in members}
        for member in members:
            member.look()
        if before == dumps and all(dumps[member] and member.collectives is not None for member in members):
            break
    return {member: _tidied(dump) for member, dump in dumps.items()}


def _dump_of(member: Member) -> str:
    with contextlib.suppress(FileNotFoundError):
        return (member.journal.folder / STACKS_FILE).read_text(errors="replace")
    return ""


def _tidied(dump: str) -> str:
    """The main thread first, and nothing of pytest's own frames or of the thread that takes orders."""
    threads = []
    for thread in reversed(_THREAD.split(dump)):
        if not re.search(r"child/server\.py.* in _listen", thread):
            threads.append(without_runner_frames(thread))
    return "\n\n".join(threads).strip()
