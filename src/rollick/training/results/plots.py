"""Learning curves: a panel for each env and metric, and in it a line for each group of seeds."""

from __future__ import annotations

import dataclasses
import re
import textwrap
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from rollick._core.saving.files import PathLike
from rollick.training.results.grouping import Group, groups_in
from rollick.training.results.statistics import FEWEST_SEEDS, bootstrap_interval
from rollick.training.runs.metrics import Row
from rollick.training.settings.messages import suggestion

if TYPE_CHECKING:
    from rollick.training.results.figures import Figure

_MOST_POINTS = 100
_MOST_LABEL_CHARACTERS = 300
_MOST_PANELS = 120
_CHARACTERS_PER_INCH = 14
_LINE_STYLES = ("-", "--", ":", "-.")
# A sheet shows what was achieved, then how the policy and the critic fare, then the optimiser. Others follow.
_SHEET_ORDER = (
    "return success length info_ entropy alpha kl clip explained q_|_q ^loss grad_norm learning_rate"
)


@dataclasses.dataclass
class Curve:
    """One metric of runs with equal settings. ``values`` is ``[runs, points]``, with NaN for none."""

    env: str
    label: str
    metric: str
    frames: np.ndarray
    values: np.ndarray


def plot(
    runs: PathLike | Sequence[PathLike],
    out: PathLike = "learning.png",
    metric: str | None = None,
    *,
    diagnostics: bool = False,
) -> Path:
    """Write the picture that `plot_figure` draws to a file, and return the file's path. This is ``rollick plot``.

    Args:
        runs: As in `plot_figure`.
        out: A ``.png``, ``.svg``, ``.pdf`` or ``.jpg`` file.
        metric: As in `plot_figure`.
        diagnostics: As in `plot_figure`.
    """
    plot_figure(runs, out, metric, diagnostics=diagnostics)
    return Path(out).expanduser()


def plot_figure(
    runs: PathLike | Sequence[PathLike],
    out: PathLike | None = None,
    metric: str | None = None,
    *,
    diagnostics: bool = False,
) -> Figure:
    """Draw learning curves, with a panel for each env. ``rollick.plot`` is this function.

    It needs the ``plots`` extra. Runs that differ only by seed become one line: their mean, in its 95% interval.

    Args:
        runs: One folder or several, each of a run, a group of seeds or a sweep.
        out: A ``.png``, ``.svg``, ``.pdf`` or ``.jpg`` file to write it to as well. By default none is written.
        metric: The column of ``metrics.csv`` to draw. By default ``episode_return``, or ``eval_return`` if a run
            has only that.
        diagnostics: Draw every column, each in a panel of its own.

    Returns:
        A matplotlib figure, which a notebook shows.
    """
    from rollick.training.results import figures

    path = None if out is None else figures.picture_path(out)
    if diagnostics and metric is not None:
        raise ValueError("diagnostics draws every column, and metric chooses one. Keep one of the two.")
    figure = _draw(diagnostic_curves(runs) if diagnostics else curves_of(runs, metric)[1])
    if path is not None:
        figures.save(figure, path)
    return figure


def curves_of(paths: PathLike | Sequence[PathLike], metric: str | None) -> tuple[str, list[Curve]]:
    """Return the metric that is drawn, and its curve for each group of runs."""
    groups = _with_metrics(paths)
    columns = {path: _columns(rows) for _, tables in groups for path, rows in tables.items()}
    if metric is None:
        everywhere = set.intersection(*columns.values())
        metric = "eval_return" if everywhere & {"eval_return", "episode_return"} == {"eval_return"} else None
    metric = metric or "episode_return"
    for path, names in columns.items():
        if metric not in names:
            advice = (
                f"It has: {', '.join(sorted(names))}. Choose with --metric."
                if names
                else "It has no rows yet."
            )
            if metric in ("episode_return", "eval_return"):
                advice += " Training with --eval-every records eval_return."
            else:
                advice = suggestion(metric, names, advice)
            raise ValueError(f"{path} has no values of {metric!r}. {advice}")
    return metric, [_curve(group, list(tables.values()), metric) for group, tables in groups]


def diagnostic_curves(paths: PathLike | Sequence[PathLike]) -> list[Curve]:
    """Return each group's curve of each column that it has, in the order of a sheet."""
    curves = []
    for group, tables in _with_metrics(paths):
        columns = [(_columns(rows) - {"frames", "episodes"}, rows) for rows in tables.values()]
        for metric in set().union(*(names for names, _ in columns)):
            curves.append(_curve(group, [rows for names, rows in columns if metric in names], metric))
    if not curves:
        raise ValueError("There is nothing to plot: metrics.csv has no values yet.")
    patterns = _SHEET_ORDER.split()

    def place(curve: Curve) -> tuple[list[bool], str]:
        if curve.metric.startswith(("loss", "grad_norm")):  # such as loss_entropy, which is no entropy
            kind = re.split("(?<=loss)|(?<=norm)", curve.metric)[0]
        else:
            kind = curve.metric
        return [not re.search(pattern, kind) for pattern in patterns], curve.metric

    return sorted(curves, key=place)


