"""Gymnasium's spaces as specs, and their values as frames and back."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from rollick._core import arrays
from rollick._core.arrays import Array
from rollick._core.errors import SpecError
from rollick._core.keys import Key, join, path_of
from rollick._core.layout import Frame
from rollick.data.specs import (
    Binary,
    Bounded,
    Categorical,
    Composite,
    MultiCategorical,
    NonTensor,
    OneHot,
    TensorSpec,
    Unbounded,
)

_FEW_CHOICES = 64
"""Up to this many, one-hot vectors are looked up whole."""
_RESERVED = ("next", "reward", "done", "terminated", "truncated", "placeholder", "collector")


class Codec:
    """Carries the values of one space, or a vector env's batches of them, into frames and out again."""

    specs: dict[Key, TensorSpec]
    """The leaves, for one row."""
    batch: tuple[int, ...]

    def read(self, value: Any) -> Frame:
        """Return a new frame with a copy of the simulator's ``value``."""
        raise NotImplementedError

    def write(self, frame: Frame) -> Any:
        """Return a copy of this space's keys of ``frame``, in the form that the simulator takes."""
        raise NotImplementedError

    def spec(self) -> Composite:
        """Return the leaves with the batch's shape."""
        specs = Composite(self.specs)
        return specs.expand(*self.batch) if self.batch else specs


def codec_of(space: spaces.Space, key: Key, categorical: bool, batch: tuple[int, ...] = ()) -> Codec:
    """Return the codec that keeps one env's ``space`` at ``key``. For a Dict, that may be the root, ``()``."""
    if isinstance(space, spaces.Dict):
        return _Named(
            {name: codec_of(part, join(key, str(name)), categorical, batch) for name, part in space.items()},
            batch,
        )
    if isinstance(space, spaces.Tuple):
        parts = [codec_of(part, key, categorical, batch) for part in space]
        if (
            parts
            and all(type(part) in _STACKABLE for part in parts)
            and all(part == space[0] for part in space)
            # Gymnasium takes two Boxes for equal if their bounds are merely near.
            and all(part.specs == parts[0].specs for part in parts)
        ):
            return _Stacked(parts[0], key, len(parts))
        return _Numbered(
            [codec_of(part, join(key, str(at)), categorical, batch) for at, part in enumerate(space)], batch
        )
    if isinstance(space, spaces.Discrete):
        return (_Index if categorical else _OneHot)(space, key, batch)
    if isinstance(space, spaces.MultiDiscrete):
        return _Indices(space, key, batch)
    if isinstance(space, spaces.MultiBinary):
        return _Array(Binary(shape=space.shape), space, key, batch)
    if isinstance(space, spaces.Box):
        return _Array(_box_spec(space), space, key, batch)
    if isinstance(space, spaces.Text):
        return _Text(key, batch)
    raise TypeError(
        f"The space of {key!r} is a {type(space).__name__}, which has no fixed shape that rollick knows. Wrap the env "
        "so that it has a Box, Discrete, MultiDiscrete, MultiBinary or Text space, or a Dict or Tuple of those."
    )


def root_codec(space: spaces.Space, name: str, categorical: bool, batch: tuple[int, ...] = ()) -> Codec:
    """As `codec_of`, but a Dict's entries go to the root under their own names."""
    return codec_of(space, () if isinstance(space, spaces.Dict) else name, categorical, batch)


def require_own_keys(observations: Iterable[Key], actions: Collection[Key]) -> None:
    """Refuse a simulator's observation whose name is taken by something that rollick writes into steps."""
    taken = {*_RESERVED, *actions}
    for key in observations:
        if path_of(key)[0] in taken or path_of(key)[-1] == "_reset" or key in actions:
            raise SpecError(
                f"The env has an observation called {key!r}, and each step holds something else under that name. "
                "Rename it in the env, or in a wrapper such as gymnasium.wrappers.TransformObservation."
            )


def whole_copy(value: Any, dtype: np.dtype) -> np.ndarray | None:
    """Return a copy in an integer or boolean ``dtype``, or None if that would change a number."""
    array = np.array(value, order="C")
    if array.dtype is dtype or np.can_cast(array.dtype, dtype):
        return array.astype(dtype, copy=False)
    if array.dtype.hasobject:  # Python's own numbers, or something that this refuses
        array = np.array(array.tolist())
    return arrays.cast_exactly(array, arrays.torch_dtype(dtype))


