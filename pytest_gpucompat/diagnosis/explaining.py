"""Explain a log or a failure's text: decide which of its errors ended the program, and rank their causes.

The last exception is read in these ways, until one of them decides:

1. the catalogue's error texts (`text.matching`);
2. a CUDA error code (`text.wording`);
3. the module, name or parameter that it says is missing (`text.missing_names`);
4. its wording (`text.wording`).

The hits then become findings, most likely first, and `advice` fits their fixes to what the error says.
"""

from __future__ import annotations

import math
import re
from dataclasses import replace
from typing import Sequence

from ..model.causes import cause_named, finding
from ..model.findings import Finding
from ..model.words import Confidence
from .advice import with_advice
from .facts import Facts, with_logged_facts
from .text import wording
from .text.culprits import asker_line, asker_of, culprit_of
from .text.logs import ParsedLog, read_text
from .text.matching import Candidate, Hit, hits_in_text
from .text.missing_names import hits_of_missing_names
from .text.tracebacks import LoggedError
from .watchdog import with_rank_mismatch

_PROGRAM_CAUSES = ("not-environment", "bad-input")
# Programs often survive these: they try an optional import, report the failure and go on.
_IMPORT_CAUSES = (
    "abi-mismatch",
    "corrupt-binary",
    "cpu-only-build",
    "missing-library",
    "numpy-abi",
    "package-mismatch",
    "system-abi",
)
# Whoever pastes no more lines than this has picked them out as the error.
_FEW_LINES = 3
_GPU_ERROR_FIX = (
    "Read the raw error, and repeat it with the command given. CUDA_LAUNCH_BLOCKING=1 and NCCL_DEBUG=INFO often say "
    "more."
)

_MOST_QUOTES = 2
_BUILD_CACHE = re.compile(
    r"torchinductor_|\.triton/|torch_extensions/|\.cache/(?:flashinfer|vllm)|\.cupy/|/triton_cache"
)
# One of torch's own libraries lacks a symbol of torch.
_MIXED_TORCH = re.compile(r"\S*-packages/torch/(?:lib/lib|_C)\S*: undefined symbol: _Z\w*?(?:2at|3c10|5torch)")
_MIXED_TORCH_FIX = (
    "A part of another torch is loaded. Take it off LD_LIBRARY_PATH, or download your torch first, then uninstall "
    "torch until none is left and install the download."
)
_BROKEN_FILE_CAUSES = ("abi-mismatch", "corrupt-binary", "library-shadowed", "missing-library")


def explain_log(log: ParsedLog, facts: Facts | None = None) -> list[Finding]:
    """Return the causes of the errors in a log, guesses included. `facts` overrule what it says of its machine."""
    facts = with_logged_facts(facts or Facts(), log.machine)
    findings = with_rank_mismatch(_explain(log, facts, may_guess=True), log.ranks)
    for found in findings:
        # A log often shows only the first of many imports that another numpy would cure.
        if found.cause == "numpy-abi":
            found.culprit = "numpy"
    return with_advice(findings, log, may_ask=facts.pasted)


def explain_failure_text(text: str, facts: Facts | None = None, printed: str = "") -> list[Finding]:
    """Return the causes of a failed check or test. Its traceback is shown anyway, so guesses are left out.

    What was `printed` can choose among the causes that the text suggests, but is never blamed on its own.
    """
    log = read_text(text)
    if suggested := _causes_of(log.hits):
        agreeing = [hit for hit in hits_in_text(printed) if hit.cause in suggested]
        log = replace(log, hits=[*log.hits, *agreeing])
    findings = with_rank_mismatch(_explain(log, facts or Facts(), may_guess=False), log.ranks)
    return with_advice(findings, log, may_ask=False)


def unexplained(message: str) -> Finding:
    """Return the `unknown` finding for an error. It has advice about the GPU only if the error mentions it."""
    fix = _GPU_ERROR_FIX if wording.mentions_gpu_stack(LoggedError("", message)) else None
    return finding("unknown", None, [message], fix, confidence=Confidence.POSSIBLE)


