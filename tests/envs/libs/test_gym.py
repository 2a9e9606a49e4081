import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from tensordict import TensorDict

from rollick._core.saving.states import load_state, save_state
from rollick.collectors import Collector
from rollick.envs import (
    GymEnv,
    GymWrapper,
    SerialEnv,
    SpecError,
    StepCounter,
    TransformedEnv,
    check_env_specs,
    native,
    to_gymnasium,
)
from tests.envs.toy_envs import Agents, Counter, SelfResetting, Wanderer


def seeded_rollout(env, steps, seed=3):
    env.set_seed(seed)
    return env.rollout(steps, break_when_any_done=False)


class Counting(gymnasium.Env):
    observation_space = spaces.Dict(count=spaces.Box(0, 99, (1,)))
    action_space = spaces.Discrete(2)

    def __init__(self, length=3):
        self.length = length

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 1
        return {"count": np.ones(1, np.float32)}, {}

    def step(self, action):
        self.count += 1
        return {"count": np.full(1, self.count, np.float32)}, 1.0, self.count > self.length, False, {}


class Echo(gymnasium.Env):
    """Shows the action that it was given."""

    def __init__(self, space):
        self.observation_space, self.action_space = spaces.Dict(seen=space), space

    def reset(self, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return {"seen": action}, 0, False, False, {}


@pytest.mark.parametrize(
    ("name", "options", "key"),
    [
        ("CartPole-v1", {}, "observation"),
        ("Pendulum-v1", {"max_episode_steps": 20}, "observation"),
        ("Hopper-v5", {}, "observation"),
        ("ALE/Pong-v5", {"max_episode_steps": 20, "frameskip": 4}, "pixels"),
    ],
)
def test_a_rollout_equals_a_loop_over_the_simulator(name, options, key):
    env = GymEnv(name, categorical_action_encoding=True, **options)
    check_env_specs(env)
    steps = seeded_rollout(env, 70)
    assert steps["next", "done"].sum() >= 2
    bare = gymnasium.make(name, **options)
    bare.reset(seed=3)
    observation, _ = bare.reset()
    for step in steps:
        assert np.array_equal(step[key], observation)
        observation, reward, terminated, truncated, _ = bare.step(step["action"].numpy()[()])
        assert np.array_equal(step["next", key], observation) and step["next", "reward"] == np.float32(reward)
        assert [step["next", flag].item() for flag in ("terminated", "truncated")] == [terminated, truncated]
        if terminated or truncated:
            observation, _ = bare.reset()


@pytest.mark.parametrize("categorical", [True, False])
@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(-1, 1, (2, 3)),
        spaces.Box(0, 9, (), np.int32),
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([[2, 3], [4, 5]], start=[[1, 1], [0, 2]]),
        spaces.MultiBinary(3),
        spaces.Text(4),
        spaces.Tuple([spaces.Discrete(2)] * 2),
        spaces.Tuple([spaces.Discrete(2), spaces.Dict(b=spaces.Box(0, 1), a=spaces.MultiBinary(2))]),
    ],
    ids=str,
)
def test_every_space_makes_the_round_trip(space, categorical):
    env = GymWrapper(Echo(space), categorical)
    check_env_specs(env)
    steps = env.rollout(5)
    same = steps["action"] == steps["next", "seen"]
    assert same is True or same.all()


def test_spaces_of_no_fixed_shape_are_refused():
    with pytest.raises(TypeError, match="Sequence"):
        GymWrapper(Echo(spaces.Sequence(spaces.Discrete(2))))


@pytest.mark.parametrize("mode", list(AutoresetMode))
@pytest.mark.parametrize("vector", [SyncVectorEnv, AsyncVectorEnv])
def test_every_row_of_a_vector_env_is_a_real_step(vector, mode):
    options = {"context": "fork"} if vector is AsyncVectorEnv else {}
    makers = [lambda: Counting(3), lambda: Counting(9)]
    with TransformedEnv(GymWrapper(vector(makers, autoreset_mode=mode, **options)), StepCounter(4)) as env:
        steps = seeded_rollout(env, 7)
    assert steps["count"].squeeze(-1).tolist() == [[1, 2, 3, 1, 2, 3, 1], [1, 2, 3, 4, 1, 2, 3]]
    assert torch.equal(steps["next", "count"], steps["count"] + 1)


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_a_vector_env_equals_its_envs_in_a_serial_env(mode):
    vector = gymnasium.make_vec("CartPole-v1", 3, "sync", vector_kwargs={"autoreset_mode": mode})
    serial = SerialEnv(3, lambda: GymEnv("CartPole-v1"))
    assert (seeded_rollout(GymWrapper(vector), 80) == seeded_rollout(serial, 80)).all()


