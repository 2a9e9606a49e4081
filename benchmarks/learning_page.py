"""The table and the curves of docs/results.md."""

import math
import statistics

from benchmarks import report
from benchmarks.learning_tasks import SEEDS, TASKS
from benchmarks.remote import ROOT

PAGE = ROOT / "docs" / "results.md"
FIGURE = "learning-curves.png"
MOST_SECONDS = 15 * 60
COLUMNS = [
    "Algorithm",
    "Env",
    "Frames (budget)",
    "Each seed",
    "Mean",
    "Target",
    "Published",
    "Time",
    "Result",
]


def verdict(task, runs):
    """Return "met", "missed", or how many seeds have run."""
    if len(runs) < len(SEEDS):
        return f"{len(runs)} of {len(SEEDS)} seeds run"
    mean = statistics.fmean(run["return"] for run in runs)
    in_budget = task.dataset or runs[0]["config"]["total_frames"] <= task.budget
    if not (in_budget and mean >= runs[0]["target"] and max(run["seconds"] for run in runs) <= MOST_SECONDS):
        return "**missed**"
    is_below = task.published and round(mean, 3) < float(task.published.split()[0])
    return "met; below the published figure" if is_below else "met"


def shown(value):
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"


def cells(task, runs):
    """Return the text under each of `COLUMNS`."""
    target, measured, seconds = "" if task.target is None else shown(task.target), ["", "", ""], ""
    if runs:
        frames = f"{runs[0]['config']['total_frames']:,}"
        measured = [
            f"{frames} updates" if task.dataset else f"{frames} ({task.budget:,})",
            ", ".join(shown(run["return"]) for run in runs),
            shown(statistics.fmean(run["return"] for run in runs)),
        ]
        seconds = f"{statistics.median(run['seconds'] for run in runs):.0f} s" + "†" * any(
            r["busy"] for r in runs
        )
        beside = ", ".join(f"{name}: {shown(value)}" for name, value in runs[0]["beside"].items())
        target = shown(runs[0]["target"]) + (f" ({beside})" if beside else "")
    return [task.algorithm, task.env, *measured, target, task.published, seconds, verdict(task, runs)]


def draw(runs_by_task):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 2.4 * math.ceil(len(TASKS) / 4)), layout="constrained")
    panels = figure.subplots(math.ceil(len(TASKS) / 4), 4).flat
    for panel, (task, runs) in zip(panels, runs_by_task.items(), strict=False):
        for run in runs:
            seed = run["config"]["seed"]
            colour = f"C{SEEDS.index(seed)}"
            thousands, returns = zip(*[(frames / 1000, value) for frames, value in run["curve"]], strict=True)
            panel.plot(thousands, returns, color=colour, linewidth=1.2, label=f"seed {seed}")
            panel.plot(run["config"]["total_frames"] / 1000, run["return"], "o", color=colour, markersize=4)
        if runs:
            panel.axhline(runs[0]["target"], color="grey", linestyle="--", linewidth=1, label="target")
        panel.set_title(f"{task.algorithm} on {task.env.rpartition('/')[2]}", fontsize=9)
        panel.set_xlabel(f"thousand {'updates' if task.dataset else 'frames'}", fontsize=8)
        panel.tick_params(labelsize=8)
        panel.spines[["top", "right"]].set_visible(False)
    for panel in figure.axes[len(runs_by_task) :]:
        panel.set_visible(False)
    figure.axes[0].legend(fontsize=8, frameon=False)
    figure.savefig(PAGE.with_name(FIGURE), dpi=80)


def write(records):
    """Write the generated part of the page from ``{(task, seed): record}``."""
    runs = {task: [records[task, seed] for seed in SEEDS if (task, seed) in records] for task in TASKS}
    draw(runs)
    parts = [
        report.table(COLUMNS, [cells(task, runs[task]) for task in TASKS]),
        *[f"Measured on {machine}" for machine in sorted({record["machine"] for record in records.values()})],
        f"![Learning curves]({FIGURE})",
    ]
    report.write_between_markers(PAGE, "\n\n".join(parts))
