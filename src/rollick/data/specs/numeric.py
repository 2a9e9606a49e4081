"""Specs of numbers in a range."""

from __future__ import annotations

from abc import ABCMeta
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from rollick._core.compat.devices import has_float64
from rollick.data.specs.base import Device, Reshape, Shape, TensorSpec, size_of

_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)
"""torch can hold these, but not draw or order them."""


@dataclass
class Range:
    """The domain of a numeric spec, which is its ``space``. Both bounds are included.

    Attributes:
        low: The lowest value of each element.
        high: The highest value of each element.
    """

    low: Tensor
    high: Tensor


ContinuousBox = Range


class Bounded(TensorSpec):
    """Numbers from ``low`` to ``high``, both included, like Gymnasium's ``Box``.

    `rand` draws uniformly between finite bounds.

    Args:
        low: The lowest value: one number for all elements, or one for each. It may be minus infinity.
        high: The highest value, given in the same way. It may be infinity.
        shape: The shape of a value. The default is the bounds' shape, so two plain numbers need one.
        device: Where the spec's values are made. By default, torch's default device.
        dtype: The dtype of the values, by default torch's default for floats. With an integer dtype, the spec
            holds the whole numbers between the bounds.

    Example:
        >>> import torch
        >>> from rollick.data import Bounded
        >>> spec = Bounded(-1, 1, shape=(2,))
        >>> spec.is_in(spec.rand())
        True
        >>> spec.project(torch.tensor([0.5, 3.0]))
        tensor([0.5000, 1.0000])
    """

    def __init__(
        self,
        low: Any,
        high: Any,
        shape: Shape | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        low, high = (
            b.detach() if isinstance(b, Tensor) else torch.from_numpy(np.array(b)) for b in (low, high)
        )
        if shape is None and not (low.ndim or high.ndim):
            raise RuntimeError("Bounded needs a shape, or bounds that have one: Bounded(-1, 1, shape=(3,)).")
        try:
            size = torch.broadcast_shapes(low.shape, high.shape) if shape is None else size_of(shape)
            low, high = (
                b.reshape(size) if b.numel() == size.numel() else b.expand(size) for b in (low, high)
            )
        except RuntimeError:
            shapes = f"{tuple(low.shape)} and {tuple(high.shape)}"
            raise RuntimeError(f"Bounds of shapes {shapes} do not fit each other or {shape=}.") from None
        super().__init__(size, device, dtype or torch.get_default_dtype())
        if not low.is_meta and not (low.cpu().double() <= high.cpu().double()).all():
            raise ValueError(f"Bounded needs low <= high and no NaN, but got {low} and {high}.")
        if not self.dtype.is_floating_point and not low.is_meta:  # the whole numbers between the bounds
            low = low.ceil() if low.is_floating_point() else low
            high = high.floor() if high.is_floating_point() else high
            if not (low.cpu().double() <= high.cpu().double()).all():
                raise ValueError(
                    f"No {self.dtype} lies between these bounds. Widen them, or use a float dtype."
                )
        self.space = Range(low, high)
        self._change_tensors(lambda bound: bound)

    @property
    def low(self) -> Tensor:
        """The lowest value of each element."""
        return self.space.low

    @property
    def high(self) -> Tensor:
        """The highest value of each element."""
        return self.space.high

    def _draw(self, size: torch.Size, generator: torch.Generator | None) -> Tensor:
        low, high = self.low.cpu().double(), self.high.cpu().double()
        share = torch.rand(size, dtype=torch.float64, generator=generator, device="cpu")
        if not self.dtype.is_floating_point:
            value = (low + share * (high - low + 1)).floor()
        else:
            value = low * (1 - share) + high * share  # high - low may overflow
            if not (low.isfinite().all() and high.isfinite().all()):
                noise = torch.randn(size, dtype=torch.float64, generator=generator, device="cpu")
                value = torch.where(high.isinf(), low + noise.abs(), value)
                value = torch.where(low.isinf(), torch.where(high.isinf(), noise, high - noise.abs()), value)
        return _clamped(_saturating_cast(value, self.dtype), self.low.cpu(), self.high.cpu())

    def _holds(self, val: Tensor) -> bool:
        val, low, high = (_comparable(part.to(val.device)) for part in (val, self.low, self.high))
        return bool(((val >= low) & (val <= high)).all())

    def _project(self, val: Tensor) -> Tensor:
        if val.is_floating_point() and not self.dtype.is_floating_point:
            val = _saturating_cast(val.round(), self.dtype)
        return _clamped(val, self.low.to(val.device), self.high.to(val.device))

    def _domain(self) -> dict[str, Any]:
        return {"low": self.low, "high": self.high}

    def _stacked(self, specs: Sequence[Self], dim: int) -> Self:
        stacked = super()._stacked([self] * len(specs), dim)
        stacked.space = Range(
            torch.stack([spec.low for spec in specs], dim), torch.stack([spec.high for spec in specs], dim)
        )
        return stacked

    def _change_tensors(self, reshape: Reshape) -> None:
        low, high = (_saturating_cast(reshape(bound), self.dtype) for bound in (self.low, self.high))
        self.space = Range(low.to(self.device).contiguous(), high.to(self.device).contiguous())


class Unbounded(TensorSpec):
    """Any number that the dtype can hold. For floats, `rand` draws from a standard normal distribution.

    Args:
        shape: The shape of a value.
        device: Where the spec's values are made. By default, torch's default device.
        dtype: The dtype of the values, by default torch's default for floats.
    """

    def __init__(self, shape: Shape = (1,), device: Device = None, dtype: torch.dtype | None = None) -> None:
        super().__init__(shape, device, dtype or torch.get_default_dtype())

    @property
    def space(self) -> Range:
        """The finite range of the dtype."""
        low, high = (torch.tensor(end, dtype=self.dtype, device=self.device) for end in _limits(self.dtype))
        return Range(low.expand(self.shape), high.expand(self.shape))

    def _draw(self, size: torch.Size, generator: torch.Generator | None) -> Tensor:
        if self.dtype.is_floating_point:
            return torch.randn(size, dtype=self.dtype, generator=generator, device="cpu")
        drawn = torch.empty(size, dtype=torch.int64 if self.dtype in _UNSIGNED else self.dtype, device="cpu")
        return drawn.random_(generator=generator).to(self.dtype)


class _ByDtype(ABCMeta):
    """Makes a class a name for some of the `Unbounded` specs, so that those of one dtype are all equal."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        spec = super().__call__(*args, **kwargs)
        return Unbounded(spec.shape, spec.device, spec.dtype) if cls.__base__ is Unbounded else spec

    def __instancecheck__(cls, spec: Any) -> bool:
        if cls.__base__ is not Unbounded:  # a user's subclass
            return super().__instancecheck__(spec)
        return isinstance(spec, Unbounded) and spec.dtype.is_floating_point == (cls is UnboundedContinuous)


class UnboundedContinuous(Unbounded, metaclass=_ByDtype):
    """Makes an `Unbounded`, from the same arguments. ``isinstance`` matches any `Unbounded` of floats."""


class UnboundedDiscrete(Unbounded, metaclass=_ByDtype):
    """Makes an `Unbounded` of whole numbers. ``isinstance`` matches any `Unbounded` that is not of floats.

    Args:
        shape: The shape of a value.
        device: Where the spec's values are made. By default, torch's default device.
        dtype: The integer dtype of the values.
    """

    def __init__(
        self, shape: Shape = (1,), device: Device = None, dtype: torch.dtype | None = torch.int64
    ) -> None:
        super().__init__(shape, device, dtype or torch.int64)


def _comparable(value: Tensor) -> Tensor:
    """Return ``value`` in a dtype that torch can order."""
    if value.dtype is torch.uint64:
        return value.double()
    return value.long() if value.dtype in _UNSIGNED else value


def _clamped(value: Tensor, low: Tensor, high: Tensor) -> Tensor:
    if low.dtype is torch.uint64:  # float64 is good enough to compare by, but would round the result
        value = _saturating_cast(value, low.dtype)
        return torch.from_numpy(np.asarray(value.numpy().clip(low.numpy(), high.numpy())))
    clamped = _comparable(value).clamp(_comparable(low), _comparable(high))
    return clamped.to(low.dtype) if value.dtype is low.dtype else clamped


def _limits(dtype: torch.dtype) -> tuple[Any, Any]:
    if dtype == torch.bool:
        return 0, 1
    info = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return info.min, info.max


def _saturating_cast(value: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a copy in ``dtype``, where a number beyond an integer dtype becomes its limit."""
    cast = value.to(dtype, copy=True)
    if dtype.is_floating_point or dtype is value.dtype or value.is_meta:
        return cast
    lowest, highest = (torch.tensor(end, dtype=dtype, device=value.device) for end in _limits(dtype))
    wide = value.double() if has_float64(value.device) else value.float()
    return torch.where(wide >= highest.to(wide), highest, torch.where(wide <= lowest.to(wide), lowest, cast))
