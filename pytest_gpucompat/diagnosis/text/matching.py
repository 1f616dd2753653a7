"""Find the catalogue's error texts in a text of any size, in linear time and constant memory.

Both are first reduced to one form by `clean`. The work is done on UTF-8 bytes, which Python translates and splits much
faster than strings.
"""

from __future__ import annotations

import functools
import json
import math
import re
from dataclasses import dataclass
from typing import Callable, Iterator, NamedTuple, Sequence

from ...model.causes import ErrorTexts, causes
from ...model.words import Confidence

# How much of a text is cleaned and searched at once.
BLOCK = 256 << 10
# More than the longest match with its context, so that none is cut in two.
_MARGIN = 4096
# How far before a match the word "warning" may stand.
_SAME_MESSAGE = 240
# How much text is kept on each side of a match.
_BEFORE, _AFTER = 2500, 400
# Up to this many signatures, searching for each is faster than ruling more out.
_FEW_SIGNATURES = 40

_COLOUR = re.compile(rb"\x1b\[[0-9;?]{0,40}[A-Za-z]")
_ESCAPED_COLOUR = re.compile(rb"\\(?:u001[bB]|x1[bB]|033|e)\[[0-9;?]{0,40}[A-Za-z]")
_CODE_POINT = re.compile(rb"\\u([0-9a-fA-F]{4})")
_WINDOWS_PATH = re.compile(rb'\\(?:(?<=\b[A-Za-z]:\\)|(?<=\s\.\.\\))[^":\n]{0,300}?\.(?:pyd?|dll|exe|cu|cc|cpp)\b')
_RELATIVE_WINDOWS_PATH = re.compile(rb'File "[^"\\:\n]{1,80}\\[^":\n]{0,300}?\.p(?:y[xd]?|xd)"')
# A record of a JSON-lines log, or a line of a notebook's output.
_JSON_LINE = re.compile(rb'^(?:\{ ?".*\}| +".*"),?\r?$', re.MULTILINE)
_MESSAGE_KEYS = ("log", "message", "MESSAGE", "msg", "text", "textPayload", "line", "event")
# A field that says something, unlike a level, a time or a host's name: it has three words, or names an error.
_TELLING = re.compile(r"\S\s+\S+\s+\S|(?i:\w_?error|error_|_status_)")
_NO_BREAK_SPACE = "\N{NO-BREAK SPACE}".encode()
# Quotes go because JSON escapes them and editors curl them.
_DROPPED = b"\"'`\\\x7f"
_NOT_ASCII = bytes(range(0x80, 0x100))

_PASSED_OVER = r"[^\x00-\x08\x0e-\x1f!-\x7f]{0,400}"  # White space, and all that is not ASCII.
_REST_OF_WORD = r"(?:[^\W\x00-\x7f]|[\u0300-\u036f]){0,400}"
# Curly quotes, characters of no width, and the frames around a traceback.
_DECORATION = re.compile(r"[\xab\xbb\u2018-\u201f\u200b\ufeff\u2500-\u257f]")

# A table for bytes.translate that turns capitals into small letters, and all but letters and digits into spaces.
_WORDS_ONLY = bytes(ord(char.lower()) if char.isascii() and char.isalnum() else 32 for char in map(chr, range(256)))
_LONGEST_WORD = 400
_WORD = rb"[^ ,;()]{0,%d}" % _LONGEST_WORD
_GAP = rb" .{0,120}?"
_END_OF_WORD = rb"(?![a-z0-9])"
# How far before a match `unless_after` is looked for.
_JUST_BEFORE = 80


@dataclass(frozen=True)
class Candidate:
    """A cause that an error points to. An ambiguous error has several."""

    cause: str
    confidence: Confidence
    # Its place among the candidates, most common first.
    rank: int = 0
    culprit: str | None = None
    fix: str | None = None


