"""Frames in a row, stored as one array for each key."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rollick._core import arrays
from rollick._core.arrays import Array
from rollick._core.compat.tensordict import Values
from rollick._core.errors import SpecError
from rollick._core.keys import Key, join
from rollick._core.layout import Frame

_CHUNK_BYTES = 2**19  # small enough to stay in the cache
_ROW_BYTES = 2**9  # but in a wide batch, enough of each row to fill the cache lines that it is written to
_CHUNK_STEPS = 256
_LARGEST_HEAP_BLOCK = 31 * 2**20
_FEW_VALUES = 2048


def chunk_length(frame: Frame, rows: int) -> int:
    """Return how many frames like this one to gather before storing them at once."""
    return max(1, min(_CHUNK_STEPS, max(_CHUNK_BYTES, _ROW_BYTES * rows) // max(1, _bytes_of(frame))))


def _bytes_of(frame: Frame) -> int:
    return sum(value.nbytes for value in frame.values())


def one_step(frame: Frame, after: Frame, batch_dims: int, keep: frozenset[Key] | None) -> Values:
    """Return what `StepColumns` would for a single step, at a fraction of the cost. Tensors stay where they are."""
    time, columns = (slice(None),) * batch_dims + (None,), {}
    for source, group in ((frame, ()), (after, "next")):
        for key, name in _kept_keys(tuple(source), group, keep):
            value = source[key]
            if isinstance(value, Tensor):
                columns[name] = torch.stack([value], batch_dims)
            else:
                column = value[time].copy()
                columns[name] = column if column.dtype.hasobject else torch.from_numpy(column)
    return columns


@functools.lru_cache(64)
def _kept_keys(keys: tuple[Key, ...], group: Key, keep: frozenset[Key] | None) -> list[tuple[Key, Key]]:
    """Return each key to store, with its column's key."""
    named = [(key, join(group, key)) for key in keys]
    return [(key, name) for key, name in named if keep is None or name in keep]


class StepColumns:
    """The columns of each step's input, and those of its result under ``"next"``."""

    def __init__(self, batch_dims: int, length: int | None, keep: frozenset[Key] | None) -> None:
        self._length = length
        self._root, self._next = (
            Columns(batch_dims, length, (), keep),
            Columns(batch_dims, length, "next", keep),
        )

    def extend(self, frames: Sequence[Frame], afters: Sequence[Frame]) -> None:
        """Store the next steps."""
        if self._length and not self._root.filled:
            # glibc keeps up to twice the largest block that it has freed. Without one of the whole rollout's
            # size, it hands the columns back to the system, and each rollout pays for their page faults.
            np.empty(min(self._length * 2 * _bytes_of(afters[0]), _LARGEST_HEAP_BLOCK), np.uint8)
        self._root.extend(frames)
        self._next.extend(afters)

    def finish(self) -> Values:
        """Return all the columns as tensors."""
        return self._root.finish() | self._next.finish()


class Columns:
    """Columns of shape ``[*batch, time, ...]``. The first frame decides the keys and shapes.

    With a known ``length``, NumPy columns are allocated once. Otherwise they are kept in blocks until the
    end, as tensors always are, since autograd allows no writing in place. With ``keep``, only those keys are
    stored, each spelt with its ``group``.
    """

    def __init__(
        self, batch_dims: int, length: int | None, group: Key = (), keep: frozenset[Key] | None = None
    ) -> None:
        self._time_dim = batch_dims
        self._length = length
        self._group = group
        self._keep = keep
        self._keys: tuple[Key, ...] = ()
        self._blocks: dict[Key, list[Array]] = {}
        self.filled = 0

    def extend(self, frames: Sequence[Frame]) -> None:
        """Store the next frames."""
        if not self.filled:
            self._keys = tuple(frames[0])
            self._blocks = {key: [] for key, _ in _kept_keys(self._keys, self._group, self._keep)}
        if set(map(len, frames)) != {len(self._keys)}:
            raise self._changed_keys(frames)
        for key, blocks in self._blocks.items():
            try:
                self._store(blocks, [frame[key] for frame in frames])
            except KeyError:
                raise self._changed_keys(frames) from None
            except (ValueError, TypeError, RuntimeError) as error:
                seen = sorted({f"{tuple(frame[key].shape)} {frame[key].dtype}" for frame in frames})
                raise SpecError(
                    f"key {join(self._group, key)!r} changed its shape or dtype during a rollout "
                    f"(recent steps have {' and '.join(seen)}). Keep both fixed, or declare it NonTensor."
                ) from error
        self.filled += len(frames)

    def finish(self) -> Values:
        """Return the columns as tensors, giving up their memory."""
        values: Values = {}
        for key, name in _kept_keys(self._keys, self._group, self._keep):
            blocks = self._blocks.pop(key)  # freed key by key, which keeps the peak low
            column = blocks[0] if len(blocks) == 1 else arrays.concatenate(blocks, self._time_dim)
            if not isinstance(column, Tensor) and not column.dtype.hasobject:
                column = torch.from_numpy(column)
            values[name] = column
        return values

    def _store(self, blocks: list[Array], values: list[Array]) -> None:
        time = self._time_dim
        first = blocks[0] if blocks else values[0]
        if isinstance(first, Tensor):
            steps = torch.stack([arrays.like(value, first) for value in values], time)
            shape = steps.shape[:time] + steps.shape[time + 1 :]
        else:
            steps = arrays.stack(values)
            shape = steps.shape[1:]
        if blocks and shape != first.shape[:time] + first.shape[time + 1 :]:
            raise ValueError(f"earlier steps have another shape than {tuple(shape)}")
        if isinstance(steps, Tensor) or (time == 0 and self._length in (None, len(steps))):
            blocks.append(steps)
            return
        if self._length is None or not blocks:
            blocks.append(np.empty((*shape[:time], self._length or len(steps), *shape[time:]), steps.dtype))
        _write_steps(blocks[-1], steps, time, 0 if self._length is None else self.filled)

    def _changed_keys(self, frames: Sequence[Frame]) -> SpecError:
        changed = {join(self._group, key) for frame in frames for key in frame.keys() ^ self._keys}
        return SpecError(
            f"Some steps of a rollout have the keys {sorted(changed, key=str)} and others do not. "
            "Write them on every step, and on resets too if they are observations."
        )


def _write_steps(column: np.ndarray, steps: np.ndarray, time_dim: int, start: int) -> None:
    """Copy ``[time, *batch, ...]`` into ``[*batch, time, ...]``."""
    steps = steps.astype(column.dtype, casting="safe", copy=False)
    if time_dim == 0:
        column[start : start + len(steps)] = steps
    elif time_dim == 1 and steps.size <= _FEW_VALUES:
        column[:, start : start + len(steps)] = steps.swapaxes(0, 1)
    elif steps.size:
        rows = int(np.prod(column.shape[:time_dim])) if time_dim > 1 else len(column)
        source, target = steps.reshape(len(steps), rows, -1), column.reshape(rows, column.shape[time_dim], -1)
        if source.shape[-1] > 1 and not steps.dtype.hasobject:
            # As one item, a row's values move several times faster than through NumPy's inner loop.
            item = f"V{source.shape[-1] * steps.itemsize}"
            source, target = np.ascontiguousarray(source).view(item), target.view(item)
        target[:, start : start + len(steps)] = source.swapaxes(0, 1)
