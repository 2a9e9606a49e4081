"""An action-value network, or an ensemble of them, applied to one batch."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rollick._core.batch import Batch, without_unit
from rollick._core.compat.tensordict import Values
from rollick._core.keys import Key
from rollick.objectives._networks.distribution import Actions
from rollick.objectives._networks.network import Members, Network, output_of


class Critics:
    """Values several choices of action. Layers that come before the action, such as a trunk, run only once.

    With no ``action_keys`` nothing is run ahead. An ensemble's members lie on dimension 0. Values lack
    their last dimension of size 1, unless the network ``gives_vectors``, such as quantiles.
    """

    def __init__(
        self,
        network: Network,
        batch: Batch,
        action_keys: Sequence[Key],
        value_key: Key,
        members: Members = None,
        gives_vectors: bool = False,
    ) -> None:
        self.gives_vectors = gives_vectors
        self.network, self.batch, self.value_key, self.members = network, batch, value_key, members
        split = network.steps_before(action_keys) if action_keys else 0
        self.head = network.tails[split]
        self.features = network.run(network.trunks[split], batch, members=members) if split else None

    def values(self, actions: Actions) -> Tensor:
        """Return ``Q(s, a)`` for ``actions``, with a gradient that reaches the actions alone."""
        features = self.features
        if features is not None:
            features = [{key: _detached(value) for key, value in part.items()} for part in features]
        return self._score(self.batch, actions, features, frozen=True)

    def values_of_stored_actions(self) -> Tensor:
        """Return ``Q(s, a)`` for the batch's own actions, with a gradient that trains the critics."""
        return self._score(self.batch, {}, self.features, frozen=False)

    def values_of_each(self, actions: Actions) -> Tensor:
        """Return values of shape ``[members, count, *batch]``, for actions of ``[count, *batch, ...]``."""
        count, size = next(iter(actions.values())).shape[0], self.batch.size
        # Convolutions and batch norm take no further batch dimension, so there it joins the first.
        merge = bool(size) and not self.network.is_batched
        dim = 1 if self.network.is_batched else 0

        def repeated(values: Values, dim: int) -> Values:
            keys = [key for key in values if self.head.in_keys is None or key in self.head.in_keys]
            return {key: _repeated(values[key], count, dim, merge) for key in keys if key not in actions}

        wide_size = (count * size[0], *size[1:]) if merge else (count, *size)
        wide = Batch(repeated(self.batch.values, 0), wide_size, self.batch.groups)
        features = None if self.features is None else [repeated(part, dim) for part in self.features]
        if not merge:
            return self._score(wide, actions, features, frozen=False)
        merged = {key: action.flatten(0, 1) for key, action in actions.items()}
        return self._score(wide, merged, features, frozen=False).unflatten(1, (count, size[0]))

    def _score(self, batch: Batch, actions: Actions, features: list[Values] | None, frozen: bool) -> Tensor:
        self.network.require_inputs(list(actions))
        passes = self.network.run(self.head, batch.plus(actions), features, frozen, self.members)
        values = [output_of(written, self.value_key) for written in passes]
        if not self.gives_vectors:
            values = [without_unit(value, self.value_key) for value in values]
        return (
            values[0] if self.network.is_batched or self.network.weights.size is None else torch.stack(values)
        )


def _detached(value: Tensor | np.ndarray) -> Tensor | np.ndarray:
    return value.detach() if isinstance(value, Tensor) else value


def _repeated(value: Tensor | np.ndarray, count: int, dim: int, merge: bool) -> Tensor | np.ndarray:
    if not isinstance(value, Tensor):
        return np.concatenate([value] * count) if merge else np.stack([value] * count)
    value = value.unsqueeze(dim).expand(*value.shape[:dim], count, *value.shape[dim:])
    return value.flatten(dim, dim + 1) if merge else value
