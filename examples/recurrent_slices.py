"""Recurrent DQN, trained on slices of episodes, on a task that cannot be solved without memory."""

import gymnasium as gym
import numpy as np
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn

from rollick import capture
from rollick.collectors import Collector
from rollick.data import LazyTensorStorage, SliceSampler, TensorDictReplayBuffer
from rollick.envs import ExplorationType, GymWrapper, InitTracker, TransformedEnv, set_exploration_type
from rollick.modules import MLP, EGreedyModule, GRUModule, QValueModule, set_recurrent_mode
from rollick.objectives import DQNLoss, SoftUpdate

SLICES, SLICE_LEN = 32, 8  # gradients stay within a slice, so one must span the sign and the reward


class Recall(gym.Env):
    """Shows a sign on its first three steps, and pays 1 for naming it on the tenth. Chance earns 0.5."""

    observation_space = gym.spaces.Box(-1, 1, (2,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.sign, self.steps = self.np_random.choice([-1, 1]), 0
        return np.float32([self.sign, 0]), {}

    def step(self, action):
        self.steps += 1
        is_last = self.steps == 10
        return (
            np.float32([self.sign * (self.steps < 3), self.steps / 10]),
            float(is_last and action == (self.sign > 0)),
            is_last,
            False,
            {},
        )


def main(total_frames=5_000, seed=0):
    """Train, and return the mean return of fifty greedy episodes."""
    torch.manual_seed(seed)
    memory = GRUModule(input_size=2, hidden_size=64, in_key="observation", out_key="features")
    env = TransformedEnv(GymWrapper(Recall()), InitTracker())
    env.append_transform(memory.make_tensordict_primer())  # carries the state from step to step
    env.set_seed(seed)
    head = MLP(64, 2, num_cells=[64], activation_class=nn.ReLU)
    actor = TensorDictSequential(
        memory, TensorDictModule(head, ["features"], ["action_value"]), QValueModule(spec=env.action_spec)
    )
    explorer = EGreedyModule(env.action_spec, eps_end=0.05, annealing_num_steps=max(total_frames // 4, 1))
    collector = Collector(
        env, TensorDictSequential(actor, explorer), frames_per_batch=100, total_frames=total_frames
    )
    buffer = TensorDictReplayBuffer(
        storage=LazyTensorStorage(10_000),
        sampler=SliceSampler(slice_len=SLICE_LEN),
        batch_size=SLICES * SLICE_LEN,
    )
    loss = DQNLoss(actor, action_space=env.action_spec, double_dqn=True, loss_function="smooth_l1")
    loss.make_value_estimator(gamma=0.98)
    updater = SoftUpdate(loss, tau=0.05)
    optimizer = torch.optim.Adam(loss.parameters(), lr=2e-3)

    @capture
    def update(batch):
        with set_recurrent_mode(True):  # runs along each slice, from the state stored at its start
            loss(batch)["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
        updater.step()

    for steps in collector:
        buffer.extend(steps)
        explorer.step(steps.numel())
        for _ in range(15):
            update(buffer.sample().reshape(SLICES, SLICE_LEN))

    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        score = sum(env.rollout(10, actor)["next", "reward"].sum().item() for _ in range(50)) / 50
    collector.shutdown()
    return score


if __name__ == "__main__":
    print(f"Mean return: {main():.2f} of 1")
