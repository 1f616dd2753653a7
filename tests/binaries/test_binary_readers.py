import contextlib
import struct
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.packages import OF_ANOTHER_TORCH, TORCH_LIB, ZEROS, Package, needs_nvcc

from pytest_gpucompat.binaries.compatibility import (
    Code,
    containers,
    cuda_that_dropped,
    first_cuda_if_newer,
    parse_targets,
    read_device_code,
)
from pytest_gpucompat.binaries.elf import BadBinary, Elf, exported_function_at


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    source = OF_ANOTHER_TORCH + "\nint puts(const char *); int hello(char *text) { return puts(text); }"
    return Package(tmp_path_factory.mktemp("elf"), "package").library("_C.so", source, "-Wl,-rpath,$ORIGIN/a:/b")


def test_elf_agrees_with_binutils():
    path = TORCH_LIB / "libc10.so"
    listed = subprocess.check_output(["nm", "-D", path]).splitlines()
    symbols = [(line.split()[-2], line.split()[-1].partition(b"@")[0]) for line in listed]
    exported, wanted = Elf(str(path)).symbols
    assert set(wanted) == {name for kind, name in symbols if kind == b"U"}
    assert exported == {name for kind, name in symbols if kind not in b"Uwv" and kind not in b"bdrt"}


def test_elf_dynamic_section(library):
    elf = Elf(str(library))
    assert "libc10.so" in elf.needed and elf.runpath + elf.rpath == ["$ORIGIN/a", "/b"]
    assert ZEROS.encode() in elf.symbols.wanted and {library for library, _ in elf.versions_needed} == {"libc.so.6"}


def test_the_function_at_an_offset(library):
    listed = subprocess.check_output(["nm", "-DS", library], text=True).splitlines()
    start, size = next([int(word, 16) for word in line.split()[:2]] for line in listed if line.endswith(" hello"))
    names = [exported_function_at(str(library), offset) for offset in (0, start, start + size - 1, start + size)]
    assert names == [None, "hello", "hello", None]
    assert exported_function_at(__file__, start) is None


@pytest.mark.slow
@given(st.data())
def test_damaged_elf_is_read_or_refused(library, data):
    content = bytearray(library.read_bytes())
    # The headers and tables lie at the two ends.
    places = st.one_of(st.integers(0, 63), st.integers(0, 1500), st.integers(len(content) - 2000, len(content) - 8))
    for place in data.draw(st.lists(places, max_size=6)):
        value = data.draw(st.sampled_from([b"\xff" * 8, b"\0" * 4, b"\x7f", b"\1", b"\xff\xff"]))
        content[place : place + len(value)] = value
    damaged = library.with_name("damaged.so")
    damaged.write_bytes(content[: data.draw(st.one_of(st.none(), st.integers(0, len(content))))])
    with contextlib.suppress(BadBinary):
        elf = Elf(str(damaged))
        read = [
            *elf.symbols.exported,
            *elf.symbols.wanted,
            *elf.versions_defined,
            *elf.versions_needed,
            *read_device_code(elf),
        ]
        assert len(read) <= len(content)


def container(*entries):
    body = b"".join(
        struct.pack("<H2xIQ8xHHI8xQ16x", 1 if code.isa else 2, 64, 8, *(code.isa or (0, 0))[::-1], number, flags)
        + bytes(8)
        for code in entries
        for number in [code.capability[0] * 10 + code.capability[1]]
        for flags in [{"": 0, "a": 0x100000, "f": 0x200000}[code.suffix]]
    )
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(body)) + body


def read_all(data):
    return list(containers(lambda at, size: data[at : at + size], 0, len(data)))


codes = st.builds(
    Code,
    st.tuples(st.integers(3, 12), st.integers(0, 9)),
    st.sampled_from(["", "a", "f"]),
    st.one_of(st.none(), st.tuples(st.integers(6, 9), st.integers(0, 8))),
)
sections = st.lists(st.frozensets(codes, min_size=1, max_size=3), min_size=1, max_size=4)


