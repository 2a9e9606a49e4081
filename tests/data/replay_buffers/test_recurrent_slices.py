"""With unchanged weights, a recurrent network computes from stored steps what it did while acting."""

import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn

from rollick.collectors import Collector
from rollick.data import LazyTensorStorage, MultiStep, ReplayBuffer, SliceSampler, TensorDictReplayBuffer
from rollick.envs import GymEnv, InitTracker
from rollick.modules import GRUModule, QValueModule, set_recurrent_mode
from rollick.objectives import DQNLoss, HardUpdate


def env_and_policy():
    torch.manual_seed(0)
    memory = GRUModule(4, 8, in_key="observation", out_key="features")
    env = GymEnv("CartPole-v1").append_transform(InitTracker())
    env.append_transform(memory.make_tensordict_primer()).set_seed(0)
    head = TensorDictModule(nn.Linear(8, 2), ["features"], ["action_value"])
    return env, TensorDictSequential(memory, head, QValueModule(spec=env.action_spec))


@pytest.mark.parametrize("kind", [ReplayBuffer, TensorDictReplayBuffer])
@pytest.mark.parametrize("options", [{}, {"truncated_key": None}, {"strict_length": False}])
@torch.no_grad()
def test_no_slice_inherits_the_state_of_the_one_before(kind, options):
    env, policy = env_and_policy()
    buffer = kind(storage=LazyTensorStorage(40), sampler=SliceSampler(slice_len=4, **options))
    buffer.extend(env.rollout(40, policy, break_when_any_done=False))
    sample = buffer.sample(32)
    with set_recurrent_mode(True):
        torch.testing.assert_close(policy(sample.clone())["features"], sample["features"])


@torch.no_grad()
def test_nothing_joins_two_rollouts():
    env, policy = env_and_policy()
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(12), sampler=SliceSampler(slice_len=3))
    for _ in range(3):
        buffer.extend(env.rollout(4, policy))
    assert not buffer["next", "done"].any()
    assert set(buffer.sample(300)["index"].view(-1, 3)[:, 0].tolist()) == {0, 1, 4, 5, 8, 9}
    assert MultiStep(0.9, 3)(buffer[:].exclude("index"))["steps_to_next_obs"].tolist() == [3, 3, 2, 1] * 3


@torch.no_grad()
def test_n_step_targets_have_the_memory_of_acting():
    env, policy = env_and_policy()
    collector = Collector(env, policy, frames_per_batch=7, max_frames_per_traj=5, postproc=MultiStep(0.9, 3))
    batch = torch.cat([collector.next() for _ in range(3)])
    after = batch["next"].select("observation", "recurrent_state", "is_init")
    next_value = policy(after)["action_value"].amax(-1)  # single steps, each from its stored state
    target = batch["next", "reward"].squeeze(-1) + 0.9 ** batch["steps_to_next_obs"] * next_value
    expected = (batch["chosen_action_value"].squeeze(-1) - target).square().mean()
    loss = DQNLoss(policy, action_space="one-hot")
    loss.make_value_estimator(gamma=0.9)
    HardUpdate(loss)
    with set_recurrent_mode(True):
        torch.testing.assert_close(loss(batch)["loss"], expected)
