"""Transforms of pictures. Their default key is ``"pixels"``."""

from collections.abc import Iterable

import torch
from torch.nn import functional

from rollick._core import arrays
from rollick._core.arrays import Array
from rollick._core.checks import whole_number
from rollick._core.errors import SpecError
from rollick.data.specs import Bounded, TensorSpec
from rollick.envs._engine.spec_set import SpecSet
from rollick.envs.transforms._specs import image_of, map_outputs
from rollick.envs.transforms.base import Keys, Transform


class ToTensorImage(Transform):
    """Turns pictures of shape ``[..., height, width, colours]`` into floats of shape ``[..., colours, height, width]``.

    Args:
        from_int: Whether to divide by 255. By default, only pictures of whole numbers are divided.
        unsqueeze: Whether a single picture gets a first dimension of length 1.
        dtype: The dtype of the result. The default is torch's, which is usually float32.
        in_keys: The pictures. The default is ``"pixels"``.
        out_keys: Where each result goes. By default it replaces the value that was read.
        shape_tolerant: Whether to leave the order of the dimensions alone, unless the last has length 1 or 3.
    """

    def __init__(
        self,
        from_int: bool | None = None,
        unsqueeze: bool = False,
        dtype: torch.dtype | None = None,
        *,
        in_keys: Keys = None,
        out_keys: Keys = None,
        shape_tolerant: bool = False,
    ) -> None:
        super().__init__(in_keys or ["pixels"], out_keys)
        self.from_int, self.unsqueeze, self.shape_tolerant = from_int, unsqueeze, shape_tolerant
        self.dtype = dtype or torch.get_default_dtype()

    def _transform_specs(self, specs: SpecSet) -> None:
        def converted(spec: TensorSpec) -> TensorSpec:
            if spec.dtype is torch.uint8 and not isinstance(spec, Bounded):
                spec = Bounded(0, 255, spec.shape, spec.device, spec.dtype)
            return image_of(spec, self._map)

        map_outputs(self, specs, converted)

    def _map(self, value: Array) -> Array:
        _require_picture(self, value, 3, "[..., height, width, colours]")
        divides = not arrays.dtype_of(value).is_floating_point if self.from_int is None else self.from_int
        if not self.shape_tolerant or value.shape[-1] in (1, 3):
            value = value.swapaxes(-1, -3).swapaxes(-1, -2)
        value = arrays.cast(value, self.dtype)
        value = value / 255 if divides else value
        return value[None] if self.unsqueeze and value.ndim == 3 else value


class GrayScale(Transform):
    """Turns pictures of shape ``[..., 3, height, width]`` into their luminance, ``[..., 1, height, width]``.

    The dtype stays, so whole numbers are rounded down.

    Args:
        in_keys: The pictures. The default is ``"pixels"``.
        out_keys: Where each result goes. By default it replaces the value that was read.
    """

    def __init__(self, in_keys: Keys = None, out_keys: Keys = None) -> None:
        super().__init__(in_keys or ["pixels"], out_keys)

    def _transform_specs(self, specs: SpecSet) -> None:
        map_outputs(self, specs, lambda spec: image_of(spec, self._map))

    def _map(self, value: Array) -> Array:
        if value.ndim < 3 or value.shape[-3] != 3:
            raise SpecError(
                f"GrayScale takes [..., 3, height, width], not {tuple(value.shape)}. Put ToTensorImage first."
            )
        floats = arrays.cast(value, arrays.float_dtype_for(value))
        red, green, blue = (floats[..., colour : colour + 1, :, :] for colour in range(3))
        return arrays.cast(0.2989 * red + 0.587 * green + 0.114 * blue, arrays.dtype_of(value))


