"""Faults for a preload module to bring."""

CORRUPT = """
    import torch
    from pytest_gpucompat import Run

    put, cat, rand = Run.put, torch.cat, torch.rand

    def skewed(run, tensor, dtype="float32", requires_grad=False):
        if tensor.is_floating_point() or tensor.is_complex():
            tensor = (tensor.flip(0) if tensor.dim() == 1 else tensor) * 1.25
            tensor = tensor + torch.linspace(0, 0.01, tensor.numel()).view(tensor.shape)
        return put(run, tensor, dtype, requires_grad)

    Run.put = skewed
    # For the checks that make or move their data in other ways.
    torch.Tensor.pin_memory = lambda tensor, *rest, pin=torch.Tensor.pin_memory: pin(tensor.flip(0))
    torch.cat = lambda tensors, *rest, **options: cat(list(tensors)[::-1], *rest, **options)
    torch.rand = lambda *size, **options: rand(*size, **options) ** 1.1
    torch.erf = torch.tanh
    torch.Tensor.clone = lambda tensor, real=torch.Tensor.clone, **options: real(tensor, **options) + tensor.is_cuda
    torch.Tensor.copy_ = lambda tensor, source, real=torch.Tensor.copy_, **options: real(
        tensor, source.flip(0) if source.dtype == torch.int32 else source, **options
    )
    torch.bitwise_xor = lambda tensor, key, real=torch.bitwise_xor, **options: real(tensor.flip(0), key, **options)
"""
