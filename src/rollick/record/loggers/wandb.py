"""A record for Weights & Biases."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rollick._core.errors import import_extra
from rollick.record.loggers.common import Folder, Logger, flattened, number_of, plain_metrics
from rollick.record.video import write_video


class WandbLogger(Logger):
    """A logger that writes to a Weights & Biases run, which is its ``experiment``. It needs the ``wandb`` extra.

    W&B has one step count for a whole run, and drops whatever is logged at an earlier step. So this logger gives
    each group of names a count of its own: ``train/loss`` is plotted against a metric called ``train/step``.

    Args:
        exp_name: The run's name.
        offline: Whether to write only local files, for ``wandb sync`` to upload.
        save_dir: The folder for the local files. The default is W&B's own.
        id: An earlier run to continue. By default a new one starts.
        project: The W&B project that the run belongs to.
        video_fps: The pictures a second in its videos.
        **kwargs: More keywords for ``wandb.init``.
    """

    def __init__(
        self,
        exp_name: str,
        offline: bool = False,
        save_dir: Folder | None = None,
        id: str | None = None,
        project: str | None = None,
        *,
        video_fps: float = 32,
        **kwargs: Any,
    ) -> None:
        self.video_fps = video_fps
        log_dir = kwargs.pop("log_dir", save_dir)
        self._options = {"name": exp_name, "dir": log_dir, "id": id, "project": project, **kwargs}
        if id is not None:
            self._options.setdefault("resume", "allow")
        if offline:
            self._options["mode"] = "offline"
        self._defined: set[str] = set()
        super().__init__(exp_name, log_dir)

    def _create_experiment(self) -> Any:
        wandb = import_extra("wandb", "wandb")
        if self.log_dir is not None:
            Path(self.log_dir).mkdir(parents=True, exist_ok=True)
        # While a run is open, W&B would hand back that one.
        run = wandb.init(**({} if wandb.run is None else {"reinit": "create_new"}) | self._options)
        self.id = run.id
        return run

    def log_scalar(
        self,
        name: str,
        value: float,
        step: int | None = None,
        commit: bool = True,
        *,
        override_global_step: bool = False,
    ) -> None:
        """Log one number.

        Args:
            name: The name of the curve, such as ``"train/loss"``.
            value: A number, or a tensor or array of one element.
            step: Its place on the x axis. The default is one more than the last in this name's group.
            commit: Whether this completes W&B's current row. If not, the next values join the same row.
            override_global_step: Whether ``step`` is W&B's own step count, rather than the group's.
        """
        self._log({name: number_of(name, value)}, step, override_global_step, commit)

    def log_metrics(
        self,
        metrics: Mapping[str, Any] | TensorDictBase,
        step: int | None = None,
        *,
        keys_sep: str = "/",
        override_global_step: bool = False,
    ) -> dict[str, Any]:
        """Log several values as one row.

        Args:
            metrics: The values by name, as a dict or a TensorDict, which may be nested. W&B gets a vector as a
                list, and None is skipped.
            step: Its place on the x axis. The default is one more than the last in this name's group.
            keys_sep: What joins the parts of a nested key into one name.
            override_global_step: Whether ``step`` is W&B's own step count, rather than each group's.

        Returns:
            The metrics as a flat dict of Python numbers and lists.
        """
        plain = plain_metrics(metrics, keys_sep)
        self._log(
            {name: value for name, value in plain.items() if value is not None}, step, override_global_step
        )
        return plain

    def log_video(
        self,
        name: str,
        video: Tensor,
        step: int | None = None,
        *,
        fps: float | None = None,
        format: str = "mp4",
        **kwargs: Any,
    ) -> None:
        """Log a video. It needs the ``video`` extra.

        Args:
            name: The name to log it under.
            video: The pictures, of shape ``[..., time, colours, height, width]``, as bytes or as floats from 0 to
                1.
            step: Its place on the x axis. The default is one more than the last in this name's group.
            fps: The pictures a second. The default is the logger's ``video_fps``.
            format: ``"mp4"`` or ``"gif"``.
            **kwargs: More keywords for ``wandb.Video``, such as ``caption``.
        """
        with tempfile.TemporaryDirectory() as folder:  # W&B has copied the file once it is logged
            write_video(file := Path(folder, f"video.{format}"), video, fps or self.video_fps)
            self._log({name: import_extra("wandb", "wandb").Video(str(file), format=format, **kwargs)}, step)

    def log_hparams(self, cfg: Mapping[str, Any]) -> None:
        self.experiment.config.update(flattened(cfg, "."), allow_val_change=True)

    def log_histogram(  # type: ignore[override]
        self, name: str, data: Any, *, step: int | None = None, bins: int = 64
    ) -> None:
        """Log how some numbers are distributed.

        Args:
            name: The name to log it under.
            data: The numbers, as a tensor or an array.
            step: Its place on the x axis. The default is one more than the last in this name's group.
            bins: How many bins there are.
        """
        numbers = torch.as_tensor(data).numpy(force=True)
        self._log({name: import_extra("wandb", "wandb").Histogram(numbers, num_bins=bins)}, step)

    def close(self, timeout: float | None = None) -> None:
        self.experiment.finish()

    def _log(
        self, row: dict[str, Any], step: int | None, is_global: bool = False, commit: bool = True
    ) -> None:
        if is_global:
            self.experiment.log(row, step=step, commit=commit)
            return
        axes = {name: "".join(name.rpartition("/")[:2]) + "step" for name in row}
        for name in axes.keys() - self._defined - set(axes.values()):
            self.experiment.define_metric(name, step_metric=axes[name])
            self._defined.add(name)
        steps = {axis: self._step_of(axis, step) for axis in set(axes.values())}
        self.experiment.log(steps | row, commit=commit)
