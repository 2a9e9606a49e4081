"""The real W&B and MLflow clients, offline. test_loggers.py runs these in a namespace that has only loopback."""

import json
import random
import socket
import warnings

import imageio.v2 as imageio
import pytest
import torch

from benchmarks import loopback
from rollick.record import get_logger
from rollick.training import Callback, resume
from tests.training.short_runs import results, short, stopped

VIDEO = torch.zeros(1, 4, 3, 8, 8, dtype=torch.uint8)


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    loopback.require_inside()
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")


def write_in_two_parts(kind, folder):
    options = {"wandb_kwargs": {"mode": "offline", "project": "tests"}}
    with get_logger(kind, folder, "run", **options) as first:
        first.log_hparams({"optim": {"lr": 0.5}, "frames": 10})
        first.log_metrics({"train/loss": torch.tensor(1.0), "rate": None}, 10)
        first.log_video("eval/video", VIDEO, step=2)
    with get_logger(kind, folder, "run", state_dict=first.state_dict(), **options) as second:
        second.log_hparams({"optim": {"lr": 0.5}, "frames": 20})
        second.log_scalar("train/loss", 2)
    second.close()
    assert second.id == first.id
    return second


def wandb_rows(file):
    """Return the history in a run's file, which is what ``wandb sync`` uploads."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, rows = file.read_bytes()[7:], []
    while data:  # LevelDB's log: a checksum, a length and a type before each record
        end = 7 + int.from_bytes(data[4:6], "little")
        items, data = Record.FromString(data[7:end]).history.item, data[end:]
        rows.append({item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items})
    return rows


def test_wandb(tmp_path):
    logger = write_in_two_parts("wandb", tmp_path)
    files = tmp_path.glob(f"wandb/offline-run-*/run-{logger.id}.wandb")
    rows = [row for file in files for row in wandb_rows(file) if "train/loss" in row]
    assert sorted((row["train/step"], row["train/loss"]) for row in rows) == [(10, 1), (11, 2)]
    assert logger.experiment.config["optim.lr"] == 0.5
    assert len(imageio.mimread(next(tmp_path.glob("wandb/offline-run-*/files/**/*.mp4")))) == 4


def test_mlflow(tmp_path):
    logger = write_in_two_parts("mlflow", tmp_path)
    run, history = (
        logger.experiment.get_run(logger.id),
        logger.experiment.get_metric_history(logger.id, "train/loss"),
    )
    assert [(point.step, point.value) for point in history] == [(10, 1), (11, 2)]
    assert (run.data.params, run.data.tags["frames"]) == ({"optim.lr": "0.5", "frames": "10"}, "20")
    assert run.info.status == "FINISHED"
    assert len(imageio.mimread(next(tmp_path.glob("artifacts/**/videos/eval/video_2.mp4")))) == 4


class Dice(Callback):
    """Logs a draw from a global generator, which a client must leave alone, under a name that MLflow refuses."""

    def on_batch(self, status):
        status.log("=cost (€)", random.random())


RUN = {"total_frames": 128, "log_every": 32, "capture": False, "callbacks": [Dice()]}


def tracked_in_two_parts(kind, folder):
    """Stop and resume a tracked run, and return it with the id of its record."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        stopped("ppo", folder / "run", track=kind, **RUN)
        run = resume(folder / "run", track=kind, callbacks=[Dice()])
    assert not [each.message for each in caught if "tracker" in str(each.message)]
    assert results(run.path) == results(short("ppo", folder / "untracked", **RUN).path)
    return run, json.loads((run.path / "tracker.json").read_text())["id"]


def test_a_run_is_tracked_in_wandb(tmp_path):
    run, id = tracked_in_two_parts("wandb", tmp_path)
    files = list(run.path.glob(f"wandb/offline-run-*/run-{id}.wandb*"))
    rows = [row for file in files for row in wandb_rows(file)]
    sent = sorted((row["step"], row["=cost (€)"]) for row in rows if "=cost (€)" in row)
    assert sent == [(row["frames"], row["=cost (€)"]) for row in run.metrics] and len(sent) == 4
    assert run.summary["eval_return_mean"] in [row.get("summary/eval_return_mean") for row in rows]
    assert b"clip_epsilon" in files[0].read_bytes()
    assert imageio.mimread(next(run.path.glob("wandb/offline-run-*/files/**/*.mp4")))[0].shape == (
        400,
        600,
        3,
    )


def test_a_run_is_tracked_in_mlflow(tmp_path, monkeypatch):
    import mlflow

    monkeypatch.chdir(tmp_path)
    run, id = tracked_in_two_parts("mlflow", tmp_path)
    client = mlflow.MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    sent = [(point.step, point.value) for point in client.get_metric_history(id, "_cost ___")]
    assert sent == [(row["frames"], row["=cost (€)"]) for row in run.metrics] and len(sent) == 4
    record = client.get_run(id)
    assert (record.data.params["gamma"], record.info.run_name, record.info.status) == (
        "0.98",
        "run",
        "FINISHED",
    )
    assert record.data.metrics["summary/eval_return_mean"] == run.summary["eval_return_mean"]
    assert [file.path for file in client.list_artifacts(id)] == ["episode.mp4"]


def test_a_server_that_is_down_gives_a_warning(tmp_path, monkeypatch):
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{unanswered.getsockname()[1]}")
        with pytest.warns(UserWarning, match="mlflow has failed, and the run goes on"):
            run = short("ppo", tmp_path / "run", track="mlflow", **RUN)
    assert results(run.path) == results(short("ppo", tmp_path / "untracked", **RUN).path)
