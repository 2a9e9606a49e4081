"""Transforms that change an env's batch size or its device."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from rollick._core import arrays
from rollick._core.arrays import Array
from rollick._core.compat.devices import to_device
from rollick._core.layout import Frame, Layout, nest_next, unnest_next
from rollick.data.specs import Composite, TensorSpec
from rollick.data.specs.base import Device, size_of
from rollick.envs._engine.spec_set import SPEC_NAMES, SpecSet
from rollick.envs._engine.stepper import Stepper
from rollick.envs._engine.user_hooks import frame_from
from rollick.envs.transforms._specs import map_inputs, map_outputs
from rollick.envs.transforms.base import Form, Keys, Transform


class BatchSizeTransform(Transform):
    """Gives a stateless env a batch size, or a batch of envs another shape.

    Args:
        batch_size: The batch size to give an env whose ``batch_locked`` is false. Give either this or
            ``reshape_fn``.
        reshape_fn: A function that rearranges the batch dimensions of a TensorDict and keeps every row, such as
            ``lambda td: td.reshape(2, 3)``.
        reset_func: For use with ``batch_size``: a function ``reset_func(tensordict, tensordict_reset)`` that
            returns the batch's first values, given the reset's input and one env's first values. By default, the
            env is reset with a TensorDict of that size.
        env_kwarg: Whether ``reset_func`` also gets the transformed env, as ``env=``.
    """

    def __init__(
        self,
        *,
        batch_size: Sequence[int] | None = None,
        reshape_fn: Callable[[TensorDictBase], TensorDictBase] | None = None,
        reset_func: Callable[..., TensorDictBase] | None = None,
        env_kwarg: bool = False,
    ) -> None:
        if (batch_size is None) == (reshape_fn is None):
            raise ValueError("Give BatchSizeTransform either batch_size or reshape_fn.")
        if reset_func is not None and batch_size is None:
            raise ValueError("reset_func fills a batch of batch_size. With reshape_fn, leave it out.")
        super().__init__()
        self.batch_size = None if batch_size is None else size_of(batch_size)
        self.reshape_fn, self.reset_func, self.env_kwarg = reshape_fn, reset_func, env_kwarg

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Return ``tensordict`` expanded to ``batch_size``, or rearranged by ``reshape_fn``."""
        return tensordict.expand(self.batch_size) if self.reshape_fn is None else self.reshape_fn(tensordict)

    def _form_above(self, below: Form) -> Form:
        if self.batch_size is not None and below.batch_locked:
            raise ValueError(
                "batch_size is for an env that is not batch-locked. For this one, give BatchSizeTransform a "
                "reshape_fn, or make a batch with SerialEnv."
            )
        size = self._sources(below.batch_size).shape if self.batch_size is None else self.batch_size
        return below._replace(batch_size=size, batch_locked=True)

    def _batch_size_below(self, above: torch.Size) -> torch.Size:
        assert self._engine.below is not None
        return above if self.reshape_fn is None else self._engine.below.batch_size

    def _sources(self, below: torch.Size) -> Tensor:
        """Return, for each row above, its flat place below."""
        rows = torch.arange(below.numel())
        sources = self(TensorDict(row=rows.reshape(below), batch_size=below))["row"]
        if self.reshape_fn is not None and not torch.equal(sources.flatten().sort().values, rows):
            raise ValueError("reshape_fn must keep each row of the batch once, as reshape and permute do.")
        return sources

    def _transform_specs(self, specs: SpecSet) -> None:
        sources = self._sources(specs.batch_size)
        for name in SPEC_NAMES:
            spec: Composite = getattr(specs, name)
            setattr(specs, name, spec._reshaped(lambda rows: rows.reshape(-1)[sources]))

    def _bind(self, below: Stepper, layout: Layout) -> Stepper:
        stepper = self._filling(below) if self.reshape_fn is None else self._rearranging(below, layout)
        return super()._bind(stepper, layout)

    def _filling(self, below: Stepper) -> Stepper:
        layout = below.layout

        def reset(request: Frame | None, **kwargs: Any) -> Frame:
            if self.reset_func is None:
                return below.reset(request or {}, **kwargs)  # even an empty request tells the batch size
            assert self.parent is not None
            given = None if request is None else layout.tensordict_of(request)
            extras = {"env": self._engine.owner} if self.env_kwarg else {}
            result = self.reset_func(given, self.parent.reset(**kwargs), **extras)
            if result.batch_size != layout.batch_size:
                raise ValueError(
                    f"reset_func returned the batch size {tuple(result.batch_size)}. "
                    f"Give it {tuple(layout.batch_size)}."
                )
            return {**layout.cleared_flags, **frame_from(result, layout, "reset_func")}

        return replace(below, reset=reset)

    def _rearranging(self, below: Stepper, layout: Layout) -> Stepper:
        inner = below.layout.batch_size
        sources = self._sources(inner)
        places = sources.flatten().argsort().reshape(inner)

        def moved(frame: Frame, rows: Tensor, dims: int) -> Frame:
            return nest_next(
                {
                    key: value.reshape(rows.numel(), *value.shape[dims:])[arrays.like(rows, value), ...]
                    for key, value in unnest_next(frame).items()
                }
            )

        def reset(request: Frame | None, **kwargs: Any) -> Frame:
            return moved(
                below.reset(request and moved(request, places, sources.ndim), **kwargs), sources, len(inner)
            )

        def step(frame: Frame) -> Frame:
            return moved(below.step(moved(frame, places, sources.ndim)), sources, len(inner))

        return Stepper(layout, reset, step, below.actions_only)


