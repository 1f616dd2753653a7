"""Read a log of any size in one pass, for its errors and for what it says of its machine."""

from __future__ import annotations

import io
import re
import sys
from dataclasses import dataclass, field
from typing import Iterator, cast

from ...binaries.compatibility import cuda_of_driver
from ...matrix.requirements import normalise
from ..watchdog import WatchdogLines
from .matching import BLOCK, Hit, SignatureSearch
from .tracebacks import NAME_ENDING, LoggedError, final_chain

# How much of the text before an exception can belong to its chain.
_LONGEST_CHAIN = 64 << 10
_LAST_LINES = 40
_LONGEST_LINE = 2000
# Pasted facts stand before or after a log, so the first and the last parts that have any are enough.
_PASTES_AT_EACH_END = 2
# The end of a folder of installed packages, or of a standard library.
_PYTHON_FOLDER = re.compile(r"/(?:site|dist)-packages\b|/lib(?:64)?/python[23]\.\d+t?(?=/(?!site-|dist-)\w)")
_LONGEST_PATH = 300

# A part of a long log is searched for facts about the machine only if it has one of these.
_MACHINE_MARKERS = (
    b"NVIDIA-SMI ",
    b"orch version",
    b"orch Version",
    b"[pip3] ",
    b"# Name  ",
    b"Package  ",
    b"\ntorch==",
    b"capability sm_",
)

_VERSION = r"(\d{1,4}\.\d{1,4}[\w.+]{0,40})"
_NUMBERS = r"(\d{1,4}(?:\.\d{1,4}){1,2})"
_LIST_HEADER = re.compile(r"Package Version|# Name Version")
_LISTED_PACKAGE = re.compile(rf"(?<!\S)([A-Za-z][\w.-]{{0,60}})(?:==| ){_VERSION}(?!\S)")
_MOST_PACKAGES = 2000
_OTHER_PLATFORM = re.compile(r"aarch64|arm64|ppc64|OS: (?:Microsoft|macOS)|WDDM|\\site-packages|NVIDIA G[BH]\d")
_GPU_NAME = re.compile(
    r"(?:GPU ?\d{0,2}: |GPU type: |Found GPU\d{1,2} |\| \d{1,2} )"
    r"((?:NVIDIA|Tesla|GeForce|Quadro|TITAN|A\d)[\w .-]{1,40}?)"
    r"(?= O(?:n|ff)\b| WDDM| TCC| \(| GPU \d| Nvidia driver| which|[,\n]|$)"
)
# By a pattern of the name. The first that fits counts.
_CAPABILITIES = {
    r"GB10\b": "12.1",
    r"RTX 50[5-9]0|RTX PRO": "12.0",
    r"G?B300": "10.3",
    r"G?B[12]00": "10.0",
    r"G?H[128]00|H20\b": "9.0",
    r"RTX 40[5-9]0|L4\b|L40|L20\b|RTX \d+ Ada": "8.9",
    r"A[18]00\b|A30\b": "8.0",
    r"RTX 30[5-9]0|RTX A\d|A10G?\b|A16\b|A40\b|A2\b": "8.6",
    r"RTX 20[6-8]0|GTX 16|T4\b|TITAN RTX|Quadro RTX": "7.5",
    r"V100|TITAN V\b": "7.0",
    r"GTX 10[5-8]0|P40?\b|TITAN Xp": "6.1",
    r"P100": "6.0",
    r"GTX 9[5-8]0|M[46]0\b": "5.2",
    r"K80": "3.7",
}


@dataclass(frozen=True)
class LoggedMachine:
    """What a log says of its machine. None of it is to be trusted, and what the log does not say is None."""

    # "2.5.1+cu121", and "12.1".
    torch: str | None = None
    torch_cuda: str | None = None
    torch_cpu_only: bool = False
    python: str | None = None
    driver: str | None = None
    # The newest CUDA that the driver runs.
    driver_cuda: str | None = None
    # The first GPU: its name, and its compute capability, such as "8.9".
    gpu: str | None = None
    capability: str | None = None
    # On the fullest GPU.
    free_mib: int | None = None
    # Versions by normalised name.
    packages: dict[str, str] = field(default_factory=dict)
    # It shows Windows, macOS or an Arm processor.
    other_platform: bool = False