def _explain(log: ParsedLog, facts: Facts, may_guess: bool) -> list[Finding]:
    all_hits = _allowed(log.hits, facts)
    errors = log.chain or _unmatched_error_lines(log.last_lines, all_hits)
    # `final` is in the exceptions that ended the program, and `earlier` is anywhere else.
    final = _allowed(_hits_in_chain(log), facts)
    in_final = {_identity(hit) for hit in final}
    earlier = [hit for hit in all_hits if _identity(hit) not in in_final]

    if not _any_decisive(final):
        final = _allowed(wording.hits_of_cuda_codes(errors), facts) or final
    if _any_decisive(final):
        support = [replace(hit, warning=True) for hit in earlier if hit.cause in _causes_of(final)]
        return _findings_led_by([*final, *support], earlier, facts)

    missing = _allowed(hits_of_missing_names(errors, log.machine), facts)
    if _any_decisive(missing) or (missing and may_guess and not final):
        return _findings_led_by(missing, earlier, facts)

    worded = [] if final else _allowed(_hits_of_wording(errors, log, may_guess), facts)
    if not log.chain:
        guesses = [_as_guess(hit) for hit in worded] if may_guess else []
        return _rank_findings([*all_hits, *guesses], facts)
    if worded and worded[0].cause in _PROGRAM_CAUSES:
        if _any_decisive(worded) or (may_guess and not _is_plain(log.chain[-1])):
            return _findings_led_by(worded, earlier, facts)
        worded = []
    if final or worded or any(wording.mentions_gpu_stack(error) for error in log.chain):
        return _rank_findings([*final, *worded, *earlier], facts)
    return _explain_unrelated_error(log.chain[-1], earlier, facts, may_guess)


def _hits_in_chain(log: ParsedLog) -> list[Hit]:
    """Return the hits in the exceptions that ended the program. None of them counts as a warning."""
    as_written = {_identity(hit): hit.text for hit in log.hits}
    hits = []
    for hit in hits_in_text("\n".join(error.lead_in + error.message for error in log.chain)):
        # Nothing marks the end of a message, so a warning that only follows it is found in it too.
        if hit.warning and not any(hit.text in error.first_line for error in log.chain):
            continue
        text = as_written.get(_identity(hit), hit.text)
        hits.append(replace(hit, text=text, position=(math.inf, hit.position[1]), warning=False))
    return hits


def _unmatched_error_lines(lines: Sequence[str], hits: Sequence[Hit]) -> list[LoggedError]:
    """Return the lines that read like an error, last first, unless the known texts say more than vague warnings."""
    if _any_decisive(hits) or not all(hit.warning for hit in hits):
        return []
    errors = []
    for error in wording.error_lines(lines):
        if not any(hit.text in error.message for hit in hits):
            errors.append(error)
    return errors


def _hits_of_wording(errors: Sequence[LoggedError], log: ParsedLog, may_guess: bool) -> list[Hit]:
    if not may_guess or not errors:
        return wording.hits_of_wording(errors, least_weight=None)
    last = errors[-1]
    hits = wording.hits_of_wording(errors, _least_weight(last, log))
    if wording.is_everyday(last) and last.raised_by_own_code:
        # A program may refuse its own options in any words, so this is no sure sign against the stack.
        return [hit if hit.cause in _PROGRAM_CAUSES else _as_guess(hit) for hit in hits]
    return hits


def _least_weight(last: LoggedError, log: ParsedLog) -> int:
    """Return what the hints for a guess must add up to. It takes more where there is another explanation."""
    is_own_bug = _is_plain(last) and last.raised_by_own_code
    may_be_healthy = not log.chain and len(log.last_lines) > _FEW_LINES
    if log.hits or is_own_bug or may_be_healthy:
        return wording.STRONG_HINT
    if log.chain and wording.mentions_gpu_stack(last):
        return 1
    return 2


def _is_plain(error: LoggedError) -> bool:
    return wording.is_everyday(error) and wording.hit_of_plain_error(error) is not None