class DeviceCastTransform(Transform):
    """Moves the env's outputs to a device, and its inputs back.

    With neither ``in_keys`` nor ``in_keys_inv``, it moves everything, and ``device`` becomes the env's device.
    Otherwise the env's ``device`` is None. The transforms before it run on the base env's own device.

    Args:
        device: Where outputs go, and where the policy's inputs to the env come from.
        orig_device: Where `inv` moves stored data. In an env, inputs go back to the env's own device if it has one.
        in_keys: The outputs to move.
        out_keys: Where each result goes. By default it replaces the value that was read.
        in_keys_inv: The env's inputs to move back.
        out_keys_inv: The names that the policy uses for those inputs. The default is ``in_keys_inv``.
    """

    def __init__(
        self,
        device: Device,
        orig_device: Device = None,
        *,
        in_keys: Keys = None,
        out_keys: Keys = None,
        in_keys_inv: Keys = None,
        out_keys_inv: Keys = None,
    ) -> None:
        super().__init__(in_keys, out_keys, in_keys_inv, out_keys_inv)
        self.device = torch.device(device)  # type: ignore[arg-type]
        self.orig_device = None if orig_device is None else torch.device(orig_device)
        self._takes_all = in_keys is None and in_keys_inv is None
        self._device_below = self.orig_device

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return (
            tensordict.to(self.device) if self._takes_all else self._call(tensordict.copy().clear_device_())
        )

    def inv(self, tensordict: TensorDictBase) -> TensorDictBase:
        if self._device_below is None:
            return tensordict
        if self._takes_all:
            return tensordict.to(self._device_below)
        return self._inv_call(tensordict.copy().clear_device_())

    def _form_above(self, below: Form) -> Form:
        self._device_below = below.device or self.orig_device or torch.device("cpu")
        if self._takes_all:  # NumPy frames stay as they are, and a whole rollout moves at its end
            return below._replace(device=self.device)
        return below._replace(device=None, uses_numpy=False)

    def _transform_specs(self, specs: SpecSet) -> None:
        def moved(spec: TensorSpec) -> TensorSpec:
            return spec.to(self.device)

        for name in SPEC_NAMES:
            spec: Composite = getattr(specs, name)
            setattr(specs, name, moved(spec) if self._takes_all else _without_device(spec))
        map_outputs(self, specs, moved, keeps_values=True)
        map_inputs(self, specs, moved)

    def _map(self, value: Array) -> Array:
        return to_device(value, self.device)

    def _map_inverse(self, value: Array) -> Array:
        assert self._device_below is not None
        return to_device(value, self._device_below)


def _without_device(specs: Composite) -> Composite:
    """Return a copy whose leaves may lie on different devices."""
    parts = {
        name: _without_device(spec) if isinstance(spec, Composite) else spec for name, spec in specs.items()
    }
    return Composite(parts, shape=specs.shape)
