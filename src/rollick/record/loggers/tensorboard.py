"""A record for TensorBoard."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from rollick._core.errors import import_extra
from rollick.record.loggers.common import Folder, Logger, flattened, number_of
from rollick.record.video import write_video


class TensorboardLogger(Logger):
    """A logger that writes TensorBoard events to ``log_dir/exp_name``. It needs the ``tensorboard`` extra.

    It adds to any events that are there. Its ``experiment`` is torch's ``SummaryWriter``.

    Args:
        exp_name: The name of the record's folder.
        log_dir: The folder around that one.
        purge_step: For a run that resumes, the step from which TensorBoard hides the events of earlier loggers.
    """

    def __init__(self, exp_name: str, log_dir: Folder = "tb_logs", *, purge_step: int | None = None) -> None:
        self._purge_step = purge_step
        super().__init__(exp_name, log_dir)

    def _create_experiment(self) -> Any:
        writers = import_extra("torch.utils.tensorboard", "tensorboard")
        return writers.SummaryWriter(str(Path(str(self.log_dir), self.exp_name)), purge_step=self._purge_step)

    def log_scalar(self, name: str, value: float, step: int | None = None) -> None:
        self.experiment.add_scalar(name, number_of(name, value), self._step_of(name, step))

    def log_video(  # type: ignore[override]
        self, name: str, video: Tensor, step: int | None = None, *, fps: float = 30
    ) -> None:
        # TensorBoard shows a video as an animated GIF. The writer's own add_video would need MoviePy.
        """Log a video, which TensorBoard shows as an animated GIF. It needs the ``video`` extra.

        Args:
            name: The name to log it under.
            video: The pictures, of shape ``[..., time, colours, height, width]``, as bytes or as floats from 0 to
                1.
            step: Its place on the x axis. The default is one more than this name's last.
            fps: The pictures a second.
        """
        summary = import_extra("tensorboard.compat.proto.summary_pb2", "tensorboard").Summary
        with tempfile.TemporaryDirectory() as folder:
            write_video(file := Path(folder, "video.gif"), video, fps)
            image = summary.Image(encoded_image_string=file.read_bytes())
        value = summary.Value(tag=name, image=image)
        self.experiment.file_writer.add_summary(summary(value=[value]), self._step_of(name, step))

    def log_hparams(self, cfg: Mapping[str, Any]) -> None:
        # Indented, to make a Markdown code block.
        lines = [f"    {name}: {value}" for name, value in flattened(cfg, ".").items()]
        self.experiment.add_text("hparams", "\n".join(lines), self._step_of("hparams", None))

    def log_histogram(  # type: ignore[override]
        self, name: str, data: Any, *, step: int | None = None, bins: int | str = "tensorflow"
    ) -> None:
        """Log how some numbers are distributed.

        Args:
            name: The name to log it under.
            data: The numbers, as a tensor or an array.
            step: Its place on the x axis. The default is one more than this name's last.
            bins: How many bins there are, or the name of a rule that ``SummaryWriter.add_histogram`` knows.
        """
        self.experiment.add_histogram(name, data, self._step_of(name, step), bins=bins)

    def flush(self, timeout: float | None = None) -> None:
        self.experiment.flush()

    def close(self, timeout: float | None = None) -> None:
        self.experiment.close()
