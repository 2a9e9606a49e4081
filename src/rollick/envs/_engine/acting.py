"""The two ways to choose actions for a frame: at random, or with a policy."""

import functools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from tensordict.nn import TensorDictModule
from torch import Tensor, nn

from rollick._core import arrays
from rollick._core.arrays import Array
from rollick._core.compat.python import get_signature
from rollick._core.compat.tensordict import Values, object_array
from rollick._core.errors import SpecError
from rollick._core.keys import Key, is_within
from rollick._core.layout import Frame, Layout, nest_next
from rollick.data.specs import OneHot
from rollick.envs._engine.runner import PolicyRunner, Recorded
from rollick.envs._engine.spec_set import SpecSet
from rollick.modules._plans.plan import Plan

PLAIN_STEPS = 1000
"""The steps before a rollout or a collector starts to replay its policy, so that a short one never pays to record."""

_BLOCK_VALUES = 2**15
_BLOCK_STEPS = 512


class RandomActions:
    """Draws for up to ``steps`` frames, in blocks, since one call to torch costs more than a cheap step.

    The rest of a block ends with this object, so ``generator`` is the only state to save.
    """

    def __init__(
        self,
        specs: SpecSet,
        layout: Layout,
        generator: torch.Generator | None,
        steps: int,
        own: Mapping[Key, Any] | None = None,
    ) -> None:
        """``own`` has specs to draw from in place of the env's."""
        self.with_gradients: Frame = {}
        self._layout = layout
        self._generator = generator
        self._heads = []
        for key, leaf in layout.actions.items():
            spec = specs.action[key] if own is None else own[key]
            draws = _draws(spec, leaf.shape, steps, layout, generator)
            self._heads.append((key, spec, specs.action_masks.get(key), draws))

    def __call__(self, frame: Frame) -> Frame:
        frame = frame.copy()
        for key, spec, mask_key, draws in self._heads:
            if mask_key is None and getattr(spec, "mask", None) is None:
                frame[key] = next(draws)
            else:
                mask = spec.mask if mask_key is None else arrays.to_tensor(frame[mask_key]).bool()
                size = torch.Size(self._layout.actions[key].shape)
                frame[key] = self._layout.copy_in(spec._draw_allowed(size, self._generator, mask))
        return frame


