"""The steps that a recording is lowered to, and the builder that the lowering rules write them with."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from rollick._capture.native.functions import variables
from rollick._capture.native.product import MAX_DEPTH
from rollick._capture.recording import Operation, PythonCall
from rollick._capture.views import Buffer, Kind, View, dense_strides, views_in
from rollick._core.compat.dispatch import Operator, schema_of

Error = tuple[type[Exception], str]
SHARED = (Kind.OUTSIDE, Kind.ARGUMENT)
"""The kinds of buffer that the caller sees, of which two may be the same memory."""


class Statement(NamedTuple):
    """``target = formula(*sources)``, computed in ``dtype``. All views have the step's shape."""

    formula: str
    dtype: torch.dtype
    target: View
    sources: tuple[View, ...]


@dataclass(eq=False, slots=True)
class Loop:
    """A step that one kernel runs. ``kind``, ``operands`` and ``details`` are as `native` describes them."""

    kind: str
    shape: tuple[int, ...]
    statements: list[Statement] = field(default_factory=list)
    operands: tuple[View, ...] = ()
    details: Any = None
    reads: list[View] = field(default_factory=list)
    """What it reads besides the statements' sources, at other places than the element at hand."""
    writes: list[View] = field(default_factory=list)
    error: Error | None = None
    unstored: set[View] = field(default_factory=set)
    """Targets that no later step reads, which stay in registers."""


Step = Loop | Operation | PythonCall


def reads_of(step: Step) -> list[View]:
    if isinstance(step, Loop):
        return [*step.reads, *(view for statement in step.statements for view in statement.sources)]
    return list(views_in(step.arguments)) if isinstance(step, Operation) else []


def writes_of(step: Step) -> list[View]:
    if isinstance(step, Loop):
        return [*step.writes, *(statement.target for statement in step.statements)]
    if isinstance(step, PythonCall):
        return []
    return list(views_in([step.outputs, [step.arguments[name] for name in schema_of(step.operator).written]]))


class Unsupported(Exception):
    """A lowering rule does not cover this case, so torch is to run the operation."""


