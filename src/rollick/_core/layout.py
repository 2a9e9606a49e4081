"""What an env's specs say about its frames, worked out once."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from rollick._core import arrays
from rollick._core.arrays import Array
from rollick._core.compat.tensordict import GroupShapes, assemble, flatten, under
from rollick._core.keys import Key, Path, is_within, join, path_of

_FEW_VALUES = 256
"""Up to this many, choosing between two whole arrays is quicker than moving some rows of one."""

Frame = dict[Key, Array]
"""One step's arrays by leaf key. It is a value: whoever receives one makes a new dict to change it.

What a policy writes under ``"next"`` waits in ``frame["next"]``, as a frame of its own.
"""


@dataclass(frozen=True, slots=True)
class Leaf:
    """The whole shape of a value, batch included, and its dtype: None for Python objects."""

    shape: tuple[int, ...]
    dtype: torch.dtype | None


class DoneGroup:
    """The keys of the flags that end episodes for one group of keys. ``truncated`` may be undeclared."""

    def __init__(self, path: Path, shape: tuple[int, ...]) -> None:
        self.path = path
        self.shape = shape
        self.done = join(path, "done")
        self.terminated = join(path, "terminated")
        self.truncated = join(path, "truncated")
        self.reset = join(path, "_reset")
        self.placeholder = join(path, "placeholder")


@dataclass(frozen=True, eq=False)
class Layout:
    """The leaves of an env's specs, for one batch size and one kind of array."""

    batch_size: torch.Size
    device: torch.device | None
    uses_numpy: bool
    groups: GroupShapes
    observations: Mapping[Key, Leaf]
    states: Mapping[Key, Leaf]
    actions: Mapping[Key, Leaf]
    rewards: Mapping[Key, Leaf]
    flags: Mapping[Key, Leaf]
    placeholders: Mapping[Key, Leaf]

    @functools.cached_property
    def leaves(self) -> dict[Key, Leaf]:
        """Every declared leaf. Where an output repeats an input, this has the output."""
        return {
            **self.actions,
            **self.states,
            **self.observations,
            **self.rewards,
            **self.flags,
            **self.placeholders,
        }

    @functools.cached_property
    def done_groups(self) -> list[DoneGroup]:
        """The groups that have done flags, outer ones first."""
        done = {path_of(key)[:-1]: leaf for key, leaf in self.flags.items() if path_of(key)[-1] == "done"}
        return [DoneGroup(path, done[path].shape) for path in sorted(done, key=len)]

    @functools.cached_property
    def reset_groups(self) -> list[DoneGroup]:
        """The outermost done groups. Their flags cause resets; an agent that ends within one does not."""
        groups = self.done_groups
        return [
            g for g in groups if not any(g is not outer and is_within(g.path, outer.path) for outer in groups)
        ]

    @functools.cached_property
    def cleared_flags(self) -> Frame:
        """Every done flag, false."""
        return {key: self.zeros(leaf) for key, leaf in self.flags.items()}

    @functools.cached_property
    def tensordict_groups(self) -> GroupShapes:
        """`groups`, at the root and below ``"next"``."""
        return {**self.groups, **{("next", *path): shape for path, shape in self.groups.items()}}

    def zeros(self, leaf: Leaf) -> Array:
        """Return zeros of this layout's kind, or None for each Python object."""
        if leaf.dtype is None:
            return np.empty(leaf.shape, object)
        if self.uses_numpy:
            return np.zeros(leaf.shape, arrays.numpy_dtype(leaf.dtype))
        return torch.zeros(leaf.shape, dtype=leaf.dtype, device=self.device)

    def copy_in(self, value: Array) -> Array:
        """Return a copy of any array, of this layout's kind."""
        return arrays.to_numpy(value) if self.uses_numpy else arrays.to_tensor(value, self.device)

    def frame_of(self, tensordict: TensorDictBase) -> Frame:
        """Return a copy of ``tensordict`` as a frame."""
        return nest_next({key: self.copy_in(value) for key, value in flatten(tensordict).items()})

    def tensordict_of(self, frame: Frame) -> TensorDict:
        """Return a copy of ``frame`` as a TensorDict."""
        values = {key: arrays.to_tensor(value, self.device) for key, value in unnest_next(frame).items()}
        return assemble(values, self.batch_size, self.device, self.tensordict_groups)

    def reset_mask(self, request: Frame | None, key: Key) -> Array | None:
        """Return the mask of the rows of ``key`` that a reset concerns, or None if it concerns all."""
        if request is None or self.done_groups[0].reset not in request:
            return None
        path = path_of(key)
        for group in reversed(self.done_groups):
            if path[: len(group.path)] == group.path and group.reset in request:
                return request[group.reset]
        return self.rows_to_reset(request)

    def rows_to_reset(self, request: Frame | None) -> Array | None:
        """Return, in the batch's shape, the rows where a reset concerns any key, or None for all rows."""
        if request is None or self.done_groups[0].reset not in request:
            return None
        if self._has_one_flag_for_each_row:
            return request[self.done_groups[0].reset][..., 0]
        masks = [request[group.reset] for group in self.done_groups if group.reset in request]
        rows = [mask.reshape(*self.batch_size, -1) for mask in masks]
        rows = [row[..., 0] if row.shape[-1] == 1 else row.any(-1) for row in rows]
        return functools.reduce(lambda left, right: left | right, rows)

    def restore(self, request: Frame | None, fresh: Frame, current: Frame) -> Frame:
        """Return ``fresh``, with ``current``'s values in the rows that ``request`` did not reset."""
        group = self.done_groups[0]
        if request is None or group.reset not in request:
            return fresh
        mask, restored, rows = request[group.reset], dict(fresh), None
        is_flat = self.uses_numpy and self._has_one_flag_for_each_row and mask.ndim == 2
        # After an ending, the mask is the done flag, so the other rows' flags are known to be false.
        endings = (group.done, group.terminated, group.truncated) if mask is current.get(group.done) else ()
        for key, value in fresh.items():
            before = current.get(key)
            if before is None or before is value or (key in endings and not arrays.any_true(value)):
                continue
            if before.shape != value.shape:
                continue
            if not (is_flat and type(value) is np.ndarray and before.dtype == value.dtype):
                restored[key] = arrays.where(self.reset_mask(request, key), value, before)
            elif value.ndim == 2 and value.size <= _FEW_VALUES:
                restored[key] = np.where(mask, value, before)
            else:
                rows = mask.ravel().nonzero()[0] if rows is None else rows
                restored[key] = merged = before.copy()
                merged[rows] = value.take(rows, 0)
        return restored

    @functools.cached_property
    def _has_one_flag_for_each_row(self) -> bool:
        return [group.shape for group in self.done_groups] == [(*self.batch_size, 1)]


def nest_next(values: Frame) -> Frame:
    """Move the keys below ``"next"`` into a frame of their own, in place."""
    for key in [key for key in values if type(key) is tuple and key[0] == "next"]:
        values.setdefault("next", {})[key[1] if len(key) == 2 else key[1:]] = values.pop(key)
    return values


def unnest_next(frame: Frame) -> Frame:
    """Return ``frame`` with the keys of ``frame["next"]`` spelt out."""
    if "next" not in frame:
        return frame
    flat = dict(frame)
    flat.update(under("next", flat.pop("next")))
    return flat
