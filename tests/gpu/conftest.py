import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest
from support.project import Project
from support.stack import MATRIX, compile_library, wheels

_FAULTS = {
    "error": "return 7;",
    "nothing": "return 0;",
    "hang": "for (;;) pause();",
    "crash": "return *(volatile int *)0;",
}


def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker("gpu")
            item.add_marker(pytest.mark.gpucompat_requires("gpus>=1"))


@pytest.fixture
def gpu_lock():
    """Shared, until a test wants the GPU's memory to itself."""
    with open(Path(tempfile.gettempdir(), f"gpucompat_test_gpu_{os.getuid()}.lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        yield lock


@pytest.fixture
def leave_free(gpu_lock, project):
    """Fill the first GPU from another process, but for so many MiB."""
    fcntl.flock(gpu_lock, fcntl.LOCK_EX)
    project.environ["CUDA_VISIBLE_DEVICES"] = MATRIX.gpus[0].uuid
    script = (
        "import sys, torch\nheld = []\nfor line in sys.stdin:\n"
        "    held.append(torch.empty(torch.cuda.mem_get_info()[0] - (int(line) << 20), dtype=torch.uint8, device=0))\n"
        "    print(flush=True)"
    )
    environ = {**os.environ, "CUDA_VISIBLE_DEVICES": MATRIX.gpus[0].uuid}
    with subprocess.Popen([sys.executable, "-c", script], stdin=-1, stdout=-1, text=True, env=environ) as holder:

        def leave_free(mib):
            print(mib, file=holder.stdin, flush=True)
            assert holder.stdout.readline()

        yield leave_free


@pytest.fixture
def project(tmp_path, gpu_lock):
    with Project(tmp_path, PYTEST_ADDOPTS="--gpucompat-device=cuda") as project:
        yield project


@pytest.fixture
def inject(project):
    """Replace functions of the CUDA libraries, through LD_PRELOAD."""

    def inject(**faults):
        functions = [f"int {name}() {{ {_FAULTS[fault]} }}" for name, fault in faults.items()]
        library = compile_library(project.folder / "libfault.so", "\n".join(["#include <unistd.h>", *functions]))
        project.environ["LD_PRELOAD"] = str(library)

    return inject


@pytest.fixture
def cv2_beside_an_old_cudnn(project):
    """The real cv2 puts ../../lib64 on LD_LIBRARY_PATH. Returns that folder, which holds cuDNN 9.12."""
    if not MATRIX.satisfies("cv2", "cudnn>9.12", "cudnn<10"):
        pytest.skip("needs cv2, and a cuDNN 9 newer than the one that is to shadow it")
    installed = Path(find_spec("cv2").origin).parent
    site, lib64 = project.folder / "image/site", project.folder / "image/lib64"
    shutil.copytree(installed, site / "cv2")
    for libraries in installed.parent.glob("opencv*.libs"):
        (site / libraries.name).symlink_to(libraries)
    lib64.mkdir()
    old = wheels("old-cudnn", f"nvidia-cudnn-cu{MATRIX.cuda.split('.')[0]}==9.12.0.46")
    for name in ("libcudnn.so.9", "libcudnn_graph.so.9"):
        shutil.copy(next(old.rglob(name)), lib64)
    project.add_path(site)
    return lib64
