"""dm_control, EnvPool and PettingZoo, each against a loop over the bare simulator."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from rollick._core.saving.states import load_state, save_state
from rollick._core.seeds import seed_chain
from rollick.collectors import Collector
from rollick.envs import (
    DMControlEnv,
    GymWrapper,
    MarlGroupMapType,
    MultiThreadedEnv,
    PettingZooEnv,
    PettingZooWrapper,
    SerialEnv,
    SpecError,
    check_env_specs,
)
from tests.envs.libs.toy_games import Relay


def seeded_rollout(env, steps):
    check_env_specs(env, steps=6)
    env.set_seed(3)
    return env.rollout(steps, break_when_any_done=False)


def test_dm_control():
    from dm_control import suite

    steps = seeded_rollout(DMControlEnv("walker", "walk", time_limit=0.2), 20)
    assert steps["next", "truncated"].sum() == 2 and not steps["next", "terminated"].any()
    bare = suite.load("walker", "walk", {"random": 3, "time_limit": 0.2})
    now = bare.reset()
    for step in steps:
        assert all(np.array_equal(step[key], np.atleast_1d(value)) for key, value in now.observation.items())
        now = bare.step(step["action"].numpy())
        assert np.array_equal(step["next", "velocity"], now.observation["velocity"])
        assert (step["next", "reward"].item(), step["next", "done"].item()) == (now.reward, now.last())
        now = bare.reset() if now.last() else now


@pytest.mark.parametrize("task", [("cheetah", "run"), ("reacher", "easy")])
def test_dm_control_goes_on_bit_for_bit(task, tmp_path):
    first, second = (Collector(DMControlEnv(*task, time_limit=0.3), frames_per_batch=20) for _ in range(2))
    first.set_seed(0)
    first.next()
    save_state(tmp_path / "state", first.state_dict())
    second.load_state_dict(load_state(tmp_path / "state"))
    assert (first.next() == second.next()).all()


def test_envpool():
    import envpool

    steps = seeded_rollout(MultiThreadedEnv(3, "CartPole-v1", categorical_action_encoding=True), 70)
    assert (steps["next", "done"].sum(1) >= 2).all()
    for row, seed in zip(steps, seed_chain(3, 3), strict=False):
        bare = envpool.make_gymnasium("CartPole-v1", num_envs=1, seed=[seed])
        observation, _ = bare.reset()
        for step in row:
            assert np.array_equal(step["observation"], observation[0])
            observation, reward, terminated, truncated, _ = bare.step(step["action"].numpy()[None])
            assert np.array_equal(step["next", "observation"], observation[0])
            assert (step["next", "reward"].item(), step["next", "terminated"].item()) == (reward, terminated)
            if terminated or truncated:
                observation, *_ = bare.step(np.zeros(1, int))  # the step that it spends on a reset
    with pytest.raises(ValueError, match="MultiThreadedEnv"):
        GymWrapper(bare)
    with pytest.raises(ValueError, match="batch_size"):
        MultiThreadedEnv(3, "CartPole-v1", create_env_kwargs={"batch_size": 2})


def test_pettingzoo():
    from mpe2 import simple_adversary_v3 as game

    env = PettingZooWrapper(game.parallel_env(max_cycles=4), return_state=True)
    steps = seeded_rollout(env, 10)
    bare = game.parallel_env(max_cycles=4)
    bare.reset(seed=3)
    observations, _ = bare.reset()
    places = {
        agent: (group, row) for group, agents in env.group_map.items() for row, agent in enumerate(agents)
    }
    for step in steps:
        for agent, (group, row) in places.items():
            assert np.array_equal(step[group, "observation"][row], observations[agent])
        actions = {agent: step[group, "action"][row].item() for agent, (group, row) in places.items()}
        observations, rewards, *_ = bare.step(actions)
        assert np.array_equal(step["next", "state"], bare.state())
        for agent, (group, row) in places.items():
            assert np.array_equal(step["next", group, "observation"][row], observations[agent])
            assert step["next", group, "reward"][row] == np.float32(rewards[agent])
        assert step["next", "truncated"].item() == (not bare.agents)
        observations = observations if bare.agents else bare.reset()[0]


def test_the_first_agent_to_end_truncates_the_rest():
    after = seeded_rollout(PettingZooWrapper(Relay()), 4)["next"]
    assert after["terminated"].flatten().tolist() == [False, True, False, True]
    assert after["runner", "terminated"][1].flatten().tolist() == [True, False]
    assert after["runner", "truncated"][1].flatten().tolist() == [False, True]


@pytest.mark.parametrize("masks", ["observation", "info"])
def test_agents_that_leave_and_join_are_masked(masks):
    spans = {"runner_0": (0, 2, "terminated"), "runner_1": (1, 4, "truncated")}

    def make(**options):
        return PettingZooWrapper(Relay(spans, masks, with_info=True), done_on_any=False, **options)

    steps = seeded_rollout(SerialEnv(2, lambda: make(use_mask=True)), 9)[1]
    assert steps["runner", "mask"][:5].T.tolist() == [[1, 1, 0, 0, 1], [0, 1, 1, 1, 0]]
    assert steps["next", "done"].flatten().nonzero().flatten().tolist() == [3, 7]
    playing = steps["runner", "mask"]
    assert torch.equal(steps["next", "runner", "reward"][..., 0], steps["runner", "action"] * playing.float())
    with pytest.raises(RuntimeError, match="use_mask=True"):
        make().rollout(3)


def test_a_wrong_game_or_grouping_is_named():
    from mpe2 import simple_adversary_v3 as game

    with pytest.raises(TypeError, match="parallel_env"):
        PettingZooWrapper(game.env())
    with pytest.raises(SpecError, match="different spaces"):
        PettingZooWrapper(game.parallel_env(), group_map={"all": ["adversary_0", "agent_0", "agent_1"]})
    with pytest.raises(ValueError, match="each of"):
        PettingZooWrapper(Relay(), group_map={"some": ["judge"]})


def test_a_games_mask_for_several_choices_is_obeyed():
    class TwoChoices(Relay):
        def action_space(self, agent):
            return spaces.MultiDiscrete([3, 3])

        def step(self, actions):
            assert all(action[1] == 2 for action in actions.values())
            return super().step({agent: action[0] for agent, action in actions.items()})

        def observe(self, agents):
            observations, infos = super().observe(agents)
            return observations, {
                agent: {"action_mask": (infos[agent]["action_mask"], [0, 0, 1])} for agent in agents
            }

    steps = PettingZooWrapper(TwoChoices(masks="info")).rollout(9, break_when_any_done=False)
    assert steps["runner", "action_mask"].shape == (9, 2, 6)


def test_a_game_by_its_name():
    env = PettingZooEnv(
        "simple_adversary_v3", True, group_map=MarlGroupMapType.ONE_GROUP_PER_AGENT, max_cycles=2
    )
    assert list(env.group_map) == ["adversary_0", "agent_0", "agent_1"] and len(env.rollout(9)) == 2
    assert "mpe/simple_adversary-v3" in PettingZooEnv.available_envs
    for task, parallel, words in (
        ("adversary_v3", True, "Choose one of"),
        ("rps_v2", False, "parallel=True"),
    ):
        with pytest.raises(ValueError, match=words):
            PettingZooEnv(task, parallel)
