"""Signals that would end the process, put off until the run is at a point from which it can be resumed."""

import contextlib
import signal
import threading
import time
import warnings
from collections.abc import Iterator

from rollick._core.workers.pool import STOP_SIGNALS

_SECONDS_OF_ECHO = 1.0  # tools such as `timeout` send a signal twice, to the process and to its group
_SECONDS_OF_SILENCE = 3.0


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run."""

    def __init__(self, signal_number: int, message: str) -> None:
        super().__init__(message)
        self.signal_number = signal_number


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yield a list that gains the first signal to arrive. A second one interrupts at once."""
    received: list[int] = []
    first_at = 0.0
    notice = threading.Timer(
        _SECONDS_OF_SILENCE,
        warnings.warn,
        [
            "The run stops once this batch is done and saved. A second signal stops it at once, with no checkpoint."
        ],
    )

    def note(number: int, frame: object) -> None:
        nonlocal first_at
        if not received:
            first_at = time.monotonic()
            received.append(number)
            notice.start()
        elif number == signal.SIGINT or time.monotonic() - first_at > _SECONDS_OF_ECHO:
            raise Interrupted(number, "Stopped at once, with no new checkpoint.")

    earlier = {number: signal.signal(number, note) for number in _deferrable()}
    try:
        yield received
    finally:
        notice.cancel()
        for number, handler in earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _deferrable() -> list[int]:
    if threading.current_thread() is not threading.main_thread():
        return []
    # Of the rarer ones, those that the program handles or ignores, as under nohup, are left to it.
    usual = (signal.SIGINT, signal.SIGTERM)
    return [
        number for number in STOP_SIGNALS if number in usual or signal.getsignal(number) is signal.SIG_DFL
    ]
