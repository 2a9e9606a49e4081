"""The spec of a TensorDict."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.utils import is_non_tensor

from rollick._core.compat.tensordict import object_array, wrap
from rollick._core.errors import SpecError
from rollick._core.keys import Key, Path, join, path_of
from rollick.data.specs.base import (
    Device,
    Reshape,
    Shape,
    TensorSpec,
    size_from_arguments,
    size_of,
    unlike_specs,
)
from rollick.data.specs.non_tensor import NonTensor
from rollick.data.specs.numeric import Unbounded

_REQUIRED: Any = object()


class _Keys(list[Key]):
    """A list of keys, in which ``("a",)`` and ``"a"`` are the same."""

    def __contains__(self, key: object) -> bool:
        return _is_key(key) and super().__contains__(join(key))


class Composite(TensorSpec):
    """The spec of a TensorDict: a spec for each key, nested to any depth.

    It works like a dict, and takes nested keys such as ``("arm", "angle")``. An entry that is itself a
    `Composite` is a group, and any other is a leaf.

    Args:
        specs: A dict of specs, in which a nested dict becomes a group, or another `Composite`.
        shape: The batch size. The shape of every entry must start with it.
        device: The device to which every entry is moved. By default each keeps its own.
        **named: More specs, by their keys.

    Example:
        >>> from rollick.data import Bounded, Categorical, Composite
        >>> spec = Composite(position=Bounded(-1, 1, shape=(2,)), arm={"grip": Categorical(3)})
        >>> spec.keys(include_nested=True, leaves_only=True)
        ['position', ('arm', 'grip')]
        >>> values = spec.rand((5,))
        >>> values["position"].shape, spec.is_in(values)
        (torch.Size([5, 2]), True)
    """

    def __init__(
        self,
        specs: Mapping[Any, Any] | Composite | None = None,
        /,
        *,
        shape: Shape | None = None,
        device: Device = None,
        **named: Any,
    ) -> None:
        if isinstance(specs, Composite):
            shape, device = (
                specs.shape if shape is None else shape,
                specs.device if device is None else device,
            )
        self.device = None if device is None else torch.device(device)
        self.dtype = None
        self.locked = False
        self._specs: dict[str, Any] = {}
        self.shape = size_of(shape)
        for key, spec in (*({} if specs is None else specs).items(), *named.items()):
            self[key] = spec

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "shape":  # a property would not find the shape in specs that were pickled
            value = size_of(value)
            if self._specs and value != self.shape:
                self._refuse_if_locked()
                self._specs = Composite(self._specs, shape=value)._specs  # checks, and reaches nested groups
        super().__setattr__(name, value)

    def __getitem__(self, index: Any) -> Any:
        if not _is_key(index):
            return super().__getitem__(index)
        spec = self.get(index, _REQUIRED)
        if spec is _REQUIRED:
            known = self.keys(include_nested=True, leaves_only=True)
            raise KeyError(f"The spec has no key {index!r}. It has {known}.")
        return spec

    def __setitem__(self, key: Key, spec: Any) -> None:
        self._refuse_if_locked()
        name, *rest = path_of(key)
        if rest:
            group = self._specs.get(name)
            if group is None:
                group = Composite(shape=self.shape, device=self.device)
            if not isinstance(group, Composite):
                raise SpecError(f"key {name!r} cannot be both a leaf and the group of {key!r}. Rename one.")
            group[tuple(rest)] = spec
            spec = group
        self._specs[name] = self._fitted(name, spec)

    def __delitem__(self, key: Key) -> None:
        self[key]  # for its error
        *groups, name = path_of(key)
        group = self[tuple(groups)] if groups else self
        group._refuse_if_locked()
        del group._specs[name]

    def __contains__(self, key: Any) -> bool:
        return self.get(key, _REQUIRED) is not _REQUIRED if _is_key(key) else self.is_in(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._specs)

    def __len__(self) -> int:
        return len(self._specs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Composite) and (self.shape, self._specs) == (other.shape, other._specs)

    def __repr__(self) -> str:
        lines = [f"{name}={spec!r}," for name, spec in self._specs.items()]
        if not lines:
            return f"Composite(shape={tuple(self.shape)})"
        body = "\n".join([*lines, f"shape={tuple(self.shape)},"])
        return f"Composite(\n{textwrap.indent(body, '    ')}\n)"

    @property
    def batch_size(self) -> torch.Size:
        """The same as ``shape``."""
        return self.shape

    @batch_size.setter
    def batch_size(self, batch_size: Shape) -> None:
        self.shape = size_of(batch_size)

    def get(self, key: Key, default: Any = None) -> Any:
        """Return the spec at ``key``, or ``default`` if there is none."""
        spec: Any = self
        for name in path_of(key):
            if not isinstance(spec, Composite) or name not in spec._specs:
                return default
            spec = spec._specs[name]
        return spec

    def set(self, key: Key, spec: Any) -> Self:
        """Put ``spec`` at ``key``, and return this `Composite`."""
        self[key] = spec
        return self

    def pop(self, key: Key, default: Any = _REQUIRED) -> Any:
        """Remove and return the spec at ``key``. If there is none, return ``default``, or without one raise."""
        if default is not _REQUIRED and key not in self:
            return default
        spec = self[key]
        del self[key]
        return spec

    def update(self, specs: Mapping[Any, Any] | Composite) -> Self:
        """Add the entries of ``specs``, merging the groups that both have, and return this `Composite`."""
        for key, spec in specs.items():
            if isinstance(self.get(key), Composite) and isinstance(spec, (Composite, Mapping)):
                self[key].update(spec)
            else:
                self[key] = spec.copy() if isinstance(spec, Composite) else spec
        return self

    def items(self, include_nested: bool = False, leaves_only: bool = False) -> list[tuple[Key, Any]]:
        """Return a list of the keys, each with its spec.

        ``include_nested`` adds the entries inside groups, and ``leaves_only`` leaves out the groups
        themselves.
        """
        items: list[tuple[Key, Any]] = []
        for name, spec in self._specs.items():
            is_group = isinstance(spec, Composite)
            if not (is_group and leaves_only):
                items.append((name, spec))
            if is_group and include_nested:
                items += [(join(name, key), below) for key, below in spec.items(True, leaves_only)]
        return items

    def keys(self, include_nested: bool = False, leaves_only: bool = False) -> list[Key]:
        """Return a list of the keys. ``include_nested`` and ``leaves_only`` work as in `items`."""
        return _Keys(key for key, _ in self.items(include_nested, leaves_only))

    def values(self, include_nested: bool = False, leaves_only: bool = False) -> list[Any]:
        """Return a list of the specs. ``include_nested`` and ``leaves_only`` work as in `items`."""
        return [spec for _, spec in self.items(include_nested, leaves_only)]

    def is_empty(self) -> bool:
        """Return whether there is no leaf at any depth."""
        return not self.keys(include_nested=True, leaves_only=True)

    def select(self, *keys: Key) -> Composite:
        """Return a copy with only ``keys``, which may name leaves or groups."""
        wanted = [path_of(key) for key in keys if self[key] is not _REQUIRED]
        return self._filtered(lambda path: any(path[: len(prefix)] == prefix for prefix in wanted))

    def exclude(self, *keys: Key) -> Composite:
        """Return a copy without ``keys``, which may name leaves or groups."""
        unwanted = [path_of(key) for key in keys]
        return self._filtered(lambda path: all(path[: len(prefix)] != prefix for prefix in unwanted))

    def lock_(self) -> Self:
        """Refuse to add, replace or remove entries from now on, at every depth. Return this `Composite`."""
        for group in self._groups():
            group.locked = True
        return self

    def unlock_(self) -> Self:
        """Undo `lock_`, and return this `Composite`."""
        for group in self._groups():
            group.locked = False
        return self

    def copy(self) -> Self:
        """Return an unlocked copy of the groups, which shares the leaves."""
        return self._mapped(self.shape, lambda spec: spec.copy() if isinstance(spec, Composite) else spec)

    def clone(self) -> Self:
        return self._mapped(self.shape, lambda spec: spec.clone())

    def to(self, dest: torch.dtype | Device) -> Self:
        moved = self._mapped(self.shape, lambda spec: spec.to(dest))
        if dest is not None and not isinstance(dest, torch.dtype):
            moved.device = torch.device(dest)
        return moved

    def expand(self, *shape: Any) -> Self:
        size = size_from_arguments(shape)
        return self._mapped(size, lambda spec: spec.expand(size + spec.shape[self.ndim :]))

    def rand(self, shape: Shape | None = None) -> TensorDict:
        return self._filled(shape, lambda spec: spec.rand(shape))

    def zero(self, shape: Shape | None = None) -> TensorDict:
        return self._filled(shape, lambda spec: spec.zero(shape))

    def one(self, shape: Shape | None = None) -> TensorDict:
        return self._filled(shape, lambda spec: spec.one(shape))

    def is_in(self, val: Any) -> bool:
        """Return whether ``val`` has an entry for each of the specs that lies in it. It may have others too."""
        if not isinstance(val, (TensorDictBase, Mapping)):
            return False
        return all(name in val and spec.is_in(val.get(name)) for name, spec in self._present())

    def project(self, val: TensorDictBase) -> TensorDictBase:
        """Replace each entry of ``val`` with its projection, and return ``val``. A locked one is copied first."""
        projected = val.copy() if val.is_locked else val
        for name, spec in self._present():
            if name in val:
                projected.set(name, spec.project(val.get(name)))
        return projected

    def encode(self, val: Any, *, ignore_device: bool = False) -> TensorDict:
        """Return the dict ``val`` as a TensorDict. With ``ignore_device``, its entries are not moved."""
        encoded = {key: self[key].encode(value, ignore_device=ignore_device) for key, value in val.items()}
        return TensorDict(encoded, self.shape, device=None if ignore_device else self.device)

    def to_numpy(self, val: Any, safe: bool | None = None) -> dict[str, Any]:
        """Return ``val`` as a nested dict of arrays. With ``safe``, first check that each is in its spec."""
        return {name: spec.to_numpy(val[name], safe) for name, spec in self._present()}

    def _draw(self, size: torch.Size, generator: torch.Generator | None) -> Any:
        raise TypeError("Draw from the leaves of a Composite.")

    def _reshaped(self, reshape: Reshape) -> Self:
        # Which of the old rows each new row is: this keeps negative dimensions and `...` on the batch.
        rows = reshape(torch.arange(self.shape.numel()).reshape(self.shape))

        def pick(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.reshape(self.shape.numel(), *tensor.shape[self.ndim :])[rows]

        return self._mapped(rows.shape, lambda spec: spec._reshaped(pick))

    def _stacked(self, specs: Sequence[Self], dim: int) -> Self:
        if any(spec._specs.keys() != self._specs.keys() for spec in specs):
            raise unlike_specs(specs)
        stacked = type(self)(shape=(*self.shape[:dim], len(specs), *self.shape[dim:]), device=self.device)
        for name in self:
            parts = [spec[name] for spec in specs]
            stacked[name] = None if all(part is None for part in parts) else torch.stack(parts, dim)
        return stacked

    def _present(self) -> list[tuple[str, Any]]:
        # None stands for a key of unknown domain, such as a module's extra output.
        return [(name, spec) for name, spec in self._specs.items() if spec is not None]

    def _groups(self) -> list[Composite]:
        return [self, *(spec for spec in self.values(True) if isinstance(spec, Composite))]

    def _filled(self, shape: Shape | None, fill: Callable[[Any], Any]) -> TensorDict:
        size = self.shape if shape is None else size_of(shape) + self.shape
        return wrap({name: fill(spec) for name, spec in self._present()}, size, self.device)

    def _mapped(self, shape: torch.Size, change: Callable[[Any], Any]) -> Self:
        mapped = type(self)(shape=shape, device=self.device)
        mapped._specs = {name: None if spec is None else change(spec) for name, spec in self._specs.items()}
        return mapped

    def _filtered(self, keep: Callable[[Path], bool], path: Path = ()) -> Composite:
        kept = Composite(shape=self.shape, device=self.device)
        for name, spec in self._specs.items():
            if not isinstance(spec, Composite):
                if keep((*path, name)):
                    kept._specs[name] = spec
            elif group := spec._filtered(keep, (*path, name)):
                kept._specs[name] = group
        return kept

    def _fitted(self, name: str, spec: Any) -> TensorSpec | None:
        if spec is None:
            return None
        if isinstance(spec, Mapping):
            spec = Composite(spec, shape=self.shape, device=self.device)
        if not isinstance(spec, TensorSpec):
            raise TypeError(f"Composite holds specs, and {name!r} is a {type(spec).__name__}.")
        if spec.shape[: self.ndim] != self.shape:
            if isinstance(spec, Composite) and spec.shape == self.shape[: spec.ndim]:
                spec = Composite(spec, shape=self.shape)
            elif spec.dtype is None and not isinstance(spec, Composite) and spec.shape.numel() == 1:
                spec = spec.reshape(()).expand(self.shape)  # Python objects: one for each row
            else:
                raise ValueError(
                    f"The spec of {name!r} has the shape {tuple(spec.shape)}, which does not start with the "
                    f"batch size {tuple(self.shape)}. Use spec.expand(*batch_size, *spec.shape)."
                )
        return spec if self.device in (None, spec.device) else spec.to(self.device)

    def _refuse_if_locked(self) -> None:
        if self.locked:
            raise SpecError(
                "This spec is locked, as an env's specs are once it is built. Change a copy and assign that: "
                "spec = env.observation_spec.clone(); spec[key] = ...; env.observation_spec = spec"
            )


def _is_key(index: Any) -> bool:
    return isinstance(index, str) or (isinstance(index, tuple) and bool(index) and all(map(_is_key, index)))


def make_composite_from_td(data: TensorDictBase, *, unsqueeze_null_shapes: bool = True) -> Composite:
    """Return `Unbounded` specs with the keys, shapes and dtypes of ``data``.

    With ``unsqueeze_null_shapes``, a tensor with no dimensions gets the shape ``(1,)``.
    """
    specs = Composite(shape=data.batch_size)
    for name, value in data.items():
        if isinstance(value, torch.Tensor):
            shape = value.shape or ((1,) if unsqueeze_null_shapes else ())
            specs[name] = Unbounded(shape, value.device, value.dtype)
        elif is_non_tensor(value):
            specs[name] = NonTensor(value.batch_size, example_data=object_array(value).flat[0])
        else:
            specs[name] = make_composite_from_td(value, unsqueeze_null_shapes=unsqueeze_null_shapes)
    return specs
