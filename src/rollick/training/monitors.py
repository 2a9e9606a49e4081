"""The callbacks that every run has: evaluation along the way, the rows of the metrics, and checkpoints."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

from rollick.record import TensorboardLogger
from rollick.training.agent.policy import Agent
from rollick.training.callbacks import Callback, Status
from rollick.training.runs.folder import BEST_POLICY, METRICS, TENSORBOARD
from rollick.training.runs.metrics import LoggedRows, Metrics, MetricsFile, Row
from rollick.training.runs.policy_file import read_policy, save_policy
from rollick.training.settings.common import Settings

# With checkpoint_every = 0, the wait for the next checkpoint is the longer of these two.
_LEAST_SECONDS_BETWEEN_CHECKPOINTS = 10.0
_TRAINING_TIME_PER_SAVING_TIME = 30


class _Periodic(Callback):
    """Acts whenever the frames pass a multiple of some interval."""

    _frames = 0

    def on_start(self, status: Status) -> None:
        self._frames = status.frames

    def _passes(self, status: Status, *intervals: int) -> bool:
        before, self._frames = self._frames, status.frames
        return any(interval and status.frames // interval > before // interval for interval in intervals)


class Evaluator(_Periodic):
    """Evaluates every ``eval_every`` frames, keeps the best policy, and stops the run at ``stop_at_return``."""

    def __init__(self, settings: Settings, agent: Agent, evaluate: Callable[[], Status]) -> None:
        self.settings, self.agent, self.evaluate = settings, agent, evaluate

    def on_batch(self, status: Status) -> None:
        if self._passes(status, self.settings.eval_every):
            evaluation = self.evaluate().evaluation
            assert evaluation is not None
            for name, mean in {"return": evaluation.mean, **evaluation.infos}.items():
                status.log(f"eval_{name}", mean)
            if evaluation.mean >= self.settings.stop_at_return:
                status.stop()

    def on_evaluation(self, status: Status) -> None:
        if not self.settings.eval_every or status.evaluation is None:
            return
        # The file says what it scored, so the best survives a resume from any checkpoint.
        best, path = None, status.path / BEST_POLICY
        with contextlib.suppress(FileNotFoundError, ValueError):
            best = read_policy(path).eval_return
        if best is None or status.evaluation.mean > best:
            save_policy(path, self.agent, status.evaluation.mean)


class MetricsLogger(_Periodic):
    """Ends a row every ``log_every`` frames and at each evaluation, and writes it wherever the settings ask."""

    def __init__(self, settings: Settings, metrics: Metrics, diagnose: Callable[[], Row]) -> None:
        self.settings, self.metrics, self.diagnose = settings, metrics, diagnose
        self.writers: list[Any] = []

    def on_start(self, status: Status) -> None:
        super().on_start(status)
        self.writers.append(MetricsFile(status.path / METRICS, self.metrics))
        if self.settings.tensorboard:
            hidden_from = status.frames + 1 if status.frames else 0  # what came after the checkpoint
            self.writers.append(
                LoggedRows(TensorboardLogger(TENSORBOARD, status.path, purge_step=hidden_from))
            )

    def on_batch(self, status: Status) -> None:
        if self._passes(status, self.settings.log_every, self.settings.eval_every):
            self.end_row(status.frames)

    def on_end(self, status: Status) -> None:
        for writer in self.writers:
            writer.close()

    def end_row(self, frames: int) -> None:
        """Write the row that ends at ``frames``, unless that is done."""
        if frames and not self.metrics.has_row_at(frames):
            row = self.metrics.end_row(frames, self.diagnose())
            for writer in self.writers:
                writer.append(row)


class Checkpointer(_Periodic):
    """Saves every ``checkpoint_every`` frames, or else by the clock."""

    def __init__(self, settings: Settings, save: Callable[[], None]) -> None:
        self.settings, self.save = settings, save

    def on_start(self, status: Status) -> None:
        super().on_start(status)
        self._due = status.seconds + _LEAST_SECONDS_BETWEEN_CHECKPOINTS

    def on_batch(self, status: Status) -> None:
        interval = self.settings.checkpoint_every
        is_due = self._passes(status, interval) if interval else status.seconds >= self._due
        if is_due and status.frames < status.total_frames:  # the end has a checkpoint of its own
            start = time.perf_counter()
            self.save()
            wait = _TRAINING_TIME_PER_SAVING_TIME * (time.perf_counter() - start)
            self._due = status.seconds + max(wait, _LEAST_SECONDS_BETWEEN_CHECKPOINTS)
