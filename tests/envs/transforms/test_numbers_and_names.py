"""No transform rounds a number or replaces a key that the user did not ask it to."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from torch import nn

from rollick import envs
from rollick.data import Bounded, Categorical, Composite, LazyTensorStorage, ReplayBuffer, Unbounded
from rollick.envs import EnvBase, SpecError, TransformedEnv, check_env_specs
from tests.envs.toy_envs import Counter

WHOLE_DTYPES = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]


class Constant(EnvBase):
    """Shows ``values`` for ever, and keeps the last action."""

    def __init__(self, action_spec=None, reward=None, **values):
        super().__init__()
        self.values, self.paid = values, torch.ones(1) if reward is None else reward
        self.observation_spec = Composite(
            {key: Unbounded(v.shape, dtype=v.dtype) for key, v in values.items()}
        )
        self.action_spec = action_spec or Categorical(2)
        self.reward_spec = Unbounded(1, dtype=self.paid.dtype)

    def _reset(self, tensordict):
        return TensorDict(self.values)

    def _step(self, tensordict):
        self.taken = tensordict["action"]
        return TensorDict({**self.values, "reward": self.paid})

    def _set_seed(self, seed):
        pass


@given(st.data(), st.sampled_from(WHOLE_DTYPES), st.sampled_from([np.asarray, torch.as_tensor]))
def test_clipping_whole_numbers_gives_what_python_does(data, dtype, kind):
    limits = torch.iinfo(dtype)
    low = data.draw(st.sampled_from([None, -0.5, 0, 2, 2.5]))
    high = data.draw(st.sampled_from([3, 100.5, 1e30] if low is None else [None, 3, 100.5, 1e30]))
    becomes_float = low in (-0.5, 2.5) or high == 100.5
    reach = 2**53 if becomes_float else 2**63
    numbers = data.draw(st.lists(st.integers(max(limits.min, -reach), min(limits.max, reach)), min_size=1))
    clipped = envs.ClipTransform(["a"], low=low, high=high)._map(kind(torch.tensor(numbers, dtype=dtype)))
    lowest, highest = -np.inf if low is None else low, np.inf if high is None else high
    assert clipped.tolist() == [min(max(number, lowest), highest) for number in numbers]
    assert torch.as_tensor(clipped).is_floating_point() == becomes_float


def test_a_clip_to_fractions_gives_floats_out_and_whole_actions_in():
    base = Constant(Bounded(-9, 9, (2,), dtype=torch.int64), a=torch.tensor([3, -3]))
    env = TransformedEnv(base, envs.ClipTransform(["a"], in_keys_inv=["action"], low=-1.5, high=0.5))
    check_env_specs(env)
    step = env.step(env.reset().set("action", torch.tensor([9, -9])))
    assert step["next", "a"].tolist() == [0.5, -1.5] and base.taken.tolist() == [0, -1]


def test_large_whole_numbers_are_shifted_before_they_are_rounded():
    norm = envs.ObservationNorm(2.0**40, 1.0, ["a"], standard_normal=True)
    shifted = norm(TensorDict(a=2**40 + torch.arange(3)))["a"]
    assert shifted.tolist() == [0, 1, 2] and shifted.dtype is torch.float32


@pytest.mark.filterwarnings("error")
def test_joining_says_when_it_rounds():
    join = envs.CatTensors(["a", "b"])
    assert join(TensorDict(a=torch.tensor([2**24]), b=torch.ones(1)))["observation_vector"][0] == 2**24
    with pytest.warns(UserWarning, match="rounds the whole numbers of 'a'"):
        join(TensorDict(a=torch.tensor([2**24 + 1]), b=torch.ones(1)))


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.bfloat16], ids=str)
def test_a_sum_of_rewards_outgrows_their_dtype(dtype):
    env = TransformedEnv(Constant(reward=torch.ones(1, dtype=dtype), a=torch.ones(1)), envs.RewardSum())
    assert env.rollout(301)["next", "episode_reward"][-1].item() == 301


@pytest.mark.parametrize("value", [0.5, -1, 256])
def test_a_filler_that_does_not_fit_is_refused(value):
    base = Constant(a=torch.ones(1, dtype=torch.uint8))
    with pytest.raises(ValueError, match="cannot put"):
        TransformedEnv(base, envs.CatFrames(2, -1, ["a"], padding="constant", padding_value=value))
    with pytest.raises(ValueError, match="cannot put"):
        TransformedEnv(
            base, envs.TensorDictPrimer(b=Unbounded(1, dtype=torch.uint8), default_value=value)
        ).reset()


def test_a_float32_action_at_its_bound_lies_within_the_float64_one():
    base = Constant(Bounded([-0.1, -1], [0.1, 1], dtype=torch.float64), a=torch.ones(1))
    env = TransformedEnv(base, envs.DoubleToFloat())
    for bound in (env.action_spec.low, env.action_spec.high):
        env.step(env.reset().set("action", bound))
        assert base.action_spec.is_in(base.taken) and base.taken[1].abs() == 1


@pytest.mark.parametrize(
    ("key", "transform"),
    [("step_count", envs.StepCounter), ("episode_reward", envs.RewardSum), ("is_init", envs.InitTracker)],
)
def test_an_observation_of_the_envs_own_is_never_replaced(key, transform):
    with pytest.raises(SpecError, match=f"observation '{key}' of its own"):
        TransformedEnv(Constant(**{key: torch.full((1,), 7.0)}), transform())
    twice = TransformedEnv(Counter(), envs.Compose(transform(), transform())).rollout(3)
    assert torch.equal(twice[key], TransformedEnv(Counter(), transform()).rollout(3)[key])


def test_a_tuple_of_keys_lists_the_parts_unless_it_is_one_nested_key():
    one, two = torch.ones(1), torch.full((1,), 2.0)
    env = TransformedEnv(Constant(a=one, b=two), envs.CatTensors(in_keys=("a", "b")))
    assert env.reset()["observation_vector"].tolist() == [1, 2]
    nested = TensorDict(a=TensorDict(b=two))
    assert envs.CatTensors(in_keys=("a", "b"))(nested)["observation_vector"].tolist() == [2]


def test_a_called_primer_fills_its_keys():
    primer = envs.TensorDictPrimer(memory=Unbounded(3), default_value=2.0)
    assert primer(TensorDict(batch_size=[2]))["memory"].tolist() == [[2, 2, 2]] * 2


def test_the_inverse_of_a_copying_rename_keeps_its_source():
    rename = envs.RenameTransform([], [], ["action"], ["move"], create_copy=True)
    assert set(rename.inv(TensorDict(move=torch.ones(1))).keys()) == {"action", "move"}
    assert TransformedEnv(Counter(), rename).rollout(2)["move"].shape == (2, 1)


class Dropping(envs.Transform):
    def __init__(self):
        super().__init__(["a"])
        self.dropout = nn.Dropout(0.5)

    def _apply_transform(self, value):
        return self.dropout(value)


def test_transforms_start_in_eval_mode():
    ones = torch.ones(64)
    env = TransformedEnv(Constant(a=ones), Dropping()).append_transform(Dropping())
    assert torch.equal(env.reset()["a"], ones)
    assert not torch.equal(env.train().reset()["a"], ones)
    buffer = ReplayBuffer(storage=LazyTensorStorage(1), transform=Dropping())
    buffer.add(TensorDict(a=ones))
    assert torch.equal(buffer.sample(1)["a"][0], ones)


def test_the_done_flags_are_complete_as_soon_as_they_are_set():
    class Reading(Counter):
        def __init__(self):
            super().__init__()
            self.done_spec = Categorical(2, (1,), dtype=torch.bool)
            self.flag = self.full_done_spec["terminated"]

    assert Reading().flag == Categorical(2, (1,), dtype=torch.bool)
