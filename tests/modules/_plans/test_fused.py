import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from rollick.modules import MLP
from rollick.modules._plans import fused
from rollick.modules._plans.mlp import function_of


def weights_of(sizes, bias=True):
    layers = [nn.Linear(*pair, bias=bias) for pair in itertools.pairwise(sizes)]
    return [tensor for layer in layers for tensor in (layer.weight, layer.bias)]


def value_and_gradients(function, features, weights, activations):
    output = function(features, weights, activations)
    wanted = [tensor for tensor in (features, *weights) if tensor is not None and tensor.requires_grad]
    return output, torch.autograd.grad(output.sin().mean(), wanted)


@given(
    activations=st.lists(st.sampled_from(fused.FUSIBLE), min_size=1, max_size=3),
    batch=st.sampled_from([(1,), (33,), (4, 9), (300,)]),
    inputs=st.sampled_from([3, 128]),
    bias=st.booleans(),
    frozen=st.sampled_from(["nothing", "input", "weights", "first layer"]),
)
def test_fused_equals_unfused_in_value_and_gradient(activations, batch, inputs, bias, frozen):
    weights = weights_of([inputs, *[128] * len(activations)], bias)
    features = torch.randn(*batch, 2 * inputs)[..., ::2].requires_grad_(frozen != "input")
    for tensor in {"weights": weights, "first layer": weights[:2]}.get(frozen, []):
        if tensor is not None:
            tensor.requires_grad_(False)
    expected = value_and_gradients(fused.unfused_mlp, features, weights, activations)
    assert_close(value_and_gradients(fused.fused_mlp, features, weights, activations), expected)
    with torch.no_grad():
        assert_close(fused.fused_mlp(features, weights, activations), expected[0])


def test_second_derivatives_are_right_with_a_tied_weight():
    weights, features = weights_of([8, 8]) * 2, torch.randn(40, 8, requires_grad=True)

    def penalty_gradients(function):
        output = function(features, weights, [torch.tanh, None]).square().mean()
        slopes = torch.autograd.grad(output, [features, weights[0]], create_graph=True)
        return torch.autograd.grad(sum(slope.square().sum() for slope in slopes), weights[:2])

    assert_close(penalty_gradients(fused.fused_mlp), penalty_gradients(fused.unfused_mlp))


def test_a_weight_changed_before_the_backward_pass_raises():
    weights = weights_of([3, 64, 2])
    output = fused.fused_mlp(torch.randn(64, 3), weights, [torch.tanh, None])
    with torch.no_grad():
        weights[2].add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        output.sum().backward()


def test_only_large_float32_batches_are_fused():
    network = MLP(3, 2, num_cells=[64])
    function = function_of(network)
    assert "Fused" in function(torch.randn(256, 3)).grad_fn.name()
    assert "Fused" not in function(torch.randn(4, 3)).grad_fn.name()
    network.double()
    assert "Fused" not in function(torch.randn(256, 3).double()).grad_fn.name()


def under_autocast(function, features):
    with torch.autocast("cpu"):
        return function(features)


@pytest.mark.parametrize(
    "transformed",
    [
        under_autocast,
        lambda function, x: torch.func.vmap(function)(x.expand(2, -1, -1)),
        lambda function, x: torch.func.grad(lambda x: function(x).sum())(x),
        lambda function, x: torch.func.jvp(function, (x,), (x,)),
    ],
)
def test_torchs_transforms_see_every_operation(transformed):
    network, features = MLP(3, 2, num_cells=[64]), torch.randn(256, 3)
    assert_close(transformed(function_of(network), features), transformed(network, features))


def test_the_tanh_kernel_is_accurate_everywhere():
    from rollick._kernels.tanh import tanh_in_place

    values = torch.cat([torch.linspace(-12, 12, 1_000_001), torch.logspace(-38, 38, 1000)])
    values = torch.cat([values, torch.tensor([-torch.inf, torch.inf, torch.nan, 0])])
    expected = values.double().tanh()
    tanh_in_place(values.numpy())
    torch.testing.assert_close(values.double(), expected, atol=0, rtol=5 * 2.0**-23, equal_nan=True)
    assert values[:-2].abs().max() == 1


@pytest.mark.parametrize("rows", [2, 64])
def test_tanh_in_place_has_torchs_values_and_two_derivatives(rows):
    given = torch.randn(2, rows, 64, generator=torch.Generator().manual_seed(0), requires_grad=True)

    def results(tanh_):
        values = given * 3
        assert tanh_(values) is values
        [first] = torch.autograd.grad(values.sin().sum(), given, create_graph=True)
        with torch.inference_mode():
            inferred = tanh_(given * 3)
        return values, first, torch.autograd.grad(first.sum(), given), inferred, tanh_((given * 3).mT)

    assert_close(results(fused.tanh_), results(torch.tanh_), atol=1e-4, rtol=1e-4)
