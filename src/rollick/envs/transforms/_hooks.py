"""The adapter through which an env calls a user's transform, on copies."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tensordict import TensorDictBase

from rollick._core.layout import Frame, Layout
from rollick.data.specs import Composite, TensorSpec
from rollick.envs._engine.spec_access import bundle
from rollick.envs._engine.spec_set import SPEC_NAMES, SpecSet
from rollick.envs._engine.stepper import Stepper
from rollick.envs._engine.user_hooks import complete_flags, frame_from

if TYPE_CHECKING:
    from rollick.envs.transforms.base import Transform

DATA_HOOKS = ("_apply_transform", "_inv_apply_transform", "_call", "_inv_call", "_step", "_reset")
SPEC_HOOKS = tuple(f"transform_{name}_spec" for name in (*SPEC_NAMES, "input", "output"))


def hooked_stepper(transform: Transform, below: Stepper, layout: Layout) -> Stepper:
    """Return ``below`` under the TensorDict hooks of ``transform``."""
    name = type(transform).__name__
    inverts = transform._inverts()
    acted = {*layout.actions, *below.layout.actions}
    latest: Frame = {}

    def inverted(frame: Frame) -> Frame:
        if not inverts:
            return frame
        return frame_from(transform._inv_call(layout.tensordict_of(frame)), below.layout, f"{name}._inv_call")

    def step(frame: Frame) -> Frame:
        nonlocal latest
        latest = after = below.step(inverted(frame))
        result = transform._step(layout.tensordict_of(frame), below.layout.tensordict_of(after))
        changed = frame_from(result, layout, f"{name}._step")
        complete_flags(changed, layout, f"{name}._step")
        for key in layout.flags.keys() & after.keys():  # no layer clears a flag
            changed[key] = changed[key] | after[key]
        return changed

    def reset(request: Frame | None, **kwargs: Any) -> Frame:
        nonlocal latest
        inverse = request
        if request and inverts:  # the hook may read actions, which a reset does not have
            absent = {key: layout.zeros(leaf) for key, leaf in layout.actions.items() if key not in request}
            inverse = inverted({**absent, **request})
            inverse = {key: value for key, value in inverse.items() if key in request or key not in acted}
        # Users' hooks expect the rows that go on to hold their current values.
        latest = fresh = below.layout.restore(request, below.reset(inverse, **kwargs), latest)
        result = transform._reset(layout.tensordict_of(request or {}), below.layout.tensordict_of(fresh))
        return {**layout.cleared_flags, **frame_from(result, layout, f"{name}._reset")}

    return Stepper(layout, reset, step)


def call_on_reset(transform: Transform, fresh: TensorDictBase, layout: Layout) -> TensorDictBase:
    """Apply a user's ``_call`` to first observations. It may read a reward or set a flag, to no effect."""
    below = transform._engine.below
    assert below is not None
    inner = below.layout(layout.batch_size, layout.device, uses_numpy=False)
    fresh.update(inner.tensordict_of({key: inner.zeros(leaf) for key, leaf in inner.rewards.items()}))
    result = transform._call(fresh)
    if not isinstance(result, TensorDictBase):
        raise TypeError(
            f"{type(transform).__name__}._call returned {type(result).__name__}. Return the TensorDict."
        )
    rewards = [key for key in (*inner.rewards, *layout.rewards) if key not in layout.observations]
    return result.exclude(*rewards).update(layout.tensordict_of(layout.cleared_flags))


def _apply_to_composite(hook: Callable[[Any, Any], TensorSpec]) -> Callable[[Any, Any], TensorSpec]:
    """Decorate a ``transform_*_spec`` that takes the spec of one of ``in_keys``, and gives that of its result."""

    @functools.wraps(hook)
    def on_each_key(transform: Transform, specs: TensorSpec) -> TensorSpec:
        if not isinstance(specs, Composite):
            return hook(transform, specs)
        for in_key, out_key in zip(transform.in_keys, transform.out_keys, strict=True):
            if in_key in specs:
                specs[out_key] = hook(transform, specs[in_key].clone())
        return specs

    return on_each_key


def through_spec_hooks(transform: Transform, specs: Composite, *names: str) -> Composite:
    """Pass each named part of ``specs`` through its own hook."""
    for name in names:
        changed = getattr(transform, f"transform_{name}_spec")(specs[f"full_{name}_spec"])
        if not isinstance(changed, Composite):
            raise TypeError(
                f"{type(transform).__name__}.transform_{name}_spec returned {type(changed).__name__}. "
                "Return the whole Composite."
            )
        specs[f"full_{name}_spec"] = changed
    return specs


def apply_spec_hooks(transform: Transform, below: SpecSet, above: SpecSet) -> None:
    """Set the five specs of ``above`` to what the hooks make of clones of ``below``."""
    changed = transform.transform_output_spec(bundle(below, "observation", "reward", "done").clone())
    changed = changed.copy().update(transform.transform_input_spec(bundle(below, "action", "state").clone()))
    for name in SPEC_NAMES:
        spec = Composite(changed[f"full_{name}_spec"].copy(), shape=below.batch_size)
        for key, leaf in getattr(below, name).items(include_nested=True, leaves_only=True):
            if spec.get(key) == leaf:
                spec[key] = leaf  # shared again, so that update_mask below shows above
        setattr(above, name, spec)