def test_ataris_own_vector_env_gives_real_steps():
    import ale_py  # noqa: F401

    env = GymWrapper(gymnasium.make_vec("ALE/Breakout-v5", 2, max_num_frames_per_episode=80, noop_max=8))
    steps = seeded_rollout(env, 50)
    goes_on = ~steps["next", "done"][:, :-1, 0]
    assert (~goes_on).sum() >= 2
    same = (steps["next", "observation"][:, :-1] == steps["observation"][:, 1:]).flatten(2).all(-1)
    assert torch.equal(same, goes_on)


def test_a_vector_env_that_cannot_reset_one_row_is_refused():
    with pytest.raises(ValueError, match="vectorization_mode='sync'"):
        GymWrapper(gymnasium.make_vec("CartPole-v1", 2))


def test_a_subclass_may_call_super():
    class Shaped(GymEnv):
        def _step(self, tensordict):
            after = super()._step(tensordict)
            return after.set("reward", 2 * after["reward"])

    shaped, plain = seeded_rollout(Shaped("CartPole-v1"), 60), seeded_rollout(GymEnv("CartPole-v1"), 60)
    plain["next", "reward"] *= 2
    assert (shaped == plain).all()


def test_pixels_and_skipped_frames():
    env = GymEnv("CartPole-v1", from_pixels=True, pixels_only=False, frame_skip=2)
    check_env_specs(env)
    step = env.rollout(1)[0]
    assert step["pixels"].shape == (400, 600, 3) and step["next", "reward"] == 2


@pytest.mark.parametrize("name", ["CartPole-v1", "HalfCheetah-v5", "ALE/Pong-v5"])
def test_a_saved_env_goes_on_exactly_or_says_so(name, tmp_path):
    first, second = (Collector(GymEnv(name), frames_per_batch=30) for _ in range(2))
    first.set_seed(0)
    first.next()
    save_state(tmp_path / "state", first.state_dict())
    if name.startswith("ALE"):
        with pytest.warns(UserWarning, match="could not be restored exactly"):
            second.load_state_dict(load_state(tmp_path / "state"))
        assert second.next()["collector", "traj_ids"][0] == 1
    else:
        second.load_state_dict(load_state(tmp_path / "state"))
        assert (first.next() == second.next()).all()


def test_a_wrong_action_is_named():
    env = GymEnv("CartPole-v1")
    env.reset()
    with pytest.raises(SpecError, match="not one-hot"):
        env.step(TensorDict(action=torch.tensor([1, 1])))


@pytest.mark.filterwarnings("ignore:.*WARN")
@pytest.mark.parametrize(
    "make",
    [
        native.CartPole,
        native.Pendulum,
        Wanderer,
        lambda: TransformedEnv(GymEnv("CartPole-v1"), StepCounter(9)),
    ],
)
def test_gymnasiums_checker_passes(make):
    env = to_gymnasium(make())
    check_env(env, skip_render_check=True)
    assert env.observation_space.contains(env.reset(seed=0)[0])


def test_a_batch_comes_back_whole_from_gymnasium():
    def batch():
        return SerialEnv(
            2, Counter, create_env_kwargs=[{"length": 2}, {"length": 3, "ends_with": "truncated"}]
        )

    assert (seeded_rollout(GymWrapper(to_gymnasium(batch())), 9) == seeded_rollout(batch(), 9)).all()
    with pytest.raises(ValueError, match="one reward"):
        to_gymnasium(Agents())


def test_stable_baselines3_trains_on_one():
    from stable_baselines3 import PPO

    model = PPO("MlpPolicy", to_gymnasium(native.CartPole()), n_steps=256, learning_rate=3e-3, seed=0).learn(
        2048
    )
    returns = [episode["r"] for episode in model.ep_info_buffer]
    assert np.mean(returns[-5:]) > 1.5 * np.mean(returns[:10])


def test_gymnasium_is_never_shown_a_placeholder():
    env = to_gymnasium(SelfResetting(2, "truncated", auto_reset=True))
    env.reset()
    assert [env.step(np.zeros(1, np.float32))[0].item() for _ in range(2)] == [2, 2]


@pytest.mark.parametrize("fault", ["reset_mask", "final_obs"])
def test_a_vector_env_that_breaks_its_mode_is_caught(fault):
    vector = to_gymnasium(SerialEnv(2, Counter, create_env_kwargs=[{"length": 2}, {"length": 9}]))
    reset, step = vector.reset, vector.step
    if fault == "reset_mask":
        vector.reset = lambda seed=None, options=None: reset(seed=seed)
    else:
        vector.step = lambda actions: (*step(actions)[:4], {})
    with pytest.raises(RuntimeError, match=fault):
        seeded_rollout(TransformedEnv(GymWrapper(vector), StepCounter(3)), 6)
