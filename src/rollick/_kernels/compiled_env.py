"""The loops that run one instance's reset and step for every row of a batch."""

import functools
import hashlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
from numba.extending import is_jitted, lower_builtin, register_jitable, type_callable
from numba.typed import List

from rollick._kernels.jit import kernel

Function = Callable[..., Any]
Array = np.ndarray
Streams = Any  # what `stream_list` returns


@functools.cache
def row_loops(reset: Function, step: Function, observe: Function) -> tuple[Function, Function]:
    """Return the batch's reset and step, which compile at their first call."""
    for function in (reset, step, observe):
        if not is_jitted(function):
            # Checked, so that a wrong index raises rather than spoils another row.
            register_jitable(boundscheck=True, error_model="numpy", forceinline=True)(function)

    def reset_rows(marked: Array, states: Array, ages: Array, streams: Streams, observations: Array) -> None:
        for row in range(len(states)):
            if marked[row]:
                states[row] = 0
                ages[row] = 0
                reset(states[row], streams.getitem_unchecked(row))
                observe(states[row], observations[row])

    def step_rows(
        actions: Array,
        counts: Array,
        states: Array,
        ages: Array,
        streams: Streams,
        limit: int,
        observations: Array,
        rewards: Array,
        flags: Array,
    ) -> int:
        """Return how many rows have ended, or -1, with no row stepped, if a choice is not below its count."""
        choices = actions.reshape(len(states), -1)
        for place in range(len(counts)):
            for row in range(len(states)):
                if not 0 <= choices[row, place] < counts[place]:
                    return -1
        endings, states, observations = 0, _uncounted(states), _uncounted(observations)
        for row in range(len(states)):
            reward, terminated = step(states[row], actions[row], streams.getitem_unchecked(row))
            observe(states[row], observations[row])
            ages[row] += 1
            truncated = ages[row] >= limit
            rewards[row, 0] = reward
            flags[0, row, 0], flags[1, row, 0], flags[2, row, 0] = (
                terminated or truncated,
                terminated,
                truncated,
            )
            endings += flags[0, row, 0]
        return endings

    if not all(function.__module__.startswith("rollick.") for function in (reset, step, observe)):
        # A user's functions may read anything, so no cache could tell when it has gone stale.
        compile_loop = numba.njit(nogil=True, error_model="numpy")
        return compile_loop(reset_rows), compile_loop(step_rows)
    # numba's cache watches only this file, so the name has to stand for the dynamics.
    digest = hashlib.sha256(inspect.getsource(inspect.getmodule(step)).encode()).hexdigest()[:12]  # type: ignore[arg-type]
    for loop in (reset_rows, step_rows):
        loop.__qualname__ = f"{loop.__name__}_{step.__name__}_{digest}"
    return kernel(reset_rows), kernel(step_rows)


def _uncounted(array: Array) -> Array:
    """Return a view of a kernel's argument with no reference count, which each row would update atomically."""
    return array


@type_callable(_uncounted)
def _type_uncounted(context: Any) -> Function:
    return lambda array: array


@lower_builtin(_uncounted, numba.types.Array)
def _lower_uncounted(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    view = context.make_array(signature.return_type)(context, builder, args[0])
    view.meminfo = view.meminfo.type(None)
    return view._getvalue()


def whole_state(state: Array, observation: Array) -> None:
    """The default observation."""
    for index in range(len(state)):
        observation[index] = state[index]


def stream_list(generators: Sequence[np.random.Generator]) -> Streams:
    """Return ``generators`` in a list that reaches a kernel at no cost for each item."""
    if not is_jitted(_list_of):  # NUMBA_DISABLE_JIT is set, for debugging
        return _PlainStreams(generators)
    streams = _list_of(generators[0])
    for generator in generators[1:]:
        _append(streams, generator)
    return streams


class _PlainStreams(list[np.random.Generator]):
    getitem_unchecked = list.__getitem__


# The list's own methods would be compiled anew in every process.
@kernel
def _list_of(first: Any) -> Any:
    items = List()
    items.append(first)
    return items


@kernel
def _append(items: Any, item: Any) -> None:
    items.append(item)
