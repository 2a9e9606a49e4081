"""A job takes one run to its end, from nothing or from its latest checkpoint, in a process of its own."""

import dataclasses
import pickle
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

from rollick._core.workers.pickling import serialize
from rollick.training.callbacks import Callback, Status
from rollick.training.commands import is_complete, resume, train
from rollick.training.experiments.folders import first_change
from rollick.training.experiments.news import News, Outcome, Progress, Warned
from rollick.training.runs.config import saved_settings
from rollick.training.runs.folder import CONFIG, Run
from rollick.training.settings.common import Settings
from rollick.training.settings.fields import changeable_settings

SECONDS_BETWEEN_NEWS = 0.25

Tell = Callable[[News], bool]
"""Sends a job's news, and returns whether the job should stop."""


@dataclasses.dataclass(frozen=True)
class Job:
    """The run that ``path`` should hold. The code that ``settings`` name may be imported."""

    name: str
    path: Path
    settings: Settings
    callbacks: Sequence[Callback] = ()
    follows_links: bool = False

    def is_done(self) -> bool:
        """Tell whether the folder already holds this run, finished."""
        try:
            run = self.begun_run()
            return is_complete(run, saved_settings(run.path / CONFIG, self.settings.algorithm), self.settings)
        except (OSError, ValueError):  # if that matters, the job fails with it, and the others go on
            return False

    def begun_run(self) -> Run:
        """Return the folder's run, trusted, once it is known to have the job's settings."""
        run = Run(self.path)
        if change := first_change(run.path / CONFIG, self.settings, but="total_frames"):
            raise ValueError(f"Its folder holds another run, with {change}. Move that away.")
        run._trained_with = self.settings
        return run

    def pickled(self) -> bytes:
        """Return what `carry_out` takes."""
        try:
            return serialize(self)
        except Exception as error:
            raise TypeError(
                f"The env, or a callback, cannot be sent to another process: {error}. Give a function that "
                "makes the env, and have it make such things itself."
            ) from error


class Runner(Protocol):
    """A place where jobs run."""

    slots: int
    """How many jobs run at once, unless the user says."""

    def start(self, job: Job) -> None:
        """Begin a job, without waiting."""

    def news(self, stop: bool) -> list[tuple[str, News]]:
        """Wait a moment, and return the jobs' news by name. With ``stop``, ask them to save and end."""

    def close(self) -> None:
        """End the jobs that are left, at once."""


def carry_out(pickled_job: bytes, path: Path, tell: Tell) -> Outcome:
    """Do a job in the folder ``path``."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: tell(Warned(str(message)))  # type: ignore[assignment]
        try:
            _train_or_resume(dataclasses.replace(pickle.loads(pickled_job), path=path), _Reporter(tell))
        except BaseException as error:  # also an env's SystemExit
            return Outcome(described(error), traceback.format_exc())
    return Outcome()


def described(error: BaseException) -> str:
    """Return an error in a line or two."""
    return " ".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", [])])


def _train_or_resume(job: Job, report: Callable[[Status], None]) -> None:
    # dataclasses.asdict would drop the objects that the user has given.
    values: dict[str, Any] = {
        field.name: getattr(job.settings, field.name) for field in dataclasses.fields(job.settings)
    }
    if not (job.path / CONFIG).exists():
        train(out=job.path, callbacks=job.callbacks, on_progress=report, **values)
        return
    changes = {name: values[name] for name in changeable_settings(type(job.settings)) | {"total_frames"}}
    resume(job.begun_run(), trust=job.follows_links, callbacks=job.callbacks, on_progress=report, **changes)


class _Reporter:
    def __init__(self, tell: Tell) -> None:
        self._tell = tell
        self._due = 0.0

    def __call__(self, status: Status) -> None:
        if time.monotonic() < self._due and status.frames < status.total_frames:
            return
        should_stop = self._tell(Progress(status.frames, status.total_frames, status.recent_return))
        self._due = time.monotonic() + SECONDS_BETWEEN_NEWS
        if should_stop:
            raise KeyboardInterrupt  # the run saves a checkpoint first
