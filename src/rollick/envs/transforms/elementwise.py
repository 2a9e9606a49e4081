"""Transforms that change each number by itself."""

import math

import numpy as np
import torch
from torch import Tensor

from rollick._core import arrays
from rollick._core.arrays import Array
from rollick._core.compat.devices import Float64Buffers, has_float64
from rollick._core.keys import Key, path_of
from rollick._core.layout import Frame
from rollick.data.specs import Bounded, Composite, TensorSpec
from rollick.envs._engine.spec_set import SpecSet
from rollick.envs.transforms._specs import image_of, map_inputs, map_outputs
from rollick.envs.transforms.base import Form, Keys, Transform

_FLAGS = ("done", "terminated", "truncated", "placeholder")


class DTypeCastTransform(Transform):
    """Casts the env's outputs to another dtype, and its inputs back.

    With neither ``in_keys`` nor ``in_keys_inv``, it casts every value of ``dtype_in``, except the done flags.

    Args:
        dtype_in: The dtype that the env itself uses.
        dtype_out: The dtype that the policy sees and gives. Values are cast as torch does, so a narrower dtype
            rounds or wraps.
        in_keys: The outputs to cast to ``dtype_out``.
        out_keys: Where each result goes. By default it replaces the value that was read.
        in_keys_inv: The env's inputs to cast back to ``dtype_in``.
        out_keys_inv: The names that the policy uses for those inputs. The default is ``in_keys_inv``.
    """

    def __init__(
        self,
        dtype_in: torch.dtype,
        dtype_out: torch.dtype,
        in_keys: Keys = None,
        out_keys: Keys = None,
        in_keys_inv: Keys = None,
        out_keys_inv: Keys = None,
    ) -> None:
        if not isinstance(dtype_in, torch.dtype) or not isinstance(dtype_out, torch.dtype):
            raise TypeError(
                f"DTypeCastTransform takes two of torch's dtypes, not {dtype_in!r} and {dtype_out!r}."
            )
        super().__init__(in_keys, out_keys, in_keys_inv, out_keys_inv)
        self.dtype_in, self.dtype_out = dtype_in, dtype_out
        self._takes_all = in_keys is None and in_keys_inv is None

    def _form_above(self, below: Form) -> Form:
        # NumPy has no bfloat16.
        return below._replace(uses_numpy=False) if self.dtype_out is torch.bfloat16 else below

    def _transform_specs(self, specs: SpecSet) -> None:
        if self._takes_all:
            self.in_keys = self.out_keys = self._keys_in(specs.observation) + self._keys_in(specs.reward)
            self.in_keys_inv = self.out_keys_inv = self._keys_in(specs.action) + self._keys_in(specs.state)
        map_outputs(self, specs, lambda spec: spec.to(self.dtype_out), keeps_values=True)
        map_inputs(self, specs, lambda spec: _cast_within(spec, self.dtype_out))

    def _keys_in(self, specs: Composite) -> list[Key]:
        leaves = specs.items(include_nested=True, leaves_only=True)
        return [key for key, spec in leaves if spec.dtype is self.dtype_in]

    def _map(self, value: Array) -> Array:
        return arrays.cast(value, self.dtype_out)

    def _map_inverse(self, value: Array) -> Array:
        return arrays.cast(value, self.dtype_in)

    def _call_frame(self, frame: Frame, strict: bool = True) -> Frame:
        if not self._takes_all:
            return super()._call_frame(frame, strict)
        dtype = self.dtype_in
        return {
            key: self._apply_transform(value)
            if arrays.dtype_of(value) is dtype and (dtype is not torch.bool or path_of(key)[-1] not in _FLAGS)
            else value
            for key, value in frame.items()
        }


class DoubleToFloat(DTypeCastTransform):
    """Casts the env's float64 outputs to float32, and its inputs back.

    With neither ``in_keys`` nor ``in_keys_inv``, it casts every float64 value. An action's bounds are rounded
    inwards, so that each float32 action lies within the env's own.

    Args:
        in_keys: The outputs to cast to float32.
        out_keys: Where each result goes. By default it replaces the value that was read.
        in_keys_inv: The env's inputs to cast back to float64.
        out_keys_inv: The names that the policy uses for those inputs. The default is ``in_keys_inv``.
    """

    dtype_in, dtype_out = torch.float64, torch.float32  # for one that was pickled without them

    def __init__(
        self, in_keys: Keys = None, out_keys: Keys = None, in_keys_inv: Keys = None, out_keys_inv: Keys = None
    ) -> None:
        super().__init__(self.dtype_in, self.dtype_out, in_keys, out_keys, in_keys_inv, out_keys_inv)


