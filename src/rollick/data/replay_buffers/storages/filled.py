"""A storage that starts full."""

import math
from typing import Any

import torch

from rollick.data.replay_buffers.storages.columns import LazyTensorStorage, _items_of


class TensorStorage(LazyTensorStorage):
    """A `LazyTensorStorage` that starts with a copy of data that you already have.

    Args:
        storage: The items: a tensor, a TensorDict, or dicts and tuples of them. The first dimension counts
            items.
        max_size: The most items to keep. By default there is room for just those given, so the next write
            replaces the first of them.
        device: Where the copy is kept. ``"auto"`` takes the device of ``storage``.
        ndim: With 2, ``storage`` has the shape ``[steps, envs]``, while later writes have the shape
            ``[envs, steps]``.
        compilable: Accepted for TorchRL's sake, and changes nothing.
    """

    def __init__(
        self,
        storage: Any,
        max_size: int | None = None,
        *,
        device: torch.device | str = "cpu",
        ndim: int = 1,
        compilable: bool = False,
    ) -> None:
        items = _items_of(storage, ndim)
        count = math.prod(items.shape)
        if max_size is not None and max_size < count:
            raise ValueError(f"max_size={max_size} has no room for the {count} items given. Leave it out.")
        super().__init__(count if max_size is None else max_size, device=device, ndim=ndim)
        self.append(items)
