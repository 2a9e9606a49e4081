"""Steps as they go from collector to loss: one flat dict of tensors, with shapes that are checked."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from rollick._core.compat.tensordict import GroupShapes, Values, assemble, flatten, group_shapes
from rollick._core.keys import Key, join, path_of

# These describe the step itself, so a self-resetting env shows their real values.
_OUTCOMES = ("reward", "done", "terminated", "truncated", "placeholder")


@dataclass(slots=True)
class Batch:
    """Steps as one flat dict of tensors. It holds what a TensorDict would, and is much cheaper to make.

    Read and write its entries by key, as in ``batch["next", "reward"]``.

    Args:
        values: The tensors by key. A nested key is a tuple, such as ``("next", "reward")``.
        size: The leading dimensions that all the tensors share.
        groups: For each nested group that has more batch dimensions than ``size``, those further dimensions, such
            as ``{("agents",): (3,)}``.
        time_dim: Which dimension of ``size`` is time. The default is the last.
    """

    values: Values
    size: tuple[int, ...]
    groups: GroupShapes = field(default_factory=dict)
    time_dim: int = -1
    """Which dimension of ``size`` is time. It stays -1 only if there is none."""

    def __post_init__(self) -> None:
        if self.time_dim < 0:
            self.time_dim += len(self.size)

    @classmethod
    def of(cls, tensordict: "TensorDictBase | Batch") -> "Batch":
        """Return ``tensordict`` as a batch. Time is the dimension named ``"time"``, or else the last."""
        if isinstance(tensordict, Batch):
            return tensordict
        if not isinstance(tensordict, TensorDictBase):
            raise TypeError(f"Steps come in a TensorDict, not in a {type(tensordict).__name__}.")
        size = tuple(tensordict.batch_size)
        return cls(flatten(tensordict), size, group_shapes(tensordict), time_dim_of(tensordict))

    def to_tensordict(self) -> TensorDict:
        """Return a TensorDict that shares this batch's tensors."""
        names: list[str | None] = ["time" if dim == self.time_dim else None for dim in range(len(self.size))]
        return assemble(self.values, self.size, groups=self.groups, names=names if any(names[:-1]) else None)

    def __getitem__(self, key: Key) -> Tensor:
        if key not in self.values:
            raise KeyError(
                f"This needs {key!r}, but the batch holds {list(self.values)}. "
                "If it has another name, give that to set_keys."
            )
        return self.values[key]

    def __setitem__(self, key: Key, value: Tensor) -> None:
        self.values[key] = value

    def __contains__(self, key: Key) -> bool:
        return key in self.values

    def get(self, key: Key) -> Tensor | None:
        """Return the tensor at ``key``, or None if there is none."""
        return self.values.get(key)

    def holding(self, values: Values) -> "Batch":
        """Return a batch of the same shape with other contents."""
        return Batch(values, self.size, self.groups, self.time_dim)

    def plus(self, values: Values) -> "Batch":
        """Return this batch with ``values`` added, or in place of its own."""
        return self.holding({**self.values, **values})


BatchLike = TensorDictBase | Batch
"""Steps in either form. Both take ``steps[key] = tensor``."""


def time_dim_of(tensordict: TensorDictBase) -> int:
    """Return the index of the batch dimension named ``"time"``, or else of the last one."""
    names = [] if tensordict.batch_dims < 2 else tensordict.names
    return names.index("time") if "time" in names else tensordict.batch_dims - 1


def same_shape(**tensors: Tensor) -> None:
    """Raise unless all shapes are equal, since ``[B]`` against ``[B, 1]`` would broadcast to a square."""
    first, *others = tensors.values()
    for other in others:
        if other.shape != first.shape:
            shapes = " and ".join([f"{name} has {list(value.shape)}" for name, value in tensors.items()])
            raise RuntimeError(
                f"These must have one shape, but {shapes}. Rewards and values end in a dimension of "
                "size 1, and a log-probability covers the whole action."
            )


def without_unit(tensor: Tensor, name: Key) -> Tensor:
    """Drop the last dimension, which must have size 1."""
    if tensor.shape[-1:] != (1,):
        raise RuntimeError(
            f"{name!r} must end in a dimension of size 1, like a reward, but has shape {list(tensor.shape)}."
        )
    return tensor.squeeze(-1)


