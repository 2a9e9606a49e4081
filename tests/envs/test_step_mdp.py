import itertools

import pytest
import torch
from tensordict import TensorDict, lazy_stack

from rollick.envs import step_mdp

SWITCHES = ("keep_other", "exclude_reward", "exclude_done", "exclude_action")


def a_step(group):
    def level(names, value):
        return {(*group, name): torch.full((2, 1), value) for name in names}

    root = level(("observation", "other", "action", "done"), 0.0)
    return TensorDict({**root, "next": level(("observation", "reward", "done"), 1.0)}, [2])


@pytest.mark.parametrize("group", [(), ("agents",), ("team", "agents")])
@pytest.mark.parametrize("settings", list(itertools.product([True, False], repeat=4)))
def test_each_switch_decides_one_key(settings, group):
    switches = dict(zip(SWITCHES, settings, strict=True))
    keys = {f"{name}_keys": [(*group, name)] for name in ("reward", "done", "action")}
    step = a_step(group)
    result = step_mdp(step, **switches, **keys)
    expected = {"observation": 1.0}
    expected |= {"other": 0.0} if switches["keep_other"] else {}
    for name, value in (("reward", 1.0), ("done", 1.0), ("action", 0.0)):
        expected |= {} if switches[f"exclude_{name}"] else {name: value}
    assert {name: value[0].item() for name, value in (result[group] if group else result).items()} == expected
    assert "next" not in result
    assert result.batch_size == (2,)
    result.set((*group, "added"), torch.ones(2))
    assert (step == a_step(group)).all()


def test_a_tuple_is_one_key_a_list_is_several_and_none_is_no_key():
    def kept(keys):
        return set(step_mdp(a_step(("agents",)), reward_keys=keys).keys(True, True))

    everything = kept([])
    assert kept(None) == everything
    assert everything - kept(("agents", "reward")) == {("agents", "reward")}
    assert kept(["agents", "reward"]) == set()
    with pytest.raises(TypeError):
        kept(["reward", None])


def test_python_objects_and_a_given_output():
    step = TensorDict(text="old", kept="kept", next=TensorDict(text="new"))
    output = TensorDict(own=torch.ones(1))
    assert step_mdp(step, output) is output
    assert (output["text"], output["kept"], output["own"]) == ("new", "kept", 1)


def test_a_step_is_needed():
    with pytest.raises(KeyError, match=r"env\.step"):
        step_mdp(TensorDict(observation=torch.ones(1)))


def test_rows_of_a_lazy_stack_keep_the_keys_that_only_they_have():
    def row(size, own):
        after = TensorDict(
            {"observation": torch.ones(size), "reward": torch.ones(1), f"new_{own}": torch.ones(1)}
        )
        return TensorDict({"observation": torch.zeros(size), own: torch.ones(1), "next": after})

    rows = [row(1, "a"), row(2, "b")]
    agents = TensorDict(
        agents=lazy_stack([own.exclude("next") for own in rows]),
        next=TensorDict(agents=lazy_stack([own["next"] for own in rows])),
    )
    for result in (step_mdp(lazy_stack(rows)), step_mdp(agents, reward_keys=("agents", "reward"))["agents"]):
        assert [sorted(own.keys()) for own in result] == [
            ["a", "new_a", "observation"],
            ["b", "new_b", "observation"],
        ]
        assert [own["observation"].tolist() for own in result] == [[1], [1, 1]]
