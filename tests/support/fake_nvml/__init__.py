"""Hardware that the test machine lacks: driver.c, under the real bindings.

A GPU is a dict of the fields that driver.c reads. A value is a number, a list of numbers or a text; None answers
NotSupported, and one of `FAULTS` fails. CUDA gives the same answers as NVML, unless a `cuda_` field says otherwise.
"""

import hashlib
import os
from pathlib import Path

from ..stack import cached, compile_library

FAULTS = {"not-loaded": 9, "denied": 4, "timeout": 10, "lost": 15, "mismatch": 18, "unknown": 999}
FAULTS.update(hang="hang", crash="crash")
_SOURCE = Path(__file__).with_name("driver.c").read_text()


def environment(environ, gpus, nvml=True, libcuda=False, **host):
    """The variables to add to `environ`. `cuda_sees` has a GPU's index, or that and a slice's, for each CUDA device."""
    names = [name for name, wanted in (("libnvidia-ml.so.1", nvml), ("libcuda.so.1", libcuda)) if wanted]
    folders = [*map(_folder_with, names), environ.get("LD_LIBRARY_PATH")]
    return {"FAKE_NVML": _describe(gpus, **host), "LD_LIBRARY_PATH": os.pathsep.join(filter(None, folders))}


def uuid(number, kind="GPU"):
    """Devices count from 1: the GPUs first, and then their slices."""
    return f"{kind}-{number:08x}-aaaa-bbbb-cccc-dddddddddddd"


def _folder_with(name):
    digest = hashlib.sha256(_SOURCE.encode()).hexdigest()[:12]
    return str(cached(f"fake-{digest}-{name}", lambda folder: compile_library(folder / name, _SOURCE)))


def _describe(gpus, cuda_sees=None, **host):
    numbers = {index: index + 1 for index in range(len(gpus))}
    owners = {}
    for index, gpu in enumerate(gpus):
        own = owners[numbers[index]] = _device(gpu, uuid(numbers[index]))
        if "slices" in gpu:
            own.update(mig=gpu.get("mig", 1), slices=[])
            for place, part in enumerate(gpu["slices"]):
                number = numbers[index, place] = len(numbers) + 1
                owners[number] = _device({"cuda_sm": gpu["sm"], **part}, uuid(number, "MIG"))
                own["slices"].append(number)
    every = range(len(gpus))
    seen = [numbers[each] for each in (every if cuda_sees is None else cuda_sees)]
    listed = [numbers[index] for index in every]
    owners["host"] = {"driver": "535.104.05", "cuda": 12020, "gpus": listed, "cuda_sees": seen, **host}
    return "".join(
        f"\n{owner}.{field}={_spell(value)}"
        for owner, fields in owners.items()
        for field, value in fields.items()
        if value is not None
    )


def _device(fields, identity):
    same_in_cuda = {f"cuda_{name}": fields[name] for name in ("name", "sm", "mib", "mode") if name in fields}
    defaults = {"uuid": identity, "cuda_uuid": identity[4:].replace("-", ""), "cuda_mode": 0, "cuda_integrated": 0}
    return {**defaults, **same_in_cuda, **fields}


def _spell(value):
    if isinstance(value, (list, tuple)):
        return " ".join(map(str, value))
    return f"!{FAULTS[value]}" if value in FAULTS else value
