"""Windows of consecutive steps, one from each episode in turn."""

from typing import Any

import numpy as np
import torch

from rollick.data.replay_buffers.samplers.base import Draw, on_host
from rollick.data.replay_buffers.samplers.slices import SliceSampler
from rollick.data.replay_buffers.storages.ring import State, Storage


class SliceSamplerWithoutReplacement(SliceSampler):
    """Draws slices of consecutive steps in passes. Each pass takes one slice from every episode.

    Iterating over the buffer stops after a pass. Any write starts a new pass.

    Args:
        drop_last: Leave out the last batch of a pass if it would have too few slices.
        shuffle: Take the episodes in a random order. With False, the oldest comes first.
        **options: The arguments of `SliceSampler`, among them either ``num_slices`` or ``slice_len``.
    """

    kind = "slices without replacement"
    _shown = (*SliceSampler._shown, "drop_last", "shuffle")

    def __init__(self, *, drop_last: bool = False, shuffle: bool = True, **options: Any) -> None:
        super().__init__(**options)
        self.drop_last, self.shuffle = drop_last, shuffle
        self._pass = np.zeros((2, 0), np.int64)  # each episode's first position and length, in their order
        self._position = self._length = 0
        self._contents: tuple[int, ...] = ()

    def draw(self, storage: Storage, batch_size: int, generator: torch.Generator) -> Draw:
        count, length = self._divide(batch_size)
        least = count if self.drop_last else 1
        is_stale = self._contents != _contents_of(storage) or self._length != length
        if is_stale or self._pass.shape[1] - self._position < least:
            episodes = self._indexed(storage).every(length if self.strict_length else 1, storage.oldest)
            if episodes.shape[1] < least:
                raise ValueError(
                    f"A batch has {count} slices, and only {episodes.shape[1]} episodes can give one, so "
                    "drop_last=True leaves no batch. Write more episodes first, or set drop_last=False."
                )
            if self.shuffle:
                order = torch.randperm(episodes.shape[1], generator=generator, device=generator.device)
                episodes = episodes[:, on_host(order)]
            self._pass, self._position, self._length, self._contents = (
                episodes,
                0,
                length,
                _contents_of(storage),
            )
        firsts, stored = self._pass[:, self._position : self._position + count]
        self._position += len(firsts)
        draw = self._windows(storage, firsts, stored, length, generator)
        draw.ends_pass = self._pass.shape[1] - self._position < least
        return draw

    def take_back(self, count: int) -> bool:
        latest_first = np.minimum(self._pass[1, : self._position], self._length)[::-1]
        self._position -= int(latest_first.cumsum().searchsorted(count, "right"))
        return True

    def state(self, storage: Storage) -> State:
        is_current = self._contents == _contents_of(storage)
        episodes = self._pass if is_current else self._pass[:, :0]
        return {
            "episodes": torch.from_numpy(episodes.copy()),
            "position": self._position if is_current else 0,
            "length": self._length,
        }

    def check_state(self, state: State, size: int) -> None:
        episodes = state["episodes"].numpy()
        is_valid = type(state["position"]) is type(state["length"]) is int and episodes.dtype == np.int64
        is_valid = is_valid and episodes.ndim == 2 and len(episodes) == 2
        if not is_valid or not 0 <= state["position"] <= episodes.shape[1] <= size or (episodes < 0).any():
            raise ValueError("its sampler's pass does not fit its items")

    def restore(self, state: State, storage: Storage) -> None:
        self._pass = state["episodes"].numpy().copy()
        self._position, self._length = state["position"], state["length"]
        firsts, stored = self._pass
        # A damaged pass must not reach slots that were never written.
        fits = (
            (stored > 0)
            & (firsts >= storage.oldest)
            & (stored <= -((firsts - storage.written) // storage.lanes))
        )
        self._contents = _contents_of(storage) if fits.all() else ()


def _contents_of(storage: Storage) -> tuple[int, ...]:
    return storage.era, storage.edits, storage.written
