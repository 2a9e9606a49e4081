"""What a kernel is, and the loops for all but the matrix product."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rollick._capture.native.functions import evaluate, maximum, minimum
from rollick._capture.native.ir import SIZES, Code, Vector


class Operand(NamedTuple):
    dtype: str
    strides: tuple[int, ...]
    is_stored: bool = False


class Assignment(NamedTuple):
    """``operands[target] = formula(*operands[sources])``, computed in ``dtype``."""

    formula: str
    dtype: str
    target: int
    sources: tuple[int, ...]


class Kernel(NamedTuple):
    """All that decides a kernel's code. Addresses are not part of it, so equal layers share a kernel."""

    kind: str
    shape: tuple[int, ...]
    operands: tuple[Operand, ...]
    assignments: tuple[Assignment, ...]
    details: Any


class Machine(NamedTuple):
    """The CPU's vector registers."""

    register_bytes: int
    registers: int


class Loops:
    """Writes loops over a kernel's shape. ``at`` is always a list with each operand's current address."""

    def __init__(self, kernel: Kernel, machine: Machine) -> None:
        self.kernel, self.machine = kernel, machine
        self.shape, self.operands = kernel.shape, kernel.operands
        self.code = Code(len(kernel.operands))
        dtypes = [each.dtype for each in kernel.assignments] or [kernel.operands[0].dtype]
        self.lanes = machine.register_bytes // max(4, min(SIZES[dtype] for dtype in dtypes))

    def moved(self, at: list[str], dim: int, index: int | str, step: int = 1) -> list[str]:
        pairs = zip(at, self.operands, strict=True)
        return [self.code.offset(p, each.dtype, index, step * each.strides[dim]) for p, each in pairs]

    def over(self, dims: Sequence[int], at: list[str], body: Callable[..., Any], *carried: Vector) -> Any:
        """Write nested loops around ``body(at, *carried)``, which returns the next ``carried``."""
        if not dims:
            return body(at, *carried)

        def inner(index: str, *carried: Vector) -> Any:
            return self.over(dims[1:], self.moved(at, dims[0], index), body, *carried)

        return self.code.loop(self.shape[dims[0]], inner, carried)

    def in_chunks(self, dim: int, size: int, at: list[str], body: Callable[[list[str], int], Any]) -> None:
        """Write ``body(at, count)`` for each whole chunk of ``dim``, and once more for what is left."""
        chunks, left = divmod(self.shape[dim], size)
        self.code.loop(chunks, lambda index: body(self.moved(at, dim, index, size), size))
        if left:
            body(self.moved(at, dim, chunks, size), left)

    def load(self, at: list[str], operand: int, dim: int, lanes: int) -> Vector:
        dtype, strides, _ = self.operands[operand]
        return self.code.load(at[operand], dtype, lanes, strides[dim])

    def assign(self, at: list[str], dim: int, lanes: int, known: dict[int, Vector]) -> None:
        """Write all the assignments for one vector along ``dim``. Values pass between them in registers."""
        for formula, dtype, target, sources in self.kernel.assignments:
            known.update({each: self.load(at, each, dim, lanes) for each in sources if each not in known})
            value = evaluate(formula, dtype, [known[each] for each in sources])
            known[target] = value.to(self.operands[target].dtype)
        for index, operand in enumerate(self.operands):
            if operand.is_stored:
                self.code.store(known[index], at[index], operand.strides[dim])

    def cost_along(self, dim: int) -> float:
        """Estimate the work for each element, if vectors lie along ``dim``."""
        lanes = self.shape[dim] / math.ceil(self.shape[dim] / self.lanes)
        return 2 / lanes + sum(1 if each.strides[dim] > 1 else 1 / lanes for each in self.operands)

    def vector_dim(self) -> int:
        return min(reversed(range(len(self.shape))), key=self.cost_along)


def pointwise(loops: Loops) -> None:
    """Each element of the targets from the same element of the sources."""
    dim = loops.vector_dim()
    # Two registers' worth, so that one half works while the other waits for its last result.
    is_dense = all(each.strides[dim] <= 1 for each in loops.operands)
    size = loops.lanes * (2 if is_dense else 1)

    def row(at: list[str]) -> None:
        loops.in_chunks(dim, size, at, lambda at, lanes: loops.assign(at, dim, lanes, {}))

    loops.over([each for each in range(len(loops.shape)) if each != dim], loops.code.pointers, row)


