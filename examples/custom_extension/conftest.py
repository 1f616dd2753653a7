"""Run with: make && pytest --gpucompat --gpucompat-device=cuda -k scaled_add"""

import ctypes
from pathlib import Path

from pytest_gpucompat import Run, check


# The odd size leaves the last block partly empty.
@check("scaled_add", params={"count": [1000, 2**20 + 1]}, requires=["sm>=7.5"], devices=["cuda"])
def scaled_add(run: Run, count: int) -> None:
    launch = ctypes.CDLL(str(Path(__file__).with_name("libscaled_add.so"))).scaled_add
    launch.restype = ctypes.c_char_p

    x, y = run.randn(count), run.randn(count)
    tensors = [run.put(x), run.put(y), run.put(x * 0)]
    pointers = [ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors]
    error = launch(*pointers, ctypes.c_float(2.5), count, tensors[0].device.index)
    if error:
        raise RuntimeError(error.decode())
    run.verify(tensors[2], 2.5 * x + y)
