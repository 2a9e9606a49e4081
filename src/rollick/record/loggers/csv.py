"""A record in plain files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rollick._core.saving.files import atomic_file
from rollick.record.loggers.common import Folder, Logger, number_of
from rollick.record.video import write_video


class CSVLogger(Logger):
    """A logger that writes plain files, in the folder ``log_dir/exp_name``. If that has a record, it adds to it.

    Each curve is a file ``scalars/NAME.csv``, with a line of ``step,value`` for each number. Videos go to
    ``videos/NAME_STEP.pt``, and settings to ``texts/hparams0.txt``.

    Args:
        exp_name: The name of the record's folder.
        log_dir: The folder around that one. The default is ``csv_logs``.
        video_format: ``"pt"`` to save the tensor itself, or ``"mp4"`` or ``"gif"``, which need the ``video`` extra.
        video_fps: The pictures a second in its videos.
    """

    experiment: Path

    def __init__(
        self, exp_name: str, log_dir: Folder | None = None, video_format: str = "pt", video_fps: float = 30
    ) -> None:
        if video_format not in ("pt", "mp4", "gif"):
            raise ValueError(f"video_format is 'pt', 'mp4' or 'gif', not {video_format!r}.")
        self.video_format, self.video_fps = video_format, video_fps
        super().__init__(exp_name, "csv_logs" if log_dir is None else log_dir)

    def _create_experiment(self) -> Path:
        folder = Path(str(self.log_dir), self.exp_name).absolute()
        for kind in ("scalars", "videos", "texts"):
            (folder / kind).mkdir(parents=True, exist_ok=True)
        return folder

    def log_scalar(self, name: str, value: float, step: int | None = None) -> None:
        number, path = number_of(name, value), self._file("scalars", f"{name}.csv")
        if step is None and name not in self._next_steps and path.exists():
            step = 1 + max((int(line.partition(",")[0]) for line in path.read_text().split()), default=-1)
        with path.open("a") as file:
            file.write(f"{self._step_of(name, step)},{number}\n")

    def log_video(  # type: ignore[override]
        self, name: str, video: Tensor, step: int | None = None, *, fps: float | None = None
    ) -> None:
        """Write a video to a file of its own, in the logger's ``video_format``.

        Args:
            name: The start of the file's name.
            video: The pictures, of shape ``[..., time, colours, height, width]``, as bytes or as floats from 0 to
                1.
            step: The number that ends the file's name. The default is one more than this name's last.
            fps: The pictures a second. The default is the logger's ``video_fps``.
        """
        path = self._file("videos", f"{name}_{self._step_of(name, step)}.{self.video_format}")
        if self.video_format == "pt":
            with atomic_file(path) as temporary, temporary.open("wb") as file:
                torch.save(video, file)
        else:
            write_video(path, video, fps or self.video_fps)

    def log_hparams(self, cfg: Mapping[str, Any]) -> None:
        earlier = len(list((self.experiment / "texts").glob("hparams*.txt")))
        text = "\n".join(f"{name}: {cfg[name]}" for name in sorted(cfg, key=str))
        self._file("texts", f"hparams{earlier}.txt").write_text(text, encoding="utf-8")

    def _file(self, kind: str, name: str) -> Path:
        if Path(name).anchor or ".." in Path(name).parts:
            raise ValueError(
                f"{name!r} would lie outside the record's folder. Give a name such as 'train/loss'."
            )
        path = self.experiment / kind / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path
