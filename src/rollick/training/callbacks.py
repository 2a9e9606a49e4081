"""How code takes part in a run: logging, evaluation and checkpoints are callbacks, as a user's are."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from rollick.training.results.evaluation import Evaluation
    from rollick.training.results.loaded_policy import LoadedPolicy


class _Control(Protocol):
    def latest_metrics(self) -> dict[str, float]: ...
    def current_policy(self) -> LoadedPolicy: ...
    def log(self, name: str, value: float) -> None: ...
    def stop(self) -> None: ...


@dataclass(frozen=True)
class Status:
    """How far a run has come. A `Callback` gets one at each call, and can log values and stop the run through it.

    Attributes:
        path: The run's folder.
        frames: The frames that have been learned from. An offline algorithm counts its updates here.
        total_frames: The frames at which the run ends.
        seconds: The time spent training, including that before a resume.
        recent_return: The mean return of the last 20 training episodes, or None before the first has ended.
        evaluation: The evaluation that has just been made, in `Callback.on_evaluation` and in `Callback.on_end` of a
            run that has finished. Otherwise None.
    """

    path: Path
    frames: int
    total_frames: int
    seconds: float
    recent_return: float | None
    evaluation: Evaluation | None = None
    _control: _Control = field(default=None, repr=False, compare=False)  # type: ignore[assignment]

    @functools.cached_property
    def metrics(self) -> dict[str, float]:
        """The latest value of each column of ``metrics.csv``. Read it before your callback's method returns."""
        return {"frames": self.frames} | self._control.latest_metrics()

    @functools.cached_property
    def policy(self) -> LoadedPolicy:
        """A copy of the current policy, as `load` would give it. Read it before your callback's method returns."""
        return self._control.current_policy()

    def log(self, name: str, value: float) -> None:
        """Add a value to a column of ``metrics.csv``. Each row holds the mean of the values since the row before.

        Args:
            name: The column. It must not be one that the trainer writes itself.
            value: The number to log.
        """
        self._control.log(name, value)

    def stop(self) -> None:
        """Finish the run after this batch, with a checkpoint, the last evaluation and the summary."""
        self._control.stop()


class Callback:
    """Code of your own that watches or steers a run. Subclass it, and pass an instance to `train`.

    A subclass defines any of the four methods, each of which is given the run's `Status`. If a method raises, the
    run saves a checkpoint before the error reaches you.

    If a callback also has ``state_dict()`` and ``load_state_dict(state)``, checkpoints keep that state, which must
    be plain data such as numbers, lists, dicts and tensors. Pass the callback to `resume` again to get it back.

    Example:
        >>> from rollick.training import Callback, train
        >>> class StopEarly(Callback):
        ...     def on_batch(self, status):
        ...         status.log("minutes", status.seconds / 60)
        ...         if status.frames >= 512:
        ...             status.stop()
        >>> run = train("ppo", "CartPole-v1", callbacks=[StopEarly()], eval_episodes=2)
        >>> run.summary["frames"], "minutes" in run.metrics[-1]
        (512, True)
    """

    def on_start(self, status: Status) -> None:
        """Called with the run's ``status`` before the first batch, and again after each resume."""

    def on_batch(self, status: Status) -> None:
        """Called with the run's ``status`` after each batch has been collected and learned from."""

    def on_evaluation(self, status: Status) -> None:
        """Called after each evaluation, including the one at the end. ``status.evaluation`` holds its result."""

    def on_end(self, status: Status) -> None:
        """Called last, however the run ends. ``status.evaluation`` is None unless the run has finished."""
