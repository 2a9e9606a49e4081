"""What recording one call yields."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rollick._capture.trees import Fixed, Given, Outline
from rollick._capture.views import Buffer, Kind, View
from rollick._core.compat.dispatch import Operator, generator_identity, schema_of


class Operation(NamedTuple):
    """One aten operation, with views in place of tensors. An output that is no new tensor is None."""

    operator: Operator
    arguments: dict[str, Any]
    outputs: list[View | None]
    with_grad: bool

    @property
    def name(self) -> str:
        return schema_of(self.operator).name


def flat_outputs(result: Any) -> list[Any]:
    """Return an operator's result as one list."""
    if isinstance(result, list | tuple):
        return [output for item in result for output in flat_outputs(item)]
    return [result]


class Check(NamedTuple):
    """Raise ``error(message)`` unless ``flag`` is true."""

    flag: View
    error: type[Exception]
    message: str
    name: str = "check"


Gradients = list[tuple[Fixed, View | None]]
"""Parameters, each with what its ``grad`` has been set to."""


class PythonCall(NamedTuple):
    """A method, such as an optimiser's ``step``, that each replay calls with these gradients in place."""

    method: Callable[[], object]
    name: str
    gradients: Gradients


@dataclass
class Recording:
    buffers: list[Buffer] = field(default_factory=list)
    operations: list[Operation | Check | PythonCall] = field(default_factory=list)
    inputs: list[View | None] = field(default_factory=list)
    """For each leaf of the arguments, its view. None for a number that the function was given as it is."""
    argument_views: list[View] = field(default_factory=list)
    """Each buffer that is an argument, or a gradient that the call found, as a whole."""
    pinned: set[int] = field(default_factory=set)
    """The leaves that are numbers whose value Python has seen."""
    live: list[tuple[Callable[[], Sequence[float]], View]] = field(default_factory=list)
    guarded: list[tuple[dict[Any, Any], tuple[Any, ...]]] = field(default_factory=list)
    owners: list[object] = field(default_factory=list)
    """The objects whose methods it calls in Python. Nothing about them is frozen."""
    outline: Outline = None
    """Of the pair of the result, and the changes to the arguments' containers by their position."""
    outputs: list[View | Given | float] = field(default_factory=list)
    outside: list[Tensor] = field(default_factory=list)
    written: list[Tensor] = field(default_factory=list)
    """Those outside tensors whose storage it writes to."""
    written_buffers: set[int] = field(default_factory=set)
    gradients_before: list[tuple[Tensor, Tensor | None, int | None]] = field(default_factory=list)
    """Each parameter whose ``grad`` mattered as the call found it, that gradient, and its buffer if it was used."""
    gradients_after: Gradients = field(default_factory=list)
    gradient_tensors: dict[View, Tensor] = field(default_factory=dict)
    """The tensors that serve as ``grad``. Every replay writes to the same ones."""
    left_tensors: bool = False
    """Whether the function stored a tensor that it made, as when it sets up a cache."""

    def difference(self, other: "Recording") -> str | None:
        """Describe the first thing that ``other`` does otherwise, if there is one."""
        for own, theirs in zip(self.operations, other.operations, strict=False):
            if own != theirs and _text(own) != _text(theirs):  # a NaN is unequal to itself
                return f"it ran {_describe(own)} at first, and now runs {_describe(theirs)}"
        if len(self.operations) != len(other.operations) or len(self.buffers) != len(other.buffers):
            return f"it ran {len(self.operations)} operations at first, and now runs {len(other.operations)}"
        if self.outline != other.outline or repr(self.outputs) != repr(other.outputs):
            return "it returns something else"
        if self.gradients_after != other.gradients_after:
            return "it leaves other gradients"
        if not all(map(_same_memory, self.buffers, other.buffers)):
            return "it uses another tensor, or makes one from other numbers"
        return None


def _same_memory(own: Buffer, theirs: Buffer) -> bool:
    if own.storage is None or theirs.storage is None or Kind.NUMBERS in (own.kind, theirs.kind):
        return own.kind is theirs.kind
    if own.storage.data_ptr() == theirs.storage.data_ptr():
        return True
    # A NumPy array that the function makes anew each time is as good as a constant, if it is equal.
    is_constant = own.kind is Kind.CONSTANT or not own.storage.resizable()
    contents = [
        torch.empty(0, dtype=torch.uint8, device=each.device).set_(each)
        for each in (own.storage, theirs.storage)
    ]
    return is_constant and torch.equal(*contents)


def _text(operation: Operation | Check | PythonCall) -> str:
    if not isinstance(operation, Operation):
        return repr(operation)
    values = [
        generator_identity(x) if isinstance(x, torch.Generator) else x for x in operation.arguments.values()
    ]
    return repr((operation.operator, values, operation.outputs))


def _describe(operation: Operation | Check | PythonCall) -> str:
    if not isinstance(operation, Operation):
        return operation.name
    values = [f"tensor{list(x.shape)}" if type(x) is View else repr(x) for x in operation.arguments.values()]
    return f"{operation.operator}({', '.join(values)[:200]})"
