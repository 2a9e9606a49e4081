"""The VMAS adapter, against a loop over the bare simulator."""

import pytest
import torch

from rollick._core.saving.states import load_state, save_state
from rollick.collectors import Collector
from rollick.envs import MarlGroupMapType, SpecError, VmasEnv, VmasWrapper, check_env_specs

vmas = pytest.importorskip("vmas")
TEAM = {"num_envs": 3, "n_agents": 2, "max_steps": 3}


def test_every_row_is_a_step_of_the_bare_simulator_also_after_a_partial_reset():
    env = VmasEnv("balance", **TEAM)
    check_env_specs(env, steps=4)
    env.set_seed(5)
    first, start = env.step_and_maybe_reset(env.rand_action(env.reset()))
    start = env.reset(start.set("_reset", torch.tensor([[False], [True], [False]])))
    steps = env.rollout(5, tensordict=start, auto_reset=False, break_when_any_done=False)
    assert steps["next", "truncated"].squeeze(-1).int().tolist() == [
        [0, 1, 0, 0, 1],
        [0, 0, 1, 0, 0],
        [0, 1, 0, 0, 1],
    ]
    assert not steps["next", "terminated"].any()

    bare = vmas.make_env("balance", **TEAM)
    bare.reset(seed=5)
    bare.step(list(first["agents", "action"].unbind(1)))
    seen = bare.reset_at(1)
    for taken in steps.unbind(1):
        assert torch.equal(taken["agents", "observation"], torch.stack(seen, 1))
        seen, rewards, done, infos = bare.step(list(taken["agents", "action"].unbind(1)))
        after = taken["next", "agents"]
        assert torch.equal(after["observation"], torch.stack(seen, 1))
        assert torch.equal(after["reward"][..., 0], torch.stack(rewards, 1))
        assert torch.equal(after["info", "pos_rew"][:, 0, 0], infos[0]["pos_rew"])
        for row in done.nonzero()[:, 0].tolist():
            seen = bare.reset_at(row)


def test_an_env_keeps_its_own_episodes_whatever_another_does():
    def second_start(meanwhile):
        torch.manual_seed(1)
        env = VmasWrapper(vmas.make_env("balance", dict_spaces=True, **TEAM))
        env.reset()
        meanwhile()
        return env.reset()

    assert (
        second_start(lambda: None) == second_start(lambda: VmasEnv("balance", seed=3, **TEAM).rollout(1))
    ).all()


@pytest.mark.parametrize("several", [False, True])
def test_one_hot_actions_do_what_their_indices_do(several):
    options = {"continuous_actions": False, "multidiscrete_actions": several, "seed": 0, **TEAM}
    indexed, hot = VmasEnv("balance", **options), VmasEnv("balance", categorical_actions=False, **options)
    step, spec = hot.rollout(1)[:, 0], hot.full_action_spec["agents", "action"]
    same = indexed.step(
        indexed.reset().set(("agents", "action"), spec.to_categorical(step["agents", "action"]))
    )
    assert (same["next"] == step["next"]).all()
    with pytest.raises(AssertionError, match="is not in"):
        hot.step(step.set(("agents", "action"), spec.zero()))


def test_unlike_agents_need_groups_of_their_own():
    env = VmasEnv("simple_speaker_listener", num_envs=2)
    assert env.group_map == {"speaker": ["speaker_0"], "listener": ["listener_0"]} and env.n_agents == 2
    check_env_specs(env)
    with pytest.raises(SpecError, match="different spaces"):
        VmasEnv("simple_speaker_listener", num_envs=2, group_map=MarlGroupMapType.ALL_IN_ONE_GROUP)
    assert {"balance", "simple_tag"} <= set(VmasEnv.available_envs)


def test_gradients_pass_through_the_physics():
    env, push = VmasEnv("balance", grad_enabled=True, **TEAM), torch.zeros(3, 2, 2, requires_grad=True)
    steps = env.rollout(2, lambda step: step.set(("agents", "action"), push))
    steps["next", "agents", "observation"][..., 0].sum().backward()
    assert (push.grad[..., 0] > 0).all()


def test_a_resumed_run_says_so_and_starts_episodes_that_it_has_not_seen(tmp_path):
    first, second = (Collector(VmasEnv("balance", seed=0, **TEAM), frames_per_batch=6) for _ in range(2))
    start = first.next()["agents", "observation"][:, 0]
    save_state(tmp_path / "state", first.state_dict())
    with pytest.warns(Warning, match="episode"):
        second.load_state_dict(load_state(tmp_path / "state"))
    assert not torch.equal(second.next()["agents", "observation"][:, 0], start)
