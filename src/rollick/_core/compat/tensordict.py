"""TensorDicts to flat dicts and back. Every use of tensordict's private names is in this file."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict, TensorDictBase, is_tensor_collection
from tensordict.utils import is_non_tensor
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from rollick._core.keys import Key, Path, join

Values = dict[Key, Any]
"""A TensorDict's leaves by key: tensors, and NumPy object arrays for Python objects."""

GroupShapes = Mapping[Path, tuple[int, ...]]
"""The batch dimensions that nested groups have beyond the root's, such as ``{("agents",): (3,)}``."""

NO_GROUPS: GroupShapes = {}

# Skip TensorDict's constructors: their checks cost more than a CartPole step.
_Entries = type(TensorDict()._tensordict)
_NON_TENSOR_FIELDS = NonTensorData(None)._non_tensordict


def entries(tensordict: TensorDictBase) -> Mapping[str, Any]:
    """Return the top level of ``tensordict``, for reading only."""
    if type(tensordict) is TensorDict and not is_dynamo_compiling():
        return tensordict._tensordict
    return dict(tensordict.items())


def wrap(
    entries: dict[str, Any],
    batch_size: torch.Size,
    device: torch.device | None = None,
    names: list[str | None] | None = None,
) -> TensorDict:
    """Make a TensorDict of one level, unchecked: ``entries`` must fit ``batch_size`` and ``device``."""
    if is_dynamo_compiling():
        return TensorDict._new_unsafe(entries, batch_size, device, names, nested=False)
    made = object.__new__(TensorDict)
    made.__dict__ = {
        "_tensordict": _Entries(entries),
        "_batch_size": batch_size,
        "_device": device,
        "_td_dim_names": names,
    }
    return made


def header(tensordict: TensorDict) -> tuple[torch.Size, torch.device | None, tuple[Any, ...] | None, bool]:
    """Return the batch size, the device, the dimensions' names if any, and whether it is locked."""
    names = tensordict._td_dim_names
    return tensordict._batch_size, tensordict._device, names and tuple(names), bool(tensordict._is_locked)


def flatten(tensordict: TensorDictBase, path: Path = ()) -> Values:
    """Return the leaves of ``tensordict``. Tensors are not copied."""
    values: Values = {}
    for name, value in entries(tensordict).items():
        key = (*path, name) if path else name
        if isinstance(value, Tensor):
            values[key] = value
        elif is_non_tensor(value):
            values[key] = object_array(value)
        else:
            values.update(flatten(value, (*path, name)))
    return values


def group_shapes(tensordict: TensorDictBase) -> dict[Path, tuple[int, ...]]:
    """Return what `assemble` needs to give the groups of ``tensordict`` their batch sizes again."""
    shapes: dict[Path, tuple[int, ...]] = {}
    for name, group in entries(tensordict).items():
        if isinstance(group, Tensor) or not is_tensor_collection(group) or is_non_tensor(group):
            continue
        extra = tuple(group.batch_size[tensordict.batch_dims :])
        if extra:
            shapes[(name,)] = extra
        shapes.update({(name, *path): extra + shape for path, shape in group_shapes(group).items()})
    return shapes


def assemble(
    values: Mapping[Key, Any],
    batch_size: Sequence[int],
    device: torch.device | None = None,
    groups: GroupShapes = NO_GROUPS,
    names: list[str | None] | None = None,
) -> TensorDict:
    """Nest ``values`` into a TensorDict, unchecked and without copying: the inverse of `flatten`."""
    tree: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(key, str):
            tree[key] = value
            continue
        node = tree
        for name in key[:-1]:
            node = node.setdefault(name, {})
        node[key[-1]] = value
    size = batch_size if type(batch_size) is torch.Size else torch.Size(batch_size)
    return _built(tree, (), size, size, device, groups, names)


