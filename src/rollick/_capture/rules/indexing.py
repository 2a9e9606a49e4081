"""Rules for gathering and scattering. The kernel checks every index, each time."""

from collections.abc import Sequence

import torch

from rollick._capture.rules.table import Arguments, Rules
from rollick._capture.steps import Builder, Error, Unsupported
from rollick._capture.views import View

RULES = Rules()


def _out_of_range(kind: type[Exception], op: Arguments, table: View) -> Error:
    return kind, f"An index given to {op.name} is out of bounds for a tensor of shape {list(table.shape)}."


def _along(
    tape: Builder,
    op: Arguments,
    direction: str,
    values: View,
    table: View,
    index: View,
    kind: type[Exception],
) -> None:
    """Index one dimension of ``table``, by an ``index`` with as many dimensions."""
    if not table.shape or not len(index.shape) == len(values.shape) == len(table.shape):
        raise Unsupported
    dim = (op.dim or 0) % len(table.shape)
    at_zero = table.laid_out(
        values.shape, [stride * (each != dim) for each, stride in enumerate(table.strides)]
    )
    picks = [(index, table.shape[dim], table.strides[dim])]
    tape.indexed(
        direction, values, at_zero, picks, whole=table, from_end=False, error=_out_of_range(kind, op, table)
    )


def _spread(index: View, dim: int, rank: int) -> View:
    """Lay a list of indices along ``dim``."""
    if rank == 0 or len(index.shape) != 1:
        raise Unsupported
    return index.unsqueeze(*[each for each in range(rank) if each != dim % rank])


def _start_from(tape: Builder, original: View, out: View) -> None:
    if original != out:
        tape.copy(original, out)


@RULES.of("gather")
def gather(tape: Builder, op: Arguments, out: View) -> None:
    _along(tape, op, "gather", out, op.self, op.index, RuntimeError)


@RULES.of("index_select")
def index_select(tape: Builder, op: Arguments, out: View) -> None:
    _along(tape, op, "gather", out, op.self, _spread(op.index, op.dim, len(out.shape)), IndexError)


@RULES.of("scatter", "scatter_add")
def scatter(tape: Builder, op: Arguments, out: View) -> None:
    source = op.src or tape.constant(op.value, out.dtype).expand(op.index.shape)
    if op.reduce is not None or len(source.shape) != len(op.index.shape):
        raise Unsupported
    _start_from(tape, op.self, out)
    values = source.laid_out(op.index.shape, source.strides)
    _along(tape, op, "scatter" if op.name == "scatter" else "add", values, out, op.index, RuntimeError)


@RULES.of("index_add", "index_copy")
def index_add(tape: Builder, op: Arguments, out: View) -> None:
    if op.alpha not in (1, None):
        raise Unsupported
    _start_from(tape, op.self, out)
    index = _spread(op.index, op.dim, len(out.shape))
    _along(tape, op, "add" if op.name == "index_add" else "scatter", op.source, out, index, IndexError)


def _by_indices(table: View, indices: Sequence[View | None]) -> tuple[View, list[tuple[View, int, int]]]:
    """Return ``table[indices]`` as it would be if every index were 0, and what each index picks from."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if not given or any(index.dtype not in (torch.int64, torch.int32) for index in given.values()):
        raise Unsupported
    shape = torch.broadcast_tensors(*[torch.empty(()).expand(index.shape) for index in given.values()])[
        0
    ].shape
    # As in NumPy, the indices' shape takes their place if they are neighbours, and otherwise comes first.
    place = min(given) if max(given) - min(given) == len(given) - 1 else 0
    rest = table.pick([dim for dim in range(len(table.shape)) if dim not in given])
    at_zero = rest.unsqueeze(*range(place, place + len(shape))).expand(
        (*rest.shape[:place], *shape, *rest.shape[place:])
    )
    trailing = range(len(shape), len(at_zero.shape) - place)
    picks = [
        (x.expand(shape).unsqueeze(*trailing), table.shape[dim], table.strides[dim])
        for dim, x in given.items()
    ]
    return at_zero, picks


@RULES.of("index", "embedding")
def index(tape: Builder, op: Arguments, out: View) -> None:
    table, indices = (op.self, op.indices) if op.name == "index" else (op.weight, [op.indices])
    error = _out_of_range(IndexError, op, table)
    tape.indexed(
        "gather", out, *_by_indices(table, indices), whole=table, from_end=op.name == "index", error=error
    )


@RULES.of("index_put", "_index_put_impl")
def index_put(tape: Builder, op: Arguments, out: View) -> None:
    at_zero, picks = _by_indices(out, op.indices)
    if len(op["values"].shape) > len(at_zero.shape):
        raise Unsupported
    _start_from(tape, op.self, out)
    direction, error = "add" if op.accumulate else "scatter", _out_of_range(IndexError, op, out)
    tape.indexed(
        direction, op["values"].expand(at_zero.shape), at_zero, picks, whole=out, from_end=True, error=error
    )
