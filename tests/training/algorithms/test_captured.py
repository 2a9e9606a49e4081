"""Every algorithm's update and policy are replayed as native code, and give what plain torch gives."""

import pytest
import torch

import rollick
from rollick.training import Agent, evaluate
from rollick.training.algorithms import ALGORITHMS
from tests.training import toy_tasks as toys
from tests.training import toy_teams
from tests.training.short_runs import OFF_POLICY, OFFLINE, built, short, usual_env

RANDOM_DRAWS = {
    "normal_",
    "uniform_",
    "exponential_",
    "randn",
    "randn_like",
    "rand",
    "rand_like",
    "randperm",
    "random_",
}
CASES = [
    *[(algorithm, usual_env(algorithm), {}) for algorithm in ALGORITHMS],
    ("ppo", "Pendulum-v1", {"entropy_coeff": 0.01, "batch_size": 5, "schedule_clip": True}),
    ("ppo", toys.Masked, {}),
    ("a2c", "native/Pendulum", {"num_envs": 400}),
    ("ppo", toys.Mixed, {"entropy_coeff": 0.01}),
    ("dqn", toys.Masked, {"prioritized": True}),
    (
        "dqn",
        toys.Masked,
        {"dueling": True, "distributional": True, "max_return": 4, "atoms": 5, "n_steps": 2},
    ),
    ("sac", toys.Masked, {}),
    ("ppo", toy_teams.Leavers, {"entropy_coeff": 0.01}),
    ("ppo", toy_teams.Forces, {"share_weights": False, "central_critic": False}),
]


def learned(algorithm, env, **settings):
    """Return the weights and the last metrics after a few batches, and what ran where."""
    settings |= {"schedule": "linear", "total_frames": 96, "adam_epsilon": 1e-3}
    if algorithm in OFF_POLICY:
        settings |= {"warmup_frames": 12, "updates_per_frame": 0.25}
    if algorithm in ("ppo", "dqn"):
        settings |= {"epochs": 2} if algorithm == "ppo" else {"target_interval": 2}
    with built(algorithm, env, **settings) as loop:
        metrics = [loop.advance().means() for _ in range(4)][-1]
        functions = [*loop.learner._updates.values(), getattr(loop, "_prepare", None)]
        reports = [report for each in functions if hasattr(each, "report") for report in each.report()]
        return loop.learner.loss.state_dict(), metrics, reports


@pytest.mark.parametrize(("algorithm", "env", "settings"), CASES)
def test_captured_updates_equal_plain_ones_and_need_torch_only_for_random_numbers(
    algorithm, env, settings, dataset
):
    weights, metrics, reports = learned(algorithm, env, **settings)
    plain_weights, plain_metrics, no_reports = learned(algorithm, env, capture=False, **settings)
    torch.testing.assert_close(weights, plain_weights, atol=2e-5, rtol=1e-4)
    assert metrics == pytest.approx(plain_metrics, abs=1e-4, rel=1e-3)
    assert reports and not no_reports
    for report in reports:
        assert report.plain is None and report.on_tape > 30
        ordering = {"sort", "arange", "searchsorted"} if algorithm == "tqc" or "atoms" in settings else set()
        assert {name.split(".")[0] for name in report.in_torch} <= RANDOM_DRAWS | ordering | {"HardUpdate"}


@pytest.mark.parametrize("changes", [{"recurrent_size": 4}, {"frame_stack": 2}])
def test_convolutions_and_recurrence_are_captured_too(changes):
    weights, _, reports = learned("ppo", toys.Everything, **changes)
    torch.testing.assert_close(
        weights, learned("ppo", toys.Everything, capture=False, **changes)[0], atol=1e-4, rtol=1e-3
    )
    assert reports and all(report.plain is None for report in reports)


@pytest.fixture
def plain_calls(monkeypatch):
    """A list that grows whenever an agent's Python runs, as it does to make or to check a recording."""
    calls, decide = [], Agent._decide
    monkeypatch.setattr(Agent, "_decide", lambda *arguments: calls.append(1) or decide(*arguments))
    return calls


@pytest.mark.parametrize(("algorithm", "env", "settings"), [case for case in CASES if case[0] not in OFFLINE])
def test_acting_is_replayed(algorithm, env, settings, plain_calls):
    warm_up = {} if algorithm in ("ppo", "a2c", "reinforce") else {"warmup_frames": 0}
    with built(algorithm, env, steps_per_batch=50, **settings, **warm_up) as loop:
        assert loop._collection.collect(0)[0].size[1] == 50
    assert 0 < len(plain_calls) < 5


def test_evaluation_and_a_loaded_policy_are_replayed(tmp_path, plain_calls):
    run = short("ppo", tmp_path, "Pendulum-v1", total_frames=32, recurrent_size=4)
    plain_calls.clear()
    policy = rollick.load(run)
    assert len({policy([1.0, 0.0, step]).item() for step in range(50)}) > 10
    assert evaluate(run, episodes=1).lengths == (200,)
    assert 0 < len(plain_calls) < 10
