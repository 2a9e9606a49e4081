"""Where a replay buffer puts new items."""

from collections.abc import Sized

import numpy as np

from rollick.data.replay_buffers.storages.ring import Storage


class RoundRobinWriter:
    """Writes to each slot in turn, so that a new item replaces the oldest. Every buffer does this by default.

    The position of the next write belongs to the storage, and is saved with it.

    Args:
        compilable: Accepted for TorchRL's sake, and changes nothing.
    """

    _shows_index = False

    def __init__(self, compilable: bool = False) -> None:
        return

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def _write(self, storage: Storage, items: Sized) -> np.ndarray:
        return storage.append(items)


class TensorDictRoundRobinWriter(RoundRobinWriter):
    """A `RoundRobinWriter` whose TensorDicts come back with their ``"index"``, even from a plain `ReplayBuffer`."""

    _shows_index = True


def checked_writer(writer: object) -> RoundRobinWriter:
    """Return the writer that a buffer's argument stands for."""
    writer = writer() if callable(writer) else writer
    # A subclass's own add and extend would never be called.
    if not isinstance(writer, RoundRobinWriter) or hasattr(writer, "add") or hasattr(writer, "extend"):
        raise TypeError(
            f"writer must be a RoundRobinWriter or a TensorDictRoundRobinWriter, not {writer!r}. "
            "To choose a slot yourself, assign to buffer[index]."
        )
    return writer
