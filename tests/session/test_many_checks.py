"""The session's own work for each check does not depend on how many there are."""

import pstats
import sys

import pytest

INSTANT_CHECKS = """
    import os
    from pytest_gpucompat import check
    from pytest_gpucompat.model.reports import Row
    from pytest_gpucompat.run.runner import CheckRunner

    @check("many", params={"n": list(range(int(os.environ["COUNT"])))})
    def many(run, n): pass

    def finish_backwards(self, cases):
        for case in reversed(cases):
            yield case, [Row(case.id, self.host, "cpu", "passed")]
    CheckRunner.run = finish_backwards
"""


@pytest.mark.any_version
def test_calls_grow_as_the_checks_do_and_results_show_as_they_arrive(project):
    project.stub_torch()
    project.write("conftest.py", INSTANT_CHECKS)
    calls = []
    for count in (200, 800):
        command = [sys.executable, "-m", "cProfile", "-o", "profile", "-m", "pytest", "gpucompat::many", "-v"]
        result = project.run(*command, COUNT=str(count))
        shown = [line.split()[0] for line in result.out.splitlines() if " PASSED" in line]
        assert shown == [f"gpucompat::many-cpu-{n}" for n in reversed(range(count))]
        functions = pstats.Stats(str(project.folder / "profile")).stats.values()
        calls.append(
            sum(
                counts[0]
                for *_, callers in functions
                for (file, _, _), counts in callers.items()
                if "pytest_gpucompat/session/" in file or "pytest_gpucompat/run/" in file
            )
        )
    assert 0 < calls[1] < 4.5 * calls[0]
