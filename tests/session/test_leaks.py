from support.leaky import LEAKS, SUITE, leaks_in

# There is no GPU, so the allocator's record is made from the real CPU tensors.
ALLOCATOR = """
    import gc, torch

    def snapshot():
        tensors = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]
        tensors += [each.grad for each in tensors if each.is_leaf and each.grad is not None]
        sizes = {each.storage().data_ptr(): each.storage().size() * each.element_size() for each in tensors}
        return [{"address": at, "blocks": [{"size": size, "state": "active_allocated"}]} for at, size in sizes.items()]

    torch.cuda.is_initialized = lambda: True
    torch.cuda.memory_snapshot = snapshot
"""


def test_only_the_leaking_tests_fail(project):
    project.write("conftest.py", ALLOCATOR)
    project.write("test_it.py", f"DEVICE = 'cpu'\n{SUITE}")
    result = project.pytest("--gpucompat-leaks", "-W", "ignore")
    assert (result.code, leaks_in(result.out)) == (1, LEAKS)


def test_without_cuda_nothing_is_imported_and_the_summary_says_so(project):
    project.write("test_it.py", "import sys\ndef test_one(): pass\ndef test_two(): assert 'torch' not in sys.modules")
    result = project.pytest("-o", "gpucompat_leaks=true")
    assert result.code == 0 and "none was checked" in result.out
