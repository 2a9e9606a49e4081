"""What every spec can do."""

from __future__ import annotations

import copy
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from operator import methodcaller
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from rollick._core.compat.devices import has_float64

Shape = int | Sequence[int]
Device = torch.device | str | int | None
Reshape = Callable[[Tensor], Tensor]


def size_of(shape: Shape | None) -> torch.Size:
    """Return a length, a sequence of lengths or None as a size."""
    if shape is None:
        return torch.Size()
    size = torch.Size([int(shape)] if isinstance(shape, (int, np.integer)) else [int(n) for n in shape])
    if any(length < 0 for length in size):
        raise ValueError(f"A spec's shape has no negative lengths, and {tuple(size)} does.")
    return size


def size_from_arguments(shape: tuple[Any, ...]) -> torch.Size:
    """Return the size meant by ``f(2, 3)`` or ``f((2, 3))``."""
    return size_of(shape[0] if len(shape) == 1 else shape)


class TensorSpec(ABC):
    """The base of all specs. A spec describes a value: its shape, dtype, device and the domain that it lies in.

    Indexing and the methods that reshape work as they do on a tensor, and return a new spec.

    Args:
        shape: The shape of one value, with any batch dimensions. None is a scalar's.
        device: Where the spec's values are made. By default, torch's default device.
        dtype: The dtype of the values, or None if they are not tensors.
    """

    shape: torch.Size
    dtype: Any
    device: Any
    _start: Any = 0
    """What a simulator calls a choice's first option, where an adapter counts from 0 instead."""

    def __init__(self, shape: Shape | None, device: Device, dtype: torch.dtype | None) -> None:
        self.shape = size_of(shape)
        self.device = torch.get_default_device() if device is None else torch.device(device)
        self.dtype = dtype
        self._fit_device()

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self.shape)

    @property
    def domain(self) -> str:
        """``"continuous"`` or ``"discrete"``."""
        return "continuous" if self.dtype is not None and self.dtype.is_floating_point else "discrete"

    def rand(self, shape: Shape | None = None) -> Any:
        """Return a random value from the domain. ``shape`` adds leading dimensions, for a batch of values."""
        return self._draw(size_of(shape) + self.shape, None).to(self.device)

    def zero(self, shape: Shape | None = None) -> Any:
        """Return zeros of the spec's shape and dtype. ``shape`` adds leading dimensions."""
        size = self.shape if shape is None else size_of(shape) + self.shape
        return torch.zeros(size, dtype=self.dtype, device=self.device)

    def one(self, shape: Shape | None = None) -> Any:
        """Return ones of the spec's shape and dtype. ``shape`` adds leading dimensions."""
        return torch.ones_like(self.zero(shape))

    def ones(self, shape: Shape | None = None) -> Any:
        """Return ones, with the leading dimensions ``shape``. This is another name for `one`."""
        return self.one(shape)

    def sample(self, shape: Shape | None = None) -> Any:
        """Return random values, with the leading dimensions ``shape``. This is another name for `rand`."""
        return self.rand(shape)

    def zeros(self, shape: Shape | None = None) -> Any:
        """Return zeros, with the leading dimensions ``shape``. This is another name for `zero`."""
        return self.zero(shape)

    def is_in(self, val: Any) -> bool:
        """Return whether ``val`` has the spec's dtype, ends in its shape and lies in its domain."""
        if not isinstance(val, Tensor) or val.dtype != self.dtype or not self._ends(val.shape):
            return False
        return self._holds(val)

    def assert_is_in(self, val: Any) -> None:
        """Raise `AssertionError` unless ``val`` is in the spec."""
        if not self.is_in(val):
            raise AssertionError(f"{val!r} is not in {self!r}. Use spec.project to move it there.")

    def project(self, val: Any) -> Any:
        """Return the value in the domain that is nearest to ``val``, which stays as it is."""
        return self._project(val).to(self.dtype)

    def encode(self, val: Any, *, ignore_device: bool = False) -> Any:
        """Return a simulator's value as a tensor of this spec.

        Args:
            val: A number, a list, an array or a tensor. A one-hot spec takes indices.
            ignore_device: Leave the result where it is, rather than move it to the spec's device.
        """
        tensor = val if isinstance(val, Tensor) else torch.from_numpy(np.array(val))
        tensor = self._encode(tensor).to(device=None if ignore_device else self.device, dtype=self.dtype)
        if self._ends(tensor.shape):
            return tensor
        if tensor.numel() == self.shape.numel():
            return tensor.reshape(self.shape)
        if self.shape[-1] == 1 and self._ends((*tensor.shape, 1)):
            return tensor.unsqueeze(-1)
        raise ValueError(f"A value of shape {tuple(tensor.shape)} does not fit {self!r}.")

    def to_numpy(self, val: Any, safe: bool | None = None) -> Any:
        """Return ``val`` as a simulator takes it, which undoes `encode`. A one-hot spec gives indices.

        With ``safe``, first check that ``val`` is in the spec.
        """
        if safe:
            self.assert_is_in(val)
        return val.detach().cpu().numpy().copy()

    def clone(self) -> Self:
        """Return a copy that shares nothing."""
        return self._reshaped(lambda tensor: tensor)

    def to(self, dest: torch.dtype | Device) -> Self:
        """Return a copy with the dtype ``dest``, or on the device ``dest``."""
        spec = self.clone()
        if isinstance(dest, torch.dtype):
            spec.dtype = dest
        elif dest is not None:
            spec.device = torch.device(dest)
        spec._fit_device()
        spec._change_tensors(lambda tensor: tensor)
        return spec

    def expand(self, *shape: Any) -> Self:
        """Return a copy that is repeated to fill ``shape``, which must end in the spec's own shape."""
        size = size_from_arguments(shape)
        try:
            return self._reshaped(lambda tensor: tensor.expand(size))
        except RuntimeError:
            raise ValueError(
                f"Cannot expand a spec of shape {tuple(self.shape)} to {tuple(size)}. "
                "Give the whole new shape: spec.expand(*batch, *spec.shape)."
            ) from None

    def unsqueeze(self, dim: int) -> Self:
        """Return a copy with a new dimension of length 1 at ``dim``."""
        return self._reshaped(lambda tensor: tensor.unsqueeze(dim))

    def squeeze(self, dim: int | None = None) -> Self:
        """Return a copy without the dimension ``dim`` if its length is 1, or by default without all such."""
        return self._reshaped(lambda tensor: tensor.squeeze() if dim is None else tensor.squeeze(dim))

    def reshape(self, *shape: Any) -> Self:
        """Return a copy with the same elements in the new ``shape``."""
        return self._reshaped(lambda tensor: tensor.reshape(*shape))

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Self:
        """Return a copy in which the dimensions from ``start_dim`` to ``end_dim`` are merged into one."""
        return self._reshaped(lambda tensor: tensor.flatten(start_dim, end_dim))

    def unbind(self, dim: int = 0) -> tuple[Self, ...]:
        """Return a spec for each index along ``dim``. ``torch.stack`` joins them again."""
        return tuple(self._reshaped(methodcaller("select", dim, index)) for index in range(self.shape[dim]))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _stack(*args, **(kwargs or {})) if function is torch.stack else NotImplemented

    def __getitem__(self, index: Any) -> Any:
        return self._reshaped(lambda tensor: tensor[index])

    def __contains__(self, val: Any) -> bool:
        return self.is_in(val)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, TensorSpec) or type(other) is not type(self):
            return False
        if (self.shape, self.dtype, self.device) != (other.shape, other.dtype, other.device):
            return False
        return all(map(_same, self._domain().values(), other._domain().values()))

    def __repr__(self) -> str:
        parts = [f"{name}={_brief(value)}" for name, value in self._domain().items() if value is not None]
        parts.append(f"shape={tuple(self.shape)}")
        if self.dtype is not None:
            parts.append(f"dtype={self.dtype}")
        if self.device.type != "cpu":
            parts.append(f"device='{self.device}'")
        return f"{type(self).__name__}({', '.join(parts)})"

    @abstractmethod
    def _draw(self, size: torch.Size, generator: torch.Generator | None) -> Any:
        """Draw on the CPU, so that a seed gives the same values on every device."""

    def _holds(self, val: Tensor) -> bool:
        return True

    def _project(self, val: Tensor) -> Tensor:
        return val

    def _encode(self, val: Tensor) -> Tensor:
        return val

    def _domain(self) -> dict[str, Any]:
        """What sets this spec apart from others of its class, shape and dtype."""
        return {}

    def _change_tensors(self, reshape: Reshape) -> None:  # noqa: B027
        """Replace each tensor that the spec holds with a reshaped copy on the spec's device."""

    def _stacked(self, specs: Sequence[Self], dim: int) -> Self:
        """Return ``specs``, which have this one's class, shape and dtype, along a new dimension."""
        if any(spec != self for spec in specs):
            raise unlike_specs(specs)
        return self._reshaped(lambda tensor: torch.stack([tensor] * len(specs), dim))

    def _fit_device(self) -> None:
        if self.dtype is torch.float64 and not has_float64(self.device):
            warnings.warn(
                f"The device {self.device.type!r} has no float64, so float64 values become float32 on it. "
                "Keep the env on the CPU if they need all their digits.",
                stacklevel=1,
            )
            self.dtype = torch.float32

    def _reshaped(self, reshape: Reshape) -> Self:
        spec = copy.copy(self)
        spec.shape = reshape(torch.empty(()).expand(self.shape)).shape
        spec._change_tensors(reshape)
        return spec

    def _ends(self, shape: Sequence[int]) -> bool:
        return len(shape) >= self.ndim and tuple(shape[len(shape) - self.ndim :]) == tuple(self.shape)


