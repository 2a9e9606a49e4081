"""A sweep's record, ``study.json``, and what follows from it: the next trial, when to prune it, and the leaders.

Optuna is given the record anew for each proposal. So a trial depends only on the seed and on the trials that it
has seen, and neither a kill nor the order in which runs end changes a sweep.
"""

import dataclasses
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rollick._core.errors import import_extra
from rollick._core.saving.files import damaged
from rollick._core.seeds import derive_seed
from rollick.training.callbacks import Callback, Status
from rollick.training.experiments.spaces import Choices, Space, as_data
from rollick.training.runs.groups import read_index, write_index
from rollick.training.settings.common import Settings

_STATES = ("running", "complete", "pruned", "failed")
_RANDOM_TRIALS = 8
_FEWEST_RIVALS = 4
_SAFE_SHARE = 1 / 3
"""No trial is pruned within this share of its frames, since early returns say little."""


@dataclasses.dataclass
class Trial:
    """One run in a sweep's search.

    Attributes:
        number: Its place in the search. Trial 0 has the settings that the sweep was given.
        values: Its value of each setting that is searched.
        seen: How many of the sweep's first trials were used to choose its values, and to decide on pruning it.
        state: ``"running"``, ``"complete"``, ``"pruned"`` (stopped early, for falling behind) or ``"failed"``.
        evaluations: The frames and the mean return of each of its evaluations.
        error: Why it failed, or an empty string.
    """

    number: int
    values: dict[str, Any]
    seen: int
    state: str = "running"
    evaluations: list[tuple[int, float]] = dataclasses.field(default_factory=list)
    error: str = ""

    @property
    def score(self) -> float | None:
        """The mean return of its last evaluation, or None if it has none. The best scores are partly luck."""
        return self.evaluations[-1][1] if self.evaluations else None


class Study:
    """The trials in the file ``path``, which is made if it is new. ``start`` has the first trial's settings."""

    def __init__(self, path: Path, space: Space, start: Settings) -> None:
        self.path, self.space, self.seed = path, space, start.seed
        self._first = {name: as_data(getattr(start, name)) for name in space}
        self.trials = self._read() if path.is_file() else []
        self.save()

    def save(self) -> None:
        """Write the file."""
        write_index(self.path, as_data({"space": self.space, "trials": self.trials}))

    def add_trial(self, seen: int) -> Trial:
        """Choose the next trial by the first ``seen``, which have ended, and record it."""
        values = self._proposal(seen) if self.trials else self._first
        self.trials.append(Trial(len(self.trials), values, seen))
        self.save()
        return self.trials[-1]

    def pruner(self, trial: Trial, settings: Settings) -> "Pruner":
        """Return the callback that stops a trial which falls behind those that it has seen."""
        returns: dict[int, list[float]] = {}
        for earlier in self.trials[: trial.seen]:
            by_step = {frames // settings.eval_every: mean for frames, mean in earlier.evaluations}
            for step, mean in by_step.items():
                returns.setdefault(step, []).append(mean)
        bars = {
            step: statistics.median(means) for step, means in returns.items() if len(means) >= _FEWEST_RIVALS
        }
        return Pruner(bars, settings.eval_every)

    def leaders(self, count: int) -> list[Trial]:
        """Return the best complete trials that differ. Of two equal scores, the one that was learned sooner wins."""
        complete = [trial for trial in self.trials if trial.state == "complete"]
        complete.sort(key=lambda trial: (trial.score, _mean_on_the_way(trial)), reverse=True)
        found: list[Trial] = []
        for trial in complete:
            if len(found) < count and all(trial.values != leader.values for leader in found):
                found.append(trial)
        return found

    def _proposal(self, seen: int) -> dict[str, Any]:
        optuna = import_extra("optuna", "sweep")
        seed = derive_seed(self.seed, "proposal", len(self.trials))
        sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, multivariate=True, seed=seed)
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)  # or it announces each study
        try:
            study = optuna.create_study(direction="maximize", sampler=sampler)
        finally:
            optuna.logging.set_verbosity(verbosity)
        distributions = _distributions(optuna, self.space)
        for trial in self.trials:
            if self._is_in_space(trial):  # the first may not be
                state = trial.state if trial.number < seen else "running"
                study.add_trial(_for_optuna(optuna, trial, state, self.space, distributions))
        drawn = study.ask(distributions).params
        return {
            name: dimension.choices[drawn[name]] if isinstance(dimension, Choices) else drawn[name]
            for name, dimension in self.space.items()
        }

    def _is_in_space(self, trial: Trial) -> bool:
        same_names = trial.values.keys() == self.space.keys()
        return same_names and all(value in self.space[name] for name, value in trial.values.items())

    def _read(self) -> list[Trial]:
        saved = read_index(self.path)
        if saved.get("space") != as_data(self.space):
            raise FileExistsError(
                f"{self.path.parent} holds a sweep over another space, which {self.path.name} shows. To continue "
                "it, give that with --space; or use another --out."
            )
        try:
            trials = [Trial(**entry) for entry in saved["trials"]]
            for number, trial in enumerate(trials):
                trial.evaluations = [(int(frames), float(mean)) for frames, mean in trial.evaluations]
                # A value from outside the space could name code that the user has not.
                is_ours = self._is_in_space(trial) if number else trial.values == self._first
                has_score = trial.state not in ("complete", "pruned") or math.isfinite(
                    trial.evaluations[-1][1]
                )
                is_placed = (
                    type(trial.seen) is type(trial.number) is int
                    and 0 <= trial.seen <= trial.number == number
                )
                if not (is_ours and has_score and is_placed and trial.state in _STATES):
                    raise ValueError(f"trial {number}")
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
            raise damaged(self.path, f"its trials are not those of this sweep ({error!s:.200})") from None
        return trials


