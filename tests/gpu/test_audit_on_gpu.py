"""The audit of a real host's image against a target driver."""

import glob


def test_an_older_driver_is_refused_unless_the_image_brings_its_own(project):
    result = project.checks("gpucompat::binary-torch", "--gpucompat-target-driver=450")
    assert result.finding("binary-torch")["cause"] == "driver-too-old"
    result = project.checks("gpucompat::binary-torch", "--gpucompat-target-driver=535")
    told = result.rows["binary-torch"]["details"]["target_driver"]
    brings_its_own = bool(glob.glob("/usr/local/cuda/compat/**/libcuda.so.[56]*", recursive=True))
    assert ("brings CUDA" in told, result.code) == ((True, 0) if brings_its_own else (False, 1)), told
