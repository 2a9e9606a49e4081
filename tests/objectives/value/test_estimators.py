from math import nan

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.testing import assert_close

from rollick._core.batch import next_entries
from rollick._core.compat.tensordict import flatten
from rollick.modules import GRUModule
from rollick.objectives.value import GAE, TD0Estimator, TD1Estimator, TDLambdaEstimator
from rollick.objectives.value.estimators import ValueEstimators, make_estimator
from tests.objectives.value.references import advantages, lambda_returns

LAMBDAS = {GAE: 0.7, TD0Estimator: 0.0, TD1Estimator: 1.0, TDLambdaEstimator: 0.7}
KINDS = list(LAMBDAS)


def build(kind, critic, **options):
    if kind in (GAE, TDLambdaEstimator):
        options["lmbda"] = LAMBDAS[kind]
    return kind(gamma=0.9, value_network=critic, **options)


def linear_critic(dtype=torch.float32):
    return TensorDictModule(nn.Linear(3, 1, dtype=dtype), ["observation"], ["state_value"])


def rollout(*size, dtype=torch.float32):
    """Consecutive steps along the last dimension, in episodes of unequal length."""
    done = torch.rand(*size, 1) < 0.3
    path = torch.randn(*size[:-1], size[-1] + 1, 3, dtype=dtype)
    after = {
        "observation": torch.where(done, torch.randn(*size, 3, dtype=dtype), path[..., 1:, :]),
        "reward": torch.randn(*size, 1, dtype=dtype),
        "done": done,
        "terminated": done & (torch.rand(*size, 1) < 0.5),
    }
    return TensorDict({"observation": path[..., :-1, :], "next": after}, size)


def expected_target(kind, data, value, next_value, gamma=0.9):
    after = data["next"]
    steps = [value, next_value, after["reward"], after["done"], after["terminated"]]
    rates = [torch.as_tensor(rate, dtype=value.dtype).expand_as(value) for rate in (gamma, LAMBDAS[kind])]
    gamma, lmbda, value, *steps = [part.movedim(data.ndim - 1, 0) for part in (*rates, *steps)]
    target = (
        advantages(gamma, lmbda, value, *steps) + value
        if kind is GAE
        else lambda_returns(gamma, lmbda, *steps)
    )
    return target.movedim(0, data.ndim - 1)


@pytest.mark.parametrize("kind", KINDS)
@given(
    size=st.lists(st.integers(1, 5), min_size=1, max_size=3),
    shifted=st.booleans(),
    n_steps=st.booleans(),
    placeholders=st.booleans(),
    time=st.sampled_from(["last", "named", "given"]),
)
def test_modules_equal_float64_loops(kind, size, shifted, n_steps, placeholders, time):
    torch.manual_seed(sum(size))
    critic, data = linear_critic(torch.float64), rollout(*size, dtype=torch.float64)
    value, next_value = [critic.module(part["observation"]).detach() for part in (data, data["next"])]
    gamma = 0.9
    if n_steps:
        data["steps_to_next_obs"] = torch.randint(1, 4, size)
        gamma = 0.9 ** data["steps_to_next_obs"].unsqueeze(-1).double()
    if placeholders:
        unseen = data["next", "placeholder"] = data["next", "done"]
        data["next", "observation"] = data["next", "observation"].masked_fill(unseen, nan)
        next_value = torch.where(unseen, value, next_value)
    expected = expected_target(kind, data, value, next_value, gamma)

    order = list(range(len(size)))[:: 1 if time == "last" else -1]
    data = data.permute(order)
    if time == "named":
        data.names = ["time"] + [None] * (len(size) - 1)
    before = data.clone()
    estimator = build(kind, critic, shifted=shifted, time_dim=0 if time == "given" else None)
    assert_close(estimator.value_estimate(data), expected.permute(*order, -1), atol=1e-12, rtol=0)
    result = estimator(data).permute(order)

    written = [result[key] for key in ("value_target", "advantage", "state_value", ("next", "state_value"))]
    assert_close(written, [expected, expected - value, value, next_value], atol=1e-12, rtol=0)
    assert not any(tensor.requires_grad for tensor in written)
    assert all(torch.allclose(data[key], kept, equal_nan=True) for key, kept in flatten(before).items())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shifted", [False, True])
