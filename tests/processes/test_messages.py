"""What crosses the border between processes."""

import pickle

from pytest_gpucompat import CheckFailed
from pytest_gpucompat.model.findings import Finding
from pytest_gpucompat.model.words import Outcome, Severity
from pytest_gpucompat.processes.channel import Channel
from pytest_gpucompat.processes.failures import failure_from
from pytest_gpucompat.processes.jobs import Failure, Job, JobResult, ProcessFacts, Startup
from pytest_gpucompat.processes.messages import Assignment, ImportStarted, WorkerExited


class ForeignText(str):
    """Like torch.__version__."""

    def __str__(self):
        return self


def test_a_message_cut_short_anywhere_spoils_no_other(tmp_path):
    Channel(tmp_path).send(ImportStarted("torch"))
    whole = (tmp_path / "events").read_bytes()
    for length in range(len(whole.rstrip(b"=\n")) - 1):
        (tmp_path / "events").write_bytes(whole[:length])
        channel = Channel(tmp_path)
        channel.send(WorkerExited(3))
        assert (channel.receive(), channel.receive()) == ([WorkerExited(3)], [])


def test_reading_a_result_imports_nothing_of_a_checks():
    text = ForeignText("2.1")
    result = failure_from(CheckFailed(text, [{"cause": text, "evidence": [text]}]))
    result.details = {"version": text, "nested": [{text: Startup((), (), ".")}], "unpicklable": lambda: None}
    result.findings.append(Finding("slow", Severity.WARNING, culprit=text))
    plain = result.plain()
    assert b"ForeignText" not in pickle.dumps(plain).replace(result.traceback.encode(), b"")
    assert plain.findings == result.findings and plain.findings[1].severity is Severity.WARNING
    assert plain.status is Outcome.FAILED and plain.failure is Failure.ERROR
    assert plain.details["nested"][0]["2.1"].startswith("Startup(")


def test_a_result_reaches_other_hosts_whole():
    result = JobResult(Outcome.SKIPPED, "no such thing", seconds=1.5, details={"shape": [2]}, optional=True)
    assert JobResult.from_json(result.to_json()) == result


def test_a_batch_on_disk_holds_no_environment(tmp_path):
    job = Job(Startup((("TOKEN", "hunter2"),), (), "."), "module", "file", "function", "{}", ("cpu",), "")
    Channel(tmp_path).send(Assignment.of([job], head_start=False))
    (stored,) = Assignment.read(Channel(tmp_path)).jobs
    assert (stored.function, stored.startup.environ) == ("function", ())


def test_newer_facts_win_even_when_they_are_zero_or_false():
    older = ProcessFacts(loaded=("libcuda.so",), torch_kernel_ran=True, gpu_free_mib=9000)
    newer = ProcessFacts(torch_kernel_ran=False, gpu_free_mib=0)
    assert older.updated(newer) == ProcessFacts(loaded=("libcuda.so",), torch_kernel_ran=False, gpu_free_mib=0)
