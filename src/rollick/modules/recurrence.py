"""The switch between stepping a recurrent module and running it over whole sequences."""

import threading
from contextlib import ContextDecorator
from typing import Any


class _Mode(threading.local):
    def __init__(self) -> None:
        self.sequences: bool | None = None  # torch.compile fails if the first write is to a class's default


_MODE = _Mode()


def recurrent_mode() -> bool | None:
    """Return what `set_recurrent_mode` has set, or None outside it."""
    return _MODE.sequences


class set_recurrent_mode(ContextDecorator):
    """A context manager and decorator that tells recurrent modules whether they get sequences or single steps.

    It applies to the present thread. The built-in losses run their networks on sequences, whatever is set here.

    Args:
        mode: True or ``"recurrent"`` for whole sequences, False or ``"sequential"`` for single steps, or None
            for each module's ``default_recurrent_mode``.
    """

    def __init__(self, mode: bool | str | None = True) -> None:
        if mode not in (True, False, None, "recurrent", "sequential"):
            raise ValueError(f"The mode is True ('recurrent'), False ('sequential') or None, not {mode!r}.")
        self.mode = None if mode is None else mode in (True, "recurrent")
        self._earlier: list[bool | None] = []

    def __enter__(self) -> None:
        self._earlier.append(_MODE.sequences)
        _MODE.sequences = self.mode

    def __exit__(self, *error: Any) -> None:
        _MODE.sequences = self._earlier.pop()
