import signal

import pytest

from rollick.training import Run, resume
from rollick.training.algorithms import ALGORITHMS
from rollick.training.interrupts import Interrupted
from tests.training.short_runs import checkpoints, every_file, results, short, stop_at, stopped
from tests.training.users_envs import PREFIX


def resume_until_terminated(path, share):
    with pytest.raises(Interrupted, match="with a checkpoint"):
        resume(path, trust=True, on_progress=stop_at(share, signal.SIGTERM))


def assert_same_run(ours, theirs):
    assert results(ours) == results(theirs)
    timeless = [Run(path).summary | {"train_seconds": 0} for path in (ours, theirs)]
    assert timeless[0] == timeless[1]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_run_stopped_twice_equals_an_unbroken_one(algorithm, tmp_path, dataset, in_new_process):
    unbroken = short(algorithm, tmp_path / "unbroken")
    path = stopped(algorithm, tmp_path / "broken")
    assert not (path / "summary.json").exists()
    assert in_new_process(resume_until_terminated, path, 0.7) == 0
    assert len(checkpoints(path)) == 2
    resume(path.rename(tmp_path / "moved"))
    assert_same_run(tmp_path / "moved", unbroken.path)


@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [
        ("ppo", "native/CartPole", {}),
        ("ppo", "CartPole-v1", {"processes": 2}),
        ("ppo", "CartPole-v1", {"collector": "processes"}),
        ("ppo", "CartPole-v1", {"recurrent_size": 4}),
        ("ppo", "Hopper-v5", {}),
        ("ppo", PREFIX + "Walk", {}),
        ("ppo", PREFIX + "Screen", {"total_frames": 96}),
        ("dqn", "CartPole-v1", {"prioritized": True, "n_steps": 3}),
        ("sac", "native/Pendulum", {}),
        ("td3", "Pendulum-v1", {"collector": "processes"}),
    ],
)
def test_resume_is_exact_with_other_envs_and_collectors(algorithm, env, settings, tmp_path):
    unbroken = short(algorithm, tmp_path / "unbroken", env, **settings)
    resume(stopped(algorithm, tmp_path / "broken", env, **settings), trust=True)
    assert_same_run(tmp_path / "broken", unbroken.path)


def test_an_env_that_does_not_replay_the_same_says_so_and_goes_on(tmp_path):
    path = stopped("ppo", tmp_path, PREFIX + "Unseeded", num_envs=8)
    with pytest.warns(UserWarning, match="exact"):
        run = resume(path, trust=True)
    assert run.summary["frames"] == 640


def test_a_run_without_its_buffer_says_so_and_goes_on(tmp_path):
    path = stopped("dqn", tmp_path, save_buffer=False)
    assert not list(path.rglob("buffer"))
    with pytest.warns(UserWarning, match="no replay buffer"):
        assert resume(path).summary["frames"] == 640


def test_a_finished_run_is_left_alone_unless_it_is_extended(tmp_path):
    run = short("ppo", tmp_path)
    before, rows = every_file(tmp_path), run.metrics
    resume(run)
    assert every_file(tmp_path) == before

    with pytest.warns(UserWarning, match="from 640 to 960, and the schedules stretch"):
        resume(run, total_frames=960)
    assert run.metrics[: len(rows)] == rows
    assert [row["frames"] for row in run.metrics[len(rows) :]] == [672, 736, 768, 832, 864, 928, 960]
    assert (run.settings.total_frames, run.summary["frames"]) == (960, 960)


def test_resume_refuses_to_change_what_is_learned_and_touches_nothing(tmp_path):
    path = stopped("ppo", tmp_path)
    before = every_file(path)
    with pytest.raises(ValueError, match=r"trained with gamma = 0\.98"):
        resume(path, gamma=0.5)
    with pytest.raises(ValueError, match="already done 224"):
        resume(path, total_frames=100)
    assert every_file(path) == before

    config = path / "config.toml"
    config.write_text(config.read_text().replace("gamma = 0.98", "gamma = 0.5"))
    with pytest.raises(ValueError, match=r"trained with gamma = 0\.98"):
        resume(path)


def test_a_saved_cluster_address_is_joined_only_on_trust(tmp_path):
    config = stopped("ppo", tmp_path) / "config.toml"
    text = config.read_text().replace('ray_address = ""', 'ray_address = "not an address"')
    config.write_text(text.replace('collector = "local"', 'collector = "ray"'))
    with pytest.raises(PermissionError, match="--trust"):
        resume(tmp_path)
