"""Small helpers that programs written for TorchRL import: a timer, a log, a device and late compilation."""

from __future__ import annotations

import functools
import logging
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, Self

import torch

from rollick._core.checks import whole_number
from rollick._core.compat.torchrl_names import attributes_of

__all__ = ["compile_with_warmup", "get_available_device", "logger", "timeit"]

logger = logging.getLogger("rollick.program")
"""A log for your program, which prints from the level INFO up. rollick itself writes nothing to it."""
_handler = logging.StreamHandler(sys.stdout)
_handler.setFormatter(logging.Formatter("%(asctime)s [%(levelname)s] %(message)s"))
logger.addHandler(_handler)
logger.setLevel(logging.INFO)
logger.propagate = False


class timeit:
    """A timer for a ``with`` block or a decorated function, which keeps one total for each name.

    The totals belong to the class, so `todict` and `print` report every timer in this process.

    Args:
        name: The total to add to.
        sync: Whether to wait for the accelerator to finish its work before each reading of the clock.
    """

    _seconds: defaultdict[str, float] = defaultdict(float)
    _calls: Counter[str] = Counter()
    _marks: dict[str, timeit] = {}
    _chances_to_print = 0

    def __init__(self, name: str, *, sync: bool = False) -> None:
        self.name, self.sync = name, sync

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        timeit._seconds[self.name] += self.elapsed()
        timeit._calls[self.name] += 1

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def timed(*args: Any, **kwargs: Any) -> Any:
            with timeit(self.name, sync=self.sync):
                return function(*args, **kwargs)

        return timed

    def start(self) -> Self:
        """Start the clock that `elapsed` reads, and return this timer. That alone adds nothing to the total."""
        self._start = self._now()
        return self

    def elapsed(self) -> float:
        """Return the seconds since the start."""
        return self._now() - self._start

    @staticmethod
    def mark_start(name: str) -> None:
        """Start timing under ``name``, until `mark_end` is called with the same name."""
        timeit._marks[name] = timeit(name).start()

    @staticmethod
    def mark_end(name: str) -> None:
        """Add the time since `mark_start` to the total of ``name``."""
        timeit._marks.pop(name).__exit__()

    @staticmethod
    def todict(percall: bool = True, prefix: str | None = None) -> dict[str, float]:
        """Return the seconds that have been counted under each name.

        Args:
            percall: Whether to give the mean for one call, rather than the total.
            prefix: If given, each key is ``prefix/name``.
        """
        return {
            f"{prefix}/{name}" if prefix else name: seconds / max(timeit._calls[name], 1)
            if percall
            else seconds
            for name, seconds in timeit._seconds.items()
        }

    @staticmethod
    def print(prefix: str | None = None) -> str:
        """Write each name's mean and total to `logger`, on a line that starts with ``prefix``. Return the text."""
        lines = [
            f"{prefix or ''}{name}: {1000 * mean:.4f} ms a call, {timeit._seconds[name]:.4f} s in all"
            for name, mean in sorted(timeit.todict().items())
        ]
        for line in lines:
            logger.info(line)
        return "\n".join(lines)

    @staticmethod
    def printevery(
        num_prints: int, total_count: int, *, prefix: str | None = None, erase: bool = False
    ) -> None:
        """Call `print` at regular intervals. Call this once in each turn of a loop.

        Args:
            num_prints: About how many times to print over the whole loop.
            total_count: How many turns the loop has.
            prefix: The text that starts each line.
            erase: Whether to set the totals to zero after each print.
        """
        if timeit._chances_to_print % max(1, total_count // num_prints) == 0:
            timeit.print(prefix)
            if erase:
                timeit.erase()
        timeit._chances_to_print += 1

    @staticmethod
    def erase() -> None:
        """Set every total to zero."""
        timeit._seconds.update(dict.fromkeys(timeit._seconds, 0.0))
        timeit._calls.clear()

    reset = erase

    def _now(self) -> float:
        if self.sync and torch.accelerator.is_available():
            torch.accelerator.synchronize()
        return time.perf_counter()


def get_available_device(return_str: bool = False) -> torch.device | str:
    """Return the first accelerator, or the CPU if there is none. With ``return_str``, return just its name."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    name = "cpu" if accelerator is None else f"{accelerator.type}:0"
    return name if return_str else torch.device(name)


def compile_with_warmup(model: Callable[..., Any] | None = None, *, warmup: int = 1, **kwargs: Any) -> Any:
    """Return a function that calls ``model`` as it is at first, and through ``torch.compile`` after that.

    The first calls give lazy layers and optimisers the time to make their tensors.

    Args:
        model: A module or a function. If it is left out, this returns a decorator.
        warmup: How many calls run before the model is compiled.
        **kwargs: Keywords for ``torch.compile``, such as ``mode``.
    """
    plain_calls = whole_number("warmup", warmup, 0)
    if model is None:
        return functools.partial(compile_with_warmup, warmup=warmup, **kwargs)
    compiled = torch.compile(model, **kwargs)

    @functools.wraps(model, updated=())
    def run(*args: Any, **keywords: Any) -> Any:
        nonlocal plain_calls
        plain_calls -= 1
        return (model if plain_calls >= 0 else compiled)(*args, **keywords)

    return run


__getattr__ = attributes_of(__name__)