class SignTransform(Transform):
    """Replaces each number with its sign, -1, 0 or 1. A NaN stays a NaN.

    It takes the arguments of `Transform`, and has no default keys. For Atari's rewards, use
    ``SignTransform(in_keys=["reward"])``.
    """

    def _transform_specs(self, specs: SpecSet) -> None:
        map_outputs(self, specs, lambda spec: Bounded(-1, 1, spec.shape, spec.device, spec.dtype))
        map_inputs(self, specs, lambda spec: spec)

    def _map(self, value: Array) -> Array:
        if isinstance(value, Tensor):
            return torch.where(value.isnan(), value, value.sign())
        return value if value.dtype == bool else np.sign(value)

    _map_inverse = _map


class Affine(Transform, Float64Buffers):
    """``value * scale + loc``, or with ``standard_normal`` ``(value - loc) / scale``."""

    loc: Tensor
    scale: Tensor

    def __init__(
        self, loc: float | Tensor, scale: float | Tensor, standard_normal: bool, *keys: Keys
    ) -> None:
        super().__init__(*keys)
        self.standard_normal = standard_normal
        self.register_buffer("loc", _numbers(loc))
        self.register_buffer("scale", _numbers(scale))
        if standard_normal and (self.scale == 0).any():
            raise ValueError("With standard_normal=True the values are divided by scale, so it cannot be 0.")

    def _transform_specs(self, specs: SpecSet) -> None:
        map_outputs(self, specs, self._mapped_spec)
        map_inputs(self, specs, self._mapped_spec)

    def _mapped_spec(self, spec: TensorSpec) -> TensorSpec:
        return image_of(spec, self._map)

    def _map(self, value: Array) -> Array:
        return self._shifted(value, self.standard_normal)

    def _map_inverse(self, value: Array) -> Array:
        return self._shifted(value, not self.standard_normal)

    def _shifted(self, value: Array, divides: bool) -> Array:
        dtype = arrays.float_dtype_for(value)
        # Large whole numbers would be rounded in float32, before the shift brings them near 0.
        working = _float_that_holds(value)
        loc, scale = (arrays.cast(arrays.like(part, value), working) for part in (self.loc, self.scale))
        value = arrays.cast(value, working)
        return arrays.cast((value - loc) / scale if divides else value * scale + loc, dtype)


class RewardScaling(Affine):
    """Scales and shifts rewards, to ``reward * scale + loc``.

    Args:
        loc: The shift.
        scale: The factor.
        in_keys: The rewards to change. The default is ``"reward"``.
        out_keys: Where each result goes. By default it replaces the value that was read.
        standard_normal: Whether to compute ``(reward - loc) / scale`` instead.
    """

    def __init__(
        self,
        loc: float | Tensor,
        scale: float | Tensor,
        in_keys: Keys = None,
        out_keys: Keys = None,
        standard_normal: bool = False,
    ) -> None:
        super().__init__(loc, scale, standard_normal, in_keys or ["reward"], out_keys)


