"""Storage in one preallocated column per leaf, so that a batch is one gather per leaf."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from rollick._core.arrays import Array
from rollick._core.batch import Batch
from rollick._core.compat.tensordict import Values
from rollick._core.keys import Key
from rollick._core.saving.disk import format_bytes
from rollick.data.replay_buffers import forms
from rollick.data.replay_buffers.forms import Form, describe
from rollick.data.replay_buffers.storages.memory import CapacityError, memory_limit
from rollick.data.replay_buffers.storages.ring import State, Storage, damaged_buffer

Column = np.ndarray | Tensor
"""NumPy wherever it can hold the leaf: its small operations take a fraction of torch's time."""
Schema = dict[Key, tuple[tuple[int, ...], torch.dtype | None]]
"""The shape and dtype of each leaf of one item. Python objects have no dtype."""

_CHUNK_BYTES = 2**27


class MismatchError(RuntimeError, ValueError):
    """A write's keys, shapes or dtypes differ from those stored."""


@dataclass(slots=True)
class Items:
    """Items to write. Each leaf starts with the dimensions ``shape``: steps, and then envs."""

    form: Form
    leaves: Values
    shape: tuple[int, ...]
    unflattened: tuple[int, ...] | None = None
    """The dimensions that the leaves still start with, where ``shape`` is their product."""

    def __len__(self) -> int:
        return math.prod(self.shape)


