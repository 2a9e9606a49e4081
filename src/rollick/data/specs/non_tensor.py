"""The spec of Python objects."""

from __future__ import annotations

from typing import Any, Self

import torch
from tensordict import NonTensorData
from torch import Tensor

from rollick._core.compat.tensordict import one_object
from rollick.data.specs.base import Device, Shape, TensorSpec, size_of


class NonTensor(TensorSpec):
    """The spec of Python objects, such as strings. Anything but a tensor is in it.

    Args:
        shape: The batch size, with one object at each place.
        device: The device that the spec reports. The objects themselves are never moved.
        dtype: Accepted for TorchRL's sake. The spec's ``dtype`` is always None.
        example_data: The object that `rand`, `zero` and `one` put at each place.
    """

    def __init__(
        self,
        shape: Shape = (1,),
        device: Device = None,
        dtype: torch.dtype | None = None,
        example_data: Any = None,
    ) -> None:
        super().__init__(shape, device, None)
        self.example_data = example_data

    def rand(self, shape: Shape | None = None) -> NonTensorData:
        return self.zero(shape)

    def zero(self, shape: Shape | None = None) -> NonTensorData:
        return self._draw(size_of(shape) + self.shape, None)

    def one(self, shape: Shape | None = None) -> NonTensorData:
        return self.zero(shape)

    def is_in(self, val: Any) -> bool:
        """Return whether ``val`` is anything but a tensor."""
        return not isinstance(val, Tensor)

    def project(self, val: Any) -> Any:
        return val

    def encode(self, val: Any, *, ignore_device: bool = False) -> Any:
        """Return ``val`` as it is, whatever ``ignore_device`` says."""
        return val

    def to_numpy(self, val: Any, safe: bool | None = None) -> Any:
        """Return ``val`` as it is, whatever ``safe`` says."""
        return val

    def to(self, dest: torch.dtype | Device) -> Self:
        return self.clone() if isinstance(dest, torch.dtype) else super().to(dest)

    def _draw(self, size: torch.Size, generator: torch.Generator | None) -> NonTensorData:
        return one_object(self.example_data, size)
