"""The few operations that frames need on both kinds of array, NumPy's and torch's.

Arithmetic, comparison, indexing, ``reshape``, ``clip`` and ``sum`` are spelt alike in both, and need no help.
Python objects are always in NumPy object arrays.
"""

import copy
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollick._core.compat.devices import to_device

Array = Any
"""A NumPy array or scalar, or a tensor. Once it is in a frame, nothing writes to it."""

_IMMUTABLE = (type(None), bool, int, float, str, bytes)

FALSE = np.zeros(1, bool)
TRUE = np.ones(1, bool)
FALSE.flags.writeable = TRUE.flags.writeable = False


@functools.cache
def numpy_dtype(dtype: torch.dtype | None) -> np.dtype:
    """Return NumPy's name for ``dtype``, where None stands for Python objects."""
    return np.dtype(object) if dtype is None else torch.empty(0, dtype=dtype, device="cpu").numpy().dtype


@functools.cache
def torch_dtype(dtype: np.dtype) -> torch.dtype:
    """Return torch's name for ``dtype``."""
    return torch.from_numpy(np.empty(0, dtype)).dtype


def dtype_of(value: Array) -> Any:
    """Return torch's name for the dtype of ``value``, or None for Python objects."""
    if isinstance(value, Tensor):
        return value.dtype
    return None if value.dtype.hasobject else torch_dtype(value.dtype)


def float_dtype_for(value: Array) -> torch.dtype:
    """Return the dtype for arithmetic on ``value``: its own, or float32 for whole numbers."""
    dtype = dtype_of(value)
    return dtype if dtype.is_floating_point else torch.float32


def to_numpy(value: Array) -> Array:
    """Return a copy on the host, without gradients. A dtype that NumPy lacks stays in a tensor."""
    if not isinstance(value, Tensor):
        return _copied_objects(value) if value.dtype.hasobject else value.copy()
    if value.dtype is torch.bfloat16:
        return value.detach().clone()
    plain = value.is_cpu and not value.requires_grad
    return (value.numpy() if plain else value.numpy(force=True)).copy()


def to_tensor(value: Array, device: torch.device | None = None) -> Array:
    """Return a copy as a tensor, with any gradients. Python objects stay in an object array."""
    if isinstance(value, Tensor):
        return value.clone() if device is None else to_device(value, device, copy=True)
    if value.dtype.hasobject:
        return _copied_objects(value)
    tensor = torch.from_numpy(np.array(value, order="C"))
    return tensor if device is None else to_device(tensor, device)


def like(value: Array, reference: Array) -> Array:
    """Return ``value`` as the same kind of array as ``reference``, on its device. It may share memory."""
    if isinstance(reference, Tensor):
        if isinstance(value, Tensor) and value.is_cpu and reference.is_cpu:
            return value
        device = reference.device
        return to_device(value, device) if isinstance(value, Tensor) else to_tensor(value, device)
    return value.numpy(force=True) if isinstance(value, Tensor) else value


def cast(value: Array, dtype: torch.dtype) -> Array:
    """Return ``value`` in ``dtype``. The two kinds promote differently, so cast what you compute."""
    return value.to(dtype) if isinstance(value, Tensor) else value.astype(numpy_dtype(dtype), copy=False)


def cast_exactly(value: Array, dtype: torch.dtype) -> Array | None:
    """Return ``value`` in ``dtype``, or None if that would round, wrap or overflow any of its numbers."""
    with np.errstate(invalid="ignore", over="ignore"):
        result = cast(value, dtype)
        # The way back alone misses a wrapped sign, and the comparison alone promotes both to one float.
        is_exact = all_true((result == value) & (cast(result, dtype_of(value)) == value))
    return result if is_exact else None


def full_like(value: Array, fill: Any) -> Array:
    """Return an array like ``value`` that holds only ``fill``."""
    return torch.full_like(value, fill) if isinstance(value, Tensor) else np.full_like(value, fill)


def zeros_like(value: Array) -> Array:
    """Return zeros like ``value``, or None for each Python object."""
    return full_like(value, None if value.dtype == object else 0)


def stack(values: Sequence[Array], dim: int = 0) -> Array:
    """Join arrays of one kind along a new dimension."""
    if isinstance(values[0], Tensor):
        return torch.stack(tuple(values), dim)
    # np.array is several times quicker than np.stack, but would keep boxed objects in their boxes.
    return np.stack(values, dim) if dim or values[0].dtype.hasobject else np.array(values)


def concatenate(values: Sequence[Array], dim: int) -> Array:
    """Join arrays of one kind along a dimension that they have."""
    return torch.cat(tuple(values), dim) if isinstance(values[0], Tensor) else np.concatenate(values, dim)


def any_true(flags: Array) -> bool:
    """Tell whether any flag is set. On a few flags, ``ndarray.any`` would take twenty times as long."""
    if type(flags) is np.ndarray:
        return 1 in flags.tobytes()
    return bool(flags if type(flags) is Tensor and flags.numel() == 1 else flags.any())


def all_true(flags: Array) -> bool:
    """Tell whether every flag is set."""
    return 0 not in flags.tobytes() if type(flags) is np.ndarray else bool(flags.all())


def leading(mask: Array, shape: Sequence[int]) -> Array:
    """Return ``mask`` over just the leading dimensions that it shares with ``shape``."""
    while mask.shape != shape[: mask.ndim]:
        mask = mask[..., 0] if mask.shape[-1] == 1 else mask.any(-1)
    return mask


def where(mask: Array, chosen: Array, other: Array) -> Array:
    """Return ``chosen`` in the rows that ``mask`` marks and ``other`` in the rest, as ``chosen``'s kind.

    ``mask`` is a flag such as ``done``: it is matched to the leading dimensions.
    """
    if isinstance(chosen, Tensor) or isinstance(other, Tensor) or isinstance(mask, Tensor):
        mask, other = like(mask, chosen), like(other, chosen)
    mask = leading(mask, chosen.shape)
    mask = mask.reshape(*mask.shape, *[1] * (chosen.ndim - mask.ndim), -1)[..., 0]
    return torch.where(mask, chosen, other) if isinstance(chosen, Tensor) else np.where(mask, chosen, other)


def _copied_objects(objects: np.ndarray) -> np.ndarray:
    if all(type(item) in _IMMUTABLE for item in objects.flat):
        return objects.copy()
    try:
        return copy.deepcopy(objects)
    except TypeError:  # a handle that cannot be copied, such as a lock
        return objects.copy()
