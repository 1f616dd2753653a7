"""The policy of the experiments and their remedies, with a function in place of the child processes."""

import json
import math
from types import SimpleNamespace

import pytest
from support.stack import MATRIX

from pytest_gpucompat.diagnosis.experiments import ExperimentRunner, diagnose
from pytest_gpucompat.model.causes import finding
from pytest_gpucompat.model.words import Outcome
from pytest_gpucompat.processes.jobs import Backend, EnvironChange, Failure, Job, JobResult, ProcessFacts, Root, Startup

NO_ENGINE = "RuntimeError: FIND was unable to find an engine to execute this computation"


class ScriptedEngine:
    """Answers each job by `fails(job)`, and keeps the jobs of each round. It is out of time after `rounds`."""

    def __init__(self, fails, rounds=math.inf):
        self.fails = fails
        self.most_rounds = rounds
        self.rounds = []
        self.hangs = SimpleNamespace(seconds_left=math.inf)

    def run(self, jobs, gpus, seconds):
        self.rounds.append(jobs)
        if len(self.rounds) <= self.most_rounds:
            for job in reversed(jobs):  # Results do not arrive in order.
                yield job, JobResult(Outcome.FAILED if self.fails(job) else Outcome.PASSED)

    def retire(self):
        pass


def make_job(preload=(), environ=None, params=None, device="cpu", function="work", backend=None):
    startup = Startup(tuple(sorted((environ or {}).items())), (), "/", tuple(preload))
    params = json.dumps(params or {})
    return Job(startup, "checks", "checks.py", function, params, (device,), "group", backend)


def failed(message="RuntimeError: it broke", failure=Failure.ERROR, **fields):
    return JobResult(Outcome.FAILED, message, failure, **fields)


def diagnose_all(jobs, engine, result=None, original=None):
    failures = dict.fromkeys(jobs, result or failed())
    original = dict(jobs[0].startup.environ) if original is None else original
    diagnoses = diagnose(failures, [], MATRIX, ExperimentRunner(engine, [], 60, original), jobs)
    return [diagnoses[job] for job in jobs]


def first_finding(job, fails, result=None, original=None):
    (diagnosis,) = diagnose_all([job], ScriptedEngine(fails), result, original)
    assert not diagnosis.intermittent
    return diagnosis.findings[0]


def variable(job, name):
    return dict(job.startup.environ).get(name)


def test_a_folder_is_taken_off_the_loaders_path(tmp_path):
    for name in ("bad", "good"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "libscale.so").touch()
    bad, good = str(tmp_path / "bad"), str(tmp_path / "good")
    job = make_job(environ={"LD_LIBRARY_PATH": f"{good}:{bad}"})
    found = first_finding(job, lambda job: variable(job, "LD_LIBRARY_PATH") != good, failed(NO_ENGINE))
    assert (found.cause, found.culprit, found.fix_verified) == ("library-shadowed", bad, True)
    assert found.fix == f"Take {bad} off LD_LIBRARY_PATH."
    assert not any("to tell" in line for line in found.evidence)


@pytest.mark.parametrize(
    ("job", "fails", "fix"),
    [
        (
            make_job(["torch", "app"], {"TORCH_DISTRIBUTED_DEBUG": "INFO"}),
            lambda job: variable(job, "TORCH_DISTRIBUTED_DEBUG"),
            "Unset TORCH_DISTRIBUTED_DEBUG",
        ),
        (
            make_job(environ={"LD_PRELOAD": "/a.so:/b.so"}),
            lambda job: variable(job, "LD_PRELOAD") != "/a.so",
            "Take /b.so out of LD_PRELOAD.",
        ),
        (
            make_job(backend=Backend.NCCL),
            lambda job: variable(job, "NCCL_SHM_DISABLE") != "1",
            "Set NCCL_SHM_DISABLE=1",
        ),
        (
            make_job(environ={"GLOO_SOCKET_IFNAME": "eth9"}, backend=Backend.GLOO),
            lambda job: variable(job, "GLOO_SOCKET_IFNAME"),
            "Unset GLOO_SOCKET_IFNAME",
        ),
        (
            make_job(device="cuda:0", function="inverse"),
            lambda job: "cusolver" not in str(job.startup.statements),
            "Call torch.backends.cuda.preferred_linalg_library('cusolver').",
        ),
        (make_job(["a", "b"]), lambda job: job.startup.preload[-2:] == ("a", "b"), "Import in this order: b, a."),
    ],
    ids=["debugging", "LD_PRELOAD", "transport", "interface", "linear algebra", "order"],
)
def test_the_remedy_that_works_becomes_the_fix(job, fails, fix):
    found = first_finding(job, fails)
    assert found.fix.startswith(fix) and found.fix_verified


