"""The rules that the emulation enforces. On a real GPU, these tests show that they are CUDA's."""

import numpy as np
import pytest
import torch
from emulated_gpu import waits_of


@pytest.fixture
def gpu_tensor():
    return torch.arange(4.0, device="cuda")


def test_results_views_and_gradients_stay_on_their_device(gpu_tensor):
    layer = torch.nn.Linear(4, 1).to("cuda")
    layer(gpu_tensor).sum().backward()
    assert all(tensor.is_cuda for tensor in (gpu_tensor[1:].view(3, 1), gpu_tensor.new_ones(2) * 2, layer.weight.grad))
    assert gpu_tensor.cpu().is_cpu and gpu_tensor.is_cuda and gpu_tensor.cpu().tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "invalid_operation",
    [lambda t: t + torch.ones(4), lambda t: t.numpy(), lambda t: np.asarray(t), lambda t: torch.ones(4)[t.long()]],
)
def test_devices_do_not_mix(gpu_tensor, invalid_operation):
    with pytest.raises((RuntimeError, TypeError)):
        invalid_operation(gpu_tensor)


@pytest.mark.parametrize(
    ("operation", "waits"),
    [
        (lambda t: torch.where(t > 1, t, 0.0).sum() * torch.tensor(2.0), False),
        (lambda t: t[t.long()], False),
        (lambda t: t.sum().item(), True),
        (lambda t: bool(t.any()), True),
        (lambda t: t.cpu(), True),
        (lambda t: t[t > 1], True),
        (lambda t: t[[0, 2]], True),
        (lambda t: torch.as_tensor(np.ones(3), device=t.device), True),
    ],
)
def test_reading_and_uploading_make_the_host_wait(gpu_tensor, operation, waits):
    assert (waits_of(lambda: operation(gpu_tensor)) > 0) == waits
