import gymnasium
import numpy as np
import pytest

from rollick.training.envs.making import make_env, make_simulator
from rollick.training.runs.config import make_settings, saved_settings
from tests.unavailable_libraries import require_library


def game(name, **settings):
    require_library("ale_py")
    return make_simulator(make_settings("dqn", name, settings))


def frames_in_a_step(env):
    before = env.reset(seed=0)[1]["episode_frame_number"]
    return env.step(0)[-1]["episode_frame_number"] - before


def test_each_action_lasts_four_frames_unless_the_run_says_otherwise(tmp_path):
    assert frames_in_a_step(game("ALE/Pong-v5")) == 4
    assert frames_in_a_step(game("ALE/Pong-v5", frame_skip=2)) == 2
    (tmp_path / "config.toml").write_text('format_version = 1\nalgorithm = "dqn"\nenv = "ALE/Pong-v5"')
    assert frames_in_a_step(make_simulator(saved_settings(tmp_path / "config.toml"))) == 1


def test_a_picture_is_the_brighter_of_the_last_two_frames():
    """Asteroids draws the ship and the rocks in turn."""
    ours = game("ALE/Asteroids-v5")
    raw = gymnasium.make("ALE/Asteroids-v5", frameskip=1)
    ours.reset(seed=0), raw.reset(seed=0)
    pictures, frames = [ours.step(0)[0] for _ in range(20)], [raw.step(0)[0] for _ in range(80)]
    assert np.array_equal(pictures[-1], np.maximum(*frames[-2:]))
    assert not any(np.array_equal(pictures[-1], frame) for frame in frames[-2:])
    assert ours.unwrapped.ale.getInt("max_num_frames_per_episode") == 108_000


def test_without_sticky_actions_games_start_after_different_waits():
    env = game("PongNoFrameskip-v4")
    env.reset(seed=0)
    assert len({env.reset()[1]["episode_frame_number"] for _ in range(5)}) > 2


def test_a_wrapper_may_not_skip_frames_a_second_time():
    wrappers = ["gymnasium.wrappers:MaxAndSkipObservation skip=4"]
    with pytest.raises(ValueError, match="--frame-skip 1"):
        make_env(make_settings("dqn", "ALE/Pong-v5", {"wrappers": wrappers}))
    with make_env(make_settings("dqn", "ALE/Pong-v5", {"wrappers": wrappers, "frame_skip": 1})) as env:
        env.rollout(3)
        assert env.unwrapped.ale.getEpisodeFrameNumber() == 12


def test_the_frame_skip_has_one_name():
    with pytest.raises(ValueError, match="setting frame_skip"):
        game("ALE/Pong-v5", env_kwargs={"frameskip": 3})
