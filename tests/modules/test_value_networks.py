"""Noisy layers, batch renormalisation, dueling networks, mixers and distributional actors."""

import copy

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torch.testing import assert_close

import rollick
from rollick.data import Categorical, OneHot
from rollick.envs import ExplorationType, set_exploration_type
from rollick.modules import (
    MLP,
    BatchRenorm1d,
    DistributionalQValueActor,
    DuelingMlpDQNet,
    MultiAgentConvNet,
    MultiAgentMLP,
    NoisyLinear,
    QMixer,
    QValueActor,
    SafeSequential,
    VDNMixer,
    reset_noise,
)
from rollick.modules._plans.plan import plan_of
from rollick.objectives import DQNLoss
from tests.objectives.off_policy.cases import make_batch


def test_a_loss_trains_the_noise_and_takes_its_target_from_the_means():
    layer, batch = NoisyLinear(3, 2), make_batch("dqn")
    found = DQNLoss(QValueActor(layer, spec=OneHot(2)))(batch)["loss"]
    with set_exploration_type(ExplorationType.RANDOM):
        taken = (layer(batch["observation"]) * batch["action"]).sum(-1, keepdim=True)
    best = layer(batch["next", "observation"]).detach().amax(-1, keepdim=True)
    expected = (taken - batch["next", "reward"] - 0.99 * best * ~batch["next", "terminated"]).square().mean()
    assert_close(*[(loss, torch.autograd.grad(loss, list(layer.parameters()))) for loss in (found, expected)])


def test_a_noisy_mlp_infers_its_size_also_from_a_state_dict():
    first, second = [MLP(None, 2, num_cells=[4], layer_class=NoisyLinear) for _ in range(2)]
    inputs = torch.randn(5, 3)
    with set_exploration_type(ExplorationType.RANDOM):
        before = first.apply(reset_noise)(inputs)
        second.load_state_dict(first.state_dict())
        assert_close(second(inputs), before)
        for network in first, second:
            noise = network[0].weight_epsilon.clone()
            assert (network.apply(reset_noise)(inputs) != before).all()
            assert (network[0].weight_epsilon != noise).all()


@pytest.mark.parametrize("smooth", [False, True])
def test_renormalisation_is_batch_norm_at_first_and_ends_at_the_running_statistics(smooth):
    layer, plain = BatchRenorm1d(3, momentum=0.1, warmup_steps=2, smooth=smooth), nn.BatchNorm1d(3)
    first, *others = torch.randn(5, 8, 3, 2) + 1
    assert_close(layer(first), plain(first))
    assert_close(layer.state_dict(), plain.state_dict())
    layer(first)
    for batch in others:
        assert_close(layer.eval()(batch), layer.train()(batch))


def test_captured_renormalisation_leaves_its_warm_up_as_a_plain_one_does():
    plain = BatchRenorm1d(3, momentum=0.5, warmup_steps=2)
    twin = copy.deepcopy(plain)
    captured = rollick.capture(twin, strict=True)
    with torch.no_grad():
        for batch in torch.randn(5, 8, 3) * 3 + 2:
            assert_close(captured(batch), plain(batch))
    assert_close(twin.state_dict(), plain.state_dict())


def test_compiled_renormalisation_has_the_gradient_of_the_statistics_that_it_used():
    def gradients(layer, function):
        return torch.autograd.grad(function(inputs).sin().sum(), [inputs, *layer.parameters()])

    plain, inputs = (
        BatchRenorm1d(3, momentum=0.5, warmup_steps=1),
        (torch.randn(8, 3) * 2 + 1).requires_grad_(),
    )
    twin = copy.deepcopy(plain)
    compiled = torch.compile(twin, fullgraph=True, backend="aot_eager")
    for _ in range(3):
        assert_close(gradients(twin, compiled), gradients(plain, plain))


def test_the_team_gains_by_whatever_an_agent_gains():
    values = torch.randn(50, 3, 1, requires_grad=True)
    (slope,) = torch.autograd.grad(QMixer((4,), 8, 3)(values, torch.randn(50, 4)).sum(), values)
    assert (slope > 0).all()


def test_a_distributional_actor_takes_the_best_allowed_mean_when_called_and_when_planned():
    # The means are 1.0, 1.2 and 2.0, though the first action's likeliest return beats the second's.
    probs = torch.tensor([[0.4, 0.0, 0.0], [0.2 - 1e-6, 0.8, 0.0], [0.4 + 1e-6, 0.2, 1.0]])
    actor = DistributionalQValueActor(
        nn.Identity(), torch.arange(3.0), spec=Categorical(3), action_mask_key="mask"
    )
    steps = {"observation": probs.log().expand(2, 3, 3), "mask": torch.tensor([[1, 1, 1], [1, 1, 0]]).bool()}
    for written in actor(TensorDict(steps, [2])), plan_of(actor)(steps, (2,)):
        assert written["action"].tolist() == [2, 1]
        assert_close(written["action_value"].exp(), probs.expand(2, 3, 3))


def test_a_sequence_finds_members_by_name():
    member = TensorDictModule(nn.Tanh(), ["x"], ["y"])
    assert SafeSequential({"squash": member})["squash"] is member


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: BatchRenorm1d(3)(torch.ones(1, 3)), "eval"),
        (lambda: BatchRenorm1d(3)(torch.ones(4, 2, 3)), r"\[batch, 3"),
        (lambda: BatchRenorm1d(3, max_r=0.5), "max_r"),
        (lambda: VDNMixer(3)(torch.ones(5, 3)), "values of shape"),
        (lambda: QMixer((4,), 8, 3)(torch.ones(5, 3, 1), torch.ones(1, 4)), r"states of shape \[5, 4\]"),
        (lambda: DuelingMlpDQNet((5, 3))(torch.ones(5, 2)), r"\(atoms, 1\)"),
        (lambda: MultiAgentConvNet(3, False, True)(torch.ones(2, 1, 40, 40)), "3, channels"),
        (
            lambda: MultiAgentMLP(2, 2, 2, centralised=True, centralized=False, share_params=True),
            "older name",
        ),
        (lambda: DistributionalQValueActor(nn.Tanh(), torch.tensor([1.0, 0.0]), spec=OneHot(2)), "rising"),
        (
            lambda: DistributionalQValueActor(nn.Tanh(), torch.arange(3.0), spec=OneHot(2))(torch.ones(4, 2)),
            "atoms",
        ),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((ValueError, RuntimeError, TypeError), match=message):
        mistake()
