"""A copy of a run's settings, metrics and video in W&B or MLflow. Nothing that goes wrong there reaches the run."""

import contextlib
import dataclasses
import itertools
import os
import re
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rollick._core.errors import import_extra
from rollick._core.saving.disk import exclusive
from rollick._core.saving.files import damaged
from rollick._core.saving.generators import own_generators
from rollick.record import MLFlowLogger, WandbLogger
from rollick.training.callbacks import Callback, Status
from rollick.training.results.evaluation import evaluate
from rollick.training.runs.folder import TRACKER, Run
from rollick.training.runs.groups import read_index, write_index
from rollick.training.runs.metrics import Metrics, Row
from rollick.training.settings.common import Settings

_SECONDS_BETWEEN_SENDS = 5.0
_FIRST_RETRY_SECONDS = 60.0
_PROJECT = "rollick"
# By default the clients wait for minutes on a server that is down, and training would wait with them.
_IMPATIENCE = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "WANDB_INIT_TIMEOUT": "30",
    "WANDB_LOGIN_TIMEOUT": "30",
    "WANDB_FINISH_TIMEOUT": "120",
}


class Tracker(Callback):
    """Sends the rows of ``metrics`` that the tracker lacks: every few seconds, and after a failure ever more rarely.

    ``tracker.json`` says which record is the run's and how far that has come, so a resumed run sends each row once.
    """

    def __init__(self, run: Run, settings: Settings, metrics: Metrics) -> None:
        self.run, self.settings, self.metrics = run, settings, metrics
        self._logger: Any = None
        self._sent_frames = 0
        self._due = 0.0
        self._retry_seconds = _FIRST_RETRY_SECONDS
        self._has_warned = self._has_sent_settings = False

    def on_start(self, status: Status) -> None:
        self.on_batch(status)

    def on_batch(self, status: Status) -> None:
        if time.monotonic() >= self._due:
            self._attempt(self._send_rows)

    def on_end(self, status: Status) -> None:
        if self._attempt(self._send_rows) and status.evaluation is not None:
            self._attempt(lambda: self._send_result(status))
            self._attempt(lambda: self._send_video(status.frames), "got no video")
        if self._logger is not None:
            self._attempt(self._logger.close)

    def _attempt(self, work: Callable[[], None], failure: str = "") -> bool:
        try:
            # A client may draw from the generators that an env uses. Seeded alike, two would draw equal ids.
            with own_generators(int.from_bytes(os.urandom(4))), _impatient():
                work()
        except Exception as error:
            if failure or not self._has_warned:
                self._has_warned = True
                what = failure or "has failed, and the run goes on"
                warnings.warn(
                    f"The tracker {self.settings.track} {what}. {type(error).__name__}: {error}", stacklevel=2
                )
            self._due, self._retry_seconds = time.monotonic() + self._retry_seconds, 2 * self._retry_seconds
            return False
        self._due = time.monotonic() + _SECONDS_BETWEEN_SENDS
        return True

    def _open(self) -> None:
        path, earlier = self.run.path.absolute(), self._earlier_record()
        group = path.parent.name if re.fullmatch(r"(seed|trial)\d+", path.name) else None
        name = path.name if group is None else f"{group}/{path.name}"
        if self.settings.track == "wandb":
            project = os.environ.get("WANDB_PROJECT", _PROJECT)
            quiet = {"silent": True, "console": "off"}  # or it takes over standard output and error
            logger: Any = WandbLogger(
                name, save_dir=path, id=earlier, project=project, group=group, settings=quiet
            )
        else:
            with exclusive(Path.cwd()):  # runs side by side would all create the database and the experiment
                experiment = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
                logger = MLFlowLogger(experiment, None, id=earlier, run_name=name)
        self._logger = logger
        self._save()

    def _earlier_record(self) -> str | None:
        path = self.run.path / TRACKER
        if not path.is_file() or (saved := read_index(path)).get("tracker") != self.settings.track:
            return None
        if (
            not re.fullmatch(r"[\w-]{1,128}", str(saved.get("id", "")))
            or type(saved.get("frames")) is not int
        ):
            raise damaged(path, "it has no id and frames")
        self._sent_frames = saved["frames"]
        return str(saved["id"])

    def _save(self) -> None:
        entries = {"tracker": self.settings.track, "id": self._logger.id, "frames": self._sent_frames}
        write_index(self.run.path / TRACKER, entries)

    def _send_rows(self) -> None:
        if self._logger is None:
            self._open()
        if not self._has_sent_settings:
            self._logger.log_hparams(dataclasses.asdict(self.settings))
            self._has_sent_settings = True
        unsent = itertools.takewhile(
            lambda line: int(line.partition(",")[0]) > self._sent_frames, reversed(self.metrics.lines)
        )
        if not (lines := list(unsent)[::-1]):
            return
        try:
            for line in lines:
                cells = zip(self.metrics.columns, line.split(","), strict=True)
                row = {name: float(cell) for name, cell in cells if cell}
                frames = int(row.pop("frames"))
                self._log(row, frames)
                self._sent_frames = frames
        finally:
            self._save()

    def _send_result(self, status: Status) -> None:
        """Send the last evaluation under ``summary/``, apart from the columns of those along the way."""
        results = {
            name: value for name, value in self.run.summary.items() if name.startswith(("eval_", "train_"))
        }
        self._log(
            {f"summary/{name}": value for name, value in results.items() if type(value) in (int, float)},
            status.frames,
        )

    def _log(self, row: Row, frames: int) -> None:
        if (
            self.settings.track == "mlflow"
        ):  # which refuses a whole row for one name that is not like a plain path
            row = {
                re.sub(r"[^\w. /-]|^[./]|/$|(?<=/)[./]", "_", name)[:250]: value
                for name, value in row.items()
            }
        self._logger.log_metrics(row, frames)

    def _send_video(self, frames: int) -> None:
        with tempfile.TemporaryDirectory() as folder:
            evaluate(self.run, episodes=1, video=(file := Path(folder, "episode.mp4")))
            if self.settings.track == "wandb":
                video = import_extra("wandb", "wandb").Video(str(file), format="mp4")
                self._logger.experiment.log({"video": video, "step": frames})
            else:
                self._logger.experiment.log_artifact(self._logger.id, str(file))


@contextlib.contextmanager
def _impatient() -> Iterator[None]:
    added = {name: value for name, value in _IMPATIENCE.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]
