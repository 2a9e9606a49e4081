"""Turning one-step transitions into n-step ones."""

import math

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from rollick._core.batch import Batch, any_in_row, next_entries, padding_mask, sequence_ends, where_rows
from rollick._core.checks import whole_number
from rollick._core.compat.tensordict import assemble
from rollick._core.keys import join, sibling


class MultiStep(nn.Module):
    """Turns consecutive steps into n-step transitions, for n-step returns.

    Each step gets a window of up to ``n_steps`` steps, which stops at the end of its episode or of the batch.
    Everything under ``"next"`` then comes from the window's last step, done flags included, and the reward is
    the window's discounted sum. Time is the dimension named ``"time"``, or else the last.

    It adds ``"steps_to_next_obs"`` (the window's length, which losses read), ``"gamma"`` (the discount to
    that power), ``"nonterminal"`` (whether the window is longer than 1) and ``("next", "original_reward")``.

    Args:
        gamma: The discount. Give the loss the same one.
        n_steps: The most rewards to sum. With 1, each step keeps its own reward and next observation.
    """

    def __init__(self, gamma: float, n_steps: int) -> None:
        super().__init__()
        if not 0 <= gamma <= 1:
            raise ValueError(f"gamma must lie between 0 and 1, and {gamma} does not.")
        self.gamma, self.n_steps = gamma, whole_number("n_steps", n_steps)

    def extra_repr(self) -> str:
        return f"gamma={self.gamma}, n_steps={self.n_steps}"

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Return the n-step transitions, and leave ``tensordict`` as it is."""
        batch, names = self._on_batch(Batch.of(tensordict)), tensordict.names
        return assemble(
            batch.values, batch.size, tensordict.device, batch.groups, names if any(names) else None
        )

    def _on_batch(self, batch: Batch) -> Batch:
        size, values = torch.Size(batch.size), batch.values
        following = [key for key in values if isinstance(key, tuple) and key[0] == "next"]
        rewards = [key for key in following if key[-1] == "reward"]
        if not size:
            raise ValueError("MultiStep needs a time dimension, and the TensorDict has no batch dimensions.")
        if not rewards or ("next", "done") not in values:
            raise KeyError("MultiStep needs ('next', 'done') and a 'reward' under 'next', as a rollout has.")
        if "steps_to_next_obs" in values:
            raise ValueError("This batch has 'steps_to_next_obs', so it has been through MultiStep already.")
        time = batch.time_dim
        goes_on, stride = _goes_on(batch), math.prod(size[time + 1 :])
        rows = {key: leaf.reshape(size.numel(), *leaf.shape[len(size) :]) for key, leaf in values.items()}

        last = torch.arange(size.numel(), device=goes_on.device)
        steps = torch.ones_like(last)
        sums = {key: rows[key] for key in rewards}
        for ahead in range(1, min(self.n_steps, size[time])):
            moves = goes_on[last]
            last, steps = last + moves * stride, steps + moves
            for key, total in sums.items():
                # Select rather than multiply, so that a NaN stays in its own windows.
                sums[key] = where_rows(moves, total + self.gamma**ahead * rows[key][last], total)

        # A loss would fill in placeholders itself, but from the window's first step where its last is wanted.
        seen = {join("next", key): entry for key, entry in next_entries(rows).items()}
        changed: dict = {key: _take(entry, last) for key, entry in seen.items() if key not in sums} | sums
        changed |= {sibling(key, "original_reward"): rows[key] for key in rewards}
        changed |= {key: changed[key] & rows[key] for key in following if key[-1] == "placeholder"}
        changed |= {"steps_to_next_obs": steps, "gamma": self.gamma**steps, "nonterminal": steps > 1}
        return batch.plus({key: leaf.reshape((*size, *leaf.shape[1:])) for key, leaf in changed.items()})


def _goes_on(batch: Batch) -> Tensor:
    """Tell, flat, whether the next step of each step's episode follows it in the batch."""
    goes_on, mask = ~sequence_ends(batch), padding_mask(batch)
    return (goes_on if mask is None else goes_on & any_in_row(mask, batch)).reshape(-1)


def _take(leaf: Tensor | np.ndarray, rows: Tensor) -> Tensor | np.ndarray:
    return leaf[rows] if isinstance(leaf, Tensor) else leaf[rows.numpy(force=True)]
