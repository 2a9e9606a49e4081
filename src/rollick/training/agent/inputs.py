"""From stored observations, whatever their types, to what the networks read."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rollick.data import Binary, OneHot, TensorSpec
from rollick.training.agent.normalizers import Standardizer
from rollick.training.agent.preprocessing import is_picture_stack
from rollick.training.agent.specs import options_per_entry
from rollick.training.settings.common import Settings

VECTOR, IMAGE = "input_vector", "input_image"


class Inputs(nn.Module):
    """Gives one float vector and one float image, each only if the env has any.

    For a user's encoder it keeps the observations apart, and changes only floats, which it may standardise.

    Attributes:
        out_keys: The names of what it gives.
    """

    _is_pure = True

    def __init__(self, specs: Sequence[TensorSpec], settings: Settings) -> None:
        super().__init__()
        self.keeps_apart = bool(settings.encoder)
        self.vectors: dict[int, _AsVector] = {}
        self.images: list[int] = []
        for position, spec in enumerate(specs):
            if self.keeps_apart:
                if spec.dtype.is_floating_point:
                    self.vectors[position] = _AsVector(spec)
            elif is_picture_stack(spec, settings):
                self.images.append(position)
            else:
                self.vectors[position] = _AsVector(spec)
        shapes = [tuple(specs[position].shape) for position in self.images]
        if len({shape[1:] for shape in shapes}) > 1:
            raise ValueError(f"The env's pictures differ in size: {shapes}. Resize them, or give an encoder.")
        self.vector_size = sum(convert.size for convert in self.vectors.values())
        self.image_shape = (sum(shape[0] for shape in shapes), *shapes[0][1:]) if shapes else None
        self.standardizer = None
        if settings.normalize_observations and self.vectors:
            parts = list(self.vectors.values())
            ends = zip(parts, itertools.accumulate(part.size for part in parts), strict=True)
            flags = tuple((end - part.size, end) for part, end in ends if part.holds_flags)
            self.standardizer = Standardizer(self.vector_size, settings.rules, flags)
        if self.keeps_apart:
            self.out_keys = [f"input_{position}" for position in range(len(specs))]
        else:
            self.out_keys = [VECTOR] * bool(self.vectors) + [IMAGE] * bool(self.images)

    def forward(self, observations: Sequence[Tensor]) -> list[Tensor]:
        """Return a tensor for each of ``out_keys``."""
        inputs = []
        if self.vectors:
            vector = self.raw_vector(observations)
            inputs.append(vector if self.standardizer is None else self.standardizer(vector))
        if self.keeps_apart:
            return self._apart(observations, *inputs)
        if self.images:
            inputs.append(_joined([observations[position] for position in self.images], -3) / 255)
        return inputs

    def raw_vector(self, observations: Sequence[Tensor]) -> Tensor:
        """Return the vector before it is standardised."""
        return _joined([convert(observations[position]) for position, convert in self.vectors.items()], -1)

    def _apart(self, observations: Sequence[Tensor], vector: Tensor | None = None) -> list[Tensor]:
        inputs, start = list(observations), 0
        for position, convert in self.vectors.items():
            assert vector is not None
            inputs[position] = vector.narrow(-1, start, convert.size).reshape(inputs[position].shape)
            start += convert.size
        return inputs


class _AsVector:
    """Flattens one observation to floats. Indices become one-hot, since their order means nothing."""

    def __init__(self, spec: TensorSpec) -> None:
        self.dims = len(spec.shape)
        self.entries = math.prod(spec.shape)
        self.classes = max(options_per_entry(spec) or [0])
        self.holds_flags = bool(self.classes) or isinstance(spec, (Binary, OneHot))
        self.size = self.entries * max(self.classes, 1)

    def __call__(self, observation: Tensor) -> Tensor:
        if self.dims != 1:
            observation = observation.reshape(
                *observation.shape[: observation.ndim - self.dims], self.entries
            )
        if self.classes:
            classes = torch.arange(self.classes, device=observation.device)
            observation = (observation.unsqueeze(-1) == classes).flatten(-2)
        return observation.float()


def _joined(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)
