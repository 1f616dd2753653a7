"""Libraries that are meant for a GPU but can be built without one, and how to force each to use CUDA."""

from __future__ import annotations

import re

_FORCE_CUDA = "Rebuild it with FORCE_CUDA=1 and TORCH_CUDA_ARCH_LIST set, using pip's --no-cache-dir"
_WHY = ": a build that sees no GPU, as in docker build, drops CUDA without a word."
GENERAL_FIX = _FORCE_CUDA + _WHY

_FIXES = {
    "torch": "Install a CUDA build of torch, such as PyPI's or a +cuXXX wheel; from source, build with USE_CUDA=1.",
    "spconv": "Uninstall spconv and cumm, then install spconv-cuXXX for your CUDA; "
    "build spconv 1.x with SPCONV_FORCE_BUILD_CUDA=1" + _WHY,
    "torchvision": "Install the torchvision wheel for torch's CUDA version, or build it with FORCE_CUDA=1" + _WHY,
    "torchaudio": "Install the torchaudio wheel for torch's CUDA version, or build it with USE_CUDA=1" + _WHY,
    "mmcv": "Install the mmcv wheel for your torch and CUDA, or build it with MMCV_WITH_OPS=1 FORCE_CUDA=1" + _WHY,
    "minkowskiengine": "Rebuild it with setup.py's --force_cuda option" + _WHY,
    **dict.fromkeys(
        "torchsparse detectron2 pytorch3d kaolin xformers mmdet3d maskrcnn-benchmark torch-scatter torch-sparse "
        "torch-cluster torch-spline-conv pyg-lib".split(),
        GENERAL_FIX,
    ),
}
# Often built in place, with nothing on record.
UNRECORDED = ("torch", "spconv", "torchsparse")
# How an extension that is not listed here tells that its CUDA half was left out.
CPU_BUILD_WORDS = (
    "Not compiled with GPU support",
    "not compiled with GPU support",
    "Not compiled with CUDA support",
    "not compiled with CUDA support",
    "compiled without GPU support",
    "compiled without CUDA support",
)


def cuda_build_fix(name: str) -> str | None:
    return _FIXES.get(re.sub(r"-(cu\d+|full)$", "", name))
