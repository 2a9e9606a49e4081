"""The map between the real line and an action's bounds."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import hardtanh

from rollick._core.compat.torch import is_tracing


class Interval:
    """Bounds, with what squashing into them needs worked out once."""

    def __init__(self, low: Any, high: Any) -> None:
        low, high = _simplest(low), _simplest(high)
        self.has_tensors = isinstance(low, Tensor) or isinstance(high, Tensor)
        self.radius = (high - low) / 2
        self.centre = (high + low) / 2
        if self.has_tensors:
            low, high = low + torch.zeros_like(self.centre), high + torch.zeros_like(self.centre)
            valid = not _is_readable(low) or bool(((self.radius > 0) & self.radius.isfinite()).all())
        else:
            valid = 0 < self.radius < math.inf
        if not valid:
            raise BoundsError(f"This needs finite bounds with low < high, not low={low} and high={high}.")
        self.low, self.high = low, high
        self.log_radius = self.radius.log() if self.has_tensors else math.log(self.radius)
        self.is_centred = not self.has_tensors and self.centre == 0
        self.is_unit = self.is_centred and self.radius == 1

    def squash(self, value: Tensor, strictly_inside: bool = False) -> Tensor:
        """Return ``tanh(value)``, stretched from (-1, 1) to the bounds."""
        unit = value.tanh()
        if strictly_inside:
            unit = _off_the_edge(unit)
        if self.is_centred:
            return unit if self.is_unit else unit * self.radius
        stretched = unit * like(self.radius, unit) + like(self.centre, unit)
        return stretched.clamp(like(self.low, unit), like(self.high, unit))  # rounding may overshoot

    def unsquash(self, value: Tensor) -> Tensor:
        """Invert `squash`. A value on a bound is read as lying just inside it."""
        if not self.is_centred:
            value = value - like(self.centre, value)
        if not self.is_unit:
            value = value / like(self.radius, value)
        return _off_the_edge(value).atanh()


class BoundsError(ValueError, RuntimeError):
    """Bounds enclose nothing, or are infinite."""


def like(bound: Any, value: Tensor) -> Any:
    """Return a number as it is, and a tensor with the dtype and device of ``value``."""
    return bound.to(value) if isinstance(bound, Tensor) else bound


def _off_the_edge(unit: Tensor) -> Tensor:
    limit = 1 - torch.finfo(unit.dtype).resolution
    return hardtanh(unit, -limit, limit)


def _is_readable(tensor: Tensor) -> bool:
    return not (is_tracing() or tensor.is_meta)


def _simplest(bound: Any) -> Any:
    """Return a bound that is the same everywhere as a float, which fits any shape, dtype and device."""
    if isinstance(bound, (int, float)):
        return float(bound)
    bound = torch.as_tensor(bound)
    if bound.requires_grad or not _is_readable(bound):
        return bound
    least, most = (float(end) for end in bound.aminmax())
    return least if least == most else bound
