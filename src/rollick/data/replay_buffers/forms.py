"""Any item or batch as flat leaves plus a form, which says how to nest them again.

A form is plain data, so that it can be saved: ``("tensor",)``, ``("array",)``, ``("object",)``,
``("dict", {key: form})``, ``("list", [form])``, ``("tuple", [form])`` or
``("tensordict", item shape, groups, names)``. Named tuples and tensorclasses add their class.
A leaf's key is its path through the containers, so it may hold a list's positions.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase, is_tensor_collection
from torch import Tensor

from rollick._core.compat.tensordict import Values, assemble, boxed, flatten, group_shapes
from rollick._core.keys import Key, path_of

Form = tuple[Any, ...]

_DEEPEST_KEY = 100


def split(data: Any, dims: int) -> tuple[Form, Values]:
    """Take ``data`` apart, without copying. Its first ``dims`` dimensions count items."""
    leaves: Values = {}
    return _split(data, dims, (), leaves), leaves


def _split(data: Any, dims: int, path: tuple[Any, ...], leaves: Values) -> Form:
    if isinstance(data, Tensor):
        leaves[_key(path)] = data
        return ("tensor",)
    if isinstance(data, TensorDictBase):
        size = data.batch_size
        if len(size) < dims:
            raise ValueError(
                f"Expected a TensorDict with at least {dims} batch dimension(s), and its batch_size is "
                f"{list(size)}. Give it a batch_size, or write a single item with add()."
            )
        values = flatten(data)
        leaves.update({(*path, *path_of(key)): value for key, value in values.items()} if path else values)
        names = data.names[dims:] if len(size) > dims else []
        return ("tensordict", tuple(size[dims:]), group_shapes(data), names if any(names) else None)
    if _is_numeric_array(data):
        leaves[_key(path)] = torch.from_numpy(np.array(data, data.dtype.newbyteorder("="), order="C"))
        return ("array",)
    if is_tensor_collection(data):
        return ("tensorclass", _split(data.to_tensordict(retain_none=False), dims, path, leaves), type(data))
    if isinstance(data, dict) and _holds_arrays(data):
        return ("dict", {key: _split(part, dims, (*path, key), leaves) for key, part in data.items()})
    if isinstance(data, (list, tuple)) and _holds_arrays(data):
        parts = [_split(part, dims, (*path, place), leaves) for place, part in enumerate(data)]
        if hasattr(data, "_fields"):
            return ("namedtuple", parts, type(data))
        return ("list" if isinstance(data, list) else "tuple", parts)
    if dims and isinstance(data, (list, np.ndarray)):
        leaves[_key(path)] = np.fromiter(data, object) if isinstance(data, list) else data.astype(object)
    else:
        leaves[_key(path)] = boxed(data)
    return ("object",)


def build(
    form: Form,
    leaves: Values,
    batch_size: tuple[int, ...],
    device: torch.device | None,
    path: tuple[Any, ...] = (),
) -> Any:
    """Nest ``leaves``, whose first dimensions are ``batch_size``: the inverse of `split`."""
    kind = form[0]
    if kind == "tensordict":
        _, item_shape, groups, names = form
        if path:
            inside = [key for key in leaves if isinstance(key, tuple) and key[: len(path)] == path]
            leaves = {_key(key[len(path) :]): leaves[key] for key in inside}
        names = names and [None] * len(batch_size) + names
        return assemble(leaves, batch_size + item_shape, device, groups, names)
    if kind == "tensor":
        return leaves[_key(path)]
    if kind == "array":
        return leaves[_key(path)].numpy(force=True)
    if kind == "object":
        return leaves[_key(path)].tolist()
    if kind == "tensorclass":
        return form[2].from_tensordict(build(form[1], leaves, batch_size, device, path))
    if kind == "dict":
        return {key: build(part, leaves, batch_size, device, (*path, key)) for key, part in form[1].items()}
    parts = [build(part, leaves, batch_size, device, (*path, place)) for place, part in enumerate(form[1])]
    return parts if kind == "list" else tuple(parts) if kind == "tuple" else form[2](*parts)


def check(form: Form, leaves: Values, batch_size: tuple[int, ...], path: tuple[Any, ...] = ()) -> None:
    """Raise unless ``form``, which comes from a file, describes ``leaves``."""
    kind = form[0]
    if kind == "tensordict":
        _, item_shape, groups, names = form
        if not isinstance(groups, Mapping) or any(type(size) is not int for size in item_shape):
            raise ValueError(f"{item_shape!r} and {groups!r} are no batch sizes")
        if names is not None and (type(names) is not list or len(names) != len(item_shape)):
            raise ValueError(f"{names!r} do not name the dimensions {item_shape}")
        keys = [key if isinstance(key, tuple) else (key,) for key in leaves]
        inside = {key[len(path) :]: leaves[_key(key)] for key in keys if key[: len(path)] == path}
        for key, leaf in inside.items():
            if len(key) > _DEEPEST_KEY:
                raise ValueError(f"a key is nested {len(key)} deep, and the limit is {_DEEPEST_KEY}")
            above = [key[:depth] for depth in range(len(path_of(key)))]
            for extra in ((), *(groups[group] for group in above if group in groups)):
                size = batch_size + item_shape + extra
                if (
                    not key
                    or tuple(leaf.shape[: len(size)]) != size
                    or any(group in inside for group in above)
                ):
                    raise ValueError(f"{describe(key)} does not fit the batch size {list(size)}")
    elif kind in ("tensor", "array", "object"):
        if not isinstance(leaves[_key(path)], np.ndarray if kind == "object" else Tensor):
            raise ValueError(f"{describe(_key(path))} is no {kind}")
    elif kind == "tensorclass":
        check(form[1], leaves, batch_size, path)
    elif kind in ("dict", "list", "tuple", "namedtuple"):
        for name, part in form[1].items() if kind == "dict" else enumerate(form[1]):
            check(part, leaves, batch_size, (*path, name))
    else:
        raise ValueError(f"{kind!r} is no kind of item")


def item_dims(form: Form) -> int:
    """Return how many batch dimensions one item has, such as time where items are whole trajectories."""
    return len(form[1]) if form[0] == "tensordict" else 0


def leading_shape(leaves: Values, dims: int) -> tuple[int, ...]:
    """Return the first ``dims`` sizes, which all ``leaves`` must share."""
    shapes = {tuple(leaf.shape)[:dims] for leaf in leaves.values()}
    if len(shapes) == 1 and len(shape := shapes.pop()) == dims:
        return shape
    found = ", ".join(f"{describe(key)} has shape {list(leaf.shape)}" for key, leaf in leaves.items())
    raise ValueError(
        f"The first {dims} dimension(s) of every entry must count the same items, but "
        f"{found or 'there are none'}. extend() takes a batch or a list of items, and add() one item."
    )


def describe(key: Key) -> str:
    """Name a leaf in a message."""
    return "the data" if key == () else f"key {key!r}"


def mapped(data: Any, function: Callable[[Any], Any]) -> Any:
    """Return new dicts, lists and tuples like those of ``data``, with ``function`` of everything else."""
    if type(data) is dict:
        return {key: mapped(part, function) for key, part in data.items()}
    if type(data) in (list, tuple):
        return type(data)([mapped(part, function) for part in data])
    if isinstance(data, tuple) and hasattr(data, "_fields"):
        return type(data)(*[mapped(part, function) for part in data])
    return function(data)


def holds_tensors(value: Any) -> bool:
    """Tell whether ``value`` is a tensor, a TensorDict or a tensorclass."""
    return isinstance(value, Tensor) or is_tensor_collection(value)


def copied(leaf: Any) -> Any:
    """Copy tensors, arrays and built-in containers, at any depth. Other objects are shared."""
    if holds_tensors(leaf):
        return leaf.detach().clone()
    if isinstance(leaf, np.ndarray) and leaf.dtype == object:
        objects = (mapped(part, copied) for part in leaf.flat)
        return np.fromiter(objects, object, leaf.size).reshape(leaf.shape)
    return leaf.copy() if isinstance(leaf, (np.ndarray, set, bytearray)) else leaf


def _key(path: tuple[Any, ...]) -> Key:
    return path[0] if len(path) == 1 and isinstance(path[0], str) else path


def _is_numeric_array(data: Any) -> bool:
    return isinstance(data, np.ndarray) and data.dtype.kind in "biufc"


def _holds_arrays(data: Any) -> bool:
    if isinstance(data, (dict, list, tuple)):
        return any(map(_holds_arrays, data.values() if isinstance(data, dict) else data))
    return holds_tensors(data) or _is_numeric_array(data)