class Resize(Transform):
    """Resizes pictures of shape ``[..., height, width]`` to ``[..., w, h]``.

    Despite their names, which are TorchRL's, ``w`` is the new height and ``h`` the new width. The dtype stays, so
    whole numbers are rounded to the nearest.

    Args:
        w: The new length of the second to last dimension, or a pair with both lengths.
        h: The new length of the last dimension. The default is ``w``.
        interpolation: ``"bilinear"``, ``"bicubic"``, ``"nearest"`` or ``"area"``. The first two use antialiasing.
        in_keys: The pictures. The default is ``"pixels"``.
        out_keys: Where each result goes. By default it replaces the value that was read.
    """

    def __init__(
        self,
        w: int | tuple[int, int],
        h: int | None = None,
        interpolation: str = "bilinear",
        in_keys: Keys = None,
        out_keys: Keys = None,
    ) -> None:
        super().__init__(in_keys or ["pixels"], out_keys)
        sides = w if isinstance(w, Iterable) else (w, h or w)
        self.w, self.h = (whole_number("Each of Resize's sizes", side) for side in sides)
        if interpolation not in ("bilinear", "bicubic", "nearest", "area"):
            raise ValueError(
                f"Resize takes 'bilinear', 'bicubic', 'nearest' or 'area', not {interpolation!r}."
            )
        self.interpolation = interpolation

    def _transform_specs(self, specs: SpecSet) -> None:
        def resized(spec: TensorSpec) -> TensorSpec:
            if isinstance(spec, Bounded):
                shape = self._map(spec.zero()).shape
                return Bounded(spec.low.min(), spec.high.max(), shape, spec.device, spec.dtype)
            return image_of(spec, self._map)

        map_outputs(self, specs, resized)

    def _map(self, value: Array) -> Array:
        _require_picture(self, value, 2, "[..., height, width]")
        planes = arrays.to_tensor(arrays.cast(value, arrays.float_dtype_for(value))).reshape(
            -1, 1, *value.shape[-2:]
        )
        smooths = self.interpolation.startswith("bi")
        resized = functional.interpolate(planes, (self.w, self.h), mode=self.interpolation, antialias=smooths)
        # Rounding, and a cubic's overshoot, must not take a value out of its spec.
        resized = resized.clamp(planes.amin((2, 3), keepdim=True), planes.amax((2, 3), keepdim=True))
        dtype = arrays.dtype_of(value)
        resized = resized if dtype.is_floating_point else resized.round()
        return arrays.like(resized.to(dtype).reshape(*value.shape[:-2], self.w, self.h), value)


class CenterCrop(Transform):
    """Cuts the middle out of pictures of shape ``[..., height, width]``, which gives ``[..., w, h]``.

    Despite their names, which are TorchRL's, ``w`` is the new height and ``h`` the new width.

    Args:
        w: How much to keep of the second to last dimension.
        h: How much to keep of the last dimension. The default is ``w``.
        in_keys: The pictures. The default is ``"pixels"``.
        out_keys: Where each result goes. By default it replaces the value that was read.
    """

    def __init__(self, w: int, h: int | None = None, in_keys: Keys = None, out_keys: Keys = None) -> None:
        super().__init__(in_keys or ["pixels"], out_keys)
        self.w, self.h = whole_number("w", w), whole_number("h", w if h is None else h)

    def _transform_specs(self, specs: SpecSet) -> None:
        map_outputs(self, specs, lambda spec: spec._reshaped(self._map))

    def _map(self, value: Array) -> Array:
        _require_picture(self, value, 2, "[..., height, width]")
        rows, columns = value.shape[-2:]
        if rows < self.w or columns < self.h:
            raise SpecError(
                f"CenterCrop cannot cut {self.w} by {self.h} out of the shape {tuple(value.shape)}. "
                "Put ToTensorImage first, or crop less."
            )
        top, left = round((rows - self.w) / 2), round((columns - self.h) / 2)
        return value[..., top : top + self.w, left : left + self.h]


def _require_picture(transform: Transform, value: Array, dims: int, form: str) -> None:
    if value.ndim < dims:
        raise SpecError(
            f"{type(transform).__name__} takes {form}, not {tuple(value.shape)}. Check its in_keys."
        )
