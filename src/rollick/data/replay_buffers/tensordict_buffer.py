"""Replay buffers whose batches carry their own indices, weights and priorities."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase, is_tensor_collection
from torch import Tensor

from rollick._core.batch import Batch
from rollick._core.compat.tensordict import assemble, entries, put
from rollick._core.compat.torch import exclude_from_compile
from rollick._core.keys import Key, join
from rollick.data.replay_buffers.buffer import ReplayBuffer, storage_from
from rollick.data.replay_buffers.samplers import PrioritizedSampler
from rollick.data.replay_buffers.samplers.base import Info
from rollick.data.replay_buffers.storages import LazyTensorStorage
from rollick.data.replay_buffers.storages.ring import Storage

_CPU = torch.device("cpu")


class TensorDictReplayBuffer(ReplayBuffer):
    """A `ReplayBuffer` of TensorDicts, such as the steps that a collector yields.

    Each batch holds its own ``"index"``, and whatever else the sampler reports, such as
    ``"priority_weight"``.

    Args:
        priority_key: The entry from which a `PrioritizedSampler` gets priorities, in a write and in
            `update_tensordict_priority`.
        **options: The arguments of `ReplayBuffer`, such as ``storage``, ``sampler`` and ``batch_size``.

    Example:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from rollick.data import LazyTensorStorage, TensorDictReplayBuffer
        >>> buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(100), batch_size=4)
        >>> indices = buffer.extend(TensorDict(observation=torch.randn(10, 3), batch_size=10))
        >>> batch = buffer.sample()
        >>> batch["observation"].shape, batch["index"].shape
        (torch.Size([4, 3]), torch.Size([4]))
    """

    def __init__(self, *, priority_key: Key = "td_error", **options: Any) -> None:
        super().__init__(**options)
        self.priority_key = join(priority_key)

    @exclude_from_compile
    def extend(self, tensordicts: Any, *, update_priority: bool | None = None) -> Tensor:
        """Write a batch of items, and return their indices.

        Args:
            tensordicts: A TensorDict whose first dimension counts items, or a list of items. With ``ndim=2``
                it has the shape ``[envs, steps]``.
            update_priority: False ignores any priorities under ``priority_key``, so that the items get the
                priority of a new item.
        """
        return self._storage.stacked_index_of(self._write(tensordicts, False, update_priority is not False))

    @exclude_from_compile
    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        """Give the items of a sampled batch the priorities that a loss has written into it.

        ``data`` is that batch, or any part or reshape of it, with its ``"index"`` and its ``priority_key``.
        With a sampler that has no priorities, this does nothing.
        """
        if not isinstance(self._sampler, PrioritizedSampler):
            return
        index, priority = data.get("index", None), data.get(self.priority_key, None)
        if index is None or priority is None:
            missing = "index" if index is None else self.priority_key
            raise KeyError(
                f"The batch has no {missing!r}. It needs the 'index' that sample() adds, and the "
                f"{self.priority_key!r} that a loss writes."
            )
        if item_dims := self._storage.item_dims:
            index = index[(slice(None),) * (data.batch_dims - item_dims) + (0,) * item_dims]
        self.update_priority(index, priority)

    def _extend_batch(self, batch: Batch) -> None:
        """Write each step of ``batch`` as an item, row after row. With ``ndim=2`` this is `extend`."""
        storage = self._flat_storage()
        if storage is None or "index" in batch.values or self.priority_key in batch.values:
            steps = assemble(batch.values, batch.size, groups=batch.groups)
            self.extend(steps.reshape(-1) if self._storage.ndim == 1 else steps)
        else:
            self._append(storage.prepare_steps(batch), None)

    def _sample_batch(self, size: int) -> Batch:
        """Return what `sample` would, flat."""
        storage = self._flat_storage()
        if storage is None or self._prefetch or self._prefetcher.queue or storage.item_dims:
            return Batch.of(self.sample(size))
        with self._lock:
            draw, info = self._draw(size)
            batch = storage.read_steps(draw.slots)
        device = storage.device
        for key, value in info.items():
            value = torch.stack(value, -1) if isinstance(value, tuple) else value
            batch.values[key] = value if device == _CPU else value.to(device)
        return batch

    def _flat_storage(self) -> LazyTensorStorage | None:
        """Return the storage, unless something on the way to it or from it needs a TensorDict."""
        storage = self._storage
        if self._transforms.chain or self._collate_fn is not None or self._pin_memory:
            return None
        return storage if isinstance(storage, LazyTensorStorage) and storage.ndim == 1 else None

    def _accepted(self, data: Any) -> Any:
        if not is_tensor_collection(data):
            raise TypeError(
                f"{type(self).__name__} stores TensorDicts, and this is a {type(data).__name__}. "
                "ReplayBuffer stores anything."
            )
        data = super()._accepted(data)
        # A batch that was sampled earlier brings the index that it had then.
        return (
            data.exclude("index") if isinstance(data, TensorDictBase) and "index" in entries(data) else data
        )

    def _given_priorities(self, data: Any, single: bool) -> np.ndarray | None:
        if not isinstance(self._sampler, PrioritizedSampler):
            return None
        dims = self._storage.ndim - (single or isinstance(data, list))
        parts = []
        for part in data if isinstance(data, list) else [data]:
            priority, shape = part.get(self.priority_key, None), tuple(part.batch_size)[:dims]
            if priority is None:
                return None
            parts.append(self._sampler.checked(priority, math.prod(shape)).reshape(shape))
        priorities = (
            np.stack(parts) if isinstance(data, list) else parts[0][..., None] if single else parts[0]
        )
        return priorities.swapaxes(0, -1).reshape(-1)

    def _annotate(self, batch: TensorDictBase, shape: tuple[int, ...], info: Info) -> None:
        size, device, dims = tuple(batch.batch_size), batch.device, len(shape)
        if size[:dims] != shape or -1 in size:  # a collate_fn has joined the items, or left them ragged
            return
        for key, value in info.items():
            value = torch.stack(value, -1) if isinstance(value, tuple) else value
            if len(size) > dims:  # each item has batch dimensions of its own
                tail = value.shape[dims:]
                value = (
                    value.view(*size[:dims], *[1] * (len(size) - dims), *tail).expand(*size, *tail).clone()
                )
            put(batch, key, value if device is None or device.type == "cpu" else value.to(device))


class TensorDictPrioritizedReplayBuffer(TensorDictReplayBuffer):
    """A `TensorDictReplayBuffer` with a `PrioritizedSampler`, which draws items of high priority more often.

    Each batch holds a ``"priority_weight"``, which off-policy losses apply. They also write ``"td_error"``
    into the batch, and `update_tensordict_priority` makes that the items' new priority.

    Args:
        alpha: How much priorities matter. With 0, all items are equally likely.
        beta: How fully ``"priority_weight"`` corrects for the unequal probabilities, from 0 (not at all) to
            1.
        eps: A small number added to each priority, so that every item can be drawn.
        reduction: How an item that is given several priorities, such as one for each agent, gets a single
            one: ``"max"``, ``"min"``, ``"mean"`` or ``"median"``.
        storage: Where the items are kept. The default is ``ListStorage(1000)``.
        **options: The other arguments of `TensorDictReplayBuffer`, such as ``batch_size`` and
            ``priority_key``, except ``sampler``.

    Example:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from rollick.data import LazyTensorStorage, TensorDictPrioritizedReplayBuffer
        >>> buffer = TensorDictPrioritizedReplayBuffer(alpha=0.6, beta=0.4, storage=LazyTensorStorage(100))
        >>> indices = buffer.extend(TensorDict(observation=torch.randn(10, 3), batch_size=10))
        >>> batch = buffer.sample(4)
        >>> batch["priority_weight"]  # all items start with the same priority
        tensor([1., 1., 1., 1.])
        >>> batch["td_error"] = torch.rand(4)  # a loss writes this
        >>> buffer.update_tensordict_priority(batch)
    """

    def __init__(
        self,
        *,
        alpha: float,
        beta: float,
        eps: float = 1e-8,
        reduction: str = "max",
        storage: Storage | Callable[[], Storage] | None = None,
        **options: Any,
    ) -> None:
        storage = storage_from(storage)
        sampler = PrioritizedSampler(storage.max_size, alpha, beta, eps, reduction=reduction)
        super().__init__(storage=storage, sampler=sampler, **options)
