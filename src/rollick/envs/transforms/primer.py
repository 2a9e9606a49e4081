"""Values that an env carries from step to step for others, such as a policy's recurrent state."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from rollick._core import arrays
from rollick._core.arrays import Array
from rollick._core.compat.tensordict import boxed, write
from rollick._core.keys import Key, join, path_of
from rollick._core.layout import Frame, Layout, Leaf
from rollick.data.specs import Composite, TensorSpec
from rollick.envs._engine.spec_set import SpecSet
from rollick.envs.transforms._specs import carry, filler, group_shape
from rollick.envs.transforms.base import RandomTransform
from rollick.envs.transforms.counters import carried_value

Default = float | Callable[[], Any]


class TensorDictPrimer(RandomTransform):
    """Adds values that start afresh in each episode and pass from step to step, such as a recurrent state.

    A policy changes such a value by writing the new one under ``"next"``. If a key is an action, it stays one, and
    each step's input then holds the action that was taken before.

    Args:
        primers: A spec for each key to add, as a dict or a `Composite`.
        random: Whether a reset draws the values at random from their specs.
        default_value: What a reset gives otherwise: a number, a function that returns the value, or a dict with one
            of those for each key. The default is 0.
        expand_specs: Whether to put the env's batch dimensions in front of the specs. By default, that is done for
            each spec that does not start with them.
        **kwargs: More specs, each under its key.
    """

    _reads_frame = True

    def __init__(
        self,
        primers: Mapping[Any, TensorSpec] | Composite | None = None,
        random: bool | None = None,
        default_value: Default | Mapping[Any, Default] | None = None,
        *,
        expand_specs: bool | None = None,
        **kwargs: TensorSpec,
    ) -> None:
        for name, spec in kwargs.items():
            if not isinstance(spec, TensorSpec):
                raise TypeError(f"TensorDictPrimer takes a spec for {name!r}, not {spec!r}.")
        if random and default_value is not None:
            raise ValueError("Give TensorDictPrimer random=True or a default_value, not both.")
        super().__init__()
        self.primers = primers.clone() if isinstance(primers, Composite) else Composite(primers or {})
        self.primers.update(kwargs)
        self.random = bool(random)
        self.expand_specs = expand_specs
        keys = self.primers.keys(include_nested=True, leaves_only=True)
        if isinstance(default_value, Mapping):
            self.default_value = {join(key): value for key, value in default_value.items()}
            if self.default_value.keys() != set(keys):
                raise KeyError(
                    f"default_value has {list(self.default_value)}. Give it one for each of {keys}."
                )
        else:
            self.default_value = dict.fromkeys(keys, 0 if default_value is None else default_value)
        self._specs: dict[Key, TensorSpec] = {}

    def extra_repr(self) -> str:
        return ", ".join(map(repr, self.default_value))

    def _transform_specs(self, specs: SpecSet) -> None:
        for key, spec in self.primers.items(include_nested=True, leaves_only=True):
            spec = self._batched(key, spec, group_shape(specs, key))
            self._specs[key] = spec = spec.to(specs.observation.device)
            carry(specs, key, spec)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Return ``tensordict`` with each of this transform's keys filled in, as a reset would."""
        for key, spec in self.primers.items(include_nested=True, leaves_only=True):
            spec = self._batched(key, spec, tensordict.batch_size)
            value = self._first_value(key, spec, Leaf(tuple(spec.shape), spec.dtype))
            write(tensordict, {key: arrays.to_tensor(value, tensordict.device or spec.device)})
        return tensordict

    def _batched(self, key: Key, spec: TensorSpec, batch: torch.Size) -> TensorSpec:
        path = path_of(key)
        declared = (self.primers[path[:-1]] if path[1:] else self.primers).shape
        fits = spec.shape[: len(batch)] == batch
        if self.expand_specs is False and not fits:
            raise ValueError(f"The primer {key!r} must start with {tuple(batch)}. Pass expand_specs=True.")
        if not fits or (self.expand_specs and len(declared) < len(batch)):
            return spec.expand(*batch, *spec.shape)
        return spec

    def _reset_frame(self, request: Frame | None, fresh: Frame, layout: Layout) -> Frame:
        first = {
            key: self._first_value(key, spec, layout.observations[key]) for key, spec in self._specs.items()
        }
        return {**fresh, **{key: layout.copy_in(value) for key, value in first.items()}}

    def _step_frame(self, frame: Frame, after: Frame, layout: Layout) -> Frame:
        missing = {key: carried_value(self, frame, key) for key in self.default_value if key not in after}
        return {**after, **missing}

    def _first_value(self, key: Key, spec: TensorSpec, leaf: Leaf) -> Array:
        default = self.default_value[key]
        if leaf.dtype is None:
            objects = np.empty(leaf.shape, object)
            objects[...] = boxed(default() if callable(default) else getattr(spec, "example_data", None))
            return objects
        if self.random:
            return spec._draw(torch.Size(leaf.shape), self._generator)
        return filler(self, default() if callable(default) else default, leaf.dtype).expand(leaf.shape)
