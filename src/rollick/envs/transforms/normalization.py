"""Standardising by statistics: fixed ones, or running ones."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from typing import Any, Self

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from rollick._core import arrays
from rollick._core.arrays import Array
from rollick._core.compat.devices import has_float64, to_device
from rollick._core.keys import Key, is_within, join
from rollick._core.layout import Frame, Layout
from rollick._core.moments import Moments, merge_moments, moments_of
from rollick.data.specs import TensorSpec, Unbounded
from rollick.envs._engine.spec_set import SpecSet
from rollick.envs.transforms._specs import map_outputs
from rollick.envs.transforms.base import Keys, Transform
from rollick.envs.transforms.compose import Compose
from rollick.envs.transforms.elementwise import Affine


class ObservationNorm(Affine):
    """Scales and shifts values by fixed numbers, to ``value * scale + loc``. For running statistics, see `VecNorm`.

    Args:
        loc: The shift. Leave out both it and ``scale`` to measure them with `init_stats`, or to load them from a
            ``state_dict``.
        scale: The factor.
        in_keys: The outputs to change, such as ``["observation"]``. Either this or ``in_keys_inv`` is required.
        out_keys: Where each result goes. By default it replaces the value that was read.
        in_keys_inv: The env's inputs that the policy gives on the new scale. The formula is undone for the env.
        out_keys_inv: The names that the policy uses for those inputs. The default is ``in_keys_inv``.
        standard_normal: Whether to compute ``(value - loc) / scale`` instead.
        eps: The smallest standard deviation that `init_stats` divides by. The default is 1e-6.
    """

    def __init__(
        self,
        loc: float | Tensor | None = None,
        scale: float | Tensor | None = None,
        in_keys: Keys = None,
        out_keys: Keys = None,
        in_keys_inv: Keys = None,
        out_keys_inv: Keys = None,
        standard_normal: bool = False,
        eps: float | None = None,
    ) -> None:
        if in_keys is None and in_keys_inv is None:
            raise RuntimeError("ObservationNorm needs keys, such as in_keys=['observation'].")
        if (loc is None) != (scale is None):
            raise ValueError("Give ObservationNorm both loc and scale, or neither.")
        numbers = (torch.empty(0), torch.empty(0)) if loc is None or scale is None else (loc, scale)
        super().__init__(*numbers, standard_normal, in_keys, out_keys, in_keys_inv, out_keys_inv)
        self.eps = 1e-6 if eps is None else eps

    @property
    def initialized(self) -> bool:
        """Whether it has its ``loc`` and ``scale``."""
        return self.loc.numel() > 0

    def init_stats(
        self,
        num_iter: int,
        reduce_dim: int | Sequence[int] = 0,
        cat_dim: int | None = None,
        key: Key | None = None,
        keep_dims: Sequence[int] | None = None,
    ) -> None:
        """Run the env with random actions, and set ``loc`` and ``scale`` so that they standardise what it shows.

        The transform must be in an env, and have no ``loc`` yet.

        Args:
            num_iter: How many steps to take, counted over all rows.
            reduce_dim: The dimensions of a rollout's values to measure over. They must include time. For a batch of
                envs, give ``(0, 1)`` to measure over the rows too.
            cat_dim: Accepted for TorchRL's sake, and ignored.
            key: Which of ``in_keys`` to measure, if there are several.
            keep_dims: Those of ``reduce_dim`` that stay in ``loc`` and ``scale``, with length 1.
        """
        parent = self.parent
        if parent is None or self.initialized:
            raise RuntimeError(
                "init_stats works once, on an ObservationNorm that is in an env and has no loc yet."
            )
        if key is None and len(self.in_keys) != 1:
            raise RuntimeError(f"Tell init_stats which of {self.in_keys} to measure, with key=.")
        steps = max(2, math.ceil(num_iter / parent.batch_size.numel()))
        with torch.no_grad():
            data = parent.rollout(steps, break_when_any_done=False)[key or self.in_keys[0]]
        data = arrays.cast(data, arrays.float_dtype_for(data))
        dims = [dim % data.ndim for dim in ([reduce_dim] if isinstance(reduce_dim, int) else reduce_dim)]
        kept = [dim % data.ndim for dim in keep_dims or ()]
        if len(parent.batch_size) not in dims or not set(kept) <= set(dims):
            raise ValueError(
                f"The values have the shape {tuple(data.shape)}, so reduce_dim must include time, "
                f"{len(parent.batch_size)}, and all of keep_dims."
            )
        dropped = [dim for dim in dims if dim not in kept]
        deviation, mean = (part.squeeze(dropped) for part in torch.std_mean(data, dims, keepdim=True))
        if not deviation.isfinite().all():
            raise RuntimeError("The env gave a NaN or an infinity, so its statistics cannot be measured.")
        deviation = deviation.clamp_min(self.eps)
        self.loc, self.scale = (
            (mean, deviation) if self.standard_normal else (-mean / deviation, 1 / deviation)
        )
        self.empty_cache()

    def _mapped_spec(self, spec: TensorSpec) -> TensorSpec:
        return super()._mapped_spec(spec) if self.initialized else _any_float(spec)

    def _shifted(self, value: Array, divides: bool) -> Array:
        if not self.initialized:
            raise RuntimeError(
                "This ObservationNorm has no loc and scale yet. Give them, or call init_stats."
            )
        return super()._shifted(value, divides)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        for name in ("loc", "scale"):
            if prefix + name in state_dict:
                setattr(self, name, to_device(torch.empty_like(state_dict[prefix + name]), self.loc.device))
        super()._load_from_state_dict(state_dict, prefix, *args)
        self.empty_cache()


Report = dict[Key, tuple[Moments, float]]
"""For each key, the moments of some values, and by how much the weight of earlier ones has decayed meanwhile."""


class VecNorm(Transform):
    """Standardises values by their running mean and variance.

    Put it outside a batched env, so that all rows share one set of statistics. Each real value counts once, and a
    NaN or an infinity raises before it can spoil them. On stored steps it applies the statistics, both at the root
    and under ``"next"``, and does not update them.

    Args:
        in_keys: What to standardise. The default is ``"observation"`` and ``"reward"``.
        out_keys: Where each result goes. By default it replaces the value that was read.
        decay: The factor by which the weight of earlier values shrinks at each step or reset. The default forgets
            nothing.
        eps: The smallest variance that is used, so that a constant value is not divided by zero.
        shapes: For each key, the shape of its statistics, which matches the value's last dimensions. The default is
            the whole value, without the env's batch dimensions.
    """

    _unreported: Report | None = None
    """In a collector's worker, what it has counted since its last report."""

    def __init__(
        self,
        in_keys: Keys = None,
        out_keys: Keys = None,
        *,
        decay: float = 1.0,
        eps: float = 1e-4,
        shapes: Sequence[Sequence[int]] | None = None,
    ) -> None:
        super().__init__(in_keys or ["observation", "reward"], out_keys)
        if not 0 < decay <= 1 or eps <= 0:
            raise ValueError(f"VecNorm needs 0 < decay <= 1 and eps > 0, not {decay=} and {eps=}.")
        if shapes is not None and len(shapes) != len(self.in_keys):
            raise ValueError(f"Give VecNorm one shape for each of {self.in_keys}.")
        self.decay, self.eps = decay, eps
        self.frozen = False
        self._shapes = dict(zip(self.in_keys, shapes or (), strict=False))
        self._moments: dict[Key, Moments] = {}

    @property
    def loc(self) -> TensorDict:
        """A copy of each key's mean."""
        return TensorDict({key: arrays.to_tensor(moments.mean) for key, moments in self._moments.items()})

    @property
    def scale(self) -> TensorDict:
        """A copy of each key's deviation."""
        return TensorDict({key: arrays.to_tensor(self._deviation(key)) for key in self._moments})

    def freeze(self) -> Self:
        """Stop updating the statistics, and return this transform."""
        self.frozen = True
        return self

    def unfreeze(self) -> Self:
        """Start updating the statistics again, and return this transform."""
        self.frozen = False
        return self

    def frozen_copy(self) -> Self:
        """Return a transform for an evaluation env, which follows these statistics and never changes them."""
        copy = self.clone().freeze()
        copy._moments = self._moments
        return copy

    def denorm(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Return a shallow copy of ``tensordict`` with the standardisation undone, by the present statistics."""
        restored = tensordict.copy()
        for key, out_key in zip(self.in_keys, self.out_keys, strict=True):
            if (value := tensordict.get(out_key, None)) is not None:
                mean, deviation = self._statistics(key, value)
                restored.set(key, (value * deviation + mean).to(value.dtype))
        return restored

    def to_observation_norm(self) -> Transform:
        """Return an `ObservationNorm` that is fixed at the present statistics, or a `Compose` with one for each key."""
        loc, scale = self.loc, self.scale
        fixed = [
            ObservationNorm(loc[key], scale[key], [key], [out_key], standard_normal=True)
            for key, out_key in zip(self.in_keys, self.out_keys, strict=True)
            if key in self._moments
        ]
        return fixed[0] if len(fixed) == 1 else Compose(*fixed)

    def get_extra_state(self) -> dict[Key, Any]:
        """Return each key's count, mean and variance, which torch puts in the ``state_dict``."""
        return {
            key: (moments.count, arrays.to_tensor(moments.mean), arrays.to_tensor(moments.variance))
            for key, moments in self._moments.items()
        }

    def set_extra_state(self, state: dict[Key, Any]) -> None:
        """Replace the statistics with ``state``, which is what `get_extra_state` returned."""
        if not state.keys() <= set(self.in_keys):
            raise ValueError(f"The statistics are of {list(state)}, and this VecNorm has {self.in_keys}.")
        self._moments.clear()  # in place, since frozen copies share it
        self._moments.update(
            {key: Moments(n, mean.clone(), var.clone()) for key, (n, mean, var) in state.items()}
        )

    @property
    def _keeps_statistics(self) -> bool:
        return not self.frozen

    def _transform_specs(self, specs: SpecSet) -> None:
        map_outputs(self, specs, _any_float)

    def _step_frame(self, frame: Frame, after: Frame, layout: Layout) -> Frame:
        for key in self.in_keys:
            if key not in after:
                raise KeyError(f"VecNorm reads {key!r}, which is not among {list(after)}.")
            real = None
            for group in layout.reset_groups if layout.placeholders and key in layout.observations else ():
                if is_within(key, group.path):
                    real = ~after[group.placeholder]
            self._count(key, after[key], real, layout)
        return self._call_frame(after)

    def _reset_frame(self, request: Frame | None, fresh: Frame, layout: Layout) -> Frame:
        for key in self.in_keys:
            if key in fresh:
                self._count(key, fresh[key], layout.reset_mask(request, key), layout)
        return self._call_frame(fresh)

    def _call_frame(self, frame: Frame, strict: bool = True) -> Frame:
        frame = frame.copy()
        for key, out_key in zip(self.in_keys, self.out_keys, strict=True):
            for source, target in ((key, out_key), (join("next", key), join("next", out_key))):
                if source in frame:
                    frame[target] = self._standardised(key, frame[source])
        return frame

    def _count(self, key: Key, value: Array, real: Array | None, layout: Layout) -> None:
        if self.frozen:
            return
        shape = self._shapes.get(key, value.shape[len(layout.batch_size) :])
        if isinstance(value, Tensor):  # float32 statistics would stop moving after some millions of steps
            value = value.detach() if has_float64(value.device) else value.detach().cpu()
        value = arrays.cast(value, torch.float64)
        if real is not None:
            value = value[arrays.leading(arrays.like(real, value), value.shape[: value.ndim - len(shape)])]
        rows = value.reshape(-1, *shape)
        if not math.isfinite(rows.sum()):
            raise FloatingPointError(
                f"The env gave a NaN or an infinity in {key!r}, which would spoil VecNorm's statistics."
            )
        if len(rows):
            latest = moments_of(rows)
            self._moments[key] = _merged(self._moments.get(key), latest, self.decay)
            if self._unreported is not None:
                earlier, decay = self._unreported.get(key, (None, 1.0))
                self._unreported[key] = _merged(earlier, latest, self.decay), decay * self.decay

    def _shared_state(self) -> tuple[bool, dict[Key, Moments]]:
        """Return what a worker's copy starts its next batch from."""
        return self.frozen, {key: _on_host(moments) for key, moments in self._moments.items()}

    def _start_from(self, frozen: bool, moments: dict[Key, Moments]) -> None:
        self.frozen, self._moments = frozen, dict(moments)
        self._add_report(self._unreported or {})

    def _take_report(self) -> Report:
        report, self._unreported = self._unreported or {}, {}
        return {key: (_on_host(moments), decay) for key, (moments, decay) in report.items()}

    def _add_report(self, report: Report) -> None:
        for key, (moments, decay) in report.items():
            self._moments[key] = _merged(self._moments.get(key), moments, decay)

    def _standardised(self, key: Key, value: Array) -> Array:
        mean, deviation = self._statistics(key, value)
        return arrays.cast((value - mean) / deviation, arrays.float_dtype_for(value))

    def _statistics(self, key: Key, value: Array) -> tuple[Array, Array]:
        """Return the mean and the deviation, as the same kind of array as ``value``."""
        if key not in self._moments:
            raise RuntimeError(
                f"This VecNorm has no statistics of {key!r} yet. Let it see some steps, or load its state_dict."
            )
        return arrays.like(self._moments[key].mean, value), arrays.like(self._deviation(key), value)

    def _deviation(self, key: Key) -> Array:
        return self._moments[key].variance.clip(self.eps, None) ** 0.5


class VecNormV2(VecNorm):
    """A `VecNorm` with the arguments of TorchRL's second version, which by default forgets old values slowly.

    Args:
        in_keys: What to standardise.
        out_keys: Where each result goes. By default it replaces the value that was read.
        stateful: Accepted for TorchRL's sake. It must be true, since the statistics live in the transform and not
            in the steps.
        decay: The factor by which the weight of earlier values shrinks at each step or reset.
        eps: The smallest standard deviation that is used. In `VecNorm` it is the smallest variance.
        reduce_batch_dims: Accepted for TorchRL's sake. The rows of a batch always share their statistics, and a
            warning says so unless this is true.
    """

    def __init__(
        self,
        in_keys: Keys,
        out_keys: Keys = None,
        *,
        stateful: bool = True,
        decay: float = 0.9999,
        eps: float = 1e-4,
        reduce_batch_dims: bool = False,
    ) -> None:
        if not stateful:
            raise ValueError("A run has one set of statistics, which VecNormV2 keeps. Leave stateful true.")
        super().__init__(in_keys, out_keys, decay=decay, eps=eps)
        self.reduce_batch_dims = reduce_batch_dims

    def _transform_specs(self, specs: SpecSet) -> None:
        if specs.batch_size.numel() > 1 and not self.reduce_batch_dims:
            warnings.warn(
                "VecNormV2 keeps one set of statistics for all rows of a batch, and not one for each. "
                "Pass reduce_batch_dims=True to go without this warning.",
                stacklevel=1,
            )
        super()._transform_specs(specs)

    def _deviation(self, key: Key) -> Array:
        return (self._moments[key].variance ** 0.5).clip(self.eps, None)


def _merged(earlier: Moments | None, latest: Moments, decay: float) -> Moments:
    count, mean, variance = earlier or Moments(0.0, 0 * latest.mean, 0 * latest.mean)
    mean, variance = arrays.like(mean, latest.mean), arrays.like(variance, latest.mean)
    return merge_moments(Moments(count, mean, variance), latest, decay)


def _on_host(moments: Moments) -> Moments:
    return Moments(moments.count, arrays.to_numpy(moments.mean), arrays.to_numpy(moments.variance))


def _any_float(spec: TensorSpec) -> TensorSpec:
    return Unbounded(spec.shape, spec.device, spec.dtype if spec.dtype.is_floating_point else torch.float32)
