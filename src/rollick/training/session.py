"""The part of a run that one process does: advance a loop, tell the callbacks, save, and finish."""

import dataclasses
import errno
import math
import time
import warnings
from collections.abc import Sequence
from typing import Any

import torch

import rollick
from rollick._core.saving.generators import generator_states, own_generators, restore_generators
from rollick._core.saving.states import state_bytes
from rollick.training.callbacks import Callback, Status
from rollick.training.interrupts import Interrupted, deferred_signals
from rollick.training.loops.base import Loop, Report
from rollick.training.monitors import Checkpointer, Evaluator, MetricsLogger
from rollick.training.results.evaluation import Evaluation, score
from rollick.training.results.loaded_policy import LoadedPolicy
from rollick.training.results.loading import frozen_copy
from rollick.training.results.rebuilding import warn_unless_rebuildable
from rollick.training.runs.checkpoints import save_checkpoint
from rollick.training.runs.folder import CHECKPOINTS, POLICY, Run, write_summary
from rollick.training.runs.metrics import FIRST_COLUMNS, Metrics
from rollick.training.runs.policy_file import save_policy
from rollick.training.tracking import Tracker


class Session:
    """Trains ``loop`` in ``run``.

    Args:
        run: The folder, which the caller has locked.
        loop: The algorithm, new or restored.
        callbacks: The user's. They may log, so they come before the metrics are written and saved.
        observers: Callbacks that only watch, and come last.
    """

    def __init__(
        self, run: Run, loop: Loop, callbacks: Sequence[Callback], observers: Sequence[Callback]
    ) -> None:
        self.run, self.loop, self.settings = run, loop, loop.learner.settings
        self.metrics = Metrics()
        self.seconds = 0.0
        self._logger = MetricsLogger(self.settings, self.metrics, loop._diagnose)
        self._own = [self._logger, Checkpointer(self.settings, self._save)]
        evaluator = Evaluator(self.settings, loop.agent, self._evaluate)
        trackers = [] if self.settings.track == "none" else [Tracker(run, self.settings, self.metrics)]
        self._callbacks = [evaluator, *callbacks, *self._own, *observers, *trackers]
        self._stateful = _by_name([callback for callback in callbacks if hasattr(callback, "state_dict")])
        self._report = Report()
        self._is_stopped = False
        self._error: BaseException | None = None
        self._saved: tuple[int, int, bool] | None = None
        self._evaluated: tuple[int, Evaluation] | None = None
        self._callback_states()
        if self._error is not None:  # better now than at the first checkpoint
            raise self._error

    def restore(self, state: dict[str, Any]) -> None:
        """Take up where a checkpoint left off."""
        if not self.settings.threads:
            torch.set_num_threads(state["threads"])  # sums come out differently on another number
        self.loop.load_state_dict(state["trainer"])
        self.metrics.load_state_dict(state["metrics"])
        for name, saved in state["callbacks"].items():
            if name in self._stateful:
                self._stateful[name].load_state_dict(saved)
            else:
                warnings.warn(
                    f"The run had a callback {name}, and goes on without it. To keep it, pass it to resume again.",
                    stacklevel=3,
                )
        restore_generators(state["generators"])
        self.seconds = state["seconds"]
        earlier = state["settings"]
        self._is_stopped = (
            state["stopped"]
            and earlier["total_frames"] == self.settings.total_frames
            and earlier.get("stop_at_return", math.inf) >= self.settings.stop_at_return
        )
        self._saved = (state["frames"], len(self.metrics.lines), state["stopped"])

    def finish(self) -> None:
        """Train to the end, evaluate, and write the summary."""
        evaluation = None
        try:
            self._train()
            if not any(name.startswith("loss") for name in self.metrics.columns):
                warnings.warn(
                    "The run ended before its first update, so its policy is untrained. Raise total_frames or "
                    "updates_per_frame, or lower warmup_frames.",
                    stacklevel=3,
                )
            if self.settings.encoder:
                warn_unless_rebuildable(self.loop.agent)
            evaluation = self._evaluate().evaluation
            assert evaluation is not None
            write_summary(self.run.path, self._summary(evaluation))
        finally:
            self._notify("on_end", self._status(evaluation))
        if self._error is not None:
            raise self._error

    def latest_metrics(self) -> dict[str, float]:
        """See `Status.metrics`."""
        return self.metrics.latest()

    def current_policy(self) -> LoadedPolicy:
        """See `Status.policy`."""
        return LoadedPolicy(frozen_copy(self.loop.agent))

    def log(self, name: str, value: float) -> None:
        """See `Status.log`."""
        if not isinstance(name, str) or name.strip().lower() in ("", *FIRST_COLUMNS):
            raise ValueError(f"A metric needs a name of its own, and {name!r} is none, or is taken.")
        if any(name in names for terms in self._report.updates for names in terms):
            raise ValueError(f"{name!r} is logged, and the update has a term of that name. Choose another.")
        if name in self._report.values:
            raise ValueError(
                f"{name!r} is logged, and the trainer has a column of that name. Choose another."
            )
        self.metrics.add(Report((), {name: [float(value)]}))

    def stop(self) -> None:
        """See `Status.stop`."""
        self._is_stopped = True

    def _train(self) -> None:
        loop, total = self.loop, self.settings.total_frames
        with deferred_signals() as signals:
            with own_generators(self.settings.seed):  # an unbroken run starts only once
                self._notify("on_start", self._status())
            start = time.perf_counter() - self.seconds
            while loop.frames < total and not (signals or self._is_stopped or self._error):
                self._report = loop.advance()
                self.metrics.add(self._report)
                self.seconds = time.perf_counter() - start
                self._notify("on_batch", self._status())
            if loop.frames >= total or self._is_stopped:
                self._logger.end_row(loop.frames)
            if loop.frames or self._error is None:
                self._save()
        saved = f"Stopped, with a checkpoint at {loop.frames:,} frames."
        if signals:
            raise Interrupted(signals[0], saved)
        if self._error is not None:
            if loop.frames:
                self._error.add_note(saved)
            raise self._error

    def _notify(self, event: str, status: Status) -> None:
        """Call every callback. An error in a user's waits until the run has been saved."""
        for callback in self._callbacks:
            try:
                if getattr(callback, event)(status) is False:
                    warnings.warn(
                        f"{type(callback).__name__}.{event} returned False, which changes nothing. "
                        "To finish the run, call status.stop().",
                        stacklevel=1,
                    )
            except BaseException as error:
                if isinstance(error, Interrupted) or any(callback is own for own in self._own):
                    raise
                self._error = self._error or error

    def _status(self, evaluation: Evaluation | None = None) -> Status:
        frames, total = self.loop.frames, self.settings.total_frames
        return Status(
            self.run.path, frames, total, self.seconds, self.metrics.recent_return, evaluation, self
        )

    def _evaluate(self) -> Status:
        if self._evaluated is not None and self._evaluated[0] == self.loop.frames:
            return self._status(self._evaluated[1])
        self._evaluated = self.loop.frames, score(frozen_copy(self.loop.agent), self.settings)
        status = self._status(self._evaluated[1])
        self._notify("on_evaluation", status)
        return status

    def _callback_states(self) -> dict[str, Any]:
        """Return the states that can be saved. One that cannot ends the run, but does not cost its checkpoint."""
        states = {}
        for name, callback in self._stateful.items():
            try:
                state_bytes(state := callback.state_dict())
                states[name] = state
            except Exception as error:
                error.add_note(f"The state of the callback {name} is not saved.")
                self._error = self._error or error
        return states

    def _save(self) -> None:
        """Write a checkpoint if there is news, and then the policy, which is thus never the only thing saved."""
        loop, point = self.loop, (self.loop.frames, len(self.metrics.lines), self._is_stopped)
        buffer = loop.buffer if self.settings.save_buffer else None
        try:
            if point != self._saved:
                state = {
                    "frames": loop.frames,
                    "seconds": self.seconds,
                    "stopped": self._is_stopped,
                    "settings": dataclasses.asdict(self.settings),
                    "threads": torch.get_num_threads(),
                    "has_buffer": buffer is not None,
                    "metrics": self.metrics.state_dict(),  # raises if a loss is not finite
                    "trainer": loop.state_dict(),
                    "callbacks": self._callback_states(),
                    "generators": generator_states(),
                }
                save_checkpoint(self.run.path / CHECKPOINTS, loop.frames, state, buffer)
                self._saved = point
            save_policy(self.run.path / POLICY, loop.agent)
        except OSError as error:
            if error.errno == errno.ENOSPC:
                error.add_note(
                    "Earlier checkpoints are whole, and 'rollick resume' continues from the latest."
                )
                if buffer is not None:
                    error.add_note("With --no-save-buffer, checkpoints are much smaller.")
            raise

    def _summary(self, evaluation: Evaluation) -> dict[str, Any]:
        return {
            "algorithm": self.settings.algorithm,
            "env": self.settings.env,
            "seed": self.settings.seed,
            "frames": self.loop.frames,
            "total_frames": self.settings.total_frames,
            "train_seconds": round(self.seconds, 3),
            "threads": torch.get_num_threads(),
            **evaluation.summary(),
            "versions": {"rollick": rollick.__version__, "torch": str(torch.__version__)},
        }


def _by_name(callbacks: Sequence[Any]) -> dict[str, Any]:
    """Name each callback by its class, with a number from the second of a class on."""
    names = [type(callback).__name__ for callback in callbacks]
    numbers = [names[: at + 1].count(name) for at, name in enumerate(names)]
    return {
        name if number == 1 else f"{name} {number}": callback
        for name, number, callback in zip(names, numbers, callbacks, strict=True)
    }
