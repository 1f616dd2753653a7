"""Keep secrets out of all that we store or print: find them in a text, and replace them.

Masking twice gives the same as masking once, so it is always safe to mask again. Each search for secrets takes time in
proportion to the text's length.
"""

from __future__ import annotations

import json
import os
import re
from functools import lru_cache
from typing import Any, Iterable, Iterator, Mapping, Tuple
from urllib.parse import quote, quote_plus, unquote

from .findings import Finding
from .reports import Report, Row

# The only environment variables that a report may show. The rest can hold secrets.
_RECORDED = frozenset(
    "CUDA_VISIBLE_DEVICES CUDA_DEVICE_ORDER CUDA_HOME CUDA_PATH CUDA_LAUNCH_BLOCKING CUDA_MODULE_LOADING "
    "CUDA_FORCE_PTX_JIT CUDA_DISABLE_PTX_JIT CUBLAS_WORKSPACE_CONFIG NVIDIA_VISIBLE_DEVICES "
    "NVIDIA_DRIVER_CAPABILITIES NVIDIA_TF32_OVERRIDE TORCH_ALLOW_TF32_CUBLAS_OVERRIDE TORCH_CUDA_ARCH_LIST "
    "PYTORCH_CUDA_ALLOC_CONF PYTORCH_ALLOC_CONF LD_LIBRARY_PATH LD_PRELOAD GLOO_SOCKET_IFNAME "
    "NCCL_SOCKET_IFNAME NCCL_P2P_DISABLE NCCL_P2P_LEVEL NCCL_SHM_DISABLE NCCL_IB_DISABLE NCCL_IB_HCA NCCL_NET "
    "NCCL_NVLS_ENABLE NCCL_CUMEM_ENABLE NCCL_ALGO NCCL_PROTO NCCL_DEBUG".split()
)

# A plain word, which means nothing to a shell, in a URL or in Markdown. A masked command stays a valid one.
MASK = "REDACTED"
_FILL_IN = f"Put your own credentials where the commands say {MASK}."

# Where a secret starts, and where it ends.
_Span = Tuple[int, int]

# A shorter value is more likely a switch or a count, and would be found in ordinary words.
_SHORTEST_VALUE = 6
# How much of a value has to be left after a cut, to be told from ordinary text.
_SHORTEST_PART = 8
_LONGEST_NAME = 80

_SECRET_WORD = re.compile(r".*(?:token|secrets?|passw(?:or)?d|passphrase|apikey|credentials?)")
_SECRET_ENDING = re.compile(
    r"(?:_(?:pass|pwd|pat|auth|auth_config|cookie|webhook|webhook_url|connection_string)"
    r"|(?:api|access|account|private|auth|signing|encryption|license|master)_?key)$"
)
# HF_TOKEN_PATH and PASSWORD_STORE_DIR describe a secret, and hold none.
_DESCRIBING_WORDS = frozenset(
    "file path dir url uri endpoint name id ids type types mode len length size count limit index format provider "
    "helper backend store error exception user username".split()
)
# Tokens of language models, and keys of tables.
_HARMLESS_WORDS = frozenset(
    "eos bos pad unk mask sep cls start end stop next last first special image max min num per "
    "cache public sort primary hash dispatch disable".split()
)
# A switch, a small number, a version, a path, or what stands for a secret in a script or a help text.
_HARMLESS_VALUE = re.compile(
    r"(?i:true|false|none|null|enabled|disabled|required|optional|default)$|\d{1,7}$|\d+\.\d[\w.+]{0,30}$"
    r"|(?:~|\.{0,2})/[a-z_.-]+/|\$\{|\$[A-Z_]+$|\$\(|\{[\w.]*\}|<.*>$|\*+$|%s$"
)

_NAME_AND_SIGN = re.compile(
    r"(?<![\w-])(?=[\w-]{0,60}?(?i:token|secret|pass|pwd|key|auth|credential|cookie|webhook|_pat|_string))"
    r"(?P<name>[\w-]{1,80})(?P<sign>\\?[\"']?\]? ?[=:] ?| )"
)
_VALUE = re.compile(r"""b?\\?(?P<quote>["'])(?P<quoted>[^"'\n]*)|(?P<bare>[^\s"'=,;&(\[)\]\\]+=*)(?P<call>[(\[])?""")
_VARIABLE_IN_CODE = re.compile(r"[a-z]+[._][a-z._]+\d?")