def _draws(
    spec: Any, shape: tuple[int, ...], steps: int, layout: Layout, generator: torch.Generator | None
) -> Iterator[Array]:
    length = max(1, min(steps, _BLOCK_STEPS, _BLOCK_VALUES // max(1, math.prod(shape))))
    while True:
        if spec.dtype is None:
            yield object_array(spec._draw(torch.Size(shape), generator))
        else:
            yield from layout.copy_in(spec._draw(torch.Size((length, *shape)), generator))


class PolicyActions:
    """Runs a policy's plan on copies of the values that it reads, or replays it where it can."""

    def __init__(
        self,
        policy: Callable[..., object],
        specs: SpecSet,
        layout: Layout,
        device: torch.device | None = None,
    ) -> None:
        self.with_gradients: Frame = {}
        """The latest outputs that need gradients, which a NumPy frame cannot hold."""
        self.runner = PolicyRunner(as_tensordict_policy(policy, layout))
        self._layout = layout
        self._device = device or layout.device
        self._is_on_cpu = self._device is None or self._device.type == "cpu"
        self._checked_plan: Plan | None = None
        self._one_hot = [key for key in layout.actions if type(specs.action[key]) is OneHot]
        self._given_as_index: list[Key] = []
        self.replay_after(math.inf)

    @property
    def is_replaying(self) -> bool:
        """Whether the latest step was replayed on NumPy arrays."""
        return self._latest is not None

    def replay_after(self, steps: float) -> None:
        """Take this many plain steps, and then replay. The two ways differ by rounding."""
        self._plain_steps = steps
        self._latest: Recorded | None = None
        self._frame_keys, self._writes_next = 0, False

    def __call__(self, frame: Frame) -> Frame:
        if self._latest is None or len(frame) != self._frame_keys:
            return self._act(frame)
        function, in_keys, out_keys = self._latest  # the short way, for a frame like the one before
        inputs = tuple(map(frame.__getitem__, in_keys))
        try:
            outputs = function(*inputs)
        except ValueError:
            if self._recording_for(dict(zip(in_keys, inputs, strict=True))) is self._latest:
                raise
            return self._act(frame)  # an input's shape or dtype has changed
        frame = frame.copy()
        frame.update(zip(out_keys, outputs))  # noqa: B905  (the keyword takes time)
        return nest_next(frame) if self._writes_next else frame

    def _act(self, frame: Frame) -> Frame:
        layout, runner, wanted = self._layout, self.runner, self.runner.plan.in_keys
        try:
            inputs = frame if wanted is None else {key: frame[key] for key in wanted}
        except KeyError:  # a group, or an input that may be absent
            inputs = {key: frame[key] for key in _keys_within(tuple(frame), tuple(wanted or ()))}
        self._plain_steps -= 1
        self._latest, self._frame_keys = None, len(frame)
        try:
            outputs = self._replayed(inputs) if self._plain_steps < 0 else None
            if outputs is None:
                outputs = self._computed(inputs)
        except Exception as error:
            missing = [key for key in wanted or () if not any(is_within(given, key) for given in frame)]
            if missing:
                error.add_note(f"The policy reads {missing}, but the env gives only {list(frame)}.")
            raise
        if self._checked_plan is not runner.plan:
            _check_shapes(outputs, layout)
            self._given_as_index = [key for key in self._one_hot if _is_index(key, outputs, layout)]
            self._checked_plan = runner.plan
        for key in self._given_as_index:
            outputs[key], self._latest = _one_hot_of(key, outputs[key], layout), None  # not the short way
        self._writes_next = "next" in nest_next(outputs)
        return {**frame, **outputs}

    def _recording_for(self, inputs: Frame) -> Recorded | None:
        return self.runner.recording_for(inputs, self._layout.batch_size, self._layout.tensordict_groups)

    def _replayed(self, inputs: Frame) -> Frame | None:
        layout = self._layout
        if torch.is_grad_enabled() or not self._is_on_cpu:
            return None
        if layout.uses_numpy:
            found = self._latest = self._recording_for(inputs)
            return (
                None
                if found is None
                else dict(zip(found.out_keys, found.function(*inputs.values()), strict=True))
            )
        if not all(
            isinstance(v, Tensor) and v.is_cpu and v.dtype is not torch.bfloat16 for v in inputs.values()
        ):
            return None
        given = {key: value.numpy(force=True) for key, value in inputs.items()}
        outputs = self.runner.replay(given, layout.batch_size, layout.tensordict_groups)
        return None if outputs is None else {key: torch.from_numpy(value) for key, value in outputs.items()}

    def _computed(self, inputs: Frame) -> Frame:
        layout = self._layout
        tensors = {key: arrays.to_tensor(value, self._device) for key, value in inputs.items()}
        written = self.runner.plan(tensors, layout.batch_size, layout.tensordict_groups)
        if not layout.uses_numpy:
            return {key: layout.copy_in(value) for key, value in written.items() if value is not None}
        if torch.is_grad_enabled():
            graphed = {k: v.clone() for k, v in written.items() if isinstance(v, Tensor) and v.requires_grad}
            self.with_gradients = {key: value for key, value in nest_next(graphed).items() if key != "next"}
        return _on_host(written)


@functools.lru_cache(64)
def _keys_within(keys: tuple[Key, ...], groups: tuple[Key, ...]) -> list[Key]:
    return [key for key in keys if any(is_within(key, group) for group in groups)]


def _check_shapes(outputs: Frame, layout: Layout) -> None:
    for key, value in outputs.items():
        if value.shape[: len(layout.batch_size)] != layout.batch_size:
            raise SpecError(
                f"The policy wrote {key!r} with the shape {tuple(value.shape)}. "
                f"Have it start with the env's batch size, {tuple(layout.batch_size)}."
            )


def _is_index(key: Key, outputs: Frame, layout: Layout) -> bool:
    """Tell, with a warning, whether the policy wrote the number of its choice for a one-hot action."""
    if key not in outputs or outputs[key].shape != layout.actions[key].shape[:-1]:
        return False
    if arrays.dtype_of(outputs[key]) not in (torch.int64, torch.int32):
        return False
    warnings.warn(
        f"The action {key!r} is one-hot, and the policy gives an index, which is stored as one-hot. "
        "To store indices, make the env with categorical_action_encoding=True.",
        stacklevel=2,
    )
    return True


def _one_hot_of(key: Key, index: Array, layout: Layout) -> Array:
    leaf = layout.actions[key]
    chosen = index[..., None] == arrays.like(np.arange(leaf.shape[-1]), index)
    if not arrays.all_true(chosen.any(-1)):
        raise SpecError(
            f"The action {key!r} has {leaf.shape[-1]} choices, and the policy chose {index.tolist()}."
        )
    return arrays.cast(chosen, leaf.dtype or torch.bool)


def _on_host(written: Values) -> Frame:
    """Return NumPy copies. What lies on a device comes over in one piece, since each copy waits for it."""
    away = {
        key: value.detach()
        for key, value in written.items()
        if isinstance(value, Tensor)
        and not value.is_cpu
        and value.dtype is not torch.bfloat16
        and value.numel()
    }
    arrived = {}
    if len(away) > 1 and len({value.device for value in away.values()}) == 1:
        parts = [value.contiguous().view(-1).view(torch.uint8) for value in away.values()]
        joined, start = torch.cat(parts).cpu().numpy(), 0
        for key, value in away.items():
            part, start = joined[start : start + value.nbytes].copy(), start + value.nbytes
            arrived[key] = part.view(arrays.numpy_dtype(value.dtype)).reshape(value.shape)
    return {
        key: arrived[key] if key in arrived else arrays.to_numpy(value)
        for key, value in written.items()
        if value is not None
    }


def as_tensordict_policy(policy: Any, layout: Layout) -> Any:
    """Return ``policy``, wrapped if it is a plain module from the observations to the actions."""
    if not callable(policy):
        raise TypeError(f"A policy is a module or a function of a TensorDict, not {policy!r}.")
    if not isinstance(policy, nn.Module) or hasattr(policy, "in_keys"):
        return policy
    has_forward = "forward" in vars(policy) or type(policy).forward is not nn.Module.forward
    names = list(get_signature(policy.forward if has_forward else policy.__call__).parameters)
    if (
        len(names) == 1
        and names[0] in ("input", "inputs", "x", "obs")
        and names[0] not in layout.observations
    ):
        names = ["observation"]
    if not names or any(name not in layout.observations for name in names):
        return policy
    return TensorDictModule(policy, in_keys=names, out_keys=list(layout.actions))