def test_a_wrong_result_keeps_its_cause_when_cudnn_benchmark_is_switched_off():
    def fails(job):
        return json.loads(job.params)["benchmark"] or "benchmark = False" not in str(job.startup.statements)

    result = failed(findings=[finding("wrong-result", None, ["off by 3"])])
    found = first_finding(make_job(params={"benchmark": True}), fails, result)
    assert (found.cause, found.fix_verified) == ("wrong-result", True)
    assert found.fix == "Set torch.backends.cudnn.benchmark = False."


def test_torch_is_imported_before_a_preload_that_needs_it():
    message = "ImportError: libc10.so: cannot open shared object file"
    result = failed(message, root=Root.IMPORT, facts=ProcessFacts(failed_import="early"))
    found = first_finding(make_job(["early"]), lambda job: job.startup.preload[:1] == ("early",), result)
    assert (found.culprit, found.fix, found.fix_verified) == ("early", "Import torch before early.", True)


def test_leaving_out_a_module_that_will_not_import_is_no_fix():
    result = failed(root=Root.IMPORT, facts=ProcessFacts(failed_import="broken"))
    found = first_finding(make_job(["broken"]), lambda job: "broken" in job.startup.preload, result)
    assert (found.culprit, found.fix_verified) == ("broken", False)
    assert "no remedy helps" in found.evidence[-1]


@pytest.mark.parametrize("guilty", "abcde")
def test_bisecting_finds_the_preload_and_the_import_within_it(guilty):
    result = failed(facts=ProcessFacts(brought={guilty: ["helper", "patcher", "other", guilty]}))
    found = first_finding(make_job("abcde"), lambda job: {guilty, "patcher"} & set(job.startup.preload), result)
    assert (found.cause, found.culprit, found.fix_verified) == ("unknown", "patcher", True)
    assert found.fix.startswith(f"Do not import {guilty} ")
    assert found.evidence[-1].endswith(f"fails from the import of patcher, which {guilty} imports")


def test_a_remedy_that_the_evidence_points_at_is_verified_in_one_round():
    changes = {"LD_LIBRARY_PATH": EnvironChange(None, "/opt/vision", ("app", "vision"))}
    result = failed(NO_ENGINE, facts=ProcessFacts(changes=changes))
    engine = ScriptedEngine(lambda job: not job.startup.statements)
    jobs = [make_job(["app"], params={"size": size}) for size in (3, 4)]
    for diagnosis in diagnose_all(jobs, engine, result):
        (found,) = diagnosis.findings
        assert (found.cause, found.culprit, found.fix_verified) == ("library-shadowed", "vision", True)
    assert len(engine.rounds) == 1


def test_similar_jobs_each_get_the_remedy_that_works_for_them():
    names = ["CUDA_LAUNCH_BLOCKING", "CUDA_FORCE_PTX_JIT"]
    jobs = [make_job(environ=dict.fromkeys(names, "1"), params={"name": name}) for name in names]
    engine = ScriptedEngine(lambda job: variable(job, json.loads(job.params)["name"]))
    assert [diagnosis.findings[0].culprit for diagnosis in diagnose_all(jobs, engine)] == names


@pytest.mark.parametrize("failures", [0, 1], ids=["at once", "during the search"])
def test_a_failure_that_goes_away_is_intermittent_and_verifies_no_fix(failures):
    engine = ScriptedEngine(lambda job: len(engine.rounds) <= failures)
    (diagnosis,) = diagnose_all([make_job(["flaky"])], engine)
    assert diagnosis.intermittent and not diagnosis.findings[0].fix_verified


def test_a_remedy_is_not_verified_if_the_time_ends_before_it_is_confirmed():
    engine = ScriptedEngine(lambda job: variable(job, "CUDA_LAUNCH_BLOCKING"), rounds=2)
    (diagnosis,) = diagnose_all([make_job(environ={"CUDA_LAUNCH_BLOCKING": "1"})], engine)
    assert not diagnosis.findings[0].fix_verified
    assert "ran out of their 60 s" in diagnosis.findings[0].evidence[-1]


def test_a_job_that_hung_gets_a_shorter_deadline():
    engine = ScriptedEngine(lambda job: True)
    diagnose_all([make_job()], engine, failed(failure=Failure.HANG))
    assert [job.timeout for job in engine.rounds[0]] == [30]