@dataclass(frozen=True)
class Hit:
    """A piece of a log that points to a cause."""

    candidate: Candidate
    text: str
    # What is in the last exception, or inferred from it, comes after every other text.
    position: tuple[float, int] = (math.inf, 0)
    # Part of a warning, which a program survives.
    warning: bool = False
    # The text around it, which has the frames and the files.
    before: str = ""
    after: str = ""
    # Further evidence.
    notes: tuple[str, ...] = ()

    @property
    def cause(self) -> str:
        return self.candidate.cause

    @property
    def is_decisive(self) -> bool:
        """Whether it decides the cause, and does not only make it a candidate."""
        return self.candidate.confidence != Confidence.POSSIBLE


def hits_in_text(text: str) -> list[Hit]:
    """Return the hits in a text that is already in memory."""
    search = SignatureSearch()
    for at in range(0, len(text), BLOCK):
        search.feed(text[at : at + BLOCK])
    return search.finish()


class _TextWindow(NamedTuple):
    """A piece of cleaned text, with a margin of what comes before and after it."""

    before: bytes
    body: bytes
    after: bytes


class SignatureSearch:
    """Finds the first match of each signature in an error, or else in a warning.

    Call `feed` with each piece of the text, then `finish` once for the hits.
    """

    def __init__(self, observer: Callable[[bytes, bytes], None] | None = None) -> None:
        """`observer` is given each part of the text in turn, cleaned and in ASCII, with the start of the next."""
        self._observer = observer
        self._wanted = list(signatures())
        self._vocabulary = frozenset(word for signature in self._wanted for word in signature.phrase.words)
        self._found: dict[Phrase, list[Hit]] = {}
        self._uncleaned = bytearray()
        self._before = self._unsearched = b""
        self._windows_seen = 0

    def feed(self, piece: str) -> None:
        # Pipes and decompressors give small pieces, which are gathered because each window has a fixed cost.
        self._uncleaned += piece.encode(errors="ignore")
        if len(self._uncleaned) < BLOCK:
            return
        # An escape sequence may be cut at the end, and none contains a space.
        cut = self._uncleaned.rfind(b" ", -_MARGIN) + 1 or len(self._uncleaned)
        self._unsearched += clean(bytes(self._uncleaned[:cut]))
        del self._uncleaned[:cut]
        if len(self._unsearched) > 2 * _MARGIN:
            body, self._unsearched = self._unsearched[:-_MARGIN], self._unsearched[-_MARGIN:]
            self._search(_TextWindow(self._before, body, self._unsearched))
            self._before = body[-_MARGIN:]

    def finish(self) -> list[Hit]:
        self._search(_TextWindow(self._before, self._unsearched + clean(bytes(self._uncleaned)), b""))
        hits = []
        for signature in signatures():
            hits += self._found.get(signature.phrase, [])
        return hits

    def _search(self, window: _TextWindow) -> None:
        self._windows_seen += 1
        if self._observer:
            self._observer(ascii_only(window.body), ascii_only(window.after))
        written = b"".join(window)
        plain = ascii_only(written)
        possible = _worth_searching(self._wanted, self._vocabulary, plain)
        if not possible:
            return
        text = _single_spaced(plain)
        lower = text.lower()
        # Generous by a few bytes either way: a match seen twice does no harm.
        first = max(len(_single_spaced(ascii_only(window.before))) - 8, 0)
        last = len(text) - len(_single_spaced(ascii_only(window.after))) + 8
        for signature in possible:
            phrase = signature.phrase
            for start, end in phrase.find(lower, first, last):
                warning = _in_a_warning(lower, start)
                if not warning or phrase not in self._found:
                    quote = _as_written(text[start:end].decode(), written)
                    position = (self._windows_seen, start)
                    before = text[max(start - _BEFORE, 0) : start].decode()
                    after = text[end : end + _AFTER].decode()
                    self._found[phrase] = [
                        Hit(candidate, quote, position, warning or signature.survivable, before, after)
                        for candidate in signature.candidates
                    ]
                if not warning or signature.survivable:
                    self._wanted.remove(signature)
                    break


