"""Several transforms as one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, Self

from tensordict import TensorDictBase
from torch import nn

from rollick.envs._engine.spec_set import SpecSet
from rollick.envs._engine.stepper import Stepper, overrides
from rollick.envs.transforms._hooks import DATA_HOOKS, SPEC_HOOKS
from rollick.envs.transforms.base import Form, Transform

TransformLike = Transform | Callable[[TensorDictBase], TensorDictBase]


class Compose(Transform):
    """Several transforms as one. Outputs pass through them in order, and inputs in the opposite order.

    It can be indexed, sliced and iterated like a list.

    Args:
        *transforms: The transforms, or one list of them. A plain function of a TensorDict counts as a transform.
    """

    def __init__(self, *transforms: TransformLike) -> None:
        super().__init__()
        listed = (
            transforms[0] if len(transforms) == 1 and isinstance(transforms[0], (list, tuple)) else transforms
        )
        self.transforms: Any = nn.ModuleList(map(as_transform, listed))

    def append(self, transform: TransformLike) -> Self:
        """Add ``transform`` at the end, and return this `Compose`."""
        return self.insert(len(self), transform)

    def insert(self, index: int, transform: TransformLike) -> Self:
        """Add ``transform`` before the one at ``index``, and return this `Compose`.

        If the env's specs would then clash, this raises and changes nothing.
        """
        if not -len(self) <= index <= len(self):
            raise ValueError(f"There are {len(self)} transforms, so {index} is no place to insert one.")
        changed = list(self)
        changed.insert(index, as_transform(transform))
        return self._become(changed)

    def pop(self, index: int = -1) -> Transform:
        """Remove the transform at ``index`` and return it. It is then free to join another env."""
        transform = self[index]
        del self[index]
        for part in transform.modules():
            if isinstance(part, Transform):
                part._engine.owner = None
        return transform

    def __getitem__(self, index: int | slice) -> Any:
        return Compose(*self.transforms[index]) if isinstance(index, slice) else self.transforms[index]

    def __delitem__(self, index: int | slice) -> None:
        changed = list(self)
        del changed[index]
        self._become(changed)

    def __iter__(self) -> Iterator[Transform]:
        return iter(self.transforms)

    def __len__(self) -> int:
        return len(self.transforms)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self))})"

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        for transform in self:
            tensordict = transform(tensordict)
        return tensordict

    def dump(self, **kwargs: Any) -> None:
        for transform in self:
            transform.dump(**kwargs)

    def empty_cache(self) -> None:
        super().empty_cache()
        for transform in self:
            transform.empty_cache()

    def _become(self, transforms: list[Transform]) -> Self:
        before, owner = self.transforms, self._engine.owner
        self.transforms = nn.ModuleList(transforms)
        super().empty_cache()
        if owner is not None:
            try:
                owner._adopt([transform for transform in transforms if transform not in before])
            except BaseException:
                self.transforms = before
                raise
        return self

    def _layers(self) -> list[Transform]:
        if type(self) is not Compose and overrides(self, Compose, *DATA_HOOKS, *SPEC_HOOKS):
            return [self]
        return [layer for transform in self for layer in transform._layers()]

    # An env binds the members one by one. What follows serves a subclass with hooks, which is one layer.

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        for transform in self:
            next_tensordict = transform._call(next_tensordict)
        return next_tensordict

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase:
        for transform in reversed(list(self)):
            tensordict = transform._inv_call(tensordict)
        return tensordict

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        for transform in self:
            next_tensordict = transform._step(tensordict, next_tensordict)
        return next_tensordict

    def _reset(self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> TensorDictBase:
        for transform in self:
            tensordict_reset = transform._reset(tensordict, tensordict_reset)
        return tensordict_reset

    def _transform_specs(self, specs: SpecSet) -> None:
        above = specs.copy().seal()
        for transform in self:
            above = transform._specs_above(above)
        vars(specs).update(vars(above.copy()))

    def _form_above(self, below: Form) -> Form:
        for transform in self:
            if transform._form_above(below) is not below:
                raise ValueError(
                    f"{type(transform).__name__} cannot be part of a Compose that has hooks. Put it beside it."
                )
        return below

    def _wrap(self, below: Stepper) -> Stepper:
        for transform in self:
            below = transform._wrap(below)
        return below

    def _save_state(self) -> Any:
        return [transform._save_state() for transform in self]

    def _load_state(self, state: Any) -> bool:
        if len(state) != len(self):
            raise ValueError(f"The state is of {len(state)} transforms, and this env has {len(self)}.")
        return all([transform._load_state(saved) for transform, saved in zip(self, state, strict=True)])  # noqa: C419

    def _reseed(self, seed: int) -> None:
        for transform in self:
            transform._reseed(seed)


class _Function(Transform):
    """A function or module from TensorDict to TensorDict, applied to what each step and reset gives."""

    def __init__(self, function: Callable[[TensorDictBase], TensorDictBase]) -> None:
        super().__init__()
        self.function = function

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        return self.function(next_tensordict)


def as_transform(transform: TransformLike) -> Transform:
    """Return a transform, or a function of a TensorDict as one."""
    if isinstance(transform, Transform):
        return transform
    if isinstance(transform, type) or not callable(transform):
        raise TypeError(f"Expected a transform, such as StepCounter(), or a function, not {transform!r}.")
    return _Function(transform)
