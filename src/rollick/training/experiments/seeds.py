"""`train_seeds`, `resume_seeds` and `evaluate_seeds`."""

import contextlib
import dataclasses
import shlex
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from rollick._core.saving.files import PathLike
from rollick.training.algorithms import algorithm_name
from rollick.training.callbacks import Callback
from rollick.training.commands import checked_callbacks, is_complete
from rollick.training.experiments import folders
from rollick.training.experiments.jobs import Job
from rollick.training.experiments.scheduler import RunsFailed, Scheduler
from rollick.training.results.evaluation import Evaluation, evaluate
from rollick.training.runs.config import changed_settings, given_settings, saved_settings, saved_values
from rollick.training.runs.folder import POLICY, SEEDS, write_config
from rollick.training.runs.groups import SETTINGS, RunGroup, is_group, seed_folder, seeds_of, write_index
from rollick.training.runs.trust import needs_trust, require_trust, require_trust_to_connect
from rollick.training.settings.common import Settings
from rollick.training.settings.fields import changeable_settings


def train_seeds(
    algorithm: Any,
    env: Any,
    seeds: str | Iterable[int],
    *,
    jobs: int | None = None,
    cluster: str | None = None,
    out: PathLike | None = None,
    config: PathLike | None = None,
    callbacks: Sequence[Callback] = (),
    progress: bool = False,
    **settings: Any,
) -> RunGroup:
    """Train one run for each seed, each in a process of its own. This is ``rollick train --seeds``.

    Each run is the same as `train` gives for that seed. If you call it again, it finishes what is left and adds any
    new seeds. Since it starts processes, a script must call it under ``if __name__ == "__main__":``.

    Args:
        algorithm: As in `train`.
        env: As in `train`.
        seeds: A list or a range, or text such as ``"0-4"``.
        jobs: How many runs go at once. By default one, or on a cluster as many as it has CPUs.
        cluster: The address of a Ray cluster on which to run them, such as ``"HEAD:6379"``. By default they run on
            this machine.
        out: The group's folder, which gets ``seed0`` and so on. By default, one in ``runs/``.
        config: As in `train`. Its seed is ignored.
        callbacks: As in `train`. Each run gets copies of its own.
        progress: Show the runs' progress on standard error, or in the notebook.
        **settings: Any of the algorithm's settings but ``seed``, as in `train`.

    Returns:
        The `RunGroup` of the finished runs.

    Raises:
        RuntimeError: If a seed has failed, once the others have finished.
    """
    listed, callbacks = seeds_of(seeds), checked_callbacks(callbacks)
    if "seed" in settings:
        raise ValueError("seed and seeds are both given. Keep one.")
    shared = folders.tried_settings(
        given_settings(algorithm_name(algorithm), env, settings, config) | {"seed": 0}
    )
    scheduler = Scheduler(shared, jobs, cluster, progress)
    path = folders.chosen_folder(out, SEEDS, shared)
    folders.require_continuable(path, SEEDS, shared)
    with folders.claimed(path, SEEDS):
        _finish(scheduler, path, shared, seed_jobs(path, shared, listed, callbacks))
    return RunGroup(path)


def resume_seeds(
    group: PathLike,
    *,
    jobs: int | None = None,
    cluster: str | None = None,
    trust: bool = False,
    callbacks: Sequence[Callback] = (),
    progress: bool = False,
    **changes: Any,
) -> RunGroup:
    """Finish or extend every seed in a folder that `train_seeds` has made.

    Args:
        group: That folder, or its `RunGroup`.
        jobs: As in `train_seeds`.
        cluster: As in `train_seeds`.
        trust: As in `resume`.
        callbacks: As in `train_seeds`.
        progress: As in `train_seeds`.
        **changes: New values for ``total_frames`` and other settings, as in `resume`.

    Returns:
        The `RunGroup` of the finished runs.
    """
    opened, callbacks = RunGroup(group), checked_callbacks(callbacks)
    path, seeds = opened.path, opened.seeds
    if not (path / SETTINGS).is_file():
        raise FileNotFoundError(
            f"{path} has no {SETTINGS}. Give the 'rollick train' command that made it again."
        )
    saved = saved_values(path / SETTINGS)
    require_trust({name: value for name, value in saved.items() if name not in changes}, trust)
    algorithm = changes.pop("algorithm", None)
    shared = changed_settings(
        saved_settings(path / SETTINGS, algorithm and algorithm_name(algorithm)), changes
    )
    if change := folders.first_change(path / SETTINGS, shared, but="total_frames"):
        raise ValueError(f"These seeds were trained with {change}. Put it back, or start a new group.")
    require_trust_to_connect(dataclasses.asdict(shared), changes, trust)
    done = max((run.summary["frames"] for run in opened.runs.values() if run.finished), default=0)
    if shared.total_frames < min(done, saved["total_frames"]):
        raise ValueError(f"total_frames is {shared.total_frames:,}, but a seed has already done {done:,}.")
    scheduler = Scheduler(shared, jobs, cluster, progress)
    with folders.claimed(path, SEEDS, trust):
        work = [
            dataclasses.replace(job, follows_links=trust) for job in seed_jobs(path, shared, seeds, callbacks)
        ]
        _finish(scheduler, path, shared, work)
    return opened


