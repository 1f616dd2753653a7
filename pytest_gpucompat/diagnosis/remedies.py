"""List the changes that are worth trying on a failed job, other with the fix to print if it works."""

from __future__ import annotations

import glob
import json
import os
import re
from dataclasses import dataclass, field, replace
from typing import Collection, Iterator, Mapping, Sequence

from ..model.masking import is_recorded
from ..model.words import Blame
from ..processes.jobs import Backend, EnvironChange, Job, JobResult, Root
from .failures import find_stuck_module

_MOST_OF_A_KIND = 6
_LINEAR_ALGEBRA = re.compile(r"cusolver|magma|getr[fs]|linalg|inverse", re.I)
# Each sends torch or CUDA down a path that few programs take, and is easily left set.
_FOR_DEBUGGING = (
    "TORCH_DISTRIBUTED_DEBUG",
    "TORCH_SHOW_CPP_STACKTRACES",
    "PYTORCH_NO_CUDA_MEMORY_CACHING",
    "CUDA_LAUNCH_BLOCKING",
    "CUDA_FORCE_PTX_JIT",
    "CUDA_DISABLE_PTX_JIT",
)
# pytest and Python set these themselves.
_NOT_FROM_CONFTESTS = ("PYTEST_", "COLUMNS", "LINES", "LC_CTYPE")


@dataclass(frozen=True)
class Remedy:
    """One change to how a job runs."""

    fix: str
    # What its success shows, where that is one cause.
    cause: str | None = None
    culprit: str | None = None
    blame: Blame | None = None
    # None unsets a variable.
    environ: Mapping[str, str | None] = field(default_factory=dict)
    # Python code to run after the imports.
    statement: str | None = None
    preload: tuple[str, ...] | None = None
    # Replaces those of a job's parameters that it has.
    params: Mapping[str, object] = field(default_factory=dict)
    # The libraries, folders or modules that it takes out of play.
    removes: tuple[str, ...] = ()

    def applied_to(self, job: Job) -> Job:
        """Return the job with this change made."""
        startup = job.startup
        environ = {**dict(startup.environ), **self.environ}
        startup = replace(
            startup,
            environ=tuple((name, value) for name, value in sorted(environ.items()) if value is not None),
            statements=(*startup.statements, *filter(None, [self.statement])),
            preload=startup.preload if self.preload is None else self.preload,
        )
        params = {name: self.params.get(name, value) for name, value in json.loads(job.params).items()}
        return replace(job, startup=startup, params=json.dumps(params, sort_keys=True))


@dataclass(frozen=True)
class Suspects:
    """Where the evidence points, before any experiment."""

    causes: Collection[str] = ()
    # Libraries, folders or modules.
    files: Collection[str] = ()

    def priority(self, remedy: Remedy) -> int:
        """Return 2 if the remedy removes a suspect, 1 if it is for a cause that is in question, else 0."""
        removed = set(map(os.path.realpath, remedy.removes))
        for suspect in map(os.path.realpath, self.files):
            if suspect in removed or os.path.dirname(suspect) in removed:
                return 2
        return int(remedy.cause in self.causes)


def remedies_for(job: Job, result: JobResult, original_environ: Mapping[str, str]) -> Iterator[Remedy]:
    """Yield the remedies for a job. Those that remove the cause come before those that work around it.

    `original_environ` is the environment that the run began with.
    """
    environ = dict(job.startup.environ)
    yield from _undo_imports(result.facts.changes)
    yield from _undo_conftests(environ, original_environ)
    yield from _shorten_loader_path(environ)
    preload = job.startup.preload
    if preload and preload[0] != "torch":
        yield Remedy(f"Import torch before {preload[0]}.", preload=("torch", *preload))
    if len(preload) > 1:
        yield Remedy(f"Import in this order: {', '.join(preload[::-1])}.", preload=preload[::-1])
    if result.root == Root.IMPORT:
        return
    if stuck := find_stuck_module(result.facts, preload):
        others = tuple(name for name in preload if name != stuck.preload)
        fix = f"Do not import {stuck.preload} in the process that starts the work."
        yield Remedy(fix, culprit=stuck.module, preload=others, removes=(stuck.file,))
    yield from _choose_other_kernels(job, result)
    yield from _choose_another_transport(job, environ)
    for name in _FOR_DEBUGGING:
        if name in environ:
            yield Remedy(f"Unset {name}, which is meant for debugging.", culprit=name, environ={name: None})


def remedies_for_import(job: Job, result: JobResult, preload: str, culprit: str) -> list[Remedy]:
    """Return the remedies that move or drop the preload at fault. `culprit` is the import at fault within it."""
    others = tuple(name for name in job.startup.preload if name != preload)
    reorderings = [
        Remedy(f"Import {preload} before the other preloads.", preload=(preload, *others)),
        Remedy(f"Import {preload} after the other preloads.", preload=(*others, preload)),
    ]
    remedies = [remedy for remedy in reorderings if remedy.preload != job.startup.preload]
    if result.root != Root.IMPORT:  # Leaving out a module that will not import fixes nothing.
        fix = f"Do not import {preload} in the process that starts the work"
        if culprit != preload:
            fix += f", or keep {culprit} out of its imports"
        remedies.append(Remedy(f"{fix}.", preload=others))
    return remedies


