"""The replay buffer: a storage, a sampler, and one lock over both."""

import copy
import textwrap
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDictBase
from torch import Tensor

from rollick._core.checks import whole_number
from rollick._core.compat.torch import exclude_from_compile
from rollick._core.saving.files import PathLike
from rollick._core.saving.states import state_bytes
from rollick._core.seeds import fresh_seed
from rollick.data.replay_buffers.dumps import read_dump, refusing_damage, write_dump
from rollick.data.replay_buffers.forms import copied, holds_tensors, mapped
from rollick.data.replay_buffers.prefetch import Prefetcher, PrefetchLock, Sample
from rollick.data.replay_buffers.samplers import PrioritizedSampler, RandomSampler, SliceSampler
from rollick.data.replay_buffers.samplers.base import Draw, Info, Sampler
from rollick.data.replay_buffers.sharing import share
from rollick.data.replay_buffers.storages import ListStorage
from rollick.data.replay_buffers.storages.ring import State, Storage
from rollick.data.replay_buffers.transforms import Transforms
from rollick.data.replay_buffers.writers import RoundRobinWriter, checked_writer


class ReplayBuffer:
    """Stores items, overwriting the oldest when it is full, and returns batches of them.

    An item may be a tensor, a TensorDict, or dicts, lists and tuples of those. Items are copied on the way in
    and out. Any thread may call any method. Inside ``torch.compile`` the methods run eagerly, between two
    graphs.

    Args:
        storage: Where the items are kept. The default is ``ListStorage(1000)``, and `LazyTensorStorage` is
            faster. Like ``sampler`` and ``writer``, it may also be a function that makes one.
        sampler: Chooses the items of each batch. The default is `RandomSampler`.
        writer: Chooses where new items go. The default is `RoundRobinWriter`.
        collate_fn: A function that makes the batch. It gets a list of items from a list storage, and the
            stacked items from a tensor storage.
        pin_memory: Return batches in pinned memory, for faster copies to an accelerator.
        prefetch: How many batches a background thread reads ahead. This needs a ``batch_size``.
        transform: A callable applied to each batch. Its ``inv``, if it has one, is applied to each write.
        batch_size: The default for `sample`, and the size used when iterating.
        generator: The source of randomness. By default the buffer seeds its own from torch's global one.
        shared: Let processes that get the buffer through ``multiprocessing`` use this very buffer, not a
            copy.
        compilable: Accepted for TorchRL's sake, and changes nothing.

    Example:
        >>> import torch
        >>> from rollick.data import LazyTensorStorage, ReplayBuffer
        >>> buffer = ReplayBuffer(storage=LazyTensorStorage(100), batch_size=4)
        >>> indices = buffer.extend(torch.randn(10, 3))
        >>> len(buffer), buffer.sample().shape
        (10, torch.Size([4, 3]))
    """

    _writer = RoundRobinWriter()

    def __init__(
        self,
        *,
        storage: Storage | Callable[[], Storage] | None = None,
        sampler: Sampler | Callable[[], Sampler] | None = None,
        writer: RoundRobinWriter | Callable[[], RoundRobinWriter] | None = None,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        prefetch: int | None = None,
        transform: Callable[[Any], Any] | None = None,
        batch_size: int | None = None,
        generator: torch.Generator | None = None,
        shared: bool = False,
        compilable: bool | None = None,
    ) -> None:
        self._storage = storage_from(storage)
        self._sampler: Sampler = _built("sampler", Sampler, RandomSampler() if sampler is None else sampler)
        self._sampler.check(self._storage)
        if writer is not None:
            self._writer = checked_writer(writer)
        self._batch_size = None if batch_size is None else whole_number("batch_size", batch_size)
        self._prefetch = whole_number("prefetch", prefetch) if prefetch else 0
        if prefetch and batch_size is None:
            raise ValueError(
                "To read batches ahead, prefetch needs their size: give the buffer a batch_size."
            )
        self._collate_fn, self._pin_memory = collate_fn, pin_memory
        self._generator = torch.Generator().manual_seed(fresh_seed()) if generator is None else generator
        self._transforms = Transforms()
        if transform is not None:
            self.append_transform(transform)
        self._prefetcher = Prefetcher()
        self._lock = self._new_lock()
        if shared:
            share(self)

    @property
    def storage(self) -> Storage:
        """Where the items lie."""
        return self._storage

    @property
    def sampler(self) -> Sampler:
        """What chooses the items of a batch."""
        return self._sampler

    @property
    def writer(self) -> RoundRobinWriter:
        """What puts new items in the storage."""
        return self._writer

    @property
    def batch_size(self) -> int | None:
        """The default size of a batch."""
        return self._batch_size

    @property
    def write_count(self) -> int:
        """How many items were written since the buffer was last empty, overwritten ones included.

        With ``ndim=2``, one step of all the envs counts once.
        """
        return self._storage.written // self._storage.lanes

    @exclude_from_compile
    def __len__(self) -> int:
        return len(self._storage)

    def __repr__(self) -> str:
        parts: dict[str, Any] = {
            "storage": self._storage,
            "sampler": self._sampler,
            "batch_size": self._batch_size,
        }
        parts |= {"prefetch": self._prefetch or None, "transforms": self._transforms.names() or None}
        lines = "".join(f"{name}={part},\n" for name, part in parts.items() if part is not None)
        return f"{type(self).__name__}(\n{textwrap.indent(lines, '    ')})"

    def append_transform(self, transform: Callable[[Any], Any], *, invert: bool = False) -> Self:
        """Apply ``transform`` to each batch, after the other transforms, and return the buffer.

        With ``invert``, apply it to each write instead, before the others.
        """
        return self.insert_transform(len(self._transforms.chain), transform, invert=invert)

    def insert_transform(self, index: int, transform: Callable[[Any], Any], *, invert: bool = False) -> Self:
        """Add a transform among the others, and return the buffer.

        Args:
            index: Its place in the order in which transforms apply to a batch.
            transform: A callable that takes a batch and returns one.
            invert: Apply it to writes instead of batches.
        """
        self._transforms.insert(index, transform, invert)
        return self

    def set_sampler(self, sampler: Sampler) -> Sampler:
        """Draw with ``sampler`` from now on, and return the earlier one."""
        sampler = _built("sampler", Sampler, sampler)
        sampler.check(self._storage)
        with self._lock:
            self._before_change()
            self._prefetcher.queue.clear()
            earlier, self._sampler = self._sampler, sampler
        return earlier

    @exclude_from_compile
    def add(self, data: Any) -> int | Tensor:
        """Write ``data`` as one item, and return its index.

        With ``ndim=2``, it holds one step of every env, and the result has a (step, env) pair for each.
        """
        slots = self._write(data, single=True)
        return int(slots[0]) if self._storage.ndim == 1 else self._storage.stacked_index_of(slots)

    @exclude_from_compile
    def extend(self, data: Any) -> Tensor:
        """Write the items in ``data``, a list or a batch along its first dimension, and return their indices.

        With ``ndim=2`` the batch has the shape ``[envs, steps]``, and an index is a (step, env) pair.
        """
        return self._storage.stacked_index_of(self._write(data, single=False))

    @exclude_from_compile
    def sample(self, batch_size: int | None = None, return_info: bool = False) -> Any:
        """Return a batch of the items that the sampler chooses.

        Args:
            batch_size: How many items to draw. The default is the buffer's own ``batch_size``.
            return_info: Return a pair: the batch, and a dict with its ``"index"`` and whatever else the
                sampler reports, such as ``"priority_weight"``.
        """
        sample, _ = self._next(
            self._batch_size if batch_size is None else whole_number("batch_size", batch_size)
        )
        return tuple(sample) if return_info else sample.batch

    def __iter__(self) -> Iterator[Any]:
        """Yield batches for ever, or until a pass without replacement ends."""
        ends_pass = False
        while not ends_pass:
            sample, ends_pass = self._next_uncompiled()
            yield sample.batch

    @exclude_from_compile
    def __getitem__(self, index: Any) -> Any:
        """Return a copy of the items at ``index``, which counts slots and not age, or of one key of all."""
        if isinstance(index, str) or (isinstance(index, tuple) and index and isinstance(index[0], str)):
            return self[:][index]
        with self._lock:
            slots = self._storage.slots_of(index)
            items = self._read(slots)
            stacked = self._storage.stacked_index_of(slots)
        return self._finish(items, slots, {"index": stacked})

    @exclude_from_compile
    def __setitem__(self, index: Any, data: Any) -> None:
        """Replace the items at ``index``. They get the priority of new items."""
        data = self._incoming(data, isinstance(data, list))
        with self._lock:
            slots = self._storage.slots_of(index)
            self._before_change()
            self._storage.overwrite(slots, data)
            self._sampler.follow(self._storage)
            if isinstance(self._sampler, PrioritizedSampler):
                self._sampler.reset(slots.reshape(-1))

    @exclude_from_compile
    def update_priority(self, index: Any, priority: Any) -> None:
        """Set the priorities of stored items. With a sampler that has none, this only warns.

        Args:
            index: The items' indices, as `extend` or `sample` returned them.
            priority: One priority for all the items, or one for each. Each is finite and at least 0.
        """
        if not isinstance(self._sampler, PrioritizedSampler):
            warnings.warn(
                f"{self._sampler} has no priorities, so update_priority does nothing.", stacklevel=3
            )
            return
        with self._lock:
            slots = self._storage.slots_at(index)
            priorities = self._sampler.checked(priority, len(slots))
            self._sampler.follow(self._storage)
            self._sampler.update(slots, priorities)

    def empty(self) -> None:
        """Forget every item and priority. A tensor storage keeps its memory and its layout."""
        with self._lock:
            self._prefetcher.settle()
            self._prefetcher.queue.clear()
            self._storage.empty()

    def dumps(self, path: PathLike) -> None:
        """Save the buffer in the folder ``path``. An earlier dump there is kept until this one is complete."""
        with self._lock:
            write_dump(path, self._state(), self._storage.chunks(), self.dump_bytes())

    def dump_bytes(self) -> int:
        """Return a little more than the disk space that `dumps` needs now."""
        with self._lock:
            return state_bytes(self._state()) + sum(map(state_bytes, self._storage.chunks()))

    def loads(self, path: PathLike) -> None:
        """Replace the contents with a dump in the folder ``path``, written by `dumps` or by TorchRL 0.15."""
        with refusing_damage(path):
            self._restore(*read_dump(path, self._storage.ndim))

    def save(self, path: PathLike) -> None:
        """Save the buffer in the folder ``path``. This is another name for `dumps`."""
        self.dumps(path)

    def load(self, path: PathLike) -> None:
        """Replace the contents with the dump in the folder ``path``. This is another name for `loads`."""
        self.loads(path)

    def state_dict(self) -> State:
        """Return a copy of all that `dumps` saves."""
        with self._lock:
            return mapped(self._state() | {"items": list(self._storage.chunks())}, copied)

    def load_state_dict(self, state_dict: State) -> None:
        """Replace the contents with those in ``state_dict``, which comes from the method of that name."""
        self._restore(state_dict, state_dict["items"])

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._lock = self._new_lock()

    def _new_lock(self) -> AbstractContextManager[object]:
        return PrefetchLock(self._prefetcher) if self._prefetch else threading.RLock()

    def _incoming(self, data: Any, is_list: bool) -> Any:
        return [self._accepted(item) for item in data] if is_list else self._accepted(data)

    def _accepted(self, data: Any) -> Any:
        """Return a batch or an item as it is to be stored."""
        return self._transforms.on_write(data)

    def _given_priorities(self, data: Any, single: bool) -> np.ndarray | None:
        """Return the checked priorities that come with a write, in the order of its slots."""
        return None

    def _write(self, data: Any, single: bool, use_priorities: bool = True) -> np.ndarray:
        if type(data) is LazyStackedTensorDict and data.stack_dim == 0 and not single:
            data = list(data.tensordicts)  # as one batch it would hide the keys that only some have
        data = self._incoming(data, isinstance(data, list) and not single)
        items = self._storage.prepare(data, single)
        priorities = self._given_priorities(data, single) if use_priorities and len(items) else None
        return self._append(items, priorities)

    def _append(self, items: Sized, priorities: np.ndarray | None) -> np.ndarray:
        with self._lock:
            self._before_change()
            slots = self._writer._write(self._storage, items)
            self._sampler.follow(self._storage)
            if priorities is not None and isinstance(self._sampler, PrioritizedSampler):
                self._sampler.update(slots, priorities)
        return slots

    def _before_change(self) -> None:
        if self._prefetch or self._prefetcher.queue:
            self._prefetcher.settle()
            self._give_back()

    def _give_back(self) -> None:
        """Return the batches read ahead to a sampler that can take them, so that its pass stays whole."""
        queue = self._prefetcher.queue
        if queue and self._sampler.take_back(sum(pending.items for pending in queue)):
            queue.clear()

    @exclude_from_compile
    def _next_uncompiled(self) -> tuple[Sample, bool]:
        return self._next(self._batch_size)

    def _next(self, batch_size: int | None) -> tuple[Sample, bool]:
        if batch_size is None:
            raise RuntimeError("The batch size is unknown: pass batch_size to the buffer, or to sample().")
        with self._lock:
            queue = self._prefetcher.queue
            if batch_size == self._batch_size and (self._prefetch or queue):
                while len(queue) <= self._prefetch and not (queue and queue[-1].ends_pass):
                    draw, info = self._draw(batch_size)
                    read = partial(self._fetch, draw.slots, info, torch.is_grad_enabled())
                    self._prefetcher.submit(read, len(draw.slots), draw.ends_pass)
                pending = queue.popleft()
            else:
                self._give_back()
                pending, (draw, info) = None, self._draw(batch_size)
                items = self._read(draw.slots)
        if pending is not None:
            return pending.future.result(), pending.ends_pass
        return Sample(self._finish(items, draw.slots, info), info), draw.ends_pass

    def _draw(self, batch_size: int) -> tuple[Draw, Info]:
        if not len(self._storage):
            raise RuntimeError("Cannot sample from an empty buffer: write to it first.")
        draw = self._sampler.draw(self._storage, batch_size, self._generator)
        index = self._storage.index_of(draw.slots)
        as_tuple = len(index) > 1 or isinstance(self._sampler, SliceSampler)
        return draw, {**draw.info, "index": index if as_tuple else index[0]}

    def _fetch(self, slots: np.ndarray, info: Info, grad_enabled: bool) -> Sample:
        with torch.set_grad_enabled(grad_enabled):  # the mode belongs to a thread
            return Sample(self._finish(self._read(slots), slots, info), info)

    def _read(self, slots: np.ndarray) -> Any:
        collated = self._collate_fn is not None and slots.ndim
        return self._storage.for_collate(slots) if collated else self._storage.read(slots)

    def _finish(self, items: Any, slots: np.ndarray, info: Info) -> Any:
        batch = self._collate_fn(items) if self._collate_fn is not None and slots.ndim else items
        if isinstance(batch, TensorDictBase):
            self._annotate(batch, slots.shape, info)
        batch = self._transforms.on_read(batch)
        if self._pin_memory:
            return mapped(batch, lambda part: part.pin_memory() if holds_tensors(part) else part)
        return batch

    def _annotate(self, batch: TensorDictBase, shape: tuple[int, ...], info: Info) -> None:
        """Add the sampler's entries to a batch of items that were drawn in this ``shape``."""
        # A plain buffer adds only where slices begin, and for its transforms where they end.
        if self._transforms.chain and isinstance(self._sampler, SliceSampler):
            batch.update({key: flag for key, flag in info.items() if key != "index"})
        elif "is_init" in info and batch.batch_size == shape:
            batch["is_init"] = info["is_init"]
        if self._writer._shows_index and batch.batch_size == shape:
            index = info["index"]
            batch["index"] = torch.stack(index, -1).squeeze(-1) if isinstance(index, tuple) else index

    def _state(self) -> State:
        return {
            "storage": self._storage.ring_state(),
            "sampler": {"kind": self._sampler.kind, **self._sampler.state(self._storage)},
            "generator": {"device": self._generator.device.type, "state": self._generator.get_state()},
            "batch_size": self._batch_size,
            "transforms": self._transforms.state(),
            "prefetched": self._prefetcher.state(),
        }

    def _restore(self, state: State, chunks: Iterable[Any]) -> None:
        generator = state.get("generator")
        if generator and generator["device"] != self._generator.device.type:
            raise ValueError(
                f"The saved buffer's generator was on {generator['device']}: give this one its like."
            )
        # Check all the rest first, since the storage cannot take back what it has loaded.
        same_sampler = state.get("sampler", {}).get("kind") == self._sampler.kind
        prefetched = Prefetcher()
        if generator:
            torch.Generator(self._generator.device).set_state(generator["state"])
        if (saved_batch_size := state.get("batch_size")) is not None:
            saved_batch_size = whole_number("The saved batch_size", saved_batch_size)
        if same_sampler:
            ring = state["storage"]
            self._sampler.check_state(state["sampler"], min(ring["written"], ring["capacity"]))
            prefetched.restore(state["prefetched"])
        with self._lock:
            self._prefetcher.settle()
            earlier = copy.deepcopy(self._transforms.state())
            try:
                self._transforms.restore(state.get("transforms", {}))
                self._storage.restore(state["storage"], chunks)
            except BaseException:
                self._transforms.restore(earlier)
                raise
            self._batch_size = self._batch_size or saved_batch_size
            if same_sampler:
                self._sampler.restore(state["sampler"], self._storage)
            self._sampler.follow(self._storage)
            if generator:
                self._generator.set_state(generator["state"])
            self._prefetcher.queue = prefetched.queue
            if saved_batch_size != self._batch_size:
                self._give_back()
                self._prefetcher.queue.clear()


