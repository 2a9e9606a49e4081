"""The base class of every transform."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from rollick._core.arrays import Array
from rollick._core.compat.tensordict import flatten, group_shapes, write
from rollick._core.keys import Key, key_list
from rollick._core.layout import Frame, Layout, unnest_next
from rollick._core.saving.generators import load_generator, save_generator
from rollick.data.specs import Composite
from rollick.envs._engine import snapshots
from rollick.envs._engine.spec_set import SpecSet
from rollick.envs._engine.stepper import Stepper, converted, overrides
from rollick.envs.transforms import _hooks

if TYPE_CHECKING:
    from rollick.envs.transforms.env import TransformedEnv

Keys = Key | Sequence[Key] | None


class Form(NamedTuple):
    """What an env is like, beyond its specs. Few transforms change it."""

    batch_size: torch.Size
    batch_locked: bool
    device: torch.device | None
    uses_numpy: bool


@dataclass
class _Link:
    """A transform's place in an env. A copy of the transform has none."""

    owner: TransformedEnv | None = None
    below: SpecSet | None = None
    above: SpecSet | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Link, ()


class Transform(nn.Module):
    """The base class of transforms, which change what an env gives and takes, or what a replay buffer returns.

    A subclass defines `_apply_transform` to change one tensor at a time, or `_call`, `_step` and `_reset` to work
    on whole TensorDicts. If it changes keys, shapes, dtypes or ranges, it also defines the ``transform_*_spec``
    methods. The *inverse* is the part that changes inputs, such as actions, on their way to the env.

    Args:
        in_keys: The env's outputs to transform. By default there are none.
        out_keys: Where each result goes. By default it replaces the value that was read.
        in_keys_inv: The env's inputs that the inverse writes, under the env's own names. By default there are none.
        out_keys_inv: The names that the policy uses for those inputs. The default is ``in_keys_inv``.

    Example:
        >>> from rollick.envs import GymEnv, Transform, TransformedEnv
        >>> class Cost(Transform):
        ...     def _apply_transform(self, reward):
        ...         return reward - 0.25
        >>> env = TransformedEnv(GymEnv("CartPole-v1"), Cost(in_keys=["reward"]))
        >>> env.rollout(3)["next", "reward"].flatten()
        tensor([0.7500, 0.7500, 0.7500])
    """

    _reads_frame = False
    """Whether `_step_frame` reads the step's input, beyond its actions."""
    _is_innermost = False
    """Whether it belongs next to the base env, wherever it is listed."""

    def __init__(
        self, in_keys: Keys = None, out_keys: Keys = None, in_keys_inv: Keys = None, out_keys_inv: Keys = None
    ) -> None:
        super().__init__()
        self._engine = _Link()
        self.in_keys, self.out_keys = _paired(in_keys, out_keys, "in_keys", "out_keys")
        self.in_keys_inv, self.out_keys_inv = _paired(
            in_keys_inv, out_keys_inv, "in_keys_inv", "out_keys_inv"
        )

    @property
    def parent(self) -> TransformedEnv | None:
        """The base env with the transforms before this one, or None outside an env."""
        owner = self._engine.owner
        return None if owner is None else owner._view_below(self)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Return the stored steps in ``tensordict`` transformed, as a replay buffer does with each sample.

        Most transforms replace entries of the TensorDict that they are given, and return that one.
        """
        return self._call(tensordict)

    def inv(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Return a shallow copy of ``tensordict`` with the inverse applied, as an env does to its input."""
        return self._inv_call(tensordict.copy())

    def clone(self) -> Self:
        """Return a copy that belongs to no env."""
        return copy.deepcopy(self)

    def dump(self, **kwargs: Any) -> None:
        """Write out what the transform has recorded. Only a `VideoRecorder` has anything, and takes ``**kwargs``."""

    def empty_cache(self) -> None:
        """Have the env work out its specs again. Call this after a change that alters them."""
        self._engine.below = None

    def extra_repr(self) -> str:
        named = {
            "in_keys": self.in_keys,
            "out_keys": self.out_keys if self.out_keys != self.in_keys else None,
        }
        return ", ".join(f"{name}={keys}" for name, keys in named.items() if keys)

    # The hooks that users override. Each wraps the frame method that a built-in overrides.

    def _apply_transform(self, value: Tensor) -> Tensor:
        """Return the transformed ``value`` of one of ``in_keys``."""
        return self._map(value)

    def _inv_apply_transform(self, value: Tensor) -> Tensor:
        """Return what the env gets for one of ``in_keys_inv``, from the ``value`` that the policy gave."""
        return self._map_inverse(value)

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        """Return ``next_tensordict`` transformed. It holds what a step or a reset gave, or a buffer's sample."""
        return _updated(next_tensordict, self._call_frame)

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Return a step's input, ``tensordict``, in the form that the env takes."""
        return _updated(tensordict, self._inv_frame)

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        """Return a step's result, ``next_tensordict``, transformed. ``tensordict`` is that step's input."""
        if not overrides(self, Transform, "_step_frame"):
            return self._call(next_tensordict)
        layout = self._tensor_layout(next_tensordict)
        return _updated(
            next_tensordict, lambda after: self._step_frame(layout.frame_of(tensordict), after, layout)
        )

    def _reset(self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> TensorDictBase:
        """Return a reset's result, ``tensordict_reset``, transformed.

        ``tensordict`` is the reset's input. It has a ``"_reset"`` mask if only some rows start again.
        """
        layout = self._tensor_layout(tensordict_reset)
        if overrides(self, Transform, "_call") and not overrides(self, Transform, "_reset_frame"):
            return _hooks.call_on_reset(self, tensordict_reset, layout)
        request = None if tensordict is None else layout.frame_of(tensordict)
        return _updated(tensordict_reset, lambda fresh: self._reset_frame(request, fresh, layout))

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        """Return ``observation_spec`` as it is after this transform. It is a copy, which you may change."""
        return self._one_spec("observation", observation_spec)

    def transform_reward_spec(self, reward_spec: Composite) -> Composite:
        """Return ``reward_spec`` as it is after this transform. It is a copy, which you may change."""
        return self._one_spec("reward", reward_spec)

    def transform_done_spec(self, done_spec: Composite) -> Composite:
        """Return ``done_spec`` as it is after this transform. It is a copy, which you may change."""
        return self._one_spec("done", done_spec)

    def transform_action_spec(self, action_spec: Composite) -> Composite:
        """Return the spec of the actions that the policy gives, from a copy of the env's own ``action_spec``."""
        return self._one_spec("action", action_spec)

    def transform_state_spec(self, state_spec: Composite) -> Composite:
        """Return the spec of the state that steps are given, from a copy of the env's own ``state_spec``."""
        return self._one_spec("state", state_spec)

    def transform_output_spec(self, output_spec: Composite) -> Composite:
        """Return ``output_spec`` with its observation, reward and done parts each passed through its own method."""
        return _hooks.through_spec_hooks(self, output_spec, "observation", "reward", "done")

    def transform_input_spec(self, input_spec: Composite) -> Composite:
        """Return ``input_spec`` with its action and state parts each passed through its own method."""
        return _hooks.through_spec_hooks(self, input_spec, "action", "state")

    # The frame methods. They take either kind of array, and return new dicts.

    def _transform_specs(self, specs: SpecSet) -> None:
        """Edit a copy of the specs below. Its leaves are shared, so replace one to change it."""

    def _map(self, value: Array) -> Array:
        raise NotImplementedError(f"{type(self).__name__} has in_keys. Define _apply_transform or _call.")

    def _map_inverse(self, value: Array) -> Array:
        raise NotImplementedError(f"{type(self).__name__} has in_keys_inv. Define _inv_apply_transform.")

    def _call_frame(self, frame: Frame, strict: bool = True) -> Frame:
        """Map each of ``in_keys``. One may be missing unless ``strict``, as a reward is on a reset."""
        frame = frame.copy()
        for in_key, out_key in zip(self.in_keys, self.out_keys, strict=True):
            if in_key in frame:
                frame[out_key] = self._apply_transform(frame[in_key])
            elif strict:
                raise KeyError(f"{type(self).__name__} reads {in_key!r}, which is not among {list(frame)}.")
        return frame

    def _inv_frame(self, frame: Frame) -> Frame:
        pairs = zip(self.in_keys_inv, self.out_keys_inv, strict=True)
        return {
            **frame,
            **{below: self._inv_apply_transform(frame[key]) for below, key in pairs if key in frame},
        }

    def _step_frame(self, frame: Frame, after: Frame, layout: Layout) -> Frame:
        return self._call_frame(after)

    def _reset_frame(self, request: Frame | None, fresh: Frame, layout: Layout) -> Frame:
        """Transform a reset. Only the rows in ``layout.reset_mask(request, key)`` are real."""
        return self._call_frame(fresh, strict=False)

    def _wrap(self, below: Stepper) -> Stepper:
        """Return ``below``, or a stepper that calls it more than once. The frame methods run above this."""
        return below

    def _form_above(self, below: Form) -> Form:
        return below

    def _batch_size_below(self, above: torch.Size) -> torch.Size:
        """Return the batch size at which the layers below run, when this one runs at ``above``."""
        return above

    def _save_state(self) -> Any:
        """Return what the transform needs to go on, as a tree of plain data."""
        if type(self).__module__.startswith("rollick."):
            return {"state_dict": snapshots.copied(self.state_dict()), "attributes": {}, "exact": True}
        return snapshots.save_attributes(self)

    def _load_state(self, state: Any) -> bool:
        """Undo `_save_state`, and tell whether that was exact."""
        return snapshots.load_attributes(self, state)

    def _reseed(self, seed: int) -> None:
        """Take note that the env has been seeded. ``seed`` is this transform's own."""

    # How an env uses them.

    def _layers(self) -> list[Transform]:
        return [self]

    def _has_hooks(self) -> bool:
        return overrides(self, Transform, *_hooks.DATA_HOOKS)

    def _inverts(self) -> bool:
        return bool(self.in_keys_inv) or overrides(self, Transform, "_inv_frame", "_inv_call")

    def _specs_above(self, below: SpecSet) -> SpecSet:
        link = self._engine
        if link.below is not below or link.above is None:
            link.below, link.above = below, None
            above = below.copy()
            self._transform_specs(above)
            if overrides(self, Transform, *_hooks.SPEC_HOOKS):
                _hooks.apply_spec_hooks(self, below, above)
            link.above = above.seal(type(self).__name__)
        return link.above

    def _bind(self, below: Stepper, layout: Layout) -> Stepper:
        if (below.layout.device, below.layout.uses_numpy) != (layout.device, layout.uses_numpy):
            assert self._engine.below is not None
            inner = self._engine.below.layout(below.layout.batch_size, layout.device, layout.uses_numpy)
            below = replace(converted(below, inner), layout=inner)
        below = self._wrap(below)
        if self._has_hooks():
            return _hooks.hooked_stepper(self, below, layout)
        below_step, step_frame, reset_frame = below.step, self._step_frame, self._reset_frame
        invert = self._inv_frame if self._inverts() else None

        def step(frame: Frame) -> Frame:
            return step_frame(frame, below_step(frame if invert is None else invert(frame)), layout)

        def reset(request: Frame | None, **kwargs: Any) -> Frame:
            fresh = below.reset(request if request is None or invert is None else invert(request), **kwargs)
            return reset_frame(request, fresh, layout)

        return Stepper(layout, reset, step, below.actions_only and not self._reads_frame)

    def _one_spec(self, name: str, spec: Composite) -> Composite:
        if not overrides(self, Transform, "_transform_specs"):
            return spec
        specs = (self._engine.below or SpecSet.empty(spec.shape)).copy()
        setattr(specs, name, spec.copy())
        self._transform_specs(specs)
        return getattr(specs, name)

    def _tensor_layout(self, tensordict: TensorDictBase) -> Layout:
        link = self._engine
        if link.above is None:
            raise RuntimeError(f"{type(self).__name__} steps and resets only within a TransformedEnv.")
        return link.above.layout(tensordict.batch_size, tensordict.device, uses_numpy=False)


class ObservationTransform(Transform):
    """A base class for transforms that apply to the observations unless they are told otherwise.

    Args:
        in_keys: The env's outputs to transform. The default is ``"observation"`` and ``"pixels"``, or whichever of
            the two there is.
        out_keys: Where each result goes. By default it replaces the value that was read.
        in_keys_inv: The env's inputs that the inverse writes, under the env's own names. By default there are none.
        out_keys_inv: The names that the policy uses for those inputs. The default is ``in_keys_inv``.
    """

    def __init__(
        self, in_keys: Keys = None, out_keys: Keys = None, in_keys_inv: Keys = None, out_keys_inv: Keys = None
    ) -> None:
        super().__init__(
            ["observation", "pixels"] if in_keys is None else in_keys, out_keys, in_keys_inv, out_keys_inv
        )
        self._has_default_keys = in_keys is None

    def _call_frame(self, frame: Frame, strict: bool = True) -> Frame:
        needs_all = not self._has_default_keys or not any(key in frame for key in self.in_keys)
        return super()._call_frame(frame, strict and needs_all)


class RandomTransform(Transform):
    """A transform that draws: from a stream of its own once the env is seeded, and until then from torch's."""

    _generator: torch.Generator | None = None

    def _reseed(self, seed: int) -> None:
        self._generator = torch.Generator().manual_seed(seed)

    def _save_state(self) -> Any:
        return None if self._generator is None else save_generator(self._generator)[1]

    def _load_state(self, state: Any) -> bool:
        self._generator = None if state is None else load_generator("torch", state)
        return True


def _paired(first: Keys, second: Keys, first_name: str, second_name: str) -> tuple[list[Key], list[Key]]:
    firsts = key_list(first)
    seconds = list(firsts) if second is None else key_list(second)
    if firsts and len(firsts) != len(seconds):
        raise ValueError(
            f"{first_name} has {len(firsts)} keys and {second_name} {len(seconds)}. Give one each."
        )
    return firsts, seconds


def _updated(tensordict: TensorDictBase, change: Callable[[Frame], Frame]) -> TensorDictBase:
    """Apply a frame method to a TensorDict, replacing entries rather than writing into them."""
    before = flatten(tensordict)
    after = unnest_next(change(dict(before)))
    removed = [key for key in before if key not in after]
    groups = group_shapes(tensordict)
    if removed:
        tensordict.exclude(*removed, inplace=True).filter_empty_()
    write(tensordict, {key: value for key, value in after.items() if value is not before.get(key)}, groups)
    return tensordict
