"""Name the call that a child is stuck in, from its native stack and its Python stack."""

from __future__ import annotations

import bisect
import contextlib
import ctypes
import os
import platform
import re
import struct
import sysconfig
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Iterator, NamedTuple, Sequence

from ..binaries.elf import exported_function_at
from .deadline import polling
from .jobs import StuckCall

# The lines of a Python stack dump.
_THREAD_HEADING = "(most recent call first):"
_PYTHON_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)', re.M)

# A process must be in the same library this many times in a row.
_SAMPLES = 3
# How much of each stack is searched for return addresses.
_STACK_BYTES = 2048
# Every wait ends in one of these, so their callers say more.
_PLUMBING = re.compile(r"ld-|lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)[.-]")
_INTERPRETER = re.compile(r"/(lib)?python[\d.]*[a-z]?(\.so[\d.]*)?$|/lib-dynload/|/libffi")

# Requests of ptrace(2), and the set of registers to ask it for.
_SEIZE = 0x4206
_INTERRUPT = 0x4207
_GET_REGISTERS = 0x4204
_DETACH = 17
_GENERAL_REGISTERS = 1
# Places among the registers: the stack pointer, the program counter, and the link register if there is one.
_REGISTERS = {"x86_64": (19, 16), "aarch64": (31, 32, 30)}
# How long a running thread may take to stop.
_STOP_SECONDS = 0.2


class _NativeFrame(NamedTuple):
    library: str
    # Only exported functions have a name.
    function: str | None


class _CodeMapping(NamedTuple):
    start: int
    end: int
    base: int
    path: str


def native_call(pid: int, preloaded: Sequence[str]) -> StuckCall:
    """Return the native function that a process stays in. `preloaded` are the entries of its LD_PRELOAD.

    It is read from outside and without a debugger, and the process does not notice. Code that it only passes through,
    such as an allocator's, is left out. This needs the right to trace one's own children. Where the host denies that,
    the answer is empty.
    """
    call = _sample(pid, preloaded)
    for _ in range(_SAMPLES - 1):
        time.sleep(0.005)
        if call.library and _sample(pid, preloaded).library != call.library:
            return StuckCall()
    return call


def with_python_frame(call: StuckCall, dump: str) -> StuckCall:
    """Add the main thread's innermost frame from a stack dump."""
    main_thread = dump.rpartition(_THREAD_HEADING)[2]
    frames = _PYTHON_FRAME.findall(main_thread)
    if not frames:
        return call
    # All kinds of work wait in the same few lines of the standard library.
    telling = [frame for frame in frames if not _is_standard_library(frame[0])]
    file, line, function = (telling or frames)[0]
    return replace(call, file=file, line=int(line), function=function)


def _is_standard_library(file: str) -> bool:
    return file.startswith(("<frozen", sysconfig.get_path("stdlib"))) and "-packages" not in file


def _sample(pid: int, preloaded: Sequence[str]) -> StuckCall:
    frames = _frames_by_thread(pid)
    main = frames.pop(pid, None)
    # Backward passes and collectives run in other threads. An allocator's idle threads are in no named function.
    candidates = [frame for frame in frames.values() if frame.function]
    if main:
        candidates.insert(0, main)
    for frame in candidates:
        for entry in preloaded:
            if _is_in_library(frame, entry):
                return StuckCall(library=frame.library, symbol=frame.function, preloaded=entry)
    if main:
        return StuckCall(library=main.library, symbol=main.function)
    return StuckCall()


def _is_in_library(frame: _NativeFrame, entry: str) -> bool:
    if "/" in entry:
        return frame.library == os.path.realpath(entry)
    return os.path.basename(frame.library).startswith(entry)


def _frames_by_thread(pid: int) -> dict[int, _NativeFrame]:
    """Return the innermost library frame by thread id. A thread that is in Python's own code has none."""
    # A thread that ends lets go of whatever it traces, even of a child that never stopped.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(_read_frames, pid).result()


def _read_frames(pid: int) -> dict[int, _NativeFrame]:
    found = {}
    with contextlib.suppress(OSError), open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        code = _mapped_code(pid)
        for thread in map(int, os.listdir(f"/proc/{pid}/task")):
            with contextlib.suppress(OSError):
                frame = _first_of_interest(_addresses(pid, thread, memory.fileno()), code)
                if frame:
                    found[thread] = frame
    return found


def _mapped_code(pid: int) -> list[_CodeMapping]:
    bases, code = {}, []
    for line in os.fsdecode(Path(f"/proc/{pid}/maps").read_bytes()).splitlines():
        span, permissions, offset, _, _, *path = line.split(maxsplit=5)
        start, end = (int(address, 16) for address in span.split("-"))
        if path and not int(offset, 16):
            bases[path[0]] = start
        if path and path[0].startswith("/") and "x" in permissions:
            code.append(_CodeMapping(start, end, bases.get(path[0], start), path[0]))
    return code


def _addresses(pid: int, thread: int, memory: int) -> list[int]:
    """Return where a thread is, and then the words of its stack, among which are the return addresses."""
    words: list[str] = []
    with contextlib.suppress(OSError):
        words = Path(f"/proc/{pid}/task/{thread}/syscall").read_text().split()
    if len(words) > 2:  # It waits in a system call, and the kernel tells where.
        stack, *counters = [int(word, 16) for word in words[-2:]]
    else:
        stack, *counters = _registers(thread)
    data = os.pread(memory, _STACK_BYTES, stack)
    return [*counters, *struct.unpack_from(f"{len(data) // 8}Q", data)]


def _registers(thread: int) -> list[int]:
    """Return the stack pointer and program counters of a running thread, which is stopped for an instant."""
    ptrace = ctypes.CDLL(None).ptrace
    ptrace.argtypes = [ctypes.c_long, ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p]
    registers = (ctypes.c_uint64 * 64)()
    vector = (ctypes.c_size_t * 2)(ctypes.addressof(registers), ctypes.sizeof(registers))
    if platform.machine() in _REGISTERS and ptrace(_SEIZE, thread, None, None) == 0:
        ptrace(_INTERRUPT, thread, None, None)
        for _ in polling(_STOP_SECONDS):
            if ptrace(_GET_REGISTERS, thread, _GENERAL_REGISTERS, vector) == 0:
                ptrace(_DETACH, thread, None, None)
                return [registers[place] for place in _REGISTERS[platform.machine()]]
    raise OSError(f"the registers of thread {thread} cannot be read")


def _first_of_interest(addresses: list[int], code: list[_CodeMapping]) -> _NativeFrame | None:
    """Return the innermost library, and the first function with a name before the stack leaves that library."""
    library = None
    for address, mapping in _in_code(addresses, code):
        if _PLUMBING.match(os.path.basename(mapping.path)):
            continue
        if _INTERPRETER.search(mapping.path) or library not in (None, mapping.path):
            break
        library = mapping.path
        function = exported_function_at(library, address - mapping.base)
        if function:
            return _NativeFrame(library, function)
    return _NativeFrame(library, None) if library else None


def _in_code(addresses: list[int], code: list[_CodeMapping]) -> Iterator[tuple[int, _CodeMapping]]:
    starts = [mapping.start for mapping in code]
    for address in addresses:
        place = bisect.bisect(starts, address) - 1
        if place >= 0 and address < code[place].end:
            yield address, code[place]