# Not a closure, since one that calls itself is a cycle, which every call would leave to the garbage collector.
def _built(
    node: dict[str, Any],
    path: Path,
    size: torch.Size,
    root_size: torch.Size,
    device: torch.device | None,
    groups: GroupShapes,
    names: list[str | None] | None,
) -> TensorDict:
    for name, value in node.items():
        if type(value) is dict:
            below = (*path, name)
            own = root_size + groups[below] if below in groups else size
            node[name] = _built(value, below, own, root_size, device, groups, names)
        elif type(value) is np.ndarray:
            node[name] = non_tensor(value, device)
    return wrap(node, size, device, names and names + [None] * (len(size) - len(names)))


def write(tensordict: TensorDictBase, values: Mapping[Key, Any], groups: GroupShapes = NO_GROUPS) -> None:
    """Set ``values`` in ``tensordict``, replacing entries rather than writing into their memory."""
    tensordict.update(assemble(values, tensordict.batch_size, groups=groups))


def under(group: Key, values: Mapping[Key, Any]) -> Values:
    """Return ``values`` with each key moved below ``group``."""
    return {join(group, key): value for key, value in values.items()}


def boxed(value: Any) -> np.ndarray:
    """Return any Python object, lists included, as an object array with no dimensions."""
    box = np.empty((), object)
    box[()] = value
    return box


def object_array(data: NonTensorData | NonTensorStack) -> np.ndarray:
    """Return the objects in ``data`` as an array of its batch size."""
    if isinstance(data, NonTensorStack):
        return np.stack([object_array(part) for part in data.tensordicts], data.stack_dim)
    box, size = boxed(data._non_tensordict["data"]), data._tensordict._batch_size
    return np.broadcast_to(box, size).copy() if size else box


def non_tensor(objects: np.ndarray, device: torch.device | None = None) -> NonTensorData | NonTensorStack:
    """Return an object array in the form that a TensorDict holds."""
    if objects.ndim == 0 or objects.size == 0:
        return one_object(objects.item() if objects.size else None, torch.Size(objects.shape), device)
    if objects.ndim == 1:
        return NonTensorStack(*[one_object(item, torch.Size(), device) for item in objects])
    return NonTensorStack(*[non_tensor(row, device) for row in objects])


def one_object(value: Any, batch_size: torch.Size, device: torch.device | None = None) -> NonTensorData:
    """Return ``value`` as the one object of a whole batch."""
    made = object.__new__(NonTensorData)
    fields = {**_NON_TENSOR_FIELDS, "data": value}
    vars(made).update(_tensordict=wrap({}, batch_size, device), _non_tensordict=fields, _is_initialized=True)
    return made


def calls_plainly(module: Any) -> bool:
    """Tell whether a ``TensorDictModule`` just passes its inputs in order, and writes in place."""
    special = module._kwargs or module._get_kwargs or module.method or module.method_kwargs or module.strict
    return not special and module.inplace is True


def samples_plainly(module: Any) -> bool:
    """Tell whether a ``ProbabilisticTensorDictModule`` draws one sample, from torch's global generator."""
    return module._generator is None and module._generator_key is None and module.num_samples is None


def choose_from(module: Any, distribution: Any, interaction: Any) -> Tensor:
    """Return the mode, mean or other value that a ``ProbabilisticTensorDictModule`` would choose."""
    return module._dist_sample(distribution, interaction)


def put(tensordict: TensorDictBase, key: Key, value: Tensor) -> None:
    """Set one entry, unchecked where that is faster: ``value`` must fit the batch size and device."""
    if type(tensordict) is TensorDict and isinstance(key, str) and not tensordict._is_locked:
        tensordict._tensordict[key] = value
    else:
        tensordict.set(key, value)


def wrap_like(entries: dict[str, Any], model: TensorDictBase) -> TensorDict:
    """Make a TensorDict of one level, unchecked, with the batch size, device and names of ``model``."""
    if type(model) is TensorDict and not is_dynamo_compiling():
        return wrap(entries, model._batch_size, model._device, model._td_dim_names)
    return wrap(entries, model.batch_size, model.device, model.names if any(model.names) else None)
