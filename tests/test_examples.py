"""The examples, as far as they go without a GPU, a container engine or a scheduler."""

import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from support.packages import needs_nvcc
from support.stack import needs, wheels

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"
GPU_RECIPES = [
    "github/pre-merge.yml",
    "gitlab/gitlab-ci.yml",
    "tox/tox.ini",
    "slurm/validate.sbatch",
    "nightly/validate.sh",
]


def tool(name):
    if not shutil.which(name) and not os.environ.get("CI"):
        pytest.skip(f"needs {name}")
    return name


def pytest_commands(recipe):
    text = re.sub(r"\\\n|\n(?= +--)", " ", (EXAMPLES / recipe).read_text())
    return [shlex.split(found) for found in re.findall(r"(?<![\w/-])pytest (-.*?)(?: \|\|| \"\$@\"|$)", text, re.M)]


@pytest.mark.parametrize("recipe", GPU_RECIPES)
@pytest.mark.any_version
def test_a_gpu_recipe_is_valid_and_cannot_pass_without_a_gpu(project, recipe):
    commands = pytest_commands(recipe)
    assert commands
    for arguments in commands:
        assert "--gpucompat-device=cuda" in arguments
        launcher = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
        assert "require-device-cuda" in project.pytest(*arguments, "--co", **launcher).out


def test_project_suite(project):
    shutil.copytree(EXAMPLES / "project_suite", project.folder, dirs_exist_ok=True)
    result = project.pytest("--strict-markers")
    assert result.code == 0 and "marked tests: 3 ran, 2 skipped" in result.out


def first_block(page, language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.S)[1]


def test_the_first_example_of_markers_prints_what_the_manual_shows(project):
    project.write("test_model.py", first_block("markers.md", "python"))
    result = project.pytest("--strict-markers")
    up_to_the_version = first_block("markers.md", "text").rpartition(" ")[0]
    assert result.code == 0 and up_to_the_version in result.out


@needs_nvcc
@pytest.mark.any_version
def test_custom_extension_builds_and_registers(project):
    shutil.copytree(EXAMPLES / "custom_extension", project.folder, dirs_exist_ok=True)
    assert project.run("make").code == 0
    assert "scaled_add-cuda-1048577" in project.pytest("--gpucompat", "--gpucompat-device=cuda", "--co").out


@needs("torch>=2.13", "not cuda")
def test_the_dockerfiles_gate_stops_a_cpu_only_torch_and_a_broken_wheel(project):
    (arguments,) = pytest_commands("docker/Dockerfile")
    project.add_path(wheels("torchtext==0.18.0", "torchtext==0.18.0"))
    result = project.checks(*(each.replace("${TARGETS}", "8.0;9.0") for each in arguments))
    assert [result.finding(f"binary-{name}")["cause"] for name in ("torch", "torchtext")] == [
        "cpu-only-build",
        "abi-mismatch",
    ]


@pytest.mark.any_version
def test_nightly_script_over_two_nights(project):
    night = [EXAMPLES / "nightly/validate.sh", "reports", "--gpucompat-device=cpu", "-k", "inverse"]
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    assert project.run(*night, PATH=path).code == 0
    project.write("torch/__init__.py", "import ctypes\nctypes.CDLL('libcudnn.so.99')")
    assert project.run(*night, "--gpucompat-diagnose=0", PATH=path).code == 1
    assert "missing-library" in (project.folder / "reports/report.html").read_text()


@pytest.mark.any_version
def test_workflows_and_scripts_lint(project):
    assert project.run(tool("actionlint"), *EXAMPLES.glob("github/*.yml")).code == 0
    scripts = [EXAMPLES / "nightly/validate.sh", EXAMPLES / "slurm/validate.sbatch", ROOT / ".ci/run"]
    assert project.run(tool("shellcheck"), *scripts).code == 0


@needs("check-jsonschema", "tox")
def test_gitlab_and_tox_files(project):
    schema = ["--builtin-schema", "gitlab-ci", EXAMPLES / "gitlab/gitlab-ci.yml"]
    assert project.run(sys.executable, "-m", "check_jsonschema", *schema).code == 0
    shutil.copy(EXAMPLES / "tox/tox.ini", project.folder)
    assert "torch==2.8.*" in project.run(sys.executable, "-m", "tox", "config", "-e", "torch28", "-k", "deps").out


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
@pytest.mark.any_version
def test_installed_from_a_git_url(project):
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--target=site", f"git+file://{ROOT}"]
    assert project.run(*pip).code == 0
    project.add_path(project.folder / "site")
    project.write(
        "test_it.py", "import pytest_gpucompat\ndef test_inverse(): assert '/site/' in pytest_gpucompat.__file__"
    )
    assert project.checks("-k", "inverse", "--gpucompat-report=report.html").tally.startswith("5 passed")
    assert "out-of-memory" in project.run("site/bin/gpucompat", "explain", "-", input="CUDA out of memory").out


@pytest.mark.any_version
def test_the_main_job_runs_in_a_clone_without_the_test_dependencies(project):
    shutil.copy(ROOT / "pyproject.toml", project.folder)
    shutil.copytree(ROOT / "tests", project.folder / "tests")
    absent = ["hypothesis", "jsonschema", "markdown_it", "PIL", "yaml"]
    project.write("bare.py", f"import sys\nsys.modules.update(dict.fromkeys({absent}))")
    result = project.checks("-p", "bare", "--gpucompat-only", "-k", "inverse")
    assert (result.code, result.report["verdict"]) == (0, "cpu-only")
