"""Run with: pytest --gpucompat --gpucompat-device=cuda"""

import model
import pytest
import torch


def forward(device):
    return model.build().to(device)(torch.ones(2, 1, 8, 8, 8, device=device))


def test_on_this_workers_device(gpucompat_device):
    assert forward(gpucompat_device).shape == (2, 4, 1, 1, 1)


def test_the_matrix_agrees_with_torch(gpucompat_matrix):
    assert gpucompat_matrix.usable_gpus == torch.cuda.device_count()


@pytest.mark.gpucompat_requires("gpus>=1", "bf16", "torch>=1.10")
def test_bfloat16(gpucompat_device):
    with torch.autocast("cuda", torch.bfloat16):
        assert forward(gpucompat_device).isfinite().all()


@pytest.mark.gpucompat_skipif("cudnn<9", gpu="*T4*", reason="too slow there")
def test_backward(gpucompat_device):
    assert forward(gpucompat_device).sum().requires_grad


@pytest.mark.gpucompat_xfail("sm==8.9", "cuda<11.8", reason="cuSPARSE predates Ada", raises=RuntimeError)
def test_camera_matrices(gpucompat_device):
    assert torch.inverse(torch.eye(3, device=gpucompat_device) * 2)[0, 0] == 0.5


@pytest.mark.gpucompat_requires(check="inverse")
def test_only_where_inverse_is_proved(gpucompat_device):
    assert torch.inverse(torch.eye(64, device=gpucompat_device)).trace() == 64


@pytest.mark.gpucompat_isolated
def test_a_bad_index_cannot_poison_other_tests(gpucompat_device):
    with pytest.raises((IndexError, RuntimeError)):
        torch.ones(2, device=gpucompat_device)[torch.tensor([9], device=gpucompat_device)].item()


def test_inverse(gpucompat_inverse):
    assert gpucompat_inverse.relative_error < 1e-5


@pytest.mark.parametrize("gpucompat_conv3d_ddp", [{"shape": (24, 24, 24), "dtype": "float16"}], indirect=True)
def test_ddp_on_our_patch_size(gpucompat_conv3d_ddp):
    assert gpucompat_conv3d_ddp.shape == (1, 1, 24, 24, 24)


@pytest.mark.parametrize("gpucompat_sparse_conv", [{"library": "spconv"}], indirect=True)
def test_sparse_backbone(gpucompat_sparse_conv):
    assert gpucompat_sparse_conv.dtype == "float32"


# Pass {"files": [...]} to try the reader on your own file list.
@pytest.mark.parametrize("gpucompat_dali_reader", [{"shape": (4, 32, 32), "dtype": "int16"}], indirect=True)
def test_reader(gpucompat_dali_reader):
    assert gpucompat_dali_reader.relative_error == 0
