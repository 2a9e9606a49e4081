"""The observations that follow a batch's steps, laid out so that a recurrent network remembers their past."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rollick._core.batch import Batch, any_in_row, sequence_breaks, sequence_ends, step_numbers, trailing
from rollick._core.compat.tensordict import Values
from rollick._core.compat.torch import is_tracing
from rollick._core.keys import Key, is_within, join


@dataclass(slots=True)
class NextSteps:
    """What to give a network, and how to find the next steps in its output."""

    batch: Batch
    position: Tensor | None = None
    """Where along the time dimension each step's next one lies. None means in the step's own row."""

    def pick(self, output: Tensor, leading_dims: int = 0) -> Tensor:
        """Return the part of a network's output that belongs to the next steps."""
        if self.position is None:
            return output
        position = self.position.expand(*output.shape[:leading_dims], *self.position.shape)
        return pick(output, position, leading_dims + self.batch.time_dim)


def pick(tensor: Tensor, index: Tensor, time_dim: int) -> Tensor:
    """Return the steps of ``tensor`` at ``index``, which has the batch's dimensions."""
    return tensor.gather(
        time_dim, trailing(index, tensor.ndim).expand(index.shape + tensor.shape[index.ndim :])
    )


def paired(first: Batch, second: Batch, keys: Sequence[Key]) -> Batch:
    """Return what both batches hold at or below ``keys``, one after the other along dimension 0."""
    values: Values = {}
    for key, entry in second.values.items():
        if any(is_within(key, wanted) for wanted in keys):
            pair = [part if first.size else part[None] for part in (first[key], entry)]
            values[key] = torch.cat(pair) if isinstance(entry, Tensor) else np.concatenate(pair)
    return Batch(values, (2 * first.size[0], *first.size[1:]) if first.size else (2,), first.groups)


def with_restarts(batch: Batch) -> Batch:
    """Set ``"is_init"`` after each break, so that a recurrent network starts from the stored state there."""
    if "is_init" not in batch or not batch.size:
        return batch
    breaks = sequence_breaks(
        batch.holding({key: value for key, value in batch.values.items() if key != "is_init"})
    )
    if breaks is None:
        return batch
    is_init = batch["is_init"]
    return batch.plus({"is_init": is_init | trailing(breaks.roll(1, batch.time_dim), is_init.ndim)})


def spliced(
    batch: Batch, after: Values, done_key: Key, state_keys: Sequence[Key], longest: bool = False
) -> NextSteps:
    """Return the batch's sequences, each with its last observation, from ``after``, spliced in at its end.

    So each step lies just before its next one. With ``longest``, or in a recording, the size does not depend
    on the data: it allows for an ending at every step.
    """
    time_dim, count = batch.time_dim, batch.size[batch.time_dim]
    ends = sequence_ends(batch, done_key)
    step = step_numbers(batch, ends.device)
    position = step + ends.cumsum(time_dim) - ends.long()
    length = 2 * count if longest or is_tracing() or ends.is_meta else int(position.max()) + 2
    size = (*batch.size[:time_dim], length, *batch.size[time_dim + 1 :])
    # Which row fills each place, among the steps' own rows and then those of `after`.
    source = (
        step.new_full(size, count)
        .scatter(time_dim, position + 1, step + count)
        .scatter(time_dim, position, step)
    )
    # A last observation continues its sequence, so no state is read there.
    after = {key: batch[key] for key in state_keys if key in batch} | after
    if "is_init" in batch:
        after["is_init"] = torch.zeros_like(batch["is_init"])
    values = {
        key: pick(torch.cat([batch[key], entry], time_dim), source, time_dim)
        for key, entry in after.items()
        if key in batch and isinstance(entry, Tensor)
    }
    return NextSteps(Batch(values, size, batch.groups, time_dim), position + 1)


def window_ends(batch: Batch, after: Values, window: Tensor, state_keys: Sequence[Key]) -> NextSteps:
    """Return the observations at the ends of `MultiStep`'s windows, as sequences of their own.

    They follow each other only while the windows have one length. Where they repeat or jump, a new sequence
    starts from the state that is stored beside the observation.
    """
    for key in state_keys:
        if key not in after:
            raise KeyError(
                f"Steps from MultiStep skip observations, so a recurrent network needs {join('next', key)!r}. "
                "Collect with that network in the policy, or do without MultiStep."
            )
    is_init = batch["is_init"]
    jumps = any_in_row(window != window.roll(1, batch.time_dim), batch)
    return NextSteps(batch.holding({**after, "is_init": is_init | trailing(jumps, is_init.ndim)}))