class PrioritizedReplayBuffer(ReplayBuffer):
    """A `ReplayBuffer` with a `PrioritizedSampler`, which draws items of high priority more often.

    ``sample(return_info=True)`` also gives the ``"priority_weight"`` of each item, and the ``"index"`` that
    `update_priority` takes.

    Args:
        alpha: How much priorities matter. With 0, all items are equally likely.
        beta: How fully ``"priority_weight"`` corrects for the unequal probabilities, from 0 (not at all) to
            1.
        eps: A small number added to each priority, so that every item can be drawn.
        dtype: The dtype of ``"priority_weight"``.
        storage: Where the items are kept. The default is ``ListStorage(1000)``.
        **options: The other arguments of `ReplayBuffer`, such as ``batch_size``, except ``sampler``.
    """

    def __init__(
        self,
        *,
        alpha: float,
        beta: float,
        eps: float = 1e-8,
        dtype: torch.dtype = torch.float32,
        storage: Storage | Callable[[], Storage] | None = None,
        **options: Any,
    ) -> None:
        storage = storage_from(storage)
        sampler = PrioritizedSampler(storage.max_size, alpha, beta, eps, dtype)
        super().__init__(storage=storage, sampler=sampler, **options)


def storage_from(storage: Storage | Callable[[], Storage] | None) -> Storage:
    """Return the storage that a buffer's argument stands for."""
    return ListStorage(1000) if storage is None else _built("storage", Storage, storage)


def _built(name: str, kind: type, part: Any) -> Any:
    part = part() if callable(part) else part
    if not isinstance(part, kind):
        raise TypeError(f"{name} must be one of the {name}s in rollick.data, not {part!r}.")
    return part
