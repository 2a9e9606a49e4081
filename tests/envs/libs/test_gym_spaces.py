"""What a simulator gives arrives whole and under its own name, and what it takes lies in its space."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from tensordict import TensorDict

from rollick.data import OneHot
from rollick.envs import GymWrapper, SerialEnv, SpecError, check_env_specs, native, to_gymnasium
from tests.random_spaces import REFUSED_NAMES, Recorder, nested, numbers_of

BATCHES = {
    "alone": lambda env, categorical: GymWrapper(env, categorical),
    "serial": lambda env, categorical: SerialEnv(1, lambda: GymWrapper(env, categorical)),
    "vector": lambda env, categorical: GymWrapper(SyncVectorEnv([lambda: env]), categorical),
}


def numbers_in(step, specs):
    leaves = [
        step[key].argmax(-1) if isinstance(spec, OneHot) else step[key]
        for key, spec in specs.items(True, True)
    ]
    return [number for leaf in leaves for number in leaf.flatten().tolist()]


@pytest.mark.filterwarnings("ignore:.*Casting input")
@settings(max_examples=120)
@given(nested(), nested(names=["move", "turn"]), st.booleans(), st.sampled_from(list(BATCHES)))
def test_every_number_of_any_space_arrives_whole(observation_space, action_space, categorical, batch):
    recorder = Recorder(observation_space, action_space)
    env = BATCHES[batch](recorder, categorical)
    check_env_specs(env, seed=0)
    recorder.steps.clear()
    steps = env.rollout(7, break_when_any_done=False).reshape(-1)
    for step, (before, action, after) in zip(steps, recorder.steps, strict=True):
        assert numbers_in(step, env.observation_spec) == numbers_of(observation_space, before)
        assert numbers_in(step["next"], env.observation_spec) == numbers_of(observation_space, after)
        assert numbers_in(step, env.full_action_spec) == numbers_of(action_space, action)


@pytest.mark.parametrize("name", [*REFUSED_NAMES, "_reset"])
@pytest.mark.parametrize("batch", BATCHES.values(), ids=BATCHES)
def test_an_observation_under_a_name_that_steps_use_is_refused(name, batch):
    seen = spaces.Dict({name: spaces.Box(0, 1)})
    with pytest.raises(SpecError, match=f"observation called '{name}'"):
        batch(Recorder(seen, spaces.Discrete(2)), True)
    if name != "_reset":
        assert ("group", name) in batch(Recorder(spaces.Dict(group=seen), spaces.Discrete(2)), True).reset()


def test_an_observation_named_like_a_part_of_the_action_is_refused():
    space = spaces.Dict(gripper=spaces.Box(0, 1))
    with pytest.raises(SpecError, match="observation called 'gripper'"):
        GymWrapper(Recorder(space, space))


def showing(space, value):
    return GymWrapper(
        gymnasium.wrappers.TransformObservation(Recorder(space, space), lambda _: value, space), True
    )


@pytest.mark.parametrize(
    ("space", "value"),
    [
        (spaces.Box(0, 255, (2,), np.uint8), np.array([0.25, 0.75])),
        (spaces.Box(0, 255, (2,), np.uint8), np.array([1, 256])),
        (spaces.Box(0, 255, (2,), np.uint8), np.array([1, -1], np.int8)),
        (spaces.Box(0, 9, (2,), np.int64), [np.nan, 1]),
        (spaces.Box(0, 1, (2,), bool), [0, 2]),
        (spaces.MultiBinary(2), [0.5, 1]),
        (spaces.MultiDiscrete([3, 3]), [0.5, 1]),
        (spaces.Discrete(3), 1.5),
    ],
    ids=str,
)
def test_values_that_the_declared_dtype_would_change_are_refused(space, value):
    with pytest.raises(SpecError, match="its space has the dtype"):
        showing(space, value).reset()
    whole = np.ones(space.shape, np.float64)
    assert showing(space, whole).reset()["observation"].tolist() == whole.tolist()


@pytest.mark.parametrize(
    ("make", "action"),
    [
        (lambda: GymWrapper(Recorder(spaces.Discrete(2), spaces.Box(-9, 9, (1,), np.int8))), [0.5]),
        (lambda: GymWrapper(Recorder(spaces.Discrete(2), spaces.Box(-9, 9, (1,), np.int8))), [257.0]),
        (lambda: GymWrapper(Recorder(spaces.Discrete(2), spaces.Discrete(2)), True), 0.5),
        (lambda: GymWrapper(Recorder(spaces.Discrete(2), spaces.MultiDiscrete([2]))), [0.5]),
        (native.CartPole, 0.5),
    ],
)
def test_an_action_is_not_rounded_on_a_later_step_either(make, action):
    actions = iter([torch.zeros_like(torch.tensor(action)), torch.tensor(action)])
    with pytest.raises(SpecError, match="takes only int"):
        make().rollout(2, lambda step: step.update(TensorDict(action=next(actions))))


@given(nested(names=["a", "b"]))
def test_the_way_back_to_gymnasium_keeps_every_value_in_its_space(space):
    space.seed(0)
    assume(all(space.sample() in space for _ in range(20)))  # before Gymnasium 1.4, some of int8 are not
    env = to_gymnasium(GymWrapper(Recorder(space, spaces.Discrete(2)), True))
    assert env.observation_space.contains(env.reset(seed=0)[0])
    assert env.observation_space.contains(env.step(0)[0])
