"""Storage in a Python list, for items that need not be alike."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase, lazy_stack
from torch import Tensor

from rollick._core.compat.tensordict import Values
from rollick._core.keys import Key
from rollick.data.replay_buffers import forms
from rollick.data.replay_buffers.forms import Form
from rollick.data.replay_buffers.storages.ring import State, Storage, damaged_buffer

Item = tuple[Form, Values]
_CHUNK_ITEMS = 2048


class ListStorage(Storage[list[Item]]):
    """Keeps items of any kind in a list. They need not have the same keys or shapes.

    Tensors, arrays and built-in containers are copied on the way in and out. Items that are alike are stacked
    into a batch. Others come as a list, or as a lazy stack if they are TensorDicts of one batch size.

    Args:
        max_size: The most items to keep. After that, each new item replaces the oldest. None sets no limit.
        compilable: Accepted for TorchRL's sake, and changes nothing.
        device: Where the items' tensors are kept. By default each stays on its own device.
    """

    kind = "list"

    def __init__(
        self,
        max_size: int | None = None,
        *,
        compilable: bool = False,
        device: torch.device | str | int | None = None,
    ) -> None:
        device = None if device is None else torch.empty(0, device=device).device
        super().__init__(sys.maxsize if max_size is None else max_size, 1, device)
        self._items: list[Item] = []

    @property
    def item_dims(self) -> int:
        return forms.item_dims(self._items[0][0]) if self._items else 0

    def empty(self) -> None:
        super().empty()
        self._items = []

    def prepare(self, data: Any, single: bool) -> list[Item]:
        if single:
            form, leaves = forms.split(data, 0)
            return [(form, {key: self._pack(self._own(leaf)) for key, leaf in leaves.items()})]
        if isinstance(data, (list, tuple, set, range, np.ndarray)):
            return [self.prepare(item, True)[0] for item in data]
        form, leaves = forms.split(data, 1)
        forms.leading_shape(leaves, 1)
        columns = [map(self._pack, _unbind(self._own(leaf))) for leaf in leaves.values()]
        return [(form, dict(zip(leaves, row, strict=True))) for row in zip(*columns, strict=True)]

    def read(self, slots: np.ndarray) -> Any:
        if slots.ndim == 0:
            return self._build(self._items[slots])
        if slots.ndim > 1:
            raise IndexError(f"{type(self).__name__} takes an index with one dimension, not {slots.ndim}.")
        items = [self._items[slot] for slot in slots.tolist()]
        if items and (leaves := self._stack(items)) is not None:
            return forms.build(items[0][0], leaves, slots.shape, self.device)
        built = [self._build(item) for item in items]
        sizes = {item.batch_size if isinstance(item, TensorDictBase) else None for item in built}
        return lazy_stack(built) if len(sizes) == 1 and None not in sizes else built

    def for_collate(self, slots: np.ndarray) -> list[Any]:
        return [self._build(self._items[slot]) for slot in slots.tolist()]

    def read_leaves(self, keys: Iterable[Key], slots: np.ndarray) -> Values:
        rows = [self._items[slot][1] for slot in slots.tolist()]
        stacks = {
            key: _stack([self._unpack(row[key]) for row in rows])
            for key in keys
            if all(key in row for row in rows)
        }
        return {
            key: leaf.numpy(force=True) if isinstance(leaf, Tensor) else leaf for key, leaf in stacks.items()
        }

    def chunks(self) -> Iterator[list[Item]]:
        for start in range(0, len(self), _CHUNK_ITEMS):
            yield self._items[start : start + _CHUNK_ITEMS]

    def _check_loaded(self, form: Form, leaves: Values) -> None:
        forms.check(form, leaves, ())

    def _pack(self, leaf: Any) -> Any:
        return leaf

    def _unpack(self, leaf: Any) -> Any:
        return leaf

    def _own(self, leaf: Any) -> Any:
        return leaf.detach().to(self.device, copy=True) if isinstance(leaf, Tensor) else forms.copied(leaf)

    def _build(self, item: Item) -> Any:
        form, leaves = item
        copies = {key: forms.copied(self._unpack(leaf)) for key, leaf in leaves.items()}
        return forms.build(form, copies, (), self.device)

    def _stack(self, items: list[Item]) -> Values | None:
        """Return the leaves of ``items`` stacked, or None if they are not alike."""
        form, first = items[0]
        if not all((other is form or other == form) and len(row) == len(first) for other, row in items):
            return None
        try:
            columns = {key: [self._unpack(row[key]) for _, row in items] for key in first}
        except KeyError:
            return None
        try:
            return {key: _stack(column) for key, column in columns.items()}
        except (RuntimeError, TypeError):  # shapes, devices or types differ
            return None

    def _part(self, items: list[Item], start: int, stop: int) -> list[Item]:
        return items[start:stop]

    def _write(self, start: int, items: list[Item]) -> None:
        gap: list[Any] = [None] * (start - len(self._items))  # a write that wraps fills its tail first
        self._items += gap
        self._items[start : start + len(items)] = items

    def _scatter(self, slots: np.ndarray, items: list[Item]) -> None:
        for slot, item in zip(slots.tolist(), items, strict=True):
            self._items[slot] = item

    def _fill(self, state: State, chunks: Iterable[list[Item]], size: int) -> None:
        items = [
            (form, {key: self._own(leaf) for key, leaf in leaves.items()})
            for chunk in chunks
            for form, leaves in chunk
        ]
        if len(items) != size:
            raise damaged_buffer(f"it should hold {size} items, and holds {len(items)}")
        for form, leaves in items:
            self._check_loaded(form, leaves)
        self._items = items


def _unbind(leaf: Any) -> Iterable[Any]:
    return leaf.unbind() if isinstance(leaf, Tensor) else [leaf[row, ...] for row in range(len(leaf))]


def _stack(parts: list[Any]) -> Any:
    if isinstance(parts[0], Tensor):
        return torch.stack(parts)
    if not all(isinstance(part, np.ndarray) for part in parts):
        raise TypeError("Some of these items hold a tensor where others hold a Python object.")
    return forms.copied(np.stack(parts))
