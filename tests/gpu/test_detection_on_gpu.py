"""A real GPU behind an NVML that is slow or fails."""

from importlib.util import find_spec

from support.stack import MATRIX

# The real bindings, with a fault in the first so many starts of NVML.
FAULTY_BINDINGS = """
exec(compile(open({origin!r}, encoding="utf-8").read(), {origin!r}, "exec"))
_real_init = nvmlInit

def nvmlInit():
    import os, time
    with open({log!r}, "a") as log:
        log.write(".")
    if os.path.getsize({log!r}) <= {times}:
        {fault}
    _real_init()
"""
FAILS, HANGS = "raise NVMLError(NVML_ERROR_UNKNOWN)", "time.sleep(600)"
# Each of these has checks that ask about the GPU.
CHECKS = ("gpucompat::cublas", "gpucompat::cublaslt", "gpucompat::attention")


def break_nvml(project, fault, times):
    log = project.folder / "starts"
    origin = find_spec("pynvml").origin
    project.write("pynvml.py", FAULTY_BINDINGS.format(origin=origin, log=str(log), times=times, fault=fault))
    return log


def outcomes(result):
    return [(row["id"], row["device"], row["outcome"]) for row in result.report["checks"]]


def test_a_slow_or_failing_first_answer_still_gives_every_check(project):
    arguments = (*CHECKS, "gpucompat::nvml_health", "--gpucompat-timeout=10")
    healthy = project.checks(*arguments)
    assert healthy.report["verdict"] == "passed" and "nvml_health-cuda" in healthy.named("passed")
    for fault in (HANGS, FAILS):
        log = break_nvml(project, fault, times=1)
        assert sorted(outcomes(project.checks(*arguments))) == sorted(outcomes(healthy))
        assert len(log.read_text()) > 1
        log.unlink()


def test_cuda_describes_the_gpus_when_nvml_never_answers(project):
    break_nvml(project, FAILS, times=1000)
    result = project.checks("gpucompat::cublas", "gpucompat::nvml_health")
    (host,) = result.report["hosts"].values()
    described = [(gpu["name"], gpu["uuid"], gpu["sm"]) for gpu in host["gpus"]]
    assert described == [(gpu.name, gpu.uuid, gpu.sm) for gpu in MATRIX.gpus]
    assert result.named("failed") == ["nvml_health-cuda"]
    assert ("cublas-cuda-bfloat16" in result.named("passed")) == MATRIX.satisfies("bf16")


def test_gpus_that_stay_unknown_fail_the_run_though_kernels_pass(project):
    crash_the_probe = "import os, sys\nif any(word.endswith('probe.py') for word in sys.argv):\n    os._exit(1)"
    project.write("sitecustomize.py", crash_the_probe)
    result = project.checks("gpucompat::cublas")
    assert "cublas-cuda-float32" in result.named("passed") and result.named("skipped") == []
    assert {"require-detection", "cublas-cuda-bfloat16"} <= set(result.named("failed"))
