"""Every algorithm learns."""

import itertools
import warnings

import pytest
import torch

import rollick
from rollick.training.algorithms import ALGORITHMS
from tests.training import short_runs
from tests.training import toy_tasks as toys

SMALL = {"hidden_sizes": [32], "gamma": 0.9, "learning_rate": 0.01, "schedule": "linear", "eval_episodes": 50}
ON_POLICY = {"num_envs": 16, "steps_per_batch": 8, "total_frames": 8000, "learning_rate": 0.02}
REPLAY = {"num_envs": 4, "steps_per_batch": 8, "total_frames": 1000, "warmup_frames": 200, "batch_size": 64}
SOFT = REPLAY | {"updates_per_frame": 0.35, "tau": 0.2}
# The actor saturates its tanh before the critic has learned to bootstrap, and needs noise and time to return.
DETERMINISTIC = SOFT | {"exploration_noise": 1.0, "total_frames": 2000, "updates_per_frame": 0.7}
OFFLINE = {"total_frames": 300, "batch_size": 64, "tau": 0.2}
SETTINGS = {
    "ppo": ON_POLICY | {"total_frames": 4000, "epochs": 4, "batch_size": 64},
    "a2c": ON_POLICY,
    "reinforce": ON_POLICY,
    "dqn": REPLAY | {"updates_per_frame": 0.35, "target_interval": 10, "exploration_frames": 600},
    "ddpg": DETERMINISTIC,
    "td3": DETERMINISTIC,
    "sac": SOFT | {"initial_alpha": 0.1},
    "redq": SOFT | {"initial_alpha": 0.1, "critics": 3},
    "tqc": SOFT | {"initial_alpha": 0.1, "quantiles": 9, "dropped_quantiles": 1},
    "crossq": REPLAY | {"initial_alpha": 0.1, "updates_per_frame": 0.7, "policy_delay": 1},
    "bc": {"total_frames": 300, "batch_size": 64},
    "td3bc": OFFLINE | {"value_weight": 100.0, "total_frames": 600},
    "cql": OFFLINE | {"sampled_actions": 2, "conservative_weight": 0.1},
    "iql": OFFLINE | {"expectile": 0.9, "inverse_temperature": 10.0},
}
DISCRETE = ["ppo", "a2c", "reinforce", "dqn", "sac", "cql", "iql"]
# What bc learns from a teacher is tested with the recording of datasets.
CONTINUOUS = [algorithm for algorithm in ALGORITHMS if algorithm not in ("dqn", "bc")]


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        patch.setenv("MINARI_DATASETS_PATH", str(tmp_path_factory.mktemp("datasets")))
        yield {
            task: toys.record_random_play(task, 200)
            for task in (toys.Aim, toys.Sign, toys.Patience, toys.ContinuousPatience)
        }


@pytest.fixture
def final_return(tmp_path_factory, request):
    def train(algorithm, task, **changes):
        settings = SMALL | SETTINGS[algorithm] | changes
        if algorithm in short_runs.OFFLINE and "dataset" not in settings:
            settings["dataset"] = request.getfixturevalue("datasets")[task]
        run = rollick.train(algorithm, toys.name_of(task), out=tmp_path_factory.mktemp("run"), **settings)
        return run.summary["eval_return_mean"]

    return train


@pytest.mark.parametrize("algorithm", DISCRETE)
def test_learns_discrete_actions(final_return, algorithm):
    assert final_return(algorithm, toys.Sign) > 3.6


@pytest.mark.parametrize("algorithm", CONTINUOUS)
def test_learns_continuous_actions(final_return, algorithm):
    assert final_return(algorithm, toys.Aim) > 3.3


@pytest.mark.parametrize(
    ("algorithm", "task"),
    [(name, toys.Patience) for name in DISCRETE]
    + [(name, toys.ContinuousPatience) for name in CONTINUOUS[3:]],
)
def test_bootstraps_through_a_time_limit_and_without_that_the_task_is_lost(final_return, algorithm, task):
    assert final_return(algorithm, task) < 1.35 and final_return(algorithm, task, gamma=0.0) > 1.65


def test_the_critic_is_what_takes_td3bc_past_its_dataset(final_return):
    assert final_return("td3bc", toys.Aim, value_weight=1e-3) < 2.5


def test_the_advantages_are_what_take_iql_past_its_dataset(final_return):
    assert final_return("iql", toys.Aim, inverse_temperature=0.0, capture=False) < 2.5


@pytest.mark.filterwarnings("ignore:::minari", "ignore:.*has no effect here")
def test_the_penalty_is_what_keeps_cql_from_an_action_that_its_dataset_lacks(final_return, datasets):
    options = {"dataset": toys.record_random_play(toys.Toll, 20, lambda seen: 0), "capture": False}
    returns = [final_return("cql", toys.Toll, conservative_weight=weight, **options) for weight in (1.0, 0.0)]
    assert returns[0] == -1 and returns[1] < -9


@pytest.mark.filterwarnings("ignore:::minari", "ignore:.*has no effect here")
def test_bc_follows_a_teacher_that_is_mostly_wrong_and_iql_does_not(final_return, datasets):
    is_right = itertools.cycle([True, False, False])
    dataset = toys.record_random_play(toys.Sign, 100, lambda seen: int((seen[0] > 0) == next(is_right)))
    assert final_return("bc", toys.Sign, dataset=dataset, capture=False) < 1
    assert final_return("iql", toys.Sign, dataset=dataset, capture=False) > 3.4