def test_each_agent_has_its_own_return_and_one_flag_serves_all(kind, shifted):
    critic, alone = linear_critic(), [rollout(2, 6)]
    alone.append(alone[0].apply(lambda leaf: 2 * leaf if leaf.is_floating_point() else leaf))
    agents = torch.stack(alone, -1)
    after = (
        alone[0]["next"]
        .select("done", "terminated")
        .set("agents", agents["next"].select("observation", "reward"))
    )
    data = TensorDict({"agents": agents.select("observation"), "next": after}, [2, 6])
    team_critic = TensorDictModule(critic.module, [("agents", "observation")], [("agents", "value")])
    estimator = build(kind, team_critic, shifted=shifted)
    estimator.set_keys(
        reward=("agents", "reward"), value=("agents", "value"), advantage=("agents", "advantage")
    )
    estimator(data)
    assert data["agents"].batch_size == (2, 6, 2)
    for agent, steps in enumerate(alone):
        assert_close(data["agents", "advantage"][:, :, agent], build(kind, critic)(steps)["advantage"])


def test_a_placeholder_flag_covers_its_own_group():
    values = {
        "shared": torch.tensor([1.0, 2.0]),
        ("team", "seen"): torch.tensor([[3.0], [4.0]]),
        ("next", "shared"): torch.tensor([nan, 5.0]),
        ("next", "team", "seen"): torch.tensor([[6.0], [nan]]),
        ("next", "placeholder"): torch.tensor([[True], [False]]),
        ("next", "team", "placeholder"): torch.tensor([[False], [True]]),
    }
    after = next_entries(values)
    assert after["shared"].tolist() == [1.0, 5.0]
    assert after["team", "seen"].tolist() == [[6.0], [4.0]]


def test_auto_reset_env_bootstraps_a_truncated_step_from_its_own_value():
    flags = torch.tensor([[True], [True]]), torch.tensor([[False], [True]])
    after = {
        "state_value": torch.full((2, 1), nan),
        "reward": torch.ones(2, 1),
        "done": flags[0],
        "terminated": flags[1],
    }
    data = TensorDict({"state_value": torch.full((2, 1), 10.0), "next": after}, [2])
    assert build(GAE, None, auto_reset_env=True)(data)["value_target"].tolist() == [[10.0], [1.0]]


@pytest.mark.parametrize("kind", [GAE, TD0Estimator])
def test_a_recurrent_critic_remembers_its_own_episode_only(kind):
    memory = GRUModule(input_size=3, hidden_size=4, in_key="observation", out_key="features")
    head = TensorDictModule(nn.Linear(4, 1), ["features"], ["state_value"])
    data = rollout(2, 8)
    data["is_init"] = data["next", "done"].roll(1, 1).index_fill(1, torch.tensor(0), True)
    data["next", "is_init"] = torch.zeros(2, 8, 1, dtype=torch.bool)
    value, next_value, hidden = torch.empty(2, 8, 1), torch.empty(2, 8, 1), torch.zeros(1, 2, 4)
    with torch.no_grad():
        for t, step in enumerate(data.unbind(1)):
            features, hidden = memory.gru(step["observation"].unsqueeze(1), hidden * ~step["is_init"])
            value[:, t] = head.module(features[:, 0])
            next_value[:, t] = head.module(
                memory.gru(step["next", "observation"].unsqueeze(1), hidden)[0][:, 0]
            )
    build(kind, TensorDictSequential(memory, head))(data)
    assert_close(data["value_target"], expected_target(kind, data, value, next_value))


@pytest.mark.parametrize("kind", KINDS)
def test_gradients_reach_the_data_and_given_weights_but_not_the_critics_own(kind):
    critic, data = linear_critic(), rollout(5)
    inputs = [data[key].requires_grad_() for key in ("observation", ("next", "reward"))]
    estimator = build(kind, critic, differentiable=True)
    estimator(data.copy())["advantage"].sum().backward()
    assert all(tensor.grad.abs().sum() > 0 for tensor in inputs)
    assert critic.module.weight.grad is None
    estimator(data, params=TensorDict.from_module(critic))["advantage"].sum().backward()
    assert critic.module.weight.grad.abs().sum() > 0
    assert isinstance(critic.module.weight, nn.Parameter)


def test_target_weights_give_the_next_values():
    critic = linear_critic()
    data = build(GAE, critic, shifted=True)(
        rollout(5), target_params=TensorDict.from_module(critic).detach() * 0
    )
    assert not data["next", "state_value"].any()
    assert_close(data["state_value"], critic.module(data["observation"]))


def test_existing_values_are_kept_only_when_asked():
    data = rollout(4).update({"state_value": torch.ones(4, 1), ("next", "state_value"): torch.ones(4, 1)})
    assert (build(GAE, linear_critic(), skip_existing=True)(data)["state_value"] == 1).all()
    assert (build(GAE, linear_critic())(data)["state_value"] != 1).all()


