"""The edits to specs that several transforms make."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from rollick._core import arrays
from rollick._core.errors import SpecError
from rollick._core.keys import Key, path_of
from rollick.data.specs import Bounded, Composite, TensorSpec, Unbounded
from rollick.envs._engine.spec_set import SPEC_NAMES, SpecSet

if TYPE_CHECKING:
    from rollick.envs.transforms.base import Transform

Change = Callable[[TensorSpec], TensorSpec]
OUTPUTS, INPUTS = ("observation", "reward"), ("action", "state")


def group_shape(specs: SpecSet, key: Key) -> torch.Size:
    """Return the batch size of the innermost existing group around ``key``."""
    path = path_of(key)
    for length in range(len(path) - 1, 0, -1):
        for holder in specs.holding(path[:length], SPEC_NAMES):
            return holder[path[:length]].shape
    return specs.batch_size


def put(specs: SpecSet, target: Composite, key: Key, spec: TensorSpec) -> None:
    """Set a leaf of one of ``specs``, in groups shaped as the others have them."""
    path = path_of(key)
    for length in range(1, len(path)):
        if path[:length] not in target:
            target[path[:length]] = Composite(
                shape=group_shape(specs, path[: length + 1]), device=target.device
            )
    target[key] = spec


def carry(specs: SpecSet, key: Key, spec: TensorSpec) -> None:
    """Add a value that each step both reads and writes."""
    put(specs, specs.observation, key, spec)
    if key not in specs.action:
        put(specs, specs.state, key, spec)


def refuse_to_replace(transform: Transform, specs: SpecSet, key: Key, argument: str) -> None:
    """Raise if ``key`` is an observation of the env's own. One that steps read back is an earlier transform's."""
    if key in specs.observation and key not in specs.state:
        raise SpecError(
            f"The env has an observation {key!r} of its own, which {type(transform).__name__} would replace. "
            f"Give it another name with {argument}=, or put a RenameTransform first."
        )


def filler(transform: Transform, value: Any, dtype: torch.dtype) -> Tensor:
    """Return a value that the user gave for filling in, or raise if ``dtype`` is too narrow for it."""
    if dtype.is_floating_point:
        return torch.as_tensor(value, dtype=dtype)
    exact = arrays.cast_exactly(value if isinstance(value, Tensor) else np.asarray(value), dtype)
    if exact is None:
        raise ValueError(
            f"{type(transform).__name__} cannot put {value!r} in {dtype}. Give a value that fits."
        )
    return torch.as_tensor(exact)


def map_outputs(transform: Transform, specs: SpecSet, change: Change, keeps_values: bool = False) -> None:
    """Give each of ``out_keys`` the changed spec of its input."""
    for in_key, out_key in zip(transform.in_keys, transform.out_keys, strict=True):
        if out_key in specs.state and out_key not in transform.out_keys_inv and not keeps_values:
            raise SpecError(
                f"Each step reads {out_key!r} back, so {type(transform).__name__} would change the env's own course. "
                "Give it other out_keys, or undo it with in_keys_inv."
            )
        for holder in specs.holding(in_key, OUTPUTS):
            put(specs, holder, out_key, change(leaf_of(transform, holder, in_key)))


def map_inputs(transform: Transform, specs: SpecSet, change: Change) -> None:
    """Have the env take each of ``out_keys_inv`` in place of what the inverse makes of it."""
    for inner, outer in zip(transform.in_keys_inv, transform.out_keys_inv, strict=True):
        holders = specs.holding(inner, INPUTS)
        if not holders:
            inputs = specs.action.keys(include_nested=True, leaves_only=True) + specs.state.keys(
                include_nested=True, leaves_only=True
            )
            raise KeyError(f"{type(transform).__name__} inverts {inner!r}, but the env takes only {inputs}.")
        spec = change(leaf_of(transform, holders[0], inner))
        del holders[0][inner]
        put(specs, holders[0], outer, spec)


def leaf_of(transform: Transform, holder: Composite, key: Key) -> TensorSpec:
    """Return the spec of the one tensor at ``key``."""
    spec = holder[key]
    if isinstance(spec, Composite) or spec.dtype is None:
        raise SpecError(
            f"{type(transform).__name__} works on tensors, and {key!r} is {spec!r}. Name a tensor."
        )
    return spec


def image_of(spec: TensorSpec, function: Callable[[Tensor], Tensor]) -> TensorSpec:
    """Return the spec of ``function``'s results, where each rises or falls with its input."""
    if not isinstance(spec, Bounded):
        example = function(spec.zero())
        return Unbounded(example.shape, spec.device, example.dtype)
    ends = function(spec.low), function(spec.high)
    return Bounded(torch.minimum(*ends), torch.maximum(*ends), ends[0].shape, spec.device, ends[0].dtype)
