"""A tracker's failures. tests/record/with_clients.py has runs that are tracked by the real clients."""

import json
import random

import pytest

from rollick.training import resume, resume_seeds, sweep, tracking, train_seeds
from tests.training.experiments.tasks import TINY, Here, in_this_process
from tests.training.short_runs import every_file, results, short, stopped

RUN = {"total_frames": 128, "log_every": 32, "capture": False}


@pytest.fixture
def server(monkeypatch):
    """A stand-in for W&B that refuses the rows at the frames in ``down``, once each."""

    class Server:
        down, steps, ids = set(), [], []

        def __init__(self, name, id, **_):
            self.ids.append(id)
            self.id = id or "new"

        def log_hparams(self, settings):
            random.random()

        def log_metrics(self, row, step):
            if step in self.down:
                self.down.remove(step)
                raise ConnectionError("no answer")
            self.steps += [step] * ("episodes" in row)

        def close(self):
            pass

    monkeypatch.setattr(tracking, "WandbLogger", Server)
    monkeypatch.setattr(tracking, "_SECONDS_BETWEEN_SENDS", 0)
    monkeypatch.setattr(tracking.Tracker, "_send_video", lambda *_: None)
    return Server


def test_a_tracker_that_fails_warns_and_changes_nothing(server, tmp_path):
    server.down.add(64)
    with pytest.warns(UserWarning, match="wandb has failed, and the run goes on.*no answer") as caught:
        run = short("ppo", tmp_path / "tracked", track="wandb", **RUN)
    assert len(caught) == 1 and server.steps == [32, 64, 96, 128]
    assert results(run.path) == results(short("ppo", tmp_path / "untracked", **RUN).path)


def test_a_saved_record_is_continued_and_a_new_one_gets_the_earlier_rows(server, tmp_path):
    resume(stopped("ppo", tmp_path / "new", **RUN), track="wandb")
    saved = {"format_version": 1, "tracker": "wandb", "id": "abc", "frames": 96}
    (stopped("ppo", tmp_path / "old", **RUN) / "tracker.json").write_text(json.dumps(saved))
    resume(tmp_path / "old", track="wandb")
    assert (server.ids, server.steps) == ([None, "abc"], [32, 64, 96, 128, 128])
    assert json.loads((tmp_path / "old" / "tracker.json").read_text()) == saved | {"frames": 128}


def test_a_saved_run_is_tracked_only_if_the_user_says_so_again(server, tmp_path):
    run = short("ppo", tmp_path, track="wandb", **TINY)
    before = every_file(tmp_path)
    with pytest.raises(PermissionError, match=r"--track wandb or --trust.*--track none"):
        resume(tmp_path, total_frames=96)
    assert (server.ids, every_file(tmp_path)) == ([None], before)
    with pytest.warns(UserWarning, match="total_frames goes"):
        resume(run, total_frames=96)
        resume(tmp_path, total_frames=128, trust=True)
        resume(tmp_path, total_frames=160, track="none")
    assert server.steps == [32, 64, 96, 128]


@pytest.mark.filterwarnings("ignore:With fewer than 5", "ignore:total_frames goes", "ignore:track has no")
@in_this_process()
def test_saved_seeds_and_sweeps_are_tracked_only_if_the_user_says_so_again(server, tmp_path, monkeypatch):
    group = train_seeds("ppo", "CartPole-v1", [0], out=tmp_path / "group", track="wandb", **TINY)
    with pytest.raises(PermissionError, match="--track wandb"):
        resume_seeds(group, total_frames=96)
    assert resume_seeds(group, total_frames=96, track="none").runs[0].summary["frames"] == 96
    assert server.ids == [None]

    options = TINY | {"out": tmp_path / "sweep", "final_seeds": 1, "space": {"gamma": {"choices": [0.9]}}}
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Here, "allowed", 0)
        patch.setattr(Here, "stops_at", 64)
        sweep("ppo", "CartPole-v1", 1, track="wandb", **options)
    assert server.ids == [None, None] and not (tmp_path / "sweep/trials/trial0/summary.json").exists()
    assert sweep("ppo", "CartPole-v1", 1, **options).best.returns and server.ids == [None, None]
