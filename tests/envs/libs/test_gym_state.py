"""What outlives an episode in a Gymnasium env: its generator, and its wrappers' running statistics."""

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import AutoresetMode

from rollick._core.saving.states import load_state, save_state
from rollick.collectors import Collector
from rollick.envs import GymEnv, GymWrapper, ParallelEnv, SerialEnv, StepCounter, TransformedEnv, VecNorm


class Noise(gymnasium.Env):
    observation_space, action_space = (
        gymnasium.spaces.Box(0, 1, (1,), np.float64),
        gymnasium.spaces.Discrete(2),
    )

    def __init__(self, generator):
        self.generator = generator

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.np_random = self.generator(seed)
        return self.np_random.random(1), {}

    def step(self, action):
        return self.np_random.random(1), 1.0, self.np_random.random() < 0.2, False, {}


def pendulum():
    return gymnasium.make("Pendulum-v1", max_episode_steps=5)


ENVS = {
    "RandomState": lambda: Noise(np.random.RandomState),
    "Philox": lambda: Noise(lambda seed: np.random.Generator(np.random.Philox(seed))),
    "NormalizeReward": lambda: wrappers.NormalizeReward(pendulum()),
    "NormalizeObservation": lambda: wrappers.FrameStackObservation(
        wrappers.NormalizeObservation(pendulum()), 2
    ),
}


@pytest.mark.filterwarnings("error:.*restored exactly")
@pytest.mark.parametrize("steps", [10, 12], ids=["between episodes", "within one"])
@pytest.mark.parametrize("make", ENVS.values(), ids=ENVS)
def test_a_resume_is_exact(make, steps, tmp_path):
    first, second = (
        Collector(SerialEnv(2, lambda: GymWrapper(make())), frames_per_batch=2 * steps) for _ in "12"
    )
    first.set_seed(0)
    first.next()
    save_state(tmp_path / "state", first.state_dict())
    second.load_state_dict(load_state(tmp_path / "state"))
    assert (first.next() == second.next()).all()


@pytest.mark.parametrize("name", ["RandomState", "NormalizeReward"])
def test_an_episode_that_cannot_be_played_again_says_so_and_goes_on(name):
    first, second = GymWrapper(ENVS[name]()), GymWrapper(ENVS[name]())
    first.rollout(1)
    saved = first._state_dict()
    if name == "RandomState":
        saved["state"]["is_whole"] = False
    else:  # as the first release saved it
        del saved["state"]["statistics"], saved["state"]["start"]["statistics"]
    assert not second._load_state_dict(saved)
    assert second.rollout(1).shape == (1,)


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_a_reset_of_one_row_leaves_the_others_returns_in_the_vector_normalize_reward(mode):
    vector = gymnasium.make_vec("CartPole-v1", 3, "sync", vector_kwargs={"autoreset_mode": mode})
    normalizer = wrappers.vector.NormalizeReward(vector, gamma=1.0)
    env = TransformedEnv(GymWrapper(normalizer), StepCounter(20))
    env.set_seed(0)
    counts = env.rollout(70, break_when_any_done=False)["next", "step_count"]
    assert len({tuple(row.flatten().tolist()) for row in counts}) == 3
    if mode is not AutoresetMode.SAME_STEP:  # where the wrapper itself counts 0 on a terminating step
        # Before Gymnasium 1.3, it carries the last reward of an episode into the next.
        carried = int(gymnasium.__version__.startswith(("1.1.", "1.2.")))
        assert normalizer.accumulated_reward.tolist() == (counts[:, -1, 0] + carried).tolist()
    assert normalizer.return_rms.mean > 0.8 * counts.double().mean()


def test_an_env_says_what_it_scales_by_running_statistics():
    def normalized():
        return GymWrapper(wrappers.NormalizeObservation(pendulum()))

    frozen = wrappers.NormalizeReward(pendulum())
    frozen.update_running_mean = False
    vector = gymnasium.make_vec("Pendulum-v1", 2, "sync", wrappers=[wrappers.NormalizeReward])
    assert GymEnv("Pendulum-v1")._running_statistics() == GymWrapper(frozen)._running_statistics() == set()
    assert GymWrapper(vector)._running_statistics() == {"reward"}
    batch = TransformedEnv(SerialEnv(2, normalized), VecNorm(["reward"]))
    assert batch._running_statistics() == {"observation", "reward"}
    with ParallelEnv(1, normalized) as parallel:
        assert parallel._running_statistics() == {"observation"}


def test_ataris_vector_env_takes_any_seed():
    import ale_py  # noqa: F401

    with GymWrapper(gymnasium.make_vec("ALE/Pong-v5", 1)) as env:
        env.set_seed(2**31)
        assert env.rollout(2).shape == (1, 2)
