import pytest
import torch
from torch import nn

from tests import simulated_device


def behave_as_a_gpu():
    ones = torch.ones(3, device="sim")
    with pytest.raises(RuntimeError, match="same device"):
        ones + torch.ones(3)
    with pytest.raises(TypeError, match="no float64"):
        ones.double()
    with simulated_device.counting() as counts:
        assert (ones * 2).sum().item() == 6
        ones.cpu()
    assert counts == {"waits": 1, "to host": 1}

    host_stream = torch.get_rng_state()
    assert not torch.equal(torch.rand(4, device="sim"), torch.rand(4, device="sim"))
    assert torch.equal(torch.get_rng_state(), host_stream)

    for layer, size in (
        (nn.Conv2d(1, 2, 3), (1, 1, 4, 4)),
        (nn.GRUCell(2, 3), (4, 2)),
        (nn.LSTMCell(2, 3), (4, 2)),
    ):
        inputs = torch.randn(size)
        expected = torch.autograd.grad(layer(inputs)[0].sum(), list(layer.parameters()))
        found = torch.autograd.grad(layer.to("sim")(inputs.to("sim"))[0].sum(), list(layer.parameters()))
        torch.testing.assert_close([gradient.cpu() for gradient in found], list(expected))


def test_the_simulated_device_computes_as_the_cpu_and_refuses_as_a_gpu():
    simulated_device.run(behave_as_a_gpu, float64=False)