class LazyTensorStorage(Storage[Items]):
    """Keeps items in one preallocated tensor for each key. This is the fastest storage.

    The first write decides the keys, shapes and dtypes, and reserves memory for all the items. A later write
    that differs from it is refused.

    Args:
        max_size: The most items to keep. After that, each new item replaces the oldest.
        device: Where the items are kept, and so where batches are. ``"auto"`` takes the device of the first
            write.
        ndim: How many leading dimensions of a write count items. With 2, a write has the shape
            ``[envs, steps]``, each env's steps stay in order, and ``max_size`` counts the steps of all envs
            together.
        compilable: Accepted for TorchRL's sake, and changes nothing.
    """

    kind = "tensor"

    def __init__(
        self, max_size: int, *, device: torch.device | str = "cpu", ndim: int = 1, compilable: bool = False
    ) -> None:
        super().__init__(max_size, ndim, None if device == "auto" else _resolved(device))
        self._form: Form = ()
        self._schema: Schema = {}
        self._columns: dict[Key, Column] = {}

    def __repr__(self) -> str:
        head = f"len={len(self)}, max_size={self.max_size}, ndim={self.ndim}, device={self.device or 'auto'}"
        if not self._schema:
            return f"{type(self).__name__}({head})"
        size = format_bytes(self.capacity * self._row_bytes())
        fields = "".join(
            f"    {key or 'data'!r}: {str(dtype or 'object').removeprefix('torch.')}{list(shape)},\n"
            for key, (shape, dtype) in self._schema.items()
        )
        return f"{type(self).__name__}({head}, size={size}, fields={{\n{fields}}})"

    @property
    def item_dims(self) -> int:
        return forms.item_dims(self._form) if self._form else 0

    def prepare(self, data: Any, single: bool) -> Items:
        if isinstance(data, list) and not single:
            items = _stacked([_items_of(item, self.ndim - 1) for item in data])
        else:
            items = _items_of(data, self.ndim - single)
        if single:
            items = _reshaped(items, (*items.shape, 1))
        if len(items.shape) > 1:  # the ring runs over steps, so they come first
            last = self.ndim - 1
            items.leaves = {key: leaf.swapaxes(0, last) for key, leaf in items.leaves.items()}
            items.shape = (items.shape[last], *items.shape[1:last], items.shape[0])
        return items

    def prepare_steps(self, batch: Batch) -> Items:
        """Return each step of ``batch`` as an item, row after row. This needs ``ndim=1``."""
        return Items(
            ("tensordict", (), batch.groups, None), batch.values, (math.prod(batch.size),), batch.size
        )

    def read_steps(self, slots: np.ndarray) -> Batch:
        """Return a copy of the TensorDicts in ``slots``, which has one dimension, without nesting them."""
        _, item_shape, groups, _ = self._form
        return Batch(self._gather(slots), (len(slots), *item_shape), groups, len(item_shape))

    def read(self, slots: np.ndarray) -> Any:
        if not self._columns:
            raise IndexError("The storage is empty: write to it first.")
        flat = slots.reshape(-1)
        leaves = self._gather(flat)
        if slots.ndim != 1:
            leaves = _reshaped(Items(self._form, leaves, flat.shape), slots.shape).leaves
        return forms.build(self._form, leaves, slots.shape, self.device)

    def read_leaves(self, keys: Iterable[Key], slots: np.ndarray) -> Values:
        columns = {key: self._columns[key] for key in keys if key in self._columns}
        return {
            key: column.take(slots, 0) if isinstance(column, np.ndarray) else column[slots].numpy(force=True)
            for key, column in columns.items()
        }

    def ring_state(self) -> State:
        return super().ring_state() | {
            "form": self._form,
            "schema": self._schema,
            "device": self.device and str(self.device),
        }

    def chunks(self) -> Iterator[Values]:
        count = max(_CHUNK_BYTES // max(self._row_bytes(), 1), 1)
        for start in range(0, len(self), count):
            part = slice(start, min(start + count, len(self)))
            yield {key: _as_leaf(column[part]) for key, column in self._columns.items()}

    def _gather(self, slots: np.ndarray) -> Values:
        return {key: _take(column, slots) for key, column in self._columns.items()}

    def _row_bytes(self) -> int:
        """Return the size of one item, as it is handed out."""
        return sum(map(_item_bytes, self._schema.values()))

    def _admit(self, items: Items) -> int:
        count = math.prod(items.shape)
        if not count:
            return 0
        if not self._columns:
            tensors = [leaf for leaf in items.leaves.values() if isinstance(leaf, Tensor)]
            device = self.device or (tensors[0].device if tensors else torch.device("cpu"))
            schema = schema_of(items)
            self._columns = self._allocate(schema, self._capacity_for(items.shape[1:]), device)
            self._form, self._schema, self.device = items.form, schema, device
            self._set_lanes(items.shape[1:])
        if items.shape[1:] != self.lane_shape:
            raise MismatchError(
                f"The storage holds the steps of {list(self.lane_shape)} envs, and this write those of "
                f"{list(items.shape[1:])}. With ndim={self.ndim}, every write has the shape [envs, steps]."
            )
        self._convert(items)
        return count

    def _convert(self, items: Items) -> None:
        """Check ``items`` and give them their columns' types, so that writing cannot fail half-way."""
        leaves = self._as_arrays(items)
        if leaves is None:
            _check(self._schema, items)
            leaves = {key: _for_column(self._columns[key], leaf) for key, leaf in items.leaves.items()}
        items.leaves = leaves
        if items.unflattened is not None and items.shape != (1,):  # one item broadcasts into its slot
            items.leaves = _reshaped(Items(items.form, leaves, items.unflattened), items.shape).leaves

    def _as_arrays(self, items: Items) -> Values | None:
        """Do `_convert`'s work in one pass, for plain CPU tensors that fit. Return None for anything else."""
        given, leading, leaves = items.leaves, items.unflattened or items.shape, {}
        try:
            for key, column in self._columns.items():
                leaves[key] = array = given[key].numpy()
                if array.dtype is not column.dtype or array.shape != leading + column.shape[1:]:
                    return None
        except (KeyError, AttributeError, RuntimeError, TypeError):
            return None
        return leaves if len(leaves) == len(given) else None

    def _part(self, items: Items, start: int, stop: int) -> Items:
        start, stop = start // self.lanes, stop // self.lanes
        leaves = {key: leaf[start:stop] for key, leaf in items.leaves.items()}
        return Items(items.form, leaves, (stop - start, *self.lane_shape))

    def _write(self, start: int, items: Items) -> None:
        slots, columns = slice(start, start + math.prod(items.shape)), self._columns
        if self.ndim == 1:
            for key, leaf in items.leaves.items():
                columns[key][slots] = leaf
        else:
            for key, leaf in items.leaves.items():
                columns[key][slots].reshape(leaf.shape)[...] = leaf

    def _prepare_for(self, data: Any, shape: tuple[int, ...]) -> Items:
        items = (
            _stacked([_items_of(item, 0) for item in data])
            if type(data) is list
            else _items_of(data, len(shape))
        )
        return _reshaped(items, (len(items),))

    def _admit_replacements(self, items: Items) -> None:
        self._convert(items)

    def _scatter(self, slots: np.ndarray, items: Items) -> None:
        for key, leaf in items.leaves.items():
            self._columns[key][slots] = leaf

    def _fill(self, state: State, chunks: Iterable[Values], size: int) -> None:
        form, schema, start = state["form"], state["schema"], 0
        device = self.device or _like_saved(state.get("device"))
        columns: dict[Key, Column] = {}
        for leaves in chunks:
            items = Items(form, leaves, forms.leading_shape(leaves, 1))
            _check(schema, items)  # first, so that only real items decide how much is allocated
            if not columns:
                forms.check(form, leaves, items.shape)
                columns = self._allocate(schema, self._capacity_for(state["lane_shape"]), device)
            if start + len(items) > size:
                raise damaged_buffer(f"it should hold {size} items, and holds more")
            for key, column in columns.items():
                column[start : start + len(items)] = _for_column(column, leaves[key])
            start += len(items)
        if start != size:
            raise damaged_buffer(f"it should hold {size} items, and holds {start}")
        self._columns = columns
        self._form, self._schema, self.device = (form, schema, device) if columns else ((), {}, self.device)

    @torch.inference_mode(False)  # or a later write outside that mode would be refused
    def _allocate(self, schema: Schema, capacity: int, device: torch.device) -> dict[Key, Column]:
        sizes = {key: capacity * _item_bytes(leaf) for key, leaf in schema.items() if leaf[1] is not None}
        memories = self._reserve(sizes, device)
        columns: dict[Key, Column] = {}
        for key, (shape, dtype) in schema.items():
            if dtype is None:
                columns[key] = np.empty((capacity, *shape), object)
                continue
            memory = memories[key].view(dtype) if sizes[key] else torch.empty(0, dtype=dtype, device=device)
            column = memory.view(capacity, *shape)
            try:
                columns[key] = column.numpy()
            except TypeError:  # another device, or a dtype such as bfloat16
                columns[key] = column
        return columns

    def _reserve(self, sizes: dict[Key, int], device: torch.device) -> dict[Key, Tensor]:
        """Return that many bytes for each key."""
        total = sum(sizes.values())
        self._require_memory(total, device)
        try:
            if device.type != "cpu":
                return {key: torch.empty(n, dtype=torch.uint8, device=device) for key, n in sizes.items()}
            # NumPy asks for huge pages, which make gathers from a large buffer much faster.
            return {key: torch.from_numpy(np.empty(size, np.uint8)) for key, size in sizes.items()}
        except (MemoryError, torch.OutOfMemoryError) as error:
            raise CapacityError.of(self.max_size, total, device) from error

    def _require_memory(self, nbytes: int, device: torch.device) -> None:
        if device.type == "cpu" and nbytes > memory_limit():
            raise CapacityError.of(self.max_size, nbytes, device)


def _item_bytes(leaf: tuple[tuple[int, ...], torch.dtype | None]) -> int:
    """Return the bytes that one item's leaf takes, with a guess for Python objects."""
    shape, dtype = leaf
    return math.prod(shape) * (256 if dtype is None else dtype.itemsize)


def _resolved(device: torch.device | str) -> torch.device:
    return torch.empty(0, device=device).device  # "cuda" becomes "cuda:0", as a tensor reports it


def _like_saved(saved: str | None) -> torch.device:
    """Return where ``device="auto"`` puts loaded items: on the accelerator, if they were on one of its kind."""
    accelerator = (
        torch.accelerator.current_accelerator(check_available=True) if saved not in (None, "cpu") else None
    )
    if accelerator is None or (device := torch.device(str(saved))).type != accelerator.type:
        return torch.device("cpu")
    return _resolved(device if (device.index or 0) < torch.accelerator.device_count() else accelerator)


def _items_of(data: Any, dims: int) -> Items:
    is_tensordict = isinstance(data, TensorDictBase)
    form, leaves = forms.split(data if is_tensordict else _with_tensors(data), dims)
    if is_tensordict and leaves:
        return Items(form, leaves, tuple(data.batch_size)[:dims])
    return Items(form, leaves, forms.leading_shape(leaves, dims))


def _with_tensors(value: Any) -> Any:
    """Turn the numbers and arrays in dicts and tuples into tensors, which columns hold compactly."""
    if type(value) is dict:
        return {key: _with_tensors(part) for key, part in value.items()}
    if type(value) is tuple:
        return tuple(map(_with_tensors, value))
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biufc":
        return torch.from_numpy(np.array(value))
    return torch.tensor(value) if isinstance(value, (int, float, range)) else value


def _stacked(parts: list[Items]) -> Items:
    if not parts:
        return Items((), {}, (0,))
    first = parts[0]
    schema = schema_of(first)
    for part in parts:
        _check(schema, part)
    leaves = {
        key: (np.stack if dtype is None else torch.stack)([part.leaves[key] for part in parts])
        for key, (_, dtype) in schema.items()
    }
    return Items(first.form, leaves, (len(parts), *first.shape))


def _reshaped(items: Items, shape: tuple[int, ...]) -> Items:
    dims = len(items.shape)
    leaves = {key: leaf.reshape(shape + tuple(leaf.shape)[dims:]) for key, leaf in items.leaves.items()}
    return Items(items.form, leaves, shape)


def schema_of(items: Items) -> Schema:
    """Return what one of ``items`` looks like."""
    dims = len(items.unflattened or items.shape)
    return {
        key: (tuple(leaf.shape)[dims:], leaf.dtype if isinstance(leaf, Tensor) else None)
        for key, leaf in items.leaves.items()
    }


def _check(schema: Schema, items: Items) -> None:
    found = schema_of(items)
    if found == schema:
        return
    problems = [f"{describe(key)} is missing" for key in schema if key not in found]
    for key, (shape, dtype) in found.items():
        if key not in schema:
            problems.append(f"{describe(key)} is new")
        elif shape != schema[key][0]:
            problems.append(f"{describe(key)} has shape {list(shape)} per item, not {list(schema[key][0])}")
        elif dtype != schema[key][1]:
            problems.append(
                f"{describe(key)} has dtype {dtype or 'object'}, not {schema[key][1] or 'object'}"
            )
    raise MismatchError(
        f"This write differs from the first item: {'; '.join(problems)}. Give every item the same keys, "
        "shapes and dtypes, or use ListStorage."
    )


def _for_column(column: Column, leaf: Column) -> Array:
    if not isinstance(leaf, Tensor):
        return forms.copied(leaf)
    if isinstance(column, Tensor):
        return leaf.detach().to(column.device)
    try:
        return leaf.numpy()
    except (RuntimeError, TypeError):  # it has a gradient or another device; asking first would be slower
        return leaf.numpy(force=True)


def _as_leaf(part: Column) -> Column:
    return part if isinstance(part, Tensor) or part.dtype == object else torch.from_numpy(part)


def _take(column: Column, slots: np.ndarray) -> Column:
    if isinstance(column, Tensor):
        return column.index_select(0, torch.from_numpy(slots).to(column.device))
    taken = column.take(slots, 0)
    return forms.copied(taken) if taken.dtype.hasobject else torch.from_numpy(taken)
