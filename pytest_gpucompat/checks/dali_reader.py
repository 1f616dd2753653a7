"""Check DALI's numpy reader, through DALIGenericIterator onto the device, and the file list that it is given."""

from __future__ import annotations

import ast
import math
import os
import re
from collections import Counter
from types import ModuleType
from typing import TYPE_CHECKING, Any, Iterable, Sequence

from ..api import Blame, CheckFailed, Finding, Run, check

if TYPE_CHECKING:
    from numpy import ndarray
    from torch import Tensor

_SAMPLES = 4
_MOST_FILES_READ = 256
_NO_GPUDIRECT = ("cufile", "gds ", "gpudirect")

_NPY_MAGIC = b"\x93NUMPY"
_MOST_PROBLEMS_LISTED = 10
_DTYPE_KINDS = {"b": "bool", "i": "int", "u": "uint", "f": "float"}


@check(
    "dali_reader",
    params=[
        {"dtype": "float32"},
        {"dtype": "uint8"},
        {"id": "gpudirect", "dtype": "float32", "gpudirect": True, "devices": "cuda"},
    ],
    requires=["dali"],
)
def dali_reader(
    run: Run,
    dtype: str,
    shape: Sequence[int] = (3, 16, 16),
    files: Sequence[str] | None = None,
    gpudirect: bool = False,
) -> None:
    """Verify that DALI reads .npy files as numpy does. Without `files`, it writes samples of its own."""
    numpy = run.load("numpy")
    plugin = run.load("nvidia.dali.plugin.pytorch")
    if (
        files and len(files) > _MOST_FILES_READ
    ):  # Every header has been checked; reading a whole data set would take hours.
        files = files[:: math.ceil(len(files) / _MOST_FILES_READ)]
    files = files or _write_samples(run, numpy, dtype, shape)
    try:
        # One file to a batch, since the iterator cannot stack different shapes.
        batches = plugin.DALIGenericIterator([_pipeline(run, files, gpudirect)], ["data"], reader_name="reader")
        proofs = [_compare(run, batch[0]["data"][0], numpy.load(file), file) for file, batch in zip(files, batches)]
    except RuntimeError as error:
        if (
            gpudirect
            and not isinstance(error, CheckFailed)
            and any(word in str(error).lower() for word in _NO_GPUDIRECT)
        ):
            run.skip("GPUDirect Storage is not set up", optional=True)
        raise
    if len(proofs) != len(files):
        run.fail(f"the reader gave {len(proofs)} of {len(files)} files")
    if not any(proofs):
        run.fail(
            "every file holds only zeros or NaN, so a match proves nothing",
            cause="bad-input",
            blame=Blame.PROJECT,
            culprit="files",
            fix="Include a file with other values.",
        )


def _pipeline(run: Run, files: Sequence[str], gpudirect: bool) -> Any:
    dali = run.load("nvidia.dali")
    device_id = int(run.device.partition(":")[2]) if run.on_gpu else None
    pipeline = dali.Pipeline(batch_size=1, num_threads=1, device_id=device_id)
    with pipeline:
        data = dali.fn.readers.numpy(device="gpu" if gpudirect else "cpu", files=list(files), name="reader")
        pipeline.set_outputs(data.gpu() if run.on_gpu else data)
    pipeline.build()
    return pipeline


def _write_samples(run: Run, numpy: ModuleType, dtype: str, shape: Sequence[int]) -> list[str]:
    files = [str(run.tmp_path / f"sample {index}.npy") for index in range(_SAMPLES)]
    for file in files:
        numpy.save(file, (run.randn(*shape).abs() * 20 + 1).numpy().astype(dtype))
    return files


def _compare(run: Run, tensor: Tensor, array: ndarray, file: str) -> bool:
    """Fail unless the tensor equals the array. Return whether the file held anything that proves the reader."""
    import torch

    name = os.path.basename(file)
    got = tensor.cpu().numpy()
    if (got.dtype, got.shape) != (array.dtype, array.shape):
        run.fail(f"{name}: read as {got.dtype}{got.shape}, but np.load gives {array.dtype}{array.shape}")
    if got.tobytes() != array.tobytes():
        run.fail(f"{name}: the values differ from np.load's")
    # Real data can have empty masks and NaN holes. The bytes matched, but only the rest counts as proof.
    reference = torch.nan_to_num(torch.from_numpy(array.astype("float64")), 0.0, 0.0, 0.0)
    if not reference.any():
        return False
    run.record(dtype=str(array.dtype))
    run.verify(torch.nan_to_num(tensor.double(), 0.0, 0.0, 0.0), reference, name, precision="exact")
    return True