def evaluate_seeds(group: PathLike, **options: Any) -> dict[int, Evaluation]:
    """Evaluate each seed's policy in a folder that `train_seeds` has made.

    Args:
        group: That folder, or its `RunGroup`.
        **options: Any keyword of `evaluate` except ``video``, such as ``episodes`` or ``best``.

    Returns:
        The `Evaluation` of each seed that has saved a policy, by seed.
    """
    opened = RunGroup(group)
    runs = {seed: run for seed, run in opened.runs.items() if (run.path / POLICY).is_file()}
    if not runs:
        raise FileNotFoundError(f"No seed in {opened.path} has a policy yet. 'rollick resume' trains them.")
    if options.get("video") is not None:
        raise ValueError(f"A video shows one run. Name its folder, such as {next(iter(runs.values())).path}.")
    if unfinished := [seed for seed in opened.seeds if seed not in runs or not runs[seed].finished]:
        warnings.warn(
            f"These seeds have not finished: {', '.join(map(str, unfinished))}. Those with a policy count as "
            "they are, and the others are left out.",
            stacklevel=2,
        )
    return {seed: evaluate(run, **options) for seed, run in runs.items()}


def seed_jobs(
    path: Path, shared: Settings, seeds: Sequence[int], callbacks: Sequence[Callback] = ()
) -> list[Job]:
    """Record these seeds and settings in a group's folder, and return a job for each seed."""
    earlier = RunGroup(path).seeds if is_group(path) else []
    if earlier and (path / SETTINGS).is_file():
        _warn_of_late_changes(RunGroup(path), shared)
    write_index(path / SEEDS, {"seeds": sorted({*earlier, *seeds})})
    write_config(path, shared, SETTINGS)
    return [
        Job(f"seed{seed}", seed_folder(path, seed), dataclasses.replace(shared, seed=seed), callbacks)
        for seed in seeds
    ]


def _warn_of_late_changes(group: RunGroup, shared: Settings) -> None:
    """A finished seed is left as it is, so it would differ from the others without a word."""
    saved = saved_settings(group.path / SETTINGS, shared.algorithm)
    changed = [
        name for name in changeable_settings(type(shared)) if getattr(saved, name) != getattr(shared, name)
    ]
    if changed and any(is_complete(run, saved, shared) for run in group.runs.values()):
        for name in sorted(changed):
            warnings.warn(f"{name} has no effect on the seeds that have finished.", stacklevel=4)


def _finish(scheduler: Scheduler, path: Path, shared: Settings, jobs: list[Job]) -> None:
    with _saying_how_to_continue(path, shared), scheduler:
        count = f"{len(jobs)} seed{'s' * (len(jobs) > 1)}"
        failures = scheduler.finish(f"Training {count} in {path}, {scheduler.slots} at a time", jobs)
    if failures:
        others = "" if len(failures) == len(jobs) else f" The others have finished, in {path}."
        raise RunsFailed(f"{len(failures)} of {count} failed.{others}", failures)


@contextlib.contextmanager
def _saying_how_to_continue(path: Path, shared: Settings) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt as interrupt:
        trust = " --trust" if needs_trust(dataclasses.asdict(shared)) else ""
        interrupt.add_note(
            f"To continue: the same command, or rollick resume {shlex.quote(str(path))}{trust}"
        )
        raise