def _explain_unrelated_error(
    error: LoggedError, earlier: Sequence[Hit], facts: Facts, may_guess: bool
) -> list[Finding]:
    """Explain a last exception that says nothing of the stack. An earlier warning is no reason to blame the stack."""
    plain = wording.hit_of_plain_error(error)
    earlier_errors = [hit for hit in earlier if not hit.warning]
    if plain is None or not _allowed([plain], facts) or (earlier and not wording.is_everyday(error)):
        all_survived = all(hit.cause in _IMPORT_CAUSES and hit.is_decisive for hit in earlier_errors)
        return _side_findings(earlier, facts) if all_survived else _rank_findings(earlier, facts)

    own_bug = _side_findings([plain], facts, plain.candidate.confidence) if may_guess else []
    if plain.is_decisive:
        return own_bug + _side_findings([hit for hit in earlier_errors if hit.cause not in _IMPORT_CAUSES], facts)
    if "NoneType" in error.first_line or _any_decisive(earlier_errors):
        return _side_findings([*earlier_errors, *earlier], facts) + own_bug
    return own_bug


def _findings_led_by(leading: Sequence[Hit], earlier: Sequence[Hit], facts: Facts) -> list[Finding]:
    """Rank the leading hits with the earlier errors that may be their root, such as another rank's.

    The errors that the program survived are only mentioned, after those.
    """
    sure = [hit for hit in leading if hit.is_decisive and not hit.warning]
    is_own_bug = bool(sure) and all(hit.cause in _PROGRAM_CAUSES for hit in sure)
    roots = []
    for hit in earlier:
        survived = hit.warning or is_own_bug or hit.cause in _IMPORT_CAUSES
        if hit.is_decisive and not survived:
            roots.append(hit)
    findings = _rank_findings([*leading, *roots], facts)
    named = {found.cause for found in findings}
    return findings + _side_findings([hit for hit in earlier if hit.cause not in named], facts)


def _allowed(hits: Sequence[Hit], facts: Facts) -> list[Hit]:
    """Leave out the hits that blame the project, if none of its code ran."""
    if "built_in_check" not in facts.evidence:
        return list(hits)
    return [hit for hit in hits if "built_in_check" not in cause_named(hit.cause).ruled_out_by]


def _identity(hit: Hit) -> tuple[Candidate, bytes]:
    """Return what is equal for one match, whether it was quoted as written or in ASCII."""
    return hit.candidate, hit.text.encode("ascii", "ignore")


def _causes_of(hits: Sequence[Hit]) -> set[str]:
    return {hit.cause for hit in hits}


def _any_decisive(hits: Sequence[Hit]) -> bool:
    return any(hit.is_decisive for hit in hits)


def _as_guess(hit: Hit) -> Hit:
    return replace(hit, candidate=replace(hit.candidate, confidence=Confidence.POSSIBLE))


def _rank_findings(hits: Sequence[Hit], facts: Facts) -> list[Finding]:
    """Weigh the hits against each other, and return their findings, most likely first.

    Decisive errors come before vague ones, and those before warnings. Facts about the machine choose among the vague.
    """
    hits = _in_order_of_confidence(hits)
    decisive, vague = _decisive_and_vague([hit for hit in hits if not hit.warning])
    warnings, vague_warnings = _decisive_and_vague([hit for hit in hits if hit.warning])
    if any(_is_confirmed(hit, facts) for hit in vague):
        # A part of cuDNN that "is missing" is not the cause if a stray cuDNN asked for it.
        decisive = [
            hit for hit in decisive if hit.candidate.confidence == Confidence.CERTAIN or not _is_ruled_out(hit, facts)
        ]

    if decisive:  # A vague error beside a decisive one is most often its consequence.
        causes = {hit.cause for hit in decisive}
        agreeing = [hit for hit in warnings if hit.cause in causes]
        unrelated = [hit for hit in warnings if hit.cause not in causes]
        return _findings([*decisive, *agreeing], facts) + _findings(unrelated, facts, Confidence.POSSIBLE)
    if vague:  # A warning can choose among the candidates, though it did not stop the program.
        causes = {hit.cause for hit in vague}
        agreeing = [hit for hit in warnings if hit.cause in causes]
        if agreeing:
            return _findings(agreeing, facts, Confidence.LIKELY)
        return _choose_by_facts(vague, facts) + _findings(warnings, facts, Confidence.POSSIBLE)
    return _findings(warnings, facts, Confidence.LIKELY) or _choose_by_facts(vague_warnings, facts)


def _side_findings(hits: Sequence[Hit], facts: Facts, confidence: Confidence = Confidence.POSSIBLE) -> list[Finding]:
    """Return findings that are only mentioned, and not weighed against each other. Vague texts are left out."""
    decisive, _ = _decisive_and_vague(hits)
    return _findings([hit for hit in _in_order_of_confidence(hits) if hit.notes or hit in decisive], facts, confidence)


