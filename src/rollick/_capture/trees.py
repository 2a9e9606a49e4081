"""Arguments and results as a flat list of leaves, and a hashable outline of the containers around them."""

import enum
import numbers
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict, is_tensor_collection
from torch import Tensor

from rollick._core.batch import Batch
from rollick._core.compat.tensordict import entries, header, wrap

Outline = Any
"""``Tensor``, ``float`` or ``int`` for a leaf, a `Fixed`, or ``(class, header, keys, children)``."""

_VALUES = (type(None), bool, np.bool_, str, bytes, enum.Enum, torch.dtype, torch.device, range)


@dataclass(frozen=True, slots=True)
class Fixed:
    """Anything that is neither a leaf nor a container. Plain data is told apart by value, the rest by identity."""

    value: Any

    def __hash__(self) -> int:
        return hash(self.value) if self.is_plain_data else id(self.value)

    def __eq__(self, other: object) -> bool:
        if type(other) is not Fixed or type(self.value) is not type(other.value):
            return False
        return self.value is other.value or (self.is_plain_data and self.value == other.value)

    @property
    def is_plain_data(self) -> bool:
        return isinstance(self.value, _VALUES)


@dataclass(frozen=True, slots=True)
class Opaque:
    """Data that a recording cannot follow, such as a NumPy array."""

    name: str


class Given(NamedTuple):
    """In a result, one of the call's own leaves or containers, which is handed back as it is."""

    is_container: bool
    position: int


class Call:
    """A call's arguments, taken apart."""

    __slots__ = ("containers", "leaves", "outline")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.leaves: list[Any] = []
        self.containers: list[Any] = []
        self.outline = flatten((args, kwargs), self.leaves, self.containers)

    def given(self, given: Given) -> Any:
        return (self.containers if given.is_container else self.leaves)[given.position]


def table_of(container: Any) -> Any:
    """Return the mapping or the list that holds a mutable container's entries."""
    if type(container) is TensorDict:
        return entries(container)
    return container.values if type(container) is Batch else container


def flatten(value: Any, leaves: list[Any], containers: list[Any], whole: Container[int] = ()) -> Outline:
    """Return ``value``'s outline. Add its tensors and numbers to ``leaves``, and what is mutable to ``containers``.

    An object whose id is in ``whole`` is a leaf too.
    """
    kind = type(value)
    head: Any
    if whole and id(value) in whole:
        leaves.append(value)
        return Tensor
    if kind is tuple or kind is list:
        head, keys, children = None, None, value
    elif kind is dict:
        head, keys, children = None, tuple(value), value.values()
    elif kind is Batch:
        head = value.size, tuple(value.groups.items()), value.time_dim
        keys, children = tuple(value.values), value.values.values()
    elif kind is TensorDict:
        table = entries(value)
        head, keys, children = header(value), tuple(table), table.values()
    elif isinstance(value, Tensor):
        leaves.append(value)
        return Tensor
    elif isinstance(value, numbers.Real) and not isinstance(value, _VALUES):
        leaves.append(value)
        return int if isinstance(value, numbers.Integral) else float
    elif isinstance(value, tuple):
        head, keys, children = None, None, value
    elif isinstance(value, np.ndarray | dict | list) or is_tensor_collection(kind):
        return Opaque(kind.__name__)
    else:
        return Fixed(value)
    outlines = []
    for child in children:
        if type(child) is Tensor:
            leaves.append(child)
            outlines.append(Tensor)
        else:
            outlines.append(flatten(child, leaves, containers, whole))
    if keys is not None or kind is list:
        containers.append(value)
    return kind, head, keys, tuple(outlines)


def build(outline: Outline, leaves: Iterator[Any]) -> Any:
    """Undo `flatten`."""
    if type(outline) is not tuple:
        return outline.value if type(outline) is Fixed else next(leaves)
    kind, head, keys, outlines = outline
    children = [next(leaves) if child is Tensor else build(child, leaves) for child in outlines]
    if keys is None:
        return kind(*children) if hasattr(kind, "_fields") else kind(children)
    table = dict(zip(keys, children, strict=True))
    if kind is dict:
        return table
    if kind is Batch:
        return Batch(table, head[0], dict(head[1]), head[2])
    size, device, names, is_locked = head
    made = wrap(table, size, device, names and list(names))
    return made.lock_() if is_locked else made


def parts(outline: Outline) -> Iterator[Outline]:
    """Yield all that is not a container."""
    if type(outline) is tuple:
        for child in outline[3]:
            yield from parts(child)
    else:
        yield outline


def with_headers(outline: Outline, change: Callable[[type, Any], Any]) -> Outline:
    if type(outline) is not tuple:
        return outline
    kind, head, keys, children = outline
    return kind, head and change(kind, head), keys, tuple([with_headers(each, change) for each in children])


def unstacked(outline: Outline) -> Outline:
    """Return the outline of one item along the first dimension."""

    def change(kind: type, head: Any) -> Any:
        if kind is Batch:
            size = head[0][1:]
            return size, head[1], head[2] - 1 if head[2] > 0 else len(size) - 1
        return head[0][1:], head[1], head[2] and head[2][1:], head[3]

    return with_headers(outline, change)


def stacked(outline: Outline, count: int) -> Outline:
    """Return the outline of ``count`` like values, stacked along a new first dimension."""

    def change(kind: type, head: Any) -> Any:
        if kind is Batch:
            return (count, *head[0]), head[1], head[2] + 1
        return torch.Size((count, *head[0])), head[1], head[2] and (None, *head[2]), False

    return with_headers(outline, change)


def changes_to(container: Any, before: Any) -> Any:
    """Return what was done to a container whose table was ``before``, for `apply_changes`, or None."""
    table = table_of(container)
    if type(container) is list:
        return None if list(map(id, table)) == list(map(id, before)) else list(table)
    written = {key: value for key, value in table.items() if key not in before or before[key] is not value}
    removed = {key: None for key in before if key not in table}
    return (written, removed) if written or removed else None


def apply_changes(container: Any, changes: Any) -> None:
    if type(container) is list:
        container[:] = changes
        return
    written, removed = changes
    table = container if type(container) is TensorDict else table_of(container)
    for key in removed:
        del table[key]
    for key, value in written.items():
        table[key] = value
