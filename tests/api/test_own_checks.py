"""The public API for a project's own checks."""

import shlex
import types

import pytest
from support.stack import MATRIX

import pytest_gpucompat
from pytest_gpucompat import Matrix, check
from pytest_gpucompat.api.declaring import checks_in
from pytest_gpucompat.run.plan import cases_of
from pytest_gpucompat.run.registry import built_in_checks

CHECK = """
    from pytest_gpucompat import check

    @check("{name}", params={{"size": [2, 3]}}, requires=["sm>=8.0", "torch"])
    def doubling(run, size):
        open(f"ran-{name}-{{size}}", "w").close()
        values = run.randn(size)
        run.verify(run.put(values) * 2, values * 2)

    @check("{name}_nightly", level="full", requires="no_such_library")
    def nightly(run): pass
"""
WRONG_CHECK = """
    @check("own_wrong")
    def wrong(run):
        values = run.randn(2)
        run.verify(run.put(values) * 2, values * 3)
"""


def test_public_names():
    names = "Blame CheckFailed ConditionError DetectionError Finding KernelResult Matrix Rank Run Severity".split()
    names += "Stack check reference_for verify_operators".split()
    assert [getattr(pytest_gpucompat, name).__name__ for name in pytest_gpucompat.__all__] == names


def test_from_conftests_and_an_entry_point_and_deselected_ones_do_not_run(project):
    project.write("conftest.py", CHECK.format(name="own_root"))
    project.write("deep/er/conftest.py", CHECK.format(name="own_deep") + WRONG_CHECK)
    project.write("deep/er/test_it.py", "def test_it(): pass")
    project.write("shipped.py", CHECK.format(name="own_shipped"))
    project.write("shipped-1.dist-info/METADATA", "Name: shipped\nVersion: 1\n")
    project.write("shipped-1.dist-info/entry_points.txt", "[pytest_gpucompat.checks]\nshipped = shipped\n")
    result = project.checks("-k", "own_ and not cpu-3", "--gpucompat-level=full")
    assert result.named("passed") == ["own_deep-cpu-2", "own_root-cpu-2", "own_shipped-cpu-2"]
    assert len(list(project.folder.glob("ran-*"))) == 3
    assert "no-such-library not installed" in result.rows["own_root_nightly-cpu"]["reason"]
    reproduce = result.rows["own_wrong-cpu"]["reproduce"]
    assert project.pytest(*shlex.split(reproduce)[1:], "--gpucompat-diagnose=0").tally == "1 failed"


def test_a_slow_check_does_not_hold_back_the_others_results(project):
    project.write(
        "conftest.py",
        """
        import os, time
        from pytest_gpucompat import check

        @check("a_slow")
        def slow(run):
            while not os.path.exists("reported"): time.sleep(0.05)
            run.verify(run.put(run.randn(1) * 0 + 1), run.randn(1) * 0 + 1)

        @check("b_fast")
        def fast(run):
            run.verify(run.put(run.randn(1) * 0 + 1), run.randn(1) * 0 + 1)

        def pytest_runtest_logreport(report):
            if "b_fast" in report.nodeid: open("reported", "w").close()
        """,
    )
    assert project.checks("-k", "a_slow or b_fast", "--gpucompat-timeout=20").tally.startswith("2 passed")


def test_a_mistake_found_at_collection_ends_the_run(project):
    project.stub_torch()
    source = '@check("mine")\ndef f(run): pass\n@check("mine")\ndef g(run): pass'
    project.write("conftest.py", f"from pytest_gpucompat import check\n{source}")
    result = project.pytest("--gpucompat")
    assert result.code != 0 and "two checks have the id" in result.out


