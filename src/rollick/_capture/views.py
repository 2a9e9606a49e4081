"""Tensors as a recording knows them: a buffer's number, and a place and layout within that buffer."""

import enum
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Kind(enum.Enum):
    """Where a buffer's memory comes from."""

    TEMPORARY = enum.auto()
    """The arena, for as long as a later step reads it."""
    OUTSIDE = enum.auto()
    """A storage that outlives the call: a weight, a moment, a replay buffer's column."""
    CONSTANT = enum.auto()
    """A storage of the recording's own, which the tape never writes."""
    NUMBERS = enum.auto()
    """A storage of the recording's own, which each call fills from Python."""
    ARGUMENT = enum.auto()
    """A tensor that each call brings. It may share memory with another, or with an outside one."""
    FRESH = enum.auto()
    """A tensor that each call makes: a result, or what an operation in torch returns."""


@dataclass(slots=True)
class Buffer:
    kind: Kind
    device: torch.device
    storage: torch.UntypedStorage | None = None
    nbytes: int = 0
    """The size that its storage had when it was recorded."""


class View(NamedTuple):
    """``offset`` and ``strides`` count elements, as in torch."""

    buffer: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor, buffer: int) -> "View":
        return cls(buffer, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride(), tensor.dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def start(self) -> int:
        """The first byte."""
        return self.offset * self.dtype.itemsize

    @property
    def end(self) -> int:
        """The byte after the last."""
        if 0 in self.shape:
            return self.start
        last = sum([(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)])
        return (self.offset + last + 1) * self.dtype.itemsize

    def laid_out(self, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> "View":
        return View(self.buffer, self.offset + shift, tuple(shape), tuple(strides), self.dtype)

    def expand(self, shape: Sequence[int]) -> "View":
        """Broadcast to ``shape``. Dimensions of size 1 get a stride of 0."""
        extra = len(shape) - len(self.shape)
        if shape == self.shape and 1 not in shape:
            return self
        sizes = zip(self.shape, shape[extra:], strict=True)
        if extra < 0 or any(own not in (1, size) for own, size in sizes):
            raise RuntimeError(f"capture cannot broadcast {self.shape} to {shape}. This is a bug in rollick.")
        strides = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return self.laid_out(shape, [0] * extra + strides)

    def unexpanded(self) -> "View":
        """Return each element once, so that the view can be written to."""
        pairs = zip(self.shape, self.strides, strict=True)
        return self._replace(shape=tuple(size if stride else min(size, 1) for size, stride in pairs))

    def pick(self, dims: Sequence[int]) -> "View":
        """Keep these dimensions, in this order, at index 0 of the others."""
        return self.laid_out([self.shape[dim] for dim in dims], [self.strides[dim] for dim in dims])

    def slice(self, dim: int, start: int, stop: int, step: int = 1) -> "View":
        rows = range(self.shape[dim])[start:stop:step]
        shape, strides = list(self.shape), list(self.strides)
        shape[dim], strides[dim] = len(rows), strides[dim] * step
        return self.laid_out(shape, strides, rows.start * self.strides[dim])

    def unsqueeze(self, *dims: int) -> "View":
        """Add dimensions of size 1, which the result has at ``dims``."""
        shape, strides = list(self.shape), list(self.strides)
        for dim in sorted(dims):
            shape.insert(dim, 1)
            strides.insert(dim, 0)
        return self.laid_out(shape, strides)

    def on(self, storage: torch.UntypedStorage, shift: int = 0) -> Tensor:
        """Return this view as a tensor, of a buffer that starts ``shift`` bytes into ``storage``."""
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        return tensor.set_(storage, self.offset + shift // self.dtype.itemsize, self.shape, self.strides)


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def views_in(value: Any) -> Iterator[View]:
    """Yield the views in an operation's arguments or outputs."""
    if type(value) is View:
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from views_in(item)


def replace_views(value: Any, replace: Callable[[View], Any]) -> Any:
    if type(value) is View:
        return replace(value)
    return [replace_views(item, replace) for item in value] if type(value) is list else value