def test_a_distributional_head_learns_both_outcomes_of_a_gamble():
    options = {"distributional": True, "dueling": True, "max_return": 100, "atoms": 21, "learning_rate": 0.02}
    options |= {
        "warmup_frames": 600,
        "final_epsilon": 1.0,
        "batch_size": 64,
        "total_frames": 2400,
        "reward_scale": 0.1,
    }
    with short_runs.built("dqn", toys.Gamble, updates_per_frame=0.25, **options) as loop:
        while loop.frames < 2400:
            loop.advance()
        written = loop.agent._decide([torch.zeros(1, 1)], {})
    sure, gamble = written["action_value"][0].exp().T.tolist()  # for returns of 0, 5, 10 and so on
    assert [sure[1], gamble[0], gamble[20]] == pytest.approx([1, 0.7, 0.3], abs=0.06)
    assert written["action"] == 1


def test_a_dueling_head_learns_the_states_value_apart(final_return):
    assert final_return("dqn", toys.Sign, dueling=True) > 3.6
    with short_runs.built("dqn", toys.Sign, dueling=True) as loop:
        network, features = loop.agent.head.network, torch.randn(5, 1)
    torch.testing.assert_close(network(features).mean(-1, keepdim=True), network.value(features))


def test_dropping_quantiles_lowers_tqcs_values():
    def mean_q(dropped):
        options = {
            "quantiles": 5,
            "dropped_quantiles": dropped,
            "tau": 0.5,
            "warmup_frames": 0,
            "learning_rate": 0.01,
        }
        with short_runs.built("tqc", toys.Aim, batch_size=32, **options) as loop:
            for _ in range(25):
                loop.advance()
            return loop._diagnose()["mean_q"]

    assert mean_q(4) < mean_q(0) - 0.3


def test_crossqs_statistics_move_only_in_its_critics_updates():
    with short_runs.built("crossq", toys.Aim, warmup_frames=0, updates_per_frame=0.5) as loop:
        for _ in range(2):
            loop.advance()
            loop._diagnose()
        state = loop.learner.loss.state_dict()
    counts = [
        value
        for name, value in state.items()
        if name.endswith("num_batches_tracked") and "target" not in name
    ]
    assert counts and all((count == loop.learner.updates).all() for count in counts)


def test_crossq_reports_values_by_its_running_statistics():
    """A batch of one step has no statistics of its own."""
    with short_runs.built("crossq", toys.Aim, warmup_frames=0, batch_size=1, capture=False) as loop:
        loop.advance()
        assert abs(loop._diagnose()["mean_q"]) < 10


def test_a_mask_does_not_drive_sacs_temperature_up():
    """Of three options two are allowed, so an entropy of 0.9 log 3 is out of reach."""
    options = {"entropy_share": 0.9, "warmup_frames": 0, "learning_rate": 0.02, "initial_alpha": 5.0}
    with short_runs.built("sac", toys.Masked, **options) as loop:
        assert [loop.advance().means()["alpha"] for _ in range(10)][-1] < 3


def test_the_importance_exponent_rises_to_one():
    options = {"prioritized": True, "anneal_beta": True, "warmup_frames": 0, "total_frames": 36}
    with short_runs.built("dqn", toys.Sign, capture=False, **options) as loop:
        assert [loop.advance() and loop.buffer.sampler.beta for _ in range(3)] == pytest.approx([0.6, 0.8, 1])


def test_only_a_recurrent_policy_solves_the_memory_task(final_return):
    # Six steps a batch, so that episodes of four straddle the batches.
    settings = {"steps_per_batch": 6, "learning_rate": 0.01}
    assert final_return("ppo", toys.Recall, recurrent_size=8, **settings) == 1
    assert final_return("ppo", toys.Recall, **settings) < 0.75


def test_learns_an_action_of_choices_and_numbers(final_return):
    assert final_return("ppo", toys.Mixed, total_frames=8000) > 10.5


def test_normalised_rewards_of_five_and_six_stay_apart(final_return):
    assert final_return("ppo", toys.Tip, normalize_rewards=True, total_frames=1000) == 6


@pytest.mark.parametrize("algorithm", ["ppo", "dqn", "sac"])
def test_masked_actions_are_never_taken(final_return, algorithm):
    assert final_return(algorithm, toys.Masked) == 4


@pytest.mark.parametrize(("algorithm", "task"), [("dqn", toys.Sign), ("td3", toys.Aim)])
def test_learns_from_prioritized_n_step_replay(final_return, algorithm, task):
    assert final_return(algorithm, task, prioritized=True, n_steps=2, gamma=0.5) > 3.3


@pytest.mark.parametrize(
    ("algorithm", "task", "advice"),
    [
        ("dqn", toys.Aim, "are continuous. Use ppo, a2c, reinforce, ddpg, td3, sac, tqc, crossq or redq"),
        ("tqc", toys.Sign, "are discrete. Use ppo, a2c, reinforce, dqn or sac"),
        ("sac", toys.Mixed, "needs bounded continuous or discrete actions, .* are mixed"),
        ("td3", toys.Unlimited, "are unbounded. Use ppo, a2c or reinforce"),
    ],
)
def test_a_misfit_names_the_algorithms_that_fit(final_return, algorithm, task, advice):
    with pytest.raises(ValueError, match=advice):
        final_return(algorithm, task)


def test_a_dataset_must_exist_and_fit_the_env(final_return, datasets, tmp_path):
    with pytest.raises(ValueError, match="absent-v0"):
        final_return("iql", toys.Aim, dataset="absent-v0")
    with pytest.raises(ValueError, match="does not fit Pendulum-v1"):
        rollick.train("iql", "Pendulum-v1", dataset=datasets[toys.Aim], out=tmp_path)


def test_a_loss_that_is_not_finite_is_named(final_return):
    with pytest.raises(FloatingPointError, match="loss_critic became inf"):
        final_return("ppo", toys.Overflowing, normalize_rewards=False)
