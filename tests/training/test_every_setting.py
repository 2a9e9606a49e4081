"""A setting changes the run, or the user is told that it has no effect here."""

import dataclasses
import re
import warnings
from pathlib import Path

import pytest
import torch

from rollick.training import evaluate, resume
from rollick.training.algorithms import ALGORITHMS, settings_class
from rollick.training.building import built_loop, warn_of_idle_settings
from rollick.training.results.evaluation import score
from rollick.training.results.loading import frozen_copy
from rollick.training.runs.config import make_settings
from rollick.training.settings.fields import declared_settings
from tests.training import toy_tasks as toys
from tests.training.short_runs import results, short

BASE = {"capture": False, "hidden_sizes": [4], "total_frames": 24, "schedule": "linear", "eval_episodes": 1}
BASE |= {
    "batch_size": 4,
    "num_envs": 2,
    "steps_per_batch": 4,
    "epochs": 2,
    "learning_rate": 0.05,
    "n_steps": 1,
}
BASE |= {"warmup_frames": 8, "updates_per_frame": 0.25, "policy_delay": 2, "target_interval": 9, "critics": 3}
BASE |= {
    "exploration_frames": 8,
    "entropy_coeff": 0.1,
    "clip_epsilon": 0.01,
    "sampled_actions": 2,
    "buffer_size": 30,
    "max_return": 4,
}
OTHER = {
    "hidden_sizes": [5],
    "total_frames": 16,
    "buffer_size": 9,
    "warmup_frames": 16,
    "exploration_frames": 99,
    "max_grad_norm": 1e-3,
    "reward_clip": 0.1,
    "adam_epsilon": 0.1,
    "frame_skip": 2,
    "recurrent_size": 2,
    "final_epsilon": 0.9,
    "target_noise_clip": 0.01,
    "updates_per_frame": 0.5,
    "reward_scale": 9.0,
    "env_kwargs": {"length": 3},
    "wrappers": ["gymnasium.wrappers:TimeLimit max_episode_steps=3"],
    "target_interval": 1,
    "encoder": "py:tests.training.users_code:Encoder",
}
# These decide how a run is named, carried out or watched. Each has a test of its own, which this names.
ELSEWHERE = {
    "algorithm env dataset": "test_learns_continuous_actions",
    "her her_goals": "test_copies_have_a_later_goal_of_their_own_episode_and_its_reward_and_ending",
    "revision": "test_it_goes_on_as_it_would_have",
    "preset": "test_the_built_envs_id_chooses_the_preset",
    "init_from": "test_a_run_starts_from_anothers_networks",
    "processes collector": "test_resume_is_exact_with_other_envs_and_collectors",
    "asynchronous": "test_asynchronous_workers_fill_the_buffer",
    "ray_address": "test_a_saved_cluster_address_is_joined_only_on_trust",
    "device": "test_every_algorithm_trains_and_resumes_on_a_device",
    "capture": "test_captured_updates_equal_plain_ones_and_need_torch_only_for_random_numbers",
    "compile": "test_training_goes_on_where_there_is_no_compiler",
    "threads log_every eval_episodes buffer_storage": "test_how_a_run_is_carried_out_can_be_seen",
    "info_keys": "test_info_is_that_of_each_episodes_last_step",
    "tensorboard": "test_tensorboard_gets_each_row_once",
    "track": "test_a_tracker_that_fails_warns_and_changes_nothing",
    "checkpoint_every": "test_a_run_folder_holds_what_is_promised",
    "save_buffer": "test_a_run_without_its_buffer_says_so_and_goes_on",
    "eval_every": "test_evaluating_and_saving_on_the_way_change_no_result",
    "eval_max_steps": "test_only_an_env_without_a_time_limit_is_capped_and_the_cap_is_reported",
    "stop_at_return": "test_a_run_stops_at_its_target_and_keeps_its_best_policy",
}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        patch.setenv("MINARI_DATASETS_PATH", str(tmp_path_factory.mktemp("datasets")))
        yield toys.record_random_play(toys.Aim, 5)


def another(name, value, kind, rule):
    if name in OTHER:
        return OTHER[name]
    if rule.choices:
        return next(choice for choice in rule.choices if choice != value)
    return not value if kind is bool else value + 1 if kind is int else value / 2 or 1.0