def readable_files(files: object) -> list[str]:
    """Return the entries of a file list as absolute paths, if DALI's reader would choke on none of them.

    Only the headers are read. Raises CheckFailed, which names each bad entry and says why.
    """
    if isinstance(files, (str, bytes, os.PathLike)) or not isinstance(files, Iterable):
        raise _bad_input([f"files must be a list of paths, not {files!r}"], "files is not a list")
    entries = list(files)
    if not entries:
        raise _bad_input(["files is empty"], "files is empty")
    problems: dict[int, str] = {}
    paths: dict[int, str] = {}
    kinds: dict[int, tuple[str, int]] = {}
    for position, entry in enumerate(entries):
        try:
            paths[position] = _path_of_entry(entry)
            kinds[position] = _dtype_and_rank(paths[position])
        except _Refused as why:
            problems[position] = str(why)
    if kinds:
        dtype, rank = Counter(kinds.values()).most_common(1)[0][0]
        for position, kind in kinds.items():
            if kind[0] != dtype:
                problems[position] = f"has dtype {kind[0]} among files of {dtype}; DALI cannot mix dtypes"
            elif kind[1] != rank:
                problems[position] = f"has rank {kind[1]} among files of rank {rank}; DALI cannot mix ranks"
    if problems:
        lines = [
            f"files[{at}] = {_show_entry(entries[at])} {problems[at]}"
            for at in sorted(problems)[:_MOST_PROBLEMS_LISTED]
        ]
        if len(problems) > _MOST_PROBLEMS_LISTED:
            lines.append(f"and {len(problems) - _MOST_PROBLEMS_LISTED} more")
        raise _bad_input(lines, f"DALI would refuse {len(problems)} of the {len(entries)} entries in files")
    return list(paths.values())


class _Refused(Exception):
    """Why DALI would refuse an entry, worded to follow the entry's name."""


def _bad_input(lines: list[str], headline: str) -> CheckFailed:
    fix = "Give the reader paths to whole .npy files of one dtype and rank; save labels with np.save first."
    finding = Finding("bad-input", blame=Blame.PROJECT, culprit="files", evidence=lines, fix=fix)
    return CheckFailed(headline, [finding])


def _show_entry(entry: object) -> str:
    if isinstance(entry, (str, bytes, os.PathLike)):
        return repr(str(os.fsdecode(entry)))
    return " ".join(str(entry).split())[:60]


def _path_of_entry(entry: object) -> str:
    if not isinstance(entry, (str, bytes, os.PathLike)):
        raise _Refused(f"is a value ({type(entry).__name__}), not a path: labels were passed in place of files?")
    path = str(os.fsdecode(entry))
    if re.fullmatch(r"[-+]?\d+(\.\d*)?(e[-+]?\d+)?", path) and not os.path.exists(path):
        raise _Refused("is a number, not a path: labels were passed in place of files?")
    if not os.path.exists(path):
        if os.path.exists(path.strip()):
            raise _Refused("does not exist, but does without its outer spaces")
        raise _Refused("does not exist")
    if not os.path.isfile(path):
        raise _Refused("is not a regular file")
    return os.path.abspath(path)


def _dtype_and_rank(path: str) -> tuple[str, int]:
    try:
        with open(path, "rb") as stream:
            start = stream.read(10)
            length = int.from_bytes(start[8:], "little")
            header = stream.read(length)
        size = os.path.getsize(path)
    except OSError as error:
        raise _Refused(f"cannot be read: {error.strerror}") from None
    if start.startswith(b"PK"):
        raise _Refused("is an .npz archive; DALI reads only .npy")
    if not _NPY_MAGIC.startswith(start[:6]):
        raise _Refused("is not an .npy file")
    if len(start) == 10 and start[6] != 1:
        raise _Refused(f"has .npy format version {start[6]}; DALI reads only version 1")
    if len(start) < 10 or len(header) < length:
        raise _Refused(f"is truncated: its {size} bytes end inside the header")
    try:
        fields = ast.literal_eval(header.decode("latin-1"))
        description = fields["descr"]
        shape = [int(length) for length in fields["shape"]]
    except (ValueError, SyntaxError, KeyError, TypeError, MemoryError, RecursionError):
        raise _Refused("has a corrupt .npy header") from None
    plain = re.fullmatch(r"([<>|=])([biuf])([1248])", str(description))
    if not plain:
        raise _Refused(f"has the unsupported dtype {description}; DALI reads bool, integers and floats")
    if plain[1] == ">":
        raise _Refused(f"has the unsupported big-endian dtype {description}")
    needed = 10 + length + math.prod(shape) * int(plain[3])
    if size < needed:
        raise _Refused(f"is truncated: {size} bytes of the {needed} that its header promises")
    return _DTYPE_KINDS[plain[2]] + ("" if plain[2] == "b" else str(int(plain[3]) * 8)), len(shape)
