import copy
import json
import os
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
import torch
from tensordict import TensorDict

from rollick._core.saving.states import load_state, save_state
from rollick._core.seeds import seed_chain
from rollick.collectors import Collector
from rollick.data import Categorical, MultiCategorical
from rollick.envs import CompiledEnv, SerialEnv, SpecError, check_env_specs, native
from rollick.training.envs.names import GYMNASIUM_TWINS


def start(state, random):
    state[0] = random.integers(1, 4)


def walk(state, action, random):
    state[0] += action + random.random()
    return state[0], state[0] > 6


def walks(num_envs=None):
    return CompiledEnv(start, walk, num_envs, state_size=1, action_spec=Categorical(2), max_steps=4)


@pytest.mark.parametrize(("name", "twin"), GYMNASIUM_TWINS.items())
def test_a_native_env_equals_gymnasiums_from_the_same_state(name, twin):
    env, reference = getattr(native, name.removeprefix("native/"))(), gymnasium.make(twin)
    check_env_specs(env, steps=20)
    assert env.max_steps == reference.spec.max_episode_steps
    space, spec = reference.observation_space, env.observation_spec["observation"]
    np.testing.assert_allclose([spec.low, spec.high], [space.low, space.high])
    env.set_seed(5)
    np.testing.assert_allclose(env.reset()["observation"], reference.reset(seed=5)[0], atol=1e-6)
    random, endings = np.random.default_rng(0), set()
    limits = {"CartPole": ([-2.5, -2, -0.22, -2], [2.5, 2, 0.22, 2]), "Pendulum": ([-9, -8], [9, 8])}
    limits["Acrobot"] = [-3, -3, -12, -28], [3, 3, 12, 28]
    for _ in range(500):
        env.reset()
        reference.reset()
        env.state = state = random.uniform(*limits.get(type(env).__name__, (space.low, space.high)))
        reference.unwrapped.state = state
        action = env.action_spec.rand()
        action = 1.5 * action if action.is_floating_point() else action  # beyond its bounds too
        after = env.step(TensorDict(action=action))["next"]
        observation, reward, terminated, _, _ = reference.step(
            action.numpy() if action.ndim else action.item()
        )
        np.testing.assert_allclose(after["observation"], observation, atol=1e-5, rtol=1e-5)
        assert after["reward"].item() == pytest.approx(reward, rel=1e-5)
        assert after["terminated"].item() == terminated
        endings.add(bool(terminated))
    assert len(endings) == (1 if "Pendulum" in name else 2)


def test_each_row_equals_the_plain_functions_on_its_own_stream():
    env = walks(3)
    env.set_seed(7)
    steps = env.rollout(20, break_when_any_done=False)
    assert steps["next", "terminated"].any() and steps["next", "truncated"].any()
    for row, seed in zip(steps, seed_chain(7, 3), strict=False):
        random, state, age = np.random.default_rng(seed), np.zeros(1), 0
        start(state, random)
        for step in row:
            assert step["observation"].item() == np.float32(state[0])
            reward, terminated = walk(state, step["action"].item(), random)
            age += 1
            assert step["next", "reward"].item() == step["next", "observation"].item() == np.float32(reward)
            assert (step["next", "terminated"].item(), step["next", "truncated"].item()) == (
                terminated,
                age == 4,
            )
            if terminated or age == 4:
                start(state, random)
                age = 0


def test_a_batch_equals_its_rows_in_a_serial_env_and_a_copy():
    rollouts = []
    for env in (walks(3), SerialEnv(3, walks), copy.deepcopy(walks(3))):
        env.set_seed(2)
        rollouts.append(env.rollout(12, break_when_any_done=False))
    assert (rollouts[0] == rollouts[1]).all() and (rollouts[0] == rollouts[2]).all()


def test_it_goes_on_bit_for_bit(tmp_path):
    first, second = (Collector(walks(2), frames_per_batch=10) for _ in range(2))
    first.set_seed(0)
    first.next()
    save_state(tmp_path / "state", first.state_dict())
    second.load_state_dict(load_state(tmp_path / "state"))
    assert (first.next() == second.next()).all()


def test_bad_input():
    env = walks(2)
    env.reset()
    before = env.state
    for action in ([0, 2], [-1, 0]):
        with pytest.raises(SpecError, match="out of range"):
            env.step(TensorDict({"action": torch.tensor(action)}, [2]))
    assert (env.state == before).all()

    def beyond(state, random):
        state[1] = 1

    with pytest.raises(IndexError):
        CompiledEnv(beyond, walk, 2, state_size=1, action_spec=Categorical(2)).reset()
    with pytest.raises(ValueError, match="num_envs"):
        native.CartPole(0)


def test_each_of_several_choices_is_checked_against_its_own_count():
    def move(state, action, random):
        state[0] += action[0] + action[1]
        action[0] = 9
        return 0.0, False

    env = CompiledEnv(start, move, 2, state_size=1, action_spec=MultiCategorical([2, 3]))
    env.reset()
    assert env.step(TensorDict(action=torch.tensor([[1, 2], [0, 0]]), batch_size=[2]))["action"][0, 0] == 1
    with pytest.raises(SpecError, match="out of range"):
        env.step(TensorDict(action=torch.tensor([[1, 2], [2, 0]]), batch_size=[2]))


def test_it_runs_as_plain_python_for_debugging():
    script = "from rollick.envs import native; env = native.CartPole(2); env.set_seed(0); "
    script += "print(env.rollout(40, break_when_any_done=False)['observation'][:, -1].flatten().tolist())"
    plain = subprocess.check_output(
        [sys.executable, "-c", script], env={**os.environ, "NUMBA_DISABLE_JIT": "1"}
    )
    env = native.CartPole(2)
    env.set_seed(0)
    last = env.rollout(40, break_when_any_done=False)["observation"][:, -1]
    assert json.loads(plain) == pytest.approx(last.flatten().tolist())