_REDUCTIONS: dict[str, tuple[Callable[[Vector, Vector], Vector], float]] = {
    "sum": (lambda x, y: x + y, 0),
    "prod": (lambda x, y: x * y, 1),
    "max": (maximum, -math.inf),
    "min": (minimum, math.inf),
}
_LONGEST_FLOAT32_SUM = 4096


def reduce(loops: Loops) -> None:
    """One formula's values, combined over the dimensions in which the target's stride is 0."""
    code, shape, dim = loops.code, loops.shape, loops.vector_dim()
    ((formula, dtype, target, sources),) = loops.kernel.assignments
    combine, neutral = _REDUCTIONS[loops.kernel.details]
    strides = loops.operands[target].strides
    kept = [each for each in range(len(shape)) if strides[each] and each != dim]
    reduced = [each for each in range(len(shape)) if not strides[each] and each != dim]
    is_dense = all(each.strides[dim] <= 1 for each in loops.operands)
    size = min(shape[dim], loops.lanes * (4 if is_dense else 1))
    length = math.prod(shape[each] for each in reduced) * (1 if strides[dim] else shape[dim] // size)
    is_long_sum = dtype == "float32" and length > _LONGEST_FLOAT32_SUM
    total_dtype = "float64" if is_long_sum else "uint8" if dtype == "bool" else dtype
    if math.isinf(neutral) and not dtype.startswith("float"):
        lowest = 0 if total_dtype == "uint8" else -(2 ** (8 * SIZES[dtype] - 1))
        neutral = lowest if neutral < 0 else lowest + 2 ** (8 * SIZES[dtype]) - 1

    def add(at: list[str], total: Vector) -> list[Vector]:
        value = evaluate(formula, dtype, [loops.load(at, each, dim, total.lanes) for each in sources])
        return [combine(total, value.to(total_dtype))]

    def totals(at: list[str], lanes: int, body: Callable[..., list[Vector]] = add) -> Vector:
        return loops.over(reduced, at, body, code.constant(neutral, total_dtype, lanes))[0]

    def store(at: list[str], total: Vector) -> None:
        code.store(total.to(loops.operands[target].dtype), at[target], strides[dim])

    def fold(vector: Vector) -> Vector:
        if vector.lanes == 1:
            return vector
        half = vector.lanes // 2
        folded = fold(combine(vector.shuffle(range(half)), vector.shuffle(range(half, 2 * half))))
        return combine(folded, vector.shuffle([2 * half])) if vector.lanes % 2 else folded

    def across_lanes(at: list[str]) -> None:
        chunks, left = divmod(shape[dim], size)

        def add_chunks(at: list[str], total: Vector) -> list[Vector]:
            return code.loop(chunks, lambda index, x: add(loops.moved(at, dim, index, size), x), [total])

        total = fold(totals(at, size, add_chunks))
        store(at, combine(total, fold(totals(loops.moved(at, dim, chunks, size), left))) if left else total)

    def lane_by_lane(at: list[str]) -> None:
        loops.in_chunks(dim, size, at, lambda at, lanes: store(at, totals(at, lanes)))

    loops.over(kept, code.pointers, lane_by_lane if strides[dim] else across_lanes)


def indexed(loops: Loops) -> None:
    """Gather from a table, or scatter into one. The operands are the values, the table and the indices.

    Each index is checked against the size of the dimension that it picks from.
    """
    code, last = loops.code, len(loops.shape) - 1
    direction, counts_from_end, picked = loops.kernel.details
    _, table, *indices = loops.operands

    def element(at: list[str]) -> None:
        place = at[1]
        for operand, (size, stride) in enumerate(picked, 2):
            index = loops.load(at, operand, last, 1).to("int64")
            if counts_from_end:
                index = index + ((index >> 63) & size)
            code.require((index >= 0) & (index < size))
            place = code.offset(place, table.dtype, index.lane(0), stride)
        if is_row:
            loops.in_chunks(last, loops.lanes, [at[0], place, *at[2:]], move)
        else:
            move([at[0], place], 1)

    def move(at: list[str], lanes: int) -> None:
        source, target = (1, 0) if direction == "gather" else (0, 1)
        value = loops.load(at, source, last, lanes)
        if direction == "add":
            value = loops.load(at, target, last, lanes) + value
        code.store(value, at[target], loops.operands[target].strides[last])

    is_row = table.strides[last] != 0 and not any(index.strides[last] for index in indices)
    loops.over(range(last + (not is_row)), code.pointers, element)


def check(loops: Loops) -> None:
    """Fail unless the one element of the one operand is true."""
    loops.code.require(loops.load(loops.code.pointers, 0, 0, 1).to("bool"))
