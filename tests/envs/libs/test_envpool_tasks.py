"""Each kind of EnvPool task either works or is rejected at construction."""

import envpool
import pytest
from PIL import Image

from rollick.envs import MultiThreadedEnv
from rollick.training import evaluate
from tests.training.short_runs import short


@pytest.fixture
def task(request):
    if request.param not in envpool.list_all_envs():
        pytest.skip(f"EnvPool {envpool.__version__} has no task {request.param}")
    return request.param


@pytest.mark.parametrize(
    ("task", "kwargs", "message"),
    [
        ("Craftax-Classic-Symbolic-AutoReset-v1", {}, "task id without 'AutoReset'"),
        ("Craftax-Classic-Symbolic-v1", {"auto_reset": True}, "drops the final observation"),
        ("Othello-v1", {}, "has 2 players"),
        ("Othello-v1", {"max_num_players": 1}, "has 2 players"),
        ("JaxMARL/switch_riddle", {}, "has 3 players"),
        ("mo-mountaincar-v0", {}, r"rewards of shape \[3\]"),
    ],
    indirect=["task"],
)
def test_unsupported_task_is_rejected_at_construction(task, kwargs, message):
    with pytest.raises(ValueError, match=message):
        MultiThreadedEnv(2, task, create_env_kwargs=kwargs)


@pytest.mark.parametrize("task", ["Craftax-Classic-Symbolic-v1"], indirect=True)
def test_craftax_without_auto_reset_ends_episodes(task):
    with MultiThreadedEnv(2, task, create_env_kwargs={"max_episode_steps": 3}) as env:
        steps = env.rollout(6, break_when_any_done=False)
    assert steps["next", "done"].flatten().tolist() == [False, False, True] * 4


@pytest.mark.parametrize("task", ["FetchReach-v4"], indirect=True)
@pytest.mark.parametrize(("distance_threshold", "expected"), [(10.0, 1.0), (1e-9, 0.0)])
def test_is_success_is_reported(task, distance_threshold, expected, tmp_path):
    env_kwargs = {"distance_threshold": distance_threshold, "max_episode_steps": 5}
    run = short("ppo", tmp_path, f"envpool/{task}", env_kwargs=env_kwargs, total_frames=64)
    assert run.metrics[0]["success_rate"] == expected
    assert evaluate(run).infos["success_rate"] == expected


@pytest.mark.parametrize("task", ["Breakout-MinAtar", "CartPole-v1", "FrozenLake-v1"], indirect=True)
def test_video_uses_envpool_or_gymnasium_renderer(task, tmp_path):
    run = short("ppo", tmp_path / "run", f"envpool/{task}", total_frames=32)
    evaluate(run, episodes=1, video=tmp_path / "episode.gif")
    with Image.open(tmp_path / "episode.gif") as gif:
        assert gif.n_frames > 1
        assert len(gif.convert("RGB").getcolors(2**16)) > 1


@pytest.mark.parametrize("task", ["NChain-v0"], indirect=True)
def test_video_without_any_renderer_names_the_task(task, tmp_path):
    run = short("ppo", tmp_path / "run", f"envpool/{task}", total_frames=32)
    with pytest.raises(ValueError, match="renders 'NChain-v0'"):
        evaluate(run, episodes=1, video=tmp_path / "episode.gif")
