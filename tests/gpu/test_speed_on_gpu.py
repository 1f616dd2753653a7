"""Faults that show only at size or under load. Other tests may be using the GPU, so none here needs it idle."""

import os
import subprocess
import sys

import pytest
from support import fake_nvml
from support.project import H100
from support.stack import MATRIX, compile_library

# The real cublasGemmEx, after which one byte of a large product's output changes, in one call or in all of them.
SPOILER = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
typedef int Gemm(void *, int, int, int, int, int, void *, void *, int, int, void *, int, int, void *, char *, int, int,
                 int, int);
int cublasGemmEx(void *handle, int ta, int tb, int m, int n, int k, void *alpha, void *a, int atype, int lda, void *b,
                 int btype, int ldb, void *beta, char *c, int ctype, int ldc, int compute, int algorithm) {
  static int calls;
  Gemm *real = dlsym(dlopen(CUBLAS, RTLD_NOW | RTLD_NOLOAD), "cublasGemmEx");
  int status = real(handle, ta, tb, m, n, k, alpha, a, atype, lda, b, btype, ldb, beta, c, ctype, ldc,
                    compute, algorithm);
  if (m >= 2048 && n >= 2048 && (!CALL || ++calls == CALL)) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    int (*copy)(void *, void *, size_t) = dlsym(driver, "cuMemcpy");
    char byte, *place = c + 2L * ldc * 1000 + 2 * 77 + BYTE;
    copy(&byte, place, 1);
    byte ^= 1;
    copy(place, &byte, 1);
  }
  return status;
}
"""
NEIGHBOUR = """
import torch
square = torch.randn(4096, 4096, device="cuda")
print(float((square @ square)[0, 0]), flush=True)
while True:
    square @ square
"""


def spoil(project, call, byte):
    names = [f'-DCUBLAS="libcublas.so.{MATRIX.cuda.split(".")[0]}"', f"-DCALL={call}", f"-DBYTE={byte}"]
    project.environ["LD_PRELOAD"] = str(compile_library(project.folder / "libspoil.so", SPOILER, *names))


def causes(row):
    return {finding["cause"]: finding for finding in row["findings"]}


def test_a_cublas_that_is_wrong_in_one_element_of_large_products_only(project):
    spoil(project, call=0, byte=1)
    ids = ["cublas-cuda-float16", "large-cuda-product-float16", "speed-cuda-gemm"]
    result = project.checks(*(f"gpucompat::{each}" for each in ids))
    assert result.named("failed") == ids[1:]
    assert "from row 1000 to row 1000" in result.rows[ids[1]]["reason"]


def test_one_flipped_bit_in_one_repeat_of_a_burn(project):
    spoil(project, call=202, byte=0)
    result = project.checks("gpucompat::burn", "--gpucompat-burn=60")
    assert "repeat 200 of the same bfloat16 product differs" in result.rows["burn-cuda"]["reason"]
    assert result.code == 1 and MATRIX.gpus[-1].uuid in result.finding("burn-cuda")["culprit"]


def test_a_busy_neighbour_and_a_debugging_variable_are_named(project):
    project.environ["CUDA_VISIBLE_DEVICES"] = MATRIX.gpus[0].uuid
    with subprocess.Popen([sys.executable, "-c", NEIGHBOUR], stdout=subprocess.PIPE, env=project.environ) as neighbour:
        try:
            blocking = project.checks("gpucompat::speed-cuda-gemm", CUDA_LAUNCH_BLOCKING="1")
            assert neighbour.stdout.readline()
            result = project.checks("gpucompat::speed")
        finally:
            neighbour.kill()
    assert causes(blocking.rows["speed-cuda-gemm"])["slow-device"]["culprit"] == "CUDA_LAUNCH_BLOCKING"
    for name in ("speed-cuda-gemm", "speed-cuda-memory"):
        assert result.rows[name]["details"]["busy"] and list(causes(result.rows[name])) == ["device-busy"]
    assert (blocking.code, result.code) == (0, 0)


@pytest.mark.skipif(len(MATRIX.gpus) > 1, reason="the stand-in describes one GPU")
def test_a_slow_gpu_with_a_thermal_flag_fails(project):
    hot = {**H100, "mhz": [600, 600, 2619], "max_mhz": [1980, 1980, 2619], "throttle": 0x48, "celsius": 91}
    project.environ.update(fake_nvml.environment(os.environ, [hot], driver="580.65.06", cuda=13000))
    result = project.checks("gpucompat::speed-cuda-gemm")
    assert result.code == 1 and result.finding("speed-cuda-gemm")["cause"] == "slow-device"
    assert "overheating" in result.out and result.rows["speed-cuda-gemm"]["measurements"]


def test_the_checks_for_several_gpus_run_on_one(project):
    project.write(
        "conftest.py",
        """
        from pytest_gpucompat import check
        from pytest_gpucompat.checks import speed

        @check("pair", distributed=True)
        def pair(run):
            speed.speed_of_all_reduce(run)

        @check("peer")
        def peer(run):
            speed.speed_of_peer_copies(run)
        """,
    )
    result = project.checks("gpucompat::pair", "gpucompat::peer")
    assert result.code == 0
    assert [*result.rows["pair-cuda"]["measurements"], *result.rows["peer-cuda"]["measurements"]] == [
        "all_reduce_bus",
        "peer_copy",
    ]


def test_a_gpu_with_few_multiprocessors_gets_smaller_work(project):
    project.write("small.py", "from pytest_gpucompat.checks import _shared\n_shared.is_big_gpu = lambda run: False")
    result = project.checks("gpucompat::large", "gpucompat::speed", "--gpucompat-preload=small")
    assert result.code == 0 and result.rows["speed-cuda-gemm"]["details"]["shape"] == [4096] * 3
    assert result.rows["large-cuda-convolution-float16"]["details"]["shape"][0] == 64


def test_a_gpu_with_little_free_memory_gets_smaller_work(project, leave_free):
    leave_free(1800)
    families = [f"gpucompat::{name}" for name in ("large", "speed", "memory_pattern", "burn")]
    result = project.checks(*families, "--gpucompat-level=full", "--gpucompat-burn=1")
    assert (result.code, result.report["verdict"]) == (0, "passed")
    for name in ("large-cuda-product-float32", "speed-cuda-gemm", "burn-cuda"):
        assert result.rows[name]["details"]["shape"][0] < 8192
    assert result.rows["memory_pattern-cuda"]["details"]["bytes"] > 256 << 20
