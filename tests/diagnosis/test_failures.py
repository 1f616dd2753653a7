"""Diagnosing a failure that is given as plain values, with no job and no child process."""

import pytest

from pytest_gpucompat.diagnosis.failures import ObservedFailure, diagnose_failures
from pytest_gpucompat.matrix.facts import Matrix
from pytest_gpucompat.model.causes import cause_named
from pytest_gpucompat.model.findings import Finding
from pytest_gpucompat.model.words import Confidence, Severity
from pytest_gpucompat.processes.jobs import EnvironChange, ProcessFacts


@pytest.fixture(scope="module")
def matrix():
    return Matrix()


def test_each_failure_gets_its_own_diagnosis(matrix):
    changes = {"LD_LIBRARY_PATH": EnvironChange(None, "/opt/cv2", ("cv2",))}
    declared = Finding("wrong-result", Severity.ERROR, Confidence.CERTAIN, None, "aten.mm", ["off by 3"], None)
    failures = [
        ObservedFailure("RuntimeError: CUDA error: no kernel image is available for execution on the device"),
        ObservedFailure("ModuleNotFoundError: No module named 'absent'", during_import=True),
        ObservedFailure("RuntimeError: oh dear", process=ProcessFacts(changes=changes)),
        ObservedFailure("CUDA out of memory", findings=[declared]),
    ]
    known, missing, unknown, wrong = (diagnosis.findings[0] for diagnosis in diagnose_failures(failures, matrix))
    assert known.cause == "arch-unsupported"
    assert (missing.cause, missing.culprit) == ("missing-package", "absent")
    assert unknown.cause == "unknown"
    assert "import cv2 set LD_LIBRARY_PATH=/opt/cv2" in unknown.evidence
    assert (wrong.cause, wrong.culprit, wrong.fix) == ("wrong-result", "aten.mm", cause_named("wrong-result").fix)
    assert declared.evidence == ["off by 3"]


def test_a_missing_module_keeps_its_advice_and_no_torch_points_to_another_python(matrix):
    failures = [
        ObservedFailure(f"ModuleNotFoundError: No module named '{name}'") for name in ("pkg_resources", "torch")
    ]
    dropped, no_torch = (diagnosis.findings[0] for diagnosis in diagnose_failures(failures, matrix))
    assert "the version to install: setuptools<81" in dropped.evidence and "--python" in no_torch.fix
