import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict

from rollick.data import MultiStep


def rollout(endings):
    """Return steps with the given endings: 0 for none, 1 for terminated, 2 for truncated."""
    ending = torch.as_tensor(endings).unsqueeze(-1)
    number = torch.arange(ending.numel(), dtype=torch.float64).view_as(ending)
    flags = {"done": ending > 0, "terminated": ending == 1, "truncated": ending == 2}
    following = {"observation": number + 0.5, "reward": number + 1, **flags}
    return TensorDict({"observation": number, "next": following}, ending.shape[:-1])


@given(
    endings=st.lists(st.tuples(*[st.sampled_from([0, 0, 0, 1, 2])] * 2), min_size=1, max_size=9),
    n_steps=st.integers(1, 11),
    gamma=st.sampled_from([0.0, 0.5, 0.9, 1.0]),
    time_first=st.booleans(),
)
def test_it_equals_a_plain_loop(endings, n_steps, gamma, time_first):
    data = rollout(torch.tensor(endings).T).refine_names(None, "time")
    before = data.clone()
    result = MultiStep(gamma, n_steps)(data.permute(1, 0) if time_first else data)
    assert (data == before).all()
    for steps, results in zip(data, result.permute(1, 0) if time_first else result, strict=True):
        for first, ours in enumerate(results):
            last = first
            while last < min(first + n_steps, len(steps)) - 1 and not steps["next", "done"][last]:
                last += 1
            rewards = steps["next", "reward"][first : last + 1, 0].tolist()
            assert ours["next", "reward"].item() == pytest.approx(
                sum(gamma**k * r for k, r in enumerate(rewards))
            )
            assert (ours["steps_to_next_obs"], ours["next", "original_reward"]) == (len(rewards), rewards[0])
            assert ours["gamma"].item() == pytest.approx(gamma ** len(rewards))
            for key in ("observation", "done", "terminated", "truncated"):
                assert ours["next", key] == steps["next", key][last]


def test_a_window_stops_where_the_trajectory_id_changes_and_a_nan_stays_in_its_windows():
    data = rollout([0, 0, 0, 0]).set(("collector", "traj_ids"), torch.tensor([0, 0, 1, 1]))
    data["next", "reward"][2] = torch.nan
    data["next", "text"] = list("abcd")
    result = MultiStep(0.5, 3)(data)
    assert result["next", "reward"].nan_to_num(-1).view(-1).tolist() == [2, 2, -1, 4]
    assert result["next", "text"] == list("bbdd")


def test_the_last_steps_own_observation_stands_in_for_a_placeholder():
    data = rollout([0, 0, 2, 0])
    data["next", "placeholder"] = data["next", "done"].clone()
    data["next", "observation"][2] = torch.nan
    result = MultiStep(0.5, 3)(data)
    assert result["next", "observation"].view(-1).tolist() == [2, 2, 2, 3.5]
    assert result["next", "placeholder"].view(-1).tolist() == [False, False, True, False]


def test_each_agents_rewards_are_summed():
    agents = TensorDict({"reward": torch.tensor([[1.0, 10], [2, 20]]).unsqueeze(-1)}, [2, 2])
    result = MultiStep(0.5, 2)(rollout([0, 0]).exclude(("next", "reward")).set(("next", "agents"), agents))
    assert result["next", "agents", "reward"].squeeze(-1).tolist() == [[2, 20], [2, 20]]
    assert result["next", "agents"].batch_size == (2, 2)


def test_bad_input_is_named():
    for gamma, n_steps, message in [(1.5, 2, "gamma"), (0.9, 0, "n_steps"), (0.9, 1.5, "n_steps")]:
        with pytest.raises(ValueError, match=message):
            MultiStep(gamma, n_steps)
    multi_step, data = MultiStep(0.9, 2), rollout([0, 1])
    with pytest.raises(ValueError, match="time dimension"):
        multi_step(data[0])
    with pytest.raises(KeyError, match="'done'"):
        multi_step(data.exclude(("next", "done")))
    with pytest.raises(ValueError, match="already"):
        multi_step(multi_step(data))


def test_padding_is_never_nonterminal():
    padded = rollout([0, 0, 0, 0, 0]).set(("collector", "mask"), torch.tensor([1, 1, 1, 0, 0]).bool())
    assert MultiStep(0.9, 2)(padded)["nonterminal"].tolist() == [True, True, False, False, False]
