"""The progress of many runs at once, on standard error or in a notebook."""

from __future__ import annotations

import contextlib
import sys
import time
from typing import TYPE_CHECKING

from rollick.training.experiments.news import Progress
from rollick.training.progress import SECONDS_BETWEEN_LINES, is_watched, live_bars, number
from rollick.training.settings.messages import printable

if TYPE_CHECKING:
    import rich.progress


class Display:
    """A line for each run that ends. Those that go on have live bars, or with no terminal a line twice a minute."""

    def __init__(self, is_shown: bool) -> None:
        self._is_shown = is_shown
        self._bars: rich.progress.Progress | None = None
        self._rows: dict[str, rich.progress.TaskID] = {}
        self._running: dict[str, Progress | None] = {}
        self._done = self._total = 0
        self._shown_at = time.monotonic()

    def begin(self, heading: str, done: int, total: int) -> None:
        """Start to show ``total`` runs, of which ``done`` have ended before."""
        self.close()
        self._done, self._total = done, total
        self.line(heading)
        if self._is_shown and is_watched():
            self._bars = live_bars()
            self._bars.start()

    def update(self, name: str, progress: Progress | None) -> None:
        """Note how far a run has come, or with None that it has been started."""
        self._running[name] = progress

    def end(self, name: str, result: str) -> None:
        """Say how a run has ended."""
        self._running.pop(name, None)
        self._done += 1
        self.line(f"[{self._done}/{self._total}] {name}: {result}")

    def line(self, text: str) -> None:
        """Print a line that stays."""
        if self._is_shown:
            self._shown_at = time.monotonic()
            with contextlib.suppress(OSError):  # the runs go on, or save, if the terminal has closed
                print(printable(text), file=sys.stderr, flush=True)

    def refresh(self) -> None:
        """Show the latest progress, if that is due."""
        shares = {
            name: min(1, at.frames / at.total_frames) if at else 0.0 for name, at in self._running.items()
        }
        if self._bars is None:
            if shares and time.monotonic() - self._shown_at > SECONDS_BETWEEN_LINES:
                self.line("Running: " + ", ".join(f"{name} {share:.0%}" for name, share in shares.items()))
            return
        width = max(map(len, shares), default=0)
        whole = (self._done + sum(shares.values())) / self._total
        rows = {"": (whole, f"{self._done} of {self._total} done")}
        for name, at in self._running.items():
            rows[name] = (shares[name], f"{name:<{width}}  {_figures(at)}")
        for name in self._rows.keys() - rows.keys():
            self._bars.remove_task(self._rows.pop(name))
        with contextlib.suppress(OSError):
            for name, (share, text) in rows.items():
                if name not in self._rows:
                    self._rows[name] = self._bars.add_task(text, total=1)
                self._bars.update(self._rows[name], completed=share, description=text)
            self._bars.refresh()

    def close(self) -> None:
        """Take the bars away."""
        bars, self._bars, self._rows = self._bars, None, {}
        if bars is not None:
            bars.live.transient = True
            with contextlib.suppress(OSError):
                bars.stop()


def _figures(progress: Progress | None) -> str:
    if progress is None:
        return "starting"
    if progress.frames >= progress.total_frames:
        return "evaluating"
    recent = "" if progress.recent_return is None else f"  return {number(progress.recent_return)}"
    return f"{progress.frames:,} frames{recent}"
