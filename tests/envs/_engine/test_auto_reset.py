import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict.nn import TensorDictModule

from rollick.collectors import Collector
from rollick.data import Categorical, Unbounded
from rollick.envs import (
    AutoResetEnv,
    AutoResetTransform,
    Compose,
    RewardSum,
    SerialEnv,
    StepCounter,
    check_env_specs,
)
from rollick.objectives.value import GAE
from tests.envs._engine.test_rollouts import counted, numbers
from tests.envs.toy_envs import Agents, BatchedCounter, SelfResetting

uneven = st.lists(st.integers(1, 5), min_size=1, max_size=3)
BATCHES = {
    "batched": lambda lengths: BatchedCounter(lengths, resets_itself=True, auto_reset=True),
    "serial": lambda lengths: SerialEnv(
        len(lengths), SelfResetting, create_env_kwargs=[{"length": n, "auto_reset": True} for n in lengths]
    ),
    "declared_on_the_batch": lambda lengths: SerialEnv(
        len(lengths), SelfResetting, create_env_kwargs=[{"length": n} for n in lengths], auto_reset=True
    ),
    "explicit": lambda lengths: AutoResetEnv(BatchedCounter(lengths, True), AutoResetTransform()),
}


def test_the_env_keeps_its_class_and_is_reset_only_once():
    env = SelfResetting(3, auto_reset=True)
    steps = env.rollout(7, break_when_any_done=False)
    assert type(env) is SelfResetting
    assert env.resets == 1
    assert numbers(steps, "observation") == counted(3, 7)
    assert torch.equal(steps["next", "observation"].isnan(), steps["next", "done"])
    check_env_specs(env, steps=8)


def test_the_raw_value_can_stay():
    steps = SelfResetting(2, auto_reset=True, auto_reset_replace=False).rollout(4, break_when_any_done=False)
    assert numbers(steps, "next", "observation") == [2, 1, 2, 1]
    assert numbers(steps, "next", "placeholder") == [0, 1, 0, 1]


@pytest.mark.parametrize("kind", BATCHES)
@given(lengths=uneven)
def test_rows_end_apart_and_stateful_transforms_restart(kind, lengths):
    env = BATCHES[kind](lengths).append_transform(Compose(StepCounter(), RewardSum()))
    steps = torch.cat(
        list(Collector(env, frames_per_batch=4 * len(lengths), total_frames=12 * len(lengths))), -1
    )
    expected = [counted(length, 12) for length in lengths]
    after = steps["next"]
    assert numbers(steps, "observation") == numbers(after, "step_count") == expected
    assert numbers(after, "episode_reward") == expected
    assert torch.equal(after["placeholder"], after["done"])
    assert torch.equal(after["observation"].isnan(), after["done"])
    assert [int(count) for count in env.resets] == [1] * len(lengths)


def test_agents_that_reset_themselves():
    steps = Agents((2, 3), resets_itself=True, auto_reset=True).rollout(7, break_when_any_done=False)
    assert steps["agents", "observation"].squeeze(-1).T.tolist() == [counted(2, 7), counted(3, 7)]
    assert torch.equal(steps["next", "agents", "observation"].isnan(), steps["next", "agents", "done"])


def test_a_truncation_from_above_is_a_real_reset():
    env = BatchedCounter((2, 9), resets_itself=True, auto_reset=True).append_transform(StepCounter(4))
    steps = env.rollout(9, break_when_any_done=False)
    assert numbers(steps, "observation") == [counted(2, 9), counted(4, 9)]
    assert env.resets.flatten().tolist() == [1, 3]
    assert not steps["next", "observation"][1].isnan().any()


def test_a_new_seed_makes_the_next_reset_real():
    env = SelfResetting(2, auto_reset=True)
    env.rollout(2)
    env.set_seed(0)
    env.reset()
    assert env.resets == 2


class Mixed(SelfResetting):
    KINDS = {"signed": torch.int64, "unsigned": torch.uint8, "flag": torch.bool}

    def __init__(self):
        super().__init__(1)
        for name, dtype in self.KINDS.items():
            self.observation_spec[name] = Categorical(2, (1,), dtype=dtype)
        self.observation_spec["observation"] = Unbounded(1)

    def _reset(self, tensordict):
        return super()._reset(tensordict).update(self.ones())

    def _step(self, tensordict):
        return super()._step(tensordict).update(self.ones())

    def ones(self):
        return {name: torch.ones(1, dtype=dtype) for name, dtype in self.KINDS.items()}


def test_each_dtype_has_a_placeholder():
    def last(env):
        after = env.rollout(1)["next"]
        return [after[key].item() for key in (*Mixed.KINDS, "observation")]

    assert last(Mixed(auto_reset=True))[:3] == [-1, 0, False]
    chosen = AutoResetTransform(fill_float=7.0, fill_int=5, fill_bool=True)
    assert last(AutoResetEnv(Mixed(), chosen)) == [5, 5, True, 7.0]


def test_no_placeholder_reaches_an_advantage():
    steps = SelfResetting(2, "truncated", auto_reset=True).rollout(2)
    critic = TensorDictModule(torch.nn.Identity(), ["observation"], ["state_value"])
    GAE(gamma=0.5, lmbda=1.0, value_network=critic)(steps)
    assert steps["value_target"].flatten().tolist() == [2.0, 2.0]  # the last step bootstraps from its own 2
