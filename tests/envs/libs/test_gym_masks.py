"""Random actions obey a mask, wherever the env puts it."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

from rollick.collectors import Collector
from rollick.envs import GymEnv, GymWrapper, SerialEnv, SpecError, check_env_specs

SPACES = [
    spaces.Discrete(4, start=2),
    spaces.MultiDiscrete([2, 2]),
    spaces.MultiDiscrete([2, 3], start=[1, 1]),
]


class Rules(gymnasium.Env):
    """Allows one random option of each choice, and says which in its ``place``."""

    def __init__(self, action_space, place, in_parts=False):
        self.action_space, self.place, self.in_parts = action_space, place, in_parts
        self.counts = np.atleast_1d(
            getattr(action_space, "nvec", None) if action_space.shape else action_space.n
        )
        self.observation_space = spaces.Box(0, 9, (1,))
        if place == "observation":
            parts = spaces.Tuple(spaces.MultiBinary(count) for count in self.counts.tolist())
            mask = parts if in_parts else spaces.MultiBinary(int(self.counts.sum()))
            self.observation_space = spaces.Dict(observation=self.observation_space, action_mask=mask)
        if place == "method":
            self.action_masks = self.mask

    def mask(self):
        parts = [
            np.int8(np.arange(count) == legal) for count, legal in zip(self.counts, self.legal, strict=True)
        ]
        return tuple(parts) if self.in_parts else np.concatenate(parts)

    def shown(self):
        self.legal, time = self.np_random.integers(self.counts), np.float32([self.time])
        info = {"action_mask": self.mask()} if self.place == "info" and self.time < 3 else {}
        return {
            "observation": time,
            "action_mask": self.mask(),
        } if self.place == "observation" else time, info

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.shown()

    def step(self, action):
        assert (action - self.action_space.start == self.legal).all(), "an illegal action"
        self.time += 1
        observation, info = self.shown()
        return observation, 0.0, self.time == 3, False, info


@pytest.mark.parametrize("in_parts", [False, True])
@pytest.mark.parametrize("place", ["observation", "info", "method"])
@pytest.mark.parametrize("space", SPACES, ids=str)
def test_random_actions_obey_the_mask(space, place, in_parts):
    def make(categorical=True):
        return GymWrapper(Rules(space, place, in_parts), categorical, action_mask=True)

    for env in (make(categorical=False), SerialEnv(2, make)):
        check_env_specs(env, steps=7)
        env.rand_step(env.reset())
    steps = Collector(env, frames_per_batch=14).next()
    assert set(env.observation_keys) == {"observation", "action_mask"}
    assert (steps["action_mask"].sum(-1) == np.size(space.start)).all()


def test_a_mask_is_ignored_only_with_a_warning_or_by_choice(recwarn):
    name = max(name for name in gymnasium.registry if name.startswith("Taxi"))
    assert "action_mask" not in GymEnv(name, action_mask=False).reset()
    assert "action_mask" not in GymEnv("CartPole-v1", action_mask=True).reset()
    assert not recwarn
    with pytest.warns(UserWarning, match="action_mask=True"):
        assert "action_mask" not in GymEnv(name).reset()
    steps = GymEnv(name, action_mask=True).rollout(50)
    assert (steps["action"] <= steps["action_mask"]).all()


def test_a_vector_env_obeys_a_mask_in_its_observations_and_refuses_any_other():
    def vector(place):
        return GymWrapper(SyncVectorEnv([lambda: Rules(SPACES[2], place)] * 2), action_mask=True)

    check_env_specs(vector("observation"), steps=7)
    for place in ("info", "method"):
        with pytest.raises(ValueError, match="Use SerialEnv"):
            vector(place)


def test_a_mask_of_the_wrong_size_is_named():
    env = Rules(SPACES[0], "info")
    env.action_space = spaces.Discrete(5)
    with pytest.raises(SpecError, match=r"4 flags\. Give 5"):
        GymWrapper(env, action_mask=True).reset()
