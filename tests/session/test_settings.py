"""Options, ini keys and markers, and the commands that are made from them."""

from pathlib import Path

import pytest

from pytest_gpucompat import plugin
from pytest_gpucompat.model.words import DeviceKind, Level
from pytest_gpucompat.session.project_tests.markers import READERS
from pytest_gpucompat.session.state import conftest_folders, settings_of


@pytest.fixture
def settings(tmp_path, monkeypatch):
    """It parses the arguments, and starts no session."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RANK", raising=False)

    def read(*arguments, ini=""):
        (tmp_path / "pytest.ini").write_text(f"[pytest]\n{ini}")
        config = pytest.Config.fromdictargs({}, ["-s", *arguments])
        try:
            return settings_of(config)
        finally:
            config._ensure_unconfigure()

    return read


def test_the_command_line_replaces_a_value_and_adds_to_a_list(settings):
    ini = "gpucompat_device = CUDA\ngpucompat_level = full\ngpucompat_preload = first"
    assert settings(ini=ini).device is DeviceKind.CUDA
    both = settings("--gpucompat-device=auto", "--gpucompat-preload=second,first", ini=ini)
    assert (both.device, both.level, both.preload) == (None, Level.FULL, ("first", "second"))


@pytest.mark.parametrize(
    "arguments, words",
    [
        (["--gpucompat-device=gpu"], "--gpucompat-device: 'gpu' is not one of auto, cuda, cpu"),
        (["--gpucompat-baseline="], "--gpucompat-baseline: the path is empty"),
        (["--gpucompat-burn="], "--gpucompat-burn: '' is not"),
        (["-o", "gpucompat_timeout=soon"], "ini key gpucompat_timeout"),
        (["-o", "gpucompat_xfail=inverse | sm==8.9"], "REASON"),
        (["--gpucompat-join"], "start pytest with torchrun"),
    ],
)
def test_a_bad_value_is_a_usage_error(settings, arguments, words):
    with pytest.raises(pytest.UsageError) as raised:
        settings(*arguments)
    assert words in str(raised.value)


def test_every_marker_has_a_reader():
    assert set(plugin._MARKERS) == set(READERS)


def test_a_command_names_only_the_conftests_that_pytest_would_not_find():
    plugins = ["xdist", "/conftest.py", "/project/conftest.py", "/project/tests/conftest.py", "/other/conftest.py"]
    assert conftest_folders(plugins, Path("/project")) == ["../other", "tests"]
