"""Stepping the rows of a batch in turn."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rollick._core import arrays
from rollick._core.arrays import Array
from rollick._core.keys import Key
from rollick._core.layout import Frame, Layout
from rollick.envs._engine.stepper import EpisodesLost, Stepper
from rollick.envs.batched.rows import join_rows, note_row, rows_to_reset, spread_rows


def serial_stepper(rows: Sequence[Stepper], layout: Layout, first_row: int) -> Stepper:
    """Return ``rows`` as one stepper. Errors count them from ``first_row``."""
    count, stack = len(rows), _stacker(layout)
    actions_only = all(row.actions_only for row in rows)
    steps = [row.step for row in rows]

    def step(frame: Frame) -> Frame:
        inputs = _split({key: frame[key] for key in layout.actions} if actions_only else frame, count)
        results: list[Frame] = []
        try:
            for row_step, row_input in zip(steps, inputs, strict=False):
                results.append(row_step(row_input))
        except EpisodesLost as lost:  # the rows before it have stepped, and could not do so again
            raise RuntimeError(str(lost)) from None
        except Exception as error:
            note_row(error, first_row + len(results))
            raise
        return join_rows(results, stack)

    def reset(request: Frame | None, **kwargs: Any) -> Frame:
        chosen, fresh = rows_to_reset(request, layout), []
        for index in chosen:
            try:
                fresh.append(rows[index].reset(request and _row(request, index), **kwargs))
            except Exception as error:
                note_row(error, first_row + index)
                raise
        return spread_rows(join_rows(fresh, stack), chosen, count)

    return Stepper(layout, reset, step, actions_only)


def _row(frame: Frame, index: int) -> Frame:
    return {key: _row(value, index) if key == "next" else value[index, ...] for key, value in frame.items()}


def _split(frame: Frame, count: int) -> list[Frame]:
    if len(frame) == 1:
        [(key, values)] = frame.items()
        if key != "next" and values.dtype != object:  # iterating is twice as quick as indexing
            return [{key: value} for value in values]
    return [_row(frame, index) for index in range(count)]


def _stacker(layout: Layout) -> Callable[[Key, list[Array]], Array]:
    """Return a function that stacks the rows' values of a key, in the dtype of its spec."""
    dtypes = {key: leaf.dtype for key, leaf in layout.leaves.items() if leaf.dtype is not None}
    numpy_dtypes = {key: arrays.numpy_dtype(dtype) for key, dtype in dtypes.items() if layout.uses_numpy}

    def stack(key: Key, values: list[Array]) -> Array:
        if key in numpy_dtypes:
            return np.array(values, numpy_dtypes[key])
        return arrays.cast(arrays.stack(values), dtypes[key]) if key in dtypes else arrays.stack(values)

    return stack
