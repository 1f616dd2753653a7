import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_gpucompat import ConditionError, DetectionError, Matrix
from pytest_gpucompat.matrix.conditions import gpu_named, met_on_any_gpu, parse_condition, unmet
from pytest_gpucompat.matrix.hardware import Gpu, Hardware
from pytest_gpucompat.matrix.rare_facts import TorchBuild
from pytest_gpucompat.matrix.versions import matches

ADA = Gpu(0, "NVIDIA GeForce RTX 4090", "GPU-a", "8.9", 24564)
T4 = Gpu(1, "Tesla T4", "GPU-b", "7.5", 15360)


def host(*gpus, cuda="12.4", **hardware):
    return Matrix(lambda: Hardware(gpus, "535.104.05", **hardware), lambda: TorchBuild("2.5.1", cuda))


@pytest.fixture
def install(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def install(name, version, module):
        info = tmp_path / f"{name.replace('-', '_')}-{version}.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        (info / "RECORD").write_text(f"{module}/__init__.py,,\n")
        (tmp_path / module).mkdir()
        (tmp_path / module / "__init__.py").write_text("raise SystemExit('never import me')")

    return install


@pytest.mark.parametrize(
    "text",
    [
        *(
            "gpus",
            "gpus==1",
            "gpus<2",
            "sm>=8.0",
            "sm==8",
            "sm>=8,<9",
            " SM >= 8.9 ",
            "sm (>=8.0)",
            "bf16",
            "fp8",
        ),
        *(
            "gpu_memory>=24",
            "GPU-Memory==24",
            "gpu memory>23.5",
            "driver==535.104.05",
            "driver>=535",
            "cuda<=12",
        ),
        *("cuda==12.*", "cuda~=12.1", "python>=3.8", "pytest>=7", "not cudf", "NOT  no-such-library"),
    ],
)
def test_holds(text):
    assert host(ADA).satisfies(text)


@pytest.mark.parametrize(
    "text",
    [
        "gpus>=2",
        "not gpus",
        "sm>8",
        "gpu_memory>24",
        "cuda!=12.4",
        "cudf<99",
        "river",
        "not pytest",
        "not bf16",
    ],
)
def test_does_not_hold(text):
    assert not host(ADA).satisfies(text)


@pytest.mark.parametrize(
    "text, meant",
    [
        ("gpu>=1", "gpus>=1"),
        ("not gpu", "not gpus"),
        ("gpu_memroy>=24", "gpu_memory>=24"),
        ("vram>=24GB", "gpu_memory>=24"),
        ("gpu_memory>=24GiB", "gpu_memory>=24"),
        ("gpu_memory>=24564", "gpu_memory>=24"),
        ("gpu_count>=2", "gpus>=2"),
        ("sm>=80", "sm>=8.0"),
        ("sm>=sm_120", "sm>=12.0"),
        ("sm_89", "sm>=8.9"),
        ("sm=8.0", "sm==8.0"),
        ("compute_capability>=8.0", "sm>=8.0"),
        ("cuda>=118", "cuda>=11.8"),
        ("cuda12", "cuda>=12"),
        ("cudnn>=8902", "cudnn>=8.9"),
        ("cudn>=9", "cudnn>=9"),
        ("dirver>=535", "driver>=535"),
        ("bfloat16", "bf16"),
        ("bf16==true", "bf16"),
        ("pytorch>=2", "torch>=2"),
        ("torch=>2", "torch>=2"),
    ],
)
def test_slip_suggests_the_spelling(text, meant):
    with pytest.raises(ConditionError) as error:
        host().satisfies(text)
    assert f"Did you mean {meant!r}?" in str(error.value)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "not",
        ">=2",
        "gpus>=",
        "gpus>=two",
        "gpus>=1.5",
        "spconv 2.3",
        "gpus>=1 and sm>=8",
        "gpus>=1,sm>=8",
        "not spconv>=2",
        "torch[cuda]",
        "torch; os_name=='posix'",
        "gpu_temperature<90",
        True,
        None,
    ],
)
def test_malformed(text):
    with pytest.raises(ConditionError):
        host().satisfies(text)


