"""A run's learning curves: reports averaged into rows, for ``metrics.csv`` and the loggers.

Rows hold no wall-clock time, so a resumed run's file equals an unbroken run's byte for byte.
"""

from __future__ import annotations

import csv
import statistics
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollick._core.saving.files import atomic_file

if TYPE_CHECKING:
    from rollick.record import Logger
    from rollick.training.loops.base import Report

Row = dict[str, float]
"""One row of ``metrics.csv``: the value of each column that is not empty there."""
FIRST_COLUMNS = ("frames", "episodes", "episode_return", "episode_length")
RECENT_EPISODES = 20
_MOST_WAITING_REPORTS = 256


class Metrics:
    """The rows so far, and the sums that will make the next. Checkpoints hold both."""

    def __init__(self) -> None:
        self.columns = list(FIRST_COLUMNS)
        self.lines: list[str] = []
        self.recent_return: float | None = None
        """The mean return of the last few episodes, once one has ended."""
        self._episodes = 0
        self._sums: dict[str, tuple[float, int]] = {}
        self._latest: Row = {}
        self._recent_returns: deque[float] = deque(maxlen=RECENT_EPISODES)
        self._waiting: list[Report] = []  # read late and in order, so that the host seldom waits for a device

    def add(self, report: Report) -> None:
        """Count one batch towards the next row."""
        if returns := report.values.get("episode_return"):
            self._episodes += len(returns)
            self._recent_returns.extend(returns)
            self.recent_return = statistics.fmean(self._recent_returns)
        self._waiting.append(report)
        if len(self._waiting) >= _MOST_WAITING_REPORTS:
            self._read_reports()

    def latest(self) -> Row:
        """Return each metric's mean over the last batch that had it."""
        self._read_reports()
        return {"episodes": self._episodes, **self._latest}

    def end_row(self, frames: int, diagnostics: Row | None = None) -> Row:
        """Return the means since the last row, with any ``diagnostics`` that they lack, and keep them as a line."""
        self._read_reports()
        for name, value in (diagnostics or {}).items():
            if name not in self._sums:
                self._count(name, value, 1)
        means = {name: total / count for name, (total, count) in self._sums.items()}
        row = {"frames": frames, "episodes": self._episodes, **means}
        self._sums = {}
        if added := [name for name in row if name not in self.columns]:
            self.columns += added
            self.lines = [line + "," * len(added) for line in self.lines]
        self.lines.append(",".join(_cell(row.get(name)) for name in self.columns))
        return row

    def has_row_at(self, frames: int) -> bool:
        """Tell whether the last row ends at ``frames``."""
        return bool(self.lines) and self.lines[-1].startswith(f"{frames},")

    def state_dict(self) -> dict[str, Any]:
        """Return all that has been counted."""
        self._read_reports()
        return {
            "columns": self.columns,
            "lines": "\n".join(self.lines),
            "episodes": self._episodes,
            "sums": self._sums,
            "latest": self._latest,
            "recent_returns": list(self._recent_returns),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on counting from ``state``."""
        self.columns, self.lines = list(state["columns"]), state["lines"].splitlines()
        self._episodes, self._sums, self._latest = (
            state["episodes"],
            dict(state["sums"]),
            dict(state["latest"]),
        )
        self._recent_returns = deque(state["recent_returns"], maxlen=RECENT_EPISODES)
        self.recent_return = statistics.fmean(self._recent_returns) if self._recent_returns else None

    def _read_reports(self) -> None:
        for report in self._waiting:
            for name, mean in report.means().items():
                self._count(name, mean, 1)
            for name, values in report.values.items():
                if values:
                    self._count(name, float(sum(values)), len(values))
        self._waiting.clear()

    def _count(self, name: str, total: float, count: int) -> None:
        earlier_total, earlier_count = self._sums.get(name, (0.0, 0))
        self._sums[name] = (earlier_total + total, earlier_count + count)
        self._latest[name] = total / count


class MetricsFile:
    """Keeps ``metrics.csv`` equal to ``metrics``. Opening it drops the rows that came after a checkpoint."""

    def __init__(self, path: Path, metrics: Metrics) -> None:
        self._path, self._metrics = path, metrics
        self._written = (0, 0)  # the file's columns and rows
        self._rewrite()

    def append(self, row: Row) -> None:
        """Write the newest row."""
        try:
            if self._written != (len(self._metrics.columns), len(self._metrics.lines) - 1):
                self._rewrite()
                return
            with self._path.open("a", encoding="utf-8", newline="") as file:
                file.write(self._metrics.lines[-1] + "\n")
            self._written = len(self._metrics.columns), len(self._metrics.lines)
        except PermissionError:
            pass  # Windows locks a file that a spreadsheet has open. The next row writes all that is missing.

    def close(self) -> None:
        """Nothing is held open."""

    def _rewrite(self) -> None:
        with atomic_file(self._path) as path, path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, lineterminator="\n").writerow(self._metrics.columns)
            file.writelines(line + "\n" for line in self._metrics.lines)
        self._written = len(self._metrics.columns), len(self._metrics.lines)


class LoggedRows:
    """Gives each row to a logger, with its frames as the step."""

    def __init__(self, logger: Logger) -> None:
        self.logger = logger

    def append(self, row: Row) -> None:
        """Write one row."""
        self.logger.log_metrics({name: row[name] for name in row if name != "frames"}, int(row["frames"]))

    def close(self) -> None:
        """Finish the logger's record."""
        self.logger.close()


def _cell(value: float | None) -> str:
    if value is None:
        return ""
    return str(value) if isinstance(value, int) else f"{value:.8g}"
