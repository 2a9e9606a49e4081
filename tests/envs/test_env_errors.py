"""Specs that clash, values that break them, and calls out of order."""

import itertools

import pytest
import torch
from tensordict import TensorDict

from rollick.data import Bounded, Categorical, Composite, Unbounded
from rollick.envs import EnvBase, RewardSum, SerialEnv, SpecError, check_env_specs
from tests.envs.toy_envs import Agents, Counter, NumpyCounter, flag

EXCLUSIVE = [*itertools.combinations(("observation", "reward", "done"), 2), ("action", "state")]


def add(env, name, key):
    spec = getattr(env, f"full_{name}_spec").clone()
    spec[key] = flag()
    setattr(env, f"full_{name}_spec", spec)


def returning(**values):
    class Odd(Counter):
        def _step(self, tensordict):
            return super()._step(tensordict).update(values)

    return Odd()


@pytest.mark.parametrize("key", ["shared", ("group", "shared")])
@pytest.mark.parametrize(("first", "second"), EXCLUSIVE)
def test_a_key_belongs_to_one_spec(first, second, key):
    class Clashing(Counter):
        def __init__(self):
            super().__init__()
            add(self, first, key)
            add(self, second, key)

    words = f"shared.* is in both {first}_spec and {second}_spec"
    with pytest.raises(RuntimeError, match=words):
        Clashing()

    env = Counter()
    add(env, second, key)
    before = env.specs.clone()
    with pytest.raises(SpecError, match=words):
        add(env, first, key)
    assert env.specs == before


def test_state_may_repeat_an_observation():
    env = Counter()
    env.state_spec = env.observation_spec.clone()
    check_env_specs(env)
    assert env.state_keys == ["observation"]


def test_a_key_is_not_both_a_leaf_and_a_group():
    with pytest.raises(
        SpecError, match="'observation' is a leaf in observation_spec and a group in reward_spec"
    ):
        add(Counter(), "reward", ("observation", "bonus"))


def test_a_change_below_a_transform_is_checked_against_it():
    base = Counter()
    env = base.append_transform(RewardSum())
    with pytest.raises(SpecError, match=r"'episode_reward'.*RewardSum"):
        add(base, "done", "episode_reward")
    assert env.rollout(3)["next", "episode_reward"][-1] == 3


def test_a_built_env_refuses_a_change_in_place():
    with pytest.raises(SpecError, match="Change a copy"):
        Counter().observation_spec["reward"] = Unbounded(1)


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"observation": torch.ones(2)}, r"'observation' with the shape \(2,\), but its spec has \(1,\)"),
        (
            {"observation": torch.ones(1).double()},
            "expected the dtype torch.float32, but step gave torch.float64",
        ),
        ({"surprise": torch.ones(1)}, r"\('next', 'surprise'\), which no spec has"),
        ({"observation": "text"}, "a Python object for 'observation'"),
    ],
)
def test_check_env_specs_gives_the_key_the_expected_and_the_actual(values, words):
    with pytest.raises(AssertionError, match=words):
        check_env_specs(returning(**values))


def test_check_env_specs_checks_the_range():
    env = Counter()
    env.observation_spec = Composite(observation=Bounded(0, 2, (1,)))
    with pytest.raises(AssertionError, match=r"expected a value in Bounded.*tensor\(\[3.\]\)"):
        check_env_specs(env)


@pytest.mark.parametrize("counter", [Counter, NumpyCounter])
def test_a_wrong_action_is_named(counter):
    env = counter()
    with pytest.raises(KeyError, match="'action' is missing"):
        env.step(env.reset())
    with pytest.raises(SpecError, match=r"shape \(2,\), but its spec has \(1,\)"):
        env.rollout(2, lambda td: td.set("action", torch.zeros(2)))
    with pytest.raises(SpecError, match="Python object"):
        env.step(env.reset().set("action", "left"))
    env.action_spec = Categorical(2)
    with pytest.raises(SpecError, match="fractional"):
        env.step(env.reset().set("action", torch.tensor(0.5)))


def test_keys_may_not_come_and_go():
    def fickle(td):
        td["action"] = torch.zeros(1)
        return td.set("late", torch.ones(1)) if td["observation"] == 2 else td

    with pytest.raises(SpecError, match="'late'"):
        Counter().rollout(3, fickle)


def test_calls_out_of_order():
    env = Counter()
    with pytest.raises(RuntimeError, match="Call reset before step"):
        env.step(env.rand_action())
    with env:
        first = env.reset()
    env.close()
    for call in (env.reset, lambda: env.rand_step(first), lambda: env.rollout(1)):
        with pytest.raises(RuntimeError, match="is closed"):
            call()


def test_an_unfinished_subclass():
    class NoStep(EnvBase):
        def _reset(self, tensordict):
            return TensorDict()

    class NoInit(Counter):
        def __init__(self):
            pass

    with pytest.raises(TypeError, match="no _step"):
        NoStep()
    with pytest.raises(RuntimeError, match=r"must call super\(\)"):
        NoInit()


def test_a_batch_names_the_env_at_fault():
    with pytest.raises(SpecError, match=r"key 'observation'.*missing in env 1"):
        SerialEnv(2, [Counter, Agents])
    with pytest.raises(SpecError) as caught:
        SerialEnv(2, [Counter, lambda: returning(observation=torch.ones(2))]).rollout(2)
    assert caught.value.__notes__ == ["Raised by env 1 of the batch."]
    shared = Counter()
    with pytest.raises(ValueError, match="same env twice"):
        SerialEnv(2, lambda: shared)