@given(st.text("gpusmcda_ -.,<>=!~()*+019not", max_size=14))
def test_any_text_is_an_answer_or_a_condition_error(text):
    matrix = host(ADA)
    try:
        condition = parse_condition(text, matrix)
    except ConditionError:
        return
    assert parse_condition(str(condition), matrix) == condition
    assert matrix.satisfies(text) in (True, False)


@pytest.mark.parametrize(
    "found, comparison, wanted, holds",
    [
        ("2.8.0a0+5228986c39.nv25.06", ">=", "2.8", True),
        ("2.8.0a0+5228986c39.nv25.06", "<", "2.8", False),
        ("2.5.1", "==", "2.5", True),
        ("2.5.1", "<=", "2.5", True),
        ("2.5.1", ">", "2.5", False),
        ("2.10.0", ">", "2.9", True),
        ("2.5", ">=", "2.5.1", False),
        ("2.5.1+cu121", "==", "2.5.1+cu124", False),
    ],
)
def test_versions_compare_as_people_mean(found, comparison, wanted, holds):
    assert matches(found, comparison, wanted) is holds


versions = st.lists(st.integers(0, 12), min_size=1, max_size=4).map(lambda parts: ".".join(map(str, parts)))


@given(versions, versions)
def test_exactly_one_of_less_equal_greater(found, wanted):
    less, equal, greater = (matches(found, comparison, wanted) for comparison in ("<", "==", ">"))
    assert less + equal + greater == 1
    assert matches(found, "<=", wanted) == (less or equal)


def test_requires_needs_every_gpu_and_skipif_one_gpu_with_all_conditions():
    matrix = host(ADA, T4)
    ampere, small = parse_condition("sm>=8.0", matrix), parse_condition("gpu_memory<20", matrix)
    assert unmet([ampere], matrix) == ["needs sm>=8.0, found sm 7.5 on cuda:1 (Tesla T4)"]
    assert met_on_any_gpu([ampere], matrix)
    assert met_on_any_gpu([small, gpu_named("*t4*")], matrix)
    assert not met_on_any_gpu([ampere, small], matrix)


def test_conditions_on_something_absent_are_false():
    matrix = host(cuda=None)
    assert not any(map(matrix.satisfies, ["sm<19", "gpu_memory<999", "cuda<19", "cudnn<99", "nccl!=1", "gpus"]))
    assert matrix.satisfies("not cuda", "not bf16", "gpus==0")


def test_cpu_only_torch_can_use_no_gpu():
    matrix = host(ADA, cuda=None)
    assert unmet([parse_condition("gpus>=1", matrix)], matrix) == [
        "needs gpus>=1, found gpus=0 (torch is a CPU-only build)"
    ]


@pytest.mark.parametrize("text", ["gpus>=1", "not gpus", "sm<8"])
def test_failed_detection_is_not_absence(text):
    with pytest.raises(DetectionError, match="mismatch"):
        host(error="NVML: mismatch").satisfies(text)


def test_cudnn_is_the_wheel_that_torch_requires(install, tmp_path):
    for name, version in (("torch", "2.5.1"), ("nvidia-cudnn-cu11", "8.5.0"), ("nvidia-cudnn-cu12", "9.1.0")):
        install(name, version, f"module_of_{name}")
    with (tmp_path / "torch-2.5.1.dist-info/METADATA").open("a") as file:
        file.write("Requires-Dist: nvidia-cudnn-frontend\nRequires-Dist: nvidia_cudnn_cu12 (==9.1.0)\n")
    assert host().cudnn == "9.1.0"


def test_libraries_by_distribution_or_import_name(install):
    install("spconv-cu126", "9.3.8", "spconv")
    install("nvidia-dali-cuda130", "9.4.0", "dali_files")
    install("opencv-python-headless", "9.1", "cv2")
    install("Minkowski-Engine", "0.5", "MinkowskiEngine")
    install("gpu-toolbox", "1.0", "toolbox")
    assert host().satisfies(
        "spconv>=9.3", "spconv_cu126", "dali>=9", "nvidia.dali", "cv2==9.1", "minkowskiengine", "gpu_toolbox"
    )


def test_a_bare_folder_is_no_library_and_bare_code_has_no_version(tmp_path, monkeypatch):
    (tmp_path / "checkout").mkdir()
    (tmp_path / "inplace.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert host().satisfies("not checkout", "inplace")
    with pytest.raises(DetectionError):
        host().satisfies("inplace>=1")