def action_copy(key: Key, action: Array, dtype: np.dtype) -> np.ndarray:
    """Return a copy of an action in the simulator's ``dtype``. Only a float may be rounded on the way."""
    if action.dtype is torch.bfloat16:  # as under autocast
        raise SpecError(
            f"The action {key!r} is bfloat16, which NumPy lacks. Have the policy cast it to float32."
        )
    array = np.array(action, dtype, order="C") if dtype.kind == "f" else whole_copy(action, dtype)
    if array is None:
        raise SpecError(
            f"The action {key!r} is {action}, and the simulator takes only {dtype}. Give values that fit."
        )
    return array


def _box_spec(box: Any) -> TensorSpec:
    dtype, shape = arrays.torch_dtype(box.dtype), box.shape or (1,)
    if box.dtype.kind == "b":
        return Binary(shape=shape, dtype=dtype)
    limits = np.finfo(box.dtype) if box.dtype.kind == "f" else np.iinfo(box.dtype)
    if (box.low <= limits.min).all() and (box.high >= limits.max).all():
        return Unbounded(shape, dtype=dtype)
    return Bounded(box.low, box.high, shape, dtype=dtype)


class _Array(Codec):
    def __init__(self, spec: TensorSpec, space: Any, key: Key, batch: tuple[int, ...]) -> None:
        self.specs, self.batch, self.key = {key: spec}, batch, key
        self.shape, self.dtype = (*batch, *spec.shape), arrays.numpy_dtype(spec.dtype)
        self.space_shape, self.space_dtype = (*batch, *space.shape), space.dtype
        self.is_float = self.dtype.kind == "f"

    def read(self, value: Any) -> Frame:
        try:
            array = np.array(value, self.dtype) if self.is_float else whole_copy(value, self.dtype)
        except (TypeError, ValueError) as error:
            raise _unlike_space(self.key, f"the {type(value).__name__} {value!r:.80}", "numbers") from error
        if array is None:
            raise _unlike_space(self.key, f"the values {value!r:.80}", f"the dtype {self.space_dtype}")
        if array.shape != self.shape:
            if array.shape != self.space_shape:
                raise _unlike_space(self.key, f"the shape {array.shape}", self.space_shape)
            array = array.reshape(self.shape)
        return {self.key: array}

    def write(self, frame: Frame) -> Any:
        array = action_copy(self.key, frame[self.key], self.space_dtype)
        return array if array.shape == self.space_shape else array.reshape(self.space_shape)


class _Indices(_Array):
    """Choices count from 0 in a frame, wherever the space starts."""

    counts: Array
    start: Array

    def __init__(self, space: Any, key: Key, batch: tuple[int, ...]) -> None:
        is_single = isinstance(space, spaces.Discrete)
        self.counts, self.start = (
            (int(space.n), int(space.start)) if is_single else (space.nvec, space.start.astype(np.int64))
        )
        spec = Categorical(self.counts) if is_single else MultiCategorical(self.counts)
        spec._start = np.asarray(self.start).tolist()
        super().__init__(spec, space, key, batch)

    def read(self, value: Any) -> Frame:
        frame = super().read(value)
        frame[self.key] -= self.start
        return frame

    def write(self, frame: Frame) -> Any:
        return self._shifted(action_copy(self.key, frame[self.key], self.dtype))

    def _shifted(self, index: np.ndarray) -> Any:
        if not arrays.all_true((index >= 0) & (index < self.counts)):
            raise _out_of_range(self.key, index, self.counts)
        return (index + self.start).astype(self.space_dtype)


class _Index(_Indices):
    def write(self, frame: Frame) -> Any:
        if self.batch:
            return super().write(frame)
        index = frame[self.key]
        if type(index) is self.space_dtype.type and not self.start and 0 <= int(index) < self.counts:
            return index
        index = int(index if index.dtype is self.dtype else action_copy(self.key, index, self.dtype))
        if not 0 <= index < self.counts:
            raise _out_of_range(self.key, index, self.counts)
        return self.space_dtype.type(index + self.start)  # which Discrete checks far sooner than an int


