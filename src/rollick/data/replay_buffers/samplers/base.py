"""What a buffer asks of a sampler."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from rollick._core.keys import Key
from rollick.data.replay_buffers.storages.ring import State, Storage

Info = dict[Key, Tensor | tuple[Tensor, ...]]
"""What a buffer reports about a batch. Its ``"index"`` is a tuple where it has several parts."""


@dataclass(slots=True)
class Draw:
    """The slots of one batch, and the entries that the sampler adds to it."""

    slots: np.ndarray
    info: dict[Key, Tensor] = field(default_factory=dict)
    ends_pass: bool = False


class Sampler(ABC):
    """Chooses slots. It learns of writes from the storage's counters, so buffers can share a storage."""

    kind: ClassVar[str]
    """A sampler takes up a saved state only from one of its own kind."""
    _shown: ClassVar[tuple[str, ...]] = ()
    """The settings that it prints."""

    @abstractmethod
    def draw(self, storage: Storage, batch_size: int, generator: torch.Generator) -> Draw:
        """Choose a batch from a storage that is not empty."""

    def check(self, storage: Storage) -> None:
        """Raise if this sampler cannot serve ``storage``."""
        return

    def follow(self, storage: Storage) -> None:
        """Take account of what was written since the last call."""
        return

    def take_back(self, count: int) -> bool:
        """Undo the draw of the last ``count`` items if that is possible, and tell whether it was."""
        return False

    def state(self, storage: Storage) -> State:
        """Return what the stored items alone do not determine."""
        return {}

    def check_state(self, state: State, size: int) -> None:
        """Raise unless `restore` can take up ``state``, which comes from a file, for ``size`` items."""
        return

    def restore(self, state: State, storage: Storage) -> None:
        """Take up `state`, after ``storage`` was restored."""
        return

    def __repr__(self) -> str:
        settings = [f"{name}={value!r}" for name in self._shown if (value := getattr(self, name)) is not None]
        return f"{type(self).__name__}({', '.join(settings)})"


def fractions(count: int, generator: torch.Generator) -> np.ndarray:
    """Return uniform float64 numbers from 0 up to, but never at, 1."""
    drawn = torch.rand(count, generator=generator, dtype=torch.float64, device=generator.device)
    return on_host(drawn)


def on_host(tensor: Tensor) -> np.ndarray:
    """Return a tensor without a gradient as an array."""
    return tensor.numpy() if tensor.is_cpu else tensor.cpu().numpy()