def band(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the ends of the mean's 95% interval at each point, over the runs that have a value there."""
    low, high = np.full((2, values.shape[1]), np.nan)
    present = np.isfinite(values)
    for runs in np.unique(present, axis=1).T:
        points = (runs == present.T).all(1)
        low[points], high[points] = bootstrap_interval(values[runs][:, points], resamples=2000)
    return low, high


def _with_metrics(paths: PathLike | Sequence[PathLike]) -> list[tuple[Group, dict[Path, list[Row]]]]:
    """Return each group with its runs' rows. In a folder of seeds, one that has only just begun is left out."""
    found = []
    for group in groups_in(paths):
        tables = {}
        for run in group.runs:
            if group.folder is None or run.finished or run._has_rows():
                tables[run.path] = run.metrics
            else:
                warnings.warn(f"{run.path} has no metrics yet, and is left out.", stacklevel=2)
        if tables:
            found.append((group, tables))
    if not found:
        raise ValueError("There is nothing to plot: no run has metrics yet.")
    return found


def _columns(rows: list[Row]) -> set[str]:
    return {name for row in rows for name in row}


def _curve(group: Group, tables: list[list[Row]], metric: str) -> Curve:
    """Put several runs on the same frames: each is averaged in bins, and interpolated across empty ones."""
    series = [np.array([(row["frames"], row[metric]) for row in rows if metric in row]).T for rows in tables]
    grid = np.unique(np.concatenate([frames for frames, _ in series]))
    if len(grid) > _MOST_POINTS:
        grid = np.linspace(grid[0], grid[-1], _MOST_POINTS)
    aligned = []
    for frames, values in series:
        bins = np.searchsorted((grid[1:] + grid[:-1]) / 2, frames)
        counts = np.bincount(bins, minlength=len(grid))
        filled = counts > 0
        means = np.bincount(bins, values, len(grid))[filled] / counts[filled]
        aligned.append(np.interp(grid, grid[filled], means, left=np.nan, right=np.nan))
    return Curve(group.env, group.label, metric, grid, np.array(aligned))


def _draw(curves: list[Curve]) -> Figure:
    from rollick.training.results import figures

    envs = list(dict.fromkeys(curve.env for curve in curves))
    panels = sorted(
        dict.fromkeys((curve.env, curve.metric) for curve in curves), key=lambda key: envs.index(key[0])
    )
    if len(panels) > _MOST_PANELS:
        raise ValueError(
            f"That would be {len(panels):,} panels, and the limit is {_MOST_PANELS}. Plot fewer."
        )
    is_sheet = len(panels) > len(envs)
    across = min(len(panels), 4 if is_sheet else 3)
    down = -(-len(panels) // across)
    width = max(6.4, across * (3.3 if is_sheet else 4.4))
    legend = _legend_texts(curves, width)
    legend_lines = 1 + sum(text.count("\n") + 1 for text in legend.values())
    figure = figures.new_figure(width, down * (2.4 if is_sheet else 3.6) + 0.19 * legend_lines)
    styles = {
        label: {"color": f"C{number % 10}", "linestyle": _LINE_STYLES[number // 10 % len(_LINE_STYLES)]}
        for number, label in enumerate(legend)
    }
    lines = {}
    for place, (env, metric) in enumerate(panels, start=1):
        panel = figures.add_panel(figure, down, across, place)
        for curve in curves:
            if (curve.env, curve.metric) == (env, metric):
                lines[curve.label] = _draw_curve(panel, curve, styles[curve.label])
        if is_sheet:
            title = metric if len(envs) == 1 else f"{env}: {metric}"
            panel.set_title(figures.as_text(title), fontsize="medium")
        else:
            panel.set_title(figures.as_text(env))
            panel.set_ylabel(figures.as_text(metric.replace("_", " ")))
        if not is_sheet or place > len(panels) - across:
            panel.set_xlabel("frames")
        panel.xaxis.set_major_formatter(figures.ticker.EngFormatter(sep=""))
        panel.set_xlim(left=0)
    if is_sheet and len(envs) == 1:
        figure.suptitle(figures.as_text(envs[0]))
    figure.legend(
        [lines[label] for label in legend],
        list(legend.values()),
        loc="outside lower left",
        frameon=False,
        fontsize="small",
        title=_band_note(curves),
        title_fontsize="small",
        alignment="left",
    )
    return figure


def _draw_curve(panel: Any, curve: Curve, style: dict[str, str]) -> Any:
    mean = np.ma.masked_invalid(curve.values).mean(0)
    (line,) = panel.plot(curve.frames, mean, marker="o" if len(curve.frames) < 3 else None, **style)
    if len(curve.values) > 1:
        panel.fill_between(curve.frames, *band(curve.values), color=style["color"], alpha=0.2, lw=0)
    return line


def _legend_texts(curves: list[Curve], width: float) -> dict[str, str]:
    """Return each label with its number of seeds, in lines that fit the figure."""
    from rollick.training.results.figures import as_text

    counts: dict[str, set[int]] = {}
    for curve in curves:
        counts.setdefault(curve.label, set()).add(len(curve.values))
    texts = {}
    for label, sizes in counts.items():
        seeds = " to ".join(map(str, sorted({min(sizes), max(sizes)})))
        text = label if len(label) <= _MOST_LABEL_CHARACTERS else label[:_MOST_LABEL_CHARACTERS] + "..."
        text += f" ({seeds} seeds)" if max(sizes) > 1 else ""
        lines = textwrap.wrap(text, int(_CHARACTERS_PER_INCH * (width - 0.8)), break_on_hyphens=False)
        texts[label] = "\n".join(map(as_text, lines))
    return texts


def _band_note(curves: list[Curve]) -> str | None:
    if not (counts := [len(curve.values) for curve in curves if len(curve.values) > 1]):
        return None
    caution = f" (too narrow with fewer than {FEWEST_SEEDS})" if min(counts) < FEWEST_SEEDS else ""
    return f"Mean and 95% interval over seeds{caution}"