@given(sections, st.sampled_from([0, 8, 5000]))
def test_fatbin_round_trip(expected, padding):
    assert read_all(b"".join(container(*entries) + bytes(padding) for entries in expected)) == expected


@given(sections, st.integers(0, 10_000), st.binary(min_size=1, max_size=8))
def test_damaged_fatbin_is_read_or_refused(expected, place, noise):
    data = b"".join(container(*entries) for entries in expected)
    place %= len(data)
    with contextlib.suppress(BadBinary):
        assert len(read_all(data[:place] + noise + data[place + len(noise) :])) <= len(expected)


@pytest.mark.slow
@needs_nvcc
@pytest.mark.parametrize("flags", [(), ("-rdc=true",)], ids=["whole", "relocatable"])
@pytest.mark.any_version
def test_fatbin_of_a_real_build(tmp_path, flags):
    path = Package(tmp_path, "package").device_code("_C.so", "sm_86", "sm_90a", "compute_80", flags=flags)
    assert {str(code) for each in read_device_code(Elf(str(path))) for code in each} >= {
        "sm_86",
        "sm_90a",
        "compute_80",
    }


@pytest.mark.parametrize(
    "code, runs, fails",
    [
        (Code((8, 6)), [(8, 6), (8, 9)], [(8, 0), (8, 7), (9, 0)]),
        (Code((8, 7)), [(8, 7)], [(8, 9)]),
        (Code((7, 0)), [(7, 0), (7, 5)], [(7, 2)]),
        (Code((10, 1)), [(10, 1), (11, 0)], [(10, 3)]),
        (Code((9, 0), "a"), [(9, 0)], [(10, 0)]),
        (Code((10, 0), "a"), [(10, 0)], [(10, 3)]),
        (Code((10, 0), "f"), [(10, 0), (10, 3)], [(12, 0)]),
        (Code((8, 0), "", (8, 4)), [(8, 0), (8, 7), (12, 0)], [(7, 5)]),
        (Code((9, 0), "a", (8, 4)), [(9, 0)], [(10, 0)]),
        (Code((10, 0), "f", (8, 8)), [(10, 3)], [(12, 0)]),
    ],
    ids=str,
)
def test_compatibility_rules(code, runs, fails):
    assert all(map(code.runs_on, runs)) and not any(map(code.runs_on, fails))


def test_only_ptx_depends_on_the_driver():
    assert Code((8, 6)).runs_on((8, 9), "12.2")
    assert [Code((8, 0), "", (8, 7)).runs_on((9, 0), cuda) for cuda in ("12.7", "12.8")] == [False, True]


def test_orin_runs_the_cards_code_from_cuda_13_2():
    assert [Code((8, 0)).runs_on((8, 7), cuda=cuda) for cuda in ("13.0", "13.2")] == [False, True]


def test_cuda_that_dropped_the_gpu():
    pairs = [("7.0", "12.9"), ("7.0", "13.0"), ("6.1", "13.2"), ("7.5", "13.0"), ("3.7", "13.0"), ("7.0", None)]
    assert [cuda_that_dropped(*pair) for pair in pairs] == [None, "13.0", "13.0", None, "12.0", None]


def test_cuda_that_predates_the_gpu():
    assert [first_cuda_if_newer("8.9", cuda) for cuda in ("11.1", "11.8", "12.4", None)] == ["11.8", None, None, None]
    assert [first_cuda_if_newer("10.7", cuda) for cuda in ("13.2", "13.4")] == ["13.4", None]


@pytest.mark.parametrize("text", ["sm_89,sm_120", "8.9 12.0+PTX", "89;120", " SM_89, compute_120a ", "Ada;12.0;8.9"])
def test_target_spellings(text):
    assert parse_targets(text) == ("8.9", "12.0")


@pytest.mark.parametrize("text", ["", "8", "12", "H100", "sm_", "8.9.1"])
def test_bad_targets(text):
    with pytest.raises(ValueError, match="sm_89"):
        parse_targets(text)
