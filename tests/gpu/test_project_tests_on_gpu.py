import re

from support.leaky import LEAKS, SUITE, leaks_in

LIBRARIES = """
def test_cublas_on_many_streams():
    for _ in range(8):
        with torch.cuda.stream(torch.cuda.Stream()):
            square = mib(1).view(512, 512)
            torch.nn.functional.linear(square.half(), square.half(), square[0].half())
    torch.cuda.synchronize()

def test_cudnn_fft_and_solver():
    torch.nn.LSTM(8, 8, 2, dropout=0.5).cuda()(mib(1).view(4, -1, 8))[0].sum().backward()
    torch.nn.Conv2d(4, 4, 3).cuda()(mib(1).view(1, 4, 256, 256)).sum().backward()
    torch.fft.fft(mib(1))
    torch.linalg.inv(torch.eye(64, device=DEVICE))

def test_cuda_graph():
    source, graph = mib(1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        torch.rand_like(source) + source
    graph.replay()

def test_leak_of_a_graph(): KEPT["d"] = mib(20).requires_grad_().exp().exp().sum()

@pytest.mark.gpucompat_isolated
def test_leak_in_isolation(): KEPT["e"] = mib(4)

def test_each(gpucompat_each_device, gpucompat_matrix):
    assert str(torch.ones(1, device=gpucompat_each_device).device) == gpucompat_each_device
    assert gpucompat_matrix.satisfies("tf32 or sm<8", "gloo", "not rocm", "nvlink or not nvlink")
"""


def test_leaks_peaks_and_each_device(project):
    project.write("test_it.py", f"DEVICE = 'cuda'\n{SUITE}{LIBRARIES}")
    result = project.pytest("--gpucompat-leaks", "--gpucompat-skips=fail", "-n", "1", "-v")
    assert leaks_in(result.out) == {**LEAKS, "test_leak_of_a_graph": "60.0 MiB", "test_leak_in_isolation": "4.0 MiB"}
    assert re.search(r"MiB  test_it.py::test_peak", result.out) and "MiB  test_it.py::test_each[cpu]" not in result.out
    assert "PASSED test_it.py::test_each[cuda]" in result.out and " failed" not in result.tally
