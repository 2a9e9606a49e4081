"""Ensembles, target copies, and the updates that move them."""

import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn

import rollick.data
import rollick.modules
from rollick.objectives import DQNLoss, HardUpdate, LossModule, SACLoss, SoftUpdate
from tests.objectives.off_policy.cases import (
    ALGORITHMS,
    Networks,
    leaves,
    make_batch,
    make_loss,
    network_names,
)


def target_tensors(loss):
    return [tensor for name, tensor in loss.state_dict().items() if name.startswith("target_")]


def adopted(network, **options):
    loss = LossModule()
    loss.convert_to_functional(TensorDictModule(network, ["x"], ["y"]), "value_network", **options)
    return loss


@pytest.mark.parametrize("algorithm", [name for name in ALGORITHMS if name != "crossq"])
def test_targets_move_once_for_each_update_though_the_trunk_is_shared(algorithm):
    options = {"delay_actor": True} if algorithm in ("ddpg", "sac", "cql") else {}
    loss = make_loss(rollick, algorithm, "batch_norm", **options)
    updater = SoftUpdate(loss, tau=0.1)
    loss.double()
    for name, tensor in loss.state_dict().items():
        tensor.fill_(0 if name.startswith("target_") else 1)
    updater.step()
    assert any(not tensor.is_floating_point() for tensor in target_tensors(loss))
    for tensor in target_tensors(loss):
        torch.testing.assert_close(tensor, torch.full_like(tensor, 0.1 if tensor.is_floating_point() else 1))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_forward_pass_moves_live_statistics_once_and_targets_not_at_all(algorithm):
    loss = make_loss(rollick, algorithm, "batch_norm")
    before = [tensor.clone() for tensor in target_tensors(loss)]
    loss(make_batch(algorithm))
    torch.testing.assert_close(target_tensors(loss), before, rtol=0, atol=0)
    name = next(name for name in network_names(loss) if name != "actor")
    (counts,) = [leaf for leaf in leaves(loss, name) if not leaf.is_floating_point()]
    # DDPG's actor and critic are not copied, so both pass through the one trunk.
    assert (counts == (2 if algorithm == "ddpg" else 1)).all()


def test_a_tied_weight_stays_tied_and_moves_once():
    network = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
    network[1].weight = network[0].weight
    network[0].weight.data.zero_()
    loss = adopted(network, expand_dim=2, create_target_params=True)
    updater, (weight,) = SoftUpdate(loss, eps=0.9), loss.parameters()
    weight.data.fill_(1)
    updater.step()
    assert [leaf.flatten().tolist() for leaf in leaves(loss, "target_value")] == [
        pytest.approx([0.1, 0.1])
    ] * 2


def test_a_lazy_network_gets_its_target_once_its_size_is_known():
    loss, loaded = [DQNLoss(nn.LazyLinear(2), action_space="one_hot") for _ in range(2)]
    updater = SoftUpdate(loss, tau=0.5)
    loss(make_batch("dqn"))
    first = [leaf.detach().clone() for leaf in leaves(loss, "value")]
    loss.value_network_params.data.zero_()
    updater.step()
    loaded.load_state_dict(loss.state_dict())
    torch.testing.assert_close(leaves(loaded, "target_value"), [leaf / 2 for leaf in first])


def test_hard_updates_resume_mid_interval():
    loss = adopted(nn.Linear(1, 1, bias=False), create_target_params=True)
    first, second = [HardUpdate(loss, value_network_update_interval=3) for _ in range(2)]
    loss.value_network_params.data.fill_("module", 7.0)
    first.step()
    second.load_state_dict(first.state_dict())
    second.step()
    assert leaves(loss, "target_value")[0] != 7
    second.step()
    assert leaves(loss, "target_value")[0] == 7


def test_an_ensemble_starts_from_the_given_weights_and_leaves_them_alone():
    network = nn.Sequential(nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 8))
    loss = adopted(network, expand_dim=3)
    params = loss.value_network_params["module"]
    assert params.batch_size == (3,)
    assert torch.equal(params["1", "weight"][0], network[1].weight)
    assert not torch.equal(params["1", "weight"][1], network[1].weight)
    assert (params["0", "weight"] == network[0].weight).all()
    assert not params["0", "weight"].requires_grad
    assert set(map(id, loss.parameters())) == set(map(id, loss.value_network_params.parameters()))
    assert not set(map(id, loss.parameters())) & set(map(id, network.parameters()))


def test_a_list_of_critics_gives_each_member_its_weights():
    networks = Networks(rollick)
    critics = [networks.q_network() for _ in range(2)]
    loss = SACLoss(networks.stochastic_actor(), critics)
    batch = make_batch("sac")
    for member, critic in enumerate(critics):
        with loss.qvalue_network_params[member].data.to_module(loss.qvalue_network):
            value = loss.qvalue_network(batch.copy())["state_action_value"]
        assert torch.equal(value, critic(batch.copy())["state_action_value"])


def test_the_training_mode_reaches_an_ensemble():
    loss = make_loss(rollick, "sac", "batch_norm").eval()
    assert not any(module.training for module in loss.qvalue_network.modules())


def test_a_failing_network_gets_its_own_weights_back():
    loss = make_loss(rollick, "td3")
    own = list(loss.actor_network.parameters())
    batch = make_batch("td3").set(("next", "observation"), torch.zeros(6, 9))
    with pytest.raises(RuntimeError, match="shapes"):
        loss(batch)
    assert all(a is b for a, b in zip(own, loss.actor_network.parameters(), strict=True))


@pytest.mark.parametrize(
    ("options", "error"),
    [({}, RuntimeError), ({"tau": 2.0}, ValueError), ({"tau": 0.1, "eps": 0.9}, ValueError)],
)
def test_a_soft_update_needs_one_rate_between_0_and_1(options, error):
    with pytest.raises(error, match="tau"):
        SoftUpdate(make_loss(rollick, "dqn"), **options)


def test_a_loss_without_targets_takes_no_updater():
    with pytest.raises(RuntimeError, match="no target network"):
        HardUpdate(make_loss(rollick, "dqn", delay_value=False))
