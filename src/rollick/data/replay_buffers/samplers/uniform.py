"""Samplers that favour no item."""

import numpy as np
import torch

from rollick.data.replay_buffers.samplers.base import Draw, Sampler, on_host
from rollick.data.replay_buffers.storages.ring import State, Storage

_FEW_SLOTS = 2**13


class RandomSampler(Sampler):
    """Draws each item with the same probability, with replacement."""

    kind = "random"

    def draw(self, storage: Storage, batch_size: int, generator: torch.Generator) -> Draw:
        slots = torch.randint(len(storage), (batch_size,), generator=generator, device=generator.device)
        return Draw(on_host(slots))


class SamplerWithoutReplacement(Sampler):
    """Draws in passes, each of which yields every item once, like the epochs of PPO.

    Iterating over the buffer stops after a pass. A write that changes the number of items starts a new pass.

    Args:
        drop_last: Leave out the last batch of a pass if it would be short.
        shuffle: Take the items in a new random order in each pass. With False, they come in the order of
            their indices.
    """

    kind = "without replacement"
    _shown = ("drop_last", "shuffle")

    def __init__(self, drop_last: bool = False, shuffle: bool = True) -> None:
        self.drop_last, self.shuffle = drop_last, shuffle
        self._size = 0
        self._order = np.arange(0)  # of this pass, as far as it is decided
        self._decided: set[int] = set()  # the same slots, while they are few
        self._position = 0
        self._era = -1

    def __setstate__(self, state: State) -> None:
        # Release 0.1 decided a whole pass at once, so its pickles lack these two.
        vars(self).update({"_size": len(state["_order"]), "_decided": set()} | state)

    def draw(self, storage: Storage, batch_size: int, generator: torch.Generator) -> Draw:
        size, least = len(storage), batch_size if self.drop_last else 1
        if size < least:
            raise ValueError(
                f"The batch size ({batch_size}) is greater than the {size} stored items, so drop_last=True "
                "leaves no batch. Write more items first, or set drop_last=False."
            )
        is_cut_short = storage.era == self._era and size != self._size
        if storage.era != self._era or size != self._size or size - self._position < least:
            self._size, self._order, self._decided = size, np.arange(0), set()
            self._position, self._era = 0, storage.era
        stop = min(self._position + batch_size, size)
        if stop > len(self._order):
            # While the buffer fills, each write ends a pass, so shuffling all the slots would be wasted.
            is_brief = (is_cut_short or len(self._order) > 0) and size > _FEW_SLOTS and stop * 32 < size
            self._decide(stop if is_brief else size, generator)
        slots = self._order[self._position : stop].copy()
        self._position = stop
        return Draw(slots, ends_pass=size - stop < least)

    def take_back(self, count: int) -> bool:
        self._position = max(self._position - count, 0)
        return True

    def state(self, storage: Storage) -> State:
        if storage.era != self._era:
            return {"order": torch.arange(0), "position": 0}
        return {"order": torch.from_numpy(self._order), "position": self._position, "size": self._size}

    def check_state(self, state: State, size: int) -> None:
        order = state["order"].numpy()
        whole = state.get("size", len(order))
        is_valid = (
            type(whole) is type(state["position"]) is int and order.dtype == np.int64 and order.ndim == 1
        )
        is_valid = is_valid and whole <= size and ((order >= 0) & (order < whole)).all()
        if not is_valid or (
            len(order) and not (0 <= state["position"] <= len(order) and np.bincount(order).max() == 1)
        ):
            raise ValueError("its sampler's pass does not fit its items")

    def restore(self, state: State, storage: Storage) -> None:
        self._order = state["order"].numpy().copy()
        self._size, self._position = state.get("size", len(self._order)), state["position"]
        self._era = storage.era if len(self._order) else -1
        self._decided = set(self._order.tolist()) if len(self._order) < self._size else set()

    def _decide(self, count: int, generator: torch.Generator) -> None:
        """Lengthen the order to ``count`` slots."""
        size, order, decided = self._size, self._order, self._decided
        if not self.shuffle:
            self._order = np.arange(count)
        elif count == size:
            rest = on_host(torch.randperm(size, generator=generator, device=generator.device))
            self._order = np.concatenate([order, rest[~np.isin(rest, order)]]) if len(order) else rest
            self._decided = set()
        else:
            added: list[int] = []
            while len(decided) < count:
                drawn = torch.randint(
                    size, (count - len(decided),), generator=generator, device=generator.device
                )
                fresh = [slot for slot in dict.fromkeys(drawn.tolist()) if slot not in decided]
                decided.update(fresh)
                added += fresh
            self._order = np.concatenate([order, added])
