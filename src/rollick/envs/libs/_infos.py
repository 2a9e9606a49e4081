"""The entries of a Gymnasium env's ``info``, as observations."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from rollick._core import arrays
from rollick._core.compat.tensordict import flatten, write
from rollick._core.errors import SpecError
from rollick._core.keys import Key, join, key_list, path_of
from rollick._core.layout import Frame
from rollick.data.specs import Composite, TensorSpec, Unbounded
from rollick.envs.libs._spaces import whole_copy

Info = Mapping[str, Any]


class BaseInfoDictReader(ABC):
    """The base class of the readers that turn a Gymnasium env's ``info`` into observations.

    A subclass defines `info_spec`, and ``__call__(info_dict, tensordict)`` to write the keys that it lists. Give an
    instance to `GymWrapper.set_info_dict_reader`.
    """

    @abstractmethod
    def __call__(self, info_dict: Info, tensordict: TensorDictBase) -> TensorDictBase:
        """Write values from ``info_dict`` into ``tensordict``, and return that."""

    @property
    @abstractmethod
    def info_spec(self) -> Mapping[Any, TensorSpec] | Composite | None:
        """The spec of each key that it writes."""


class default_info_dict_reader(BaseInfoDictReader):
    """An info reader that copies entries of ``info`` under their own names.

    If a step or a reset lacks an entry, its value there is zero.

    Args:
        keys: The entries to copy. A tuple names an entry of a nested dict. The default is the keys of ``spec``, or
            without one every number that the env is seen to give, in its own shape and dtype.
        spec: The entries' specs, as a dict by key or a list in the order of ``keys``. By default, each of ``keys``
            is one float32.
        ignore_private: Whether to leave out names that start with an underscore, when it finds the entries itself.
    """

    def __init__(
        self,
        keys: Sequence[Key] | None = None,
        spec: Sequence[TensorSpec] | Mapping[Any, TensorSpec] | Composite | None = None,
        ignore_private: bool = True,
    ) -> None:
        self.ignore_private = ignore_private
        self._specs: Composite | None = None
        if isinstance(spec, Sequence):
            if len(spec) != len(key_list(keys)):
                raise ValueError(f"Give one spec for each of the keys {keys}, or a dict of specs by key.")
            self._specs = Composite(dict(zip(key_list(keys), spec, strict=True)))
        elif spec is not None:
            self._specs = Composite(spec) if keys is None else Composite(spec).select(*key_list(keys))
        elif keys is not None:
            self._specs = Composite({key: Unbounded(()) for key in key_list(keys)})

    @property
    def info_spec(self) -> Composite | None:
        """The spec of each entry, or None until it has seen which there are."""
        return self._specs

    def __call__(self, info_dict: Info, tensordict: TensorDictBase) -> TensorDictBase:
        if self._specs is None:
            self._discover([info_dict], tensordict.batch_dims)
        reading = InfoReading([self], tuple(tensordict.batch_size))
        write(tensordict, {key: torch.from_numpy(value) for key, value in reading.read(info_dict).items()})
        return tensordict

    def _discover(self, infos: Sequence[Info], batch_dims: int) -> None:
        found = {key: value for info in infos for key, value in _numbers(info, self.ignore_private)}
        self._specs = Composite(
            {
                key: Unbounded(value.shape[batch_dims:], dtype=arrays.torch_dtype(value.dtype))
                for key, value in found.items()
            }
        )


class InfoReading:
    """Some readers, as one function from an ``info`` to a frame. Only a user's own reader needs a TensorDict."""

    def __init__(self, readers: Sequence[BaseInfoDictReader], batch: tuple[int, ...]) -> None:
        self.readers, self.batch = list(readers), batch
        self.specs: dict[Key, TensorSpec] = {}
        self._users = [reader for reader in readers if type(reader).__call__ is not _PLAIN_CALL]
        self._paths: dict[Key, tuple[str, ...]] = {}
        for reader in readers:
            for key, spec in Composite(reader.info_spec).items(include_nested=True, leaves_only=True):
                if spec.dtype is None:
                    raise SpecError(f"An info reader reads numbers, and {key!r} is {spec!r}. Leave it out.")
                has_batch = reader in self._users and spec.shape[: len(batch)] == batch
                self.specs[key] = spec if has_batch or not batch else spec.expand(*batch, *spec.shape)
                if reader not in self._users:
                    self._paths[key] = path_of(key)
        self._zeros = {key: arrays.to_numpy(spec.zero()) for key, spec in self.specs.items()}

    def read(self, info: Info) -> Frame:
        """Return a copy of each entry, in the shape and dtype of its spec."""
        given = {key: _entry(info, path) for key, path in self._paths.items()}
        for reader in self._users:
            written = TensorDict(batch_size=self.batch)
            result = reader(info, written)
            given.update(flatten(written if result is None else result))
        if given.keys() - self.specs.keys():
            raise SpecError(
                f"An info reader wrote {list(given)}, and its info_spec has only {list(self.specs)}. Add the rest."
            )
        return {key: _fitted(key, given.get(key), zeros) for key, zeros in self._zeros.items()}


_PLAIN_CALL = default_info_dict_reader.__call__


def _entry(info: Any, path: tuple[str, ...]) -> Any:
    for name in path:
        info = info.get(name) if isinstance(info, Mapping) else None
    return info


def _fitted(key: Key, value: Any, zeros: np.ndarray) -> np.ndarray:
    if value is None:
        return zeros
    value = value.numpy(force=True) if isinstance(value, torch.Tensor) else value
    try:
        array = np.array(value, zeros.dtype) if zeros.dtype.kind == "f" else whole_copy(value, zeros.dtype)
    except (TypeError, ValueError):
        array = None
    if array is None or (array.shape != zeros.shape and array.squeeze().shape != zeros.squeeze().shape):
        raise SpecError(
            f"The env gave info[{key!r}] = {value!r:.80}, and its spec has the shape {zeros.shape} and the dtype "
            f"{zeros.dtype}. Give the reader a spec that fits."
        )
    return array.reshape(zeros.shape)


def _numbers(info: Info, ignore_private: bool, group: Key = ()) -> Iterator[tuple[Key, np.ndarray]]:
    for name, value in info.items():
        # A vector env keeps the last step of an episode under these two names.
        if not isinstance(name, str) or name.lstrip("_") in ("final_obs", "final_info"):
            continue
        if ignore_private and name.startswith("_"):
            continue
        if isinstance(value, Mapping):
            yield from _numbers(value, ignore_private, join(group, name))
        elif is_numeric(value):
            yield join(group, name), np.asarray(value)


def is_numeric(value: Any) -> bool:
    """Tell whether an entry of an ``info`` is a number, or an array of numbers."""
    return isinstance(value, (int, float, np.ndarray, np.generic)) and np.asarray(value).dtype.kind in "biuf"
