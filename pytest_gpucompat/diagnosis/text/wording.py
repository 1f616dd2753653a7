"""Find a cause for an error that matches no text of the catalogue, from its CUDA error code or its wording."""

from __future__ import annotations

import functools
import re
from collections import Counter
from typing import NamedTuple, Sequence

from ...model.causes import causes
from ...model.words import Confidence
from .matching import Candidate, Hit, candidates_of
from .packages import with_placeholders
from .tracebacks import LoggedError, line_as_error

# The weight of a hint that points to its cause by itself.
STRONG_HINT = 3
PLAIN_FIX = "Read the traceback from its end: this is an ordinary error in the program or in what it was given."
_NO_FILE_FIX = "Check the path, and the folder that the program was started in."
_GUESS_NOTE = "this is no known error text, so the cause is a guess from its words"
_FAMILY_WEIGHT = 3
_IMPORT_TIME_WEIGHT = 2
_LOADER_ERRORS = ("ImportError", "OSError", "FileNotFoundError")
_CUDA_CODE = re.compile(
    r"(?:cuda(?![-/\w])|cuda(?=\w*error:)|cudaGetDeviceCount|cuInit|cudaSuccess)"
    # A build's exit code is not a CUDA error code.
    r"(?:(?!exit|build|compil)[\w ]){0,30}?(?:error|failure|returned|code|(?= \(\d+ vs))"
    r"(?: code| in \w+)?[ :=(\[]{1,3}(\d{1,3})(?![\w.])",
    re.IGNORECASE,
)
_GPU_STACK_WORD = re.compile(
    r"cuda|(?<!_)gpu|cudnn|cublas|nccl|nvcc|nvml|nvrtc|nvidia|triton|driver|\.so\b|\.dll|\bsm_?\d|compil|install|\bversion"
    r"|flash.?att|xformers|bf16|bfloat16|backend|extension",
    re.IGNORECASE,
)
# A path, a device or a tensor's type may contain such a word, whatever the error is about.
_INCIDENTAL = re.compile(
    r"(?<!\S)[^\s/]*/\S*(?<!\.so)\.(?:pth?|ckpt|json|ya?ml|txt|npy|pkl|csv|png|jpg)\b|cuda:\d|cuda\.\w+Tensor"
    r"|(?:list|tuple|dict|str|int|float|ndarray|NoneType) object has no attribute cuda\b"
)
# So may the names in a program, which these errors only quote.
_QUOTES_A_NAME = re.compile(r"KeyError: \w+$|NameError|UnboundLocalError|AttributeError: \w+ object has no attribute")
# Addresses, folders, and the advice that torch and NCCL add to every error.
_BOILERPLATE = re.compile(
    r"https?://\S+|(?<!\S)(?!/dev/|</torch_)[^\s/]*/\S*/(?=\S)|CUDA kernel errors might be.*"
    r"|Compile with TORCH_USE_CUDA_DSA.*|Search for cudaError.*|NCCL version \S+|System call \(e\.g\..{0,70}"
)
_ERROR_WORD = re.compile(
    r"error(?![ =:]+\d\.)|fail|please|unable|cannot|unexpected|requires|\b(?:no|not|only|\w+[^e]nt)\b|fatal|exception"
    r"|warn|missing|unsupported|invalid|illegal|killed|denied|out of|too (?:old|low|small)|stopiteration",
    re.IGNORECASE,
)
_HARMLESS_LINE = re.compile(
    r"\b(?:INFO|DEBUG|dlerror)\b|\bFile \S+, line \d|warnings\.warn"
    r"|(?:Future|Deprecation)Warning|Unable to register cu\w+ factory"
)
_EVERYDAY_ERROR = re.compile(
    r"(?:Assertion|Attribute|FileNotFound|Indentation|Index|IsADirectory|JSONDecode|Key|Name|NotADirectory|Recursion"
    r"|FileExists|Overflow|Pickling|Syntax|Type|UnboundLocal|UnicodeDecode|Value|ZeroDivision)Error"
)
# Errors that come from the network, an import or another process.
_EXTERNAL_ERROR = re.compile(
    r"Connection|Time[dD]? ?[oO]ut|timed out|HTTP|URL|SSL|Proxy|Import|ModuleNotFound|ChildFailed|CalledProcess"
    r"|Errno (?![12]\]|1[37]|2[01])|exit code|exitcode|signal|Engine"
)


class MessageFamily(NamedTuple):
    """The messages that match each of some regular expressions, in any order: an `all_of` of the catalogue."""

    expressions: tuple[re.Pattern[str], ...]
    candidates: tuple[Candidate, ...]
    unless: tuple[str, ...]

    def includes(self, message: str) -> bool:
        lower = message.lower()
        general = with_placeholders(message).lower()
        if any(word in lower for word in self.unless):
            return False
        return all(expression.search(lower) or expression.search(general) for expression in self.expressions)


class _WeighedError(NamedTuple):
    """An error, with the weight of each cause and the family of each cause that includes the error."""

    error: LoggedError
    weights: Counter[str]
    families: dict[str, MessageFamily]


def error_lines(lines: Sequence[str]) -> list[LoggedError]:
    """Return the lines that read like an error, last first. This is for a log that has no exception."""
    errors = []
    for index, line in enumerate(lines):
        if (_ERROR_WORD.search(line) or _CUDA_CODE.search(line)) and not _HARMLESS_LINE.search(line):
            errors.append(line_as_error(lines, index))
    return errors[::-1]