_USER_IN_URL = re.compile(r"""://(?P<user>[^\s/:?#"'<>]*)(?::(?P<password>[^\s/"<>]*))?@(?!sha256:)""")
# What follows the colon is no port. Either the password has a slash, or the text was cut inside it.
_ODD_PASSWORD_IN_URL = re.compile(
    r"""://[\w.%+-]{1,100}:(?!\d{1,5}(?![\w+=])|(?i:port)\b|[$<{%])"""
    r"""(?P<secret>[^\s@"'<>]{1,200}(?=@(?!sha256:))|[^\s@/"'<>]{1,200}(?=\Z|\n\[))"""
)
_SECRET_PATTERNS = [
    _ODD_PASSWORD_IN_URL,
    re.compile(
        r"(?:[?&]|&amp;)(?i:[\w-]{0,40}(?:token|signature|credential|secret|password|api[_-]?key|access[_-]?key(?:id)?)"
        r"""|sig|key|auth|jwt|hmac|pwd|policy|key-pair-id)=(?![{$<])(?P<secret>[^\s&#"'<>)\\]+)"""
    ),
    re.compile(r"hooks\.slack\.com/(?:services|workflows|triggers)/(?P<secret>[\w/-]+)"),
    re.compile(r"conda\.anaconda\.org/t/(?P<secret>[\w-]+)"),
    re.compile(r"""(?i:authorization)\\?["']?[:=] ?b?\\?["']?(?i:bearer|basic|token) (?P<secret>[\w.~+/=-]{4,})"""),
    re.compile(r"Bearer (?=[a-z]{0,20}[A-Z\d_-])(?P<secret>[\w.~+/=-]{12,})"),
    re.compile(r"""wandb[ .]login[ (](?:--relogin |key=)?["']?(?P<secret>[0-9a-f]{8,})"""),
    # A private key, of which a cut may have taken either end.
    re.compile(
        r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY(?: BLOCK)?-----(?:\s|\\[rn])*"
        r"(?P<secret>(?:(?:\s|\\[rn]){0,20}(?:[A-Za-z0-9+/=]{16,}|(?:Proc-Type|DEK-Info): [\w,-]+))+"
        r"(?:(?:\s|\\[rn]){1,20}[A-Za-z0-9+/=]{1,15}(?=\Z|(?:\s|\\[rn]){0,20}(?:-----END|\[)))?)"
    ),
]
_END_OF_KEY = re.compile(r"-----END [A-Z ]{0,20}PRIVATE KEY")
_BASE64_LINES = re.compile(r"[A-Za-z0-9+/=\r\n]*")

_TOKEN = re.compile(
    r"(?:hf_|api_org_|gh[pousr]_|npm_|gsk_|r8_|dapi|[sr]k_live_)(?P<letters>[A-Za-z0-9]{4,})"
    r"|(?:github_pat_|gl(?:pat|dt|rt|ptt|cbt|ft|oas|soat)-|xox[abeprs]-|xapp-|wandb_v1_|nvapi-|dckr_pat_|pypi-AgE"
    r"|sk-(?:ant|proj|svcacct|admin)-|ya29\.|AIza)[\w-]{6,}(?:\.[\w-]+)*"
    r"|sk-(?P<dashed>[\w-]{4,})"
    r"|(?:AKIA|ASIA)(?:[A-Z0-9]{16}|[A-Z0-9]{4,15}\Z)"
    r"|local-[0-9a-f]{40}"
    r"|eyJ[\w-]{12,}(?:\.[\w-]+){0,4}"  # A JSON Web Token
)
# Not the middle of a word, although a colour code or an escape ends in a letter.
_START_OF_WORD = re.compile(r"(?<!\w)|(?<=[\d\[]m)|(?<=\\[nrt])|(?<=%[0-9A-F]{2})")
# What stands after and before a text that we, pytest or a logger shortened.
_CUT_AFTER = re.compile(r"$|\.\.\.|\)| \[", re.MULTILINE)
_CUT_BEFORE = re.compile(r"^|(?<=\.\.\.)", re.MULTILINE)


def masked(text: str) -> str:
    """Return the text with its secrets masked."""
    return _Masker().text(text)


def masked_data(data: object) -> object:
    """Return a copy of JSON data with its secrets masked."""
    return _Masker().data(data)


def mask_rows(rows: Iterable[Row]) -> None:
    """Take the secrets out of these rows."""
    masker = _Masker()
    for row in rows:
        masker.row(row)


