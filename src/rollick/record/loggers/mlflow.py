"""A record for MLflow."""

import tempfile
import time
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor

from rollick._core.errors import import_extra
from rollick.record.loggers.common import Folder, Logger, flattened, number_of, plain_metrics, points_of
from rollick.record.video import write_video


class MLFlowLogger(Logger):
    """A logger that writes to one run of an MLflow experiment. It needs the ``mlflow`` extra.

    Its ``experiment`` is the ``MlflowClient``, and its ``id`` is the run's.

    Args:
        exp_name: The experiment's name. It is created if it is new.
        tracking_uri: The URI of a server or a database. It may also be a folder, which gets ``mlflow.db`` and
            ``artifacts``. None leaves the choice to MLflow, which reads ``MLFLOW_TRACKING_URI``.
        tags: A new run's tags.
        artifact_location: Where a new experiment keeps its videos.
        video_fps: The pictures a second in its videos.
        id: An earlier run to continue. By default a new one starts.
        run_name: A new run's name.
    """

    def __init__(
        self,
        exp_name: str,
        tracking_uri: Folder | None,
        tags: Mapping[str, Any] | None = None,
        *,
        artifact_location: str | None = None,
        video_fps: float = 30,
        id: str | None = None,
        run_name: str | None = None,
    ) -> None:
        self.id, self.video_fps = id, video_fps
        self._tags, self._artifact_location, self._run_name = dict(tags or {}), artifact_location, run_name
        super().__init__(exp_name, tracking_uri)
        self._finish = weakref.finalize(self, self.experiment.set_terminated, self.id)  # also at exit

    def _create_experiment(self) -> Any:
        uri, artifacts = self.log_dir, self._artifact_location
        if uri is not None and "://" not in uri and uri != "databricks":
            folder = Path(uri).absolute()
            folder.mkdir(parents=True, exist_ok=True)
            uri = f"sqlite:///{folder / 'mlflow.db'}"
            artifacts = artifacts or (folder / "artifacts").as_uri()
        client = import_extra("mlflow", "mlflow").MlflowClient(uri)
        if self.id is not None:
            client.update_run(self.id, status="RUNNING")
            return client
        found = client.get_experiment_by_name(self.exp_name)
        number = found.experiment_id if found else client.create_experiment(self.exp_name, artifacts)
        self.id = client.create_run(number, tags=self._tags, run_name=self._run_name).info.run_id
        return client

    def log_scalar(self, name: str, value: float, step: int | None = None) -> None:
        self.log_metrics({name: number_of(name, value)}, step)

    def log_metrics(
        self, metrics: Mapping[str, Any] | TensorDictBase, step: int | None = None, *, keys_sep: str = "/"
    ) -> dict[str, Any]:
        plain, now = plain_metrics(metrics, keys_sep), int(1000 * time.time())
        metric = import_extra("mlflow.entities", "mlflow").Metric
        points = [
            metric(name, number_of(name, number), now, self._step_of(name, step))
            for name, value in plain.items()
            for number in points_of(value)
        ]
        self.experiment.log_batch(self.id, metrics=points)
        return plain

    def log_video(  # type: ignore[override]
        self, name: str, video: Tensor, step: int | None = None, *, fps: float | None = None
    ) -> None:
        """Log a video as the MP4 artifact ``videos/NAME_STEP.mp4``. It needs the ``video`` extra.

        Args:
            name: The start of the file's name.
            video: The pictures, of shape ``[..., time, colours, height, width]``, as bytes or as floats from 0 to
                1.
            step: The number that ends the file's name. The default is one more than this name's last.
            fps: The pictures a second. The default is the logger's ``video_fps``.
        """
        place = Path("videos", f"{name}_{self._step_of(name, step)}.mp4")
        with tempfile.TemporaryDirectory() as folder:
            write_video(file := Path(folder, place.name), video, fps or self.video_fps)
            self.experiment.log_artifact(self.id, str(file), place.parent.as_posix())

    def log_hparams(self, cfg: Mapping[str, Any]) -> None:
        """Log the settings in ``cfg`` as the run's parameters.

        MLflow lets no parameter change, so a setting that is logged again with another value becomes a tag.
        """
        entities = import_extra("mlflow.entities", "mlflow")
        logged = self.experiment.get_run(self.id).data.params
        texts = {name: str(value) for name, value in flattened(cfg, ".").items()}
        self.experiment.log_batch(
            self.id,
            params=[entities.Param(name, text) for name, text in texts.items() if name not in logged],
            tags=[
                entities.RunTag(name, text) for name, text in texts.items() if logged.get(name, text) != text
            ],
        )

    def close(self, timeout: float | None = None) -> None:
        self._finish()
