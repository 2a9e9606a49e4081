"""An encoder of your own, for an observation that is a set: its rows come in no order.

In this folder:

    rollick train ppo py:set_encoder:Crowd --encoder py:set_encoder:SetEncoder --gamma 0.8 --out runs/crowd
    rollick export runs/crowd runs/crowd.pt2 --trust
"""

import gymnasium
import numpy as np
from gymnasium import spaces
from torch import nn


class Crowd(gymnasium.Env):
    """Walk to the one marked person. Each row is someone's offset from the walker, and their mark."""

    action_space = spaces.Box(-0.2, 0.2, (2,), np.float32)

    def __init__(self, people=16):
        self.observation_space = spaces.Box(-10, 10, (people, 3), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.people = self.np_random.uniform(-1, 1, self.observation_space.shape).astype(np.float32)
        self.people[:, 2] = np.arange(len(self.people)) == 0
        self.steps = 0
        return self.np_random.permutation(self.people), {}

    def step(self, action):
        self.people[:, :2] -= action
        self.steps += 1
        distance = float(np.linalg.norm(self.people[0, :2]))
        info = {"is_success": distance < 0.1}
        return self.np_random.permutation(self.people), -distance, False, self.steps == 20, info


class SetEncoder(nn.Module):
    """The same layers read every row, and their maximum forgets the order (Qi et al., 2017)."""

    def __init__(self, observation_spec):
        super().__init__()
        row_size = observation_spec["observation"].shape[-1]
        self.layers = nn.Sequential(nn.Linear(row_size, 32), nn.ReLU(), nn.Linear(32, 32))

    def forward(self, observations):
        return self.layers(observations["observation"]).amax(1)
