"""A policy that is replayed acts as the plain one does, and one that might not is never replayed."""

import random

import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn

from rollick._capture import OnArrays
from rollick.collectors import Collector, MultiSyncCollector
from rollick.data import Bounded
from rollick.envs import GymEnv, InitTracker, SerialEnv
from rollick.modules import (
    MLP,
    AdditiveGaussianModule,
    EGreedyModule,
    GRUModule,
    NormalParamExtractor,
    OneHotCategorical,
    OrnsteinUhlenbeckProcessModule,
    ProbabilisticActor,
    QValueActor,
    TanhNormal,
)
from tests.envs.toy_envs import Counter


@pytest.fixture
def replays(monkeypatch):
    """A list that grows by one with each replay."""
    calls, replay = [], OnArrays.__call__
    monkeypatch.setattr(OnArrays, "__call__", lambda *arguments: calls.append(1) or replay(*arguments))
    for module in ("rollick.collectors.single", "rollick.envs.base"):
        monkeypatch.setattr(f"{module}.PLAIN_STEPS", 4)
    return calls


def batch_of(name):
    return SerialEnv(2, lambda: GymEnv(name)).append_transform(InitTracker())


def acting(network):
    return TensorDictModule(network, ["observation"], ["action"])


def squashed():
    network = nn.Sequential(MLP(3, 2, num_cells=[4]), NormalParamExtractor())
    module = TensorDictModule(network, ["observation"], ["loc", "scale"])
    actor = ProbabilisticActor(module, ["loc", "scale"], distribution_class=TanhNormal, return_log_prob=True)
    return batch_of("Pendulum-v1"), actor


def categorical():
    module = TensorDictModule(nn.Linear(4, 2), ["observation"], ["logits"])
    actor = ProbabilisticActor(module, ["logits"], distribution_class=OneHotCategorical, return_log_prob=True)
    return GymEnv("CartPole-v1"), actor


def greedy():
    env = batch_of("CartPole-v1")
    spec = env.action_spec_unbatched
    return env, TensorDictSequential(QValueActor(nn.Linear(4, 2), spec=spec), EGreedyModule(spec, 0.5))


def recurrent_with_noise():
    memory = GRUModule(3, 4, in_key="observation", out_key="features")
    head = TensorDictModule(nn.Linear(4, 1), ["features"], ["action"])
    noise = [AdditiveGaussianModule(), OrnsteinUhlenbeckProcessModule(Bounded(-2, 2, (1,)))]
    return batch_of("Pendulum-v1"), TensorDictSequential(memory, head, *noise)


def in_place_on_tensors():
    return Counter(3), acting(nn.Sequential(nn.Hardtanh(inplace=True), nn.Linear(1, 1)))


def in_place_on_arrays():
    return batch_of("Pendulum-v1"), acting(nn.Sequential(nn.ReLU(inplace=True), nn.Linear(3, 1)))


def collector_of(make, capture, steps=3):
    torch.manual_seed(0)
    env, policy = make()
    collector = Collector(env, policy, frames_per_batch=steps * env.batch_size.numel())
    collector._capture = capture
    collector.set_seed(0)
    return collector


def take(collector, count):
    return torch.cat([collector.next() for _ in range(count)], -1)


@pytest.mark.parametrize(
    "make", [squashed, categorical, greedy, recurrent_with_noise, in_place_on_tensors, in_place_on_arrays]
)
def test_replayed_steps_equal_plain_ones(make, replays):
    plain = take(collector_of(make, False), 3)
    assert not replays
    torch.testing.assert_close(take(collector_of(make, True), 3), plain, rtol=1e-4, atol=1e-4)
    assert len(replays) == 9


@pytest.mark.parametrize("cut", [1, 2])
def test_a_resumed_collector_starts_to_replay_at_the_same_step(cut, replays):
    collector, resumed = collector_of(squashed, None), collector_of(squashed, None)
    take(collector, cut)
    state, generator = collector.state_dict(), torch.get_rng_state()
    expected = take(collector, 3 - cut)
    assert len(replays) == 9 - 4
    resumed.load_state_dict(state)
    torch.set_rng_state(generator)
    assert (take(resumed, 3 - cut) == expected).all()


def test_a_rollout_replays_only_once_it_is_long_and_nothing_can_edit_the_policy(replays):
    env, policy = squashed()
    assert env.rollout(6, policy)["action"].requires_grad
    with torch.no_grad():
        env.rollout(4, policy)
        env.rollout(6, policy, lambda *_: None)
        assert not replays
        env.rollout(6, policy)
    assert len(replays) == 2


class Counting(nn.Linear):
    calls = 0

    def forward(self, features):
        Counting.calls += 1
        return super().forward(features)


def hooked():
    layer = nn.Linear(3, 1)
    layer.register_forward_hook(lambda *_: None)
    return layer


@pytest.mark.parametrize(
    "network",
    [
        lambda: nn.Sequential(Counting(3, 1)),
        lambda: lambda seen: seen[..., :1] + random.random(),
        lambda: lambda seen: seen[..., :1] + np.random.default_rng().random(),
        hooked,
        lambda: nn.utils.spectral_norm(nn.Linear(3, 1)),
    ],
)
def test_code_that_may_keep_state_is_called_at_every_step(network, replays):
    collector_of(lambda: (batch_of("Pendulum-v1"), acting(network())), True).next()
    assert not replays


def test_a_hook_on_all_modules_ends_replay(replays):
    collector = collector_of(squashed, True)
    collector.next()
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        collector.next()
    assert len(replays) == 3


def test_a_lazy_policy_is_replayed_once_it_has_weights_however_it_got_them(replays):
    collector, resumed = (collector_of(lambda: (Counter(), acting(nn.LazyLinear(1))), True) for _ in range(2))
    collector.next()
    assert not replays
    resumed.load_state_dict(collector.state_dict())
    assert (take(resumed, 2) == take(collector, 2)).all()
    assert len(replays) == 12


def test_an_error_in_a_replay_is_raised(replays):
    collector = collector_of(categorical, True)
    collector.next()
    nn.init.constant_(collector.policy[0].module.bias, float("nan"))
    with pytest.raises((RuntimeError, ValueError), match="NaN"):
        collector.next()


def test_workers_follow_the_switch_and_the_kept_keys():
    def run(collector, capture):
        collector._capture = capture
        collector.set_seed(0)
        return collector._next_batch().values

    _, policy = squashed()
    keys = ["action", "action_log_prob", ("next", "reward")]
    with MultiSyncCollector([lambda: GymEnv("Pendulum-v1")], policy, frames_per_batch=50) as collector:
        collector._keep_only(keys)
        plain, replayed, again = (run(collector, capture) for capture in (False, True, False))
    assert set(plain) == set(keys)
    torch.testing.assert_close(plain, again, rtol=0, atol=0)
    torch.testing.assert_close(plain, replayed, rtol=1e-3, atol=1e-3)
    assert not torch.equal(plain["action_log_prob"], replayed["action_log_prob"])  # they round differently
