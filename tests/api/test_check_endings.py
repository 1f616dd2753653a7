"""What each way of writing and ending a check comes to. One run serves all the tests."""

import pytest
from support.project import Project
from support.reports import validate

CHECKS = """
    import contextlib, functools, multiprocessing, os, sys, threading, time, types, unittest
    from concurrent.futures import ThreadPoolExecutor
    from unittest import mock
    import pytest, torch
    from pytest_gpucompat import CheckFailed, check

    def right(run): run.verify(torch.ones(2), torch.ones(2).double())
    def wrong(run): run.verify(torch.ones(2), torch.ones(2).double() * 2)
    def quietly_wrong(run):
        with contextlib.suppress(Exception): wrong(run)
    def late(run): time.sleep(0.3); wrong(run)
    def fail(*findings, **options): raise CheckFailed("of my own", *findings, **options)
    POOL = ThreadPoolExecutor()

    def wrong_in_fork(run):
        child = multiprocessing.get_context("fork").Process(target=wrong, args=[run])
        child.start(); child.join()

    def fork_returns_first(run):
        if os.fork():
            os.wait(); wrong(run)

    ENDINGS = {
        "caught": quietly_wrong,
        "thread": lambda run: POOL.submit(wrong, run).exception(),
        "unjoined_thread": lambda run: threading.Thread(target=late, args=[run]).start(),
        "unjoined_pool": lambda run: POOL.submit(late, run),
        "skipped_after": lambda run: (quietly_wrong(run), run.skip("never mind")),
        "pytest_skipped_after": lambda run: (quietly_wrong(run), pytest.skip("never mind")),
        "wrong_in_fork": wrong_in_fork,
        "fork_returns_first": fork_returns_first,
        "right_in_thread": lambda run: POOL.submit(right, run).result(),
        "skip": lambda run: pytest.skip("not today"),
        "unittest_skip": lambda run: unittest.TestCase().skipTest("not today"),
        "absent": lambda run: pytest.importorskip("not_installed"),
        "broken": lambda run: pytest.importorskip("installed_but_broken"),
        "fail": lambda run: pytest.fail("on purpose"),
        "xfail": lambda run: pytest.xfail("on purpose"),
        "own_cause": lambda run: fail([types.SimpleNamespace(cause="stale-cache")]),
        "own_dict": lambda run: fail([{"cause": "stale-cache", "blame": "project", "fix": "Run make."}]),
        "odd_fields": lambda run: fail({"cause": 3, "severity": "fatal", "blame": [], "evidence": b"x"}),
        "odd_text": lambda run: fail("just words"),
    }

    @check("end", params={"how": list(ENDINGS)})
    def end(run, how):
        right(run)
        ENDINGS[how](run)

    @check("end_in_rank", distributed=True)
    def end_in_rank(run):
        right(run)
        if run.rank: quietly_wrong(run)
"""
DECORATED = """
    def without_gradients(run):
        assert not torch.is_grad_enabled()
        right(run)

    def plain(function): return lambda run: function(run)

    @check("end_below")
    @torch.no_grad()
    def below(run): without_gradients(run)

    @torch.no_grad()
    @check("end_above")
    def above(run): without_gradients(run)

    assigned = check("end_assigned")(torch.inference_mode()(without_gradients))

    @check("end_plain")
    @plain
    def plainly_wrapped(run): right(run)

    @check("end_patched")
    @mock.patch("time.asctime")
    def patched(run, asctime): right(run)

    @check("end_hidden_generator")
    @plain
    def hidden_generator(run): yield
"""


pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    with Project(tmp_path_factory.mktemp("endings"), CUDA_VISIBLE_DEVICES="") as project:
        project.write("conftest.py", CHECKS + DECORATED)
        project.write("installed_but_broken.py", "import its_dependency")
        return project.checks("-k", "end_ or end-")


@pytest.mark.parametrize(
    "name",
    [
        *(f"end-cpu-{how}" for how in ("caught", "thread", "unjoined_thread", "unjoined_pool")),
        *(f"end-cpu-{how}" for how in ("skipped_after", "pytest_skipped_after", "wrong_in_fork", "fork_returns_first")),
        "end_in_rank-cpu",
    ],
)
def test_a_failed_comparison_is_final(result, name):
    assert name in result.named("failed") and result.finding(name)["cause"] == "wrong-result"


@pytest.mark.parametrize(
    "name, outcome, words",
    [
        ("end-cpu-skip", "skipped", "not today"),
        ("end-cpu-unittest_skip", "skipped", "not today"),
        ("end-cpu-absent", "skipped", "not_installed"),
        ("end-cpu-broken", "failed", "its_dependency"),
        ("end-cpu-fail", "failed", "on purpose"),
        ("end-cpu-xfail", "failed", "on purpose"),
        ("end_hidden_generator-cpu", "failed", "async or a generator"),
    ],
)
def test_other_endings(result, name, outcome, words):
    assert result.rows[name]["outcome"] == outcome and words in result.rows[name]["reason"]


def test_decorators_and_threads_work(result):
    decorated = [f"end_{name}-cpu" for name in ("above", "assigned", "below", "patched", "plain")]
    assert result.named("passed") == ["end-cpu-right_in_thread", *decorated]


def test_findings_of_the_projects_own_reach_a_valid_report(result):
    validate(result.report)
    assert result.code == 1
    assert result.finding("end-cpu-own_cause")["cause"] == "stale-cache"
    own = result.finding("end-cpu-own_dict")
    assert (own["cause"], own["blame"], own["fix"]) == ("stale-cache", "project", "Run make.")
    assert result.finding("end-cpu-odd_text")["evidence"][0] == "just words"
    assert result.rows["end-cpu-odd_fields"]["reason"] == "of my own"
