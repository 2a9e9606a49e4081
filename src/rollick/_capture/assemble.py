"""From steps to rows of the tape: a place in the arena for each temporary, and a kernel for each loop."""

import itertools
from collections.abc import Iterator

import torch

from rollick._capture.native.loops import Assignment, Kernel, Operand
from rollick._capture.steps import Loop, Step, reads_of, writes_of
from rollick._capture.views import Buffer, Kind, View

_CACHE_LINE = 64
_BLOCK = 2**16
"""Elements of a product's left factor that one kernel works through, so that they stay in the second cache."""


def touched(step: Step) -> list[View]:
    """Return the views whose memory a step needs."""
    views = reads_of(step) + writes_of(step)
    if not isinstance(step, Loop) or not step.unstored:
        return views
    return [view for view, in_memory in _operands(step).items() if in_memory] + step.reads


def arena_layout(uses: list[list[View]], buffers: list[Buffer]) -> tuple[dict[int, int], int]:
    """Return each temporary's offset and the whole size, given the views that each step touches."""
    uses = [[view for view in views if buffers[view.buffer].kind is Kind.TEMPORARY] for views in uses]
    sizes: dict[int, int] = {}
    last_use: dict[int, int] = {}
    for time, views in enumerate(uses):
        for view in views:
            sizes[view.buffer] = max(sizes.get(view.buffer, 0), -(-view.end // _CACHE_LINE) * _CACHE_LINE)
            last_use[view.buffer] = time
    offsets: dict[int, int] = {}
    taken: list[tuple[int, int]] = []
    for time, views in enumerate(uses):
        taken = [(start, buffer) for start, buffer in taken if last_use[buffer] >= time]
        for buffer in (view.buffer for view in views if view.buffer not in offsets):
            offset = 0
            for start, other in sorted(taken):
                if start - offset >= sizes[buffer]:
                    break
                offset = max(offset, start + sizes[other])
            offsets[buffer] = offset
            taken.append((offset, buffer))
    return offsets, max([offsets[buffer] + size for buffer, size in sizes.items()], default=0)


def rows_of(loop: Loop) -> Iterator[tuple[Kernel, list[View | None]]]:
    """Yield the kernel calls that run ``loop``, each with its operands. One that stays in registers is None."""
    in_memory = _operands(loop)
    views = [*loop.operands, *(view for view in in_memory if view not in loop.operands[:1])]
    views = views if loop.statements or loop.kind == "product" else list(loop.operands)
    place = {view: index for index, view in enumerate(views) if index == 0 or index >= len(loop.operands)}
    assignments = tuple(
        Assignment(formula, _name(dtype), place[target], tuple(place[view] for view in sources))
        for formula, dtype, target, sources in loop.statements
    )
    stored = set(writes_of(loop)) - loop.unstored
    is_stored = [view in stored and place.get(view) == index for index, view in enumerate(views)]
    is_used = [in_memory.get(view, True) or place.get(view) != index for index, view in enumerate(views)]
    for part in _blocks(loop, views) if loop.kind == "product" else [_merged(views, is_used)]:
        operands = tuple(
            Operand(_name(view.dtype), view.strides if used else (0,) * len(view.shape), stored)
            for view, used, stored in zip(part, is_used, is_stored, strict=True)
        )
        kernel = Kernel(loop.kind, part[0].shape, operands, assignments, loop.details)
        yield kernel, [view if used else None for view, used in zip(part, is_used, strict=True)]


def _operands(loop: Loop) -> dict[View, bool]:
    """Return the views that the statements name, in order, and whether each is loaded or stored."""
    in_memory = {view: view not in loop.unstored for view in loop.writes} if loop.kind == "product" else {}
    for statement in loop.statements:
        for view in statement.sources:
            in_memory.setdefault(view, True)
        in_memory.setdefault(statement.target, statement.target not in loop.unstored)
    return in_memory


def _merged(views: list[View], is_used: list[bool]) -> list[View]:
    """Make one dimension of any two that lie end to end in every operand."""
    shape, used = views[0].shape, list(itertools.compress(views, is_used))
    dims: list[int] = []
    sizes: list[int] = []
    for dim in range(len(shape)):
        if dims and all(view.strides[dims[-1]] == view.strides[dim] * shape[dim] for view in used):
            dims[-1], sizes[-1] = dim, sizes[-1] * shape[dim]
        else:
            dims.append(dim)
            sizes.append(shape[dim])
    return [view.laid_out(sizes, [view.strides[dim] for dim in dims]) for view in views]


def _blocks(loop: Loop, views: list[View]) -> Iterator[list[View]]:
    """Split a product into single matrices, and those into blocks of rows."""
    *batch, rows, _ = loop.shape
    height = _BLOCK // loop.details[0]
    for index, start in itertools.product(range(batch[0] if batch else 1), range(0, rows, height)):
        matrices = [view.slice(0, index, index + 1).pick([1, 2]) for view in views] if batch else views
        yield [view.slice(0, start, start + height) for view in matrices]


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
