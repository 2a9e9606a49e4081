"""Windows of consecutive steps, drawn by priority."""

from typing import Any

import numpy as np
import torch

from rollick.data.replay_buffers.samplers.base import Draw, fractions
from rollick.data.replay_buffers.samplers.prioritized import PrioritizedSampler, _Tree
from rollick.data.replay_buffers.samplers.slices import SliceSampler
from rollick.data.replay_buffers.storages.ring import Storage

_STEPS_AT_ONCE = 2**16


class PrioritizedSliceSampler(SliceSampler, PrioritizedSampler):
    """Draws slices of consecutive steps, each in proportion to its first step's ``(priority + eps) ** alpha``.

    All the steps of a slice have that first step's ``"priority_weight"``. A slice starts only where its
    episode leaves room for it. With ``strict_length=False`` it may start anywhere, and stops early if its
    episode does.

    Args:
        max_capacity: The ``max_size`` of the buffer's storage, or more.
        alpha: How much priorities matter. With 0, all items are equally likely.
        beta: How fully ``"priority_weight"`` corrects for the unequal probabilities, from 0 (not at all) to
            1.
        eps: A small number added to each priority, so that every item can be drawn.
        dtype: The dtype of ``"priority_weight"``.
        reduction: How an item that is given several priorities, such as one for each agent, gets a single
            one: ``"max"``, ``"min"``, ``"mean"`` or ``"median"``.
        **options: The arguments of `SliceSampler`, among them either ``num_slices`` or ``slice_len``.
    """

    kind = PrioritizedSampler.kind
    _shown = PrioritizedSampler._shown + SliceSampler._shown

    def __init__(
        self,
        max_capacity: int,
        alpha: float,
        beta: float,
        eps: float = 1e-8,
        dtype: torch.dtype = torch.float32,
        reduction: str = "max",
        **options: Any,
    ) -> None:
        SliceSampler.__init__(self, **options)
        PrioritizedSampler.__init__(self, max_capacity, alpha, beta, eps, dtype, reduction)
        self._starts = _Tree(1)  # the masses again, but 0 where no slice can start
        self._room = np.zeros(0, np.int64)  # the length of a slice that starts in each slot
        self._measured_for: tuple[int, ...] = ()
        self._measured_to = self._least = 0

    def follow(self, storage: Storage) -> None:
        PrioritizedSampler.follow(self, storage)

    def update(self, slots: np.ndarray, priorities: np.ndarray) -> None:
        super().update(slots, priorities)
        self._copy_masses(slots)

    def reset(self, slots: np.ndarray) -> None:
        super().reset(slots)
        self._copy_masses(slots)

    def draw(self, storage: Storage, batch_size: int, generator: torch.Generator) -> Draw:
        count, length = self._divide(batch_size)
        self.follow(storage)
        self._measure(storage, length)
        if self._starts.total <= 0:
            raise RuntimeError(
                f"No stored episode is long enough for a slice of length {length}, or every such slice has the "
                "priority 0. Use shorter slices or strict_length=False, and an eps above 0."
            )
        firsts = self._starts.find(fractions(count, generator))
        lengths = self._room[firsts]
        draw = self._slices(storage, firsts, lengths)
        draw.info["priority_weight"] = self._weights(self._starts, firsts.repeat(lengths))
        return draw

    def _copy_masses(self, slots: np.ndarray) -> None:
        if len(self._room) == self._tree.size:  # or else the next draw copies them all
            self._starts.set(slots, self._tree.masses[slots] * (self._room[slots] >= self._least))

    def _measure(self, storage: Storage, length: int) -> None:
        """Bring `_room` up to date, for the new steps and those before them whose slices they lengthen."""
        lanes, size = storage.lanes, self._tree.size
        wanted = (storage.era, storage.edits, size, length, self.strict_length)
        if wanted != self._measured_for:
            self._starts, self._room = _Tree(size), np.zeros(size, np.int64)
            self._measured_for, self._measured_to, self._least = (
                wanted,
                0,
                length if self.strict_length else 1,
            )
        if self._measured_to == storage.written:
            return
        reach, part = (length - 1) * lanes, max(_STEPS_AT_ONCE // lanes, 1) * lanes
        for start in range(max(self._measured_to - reach, storage.oldest), storage.written, part):
            stop = min(start + part + reach, storage.written)
            is_last = np.concatenate([self._begins(storage, start, stop), np.ones((1, lanes), bool)])
            steps = np.arange(len(is_last))[:, None]
            lasts = np.minimum.accumulate(np.where(is_last, steps, len(steps))[::-1])[::-1]
            slots = np.arange(start, min(start + part, stop)) % storage.capacity
            self._room[slots] = np.minimum(lasts - steps + 1, length).reshape(-1)[: len(slots)]
            self._copy_masses(slots)
        self._measured_to = storage.written