class _OneHot(_Indices):
    def __init__(self, space: Any, key: Key, batch: tuple[int, ...]) -> None:
        super().__init__(space, key, batch)
        self.specs = {key: OneHot(self.counts, dtype=torch.int64)}
        vectors = np.eye(self.counts if self.counts <= _FEW_CHOICES and not batch else 0, dtype=np.int64)
        self.by_bytes = {
            hot.tobytes(): self.space_dtype.type(at + self.start) for at, hot in enumerate(vectors)
        }

    def read(self, value: Any) -> Frame:
        index = super().read(value)[self.key]
        if not arrays.all_true((index >= 0) & (index < self.counts)):
            raise _unlike_space(self.key, f"the value {value}", f"{self.counts} values from {self.start}")
        return {self.key: (index[..., None] == np.arange(self.counts)).astype(np.int64)}

    def write(self, frame: Frame) -> Any:
        hot = frame[self.key]
        if self.by_bytes and (known := self.by_bytes.get(hot.tobytes())) is not None:
            return known
        if self.batch:
            index = hot.argmax(-1)
            if arrays.all_true(hot == (index[..., None] == np.arange(self.counts))):
                return self._shifted(index)
        else:
            values = hot.tolist()
            if values.count(0) + 1 == self.counts and 1 in values:
                return self.space_dtype.type(values.index(1) + self.start)
        raise SpecError(
            f"The action {self.key!r} is {hot.tolist()}, which is not one-hot. Give a 1 among {self.counts - 1} zeros, "
            "or make the env with categorical_action_encoding=True and give an index."
        )


class _Text(Codec):
    def __init__(self, key: Key, batch: tuple[int, ...]) -> None:
        self.specs, self.batch, self.key = {key: NonTensor((), example_data="a")}, batch, key

    def read(self, value: Any) -> Frame:
        return {self.key: np.array(value, object)}

    def write(self, frame: Frame) -> Any:
        texts = np.asarray(frame[self.key], object).tolist()
        return tuple(texts) if self.batch else texts


class _Named(Codec):
    def __init__(self, parts: Mapping[Any, Codec], batch: tuple[int, ...]) -> None:
        self.parts, self.batch = parts, batch
        self.specs = {key: spec for part in parts.values() for key, spec in part.specs.items()}
        if len(self.specs) < sum(len(part.specs) for part in parts.values()):
            raise SpecError(f"Two of the entries {list(parts)} have the same name as a string. Rename one.")

    def read(self, value: Any) -> Frame:
        frame: Frame = {}
        for name, part in self.parts.items():
            try:
                entry = value[name]
            except (KeyError, IndexError, TypeError):
                raise _unlike_space(
                    list(part.specs), f"no entry {name!r}", f"the entries {list(self.parts)}"
                ) from None
            frame.update(part.read(entry))
        return frame

    def write(self, frame: Frame) -> Any:
        return {name: part.write(frame) for name, part in self.parts.items()}


class _Numbered(_Named):
    """A Tuple of unlike spaces, as a group with the keys "0", "1" and so on."""

    def __init__(self, parts: Sequence[Codec], batch: tuple[int, ...]) -> None:
        super().__init__(dict(enumerate(parts)), batch)

    def write(self, frame: Frame) -> Any:
        return tuple(part.write(frame) for part in self.parts.values())


class _Stacked(Codec):
    """A Tuple of equal spaces, as one leaf with a new first dimension."""

    def __init__(self, part: Codec, key: Key, count: int) -> None:
        self.part, self.key, self.count, self.batch = part, key, count, part.batch
        self.specs = {key: part.specs[key].expand(count, *part.specs[key].shape)}

    def read(self, value: Any) -> Frame:
        if len(value) != self.count:
            raise _unlike_space(self.key, f"{len(value)} entries", self.count)
        return {self.key: np.stack([self.part.read(entry)[self.key] for entry in value], len(self.batch))}

    def write(self, frame: Frame) -> Any:
        entries = np.moveaxis(frame[self.key], len(self.batch), 0)
        return tuple(self.part.write({self.key: entry}) for entry in entries)


_STACKABLE = (_Array, _Index, _Indices, _OneHot, _Stacked)


def _unlike_space(key: Any, found: str, declared: Any) -> SpecError:
    return SpecError(
        f"The simulator gave {key!r} with {found}, but its space has {declared}. Change the value or the space."
    )


def _out_of_range(key: Key, index: Array, counts: Array) -> SpecError:
    return SpecError(
        f"The action {key!r} is {index}, which is out of range. Give at least 0 and less than {counts}."
    )
