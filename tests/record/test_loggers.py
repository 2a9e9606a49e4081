"""Each logger's record, read back as its own viewer would. Those of W&B and MLflow are in with_clients.py."""

import io
import sys
from pathlib import Path

import imageio.v2 as imageio
import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensordict import TensorDict

from benchmarks import loopback
from rollick.record import CSVLogger, generate_exp_name, get_logger

FADE = torch.arange(0, 250, 50, dtype=torch.uint8).view(1, 5, 1, 1, 1).expand(1, 5, 3, 9, 8)


def points(kind, folder, name):
    if kind == "csv":
        return [tuple(row) for row in np.loadtxt(folder / f"run/scalars/{name}.csv", delimiter=",", ndmin=2)]
    return [(each.step, each.value) for each in EventAccumulator(str(folder / "run")).Reload().Scalars(name)]


@pytest.mark.parametrize("kind", ["csv", "tensorboard"])
def test_a_record_is_continued(kind, tmp_path):
    with get_logger(kind, tmp_path, "run", wandb_kwargs={"project": "unused"}) as logger:
        logger.log_scalar("a/b", torch.tensor([1.5]))
        logger.log_metrics(TensorDict(a={"b": torch.tensor(2)}), step=7)
        logged = logger.log_metrics({"returns": np.array([[3.0], [4.0]]), "rate": None}, 7)
        state = logger.state_dict()
    with get_logger(kind, tmp_path, "run", state_dict=state) as logger:
        logger.log_scalar("a/b", 3)
    assert logged == {"returns": [3, 4], "rate": None}
    assert points(kind, tmp_path, "a/b") == [(0, 1.5), (7, 2), (8, 3)]
    assert points(kind, tmp_path, "returns") == [(7, 3), (7, 4)]


def test_csv_files_go_on_from_their_last_step_with_no_state(tmp_path):
    for value in (1, 2):
        logger = CSVLogger("run", tmp_path)
        logger.log_scalar("x", value)
        logger.log_hparams({"value": value})
    assert points("csv", tmp_path, "x") == [(0, 1), (1, 2)]
    assert (tmp_path / "run/texts/hparams1.txt").read_text() == "value: 2"


@pytest.mark.parametrize("video_format", ["pt", "mp4", "gif"])
def test_a_video_file_shows_the_pictures(video_format, tmp_path):
    CSVLogger("run", tmp_path, video_format, video_fps=10).log_video("eval/fade", FADE / 255, step=3)
    file = tmp_path / f"run/videos/eval/fade_3.{video_format}"
    pictures = torch.load(file)[0] * 255 if video_format == "pt" else imageio.mimread(file)
    assert [float(picture.mean()) for picture in pictures] == pytest.approx([0, 50, 100, 150, 200], abs=3)


def test_tensorboard_gets_video_settings_and_histograms(tmp_path):
    with get_logger("tensorboard", tmp_path, "run") as logger:
        logger.log_video("fade", FADE.expand(2, -1, -1, -1, -1), step=4, fps=10)
        logger.log_hparams({"optim": {"lr": 0.5}})
        logger.log_histogram("spread", torch.arange(6.0), step=2, bins=3)
    events = EventAccumulator(str(tmp_path / "run")).Reload()
    with Image.open(io.BytesIO(events.Images("fade")[0].encoded_image_string)) as gif:
        assert (gif.n_frames, gif.size) == (5, (16, 9))
    assert b"optim.lr: 0.5" in events.Tensors("hparams/text_summary")[0].tensor_proto.string_val[0]
    assert events.Histograms("spread")[0].histogram_value.sum == 15


def test_bad_input_is_named_and_writes_nothing(tmp_path):
    logger = CSVLogger("run", tmp_path, "gif")
    for call, message in [
        (lambda: logger.log_scalar("loss", torch.ones(2)), "'loss' must be one number"),
        (lambda: logger.log_scalar("../../loss", 1), "outside the record's folder"),
        (lambda: logger.log_video("v", FADE.float()), "run from 0 to 200"),
        (lambda: logger.log_video("v", FADE.movedim(2, -1)), "time, colours, height, width"),
        (lambda: logger.load_state_dict({"id": "other", "next_steps": {}}), "of the run 'other'"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
    with pytest.raises(NotImplementedError, match="'csv', 'tensorboard'"):
        get_logger("cvs", tmp_path, "run")
    assert get_logger(None, tmp_path, "run") is None


def test_names_differ_under_one_seed():
    assert len({torch.manual_seed(0) and generate_exp_name("sac", "test") for _ in range(2)}) == 2


@pytest.mark.skipif(loopback.namespace_command() is None, reason=loopback.WHY_NOT)
def test_wandb_and_mlflow():
    tests = Path(__file__).with_name("with_clients.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", tests]
    result = loopback.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-2000:]
