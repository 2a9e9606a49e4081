"""What a sweep has found: as data, as a table, and as a picture."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollick.training.experiments.spaces import Range, Space
from rollick.training.experiments.study import Trial
from rollick.training.experiments.tables import Table, with_interval
from rollick.training.progress import number
from rollick.training.results.grouping import short
from rollick.training.results.statistics import Estimate
from rollick.training.settings.messages import printable

_PANELS_ACROSS = 4
_MARKS: dict[str, dict[str, Any]] = {
    "complete": {"marker": "o", "color": "C0"},
    "pruned": {"marker": "v", "color": "0.6"},
}


@dataclass(frozen=True)
class Finalist:
    """One of a sweep's best trials, with its results when it was run again on fresh seeds.

    Attributes:
        trial: The trial, whose ``values`` are its settings.
        returns: For each fresh seed, the mean return of its last evaluation.
        mean: The mean of ``returns`` as ``value``, and its 95% interval as ``low`` and ``high``.
    """

    trial: Trial
    returns: dict[int, float]
    mean: Estimate


@dataclass(frozen=True, repr=False)
class Sweep:
    """What `sweep` has found. It prints as a table.

    Attributes:
        path: The sweep's folder, which holds ``best.toml`` and ``trials.png``.
        trials: Every `Trial`.
        finalists: Each `Finalist`, the best first.
    """

    path: Path
    trials: tuple[Trial, ...]
    finalists: tuple[Finalist, ...]

    @property
    def best(self) -> Finalist:
        """The finalist with the highest mean on the fresh seeds."""
        return self.finalists[0]

    def __repr__(self) -> str:
        states = ", ".join(
            f"{count} {state}" for state, count in Counter(each.state for each in self.trials).items()
        )
        seeds = f"{len(self.best.returns)} fresh seed{'s' * (len(self.best.returns) > 1)}"
        rows = [
            [f"trial{each.trial.number}", number(each.trial.evaluations[-1][1]), with_interval(each.mean)]
            for each in self.finalists
        ]
        table = Table(f"Trials: {states}", ["Finalist", "In the search", f"On {seeds} (95% interval)"], rows)
        return (
            f"{table.text()}\n\nThe best is trial{self.best.trial.number}, with a mean return of "
            f"{with_interval(self.best.mean)} on {seeds}:\n  {printable(values_in_words(self.best.trial.values))}"
        )


def values_in_words(values: Mapping[str, Any]) -> str:
    """Return settings as ``gamma=0.99 epochs=3``."""
    return " ".join(f"{name}={short(value)}" for name, value in values.items())


def draw_trials(sweep: Sweep, space: Space, path: Path) -> None:
    """Draw each trial's score against its number, and against each setting."""
    from rollick.training.results import figures

    across = min(_PANELS_ACROSS, 1 + len(space))
    down = -(-(1 + len(space)) // across)
    figure = figures.new_figure(max(7.0, 3.3 * across), 2.8 * down + 0.5)
    for place, name in enumerate([None, *space], start=1):
        panel = figures.add_panel(figure, down, across, place)
        dimension = None if name is None else space[name]
        at: dict[int, Any] = {
            trial.number: trial.number if name is None else trial.values[name] for trial in sweep.trials
        }
        if dimension is None:
            panel.xaxis.set_major_locator(figures.ticker.MaxNLocator(integer=True))
        elif not isinstance(dimension, Range):
            values = dimension.choices + [value for value in [at[0]] if value not in dimension]
            at = {trial: values.index(value) for trial, value in at.items()}
            labels = [figures.as_text(short(value)[:40]) for value in values]
            panel.set_xticks(range(len(values)), labels, rotation=30 if len("".join(labels)) > 24 else 0)
            panel.set_xlim(-0.5, len(values) - 0.5)
        elif dimension.log:
            panel.set_xscale("log")
            panel.xaxis.set_minor_formatter(figures.ticker.LogFormatter(minor_thresholds=(1, 0.4)))
        elif isinstance(dimension.low, int):
            panel.xaxis.set_major_locator(figures.ticker.MaxNLocator("auto", integer=True))
        _draw_scores(panel, sweep, at)
        panel.set_xlabel("trial" if name is None else name)
        if place % across == 1:
            panel.set_ylabel("mean return")
        if name is None:
            figure.legend(
                loc="outside lower left", ncols=3 if across < 4 else 5, frameon=False, fontsize="small"
            )
    figures.save(figure, path)


def _draw_scores(panel: Any, sweep: Sweep, at: dict[int, Any]) -> None:
    for state, mark in _MARKS.items():
        if trials := [trial for trial in sweep.trials if trial.state == state]:
            scores = [trial.score for trial in trials]
            panel.scatter(
                [at[trial.number] for trial in trials], scores, s=22, label=state, alpha=0.8, **mark
            )
    if failed := [at[trial.number] for trial in sweep.trials if trial.state == "failed"]:
        on_the_axis = {"transform": panel.get_xaxis_transform(), "clip_on": False}
        panel.plot(failed, [0] * len(failed), "x", color="C3", label="failed", **on_the_axis)
    for finalists, label, marker, size in (
        (sweep.finalists[1:], "finalist, on fresh seeds", "D", 25),
        (sweep.finalists[:1], "best, on fresh seeds", "*", 150),
    ):
        if finalists:
            places = [at[each.trial.number] for each in finalists]
            means, lows, highs = zip(*(each.mean for each in finalists), strict=True)
            panel.vlines(places, lows, highs, color="C1")
            panel.scatter(
                places,
                means,
                s=size,
                marker=marker,
                color="C1",
                edgecolors="k",
                lw=0.5,
                label=label,
                zorder=3,
            )
