"""Columns for steps that hold stacks of pictures, with each distinct picture stored once.

With stacks of four, a picture is in eight stacks: four observations and four next ones. Here a stack is stored as
the numbers of its pictures in a pool. Pictures are matched by their bytes, so nothing is assumed about the order
of the steps, and a batch is always exactly what was written.
"""

import bisect
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollick._core.compat.tensordict import Values
from rollick._core.keys import Key, join, path_of
from rollick.data.replay_buffers.forms import describe
from rollick.data.replay_buffers.storages.columns import Items, LazyTensorStorage, MismatchError
from rollick.data.replay_buffers.storages.memmap import LazyMemmapStorage
from rollick.data.replay_buffers.storages.ring import State, damaged_buffer

Reserve = Callable[[int], np.ndarray]
"""Returns that many bytes."""

_SPARE = 0.01  # room for the extra picture that starts each episode


class PicturePool:
    """Numbered pictures of one shape. A number is free once the last step that uses it has left the ring."""

    def __init__(self, shape: tuple[int, ...], room: int, reserve: Reserve) -> None:
        self.shape = shape
        self._blocks: list[np.ndarray] = []
        self._starts = [0]  # each block's first number, and then the count of all
        self.needed_until = np.zeros(0, np.int64)
        """For each picture, the position in the ring after the last step that uses it."""
        self._hashes = np.zeros(0, np.int64)
        self._by_hash: dict[int, int] = {}
        self._candidates: Iterator[np.int64] = iter(())
        self._grow(room, reserve)

    @property
    def nbytes(self) -> int:
        """The bytes reserved for pictures."""
        return sum(block.nbytes for block in self._blocks)

    def add(self, pictures: np.ndarray, until: int, oldest: int, reserve: Reserve) -> np.ndarray:
        """Return the numbers of ``pictures``, storing the new ones. No step before position ``oldest`` is left."""
        numbers = []
        for picture in pictures.reshape(-1, *self.shape):
            content = picture.tobytes()
            digest = hash(content)
            number = self._by_hash.get(digest)
            if number is None or self._picture(number).tobytes() != content:
                number = self._free_number(oldest, reserve)
                if self._by_hash.get(earlier := self._hashes.item(number)) == number:
                    del self._by_hash[earlier]
                self._picture(number)[...] = picture
                self._hashes[number], self._by_hash[digest] = digest, number
            self.needed_until[number] = max(until, self.needed_until.item(number))
            numbers.append(number)
        return np.array(numbers, np.int32).reshape(pictures.shape[: -len(self.shape)])

    def take(self, numbers: np.ndarray) -> np.ndarray:
        """Return a copy of the pictures with these numbers."""
        pictures = self._blocks[0].take(numbers, 0, mode="clip")
        for start, block in zip(self._starts[1:], self._blocks[1:], strict=False):
            inside = (numbers >= start) & (numbers < start + len(block))
            pictures[inside] = block[numbers[inside] - start]
        return pictures

    def _picture(self, number: int) -> np.ndarray:
        block = bisect.bisect(self._starts, number) - 1
        return self._blocks[block][number - self._starts[block]]

    def _free_number(self, oldest: int, reserve: Reserve) -> int:
        while True:
            for number in self._candidates:
                if self.needed_until[number] <= oldest:  # or the same picture has come again since
                    return int(number)
            room = len(self.needed_until)
            if np.count_nonzero(self.needed_until <= oldest) <= room // 256:  # or the searches would add up
                self._grow(max(room // 64, (room - self._starts[1]) // 2, 16), reserve)
            self._candidates = iter(np.flatnonzero(self.needed_until <= oldest))

    def _grow(self, count: int, reserve: Reserve) -> None:
        block = reserve(count * math.prod(self.shape)).reshape(count, *self.shape)
        until, hashes = (np.pad(column, (0, count)) for column in (self.needed_until, self._hashes))
        blocks, starts = [*self._blocks, block], [*self._starts, len(until)]
        self._blocks, self._starts, self.needed_until, self._hashes = blocks, starts, until, hashes


class PictureStorage(LazyTensorStorage):
    """A `LazyTensorStorage` on the CPU that stores each distinct picture of some keys once.

    Args:
        max_size: The most steps to keep.
        stacks: The keys that hold uint8 stacks of shape ``[pictures, height, width]``, at the root and under
            ``"next"``.
        new_pictures: How many pictures of a stack are new at each step, such as 3 for the channels of a colour
            picture. Room for those is reserved at the first write, and more is added if that runs out.
    """

    kind = "pictures"

    def __init__(
        self, max_size: int, stacks: Iterable[Key], *, new_pictures: int = 1, **options: Any
    ) -> None:
        super().__init__(max_size, **options)
        if self.ndim != 1 or self.device != torch.device("cpu"):
            raise ValueError("Stacks of pictures are stored on the CPU, with ndim=1.")
        roots = [join(path[1:] if path[0] == "next" else path) for path in map(path_of, stacks)]
        self._pool_names: dict[Key, Key] = {key: root for root in roots for key in (root, join("next", root))}
        self._room = math.ceil(self.max_size * new_pictures * (1 + _SPARE)) + 16
        self._pools: dict[Key, PicturePool] = {}

    def empty(self) -> None:
        super().empty()
        for pool in self._pools.values():
            pool.needed_until[:] = 0

    def read_leaves(self, keys: Iterable[Key], slots: np.ndarray) -> Values:
        leaves = super().read_leaves(keys, slots)
        return leaves | {key: pool.take(leaves[key]) for key, pool in self._pools_of(leaves)}

    def chunks(self) -> Iterator[Any]:
        """Yield rows with the pictures that they use, numbered in the order of their first use."""
        for leaves in super().chunks():
            pictures = {}
            for name, pool in self._pools.items():
                keys = [key for key in leaves if self._pool_names.get(key) == name]
                used = np.concatenate([leaves[key].numpy().reshape(-1) for key in keys])
                numbers, first_uses = np.unique(used, return_index=True)
                order = first_uses.argsort()
                pictures[name], ranks = torch.from_numpy(pool.take(numbers[order])), order.argsort()
                for key in keys:
                    leaves[key] = torch.from_numpy(ranks[numbers.searchsorted(leaves[key].numpy())]).int()
            yield {"rows": leaves, "pictures": pictures}

    def restore(self, state: State, chunks: Iterable[Any]) -> None:
        is_plain = state["kind"] == LazyTensorStorage.kind
        schema = dict(state["schema"]) if state["kind"] in (self.kind, LazyTensorStorage.kind) else {}
        if is_plain:
            schema |= {key: (schema[key][0][:-2], torch.int32) for key in schema if key in self._pool_names}
        pools: dict[Key, PicturePool] = {}
        numbered = self._loaded(state, chunks, pools, is_plain)
        super().restore(
            state | {"kind": self.kind if is_plain else state["kind"], "schema": schema}, numbered
        )
        self._pools = pools

    def _loaded(
        self, state: State, chunks: Iterable[Any], pools: dict[Key, PicturePool], is_plain: bool
    ) -> Iterator[Values]:
        """Yield the rows of each chunk, once its pictures are in ``pools``."""
        start, written = 0, state["written"]
        for chunk in chunks:
            leaves = self._numbered(chunk, pools, 1, 0) if is_plain else dict(chunk["rows"])
            keys = [key for key in leaves if key in self._pool_names]
            if not is_plain:
                if chunk["pictures"].keys() != {self._pool_names[key] for key in keys}:
                    raise damaged_buffer(
                        f"its stacks are {list(chunk['pictures'])}, and this storage's {keys}"
                    )
                numbers = self._numbered(chunk["pictures"], pools, 1, 0)
                leaves |= {key: numbers[self._pool_names[key]][leaves[key]] for key in keys}
            slots = np.arange(start, start := start + len(next(iter(leaves.values()))))
            until = written - (written - 1 - slots) % state["capacity"]
            for key in keys:
                by_slot = leaves[key].numpy().reshape(len(slots), -1)
                np.maximum.at(pools[self._pool_names[key]].needed_until, by_slot, until[:, None])
            yield leaves

    def _admit(self, items: Items) -> int:
        if len(items):
            items.leaves = self._numbered(items.leaves, self._pools, self.written + len(items), self.oldest)
        return super()._admit(items)

    def _admit_replacements(self, items: Items) -> None:
        items.leaves = self._numbered(items.leaves, self._pools, self.written, self.oldest)
        super()._admit_replacements(items)

    def _numbered(self, leaves: Values, pools: dict[Key, PicturePool], until: int, oldest: int) -> Values:
        """Return ``leaves`` with numbers in place of pictures, which are added to ``pools``."""
        numbered = dict(leaves)
        for key, leaf in leaves.items():
            if (name := self._pool_names.get(key)) is None:
                continue
            if not isinstance(leaf, Tensor) or leaf.dtype != torch.uint8 or leaf.ndim < 3 or not leaf.numel():
                raise MismatchError(
                    f"{describe(key)} is no stack of uint8 pictures: {leaf.dtype} {list(leaf.shape)}."
                )
            if name not in pools:
                pools[name] = PicturePool(tuple(leaf.shape[-2:]), self._room, self._reserve_pictures)
            if leaf.shape[-2:] != pools[name].shape:
                raise MismatchError(
                    f"{describe(key)} has pictures of shape {list(leaf.shape[-2:])}, not {list(pools[name].shape)}."
                )
            numbers = pools[name].add(leaf.numpy(force=True), until, oldest, self._reserve_pictures)
            numbered[key] = torch.from_numpy(numbers)
        return numbered

    def _gather(self, slots: np.ndarray) -> Values:
        leaves = super()._gather(slots)
        return leaves | {
            key: torch.from_numpy(pool.take(leaves[key].numpy())) for key, pool in self._pools_of(leaves)
        }

    def _pools_of(self, leaves: Values) -> list[tuple[Key, PicturePool]]:
        return [(key, self._pools[name]) for key, name in self._pool_names.items() if key in leaves]

    def _row_bytes(self) -> int:
        stacks = self._pools_of(self._schema)
        return super()._row_bytes() + sum(
            math.prod(self._schema[key][0] + pool.shape) for key, pool in stacks
        )

    def _reserve_pictures(self, nbytes: int) -> np.ndarray:
        held = sum(pool.nbytes for pool in self._pools.values())
        self._require_memory(held + nbytes, torch.device("cpu"))
        return self._reserve({"pictures": nbytes}, torch.device("cpu"))["pictures"].numpy()


class MemmapPictureStorage(PictureStorage, LazyMemmapStorage):
    """A `PictureStorage` on disk. It also takes `LazyMemmapStorage`'s keywords."""

    def _reserve_pictures(self, nbytes: int) -> np.ndarray:
        return self._map(nbytes, is_named=False)