class Phrase:
    """One error text of the catalogue. A match is ignored if it contains one of `unless` or follows `unless_after`.

    It is literal text, in any case, spacing and quoting, with two wildcards: `*` is up to 400 characters of one word,
    and ` ... ` is up to 120 characters of anything. Both are bounded, so no phrase can be slow to match.
    """

    def __init__(self, text: str, unless: Sequence[str] = (), unless_after: Sequence[str] = ()) -> None:
        self.text = text
        self._lower = ascii_only(clean(text.encode())).lower()
        self._unless = _any_of(unless)
        self._unless_after = _any_of(unless_after)
        self._longest_literal = max(re.split(rb"\*| \.\.\. ", self._lower), key=len)
        # The whole words that every match contains, and each two that are adjacent. They rule out most of a log.
        self.words: set[bytes] = set()
        self.pairs: set[tuple[bytes, bytes]] = set()
        for literal in re.split(rb"[a-z0-9]*\*[a-z0-9]*| \.\.\. ", self._lower):
            words = literal.translate(_WORDS_ONLY).split()
            self.words.update(words)
            self.pairs.update(zip(words, words[1:]))
        if not self.words or text.startswith(("*", " ")) or text.count("*") + text.count(" ... ") > 2:
            raise ValueError(f"the signature {text!r} needs a literal start, a whole word and two wildcards at most")

    @functools.cached_property
    def _pattern(self) -> re.Pattern[bytes]:
        pieces = [_WORD.join(map(re.escape, part.split(b"*"))) for part in self._lower.split(b" ... ")]
        ending = _END_OF_WORD if self._lower[-1:].isalnum() else b""
        return re.compile(_GAP.join(pieces) + ending)

    def find(self, lower: bytes, first: int, last: int) -> Iterator[tuple[int, int]]:
        """Yield the span of each match that starts between `first` and `last` in cleaned, lower-case text."""
        if self._longest_literal not in lower:
            return
        for match in self._pattern.finditer(lower, first):
            start, end = match.span()
            if start >= last:
                return
            previous = lower[start - 1 : start]
            if previous.isalnum() or previous == b"_":
                continue
            start = _include_library(lower, start)
            if self._unless and self._unless.search(lower, start, end):
                continue
            if self._unless_after and self._unless_after.search(lower, max(start - _JUST_BEFORE, 0), start):
                continue
            yield start, end


class Signature(NamedTuple):
    """A phrase, and the causes that it points to."""

    phrase: Phrase
    candidates: tuple[Candidate, ...]
    # Programs print it and carry on.
    survivable: bool


@functools.lru_cache(maxsize=None)
def signatures() -> tuple[Signature, ...]:
    """Return a signature for each error text of the catalogue, compiled for matching."""
    found = []
    for cause in causes().values():
        for errors in cause.errors:
            candidates = candidates_of(cause.id, errors)
            for text in errors.texts:
                phrase = Phrase(text, errors.unless, errors.unless_after)
                found.append(Signature(phrase, candidates, errors.survivable))
    return tuple(found)


def candidates_of(cause_id: str, errors: ErrorTexts) -> tuple[Candidate, ...]:
    """Return the causes that an [[errors]] table points to. Its culprit and fix belong to the first."""
    candidates = [Candidate(cause_id, errors.confidence, 0, errors.culprit, errors.fix)]
    for rank, other in enumerate(errors.other_candidates, 1):
        candidates.append(Candidate(other, errors.confidence, rank))
    return tuple(candidates)


