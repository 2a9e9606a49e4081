"""An env under transforms."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import nn

from rollick._core.compat.torch import child_table
from rollick._core.layout import Frame, Layout
from rollick._core.seeds import derive_seed
from rollick.data.specs.base import Device
from rollick.envs._engine.auto_reset import AutoReset
from rollick.envs._engine.snapshots import copied, loaded_frame
from rollick.envs._engine.spec_set import SpecSet
from rollick.envs._engine.stepper import Stepper
from rollick.envs.base import EnvBase
from rollick.envs.transforms.base import Form, Transform
from rollick.envs.transforms.compose import Compose, TransformLike, as_transform


class TransformedEnv(EnvBase):
    """An env with transforms applied to its outputs, its inputs and its specs.

    Attributes that it lacks are looked up on ``base_env``.

    Args:
        base_env: The env to wrap. Closing this env closes it.
        transform: A transform, a `Compose` of several, or a function of a TensorDict. A transform belongs to one
            env, so give a second env its ``clone()``. By default there is none yet.
        cache_specs: Accepted for TorchRL's sake, and ignored. The specs are always cached.
        env: Another name for ``base_env``.
        device: If given, ``base_env`` is moved there.
        auto_unwrap: What to do if ``base_env`` is itself a `TransformedEnv`. By default, this env takes that one's
            base as its own, and lists that one's transforms first. With False it wraps it as it is.

    Example:
        >>> from rollick.envs import Compose, GymEnv, RewardSum, StepCounter, TransformedEnv
        >>> env = TransformedEnv(GymEnv("CartPole-v1"), Compose(StepCounter(3), RewardSum()))
        >>> steps = env.rollout(100)
        >>> steps["next", "episode_reward"].flatten()
        tensor([1., 2., 3.])
        >>> steps["next", "truncated"].flatten()
        tensor([False, False,  True])
    """

    base_env: EnvBase
    _changes_form = False
    """Whether a transform has a batch size or device of its own. If not, asking the base env is quicker."""

    def __init__(
        self,
        base_env: EnvBase | None = None,
        transform: TransformLike | None = None,
        cache_specs: bool = True,
        *,
        env: EnvBase | None = None,
        device: Device = None,
        auto_unwrap: bool = True,
    ) -> None:
        base_env = env if base_env is None else base_env
        if not isinstance(base_env, EnvBase):
            raise TypeError(f"TransformedEnv wraps an env, such as GymEnv('CartPole-v1'), not {base_env!r}.")
        super().__init__(batch_size=base_env.batch_size)
        whole = added = Compose() if transform is None else as_transform(transform)
        if auto_unwrap and isinstance(base_env, TransformedEnv) and type(base_env) in _PLAIN_WRAPPERS:
            whole = Compose(*_members(base_env.transform), *_members(added))
            self._engine.generator = base_env._engine.generator
            base_env = base_env.base_env
        self.base_env = base_env if device is None else base_env.to(device)
        self._engine.generator = self._engine.generator or base_env._engine.generator
        child_table(self)["transform"] = whole
        whole._engine.owner = whole._engine.owner or (self if whole is not added else None)
        self._adopt([added])

    @property
    def transform(self) -> Any:
        """The transform, which is a `Compose` once there are several."""
        return child_table(self)["transform"]

    def append_transform(self, transform: TransformLike) -> Self:
        """Add ``transform`` after the others, and return this same env.

        If the specs would then clash, this raises and changes nothing.
        """
        return self.insert_transform(len(_members(self.transform)), transform)

    def insert_transform(self, index: int, transform: TransformLike) -> Self:
        """Add ``transform`` before the one at ``index``, and return this same env."""
        before = self.transform
        if type(before) is not Compose:
            child_table(self)["transform"] = Compose(before)
            self.transform._engine.owner = self
        try:
            self.transform.insert(index, transform)
        except BaseException:
            child_table(self)["transform"] = before
            raise
        return self

    def empty_cache(self) -> None:
        """Work out the specs again."""
        self.transform.empty_cache()

    @property
    def batch_size(self) -> torch.Size:
        return self._engine.specs.batch_size

    @batch_size.setter
    def batch_size(self, batch_size: Sequence[int]) -> None:
        raise RuntimeError("A TransformedEnv's batch size follows from its parts. Add a BatchSizeTransform.")

    @property
    def device(self) -> torch.device | None:
        return self._forms()[-1].device if self._changes_form else self.base_env.device

    @device.setter
    def device(self, device: Device) -> None:
        self.base_env.to(device)

    @property
    def is_closed(self) -> bool:
        return self._engine.is_closed or self.base_env.is_closed

    def extra_repr(self) -> str:
        return f"{type(self.base_env).__name__}({self.base_env.extra_repr()}), {self.transform!r}"

    def _inner_attribute(self, name: str) -> Any:
        base_env = child_table(self).get("base_env")
        return super()._inner_attribute(name) if base_env is None else getattr(base_env, name)

    def _read_attribute(self, path: str) -> Any:
        return self.base_env._read_attribute(path)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "transform":
            return super().__setattr__(name, value)
        before = self.transform
        child_table(self)["transform"] = as_transform(value)
        try:
            return self._adopt([self.transform])
        except BaseException:
            child_table(self)["transform"] = before
            raise

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for transform in _within(self.transform):
            transform._engine.owner = self
        self.base_env._engine.dependents.add(self)

    @property
    def _uses_numpy(self) -> bool:  # type: ignore[override]
        return self._forms()[-1].uses_numpy if self._changes_form else self.base_env._uses_numpy

    @property
    def _may_step(self) -> bool:
        return self.base_env._may_step

    @property
    def _specs(self) -> SpecSet:
        specs = self.base_env._specs
        for layer in self._layers():
            specs = layer._specs_above(specs)
        return specs

    @property
    def _shown_specs(self) -> SpecSet:
        return self._specs

    def _set_specs(self, specs: SpecSet) -> None:
        raise RuntimeError(
            "A TransformedEnv's specs follow from its parts. Assign the spec on env.base_env, or add a transform."
        )

    def _finish_building(self, auto_reset: AutoReset | None) -> None:
        self._engine.is_built = True
        if auto_reset is not None and not self._specs.has_placeholders:
            self.insert_transform(0, AutoResetTransform(replace=auto_reset.replace))

    def _layers(self) -> list[Transform]:
        return sorted(self.transform._layers(), key=lambda layer: not layer._is_innermost)

    def _forms(self) -> list[Form]:
        """Return the form of the base env, and that above each layer."""
        base = self.base_env
        forms = [Form(base.batch_size, base.batch_locked, base.device, base._uses_numpy)]
        for layer in self._layers():
            forms.append(layer._form_above(forms[-1]))
        return forms

    def _take_form(self) -> None:
        forms = self._forms()
        self._engine.specs, self.batch_locked = SpecSet.empty(forms[-1].batch_size), forms[-1].batch_locked
        self._changes_form = any(form is not forms[0] for form in forms)

    def _adopt(self, added: list[Transform]) -> None:
        """Take ``added``, which are in place already, and raise if they cannot be part of this env."""
        newcomers = [transform for top in added for transform in _within(top)]
        layers = self._layers()
        for transform in newcomers:
            if transform._engine.owner not in (None, self) or layers.count(transform) > 1:
                raise ValueError(
                    f"This {type(transform).__name__} is part of an env already. Give its clone()."
                )
        owners = [transform._engine.owner for transform in newcomers]
        for transform in newcomers:
            transform._engine.owner = self
        try:
            self._forms()  # raises if a batch size does not fit
            self._specs  # noqa: B018  (raises if keys clash)
        except BaseException:
            for transform, owner in zip(newcomers, owners, strict=True):
                transform._engine.owner = owner
            raise
        self._take_form()
        for transform in added:
            transform.eval()  # or dropout would blank observations, and batch norm learn from them
        self.base_env._engine.dependents.add(self)

    def _view_below(self, transform: Transform) -> TransformedEnv:
        order = [
            inner for layer in self._layers() for inner in _within(layer) if not isinstance(inner, Compose)
        ]
        first = next((inner for inner in _within(transform) if inner in order), None)
        view = TransformedEnv(self.base_env, auto_unwrap=False)
        view.transform.transforms = nn.ModuleList(order if first is None else order[: order.index(first)])
        view._take_form()
        view._engine.generator = self._engine.generator
        self.base_env._engine.dependents.discard(view)
        return view

    def _bind(self, layout: Layout) -> Stepper:
        layers, sizes = self._layers(), [layout.batch_size]
        for layer in reversed(layers):
            sizes.insert(0, layer._batch_size_below(sizes[0]))
        stepper = self.base_env._stepper(sizes[0])
        base_step = stepper.step

        def step(frame: Frame) -> Frame:  # transforms see what the policy wrote under "next"
            return {**frame["next"], **base_step(frame)} if "next" in frame else base_step(frame)

        stepper, specs = replace(stepper, step=step), self.base_env._specs
        for layer, size, form in zip(layers, sizes[1:], self._forms()[1:], strict=True):
            specs = layer._specs_above(specs)
            stepper = layer._bind(stepper, specs.layout(size, form.device, form.uses_numpy))
        return stepper

    def _set_seed(self, seed: int) -> None:
        for index, layer in enumerate(self._layers()):
            layer._reseed(derive_seed(seed, "transform", index))

    def _seed(self, seed: int, static_seed: bool) -> int:
        self._set_seed(seed)
        return self.base_env.set_seed(seed, static_seed)

    def _last_infos(self, rows: Sequence[int], keys: Sequence[str] | None) -> list[dict[str, Any]]:
        return self.base_env._last_infos(rows, keys)

    def _save_state(self) -> Any:
        return {"base_env": self.base_env._state_dict(), "transform": self.transform._save_state()}

    def _load_state(self, state: Any) -> bool:
        exact = self.base_env._load_state_dict(state["base_env"]) & self.transform._load_state(
            state["transform"]
        )
        for layer in () if exact else self._layers():
            if isinstance(layer, AutoResetTransform):
                layer._reseed(0)
        return exact

    def _close(self) -> None:
        self.base_env.close()


class AutoResetTransform(Transform):
    """Declares that the base env resets itself, so that on a done step it gives the next episode's first observation.

    That observation then starts the following step, and the env is not reset a second time. The episode's true last
    observation is unknown, so ``("next", "placeholder")`` is true on the done step. This transform acts before all
    others, wherever it is listed.

    Args:
        replace: Whether the observations under ``"next"`` of a done step are replaced with the values below. By
            default they are.
        fill_float: What replaces a float. The default is NaN.
        fill_int: What replaces a whole number. In an unsigned dtype, a negative one becomes 0.
        fill_bool: What replaces a boolean.
    """

    _is_innermost = True

    def __init__(
        self,
        *,
        replace: bool | None = None,
        fill_float: float | str = "nan",
        fill_int: int = -1,
        fill_bool: bool = False,
    ) -> None:
        super().__init__()
        self._auto_reset = AutoReset(replace is None or replace, float(fill_float), fill_int, fill_bool)

    def _transform_specs(self, specs: SpecSet) -> None:
        if specs.has_placeholders:
            raise RuntimeError("This env is already known to reset itself. Leave out AutoResetTransform.")
        specs.has_placeholders = True

    def _wrap(self, below: Stepper) -> Stepper:
        self._auto_reset.held = loaded_frame(self._auto_reset.held, below.layout)
        return self._auto_reset.wrap(below)

    def _save_state(self) -> Any:
        return copied(self._auto_reset.held)

    def _load_state(self, state: Any) -> bool:
        self._auto_reset.held = state
        self.empty_cache()  # binding again converts the arrays
        return True

    def _reseed(self, seed: int) -> None:
        self._auto_reset.held = {}


class AutoResetEnv(TransformedEnv):
    """A `TransformedEnv` whose base env resets itself.

    It takes the same arguments, and adds an `AutoResetTransform` if none is given.
    """

    def _finish_building(self, auto_reset: AutoReset | None) -> None:
        super()._finish_building(auto_reset or AutoReset())


_PLAIN_WRAPPERS = (TransformedEnv, AutoResetEnv)


def _members(transform: Transform) -> list[Transform]:
    return list(transform) if type(transform) is Compose else [transform]


def _within(transform: Transform) -> list[Transform]:
    below = (
        [inner for member in transform for inner in _within(member)] if isinstance(transform, Compose) else []
    )
    return [transform, *below]
