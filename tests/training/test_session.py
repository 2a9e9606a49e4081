import json
import random
import threading

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rollick
from rollick.training import resume
from rollick.training.loops.base import Report
from rollick.training.runs.metrics import Metrics, MetricsFile
from rollick.training.runs.metrics_reader import read_metrics
from tests.training.short_runs import checkpoints, every_file, results, short, stopped
from tests.training.users_envs import PREFIX


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return short("ppo", tmp_path_factory.mktemp("run"), checkpoint_every=100)


def test_a_run_folder_holds_what_is_promised(run):
    names = {path.name for path in run.path.iterdir()} - {".lock"}
    assert names == {"config.toml", "metrics.csv", "checkpoints", "policy.safetensors", "summary.json"}
    assert checkpoints(run.path) == ["000000000608", "000000000640"]
    summary = json.loads((run.path / "summary.json").read_text())
    assert (summary["frames"], summary["eval_episodes"]) == (640, 2)
    assert summary["train_seconds"] > 0
    assert summary["eval_return_mean"] == summary["eval_length_mean"] >= 8


def test_a_runs_config_gives_the_same_run_and_another_seed_does_not(run, tmp_path):
    config = run.path / "config.toml"
    assert results(rollick.train("ppo", "CartPole-v1", config=config, out=tmp_path / "a").path) == results(
        run.path
    )
    other = rollick.train("ppo", "CartPole-v1", config=config, out=tmp_path / "b", seed=1)
    assert results(other.path)["policy.safetensors"] != results(run.path)["policy.safetensors"]


@pytest.mark.parametrize("env", ["CartPole-v1", PREFIX + "Unseeded"])
def test_evaluating_and_saving_on_the_way_change_no_result(env, tmp_path):
    plain = short("dqn", tmp_path / "plain", env)
    watched = short("dqn", tmp_path / "watched", env, eval_every=192, checkpoint_every=64)
    assert results(watched.path)["policy.safetensors"] == results(plain.path)["policy.safetensors"]
    rows = watched.metrics
    assert [row["frames"] for row in rows if row.pop("eval_return", None)] == [192, 384, 576]
    assert rows == plain.metrics


def test_training_leaves_the_callers_generators_and_threads_as_they_were(tmp_path):
    def draws(work):
        torch.manual_seed(1), np.random.seed(1), random.seed(1)
        work()
        return torch.rand(1).item(), np.random.rand(), random.random(), torch.get_num_threads()

    assert draws(lambda: short("ppo", tmp_path, threads=2, total_frames=32).policy()) == draws(lambda: None)


def test_training_works_outside_the_main_thread(run, tmp_path):
    thread = threading.Thread(target=short, args=("ppo", tmp_path))
    thread.start()
    thread.join()
    assert results(tmp_path) == results(run.path)


def test_train_never_overwrites(run, tmp_path):
    before = every_file(run.path)
    with pytest.raises(FileExistsError, match="already holds a run"):
        short("ppo", run.path)
    assert every_file(run.path) == before
    (tmp_path / "notes.txt").write_text("mine")
    for taken in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(FileExistsError, match="not an empty folder"):
            short("ppo", taken)


def test_default_folders_are_numbered(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = [short("ppo", None, "native/CartPole", total_frames=32).path.as_posix() for _ in range(2)]
    assert paths == ["runs/ppo-native-CartPole-seed0", "runs/ppo-native-CartPole-seed0-2"]


def test_tensorboard_gets_each_row_once(tmp_path):
    run = resume(stopped("ppo", tmp_path, tensorboard=True))
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("episodes")
    assert [(event.step, event.value) for event in events] == [
        (r["frames"], r["episodes"]) for r in run.metrics
    ]


def test_rows_are_means_since_the_last_and_columns_may_come_late(tmp_path):
    metrics = Metrics()
    table = MetricsFile(tmp_path / "metrics.csv", metrics)
    metrics.add(Report((), {"episode_return": [1.0, 2.0], "episode_length": [1, 2]}))
    metrics.add(Report((), {"episode_return": [6.0], "episode_length": [3]}))
    table.append(metrics.end_row(10))
    metrics.add(Report([{("loss",): torch.tensor([[0.5], [1.5]])}]))
    metrics.add(Report([{("loss",): torch.tensor([2.0])}]))
    table.append(metrics.end_row(20))
    text = (tmp_path / "metrics.csv").read_text()
    assert text == "frames,episodes,episode_return,episode_length,loss\n10,3,3,2,\n20,3,,,1.5\n"


def test_rows_that_a_locked_file_refused_come_with_the_next(tmp_path, monkeypatch):
    """Windows locks a file that a spreadsheet has open."""

    def locked(*_, **__):
        raise PermissionError

    metrics = Metrics()
    file = MetricsFile(tmp_path / "metrics.csv", metrics)
    with monkeypatch.context() as patch:
        patch.setattr("pathlib.Path.open", locked)
        file.append(metrics.end_row(1))
    file.append(metrics.end_row(2))
    assert [row["frames"] for row in read_metrics(tmp_path / "metrics.csv")] == [1, 2]


def test_metrics_are_read_from_a_live_or_resaved_file_and_faults_are_named(tmp_path):
    path = tmp_path / "metrics.csv"
    path.write_bytes(b"\xef\xbb\xbfframes,a,b\r\n1,,2\r\n\r\n2,3")
    assert read_metrics(path) == [{"frames": 1, "b": 2}]
    path.write_text("frames,a\n1,2\n2,many\n")
    with pytest.raises(ValueError, match="Line 3"):
        read_metrics(path)
