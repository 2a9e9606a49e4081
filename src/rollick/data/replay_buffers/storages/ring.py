"""What all storages share: a ring of slots, and the ways to address them."""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import suppress
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from rollick._core.checks import whole_number
from rollick._core.compat.tensordict import Values
from rollick._core.keys import Key

State = dict[str, Any]


def damaged_buffer(reason: str) -> ValueError:
    """Return the error for a saved buffer that contradicts itself."""
    return ValueError(f"The saved buffer is damaged: {reason}. Use another copy, or an earlier save.")


def index_array(index: Any) -> np.ndarray:
    """Return an index as an int64 array."""
    array = index.numpy(force=True) if isinstance(index, Tensor) else np.asarray(index)
    if array.dtype.kind not in "iu" and array.size:
        raise IndexError(f"An index holds whole numbers, not {array.dtype}.")
    return array.astype(np.int64, copy=False)


def _whole(write: Callable[..., None], *arguments: object) -> None:
    """Run ``write``, which can be repeated, to its end. Ctrl-C would otherwise leave items that mix two writes."""
    try:
        write(*arguments)
    except BaseException as error:
        while True:
            with suppress(KeyboardInterrupt):
                write(*arguments)
                break
        raise error


class Storage[Prepared: Sized](ABC):
    """A ring of slots. The item that was written at position ``p`` lies in slot ``p % capacity``.

    With ``ndim > 1`` each step holds one item for each of ``lanes`` envs, in neighbouring slots.
    ``Prepared`` is the type of a batch of items that has been converted for writing.
    """

    kind: ClassVar[str]
    """Storages of one kind can open each other's dumps."""

    def __init__(self, max_size: int, ndim: int, device: torch.device | None) -> None:
        self.max_size = self.capacity = whole_number("max_size", max_size)
        self.ndim = whole_number("ndim", ndim)
        self.device = device
        self.lane_shape: tuple[int, ...] = ()
        self.lanes = 1
        self.written = 0
        self.era = 0
        """How often the ring has started afresh. This and the next tell samplers to do the same."""
        self.edits = 0
        """How often stored items were replaced in place."""

    def __len__(self) -> int:
        return min(self.written, self.capacity)

    def __getitem__(self, index: Any) -> Any:
        return self.read(self.slots_of(index))

    def __repr__(self) -> str:
        return f"{type(self).__name__}(len={len(self)}, max_size={self.max_size})"

    def get(self, index: Any) -> Any:
        """Return a copy of the items at ``index``."""
        return self[index]

    def set(self, index: Any, data: Any) -> None:
        """Replace the items at ``index`` with ``data``, or append them if ``index`` names the next free slots."""
        if self.ndim == 1 and not isinstance(index, (slice, type(...))):
            wanted = torch.as_tensor(index).numpy(force=True)
            free = np.arange(self.written, min(self.written + wanted.size, self.capacity))
            if wanted.dtype != bool and np.array_equal(wanted.reshape(-1), free):
                items = self.prepare(data, wanted.ndim == 0)
                self._check_count(items, wanted.size)
                self.append(items)
                return
        self.overwrite(self.slots_of(index), data)

    @property
    def shape(self) -> torch.Size:
        """The filled steps, and then the envs if ``ndim > 1``."""
        return torch.Size(self._shape)

    @property
    def _shape(self) -> tuple[int, ...]:
        return (len(self) // self.lanes, *self.lane_shape)

    @property
    def oldest(self) -> int:
        """The position of the oldest item that is still there."""
        return max(self.written - self.capacity, 0)

    def empty(self) -> None:
        """Forget every item."""
        self.written = 0
        self.era += 1

    def append(self, items: Prepared) -> np.ndarray:
        """Write prepared ``items`` at the cursor, and return their slots."""
        count = self._admit(items)
        cursor = self.written % self.capacity
        if count:
            _whole(self._write_from, self.written, items, count)
        slots = np.arange(cursor, cursor + count)
        if cursor + count > self.capacity:
            slots[self.capacity - cursor :] %= self.capacity
        return slots

    def _write_from(self, position: int, items: Prepared, count: int) -> None:
        start = position % self.capacity
        if start + count <= self.capacity:
            self._write(start, items)
        else:
            dropped = max(count - self.capacity, 0)
            start = (position + dropped) % self.capacity
            wrap = min(dropped + self.capacity - start, count)
            self._write(start, self._part(items, dropped, wrap))
            self._write(0, self._part(items, wrap, count))
        self.written = position + count

    def overwrite(self, slots: np.ndarray, data: Any) -> None:
        """Replace the items in filled ``slots``."""
        items = self._prepare_for(data, slots.shape)
        self._check_count(items, slots.size)
        self._admit_replacements(items)
        self.edits += 1
        _whole(self._scatter, slots.reshape(-1), items)

    def slots_of(self, index: Any) -> np.ndarray:
        """Return the filled slots that ``index`` selects, as in a tensor of shape ``[*envs, steps]``."""
        size = len(self)
        parts = index if isinstance(index, tuple) else (index,)
        parts = tuple(part.numpy(force=True) if isinstance(part, Tensor) else part for part in parts)
        if self.ndim == 1 and len(parts) == 1:  # the usual cases take no time in proportion to the size
            if isinstance(parts[0], slice):
                return np.arange(*parts[0].indices(size))
            if np.asarray(parts[0]).dtype.kind in "iu":
                slots = index_array(parts[0])
                self._check_range(slots, -size, size)
                return np.where(slots < 0, slots + size, slots)
        return np.asarray(np.arange(size).reshape(self.shape).swapaxes(0, -1)[parts])

    def index_of(self, slots: np.ndarray) -> tuple[Tensor, ...]:
        """Return the step of each slot, and then its env if ``ndim > 1``."""
        if self.ndim == 1:
            return (torch.from_numpy(slots),)
        return tuple(map(torch.from_numpy, np.unravel_index(slots, self._shape)))

    def stacked_index_of(self, slots: np.ndarray) -> Tensor:
        """Return `index_of` as one tensor, with the parts along a last dimension if ``ndim > 1``."""
        if self.ndim == 1:
            return torch.from_numpy(slots)
        index = np.empty((*slots.shape, self.ndim), np.int64)
        for dim, part in enumerate(np.unravel_index(slots, self._shape)):
            index[..., dim] = part
        return torch.from_numpy(index)

    def slots_at(self, index: Any) -> np.ndarray:
        """Return, flat, the slots that an index from `index_of` names, be it a tuple or stacked."""
        if self.ndim == 1:
            slots = index_array(index[0] if isinstance(index, tuple) and len(index) == 1 else index).reshape(
                -1
            )
            self._check_range(slots, 0, len(self))
            return slots
        if isinstance(index, tuple) and len(index) == self.ndim:
            parts = [index_array(part).reshape(-1) for part in index]
        elif (stacked := index_array(index)).shape[-1:] == (self.ndim,):
            parts = list(stacked.reshape(-1, self.ndim).T)
        else:
            raise IndexError(
                f"With ndim={self.ndim}, an index ends in a dimension of that size: (step, env)."
            )
        for part, size in zip(parts, self._shape, strict=False):
            self._check_range(part, 0, size)
        return np.ravel_multi_index(parts, self._shape)

    def ring_state(self) -> State:
        """Return everything but the items."""
        state = {"kind": self.kind, "ndim": self.ndim, "lane_shape": self.lane_shape}
        return state | {"capacity": self.capacity, "written": self.written}

    def restore(self, state: State, chunks: Iterable[Any]) -> None:
        """Take the contents that `ring_state` and `chunks` gave. An error changes nothing."""
        if (state["kind"], state["ndim"]) != (self.kind, self.ndim):
            raise ValueError(
                f"The saved buffer has {state['kind']} storage with ndim={state['ndim']}, and this one "
                f"{self.kind} storage with ndim={self.ndim}. Build this buffer as the saved one was built."
            )
        lanes = state["lane_shape"]
        counts = (state["written"] + 1, state["capacity"], *lanes)
        if (
            not all(type(count) is int and 0 < count <= sys.maxsize for count in counts)
            or len(lanes) != (self.ndim - 1 if state["written"] or lanes else 0)
            or state["written"] % math.prod(lanes)
            or state["written"] > 2**62
        ):
            raise damaged_buffer("its counts of items, slots and envs do not fit together")
        size, capacity = min(state["written"], state["capacity"]), self._capacity_for(state["lane_shape"])
        if capacity != state["capacity"] and state["written"] > min(capacity, state["capacity"]):
            raise ValueError(
                f"The saved buffer holds {size} items in a ring of {state['capacity']}, and this storage has "
                f"max_size={self.max_size}. Give it max_size={state['capacity']}."
            )
        self._fill(state, chunks, size)
        self._set_lanes(tuple(lanes))
        self.written = state["written"]
        self.era += 1

    def _capacity_for(self, lane_shape: tuple[int, ...]) -> int:
        lanes = math.prod(lane_shape)
        return -(-self.max_size // lanes) * lanes  # rounded up to whole steps

    def _set_lanes(self, lane_shape: tuple[int, ...]) -> None:
        self.lane_shape, self.lanes = lane_shape, math.prod(lane_shape)
        self.capacity = self._capacity_for(lane_shape)

    def _check_range(self, index: np.ndarray, low: int, high: int) -> None:
        if index.size and (index.item(index.argmin()) < low or index.item(index.argmax()) >= high):
            outside = index[(index < low) | (index >= high)].flat[0]
            raise IndexError(
                f"Index {outside} is out of range: the filled part has shape {list(self.shape)}."
            )

    def _check_count(self, items: Prepared, count: int) -> None:
        if len(items) != count:
            raise ValueError(f"The index selects {count} items, and the data holds {len(items)}.")

    def _prepare_for(self, data: Any, shape: tuple[int, ...]) -> Prepared:
        return self.prepare(data, single=not shape)

    def _admit(self, items: Prepared) -> int:
        """Raise unless prepared ``items`` can be appended, and return their number."""
        return len(items)

    def _admit_replacements(self, items: Prepared) -> None:
        """Raise unless prepared ``items`` can replace stored ones."""
        return

    def for_collate(self, slots: np.ndarray) -> Any:
        """Return the items in ``slots`` as a ``collate_fn`` takes them."""
        return self.read(slots)

    @property
    @abstractmethod
    def item_dims(self) -> int:
        """How many batch dimensions one item has."""

    @abstractmethod
    def prepare(self, data: Any, single: bool) -> Prepared:
        """Return a batch, or one step, as sized items to append. This changes nothing."""

    @abstractmethod
    def read(self, slots: np.ndarray) -> Any:
        """Return a copy of the items in ``slots``, as one batch of that shape."""

    @abstractmethod
    def read_leaves(self, keys: Iterable[Key], slots: np.ndarray) -> Values:
        """Return those of ``keys`` that the items in ``slots`` have, as NumPy arrays."""

    @abstractmethod
    def chunks(self) -> Iterator[Any]:
        """Yield the filled slots in order, without copying, in parts that fit in memory."""

    @abstractmethod
    def _part(self, items: Prepared, start: int, stop: int) -> Prepared: ...

    @abstractmethod
    def _write(self, start: int, items: Prepared) -> None: ...

    @abstractmethod
    def _scatter(self, slots: np.ndarray, items: Prepared) -> None: ...

    @abstractmethod
    def _fill(self, state: State, chunks: Iterable[Any], size: int) -> None: ...