def mentions_gpu_stack(error: LoggedError) -> bool:
    """Tell whether the message speaks of the GPU, its libraries, a compiler or an installation."""
    if not error.raised_by_package and _QUOTES_A_NAME.match(f"{error.kind}: {error.first_line}"):
        return False
    return bool(_GPU_STACK_WORD.search(f"{error.kind} {_INCIDENTAL.sub('', error.first_line)}"))


def is_everyday(error: LoggedError) -> bool:
    """Tell whether the exception is of a class that ordinary bugs raise, such as KeyError."""
    return bool(_EVERYDAY_ERROR.fullmatch(error.kind))


def hit_of_plain_error(error: LoggedError) -> Hit | None:
    """Take an exception for the program's own bug, if it says nothing of the stack or of the outside world."""
    if mentions_gpu_stack(error) or error.raised_at_import or _EXTERNAL_ERROR.search(f"{error.kind}: {error.message}"):
        return None
    # A None may have come from a library that failed earlier.
    is_sure = is_everyday(error) and error.raised_by_own_code and "NoneType" not in error.first_line
    confidence = Confidence.LIKELY if is_sure else Confidence.POSSIBLE
    if error.kind == "FileNotFoundError":
        candidate = Candidate("bad-input", confidence, fix=_NO_FILE_FIX)
    else:
        candidate = Candidate("not-environment", confidence, fix=PLAIN_FIX)
    note = f"it was raised in {error.frames[-1].path}" if error.frames else "it says nothing of the stack"
    return Hit(candidate, f"{error.kind}: {error.first_line}", notes=(note,))


def hits_of_cuda_codes(errors: Sequence[LoggedError]) -> list[Hit]:
    """Look up the CUDA error codes in the messages. Libraries report them by number, each in its own words."""
    hits = []
    for error in errors:
        text = f"{error.kind}: {error.opening}"
        for code in _CUDA_CODE.finditer(text):
            for cause in causes().values():
                if int(code[1]) in cause.cuda_codes:
                    candidate = Candidate(cause.id, Confidence.LIKELY)
                    hits.append(Hit(candidate, code[0], before=error.lead_in, after=text[code.end() :]))
    return hits


def hits_of_wording(errors: Sequence[LoggedError], least_weight: int | None) -> list[Hit]:
    """Return the hits for the cause that the wording of the errors points to most.

    An error in one of that cause's message families always counts. Otherwise the cause is a guess, which is made only
    if its hints add up to `least_weight`. With None, no guess is made.
    """
    weighed = [_weigh(error) for error in errors]
    totals: Counter[str] = Counter()
    conditions = {}
    for entry in weighed:
        totals += entry.weights
        for name, family in entry.families.items():
            conditions[name] = len(family.expressions)
    if not totals:
        return []

    def strength(cause: str) -> tuple[int, int, int]:
        # Of two causes that weigh the same, the one whose family has more conditions is meant.
        return max(entry.weights[cause] for entry in weighed), totals[cause], conditions.get(cause, 0)

    cause = max(totals, key=strength)
    error, weights, families = max(weighed, key=lambda entry: entry.weights[cause])
    if cause in families:
        quote = error.first_line if families[cause].includes(error.first_line) else error.opening
        return [Hit(candidate, quote, before=error.lead_in) for candidate in families[cause].candidates]
    if least_weight is None or weights[cause] < least_weight:
        return []
    quote = error.first_line or error.source or error.kind
    guess = Candidate(cause, Confidence.POSSIBLE)
    return [Hit(guess, quote, before=error.lead_in, after=error.opening[len(quote) :], notes=(_GUESS_NOTE,))]


def _weigh(error: LoggedError) -> _WeighedError:
    families = {}
    for family in reversed(_message_families()):  # The last to be stored has the most conditions.
        if family.includes(error.opening):
            families[family.candidates[0].cause] = family
    weights = _weigh_hints(error) + Counter(dict.fromkeys(families, _FAMILY_WEIGHT))
    return _WeighedError(error, weights, families)


def _weigh_hints(error: LoggedError) -> Counter[str]:
    """Add up, for each cause, the weights of its hints that are found in the message."""
    message = error.opening
    if error.kind == "AssertionError" and not error.message:
        message = " ".join(error.source.split())  # A bare assert says what it wanted only in its source line.
    message = _BOILERPLATE.sub("", _INCIDENTAL.sub("file", message))
    heading = f"{error.kind}: " if error.kind else ""
    text = f"{heading}{message}\n{with_placeholders(message)}".lower()

    weights: Counter[str] = Counter()
    for cause in causes().values():
        weights[cause.id] = sum(weight for hint, weight in cause.hints.items() if re.search(hint, text))
    if error.raised_at_import:  # None of the program's data has been touched yet.
        weights["missing-library" if error.kind in _LOADER_ERRORS else "package-mismatch"] += _IMPORT_TIME_WEIGHT
        del weights["not-environment"]
    return weights


@functools.lru_cache(maxsize=None)
def _message_families() -> list[MessageFamily]:
    """Return the catalogue's families, those with the most conditions first."""
    families = []
    for cause in causes().values():
        for errors in cause.errors:
            if errors.all_of:
                expressions = tuple(re.compile(expression) for expression in errors.all_of)
                families.append(MessageFamily(expressions, candidates_of(cause.id, errors), errors.unless))
    return sorted(families, key=lambda family: -len(family.expressions))
