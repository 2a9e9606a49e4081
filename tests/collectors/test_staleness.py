"""A collector keeps its plan and its recording from batch to batch, and must notice every edit all the same."""

import copy

import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn

from rollick.collectors import Collector
from rollick.envs import ExplorationType, RewardSum, SerialEnv, TransformedEnv, set_exploration_type
from rollick.modules import NormalParamExtractor, ProbabilisticActor, TanhNormal
from tests.envs.toy_envs import Wanderer


@pytest.fixture(autouse=True, params=[False, True], ids=["plain", "replayed"])
def capture(request, monkeypatch):
    monkeypatch.setattr(Collector, "_capture", request.param)


def make_actor():
    layers = nn.Linear(2, 8), nn.LeakyReLU(), nn.Dropout(0.0), nn.Linear(8, 4), NormalParamExtractor()
    module = TensorDictModule(nn.Sequential(*layers), ["observation"], ["loc", "scale"])
    bounds = {"low": -torch.ones(2), "high": torch.ones(2)}
    return ProbabilisticActor(
        module, ["loc", "scale"], distribution_class=TanhNormal, distribution_kwargs=bounds
    )


def network(actor):
    return actor[0].module


def drop_everything(actor):
    network(actor)[2].p = 1.0


def drop_nothing_in_eval(actor):
    drop_everything(actor)
    actor.eval()


EDITS = {
    "layer": lambda actor: network(actor).__setitem__(3, nn.Linear(8, 4)),
    "activation": lambda actor: network(actor).__setitem__(1, nn.Tanh()),
    "inserted layer": lambda actor: network(actor).insert(1, nn.Sigmoid()),
    "parameter": lambda actor: setattr(network(actor)[3], "bias", nn.Parameter(torch.ones(4))),
    "data": lambda actor: setattr(network(actor)[3].bias, "data", torch.ones(4)),
    "weights in place": lambda actor: nn.init.ones_(network(actor)[3].bias),
    "attribute": lambda actor: setattr(network(actor)[1], "negative_slope", 3.0),
    "dropout": drop_everything,
    "mode": drop_nothing_in_eval,
    "hook": lambda actor: network(actor)[1].register_forward_hook(lambda _, inputs, output: -output),
    "hook on the tree": lambda actor: network(actor).register_forward_pre_hook(lambda _, inputs: -inputs[0]),
    "forward": lambda actor: setattr(network(actor)[1], "forward", torch.cos),
    "bound": lambda actor: actor[1].distribution_kwargs.update(high=torch.zeros(2)),
    "bound in place": lambda actor: actor[1].distribution_kwargs["high"].zero_(),
}


def collector_of(actor):
    torch.manual_seed(0)
    env = TransformedEnv(SerialEnv(2, Wanderer))
    return Collector(env, actor, frames_per_batch=2, exploration_type=ExplorationType.DETERMINISTIC)


def assert_acts_as_called(collector, actor):
    batch = collector.next()
    with torch.no_grad(), set_exploration_type(collector.exploration_type):
        called = actor(batch.select("observation"))
    torch.testing.assert_close(batch["action"], called["action"])


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edited_policy_acts_as_it_would_if_called(edit):
    actor = make_actor()
    collector = collector_of(actor)
    for _ in range(2):
        assert_acts_as_called(collector, actor)
    edit(actor)
    assert_acts_as_called(collector, actor)


def test_a_new_transform_policy_or_exploration_type_takes_effect():
    collector = collector_of(make_actor())
    collector.exploration_type = ExplorationType.RANDOM
    collector.next()
    collector.exploration_type = ExplorationType.DETERMINISTIC
    assert_acts_as_called(collector, collector.policy)
    collector.policy = make_actor()
    assert_acts_as_called(collector, collector.policy)
    collector.env.append_transform(RewardSum())
    collector.reset()
    assert ("next", "episode_reward") in collector.next()


def test_bounds_that_are_buffers_are_followed_but_the_same_weights_keep_the_plan():
    actor = make_actor()
    actor[1].register_buffer("high", actor[1].distribution_kwargs["high"])
    collector = collector_of(actor)
    collector.next()
    plan = collector._bound.policy_actions.runner.plan
    collector.update_policy_weights_(make_actor().state_dict() | {"module.1.high": torch.ones(2)})
    assert_acts_as_called(collector, actor)
    assert collector._bound.policy_actions.runner.plan is plan
    assert any(collector._bound.policy_actions.runner._recordings.values()) == Collector._capture
    actor[1].high.zero_()
    assert_acts_as_called(collector, actor)


def test_a_copy_of_a_collector_runs_its_own_policy():
    collector = collector_of(make_actor())
    collector.next()
    twin = copy.deepcopy(collector)
    nn.init.ones_(network(twin.policy)[3].bias)
    assert_acts_as_called(twin, twin.policy)


def test_a_warm_up_leaves_the_policy_as_it_was():
    norm = nn.BatchNorm1d(2)
    policy = TensorDictModule(norm, ["observation"], ["action"])
    Collector(SerialEnv(2, Wanderer), policy, frames_per_batch=2, init_random_frames=2).next()
    assert norm.num_batches_tracked == 0
    assert not norm.running_mean.any()