@dataclass(frozen=True)
class ParsedLog:
    # The catalogue's error texts, wherever they were found.
    hits: list[Hit]
    # The exception that ended the program, after those that it was raised from.
    chain: list[LoggedError]
    # For a program that ends without an exception.
    last_lines: list[str]
    machine: LoggedMachine
    # Each is the part of a line that ends in such a folder, since nothing marks where a path with spaces starts.
    python_folders: list[str]
    # What NCCL's watchdog says of each rank.
    ranks: WatchdogLines


def read_log(path: str) -> ParsedLog:
    """Read a file, or standard input for "-", plain or compressed. Raise OSError if it cannot be read."""
    # This and xopen are imported late, since `check --python` runs the rest of this file without them.
    import webencodings

    decoder = webencodings.IncrementalDecoder("utf-8")
    as_decoded = _LogParser()
    as_utf8 = _LogParser()
    with sys.stdin.buffer if path == "-" else open(path, "rb") as file:
        for piece in _unpacked(file.fileno()):
            as_decoded.feed(decoder.decode(piece))
            # A log that PowerShell began in UTF-16 may have been continued by a program that writes UTF-8.
            if decoder.encoding is not webencodings.UTF8:
                as_utf8.feed(piece.decode(errors="replace"))
    decoded = as_decoded.finish()
    continued = as_utf8.finish()
    if (continued.hits or continued.chain) and not decoded.hits:
        return continued
    return decoded


def read_text(text: str) -> ParsedLog:
    """Read a log that is already in memory."""
    parser = _LogParser()
    for at in range(0, len(text), BLOCK):
        parser.feed(text[at : at + BLOCK])
    return parser.finish()


def cuda_of_build(version: str) -> str | None:
    """Return the CUDA that a version names: "12.1" for one that ends in +cu121."""
    build = re.search(r"\+cu(\d{1,2})(\d)$", version)
    return f"{build[1]}.{build[2]}" if build else None


def _unpacked(descriptor: int) -> Iterator[bytes]:
    """Yield the file in pieces, decompressed. A killed job cuts its archive short, so yield what there is of it."""
    import xopen

    # These optional accelerators drop the last block of an archive that is cut short, which is where the error is.
    xopen.igzip = xopen.gzip_ng = None
    has_yielded = False
    try:
        # With no name to go by, xopen goes by the content: browsers unpack a download and leave it named .gz.
        # With threads=0 it starts no thread and no other program.
        with open(descriptor, "rb", closefd=False) as file, xopen.xopen(file, "rb", threads=0) as stream:
            while piece := cast(io.BufferedIOBase, stream).read1(BLOCK):
                has_yielded = True
                yield piece
    except Exception as error:  # Each decompressor has error classes of its own.
        if isinstance(error, OSError) and error.errno:
            raise
        if not has_yielded:
            raise OSError(f"it is not a readable compressed file ({error})") from None


class _LogParser:
    """Parses a log without holding it whole.

    Call `feed` with each piece, then `finish` once. Only the few parts that have structure are kept and parsed.
    """

    def __init__(self) -> None:
        self._search = SignatureSearch(self._keep_what_matters)
        self._recent = b""
        self._with_the_last_exception = b""
        self._pastes: list[bytes] = []
        self._ranks = WatchdogLines()

    def feed(self, piece: str) -> None:
        self._search.feed(piece)

    def finish(self) -> ParsedLog:
        hits = self._search.finish()
        ending = _tidy(self._recent)
        around = self._with_the_last_exception
        last = max((match.end() for match in NAME_ENDING.finditer(around)), default=0)
        around = around[max(last - _LONGEST_CHAIN, 0) : last + 2 * _LONGEST_LINE]
        exception = _tidy(around)
        pastes_and_ending = "\n".join([*map(_tidy, self._pastes), ending])
        return ParsedLog(
            hits,
            final_chain(exception),
            [line[-_LONGEST_LINE:] for line in ending.splitlines()[-_LAST_LINES:]],
            _machine_in(pastes_and_ending),
            _python_folders(f"{exception}\n{pastes_and_ending}"),
            self._ranks,
        )

    def _keep_what_matters(self, body: bytes, after: bytes) -> None:
        """Keep the end of the log, the part with its last exception, and the parts that describe its machine."""
        self._ranks.feed(self._recent[-200:] + body + after)
        text = self._recent + body + after
        start = max(len(self._recent) - 100, 0)
        if NAME_ENDING.search(text, start):
            self._with_the_last_exception = text
        if any(text.find(marker, start) >= 0 for marker in _MACHINE_MARKERS):
            self._pastes.append(text[start:])
            del self._pastes[_PASTES_AT_EACH_END:-_PASTES_AT_EACH_END]
        self._recent = (self._recent + body)[-_LONGEST_CHAIN:]


