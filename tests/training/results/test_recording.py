"""A run's policy as a Minari dataset, and learning from that."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import rollick
from rollick.cli import main
from rollick.training import record
from tests.training import toy_tasks as toys
from tests.training import toy_teams
from tests.training.short_runs import short


@pytest.fixture(autouse=True)
def datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    return tmp_path / "datasets"


@pytest.fixture
def teacher(tmp_path):
    return lambda env, **settings: short("ppo", tmp_path / "teacher", env, **{"total_frames": 32} | settings)


def test_the_command_writes_what_the_policy_does_in_the_env(teacher, capsys):
    import minari

    run = teacher("Pendulum-v1")
    assert main(["record", str(run.path), "pendulum/mine-v0", "--episodes", "3"]) == 0
    assert "Recorded 3 episodes of 600 steps" in capsys.readouterr().out
    dataset = minari.load_dataset("pendulum/mine-v0")
    env = dataset.recover_environment()
    assert (env.spec.id, env.observation_space) == ("Pendulum-v1", dataset.observation_space)
    for episode in dataset:
        np.testing.assert_allclose(run.policy()(episode.observations[:-1]), episode.actions, atol=1e-5)
        assert episode.truncations.tolist() == [False] * 199 + [True] and not episode.terminations.any()
        env.reset()
        cosine, sine, speed = episode.observations[-2]
        env.unwrapped.state = np.array([np.arctan2(sine, cosine), speed])
        last, reward, *_ = env.step(episode.actions[-1])
        np.testing.assert_allclose(
            [*last, reward], [*episode.observations[-1], episode.rewards[-1]], atol=1e-4
        )


class MaskInInfo(toys.Masked):
    observation_space = spaces.Tuple([spaces.Discrete(2, start=5), spaces.Box(0, 1, (3,), np.float32)])

    def observe(self):
        return 6, super().observe()["action_mask"].astype(np.float32)

    def action_masks(self):
        return self.mask


@pytest.mark.parametrize(
    ("task", "least"), [(toys.Sign, 3.6), (toys.Mixed, 10), (toys.Masked, 4), (MaskInInfo, 4)]
)
def test_bc_plays_as_its_teacher_does(task, least, teacher, tmp_path):
    options = {"hidden_sizes": [32], "learning_rate": 0.02, "batch_size": 64, "eval_episodes": 30}
    run = teacher(task, total_frames=8000 if task is toys.Mixed else 2000, num_envs=8, epochs=4, **options)
    dataset = record(run, "taught-v0", episodes=40)
    assert (dataset.observation_space, dataset.action_space) == (task.observation_space, task.action_space)
    pupil = short(
        "bc", tmp_path / "pupil", task, dataset="taught-v0", total_frames=300, log_every=100, **options
    )
    assert pupil.summary["eval_return_mean"] >= least


def test_pictures_are_kept_without_loss(teacher):
    (episode,) = record(teacher(toys.Everything), "pictures-v0", episodes=1)
    pixels = episode.observations["video"]
    assert (
        pixels.shape == (5, 50, 40, 3) and abs(np.diff(pixels.astype(int), axis=-1)).mean() > 80
    )  # JPEG blurs noise


@pytest.mark.parametrize("env", ["native/CartPole", "py:tests.training.users_envs:Walk"])
def test_envs_that_are_not_gymnasiums_are_recorded_too(env, teacher, tmp_path):
    dataset = record(teacher(env), "other-v0", episodes=2, stochastic=True)
    assert dataset.total_episodes == 2
    assert env != "native/CartPole" or dataset.action_space == gymnasium.make("CartPole-v1").action_space
    assert short("iql", tmp_path / "pupil", env, dataset="other-v0", total_frames=2).finished


class Breaks(toys.Sign):
    steps_taken = 0

    def reward(self, action):
        self.steps_taken += 1
        return 1 / (self.steps_taken < 70)


def test_nothing_is_overwritten_and_no_part_is_left(teacher, datasets, tmp_path):
    run = teacher(toys.Sign)
    first = record(run, "signs-v0", episodes=2)[0].observations
    assert not np.array_equal(first, record(run, "signs-v1", episodes=2, seed=1)[0].observations)
    with pytest.raises(FileExistsError, match="Raise its version"):
        record(run, "signs-v0")
    for name in ("signs", "../signs-v0", "my signs-v0"):
        with pytest.raises(ValueError, match="is no Minari id"):
            record(run, name)
    with pytest.raises(ValueError, match="episodes must be at least 1"):
        record(run, "signs-v2", episodes=0)
    with pytest.raises(ZeroDivisionError):
        record(run, "signs-v2", env=Breaks)
    with pytest.raises(PermissionError, match="trust"):
        record(run.path, "signs-v2")
    with pytest.raises(ValueError, match="has a team"):
        record(
            rollick.train(
                "ppo",
                toy_teams.Game,
                out=tmp_path / "team",
                total_frames=1,
                steps_per_batch=2,
                eval_episodes=1,
            ),
            "signs-v2",
        )
    assert sorted(path.name for path in datasets.iterdir()) == ["signs-v0", "signs-v1"]
    import minari

    assert np.array_equal(first, minari.load_dataset("signs-v0")[0].observations)
