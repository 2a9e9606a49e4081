"""A run's progress for people to watch, on standard error or in a notebook."""

from __future__ import annotations

import datetime
import math
import sys
import time
from typing import TYPE_CHECKING

from rollick.training.callbacks import Callback, Status
from rollick.training.settings.messages import printable

if TYPE_CHECKING:
    from rich.progress import Progress

_SECONDS_BETWEEN_REDRAWS = 0.25
SECONDS_BETWEEN_LINES = 30.0


class ProgressDisplay(Callback):
    """A live bar on a terminal or in a notebook. Elsewhere, a line at each tenth of the run, and twice a minute."""

    def __init__(self, preset: str = "") -> None:
        self._remark = f", with the preset for {preset}" if preset else ", with no preset for this env"
        self._bar: Progress | None = None

    def on_start(self, status: Status) -> None:
        self._first, self._shown_at, self._shown_tenth = status, time.monotonic(), _tenth(status)
        _tell(
            f"Resuming {status.path} at {status.frames:,} frames"
            if status.frames
            else f"Training in {status.path}{self._remark}"
        )
        if is_watched():
            self._bar = live_bars()
            self._bar.add_task("starting", total=status.total_frames, completed=status.frames)
            self._bar.start()

    def on_batch(self, status: Status) -> None:
        tenth, pause = (
            _tenth(status),
            SECONDS_BETWEEN_LINES if self._bar is None else _SECONDS_BETWEEN_REDRAWS,
        )
        if tenth == self._shown_tenth and time.monotonic() - self._shown_at < pause:
            return
        self._shown_at, self._shown_tenth = time.monotonic(), tenth
        figures = _figures(self._first, status)
        if self._bar is None:
            _tell(f"{min(1, status.frames / status.total_frames):4.0%}  {figures}")
        else:
            self._bar.update(
                self._bar.task_ids[0], completed=status.frames, description=figures, refresh=True
            )
        if tenth == 10:
            self.on_end(status)
            _tell("Evaluating...")

    def on_end(self, status: Status) -> None:
        bar, self._bar = self._bar, None
        if bar is not None:
            bar.stop()


def number(value: float) -> str:
    """Return a return or a rate with three or more significant digits, and no exponent."""
    digits = 2 - math.floor(math.log10(abs(value))) if value and math.isfinite(value) else 1
    return f"{value:,.{min(max(digits, 1), 6)}f}"


def _tell(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def _tenth(status: Status) -> int:
    return min(10, 10 * status.frames // status.total_frames)


def _figures(first: Status, status: Status) -> str:
    rate = (status.frames - first.frames) / max(status.seconds - first.seconds, 1e-9)
    left = datetime.timedelta(seconds=min(round(max(0, status.total_frames - status.frames) / rate), 10**12))
    recent = "" if status.recent_return is None else f"  return {number(status.recent_return)}"
    return f"{status.frames:,} frames  {rate:,.0f}/s{recent}  {left} left"


def is_watched() -> bool:
    """Tell whether standard error is a terminal or a notebook, which can show live bars."""
    return sys.stderr.isatty() or "ipykernel" in sys.modules


def live_bars() -> Progress:
    """Return a display that has no bars yet, and has not started."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    columns = (BarColumn(bar_width=18), TaskProgressColumn(), TextColumn("{task.description}", markup=False))
    # No thread of its own: it would take turns with the training loop.
    return Progress(
        *columns, console=Console(stderr=True), auto_refresh=False, redirect_stdout=sys.stdout.isatty()
    )