def _choose_other_kernels(job: Job, result: JobResult) -> Iterator[Remedy]:
    text = f"{job.function} {result.message} {result.traceback}"
    if json.loads(job.params).get("benchmark") or (job.startup.preload and re.search("cudnn|engine", text, re.I)):
        statement = "torch.backends.cudnn.benchmark = False"
        yield Remedy(f"Set {statement}.", statement=statement, params={"benchmark": False})
    if job.devices[0] != "cpu" and _LINEAR_ALGEBRA.search(text):
        for library in ("magma", "cusolver"):
            statement = f"torch.backends.cuda.preferred_linalg_library({library!r})"
            yield Remedy(f"Call {statement}.", statement=statement)


def _choose_another_transport(job: Job, environ: Mapping[str, str]) -> Iterator[Remedy]:
    if job.backend == Backend.NCCL:
        for name in ("NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE"):
            if environ.get(name) != "1":
                yield Remedy(f"Set {name}=1, at some cost in speed.", "nccl-transport", environ={name: "1"})
    for name in ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
        if job.backend and environ.get(name, "lo") != "lo":
            fix = f"Unset {name}, or name an interface that works; it is {environ[name]!r}."
            yield Remedy(fix, "nccl-transport", name, environ={name: None})


def _undo_imports(changes: Mapping[str, EnvironChange]) -> Iterator[Remedy]:
    """Yield a remedy for each variable that an import changed."""
    names = [name for name, change in changes.items() if not change.is_torchs_own]
    for name in _gpu_variables_first(names)[:_MOST_OF_A_KIND]:
        before, by = changes[name].before, changes[name].by
        statement = f"os.environ.pop({name!r}, None)" if before is None else f"os.environ[{name!r}] = {before!r}"
        # Any other variable may hold a secret.
        shown = statement if is_recorded(name) or before is None else f"restore {name}"
        fix = f"Undo what importing {by[-1] if by else 'the preloads'} does to {name}, right after the imports: {shown}"
        cause = "library-shadowed" if name.startswith("LD_") else None
        culprit = by[-1].partition(".")[0] if by else None
        yield Remedy(fix, cause, culprit, statement=statement, removes=_added_paths(before, changes[name].after))


def _gpu_variables_first(names: Sequence[str]) -> list[str]:
    return sorted(names, key=lambda name: (not is_recorded(name), name))


def _added_paths(before: str | None, after: str | None) -> tuple[str, ...]:
    """Return the entries that a list of paths has gained."""
    return tuple(set(re.findall(r"[^: ]+", after or "")) - set(re.findall(r"[^: ]+", before or "")))


def _each_then_all(suspects: Sequence[str]) -> Iterator[Sequence[str]]:
    """Yield each suspect alone, and then all together."""
    yield from ([suspect] for suspect in suspects[:_MOST_OF_A_KIND])
    if len(suspects) > 1:
        yield suspects


def _undo_conftests(environ: Mapping[str, str], original_environ: Mapping[str, str]) -> Iterator[Remedy]:
    """Yield remedies for the variables that have changed since the run began."""
    changed = [name for name in {*environ, *original_environ} if environ.get(name) != original_environ.get(name)]
    changed = [name for name in changed if not name.startswith(_NOT_FROM_CONFTESTS)]
    for names in _each_then_all(_gpu_variables_first(changed)):
        listed = ", ".join(names)
        cause = "library-shadowed" if all(name.startswith("LD_") for name in names) else None
        fix = f"Leave {listed} as it was when pytest started: a conftest or test module, or an import, changes it."
        removes: tuple[str, ...] = ()
        for name in names:
            removes += _added_paths(original_environ.get(name), environ.get(name))
        restored = {name: original_environ.get(name) for name in names}
        yield Remedy(fix, cause, listed, Blame.PROJECT, environ=restored, removes=removes)


def _shorten_loader_path(environ: Mapping[str, str]) -> Iterator[Remedy]:
    """Yield remedies that drop an entry of LD_PRELOAD or LD_LIBRARY_PATH."""
    preloaded = re.findall(r"[^: ]+", environ.get("LD_PRELOAD", ""))
    for library in preloaded[:_MOST_OF_A_KIND]:
        rest = " ".join(other for other in preloaded if other != library)
        fix = f"Take {library} out of LD_PRELOAD."
        yield Remedy(fix, None, library, Blame.IMAGE, environ={"LD_PRELOAD": rest or None}, removes=(library,))
    folders = list(filter(None, environ.get("LD_LIBRARY_PATH", "").split(":")))
    with_libraries = []
    for folder in dict.fromkeys(folders):
        if glob.glob(os.path.join(glob.escape(folder), "*.so*")):
            with_libraries.append(folder)
    for dropped in _each_then_all(with_libraries):
        rest = ":".join(folder for folder in folders if folder not in dropped)
        fix = f"Take {' and '.join(dropped)} off LD_LIBRARY_PATH."
        shorter = {"LD_LIBRARY_PATH": rest or None}
        yield Remedy(fix, "library-shadowed", ":".join(dropped), environ=shorter, removes=tuple(dropped))
