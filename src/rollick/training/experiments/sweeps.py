"""`sweep`: search for settings with one seed a trial, and then run the leaders again on fresh seeds."""

import dataclasses
import math
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rollick._core.errors import import_extra
from rollick._core.saving.files import PathLike, remove_saved
from rollick._core.seeds import derive_seed
from rollick.training.algorithms import algorithm_name
from rollick.training.experiments import folders
from rollick.training.experiments.jobs import Job, described
from rollick.training.experiments.news import Outcome
from rollick.training.experiments.scheduler import RunsFailed, Scheduler
from rollick.training.experiments.seeds import seed_jobs
from rollick.training.experiments.spaces import search_space
from rollick.training.experiments.study import Study, Trial, ended_prefix
from rollick.training.experiments.sweep_report import Finalist, Sweep, draw_trials, values_in_words
from rollick.training.progress import number
from rollick.training.results.grouping import FINALISTS, TRIALS
from rollick.training.results.statistics import FEWEST_SEEDS, estimate
from rollick.training.runs.config import changed_settings, given_settings
from rollick.training.runs.folder import CHECKPOINTS, STUDY, Run, write_config
from rollick.training.runs.groups import MOST_SEEDS, SETTINGS
from rollick.training.settings.common import Settings
from rollick.training.settings.fields import Rule
from rollick.training.settings.values import checked_value

BEST, PICTURE = "best.toml", "trials.png"
MOST_TRIALS = 10_000
_EVALUATIONS = 5
_TRIAL_EPISODES = 20


