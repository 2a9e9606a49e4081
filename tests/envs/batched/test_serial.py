import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from rollick._core.saving.states import load_state, save_state
from rollick.collectors import Collector
from rollick.envs import GymEnv, GymWrapper, SerialEnv, SpecError, native
from rollick.envs.batched.gym_rows import GymRows


class Scribbler(gymnasium.Env):
    """All of its instances write into one observation array, and it overwrites the action that it is given."""

    shared = np.zeros(2, np.float32)
    observation_space = spaces.Box(-np.inf, np.inf, (2,))

    def __init__(self, action_space, shown=lambda array: array, reward=float):
        self.action_space, self.shown, self.reward = action_space, shown, reward

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = int(self.np_random.integers(1, 5))
        self.shared[:] = self.left, self.np_random.random()
        return self.shared, {}

    def step(self, action):
        assert action in self.action_space
        self.left -= 1
        self.shared[:] = self.left, np.sum(action)
        if isinstance(action, np.ndarray):
            action[...] = 0
        terminated, truncated = [(True, False), (False, True), (True, True)][self.np_random.integers(3)]
        is_over = not self.left
        return (
            self.shown(self.shared),
            self.reward(self.left),
            is_over and terminated,
            is_over and truncated,
            {},
        )


class OneByOne(GymWrapper):
    def _reset(self, tensordict):
        return super()._reset(tensordict)


def writes_straight(env):
    return isinstance(getattr(env._stepper().step, "__self__", None), GymRows)


@pytest.mark.parametrize("categorical", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        lambda row: {"action_space": spaces.Discrete(3, start=-1)},
        lambda row: {"action_space": spaces.Discrete(3, start=row), "reward": int},
        lambda row: {"action_space": spaces.MultiDiscrete([2, 3]), "shown": list},
        lambda row: {"action_space": spaces.Box(-1, 1, (2,)), "shown": np.float64, "reward": np.float32},
        lambda row: {"action_space": spaces.Box(-1, 1 + row, (2, 1), np.float64)},
        lambda row: {"action_space": spaces.Box(-1, 1, ())},
        lambda row: {"action_space": spaces.Box(-3, 3, (2,), np.int16)},
    ],
)
def test_rows_that_write_straight_into_the_batch_equal_rows_stepped_one_by_one(
    options, categorical, tmp_path
):
    def collector(wrapper):
        rows = [lambda row=row: wrapper(Scribbler(**options(row)), categorical) for row in range(3)]
        env = SerialEnv(3, rows)
        assert writes_straight(env) == (wrapper is GymWrapper)
        return Collector(env, frames_per_batch=33)

    straight, plain, resumed = collector(GymWrapper), collector(OneByOne), collector(GymWrapper)
    straight.set_seed(0), plain.set_seed(0)
    torch.testing.assert_close(straight.next().to_dict(), plain.next().to_dict(), atol=0, rtol=0)
    save_state(tmp_path / "state", straight.state_dict())
    resumed.load_state_dict(load_state(tmp_path / "state"))
    expected = plain.next()
    assert (straight.next() == expected).all() and (resumed.next() == expected).all()


def test_rows_that_write_straight_keep_their_checks():
    rows = [{}, {"shown": lambda array: array[:1]}]
    env = SerialEnv(2, lambda **row: GymWrapper(Scribbler(spaces.Discrete(2), **row)), create_env_kwargs=rows)
    with pytest.raises(SpecError, match=r"(?s)the shape \(1,\).*env 1 of the batch"):
        env.rollout(1)
    env = SerialEnv(2, lambda: GymEnv("CartPole-v1", categorical_action_encoding=True))
    with pytest.raises(SpecError, match=r"(?s)out of range.*env 1 of the batch"):
        env.step(env.reset().set("action", torch.tensor([1, -1])))


@pytest.mark.parametrize(
    "make",
    [
        lambda: GymEnv("Pendulum-v1"),
        lambda: SerialEnv(2, lambda: GymEnv("Pendulum-v1")),
        lambda: native.Pendulum(2),
    ],
)
def test_a_bfloat16_action_is_refused_with_the_mend(make):
    env = make()
    with pytest.raises(SpecError, match="cast it to float32"):
        env.step(env.reset().set("action", env.action_spec.rand().bfloat16()))
