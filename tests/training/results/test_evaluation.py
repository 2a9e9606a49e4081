import gymnasium
import imageio_ffmpeg
import pytest
from PIL import Image

import rollick
from rollick._core.seeds import derive_seed, seed_chain
from rollick.training import evaluate
from rollick.training.results.evaluation import Evaluation
from tests.training import users_envs
from tests.training.short_runs import short
from tests.training.users_envs import PREFIX


@pytest.fixture(scope="module")
def corridor(tmp_path_factory):
    return short("ppo", tmp_path_factory.mktemp("run"), PREFIX + "Corridor", total_frames=32)


def returns_by_hand(run, env, shares):
    policy, returns = rollick.load(run), []
    for seed, share in zip(seed_chain(derive_seed(0, "evaluation"), len(shares)), shares, strict=False):
        for number in range(share):
            policy.reset()
            if not number:
                env.reset(seed=seed)
            observation, total, done = env.reset()[0], 0.0, False
            while not done:
                observation, reward, terminated, truncated, _ = env.step(policy(observation))
                total, done = total + reward, terminated or truncated
            returns.append(total)
    return returns


def test_each_env_plays_its_share_so_short_episodes_are_not_favoured(corridor):
    expected = returns_by_hand(corridor, users_envs.Corridor(), [3] * 5 + [2] * 15)
    result = evaluate(corridor, episodes=45, trust=True)
    assert list(result.returns) == list(result.lengths) == expected


def test_memory_starts_afresh_in_each_episode(tmp_path):
    run = short("ppo", tmp_path, recurrent_size=4)
    expected = returns_by_hand(run, gymnasium.make("CartPole-v1"), [2] * 20)
    assert list(evaluate(run, episodes=40).returns) == expected


def test_evaluation_repeats_the_summary_and_another_seed_gives_other_episodes(corridor):
    assert evaluate(corridor, trust=True).mean == corridor.summary["eval_return_mean"]
    assert evaluate(corridor, episodes=9, trust=True) != evaluate(corridor, episodes=9, seed=1, trust=True)


def test_only_an_env_without_a_time_limit_is_capped_and_the_cap_is_reported(tmp_path):
    summary = short("ppo", tmp_path / "a", PREFIX + "Endless", total_frames=32, eval_max_steps=70).summary
    assert [summary[f"eval_{name}"] for name in ("return_mean", "max_steps", "episodes_cut")] == [70, 70, 2]
    with pytest.warns(UserWarning, match="a time limit of its own"):
        summary = short("ppo", tmp_path / "b", "Pendulum-v1", total_frames=32, eval_max_steps=70).summary
    assert [summary[f"eval_{name}"] for name in ("length_mean", "max_steps", "episodes_cut")] == [
        200,
        None,
        0,
    ]


@pytest.mark.parametrize(
    ("returns", "margin"), [((1, 3), 12.706), ((1, 3) * 3, 2.571 / 5**0.5), ((1, 3) * 50, 1.984 / 99**0.5)]
)
def test_the_interval_is_students(returns, margin):
    assert Evaluation(returns, (), None, 0).interval == pytest.approx((2 - margin, 2 + margin), abs=2e-3)
    assert Evaluation((1,), (), None, 0).interval is None


def test_an_env_that_has_changed_since_training_is_refused(corridor, monkeypatch):
    monkeypatch.setattr(users_envs.Corridor, "observation_space", gymnasium.spaces.Box(0, 10, (3,)))
    with pytest.raises(ValueError, match=r"had observation \[2\].* now has observation \[3\]"):
        evaluate(corridor, trust=True)


def test_a_video_shows_each_step_of_one_episode(corridor, tmp_path):
    steps = evaluate(corridor, episodes=1, video=tmp_path / "a.mp4", trust=True).lengths[0]
    reader = imageio_ffmpeg.read_frames(str(tmp_path / "a.mp4"))
    assert next(reader)["size"] == (22, 16)
    assert [round(frame[0] / 25) for frame in reader] == list(range(steps, 0, -1))


@pytest.mark.parametrize(("env", "size"), [("native/CartPole", (600, 400)), (PREFIX + "Screen", (50, 40))])
def test_a_gif_comes_from_the_renderer_or_the_observations(env, size, tmp_path):
    evaluate(short("ppo", tmp_path, env, total_frames=32), episodes=1, video=tmp_path / "a.gif", trust=True)
    with Image.open(tmp_path / "a.gif") as gif:
        assert gif.size == size
        assert len(gif.convert("RGB").getcolors()) > 1


@pytest.mark.parametrize("env", [PREFIX + "Walk", "py:tests.training.toy_tasks:Sign"])
def test_a_video_that_cannot_be_made_says_why_and_leaves_no_file(env, tmp_path):
    run = short("ppo", tmp_path / "run", env, total_frames=32)
    for name, message in [("a.gif", "draws no pictures"), ("a.avi", r"\.gif or \.mp4")]:
        with pytest.raises(ValueError, match=message):
            evaluate(run, video=tmp_path / name, trust=True)
    assert list(tmp_path.iterdir()) == [run.path]
