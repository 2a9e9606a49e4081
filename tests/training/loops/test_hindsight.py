"""Goals that are relabelled with what an episode achieved."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rollick
from rollick.training import resume
from tests.training import toy_tasks as toys
from tests.training.short_runs import OFF_POLICY, built, results, short, stopped


class Bits(gymnasium.Env):
    """The task of the paper: flip bits until they match the goal. Random play almost never does."""

    def __init__(self, bits=14):
        self.bits, self.action_space = bits, spaces.Discrete(bits)
        self.observation_space = spaces.Dict(
            dict.fromkeys(("achieved_goal", "desired_goal"), spaces.MultiBinary(bits))
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.state, self.goal), self.steps = (
            self.np_random.integers(2, size=(2, self.bits), dtype=np.int8),
            0,
        )
        return {"achieved_goal": self.state, "desired_goal": self.goal}, {}

    def step(self, action):
        self.state, self.steps = self.state ^ (np.arange(self.bits) == action), self.steps + 1
        reward = self.compute_reward(self.state, self.goal, {})
        seen = {"achieved_goal": self.state, "desired_goal": self.goal}
        return seen, reward, reward == 0, self.steps == self.bits, {"is_success": reward == 0}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -float((achieved_goal != desired_goal).any())


class Line(gymnasium.Env):
    """Each step moves on by one, from a start that names the episode. Coming within 1 of the goal ends it."""

    action_space = spaces.Box(-1, 1, (1,), np.float32)
    observation_space = spaces.Dict(
        dict.fromkeys(("achieved_goal", "desired_goal"), spaces.Box(-1e6, 1e6, (1,), np.float64))
    )

    def __init__(self, says="is_success"):
        self.says = says
        if says == "compute_terminated":
            self.compute_terminated = lambda achieved, desired, info: abs(achieved - desired)[0] <= 1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = 100.0 * self.np_random.integers(1, 5000, 1)
        self.goal, self.steps = self.place + self.np_random.choice([4, 50]), 0
        return {"achieved_goal": self.place, "desired_goal": self.goal}, {}

    def step(self, action):
        self.place, self.steps = self.place + 1, self.steps + 1
        reward = self.compute_reward(self.place, self.goal, {})
        is_near = bool(reward >= -1) and self.says != "never ends"
        toll = 0.5 * (self.steps == 2)
        info = {"is_success": reward >= -1} if self.says != "compute_terminated" else {}
        return (
            {"achieved_goal": self.place, "desired_goal": self.goal},
            reward - toll,
            is_near,
            self.steps == 7,
            info,
        )

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -abs(achieved_goal - desired_goal)[0]


def test_no_hindsight_no_success(tmp_path):
    settings = {
        "total_frames": 16_000,
        "hidden_sizes": [128],
        "gamma": 0.9,
        "learning_rate": 5e-3,
        "n_steps": 1,
    }
    settings |= {
        "exploration_frames": 2000,
        "target_interval": 40,
        "updates_per_frame": 0.2,
        "eval_episodes": 40,
    }
    with_it, without = (
        rollick.train("dqn", Bits, her=her, out=tmp_path / str(her), **settings).summary["eval_success_rate"]
        for her in (True, False)
    )
    assert with_it > 0.9 and without < 0.1


@pytest.mark.parametrize(
    ("says", "changes"),
    [
        ("compute_terminated", {}),
        ("is_success", {"n_steps": 2, "gamma": 1.0}),
        ("never ends", {}),
        ("compute_terminated", {"collector": "processes", "asynchronous": True}),
    ],
)
def test_copies_have_a_later_goal_of_their_own_episode_and_its_reward_and_ending(says, changes):
    options = {"her": True, "her_goals": 3, "steps_per_batch": 4, "warmup_frames": 10**4, "reward_scale": 2.0}
    with built("sac", Line, env_kwargs={"says": says}, **options | changes) as loop:
        for _ in range(40):
            loop.advance()
        steps = loop.buffer[:]
    place, goal, after = (
        steps[key][:, 0] for key in ("observation_0", "observation_1", ("next", "observation_0"))
    )
    assert torch.equal(goal, steps["next", "observation_1"][:, 0])
    # Real goals lie at 4 or 50. Only an episode that ends at its goal can have a copy with a goal of 4 too.
    is_copy = (goal % 100 != 50) & (goal % 100 != 4)
    assert 0.6 < is_copy.float().mean() < 0.75
    assert torch.equal(goal // 100, place // 100)
    assert (after == place + 1)[is_copy].all() and (goal >= after)[is_copy].all()
    assert set((goal - after)[is_copy].tolist()) == set(range(7))
    expected = 2 * (after - goal - 0.5 * (after % 100 == 2))
    assert torch.equal(steps["next", "reward"][is_copy, 0], expected[is_copy])
    ends = (goal - after <= 1) & (says != "never ends")
    # Without compute_terminated, the first success shows how near is near enough.
    known = is_copy & (torch.arange(len(goal)) > 200)
    assert torch.equal(steps["next", "terminated"][known, 0], ends[known])


@pytest.mark.parametrize("algorithm", OFF_POLICY)
def test_every_off_policy_algorithm_takes_it(algorithm):
    env, options = (Bits, {"env_kwargs": {"bits": 3}}) if algorithm == "dqn" else (Line, {})
    with built(
        algorithm, env, her=True, warmup_frames=24, updates_per_frame=0.1, capture=False, **options
    ) as loop:
        metrics = [loop.advance().means() for _ in range(3)]
        assert not metrics[0] and metrics[2] and len(loop.buffer) > 2 * loop.frames


def test_it_resumes_bit_for_bit_in_mid_episode(tmp_path):
    options = {"her": True, "prioritized": True, "anneal_beta": True, "total_frames": 320}
    unbroken = short("tqc", tmp_path / "unbroken", Line, **options)
    resume(stopped("tqc", tmp_path / "broken", Line, **options), trust=True)
    assert results(tmp_path / "broken") == results(unbroken.path)


class NoReward(Bits):
    compute_reward = property()


class NeedsInfo(Bits):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return info["cost"]


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (toys.Sign, "lacks an observation 'achieved_goal' .* 'desired_goal' .* method compute_reward"),
        (NoReward, "NoReward lacks a method compute_reward"),
        (NeedsInfo, "(?s)'cost'.*and an empty info"),
    ],
)
def test_an_env_is_told_what_it_lacks(env, message, tmp_path):
    with pytest.raises((ValueError, KeyError), match=message):
        short("dqn", tmp_path / "run", env, her=True)
    assert not list(tmp_path.iterdir())


class Flags(Bits):
    """Its goals are booleans, and pay 1 or 0. It inherits a ``compute_terminated`` that it does not define."""

    def __init__(self, bits=2):
        super().__init__(bits)
        self.observation_space = spaces.Dict(
            dict.fromkeys(("achieved_goal", "desired_goal"), spaces.Box(0, 1, (bits,), bool))
        )

    def step(self, action):
        seen, reward, *_ = super().step(action)
        return seen, reward, False, self.steps == 7, {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return float((achieved_goal == desired_goal).all())

    def compute_terminated(self, achieved_goal, desired_goal, info):
        raise NotImplementedError


@pytest.mark.filterwarnings("error:.*compute_reward")
def test_goals_may_be_booleans_and_compute_terminated_abstract():
    with built("dqn", Flags, her=True, steps_per_batch=14) as loop:
        loop.advance()
        steps = loop.buffer[:]
    is_met = (steps["next", "observation_0"] == steps["observation_1"]).all(-1)
    assert len(steps) == 5 * 28 and not steps["next", "terminated"].any()
    assert torch.equal(steps["next", "reward"][:, 0], is_met.float())


class ReadsItsOwnGoal(Bits):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return super().compute_reward(achieved_goal, self.goal, info)


def test_a_reward_that_ignores_the_given_goal_is_reported():
    with (
        pytest.warns(UserWarning, match="pays the same whether the goal is met or not"),
        built("dqn", ReadsItsOwnGoal, her=True),
    ):
        pass


@pytest.mark.parametrize("task", [Bits, Flags])
def test_rewards_that_a_wrapper_scales_are_reported(task):
    def scaled(env):
        return gymnasium.wrappers.TransformReward(env, lambda reward: 10 * reward)

    with (
        built("dqn", task, her=True, wrappers=[scaled], steps_per_batch=14) as loop,
        pytest.warns(UserWarning, match="not what its compute_reward gives"),
    ):
        loop.advance()
