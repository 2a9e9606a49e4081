"""What tells a user how a run is doing: values from ``info``, the success rate, and the columns of an update."""

import math
import re
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from tensordict import TensorDict

from rollick._core.errors import SpecError
from rollick.cli import main
from rollick.data import Categorical, Composite, Unbounded
from rollick.envs import EnvBase
from rollick.training import evaluate, resume
from rollick.training.algorithms import ALGORITHMS
from tests.training import toy_tasks as toys
from tests.training.short_runs import OFFLINE, results, short, stopped

PLAIN = {"capture": False, "total_frames": 96, "eval_episodes": 30}


class Reports(toys.Sign):
    """Its cost is twice the return so far, and it succeeds with a return of 3 or more."""

    def reset(self, **kwargs):
        self.total = 0.0
        return super().reset(**kwargs)[0], {"cost": -99}

    def step(self, action):
        *outcome, _ = super().step(action)
        self.total += outcome[1]
        return *outcome, {"cost": 2 * self.total, "is_success": np.bool_(self.total >= 3), "note": "text"}


class Forgets(Reports):
    def step(self, action):
        *outcome, info = super().step(action)
        return *outcome, info if info["is_success"] else {}


def vector(num_envs, mode):
    return gymnasium.vector.SyncVectorEnv([Reports] * num_envs, autoreset_mode=mode)


class Shows(EnvBase):
    def __init__(self):
        super().__init__()
        self.observation_spec, self.action_spec = Composite(cost=Unbounded((1,))), Categorical(2)

    def _set_seed(self, seed):
        pass

    def _reset(self, tensordict):
        return TensorDict(cost=torch.zeros(1))

    def _step(self, tensordict):
        reward = tensordict["action"].float().reshape(1)
        return TensorDict(cost=2 * reward, reward=reward, terminated=torch.ones(1, dtype=torch.bool))


@pytest.mark.parametrize(
    ("env", "options"),
    [
        (Reports, {}),
        (Reports, {"wrappers": ["rollick.envs:StepCounter max_steps=3"]}),
        (Reports, {"env_kwargs": {"length": 9}, "eval_max_steps": 5}),
        (Reports, {"processes": 2, "num_envs": 3}),
        (Reports, {"collector": "processes"}),
        (vector, {"env_kwargs": {"mode": "NextStep"}}),
        (vector, {"env_kwargs": {"mode": "SameStep"}}),
        (Shows, {}),
    ],
)
def test_info_is_that_of_each_episodes_last_step(env, options, tmp_path):
    run = short("ppo", tmp_path, env, info_keys=["cost"], eval_every=96, **PLAIN, **options)
    for row in run.metrics:
        assert row["info_cost"] == pytest.approx(2 * row["episode_return"])
    played = evaluate(run)
    assert run.summary["eval_info_cost"] == played.infos["info_cost"] == pytest.approx(2 * played.mean)
    assert run.metrics[-1]["eval_info_cost"] == pytest.approx(2 * played.mean)
    rate = None if env is Shows else np.mean(np.array(played.returns) >= 3)
    assert run.summary.get("eval_success_rate") == pytest.approx(rate)


def test_the_success_rate_comes_unasked_and_resumes(tmp_path, capsys):
    whole = short("dqn", tmp_path / "whole", Reports, **PLAIN)
    assert 0 < whole.metrics[0]["success_rate"] < 1 and "info_cost" not in whole.metrics[0]
    assert results(resume(stopped("dqn", tmp_path / "broken", Reports, **PLAIN), trust=True).path) == results(
        whole.path
    )
    assert main(["eval", str(whole.path), "--trust"]) == 0
    assert f"Success rate {whole.summary['eval_success_rate']:.0%}" in capsys.readouterr().out


def test_a_success_that_is_given_only_at_times_is_not_taken_for_a_perfect_rate_in_silence(tmp_path):
    with pytest.warns(UserWarning, match=r"Some episodes end with no number in info\['is_success'\]"):
        short("ppo", tmp_path, Forgets, **PLAIN)


@pytest.mark.parametrize(
    ("key", "message"), [("cots", "no 'cots'.*Did you mean 'cost'"), ("note", "has no mean")]
)
def test_a_wrong_key_is_named_before_a_folder_is_made(key, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        short("ppo", tmp_path / "run", Reports, info_keys=key)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_each_algorithm_has_the_columns_that_apply_to_it(algorithm, tmp_path, dataset):
    frames = 6 if algorithm in OFFLINE else 192
    run = short(algorithm, tmp_path, capture=False, total_frames=frames, log_every=frames, eval_episodes=1)
    is_on_policy, row = algorithm in ("ppo", "a2c", "reinforce"), run.metrics[-1]
    assert "learning_rate" in row and ("explained_variance" in row) == is_on_policy
    assert ("mean_q" in row) == (not is_on_policy and algorithm != "bc")
    assert any(name.startswith("grad_norm") for name in row)
    assert ("entropy" in row) == (algorithm not in ("dqn", "ddpg", "td3", "bc", "td3bc"))
    assert ("kl_approx" in row) == (algorithm == "ppo")
    manual = (Path(__file__).parents[2] / "docs" / "training.md").read_text()
    named = {re.sub("^(loss|grad_norm).*", r"\1…", name) for name in row} - {"frames", "episodes"}
    assert [name for name in named if f"`{name}`" not in manual] == []


class MasksWrongly(toys.Sign):
    action_space = gymnasium.spaces.MultiDiscrete([3, 3])

    def __init__(self, mask):
        super().__init__()
        self.action_masks = lambda: np.array(mask)


@pytest.mark.parametrize(
    ("mask", "message"),
    [([0, 1, 2, 0, 1, 2], "Give 1 for each legal"), ([[1, 1]] * 3, "a row for each choice")],
)
def test_indices_or_a_transposed_table_are_not_taken_for_a_mask(mask, message, tmp_path):
    with pytest.raises(SpecError, match=message):
        short("ppo", tmp_path / "run", MasksWrongly, env_kwargs={"mask": mask})
    assert not list(tmp_path.iterdir())


def test_the_entropy_of_a_new_policy_is_that_of_a_coin(tmp_path):
    assert short("ppo", tmp_path, **PLAIN).metrics[0]["entropy"] == pytest.approx(math.log(2), abs=0.01)


def test_mean_q_finds_the_value_of_the_stored_actions(tmp_path):
    options = {"total_frames": 640, "updates_per_frame": 0.5, "learning_rate": 0.03, "batch_size": 100}
    run = short("dqn", tmp_path, toys.Tip, n_steps=1, exploration_frames=10**9, **options)
    assert run.metrics[-1]["mean_q"] == pytest.approx(5.5, abs=0.15)
