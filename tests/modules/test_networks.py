import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from rollick.modules import MLP, ConvNet, MultiAgentMLP

BATCHES = st.lists(st.integers(1, 3), max_size=3)


def kinds(network):
    return [type(layer) for layer in network]


@pytest.mark.parametrize(
    ("options", "widths"),
    [
        ({}, []),
        ({"depth": 2}, [32, 32]),
        ({"depth": 2, "num_cells": 5}, [5, 5]),
        ({"num_cells": [4, 6]}, [4, 6]),
    ],
)
def test_an_mlp_has_the_widths_that_were_asked_for(options, widths):
    network = MLP(3, 2, **options)
    assert [layer.out_features for layer in network[::2]] == [*widths, 2]
    assert kinds(network[1::2]) == [nn.Tanh] * len(widths)


@given(batch=BATCHES)
def test_an_mlp_joins_its_inputs_infers_their_size_and_shapes_its_output(batch):
    network, left, right = (
        MLP(out_features=(2, 3), num_cells=[4]),
        torch.randn(*batch, 2),
        torch.randn(*batch, 1),
    )
    output = network(left, right)
    first, _, last = network
    assert first.in_features == 3
    assert torch.equal(output, last(first(torch.cat([left, right], -1)).tanh()).view(*batch, 2, 3))


def test_every_layer_option_of_an_mlp():
    network = MLP(
        3,
        2,
        num_cells=[4],
        activation_class=nn.LeakyReLU,
        activation_kwargs={"negative_slope": 0.3},
        norm_class=nn.LayerNorm,
        norm_kwargs=[{"normalized_shape": 4}, {"normalized_shape": 2}],
        dropout=0.1,
        bias_last_layer=False,
        layer_kwargs={"dtype": torch.float64},
        activate_last_layer=True,
        device="meta",
    )
    assert kinds(network) == [nn.Linear, nn.Dropout, nn.LayerNorm, nn.LeakyReLU] * 2
    assert network[3].negative_slope == 0.3 and network[4].bias is None
    assert network[0].weight.dtype == torch.float64 and all(weight.is_meta for weight in network.parameters())
    assert [weight.shape for weight in MLP(3, 2, single_bias_last_layer=True).parameters()] == [(2, 3), (1,)]


@given(batch=BATCHES)
def test_a_convnet_infers_its_channels_and_takes_any_batch(batch):
    network = ConvNet(num_cells=[4, 5], kernel_sizes=[3, (1, 2)], strides=[2, 1], paddings=[1, 0])
    images = torch.rand(*batch, 2, 6, 6)
    features = network(images)
    assert features.shape == (*batch, 5 * 3 * 2)
    torch.testing.assert_close(features[(0,) * len(batch)], network(images[(0,) * len(batch)]))


def test_a_convnet_may_pool_and_normalise():
    pooling = {"aggregator_class": nn.AdaptiveAvgPool2d, "aggregator_kwargs": {"output_size": 1}}
    network = ConvNet(
        3, 1, 4, norm_class=nn.LazyBatchNorm2d, bias_last_layer=False, squeeze_output=True, **pooling
    )
    assert network(torch.rand(2, 3, 5, 5)).shape == (2, 4)
    assert (
        kinds(network) == [nn.Conv2d, nn.ELU, nn.BatchNorm2d, nn.AdaptiveAvgPool2d]
        and network[0].bias is None
    )
    assert ConvNet.default_atari_dqn(6)(torch.rand(4, 84, 84)).shape == (6,)


@pytest.mark.parametrize("inputs", [2, None])
@pytest.mark.parametrize("centralized", [False, True])
@pytest.mark.parametrize("share_params", [False, True])
def test_agents_see_and_share_what_they_should(inputs, centralized, share_params):
    network = MultiAgentMLP(inputs, 4, 3, centralized=centralized, share_params=share_params, num_cells=[5])
    alike = torch.randn(6, 1, 2).repeat(1, 3, 1)
    output = network(alike)
    assert output.shape == (6, 3, 4)
    assert torch.allclose(output[:, 0], output[:, 1], atol=1e-6) == share_params
    alike[:, 2] += 1
    assert torch.equal(network(alike)[:, 0], output[:, 0]) != centralized


def test_each_agent_has_its_own_norm():
    norm = {"norm_class": nn.LayerNorm, "norm_kwargs": {"normalized_shape": 5}}
    network = MultiAgentMLP(2, 1, 3, centralized=False, share_params=False, num_cells=[5], **norm)
    network(torch.randn(4, 3, 2))[:, 0].sum().backward()
    norms = [module for module in network.modules() if isinstance(module, nn.LayerNorm)]
    assert [bool(module.weight.grad.any()) for module in norms] == [True, False, False]


@pytest.mark.parametrize(
    "build",
    [
        lambda: MLP(out_features=2, depth=1),
        lambda: ConvNet(depth=1),
        lambda: MultiAgentMLP(None, 2, 3, centralized=True, share_params=False, depth=1),
    ],
)
def test_copies_and_saved_weights_give_the_same_output(build):
    network, features = build(), torch.randn(2, 3, 4, 4)[..., :3, :]
    expected = network(features)
    loaded = build()
    loaded.load_state_dict(network.state_dict())
    for twin in loaded, copy.deepcopy(network), pickle.loads(pickle.dumps(network)):
        assert torch.equal(twin(features), expected)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: MLP(3), "needs out_features"),
        (lambda: MLP(3, 2, num_cells=8), "how many layers"),
        (lambda: MLP(3, 2, depth=3, num_cells=[8]), "1 entries for 3 layers"),
        (lambda: MLP(3, 2, depth=-1), "negative"),
        (lambda: MLP(None, 2, layer_class=nn.Bilinear), "give in_features"),
        (lambda: ConvNet(num_cells=[4, 4], strides=[1]), "strides has 1 entries"),
        (lambda: ConvNet()(torch.zeros(3, 9, 9, dtype=torch.uint8)), "ToTensorImage"),
        (lambda: MultiAgentMLP(2, 1, 3, centralized=False, share_params=True)(torch.zeros(4, 2)), "Expected"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()