def sweep(
    algorithm: Any,
    env: Any,
    trials: int,
    *,
    space: PathLike | Mapping[str, Any] | None = None,
    finalists: int = 3,
    final_seeds: int = 5,
    jobs: int | None = None,
    cluster: str | None = None,
    out: PathLike | None = None,
    config: PathLike | None = None,
    progress: bool = False,
    **settings: Any,
) -> Sweep:
    """Search for good settings, and check the best trials on fresh seeds. This is ``rollick sweep``.

    It needs the ``sweep`` extra. The winning settings go to ``best.toml`` in the sweep's folder, which `train` takes
    as its ``config``. If you call it again, it finishes what is left and adds any further trials. Since it starts
    processes, a script must call it under ``if __name__ == "__main__":``.

    Args:
        algorithm: As in `train`.
        env: As in `train`.
        trials: How many combinations of settings to try, with one run each.
        space: What to search, as a TOML file or a dict. Each setting has either a range, such as
            ``{"low": 1e-4, "high": 1e-2, "log": True}``, or a list such as ``{"choices": [64, 128]}``. By default,
            a space that suits the algorithm.
        finalists: How many of the best trials are run again.
        final_seeds: On how many fresh seeds each finalist is run.
        jobs: As in `train_seeds`.
        cluster: As in `train_seeds`.
        out: The sweep's folder. By default, one in ``runs/``.
        config: As in `train`.
        progress: As in `train_seeds`.
        **settings: As in `train`. The first trial has exactly these, and the others change only those in the
            space. ``seed`` decides both the search and the seed of every run.

    Returns:
        A `Sweep`, with the trials and with the finalists' scores on the fresh seeds.
    """
    trials = checked_value("trials", trials, int, Rule("", at_least=1, at_most=MOST_TRIALS))
    finalists = checked_value("finalists", finalists, int, Rule("", at_least=1, at_most=MOST_TRIALS))
    final_seeds = checked_value("final_seeds", final_seeds, int, Rule("", at_least=1, at_most=MOST_SEEDS))
    chosen = given_settings(algorithm_name(algorithm), env, settings, config)
    start = folders.tried_settings(chosen)
    searched = search_space(space, start)
    for module in ("optuna", "matplotlib"):
        import_extra(module, "sweep")
    scheduler = Scheduler(start, jobs, cluster, progress)
    path = folders.chosen_folder(out, STUDY, start)
    folders.require_continuable(path, STUDY, start)
    if space is None and (overruled := sorted(searched.keys() & chosen.keys())):
        warnings.warn(
            f"The default space searches {', '.join(overruled)}, so only the first trial has what you gave. To "
            "keep a setting fixed, give a --space without it.",
            stacklevel=2,
        )
    if final_seeds < FEWEST_SEEDS:
        warnings.warn(
            f"With fewer than {FEWEST_SEEDS} final seeds, an interval is too narrow to trust.", stacklevel=2
        )
    watching = {
        "eval_every": start.eval_every or max(1, start.total_frames // _EVALUATIONS),
        "eval_episodes": chosen.get("eval_episodes", _TRIAL_EPISODES),
    }
    try:
        with folders.claimed(path, STUDY):
            study = Study(path / STUDY, searched, start)
            write_config(path, start, SETTINGS)
            with scheduler:
                _Search(study, changed_settings(start, watching), trials, scheduler).run()
                ranked = _final(study, start, finalists, final_seeds, scheduler)
            result = Sweep(path, tuple(study.trials), ranked)
            write_config(path, changed_settings(start, result.best.trial.values), BEST)
            draw_trials(result, searched, path / PICTURE)
    except KeyboardInterrupt as interrupt:
        interrupt.add_note("To continue, give the same command again.")
        raise
    return result


class _Search:
    """Runs a study's trials until there are ``count``. ``shared`` has their settings outside the space."""

    def __init__(self, study: Study, shared: Settings, count: int, scheduler: Scheduler) -> None:
        self.study, self.shared, self.scheduler = study, shared, scheduler
        self.count = max(count, len(study.trials))
        self._interrupted = [trial for trial in study.trials if trial.state == "running"]
        self._by_name: dict[str, Trial] = {}
        # A trial is chosen by those at least this far before it. The half is slack, so that few slots wait.
        self._lag = scheduler.slots + scheduler.slots // 2

    def run(self) -> None:
        heading = (
            f"Searching {', '.join(self.study.space)} with {self.count} trials in {self.study.path.parent}, "
            f"{self.scheduler.slots} at a time"
        )
        self.scheduler.display.begin(heading, len(self.study.trials) - len(self._interrupted), self.count)
        self.scheduler.run(
            self._next_job, lambda job, outcome: self._record(self._by_name[job.name], outcome)
        )

    def _next_job(self) -> Job | None:
        while (trial := self._next_trial()) is not None:
            name = _name(trial)
            try:
                seed = derive_seed(self.study.seed, "trial", trial.number)
                settings = changed_settings(self.shared, trial.values | {"seed": seed})
            except ValueError as error:  # its values contradict each other
                self.scheduler.display.end(name, self._record(trial, Outcome(described(error))))
                continue
            self._by_name[name] = trial
            return Job(name, self._folder(trial), settings, [self.study.pruner(trial, settings)])
        return None

    def _next_trial(self) -> Trial | None:
        if self._interrupted:
            return self._interrupted.pop(0)
        trials = self.study.trials
        seen = max(0, len(trials) - self._lag + 1)
        return (
            self.study.add_trial(seen) if len(trials) < self.count and ended_prefix(trials) >= seen else None
        )

    def _record(self, trial: Trial, outcome: Outcome) -> str:
        if outcome.error:
            trial.state, trial.error = "failed", outcome.error
            result = f"failed. {outcome.error}"
        else:
            run = Run(self._folder(trial))
            frames, score = run.summary["frames"], run.summary["eval_return_mean"]
            on_the_way = [row for row in run.metrics if "eval_return" in row and row["frames"] < frames]
            trial.evaluations = [
                *((int(row["frames"]), row["eval_return"]) for row in on_the_way),
                (frames, score),
            ]
            is_whole = frames >= self.shared.total_frames or score >= self.shared.stop_at_return
            trial.state = "complete" if is_whole else "pruned"
            result = f"return {number(score)}{'' if is_whole else f', pruned at {frames:,} frames'}"
            if not math.isfinite(score):
                trial.state, trial.error, trial.evaluations = "failed", f"Its return is {score}.", []
        self.study.save()
        for checkpoint in (self._folder(trial) / CHECKPOINTS).glob(
            "*/"
        ):  # replay buffers would fill the disk
            remove_saved(checkpoint)
        return f"{result}  ({values_in_words(trial.values)})"

    def _folder(self, trial: Trial) -> Path:
        return self.study.path.parent / TRIALS / _name(trial)


def _final(
    study: Study, start: Settings, count: int, seed_count: int, scheduler: Scheduler
) -> tuple[Finalist, ...]:
    """Run the leaders on fresh seeds, and return those that finished on all of them, the best first."""
    if not (leaders := study.leaders(count)):
        errors = {_name(trial): Outcome(trial.error) for trial in study.trials if trial.error}
        raise RunsFailed("Every trial has failed.", errors)
    seeds = [derive_seed(study.seed, "final", at) for at in range(seed_count)]
    work: dict[int, list[Job]] = {}
    for trial in leaders:
        path, settings = study.path.parent / FINALISTS / _name(trial), changed_settings(start, trial.values)
        jobs = seed_jobs(path, dataclasses.replace(settings, seed=0), seeds)
        work[trial.number] = [dataclasses.replace(job, name=f"{path.name}/{job.name}") for job in jobs]
    heading = (
        f"Running {', '.join(map(_name, leaders))} again, on {seed_count} fresh seed{'s' * (seed_count > 1)}"
    )
    failures = scheduler.finish(heading, [job for jobs in work.values() for job in jobs])
    ranked = []
    for trial in leaders:
        jobs = work[trial.number]
        if failed := [job.name for job in jobs if job.name in failures]:
            warnings.warn(
                f"{_name(trial)} is ruled out, since {failed[0]} failed. {failures[failed[0]].error}",
                stacklevel=3,
            )
            continue
        returns = {job.settings.seed: Run(job.path).summary["eval_return_mean"] for job in jobs}
        ranked.append(Finalist(trial, returns, estimate(list(returns.values()))))
    if not ranked:
        raise RunsFailed("Every finalist failed on a fresh seed, so none is named the best.", failures)
    return tuple(sorted(ranked, key=lambda finalist: finalist.mean.value, reverse=True))


def _name(trial: Trial) -> str:
    return f"trial{trial.number}"