def mask_report(report: Report) -> None:
    """Take the secrets out of this report. The names of checks and hosts stay, since runs are matched by them."""
    masker = _Masker()
    for row in report.checks:
        masker.row(row)
    for name, host in report.hosts.items():
        # The libraries are only names and versions, and are most of a large fleet's hosts.
        report.hosts[name] = masker.data({**host, "libraries": {}})
        report.hosts[name]["libraries"] = host.get("libraries", {})
    report.marked_tests = masker.data(report.marked_tests)


def is_recorded(name: str) -> bool:
    """Whether a report may show this variable."""
    return name in _RECORDED


def recorded(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables of `environ` that a report may show."""
    return {name: environ[name] for name in sorted(_RECORDED) if name in environ}


class _Masker:
    """Masks texts, data and rows.

    Make one for each piece of work: it reads the environment's secrets once, and caches every text that it has masked.
    """

    def __init__(self) -> None:
        self._values = _secret_values(tuple(os.environ.items()))
        self._seen: dict[str, str] = {}

    def text(self, text: str) -> str:
        if text not in self._seen:
            self._seen[text] = self._replace_secrets(text)
        return self._seen[text]

    def _replace_secrets(self, text: str) -> str:
        places = list(_places_by_form(text))
        for value in self._values:
            places += _places_of_value(text, value)
        if not places:
            return text
        parts: list[str] = []
        position = 0
        for start, end in sorted(places):
            if start > position or not parts:  # Secrets that overlap become one mask.
                parts += [text[position:start], MASK]
            position = max(position, end)
        return "".join([*parts, text[position:]])

    def data(self, data: Any, name: str = "") -> Any:
        if isinstance(data, str):
            return MASK if name and _is_secret(name, data) else self.text(data)
        if isinstance(data, dict):
            return {self.data(key): self.data(value, str(key)) for key, value in data.items()}
        if isinstance(data, list):
            return [self.data(item) for item in data]
        if isinstance(data, tuple):
            return tuple(self.data(item) for item in data)
        return data

    def row(self, row: Row) -> None:
        row.reason = row.reason and self.text(row.reason)
        row.error = row.error and self.text(row.error)
        row.reproduce = row.reproduce and self.text(row.reproduce)
        if row.details:
            row.details = self.data(row.details)
        for finding in row.findings:
            self._finding(finding)

    def _finding(self, finding: Finding) -> None:
        finding.culprit = finding.culprit and self.text(finding.culprit)
        finding.fix = finding.fix and self.text(finding.fix)
        finding.evidence = self.data(finding.evidence)
        commands = self.data(finding.commands)
        if commands != finding.commands:
            finding.commands = commands
            finding.fix = f"{finding.fix or ''} {_FILL_IN}".lstrip()


@lru_cache(maxsize=4096)  # The rows of a fleet ask the same again and again.
def _is_secret(name: str, value: str) -> bool:
    """Whether a variable, an option or a label of this name holds a secret when it has this value."""
    if len(value) < _SHORTEST_VALUE:
        return False
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    if not words or words[-1] in _DESCRIBING_WORDS - {"url"} or _HARMLESS_VALUE.match(value):
        return False
    if _SECRET_ENDING.search("_".join(words)):
        return True
    if words[-1] == "url":
        return False
    if _HARMLESS_WORDS.intersection(words) and not _looks_random(value, 20):
        return False
    if any(map(_SECRET_WORD.fullmatch, words)):
        return True
    # Many things are called a key, so here the value decides.
    is_key = words[-1] == "key" and name != "key" and not _HARMLESS_WORDS.intersection(words)
    return is_key and _looks_random(value, 16)


def _looks_random(value: str, shortest: int) -> bool:
    return len(value) >= shortest and bool(re.search(r"\d", value) and re.search(r"[A-Za-z]", value))


@lru_cache(maxsize=1)
def _secret_values(variables: tuple[tuple[str, str], ...]) -> list[str]:
    return _secrets_among(dict(variables))


def _secrets_among(environ: Mapping[str, str]) -> list[str]:
    """Return the secrets among these variables, in each spelling that a message may give them."""
    secrets = []
    for name, value in environ.items():
        if _is_secret(name, value.strip()):
            secrets.append(value.strip())
            secrets += [line.strip() for line in value.splitlines() if _looks_random(line, 16)]
        for url in _USER_IN_URL.finditer(value):  # As in PIP_INDEX_URL and HTTPS_PROXY.
            if _is_secret("password", url["password"] or ""):
                secrets += [url["password"], unquote(url["password"])]
    spellings = set(secrets)
    for secret in secrets:
        raw = secret.encode(errors="replace")
        spellings.update([quote(raw, safe=""), quote_plus(raw), repr(secret)[1:-1], json.dumps(secret)[1:-1]])
    return sorted(spellings)


def _places_of_value(text: str, value: str) -> Iterator[_Span]:
    """Yield the spans where a value stands whole, and where a cut has left only its beginning or its end."""
    for start in _occurrences(text, value):
        end = start + len(value)
        inside_a_word = text[start - 1 : start].isalpha() or text[end : end + 1].isalpha()
        if not (value.isalpha() and len(value) < 12 and inside_a_word):
            yield start, end
    if len(value) <= _SHORTEST_PART:
        return
    for start in _occurrences(text, value[:_SHORTEST_PART]):
        end = start + _shared_length(text[start : start + len(value)], value)
        if _CUT_AFTER.match(text, end):
            yield start, end
    for tail in _occurrences(text, value[-_SHORTEST_PART:]):
        end = tail + _SHORTEST_PART
        start = end - _shared_length(text[max(end - len(value), 0) : end][::-1], value[::-1])
        if _CUT_BEFORE.match(text, start):
            yield start, end


def _occurrences(text: str, part: str) -> Iterator[int]:
    start = text.find(part)
    while start >= 0:
        yield start
        start = text.find(part, start + len(part))


def _shared_length(one: str, other: str) -> int:
    for position, (mine, theirs) in enumerate(zip(one, other)):
        if mine != theirs:
            return position
    return min(len(one), len(other))


def _places_by_form(text: str) -> Iterator[_Span]:
    """Yield the spans of the secrets that their form gives away, as in a log from another machine."""
    for pattern in _SECRET_PATTERNS:
        for match in pattern.finditer(text):
            yield match.span("secret")
    yield from _users_in_urls(text)
    yield from _tokens(text)
    yield from _named_values(text)
    yield from _keys_without_their_start(text)


def _users_in_urls(text: str) -> Iterator[_Span]:
    for url in _USER_IN_URL.finditer(text):
        user, password = url["user"], url["password"]
        if password and not password.startswith(("${", "{", "*")):
            yield url.span("password")
        # A token may stand in place of the user's name. Over ssh, it is only ever a name.
        is_web = text.endswith(("http", "https"), 0, url.start())
        stands_alone = not password or password == "x-oauth-basic"
        if is_web and stands_alone and user not in ("", "git") and not user.startswith(("$", "{", "*")):
            yield url.span("user")


def _tokens(text: str) -> Iterator[_Span]:
    for token in _TOKEN.finditer(text):
        if not _START_OF_WORD.match(text, token.start()):
            continue
        # These prefixes also begin ordinary names, such as hf_transfer and sk-learn.
        body = token["letters"] or token["dashed"]
        if body:
            is_long = len(body) >= 24 and "-" not in body
            is_cut = token.end() == len(text) or text.startswith(("\n[", "..."), token.end())
            has_capitals = len(re.findall("[A-Z]", body)) >= 2
            if not (is_long or _looks_random(body, 16) or (is_cut and has_capitals)):
                continue
        yield token.span()


def _named_values(text: str) -> Iterator[_Span]:
    """Find secrets by their names, as in HF_TOKEN=..., --password ... and {"api_key": "..."}."""
    position = 0
    while named := _NAME_AND_SIGN.search(text, position):
        name = named["name"]
        sign = named["sign"]
        position = named.end()
        is_option = name.startswith("--")
        if sign == " " and not is_option:
            continue
        value = _VALUE.match(text, position)
        if not value or value["call"]:
            continue
        part = "quoted" if value["quote"] else "bare"
        if len(value[part]) > _LONGEST_NAME:  # It is read once only, which keeps the time linear.
            position = value.end()
        if not _is_secret(name, value[part]):
            continue
        # Source code and prose have such names too: `token=args.token`, "unexpected token: 'return'".
        is_setting = sign == "=" and (name.isupper() or is_option)
        is_literal = bool(value["quote"]) and name.lower() != "token"
        is_random = _looks_random(value[part], 7) and not _VARIABLE_IN_CODE.fullmatch(value[part])
        if is_setting or is_literal or is_random:
            yield value.span(part)
            position = value.end()


def _keys_without_their_start(text: str) -> Iterator[_Span]:
    """Find the bodies of private keys whose BEGIN line was cut off."""
    position = 0
    for end in _END_OF_KEY.finditer(text):
        before = text[position : end.start()].rstrip()
        lines = _BASE64_LINES.match(before[::-1])
        body = lines.group()[::-1].lstrip() if lines else ""
        if len(body) >= 16:
            yield position + len(before) - len(body), position + len(before)
        position = end.end()