def _python_folders(text: str) -> list[str]:
    """Return the paths that show which Python environment the log is from."""
    found = []
    for match in _PYTHON_FOLDER.finditer(text):
        before = text[max(match.end() - _LONGEST_PATH, 0) : match.end()]
        found.append(before.rpartition("\n")[2])
    return list(dict.fromkeys(found))


def _tidy(plain: bytes) -> str:
    """Return the text with single spaces and no empty lines."""
    lines = (b" ".join(line.split()) for line in plain.splitlines())
    return b"\n".join(filter(None, lines)).decode()


def _machine_in(text: str) -> LoggedMachine:
    """Find the facts in a pasted collect_env, nvidia-smi, pip list, pip freeze or conda list.

    The text must be cleaned, with single spaces and line breaks.
    """

    def first(pattern: str) -> str | None:
        found = re.search(pattern, text)
        return found[1] if found else None

    packages = _listed_packages(text)
    torch = first(rf"(?i:\b(?:py)?torch version(?: \(GPU\?\))?) ?: ?{_VERSION}") or packages.get("torch")
    torch = torch or packages.get("pytorch")
    # From driver 610 on, nvidia-smi says KMD Version and CUDA UMD Version.
    driver = first(rf"(?:(?:Driver|KMD) Version|Nvidia driver version): {_NUMBERS}")
    shown_cuda = first(rf"(?:Driver|KMD) Version: [\d.]{{1,20}} CUDA (?:UMD )?Version: {_NUMBERS}")
    gpu = first(_GPU_NAME.pattern) or first(r"((?:NVIDIA|Tesla|GeForce) [\w -]{1,40}?) with CUDA capability")
    sm = first(r"with CUDA capability sm_(\d{2,3})\b")
    stated = first(
        r"(?:which is of (?:cuda|compute) capability(?: \(CC\))?|your GPU has capability) \(?(\d\d?[.,] ?\d)"
    )
    capability = f"{sm[:-1]}.{sm[-1]}" if sm else re.sub(", ?", ".", stated or "")
    return LoggedMachine(
        torch=torch,
        torch_cuda=first(rf"CUDA used to build PyTorch: {_NUMBERS}") or cuda_of_build(torch or ""),
        torch_cpu_only="+cpu" in (torch or "") or "CUDA used to build PyTorch: None" in text,
        python=first(rf"Python [Vv]ersion: {_NUMBERS}") or first(r"/python(3\.\d{1,2})/(?:site|dist)-packages"),
        driver=driver,
        driver_cuda=shown_cuda or (cuda_of_driver(driver) if driver else None),
        gpu=gpu,
        capability=capability or _capability_of(gpu or ""),
        free_mib=_least_free_mib(text),
        packages=packages,
        other_platform=bool(_OTHER_PLATFORM.search(text)),
    )


def _listed_packages(text: str) -> dict[str, str]:
    """Return the listed versions. Outside a list, `torch==2.1` is only a requirement unless it starts a line."""
    header = _LIST_HEADER.search(text)
    packages: dict[str, str] = {}
    for entry in _LISTED_PACKAGE.finditer(text):
        starts_a_line = entry.start() == 0 or text.endswith(
            ("\n", "\n, ", "[pip3] ", "[pip] ", "[conda] "), 0, entry.start()
        )
        in_a_table = header and header.start() < entry.start() and "==" not in entry[0]
        if (starts_a_line or in_a_table) and len(packages) < _MOST_PACKAGES:
            packages.setdefault(normalise(entry[1]), entry[2])
    return packages


def _capability_of(name: str) -> str | None:
    for pattern, capability in _CAPABILITIES.items():
        if re.search(rf"\b(?:{pattern})", name):
            return capability
    return None


def _least_free_mib(text: str) -> int | None:
    free = [int(total) - int(used) for used, total in re.findall(r"\| (\d{1,7})MiB / (\d{1,7})MiB \|", text)]
    free += [int(size) >> 20 for size in re.findall(r"Memory usage: (\d{1,15}) bytes free", text)]  # XLA's words.
    return min(free, default=None)