def trailing(tensor: Tensor, ndim: int) -> Tensor:
    """Return ``tensor`` with dimensions of size 1 at its end, until it has ``ndim``."""
    return tensor if tensor.ndim >= ndim else tensor.reshape(tensor.shape + (1,) * (ndim - tensor.ndim))


def where_rows(flag: Tensor, chosen: Tensor | np.ndarray, other: Tensor | np.ndarray) -> Tensor | np.ndarray:
    """Return the rows of ``chosen`` where ``flag`` is true, and those of ``other`` elsewhere."""
    flag = trailing(flag, other.ndim)
    if isinstance(chosen, Tensor) and isinstance(other, Tensor):
        return torch.where(flag, chosen, other)
    return np.where(flag.numpy(force=True), chosen, other)


def next_entries(values: Values, keys: Iterable[Key] | None = None) -> Values:
    """Return the leaves under ``"next"``, moved to the root: all of them, or those among ``keys``.

    Where a ``"placeholder"`` flag says that the env never showed an entry, the step's own stands in for it.
    """
    if keys is None:
        keys = [join(key[1:]) for key in values if isinstance(key, tuple) and key[0] == "next"]
    entries: Values = {}
    for key in keys:
        path = path_of(key)
        entry = values.get(("next", *path))
        if entry is None:
            continue
        unseen = _placeholder_flag(values, path[:-1])
        if unseen is not None and key in values and path[-1] not in _OUTCOMES:
            entry = where_rows(unseen, values[key], entry)
        entries[key] = entry
    return entries


def _placeholder_flag(values: Values, group: tuple[str, ...]) -> Tensor | None:
    """Return the flag of the innermost group that has one, without its last dimension."""
    for depth in range(len(group), -1, -1):
        key = ("next", *group[:depth], "placeholder")
        if key in values:
            if values[key].dtype != torch.bool:
                raise ValueError(f"{key!r} is the flag of unseen observations. Give this entry another name.")
            return values[key].squeeze(-1)
    return None


def padding_mask(batch: Batch) -> Tensor | None:
    """Return the flag that is false on padding, if the batch has one."""
    if ("collector", "mask") in batch:
        return batch["collector", "mask"]
    # With no "collector" group it lies at the root. An observation of that name would be under "next" too.
    is_at_root = "mask" in batch and batch["mask"].shape == batch.size and ("next", "mask") not in batch
    return batch["mask"] if is_at_root else None


def sequence_breaks(batch: Batch) -> Tensor | None:
    """Flag each step whose next row is not its next step, as far as the data tells without done flags.

    That is where the episode's id changes, padding begins or ends, or ``"is_init"`` follows: collectors and
    samplers cut and join episodes there. None means that the batch has no such entry. The last step's flag
    has no meaning.
    """
    labels = batch.get(("collector", "traj_ids")), padding_mask(batch)
    flags = [label != label.roll(-1, batch.time_dim) for label in labels if label is not None]
    if "is_init" in batch:
        flags.append(batch["is_init"].roll(-1, batch.time_dim))
    breaks = None
    for flag in flags:
        breaks = any_in_row(flag, batch) if breaks is None else breaks | any_in_row(flag, batch)
    return breaks


def sequence_ends(batch: Batch, done_key: Key = "done") -> Tensor:
    """Flag each step whose next row is not its next step: at ``done``, at `sequence_breaks`, and the last."""
    done, breaks = any_in_row(batch[join("next", done_key)], batch), sequence_breaks(batch)
    ends = done | (step_numbers(batch, done.device) == batch.size[batch.time_dim] - 1)
    return ends if breaks is None else ends | breaks


def step_numbers(batch: Batch, device: torch.device) -> Tensor:
    """Return each row's place along the time dimension, in the batch's shape."""
    numbers = torch.arange(batch.size[batch.time_dim], device=device)
    return trailing(numbers, len(batch.size) - batch.time_dim).expand(batch.size)


def any_in_row(flag: Tensor, batch: Batch) -> Tensor:
    """Return one boolean for each row of ``batch``: whether any entry of ``flag`` is set there."""
    flag = flag.bool()
    if flag.ndim == len(batch.size):
        return flag
    flag = flag.flatten(len(batch.size))
    return flag.squeeze(-1) if flag.shape[-1] == 1 else flag.any(-1)