class ClipTransform(Transform, Float64Buffers):
    """Clips the env's outputs, or its inputs, to a range. It has no default keys, and needs at least one bound.

    Whole numbers keep their dtype if the bounds are whole too. Otherwise outputs become floats, and inputs go to
    the nearest whole number within the bounds, which is all that the env can take.

    Args:
        in_keys: The outputs to clip.
        out_keys: Where each result goes. By default it replaces the value that was read.
        in_keys_inv: The inputs to clip before the env gets them, such as ``"action"``. Their specs stay as they
            are.
        out_keys_inv: The names that the policy uses for those inputs. The default is ``in_keys_inv``.
        low: The lower bound, as a number or a tensor that broadcasts. By default there is none.
        high: The upper bound, likewise.
    """

    low: Tensor
    high: Tensor

    def __init__(
        self,
        in_keys: Keys = None,
        out_keys: Keys = None,
        in_keys_inv: Keys = None,
        out_keys_inv: Keys = None,
        *,
        low: float | Tensor | None = None,
        high: float | Tensor | None = None,
    ) -> None:
        if low is None and high is None:
            raise TypeError(f"{type(self).__name__} needs a lower bound, an upper bound or both.")
        super().__init__(in_keys, out_keys, in_keys_inv, out_keys_inv)
        self.register_buffer("low", _numbers(-math.inf if low is None else low))
        self.register_buffer("high", _numbers(math.inf if high is None else high))
        if not (self.low <= self.high).all():
            raise ValueError(f"The lower bound, {low}, is above the upper one, {high}. Swap them.")

    def _transform_specs(self, specs: SpecSet) -> None:
        def clipped(spec: TensorSpec) -> TensorSpec:
            if not isinstance(spec, Bounded):
                spec = Bounded(-math.inf, math.inf, spec.shape, spec.device, spec.dtype)
            return image_of(spec, self._map)

        map_outputs(self, specs, clipped)
        map_inputs(self, specs, lambda spec: spec)

    def _map(self, value: Array) -> Array:
        if not arrays.dtype_of(value).is_floating_point:
            bounds = torch.cat([self.low.flatten(), self.high.flatten()]).cpu()
            if (bounds != bounds.floor()).any():
                fits_float32 = bounds.abs().max() <= 2**24
                value = arrays.cast(value, torch.float32 if fits_float32 else _float_that_holds(value))
        return self._map_inverse(value)

    def _map_inverse(self, value: Array) -> Array:
        dtype, bounds = arrays.dtype_of(value), (self.low, self.high)
        if not dtype.is_floating_point:
            shape = torch.broadcast_shapes(self.low.shape, self.high.shape)
            whole = Bounded(self.low.cpu(), self.high.cpu(), shape, "cpu", dtype)
            bounds = whole.low, whole.high
        return value.clip(*(arrays.cast(arrays.like(bound, value), dtype) for bound in bounds))


class RewardClipping(ClipTransform):
    """Clips rewards to a range. It needs at least one bound.

    Args:
        clamp_min: The lowest reward. By default there is no lower bound.
        clamp_max: The highest reward. By default there is no upper bound.
        in_keys: The rewards to clip. The default is ``"reward"``.
        out_keys: Where each result goes. By default it replaces the value that was read.
    """

    def __init__(
        self,
        clamp_min: float | None = None,
        clamp_max: float | None = None,
        in_keys: Keys = None,
        out_keys: Keys = None,
    ) -> None:
        super().__init__(in_keys or ["reward"], out_keys, low=clamp_min, high=clamp_max)


def _float_that_holds(value: Array) -> torch.dtype:
    """Return the dtype of ``value``, or for whole numbers the float that comes nearest to holding them all."""
    dtype = arrays.dtype_of(value)
    if dtype.is_floating_point or dtype.itemsize < 4:
        return arrays.float_dtype_for(value)
    return torch.float32 if isinstance(value, Tensor) and not has_float64(value.device) else torch.float64


def _cast_within(spec: TensorSpec, dtype: torch.dtype) -> TensorSpec:
    """Return a spec of ``dtype`` whose every value is in ``spec``. The nearest number to a bound may lie outside."""
    if not isinstance(spec, Bounded):
        return spec.to(dtype)
    narrow = Bounded(spec.low, spec.high, spec.shape, spec.device, dtype)
    if not dtype.is_floating_point:
        return narrow
    low = torch.where(narrow.low < spec.low, narrow.low.nextafter(narrow.high), narrow.low)
    high = torch.where(narrow.high > spec.high, narrow.high.nextafter(low), narrow.high)
    return Bounded(low, high, spec.shape, spec.device, dtype)


def _numbers(value: float | Tensor) -> Tensor:
    """Return a copy as a tensor. A Python number keeps all its digits, for float64 envs."""
    return (
        value.detach().clone() if isinstance(value, Tensor) else torch.from_numpy(np.array(value, np.float64))
    )
