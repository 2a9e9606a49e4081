"""What is done to an observation before it is stored: pictures are shrunk and stacked, and numbers become float32."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from rollick._core import arrays
from rollick._core.arrays import Array
from rollick.data import Bounded, TensorSpec, Unbounded
from rollick.training.agent.specs import options_per_entry
from rollick.training.settings.common import Settings

SIDE = 84
_SMALLEST_SIDE = 36  # the ConvNet needs this much
_LUMINANCE = [0.299, 0.587, 0.114]


def is_picture(spec: TensorSpec, settings: Settings) -> bool:
    """Tell whether an observation is a picture as envs render it: bytes, with any colours last."""
    fits = len(spec.shape) == 2 or (len(spec.shape) == 3 and spec.shape[-1] in (1, 3))
    return fits and min(spec.shape[:2]) >= _SMALLEST_SIDE and _holds_pixels(spec, settings)


def is_picture_stack(spec: TensorSpec, settings: Settings) -> bool:
    """Tell whether an observation is ready for the ConvNet, as EnvPool's is: bytes, channels first."""
    return len(spec.shape) == 3 and min(spec.shape[1:]) >= _SMALLEST_SIDE and _holds_pixels(spec, settings)


def _holds_pixels(spec: TensorSpec, settings: Settings) -> bool:
    # Bytes of a smaller range are a grid's cells, which shrinking would round away.
    has_full_range = isinstance(spec, Unbounded) or (
        isinstance(spec, Bounded) and int(spec.high.max()) == 255
    )
    return spec.dtype == torch.uint8 and (has_full_range or settings.rules.ignores_observation_ranges)


class PictureStack(nn.Module):
    """Shrinks a picture to 84×84 and puts it after the episode's latest ones, as in Mnih et al. (2015)."""

    _is_pure = True
    luminance: Tensor
    rows: Tensor
    columns: Tensor

    def __init__(self, spec: TensorSpec, settings: Settings) -> None:
        super().__init__()
        height, width, *colours = spec.shape
        self.has_colour_axis = bool(colours)
        self.channels = 3 if colours == [3] and not settings.grayscale else 1
        self.depth = settings.frame_stack
        self.spec = Bounded(0, 255, (self.depth * self.channels, SIDE, SIDE), dtype=torch.uint8)
        self.past_shape = ((self.depth - 1) * self.channels, SIDE, SIDE)
        self.register_buffer(
            "luminance", torch.tensor(_LUMINANCE if colours == [3] else [1.0]), persistent=False
        )
        # Averaging over areas, as two matrix products: ONNX has no pooling for uneven ratios.
        rows, columns = (functional.adaptive_avg_pool1d(torch.eye(side), SIDE) for side in (height, width))
        self.register_buffer("rows", rows.T.contiguous(), persistent=False)
        self.register_buffer("columns", columns, persistent=False)

    def forward(self, pictures: Tensor, past: Tensor | None, is_first: Tensor | None = None) -> Tensor:
        """Return the stacks of a batch of pictures.

        ``past`` is what `past_of` gave a step ago. With none, or where ``is_first``, the picture is repeated.
        """
        planes = pictures.float()
        if self.channels == 3:
            planes = planes.movedim(-1, -3)
        else:
            planes = (planes @ self.luminance if self.has_colour_axis else planes).unsqueeze(-3)
        newest = (self.rows @ planes @ self.columns).round().to(torch.uint8)
        if past is None:
            return newest.tile(self.depth, 1, 1)
        stack = torch.cat([past, newest], -3)
        if is_first is None:
            return stack
        return torch.where(is_first[..., None, None], newest.tile(self.depth, 1, 1), stack)

    def past_of(self, stack: Tensor) -> Tensor:
        """Return the part of a stack that the next one keeps."""
        return stack[..., self.channels :, :, :]


class ToFloat32(nn.Module):
    """Casts wide numbers on the host. An entry whose range float32 could not resolve is first moved onto [0, 1]."""

    _is_pure = True

    def __init__(self, spec: TensorSpec, settings: Settings) -> None:
        super().__init__()
        self.spec = Unbounded(spec.shape, dtype=torch.float32)
        # Plain attributes, which stay on the host when the agent moves to a device.
        self.origin: Tensor | None = None
        if isinstance(spec, Bounded) and not settings.rules.ignores_observation_ranges:
            self.exact_dtype = torch.float64 if spec.dtype.is_floating_point else torch.int64
            low, high = spec.low.to(self.exact_dtype), spec.high.to(self.exact_dtype)
            width = (high - low).double()
            is_narrow = (width > 0) & ((width < 1e-3 * low.double().abs()) | (width < 1e-12))
            if is_narrow.any():
                self.origin, self.width = torch.where(is_narrow, low, 0), torch.where(is_narrow, width, 1.0)

    def forward(self, values: Array) -> Array:
        """Return ``values``, a NumPy array or a tensor, in float32."""
        if self.origin is not None:
            moved = arrays.cast(values, self.exact_dtype) - arrays.like(self.origin, values)
            values = moved / arrays.like(self.width, values)
        return arrays.cast(values, torch.float32)


class Preprocessing(nn.Module):
    """The steps for each observation that needs one, by its position among the env's.

    Attributes:
        specs: The observations afterwards, which is how they are stored.
    """

    _is_pure = True

    def __init__(self, specs: list[TensorSpec], settings: Settings) -> None:
        super().__init__()
        self.specs = list(specs)
        self.pictures: dict[int, PictureStack] = {}
        self.numbers: dict[int, ToFloat32] = {}
        for position, spec in enumerate(specs):
            step: PictureStack | ToFloat32
            if is_picture(spec, settings) and not settings.encoder:
                step = self.pictures[position] = PictureStack(spec, settings)
            elif (cast := _cast_for(spec, settings)) is not None:
                step = self.numbers[position] = cast
            else:
                continue
            self.add_module(str(position), step)
            self.specs[position] = step.spec
        # For each picture, a flag that its episode has begun, and its past.
        self.memory_sizes = [
            size for stack in self.pictures.values() for size in (1, math.prod(stack.past_shape))
        ]

    def forward(self, observations: list[Tensor], memory: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Return the observations as they are stored, and the next memory. Memory is flat, and starts as zeros."""
        observations, next_memory = list(observations), []
        for position, cast in self.numbers.items():
            observations[position] = cast(observations[position])
        for (position, stack), begun, past in zip(
            self.pictures.items(), memory[::2], memory[1::2], strict=True
        ):
            past = past.to(torch.uint8).reshape(*past.shape[:-1], *stack.past_shape)
            observations[position] = stack(observations[position], past, is_first=begun == 0)
            next_memory += [torch.ones_like(begun), stack.past_of(observations[position]).flatten(-3).float()]
        return observations, next_memory


def _cast_for(spec: TensorSpec, settings: Settings) -> ToFloat32 | None:
    if options_per_entry(spec) is not None or not isinstance(spec, (Bounded, Unbounded)):
        return None
    cast = ToFloat32(spec, settings)
    # Whole numbers stay whole for an encoder, which may look them up in an embedding.
    if not spec.dtype.is_floating_point and (settings.encoder or settings.rules.ignores_observation_ranges):
        return None
    is_wide = spec.dtype == torch.float64 or (not spec.dtype.is_floating_point and spec.dtype.itemsize >= 4)
    return cast if is_wide or cast.origin is not None else None