def clean(data: bytes) -> bytes:
    """Remove colours, escapes, quotes and NULs, and write Windows paths with slashes. Line breaks stay."""
    data = data.replace(b"\0", b"")  # This also leaves the ASCII of UTF-16 that has no byte order mark.
    if b'"' in data:
        data = _JSON_LINE.sub(_message_of, data)
    if b"\x1b" in data:
        data = _COLOUR.sub(b"", data)
    if b"\\" in data:
        for pattern in (_WINDOWS_PATH, _RELATIVE_WINDOWS_PATH):
            data = pattern.sub(lambda path: re.sub(rb"\\+", b"/", path[0]), data)
        data = _CODE_POINT.sub(_unescape, _ESCAPED_COLOUR.sub(b"", data))
        data = data.replace(b"\\n", b"\n").replace(b"\\r", b"\n").replace(b"\\t", b" ")
    return data.replace(_NO_BREAK_SPACE, b" ").translate(None, _DROPPED)


def ascii_only(cleaned: bytes) -> bytes:
    """Remove all that is not ASCII. Error texts are ASCII, but curly quotes and frames may be anywhere in them."""
    return cleaned if cleaned.isascii() else cleaned.translate(None, _NOT_ASCII)


def _include_library(lower: bytes, start: int) -> int:
    """Move the start of a match back over the library that it is about, as in "libx.so: undefined symbol"."""
    if not lower.endswith(b": ", 0, start):
        return start
    floor = max(start - _LONGEST_WORD, 0)
    word_start = max(lower.rfind(b" ", floor, start - 1), lower.rfind(b"(", floor, start), floor - 1) + 1
    return word_start if b".so" in lower[word_start:start] else start


def _any_of(words: Sequence[str]) -> re.Pattern[bytes] | None:
    if not words:
        return None
    return re.compile(b"|".join(re.escape(word.lower().encode()) for word in words))


def _worth_searching(wanted: list[Signature], vocabulary: frozenset[bytes], text: bytes) -> list[Signature]:
    """Return the signatures whose words are all in the text. For most of a log there are none."""
    words = text.translate(_WORDS_ONLY).split()
    present = vocabulary.intersection(words)
    possible = [signature for signature in wanted if signature.phrase.words <= present]
    if len(possible) <= _FEW_SIGNATURES:
        return possible
    wanted_pairs = {pair for signature in possible for pair in signature.phrase.pairs}
    present_pairs = wanted_pairs.intersection(zip(words, words[1:]))
    return [signature for signature in possible if signature.phrase.pairs <= present_pairs]


def _single_spaced(text: bytes) -> bytes:
    return b" ".join(text.split())


def _in_a_warning(lower: bytes, start: int) -> bool:
    """Tell whether "warning" stands shortly before a match, with no error or traceback between them."""
    floor = max(start - _SAME_MESSAGE, 0)
    warned = max(lower.rfind(word, floor, start) for word in (b"warning: ", b"warning ", b"warning]", b"warning["))
    return warned >= 0 and not any(lower.find(word, warned, start) >= 0 for word in (b"error: ", b"traceback"))


def _message_of(line: re.Match[bytes]) -> bytes:
    """Return the text that a line of JSON wraps, or the line itself if it is of another kind."""
    try:
        value = json.loads(line[0].rstrip(b",\r"))
    except (ValueError, RecursionError):
        return line[0]
    if isinstance(value, str):
        return value.encode(errors="ignore")
    texts = [value.pop(key) for key in _MESSAGE_KEYS if isinstance(value.get(key), str)]
    if not texts:
        return line[0]
    for field in value.values():
        for text in field.values() if isinstance(field, dict) else [field]:
            if _TELLING.search(str(text)):
                texts.append(str(text))
    return "\n".join(texts).encode(errors="ignore")


def _unescape(match: re.Match[bytes]) -> bytes:
    return chr(int(match[1], 16)).encode(errors="ignore")


def _as_written(match: str, cleaned: bytes) -> str:
    """Return a match in `ascii_only(cleaned)` with the letters put back that were removed from it."""
    if cleaned.isascii():
        return match
    pattern = _PASSED_OVER.join(re.escape(char) for char in match.replace(" ", "")) + _REST_OF_WORD
    written = re.search(pattern, cleaned.decode(errors="ignore"))
    return " ".join(_DECORATION.sub("", written[0]).split()) if written else match
