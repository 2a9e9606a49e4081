"""The one rollout loop, under users' envs of every awkward kind."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn

from rollick.data import Composite, Unbounded
from rollick.envs import GymEnv, SerialEnv, SpecError, StepCounter, check_env_specs, step_mdp
from tests.envs.toy_envs import Agents, BatchedCounter, Counter, Diary, NumpyCounter, Slider, Wanderer

counters = st.sampled_from([Counter, NumpyCounter])
endings = st.sampled_from(["terminated", "truncated", "done"])
lengths = st.integers(1, 5)


def numbers(steps, *key):
    return steps[key].squeeze(-1).int().tolist()


def counted(length, steps):
    return [1 + step % length for step in range(steps)]


def constant(value):
    return lambda td: td.set("action", torch.full((*td.batch_size, 1), value))


@given(counters, endings, lengths, st.booleans())
def test_any_one_flag_ends_an_episode_alike(counter, ending, length, in_batch):
    env = SerialEnv(2, lambda: counter(length, ending)) if in_batch else counter(length, ending)
    after = env.rollout(12, break_when_any_done=False)["next"]
    assert torch.equal(after["done"], after["terminated"] | after["truncated"])
    assert torch.equal(after["done"], after["observation"] > length)
    assert after["truncated"].any() == (ending == "truncated")


@given(counters, lengths, st.integers(1, 600))
def test_every_row_is_one_real_step(counter, length, count):
    steps = counter(length).rollout(count, break_when_any_done=False)
    assert numbers(steps, "observation") == counted(length, count)
    assert torch.equal(steps["next", "observation"], steps["observation"] + 1)
    assert not steps["done"].any()
    assert steps.names == ["time"]


@given(counters, lengths)
def test_a_rollout_stops_at_the_first_ending(counter, length):
    assert counter(length).rollout(100).batch_size == (length,)


@given(st.lists(lengths, min_size=1, max_size=4))
def test_a_batched_env_that_works_in_place(lengths):
    steps = BatchedCounter(lengths).rollout(11, break_when_any_done=False)
    assert numbers(steps, "observation") == [counted(length, 11) for length in lengths]
    assert torch.equal(steps["next", "observation"], steps["observation"] + 1)


def test_a_stateless_env_passes_gradients_for_any_batch_size():
    gain = nn.Linear(1, 1, bias=False)
    nn.init.constant_(gain.weight, 0.5)
    policy = TensorDictModule(gain, ["position"], ["action"])
    steps = Slider().rollout(3, policy, tensordict=TensorDict(batch_size=[4]))
    assert steps.batch_size == (4, 3)
    steps["next", "position"][:, -1].mean().backward()
    assert gain.weight.grad.item() == pytest.approx(3 * 1.5**2)  # the position is (1 + gain) ** 3


def test_a_policy_keeps_its_gradients_over_a_simulator():
    layer = nn.Linear(1, 1)
    steps = NumpyCounter().rollout(3, TensorDictModule(layer, ["observation"], ["action"]))
    steps["action"].sum().backward()
    assert layer.weight.grad.item() == 1 + 2 + 3


def test_agents_with_only_their_own_flags_start_again_one_by_one():
    steps = Agents((2, 3)).rollout(7, break_when_any_done=False)
    assert steps["agents"].batch_size == (7, 2)
    assert steps["agents", "observation"].squeeze(-1).T.tolist() == [counted(2, 7), counted(3, 7)]


def test_agents_under_a_root_flag_start_again_together():
    steps = Agents((2, 3), root_done=True).rollout(7, break_when_any_done=False)
    assert steps["agents", "observation"].squeeze(-1).T.tolist() == [counted(3, 7)] * 2


@pytest.mark.parametrize("use_buffers", [True, False])
def test_python_objects_are_copied_at_each_step(use_buffers):
    env = SerialEnv(2, [lambda: Diary(2), lambda: Diary(3)], use_buffers=use_buffers)
    steps = env.rollout(4, break_when_any_done=False)
    assert steps["notes"] == [[[1], [1, 2], [1], [1, 2]], [[1], [1, 2], [1, 2, 3], [1]]]
    assert steps["next", "notes"][0] == [[1, 2], [1, 2, 3]] * 2


@pytest.mark.parametrize("make", [Counter, NumpyCounter, BatchedCounter, Diary, Slider])
def test_the_public_methods_give_the_rollout(make):
    expected = make().rollout(8, constant(0.5), break_when_any_done=False)
    env = make()
    tensordict, taken = env.reset(), []
    for _ in range(8):
        step, tensordict = env.step_and_maybe_reset(constant(0.5)(tensordict))
        taken.append(step)
    assert (torch.stack(taken, -1) == expected).all()
    env = make()
    second = env.step(constant(0.5)(step_mdp(env.step(constant(0.5)(env.reset())))))
    assert (second == expected[..., 1]).all()


@pytest.mark.parametrize("make", [Counter, NumpyCounter, BatchedCounter, Agents, Diary, Slider, Wanderer])
def test_specs_describe_the_steps(make):
    env = make()
    check_env_specs(env, steps=8)
    assert set(env.fake_tensordict().keys(True, True)) == set(env.rand_step(env.reset()).keys(True, True))


@given(counters)
def test_tensors_handed_over_never_change(counter):
    env = counter(2)
    first = env.reset()
    step = env.rand_step(first.clone())
    steps = env.rollout(5, break_when_any_done=False)
    kept = [value.clone() for value in (first, step, steps)]
    env.rollout(5, lambda td: td.set("action", td["observation"].zero_()), break_when_any_done=False)
    assert all((now == before).all() for now, before in zip((first, step, steps), kept, strict=True))
    for value in (first, step, steps):
        value.apply_(torch.ones_like)
    assert not env.reset()["done"].any()


@given(counters)
def test_a_policy_that_reuses_its_output_tensor(counter):
    action = torch.zeros(1)
    steps = counter().rollout(3, lambda td: td.set("action", action.add_(1)))
    assert numbers(steps, "action") == [1, 2, 3]


@given(counters)
def test_what_a_policy_writes_under_next_is_carried_and_cleared(counter):
    def remembering(td):
        td["next", "memory"] = td.get("memory", torch.zeros(1)) + 1
        return constant(0.0)(td)

    steps = counter(3).rollout(7, remembering, break_when_any_done=False)
    assert numbers(steps, "memory") == [0, 1, 2, 0, 1, 2, 0]


def test_a_plain_module_is_a_policy():
    assert numbers(Counter().rollout(3, nn.Identity()), "action") == [1, 2, 3]


def test_a_callback_may_edit_the_next_input():
    env = NumpyCounter(50).append_transform(StepCounter(10))
    steps = env.rollout(50, callback=lambda env, td: td.set("step_count", td["step_count"] + 4))
    assert numbers(steps, "step_count") == [0, 5, 10]


def test_a_rollout_goes_on_from_a_step():
    env = Counter(9)
    steps = env.rollout(2, auto_reset=False, tensordict=step_mdp(env.rollout(3)[-1]))
    assert numbers(steps, "observation") == [4, 5]


def test_an_override_of_the_public_step_is_honoured():
    class Doubled(NumpyCounter):
        def step(self, tensordict):
            tensordict = super().step(tensordict)
            return tensordict.set(("next", "reward"), tensordict["next", "reward"] * 2)

    assert numbers(Doubled().rollout(3), "next", "reward") == [2, 2, 2]


def test_a_subclass_of_a_built_in_calls_super_and_adds_keys():
    class Extra(NumpyCounter):
        def _step(self, tensordict):
            result = super()._step(tensordict)
            return result.set("extra", result["observation"] * 10)

    assert numbers(Extra().rollout(3), "next", "extra") == [20, 30, 40]


@given(st.lists(st.booleans(), min_size=3, max_size=3), st.booleans())
def test_a_partial_reset_leaves_the_other_rows(mask, is_serial):
    env = SerialEnv(3, lambda: NumpyCounter(9)) if is_serial else BatchedCounter((9, 9, 9))
    env.rollout(2)
    fresh = env.reset(TensorDict(_reset=torch.tensor(mask).unsqueeze(-1), batch_size=[3]))
    assert numbers(fresh, "observation") == [1 if marked else 3 for marked in mask]
    assert "_reset" not in fresh
    assert numbers(env.rand_step(fresh), "next", "observation") == [2 if marked else 4 for marked in mask]


@given(st.integers(0, 2**32), st.integers(1, 4))
def test_each_row_of_a_batch_equals_its_env_alone(seed, rows):
    def policy(td):
        return td.set("action", td["observation"].sin())

    batch = SerialEnv(rows, Wanderer)
    unused = batch.set_seed(seed)
    steps = batch.rollout(15, policy, break_when_any_done=False)
    for row in steps:
        alone = Wanderer()
        seed = alone.set_seed(seed)
        assert (alone.rollout(15, policy, break_when_any_done=False) == row).all()
    assert seed == unused


@given(st.integers(0, 2**32))
def test_a_seed_decides_everything_and_neighbours_share_no_stream(seed):
    def run(seed):
        env = SerialEnv(2, Wanderer)
        env.set_seed(seed)
        torch.rand(seed % 3)
        return env.rollout(10, break_when_any_done=False)

    assert (run(seed) == run(seed)).all()
    starts = torch.cat([run(seed)["observation"][:, 0], run(seed + 1)["observation"][:, 0]])
    assert len(starts.unique(dim=0)) == 4


def test_torch_governs_the_actions_of_an_unseeded_env():
    def actions(seed):
        torch.manual_seed(seed)
        return Counter().rollout(3)["action"]

    assert torch.equal(actions(1), actions(1))
    assert not torch.equal(actions(1), actions(2))


def test_a_copy_of_an_env_is_independent():
    env = NumpyCounter(9)
    env.rollout(2)
    copy.deepcopy(env).rollout(5)
    assert env.count == 3


def test_a_batch_reaches_its_envs_attributes_and_methods():
    env = SerialEnv(2, Counter, create_env_kwargs=[{"length": 2}, {"length": 4}])
    assert env.length == [2, 4]
    assert env.observation_spec == Composite(observation=Unbounded((2, 1)), shape=(2,))


@pytest.mark.cuda
def test_an_env_on_a_device():
    steps = Slider(device="cuda").append_transform(StepCounter(2)).rollout(5, break_when_any_done=False)
    assert all(value.is_cuda for value in steps.values(True, True))
    assert numbers(steps, "step_count") == [0, 1, 0, 1, 0]


@pytest.mark.parametrize("row", [Counter, NumpyCounter, Diary])
def test_breaking_when_all_are_done_pads_the_rows_that_end_early(row):
    steps = SerialEnv(2, row, create_env_kwargs=[{"length": 1}, {"length": 4}]).rollout(
        9, break_when_all_done=True
    )
    assert steps["collector", "mask"].int().tolist() == [[1, 0, 0, 0], [1, 1, 1, 1]]
    assert steps["observation"][..., 0].tolist() == [[1, 2, 2, 2], [1, 2, 3, 4]]
    assert steps["next", "observation"][..., 0].tolist() == [[2, 2, 2, 2], [2, 3, 4, 5]]
    assert steps["next", "reward"].sum((1, 2)).tolist() == [1, 4] and steps["next", "done"][0].all()
    assert set(row().rollout(9, break_when_all_done=True).keys()) == set(row().rollout(9).keys())


@pytest.mark.parametrize("rows", [None, 2])
def test_an_index_for_a_one_hot_action_is_that_choice(rows):
    def steps(choice, **options):
        env = (
            GymEnv("CartPole-v1", **options)
            if rows is None
            else SerialEnv(rows, lambda: GymEnv("CartPole-v1", **options))
        )
        env.set_seed(0)
        return env.rollout(3, lambda step: step.set("action", torch.full(step.shape, choice)))

    with pytest.warns(UserWarning, match="stored as one-hot"):
        found = steps(1)
        with pytest.raises(SpecError, match="has 2 choices"):
            steps(2)
    assert (found["action"] == torch.tensor([0, 1])).all()
    assert torch.equal(found["observation"], steps(1, categorical_action_encoding=True)["observation"])