def test_an_own_check_keeps_an_id_that_a_built_in_one_has_and_both_run(project):
    source = '@check("numpy")\ndef own(run): run.verify(run.put(run.randn(1)), run.randn(1) + 9)'
    project.write("conftest.py", f"from pytest_gpucompat import check\n{source}")
    result = project.checks("--gpucompat-only", "-k", "numpy-cpu")
    assert result.named("failed") == ["numpy-cpu"] and "builtin.numpy-cpu" in result.named("passed")
    assert project.pytest("gpucompat::builtin.numpy-cpu").tally.startswith("1 passed")


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_no_built_in_id_can_break_an_own_check(device):
    built_in = [declared for declared in built_in_checks() if not declared.discover]
    own = []
    for case in cases_of(built_in, device, MATRIX):
        own.append(check(case.check.family, params=[{"id": case.variant.label, "size": 1}])(takes_size))
    cases = cases_of([*built_in, *own], device, MATRIX)
    own_names = {case.name for case in cases if case.check in own}
    assert own_names == {case.name for case in cases_of(own, device, MATRIX)}
    assert {case.name for case in cases} - own_names == {f"builtin.{name}" for name in own_names}
    assert {declared.group for declared in own}.isdisjoint(declared.group for declared in built_in)


def test_a_misspelt_condition_is_refused():
    declared = check("mine", params={"size": [1]}, requires=["gpu>=1"])(takes_size)
    with pytest.raises(ValueError, match="Did you mean 'gpus>=1'"):
        cases_of([declared], "cpu", Matrix())


def test_discovered_parameter_sets_have_ids_without_a_device():
    def sizes(stack):
        return [{"id": f"{stack.device}_{target}", "size": stack.matrix.python} for target in stack.targets]

    matrix = Matrix()
    declared = check("found", audit=True, discover=sizes, requires=["torch"])(takes_size)
    cases = cases_of([declared], "cpu", matrix, ["8.0", "9.0"])
    assert [(case.name, case.kind) for case in cases] == [("found-cpu_8.0", "audit"), ("found-cpu_9.0", "audit")]
    assert (cases[0].variant.params, cases[0].variant.requires) == ({"size": matrix.python}, ("torch",))


def test_discovered_parameters_must_fit_the_function():
    declared = check("found", audit=True, discover=lambda stack: [{"sise": 1}])(takes_size)
    with pytest.raises(ValueError, match="cannot be called"):
        cases_of([declared], "cpu", Matrix())


@pytest.mark.parametrize(
    "source",
    [
        '@pytest.mark.skip\n@check("lost")\ndef f(run): pass',
        '@check("lost")\ndef f(run): pass\n@check("kept")\ndef f(run): pass',
    ],
    ids=["swallowed by a decorator", "name used twice"],
)
def test_a_check_that_would_never_run_is_refused(source):
    module = types.ModuleType("conftest")
    vars(module).update(__file__="conftest.py", check=check, pytest=pytest)
    exec(source, vars(module))
    with pytest.raises(ValueError, match=r"check 'lost' \(conftest.py:\d\) would never run"):
        checks_in([module])


def takes_size(run, size):
    pass


async def coroutine(run):
    pass


def generator(run):
    yield


@pytest.mark.parametrize(
    "declare, words",
    [
        (lambda: check(takes_size), "family name"),
        (lambda: check("a-b"), "family name"),
        (lambda: check("a", level="slow"), "level"),
        (lambda: check("a", devices=["gpu"]), "devices"),
        (lambda: check("a", params={"size": "big"}), "list of values"),
        (lambda: check("a", params={"size": [object()]}), "strings, numbers"),
        (lambda: check("a", params={"sise": [1]})(takes_size), "cannot be called"),
        (lambda: check("a", discover=list), "needs audit=True"),
        (lambda: check("a", discover=list, audit=True, params={"size": [1]}), "takes the place of params"),
        (lambda: check("a", audit=True, distributed=True), "cannot be distributed"),
        (lambda: check("a")(lambda run: None), "module-level"),
        (lambda: check("a")(coroutine), "async or a generator"),
        (lambda: check("a")(generator), "async or a generator"),
    ],
)
def test_mistakes_found_at_declaration(declare, words):
    with pytest.raises(ValueError, match=words):
        declare()
