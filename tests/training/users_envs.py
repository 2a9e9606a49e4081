"""Envs as users bring them. Tests name them as ``py:tests.training.users_envs:Name``."""

import os
import random
import time

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDict

from rollick.data import Bounded, Composite, Unbounded
from rollick.envs import EnvBase

PREFIX = "py:tests.training.users_envs:"


class Corridor(gymnasium.Env):
    """Pays 1 for each of 2 to 9 steps, whatever is done."""

    observation_space = spaces.Box(0, 10, (2,))
    action_space = spaces.Discrete(2)

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.draw_length()
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.left -= 1
        return self.observe(), 1.0, self.left == 0, False, {}

    def draw_length(self):
        return int(self.np_random.integers(2, 10))

    def observe(self):
        return np.array([self.left, 1], np.float32)

    def render(self):
        return np.full((15, 21, 3), 25 * self.left, np.uint8) if self.render_mode else None


class Endless(Corridor):
    def step(self, action):
        return self.observe(), 1.0, False, False, {}


class Unseeded(Corridor):
    def draw_length(self):
        return random.randrange(2, 10)


class OutOfBounds(Corridor):
    def observe(self):
        return np.array([self.left, 11 * (self.left == 1)], np.float32)


class Broken(Corridor):
    def step(self, action):
        raise KeyError("wheel")


class Stuck(Corridor):
    def step(self, action):
        time.sleep(600)


class DiesOnce(Corridor):
    """Ends the first process that steps it, and leaves the file ``mark``."""

    def __init__(self, mark):
        self.mark = mark

    def step(self, action):
        try:
            os.close(os.open(self.mark, os.O_CREAT | os.O_EXCL))
        except FileExistsError:
            return super().step(action)
        os._exit(1)


class InParts(Corridor):
    observation_space = spaces.Dict(
        {"left": spaces.Discrete(10), "arm": spaces.Dict({"angles": spaces.Box(-10, 10, (2, 2), np.float64)})}
    )
    action_space = spaces.MultiDiscrete([2, 3])

    def observe(self):
        return {"left": self.left, "arm": {"angles": np.array([[self.left, 1.0], [-2.0, -self.left]])}}


class InTuple(Corridor):
    observation_space = spaces.Tuple([spaces.Discrete(10), spaces.Box(0, 10, (2,))])
    action_space = spaces.Box(np.array([-1, 2], np.float32), np.array([0, np.inf], np.float32))

    def observe(self):
        return self.left, super().observe()


class FromFive(Corridor):
    observation_space = spaces.Discrete(10, start=5)
    action_space = spaces.Discrete(3, start=-1)

    def observe(self):
        return self.left + 5


class Screen(Corridor):
    observation_space = spaces.Box(0, 255, (40, 50, 3), np.uint8)
    action_space = spaces.Box(-1, 1, (1,))

    def observe(self):
        return self.np_random.integers(256, size=(40, 50, 3), dtype=np.uint8)


class Walk(EnvBase):
    """A noisy walk of seven steps, with the state that an exact resume needs."""

    def __init__(self):
        super().__init__()
        self.observation_spec = Composite(position=Unbounded((1,)))
        self.action_spec = Bounded(-1, 1, (1,))
        self.generator, self.steps = torch.Generator(), 0

    def _set_seed(self, seed):
        self.generator.manual_seed(seed)

    def _reset(self, tensordict):
        self.steps = 0
        return TensorDict(position=torch.randn(1, generator=self.generator))

    def _step(self, tensordict):
        self.steps += 1
        position = tensordict["position"] + tensordict["action"] + torch.randn(1, generator=self.generator)
        return TensorDict(
            position=position, reward=-position.abs(), terminated=torch.tensor([self.steps == 7])
        )

    def state_dict(self):
        return {"generator": self.generator.get_state(), "steps": self.steps}

    def load_state_dict(self, state):
        self.generator.set_state(state["generator"])
        self.steps = state["steps"]


def three_corridors():
    return gymnasium.vector.SyncVectorEnv([Corridor] * 3)


def corridors(num_envs):
    return gymnasium.vector.SyncVectorEnv([Corridor] * num_envs)


def not_an_env():
    return 3
