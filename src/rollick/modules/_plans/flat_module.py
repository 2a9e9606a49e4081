"""The base of TensorDict modules that are one function of tensors, written once for calls and for plans."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase, dispatch
from torch import Tensor

from rollick._core.compat.tensordict import GroupShapes, Values, group_shapes
from rollick._core.keys import Key, path_of
from rollick.data.specs import Composite, TensorSpec
from rollick.modules._plans.step import Step

Rows = tuple[int, ...]
"""The batch size of the group that a module writes to."""


class FlatStep(Step):
    """A step whose function takes its `Rows` before its inputs."""

    def __init__(self, module: Any, function: Any, in_keys: Sequence[Key], out_keys: Sequence[Key]) -> None:
        super().__init__(module, function, in_keys, out_keys)
        self._group = path_of(self.out_keys[0])[:-1]

    def apply(self, function: Any, values: Values, batch_size: Sequence[int], groups: GroupShapes) -> Any:
        rows = (*batch_size, *groups.get(self._group, ()))
        return super().apply(partial(function, rows), values, batch_size, groups)


class FlatModule(TensorDictModuleBase):
    """A subclass defines ``compute(rows, *inputs)``, which returns a value for each of its ``out_keys``."""

    compute: Any
    optional_keys: Sequence[Key] = ()
    """What it reads after its ``in_keys``, if the data has them."""

    def as_step(self) -> Step:
        """Return the module as a step of a plan."""
        return FlatStep(self, self.compute, [*self.in_keys, *self.optional_keys], self.out_keys_source)

    @dispatch(auto_batch_size=False)
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Write the module's outputs to ``tensordict``, and return it."""
        step = self.as_step()
        found = {key: tensordict.get(key, None) for key in step.in_keys}
        values = {key: value for key, value in found.items() if value is not None}
        for key, value in step(values, tensordict.batch_size, group_shapes(tensordict)).items():
            tensordict.set(key, value)
        return tensordict

    def required(self, value: Tensor | None, key: Key, mend: str = "Check the module's keys.") -> Tensor:
        """Return an input, or say that it is missing."""
        if value is None:
            raise KeyError(f"{type(self).__name__} reads {key!r}, which is not in the data. {mend}")
        return value


def planned[Planned: type](cls: Planned) -> Planned:
    """Let plans run exactly this class as its ``as_step()``."""
    cls._plan_steps = _one_step  # type: ignore[attr-defined]
    return cls


def _one_step(module: FlatModule) -> list[Step]:
    return [module.as_step()]


def spec_by_key(spec: TensorSpec | None, keys: Sequence[Key], other_keys: Sequence[Key] = ()) -> Composite:
    """Return a module's ``spec`` argument as a `Composite`, with None for the outputs that it leaves out."""
    if spec is not None and not isinstance(spec, TensorSpec):
        raise TypeError(f"spec is a spec such as env.action_spec, or None, not a {type(spec).__name__}.")
    if isinstance(spec, Composite):
        composite = spec.copy()
        if not any(key in composite for key in keys):
            known = spec.keys(include_nested=True, leaves_only=True)
            raise KeyError(f"The spec has none of the module's keys {list(keys)}. It has {known}.")
    elif spec is not None and len(keys) != 1:
        raise ValueError(f"One spec cannot describe all of {list(keys)}. Give a Composite with those keys.")
    else:
        composite = Composite(dict.fromkeys(keys, spec))
    for key in (*keys, *other_keys):
        if key not in composite:
            composite[key] = None
    return composite