def outcome(algorithm, values, chosen):
    """Return all that a few batches have learned and scored, or None if ``chosen`` is said to have no effect."""
    settings = make_settings(algorithm, toys.Sign if algorithm == "dqn" else toys.Aim, values | chosen)
    with built_loop(settings) as loop, warnings.catch_warnings(record=True, action="always") as caught:
        warn_of_idle_settings(loop, chosen)
        if caught:
            assert str(caught[0].message).startswith(f"{next(iter(chosen))} has no effect here: ")
            return None
        while loop.frames < (3 if "dataset" in values else settings.total_frames):
            loop.advance()
        weights = torch.cat([weight.flatten() for weight in loop.learner.loss.parameters()]).tolist()
        return weights, "dataset" in values and score(frozen_copy(loop.agent), settings).returns


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_each_setting_changes_the_run_or_is_said_to_have_no_effect(algorithm, dataset):
    declared = declared_settings(settings_class(algorithm))
    values = {name: value for name, value in (BASE | {"dataset": dataset}).items() if name in declared}
    usual, settings = (
        outcome(algorithm, values, {}),
        dataclasses.asdict(make_settings(algorithm, "any", values)),
    )
    names = declared.keys() - " ".join(ELSEWHERE).split()
    changes = [{name: another(name, settings[name], *declared[name])} for name in sorted(names)]
    assert [change for change in changes if outcome(algorithm, values, change) == usual] == []


def test_the_other_settings_have_their_tests():
    source = "".join(path.read_text() for path in Path(__file__).parent.rglob("test_*.py"))
    assert set(ELSEWHERE.values()) <= set(re.findall(r"^def (\w+)", source, re.MULTILINE))


def test_how_a_run_is_carried_out_can_be_seen(tmp_path):
    storages = []
    run = short(
        *("dqn", tmp_path),
        threads=2,
        log_every=320,
        eval_episodes=3,
        buffer_storage="memmap",
        capture=False,
        on_progress=lambda status: storages.append(status._control.loop.buffer.storage),
    )
    assert (run.summary["threads"], len(run.metrics), run.summary["eval_episodes"]) == (2, 2, 3)
    assert type(storages[0]).__name__ == "LazyMemmapStorage"


@pytest.mark.parametrize(
    ("chosen", "message"),
    [
        ({"warmup_frames": 1000}, "ends before any learning"),
        ({"updates_per_frame": 0.001}, "ended before its first update"),
        ({"buffer_size": 5}, "some are never learned from"),
        ({"eval_max_steps": 5}, "eval_max_steps has no effect"),
        ({"workers": 4}, "workers has no effect"),
        ({"priority_alpha": 1}, "it needs --prioritized"),
    ],
)
def test_train_warns(chosen, message, tmp_path):
    with pytest.warns(UserWarning, match=message):
        short("dqn", tmp_path, total_frames=96, capture=False, **chosen)


def test_resume_and_evaluate_warn_too(tmp_path):
    run = short("ppo", tmp_path, total_frames=32, capture=False)
    with pytest.warns(UserWarning, match="eval_episodes has no effect here: the run has finished"):
        resume(run, eval_episodes=5)
    with pytest.warns(UserWarning, match="max_steps has no effect"):
        evaluate(run, max_steps=2)


def test_a_higher_target_continues_a_run_that_had_reached_its_own(tmp_path):
    options = {"total_frames": 96, "eval_every": 32, "capture": False}
    run = short("ppo", tmp_path / "stopped", stop_at_return=1, **options)
    assert resume(run).summary["frames"] == 32
    resume(run, stop_at_return="inf")
    assert results(run.path) == results(short("ppo", tmp_path / "whole", **options).path)


def test_with_the_squared_loss_dqn_takes_the_better_gamble(tmp_path):
    """A sure 5, or 100 with a chance of 30%. Huber's loss goes by the typical reward, and so takes the 5."""
    options = {"total_frames": 4000, "updates_per_frame": 0.25, "batch_size": 128, "buffer_size": 4000}
    options |= {"learning_rate": 0.03, "eval_episodes": 100, "n_steps": 1, "max_grad_norm": 0}
    returns = [
        short("dqn", tmp_path / name, toys.Gamble, loss_function=name, **options).summary["eval_return_mean"]
        for name in ("smooth_l1", "l2")
    ]
    assert returns[0] == 5 and returns[1] > 15