def _stack(tensors: Sequence[Any], dim: int = 0) -> Any:
    first = tensors[0]
    if any(
        type(spec) is not type(first) or (spec.shape, spec.dtype) != (first.shape, first.dtype)
        for spec in tensors
    ):
        raise unlike_specs(tensors)
    if not -first.ndim - 1 <= dim <= first.ndim:
        raise IndexError(f"Specs of the shape {tuple(first.shape)} cannot be stacked along dimension {dim}.")
    return first._stacked(tensors, dim % (first.ndim + 1))


def unlike_specs(specs: Sequence[Any]) -> ValueError:
    """Return the error for specs that have no stack."""
    return ValueError(
        f"Specs are stacked only if they differ in nothing but their bounds, and these are {list(specs)}. "
        "Give unlike ones keys of their own in a Composite."
    )


def _same(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, Tensor) and isinstance(theirs, Tensor):
        return torch.equal(ours, theirs)
    return not isinstance(ours, Tensor) and not isinstance(theirs, Tensor) and ours == theirs


def _brief(value: Any) -> str:
    if not isinstance(value, Tensor):
        return repr(value)
    if value.is_meta or value.numel() == 0:
        return "..."
    array = (value.float() if value.is_floating_point() else value).cpu().numpy()
    if (array == array.flat[0]).all():
        return str(array.flat[0])
    text = np.array2string(array, separator=", ", precision=4, threshold=8, edgeitems=2)
    return " ".join(text.split())
