"""The state of a user's env or transform as plain data, for an exact resume without pickle."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from rollick._core.layout import Frame, Layout
from rollick._core.saving.generators import Generator, load_generator, save_generator
from rollick.data.specs import TensorSpec
from rollick.envs._engine.stepper import overrides

_SCALARS = (type(None), bool, int, float, str, bytes, torch.Size, torch.dtype)
_MODULE_ATTRIBUTES = {*vars(nn.Module()), "_engine"}


class _NotPlain(Exception):
    """A value whose state cannot be read."""


def save_attributes(module: nn.Module) -> dict[str, Any]:
    """Return the attributes of ``module`` that are numbers, arrays, generators or containers of those.

    ``exact`` is false if it has any other, such as a simulator, and no ``state_dict`` of its own.
    """
    if overrides(module, nn.Module, "state_dict") or overrides(module, nn.Module, "get_extra_state"):
        return {"state_dict": copied(module.state_dict()), "attributes": {}, "exact": True}
    attributes, exact = {}, True
    for name, value in vars(module).items():
        if name not in _MODULE_ATTRIBUTES and not isinstance(value, (TensorSpec, torch.device)):
            try:
                attributes[name] = _saved(value)
            except _NotPlain:
                exact = False
    return {"state_dict": copied(module.state_dict()), "attributes": attributes, "exact": exact}


def load_attributes(module: nn.Module, state: Mapping[str, Any]) -> bool:
    """Undo `save_attributes`, and tell whether that was exact."""
    module.load_state_dict(copied(state["state_dict"]))
    for name, saved in state["attributes"].items():
        setattr(module, name, _loaded(saved, getattr(module, name, None)))
    return state["exact"]


def are_equal(ours: Any, theirs: Any) -> bool:
    """Tell whether two dicts of arrays, numbers and more such dicts hold the same. A NaN equals a NaN."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return ours.keys() == theirs.keys() and all(
            are_equal(value, theirs[key]) for key, value in ours.items()
        )
    return np.array_equal(ours, theirs, equal_nan=np.asarray(ours).dtype.kind == "f")


def loaded_frame(saved: Frame, layout: Layout) -> Frame:
    """Return a saved frame in ``layout``'s kind of array."""
    return {key: layout.copy_in(value) for key, value in saved.items()}


def copied(tree: Any) -> Any:
    """Return ``tree`` with a copy of each array, so that later steps leave it as it is."""
    if isinstance(tree, (Tensor, TensorDictBase)):
        return tree.detach().clone()
    if isinstance(tree, np.ndarray):
        return tree.copy()
    if isinstance(tree, dict):
        return {key: copied(value) for key, value in tree.items()}
    return type(tree)(map(copied, tree)) if type(tree) in (list, tuple) else tree


def _saved(value: Any) -> tuple[str, Any]:
    if isinstance(value, Generator):
        return save_generator(value)
    if type(value) in (list, tuple):
        return type(value).__name__, [_saved(item) for item in value]
    if type(value) is dict and all(isinstance(key, (str, int, tuple)) for key in value):
        return "dict", {key: _saved(item) for key, item in value.items()}
    is_array = isinstance(value, np.ndarray) and not value.dtype.hasobject
    if (
        is_array
        or type(value) in _SCALARS
        or isinstance(value, (np.number, np.bool_, Tensor, TensorDictBase))
    ):
        return "value", copied(value)
    raise _NotPlain


def _loaded(saved: tuple[str, Any], present: Any) -> Any:
    kind, state = saved
    if kind == "dict":
        return {key: _loaded(item, None) for key, item in state.items()}
    if kind in ("list", "tuple"):
        return {"list": list, "tuple": tuple}[kind](_loaded(item, None) for item in state)
    if kind != "value":
        return load_generator(kind, state, present)
    value = copied(state)
    return value.to(present.device) if isinstance(present, Tensor) and isinstance(value, Tensor) else value
