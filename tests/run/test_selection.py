"""When a library's checks run, and what is said of those that do not."""

from pathlib import Path

import pytest
from support.packages import Package

from pytest_gpucompat import Finding, Matrix, Severity
from pytest_gpucompat.matrix.conditions import parse_condition
from pytest_gpucompat.matrix.hardware import Gpu, Hardware
from pytest_gpucompat.model.words import DeviceKind, Outcome
from pytest_gpucompat.options import OptionError
from pytest_gpucompat.processes.jobs import JobResult, Startup
from pytest_gpucompat.run.baseline import Expectations
from pytest_gpucompat.run.environment import Environment
from pytest_gpucompat.run.libraries import WantedLibraries
from pytest_gpucompat.run.placement import place
from pytest_gpucompat.run.plan import cases_of
from pytest_gpucompat.run.registry import built_in_checks
from pytest_gpucompat.run.runner import CheckRowMaker
from pytest_gpucompat.run.selection import CheckChoice, select
from pytest_gpucompat.run.settings import GivenValue, read_settings

BUILDS = {"mmcv": "mmcv-lite", "onnxruntime": "onnxruntime-gpu", "faiss": "faiss-cpu", "deepspeed": "deepspeed"}


@pytest.fixture
def site(tmp_path, monkeypatch):
    for module, distribution in BUILDS.items():
        Package(tmp_path / "site", module).record(distribution)
    monkeypatch.syspath_prepend(tmp_path / "site")
    return tmp_path / "site"


@pytest.fixture
def matrix(site):
    return Matrix(lambda: Hardware((Gpu(0, "NVIDIA H100", "GPU-0", "9.0", 81559, 80000),)))


def test_any_name_of_a_library_asks_for_its_checks(matrix):
    cases = cases_of(built_in_checks(), DeviceKind.CUDA, matrix)

    def woken(required=(), preloaded=()):
        wanted = WantedLibraries(matrix, cases, [parse_condition(text, matrix) for text in required], preloaded)
        return {case.name for case in cases if case.variant.on_demand and wanted.includes(case)}

    unasked = woken()
    assert "onnxruntime-cuda" in unasked and "faiss-cuda" not in unasked
    for asked in (woken(["mmcv"]), woken(["mmcv-lite>=1"]), woken(preloaded=["mmcv.ops"])):
        assert asked - unasked == {"mmcv-cuda", "import-mmcv"}
    assert woken(["faiss-cpu"]) - unasked == {"faiss-cuda", "import-faiss"}
    assert woken(["not mmcv", "pytorch3d", "gpus>=1"], ["json"]) == unasked


@pytest.mark.parametrize("required, outcome", [([], "skipped"), (["faiss"], "failed"), (["faiss-cpu"], "failed")])
def test_a_cpu_only_build_fails_where_it_is_required(matrix, required, outcome):
    (case,) = [case for case in cases_of(built_in_checks(), DeviceKind.CUDA, matrix) if case.name == "faiss-cuda"]
    (placement,) = place(case, matrix, Startup((), (), "."))
    skip = JobResult(Outcome.SKIPPED, "a CPU-only build", findings=[Finding("cpu-only-build", Severity.WARNING)])
    conditions = [parse_condition(text, matrix) for text in required]
    (row,) = CheckRowMaker(matrix, "host", str, conditions, [], {placement.job: skip}).rows(case, [placement])
    assert (row.outcome, row.findings[0].cause, row.findings[0].is_error) == (outcome, "cpu-only-build", bool(required))


@pytest.fixture
def choose(site, monkeypatch):
    monkeypatch.setattr("pytest_gpucompat.run.environment.detect_hardware", lambda seconds: Hardware())

    def choose(*ids, k="", covered=None, **options):
        options.setdefault("device", "cuda")
        settings = read_settings({name: [GivenValue(text, name, Path())] for name, text in options.items()})
        return select(Environment(settings, "."), CheckChoice(ids, k), Expectations(covered))

    return choose


def names(selection):
    return {case.name for case in selection.chosen}


def test_what_each_selection_chooses(choose):
    on_demand = {"mmcv-cuda", "import-mmcv", "deepspeed-cuda", "pytorch3d-cuda"}
    assert names(choose()) & on_demand == names(choose(k="cuda or speed")) & on_demand == set()
    assert names(choose(level="full")) >= on_demand
    assert names(choose(k="mmcv")) & on_demand == {"mmcv-cuda", "import-mmcv"}
    assert names(choose("import")) & on_demand == names(choose(target="9.0")) & on_demand == {"import-mmcv"}


def test_a_gpu_build_that_ran_unasked_in_the_baseline_is_not_left_out(choose):
    """faiss-cpu has taken the place of faiss-gpu."""
    selection = choose(covered=["gpucompat::faiss-cuda", "gpucompat::mmcv-cuda"])
    assert names(selection) & {"faiss-cuda", "mmcv-cuda", "baseline"} == {"faiss-cuda", "baseline"}


def test_quick_names_what_it_did_not_check(choose):
    assert choose(k="numpy-cpu or mcv", device="cpu").unchecked == ["mmcv"]


def test_no_selection_removes_a_requirement(choose):
    assert names(choose(k="nothing", require="gpus>=2")) == {"require-device-cuda", "require-gpus>=2"}


def test_an_unknown_id_suggests_one(choose):
    with pytest.raises(OptionError, match="Did you mean 'inverse-cpu-float32-batched'"):
        choose("inverse-cuda-float32-batched", device="cpu")
