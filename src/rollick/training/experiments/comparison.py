"""`compare`: how groups of seeds have done, and how sure one can be of it."""

import itertools
import math
import statistics
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from rollick._core.saving.files import PathLike, damaged, write_text
from rollick.training.experiments.tables import Table, as_csv, as_markdown, with_interval
from rollick.training.progress import number
from rollick.training.results.grouping import Group, groups_in
from rollick.training.results.statistics import (
    FEWEST_SEEDS,
    Estimate,
    estimate,
    interquartile_mean,
    probability_of_beating,
)
from rollick.training.runs.folder import SUMMARY, Run
from rollick.training.runs.metrics import RECENT_EPISODES, Row
from rollick.training.settings.fields import Rule
from rollick.training.settings.messages import printable, suggestion
from rollick.training.settings.values import checked_value

_SUMMARY_KEYS = ("seed", "frames", "total_frames", "train_seconds", "eval_return_mean")


@dataclass(frozen=True)
class GroupResult:
    """How one group of seeds has done, in a `Comparison`.

    Attributes:
        name: The name of its folder. For runs that were grouped by their settings, this is the description.
        description: Its algorithm, and the settings in which it differs from the other groups.
        env: The name of its env.
        returns: For each seed, the mean return of its last evaluation.
        frames: The median of the frames that its seeds were trained for.
        mean: The mean of ``returns`` as ``value``, and its 95% interval as ``low`` and ``high``.
        iqm: The same for the interquartile mean, which leaves out the best and the worst quarter of the seeds.
        reached: How many seeds reached the target, or None if no target was given.
        frames_to_target: The median of the frames that a seed needed, or None unless more than half of the seeds
            reached the target.
        seconds_to_target: The same in seconds, taking each run's time to be spread evenly over its frames.
    """

    name: str
    description: str
    env: str
    returns: dict[int, float]
    frames: int
    mean: Estimate
    iqm: Estimate
    reached: int | None
    frames_to_target: float | None
    seconds_to_target: float | None


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` has found. It prints as tables, also in a notebook.

    ``comparison[name]`` is the `GroupResult` of that name, and iterating gives them all.

    Attributes:
        groups: A `GroupResult` for each group.
        target: The target return, or None if none was given.
        notes: Sentences that say how reaching the target was measured.
        warnings: Sentences that say what weakens the comparison, such as too few seeds.
    """

    groups: tuple[GroupResult, ...]
    target: float | None
    notes: tuple[str, ...]
    warnings: tuple[str, ...]

    def __getitem__(self, name: str) -> GroupResult:
        found = [group for group in self.groups if group.name == name]
        if len(found) > 1:
            raise KeyError(f"{name!r} is a group on several envs. Take one from .groups.")
        if not found:
            raise KeyError(
                f"There is no group {name!r}. {suggestion(name, [each.name for each in self.groups])}"
            )
        return found[0]

    def __iter__(self) -> Iterator[GroupResult]:
        return iter(self.groups)

    def __repr__(self) -> str:
        return "\n\n".join([*(table.text() for table in self._tables()), *map(printable, self.notes)])

    def _repr_markdown_(self) -> str:
        notes = "\n".join(f"- {as_markdown(note)}" for note in (*self.notes, *self.warnings))
        return "\n\n".join([*(table.markdown() for table in self._tables()), notes]).rstrip() + "\n"

    def probability(self, first: str, second: str) -> float:
        """Return the probability that a seed of one group beats a seed of another. A tie counts half.

        Args:
            first: The name of the group whose chance of winning is returned.
            second: The name of its rival, on the same env.
        """
        return _contest(self[first], self[second])[0]

    def save(self, file: PathLike) -> Path:
        """Write the comparison to a file, and return the file's path.

        Args:
            file: A ``.md`` file for the tables in Markdown, or a ``.csv`` file for a row for each group.
        """
        path = _table_path(file)
        text = self._repr_markdown_() if path.suffix.lower() == ".md" else as_csv(self._csv_rows())
        write_text(path, text)
        return path

    def _tables(self) -> Iterator[Table]:
        for env in dict.fromkeys(group.env for group in self.groups):
            groups = [group for group in self.groups if group.env == env]
            header = ["Group", "Seeds", "Frames", "Mean (95% interval)", "IQM (95% interval)"]
            rows = [
                [
                    each.name,
                    str(len(each.returns)),
                    f"{each.frames:,}",
                    *map(with_interval, (each.mean, each.iqm)),
                ]
                for each in groups
            ]
            if self.target is not None:
                header += [f"Reached {self.target:g}", "at frames", "at seconds"]
                rows = [row + _target_cells(group) for row, group in zip(rows, groups, strict=True)]
            yield Table(env, header, rows)
            if len(groups) > 1:
                yield Table(
                    "", ["Group", "beats", "Probability", "p-value"], list(_contest_rows(groups)), names=2
                )
            if named := [[each.name, each.description] for each in groups if each.name != each.description]:
                yield Table("", ["Group", "Settings"], named, names=2)

    def _csv_rows(self) -> list[list[str | float | None]]:
        names = list(dict.fromkeys(group.name for group in self.groups))
        header = "group settings env seeds frames mean mean_low mean_high iqm iqm_low iqm_high"
        header += " target reached frames_to_target seconds_to_target"
        rows: list[list[str | float | None]] = [[*header.split(), *(f"beats {name}" for name in names)]]
        for group in self.groups:
            rivals = {each.name: each for each in self.groups if each.env == group.env and each is not group}
            rows.append(
                [
                    *(group.name, group.description, group.env, len(group.returns), group.frames),
                    *(*group.mean, *group.iqm),
                    *(self.target, group.reached, group.frames_to_target, group.seconds_to_target),
                    *(_contest(group, rivals[name])[0] if name in rivals else None for name in names),
                ]
            )
        return rows


def compare(
    runs: PathLike | Sequence[PathLike], out: PathLike | None = None, *, target: float | None = None
) -> Comparison:
    """Compare groups of seeds by the last evaluation of each run. This is ``rollick compare``.

    It warns if a group has fewer than five seeds, if the groups trained for different numbers of frames, and of runs
    that it leaves out. The interquartile mean is from Agarwal et al. (2021), "Deep Reinforcement Learning at the
    Edge of the Statistical Precipice".

    Args:
        runs: One folder or several. A folder that `train_seeds` has made is one group. Single runs are grouped
            by their settings, so that those which differ only by seed are one group.
        out: A ``.md`` or ``.csv`` file to write the comparison to as well.
        target: A mean return. If given, also find the frames and the seconds that each group takes to reach it.

    Returns:
        A `Comparison`, which prints as tables.

    Example:
        >>> from rollick.training import compare, train
        >>> short = {"total_frames": 256, "epochs": 1, "eval_episodes": 2}
        >>> runs = [train("ppo", "CartPole-v1", seed=seed, **short) for seed in (0, 1)]
        >>> result = compare(runs)  # warns that two seeds are too few
        >>> list(result["PPO"].returns)
        [0, 1]
        >>> print(result)
        CartPole-v1
        Group  Seeds  Frames ... Mean (95% interval) ... IQM (95% interval)
        PPO        2     256 ...
    """
    path = None if out is None else _table_path(out)
    if target is not None:
        target = checked_value("target", target, float, Rule(""))
    groups = groups_in(runs)
    cautions = [caution for group in groups for caution in _keep_usable_runs(group)]
    if not (groups := [group for group in groups if group.runs]):
        raise ValueError("None of these runs has finished. 'rollick resume' finishes them.")
    results, notes = [], []
    for env in dict.fromkeys(group.env for group in groups):
        rivals = [group for group in groups if group.env == env]
        cautions += _unsoundness(env, rivals)
        # All are measured alike, since a policy does better in an evaluation than while it explores.
        by_evaluation = target is not None and all(
            any("eval_return" in row for row in run.metrics) for group in rivals for run in group.runs
        )
        results += [_result(group, target, by_evaluation) for group in rivals]
        if target is not None:
            measure = "an evaluation" if by_evaluation else f"the mean of {RECENT_EPISODES} training episodes"
            notes.append(
                f"On {env}, {target:g} is reached once {measure} gets there. Frames and seconds are medians."
            )
    for caution in cautions:
        warnings.warn(caution, stacklevel=2)
    comparison = Comparison(tuple(results), target, tuple(notes), tuple(cautions))
    if path is not None:
        comparison.save(path)
    return comparison


def frames_to_return(rows: Sequence[Row], target: float, by_evaluation: bool) -> float:
    """Return the frames at which a run first reached a return, or infinity.

    One lucky training episode does not count: the latest rows are pooled until they hold enough episodes.
    """
    if by_evaluation:
        return next((row["frames"] for row in rows if row.get("eval_return", -math.inf) >= target), math.inf)
    ended = [row for row in rows if "episode_return" in row and "episodes" in row]
    counts = [0, *(row["episodes"] for row in ended)]
    for last, row in enumerate(ended):
        total = 0.0
        for first in range(last, -1, -1):
            total += ended[first]["episode_return"] * (counts[first + 1] - counts[first])
            if (episodes := counts[last + 1] - counts[first]) >= RECENT_EPISODES:
                if total >= target * episodes:
                    return row["frames"]
                break
    return math.inf


def _summary(run: Run) -> dict[str, float]:
    summary = run.summary
    for key in _SUMMARY_KEYS:
        if type(summary.get(key)) not in (int, float) or not math.isfinite(summary[key]):
            raise damaged(run.path / SUMMARY, f"its {key} is not a finite number")
    return summary


def _keep_usable_runs(group: Group) -> Iterator[str]:
    """Drop the runs that have no result, or repeat a seed, and yield a warning for each kind."""
    if unfinished := [str(run.path) for run in group.runs if not run.finished]:
        yield (
            f"These have not finished, and are left out: {', '.join(unfinished)}. If they failed, the rest look "
            "too good."
        )
    by_seed: dict[float, Run] = {}
    for run in group.runs:
        if run.finished and (first := by_seed.setdefault(_summary(run)["seed"], run)) is not run:
            yield f"{run.path} has the seed and the settings of {first.path}, so it is no new evidence and is left out."
    group.runs = list(by_seed.values())


def _unsoundness(env: str, groups: list[Group]) -> Iterator[str]:
    if few := [f"{group.name} has {len(group.runs)}" for group in groups if len(group.runs) < FEWEST_SEEDS]:
        yield (
            f"Too few seeds on {env}: {', '.join(few)}. With fewer than {FEWEST_SEEDS}, an interval is too narrow "
            "to trust. Ten are better."
        )
    budgets = {group.name: [_summary(run) for run in group.runs] for group in groups}
    planned = {name: summaries[0]["total_frames"] for name, summaries in budgets.items()}
    if len(set(planned.values())) > 1:
        listed = ", ".join(f"{name} has {frames:,}" for name, frames in planned.items())
        yield f"The budgets of frames differ on {env}: {listed}. The better result may only be the longer training."
    for name, summaries in budgets.items():
        if early := sum(summary["frames"] < summary["total_frames"] for summary in summaries):
            yield f"The budgets differ: {early} of the runs of {name} stopped before their total_frames."


def _result(group: Group, target: float | None, by_evaluation: bool) -> GroupResult:
    summaries = [_summary(run) for run in group.runs]
    returns = dict(sorted((int(summary["seed"]), summary["eval_return_mean"]) for summary in summaries))
    reached = frames = seconds = None
    if target is not None:
        needed = [frames_to_return(run.metrics, target, by_evaluation) for run in group.runs]
        reached = sum(map(math.isfinite, needed))
        if 2 * reached > len(needed):
            frames = statistics.median(needed)
            seconds = statistics.median(
                at if math.isinf(at) else summary["train_seconds"] * at / max(summary["frames"], 1)
                for at, summary in zip(needed, summaries, strict=True)
            )
    return GroupResult(
        name=group.name,
        description=group.description,
        env=group.env,
        returns=returns,
        frames=round(statistics.median(summary["frames"] for summary in summaries)),
        mean=estimate(list(returns.values())),
        iqm=estimate(list(returns.values()), interquartile_mean),
        reached=reached,
        frames_to_target=frames,
        seconds_to_target=seconds,
    )


def _contest(first: GroupResult, second: GroupResult) -> tuple[float, float]:
    if first.env != second.env:
        raise ValueError(
            f"{first.name} is on {first.env} and {second.name} on {second.env}, so neither beats the other."
        )
    return probability_of_beating(list(first.returns.values()), list(second.returns.values()))


def _contest_rows(groups: list[GroupResult]) -> Iterator[list[str]]:
    """Yield a row for each pair, with the likelier winner first."""
    for first, second in itertools.combinations(groups, 2):
        chance, p_value = _contest(first, second)
        names = [first.name, second.name] if chance >= 0.5 else [second.name, first.name]
        yield [*names, f"{max(chance, 1 - chance):.2f}", f"{p_value:.2g}"]


def _target_cells(group: GroupResult) -> list[str]:
    share = f"{group.reached} of {len(group.returns)}"
    if group.frames_to_target is None or group.seconds_to_target is None:
        return [share, "-", "-"]
    return [share, f"{group.frames_to_target:,.0f}", number(group.seconds_to_target)]


def _table_path(file: PathLike) -> Path:
    path = Path(file).expanduser()
    if path.suffix.lower() not in (".md", ".csv"):
        raise ValueError(f"A table's file name ends in .md or .csv, and {path.name!r} does not.")
    return path