class Pruner(Callback):
    """The median rule: stop once even the best evaluation so far is below the ``bars`` at this point."""

    def __init__(self, bars: dict[int, float], eval_every: int) -> None:
        self.bars, self.eval_every = bars, eval_every
        self.best = -math.inf

    def on_evaluation(self, status: Status) -> None:
        assert status.evaluation is not None
        self.best = max(self.best, status.evaluation.mean)
        bar = self.bars.get(status.frames // self.eval_every, -math.inf)
        if status.frames >= _SAFE_SHARE * status.total_frames and self.best < bar:
            status.stop()

    def state_dict(self) -> dict[str, float]:
        return {"best": self.best}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self.best = state["best"]


def ended_prefix(trials: Sequence[Trial]) -> int:
    """Return how many of the first trials have all ended."""
    return next((trial.number for trial in trials if trial.state == "running"), len(trials))


def _mean_on_the_way(trial: Trial) -> float:
    return statistics.fmean(mean for _, mean in trial.evaluations)


def _distributions(optuna: Any, space: Space) -> dict[str, Any]:
    kinds = {int: optuna.distributions.IntDistribution, float: optuna.distributions.FloatDistribution}
    return {
        # Optuna's choices cannot be lists, so it chooses a place among ours.
        name: optuna.distributions.CategoricalDistribution(range(len(dimension.choices)))
        if isinstance(dimension, Choices)
        else kinds[type(dimension.low)](dimension.low, dimension.high, log=dimension.log)
        for name, dimension in space.items()
    }


def _for_optuna(optuna: Any, trial: Trial, state: str, space: Space, distributions: dict[str, Any]) -> Any:
    states = optuna.trial.TrialState
    params = {
        name: dimension.choices.index(trial.values[name])
        if isinstance(dimension, Choices)
        else trial.values[name]
        for name, dimension in space.items()
    }
    # Optuna would overlook a failed trial. Pruned with no evaluation, it ranks last, as one that diverged should.
    return optuna.trial.create_trial(
        state={"running": states.RUNNING, "complete": states.COMPLETE}.get(state, states.PRUNED),
        value=trial.score if state == "complete" else None,
        intermediate_values={
            step: mean for step, (_, mean) in enumerate(trial.evaluations) if state == "pruned"
        },
        params=params,
        distributions=distributions,
    )