def _in_order_of_confidence(hits: Sequence[Hit]) -> list[Hit]:
    def order(hit: Hit) -> tuple[int, tuple[float, int], int]:
        return list(Confidence).index(hit.candidate.confidence), hit.position, hit.candidate.rank

    return sorted(map(_adjust_for_file, hits), key=order)


def _adjust_for_file(hit: Hit) -> Hit:
    """Change the cause if the file that would not load is one of torch's own, or lies in a build cache."""
    if hit.cause == "abi-mismatch" and _MIXED_TORCH.match(hit.text):
        return replace(hit, candidate=replace(hit.candidate, cause="library-shadowed", fix=_MIXED_TORCH_FIX))
    if hit.cause in _BROKEN_FILE_CAUSES and _BUILD_CACHE.search(hit.text):
        return replace(hit, candidate=replace(hit.candidate, cause="stale-build", fix=None), before="", after="")
    return hit


def _decisive_and_vague(hits: Sequence[Hit]) -> tuple[list[Hit], list[Hit]]:
    """Return the hits that decide a cause, and those that only make it a candidate."""
    return [hit for hit in hits if hit.is_decisive], [hit for hit in hits if not hit.is_decisive]


def _is_confirmed(hit: Hit, facts: Facts) -> bool:
    return any(name in facts.evidence for name in cause_named(hit.cause).confirmed_by)


def _is_ruled_out(hit: Hit, facts: Facts) -> bool:
    return any(name in facts.evidence for name in cause_named(hit.cause).ruled_out_by)


def _choose_by_facts(vague: Sequence[Hit], facts: Facts) -> list[Finding]:
    """Return the candidates that a fact confirms, or else all that none rules out, each with a way to tell."""
    remaining = [hit for hit in vague if not _is_ruled_out(hit, facts)]
    confirmed = [hit for hit in remaining if _is_confirmed(hit, facts)]
    # Pasted facts may be from another time, so they are not enough to clear the program.
    in_doubt = facts.pasted and any(hit.cause == "not-environment" for hit in remaining)
    if confirmed and not in_doubt:
        return _findings(confirmed, facts, Confidence.LIKELY)
    findings = _findings([*confirmed, *remaining], facts)
    for found in findings:
        if test := cause_named(found.cause).test:
            found.evidence.append(f"to tell: {test}")
    return findings


def _findings(hits: Sequence[Hit], facts: Facts, confidence: Confidence | None = None) -> list[Finding]:
    """Return one finding for each cause. It is as sure as its first hit, unless `confidence` is given."""
    by_cause: dict[str, list[Hit]] = {}
    for hit in hits:
        by_cause.setdefault(hit.cause, []).append(hit)
    return [_finding(same_cause, facts, confidence) for same_cause in by_cause.values()]


def _finding(hits: Sequence[Hit], facts: Facts, confidence: Confidence | None) -> Finding:
    first = hits[0]
    quotes = _quotes(hits)
    evidence = [f'the error says "{quote}"' for quote in quotes]
    evidence += first.notes
    if asker := asker_of(first):
        evidence.append(asker_line(asker))
    culprit = next(filter(None, map(culprit_of, hits)), None)
    for name in cause_named(first.cause).confirmed_by:
        evidence += facts.evidence.get(name, [])[:3]
        culprit = facts.culprits.get(name) or culprit

    if first.cause == "arch-unsupported" and "kernel image" in quotes[0]:
        if facts.torch_kernel_ran:
            evidence.append("a plain torch kernel runs, so the code at fault is another library's")
            if culprit == "torch":
                culprit = None
        elif facts.torch_kernel_ran is not None:
            evidence.append("a plain torch kernel fails too")
            culprit = "torch"
    confidence = confidence or first.candidate.confidence
    return finding(first.cause, culprit, evidence, first.candidate.fix, confidence=confidence)


def _quotes(hits: Sequence[Hit]) -> list[str]:
    """Return the first few matched texts, without those that are part of a longer one."""
    texts = list(dict.fromkeys(hit.text for hit in hits))
    quotes = []
    for text in texts:
        if not any(text != other and text in other for other in texts):
            quotes.append(text)
    return quotes[:_MOST_QUOTES]