def test_averaging_standardises_and_survives_one_step():
    estimator = build(GAE, linear_critic(), average_gae=True)
    assert_close(
        torch.std_mean(estimator(rollout(3, 5))["advantage"]), (torch.tensor(1.0), torch.tensor(0.0))
    )
    assert estimator(rollout(1))["advantage"].isfinite().all()


@pytest.mark.parametrize(
    ("kind", "shifted"), [(GAE, True), (TD0Estimator, False), (TDLambdaEstimator, False)]
)
def test_compiled_modules_equal_eager_ones(kind, shifted):
    estimator, data = build(kind, linear_critic(), shifted=shifted), rollout(2, 3)
    compiled = torch.compile(estimator, fullgraph=True, backend="aot_eager")
    assert_close(compiled(data.clone())["advantage"], estimator(data)["advantage"])


@pytest.mark.parametrize("kind", KINDS)
def test_bad_batches_are_named_and_left_alone(kind):
    estimator, data = build(kind, linear_critic()), rollout(4)
    with pytest.raises(KeyError, match="needs \\('next', 'reward'\\)"):
        estimator(data.exclude(("next", "reward")))
    with pytest.raises(KeyError, match="needs \\('next', 'observation'\\)"):
        estimator(data.exclude(("next", "observation")))
    with pytest.raises(KeyError, match="set_keys"):
        build(kind, TensorDictModule(nn.Linear(3, 1), ["observation"], ["worth"]))(data)
    with pytest.raises(ValueError, match="no value_network"):
        build(kind, None)(data)
    with pytest.raises(IndexError, match="time_dim"):
        estimator(data, time_dim=1)
    data["next", "reward"] = data["next", "reward"].squeeze(-1)
    with pytest.raises(RuntimeError, match="one shape"):
        estimator(data)
    assert set(data.keys()) == {"observation", "next"}


def test_bad_settings_are_named():
    with pytest.raises(ValueError, match="lmbda"):
        make_estimator(ValueEstimators.GAE, lmbda=95)
    with pytest.raises(TypeError, match="lmbda"):
        make_estimator(ValueEstimators.TD0, lmbda=0.5)
    with pytest.raises(TypeError, match="not a value estimator"):
        make_estimator("gae")
    with pytest.raises(KeyError, match="no key called 'rewards'"):
        build(GAE, None).set_keys(rewards="gain")
    with pytest.raises(RuntimeError, match="time dimension"):
        build(GAE, linear_critic())(rollout(2)[0])


@pytest.mark.parametrize("kind", [GAE, TD1Estimator])
@pytest.mark.parametrize("shifted", [False, True])
@pytest.mark.parametrize(
    ("key", "labels"),
    [
        (("collector", "traj_ids"), [0, 0, 0, 1, 1, 1]),
        (("collector", "mask"), [True] * 3 + [False] * 3),
        ("mask", [True] * 3 + [False] * 3),
        ("is_init", [[False]] * 3 + [[True]] + [[False]] * 2),
    ],
)
def test_a_sum_over_time_stops_where_sequences_were_joined(kind, shifted, key, labels):
    parts = [rollout(3), rollout(3)]
    for part in parts:
        part["next"].update({"observation": part["observation"].roll(-1, 0) + torch.eye(3)[2:].T})
        part["next", "done"] = part["next", "terminated"] = torch.zeros(3, 1, dtype=torch.bool)
    joined, estimator = (
        torch.cat(parts).set(key, torch.tensor(labels)),
        build(kind, linear_critic(), shifted=shifted),
    )
    assert_close(estimator(joined)["advantage"], torch.cat([estimator(part)["advantage"] for part in parts]))


def test_two_workers_steps_laid_end_to_end():
    zeros = torch.zeros(6, 1)
    after = {"reward": zeros + 1, "done": zeros.bool(), "state_value": zeros}
    data = TensorDict(
        state_value=zeros, next=after, collector={"traj_ids": torch.arange(6) // 3}, batch_size=6
    )
    assert GAE(gamma=1, lmbda=1, value_network=None)(data)["advantage"].flatten().tolist() == [3, 2, 1] * 2


def test_a_recurrent_critic_restarts_from_its_stored_state_where_sequences_were_joined():
    memory = GRUModule(input_size=3, hidden_size=4, in_key="observation", out_key="features")
    critic = TensorDictSequential(memory, TensorDictModule(nn.Linear(4, 1), ["features"], ["state_value"]))
    data = rollout(2, 4).update({"recurrent_state": torch.randn(2, 4, 1, 4)})
    data["is_init"] = data["next", "done"].roll(1, 1)
    joined = data.reshape(8).set(("collector", "traj_ids"), torch.arange(8) // 4)
    assert_close(build(GAE, critic)(joined)["advantage"], build(GAE, critic)(data)["advantage"].reshape(8, 1))
