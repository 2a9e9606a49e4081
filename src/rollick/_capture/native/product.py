"""The matrix product, a tile of registers at a time, with the pointwise work that follows it.

Operand 0 is the product, ``[m, n]``. Operands 1 and 2 are the factors, ``[m, depth]`` and ``[depth, n]``,
whose strides along the depth are in the kernel's details.
"""

from collections.abc import Callable

from rollick._capture.native.ir import SIZES, Vector
from rollick._capture.native.loops import Loops

MAX_DEPTH = 256
"""A deeper product is a sum of several, so that a panel of the right factor stays in the first cache."""


def product(loops: Loops) -> None:
    code, operands = loops.code, loops.operands
    depth, *depth_strides = loops.kernel.details
    dtype = operands[0].dtype
    lanes = loops.machine.register_bytes // SIZES[dtype]
    # Vectors lie along the product's rows, unless those are too short. Then the factors swap roles.
    across = 1 if loops.shape[1] >= min(lanes, loops.shape[0]) else 0
    down, left, right = 1 - across, 2 - across, 1 + across
    left_step, right_step = depth_strides[left - 1], depth_strides[right - 1]
    row_stride, column_stride = operands[left].strides[down], operands[right].strides[across]
    # Three quarters of the registers hold the tile's sums.
    sums = loops.machine.registers * 3 // 4
    width = lanes * (4 if loops.shape[down] <= sums // 6 else 2)
    height = sums * lanes // width

    def right_rows(pointer: str, columns: int, count: int) -> list[Vector]:
        """Load ``count`` rows of the right factor."""
        if count == 4 and right_step == 1 and column_stride > 1 and columns in (4, 8, 16, 32, 64):
            places = [code.offset(pointer, dtype, column, column_stride) for column in range(columns)]
            return _transposed([code.load(place, dtype, 4) for place in places])
        places = [code.offset(pointer, dtype, row, right_step) for row in range(count)]
        return [code.load(place, dtype, columns, column_stride) for place in places]

    def down_the_depth(body: Callable[..., list[Vector]], *carried: Vector) -> list[Vector]:
        """Write ``body(index, count, *carried)`` for each four steps of the depth, and for the rest."""
        fours, rest = divmod(depth, 4)
        results = code.loop(fours, lambda index, *carried: body(index, 4, *carried), carried)
        return body(fours, rest, *results) if rest else results

    def strip(at: list[str], columns: int) -> None:
        def from_factor(index: str, count: int) -> list[Vector]:
            return right_rows(code.offset(at[right], dtype, index, 4 * right_step), columns, count)

        def in_panel(index: str, count: int) -> list[str]:
            start = code.offset(panel, dtype, index, 4 * width)
            return [code.offset(start, dtype, row, width) for row in range(count)]

        def pack(index: str, count: int) -> list[Vector]:
            for row, place in zip(from_factor(index, count), in_panel(index, count), strict=True):
                code.store(row, place)
            return []

        def from_panel(index: str, count: int) -> list[Vector]:
            return [code.load(place, dtype, columns) for place in in_panel(index, count)]

        # Several tiles read the same strip of the right factor, so it is first copied side by side.
        is_packed = loops.shape[down] > height
        if is_packed:
            down_the_depth(pack)
        rows_from = from_panel if is_packed else from_factor
        loops.in_chunks(down, height, at, lambda at, rows: tile(at, rows, columns, rows_from))

    def tile(at: list[str], rows: int, columns: int, rows_from: Callable[..., list[Vector]]) -> None:
        def add(index: str, count: int, *carried: Vector) -> list[Vector]:
            start, totals = code.offset(at[left], dtype, index, 4 * left_step), list(carried)
            for step, right_row in enumerate(rows_from(index, count)):
                for row in range(rows):
                    place = code.offset(start, dtype, step * left_step + row * row_stride)
                    totals[row] = code.load(place, dtype, columns, 0).intrinsic(
                        "fmuladd", right_row, totals[row]
                    )
            return totals

        for row, total in enumerate(down_the_depth(add, *[code.constant(0, dtype, columns)] * rows)):
            loops.assign(loops.moved(at, down, row), across, columns, {0: total})

    panel = code.let(f"alloca i8, i64 {depth * width * SIZES[dtype]}, align 64")
    loops.in_chunks(across, width, code.pointers, strip)


def _transposed(columns: list[Vector]) -> list[Vector]:
    """Turn columns of four into four rows, with only the shuffles that stay within a group of four lanes."""

    def joined(parts: list[Vector]) -> Vector:
        if len(parts) == 1:
            return parts[0]
        first, second = joined(parts[: len(parts) // 2]), joined(parts[len(parts) // 2 :])
        return first.shuffle(range(2 * first.lanes), second)

    def mixed(first: Vector, second: Vector, pattern: tuple[int, ...]) -> Vector:
        picks = [lane % 4 + lane // 4 * first.lanes for lane in pattern]
        return first.shuffle([group + pick for group in range(0, first.lanes, 4) for pick in picks], second)

    a, b, c, d = (joined(columns[start::4]) for start in range(4))
    pairs = [(mixed(a, b, pattern), mixed(c, d, pattern)) for pattern in ((0, 4, 1, 5), (2, 6, 3, 7))]
    return [mixed(*pair, pattern) for pair in pairs for pattern in ((0, 1, 4, 5), (2, 3, 6, 7))]