class Builder:
    """Collects steps. A method that takes ``into`` returns a new temporary if it is not given one."""

    def __init__(self, buffers: list[Buffer]) -> None:
        self.buffers = buffers
        self.steps: list[Step] = []
        self._constants: dict[Any, View] = {}

    def new(self, shape: Sequence[int], dtype: torch.dtype, kind: Kind = Kind.TEMPORARY) -> View:
        self.buffers.append(Buffer(kind, torch.device("cpu")))
        return View(len(self.buffers) - 1, 0, tuple(shape), dense_strides(shape), dtype)

    def constant(self, value: float | range, dtype: torch.dtype) -> View:
        key = repr(value), dtype
        if key not in self._constants:
            if isinstance(value, range):
                tensor = torch.arange(value.start, value.stop, dtype=dtype, device="cpu")
            elif dtype.is_floating_point or dtype is torch.bool or _fits(value, dtype):
                tensor = torch.tensor(value, dtype=dtype, device="cpu")
            else:
                raise Unsupported
            self.buffers.append(Buffer(Kind.CONSTANT, tensor.device, tensor.untyped_storage()))
            self._constants[key] = View.of(tensor, len(self.buffers) - 1)
        return self._constants[key]

    def overlap(self, first: View, second: View) -> bool:
        """Tell whether two views may share memory, in this call or a later one."""
        if first.buffer == second.buffer:
            return first.start < second.end and second.start < first.end
        one, other = self.buffers[first.buffer], self.buffers[second.buffer]
        if one.kind not in SHARED or other.kind not in SHARED:
            return False
        if one.storage is None or other.storage is None:
            return True
        distance = other.storage.data_ptr() - one.storage.data_ptr()
        return first.start < second.end + distance and second.start + distance < first.end

    def map(
        self, formula: str, into: View | None = None, dtype: torch.dtype | None = None, /, **operands: Any
    ) -> View:
        """Evaluate ``formula`` for each element. Operands are views and numbers, and they broadcast."""
        dtype, sources = self._sources(formula, dtype, operands)
        into = into or self.new(_broadcast(sources), dtype)
        target, *sources = _without_units(into.shape, [into, *sources])
        if any(source != target and self.overlap(source, target) for source in sources):
            return self.copy(self.map(formula, self.new(into.shape, into.dtype), dtype, **operands), into)
        statement = Statement(formula, dtype, target, tuple(sources))
        self.steps.append(Loop("pointwise", target.shape, [statement]))
        return into

    def copy(self, source: View | float, into: View) -> View:
        return self.map("x", into, into.dtype, x=source)

    def reduce(
        self,
        how: str,
        formula: str,
        dims: Sequence[int],
        into: View | None = None,
        dtype: torch.dtype | None = None,
        /,
        **operands: Any,
    ) -> View:
        """Take the "sum", "prod", "max" or "min" of ``formula`` over ``dims``. A new result keeps them, at size 1."""
        dtype, sources = self._sources(formula, dtype, operands)
        shape = _broadcast(sources)
        into = into or self.new([1 if dim in dims else size for dim, size in enumerate(shape)], dtype)
        if all(shape[dim] == 1 for dim in dims):
            return self.map(formula, into, dtype, **operands)
        target, *sources = _without_units(shape, [into, *sources])
        statement = Statement(formula, dtype, target, tuple(sources))
        self.steps.append(Loop("reduce", target.shape, [statement], details=how))
        return into

    def product(self, left: View, right: View) -> View:
        """Multiply two matrices, or two batches of them."""
        *batch, rows, depth = left.shape
        shape, total = (*batch, rows, right.shape[-1]), None
        for start in range(0, depth, MAX_DEPTH):
            a, b = left.slice(-1, start, start + MAX_DEPTH), right.slice(-2, start, start + MAX_DEPTH)
            part = self.new(shape, left.dtype).expand(shape)
            spread = (
                a.laid_out(shape, (*a.strides[:-1], 0)),
                b.laid_out(shape, (*b.strides[:-2], 0, b.strides[-1])),
            )
            details = a.shape[-1], a.strides[-1], b.strides[-2]
            self.steps.append(Loop("product", shape, [], (part, *spread), details, [a, b], [part]))
            total = part if total is None else self.map("x + y", total, x=total, y=part)
        assert total is not None
        return total

    def indexed(
        self,
        direction: str,
        values: View,
        table: View,
        picks: list[tuple[View, int, int]],
        *,
        whole: View,
        from_end: bool,
        error: Error,
    ) -> None:
        """Do a "gather", "scatter" or "add" between ``values`` and the table ``whole``.

        ``table`` is that table at index 0, in the shape of ``values``. Each of ``picks`` is an index, and the size
        and stride of the dimension that it picks from.
        """
        if values.dtype != table.dtype or (direction == "add" and values.dtype is torch.bool):
            raise Unsupported

        def apart(view: View) -> View:
            """A scatter must not change what it has yet to read."""
            if direction == "gather" or not self.overlap(view, whole):
                return view
            once = view.unexpanded()
            return self.copy(once, self.new(once.shape, once.dtype)).expand(view.shape)

        values, *indices = map(apart, [values, *(index for index, _, _ in picks)])
        source, target = (whole, values) if direction == "gather" else (values, whole)
        operands = _without_units(values.shape, [values, table, *indices])
        details = direction, from_end, tuple((size, stride) for _, size, stride in picks)
        reads = [source, *indices] + [whole] * (direction != "gather")
        self.steps.append(
            Loop("indexed", operands[0].shape, [], tuple(operands), details, reads, [target], error)
        )

    def check(self, flags: View, error: Error) -> None:
        """Raise ``error`` unless all of ``flags`` are true."""
        if flags.size > 1:
            flags = self.reduce("min", "x", range(len(flags.shape)), x=flags)
        flag = flags.laid_out((1,), (0,))
        self.steps.append(Loop("check", (1,), [], (flag,), reads=[flag], error=error))

    def in_torch(self, operator: Operator, /, **arguments: Any) -> None:
        """Have torch run an operation that works in place."""
        self.steps.append(Operation(operator, schema_of(operator).defaults | arguments, [None], False))

    def _sources(
        self, formula: str, dtype: torch.dtype | None, operands: dict[str, Any]
    ) -> tuple[torch.dtype, list[View]]:
        values = [operands[name] for name in variables(formula)]
        dtype = dtype or common_dtype(
            [operands[x] for x in variables(formula) if x not in ("condition", "mask")]
        )
        return dtype, [value if type(value) is View else self.constant(value, dtype) for value in values]


def common_dtype(values: Sequence[View | float]) -> torch.dtype:
    """Return the dtype that torch computes in, given these tensors and numbers."""
    ranks: list[Any] = [(x.dtype, bool(x.shape)) if isinstance(x, View) else type(x) for x in values]
    return _promoted(tuple(ranks), torch.get_default_dtype())


@functools.cache
def _promoted(kinds: tuple[Any, ...], _: torch.dtype) -> torch.dtype:
    samples = [torch.zeros([1] * x[1], dtype=x[0], device="cpu") if type(x) is tuple else x(1) for x in kinds]
    samples.sort(key=lambda x: -x.ndim if isinstance(x, torch.Tensor) else 1)
    dtype = torch.result_type(samples[0], samples[0])
    for sample in samples[1:]:
        dtype = torch.result_type(
            torch.zeros(getattr(samples[0], "shape", ()), dtype=dtype, device="cpu"), sample
        )
    return dtype


def _fits(value: float, dtype: torch.dtype) -> bool:
    return torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max


def _broadcast(views: Sequence[View]) -> tuple[int, ...]:
    rank = max(len(view.shape) for view in views)
    return tuple(
        map(max, zip(*[(1,) * (rank - len(view.shape)) + view.shape for view in views], strict=True))
    )


def _without_units(shape: Sequence[int], views: Sequence[View]) -> list[View]:
    """Broadcast ``views`` to ``shape``, and drop its dimensions of size 1, but keep one dimension at least."""
    dims = [dim for dim, size in enumerate(shape) if size != 1]
    return [view.expand(shape).pick(dims) if dims else view.laid_out((1,), (0,)) for view in views]
