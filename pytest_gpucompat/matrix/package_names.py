"""How the names of distributions are compared."""

from __future__ import annotations

import re

from packaging.utils import canonicalize_name

_BUILD_SUFFIX = re.compile(r"-(cu|cuda)\d+x?$")


def normalise(name: str) -> str:
    return canonicalize_name(name)


def without_build(name: str) -> str:
    """The normalised name without the CUDA that it was built for: spconv-cu126 is spconv, and cupy-cuda12x is cupy."""
    return _BUILD_SUFFIX.sub("", normalise(name))
