"""The printed commands, pasted all at once into a shell, in a real environment. A folder stands for the index."""

import importlib.metadata
import os
import shutil
import subprocess
import venv
import zipfile
from importlib import metadata

import pytest

from pytest_gpucompat.diagnosis.fixes import with_commands
from pytest_gpucompat.diagnosis.fixes.setups import Setup
from pytest_gpucompat.matrix.requirements import normalise
from pytest_gpucompat.model.findings import Finding
from pytest_gpucompat.report.terminal import finding_lines

pytestmark = pytest.mark.slow

# A source tree's build backend, which hands over a wheel that lies beside it.
BACKEND = """
import glob, shutil

def build_wheel(folder, config_settings=None, metadata_directory=None):
    [wheel] = glob.glob("*.whl")
    shutil.copy(wheel, folder)
    return wheel
"""
PYPROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'


def make_wheel(folder, requirement, library, *requires):
    """A wheel whose one file holds the wheel's name and version."""
    name, version = requirement.split("==")
    stem = f"{name.replace('-', '_')}-{version}"
    headers = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    headers += [f"Requires-Dist: {required}" for required in requires]
    files = {
        library: requirement,
        f"{stem}.dist-info/METADATA": "\n".join(headers) + "\n",
        f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    record = f"{stem}.dist-info/RECORD"
    files[record] = "".join(f"{path},,{len(text)}\n" for path, text in files.items()) + f"{record},,\n"
    wheel = folder / f"{stem}-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)
    return wheel


class ScratchEnvironment:
    def __init__(self, folder, installer):
        self.folder, self.installer = folder, installer
        self.prefix, self.index, self.temp = folder / "my env", folder / "index", folder / "temp"
        venv.create(self.prefix, symlinks=True)
        (self.site,) = self.prefix.glob("lib/*/site-packages")
        # Importing pip would switch off the distutils of setuptools, which Inductor needs in this process.
        (self.site / "pip").symlink_to(importlib.metadata.distribution("pip").locate_file("pip"))
        (self.site / "README").touch()  # pip removes a whole folder if it has only the files of one package.
        self.index.mkdir()
        self.temp.mkdir()
        (folder / "uv.toml").write_text(f'no-index = true\nfind-links = ["{self.index}"]\n')

    def add(self, *wheel):
        path = make_wheel(self.folder, *wheel)
        shutil.unpack_archive(path, self.site, "zip")
        info = self.site / path.name.replace("-py3-none-any.whl", ".dist-info")
        (info / "INSTALLER").write_text(self.installer)
        with open(info / "RECORD", "a") as record:
            record.write(f"{info.name}/INSTALLER,,\n{info.name}/direct_url.json,,\n")
        return info

    def distributions(self):
        found = metadata.distributions(path=[str(self.site)])
        return {normalise(distribution.metadata["Name"]): distribution for distribution in found}

    def versions(self):
        return {name: distribution.version for name, distribution in self.distributions().items()}

    def contents(self):
        return self.versions(), {path.name: path.read_text() for path in self.site.glob("*.so")}

    def printed_commands(self, cause, culprit, cuda="12.8"):
        setup = Setup(
            torch=self.versions().get("torch"),
            cuda=cuda,
            cpu_torch=not cuda,
            capabilities=("8.9",),
            driver=570,
            versions=self.versions(),
            distributions=self.distributions(),
            executable=str(self.prefix / "bin/python"),
            prefix=str(self.prefix),
        )
        return printed(Finding(cause, culprit=culprit), setup)

    def paste(self, text):
        environ = {name: value for name, value in os.environ.items() if not name.startswith(("PIP_", "UV_"))}
        environ.update(PIP_CONFIG_FILE=os.devnull, PIP_NO_INDEX="1", PIP_FIND_LINKS=str(self.index))
        environ.update(UV_CONFIG_FILE=str(self.folder / "uv.toml"), TMPDIR=str(self.temp))
        environ["PATH"] = f"{self.prefix}/bin:{environ['PATH']}"
        return subprocess.run(["sh"], input=text, text=True, env=environ, cwd=self.folder).returncode


def printed(finding, setup):
    lines = finding_lines(with_commands([finding], setup)[0])
    return "\n".join(lines[lines.index("  commands:") + 1 :]) + "\n"


@pytest.fixture
def scratch(tmp_path, request):
    return ScratchEnvironment(tmp_path, getattr(request, "param", "pip"))


@pytest.mark.parametrize("scratch", ["pip", "uv"], indirect=True)
@pytest.mark.any_version
def test_torch_is_removed_only_once_all_of_its_replacement_is_here(scratch):
    scratch.add("torch==2.9.1+cpu", "libtorch.so")
    before = scratch.contents()
    commands = scratch.printed_commands("cpu-only-build", "torch", cuda=None)
    make_wheel(scratch.index, "torch==2.9.1", "libtorch.so", "nvidia-nccl-cu12==2.27.5")
    assert scratch.paste(commands) != 0
    assert scratch.contents() == before

    make_wheel(scratch.index, "nvidia-nccl-cu12==2.27.5", "libnccl.so")
    assert scratch.paste(commands) == 0
    assert scratch.versions() == {"torch": "2.9.1", "nvidia-nccl-cu12": "2.27.5"}
    assert list(scratch.temp.rglob("*torch*")) == []


@pytest.mark.parametrize("scratch", ["pip", "uv"], indirect=True)
@pytest.mark.any_version
def test_of_two_owners_of_a_file_one_comes_back_whole(scratch):
    scratch.add("onnxruntime-gpu==1.19.0", "runtime.so")
    scratch.add("onnxruntime==1.20.0", "runtime.so")
    make_wheel(scratch.index, "onnxruntime-gpu==1.19.0", "runtime.so", "not-wanted-now")
    assert scratch.paste(scratch.printed_commands("cpu-only-build", "onnxruntime, onnxruntime-gpu")) == 0
    assert scratch.contents() == ({"onnxruntime-gpu": "1.19.0"}, {"runtime.so": "onnxruntime-gpu==1.19.0"})


@pytest.mark.parametrize(
    ("cause", "culprit"),
    [
        ("library-shadowed", "nvidia-nccl-cu13, nvidia-nccl-cu12"),
        ("abi-mismatch", "nvidia-nccl-cu12"),
        ("cpu-only-build", "spconv"),
    ],
)
@pytest.mark.any_version
def test_with_no_index_nothing_is_lost(scratch, cause, culprit):
    scratch.add("torch==2.9.1", "libtorch.so", "nvidia-nccl-cu12==2.27.5")
    scratch.add("nvidia-nccl-cu12==2.27.5", "libnccl.so")
    scratch.add("nvidia-nccl-cu13==2.30.7", "libnccl.so")
    scratch.add("spconv==2.3.8", "spconv.so")
    before = scratch.contents()
    assert scratch.paste(scratch.printed_commands(cause, culprit)) != 0
    assert scratch.contents() == before


@pytest.mark.parametrize("scratch", ["pip", "uv"], indirect=True)
@pytest.mark.any_version
def test_a_rebuild_refuses_a_source_of_another_version(scratch):
    source = scratch.folder / "source"
    source.mkdir()
    (source / "backend.py").write_text(BACKEND)
    (source / "pyproject.toml").write_text(PYPROJECT)
    info = scratch.add("own-ops==0.18+cu121", "ops.so")
    (info / "direct_url.json").write_text(f'{{"url": "{source.as_uri()}", "dir_info": {{}}}}')
    commands = scratch.printed_commands("abi-mismatch", "own-ops")
    older = make_wheel(source, "own-ops==0.6", "ops.so")
    assert scratch.paste(commands) != 0
    assert scratch.versions() == {"own-ops": "0.18+cu121"}

    older.unlink()
    make_wheel(source, "own-ops==0.18+cu128", "ops.so")
    assert scratch.paste(commands) == 0
    assert scratch.versions() == {"own-ops": "0.18+cu128"}


def test_a_rebuild_for_a_log_with_no_versions_asks_for_the_installed_one(scratch, capfd):
    scratch.add("flash-attn==2.5.8+cu122", "flash.so")
    assert scratch.paste(printed(Finding("abi-mismatch", culprit="flash-attn"), Setup())) != 0
    assert "flash-attn==2.5.8\n" in capfd.readouterr().err
