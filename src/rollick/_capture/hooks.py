"""How the library's own code tells a recording about the Python that it depends on."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from rollick._core.compat.dispatch import unseen

if TYPE_CHECKING:
    from rollick._capture.record import Recorder


class _Current(threading.local):
    recorder: "Recorder | None" = None


current = _Current()


def is_recording() -> bool:
    """Tell whether `capture` is recording this thread's operations."""
    return (
        not torch.compiler.is_compiling() and current.recorder is not None and current.recorder.is_listening
    )


def call_in_python(method: Callable[[], object], owner: object) -> None:
    """Call ``method`` now, and again at this point of every replay.

    It may change ``owner``'s attributes, and any tensor that outlives the captured function.
    """
    if current.recorder is None or not is_recording():
        method()
        return
    current.recorder.begin_python_call(method, owner)
    method()
    current.recorder.end_python_call()


def live_numbers(read: Callable[[], Sequence[float]]) -> Tensor:
    """Return ``read()`` as a float64 tensor, which every replay reads afresh. Pass a bound method."""
    if current.recorder is None or not is_recording():
        return torch.tensor(read(), dtype=torch.float64)
    return current.recorder.live_numbers(read)


def guard(table: dict[Any, Any], *keys: Any) -> None:
    """Say that a recording freezes these entries, or with no keys all: a change then gives a new recording."""
    if current.recorder is not None and is_recording():
        current.recorder.recording.guarded.append((table, keys))


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """Keep the block out of the recording, and never undo it. For state that is set up on first use."""
    with unseen() if is_recording() else contextlib.nullcontext():
        yield
