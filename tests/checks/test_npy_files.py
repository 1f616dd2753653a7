import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_gpucompat import CheckFailed
from pytest_gpucompat.checks.dali_reader import readable_files


def npy(array, **options):
    stream = io.BytesIO()
    np.lib.format.write_array(stream, array, **options)
    return stream.getvalue()


GOOD = npy(np.ones((2, 3), "float32"))


def problems(files):
    with pytest.raises(CheckFailed) as error:
        readable_files(files)
    return error.value.findings[0].evidence


@pytest.mark.parametrize(
    "content, why",
    [
        (GOOD[:-1], "is truncated"),
        (GOOD[:30], "is truncated"),
        (b"", "is truncated"),
        (b"PK\3\4" + bytes(40), ".npz"),
        (b"0.5,0.25,0.125\n", "not an .npy file"),
        (GOOD.replace(b"shape", b"shapo"), "corrupt"),
        (npy(np.ones((2, 3), "float32"), version=(2, 0)), "version 2"),
        (npy(np.ones((2, 3), ">f4")), "big-endian"),
        (npy(np.ones((2, 3), "complex64")), "unsupported dtype"),
        (npy(np.array([[None]])), "unsupported dtype"),
        (npy(np.ones((2, 3), "int16")), "dtype int16 among files of float32"),
        (npy(np.ones(3, "float32")), "rank 1 among files of rank 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_file_is_named_with_its_position(tmp_path, content, why):
    (tmp_path / "good.npy").write_bytes(GOOD)
    (tmp_path / "bad.npy").write_bytes(content)
    (line,) = problems([tmp_path / "good.npy", tmp_path / "bad.npy", tmp_path / "good.npy"])
    assert line.startswith("files[1] = ") and "bad.npy" in line and why in line


@pytest.mark.parametrize(
    "files, why",
    [
        (["0.0"], "a number"),
        ([3], "a value (int)"),
        (["gone.npy"], "does not exist"),
        (["."], "not a regular file"),
        ("one.npy", "must be a list"),
        ([], "empty"),
        (["nul\x00"], "does not exist"),
    ],
)
def test_bad_entries(files, why):
    assert why in problems(files)[0]


def test_a_long_list_of_labels_is_cut_short():
    assert problems(range(1000))[-1] == "and 990 more"


@given(st.integers(0, len(GOOD) - 1), st.integers(0, 255))
def test_a_damaged_byte_is_accepted_or_explained(tmp_path_factory, position, value):
    path = tmp_path_factory.getbasetemp() / "damaged.npy"
    path.write_bytes(GOOD[:position] + bytes([value]) + GOOD[position + 1 :])
    try:
        assert readable_files([path]) == [str(path)]
    except CheckFailed as error:
        assert error.findings[0].cause == "bad-input"
